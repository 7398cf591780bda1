"""Schedules: settings as functions of the count of updates already made.

Each begins at update `start`, has its first value until then, and holds its last value for good.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from pullback._base.errors import ArgumentError, ArgumentTypeError
from pullback._tensor.arguments import as_integer
from pullback.optim._settings import Setting, value_of


@dataclasses.dataclass(frozen=True)
class Schedule:
    """It is plain data, so that a snapshot holds it and notices when the script's is edited."""

    curve: str
    arguments: tuple[Any, ...]
    steps: int | None
    start: int

    def __call__(self, updates: int) -> float:
        step = max(0, updates - self.start)
        step = step if self.steps is None else min(step, self.steps)
        return _CURVES[self.curve](step, self.steps, *self.arguments)


def linear(first: float, last: float, steps: int, *, start: int = 0) -> Schedule:
    """Go in a straight line from `first`, and reach `last` after `steps` updates."""
    return _schedule("linear", steps, start, first=first, last=last)


def warm_up(peak: float, steps: int, *, start: int = 0) -> Schedule:
    """Linear warm-up from `peak / steps`, so that the last of `steps` updates uses `peak`."""
    return _schedule("warm_up", steps, start, peak=peak)


def cosine(first: float, steps: int, *, last: float = 0.0, start: int = 0) -> Schedule:
    """Cosine annealing from `first`, which reaches `last` after `steps` updates."""
    return _schedule("cosine", steps, start, first=first, last=last)


def one_cycle(
    peak: float,
    steps: int,
    *,
    pct_start: float = 0.3,
    div_factor: float = 25.0,
    final_div_factor: float = 1e4,
    start: int = 0,
) -> Schedule:
    """The one-cycle schedule, with the same learning rates as PyTorch's `OneCycleLR`.

    It rises from `peak / div_factor` to `peak` over the fraction `pct_start` of `steps` updates,
    and then falls to its first value divided by `final_div_factor`. Both parts are half a cosine.
    It does not cycle the momentum.
    """
    divisors = _number("div_factor", div_factor), _number("final_div_factor", final_div_factor)
    if _number("pct_start", pct_start) >= 1 or 0 in divisors:
        raise ArgumentError("pct_start must be from 0 to below 1, and the divisors positive.")
    first = _number("peak", peak) / div_factor
    shape = {"first": first, "peak": peak, "last": first / final_div_factor, "share": pct_start}
    return _schedule("one_cycle", steps, start, **shape)


def step_decay(
    first: float, every: int, factor: float = 0.1, *, steps: int | None = None, start: int = 0
) -> Schedule:
    """Multiply by `factor` after each `every` updates, for `steps` updates or without end."""
    every = as_integer(every, "every", least=1)
    return _schedule("decay", steps, start, first=first, factor=factor, every=every)


def exponential(
    first: float, factor: float, *, steps: int | None = None, start: int = 0
) -> Schedule:
    """Multiply by `factor` after each update, for `steps` updates or without end."""
    return step_decay(first, 1, factor, steps=steps, start=start)


def chain(*schedules: Setting, start: int = 0) -> Schedule:
    """Follow each schedule for its `steps`, and then the next, which counts from zero again.

    The last may also be a number, any function, or a schedule without end.
    """
    lengths = [_length(schedule) for schedule in schedules]
    if not schedules or None in lengths[:-1]:
        raise ArgumentError(
            "chain takes schedules that have `steps`, and then one of any kind.",
            hint="To keep one value for a while, use optim.linear(value, value, steps).",
        )
    value_of("A chain's last part", schedules[-1], 0)
    steps = None if lengths[-1] is None else sum(filter(None, lengths))
    return Schedule("chain", schedules, steps, as_integer(start, "start", least=0))


def _schedule(curve: str, steps: int | None, start: int, **numbers: float) -> Schedule:
    return Schedule(
        curve,
        tuple(_number(name, value) for name, value in numbers.items()),
        None if steps is None and curve == "decay" else as_integer(steps, "steps", least=1),
        as_integer(start, "start", least=0),
    )


def _number(name: str, value: Any) -> float:
    if callable(value) or isinstance(value, str | None):
        raise ArgumentTypeError(f"A schedule's `{name}` must be a number, not {value!r}.")
    return value_of(name, value, 0)


def _length(schedule: Any) -> int | None:
    has_end = isinstance(schedule, Schedule) and schedule.steps is not None
    return schedule.start + schedule.steps if has_end else None


def _between(first: float, last: float, share: float) -> float:
    return first * (1 - share) + last * share


def _cosine(step: float, steps: float, first: float, last: float) -> float:
    return (
        last if step >= steps else _between(first, last, (1 - math.cos(math.pi * step / steps)) / 2)
    )


def _one_cycle(
    step: int, steps: int, first: float, peak: float, last: float, share: float
) -> float:
    top = max(0, share * steps - 1)
    if step <= top:
        return _cosine(step, top, first, peak)
    return _cosine(step - top, steps - 1 - top, peak, last)


def _chain(step: int, steps: int | None, *schedules: Any) -> float:
    for schedule in schedules[:-1]:
        if step < (length := schedule.start + schedule.steps):
            return float(schedule(step))
        step -= length
    return value_of("A chain's last part", schedules[-1], step)


_CURVES: dict[str, Callable[..., float]] = {
    "linear": lambda step, steps, first, last: _between(first, last, step / steps),
    "warm_up": lambda step, steps, peak: peak * min(1, (step + 1) / steps),
    "cosine": _cosine,
    "one_cycle": _one_cycle,
    "decay": lambda step, steps, first, factor, every: first * factor ** (step // every),
    "chain": _chain,
}
