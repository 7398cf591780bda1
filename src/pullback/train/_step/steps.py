"""A learner's work on one batch, as plain functions that change only tensors.

With no hook they are compiled whole. With one, callbacks hear each event and may edit the step.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

from pullback._base import trees
from pullback._base.errors import ArgumentError
from pullback._capture.template import Lazy
from pullback._runtime import pending
from pullback._runtime.context import context
from pullback._tensor.leaves import tensors_in
from pullback._tensor.sparse import sparse_tables
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.derivatives import as_objective
from pullback._transforms.autodiff.differentiation import Differentiation
from pullback._transforms.autodiff.structs import parameters_of, varying_readers
from pullback._transforms.compiled import Compiled, never
from pullback.distributed._reduction import combined_tree, reduced
from pullback.distributed._shards import own_samples
from pullback.train._events import CancelStep, Event
from pullback.train._step.accumulation import Window
from pullback.train._step.calls import accepts, call_model, owner_of, with_targets
from pullback.train._step.dependence import Dependence
from pullback.train._step.forward import Forward
from pullback.train._step.gradients import Backward
from pullback.train._step.measuring import Running, measure
from pullback.train._step.splitting import split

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


class Hook(Protocol):
    def __call__(self, event: Event, step: Step) -> bool:
        """Return whether any callback has heard the event."""

    def is_needed(self) -> bool:
        """Whether the rest of the step, after the loss, must go through it."""

    def may_defer(self) -> bool: ...


ModelCall = Callable[[Any, Any], Any]


class Parts:
    """Where a whole step cannot be replayed, these compiled parts of it may still be."""

    def __init__(self) -> None:
        self.model = Compiled(call_model)
        self.gradient, self.finish = Compiled(gradient), Compiled(finish)
        self.structures: dict[Hashable, int] = {}  # Those of the forward passes so far.
        self._flat: trees.Flat | None = None
        self._tensors: dict[str, Tensor] = {}

    def parameters_of(self, tree: Any) -> dict[str, Tensor]:
        """Checking that a model is unchanged takes a third of the time of walking it."""
        if context.trace is not None:
            return parameters_of(tree)
        flat = self._flat
        if flat is None or flat.values[0] is not tree or flat.skipped or flat.changed():
            flat = trees.flatten(tree, varying_readers)
            self._flat, self._tensors = flat, flat.by_path(tensors_in(flat))
        return {path: x for path, x in self._tensors.items() if x._is_parameter}

    def _guarded(self) -> dict[str, Any]:
        return {}


def trained(model: Any, loss_function: Any) -> Any:
    """Return the tree to update: the model, or that and the loss, with the model's paths kept."""
    owner = owner_of(loss_function)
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
    sums: Running,
    window: Window | None,
    updates: bool,
    parts: Parts,
    hook: Hook | None = None,
) -> Made:
    """Find a batch's gradient, add it to the window if there is one, and update if `updates`."""
    step = Step(model, loss_function, optimizer, metrics, batch.inputs, batch.targets)
    dependence = Dependence(batch.samples)
    with (
        own_samples(batch.samples),
        dependence,
        Differentiation(step.trained, parts.parameters_of) as derivative,
    ):
        loss = +_forward(step, batch.key, dependence, hook, parts.model)
    forward = Forward(derivative, dependence, loss, (step.outputs, step.targets))
    if hook and hook.is_needed():
        return _finish(forward, step, sums, window, updates, parts, hook)
    if not forward.is_among(parts.structures):
        return _finish(forward, step, sums, window, updates, None, None)
    trainer = step.model, step.loss_function, step.optimizer, step.metrics
    given = *trainer, None, step.targets, step.outputs
    made: Made = parts.finish.call(
        (forward, given, sums, window, updates), {}, pending.may_end, False
    )
    return made


def finish(
    forward: Forward,
    given: tuple[Any, ...],
    sums: Running,
    window: Window | None,
    updates: bool,
) -> Made:
    return _finish(forward, Step(*given), sums, window, updates, None, None)


def _finish(
    forward: Forward,
    step: Step,
    sums: Running,
    window: Window | None,
    updates: bool,
    parts: Parts | None,
    hook: Hook | None,
) -> Made:
    tree = forward.differentiation.tree
    is_own = False
    if window is not None and hook:
        # The ranks exchange a window's gradients once, unless each batch's is needed.
        is_own = hook.may_defer() and (window.is_own or not window.tallies)
        is_own = is_own and not sparse_tables(trees.flatten(tree))
        window = window._replace(is_own=True) if is_own else window.pooled()
    arguments = forward, tree, step.metrics, step.outputs, step.targets, sums, window is not None
    if parts and window is None and forward.is_among(parts.structures):
        step.sums, step.loss, grads, backward = parts.gradient.call(arguments, {}, never, False)
    else:
        step.sums, step.loss, grads, backward = gradient(*arguments, is_own)
    step.take(tree, grads)
    if hook and not is_own:
        hook(Event.AFTER_BACKWARD, step)
    if window is not None and backward:
        step.window = window.plus(backward.shares(step.trained, step.all_grads))
    has_updated = updates and update(step, hook)
    grads = Lazy(lambda: step.grads)  # It has a tensor for each weight, and is seldom read.
    if is_own and not updates:
        grads = Lazy(lambda: combined_tree(step.grads, reduced))
        step.loss_grads = (
            None if step.loss_grads is None else combined_tree(step.loss_grads, reduced)
        )
    return Made(
        step.outputs, step.loss, grads, step.loss_grads, step.sums, step.window, has_updated
    )


def gradient(
    forward: Forward,
    tree: Any,
    metrics: Sequence[Any],
    outputs: Any,
    targets: Any,
    so_far: Running,
    by_terms: bool,
    is_own: bool = False,
) -> tuple[dict[str, Any], Tensor, Any, Backward | None]:
    """Return the sums, the loss and the gradient. For a window, also what has that by terms."""
    differentiation, dependence, loss = forward.differentiation, forward.dependence, forward.loss
    tape, samples = differentiation.tape, dependence.samples
    with dependence, tape.recording():
        terms = split(loss, dependence)
        values: list[Any] = [+loss, {name: +term.value for name, term in terms.items()}]
    varying = [name for name, x in values[1].items() if x._node in tape.tracked]
    dependence.end_loss(loss)
    sums = measure(terms, metrics, outputs, targets, dependence, so_far)
    backward = Backward(tree, differentiation.pullback_of(values), terms, varying, samples)
    loss, grads = backward.by_terms(loss, is_own) if by_terms else backward.whole(loss)
    return sums, loss, grads, backward if by_terms else None


def validation_step(
    model: Any,
    loss_function: Callable[..., Any] | None,
    metrics: Sequence[Any],
    batch: Batch,
    sums: Running,
    hook: Hook | None = None,
    call: ModelCall = call_model,
) -> Made:
    step = Step(model, loss_function, None, metrics, batch.inputs, batch.targets)
    dependence = Dependence(batch.samples)
    with own_samples(batch.samples), dependence:
        terms = split(loss := _forward(step, batch.key, dependence, hook, call), dependence)
    dependence.end_loss(loss)
    found = measure(terms, step.metrics, step.outputs, step.targets, dependence, sums)
    return Made(step.outputs, step.loss, None, None, found, None, False)


def update(step: Step, hook: Hook | None) -> bool:
    """Move the weights along the window's gradient, or else the batch's, unless it is cancelled."""
    if step.window is not None:
        step.take(tree := step.trained, step.window.pooled().gradient(tree))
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
        inputs = with_targets(step.model, inputs, step.targets, key)
    elif step.targets is None and not accepts(step.model, inputs):
        raise _no_targets(inputs, key)  # They are likely among the inputs, by another name.
    step.outputs = call(step.model, inputs)
    if hook and hook(Event.AFTER_FORWARD, step):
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
