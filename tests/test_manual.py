import re
import shlex
import sys

import pytest
import torch
import typer

from moeserve.cli.main import app
from moeserve.kernels.reference import relative_error
from moeserve.v1 import experts_pb2, experts_pb2_grpc
from tests import synthetic
from tests.manual import PAGES, blocks, run_example
from tests.pools import pool


@pytest.fixture
def model(tmp_path):
    return synthetic.write(tmp_path)


@pytest.fixture
def served(model, tmp_path):
    with pool(tmp_path) as started:
        yield started


def test_the_readme_calls_a_layer(model, served):
    ran = run_example("README.md", 0, served.address)
    expected = model.reference(0, ran["hidden"], ran["ids"], ran["weights"])
    assert relative_error(ran["y"], expected) < 0.06


def test_the_client_example_overlaps_a_micro_batch(model, served):
    hidden, ids, weights = model.batch(100)
    names = {"layer": 1, "hidden": hidden, "topk_ids": ids, "topk_weights": weights}
    y = run_example("docs/api.md", 0, served.address, **names)["y"]
    assert relative_error(y, model.reference(1, hidden, ids, weights)[:64]) < 0.06


def test_the_admin_example_reaches_the_controller(served):
    run_example("docs/api.md", 1, served.address)
    assert served.admin_calls == [("scale", 4), ("rebalance",)]


def test_the_grpc_example_gets_one_experts_output(model, served, monkeypatch):
    monkeypatch.setitem(sys.modules, "experts_pb2", experts_pb2)
    monkeypatch.setitem(sys.modules, "experts_pb2_grpc", experts_pb2_grpc)
    y = torch.tensor(run_example("docs/api.md", 2, served.address)["y"])
    expected = model.reference(0, torch.ones(1, 256), torch.tensor([[3]]), torch.ones(1, 1))
    assert relative_error(y, expected[0]) < 0.06


def test_the_operators_example_runs():
    assert run_example("docs/kernels.md")["values"].dtype == torch.float8_e4m3fn


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_line_is_one_that_the_program_takes(page):
    text = "".join(blocks(page, r"\w*")).replace("\\\n", " ")
    for line in re.findall(r"^(?:\$ |\S+=\S+ )*moeserve (.*)", text, re.MULTILINE):
        command, words = typer.main.get_command(app), shlex.split(line, comments=True)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context(line, words)  # raises on an unknown option or a bad value


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings}
