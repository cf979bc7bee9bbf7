"""Where each tensor's bytes lie in a model's safetensors files.

Only the headers are parsed here. The weights are then read straight into their final place, which
the safetensors library cannot do: it either copies them once more or maps whole files.
"""

import json
import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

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


class TensorIndex:
    """A header is parsed only when one of its tensors is asked for."""

    def __init__(self, files: ModelFiles) -> None:
        self.files = files
        self._headers: dict[str, dict[str, Entry]] = {}

    @cached_property
    def file_of(self) -> Mapping[str, str]:
        """Each tensor's file name."""
        # Like transformers, prefer the single file to an index left behind by an earlier save.
        single = self.files.commit is None and self.files.find(SINGLE_FILE)
        if not single and (path := self.files.find(INDEX)):
            return _read_weight_map(path)
        try:
            return dict.fromkeys(self.header(SINGLE_FILE), SINGLE_FILE)
        except MissingFile:
            raise CheckpointError(
                f"{self.files.model} has neither {SINGLE_FILE} nor {INDEX};"
                " only safetensors weights are read"
            ) from None

    def header(self, file: str) -> dict[str, Entry]:
        if file not in self._headers:
            self._headers[file] = _read_header(self.files, file)
        return self._headers[file]

    def __contains__(self, name: str) -> bool:
        return name in self.file_of

    def file(self, name: str) -> str:
        try:
            return self.file_of[name]
        except KeyError:
            raise CheckpointError(f"{self.files.model} lacks the tensor {name}") from None

    def __getitem__(self, name: str) -> Entry:
        file = self.file(name)
        try:
            return self.header(file)[name]
        except KeyError:
            raise CheckpointError(f"{file} lacks the tensor {name}, which {INDEX} lists") from None


def _read_weight_map(path: Path) -> dict[str, str]:
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or set(map(type, weight_map.values())) != {str}:
        raise CheckpointError(f"{path} needs a weight_map from tensor names to file names")
    for file in set(weight_map.values()):
        if Path(file).is_absolute() or ".." in Path(file).parts or "\0" in file:
            raise CheckpointError(f"{path} names {file!r}, which is outside the model's folder")
        if not file.endswith(".safetensors"):
            raise CheckpointError(f"{path} names {file!r}; only safetensors weights are read")
    return weight_map


def _read_header(files: ModelFiles, file: str) -> dict[str, Entry]:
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
    expected = 8 + length + sum(entry.size for entry in entries.values())
    if size != expected:
        raise CheckpointError(
            f"{path} has {size:,} bytes where its header says {expected:,}; download it again"
        )
    return entries


def _entries(header: dict, file: str, base: int) -> dict[str, Entry]:
    header.pop("__metadata__", None)
    entries = {}
    for name, fields in header.items():
        dtype, shape = fields["dtype"], tuple(fields["shape"])
        start, stop = fields["data_offsets"]
        if start < 0 or (dtype in DTYPES and stop - start != math.prod(shape) * DTYPES[dtype][1]):
            raise ValueError(f"the bytes of {name} do not fit its shape")
        entries[name] = Entry(name, dtype, shape, file, base + start, stop - start)
    return entries
