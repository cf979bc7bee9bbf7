"""The lists of module names by which configs say what is quantized."""

import fnmatch
import re
from collections.abc import Iterable
from itertools import combinations

from moeserve.errors import CheckpointError
from moeserve.spec.families import PREFIXES

_REGEX = re.compile(r"^\.\*|[\\^$+|({]")
_WILDCARD = re.compile(r"[*?\[]")


class Patterns:
    """Entries that each cover some modules, and everything inside those.

    A plain entry matches whole dotted parts: `layers.1` is not `layers.10`, and `mlp.gate` is
    not `mlp.gate_proj`. Others are shell wildcards, `re:` and a regular expression anchored at
    the start, or a bare regular expression.
    """

    def __init__(self, entries: Iterable[str]) -> None:
        self._plain: dict[str, str] = {}
        self._compiled: list[tuple[re.Pattern[str], str]] = []
        for entry in entries:
            if entry.startswith("re:"):
                self._compile(entry[3:], entry)
            elif _REGEX.search(entry):
                self._compile(f".*?(?:{entry})", entry)
            elif _WILDCARD.search(entry):
                self._compile(
                    f"{fnmatch.translate(entry)}|{fnmatch.translate(entry + '.*')}", entry
                )
            else:
                self._plain[entry.removesuffix(".weight").strip(".")] = entry

    def _compile(self, regex: str, entry: str) -> None:
        try:
            self._compiled.append((re.compile(regex), entry))
        except re.error as error:
            raise CheckpointError(f"the config's pattern {entry!r} is invalid: {error}") from None

    def find(self, module: str) -> str | None:
        """The entry that covers a module: the longest plain one, or else the first pattern."""
        names = _spellings(module)
        runs = (run for name in names for run in _runs(name) if run in self._plain)
        if run := max(runs, key=len, default=None):
            return self._plain[run]
        for regex, entry in self._compiled:
            if any(map(regex.match, names)):
                return entry
        return None


def _spellings(module: str) -> list[str]:
    """A decoder module under every prefix, as tools name it differently from its own files."""
    prefix, found, rest = module.partition("layers.")
    if found and prefix in PREFIXES:
        return [f"{other}layers.{rest}" for other in PREFIXES]
    return [module]


def _runs(name: str) -> Iterable[str]:
    parts = name.split(".")
    return (".".join(parts[start:stop]) for start, stop in combinations(range(len(parts) + 1), 2))
