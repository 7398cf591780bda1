"""Metrics of outputs that are compared with their targets element by element."""

import numpy as np

from pullback._graph.types import Array, float64, int64
from pullback._tensor.creation import astype, constant, widened
from pullback._tensor.elementwise import maximum, where
from pullback._tensor.tensor import Operand, Tensor
from pullback.train._metrics.labels import filled, mean_of, paired


def mean_absolute_error(outputs: Operand, targets: Operand) -> Tensor:
    """The mean of `abs(outputs - targets)`."""
    outputs, targets, counted = paired(outputs, targets, "mean_absolute_error")
    return mean_of(abs(widened(outputs) - targets), counted)


class R2:
    """The coefficient of determination, `1 - squared error / squared deviation from the mean`.

    With several outputs on the last axis, it is the mean of their scores, as in scikit-learn.
    """

    name, mode = "r2", "max"

    def _kept_rows(self, outputs: Operand, targets: Operand) -> dict[str, Tensor]:
        """Keep one row of moments a batch. Plain sums of squares would cancel far from zero."""
        x, y, which = paired(outputs, targets, self.name)
        width = x.shape[-1] if x.ndim > 1 else 1
        x, y, counted = (each.reshape(-1, width) for each in (x, y, filled(which, x)))
        x, y = astype(x, float64), astype(y, float64)

        def total(values: Tensor) -> Tensor:
            return where(counted, values, 0).sum(0, keepdims=True)

        count = counted.sum(0, keepdims=True)
        mean = total(y) / maximum(count, constant(1, int64))
        squares = {"spread": total((y - mean) ** 2), "errors": total((y - x) ** 2)}
        return {"count": count, "mean": mean, **squares}

    def result(self, kept: dict[str, Array]) -> float:
        counts, means, errors = kept["count"], kept["mean"], kept["errors"].sum(0)
        if not (is_scored := counts.sum(0) > 1).any():
            return np.nan
        means = means - means[counts.argmax(0), np.arange(means.shape[1])]
        with np.errstate(all="ignore"):
            mean = (counts * means).sum(0) / counts.sum(0)
            spread = (kept["spread"] + counts * (means - mean) ** 2).sum(0)
            scores = np.where((spread == 0) & (errors >= 0), errors == 0, 1 - errors / spread)
        return float(scores[is_scored].mean())
