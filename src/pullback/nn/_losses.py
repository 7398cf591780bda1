"""Loss functions.

Each gives a mean, or with `reduction=` a "sum" or every term ("none"). None broadcasts its targets,
and all compute in at least float32.
"""

import math
from typing import Literal, TypeAlias

from pullback._base.errors import ArgumentError, DtypeError, ShapeError
from pullback._graph import ops
from pullback._graph.types import Shape, int64, is_float
from pullback._tensor.applying import apply
from pullback._tensor.arguments import as_integer
from pullback._tensor.creation import (
    arange,
    as_float,
    as_tensor,
    astype,
    constant,
    promote,
    widened,
)
from pullback._tensor.elementwise import abs, exp, expm1, log, log1p, square, squared_size, where
from pullback._tensor.following import followed
from pullback._tensor.indexing import checked
from pullback._tensor.shape import broadcast_to
from pullback._tensor.tensor import Operand, Tensor
from pullback.nn._activations import log_softmax, relu
from pullback.nn._arguments import as_number
from pullback.nn._targets import CLASS_NUMBERS, MULTI_HOT, labelled

Reduction: TypeAlias = Literal["mean", "sum", "none"]


@followed
def cross_entropy(
    logits: Operand,
    labels: Operand,
    weight: "Operand | None" = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The mean of `-log_softmax(logits)[label]`, with the classes on the last axis.

    `labels` holds class numbers, or probabilities in the shape of `logits`. Labels equal to
    `ignore_index` are left out of the mean, which is 0 if all are. `weight` has a number for each
    class, and the mean over class numbers is weighted by it. `label_smoothing` is the share of
    each label that is spread over all classes.

    A label out of range raises an `IndexError`. Unlike in PyTorch, a logit of `-inf` for a class of
    probability 0 costs nothing, and labels whose weights are all 0 give a loss of 0.
    """
    logits, labels = widened(as_float(logits)), as_tensor(labels)
    label_smoothing = as_number(label_smoothing, "label_smoothing", 0, 1)
    costs, zero = -log_softmax(logits), constant(0, logits.dtype)
    classes = logits.shape[-1]
    if weight is not None:
        weight = astype(as_tensor(weight), logits.dtype)
        if weight.shape != (classes,):
            raise ShapeError(
                f"weight needs one number for each of {classes} classes, not {weight.shape}."
            )
        costs = _times(weight, costs)

    def smoothed(losses: Tensor) -> Tensor:
        if not label_smoothing:
            return losses
        return _times(1.0 - label_smoothing, losses) + label_smoothing * costs.mean(-1)

    if is_float(labels.dtype) and labels.shape == logits.shape:
        return reduced(smoothed(_times(labels, costs).sum(-1)), reduction)

    ignore_index = as_integer(ignore_index, "ignore_index")
    labels = _class_numbers(
        labelled(labels, CLASS_NUMBERS, ignore_index=ignore_index), logits.shape
    )
    counted = labels != constant(ignore_index, int64)
    labels = checked(where(counted, labels, constant(0, int64)), classes, "label")
    chosen = labels[..., None] == arange(classes)
    losses = where(counted, smoothed(where(chosen, costs, zero).sum(-1)), zero)
    if reduction != "mean":
        return reduced(losses, reduction)
    total = (
        counted if weight is None else where(counted, apply(ops.gather, weight, labels), zero)
    ).sum()
    total = astype(total, logits.dtype)
    return losses.sum() / where(total == zero, constant(1, total.dtype), total)


@followed
def binary_cross_entropy_with_logits(
    logits: Operand,
    targets: Operand,
    weight: "Operand | None" = None,
    *,
    reduction: Reduction = "mean",
    pos_weight: "Operand | None" = None,
) -> Tensor:
    """The mean of `-y * log(sigmoid(x)) - (1 - y) * log(1 - sigmoid(x))`, without overflow.

    `pos_weight` scales the first term and `weight` both. They broadcast to the logits.
    """
    targets = labelled(as_tensor(targets), MULTI_HOT)
    x, y = _paired("binary_cross_entropy_with_logits", logits, targets)
    zero, one = constant(0, x.dtype), constant(1, x.dtype)
    is_positive = x > zero
    shared = log1p(exp(where(is_positive, -x, x)))
    of_one, of_zero = shared - where(is_positive, zero, x), shared + where(is_positive, x, zero)
    ones = y if pos_weight is None else y * _spread(pos_weight, x)
    losses = _times(ones, of_one) + _times(one - y, of_zero)
    return reduced(losses if weight is None else _times(_spread(weight, x), losses), reduction)


@followed
def mse_loss(predictions: Operand, targets: Operand, *, reduction: Reduction = "mean") -> Tensor:
    """The mean squared error. For complex numbers, it uses the magnitude of each difference."""
    x, y = _paired("mse_loss", predictions, targets)
    return reduced(squared_size(x - y), reduction)


@followed
def l1_loss(predictions: Operand, targets: Operand, *, reduction: Reduction = "mean") -> Tensor:
    """The mean of the absolute differences."""
    x, y = _paired("l1_loss", predictions, targets)
    return reduced(abs(x - y), reduction)


@followed
def huber_loss(
    predictions: Operand, targets: Operand, *, reduction: Reduction = "mean", delta: float = 1.0
) -> Tensor:
    """The mean of `d**2 / 2` for a difference `d` up to `delta`, and a straight line beyond."""
    if as_number(delta, "delta") <= 0:
        raise ArgumentError(f"delta must be positive, not {delta}.")
    x, y = _paired("huber_loss", predictions, targets)
    difference, half = x - y, constant(0.5, x.dtype)
    size = abs(difference)
    losses = where(size <= delta, half * square(difference), delta * (size - half * delta))
    return reduced(losses, reduction)


@followed
def log_cosh_loss(
    predictions: Operand, targets: Operand, *, reduction: Reduction = "mean"
) -> Tensor:
    """The mean of `log(cosh(predictions - targets))`, without overflow."""
    x, y = _paired("log_cosh_loss", predictions, targets)
    size = where(x < y, y - x, x - y)  # With `abs`, the curvature at zero would be lost.
    losses = size + log1p(constant(0.5, x.dtype) * expm1(constant(-2, x.dtype) * size))
    return reduced(losses, reduction)


@followed
def hinge_loss(scores: Operand, targets: Operand, *, reduction: Reduction = "mean") -> Tensor:
    """The mean of `max(0, 1 - score)` for positive targets, and `max(0, 1 + score)` for others.

    So the targets may be 1 and -1, 1 and 0, or booleans.
    """
    x, y = _paired("hinge_loss", scores, targets)
    return reduced(relu(constant(1, x.dtype) - where(y > constant(0, y.dtype), x, -x)), reduction)


@followed
def poisson_nll_loss(
    predictions: Operand,
    counts: Operand,
    log_input: bool = True,
    *,
    eps: float = 1e-8,
    reduction: Reduction = "mean",
) -> Tensor:
    """The mean of `rate - count * log(rate)`.

    The predictions are `log(rate)`. Without `log_input` they are rates, and `eps` is added to them
    under the logarithm.
    """
    x, y = _paired("poisson_nll_loss", predictions, counts)
    rate, log_rate = (exp(x), x) if log_input else (x, log(x + eps))
    return reduced(rate - _times(y, log_rate), reduction)


@followed
def kl_div(
    log_probabilities: Operand,
    targets: Operand,
    *,
    reduction: Reduction | Literal["batchmean"] = "mean",
    log_target: bool = False,
) -> Tensor:
    """The mean of `p * (log(p) - log_probabilities)`, for targets `p`, or `log(p)` if `log_target`.

    As in PyTorch, "mean" is over all elements. "batchmean" divides their sum by the size of the
    first axis, and so is the mean divergence of `(batch, classes)`.
    """
    log_q, y = _paired("kl_div", log_probabilities, targets)
    p, log_p = (exp(y), y) if log_target else (y, log(y))
    zero = constant(0, y.dtype)
    terms = p * where(p == zero, zero, log_p - log_q)
    if reduction == "batchmean":
        return terms.sum() / constant(math.prod(terms.shape[:1]), terms.dtype)
    return reduced(terms, reduction)


def _paired(name: str, predictions: Operand, targets: Operand) -> list[Tensor]:
    predictions, targets = widened(as_float(predictions)), as_tensor(targets)
    if predictions.shape != targets.shape:
        raise ShapeError(
            f"{name} needs one shape, but the predictions are {predictions.shape} and the "
            f"targets {targets.shape}.",
            hint="Reshape one of them: broadcasting would compare every pair.",
        )
    return promote(predictions, targets)


def _class_numbers(labels: Tensor, shape: Shape) -> Tensor:
    if labels.shape != shape[:-1]:
        raise ShapeError(
            f"Logits of shape {shape} need labels of shape {shape[:-1]}, but got {labels.shape}.",
            hint="The classes are on the last axis.",
        )
    if is_float(labels.dtype):
        raise DtypeError(
            f"Labels of shape {labels.shape} for logits of shape {shape} must be integers, "
            f"not {labels.dtype}.",
            hint="Use labels.astype(pb.int64).",
        )
    return astype(labels, int64)


def _spread(weight: Operand, like: Tensor) -> Tensor:
    return broadcast_to(astype(as_tensor(weight), like.dtype), like.shape)


def _times(share: Operand, cost: Tensor) -> Tensor:
    """`share * cost`, in which an infinite cost is nothing as long as its share is zero."""
    return apply(ops.chain, *promote(share, cost))


def reduced(losses: Tensor, reduction: str) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentError(f'reduction must be "mean", "sum" or "none", not {reduction!r}.')
    return losses.mean() if reduction == "mean" else losses.sum() if reduction == "sum" else losses
