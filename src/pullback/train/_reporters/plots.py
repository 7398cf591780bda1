"""Figures that touch no global state of matplotlib, and show users' names as they are."""

import io
import math
from typing import TYPE_CHECKING, Any

from pullback.train._reporters.text import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def panels(
    titles: list[str], x_label: str, columns: int = 3, size: tuple[float, float] = (4.5, 3.4)
) -> "list[Axes]":
    """Return titled panels of one new figure, each of about `size` inches."""
    from matplotlib.figure import Figure

    class ShownFigure(Figure):
        def _repr_png_(self) -> bytes:  # A notebook shows it even if pyplot was never imported.
            return as_png(self)

    columns = min(columns, len(titles))
    rows = math.ceil(len(titles) / columns)
    figure = ShownFigure(figsize=(0.5 + size[0] * columns, size[1] * rows), layout="constrained")
    made = [figure.add_subplot(rows, columns, place + 1) for place in range(len(titles))]
    for axes, title in zip(made, titles, strict=True):
        axes.set_title(printable(title), parse_math=False, usetex=False)
        axes.set_xlabel(x_label)
        axes.grid(alpha=0.3)
    return made


def figure_of(axes: "Axes") -> "Figure":
    figure = axes.get_figure(root=True)
    assert figure is not None
    return figure


def add_legend(axes: "Axes", labels: list[str], every: int = 1, **options: Any) -> None:
    """Label the first lines of a panel, or one in `every` of them."""
    lines, labels = axes.lines[: len(labels) : every], labels[::every]
    # Set afterwards, since a legend leaves out labels that start with an underscore.
    legend = axes.legend(lines, ["?"] * len(labels), **options)
    for entry, label in zip(legend.get_texts(), labels, strict=True):
        entry.set(text=printable(label), parse_math=False, usetex=False)


def as_png(figure: "Figure") -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=100)
    return file.getvalue()
