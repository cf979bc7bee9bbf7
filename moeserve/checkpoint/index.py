"""Where each tensor's bytes lie in a model's safetensors files.

Only the headers are parsed here. The weights are then read straight into their final place, which
the safetensors library cannot do: it either copies them once more or maps whole files.
"""

import json
import math
import threading
from array import array
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from moeserve.checkpoint.files import MissingFile, ModelFiles, read_json
from moeserve.errors import CheckpointError

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
MAX_HEADER_BYTES = 100_000_000  # the format's own limit

# safetensors' name: torch's name, and bytes per element
DTYPES = {
    "BF16": ("bfloat16", 2),
    "BOOL": ("bool", 1),
    "F16": ("float16", 2),
    "F32": ("float32", 4),
    "F64": ("float64", 8),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    "I16": ("int16", 2),
    "I32": ("int32", 4),
    "I64": ("int64", 8),
    "I8": ("int8", 1),
    "U8": ("uint8", 1),
}


class Entry(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    file: str
    start: int  # bytes from the start of the file
    size: int


class _Kind(NamedTuple):
    """What many tensors have in common."""

    dtype: str
    shape: tuple[int, ...]
    file: str
    size: int


class TensorIndex:
    """A header is parsed only when one of its tensors is asked for. Threads may share an index.

    A shard keeps it for good, and Kimi-K2 has 140,000 tensors: each costs its name and 80 bytes.
    """

    def __init__(self, files: ModelFiles) -> None:
        self.files = files
        self._lock = threading.Lock()
        self._parsing: dict[str, threading.Lock] = {}  # by file
        self._stamps: dict[str, object] = {}  # of the parsed files, from before they were read
        self._kinds: list[_Kind] = []
        self._starts = array("q")
        # A tensor's row in those two, or its file's name until that header is parsed.
        self._places: dict[str, Any] = {}
        # Like transformers, prefer the single file to an index left behind by an earlier save.
        if not files.at_hand(SINGLE_FILE) and (path := files.find(INDEX)):
            self._places = _read_weight_map(path)
            return
        try:
            stamp, header = files.stamp(SINGLE_FILE), _read_header(files, SINGLE_FILE)
        except MissingFile:
            raise CheckpointError(
                f"{files.model} has neither {SINGLE_FILE} nor {INDEX};"
                " only safetensors weights are read"
            ) from None
        self._places = dict.fromkeys(header, SINGLE_FILE)
        self._keep(SINGLE_FILE, stamp, header)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def among(self, names: Iterable[str]) -> set[str]:
        return self._places.keys() & names

    def file(self, name: str) -> str:
        place = self._place(name)
        return place if isinstance(place, str) else self._kinds[place].file

    def __getitem__(self, name: str) -> Entry:
        if isinstance(row := self._place(name), str):
            self.parse(file := row)
            if isinstance(row := self._places[name], str):
                raise CheckpointError(f"{file} lacks the tensor {name}, which {INDEX} lists")
        dtype, shape, file, size = self._kinds[row]
        return Entry(name, dtype, shape, file, self._starts[row], size)

    def parse(self, file: str) -> None:
        """Read a file's header, which proves that the file is whole."""
        with self._parsing.setdefault(file, threading.Lock()):
            if file not in self._stamps:
                self._keep(file, self.files.stamp(file), _read_header(self.files, file))

    def check_unchanged(self, file: str) -> None:
        """Shards read long after they start. A model saved over the old one must not mix in."""
        if self.files.stamp(file) != self._stamps[file]:
            raise CheckpointError(
                f"{self.files.label(file)} has changed since the model was opened; start again"
            )

    def _place(self, name: str) -> str | int:
        try:
            return self._places[name]
        except KeyError:
            raise CheckpointError(f"{self.files.model} lacks the tensor {name}") from None

    def _keep(self, file: str, stamp: object, header: dict[str, tuple[_Kind, int]]) -> None:
        places, kinds = self._places, self._kinds
        with self._lock:
            for name, (kind, start) in header.items():
                if places.get(name) == file:
                    kinds.append(kind)
                    self._starts.append(start)
                    places[name] = len(kinds) - 1
        self._stamps[file] = stamp


def _read_weight_map(path: Path) -> dict[str, str]:
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or set(map(type, weight_map.values())) != {str}:
        raise CheckpointError(f"{path} needs a weight_map from tensor names to file names")
    files: dict[str, str] = {}  # one string for each, rather than one for each tensor
    for name, file in weight_map.items():
        weight_map[name] = files.setdefault(file, file)
    for file in files:
        if Path(file).is_absolute() or ".." in Path(file).parts or "\0" in file:
            raise CheckpointError(f"{path} names {file!r}, which is outside the model's folder")
        if not file.endswith(".safetensors"):
            raise CheckpointError(f"{path} names {file!r}; only safetensors weights are read")
    return weight_map


def _read_header(files: ModelFiles, file: str) -> dict[str, tuple[_Kind, int]]:
    path = files.label(file)
    opening, size = files.peek(file, 0, 8)
    if opening == b"version ":
        raise CheckpointError(f"{path} is a Git LFS pointer; run `git lfs pull`")
    length = int.from_bytes(opening, "little")
    try:
        if not 0 < length <= min(MAX_HEADER_BYTES, size - 8):
            raise ValueError("its header is missing or cut short")
        entries = _entries(json.loads(files.peek(file, 8, length)[0]), file, 8 + length)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise CheckpointError(
            f"{path} is not a valid safetensors file ({error}); download it again"
        ) from error
    expected = 8 + length + sum(kind.size for kind, _ in entries.values())
    if size != expected:
        raise CheckpointError(
            f"{path} has {size:,} bytes where its header says {expected:,}; download it again"
        )
    return entries


def _entries(header: dict, file: str, base: int) -> dict[str, tuple[_Kind, int]]:
    """Each tensor's kind, and its start in the file."""

    @cache
    def kind(dtype: str, size: int, *shape: int) -> _Kind | None:
        fits = dtype not in DTYPES or size == math.prod(shape) * DTYPES[dtype][1]
        return _Kind(dtype, shape, file, size) if fits else None

    header.pop("__metadata__", None)
    for name, fields in header.items():
        start, stop = fields["data_offsets"]
        if start < 0 or not (found := kind(fields["dtype"], stop - start, *fields["shape"])):
            raise ValueError(f"the bytes of {name} do not fit its shape")
        header[name] = found, base + start
    return header
