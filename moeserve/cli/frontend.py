"""What `generate` and `eval` share: their options, and a model on a running or a new service."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import moeserve
from moeserve.errors import InvalidRequest

if TYPE_CHECKING:
    from moeserve.checkpoint.source import Checkpoint

Model = Annotated[str, Argument(help="A folder or a Hugging Face name.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit of the model.")]
Connect = Annotated[
    str | None, Option(metavar="HOST:PORT", help="Use this service instead of starting one.")
]
Route = Annotated[str, Option(help="auto, direct (to the shards) or router (through gRPC).")]
Quant = Annotated[str | None, Option(help="The experts' format in a new service.")]
MxScaleRule = Annotated[str | None, Option(help="floor, ceil, even or rceil, for --quant mxfp8.")]
Shards = Annotated[int | None, Option(help="Shards in a new service.")]
Tp = Annotated[int | None, Option(help="Slices of each expert in a new service.")]


@contextmanager
def frontend(
    checkpoint: "Checkpoint", connect: str | None, route: str, **settings: Any
) -> Iterator[Any]:
    """`settings` are for a new service; those that are None keep their defaults."""
    import torch
    import transformers

    from moeserve.cli.progress import starting
    from moeserve.frontends.transformers import load_model

    if route not in ("auto", "direct", "router"):
        raise InvalidRequest(f"--route is {route!r}; use one of auto, direct, router")
    settings = {name: value for name, value in settings.items() if value is not None}
    if connect is not None and settings:
        flags = ", ".join("--" + name.replace("_", "-") for name in settings)
        raise InvalidRequest(f"{flags} cannot change a running service; drop it or --connect")
    model, revision = checkpoint.files.model, checkpoint.files.commit
    with ExitStack() as stack:
        if connect is None:
            with starting() as progress:
                service = moeserve.serve(
                    model, revision=revision, port=0, progress=progress, **settings
                )
                connect = stack.enter_context(service).address
        transformers.logging.disable_progress_bar()
        device = "cuda" if torch.cuda.is_available() else "cpu"
        yield load_model(model, connect, revision=revision, route=route, device=device)
