"""The plot of `history`."""

import gc
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pullback.train._reporters import plots
from pullback.train._reporters.history import (
    HistoryFile,
    chosen_names,
    numbers_of,
    require_names,
    warn_of_unknown,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLORS = {"train": "C0", "valid": "C1"}


class Curves(HistoryFile):
    """Draw `curves.png` in the run folder, with "train/x" and "valid/x" in one panel.

    `names` are the values to draw. The default is all of them.
    """

    def __init__(self, names: Sequence[str] | None = None) -> None:
        self._names = require_names(names, "names")
        self._drawn: list[dict[str, float]] = []

    def before_fit(self, run: Any) -> None:
        super().before_fit(run)
        self._drawn = []

    def after_fit(self, run: Any) -> None:
        super().after_fit(run)
        warn_of_unknown(run.history, self._names)

    def _write(self, run: Any) -> None:
        rows = [numbers_of(row) for row in run.history]
        if rows != self._drawn and (names := chosen_names(rows, self._names)):
            run.folder.write("curves.png", plots.as_png(draw(rows, names)))
            self._drawn = rows
            gc.collect()  # A figure is megabytes of cycles, which would pile up for many epochs.


def draw(history: Sequence[Mapping[str, float]], names: list[str]) -> "Figure":
    from matplotlib.ticker import MaxNLocator

    groups: dict[str, dict[str, str]] = {}
    for name in names:
        phase, _, rest = name.partition("/")
        phase, title = (phase, rest) if phase in _COLORS and rest else ("", name)
        groups.setdefault(title, {})[name] = _COLORS.get(phase, "C2")
    panels = plots.panels(list(groups), "epoch")
    for axes, colors in zip(panels, groups.values(), strict=True):
        for name, color in colors.items():
            rows = [row for row in history if name in row]
            axes.plot(
                [row["epoch"] for row in rows],
                [row[name] for row in rows],
                color=color,
                marker="." if len(rows) <= 50 else "",
            )
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        plots.add_legend(axes, list(colors))
    return plots.figure_of(panels[0])
