"""Checkpoints written by the real llm-compressor, auto-round and ModelOpt, for slow tests.

Under `folder()`: NAME/ is each of `JOBS`, NAME.safetensors its modules as another library
dequantizes them, and FAMILY/ the 16-bit model that it was made from. groups.safetensors holds
awkward MX groups, and torchao.safetensors what torchao makes of them.
"""

import atexit
import json
import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests import miniatures

PYTHON = Path(__file__).parents[1] / ".tools/quantizers/bin/python"

# The function in run_quantizers.py, the family, the tool's scheme, and the resulting format.
JOBS = {
    "llmcompressor-block": ("model_free", "qwen3_moe", "FP8_BLOCK", "fp8-block"),
    "llmcompressor-channel": ("model_free", "qwen3_moe", "FP8_DYNAMIC", "fp8-channel"),
    "llmcompressor-tensor": ("model_free", "qwen3_moe", "tensor-token", "fp8-tensor"),
    "llmcompressor-mxfp8": ("model_free", "qwen3_moe", "MXFP8", "mxfp8"),
    "llmcompressor-mxfp8-a16": ("model_free", "qwen3_moe", "MXFP8A16", "mxfp8"),
    "llmcompressor-mxfp4": ("model_free", "qwen3_moe", "MXFP4", "mxfp4"),
    "llmcompressor-mxfp4-a16": ("model_free", "qwen3_moe", "MXFP4A16", "mxfp4"),
    "llmcompressor-mixtral": ("oneshot", "mixtral", "FP8_BLOCK", "fp8-block"),
    "llmcompressor-granite": ("oneshot", "granitemoe", "FP8_DYNAMIC", "fp8-channel"),
    "llmcompressor-gpt-oss": ("oneshot", "gpt_oss", "FP8_DYNAMIC", "fp8-channel"),
    "llmcompressor-llama4": ("oneshot", "llama4_text", "FP8_DYNAMIC", "fp8-channel"),
    "auto-round-mxfp8": ("auto_round", "qwen3_moe", "MXFP8", "mxfp8"),
    "auto-round-mxfp4": ("auto_round", "qwen3_moe", "MXFP4", "mxfp4"),
    "modelopt-tensor": ("modelopt", "qwen3_moe", "FP8_DEFAULT_CFG", "fp8-tensor"),
    "modelopt-channel": ("modelopt", "qwen3_moe", "FP8_PER_CHANNEL_PER_TOKEN_CFG", "fp8-channel"),
    "modelopt-block": ("modelopt", "qwen3_moe", "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", "fp8-block"),
    "modelopt-mxfp8": ("modelopt", "qwen3_moe", "MXFP8_DEFAULT_CFG", "mxfp8"),
}


@cache
def folder():
    """Made once in a run of the tests."""
    assert PYTHON.exists(), "run `make tools` first"
    root = Path(tempfile.mkdtemp(prefix="moeserve-quantizers-"))
    atexit.register(shutil.rmtree, root)
    for family in {family for _, family, _, _ in JOBS.values()}:
        miniatures.write(root / family, family)
    (root / "jobs.json").write_text(json.dumps(JOBS))
    save_file(_groups(), root / "groups.safetensors")
    done = subprocess.run(
        [PYTHON, "-I", Path(__file__).with_name("run_quantizers.py"), root],
        cwd=root,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return root


def _groups():
    """Every bf16 magnitude from 2^-100 to 2^100 leads a group; then Gaussian fp32, and zeros."""
    generator = torch.Generator().manual_seed(0)
    leaders = torch.arange(27 << 7, 227 << 7, dtype=torch.int16).view(torch.bfloat16).float()
    spread = torch.rand(len(leaders), 32, generator=generator).mul_(-20).exp2_()
    spread[:, 0] = 1
    signs = torch.randn(spread.shape, generator=generator).sign_()
    return {
        "bf16": (leaders[:, None] * spread * signs).bfloat16(),
        "fp32": torch.randn(4096, 128, generator=generator) * 0.02,
        "zeros": torch.zeros(2, 64),
    }
