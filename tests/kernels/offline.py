"""Makes the kernels' launchers compile for a GPU that is not there, instead of running."""

from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from moeserve.kernels import gpu

SHARED_MEMORY = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}


def properties(capability):
    return SimpleNamespace(
        name=f"sm_{capability}",
        major=capability // 10,
        minor=capability % 10,
        multi_processor_count=132,
        shared_memory_per_block_optin=SHARED_MEMORY[capability],
    )


def compile_for(capability):
    """From now on launches compile. Returns the dictionary that collects the kernels."""
    gpu.get_device_properties = lambda device: properties(capability)
    gpu.describe_gpu.cache_clear()
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    compiled = {}

    def launcher(function, grid):
        def launch(*args, **options):
            kernel = function.run(*args, grid=grid, warmup=True, **options)
            compiled[kernel.hash] = kernel

        return launch

    JITFunction.__getitem__ = launcher
    return compiled
