"""Draw the README's chart: `python -m benchmarks.chart figures.json docs/speed.svg`."""

import json
import sys
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from benchmarks.workloads import AWKWARD

COLOURS = {
    "Pullback": "#1f6feb",
    "PyTorch": "#57606a",
    "torch.compile": "#8c959f",
    "JAX": "#c4ccd4",
}


def main(source, destination):
    figures = json.loads(Path(source).read_text())
    names = [name for name in figures if name not in AWKWARD]
    figure = Figure(figsize=(max(8, 1.2 * len(names)), 2.8), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(names))
    for number, (name, colour) in enumerate(COLOURS.items()):
        times = [figures[workload]["milliseconds"] for workload in names]
        speeds = [each["PyTorch"] / each[name] for each in times]
        bars = axes.bar(places + 0.21 * (number - 1.5), speeds, 0.2, label=name, color=colour)
        axes.bar_label(bars, fmt="%.1f", fontsize=8)
    axes.set_xticks(places, names)
    axes.set_ylabel("Steps a second (PyTorch = 1)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(COLOURS), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "pullback"}):
        figure.savefig(destination, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
