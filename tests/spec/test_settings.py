from pathlib import Path

import pytest

from moeserve import InvalidRequest
from moeserve.spec.settings import Settings


def test_text_from_a_command_line_becomes_typed_values():
    parsed = Settings.parse({"model": Path("m"), "shards": "4", "spare": "0.1", "insecure": "True"})
    assert parsed == Settings("m", shards=4, spare=0.1, insecure=True)
    assert Settings.parse({"model": "m", "insecure": "false"}).insecure is False


def test_the_shard_count_defaults_to_the_fewest_that_can_work():
    assert Settings.parse({"model": "m", "tp": "2", "copies": 3}).shards == 6


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"shard": 2}, "unknown setting shard; the settings are model, "),
        ({"shards": 0}, "--shards is 0; it must be from 1"),
        ({"shards": 10**9}, "from 1 to 1024"),
        ({"shards": 2.5}, "--shards is 2.5; it must be a whole number"),
        ({"shards": True}, "whole number"),
        ({"shards": None}, "whole number"),
        ({"shards": 3, "tp": 2}, "use --shards 2, 4, 6"),
        ({"shards": 2, "tp": 2, "copies": 2}, "use --shards 4, 6, 8"),
        ({"tp": 0}, "--tp is 0"),
        ({"copies": 10**9}, "--copies is 1000000000"),
        ({"port": 70000}, "--port is 70000"),
        ({"spare": "nan"}, "--spare is nan"),
        ({"gpus_per_shard": 2}, "--gpus-per-shard is 2.0"),
        ({"device": "gpu"}, "use one of auto, cpu, cuda"),
        ({"quant": "fp8"}, "use one of auto, fp8-block"),
        ({"insecure": "no"}, "true or false"),
        ({"host": ""}, "--host is ''"),
        ({"name": "a/b"}, "--name 'a/b'"),
    ],
)
def test_a_bad_setting_is_refused_by_name(values, message):
    with pytest.raises(InvalidRequest, match=message):
        Settings.parse({"model": "m", **values})


def test_the_model_is_required():
    with pytest.raises(InvalidRequest, match="model is missing"):
        Settings.parse({})
