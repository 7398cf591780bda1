"""Metrics of the order that the scores of a whole pass put its samples in."""

from typing import Literal

import numpy as np

from pullback._base.errors import ArgumentError
from pullback._graph.types import Array
from pullback._tensor.creation import as_float, widened
from pullback._tensor.tensor import Operand, Tensor
from pullback.train._metrics import labels
from pullback.train._step.targets import are_probabilities


def keep_classes(
    outputs: Operand, targets: Operand, multilabel: bool | None, name: str
) -> dict[str, Tensor]:
    """Return a row for each sample or position. The keys say what the outputs and targets are."""
    form = "probabilities" if are_probabilities(outputs) else "logits"
    if labels.is_multilabel(outputs, targets, multilabel):
        x, y, counted = labels.paired(outputs, targets, name)
        parts = {form: widened(x), "hot": as_float(y) > 0.5, "counted": labels.filled(counted, x)}
        return {key: x.reshape(-1, x.shape[-1] if x.ndim > 1 else 1) for key, x in parts.items()}
    x, y, counted = labels.classification(outputs, targets, labels.left_out(outputs, targets))
    if x.size > as_float(outputs).size:  # One output a sample, which is that of the second class.
        x = x[..., 1:]
    x = widened(x).reshape(-1, x.shape[-1])
    return {form: x, "labels": y.flatten(), "rows": counted.flatten()}


def log_odds(kept: dict[str, Array]) -> Array:
    """Return those of each class against the rest. Unlike probabilities, they never round to 1."""
    with np.errstate(all="ignore"):
        if "logits" not in kept:
            shares = kept["probabilities"].astype(np.float64)
            return np.asarray(np.log(shares) - np.log1p(-shares))
        x = kept["logits"].astype(np.float64)
        if "hot" in kept or x.shape[1] == 1:
            return x
        nothing = np.full((len(x), 1), -np.inf)
        before = np.logaddexp.accumulate(np.hstack([nothing, x[:, :-1]]), axis=1)
        after = np.logaddexp.accumulate(np.hstack([nothing, x[:, :0:-1]]), axis=1)[:, ::-1]
        return np.asarray(x - np.logaddexp(before, after))


class _Ranking:
    mode = "max"
    _title: str

    def __init__(
        self,
        average: Literal["macro", "micro", "weighted"] | None = None,
        *,
        multilabel: bool | None = None,
    ) -> None:
        """Of two classes, the second is scored. More are each scored against the rest, and joined
        by `average` as in scikit-learn: "macro" by default. `multilabel` is as for `F1`.
        """
        if average not in (None, "macro", "micro", "weighted"):
            raise ArgumentError(f'average must be "macro", "micro" or "weighted", not {average!r}.')
        self.average, self.multilabel = average or "macro", multilabel
        self.name = f"{average}_{self._title}" if average else self._title

    def _kept_rows(self, outputs: Operand, targets: Operand) -> dict[str, Tensor]:
        return keep_classes(outputs, targets, self.multilabel, self.name)

    def result(self, kept: dict[str, Array]) -> float:
        scores = log_odds(kept)
        if "hot" in kept:
            actual, counted = kept["hot"], kept["counted"]
        else:
            classes = np.arange(scores.shape[1]) if scores.shape[1] > 2 else np.array([1])
            scores, actual = scores[:, -len(classes) :], kept["labels"][:, None] == classes
            counted = np.ones(actual.shape, bool)
        if np.isnan(scores[counted]).any():
            return np.nan
        columns = zip(scores.T, actual.T, counted.T, strict=True)
        curves = [
            _curve(x[which], y[which])
            for x, y, which in ([(scores, actual, counted)] if self.average == "micro" else columns)
        ]
        # A class that the pass lacks has no score.
        found = [(x, hits[-1]) for hits, misses in curves if (x := self._of(hits, misses)) == x]
        if not found:
            return np.nan
        values, positives = zip(*found, strict=True)
        return float(np.average(values, weights=positives if self.average == "weighted" else None))

    def _of(self, hits: Array, misses: Array) -> float:
        raise NotImplementedError


class AUROC(_Ranking):
    """The area under the ROC curve: the chance that a positive sample outscores a negative one.

    It is exact, and a tie counts half.

    With two classes it scores the second. With more, it scores each against the rest, and `average`
    is "macro", "micro" or "weighted". A class that does not occur is left out, and if none remains
    the value is NaN. Like `WholePass`, it keeps the outputs of a whole pass in memory.
    """

    _title = "auroc"

    def _of(self, hits: Array, misses: Array) -> float:
        pairs = hits[-1] * misses[-1]
        return float(np.trapezoid(hits, misses) / pairs) if pairs else np.nan


class AveragePrecision(_Ranking):
    """The mean, over the positive samples, of the precision at each one's score.

    There is no interpolation. Classes are treated as in `AUROC`.
    """

    _title = "average_precision"

    def _of(self, hits: Array, misses: Array) -> float:
        precisions = hits[1:] / (hits + misses)[1:]
        return float((np.diff(hits) * precisions).sum() / hits[-1]) if hits[-1] else np.nan


def _curve(scores: Array, actual: Array) -> tuple[Array, Array]:
    """Count the true and the false positives, from none, as the threshold passes each score."""
    values, places = np.unique(-scores, return_inverse=True)
    hits, misses = (np.bincount(places + 1, x, len(values) + 1) for x in (actual, ~actual))
    return hits.cumsum(), misses.cumsum()
