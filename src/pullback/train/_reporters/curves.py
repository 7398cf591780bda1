"""The plots of the logs."""

import gc
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pullback._graph.types import Array
from pullback.train._reporters import plots
from pullback.train._reporters.history import (
    HistoryFile,
    chosen_names,
    numbers_of,
    require_names,
    warn_of_unknown,
)
from pullback.train._reporters.log import step_rows
from pullback.train._step.measuring import name_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLORS = {"train": "C0", "valid": "C1"}
_MOST_POINTS = 400


class Curves(HistoryFile):
    """Draw `curves.png` in the run folder, with "train/x" and "valid/x" in one panel.

    `names` are the values to draw. The default is all of them.

    An empty list draws nothing. With a step `Log`, the horizontal axis shows steps. Above 400 rows,
    a line shows the means of groups of rows, inside a band from their minimum to their maximum.
    """

    def __init__(self, names: Sequence[str] | None = None) -> None:
        self._names = require_names(names, "names")
        self._drawn: Any = None
        self._series: dict[str, Array] = {}  # Pairs of a step and a value, from within epochs.
        self._read: tuple[Any, int] = None, 0  # The folder of those, and their last step.

    def before_fit(self, run: Any) -> None:
        super().before_fit(run)
        self._drawn = None
        if run.folder is not None and (self._read[0] is not run.folder or self._read[1] > run.step):
            self._series, self._read = {}, (run.folder, 0)

    def after_fit(self, run: Any) -> None:
        super().after_fit(run)
        warn_of_unknown(run.history and [*run.history, self._series], self._names)

    def _write(self, run: Any) -> None:
        if self._names == []:
            return
        self._read_steps(run)
        rows = [numbers_of(row) for row in run.history]
        names = chosen_names([*rows, self._series], self._names)
        if (rows, self._read) != self._drawn and (rows or self._series):
            if names:
                run.folder.write("curves.png", plots.as_png(draw(rows, names, self._series)))
            if rows and (not self._drawn or rows != self._drawn[0]):
                _draw_confusion(run)
            self._drawn = rows, self._read
            gc.collect()  # A figure is megabytes of cycles, which would pile up for many epochs.

    def _read_steps(self, run: Any) -> None:
        parts, step = {name: [x] for name, x in self._series.items()}, self._read[1]
        for rows in filter(None, step_rows(run, step)):
            for name in chosen_names(rows, None):
                pairs = [(row["step"], row[name]) for row in rows if name in row]
                parts.setdefault(name, []).append(np.array(pairs))
            step = rows[-1]["step"]
        self._series = {name: np.concatenate(x) for name, x in parts.items()}
        self._read = run.folder, step


def draw(
    history: Sequence[Mapping[str, float]], names: list[str], series: Mapping[str, Array] = {}
) -> "Figure":
    """With `series` from within epochs, the epochs' means are points on an axis of steps."""
    from matplotlib.ticker import EngFormatter, MaxNLocator

    groups: dict[str, dict[str, str]] = {}
    for name in sorted(names, key=lambda x: x.partition("/")[0] == "lr"):
        phase, _, rest = name.partition("/")
        phase, title = (phase, rest) if phase in _COLORS and rest else ("", name)
        group = groups.setdefault("lr" if name.startswith("lr/") else title, {})
        group[name] = _COLORS.get(phase, f"C{2 + len(group)}")
    along = "step" if series else "epoch"
    panels = plots.panels(list(groups), along, columns=2 if len(groups) == 4 else 3)
    for axes, colors in zip(panels, groups.values(), strict=True):
        for name, color in colors.items():
            rows = [row for row in history if name in row]
            if name in series:
                _draw_series(axes, series[name], color)
                continue
            axes.plot(
                [row[along] for row in rows],
                [row[name] for row in rows],
                color=color,
                marker="." if len(rows) <= 50 else "",
                zorder=3,
            )
        axes.xaxis.set_major_locator(
            MaxNLocator(6 if series else "auto", integer=True, min_n_ticks=1)
        )
        if series:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.sharex(panels[0])
        plots.add_legend(axes, list(colors))
    return plots.figure_of(panels[0])


def _draw_series(axes: "Axes", pairs: Array, color: str) -> None:
    """Many rows are drawn as the means of groups, in a band from their least to their greatest."""
    starts = np.arange(0, len(pairs), -(-len(pairs) // _MOST_POINTS))
    sizes = np.diff(starts, append=len(pairs))
    steps, means = np.add.reduceat(pairs, starts).T / sizes
    axes.plot(steps, means, color=color, linewidth=1, marker="." if len(pairs) < 20 else "")
    if len(starts) < len(pairs):
        low, high = (each.reduceat(pairs[:, 1], starts) for each in (np.fmin, np.fmax))
        axes.fill_between(steps, low, high, color=color, alpha=0.25, linewidth=0)


def _draw_confusion(run: Any) -> None:
    row = run.history[-1]
    names = [name for x in _COLORS if (name := f"{x}/confusion_matrix") in row]
    for metric in run.metrics if names else ():
        if name_of(metric) == "confusion_matrix" and hasattr(metric, "plot"):
            figure = metric.plot(row[names[-1]], f"{names[-1]}, epoch {row['epoch']}")
            run.folder.write("confusion_matrix.png", plots.as_png(figure))
