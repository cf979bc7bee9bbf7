"""How weights are quantized: on disk (`Format`) and in memory (`Layout`)."""

from dataclasses import dataclass
from enum import StrEnum

BLOCK = 128  # a scale block's side; slices are cut, and matrices padded, to multiples of it
MX_GROUP = 32  # inputs that share one MX scale


class Layout(StrEnum):
    """What the kernels read. Every format becomes one of these at load."""

    BLOCK = "block"  # e4m3, an fp32 scale per 128 x 128 block
    ROW = "row"  # e4m3, an fp32 scale per row
    MX = "mx"  # e4m3, an e8m0 scale byte per 32 inputs
    BF16 = "bf16"


class Format(StrEnum):
    FP8_BLOCK = "fp8-block"
    FP8_CHANNEL = "fp8-channel"
    FP8_TENSOR = "fp8-tensor"
    MXFP8 = "mxfp8"
    MXFP4 = "mxfp4"
    BF16 = "bf16"


LAYOUTS = {
    Format.FP8_BLOCK: Layout.BLOCK,
    Format.FP8_CHANNEL: Layout.ROW,
    Format.FP8_TENSOR: Layout.ROW,
    Format.MXFP8: Layout.MX,
    Format.MXFP4: Layout.MX,
    Format.BF16: Layout.BF16,
}


def scale_cell(format: Format, rows: int, columns: int) -> tuple[int, int]:
    """The rows and columns that one scale covers in a matrix of this size."""
    return {
        Format.FP8_BLOCK: (BLOCK, BLOCK),
        Format.FP8_CHANNEL: (1, columns),
        Format.FP8_TENSOR: (rows, columns),
        Format.MXFP8: (1, MX_GROUP),
        Format.MXFP4: (1, MX_GROUP),
    }[format]


@dataclass(frozen=True)
class Scheme:
    """The quantization of one layer's experts, or of one linear layer."""

    format: Format
    fp8_activations: bool = True  # False for bf16 and for weight-only checkpoints
    ue8m0: bool = False  # float scales are powers of two: so declared, or made at load
    static_activations: bool = False  # it stores activation scales; dynamic ones replace them

    @property
    def layout(self) -> Layout:
        return LAYOUTS[self.format]


UNQUANTIZED = Scheme(Format.BF16, fp8_activations=False)


class ScaleRule(StrEnum):
    """How an MX group's largest magnitude becomes a power of two."""

    FLOOR = "floor"  # the MX specification's rule; it clips the largest values
    CEIL = "ceil"
    EVEN = "even"
    RCEIL = "rceil"  # the smallest scale that clips nothing
