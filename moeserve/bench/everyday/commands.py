"""The commands that should answer at once, each as a new process."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from timeit import repeat
from typing import Any

from moeserve.bench.checkpoints import write_checkpoint
from moeserve.bench.shapes import Shape
from moeserve.spec.scheme import Format

MODELS = {"small": (Shape(12, 2, 640, 320), 5), "large": (Shape(384, 8, 7168, 2048), 61)}


def time_commands(rounds: int) -> Iterator[dict[str, Any]]:
    yield {"case": "help", "seconds": _seconds(rounds, "--help")}
    for name, (shape, layers) in MODELS.items():
        with TemporaryDirectory(prefix="moeserve-") as folder:
            write_checkpoint(Path(folder), shape, layers, Format.FP8_BLOCK, sparse=True)
            yield {"case": "inspect", "model": name, "seconds": _seconds(rounds, "inspect", folder)}


def _seconds(rounds: int, *arguments: str) -> float:
    command = [sys.executable, "-m", "moeserve", *arguments]
    return median(repeat(lambda: subprocess.check_output(command), number=1, repeat=rounds))
