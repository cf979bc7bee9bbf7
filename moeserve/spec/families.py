"""Where each family of models keeps its experts, and what they compute."""

from dataclasses import dataclass, replace

from moeserve.spec.model import Activation

# What may come before `layers.N`: text models, then the multimodal wrappers. Anything else, such
# as `mtp.` or a vision tower, is not the decoder.
PREFIXES = ("model.", "model.language_model.", "language_model.model.", "language_model.", "")

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
STACKS = ("gate_up_proj", "down_proj")
SWIGLU_OAI = Activation(limit=7.0, alpha=1.702, up_offset=1.0)


@dataclass(frozen=True)
class Family:
    intermediate_key: str = "moe_intermediate_size"
    dense_layers: int = 0  # leading layers without experts, where the config does not say
    container: str = "mlp.experts"  # follows `layers.N.`
    projections: tuple[str, str, str] = PROJECTIONS  # follow the container and an expert's number
    stacks: tuple[str, str] | None = None  # gate-up and down, if not the container's `STACKS`
    interleaved: bool = False  # a stack alternates gate and up rows; otherwise gate comes first
    activation: Activation | None = None  # for families whose `hidden_act` is not what they run
    bias: bool = False
    weight_on_input: bool = False

    def spellings(self) -> list[tuple[str, ...]]:
        """What may follow `layers.N.` for gate, up and down, with `{}` for an expert's number.

        A name without `{}` stacks all experts. The family's own names come first; tools that
        go through transformers save its common ones instead.
        """
        found: list[tuple[str, ...]] = []
        if self.stacks:
            found.append((self.stacks[0], *self.stacks))
        for container in (self.container, Family.container):
            for names in (self.projections, PROJECTIONS):
                found.append(tuple(f"{container}.{{}}.{name}" for name in names))
            found.append(tuple(f"{container}.{name}" for name in (STACKS[0], *STACKS)))
        return list(dict.fromkeys(found))


_QWEN = Family()
_DEEPSEEK = Family(dense_layers=3)
_OLMOE = Family("intermediate_size")
_MIXTRAL = replace(_OLMOE, container="block_sparse_moe.experts", projections=("w1", "w3", "w2"))
_GRANITE = replace(
    _OLMOE,
    container="block_sparse_moe.experts",
    stacks=("block_sparse_moe.input_linear", "block_sparse_moe.output_linear"),
)

# By `model_type`, without the `_text` that a multimodal model's language part adds.
FAMILIES = {
    "deepseek_v2": Family(),
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK,
    "glm4_moe": Family(dense_layers=1),
    "gpt_oss": replace(_OLMOE, interleaved=True, activation=SWIGLU_OAI, bias=True),
    "granitemoe": _GRANITE,
    "granitemoehybrid": _GRANITE,
    "granitemoeshared": _GRANITE,
    "kimi_k2": Family(dense_layers=1),
    "laguna": Family(dense_layers=1),
    "llama4": replace(_OLMOE, container="feed_forward.experts", weight_on_input=True),
    "minimax_m2": _MIXTRAL,
    "minimax_m3_vl": replace(_MIXTRAL, activation=SWIGLU_OAI),
    "mixtral": _MIXTRAL,
    "olmoe": _OLMOE,
    "qwen2_moe": _QWEN,
    "qwen3_5_moe": _QWEN,
    "qwen3_moe": _QWEN,
    "qwen3_next": _QWEN,
    "qwen3_vl_moe": _QWEN,
}
