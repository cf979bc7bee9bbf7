"""A cheap digest that tells one model's experts from another's."""

import hashlib
import math
import os
import random
from itertools import groupby

from moeserve.checkpoint.index import TensorIndex
from moeserve.checkpoint.naming import expert_names
from moeserve.errors import CheckpointError
from moeserve.spec.model import ModelSpec

SAMPLES = 4096
SAMPLED_BYTES = 16 << 20


def sample_digest(index: TensorIndex, spec: ModelSpec) -> str:
    """Hash the start of up to `SAMPLES` expert matrices and scales; a small model, all of it.

    This also proves that every file is whole and that every expert's tensors are there.
    How the tensors are spread over files makes no difference.
    """
    for file in sorted(set(index.file_of.values())):
        index.header(file)
    pieces = []
    for layer in spec.layers:
        gate, up, down = expert_names(index, spec, layer, range(spec.experts))
        for name in dict.fromkeys(gate.tensors() + up.tensors() + down.tensors()):
            entry = index[name]
            size = max(1, math.ceil(entry.size / spec.experts) if gate.stacked else entry.size)
            stop = entry.start + entry.size
            pieces += [
                (entry.path, at, min(size, stop - at)) for at in range(entry.start, stop, size)
            ]
    # A fixed stride could fall in step with the tensors' order. `random()` is the one method whose
    # sequence Python keeps across versions.
    draw, share = random.Random(0).random, SAMPLES / len(pieces)
    pieces = [piece for piece in pieces if draw() < share]
    limit = SAMPLED_BYTES // len(pieces)
    digest = hashlib.sha256()
    for path, group in groupby(pieces, lambda piece: piece[0]):
        try:
            with open(path, "rb", buffering=0) as stream:
                for _, start, size in group:
                    digest.update(os.pread(stream.fileno(), min(size, limit), start))
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    return digest.hexdigest()
