"""Runs in the quantizers' own venv: `python run_quantizers.py FOLDER`; see `quantizers.py`."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

IGNORED = ["lm_head", "model.embed_tokens", r"re:.*\.gate$", "re:.*router.*"]


def load(source):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(source)


def modules_of(folder):
    """The quantized modules' tensors."""
    modules = {}
    for file in folder.glob("*.safetensors"):
        for name, tensor in load_file(file).items():
            module, _, part = name.rpartition(".")
            modules.setdefault(module, {})[part] = tensor
    return {module: parts for module, parts in modules.items() if "weight_scale" in parts}


def decompressed(folder):
    """The weights according to compressed-tensors."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig

    declared = json.loads((folder / "config.json").read_text())["quantization_config"]
    config = QuantizationConfig.model_validate(declared)
    (scheme,) = config.config_groups.values()
    compressor = BaseCompressor.get_value_from_registry(scheme.format or config.format)
    modules = modules_of(folder)
    return {name: compressor.decompress(parts, scheme)["weight"] for name, parts in modules.items()}


def model_free(source, folder, scheme):
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from llmcompressor import model_free_ptq

    if scheme == "tensor-token":
        scheme = QuantizationScheme(
            targets=["Linear"],
            weights=QuantizationArgs(type="float", strategy="tensor"),
            input_activations=QuantizationArgs(type="float", strategy="token", dynamic=True),
        )
    model_free_ptq(source, folder, scheme, ignore=IGNORED, max_workers=1)
    return decompressed(folder)


def oneshot(source, folder, scheme):
    """Through transformers, which renames the experts. Layer 1's stay in 16 bits."""
    import llmcompressor
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model = load(source)
    ignored = [*IGNORED, r"re:.*layers\.1\..*experts"]
    recipe = QuantizationModifier(targets="Linear", scheme=scheme, ignore=ignored)
    llmcompressor.oneshot(model=model, recipe=recipe)
    model.save_pretrained(folder, save_compressed=True)
    return decompressed(folder)


def auto_round(source, folder, scheme):
    """Returns the weights according to torchao."""
    from auto_round import AutoRound
    from torchao.prototype.mx_formats.mx_tensor import to_dtype

    tool = AutoRound(str(source), scheme=scheme, iters=0, disable_opt_rtn=True, device_map="cpu")
    tool.quantize_and_save(str(folder), format="auto_round")
    name, element = ("weight", torch.float8_e4m3fn)
    if scheme == "MXFP4":
        name, element = ("weight_packed", torch.float4_e2m1fn_x2)
    return {
        module: to_dtype(
            parts[name], parts["weight_scale"].view(torch.float8_e8m0fnu), element, 32, torch.float
        )
        for module, parts in modules_of(folder).items()
    }


def modelopt(source, folder, scheme):
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint

    model = load(source)
    text = torch.randint(model.config.vocab_size, (2, 128))
    quantization.quantize(model, getattr(quantization, scheme), lambda model: model(text))
    export_hf_checkpoint(model, export_dir=folder)
    return {}


def torchao(root):
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    results = {}
    for name, groups in load_file(root / "groups.safetensors").items():
        for rule in ScaleCalculationMode:
            scales, values = to_mx(groups, torch.float8_e4m3fn, 32, rule)
            results[f"{name}.{rule.name.lower()}.scales"] = scales.view(torch.uint8)
            results[f"{name}.{rule.name.lower()}.values"] = values.view(torch.uint8)
    save_file(results, root / "torchao.safetensors")


def main(root):
    torch.manual_seed(0)
    tools = {tool.__name__: tool for tool in (model_free, oneshot, auto_round, modelopt)}
    for name, (tool, family, scheme, _) in json.loads((root / "jobs.json").read_text()).items():
        weights = tools[tool](root / family, root / name, scheme)
        weights = {module: weight.contiguous() for module, weight in weights.items()}
        save_file(weights, root / f"{name}.safetensors")
    torchao(root)


if __name__ == "__main__":  # auto-round spawns processes, which import this file
    main(Path(sys.argv[1]))
