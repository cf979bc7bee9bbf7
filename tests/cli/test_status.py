from rich.console import Console

from moeserve.cli.progress import fractions
from moeserve.cli.status import render


def shard(number, **changes):
    return {
        "id": number,
        "state": "ready",
        "pid": 100 + number,
        "node": "10.0.0.1",
        "device": f"cuda:{number}",
        "restarts": 0,
        "progress": None,
        "rows": [0, 256],
        "slots": 9,
        "experts": {"0": [0, 1], "1": [2]},
        "tokens_per_second": 1500.0,
    } | changes


def lines(status):
    console = Console(width=100, color_system=None)
    with console.capture() as captured:
        console.print(render(status))
    return [" ".join(line.split()) for line in captured.get().splitlines()]


def test_status_shows_placement_load_and_what_is_wrong():
    loading = shard(1, state="loading", progress=["load", 3, 8], restarts=2, tokens_per_second=0)
    status = {"ready": False, "model": "[b]m", "format": "mxfp8", "tp": 1, "copies": 1}
    status |= {"shards": [shard(0), loading], "uncovered": {"0": [2, 3, 4, 7]}, "error": "[/x] a"}
    assert lines(status) == [
        "not ready [b]m mxfp8, tp 1, copies 1",
        "shard state node device pid rows experts tokens/s load",
        "0 ready 10.0.0.1 cuda:0 100 0-255 3/9 1,500 ########",
        "1 load 3/8 10.0.0.1 cuda:1 101 0-255 3/9 0",
        "uncovered in layer 0: experts 2-4, 7",
        "restarts: shard 1 x2",
        "error: [/x] a",
    ]


def test_layers_that_lack_the_same_experts_share_a_line():
    uncovered = {"0": [1], "1": [2], "2": [1], "3": [1], "4": [3], "5": [4], "6": [5], "7": [5]}
    assert lines({"ready": False, "shards": [], "uncovered": uncovered})[1:] == [
        "uncovered in layers 0, 2-3: experts 1",
        "uncovered in layer 1: experts 2",
        "uncovered in layer 4: experts 3",
        "uncovered in layer 5: experts 4",
        "and in 2 more layers",
    ]


def test_a_service_with_no_controller_yet_is_shown_as_not_ready():
    assert lines({"ready": False, "shards": []}) == ["not ready"]


def test_progress_is_averaged_over_the_shards():
    shards = [shard(0), shard(1, state="loading", progress=["load", 1, 2])]
    assert fractions({"shards": shards}) == {"start": 1, "download": 1, "load": 0.75, "warm": 0.5}
