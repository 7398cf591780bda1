"""Loss functions."""

from pullback._errors import DtypeError, ShapeError
from pullback._graph import ops
from pullback._graph.types import int64
from pullback._tensor.context import context
from pullback._tensor.creation import arange, as_float, as_tensor, astype, constant, promote
from pullback._tensor.elementwise import maximum, square, where
from pullback._tensor.indexing import checked
from pullback._tensor.tensor import Operand, Tensor, apply
from pullback.nn._activations import log_softmax


def cross_entropy(logits: Operand, labels: Operand, *, ignore_index: int = -100) -> Tensor:
    """The mean of `-log_softmax(logits)[label]`, with the classes on the last axis.

    `labels` holds class numbers, or probabilities in the shape of `logits`. Labels equal to
    `ignore_index` are left out of the mean, which is 0 if all are.
    """
    logits, labels = as_float(logits), as_tensor(labels)
    log_probabilities = log_softmax(logits)
    if labels.dtype.kind == "f" and labels.shape == logits.shape:
        # An impossible class costs nothing as long as its probability is zero.
        return -apply(ops.chain, *promote(labels, log_probabilities)).sum(-1).mean()
    if labels.shape != logits.shape[:-1]:
        raise ShapeError(
            f"Logits of shape {logits.shape} need labels of shape {logits.shape[:-1]}, "
            f"but got {labels.shape}.",
            hint="The classes are on the last axis.",
        )
    if labels.dtype.kind == "f":
        raise DtypeError(
            f"Labels of shape {labels.shape} for logits of shape {logits.shape} must be integers, "
            f"not {labels.dtype}.",
            hint="Use labels.astype(pb.int64).",
        )
    labels, classes = astype(labels, int64), logits.shape[-1]
    counted = labels != constant(ignore_index, int64)
    labels = checked(where(counted, labels, constant(0, int64)), classes, "label")
    chosen = (labels[..., None] == arange(classes)) & counted[..., None]
    total = where(chosen, -log_probabilities, constant(0, logits.dtype)).sum()
    count = counted.sum()
    if context.label_counts is not None:
        context.label_counts.append(count)
    return total / maximum(count, constant(1, int64))


def mse_loss(predictions: Operand, targets: Operand) -> Tensor:
    """The mean of the squared differences."""
    predictions, targets = as_float(predictions), as_tensor(targets)
    if predictions.shape != targets.shape:
        raise ShapeError(
            f"mse_loss needs one shape, but the predictions are {predictions.shape} and the "
            f"targets {targets.shape}.",
            hint="Reshape one of them: broadcasting would compare every pair.",
        )
    return square(predictions - targets).mean()
