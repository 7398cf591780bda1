"""The whole state of a run."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pullback._base import trees
from pullback.optim import Optimizer
from pullback.train import _dependencies, _generators
from pullback.train._backup import Backup
from pullback.train._batches import is_loader
from pullback.train._loop import TrainingLoop
from pullback.train._position import Batching, Position
from pullback.train._resume.changes import Changes
from pullback.train._resume.restore import ABSENT, Restoration
from pullback.train._resume.roots import named_callbacks, step_roots
from pullback.train._resume.serializer import Serializer, attributes_of
from pullback.train._step.accumulation import Window
from pullback.train._step.sums import Sums

_FROM_THE_SCRIPT = ("objects", "callbacks", "learner", "loaders")
_LOADER_SETTINGS = ("batch_size", "shuffle", "drop_last")
PARTS = (*_FROM_THE_SCRIPT, "seeds", "progress")

Lost = dict[str, tuple[str, Any]]


class RunState:
    """A run as it is now. Tensors are immutable values, so this copies none, but holds them."""

    def __init__(
        self,
        run: TrainingLoop,
        parts: Collection[str] = PARTS,
        only: Sequence[str] | None = None,
        changes: Changes | None = None,
    ) -> None:
        self.serializer = serializer = Serializer(run, changes.baseline if changes else None)
        self.unsaved = serializer.unsaved
        self.values, self.settings, self.code = (
            serializer.values,
            serializer.settings,
            serializer.code,
        )
        self.description = {
            part: {
                name: serializer.describe(value, _path(part, name), watch=part in _FROM_THE_SCRIPT)
                for name, value in _live(run, part, changes).items()
                if only is None or name in only
            }
            for part in parts
        }
        if changes:
            self.description["changes"] = changes.describe(serializer)


class Rollback:
    """Puts some parts of a run back as they are now, with the plain objects that they reach."""

    def __init__(self, run: TrainingLoop, parts: Collection[str], tensors: bool) -> None:
        self.state, self._run = RunState(run, parts), run
        self._backup = Backup(step_roots(run), _dependencies.DEPENDENCIES, tensors=tensors)
        self._attributes, self._objects = vars(run).copy(), dict(run.objects)
        self._callbacks, self._reader = list(run.callbacks), vars(run._reader).copy()

    def restore(self) -> None:
        run, state = self._run, self.state
        vars(run).clear()
        vars(run).update(self._attributes)
        vars(run._reader).update(self._reader)
        run.objects.update(self._objects)
        run.callbacks[:] = self._callbacks
        self._backup.restore()
        restore(run, state.description, state.values, state.code, pins={})
        run._position = self._attributes["_position"]


def restore(
    run: TrainingLoop,
    description: Mapping[str, Mapping[str, Any]],
    values: Mapping[str, Any],
    code: Mapping[str, Any],
    pins: Mapping[str, Any],
    changes: Changes | None = None,
) -> Lost:
    """Put the described parts back. Return, by path, what they name but could not hold."""
    baseline, changed = changes.baseline if changes else None, description.get("changes", {})
    restoration, restored = Restoration(run, values, code, pins, baseline), {}
    if changes and changed:
        changes.restore_callbacks(restoration, changed)
    for part in [part for part in description if part not in ("progress", "changes")]:
        live = _live(run, part, changes)
        restored[part] = {
            name: restoration.value(saved, live[name], _path(part, name))
            for name, saved in description[part].items()
            if name in live
        }
    progress = {k: restoration.value(x, ABSENT, "") for k, x in description["progress"].items()}
    reader, name = run._reader, "train" if progress["training"] else "valid"
    unfinished = baseline.at(changed.get("unfinished pass")) if baseline else ABSENT
    if changes and "pass start" in changed:
        earlier = Restoration(run, values, code, {}, baseline)
        changes.restore(earlier, changed["pass start"], "pass start.")
        earlier.apply()
        reader.back_up(run._sources().get(name) if unfinished is ABSENT else unfinished)
    if changes and changed:
        changes.restore(restoration, changed["entries"])
    restoration.apply()
    if changes:
        reader.source = reader.unfinished = None if unfinished is ABSENT else unfinished
        if "pass start" not in changed:
            reader.back_up(run._sources().get(name) if progress["fired"] else None)
    _put_parts(run, restored, changes)
    progress["batching"] = _batching(description, progress, name, _loaders(run))
    _put_progress(run, progress)
    return restoration.lost


def _put_parts(run: TrainingLoop, restored: Mapping[str, Any], changes: Changes | None) -> None:
    run.objects.update(restored["objects"])
    vars(run).update(restored.get("learner", {}))
    callbacks = named_callbacks(run, changes.callbacks if changes else {})
    for name, attributes in restored.get("callbacks", {}).items():
        if isinstance(attributes, dict):
            vars(callbacks[name]).update(attributes)
    loaders = _loaders(run)
    for name in loaders.keys() & restored.get("loaders", {}):
        vars(loaders[name]).update(restored["loaders"][name])
    for name in loaders.keys() & restored.get("seeds", {}):
        loaders[name].seed = restored["seeds"][name]


def _put_progress(run: TrainingLoop, progress: dict[str, Any]) -> None:
    run.history[:] = progress.pop("history")
    _generators.restore(progress.pop("random"))
    run._meter.sums = Sums(**progress.pop("sums"))
    progress["window"] = Window.restored(progress["window"])
    run._position = Position(**progress)


def forget_parameters(run: TrainingLoop, paths: Collection[str]) -> None:
    """Drop what optimizers and accumulation hold for parameters that have changed."""

    def has_changed(key: str) -> bool:
        return f"learner.{key}" in paths or any(f"{name}.{key}" in paths for name in owners)

    owners = [*run.objects, *trees.walk(run.objects, trees.Struct)]
    for optimizer in trees.walk(run.objects, Optimizer).values():
        for key in list(filter(has_changed, optimizer.state)):
            del optimizer.state[key]
    run._position.window = run._position.window.without(has_changed)


def _batching(
    description: Any, progress: dict[str, Any], name: str, loaders: Any
) -> Batching | None:
    if "batching" in progress:
        return Batching(*progress["batching"]) if progress["batching"] else None
    with contextlib.suppress(KeyError):  # Version 1 has only the loader's settings.
        saved = dict(description["loaders"][name]["dict"])
        return Batching(saved["batch_size"], saved["shuffle"], loaders[name].seed)
    return None


def _loaders(run: TrainingLoop) -> dict[str, Any]:
    return {name: source for name, source in run._sources().items() if is_loader(source)}


def _path(part: str, name: str) -> str:
    return name if part == "objects" else f"{part}.{name}"


def _live(run: TrainingLoop, part: str, changes: Changes | None) -> Mapping[str, Any]:
    if part == "objects":
        return run.objects
    if part == "callbacks":  # One that is not a `Callback` is saved as a dict of its attributes.
        return {
            name: _dependencies.public(x) if attributes_of(x) is None else x
            for name, x in named_callbacks(run, changes.callbacks if changes else {}).items()
            if hasattr(x, "__dict__") and not hasattr(x, "__name__")
        }
    if part == "learner":
        return {name: getattr(run, name) for name in run._saved_attributes}
    loaders = _loaders(run)
    if part == "seeds":
        return {name: loader.seed for name, loader in loaders.items()}
    if part == "loaders":
        return {
            name: {key: x for key, x in vars(loader).items() if key in _LOADER_SETTINGS}
            for name, loader in loaders.items()
        }
    position = run._position
    return vars(position) | {
        "sums": run._meter.sums._asdict(),
        "window": position.window._asdict(),
        "batching": position.batching and tuple(position.batching),
        "fired": tuple(map(str, position.fired)),
        "history": run.history,
        "random": _generators.capture(),
    }
