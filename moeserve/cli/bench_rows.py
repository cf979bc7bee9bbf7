"""What the benchmark commands share: lists in, a line per result out."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from typer import Option

from moeserve.errors import InvalidRequest

AsJson = Annotated[bool, Option("--json", help="Print a JSON line per result.")]


def parse_cases(text: str, known: Sequence[str]) -> list[str]:
    chosen = [case.strip() for case in text.split(",")]
    if unknown := set(chosen) - set(known):
        raise InvalidRequest(f"--cases {sorted(unknown)} must be some of {', '.join(known)}")
    return chosen


def parse_counts(option: str, text: str) -> list[int]:
    counts = [int(word) if word.strip().isdecimal() else 0 for word in text.split(",")]
    if min(counts) < 1:
        raise InvalidRequest(f"{option} {text!r} must be positive integers, joined by commas")
    return counts


def print_row(row: Mapping[str, Any], as_json: bool) -> None:
    row = {key: _rounded(value) for key, value in row.items()}
    text = "  ".join(f"{key}={value}" for key, value in row.items()).removeprefix("case=")
    print(json.dumps(row) if as_json else text, flush=True)


def _rounded(value: Any) -> Any:
    if not isinstance(value, float):
        return value
    return round(value) if abs(value) >= 1000 else float(f"{value:.4g}")
