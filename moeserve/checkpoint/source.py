"""A model's checkpoint: what it holds, and any slice of it on request."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moeserve.checkpoint.files import ModelFiles
from moeserve.checkpoint.fingerprint import fingerprint
from moeserve.checkpoint.index import TensorIndex
from moeserve.checkpoint.naming import expert_names, is_routed_expert, quantized_modules
from moeserve.errors import InvalidRequest
from moeserve.spec.config import describe, quantization_of
from moeserve.spec.fields import Config
from moeserve.spec.formats import Quantization
from moeserve.spec.model import ModelSpec
from moeserve.spec.scheme import BLOCK, ScaleRule, Scheme
from moeserve.spec.serving import as_served
from moeserve.spec.text import runs

if TYPE_CHECKING:  # torch loads with the first weight, so that describing a model stays quick
    import torch

    from moeserve.kernels.weights import ExpertWeights, Matrix

_PARALLEL_DOWNLOADS = 4


@dataclass(frozen=True)
class Checkpoint:
    files: ModelFiles
    config: Config = field(repr=False)
    stored: ModelSpec
    spec: ModelSpec  # as served
    mx_scale_rule: ScaleRule = ScaleRule.RCEIL

    @classmethod
    def open(
        cls,
        model: str | PathLike[str],
        revision: str | None = None,
        quant: str = "auto",
        mx_scale_rule: str = "rceil",
    ) -> "Checkpoint":
        """Reads only the config, and refuses what cannot be served before any weight is fetched."""
        files = ModelFiles.resolve(model, revision)
        config = files.config()
        stored = describe(config)
        served = as_served(stored, quant, mx_scale_rule)
        return cls(files, config, stored, served, ScaleRule(mx_scale_rule))

    def __getstate__(self) -> dict[str, Any]:
        """Without the caches. A folder may differ on another machine, but a commit cannot."""
        dropped = {"index", "_quantization", *(() if self.files.commit else ("fingerprint",))}
        return {name: value for name, value in vars(self).items() if name not in dropped}

    def as_stored(self) -> "Checkpoint":
        """The same checkpoint, read without quantizing."""
        return replace(self, spec=self.stored, mx_scale_rule=ScaleRule.RCEIL)

    @cached_property
    def index(self) -> TensorIndex:
        return TensorIndex(self.files)

    @cached_property
    def fingerprint(self) -> str:
        """Of the experts as stored, whatever `quant` is. Taking it checks that none is missing."""
        return fingerprint(self.index, self.stored)

    def download(self, experts: Mapping[int, Sequence[int]] | None = None) -> list[Path]:
        """Fetch, several at a time, the files that hold these experts (by layer; default: all)."""
        if experts is None:
            experts = dict.fromkeys(self.stored.layers, range(self.stored.experts))
        return self.download_tensors(
            tensor
            for layer, ids in experts.items()
            if ids
            for names in expert_names(self.index, self.stored, layer, ids)
            for tensor in names.tensors()
        )

    def download_tensors(self, tensors: Iterable[str]) -> list[Path]:
        files = sorted(set(map(self.index.file, tensors)))
        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            return list(pool.map(self.files.path, files))

    def read(
        self,
        layer: int,
        experts: Sequence[int],
        rows: range | None = None,  # of the intermediate dimension; default: all
        device: "torch.device | str" = "cpu",
    ) -> "ExpertWeights":
        import torch

        from moeserve.checkpoint.reader import Target, read_experts

        spec = self.spec
        rows = range(spec.intermediate) if rows is None else rows
        if layer not in spec.layers:
            raise InvalidRequest(f"layer {layer} has no experts; these do: {runs(spec.layers)}")
        if not experts or not all(0 <= expert < spec.experts for expert in experts):
            raise InvalidRequest(f"experts {list(experts)} must be some of 0 to {spec.experts - 1}")
        edges = {*range(0, spec.intermediate, BLOCK), spec.intermediate}
        if not rows or rows.step != 1 or not {rows.start, rows.stop} <= edges:
            raise InvalidRequest(
                f"{rows} is not a slice of {spec.intermediate} rows on block edges"
            )
        target = Target(spec.layers[layer].format, self.mx_scale_rule, torch.device(device))
        return read_experts(self.index, self.stored, layer, experts, rows, target)

    def other_tensors(self) -> list[str]:
        """The names of all tensors but the routed experts': what a frontend keeps."""
        return [name for name in self.index if not is_routed_expert(self.stored, name)]

    def quantized_linears(self) -> list[str]:
        """The modules among `other_tensors` that are stored quantized."""
        return quantized_modules(self.other_tensors())

    def read_linear(
        self, module: str, device: "torch.device | str" = "cpu"
    ) -> "tuple[Matrix, Scheme]":
        """A linear layer's `[N, K]` weight as stored. Its bias is an ordinary tensor."""
        import torch

        from moeserve.checkpoint.reader import read_linear

        scheme = self._quantization(module)
        return read_linear(self.index, module, scheme.format, torch.device(device)), scheme

    def read_tensor(self, name: str) -> "torch.Tensor":
        from moeserve.checkpoint.reader import read_tensor

        return read_tensor(self.index, name)

    @cached_property
    def _quantization(self) -> Quantization:
        return quantization_of(self.config)
