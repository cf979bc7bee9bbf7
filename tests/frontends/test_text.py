import time

import pytest
from huggingface_hub import hf_hub_download

from moeserve.checkpoint.source import Checkpoint
from moeserve.frontends.transformers.text import load_tokenizer
from tests import miniatures
from tests.checkpoint.test_hub import FIRST, NAME, hub  # noqa: F401
from tests.frontends.logits import write_tokenizer


def test_a_cached_tokenizer_loads_at_once_when_the_hub_is_out_of_reach(hub, monkeypatch):  # noqa: F811
    folder = write_tokenizer(miniatures.write(hub.root / FIRST, "qwen3_moe"))
    for path in folder.glob("*.json"):
        hf_hub_download(NAME, path.name)
    hub.shutdown()
    hub.server_close()
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("it waited to try again"))
    cached, local = (load_tokenizer(Checkpoint.open(model)) for model in (NAME, folder))
    assert cached.get_vocab() == local.get_vocab()
