import copy
import gc

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import moeserve
from moeserve.checkpoint.source import Checkpoint
from moeserve.errors import WrongModel
from moeserve.frontends.transformers import load_model
from moeserve.frontends.transformers.evaluation import reference_model
from moeserve.frontends.transformers.experts import PoolExperts
from tests import miniatures
from tests.frontends.logits import (
    CLOSE,
    ROUGH,
    SAME,
    edit_config,
    logits_of,
    plain,
    prompts,
    typical_error,
    write_tokenizer,
)
from tests.pools import pool

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = write_tokenizer(miniatures.write(tmp_path_factory.mktemp("qwen"), "qwen3_moe"))
    with pool(Checkpoint.open(folder, quant="bf16")) as service:
        yield folder, service.address


@pytest.mark.parametrize("family", miniatures.FAMILIES)
def test_a_family_gives_the_same_logits_as_without_moeserve(family, tmp_path):
    folder = miniatures.write(tmp_path, family)
    expected = logits_of(plain(folder))
    for quant, tolerance in [("bf16", SAME), ("fp8-block", CLOSE)]:
        with pool(Checkpoint.open(folder, quant=quant)) as service:
            model = load_model(folder, service.address)
            assert typical_error(logits_of(model), expected) < tolerance

    # The bounds mean something only if the routed experts matter.
    for module in model.modules():
        if isinstance(module, PoolExperts):
            module.call = lambda layer, hidden, ids, weights: torch.zeros_like(hidden)
    assert typical_error(logits_of(model), expected) > 1.5 * CLOSE


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", miniatures.QUANTIZED)
def test_a_quantized_checkpoint_agrees_with_its_dequantized_twin(name, device, tmp_path):
    folder, twin = miniatures.write_quantized(tmp_path, name)
    checkpoint, expected = Checkpoint.open(folder), logits_of(plain(twin))
    assert typical_error(logits_of(reference_model(checkpoint, device)), expected) < SAME
    with pool(checkpoint) as service:
        model = load_model(folder, service.address, device=device)
        assert typical_error(logits_of(model), expected) < ROUGH
        ids = model.generate(prompts(1).to(device), max_new_tokens=3, min_new_tokens=3)
        assert ids.shape == (1, 35)

        linears = [module for module in model.modules() if isinstance(module, moeserve.QuantLinear)]
        stored = checkpoint.quantized_linears()
        assert len(linears) == sum(".layers.3." not in name for name in stored)  # 3 predicts ahead
        if device == "cpu":
            for linear in linears:
                linear.fp8_activations = False
            assert typical_error(logits_of(model), expected) < CLOSE / 1.5


def test_kimi_k2_runs_as_deepseek_v3(tmp_path):
    folder = miniatures.write(tmp_path, "deepseek_v3")
    expected = logits_of(plain(folder))
    edit_config(folder, model_type="kimi_k2", auto_map={"AutoConfig": "absent.Config"})
    with pool(Checkpoint.open(folder, quant="bf16")) as service:
        assert typical_error(logits_of(load_model(folder, service.address)), expected) < SAME


def test_expert_weights_are_neither_read_nor_held(qwen, monkeypatch):
    names, read = [], Checkpoint.read_tensor
    monkeypatch.setattr(Checkpoint, "read_tensor", lambda c, n: names.append(n) or read(c, n))
    monkeypatch.delattr(Checkpoint, "read")
    model = load_model(*qwen)
    kept = {name for name in plain(qwen[0]).state_dict() if ".experts." not in name}
    assert set(names) == set(model.state_dict()) == kept


@pytest.mark.parametrize("route", ["direct", "router"])
def test_generate_and_pipelines_work_on_the_model(qwen, route):
    folder, address = qwen
    model = load_model(folder, address, route=route, attn_implementation="eager")
    assert type(model) is transformers.Qwen3MoeForCausalLM
    assert model.config._attn_implementation == "eager"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    run = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")
    [answer] = run("Hello", max_new_tokens=4, do_sample=False, return_tensors=True)
    ids = torch.tensor([answer["generated_token_ids"]])
    assert ids.shape == (1, 9)
    assert logits_of(model, ids)[0, 4:-1].argmax(-1).tolist() == ids[0, 5:].tolist()


def test_parts_and_copies_keep_the_client_until_the_last_has_gone(qwen, monkeypatch):
    closed, close = [], moeserve.Client.close
    monkeypatch.setattr(moeserve.Client, "close", lambda client: closed.append(close(client)))
    gc.collect()
    closed.clear()
    base = load_model(*qwen).model
    expected, twin = base(prompts()).last_hidden_state, copy.deepcopy(base)
    del base
    gc.collect()
    assert torch.equal(twin(prompts()).last_hidden_state, expected)
    del twin
    gc.collect()
    assert len(closed) == 1


def test_a_model_without_its_experts_is_not_saved(qwen, tmp_path):
    with pytest.raises(moeserve.InvalidRequest, match="would leave them out"):
        load_model(*qwen).save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_loading_leaves_transformers_as_it_was(qwen):
    load_model(*qwen)
    assert any(".experts." in name for name in plain(qwen[0]).state_dict())


def test_a_model_of_the_same_sizes_is_refused(qwen, tmp_path):
    with pytest.raises(WrongModel):
        load_model(miniatures.write(tmp_path, "qwen3_moe", seed=1), qwen[1])


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (None, "lacks .*layers.1.self_attn.o_proj"),
        (torch.zeros(3, 3), r"o_proj.weight is \[3, 3\]"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(qwen, tmp_path, replacement, message):
    folder = miniatures.write(tmp_path, "qwen3_moe")
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    tensors["model.layers.1.self_attn.o_proj.weight"] = replacement
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")
    with pytest.raises(moeserve.CheckpointError, match=message):
        load_model(folder, qwen[1])


def test_an_architecture_that_needs_the_checkpoints_code_is_refused(qwen, tmp_path):
    edit_config(miniatures.write(tmp_path, "qwen3_moe"), architectures=["HomeMadeForCausalLM"])
    with pytest.raises(moeserve.CheckpointError, match="no architecture HomeMadeForCausalLM"):
        load_model(tmp_path, qwen[1])


def test_configs_saved_on_windows_load(qwen, tmp_path):
    folder = miniatures.write(tmp_path, "qwen3_moe")
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert logits_of(load_model(folder, qwen[1])).equal(logits_of(load_model(*qwen)))


def test_the_last_positions_logits_need_no_copy_of_the_vocabulary(qwen):
    model = load_model(*qwen)
    with torch.profiler.profile(record_shapes=True) as profile:
        model(input_ids=torch.ones(3, 5, dtype=torch.long), logits_to_keep=1)
    batched = [3, *model.lm_head.weight.T.shape]
    assert not [event.name for event in profile.events() if batched in event.input_shapes]


def test_the_older_name_of_dtype_is_not_ignored(qwen):
    assert load_model(*qwen, torch_dtype=torch.float32).dtype == torch.float32
