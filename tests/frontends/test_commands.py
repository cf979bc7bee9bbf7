"""`moeserve generate` and `moeserve eval`."""

import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

import moeserve
from moeserve.checkpoint.source import Checkpoint
from moeserve.cli import eval as evaluate
from moeserve.cli import generate
from moeserve.frontends.transformers import load_model
from moeserve.frontends.transformers.evaluation import cut_batches, read_text
from tests import miniatures
from tests.frontends.logits import logits_of, write_tokenizer
from tests.pools import pool

TEXT = "Ein Text über Experten,\nin zwei Zeilen.\n" * 4


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = write_tokenizer(miniatures.write(tmp_path_factory.mktemp("olmoe"), "olmoe"))
    with pool(Checkpoint.open(folder)) as service:
        yield str(folder), service.address


def test_generate_prints_the_models_continuation(served, capsys):
    folder, address = served
    generate.command(folder, "Hello", address, max_tokens=12)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([tokenizer.encode("Hello")])
    ids = load_model(folder, address).generate(ids, max_new_tokens=12, do_sample=False)
    assert capsys.readouterr().out == tokenizer.decode(ids[0, 5:], skip_special_tokens=True) + "\n"


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (" ", {}, "empty"),
        ("x" * 600, {}, "600 tokens.*512"),
        ("bad \udcff byte", {}, "UTF-8"),
        ("Hi", {"shards": 2}, "--shards cannot change a running service"),
        ("Hi", {"route": "fast"}, "--route"),
        ("Hi", {"temperature": math.nan}, "--temperature"),
    ],
)
def test_generate_names_what_is_wrong(served, prompt, options, message):
    with pytest.raises(moeserve.InvalidRequest, match=message):
        generate.command(served[0], prompt, served[1], **options)


def test_a_model_without_a_tokenizer_is_named(tmp_path):
    with pytest.raises(moeserve.CheckpointError, match="tokenizer"):
        generate.command(str(miniatures.write(tmp_path, "qwen3_moe")), "Hi")


def test_eval_agrees_with_figures_computed_from_plain_transformers(served, tmp_path, capsys):
    folder, address = served
    (tmp_path / "text").write_text(TEXT)
    evaluate.command(folder, tmp_path / "text", connect=address, as_json=True)
    figures = json.loads(capsys.readouterr().out)

    ids = torch.tensor([AutoTokenizer.from_pretrained(folder).encode(TEXT)])
    models = AutoModelForCausalLM.from_pretrained(folder), load_model(folder, address)
    exact, ours = (logits_of(model, ids)[0, :-1].log_softmax(-1) for model in models)
    loss = torch.nn.functional.nll_loss
    kl = torch.nn.functional.kl_div(ours, exact, reduction="batchmean", log_target=True)
    assert figures["tokens"] == len(TEXT.encode()) - 1
    assert figures["perplexity"] == pytest.approx(math.exp(loss(ours, ids[0, 1:])), rel=1e-3)
    assert figures["reference_perplexity"] == pytest.approx(
        math.exp(loss(exact, ids[0, 1:])), rel=0.01
    )
    assert figures["kl"] == pytest.approx(kl.item(), rel=0.3)
    assert 0.7 < figures["top1_agreement"] <= 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "text").write_text(TEXT, encoding=encoding, newline=newline)
    assert read_text(tmp_path / "text", 1000) == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "0 tokens"),
        (TEXT.encode("utf-16"), "UTF-8"),
        (b"p\0l\0a\0i\0n\0", "UTF-8"),
        (TEXT.encode("cp1252"), "UTF-8"),
    ],
)
def test_eval_names_what_is_wrong_with_the_text(served, tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(moeserve.InvalidRequest, match=message):
        evaluate.command(served[0], tmp_path / "text", connect=served[1])


@given(st.integers(2, 6000), st.integers(2, 3000), st.integers(2, 6000))
def test_windows_cover_the_text_in_order(length, window, limit):
    batches = cut_batches(lambda *_, **__: {"input_ids": list(range(length))}, "", window, limit)
    ids, wanted = torch.cat([batch.flatten() for batch in batches]).tolist(), min(length, limit)
    assert ids == list(range(wanted - (wanted % window == 1)))  # a lone token predicts nothing
    assert all(2 <= batch.shape[1] <= window for batch in batches)
