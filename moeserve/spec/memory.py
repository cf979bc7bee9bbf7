"""The memory that a shard needs, known before any weight is read."""

from collections.abc import Mapping

from moeserve.spec.model import ModelSpec
from moeserve.spec.scheme import BLOCK, MX_GROUP, Layout

CHUNK_TOKENS = 8192  # the most that a GPU store takes in one call
RESERVED_BYTES = 2 << 30  # of a GPU: its context, the kernels and graphs, and a layer being loaded


def padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def matrix_bytes(layout: Layout, rows: int, columns: int) -> int:
    """Values and scales."""
    scales = {
        Layout.BLOCK: 4 * (padded(rows) // BLOCK) * (padded(columns) // BLOCK),
        Layout.ROW: 4 * rows,
        Layout.MX: rows * -(-columns // MX_GROUP),
        Layout.BF16: 0,
    }
    return rows * columns * (2 if layout is Layout.BF16 else 1) + scales[layout]


def slot_bytes(spec: ModelSpec, layout: Layout, width: int, device: str = "cuda") -> int:
    """One slice, `width` rows wide, of one expert. A GPU pads it; a CPU keeps it in bf16."""
    hidden = spec.hidden
    if device == "cpu":
        layout = Layout.BF16
    else:
        hidden, width = padded(hidden), padded(width)
    biases = 4 * (2 * width + hidden) if spec.bias else 0
    return 2 * matrix_bytes(layout, width, hidden) + matrix_bytes(layout, hidden, width) + biases


def scratch_bytes(spec: ModelSpec, width: int) -> int:
    """A GPU store's activations for `CHUNK_TOKENS` tokens."""
    hidden, width = padded(spec.hidden), padded(width)
    return CHUNK_TOKENS * (hidden + spec.top_k * (2 * width + 2 * hidden))


def shard_bytes(
    spec: ModelSpec, width: int, slots: Mapping[Layout, int], device: str = "cuda"
) -> int:
    """All that a shard takes of its device. `slots` counts (layer, expert) pairs."""
    weights = sum(n * slot_bytes(spec, layout, width, device) for layout, n in slots.items())
    return weights if device == "cpu" else weights + scratch_bytes(spec, width) + RESERVED_BYTES
