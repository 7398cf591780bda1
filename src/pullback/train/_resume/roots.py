"""Where the walks for a run's state start: at its step, its data and its callbacks."""

import dis
import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType
from typing import Any

from pullback._base import trees
from pullback.train import _dependencies
from pullback.train._loop import TrainingLoop
from pullback.train._triggers import When

LEARNER, CALLBACKS = "learner.", "callbacks."

# Code acts on a run if it has one of the first names, or assigns to one of the second.
_CONTROLS = {"model", "optimizer", "loss_function", "train", "valid", "objects", "callbacks"}
_CONTROLS |= {"report", "setattr", "CancelStep", "CancelBatch", "CancelEpoch", "CancelFit"}
_ASSIGNED = {"inputs", "targets", "outputs", "loss", "grads", "loss_grads"}
_ASSIGNED |= {"accumulate", "precision"}


def step_roots(run: TrainingLoop) -> dict[str, Any]:
    """Return what the step and the data start from."""
    own = {**run._sources(), **run._step_attributes()}
    return {**run.objects, **{LEARNER + name: value for name, value in own.items()}}


def named_callbacks(run: TrainingLoop, known: Mapping[str, Any] = {}) -> dict[str, Any]:
    """Name callbacks by their classes, so that adding one does not disturb the others."""
    names, named = {id(callback): name for name, callback in known.items()}, {}
    for callback in (x for x in run.callbacks if getattr(x, "_is_saved", True)):
        name, number = names.get(id(callback)), 1
        base = getattr(callback, "__name__", type(callback).__name__)
        while name is None or name in named or known.get(name, callback) is not callback:
            name, number = base if number == 1 else f"{base}#{number}", number + 1
        named[name] = callback
    return named


def acting_roots(run: TrainingLoop) -> dict[str, Any]:
    """Return the code and the attributes of the user's callbacks that can change the run.

    What their code reads is state. That of a callback which only looks on, such as a count of the
    batches in this process, is not.
    """
    found, step = {}, None
    for name, callback in named_callbacks(run).items():
        flat = _dependencies.flatten(root := _root_of(callback), _dependencies.DEPENDENCIES)
        if codes := _users_code(flat):
            step = step or _dependencies.flatten(step_roots(run), _dependencies.DEPENDENCIES)
            if any(map(_acts, codes)) or _shares_state(flat, codes, step):
                found[CALLBACKS + name] = root
    return found


def editing_callbacks(run: TrainingLoop) -> list[str]:
    """Name the callbacks that change a batch's values or a rate, and so the run's result."""
    acting, names = acting_roots(run), []
    for name, callback in named_callbacks(run).items():
        flat = _dependencies.flatten(acting.get(CALLBACKS + name), _dependencies.DEPENDENCIES)
        assigned = set().union(*map(_assigned, _users_code(flat)))
        if getattr(callback, "_changes_results", False) or assigned & {*_ASSIGNED, "lr"}:
            names.append(name.partition("#")[0])
    return names


def readable(path: str) -> str:
    """Leave out the steps of a path that the user did not write."""
    return re.sub(r"\.(__\w+__|_source|_fields|_transform|_action)(?=\.|$)", "", path).lstrip(".")


def _root_of(callback: Any) -> Any:
    if isinstance(callback, FunctionType | MethodType | functools.partial):
        return callback
    action = {"_action": callback._action} if isinstance(callback, When) else {}
    return _dependencies.public(callback) | action | {"__class__": type(callback)}


def _users_code(flat: trees.Flat) -> list[CodeType]:
    functions = (x for x in flat.values if type(x) is FunctionType)
    return [x.__code__ for x in functions if _dependencies.is_users(x.__module__)]


def _acts(code: CodeType) -> bool:
    names = (name for each in _dependencies.nested_code(code) for name in each.co_names)
    return not (_CONTROLS.isdisjoint(names) and _ASSIGNED.isdisjoint(_assigned(code)))


def _shares_state(flat: trees.Flat, codes: list[CodeType], step: trees.Flat) -> bool:
    """Whether a callback reaches an object of the step's, or assigns to one of its variables."""
    own = {
        id(x)
        for x, key in zip(flat.values, flat.keys, strict=True)
        if not (type(x) in trees.PLAIN or isinstance(x, tuple | FunctionType) or _is_special(key))
    }
    stored = set().union(*(_variables_set_by(code) for code in codes))
    variables = (x for n, x in step.contents.items() if type(step.values[n]) is FunctionType)
    objects = (x for n, x in enumerate(step.values) if n in step.contents or hasattr(x, "shape"))
    return not own.isdisjoint(map(id, objects)) or not all(map(stored.isdisjoint, variables))


def _is_special(key: Any) -> bool:
    return type(key) is str and key.startswith("__")


@functools.lru_cache(maxsize=4096)
def _assigned(code: CodeType) -> set[str]:
    """Return the attributes that code assigns to, other than those of `self`."""
    pairs = itertools.pairwise(_instructions(code))
    return {x.argval for owner, x in pairs if x.opname == "STORE_ATTR" and owner.argval != "self"}


@functools.lru_cache(maxsize=4096)
def _variables_set_by(code: CodeType) -> set[str]:
    return {x.argval for x in _instructions(code) if x.opname in ("STORE_GLOBAL", "STORE_DEREF")}


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    return (x for each in _dependencies.nested_code(code) for x in dis.get_instructions(each))
