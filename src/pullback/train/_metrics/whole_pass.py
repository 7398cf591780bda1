"""A function of all the outputs and targets of a pass, as a metric."""

import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pullback._base import trees
from pullback._base.errors import ArgumentTypeError
from pullback._graph.types import Array, boolean, is_float
from pullback._tensor.creation import widened
from pullback._tensor.tensor import Tensor
from pullback.train import _direction
from pullback.train._metrics.ranking import keep_classes, log_odds
from pullback.train._step.measuring import name_of
from pullback.train._step.padding import masked_by_loss
from pullback.train._step.targets import are_multi_hot, are_probabilities, ignored_by_loss

# How scikit-learn names the first argument of a metric, and the second if it takes classes.
_TRUTHS, _CLASSES = ("y_true", "labels_true", "y1"), ("y_pred", "labels_pred", "y2")
_MARGINS = "pred_decision"
_OF_PROBABILITIES = "log_loss", "d2_log_loss_score"  # Earlier releases call those `y_pred` too.


class WholePass:
    """A metric that calls `function(outputs, targets)` on all the samples of a pass at once.

    The function receives NumPy arrays in the order of the samples, and dicts and tuples keep their
    structure. `name` names the column, and `mode` says whether "min" or "max" is better.

    A function whose first parameter is `y_true`, as in scikit-learn, needs no wrapping. It gets the
    targets first, with the padding removed. For a classifier, the second argument depends on its
    name. `y_pred` gets the predicted classes, except in `log_loss`. `pred_decision` gets the
    logits, or their difference for two classes. Any other name gets probabilities, which for two
    classes are those of the second. For other models it gets the outputs.

    The outputs are kept in memory, and in any snapshot that is saved during the pass. Like `AUROC`,
    `AveragePrecision` and `R2`, this metric has a value only when the pass ends, so `recent()`, the
    progress line and `steps.jsonl` leave it out.
    """

    def __init__(
        self,
        function: Callable[[Any, Any], Any],
        name: str | None = None,
        mode: _direction.Mode | None = None,
    ) -> None:
        if not callable(function):
            raise ArgumentTypeError(f"Expected a function of outputs and targets: {function!r}.")
        self.function, self.name = function, name or name_of(function)
        self.mode = _direction.checked(mode or getattr(function, "mode", None))
        first, second = _parameters(function)
        self._has_truth_first, self._takes_logits = first in _TRUTHS, second == _MARGINS
        self._takes_classes = second in _CLASSES and name_of(function) not in _OF_PROBABILITIES

    def _kept_rows(self, outputs: Any, targets: Any) -> dict[str, Tensor]:
        is_pair = isinstance(outputs, Tensor) and isinstance(targets, Tensor)
        if self._has_truth_first and is_pair and _is_classifier(outputs, targets):
            return keep_classes(outputs, targets, None, self.name)
        counted = {}
        if self._has_truth_first and is_pair and outputs.size == targets.size:
            masked, outputs = masked_by_loss(outputs), outputs.reshape(targets.shape)
            if masked is not None:
                outputs, targets = outputs.flatten(), targets.flatten()
                counted = {"rows": ~masked.flatten()}
        return by_paths((outputs, targets)) | counted

    def result(self, kept: dict[str, Array]) -> Any:
        if "labels" not in kept and "hot" not in kept:
            outputs, targets = from_paths(kept)
            pair = (targets, outputs) if self._has_truth_first else (outputs, targets)
            return self.function(*pair)
        odds, truth = log_odds(kept), kept.get("labels", kept.get("hot"))
        assert truth is not None
        if "hot" in kept and not kept["counted"].all():
            counted = kept["counted"]
            is_by_rows = (counted == counted[:, :1]).all()
            odds, truth = (x[counted[:, 0] if is_by_rows else counted] for x in (odds, truth))
        elif "labels" in kept and odds.shape[1] <= 2:
            odds = odds[:, -1]
        if self._takes_logits:
            logits = odds if odds.shape == truth.shape else kept.get("logits", odds)
            return self.function(truth.astype(np.int64), logits)
        if not self._takes_classes:
            return self.function(truth.astype(np.int64), np.exp(-np.logaddexp(0, -odds)))
        predicted = odds > 0 if odds.shape == truth.shape else odds.argmax(-1)
        return self.function(truth.astype(np.int64), predicted.astype(np.int64))


def as_metric(metric: Any) -> Any:
    """On each batch, and with its arguments exchanged, scikit-learn's would give a wrong value."""
    is_theirs = not isinstance(metric, type) and _parameters(metric)[0] in _TRUTHS
    return WholePass(metric) if is_theirs else metric


def by_paths(tree: Any, path: tuple[Any, ...] = ()) -> dict[str, Tensor]:
    """Return a tree's tensors under names from which any process can build it again."""
    if isinstance(tree, Tensor):
        return {json.dumps(path): widened(tree)}
    children = tree._asdict() if hasattr(tree, "_fields") else trees.children(tree)
    return {k: x for key, y in children.items() for k, x in by_paths(y, (*path, key)).items()}


def from_paths(arrays: Mapping[str, Any]) -> Any:
    """Sequences come back as tuples, and all other containers as dicts."""
    root: dict[Any, Any] = {}
    for name, array in arrays.items():
        owner, (*path, last) = root, json.loads(name)
        for key in path:
            owner = owner.setdefault(key, {})
        owner[last] = array
    return _with_tuples(root)


def _with_tuples(tree: Any) -> Any:
    if type(tree) is not dict:
        return tree
    items = {key: _with_tuples(x) for key, x in tree.items()}
    if all(type(key) is int for key in items) and all(map(range(64).__contains__, items)):
        return tuple(map(items.get, range(max(items, default=-1) + 1)))
    return items


def _is_classifier(outputs: Tensor, targets: Tensor) -> bool:
    if are_multi_hot(targets) or targets.dtype == boolean:
        return True
    if is_float(targets.dtype):
        return False
    has_classes = outputs.ndim == targets.ndim + 1 and outputs.shape[-1] > 1
    return has_classes or are_probabilities(outputs) or ignored_by_loss(targets) is not None


def _parameters(function: Any) -> list[str]:
    try:
        return [*inspect.signature(function).parameters, "", ""][:2]
    except (TypeError, ValueError):
        return ["", ""]
