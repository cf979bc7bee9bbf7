"""`moeserve serve`."""

import os
import signal
import time
from contextlib import ExitStack, suppress
from typing import Annotated, Any

from typer import Argument, Context, Option

import moeserve
from moeserve.spec.settings import Settings

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_ECHO_S = 1.0  # a wrapper may pass on a signal that the terminal has already delivered


def _group(panel: str) -> Any:
    return lambda help, *names: Option(*names, help=help, rich_help_panel=panel)


_model, _placing, _network, _running = map(_group, ("Model", "Placement", "Network", "Operation"))


def command(
    context: Context,
    model: Annotated[str, Argument(help="A folder or a Hugging Face name.")],
    revision: Annotated[str | None, _model("A branch, tag or commit.")] = None,
    quant: Annotated[
        str, _model("auto, fp8-block, fp8-channel, fp8-tensor, mxfp8, mxfp4 or bf16.")
    ] = Settings.quant,
    mx_scale_rule: Annotated[
        str, _model("floor, ceil, even or rceil, for --quant mxfp8.")
    ] = Settings.mx_scale_rule,
    shards: Annotated[
        int | None, _placing("All shards; a multiple of --tp. By default, --tp times --copies.")
    ] = None,
    tp: Annotated[int, _placing("Slices of each expert.")] = Settings.tp,
    copies: Annotated[int, _placing("Shards that hold each slice.")] = Settings.copies,
    device: Annotated[str, _placing("auto, cpu or cuda.")] = Settings.device,
    gpus_per_shard: Annotated[float | None, _placing("A fraction lets shards share a GPU.")] = None,
    shard_resource: Annotated[str | None, _placing("A Ray resource that each shard takes.")] = None,
    spare: Annotated[
        float | None,
        _placing("Extra slots, such as 0.1. By default, what the device has room for."),
    ] = None,
    host: Annotated[
        str, _network("Beyond loopback it needs a token and TLS, or --insecure.")
    ] = Settings.host,
    port: Annotated[int, _network("The router's gRPC port; 0 for any.")] = Settings.port,
    shard_port: Annotated[
        int, _network("The first of 64 ports for a node's shards; 0 for any.")
    ] = Settings.shard_port,
    shard_interface: Annotated[str | None, _network("The shards' interface, such as ib0.")] = None,
    nixl: Annotated[bool, _network("Offer NIXL for large payloads.", "--nixl")] = False,
    metrics_port: Annotated[int | None, _network("The router's Prometheus port.")] = None,
    shard_metrics_port: Annotated[int | None, _network("The first of the shards' own.")] = None,
    insecure: Annotated[bool, _network("Listen without a token and TLS.", "--insecure")] = False,
    tls_cert: Annotated[str | None, _network("A PEM certificate, on every node.")] = None,
    tls_key: Annotated[str | None, _network("Its key.")] = None,
    tls_ca: Annotated[str | None, _network("The authority that signed it.")] = None,
    ray_address: Annotated[
        str | None, _running("Join this Ray cluster instead of starting a private one.")
    ] = None,
    name: Annotated[str | None, _running("Services of one name share their shards.")] = None,
    rebalance_every: Annotated[float | None, _running("Seconds between rebalances.")] = None,
    placement_timeout: Annotated[
        float, _running("Seconds that Ray may take to place a shard.")
    ] = Settings.placement_timeout,
    frozen_after: Annotated[
        float, _running("Seconds of silence after which a shard is replaced.")
    ] = Settings.frozen_after,
    linger: Annotated[
        float, _running("Seconds that shards outlive a killed service.")
    ] = Settings.linger,
) -> None:
    """Serve a model's experts until Ctrl-C or SIGTERM."""
    settings = {key: value for key, value in context.params.items() if value is not None}
    Settings.parse(settings)  # a typing mistake is reported before the slow imports
    from moeserve.cli.progress import starting

    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # under nohup
            signal.signal(number, _stop)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        with starting() as progress:
            service = stack.enter_context(moeserve.serve(**settings, progress=progress))
        status = service.status()
        devices = ", ".join(sorted({shard["device"] for shard in status["shards"]}))
        print(
            f"Serving {model} as {status['format']} on {len(status['shards'])} shard(s) "
            f"({devices}) at {service.address}",
            flush=True,
        )
        service.wait()


def _stop(*_: object) -> None:
    """Draining, or a download, can take a while; a later signal ends the process at once."""
    first = time.monotonic()

    def insist(number: int, _: object) -> None:
        if time.monotonic() - first > _ECHO_S:
            os._exit(128 + number)

    signal.signal(signal.SIGINT, insist)
    signal.signal(signal.SIGTERM, insist)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    raise KeyboardInterrupt
