"""Connectionist temporal classification (Graves et al., 2006)."""

import functools
import math
import operator

from pullback._base.errors import ArgumentError, ShapeError
from pullback._graph import ops
from pullback._graph.sizes import counted, span
from pullback._graph.types import int64
from pullback._tensor.applying import apply
from pullback._tensor.arguments import as_integer
from pullback._tensor.creation import arange, as_float, as_tensor, astype, constant, widened
from pullback._tensor.cumulative import shifted
from pullback._tensor.elementwise import exp, log, maximum, where
from pullback._tensor.following import followed
from pullback._tensor.indexing import checked, take_along_axis
from pullback._tensor.tensor import Operand, Tensor
from pullback._transforms.control.loops import scan
from pullback.nn._activations import log_softmax
from pullback.nn._losses import Reduction, reduced


@followed
def ctc_loss(
    logits: Operand,
    labels: Operand,
    input_lengths: Operand,
    label_lengths: Operand,
    *,
    blank: int = 0,
    reduction: Reduction = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Minus the log-probability of `labels`, summed over all their alignments with the frames.

    `logits` is `(batch, time, classes)`, and `labels` is `(batch, length)`. What lies beyond a
    sample's lengths is ignored. "mean" first divides each loss by its label's length. Labels that
    do not fit in their frames cost infinity, or 0 with `zero_infinity`, and have no gradient.

    Unlike PyTorch's, it is batch-first, and takes either logits or log-probabilities. A label equal
    to `blank` is an error.
    """
    logits, labels = widened(as_float(logits)), as_tensor(labels)
    lengths = as_tensor(input_lengths), as_tensor(label_lengths)
    shapes = [logits.shape, labels.shape, *(x.shape for x in lengths)]
    if [len(x) for x in shapes] != [3, 2, 1, 1] or any(x[0] != shapes[0][0] for x in shapes):
        raise ShapeError(
            "ctc_loss takes logits of (batch, time, classes), labels of (batch, length) and two "
            f"lengths of (batch,), but got {', '.join(map(str, shapes))}.",
            hint="The batch comes first here, and labels are padded, not concatenated.",
        )
    _, time, classes = logits.shape
    if not 0 <= (blank := as_integer(blank, "blank")) < classes:
        raise ArgumentError(f"blank must be one of the {classes} classes, not {blank}.")
    frames = checked(lengths[0], time + 1, "count of frames")
    sizes = checked(lengths[1], labels.shape[1] + 1, "count of labels")
    is_frame = arange(time) < frames[:, None]
    log_p = log_softmax(where(is_frame[..., None], logits, constant(0, logits.dtype)))
    losses = -_log_likelihood(log_p, is_frame, _states(labels, sizes, classes, blank), sizes)
    if zero_infinity:
        losses = where(losses == math.inf, constant(0, losses.dtype), losses)
    if reduction == "mean":
        losses = losses / astype(maximum(sizes, constant(1, int64)), losses.dtype)
    return reduced(losses, reduction)


def _states(labels: Tensor, sizes: Tensor, classes: int, blank: int) -> Tensor:
    """Return the labels with a blank before, between and after them."""
    batch, length = labels.shape
    is_label, filling = arange(length) < sizes[:, None], constant(blank, int64)
    labels = checked(where(is_label, labels, constant(0, labels.dtype)), classes, "label")
    message = f"A label of ctc_loss is {blank}, which is the blank. Number the labels around it."
    labels = apply(ops.checked, labels, ~is_label | (labels != filling), message=message)
    places = {"ranges": (span(batch), counted(1, length, 2)), "shape": (batch, 2 * length + 1)}
    return apply(ops.pad, where(is_label, labels, filling), filling, **places)


def _log_likelihood(log_p: Tensor, is_frame: Tensor, states: Tensor, sizes: Tensor) -> Tensor:
    never, places = constant(-math.inf, log_p.dtype), arange(states.shape[1])
    # A path may skip the blank between two different labels. Blanks equal each other.
    may_skip = states != shifted(states, 2, 1, 0)

    def step(paths: Tensor, frame: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        emitted, is_real = frame
        moved, skipped = (shifted(paths, n, 1, -math.inf) for n in (1, 2))
        arrived = _log_sum(paths, moved, where(may_skip, skipped, never))
        return where(is_real[:, None], arrived + emitted, paths), None

    start = where(places == 0, constant(0, log_p.dtype, states.shape), never)
    emitted = take_along_axis(log_p, states[:, None], axis=2).swapaxes(0, 1)
    paths, _ = scan(step, start, (emitted, is_frame.T))
    ends = (where(places == 2 * sizes[:, None] - n, paths, never).max(1) for n in (0, 1))
    return _log_sum(*ends)


def _log_sum(*terms: Tensor) -> Tensor:
    """`log(sum(exp(x)))`, with a gradient of zero where every term is `-inf`."""
    peak = apply(ops.without_derivative, functools.reduce(maximum, terms))
    is_empty = peak == constant(-math.inf, peak.dtype)
    shift = where(is_empty, constant(0, peak.dtype), peak)
    total = functools.reduce(operator.add, [exp(x - shift) for x in terms])
    return peak + log(where(is_empty, constant(1, peak.dtype), total))
