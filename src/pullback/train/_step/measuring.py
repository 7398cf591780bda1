"""What a batch adds to the sums of the loss and the metrics.

A step is handed two running sums for each, whatever its terms turn out to be, so that a first step
is like any other. They serve the mean over samples and one more term. Others are added afterwards.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pullback._base.errors import ArgumentError, ArgumentTypeError, ShapeError
from pullback._graph import ops
from pullback._graph.types import is_float
from pullback._tensor.applying import apply, from_array
from pullback._tensor.creation import as_float, as_tensor, astype
from pullback._tensor.tensor import Tensor
from pullback.train._step.dependence import Dependence
from pullback.train._step.kinds import Kind
from pullback.train._step.splitting import split
from pullback.train._step.sums import Sums, has_result, zeros_as_data
from pullback.train._step.targets import counted_labels
from pullback.train._step.terms import SAMPLES, Term, main_name, sums_of, upgraded

Running = dict[str, tuple[Tensor, Tensor]]
_NOTHING = np.zeros(6)
_KEPT = "<kept>"


def running(sums: Sums, prefix: str, metrics: Sequence[Any]) -> Running:
    """Return the sums to hand to a step."""
    found, names = {}, ["loss"]
    for metric in metrics:
        if not has_result(metric):
            names.append(name_of(metric))
    for name in names:
        mean, other = _running(column := sums.tensors.get(prefix + name, {}))
        found[name] = (
            column[mean] if mean else from_array(_NOTHING),
            column[other] if other else from_array(_NOTHING),
        )
    return found


def measure(
    loss: Mapping[str, Term],
    metrics: Sequence[Any],
    outputs: Any,
    targets: Any,
    dependence: Dependence,
    so_far: Running,
) -> dict[str, dict[str, Tensor]]:
    """Return each column's sums for one batch. Those that have a running sum include it."""
    with dependence:
        found = {name_of(each): _parts(each, outputs, targets, dependence) for each in metrics}
    dependence.close()
    sums: dict[str, dict[str, Tensor]] = {}
    for name, parts in {"loss": loss, **found}.items():
        handed = _with_running(parts, parts[SAMPLES].value.ndim) if name in so_far else ()
        sums[name] = {
            key: sums_of(*x, so_far[name][key != SAMPLES] if key in handed else None)
            if isinstance(x, Term)
            else x
            for key, x in parts.items()
        }
    return sums


def plus(
    sums: Sums, prefix: str, found: Mapping[str, dict[str, Any]], so_far: Running, batch: int
) -> Sums:
    """Return the sums of a pass, after a step that was handed `so_far` has found these."""
    columns = {}
    for name, new in found.items():
        if _KEPT in new:
            sums = sums.keeping(prefix + name, new[_KEPT], batch)
            continue
        old = sums.tensors.get(prefix + name, {})
        if _were_all_handed(old, new, so_far.get(name)):
            columns[prefix + name] = new
            continue
        is_pair = isinstance(old, Tensor)
        column = columns[prefix + name] = {main_name(new): upgraded(old)} if is_pair else dict(old)
        included = _with_running(new, new[SAMPLES].ndim - 1) if name in so_far else ()
        for key, x in new.items():
            if key in included and (handed := _running(old)[key != SAMPLES]):
                if handed == key:
                    column[key] = x
                    continue
                x = x - old[handed]  # This batch has other terms than the first had.
            if key in column:
                column[key] = column[key] + x
            else:
                column[key] = x if key in included else zeros_as_data(x) + x
    return sums.replacing(columns)


def name_of(metric: Any) -> str:
    function = getattr(metric, "func", metric)
    name = getattr(metric, "name", None) or getattr(function, "__name__", type(metric).__name__)
    return str(name)


def checked_metrics(metrics: Any) -> list[Any]:
    if not isinstance(metrics, list | tuple):
        raise ArgumentTypeError(f"metrics must be a list, not {metrics!r}.")
    names = ["loss"]
    for metric in metrics:
        if isinstance(metric, type) or not (callable(metric) or has_result(metric)):
            raise ArgumentTypeError(
                f"A metric is a function of (outputs, targets) or an instance, not {metric!r}."
            )
        if (name := name_of(metric)) in names:
            raise ArgumentError(
                f"Two columns would be named {name!r}.", hint="Give the metrics different names."
            )
        names.append(name)
    return list(metrics)


def _parts(metric: Any, outputs: Any, targets: Any, dependence: Dependence) -> Mapping[str, Any]:
    """Return a metric's terms, or the sums or the rows that it gives itself."""
    if hasattr(metric, "_kept_rows"):
        rows = metric._kept_rows(outputs, targets).items()
        return {_KEPT: {key: apply(ops.without_derivative, as_tensor(x)) for key, x in rows}}
    if hasattr(metric, "sums"):
        return {key: _widened(x) for key, x in metric.sums(outputs, targets).items()}
    value = as_float(metric(outputs, targets))
    kind = dependence.value_of(value).kind
    if kind > Kind.POOLED and value.shape:
        raise ShapeError(
            f"The metric {name_of(metric)} must give a batch's mean, not {value.shape} values."
        )
    # What NumPy has computed cannot be split. It is taken for a mean over the labels that count.
    if not kind and (labels := counted_labels(dependence)) is not None:
        return {SAMPLES: Term(value, labels)}
    return split(value, dependence)


def _with_running(terms: Mapping[str, Any], axes: int) -> tuple[str, ...]:
    return () if axes else (main_name(terms), SAMPLES)


def _were_all_handed(old: Any, new: Mapping[str, Tensor], handed: Any) -> bool:
    """Whether a step has added to each of a column's sums itself, as nearly every step does."""
    if not handed or type(old) is not dict or len(old) > 2 or [*old] != [*new]:
        return False
    return old[SAMPLES] is handed[0] and len(new[SAMPLES]._node.type.shape) == 1


def _running(column: Any) -> tuple[str | None, str | None]:
    """Name the mean and the other term whose sums a step is handed, if the column has them yet."""
    if type(column) is not dict or SAMPLES not in column:
        return None, None
    if len(column[SAMPLES]._node.type.shape) != 1:
        return None, None
    return SAMPLES, None if (other := main_name(column)) == SAMPLES else other


def _widened(value: Any) -> Tensor:
    tensor = as_tensor(value)
    return astype(tensor, "float64" if is_float(tensor.dtype) else "int64")
