"""Kernel tests run on a GPU where there is one, and in Triton's interpreter elsewhere."""

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

from moeserve.kernels import tiles
from moeserve.kernels.gpu import describe_gpu
from tests.kernels.offline import properties

TORCH_TYPES = {
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.bfloat16: torch.bfloat16,
    tl.float16: torch.float16,
    tl.float32: torch.float32,
}


def convert(handle, dtype):
    source = torch.from_numpy(np.array(handle.data, order="C").reshape(-1).view(np.uint8))
    values = source.view(TORCH_TYPES[handle.dtype.scalar]).to(TORCH_TYPES[dtype])
    data = values.view(torch.uint8).numpy().view(interpreter._get_np_dtype(dtype))
    return interpreter.TensorHandle(data.reshape(handle.data.shape), dtype)


def mend_interpreter(patch):
    """It misrounds to FP8 and bf16, multiplies bf16 as integers and rounds an fma twice."""
    builder = interpreter.InterpreterBuilder
    dot = builder.create_dot

    def cast(self, source, dtype, rounding=None):
        return convert(source, dtype.scalar)

    def dot_in_fp32(self, a, b, *rest):
        return dot(self, convert(a, tl.float32), convert(b, tl.float32), *rest)

    def fused(self, x, y, z):
        data = (x.data.astype(np.float64) * y.data + z.data).astype(z.data.dtype)
        return interpreter.TensorHandle(data, z.dtype.scalar)

    patch.setattr(builder, "create_fma", fused)
    for name in ("create_fp_to_fp", "create_fp_trunc", "create_fp_ext"):
        patch.setattr(builder, name, cast)
    patch.setattr(builder, "create_dot", dot_in_fp32)
    patch.setattr(tl.constexpr, "__rmod__", lambda self, left: left % self.value, raising=False)


@pytest.fixture(
    params=[
        pytest.param(("cpu", 89), id="interpreted-sm89"),
        pytest.param(("cpu", 80), id="interpreted-sm80"),
        pytest.param(("cuda", None), id="gpu", marks=pytest.mark.gpu),
        pytest.param(("cuda", 89), id="gpu-as-sm89", marks=pytest.mark.gpu),
        pytest.param(("cuda", 80), id="gpu-as-sm80", marks=pytest.mark.gpu),
    ]
)
def device(request, monkeypatch):
    """A device for Triton kernels. An older GPU's kernels run on any newer one."""
    kind, capability = request.param
    if kind == "cpu":
        if torch.cuda.is_available():
            pytest.skip("the kernels were defined for the GPU")
        mend_interpreter(monkeypatch)
        monkeypatch.setattr(tiles, "GEMV_TOKENS", 0)  # Gluon has no interpreter
    if capability:
        fake = properties(capability)
        monkeypatch.setattr("moeserve.kernels.gpu.get_device_properties", lambda device: fake)
    describe_gpu.cache_clear()
    with np.errstate(all="ignore"):
        yield torch.device(kind)
    describe_gpu.cache_clear()
