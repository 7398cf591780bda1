"""Metrics of the classes that a model predicts."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from pullback._base.errors import ArgumentError, ShapeError
from pullback._graph.types import Array, float64, int64
from pullback._tensor.arguments import as_integer
from pullback._tensor.creation import arange, as_float, as_tensor, astype, constant
from pullback._tensor.elementwise import isnan, where
from pullback._tensor.following import followed
from pullback._tensor.shape import stack
from pullback._tensor.tensor import Operand, Tensor
from pullback.nn import cross_entropy
from pullback.train._metrics.labels import (
    classification,
    filled,
    is_multilabel,
    left_out,
    mean_of,
    paired,
    require_one_label,
)
from pullback.train._step.targets import as_logits


def accuracy(outputs: Operand, targets: Operand, *, multilabel: bool | None = None) -> Tensor:
    """The fraction of samples whose label has the highest output.

    With `multilabel`, it is the fraction of outputs whose sign agrees with their binary target. By
    default, `multilabel` is inferred from the loss.
    """
    if is_multilabel(outputs, targets, multilabel):
        predicted, actual, counted = _yes_or_no(outputs, targets, "accuracy")
        return mean_of(predicted == actual, counted)
    return _accuracy(as_logits(outputs), targets, left_out(outputs, targets))


@followed
def _accuracy(outputs: Operand, targets: Operand, ignored: Tensor | None) -> Tensor:
    logits, labels, counted = classification(outputs, targets, ignored)
    return mean_of((logits.argmax(-1) == labels) & ~isnan(logits).any(-1), counted)


def top_k_accuracy(k: int) -> Callable[[Operand, Operand], Tensor]:
    """Return a metric: the fraction of samples whose label is among the `k` highest outputs.

    For a `k` of 5, its column is "top_5_accuracy". Ties go to the earlier class.
    """
    k = as_integer(k, "k", least=1)

    def metric(outputs: Operand, targets: Operand) -> Tensor:
        require_one_label(outputs, targets, metric.__name__)
        logits, labels, counted = classification(outputs, targets, left_out(outputs, targets))
        classes, labels = arange(logits.shape[-1]), labels[..., None]
        own = where(classes == labels, logits, 0).sum(-1, keepdims=True)
        ahead = (logits > own) | ((logits == own) & (classes < labels))
        return mean_of((ahead.sum(-1) < k) & ~isnan(logits).any(-1), counted)

    metric.__name__ = f"top_{k}_accuracy"
    return metric


class Perplexity:
    """`exp` of the mean cross-entropy over all the counted labels of a pass."""

    name = "perplexity"

    def sums(self, outputs: Operand, targets: Operand) -> dict[str, Tensor]:
        require_one_label(outputs, targets, self.name)
        logits, labels, counted = classification(outputs, targets, left_out(outputs, targets))
        if (targets := as_tensor(targets)).shape == logits.shape:
            labels = as_float(targets)
        losses = where(counted, cross_entropy(logits, labels, reduction="none"), 0)
        return {"loss": astype(losses, float64).sum(), "count": counted.sum()}

    def result(self, sums: dict[str, Array]) -> float:
        with np.errstate(all="ignore"):
            return float(np.exp(sums["loss"] / sums["count"]))


class _ClassScore:
    _title: str

    def __init__(
        self,
        average: Literal["binary", "macro", "micro", "weighted"] | None = None,
        *,
        multilabel: bool | None = None,
    ) -> None:
        """`average` is as in scikit-learn: by default "binary" for two classes, else "macro".

        With `multilabel`, each output is the logit of its own yes-or-no target. By default
        that follows the loss.
        """
        if average not in (None, "binary", "macro", "micro", "weighted"):
            raise ArgumentError(
                f'average must be "binary", "macro", "micro" or "weighted", not {average!r}.'
            )
        if multilabel and average == "binary":
            raise ArgumentError('With multilabel=True, average cannot be "binary".')
        self.average = average or ("macro" if multilabel else None)
        self.multilabel = multilabel
        self.name = f"{average}_{self._title}" if average else self._title

    def sums(self, outputs: Operand, targets: Operand) -> dict[str, Tensor]:
        """Count, for each class, the samples that were predicted to have it, have it, and both."""
        if has_several := is_multilabel(outputs, targets, self.multilabel):
            predicted, actual, which = _yes_or_no(outputs, targets, self.name)
            counted = filled(which, actual)
            has_several = not self._are_masks(actual)
            if self.average == "binary" or not has_several:  # Each output is a sample.
                predicted, actual = (stack([~x, x], axis=-1) for x in (predicted, actual))
                counted = counted[..., None]
            predicted, actual = predicted & counted, actual & counted
        else:
            logits, labels, counted = classification(
                as_logits(outputs), targets, left_out(outputs, targets)
            )
            classes = arange(logits.shape[-1])
            if self.average == "binary" and len(classes) != 2:
                raise ShapeError(f"{self.name} needs 2 classes, but there are {len(classes)}.")
            predicted = (logits.argmax(-1)[..., None] == classes) & counted[..., None]
            actual = (labels[..., None] == classes) & counted[..., None]
        parts = {"hits": predicted & actual, "predicted": predicted, "actual": actual}
        sums = {name: part.reshape(-1, part.shape[-1]).sum(0) for name, part in parts.items()}
        return sums | ({"multilabel": constant(1, int64)} if has_several else {})

    def result(self, sums: dict[str, Array]) -> float:
        hits, predicted, actual = sums["hits"], sums["predicted"], sums["actual"]
        totals = self._denominator(hits, predicted, actual)
        has_several = bool(self.multilabel) or "multilabel" in sums
        average = self.average or ("binary" if len(hits) == 2 and not has_several else "macro")
        weights = {
            "binary": np.arange(len(hits)) == 1,
            "macro": (predicted + actual > 0) | has_several,
            "micro": totals,
            "weighted": actual,
        }[average]
        scores = np.divide(hits, totals, out=np.zeros(len(hits)), where=totals > 0)
        return float(np.average(scores, weights=weights)) if weights.any() else 0.0

    def _are_masks(self, targets: Tensor) -> bool:
        return False

    def _denominator(self, hits: Array, predicted: Array, actual: Array) -> Array:
        raise NotImplementedError


class Precision(_ClassScore):
    """The fraction of the samples predicted to be in a class that really are in it."""

    _title = "precision"

    def _denominator(self, hits: Array, predicted: Array, actual: Array) -> Array:
        return predicted


class Recall(_ClassScore):
    """The fraction of the samples in a class that are predicted to be in it."""

    _title = "recall"

    def _denominator(self, hits: Array, predicted: Array, actual: Array) -> Array:
        return actual


class F1(_ClassScore):
    """The harmonic mean of precision and recall."""

    _title = "f1"

    def _denominator(self, hits: Array, predicted: Array, actual: Array) -> Array:
        return np.asarray((predicted + actual) / 2)


class IoU(_ClassScore):
    """Intersection over union, or the Jaccard index, over samples or pixels.

    Binary targets with three axes are taken to be masks of shape `(batch, height, width)`, unless
    `average` is given. For such masks, `Precision`, `Recall` and `F1` need `average="micro"`. With
    one logit for each pixel, use the shape `(batch, height, width, 1)` or `IoU("binary")`.
    """

    _title = "iou"

    def _are_masks(self, targets: Tensor) -> bool:
        """The last axis of `(batch, height, width)` holds no classes."""
        return self.average is None and targets.ndim == 3

    def _denominator(self, hits: Array, predicted: Array, actual: Array) -> Array:
        return np.asarray(predicted + actual - hits)


def _yes_or_no(
    outputs: Operand, targets: Operand, name: str
) -> tuple[Tensor, Tensor, Tensor | None]:
    _, targets, counted = paired(outputs, targets, name)
    return as_tensor(as_logits(outputs)) > 0, as_float(targets) > 0.5, counted
