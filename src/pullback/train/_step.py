"""A learner's work on one batch, as plain functions that change only tensors.

With no hook they are compiled whole. With one, callbacks hear each event and may edit the step.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pullback._base import trees
from pullback._base.errors import ArgumentError
from pullback._capture.template import Lazy
from pullback._runtime.context import context, node_of
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.derivatives import as_objective, differentiate
from pullback._transforms.autodiff.structs import parameters_of
from pullback.distributed._shards import own_samples
from pullback.train import _calls, _measuring, _terms
from pullback.train._accumulation import Window
from pullback.train._dependence import Dependence
from pullback.train._events import CancelStep, Event
from pullback.train._gradients import Backward
from pullback.train._splitting import split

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
    sums: _measuring.Running,
    window: Window | None,
    updates: bool,
    hook: Hook | None = None,
    call: ModelCall = _calls.call_model,
) -> Made:
    """Find a batch's gradient, add it to the window if there is one, and update if `updates`."""
    step = Step(model, loss_function, optimizer, metrics, batch.inputs, batch.targets)
    dependence, tree = Dependence(batch.samples), step.trained
    terms: dict[str, _terms.Term] = {}
    varying: list[str] = []

    def objective() -> list[Any]:
        loss = _forward(step, batch.key, dependence, hook, call)
        terms.update(split(loss, dependence))
        tracked = getattr(context.tapes[-1], "tracked", ())
        varying.extend(name for name, term in terms.items() if node_of(term.value) in tracked)
        return [loss, {name: term.value for name, term in terms.items()}]

    with own_samples(batch.samples), dependence.recording():
        (loss, _), pullback = differentiate(objective, tree)
    step.sums = _measuring.measure(
        terms, step.metrics, step.outputs, step.targets, dependence, sums
    )
    backward = Backward(tree, pullback, terms, varying, batch.samples)
    step.loss, grads = backward.whole(loss) if window is None else backward.by_terms(loss)
    step.take(tree, grads)
    if hook:
        hook(Event.AFTER_BACKWARD, step)
    if window is not None:
        step.window = window.plus(backward.shares(step.trained, step.all_grads))
    has_updated = updates and update(step, hook)
    grads = Lazy(lambda: step.grads)  # It has a tensor for each weight, and is seldom read.
    return Made(
        step.outputs, step.loss, grads, step.loss_grads, step.sums, step.window, has_updated
    )


def validation_step(
    model: Any,
    loss_function: Callable[..., Any] | None,
    metrics: Sequence[Any],
    batch: Batch,
    sums: _measuring.Running,
    hook: Hook | None = None,
    call: ModelCall = _calls.call_model,
) -> Made:
    step = Step(model, loss_function, None, metrics, batch.inputs, batch.targets)
    dependence = Dependence(batch.samples)
    with own_samples(batch.samples), dependence.recording():
        terms = split(_forward(step, batch.key, dependence, hook, call), dependence)
    found = _measuring.measure(terms, step.metrics, step.outputs, step.targets, dependence, sums)
    return Made(step.outputs, step.loss, None, None, found, None, False)


def update(step: Step, hook: Hook | None) -> bool:
    """Move the weights along the window's gradient, or else the batch's, unless it is cancelled."""
    if step.window is not None:
        step.take(tree := step.trained, step.window.gradient(tree))
        step.window = Window()
    if hook:
        try:
            hook(Event.BEFORE_STEP, step)
        except CancelStep:
            return False
    step.optimizer.update(step.trained, step.all_grads)
    return True


def _forward(
    step: Step, key: str, dependence: Dependence, hook: Hook | None, call: ModelCall
) -> Tensor:
    dependence.add_batch(step.inputs, step.targets)
    inputs, returns_loss = step.inputs, step.loss_function is None
    if returns_loss:
        inputs = _calls.with_targets(step.model, inputs, step.targets, key)
    elif step.targets is None and not _calls.accepts(step.model, inputs):
        raise _no_targets(inputs, key)  # They are likely among the inputs, by another name.
    step.outputs = call(step.model, inputs)
    if hook:
        hook(Event.AFTER_FORWARD, step)
        dependence.add_batch(None, step.targets)
    dependence.add_outputs(step.outputs)
    if returns_loss or step.loss_function is None:
        step.loss = step.outputs
    elif step.targets is None:
        raise _no_targets(step.inputs, key)
    else:
        step.loss = step.loss_function(step.outputs, step.targets)
    if hook:
        hook(Event.AFTER_LOSS, step)
    return as_objective(step.loss)


def _no_targets(inputs: Any, key: str) -> ArgumentError:
    return ArgumentError(
        f"The batch has no {key!r} to use as targets, only {[*inputs]}."
        if isinstance(inputs, dict)
        else "The batch has one item, so there are no targets for the loss.",
        hint="Give (inputs, targets), or name a dict's item with Learner(targets=...).",
    )
