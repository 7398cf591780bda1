"""What a run is a run of: its data, and what its code computes.

Code is known by a probe, the outputs and the loss for one fixed batch under a snapshot's weights.
Unlike a hash of the source or the graph, that holds across releases and devices.
"""

import contextlib
import functools
import math
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, TypeVar

import numpy as np

from pullback._base import trees
from pullback._base.redaction import redacted_urls, withheld
from pullback._graph.types import HALVES, is_inexact
from pullback._runtime import pending
from pullback._runtime.context import context
from pullback._tensor import generator
from pullback._tensor.leaves import leaves
from pullback.data._loader import Loader
from pullback.optim import Optimizer
from pullback.train import _dependencies
from pullback.train._backup import Backup
from pullback.train._events import Callback
from pullback.train._loop import TrainingLoop
from pullback.train._resume import fingerprints, synthetic
from pullback.train._resume.fingerprints import SourceSample
from pullback.train._resume.roots import acting_roots, editing_callbacks, readable
from pullback.train._resume.settings import is_incidental
from pullback.train._resume.side_effects import without_side_effects
from pullback.train._resume.state import RunState
from pullback.train._resume.summaries import agree, summary
from pullback.train._step.measuring import name_of
from pullback.train._step.reports import listener

Result = TypeVar("Result")

_NAMES = {"train": "training", "valid": "validation"}
# Relative, for float32 on the same device, and for halves or another device.
_CLOSE, _LOOSE = 1e-3, 3e-2
_MOST_EAGER = 2**20  # A smaller model is probed on NumPy, which compiles nothing.
_MOST_CONSTANTS = 256
_UPDATES = (0, 1, 10, 100, 1000, 10_000, 100_000)


class RunIdentity:
    """It is taken when a fit starts, before the run changes anything."""

    def __init__(self, run: TrainingLoop) -> None:
        self._run = run
        self.sources = {name: x for name, x in run._sources().items() if x is not None}
        with context.changed(always_compile=True):  # As the run would compute a pending tensor.
            self._sampled = {name: SourceSample(source) for name, source in self.sources.items()}
        self.scratch = set().union(*(each.scratch for each in self._sampled.values()))
        batches = (each.batch for each in self._sampled.values() if each.batch is not None)
        self._batch = next(batches, None)
        self._outline: Any = None  # Of the batch that stands in, if the data gives none.
        self._schedules, self._editors = _schedules(run), editing_callbacks(run)
        self._results = _results(run)
        self._seeds = {"pb.random's seed": generator.chosen_seed}
        if isinstance(loader := self.sources.get("train"), Loader):
            self._seeds["the training loader's seed"] = loader._chosen_seed

    def describe(self, may_differ: bool) -> dict[str, Any]:
        """If the data `may_differ` from its start, both count: a notebook goes on with either."""
        data = {}
        for name, source in self.sources.items():
            found = [self._sampled[name].unchanged_part()]
            if may_differ and not self._sampled[name].is_stream:
                found.append(SourceSample(source).fingerprint)
            data[name] = {"is_common": self._is_common(source), "fingerprints": found}
        if self._batch is None and self._outline is None and self._run._probed():
            self._outline = synthetic.outline_of(self._run._split())
        return {
            "ranks": self._run._strategy.parts,
            "data": data,
            "outline": self._outline,
            "probe": self._probe(),
            "constants": self._constants(),
            "callbacks": _numbers_of_callbacks(self._run),
            "editors": self._editors,
            "results": self._results,
            "schedules": self._schedules,
            "seeds": self._seeds,
        }

    def data_differences(self, saved: Mapping[str, Any]) -> list[str]:
        found = []
        for name, source in self.sources.items():
            theirs, is_common = saved["data"].get(name), self._is_common(source)
            if theirs and (self._is_split_alike(saved) or (is_common and theirs["is_common"])):
                ours = self._sampled[name].fingerprint
                texts = [fingerprints.difference(each, ours) for each in theirs["fingerprints"]]
                found += [f"the {_NAMES[name]} data {texts[0]}"] * all(texts)
        return found

    def edited_schedules(self, saved: Mapping[str, Any]) -> list[str]:
        return [
            f"{path} follows another schedule"
            for path, values in saved["schedules"].items()
            if not np.allclose(values, self._schedules.get(path, values), 1e-6, 0, equal_nan=True)
        ]

    def edited_seeds(self, saved: Mapping[str, Any]) -> list[str]:
        """Ranks may each have their own, so only a run of one process is compared."""
        return [
            f"{name} was {old} and is now {new}"
            for name, old in saved.get("seeds", {}).items()
            if None not in (old, new := self._seeds.get(name)) and new != old
            if saved["ranks"] == 1 and self._run._strategy.is_alone
        ]

    def edited_callbacks(self, saved: Mapping[str, Any]) -> list[str]:
        """Name the callbacks, and the numbers in their code, that differ. The probe runs none."""
        live = _numbers_of_callbacks(self._run)
        ours, theirs = Counter(self._editors), Counter(saved.get("editors", self._editors))
        added = [f"callbacks.{name} was added" for name in ours - theirs]
        removed = [f"callbacks.{name} was removed" for name in theirs - ours]
        return (
            added
            + removed
            + [
                f"{path} had {old} and now has {new}"
                for path, old in saved.get("callbacks", {}).items()
                if (new := live.get(path, old)) != old
            ]
        )

    def added_results(self, saved: Mapping[str, Any]) -> list[str]:
        """Name what would have come of epochs that are past, had it been asked for then."""
        theirs = saved.get("results", self._results)
        return [f"{name} was added" for name in self._results if name not in theirs]

    def edited_constants(self, saved: Mapping[str, Any]) -> list[str]:
        """Name the plain values, outside of modules, that may be why the probe differs."""
        live = self._constants()
        return [
            f"{path} was edited" if isinstance(old, str) else f"{path} was {old} and is now {new}"
            for path, old in saved["constants"].items()
            if repr(new := live.get(path, old)) != repr(old)
        ]

    def code_difference(self, saved: Mapping[str, Any]) -> str | None:
        """Probe the restored run, and say how it differs, if it does and that can be told."""
        old, self._outline = saved["probe"], saved.get("outline")
        # A loss may exchange values between ranks, and so depend on how many there are.
        if old is None or not self._is_split_alike(saved) or (new := self._probe()) is None:
            return None
        if not _agree(old["batch"], new["batch"]):
            return None
        is_loose = old["device"] != new["device"] or old["has_halves"]
        text = _probe_difference(old, new, _LOOSE if is_loose else _CLOSE)
        # Every rank takes part in every probe.
        if self._run._strategy.highest("the check of a snapshot", bool(text)):
            again = [self._probe() for _ in range(3)]
            if any(each is None or _probe_difference(new, each, _CLOSE / 100) for each in again):
                return None  # It draws from something that cannot be seeded.
        return text

    def made_by_a_call(self) -> set[str]:
        """Return the paths of the functions, handles and the like that a call gives the model."""
        run, made = self._run, set[str]()

        def paths() -> set[str]:
            return set(RunState(run, ["objects", "learner"]).code)

        before = paths()
        self._call(lambda outputs, loss: made.update(paths() - before))
        return made

    def _probe(self) -> dict[str, Any] | None:
        def describe(outputs: Any, loss: Any) -> dict[str, Any]:
            tensors = leaves(self._run._probed()).values()
            floats = [x for x in leaves(outputs).values() if is_inexact(x.dtype)]
            return {
                "batch": summary([None if self._outline else self._batch], _LOOSE),
                "outputs": summary([floats], _CLOSE),
                "loss": float(np.asarray(loss, np.float64).sum()),
                "device": sorted({str(x.device) for x in tensors}),
                "has_halves": any(x.dtype in HALVES for x in tensors),
            }

        return self._call(describe)

    def _call(self, use: Callable[[Any, Any], Result]) -> Result | None:
        """Give `use` the outputs and the loss of the fixed batch, and then undo all of it."""
        run = self._run
        if (self._batch is None and self._outline is None) or not (roots := run._probed()):
            return None
        with context.changed(always_compile=True):
            pending.barrier()  # The call may run on NumPy, which must not do the run's work.
        backup = Backup([roots, self._batch], _dependencies.EVERYTHING, tensors=True)
        if not backup.is_complete(with_files=True):
            return None
        is_small = sum(x.size for x in leaves(roots).values()) < _MOST_EAGER
        with (
            contextlib.suppress(Exception),  # A model that cannot take this batch has no probe.
            without_side_effects(backup),
            listener.changed(receive=None),
            context.changed(eager=context.eager or is_small, always_compile=False, precision=None),
        ):
            outline = self._outline
            batch = synthetic.batch_like(outline) if outline else run._split(self._batch)
            return use(*run._probe(*batch))
        return None

    def _is_split_alike(self, saved: Mapping[str, Any]) -> bool:
        return bool(saved["ranks"] == self._run._strategy.parts)

    def _is_common(self, source: Any) -> bool:
        """Whether a source is the whole data, and not one rank's own."""
        return isinstance(source, Loader) and (source._is_sharded or self._run._strategy.parts == 1)

    def _constants(self) -> dict[str, Any]:
        flat = _dependencies.flatten(self._run._probed(), _dependencies.DEPENDENCIES)
        found: dict[str, Any] = {}
        for n, value in enumerate(flat.values):
            is_plain = type(value) in (bool, int, float, str) and len(found) < _MOST_CONSTANTS
            is_of_a_module = isinstance(flat.values[flat.owners[n]], trees.Struct)
            if is_plain and not is_of_a_module and not str(flat.keys[n]).startswith("__"):
                path = readable(flat.path(n))
                shown = ascii(redacted_urls(withheld(value, path))).encode()
                # Any other text may be private too.
                found[path] = f"#{zlib.crc32(shown)}" if isinstance(value, str) else value
        return found


def _results(run: TrainingLoop) -> list[str]:
    own = [x._result() for x in run.callbacks if isinstance(x, Callback)]
    return [f"the metric {name_of(x)}" for x in run.metrics] + [x for x in own if x]


def _numbers_of_callbacks(run: TrainingLoop) -> dict[str, Any]:
    """Return the floats that acting callbacks read, or have in their code.

    Integers are left out, since many count or pace something that changes no result.
    """

    def is_setting(value: Any) -> bool:
        return type(value) is float and math.isfinite(value) and not is_incidental(value)

    flat = _dependencies.flatten(acting_roots(run), _dependencies.DEPENDENCIES)
    found: dict[str, Any] = {}
    for n, value in enumerate(flat.values):
        if type(value) is FunctionType and _dependencies.is_users(value.__module__):
            codes = _dependencies.nested_code(value.__code__)
            found[flat.path(n)] = sorted({x for y in codes for x in y.co_consts if is_setting(x)})
        elif is_setting(value):
            owners = [owner for owner, _ in flat.above(n)]
            is_of_code = any(isinstance(x, FunctionType | functools.partial) for x in owners)
            if is_of_code and not any(isinstance(x, list | Callback) for x in owners):
                found[flat.path(n)] = value
    return {readable(path): found[path] for path in list(found)[:_MOST_CONSTANTS]}


def _schedules(run: TrainingLoop) -> dict[str, list[float]]:
    found = {}
    for path, optimizer in trees.walk(run.objects, Optimizer).items():
        for (group, name), setting in optimizer._given().items():
            if callable(setting) and not isinstance(setting, trees.Struct):
                with without_side_effects(Backup([setting], _dependencies.EVERYTHING)):
                    values = [_value(setting, updates) for updates in _UPDATES]
                found[".".join(filter(None, [path, group and f"groups.{group}", name]))] = values
    return found


def _value(schedule: Any, updates: int) -> float:
    try:
        return float(schedule(updates))
    except Exception:  # It may end with the run.
        return math.nan


def _probe_difference(old: Mapping[str, Any], new: Mapping[str, Any], tolerance: float) -> str:
    losses = old["loss"], new["loss"]
    is_same_loss = np.isclose(*losses, rtol=tolerance, atol=tolerance / 100, equal_nan=True)
    shown = "" if is_same_loss else " (a fixed batch had the loss {:.6g}, and now has {:.6g})"
    if not _agree(old["outputs"], new["outputs"], tolerance):
        return "the model computes other outputs from the same weights" + shown.format(*losses)
    return shown and "the loss function computes something else" + shown.format(*losses)


def _agree(old: Mapping[str, Any], new: Mapping[str, Any], tolerance: float | None = None) -> bool:
    return all(agree(x, new[key], tolerance) for key, x in old.items() if key in new)
