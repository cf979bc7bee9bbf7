"""The plugin inside the real vLLM, on a CPU."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from moeserve.bench.shapes import random_batch
from moeserve.checkpoint.source import Checkpoint
from moeserve.client import Client
from moeserve.frontends.transformers import load_model
from moeserve.shard.server import Limits
from moeserve.wire.credentials import Credentials
from tests import miniatures
from tests.frontends.engines import Engine, EngineError, Server, error_against
from tests.frontends.logits import SAME, edit_config, plain, write_tokenizer
from tests.pools import Gate, eventually, pool

pytestmark = pytest.mark.slow

_M3 = miniatures.FAMILIES["minimax_m3_vl"]["text_config"]
_DENSE = _M3["sparse_attention_config"] | {"sparse_attention_freq": [0, 0, 0]}
KEYS = {
    # Real checkpoints have these and vLLM needs them, but transformers does not write them.
    "minimax_m2": {"rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True},
    # vLLM's sparse attention needs a GPU.
    "minimax_m3_vl": {"text_config": _M3 | {"sparse_attention_config": _DENSE}},
}
FAMILIES = """qwen2_moe qwen3_moe qwen3_next qwen3_5_moe_text deepseek_v2 deepseek_v3 deepseek_v32
glm4_moe mixtral minimax_m2 minimax_m3_vl llama4_text gpt_oss olmoe"""


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with Engine(tmp_path_factory.mktemp("engine") / "log", "set by each test") as started:
        yield started


def at(service, **more):
    return {"MOESERVE_ADDRESS": service.address, "MOESERVE_TIMEOUT": "", **more}


def exact_pool(folder, **options):
    return pool(Checkpoint.open(folder, quant="bf16"), **options)


def tokens_sent(service, layer):
    """Each token counts once for each of its two experts."""
    return sum(shard.load()[layer].sum() for shard in service.shards.values()) / 2


@pytest.fixture
def qwen(tmp_path):
    return miniatures.write(tmp_path / "qwen", "qwen3_moe")


@pytest.mark.parametrize("family", FAMILIES.split())
def test_a_family_agrees_with_transformers_and_holds_no_experts(engine, family, tmp_path):
    folder = miniatures.write(tmp_path, family, **KEYS.get(family, {}))
    # In bf16, transformers' own Qwen3-Next is already 0.018 from its fp32 answer.
    reference = plain(folder).float() if family == "qwen3_next" else plain(folder)
    with exact_pool(folder) as service:
        engine.load(folder, at(service), language_model_only=True)
        assert error_against(reference, engine.generate()) < SAME
    sizes = engine.call("parameters")
    assert {size for name, size in sizes.items() if "routed_experts.w" in name} == {0}


def test_a_quantized_checkpoint_agrees_with_its_dequantized_twin(engine, tmp_path):
    folder, twin = miniatures.write_quantized(tmp_path, "gpt-oss-mxfp4")
    with pool(folder) as service:
        engine.load(folder, at(service))
        assert error_against(plain(twin), engine.generate()) < SAME


def test_torch_compile_leaves_the_call_to_the_pool_in_place(engine, qwen):
    compiled = {"mode": 3, "backend": "eager", "custom_ops": ["none"]}
    with exact_pool(qwen) as service:
        engine.load(qwen, at(service), enforce_eager=False, compilation_config=compiled)
        assert error_against(plain(qwen), engine.generate()) < SAME


def test_multi_token_prediction_keeps_the_answers(engine, tmp_path):
    folder = miniatures.write(tmp_path, "deepseek_v3", num_hidden_layers=4)
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    for name in ("enorm", "hnorm", "shared_head.norm"):
        tensors[f"model.layers.3.{name}.weight"] = torch.ones(256).bfloat16()
    tensors["model.layers.3.eh_proj.weight"] = torch.randn(256, 512).bfloat16() / 20
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, num_hidden_layers=3, num_nextn_predict_layers=1)
    with exact_pool(folder) as service:
        drafting = {"method": "mtp", "num_speculative_tokens": 1}
        engine.load(folder, at(service), speculative_config=drafting)
        before = tokens_sent(service, 1)
        answers = engine.generate(count=1)
        assert tokens_sent(service, 1) - before > 32 + 5  # the drafts were checked as well
        assert error_against(load_model(folder, service.address), answers) < SAME


def write_adapter(folder, module, inputs, outputs):
    folder.mkdir()
    name = f"base_model.model.model.layers.0.{module}"
    a, b = torch.randn(8, inputs) / 8, torch.randn(outputs, 8) / 8
    weights = {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": [module.rpartition(".")[2]]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return b @ a


def test_lora_applies_to_attention_and_is_refused_on_experts(engine, qwen, tmp_path):
    model = plain(qwen)
    change = write_adapter(tmp_path / "attention", "self_attn.o_proj", 256, 256)
    model.model.layers[0].self_attn.o_proj.weight.data += change
    write_adapter(tmp_path / "experts", "mlp.experts.0.down_proj", 256, 256)
    with exact_pool(qwen) as service:
        engine.load(qwen, at(service), enable_lora=True, lora_target_modules=["o_proj"])
        assert error_against(model, engine.generate(adapter=str(tmp_path / "attention"))) < SAME
        with pytest.raises(EngineError, match="LoRA cannot reach the pool's experts"):
            engine.generate(adapter=str(tmp_path / "experts"))


def test_a_restart_stalls_generation_and_a_lasting_outage_ends_it(engine, qwen):
    with exact_pool(qwen) as service:
        engine.load(qwen, at(service, MOESERVE_TIMEOUT="8"))
        expected = engine.generate(count=1)
        service.shards[0].stop(0)
        threading.Timer(1, service.start_shard, [0]).start()
        assert engine.generate(count=1) == expected
        service.shards[0].stop(0)
        with pytest.raises(EngineError, match="shard 0"):
            engine.generate()


def test_overload_slows_generation_and_does_not_end_it(engine, qwen):
    limits = Limits(queue_bytes=320 << 10, windows=0)  # room for one prefill of 512 tokens
    with (
        exact_pool(qwen, shards=1, limits=limits) as service,
        Client(service.address) as rival,
        ThreadPoolExecutor() as threads,
    ):
        engine.load(qwen, at(service))
        shard = service.shards[0]
        refusals = partial(
            shard.metrics.registry.get_sample_value,
            "moeserve_shard_dropped_total",
            {"cause": "overloaded"},
        )
        gate = Gate(shard)
        try:
            hog = rival.submit(0, *random_batch(rival.spec, 512))
            assert gate.entered.wait(30)
            answers = threads.submit(engine.generate, count=8)
            eventually(lambda: refusals() >= 3)
            assert not answers.done()
        finally:
            gate.open()
        hog.result()
        assert answers.result() == engine.generate(count=8)


def test_reloading_weights_is_refused_before_any_changes(engine, qwen, tmp_path):
    other = miniatures.write(tmp_path / "other", "qwen3_moe", seed=1)
    with exact_pool(qwen) as service:
        engine.load(qwen, at(service))
        with pytest.raises(EngineError, match="reload_weights cannot reach"):
            engine.call("reload", weights_path=str(other))
        assert error_against(plain(qwen), engine.generate()) < SAME


def test_start_up_stops_at_a_wrong_model_token_or_address(engine, qwen, tmp_path):
    other = miniatures.write(tmp_path / "other", "qwen3_moe", seed=1)
    with pool(qwen, credentials=Credentials(token="right")) as service:
        for model, token, cause in [(other, "right", "different model"), (qwen, "wrong", "token")]:
            with pytest.raises(EngineError, match=cause):
                engine.load(model, at(service, MOESERVE_TOKEN=token), "check")
    with pytest.raises(EngineError, match=service.address):
        engine.load(qwen, at(service, MOESERVE_TIMEOUT="1"), "check")


def test_expert_parallelism_is_switched_off_and_timeouts_outlast_the_wait(engine, qwen):
    with pool(qwen) as service:
        options = {"enable_expert_parallel": True, "enable_eplb": True, "tensor_parallel_size": 2}
        options["hf_overrides"] = {"max_position_embeddings": 1024}
        found = engine.load(qwen, at(service, MOESERVE_TIMEOUT="900"), "check", **options)
        assert found == {"expert_parallel": False, "timeouts": [960, 960]}
        assert "--enable-expert-parallel is off; --enable-eplb is off" in engine.log.read_text()
        for options, flag in [
            ({"enable_lora": True}, "--lora-target-modules"),
            ({"hf_overrides": {"swiglu_limit": 1.0}}, "--hf-overrides"),
            ({"enable_elastic_ep": True}, "--enable-elastic-ep"),
            ({"load_format": "sharded_state"}, "--load-format"),
        ]:
            with pytest.raises(EngineError, match=flag):
                engine.load(qwen, at(service), "check", **options)


def test_tensor_and_data_parallel_servers_share_a_pool_and_send_each_token_once(tmp_path):
    folder = write_tokenizer(miniatures.write(tmp_path / "model", "deepseek_v3"))
    with (
        exact_pool(folder) as service,
        Engine(tmp_path / "tp", service.address) as tensor_parallel,
        Server(
            tmp_path / "dp", folder, service.address, data_parallel_size=2, api_server_count=1
        ) as data_parallel,
        ThreadPoolExecutor() as threads,
    ):
        tensor_parallel.load(folder, tensor_parallel_size=2)
        data_parallel.generate(count=1, tokens=1)
        before = tokens_sent(service, 1)
        calls = [threads.submit(tensor_parallel.generate)] + [
            threads.submit(data_parallel.generate, headers={"X-data-parallel-rank": rank})
            for rank in "01"
        ]
        answers = [call.result() for call in calls]
        assert tokens_sent(service, 1) - before == 3 * 3 * (32 + 5)
        model = load_model(folder, service.address)
        for each in answers:
            assert error_against(model, each) < SAME
