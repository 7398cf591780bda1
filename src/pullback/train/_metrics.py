"""Metrics: functions that give a batch's mean, and objects that add up sums over a whole pass.

Those for classification take logits with the classes on the last axis, or one logit a sample for
two classes. Targets are class numbers, or probabilities in the shape of the logits. A label of
-100 is left out. In a learner, so is whatever its loss ignores, and targets that the loss takes for
multi-hot are so here too.
"""

from collections.abc import Callable
from typing import Literal

import numpy as np

from pullback._base.errors import ArgumentError, DtypeError, ShapeError
from pullback._graph import ops
from pullback._graph.types import Array, float64, int64, is_float
from pullback._tensor.applying import apply
from pullback._tensor.arguments import as_integer
from pullback._tensor.creation import (
    arange,
    as_float,
    as_tensor,
    astype,
    constant,
    widened,
    zeros_like,
)
from pullback._tensor.elementwise import isnan, maximum, where
from pullback._tensor.following import followed
from pullback._tensor.indexing import checked
from pullback._tensor.shape import stack
from pullback._tensor.tensor import Operand, Tensor
from pullback.nn import cross_entropy
from pullback.train._step.targets import are_multi_hot, as_logits, ignored_by_loss

_IGNORED = -100


def accuracy(outputs: Operand, targets: Operand, *, multilabel: bool | None = None) -> Tensor:
    """The share of samples whose greatest output is that of their label.

    With `multilabel`, which by default follows the loss, it is the share of outputs that are
    positive just where their yes-or-no targets are set.
    """
    if _is_multilabel(outputs, targets, multilabel):
        predicted, actual = _yes_or_no(outputs, targets, "accuracy")
        return (predicted == actual).mean()
    return _accuracy(as_logits(outputs), targets, _ignored(targets))


@followed
def _accuracy(outputs: Operand, targets: Operand, ignored: Tensor | None) -> Tensor:
    logits, labels, counted = _classification(outputs, targets, ignored)
    return _share((logits.argmax(-1) == labels) & ~isnan(logits).any(-1), counted)


def top_k_accuracy(k: int) -> Callable[[Operand, Operand], Tensor]:
    """Return the metric "top_5_accuracy", for a `k` of 5: the share of labels in the top `k`.

    Of equal outputs, the earlier class comes first.
    """
    k = as_integer(k, "k", least=1)

    def metric(outputs: Operand, targets: Operand) -> Tensor:
        _require_one_label(outputs, targets, metric.__name__)
        logits, labels, counted = _classification(outputs, targets, _ignored(targets))
        classes, labels = arange(logits.shape[-1]), labels[..., None]
        own = where(classes == labels, logits, 0).sum(-1, keepdims=True)
        ahead = (logits > own) | ((logits == own) & (classes < labels))
        return _share((ahead.sum(-1) < k) & ~isnan(logits).any(-1), counted)

    metric.__name__ = f"top_{k}_accuracy"
    return metric


def mean_absolute_error(outputs: Operand, targets: Operand) -> Tensor:
    """The mean of `abs(outputs - targets)`."""
    outputs, targets = widened(as_float(outputs)), as_tensor(targets)
    _require_one_shape(outputs, targets, "mean_absolute_error")
    return abs(outputs - targets).mean()


class Perplexity:
    """`exp` of the mean cross-entropy over all the counted labels of a pass."""

    name = "perplexity"

    def sums(self, outputs: Operand, targets: Operand) -> dict[str, Tensor]:
        _require_one_label(outputs, targets, self.name)
        logits, labels, counted = _classification(outputs, targets, _ignored(targets))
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
        if is_multilabel := _is_multilabel(outputs, targets, self.multilabel):
            predicted, actual = _yes_or_no(outputs, targets, self.name)
            if self.average == "binary":  # Each output is a sample of two classes.
                predicted, actual = (stack([~x, x], axis=-1) for x in (predicted, actual))
        else:
            logits, labels, counted = _classification(
                as_logits(outputs), targets, _ignored(targets)
            )
            classes = arange(logits.shape[-1])
            if self.average == "binary" and len(classes) != 2:
                raise ShapeError(f"{self.name} needs 2 classes, but there are {len(classes)}.")
            predicted = (logits.argmax(-1)[..., None] == classes) & counted[..., None]
            actual = (labels[..., None] == classes) & counted[..., None]
        parts = {"hits": predicted & actual, "predicted": predicted, "actual": actual}
        sums = {name: part.reshape(-1, part.shape[-1]).sum(0) for name, part in parts.items()}
        return sums | ({"multilabel": constant(1, int64)} if is_multilabel else {})

    def result(self, sums: dict[str, Array]) -> float:
        hits, predicted, actual = sums["hits"], sums["predicted"], sums["actual"]
        totals = self._denominator(predicted, actual)
        is_multilabel = bool(self.multilabel) or "multilabel" in sums
        average = self.average or ("binary" if len(hits) == 2 and not is_multilabel else "macro")
        weights = {
            "binary": np.arange(len(hits)) == 1,
            "macro": (predicted + actual > 0) | is_multilabel,
            "micro": totals,
            "weighted": actual,
        }[average]
        scores = np.divide(hits, totals, out=np.zeros(len(hits)), where=totals > 0)
        return float(np.average(scores, weights=weights)) if weights.any() else 0.0

    def _denominator(self, predicted: Array, actual: Array) -> Array:
        raise NotImplementedError


class Precision(_ClassScore):
    """Of the samples predicted to have a class, the share that have it."""

    _title = "precision"

    def _denominator(self, predicted: Array, actual: Array) -> Array:
        return predicted


class Recall(_ClassScore):
    """Of the samples that have a class, the share predicted to have it."""

    _title = "recall"

    def _denominator(self, predicted: Array, actual: Array) -> Array:
        return actual


class F1(_ClassScore):
    """The harmonic mean of precision and recall."""

    _title = "f1"

    def _denominator(self, predicted: Array, actual: Array) -> Array:
        return np.asarray((predicted + actual) / 2)


def _is_multilabel(outputs: Operand, targets: Operand, given: bool | None) -> bool:
    if given is not None or not isinstance(outputs, Tensor) or not isinstance(targets, Tensor):
        return bool(given)
    has_several = outputs.ndim > 1 and outputs.shape[-1] > 1
    return has_several and outputs.shape == targets.shape and are_multi_hot(targets)


def _require_one_label(outputs: Operand, targets: Operand, name: str) -> None:
    if _is_multilabel(outputs, targets, None):
        raise ArgumentError(
            f"{name} needs one label for each sample, but the loss has multi-hot targets.",
            hint="If they are one-hot, give the metric targets.argmax(-1).",
        )


def _yes_or_no(outputs: Operand, targets: Operand, name: str) -> tuple[Tensor, Tensor]:
    logits, targets = as_tensor(as_logits(outputs)), as_tensor(targets)
    _require_one_shape(logits, targets, name)
    return logits > 0, as_float(targets) > 0.5


def _likeliest(probabilities: Tensor) -> Tensor:
    """Return class numbers. A row of zeros is padding, since it adds nothing to the loss."""
    is_share = ((probabilities >= 0) & (probabilities <= 1)).all(-1)
    labels = apply(
        ops.checked,
        probabilities.argmax(-1),
        ~is_share | ((probabilities > 0.5).sum(-1) <= 1),
        message="These targets give a sample several classes. Pass multilabel=True to the metric.",
    )
    return where((probabilities == 0).all(-1), constant(_IGNORED, int64), labels)


def _ignored(targets: Operand) -> Tensor | None:
    is_class_numbers = isinstance(targets, Tensor) and not is_float(targets.dtype)
    return ignored_by_loss(as_tensor(targets)) if is_class_numbers else None


def _classification(
    outputs: Operand, targets: Operand, ignored: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return logits for two or more classes, valid class numbers, and which of these count."""
    logits, labels = as_float(outputs), as_tensor(targets)
    misfit = f"Outputs of shape {logits.shape} do not fit labels of {labels.shape}."
    if logits.shape[-1:] == (1,) and labels.shape == logits.shape[:-1]:
        logits = logits[..., 0]
        is_binary = True
    else:
        is_binary = labels.shape == logits.shape and (logits.ndim <= 1 or logits.shape[-1] == 1)
    if is_binary:
        logits = stack([zeros_like(logits), logits], axis=-1)
        if is_float(labels.dtype):
            labels = where(labels == _IGNORED, _IGNORED, astype(labels > 0.5, int64))
    elif labels.shape == logits.shape:
        labels, ignored = _likeliest(as_float(labels)), None
    if not logits.ndim or labels.shape != logits.shape[:-1]:
        raise ShapeError(misfit, hint="The classes are on the last axis.")
    if is_float(labels.dtype):
        raise DtypeError(
            f"Class numbers must be integers, not {labels.dtype}.",
            hint="Use labels.astype(pb.int64).",
        )
    labels = astype(labels, int64)
    counted = labels != constant(_IGNORED, int64)
    if ignored is not None:
        counted &= ~ignored
    labels = checked(where(counted, labels, constant(0, int64)), logits.shape[-1], "label")
    return logits, labels, counted


def _share(hits: Tensor, counted: Tensor) -> Tensor:
    return (hits & counted).sum() / maximum(counted.sum(), constant(1, int64))


def _require_one_shape(outputs: Tensor, targets: Tensor, name: str) -> None:
    if outputs.shape != targets.shape:
        raise ShapeError(
            f"{name} needs one shape, but the outputs are {outputs.shape} and the targets "
            f"{targets.shape}.",
            hint="Reshape one of them: broadcasting would compare every pair.",
        )
