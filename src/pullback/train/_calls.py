"""The compiled parts of a learner's batch: the model, the loss and the metrics."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pullback import _cluster
from pullback._base.errors import ArgumentError, ArgumentTypeError, ShapeError
from pullback._graph.types import is_float
from pullback._runtime.context import context
from pullback._tensor.creation import as_tensor, astype, ones_like
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.derivatives import as_objective, differentiate
from pullback._transforms.compiled import Compiled
from pullback.distributed._shards import own_samples
from pullback.optim import Optimizer
from pullback.train import _ranks
from pullback.train._reports import weighted


class Counted(NamedTuple):
    """The labels that a loss did not ignore, and the divisor of its mean: their total weight."""

    labels: Tensor
    weight: Tensor


class CompiledCalls:
    def __init__(self) -> None:
        self.model, self.loss = Compiled(call_model), Compiled(call_loss)
        self.model_for_loss, self.metrics = Compiled(call_model_for_loss), Compiled(measure)
        self.train_batch = Compiled(train_batch)

    def start_counting(self) -> None:
        """Many traces deserve a notice within one fit or evaluation, but not over a day of them."""
        for compiled in vars(self).values():
            compiled.explainer.recordings = 0

    def can_do_all_at_once(self) -> bool:
        """If one part cannot be replayed, the others should be, and the user has been told."""
        if self.train_batch.explainer.is_silent:
            for part in (self.model, self.loss, self.model_for_loss, self.metrics):
                part.explainer.is_silent = True
        return not self.train_batch.explainer.is_silent


def train_batch(
    model: Any,
    loss_function: Callable[..., Any] | None,
    optimizer: Optimizer,
    metrics: Sequence[Any],
    inputs: Any,
    targets: Any,
    key: str,
    samples: int,
    totals: dict[str, Tensor],
) -> tuple[Any, Tensor, Any, dict[str, Any]]:
    """Make one update. Return the outputs, the loss, the gradient, and the sums plus `totals`."""
    outputs = count = None

    def forward() -> Tensor:
        nonlocal outputs, count
        if loss_function is None:
            outputs, count = call_model_for_loss(model, inputs, targets, key)
            return as_objective(outputs)
        outputs = call_model(model, inputs)
        loss, count = call_loss(loss_function, outputs, targets)
        return as_objective(loss)

    with own_samples(samples):
        loss, pullback = differentiate(forward, model)
    sums = measure(metrics, loss, outputs, targets, count or samples)
    if _cluster.size > 1:
        loss, grads, _ = _ranks.whole_batch(
            loss, pullback, samples, count.weight if count else None
        )
    else:
        grads = pullback(ones_like(loss))
    optimizer.update(model, grads)
    return outputs, loss, grads, sums | {name: x + sums[name] for name, x in totals.items()}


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


def call_model_for_loss(model: Any, inputs: Any, targets: Any, key: str) -> tuple[Any, Any]:
    """A model that returns its own loss is given the targets too, if it takes them."""
    if targets is not None:
        if isinstance(inputs, dict):
            whole: Any = {**inputs, key: targets}
        else:
            whole = (*inputs, targets) if isinstance(inputs, tuple) else (inputs, targets)
        inputs = whole if accepts(model, whole) else inputs
    return call_loss(call_model, model, inputs)


def accepts(model: Any, inputs: Any) -> bool:
    try:
        call_model(inspect.signature(model).bind, inputs)
    except TypeError:
        return False
    return True


def measure(
    metrics: Sequence[Any], loss: Tensor, outputs: Any, targets: Any, count: Counted | int
) -> dict[str, Any]:
    """Return what one batch adds to the sums of the loss and of each metric."""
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
    return sums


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
