"""A model's routed experts, described without their weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from moeserve.spec.scheme import Scheme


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
