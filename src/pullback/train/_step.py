"""A learner's work on one batch, as plain functions that change only tensors.

With no hook they are compiled whole. With one, callbacks hear each event and may edit the step.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pullback import _cluster
from pullback._base import trees
from pullback._base.errors import ArgumentError
from pullback._graph.types import float64
from pullback._tensor.creation import asarray, ones_like
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.derivatives import as_objective, differentiate
from pullback._transforms.autodiff.structs import parameters_of
from pullback.distributed._shards import own_samples
from pullback.train import _calls, _ranks
from pullback.train._accumulation import Window
from pullback.train._events import CancelStep, Event

_LOSS = "loss_function"


class Batch(NamedTuple):
    inputs: Any
    targets: Any
    key: str  # The name of the targets in a dict.
    samples: int  # It is 0 on a rank that works on a stand-in.


class Made(NamedTuple):
    outputs: Any
    loss: Any
    grads: Any
    loss_grads: Any
    sums: dict[str, Any]
    window: Window | None
    has_updated: bool


@dataclasses.dataclass(slots=True)
class Step:
    """A step under way. A hook may replace any of these."""

    model: Any
    loss_function: Callable[..., Any] | None = None
    optimizer: Any = None
    metrics: Sequence[Any] = ()
    inputs: Any = None
    targets: Any = None
    outputs: Any = None
    loss: Any = None
    grads: Any = None
    loss_grads: Any = None  # The gradient of the loss function's own parameters.
    sums: dict[str, Any] = dataclasses.field(default_factory=dict)
    window: Window | None = None

    @property
    def trained(self) -> Any:
        return trained(self.model, self.loss_function)

    @property
    def all_grads(self) -> Any:
        """The gradient of `trained`."""
        if self.trained is self.model:
            return self.grads
        return {"": self.grads, _LOSS: self.loss_grads}

    def take(self, tree: Any, grads: Any) -> None:
        """Keep the gradient of a tree that `trained` gave."""
        is_joint = type(tree) is dict
        self.grads, self.loss_grads = (grads[""], grads[_LOSS]) if is_joint else (grads, None)


Hook = Callable[[Event, Step], None]
ModelCall = Callable[[Any, Any], Any]


def trained(model: Any, loss_function: Any) -> Any:
    """Return the tree to update: the model, or that and the loss, with the model's paths kept."""
    owner = _calls.owner_of(loss_function)
    if owner is None:
        return model
    is_lazy = any(isinstance(x, trees.Unsized) for x in trees.flatten(owner).values)
    return {"": model, _LOSS: owner} if is_lazy or parameters_of(owner) else model


def train_step(
    model: Any,
    loss_function: Callable[..., Any] | None,
    optimizer: Any,
    metrics: Sequence[Any],
    batch: Batch,
    sums: dict[str, Tensor],
    window: Window | None,
    updates: bool,
    hook: Hook | None = None,
    call: ModelCall = _calls.call_counting,
) -> Made:
    """Find a batch's gradient, add it to the window if there is one, and update if `updates`."""
    step = Step(model, loss_function, optimizer, metrics, batch.inputs, batch.targets)
    count = None

    def objective() -> Tensor:
        nonlocal count
        count = _forward(step, batch.key, hook, call)
        return as_objective(step.loss)

    with own_samples(batch.samples):
        loss, pullback = differentiate(objective, tree := step.trained)
    step.sums = _calls.measure(
        step.metrics, loss, step.outputs, step.targets, count or batch.samples, sums
    )
    weight = count.weight if count else None
    if _cluster.size > 1:
        step.loss, grads, weight = _ranks.whole_batch(loss, pullback, batch.samples, weight)
    else:
        grads = pullback(ones_like(loss))
    step.take(tree, grads)
    if hook:
        hook(Event.AFTER_BACKWARD, step)
    if window is not None:
        weight = asarray(batch.samples, dtype=float64) if weight is None else weight
        step.window = window.plus(step.trained, step.all_grads, weight)
    has_updated = updates and update(step, hook)
    return Made(
        step.outputs, step.loss, step.grads, step.loss_grads, step.sums, step.window, has_updated
    )


def validation_step(
    model: Any,
    loss_function: Callable[..., Any] | None,
    metrics: Sequence[Any],
    batch: Batch,
    sums: dict[str, Tensor],
    hook: Hook | None = None,
    call: ModelCall = _calls.call_counting,
) -> Made:
    step = Step(model, loss_function, None, metrics, batch.inputs, batch.targets)
    with own_samples(batch.samples):
        count = _forward(step, batch.key, hook, call)
    loss = as_objective(step.loss)
    sums = _calls.measure(
        step.metrics, loss, step.outputs, step.targets, count or batch.samples, sums
    )
    return Made(step.outputs, step.loss, None, None, sums, None, False)


def update(step: Step, hook: Hook | None) -> bool:
    """Move the weights along the window's gradient, or else the batch's, unless it is cancelled."""
    if step.window is not None:
        step.take(tree := step.trained, step.window.mean(tree))
        step.window = Window()
    if hook:
        try:
            hook(Event.BEFORE_STEP, step)
        except CancelStep:
            return False
    step.optimizer.update(step.trained, step.all_grads)
    return True


def _forward(step: Step, key: str, hook: Hook | None, call: ModelCall) -> _calls.Counted | None:
    inputs, returns_loss = step.inputs, step.loss_function is None
    if returns_loss:
        inputs = _calls.with_targets(step.model, inputs, step.targets, key)
    elif step.targets is None and not _calls.accepts(step.model, inputs):
        raise _no_targets(inputs, key)  # They are likely among the inputs, by another name.
    count: _calls.Counted | None
    step.outputs, count = call(step.model, inputs)
    if hook:
        hook(Event.AFTER_FORWARD, step)
    if returns_loss or step.loss_function is None:
        step.loss = step.outputs
    elif step.targets is None:
        raise _no_targets(step.inputs, key)
    else:
        step.loss, count = _calls.call_loss(step.loss_function, step.outputs, step.targets)
    if hook:
        hook(Event.AFTER_LOSS, step)
    return count


def _no_targets(inputs: Any, key: str) -> ArgumentError:
    return ArgumentError(
        f"The batch has no {key!r} to use as targets, only {[*inputs]}."
        if isinstance(inputs, dict)
        else "The batch has one item, so there are no targets for the loss.",
        hint="Give (inputs, targets), or name a dict's item with Learner(targets=...).",
    )
