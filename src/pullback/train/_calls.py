"""Calling a learner's model, loss and metrics."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pullback._base.errors import ArgumentError, ArgumentTypeError, ShapeError
from pullback._graph.types import is_float
from pullback._runtime.context import context
from pullback._tensor.creation import as_tensor, astype
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.structs import Differentiable
from pullback._transforms.compiled import Compiled
from pullback.nn import Module
from pullback.train._reports import weighted


class Counted(NamedTuple):
    """The labels that a loss did not ignore, and the divisor of its mean: their total weight."""

    labels: Tensor
    weight: Tensor


def call_model(model: Any, inputs: Any) -> Any:
    with context.changed(products_in=context.precision):
        if isinstance(inputs, dict):
            return model(**inputs)
        return model(*inputs) if isinstance(inputs, tuple) else model(inputs)


def call_loss(function: Callable[..., Any], *arguments: Any) -> tuple[Any, Counted | None]:
    """Return a loss, and how many labels it counted if it is one that may ignore some."""
    counts: list[tuple[Tensor, Tensor]] = []
    with context.changed(label_counts=counts):
        loss = function(*arguments)
    return loss, Counted(*counts[0]) if counts else None


def call_counting(model: Any, inputs: Any) -> tuple[Any, Counted | None]:
    return call_loss(call_model, model, inputs)


def with_targets(model: Any, inputs: Any, targets: Any, key: str) -> Any:
    """A model that returns its own loss is given the targets too, if it takes them."""
    if targets is None:
        return inputs
    if isinstance(inputs, dict):
        whole: Any = {**inputs, key: targets}
    else:
        whole = (*inputs, targets) if isinstance(inputs, tuple) else (inputs, targets)
    return whole if accepts(model, whole) else inputs


def owner_of(loss: Any) -> Module | Differentiable | None:
    """Return the module whose call a loss is. Its parameters are trained with the model's.

    What is merely passed to a loss, such as class weights or a teacher, is not.
    """
    if isinstance(loss, Module | Differentiable):
        return loss
    if isinstance(loss, functools.partial):
        return owner_of(loss.func)
    if isinstance(loss, Compiled):
        return owner_of(loss.function)
    return owner_of(loss.__self__) if inspect.ismethod(loss) else None


def accepts(model: Any, inputs: Any) -> bool:
    try:
        call_model(inspect.signature(model).bind, inputs)
    except TypeError:
        return False
    return True


def measure(
    metrics: Sequence[Any],
    loss: Tensor,
    outputs: Any,
    targets: Any,
    count: Counted | int,
    so_far: dict[str, Tensor],
) -> dict[str, Any]:
    """Return one batch's sums for the loss and each metric, added to those in `so_far`."""
    labels, weight = count if isinstance(count, Counted) else (count, count)
    sums: dict[str, Any] = {"loss": weighted(loss, weight)}
    for metric in metrics:
        name = name_of(metric)
        if hasattr(metric, "sums"):
            sums[name] = {key: _widened(x) for key, x in metric.sums(outputs, targets).items()}
        elif (mean := as_tensor(metric(outputs, targets))).shape:
            raise ShapeError(
                f"The metric {name} must give a batch's mean, not {mean.shape} values."
            )
        else:
            sums[name] = weighted(mean, labels)
    return {name: so_far[name] + x if name in so_far else x for name, x in sums.items()}


def averaged(metrics: Sequence[Any]) -> list[str]:
    """Name the sums of `measure` whose form is known in advance: pairs from `weighted`."""
    return ["loss", *[name_of(metric) for metric in metrics if not hasattr(metric, "sums")]]


def name_of(metric: Any) -> str:
    function = getattr(metric, "func", metric)
    name = getattr(metric, "name", None) or getattr(function, "__name__", type(metric).__name__)
    return str(name)


def checked_metrics(metrics: Any) -> list[Any]:
    if not isinstance(metrics, list | tuple):
        raise ArgumentTypeError(f"metrics must be a list, not {metrics!r}.")
    names = ["loss"]
    for metric in metrics:
        if isinstance(metric, type) or not (callable(metric) or hasattr(metric, "sums")):
            raise ArgumentTypeError(
                f"A metric is a function of (outputs, targets) or an instance, not {metric!r}."
            )
        if (name := name_of(metric)) in names:
            raise ArgumentError(
                f"Two columns would be named {name!r}.", hint="Give the metrics different names."
            )
        names.append(name)
    return list(metrics)


def _widened(value: Any) -> Tensor:
    tensor = as_tensor(value)
    return astype(tensor, "float64" if is_float(tensor.dtype) else "int64")
