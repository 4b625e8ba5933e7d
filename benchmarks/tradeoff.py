"""Draws the chart of docs/gateskip.md, from the figures that docs/results.md records.

python -m benchmarks.tradeoff docs/tradeoff.png
"""

import argparse
from pathlib import Path
from typing import Any

from megaplug.reporting.drawing import ACCENT, FAINT, INK, render_plot

# By series: its style, and its points' labels, speeds and perplexities over the dense model's.
_SERIES: dict[str, tuple[dict[str, str], list[tuple[str, float, float]]]] = {
    "135M, decoding in llama.cpp on a CPU": (
        {"color": ACCENT, "marker": "s", "linestyle": ""},
        [("4 bits", 1.25, 1.025), ("pruned", 1.17, 1.188), ("pruned, 4 bits", 1.40, 1.209)],
    ),
    "135M, GateSkip, decoding in PyTorch on a CPU": (
        {"color": INK, "marker": "o", "markerfacecolor": "white", "linestyle": ":"},
        [("0.8", 1.12, 1.048), ("0.7", 1.18, 1.114)],
    ),
    "1.7B, GateSkip, decoding one sequence on a GPU": (
        {"color": INK, "marker": "^", "linestyle": "--"},
        [("0.8", 1.09, 1.052), ("0.7", 1.15, 1.145)],
    ),
    "1.7B, GateSkip, prefill on a GPU": (
        {"color": INK, "marker": "o"},
        [("budget 0.8", 1.16, 1.052), ("budget 0.7", 1.28, 1.145)],
    ),
    "1.7B, whole branches removed, prefill on a GPU": (
        {"color": FAINT, "marker": "x"},
        [("0.8", 1.11, 1.206), ("0.7", 1.21, 1.412)],
    ),
}


def _draw(figure: Any) -> None:
    figure.set_size_inches(7.2, 4.2)
    axes = figure.subplots()
    for name, (style, points) in _SERIES.items():
        places = [(speed, 100 * (perplexity - 1)) for _, speed, perplexity in points]
        axes.plot(*zip(*places, strict=True), label=name, **style)
        for (label, _, _), place in zip(points, places, strict=True):
            axes.annotate(label, place, (7, -4), textcoords="offset points", color=style["color"])
    axes.set(xlim=(1, 1.58), ylim=(0, 45), ylabel="Rise in perplexity on prose, %")
    axes.set_xlabel("Speed over the dense SmolLM2 in the same runtime (in llama.cpp, at 8 bits)")
    axes.legend(loc="upper right")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.tradeoff", description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.parse_args().picture.write_bytes(render_plot("tradeoff", "", "", _draw).png)
