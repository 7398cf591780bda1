"""The whole state of a run."""

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pullback._base import trees
from pullback.optim import Optimizer
from pullback.train import _generators
from pullback.train._accumulation import Window
from pullback.train._batches import is_loader
from pullback.train._loop import TrainingLoop
from pullback.train._position import Position
from pullback.train._reports import Sums
from pullback.train._resume.capture import Capture, attributes_of, public
from pullback.train._resume.restore import ABSENT, Restoration

_FROM_THE_SCRIPT = ("objects", "callbacks", "learner", "loaders")
_LOADER_SETTINGS = ("batch_size", "shuffle", "drop_last")
PARTS = (*_FROM_THE_SCRIPT, "seeds", "progress")


class State:
    """A run as it is now. Tensors are immutable values, so this copies none."""

    def __init__(
        self, run: TrainingLoop, parts: Collection[str] = PARTS, only: Sequence[str] | None = None
    ) -> None:
        capture = Capture(run)
        self.unsaved = capture.unsaved
        self.values, self.settings, self.code = capture.values, capture.settings, capture.code
        self.description = {
            part: {
                name: capture.describe(value, _path(part, name), watch=part in _FROM_THE_SCRIPT)
                for name, value in _live(run, part).items()
                if only is None or name in only
            }
            for part in parts
        }


def restore(
    run: TrainingLoop,
    description: Mapping[str, Mapping[str, Any]],
    values: Mapping[str, Any],
    code: Mapping[str, Any],
    pins: Mapping[str, Any],
) -> None:
    """Put the described parts back, all or nothing."""
    restoration, restored = Restoration(run, values, code, pins), {}
    lives = {part: _live(run, part) for part in description if part != "progress"}
    for part, live in lives.items():
        restored[part] = {
            name: restoration.value(saved, live[name], _path(part, name))
            for name, saved in description[part].items()
            if name in live
        }
    progress = {k: restoration.value(x, ABSENT, "") for k, x in description["progress"].items()}
    restoration.apply()

    run.objects.update(restored["objects"])
    vars(run).update(restored.get("learner", {}))
    callbacks = _callbacks(run)
    for name, attributes in restored.get("callbacks", {}).items():
        if isinstance(attributes, dict):
            vars(callbacks[name]).update(attributes)
    for name, settings in restored.get("loaders", {}).items():
        vars(run._sources()[name]).update(settings)
    for name, seed in restored.get("seeds", {}).items():
        run._sources()[name].seed = seed
    run.history[:] = progress.pop("history")
    _generators.restore(progress.pop("random"))
    run._meter.sums = Sums(**progress.pop("sums"))
    progress["window"] = Window.restored(progress["window"])
    run._position = Position(**progress)


def forget_parameters(run: TrainingLoop, paths: Collection[str]) -> None:
    """Drop what optimizers and accumulation hold for parameters that have changed."""

    def has_changed(key: str) -> bool:
        return any(f"{name}.{key}" in paths for name in owners)

    owners = [*run.objects, *trees.walk(run.objects, trees.Struct)]
    for optimizer in trees.walk(run.objects, Optimizer).values():
        for key in list(filter(has_changed, optimizer.state)):
            del optimizer.state[key]
    run._position.window = run._position.window.without(has_changed)


def _path(part: str, name: str) -> str:
    return name if part == "objects" else f"{part}.{name}"


def _live(run: TrainingLoop, part: str) -> Mapping[str, Any]:
    if part == "objects":
        return run.objects
    if part == "callbacks":  # One that is not a `Callback` is saved as a dict of its attributes.
        named = _callbacks(run).items()
        return {name: public(x) if attributes_of(x) is None else x for name, x in named}
    if part == "learner":
        return {name: getattr(run, name) for name in run._saved_attributes}
    loaders = {name: source for name, source in run._sources().items() if is_loader(source)}
    if part == "seeds":
        return {name: loader.seed for name, loader in loaders.items()}
    if part == "loaders":
        return {
            name: {key: x for key, x in vars(loader).items() if key in _LOADER_SETTINGS}
            for name, loader in loaders.items()
        }
    position = run._position
    return {name: x for name, x in vars(position).items() if name != "was_cut_short"} | {
        "sums": run._meter.sums._asdict(),
        "window": position.window._asdict(),
        "fired": tuple(map(str, position.fired)),
        "history": run.history,
        "random": _generators.capture(),
    }


def _callbacks(run: TrainingLoop) -> dict[str, Any]:
    """Name callbacks by their classes, so that adding one does not disturb the others."""
    counts: collections.Counter[str] = collections.Counter()
    named = {}
    for callback in run.callbacks:
        if hasattr(callback, "__dict__") and not hasattr(callback, "__name__"):
            counts[name := type(callback).__name__] += 1
            named[name if counts[name] == 1 else f"{name}#{counts[name]}"] = callback
    return named
