"""A model's routed experts, described without their weights."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from moeserve.spec.scheme import Format, Scheme


@dataclass(frozen=True)
class Activation:
    """`(clamp(up, -limit, limit) + up_offset) * g * sigmoid(alpha * g)`, `g = min(gate, limit)`.

    The defaults are plain SwiGLU.
    """

    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0


@dataclass(frozen=True)
class ModelSpec:
    family: str
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    layers: Mapping[int, Scheme]  # MoE layers, by the checkpoint's own decoder layer number
    activation: Activation = field(default_factory=Activation)
    bias: bool = False  # gate, up and down all have one
    weight_on_input: bool = False  # the routing weight multiplies an expert's input (Llama-4)

    @property
    def format(self) -> Format:
        """The commonest format among the quantized layers; bf16 if there are none."""
        formats = Counter(scheme.format for scheme in self.layers.values())
        return max(formats, key=lambda format: (format is not Format.BF16, formats[format]))
