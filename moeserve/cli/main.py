"""The entry point. Commands import torch and Ray only when they run, so that help is quick."""

import sys
from importlib import metadata
from typing import Annotated

import typer

from moeserve.cli import (
    admin,
    bench_chaos,
    bench_everyday,
    bench_kernels,
    bench_loading,
    bench_planner,
    bench_ray_serve,
    bench_service,
    bench_vllm,
    eval,
    generate,
    inspect,
    serve,
    status,
)
from moeserve.errors import Error

_EXTRAS = {
    "ray": "server",
    "triton": "server",
    "transformers": "transformers",
    "accelerate": "transformers",
    "vllm": "vllm",
    "nixl": "nixl",
}

# Rich tracebacks would show local variables, tokens among them.
app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
bench = typer.Typer(no_args_is_help=True, help="Measure speed, and what failures cost.")

app.command("serve")(serve.command)
app.command("generate")(generate.command)
app.command("inspect")(inspect.command)
app.command("eval")(eval.command)
app.command("status")(status.command)
app.command("scale")(admin.scale)
app.command("rebalance")(admin.rebalance)
app.add_typer(bench, name="bench")
bench.command("kernels")(bench_kernels.command)
bench.command("operators")(bench_kernels.operators)
bench.command("service")(bench_service.command)
bench.command("vllm")(bench_vllm.command)
bench.command("loading")(bench_loading.command)
bench.command("everyday")(bench_everyday.command)
bench.command("planner")(bench_planner.command)
bench.command("chaos")(bench_chaos.command)
bench.command("ray-serve")(bench_ray_serve.command)


def _print_version(asked: bool) -> None:
    if asked:
        print("moeserve", metadata.version("moeserve"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """A shared pool of FP8 and MXFP8 experts for Mixture-of-Experts models."""


def main() -> None:
    try:
        app(prog_name="moeserve")
    except Error as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        extra = _EXTRAS[error.name]
        sys.exit(f"error: this command needs {error.name}: pip install 'moeserve[{extra}]'")
