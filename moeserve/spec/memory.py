"""The memory that a shard needs, known before any weight is read."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sized

from moeserve.spec.model import ModelSpec
from moeserve.spec.placement import split_rows
from moeserve.spec.scheme import BLOCK, MX_GROUP, Format, Layout

MAX_PASS_TOKENS = 2048  # the most that a shard computes at once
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
    return _expert_bytes(layout, hidden, width, spec.bias)


def _expert_bytes(layout: Layout, hidden: int, width: int, bias: bool) -> int:
    biases = 4 * (2 * width + hidden) if bias else 0
    return 2 * matrix_bytes(layout, width, hidden) + matrix_bytes(layout, hidden, width) + biases


def is_light(spec: ModelSpec, tokens: int) -> bool:
    """Whether one core of a CPU computes these tokens in about a millisecond."""
    return tokens * spec.top_k * slot_bytes(spec, Layout.BF16, spec.intermediate, "cpu") <= 32 << 20


def stored_bytes(spec: ModelSpec) -> int:
    """All experts on disk, taking float scales and biases to be fp32."""
    total = 0
    for scheme in spec.layers.values():
        total += _expert_bytes(scheme.layout, spec.hidden, spec.intermediate, spec.bias)
        if scheme.format is Format.MXFP4:
            total -= 3 * spec.hidden * spec.intermediate // 2
        elif scheme.format is Format.FP8_TENSOR:  # one scale each, not one a row
            total -= 4 * (2 * spec.intermediate + spec.hidden - 3)
    return total * spec.experts


def served_bytes(spec: ModelSpec, device: str = "cuda") -> int:
    """One copy of all experts in memory."""
    layouts = (scheme.layout for scheme in spec.layers.values())
    return spec.experts * sum(slot_bytes(spec, each, spec.intermediate, device) for each in layouts)


def scratch_bytes(spec: ModelSpec, width: int) -> int:
    """A GPU store's activations for one pass."""
    hidden, width = padded(spec.hidden), padded(width)
    per_pair = 2 * width + 2 * hidden + width // 32 + 64  # 16-bit rows, scales and indices
    return MAX_PASS_TOKENS * (2 * hidden + spec.top_k * per_pair)


def shard_bytes(
    spec: ModelSpec, width: int, slots: Mapping[Layout, int], device: str = "cuda"
) -> int:
    """All that a shard takes of its device. `slots` counts (layer, expert) pairs."""
    weights = sum(n * slot_bytes(spec, layout, width, device) for layout, n in slots.items())
    return weights if device == "cpu" else weights + scratch_bytes(spec, width) + RESERVED_BYTES


def count_slots(spec: ModelSpec, experts: Mapping[int, Sized]) -> Counter[Layout]:
    """What these experts, by layer, take."""
    slots: Counter[Layout] = Counter()
    for layer, ids in experts.items():
        slots[spec.layers[layer].layout] += len(ids)
    return slots


def even_slots(spec: ModelSpec, shards: int, tp: int, copies: int = 1) -> dict[Layout, int]:
    """What the fullest shard holds when the experts are spread evenly."""
    layers = Counter(scheme.layout for scheme in spec.layers.values())
    return {each: -(-n * spec.experts * copies // (shards // tp)) for each, n in layers.items()}


def even_shard_bytes(spec: ModelSpec, shards: int, tp: int, copies: int = 1) -> int:
    widest = split_rows(spec.intermediate, tp)[0]
    return shard_bytes(spec, len(widest), even_slots(spec, shards, tp, copies))


def fewest_shards(spec: ModelSpec, tp: int, copies: int, gpu_bytes: int, most: int) -> int | None:
    """The smallest `--shards`, up to `most`, at which each shard fits one GPU."""

    def fits(shards: int) -> bool:
        return even_shard_bytes(spec, shards, tp, copies) <= gpu_bytes

    counts = range(tp * copies, most + 1, tp)
    first = bisect_left(counts, True, key=fits)
    return counts[first] if first < len(counts) else None
