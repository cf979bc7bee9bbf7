"""Throughput against latency, as frontends are added."""

from collections.abc import Iterable
from pathlib import Path

from matplotlib.figure import Figure

from moeserve.bench.service.cases import Row


def plot(rows: Iterable[Row], path: Path) -> None:
    points = [row for row in rows if row["case"] == "pooling"]
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    rates = [row["tokens_per_s"] / 1000 for row in points]
    for key, label in (("us", "median"), ("p99_us", "p99")):
        axes.plot([row[key] for row in points], rates, "o-", label=label)
    for row, rate in zip(points, rates, strict=True):
        place = {"xytext": (-5, 5), "textcoords": "offset points", "ha": "right"}
        axes.annotate(str(row["frontends"]), (row["us"], rate), **place)
    if apart := points[0].get("vllm_apart_tokens_per_s"):
        axes.axhline(apart / 1000, color="grey", ls="--", label="vLLM's layer, once per frontend")
    axes.set(xlabel="µs per call (labels: frontends)", ylabel="thousand tokens/s through a layer")
    axes.set(xlim=(0, None), ylim=(0, max(rates) * 1.15))
    axes.legend(loc="lower right")
    figure.savefig(path)
