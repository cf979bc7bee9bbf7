"""Building a transformers model around experts that live elsewhere."""

import copy
import weakref
from os import PathLike
from typing import Any

import torch
import transformers
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from moeserve.checkpoint.files import read_json
from moeserve.checkpoint.source import Checkpoint
from moeserve.errors import CheckpointError, InvalidRequest
from moeserve.frontends.target import TIMEOUT, Target
from moeserve.frontends.transformers.cores import cpu_shards_here, yielding_cores
from moeserve.frontends.transformers.experts import Forward, replace_experts
from moeserve.frontends.transformers.weights import read_weights


def load_model(
    model: str | PathLike[str],
    address: str,
    *,
    revision: str | None = None,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.bfloat16,
    route: str = "auto",
    token: str | None = None,
    timeout: float = TIMEOUT,
    **options: Any,
) -> PreTrainedModel:
    """`model`, for inference, with its routed experts in the service at `address`.

    The experts' weights are never loaded. `timeout` is how many seconds a layer waits for the
    service; `options`, such as `attn_implementation`, go to transformers' `from_pretrained`.
    """
    dtype = options.pop("torch_dtype", dtype)  # transformers would drop its older name silently
    checkpoint = Checkpoint.open(model, revision)
    client = Target(address, checkpoint.fingerprint, route, timeout).connect(token)
    try:
        call = yielding_cores(client.forward, client.spec, cpu_shards_here(address, token))

        def experts(layer: int, *batch: torch.Tensor) -> torch.Tensor:
            """Every part and copy of the model shares this, and the client lives as long."""
            return call(layer, *batch)

        built = build_model(checkpoint, experts, dtype=dtype, **options).to(device)
    except BaseException:
        client.close()
        raise
    weakref.finalize(experts, client.close)
    built.save_pretrained = _refuse_saving
    return built


def _refuse_saving(*args: Any, **named: Any) -> None:
    raise InvalidRequest("the model's experts are in the pool, so saving it would leave them out")


def build_model(
    checkpoint: Checkpoint,
    experts: Forward,
    quantized: bool = True,  # False: quantized linear layers run dequantized
    dtype: torch.dtype = torch.bfloat16,
    **options: Any,
) -> Any:
    architecture, config = architecture_of(checkpoint)
    with torch.device("meta"):
        skeleton = architecture(copy.deepcopy(config))
    replace_experts(skeleton, checkpoint.stored, experts)
    kept = read_weights(checkpoint, skeleton, quantized)

    def construct(self: Any, *args: Any, **named: Any) -> None:
        architecture.__init__(self, *args, **named)
        replace_experts(self, checkpoint.stored, experts)
        for path in kept.linears:
            self.set_submodule(path, torch.nn.Identity())

    # transformers loads whatever the constructor leaves in a model, and looks its class up by name.
    members = {"__init__": construct, "__module__": architecture.__module__}
    trimmed: Any = type(architecture.__name__, (architecture,), members)
    model, report = trimmed.from_pretrained(
        None,
        config=config,
        state_dict=kept.tensors,
        dtype=dtype,
        generation_config=_generation_config(checkpoint, config),
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **options,
    )
    name = checkpoint.files.model
    if missing := sorted(report["missing_keys"]):
        raise CheckpointError(f"{name} lacks {len(missing)} tensors, the first being {missing[0]}")
    for tensor, found, needed in sorted(report["mismatched_keys"]):
        raise CheckpointError(f"{tensor} is {list(found)}, but the config needs {list(needed)}")
    model.__class__ = architecture
    model.name_or_path = model.config.name_or_path = name
    for path, linear in kept.linears.items():
        model.set_submodule(path, linear)
    if (head := model.get_output_embeddings()) is not None:
        head.register_forward_pre_hook(_dense_rows)
    return model.requires_grad_(False)


def _dense_rows(_: torch.nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    """Given a slice of positions, torch would copy a frozen weight once for each sequence."""
    return inputs[0].flatten().view(inputs[0].shape)


def architecture_of(checkpoint: Checkpoint) -> tuple[Any, PreTrainedConfig]:
    """Only classes that transformers itself has: no code from a checkpoint is run."""
    raw = copy.deepcopy(dict(checkpoint.config))
    for section in (raw, raw.get("text_config") or {}):
        for key in ("quantization_config", "auto_map"):
            section.pop(key, None)
    names = raw.get("architectures") or ["(none)"]
    architecture = getattr(transformers, str(names[0]), None)
    if not (isinstance(architecture, type) and issubclass(architecture, PreTrainedModel)):
        raise CheckpointError(
            f"transformers {transformers.__version__} has no architecture {names[0]}, "
            f"which the config of {checkpoint.files.model} names"
        )
    raw.pop("model_type", None)  # Kimi-K2 has a name of its own for DeepSeek-V3's architecture
    config_class: Any = architecture.config_class
    return architecture, config_class.from_dict(raw)


def _generation_config(checkpoint: Checkpoint, config: PreTrainedConfig) -> GenerationConfig:
    if path := checkpoint.files.find("generation_config.json"):
        return GenerationConfig.from_dict(read_json(path))
    return GenerationConfig.from_model_config(config)
