"""`moeserve scale` and `moeserve rebalance`."""

from typing import Annotated

from typer import Argument, Option

Address = Annotated[str, Argument(metavar="HOST:PORT", help="A router of the service.")]
Timeout = Annotated[
    float, Option(min=0.001, help="Seconds to wait. The change goes on if they run out.")
]
_TIMEOUT_S = 3600.0  # new shards may have to wait for nodes, and then download


def scale(
    address: Address,
    shards: Annotated[int, Option(min=1, max=2**31 - 1, help="The new number of shards.")],
    timeout: Timeout = _TIMEOUT_S,
) -> None:
    """Add or remove shards while serving."""
    from moeserve.wire.admin import AdminClient

    with AdminClient(address, timeout=timeout) as admin:
        admin.scale(shards)
    print(f"Serving on {shards} shard(s)")


def rebalance(address: Address, timeout: Timeout = _TIMEOUT_S) -> None:
    """Move experts, and copy hot ones, to even out the measured load."""
    from moeserve.wire.admin import AdminClient

    with AdminClient(address, timeout=timeout) as admin:
        result = admin.rebalance()
    print(
        f"Moved or copied {result['moved']} expert slice(s). The busiest shard of the worst layer "
        f"had {result['before']:.2f}x the mean load, and will have {result['after']:.2f}x."
    )
