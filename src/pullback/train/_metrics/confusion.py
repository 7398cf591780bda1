"""The confusion matrix."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pullback._base.errors import ShapeError
from pullback._graph import ops
from pullback._graph.types import Array, int64
from pullback._tensor.applying import apply
from pullback._tensor.creation import astype, constant
from pullback._tensor.tensor import Operand, Tensor
from pullback.train._metrics.labels import classification, left_out, require_one_label
from pullback.train._reporters import plots
from pullback.train._reporters.text import printable
from pullback.train._step.targets import as_logits

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_COUNTED, _MOST_NAMED = 20, 40  # With more classes, the counts or the names do not fit.


class ConfusionMatrix:
    """Counts of samples, with a row for each actual class and a column for each predicted one.

    With a run folder, the latest one is drawn in `confusion_matrix.png`, under the names `classes`.
    """

    name = "confusion_matrix"

    def __init__(self, classes: Sequence[Any] | None = None) -> None:
        self.classes = None if classes is None else list(map(str, classes))

    def sums(self, outputs: Operand, targets: Operand) -> dict[str, Tensor]:
        require_one_label(outputs, targets, self.name)
        ignored = left_out(outputs, targets)
        logits, labels, counted = classification(as_logits(outputs), targets, ignored)
        size = logits.shape[-1]
        if self.classes is not None and len(self.classes) != size:
            raise ShapeError(f"There are {size} classes, but {len(self.classes)} names for them.")
        cells = labels * constant(size, int64) + logits.argmax(-1)
        empty = constant(0, int64, (size * size,))
        counts = apply(ops.scatter_add, empty, cells.flatten(), astype(counted, int64).flatten())
        return {"counts": counts.reshape(size, size)}

    def result(self, sums: dict[str, Array]) -> Array:
        return sums["counts"]

    def plot(self, matrix: Any, title: str = "confusion matrix") -> "Figure":
        """Draw a matrix from the history. Colours are scaled by row, so rare classes show too."""
        counts = np.asarray(matrix)
        size, shares = len(counts), counts / np.maximum(counts.sum(1, keepdims=True), 1)
        (axes,) = plots.panels([title], "predicted")
        figure, side = plots.figure_of(axes), min(10, 3.4 + 0.3 * size)
        figure.set_size_inches(side + 1.2, side)
        image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
        figure.colorbar(image, label="share of the actual class", shrink=0.8)
        axes.set_ylabel("actual")
        axes.grid(False)
        if size <= _MOST_NAMED:
            names = [printable(x)[:24] for x in self.classes or map(str, range(size))]
            is_long = max(map(len, names)) * size > 30
            slant: Any = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
            axes.set_xticks(range(size), names, parse_math=False, **slant if is_long else {})
            axes.set_yticks(range(size), names, parse_math=False)
        for row, column in np.argwhere(counts) if size <= _MOST_COUNTED else ():
            color, text = "white" if shares[row, column] > 0.55 else "black", counts[row, column]
            points = 10 if size <= 6 else 8
            axes.text(column, row, f"{text:,}", ha="center", va="center", c=color, size=points)
        return figure
