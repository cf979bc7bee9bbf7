"""Whole models from the real quantization tools, whose attention is quantized too."""


import pytest

import moeserve
from moeserve.checkpoint.source import Checkpoint
from moeserve.frontends.transformers import load_model
from moeserve.frontends.transformers.evaluation import reference_model
from tests import quantizers
from tests.frontends.logits import ROUGH, logits_of, plain, typical_error
from tests.pools import pool


@pytest.mark.slow
@pytest.mark.parametrize("name", quantizers.JOBS)
def test_the_frontend_runs_what_a_tool_wrote(name):
    folder, (_, family, _, format) = quantizers.folder(), quantizers.JOBS[name]
    checkpoint = Checkpoint.open(folder / name)
    dequantized = logits_of(reference_model(checkpoint, "cpu"))
    with pool(checkpoint) as service:
        model = load_model(folder / name, service.address)
        print(
            name,
            typical_error(logits_of(model), dequantized),
            typical_error(dequantized, logits_of(plain(folder / family))),
        )
        assert typical_error(logits_of(model), dequantized) < ROUGH
    assert any(isinstance(module, moeserve.QuantLinear) for module in model.modules())
    # Weights round by 2.7% in 8 bits, as activations do, and by 12% in 4.
    bound = ROUGH * (4 if format == "mxfp4" else 1)
    assert typical_error(dequantized, logits_of(plain(folder / family))) < bound
