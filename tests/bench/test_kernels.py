import json

import pytest
from typer.testing import CliRunner

from moeserve.cli.main import app
from moeserve.errors import InvalidRequest


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", "kernels", *arguments], catch_exceptions=False)


def test_each_case_is_a_json_line_with_its_time_and_error():
    output = bench("--shape", "4,2,256,128", "--tokens", "70,1", "--peer", "none", "--json").stdout
    rows = [json.loads(line) for line in output.splitlines()]
    cases = [(row["shape"], row["format"], row["tokens"]) for row in rows]
    assert cases == [
        ("4,2,256,128", f, tokens) for f in ("fp8-block", "mxfp8") for tokens in (1, 70)
    ]
    assert all(row["us"] > 0 and 0.01 < row["error"] < 0.06 for row in rows)


@pytest.mark.parametrize(
    "arguments",
    [("--shape", "2,4,128,128"), ("--shape", "big"), ("--tokens", "0"), ("--peer", "marlin")],
)
def test_a_bad_option_is_named(arguments):
    with pytest.raises(InvalidRequest, match=arguments[1]):
        bench(*arguments)
