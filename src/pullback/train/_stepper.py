"""Running the functions of `_step` for a learner, and keeping what they make."""

from typing import Any

from pullback._runtime import pending
from pullback._runtime.context import context
from pullback._transforms.compiled import Compiled
from pullback.distributed._shards import own_samples
from pullback.optim import Optimizer
from pullback.train._events import Event
from pullback.train._step.accumulation import Window
from pullback.train._step.measuring import plus, running
from pullback.train._step.steps import (
    Batch,
    Made,
    Parts,
    Step,
    train_step,
    trained,
    update,
    validation_step,
)

_FORWARD = Event.AFTER_FORWARD, Event.AFTER_LOSS
_BACKWARD = Event.AFTER_BACKWARD, Event.BEFORE_STEP
_FORWARD_AND_BACKWARD = _FORWARD + _BACKWARD
_AFTER_STEP = Event.AFTER_STEP


class Stepper:
    """Holds one learner's compiled programs. A step that no callback listens to is one call."""

    def __init__(self) -> None:
        self._train = Compiled(train_step)
        self._validate = Compiled(validation_step)
        self._parts = Parts()
        self.adds_sums = False  # Whether the last step left some, such as F1's, to be added up.

    def train(self, learner: Any) -> None:
        batch = _batch_of(learner)
        position, optimizer = learner._position, learner.objects["optimizer"]
        batches = position.window.batches + 1
        updates = batches >= learner.accumulate or position.batch + 1 == position.batch_count
        # The count stays out of the arguments, so that one program serves the whole window.
        window = None if updates and batches == 1 else position.window._replace(batches=0)
        handover = _Handover(learner, batch.samples)
        given = learner.objects["model"], learner.loss_function, optimizer, handover.metrics
        arguments = *given, batch, handover.so_far, window, updates, self._parts
        handover.must_follow = window is not None and learner._strategy.parts > 1  # They talk.
        if not handover.is_needed(_FORWARD_AND_BACKWARD):
            if not optimizer.state:
                optimizer._anticipate(trained(learner.model, learner.loss_function))
            made = self._train.call(arguments, {}, pending.may_end)
        else:
            made = train_step(*arguments, handover)
        handover.keep(made)
        if updates:
            _after_update(learner, made.has_updated)

    def close_window(self, learner: Any) -> None:
        """Make the update of a window that the end of the data has cut short."""
        step = Step(learner.model, learner.loss_function, learner.optimizer)
        step.window = learner._position.window
        step.outputs, step.loss = learner.outputs, learner.loss
        _after_update(learner, update(step, _Handover(learner, 0)))

    def validate(self, learner: Any) -> None:
        batch = _batch_of(learner)
        handover = _Handover(learner, batch.samples)
        arguments = learner.model, learner.loss_function, learner.metrics, batch, handover.so_far
        if learner._dispatcher.has_listeners(_FORWARD):
            handover.keep(validation_step(*arguments, handover, self._parts.model))
        else:
            handover.keep(self._validate.call(arguments, {}, pending.may_end))

    def predict(self, learner: Any) -> None:
        batch = _batch_of(learner)
        with own_samples(batch.samples):
            learner.outputs = self._parts.model(learner.model, batch.inputs)
            learner._emit(Event.AFTER_FORWARD)


class _Handover:
    """Hands the learner what a step has made so far, since a cancel may end it at any event."""

    must_follow = False

    def __init__(self, learner: Any, samples: int) -> None:
        self._learner, self._counts = learner, samples > 0
        context.transaction.has_more = self._has_more
        meter, self.metrics = learner._meter, learner.__dict__["metrics"]
        self.so_far = running(meter.sums, meter.prefix, self.metrics)

    def is_needed(self, events: tuple[Event, ...] = _BACKWARD) -> bool:
        learner = self._learner
        is_ours = isinstance(learner.objects["optimizer"], Optimizer)
        return bool(self.must_follow or not is_ours or learner._dispatcher.has_listeners(events))

    def may_defer(self) -> bool:
        """Whether ranks split the batch, and nobody listens for its whole gradient."""
        is_heard = self._learner._dispatcher.has_listeners((Event.AFTER_BACKWARD,))
        return self.must_follow and not is_heard

    def _has_more(self) -> bool:
        """Whether more work may join this batch's program."""
        learner = self._learner
        is_summing = learner._stepper.adds_sums or bool(learner._meter.reports)
        return bool(is_summing or learner._dispatcher.has_listeners((_AFTER_STEP,)))

    def __call__(self, event: Event, step: Step) -> bool:
        learner, dispatcher = self._learner, self._learner._dispatcher
        self.keep(step)
        step.sums, step.window = {}, None
        if not (dispatcher.handlers(event, learner) and dispatcher.has_listeners((event,))):
            return False
        dispatcher.emit(event, learner)
        step.model, step.loss_function = learner.objects["model"], learner.loss_function
        step.optimizer, step.metrics = learner.objects["optimizer"], learner.metrics
        step.inputs, step.targets = learner.inputs, learner.targets
        step.outputs, step.loss, step.grads = learner.outputs, learner.loss, learner.grads
        step.loss_grads = learner.loss_grads
        return True

    def keep(self, made: Made | Step) -> None:
        learner, position = self._learner, self._learner._position
        learner.outputs, learner.loss, learner._grads = made.outputs, made.loss, made.grads
        learner.loss_grads = made.loss_grads
        if (sums := made.sums) and self._counts:
            meter, count = learner._meter, len(waiting := context.pending)
            meter.sums = plus(meter.sums, meter.prefix, sums, self.so_far, position.batch)
            learner._stepper.adds_sums = len(waiting) > count
        if (window := made.window) is not None:
            is_closed = not window.tallies
            position.window = (
                Window() if is_closed else window._replace(batches=position.window.batches + 1)
            )


def _batch_of(learner: Any) -> Batch:
    fields = learner.inputs, learner.targets, learner._targets_key, learner._meter.samples
    return tuple.__new__(Batch, fields)


def _after_update(learner: Any, has_updated: bool) -> None:
    learner._position.step += has_updated
    learner._dispatcher.emit(_AFTER_STEP, learner)
