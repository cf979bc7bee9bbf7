"""What the kernels need to know about a GPU."""

from dataclasses import dataclass
from functools import cache

import torch
from torch.cuda import get_device_properties

from moeserve.errors import InvalidRequest


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int  # 90 for 9.0
    processors: int
    shared_memory: int  # bytes that one block may ask for

    def __post_init__(self) -> None:
        if self.capability < 80:
            raise InvalidRequest(
                f"{self.name} has compute capability {self.capability / 10}; "
                "the kernels need 8.0 or more. Use another GPU, or --device cpu"
            )

    @property
    def fp8(self) -> bool:
        """Whether it has FP8 conversions and tensor cores."""
        return self.capability >= 89

    @property
    def chains(self) -> bool:
        """Whether a kernel can start before the last one ends (programmatic dependent launch)."""
        return self.capability >= 90


@cache
def describe_gpu(device: torch.device) -> Gpu:
    found = get_device_properties(device)
    return Gpu(
        found.name,
        found.major * 10 + found.minor,
        found.multi_processor_count,
        found.shared_memory_per_block_optin,  # type: ignore[attr-defined]
    )
