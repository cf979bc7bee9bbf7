"""A model's files: in a folder, or at one commit of a Hugging Face repository."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moeserve.checkpoint import hub
from moeserve.errors import CheckpointError, InvalidRequest
from moeserve.spec.fields import section

CONFIG = "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_HUB_LINK = re.compile(r"https?://(?:huggingface|hf)\.co/([\w.-]+/[\w.-]+)")


class MissingFile(CheckpointError):
    pass


@dataclass(frozen=True)
class ModelFiles:
    model: str  # an absolute folder, or a repository's name
    commit: str | None = None  # None for a folder

    @classmethod
    def resolve(cls, model: str | os.PathLike[str], revision: str | None = None) -> "ModelFiles":
        """Pin a name to one commit, so that every shard reads the same weights, now and later."""
        folder = Path(os.path.expanduser(model))
        if model and os.path.isdir(folder):
            if folder.name.startswith("models--") and (folder / "snapshots").is_dir():
                name = folder.name.removeprefix("models--").replace("--", "/")
                raise CheckpointError(f"{model} is Hugging Face's cache of {name}; give that name")
            if revision is not None:
                raise InvalidRequest(f"--revision is for Hugging Face names; {model} is a folder")
            return cls(str(folder.resolve()))
        if os.path.isfile(folder):
            raise CheckpointError(f"{model} is a file; name the folder that holds {CONFIG}")
        if link := _HUB_LINK.match(str(model)):
            raise CheckpointError(f"{model} is a link; give the model's name, {link[1]}")
        if not isinstance(model, str) or not _HUB_NAME.fullmatch(model):
            raise CheckpointError(f"{str(model)!r} is neither a folder nor a Hugging Face name")
        try:
            config = cls(model, revision or "main").path(CONFIG)
        except CheckpointError as error:
            raise CheckpointError(f"{model} is not a folder here, and {error}") from error
        return cls(model, config.parent.name)  # the cache names a snapshot after its commit

    def at_hand(self, name: str) -> Path | None:
        """The file, if it is on this machine already."""
        if self.commit is not None:
            return hub.cached(self.model, self.commit, name)
        path = Path(self.model, name)
        return path if path.is_file() else None

    def find(self, name: str) -> Path | None:
        """The file on this machine, downloaded if need be; None if the model has none."""
        if self.commit is None:
            return self.at_hand(name)
        return hub.download(self.model, self.commit, name)

    def path(self, name: str) -> Path:
        if path := self.find(name):
            return path
        raise self._missing(name)

    def stamp(self, name: str) -> tuple[int, int] | None:
        """What changes when a folder's file is written. A commit's files cannot change."""
        with suppress(OSError):
            if self.commit is None:
                status = Path(self.model, name).stat()
                return status.st_size, status.st_mtime_ns
        return None

    def label(self, name: str) -> str:
        return str(Path(self.model, name)) if self.commit is None else f"{name} of {self.model}"

    def peek(self, name: str, start: int, size: int) -> tuple[bytes, int]:
        """Up to `size` bytes of a file, and the whole file's size, without downloading it."""
        if not (path := self.at_hand(name)):
            if self.commit and (got := hub.read_range(self.model, self.commit, name, start, size)):
                return got
            raise self._missing(name)
        try:
            with path.open("rb", buffering=0) as file:
                return os.pread(file.fileno(), size, start), os.fstat(file.fileno()).st_size
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from error

    def _may_have(self, name: str) -> bool:
        return bool(
            self.at_hand(name) or (self.commit and hub.may_have(self.model, self.commit, name))
        )

    def _missing(self, name: str) -> MissingFile:
        doubt = "" if self.commit is None else ", or is not cached and Hugging Face is out of reach"
        return MissingFile(f"{self.label(name)} is missing{doubt}")

    def config(self) -> dict[str, Any]:
        """config.json, with ModelOpt's separate declaration merged in."""
        config = read_json(self.path(CONFIG))
        if not config.get("quantization_config") and self._may_have(MODELOPT_CONFIG):
            modelopt = read_json(self.path(MODELOPT_CONFIG))
            declared = section(modelopt, "quantization") or modelopt
            config["quantization_config"] = {**declared, "quant_method": "modelopt"}
        return config


def read_json(path: Path) -> dict[str, Any]:
    try:
        # From bytes, json itself recognises a byte order mark, UTF-16 and UTF-32.
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return value
