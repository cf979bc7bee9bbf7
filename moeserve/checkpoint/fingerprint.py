"""A cheap digest that tells one model's experts from another's."""

import hashlib
import random
from concurrent.futures import ThreadPoolExecutor

from moeserve.checkpoint.index import TensorIndex
from moeserve.checkpoint.naming import expert_names
from moeserve.spec.model import ModelSpec

SAMPLES = 512  # each is an HTTP request while a repository's files are not on this machine
SAMPLED_BYTES = 16 << 20
_PARALLEL_READS = 16


def fingerprint(index: TensorIndex, spec: ModelSpec) -> str:
    """Hash the start of about `SAMPLES` expert matrices and scales; of a small model, everything.

    It is the same for a repository and for a copy of it, however the tensors are spread over
    files. On the way it proves that every file is whole and that no expert lacks a tensor.
    """
    pieces: list[tuple[str, int, int]] = []  # a tensor, and which of how many equal parts of it
    for layer in spec.layers:
        gate, up, down = expert_names(index, spec, layer, range(spec.experts))
        parts = spec.experts if gate.stacked else 1
        for name in dict.fromkeys(gate.tensors() + up.tensors() + down.tensors()):
            index.file(name)
            pieces += [(name, part, parts) for part in range(parts)]
    # A fixed stride could fall in step with the tensors' order. `random()` is the one method whose
    # sequence Python keeps across versions.
    draw, share = random.Random(0).random, SAMPLES / len(pieces)
    pieces = [piece for piece in pieces if draw() < share]

    def sample(name: str, part: int, parts: int) -> bytes:
        entry = index[name]
        size = max(1, min(entry.size // parts, SAMPLED_BYTES // len(pieces)))
        return index.files.peek(entry.file, entry.start + entry.size * part // parts, size)[0]

    digest = hashlib.sha256(_arithmetic(spec).encode())
    with ThreadPoolExecutor(_PARALLEL_READS) as pool:
        list(pool.map(index.parse, sorted(set(map(index.file, index)))))
        for data in pool.map(sample, *zip(*pieces, strict=True)):
            digest.update(data)
    return digest.hexdigest()[:32]


def _arithmetic(spec: ModelSpec) -> str:
    """Spelled out, rather than `repr`, so that a new release keeps a model's fingerprint."""
    activation = spec.activation
    numbers: list[float] = [spec.experts, spec.hidden, spec.intermediate, spec.weight_on_input]
    numbers += [activation.limit or 0, activation.alpha, activation.up_offset]
    layers = [f"{n} {scheme.format} {scheme.fp8_activations}" for n, scheme in spec.layers.items()]
    return " ".join([*map(str, numbers), *layers])
