"""A trained model, with FP8 experts on Ray shards."""

import json
import subprocess
import sys
from pydoc_data.topics import topics

import pytest
import torch

import moeserve
from moeserve.frontends.transformers import load_model
from tests.frontends.engines import Server
from tests.frontends.logits import GRANITE, logits_of
from tests.manual import run_example

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def address():
    with moeserve.serve(GRANITE, shards=2, device="cpu", port=0) as service:
        yield service.address


def chat(server, question):
    # Without a system message, Granite's template puts today's date into the prompt.
    system = {"role": "system", "content": "You are a helpful assistant."}
    return server.post(
        "/v1/chat/completions",
        messages=[system, {"role": "user", "content": question}],
        temperature=0,
        max_tokens=20,
        logprobs=True,
        return_token_ids=True,
    )


def differences_from(model, reply):
    [choice] = reply["choices"]
    answer = torch.tensor(choice["token_ids"])
    sequence = torch.tensor([reply["prompt_token_ids"] + choice["token_ids"][:-1]])
    expected = logits_of(model, sequence)[0, -len(answer) :].log_softmax(-1)
    found = torch.tensor([token["logprob"] for token in choice["logprobs"]["content"]])
    return (found - expected.gather(1, answer[:, None])[:, 0]).abs()


def test_vllm_serve_answers_a_chat_like_the_transformers_frontend(address, tmp_path):
    questions = (
        "What is the capital of France, and which river flows through it?",
        "Why is the sky blue?",
    )
    # In bf16 the frontends' own rounding is as large as the bounds: logits come in steps of 0.125.
    with Server(tmp_path / "log", GRANITE, address, dtype="float32") as server:
        model = load_model(GRANITE, address, dtype=torch.float32)
        replies = [chat(server, question) for question in questions]
    assert "Paris" in replies[0]["choices"][0]["message"]["content"]
    differences = torch.cat([differences_from(model, reply) for reply in replies])
    assert differences.mean() < 0.05
    assert differences.max() < 0.5


def test_eval_finds_that_quality_holds(address, tmp_path):
    (tmp_path / "text").write_text("\n".join(topics.values()))
    options = ["--text", tmp_path / "text", "--max-tokens=1024", "--connect", address, "--json"]
    command = [sys.executable, "-m", "moeserve", "eval", GRANITE, *options]
    figures = json.loads(subprocess.check_output(command))
    assert figures["perplexity"] == pytest.approx(figures["reference_perplexity"], rel=0.015)
    assert 0 < figures["kl"] < 0.015
    assert figures["reference_perplexity"] < 20


def test_the_manuals_example_runs(address, capsys):
    run_example("docs/frontends.md", 0, address)
    assert "Paris" in capsys.readouterr().out
