import json

import pytest
from typer.testing import CliRunner

from moeserve.cli.main import app


@pytest.mark.slow
def test_the_loading_benchmark_times_each_stage():
    options = "--shape 4,2,128,256 --layers 3 --format mxfp8 --shards 2 --tp 2 --repeats 1 --json"
    done = CliRunner().invoke(app, ["bench", "loading", *options.split()], catch_exceptions=False)
    result = json.loads(done.stdout)
    assert (result["format"], result["tensors"]) == ("mxfp8", 3 * 4 * 6)
    assert result["bytes"] > 3 * 4 * 3 * 128 * 256
    assert result["read_seconds"] > 0 and result["load_seconds"] > 0
