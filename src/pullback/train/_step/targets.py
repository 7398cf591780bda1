"""What the loss of the running step has taken its targets to mean."""

from typing import Any

from pullback._graph import ops
from pullback._graph.ops import composite
from pullback._tensor.creation import as_tensor
from pullback._tensor.elementwise import equal, not_equal
from pullback._tensor.tensor import Operand, Tensor
from pullback.nn._targets import CLASS_NUMBERS, MULTI_HOT
from pullback.train._step.dependence import Dependence, current
from pullback.train._step.values import Value

_RECASTING = ops.reshape, ops.convert, ops.identity, ops.without_derivative


def are_multi_hot(targets: Tensor) -> bool:
    return _use_of(targets, MULTI_HOT) is not None


def ignored_by_loss(labels: Tensor) -> Tensor | None:
    """Return which of these class numbers the loss has left out, if it has used them."""
    if (use := _use_of(labels, CLASS_NUMBERS)) is None:
        return None
    details, theirs, key = use
    made = _before_recasting(theirs, key)
    if made.node.op is ops.where and made.node.type.size == labels.size:
        sources = (_before_recasting(x, key).key() for x in made.inputs)
        if key in sources:  # The loss has put its `ignore_index` in itself.
            labels = theirs.tensor().reshape(labels.shape)
    return equal(labels, details["ignore_index"])


def as_logits(outputs: Operand) -> Operand:
    """Shift what a sigmoid has made, so that it is positive where its logits were."""
    is_shifted = isinstance(outputs, Tensor) and _maker_of(outputs) is composite.sigmoid
    return as_tensor(outputs) - 0.5 if is_shifted else outputs


def are_probabilities(outputs: Operand) -> bool:
    return isinstance(outputs, Tensor) and _maker_of(outputs) in (composite.sigmoid, ops.softmax)


def _maker_of(outputs: Tensor) -> Any:
    dependence = current()
    return dependence and _before_recasting(dependence.value_of(outputs)).node.op


def _before_recasting(x: Value, key: Any = None) -> Value:
    """Go back through changes of shape and dtype, but not past the value of this key."""
    while (x := x.opened()).node.op in _RECASTING and x.inputs and x.key() != key:
        x = x.inputs[0]
    return x


def counted_labels(dependence: Dependence) -> Tensor | None:
    """Return how many class numbers the loss has counted, unless it has several sets."""
    found = [(x, dict(label[1])) for label, x in dependence.labelled_calls(CLASS_NUMBERS)]
    if len({x.key() for x, _ in found}) != 1:
        return None
    labels, details = found[0]
    return not_equal(labels.tensor(), details["ignore_index"]).sum()


def _use_of(targets: Tensor, meaning: str) -> tuple[dict[str, Any], Value, Any] | None:
    """Find the loss's use of the same targets, or else of the same part of the batch."""
    if (dependence := current()) is None:
        return None
    value, best, found = dependence.value_of(targets), 0, None
    key, ours = value.key(), value.sources()
    for (_, details), x in dependence.labelled_calls(meaning):
        is_same, theirs = x.key() == key, x.sources()
        is_related = any(isinstance(source, str) for source in ours & theirs)
        if (likeness := 3 if is_same else is_related * (1 + (ours == theirs))) > best:
            best, found = likeness, (dict(details), x, key)
    return found
