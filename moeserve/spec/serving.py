"""What `--quant` makes of a checkpoint's stored formats."""

from dataclasses import replace

from moeserve.errors import InvalidRequest
from moeserve.spec.model import ModelSpec
from moeserve.spec.scheme import UNQUANTIZED, Format, ScaleRule, Scheme


def as_served(stored: ModelSpec, quant: str = "auto", mx_scale_rule: str = "rceil") -> ModelSpec:
    for flag, value, choices in [
        ("--quant", quant, ("auto", *map(str, Format))),
        ("--mx-scale-rule", mx_scale_rule, tuple(map(str, ScaleRule))),
    ]:
        if value not in choices:
            raise InvalidRequest(f"{flag} {value} is unknown; use one of {', '.join(choices)}")
    quantized = stored.format is not Format.BF16
    if mx_scale_rule != ScaleRule.RCEIL and (quantized or quant != Format.MXFP8):
        raise InvalidRequest(
            f"--mx-scale-rule {mx_scale_rule} applies only to --quant mxfp8 on a 16-bit checkpoint"
        )
    if quantized:
        if quant not in ("auto", stored.format):
            raise InvalidRequest(
                f"--quant {quant} cannot apply to a checkpoint stored as {stored.format}:"
                " weights are never quantized twice; use --quant auto"
            )
        return stored
    if quant == Format.MXFP4:
        raise InvalidRequest(
            "--quant mxfp4 needs a checkpoint stored as mxfp4; a 16-bit one can become"
            " fp8-block, fp8-channel, fp8-tensor or mxfp8"
        )
    format = Format.FP8_BLOCK if quant == "auto" else Format(quant)
    scheme = UNQUANTIZED if format is Format.BF16 else Scheme(format, ue8m0=True)
    return replace(stored, layers=dict.fromkeys(stored.layers, scheme))
