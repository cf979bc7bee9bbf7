"""Whole models from the real quantization tools, whose attention is quantized too."""

import pytest

import moeserve
from moeserve.checkpoint.source import Checkpoint
from moeserve.frontends.transformers import load_model
from moeserve.frontends.transformers.evaluation import reference_model
from moeserve.kernels.reference import relative_error
from tests import quantizers
from tests.frontends.logits import logits_of, plain, typical_error
from tests.pools import pool


@pytest.mark.slow
@pytest.mark.parametrize("name", quantizers.JOBS)
def test_the_frontend_runs_what_a_tool_wrote(name):
    folder, (_, family, _, format) = quantizers.folder(), quantizers.JOBS[name]
    checkpoint, source = Checkpoint.open(folder / name), plain(folder / family)
    dequantized, original = reference_model(checkpoint, "cpu"), source.state_dict()
    for key, weight in dequantized.state_dict().items():
        assert relative_error(weight, original[key]) < (0.15 if format == "mxfp4" else 0.04), key

    expected = logits_of(dequantized)
    with pool(checkpoint) as service:
        model = load_model(folder / name, service.address)
        error = typical_error(logits_of(model), expected)
    assert any(isinstance(module, moeserve.QuantLinear) for module in model.modules())
    # Rounding the activations to 8 bits costs about what rounding the weights did, or less.
    assert error < 1.5 * typical_error(expected, logits_of(source))
