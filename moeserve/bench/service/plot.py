"""Throughput against latency, as frontends are added."""

from collections.abc import Iterable
from pathlib import Path

from matplotlib.figure import Figure

from moeserve.bench.service.cases import Row


def plot(rows: Iterable[Row], path: Path) -> None:
    points = [row for row in rows if row["case"] == "pooling"]
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for transport, name, colour in (("tcp", "TCP", "C0"), ("shared", "shared memory", "C1")):
        line = [row for row in points if row["transport"] == transport]
        rates = [row["tokens_per_s"] / 1000 for row in line]
        axes.plot([row["us"] for row in line], rates, "o-", color=colour, label=f"{name}, median")
        axes.plot([row["p99_us"] for row in line], rates, ".:", color=colour, label=f"{name}, p99")
        for row, rate in zip(line, rates, strict=True):
            point = row["us"], rate
            axes.annotate(row["frontends"], point, (-5, 4), textcoords="offset points", ha="right")
    if apart := points[0].get("vllm_apart_tokens_per_s"):
        axes.axhline(apart / 1000, color="grey", ls="--", label="vLLM's layer, once per frontend")
    axes.set(xlabel="µs per call (labels: frontends)", ylabel="thousand tokens/s through a layer")
    axes.set(xlim=(0, None), ylim=(0, max(row["tokens_per_s"] for row in points) / 900))
    axes.legend(loc="lower right")
    figure.savefig(path)
