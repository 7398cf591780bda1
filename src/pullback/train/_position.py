"""Where a run stands, and where it is going."""

import dataclasses
import operator
from typing import Any, NamedTuple

from pullback._base.errors import ArgumentError
from pullback._tensor.arguments import as_integer
from pullback.train._events import Event
from pullback.train._step.accumulation import Window


class Goal(NamedTuple):
    """The epoch and the step at which a fit ends, whichever comes first."""

    epochs: int | None = None
    steps: int | None = None


class Request(NamedTuple):
    """The arguments of one call of `fit`."""

    epochs: int | None
    steps: int | None
    more_epochs: int | None

    def checked(self) -> "Request":
        if self == (None, None, None):
            raise ArgumentError("Say how long to train, with epochs=, steps= or more_epochs=.")
        if self.epochs is not None and self.more_epochs is not None:
            raise ArgumentError("Give either epochs= or more_epochs=, not both.")
        pairs = self._asdict().items()
        return Request(*[x if x is None else as_integer(x, name, least=0) for name, x in pairs])

    def goal(self, epoch: int) -> Goal:
        epochs = self.epochs if self.more_epochs is None else epoch + self.more_epochs
        return Goal(epochs, self.steps)


class Batching(NamedTuple):
    """How a loader's pass is cut, after so many `batches` of other sizes with so many `samples`."""

    size: int
    shuffle: bool
    seed: int | None
    batches: int = 0
    samples: int = 0


@dataclasses.dataclass
class Position:
    """All that the loop itself remembers. Its values are replaced and never changed in place."""

    step: int = 0
    epoch: int = 0
    batch: int = 0
    batch_count: int | None = None
    training: bool = False
    fired: tuple[str, ...] = ()  # This epoch's events so far, other than those of its batches.
    checked_step: int = 0  # Triggers have been asked about the steps up to this one.
    window: Window = dataclasses.field(default_factory=Window)
    generators: Any = None  # The random state at the start of this pass.
    batching: Batching | None = None
    modes: dict[str, bool] | None = None  # In validation, each module's mode before it.
    input_count: int | None = None  # How many inputs the model was last trained on.
    was_cut_short: bool = False  # Whether the latest epoch was cancelled.

    @property
    def key(self) -> tuple[Any, ...]:
        """It changes whenever the run moves on."""
        return self.epoch, self.step, self.batch, self.fired

    @property
    def is_in_training(self) -> bool:
        return Event.BEFORE_TRAIN in self.fired and Event.AFTER_TRAIN not in self.fired

    @property
    def new_steps(self) -> range:
        """The steps that triggers have not been asked about."""
        return range(self.checked_step + 1, self.step + 1)

    def has_reached(self, goal: Goal) -> bool:
        if goal.epochs is not None and self.epoch >= goal.epochs:
            return True
        if goal.steps is None or self.step < goal.steps:
            return False
        # An epoch whose training is complete gets its validation and its row.
        return Event.AFTER_TRAIN not in self.fired and not (
            Event.BEFORE_TRAIN in self.fired and self.batch == self.batch_count
        )


def of_position(name: str) -> Any:
    """Return a property of a run that is a field of its position."""
    return property(
        operator.attrgetter(f"_position.{name}"),
        lambda run, value: setattr(run._position, name, value),
    )
