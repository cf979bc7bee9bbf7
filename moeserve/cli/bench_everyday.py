"""`moeserve bench everyday`."""

from collections.abc import Iterator
from typing import Annotated, Any

from typer import Option

from moeserve.cli.bench_rows import AsJson, parse_cases, print_row

CASES = ("commands", "model", "tokens", "experts", "layers", "clients")


def command(
    cases: Annotated[str, Option(help="Some of the default's.")] = ",".join(CASES),
    model: Annotated[
        str, Option(help="For the model case.")
    ] = "ibm-granite/granite-3.1-1b-a400m-instruct",
    prefill: Annotated[int, Option(min=1, help="The model case's prompt, in tokens.")] = 512,
    rounds: Annotated[int, Option(min=1, help="The median of these counts.")] = 5,
    as_json: AsJson = False,
) -> None:
    """Time the quick commands, a model on the CPU beside transformers, and tenfold sizes."""

    def rows(case: str) -> Iterator[dict[str, Any]]:
        if case == "commands":
            from moeserve.bench.everyday.commands import time_commands

            return time_commands(rounds)
        if case == "model":
            from moeserve.bench.everyday.model import time_model

            return time_model(model, prefill, rounds)
        from moeserve.bench.everyday.tenfold import time_tenfold

        return time_tenfold(case, rounds)

    for case in parse_cases(cases, CASES):
        for row in rows(case):
            print_row(row, as_json)
