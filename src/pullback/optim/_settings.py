"""An optimizer's settings: their values at each update, and the groups that override them."""

from collections.abc import Callable, Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

import numpy as np

from pullback._base import trees
from pullback._base.errors import ArgumentError, ArgumentTypeError
from pullback._runtime.context import context
from pullback._tensor.tensor import Tensor

# A number, or a function of the count of updates already made.
Setting: TypeAlias = float | Tensor | Callable[[int], float]
# For each pattern of paths, the settings that differ from the optimizer's own.
Groups: TypeAlias = Mapping[str, Mapping[str, Any]]

_MOST_NAMED = 6
_NUMBERS = (int, float, np.number, Tensor)


def value_of(name: str, setting: Any, updates: int) -> float:
    is_schedule = callable(setting) and not isinstance(setting, trees.Struct)
    value = setting(updates) if is_schedule else setting
    if not isinstance(value, _NUMBERS):
        raise ArgumentTypeError(
            f"{name} must be a number or a schedule, not a {type(value).__name__}.",
            hint="An optimizer takes no parameters: pass the model to `update`.",
        )
    if not 0 <= (number := float(value)) < np.inf:
        raise ArgumentError(f"{name} must be finite and not negative, but is {value}.")
    if number >= 1 and name in ("beta1", "beta2"):
        raise ArgumentError(f"betas must be two numbers below 1, but {name} is {value}.")
    if number > 1 and name in ("alpha", "rho"):
        raise ArgumentError(f"{name} must be at most 1, but is {value}.")
    return number


def named_betas(betas: Any) -> dict[str, Setting]:
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise ArgumentError(f"betas must be two numbers below 1, not {betas}.")
    return {"beta1": betas[0], "beta2": betas[1]}


def note_change(name: str) -> None:
    # A replay reads numbers and schedules before it starts, so it would miss this one.
    if context.trace is not None:
        context.trace.refuse(f"sets an optimizer's `{name}`")


class Watched(dict[str, Any]):
    """Groups, or the settings of one."""

    def __setitem__(self, key: str, value: Any) -> None:
        note_change("groups")
        super().__setitem__(key, Watched(value) if isinstance(value, Mapping) else value)


def watched(groups: Groups | None) -> Watched:
    groups = {} if groups is None else groups
    if not isinstance(groups, Mapping) or not all(
        isinstance(pattern, str) and isinstance(group, Mapping) for pattern, group in groups.items()
    ):
        raise ArgumentTypeError(
            f"groups maps patterns of paths to settings, but got a {type(groups).__name__}.",
            hint='For example, groups={"body.*": {"lr": 1e-5}, "*.bias": {"weight_decay": 0}}.',
        )
    return Watched({pattern: Watched(group) for pattern, group in groups.items()})


def overrides(pattern: str, group: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Return a group's settings under the optimizer's own `names`."""
    if not isinstance(group, Mapping):
        raise ArgumentTypeError(f"The group {pattern!r} must be a dict of settings, not {group!r}.")
    settings = dict(group)
    if "betas" in settings and "beta1" in names:
        settings |= named_betas(settings.pop("betas"))
    if unknown := [name for name in settings if name not in names]:
        raise ArgumentError(
            f"The group {pattern!r} sets {unknown[0]!r}, which this optimizer does not have.",
            hint=f"It has {', '.join(names)}.",
        )
    return settings


def require_matches(patterns: Iterable[str], model: Any, paths: Collection[str]) -> None:
    for pattern in patterns:
        if not _matches(pattern, paths) and not _matches(pattern, trees.walk(model, trees.Unsized)):
            some = ", ".join(list(paths)[:_MOST_NAMED]) + ", ..." * (len(paths) > _MOST_NAMED)
            raise ArgumentError(
                f"The group {pattern!r} matches no parameter.",
                hint=f"A pattern matches whole paths of pb.leaves(model), which are {some}",
            )


def _matches(pattern: str, paths: Iterable[str]) -> bool:
    return any(fnmatchcase(path, pattern) for path in paths)


def groups_with_a_rate(optimizer: Any) -> dict[str, dict[str, Any]]:
    """Return the groups that set `lr`. A learner's optimizer need not be one of ours."""
    return {key: group for key, group in getattr(optimizer, "groups", {}).items() if "lr" in group}
