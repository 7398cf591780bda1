"""Reading outputs and targets as classes, in the way that the loss does."""

from pullback._base.errors import ArgumentError, DtypeError, ShapeError
from pullback._graph import ops
from pullback._graph.types import boolean, int64, is_float
from pullback._tensor.applying import apply
from pullback._tensor.creation import as_float, as_tensor, astype, constant, zeros_like
from pullback._tensor.elementwise import maximum, where
from pullback._tensor.indexing import checked
from pullback._tensor.shape import stack
from pullback._tensor.tensor import Operand, Tensor
from pullback.train._step.padding import masked_by_loss
from pullback.train._step.targets import are_multi_hot, ignored_by_loss

_IGNORED = -100


def is_multilabel(outputs: Operand, targets: Operand, given: bool | None) -> bool:
    if given is not None or not isinstance(outputs, Tensor) or not isinstance(targets, Tensor):
        return bool(given)
    has_several = outputs.ndim > 1 and outputs.shape[-1] > 1
    return has_several and outputs.shape == targets.shape and are_multi_hot(targets)


def require_one_label(outputs: Operand, targets: Operand, name: str) -> None:
    if is_multilabel(outputs, targets, None):
        raise ArgumentError(
            f"{name} needs one label for each sample, but the loss has multi-hot targets.",
            hint="If they are one-hot, give the metric targets.argmax(-1).",
        )


def paired(outputs: Operand, targets: Operand, name: str) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return outputs and targets of one shape, and which elements count, unless all do."""
    masked = masked_by_loss(outputs)
    outputs, targets = as_float(outputs), as_tensor(targets)
    if outputs.shape != targets.shape:
        raise ShapeError(
            f"{name} needs one shape, but the outputs are {outputs.shape} and the targets "
            f"{targets.shape}.",
            hint="Reshape one of them: broadcasting would compare every pair.",
        )
    return outputs, targets, None if masked is None else ~masked


def filled(counted: Tensor | None, like: Tensor) -> Tensor:
    return constant(True, boolean, like.shape) if counted is None else counted


def mean_of(values: Tensor, counted: Tensor | None) -> Tensor:
    if counted is None:
        return values.mean()
    kept = where(counted, values, constant(0, values.dtype))
    return kept.sum() / maximum(counted.sum(), constant(1, int64))


def left_out(outputs: Operand, targets: Operand) -> Tensor | None:
    """Return which samples or positions the loss has ignored or masked."""
    if not isinstance(outputs, Tensor) or not isinstance(targets, Tensor):
        return None
    ignored = None if is_float(targets.dtype) else ignored_by_loss(targets)
    by_rows = not _is_binary(outputs, targets) and outputs.ndim > 0
    if (masked := masked_by_loss(outputs, by_rows)) is None:
        return ignored
    if ignored is None or ignored.shape != masked.shape:
        return masked
    return masked | ignored


def classification(
    outputs: Operand, targets: Operand, ignored: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return logits for two or more classes, valid class numbers, and which of these count."""
    logits, labels = as_float(outputs), as_tensor(targets)
    misfit = f"Outputs of shape {logits.shape} do not fit labels of {labels.shape}."
    is_binary = _is_binary(logits, labels)
    if logits.shape[-1:] == (1,) and labels.shape == logits.shape[:-1]:
        logits, is_binary = logits[..., 0], True
    if is_binary:
        logits = stack([zeros_like(logits), logits], axis=-1)
        if is_float(labels.dtype):
            labels = where(labels == _IGNORED, _IGNORED, astype(labels > 0.5, int64))
    elif labels.shape == logits.shape:
        labels = _likeliest(as_float(labels))
    if not logits.ndim or labels.shape != logits.shape[:-1]:
        raise ShapeError(misfit, hint="The classes are on the last axis.")
    if is_float(labels.dtype):
        raise DtypeError(
            f"Class numbers must be integers, not {labels.dtype}.",
            hint="Use labels.astype(pb.int64).",
        )
    labels = astype(labels, int64)
    counted = labels != constant(_IGNORED, int64)
    if ignored is not None and ignored.shape == labels.shape:
        counted &= ~ignored
    labels = checked(where(counted, labels, constant(0, int64)), logits.shape[-1], "label")
    return logits, labels, counted


def _is_binary(logits: Tensor, labels: Tensor) -> bool:
    return labels.shape == logits.shape and (logits.ndim <= 1 or logits.shape[-1] == 1)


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
