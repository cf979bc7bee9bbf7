"""Modules that stand in for a model's routed experts."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from moeserve.errors import CheckpointError
from moeserve.frontends.layers import layer_of
from moeserve.spec.model import ModelSpec

# (layer, hidden [T, H], ids [T, k], weights [T, k]) to the weighted sum [T, H]
Forward = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class PoolExperts(nn.Module):
    def __init__(self, call: Forward, layer: int) -> None:
        super().__init__()
        self.call, self.layer = call, layer

    def forward(self, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return self.call(self.layer, hidden.detach(), ids, weights.detach())

    def extra_repr(self) -> str:
        return f"layer={self.layer}"


def _llama4_block(block: nn.Module, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Llama-4's own block hands its experts a scaled copy of every token for every expert."""
    router, experts, shared = map(block.get_submodule, ("router", "experts", "shared_expert"))
    hidden = hidden.flatten(0, -2)
    scores, logits = router(hidden)
    ids = logits.topk(block.top_k).indices
    return shared(hidden) + experts(hidden, ids, scores.gather(1, ids)), logits


def replace_experts(model: nn.Module, spec: ModelSpec, call: Forward) -> None:
    layers = []
    for name, _ in list(model.named_modules()):
        block, _, last = name.rpartition(".")
        if last == "experts" and (layer := layer_of(name)) is not None:
            model.set_submodule(name, PoolExperts(call, layer))
            layers.append(layer)
            if spec.family == "llama4":
                parent = model.get_submodule(block)
                parent.forward = partial(_llama4_block, parent)
    if not layers or not set(layers) <= set(spec.layers):
        raise CheckpointError(
            f"transformers has experts in layers {layers}, but the pool in {list(spec.layers)}"
        )
