"""The kernel benchmark as a picture: a panel per shape, of time over the floor."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def plot(rows: Sequence[dict[str, Any]], path: Path) -> None:
    shapes = list(dict.fromkeys(row["shape"] for row in rows))
    formats = list(dict.fromkeys(row["format"] for row in rows))
    figure = Figure(figsize=(3 * len(shapes), 3.4), layout="constrained")
    panels = figure.subplots(1, len(shapes), sharey=True, squeeze=False)[0]
    for panel, shape in zip(panels, shapes, strict=True):
        for colour, name in enumerate(formats):
            cells = [row for row in rows if (row["shape"], row["format"]) == (shape, name)]
            for key, who, style in (("us", "moeserve", "o-"), ("peer_us", "vLLM", "x--")):
                points = [(c["tokens"], c[key] / c["floor_us"]) for c in cells if key in c]
                if points:
                    line = zip(*points, strict=True)
                    panel.plot(*line, style, color=f"C{colour}", label=f"{who} {name}")
        panel.axhline(1, color="grey", linewidth=0.8)
        panel.set(xscale="log", xlabel="tokens", title=shape)
    panels[0].set_ylabel("time / hardware floor (lower is better)")
    panels[0].legend(fontsize="small")
    figure.savefig(path, dpi=110)
