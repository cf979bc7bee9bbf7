"""What both frontends do before the first token, and the plugin without vLLM."""

import sys
import threading

import pytest

import moeserve
from moeserve.errors import WrongModel
from moeserve.frontends import target
from moeserve.frontends.layers import layer_of
from moeserve.frontends.target import Target
from moeserve.frontends.transformers import load_model
from moeserve.frontends.vllm import options, plugin
from moeserve.router.service import RouterService
from tests import miniatures, synthetic
from tests.frontends.logits import logits_of
from tests.pools import pool


def test_without_an_address_the_plugin_does_nothing(monkeypatch):
    monkeypatch.delenv("MOESERVE_ADDRESS", raising=False)
    plugin.register.__wrapped__()
    assert "moeserve.frontends.vllm.hooks" not in sys.modules


@pytest.mark.parametrize("version", ["0.35.2", "0.37.0", "0.360.0"])
def test_another_vllm_is_refused_by_its_version(monkeypatch, version):
    monkeypatch.setenv("MOESERVE_ADDRESS", "127.0.0.1:50051")
    monkeypatch.setattr(plugin, "version", lambda package: version)
    with pytest.raises(moeserve.InvalidRequest, match=f"0.36, not {version}"):
        plugin.register.__wrapped__()


@pytest.mark.parametrize("text", ["10m", "0", "-1", "nan", "inf"])
def test_a_bad_timeout_is_named(monkeypatch, text):
    monkeypatch.setenv("MOESERVE_TIMEOUT", text)
    with pytest.raises(moeserve.InvalidRequest, match="MOESERVE_TIMEOUT"):
        options.timeout()


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("model.layers.12.mlp.experts.3.up_proj.weight", 12),
        ("language_model.model.layers.0.block_sparse_moe.experts", 0),
        ("layers.7.mlp.experts", 7),
        ("mtp.layers.0.mlp.experts", None),
        ("model.mtp_layers.0.mlp.experts", None),
    ],
)
def test_only_the_decoders_layers_have_a_number(name, layer):
    assert layer_of(name) == layer


def test_a_pool_that_is_loading_is_waited_for_but_a_dead_address_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(target, "CONNECT_TIMEOUT", 0.2)
    with pool(synthetic.write(tmp_path).folder) as service:
        service.services.append(loading := RouterService(service, port=0))
        threading.Timer(1, service.publish).start()
        wanted = Target(loading.address, service.source.fingerprint)
        with wanted.connect() as client:
            assert client.timeout == 600
    with pytest.raises(moeserve.Unavailable, match=loading.address):
        wanted.connect()


@pytest.mark.parametrize("route", ["direct", "router"])
def test_another_model_at_the_same_address_is_refused_on_reconnection(tmp_path, route):
    first, second = (miniatures.write(tmp_path / str(seed), "mixtral", seed) for seed in (0, 1))
    with pool(first) as service:
        model = load_model(first, service.address, route=route)
        logits_of(model)
    with pool(second, port=int(service.address.rpartition(":")[2])), pytest.raises(WrongModel):
        logits_of(model)
