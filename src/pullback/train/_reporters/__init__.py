"""Callbacks that show a run's progress and write its history."""

from collections.abc import Sequence
from typing import Any

from pullback._base.errors import ArgumentError
from pullback.train._events import Callback
from pullback.train._reporters.curves import Curves
from pullback.train._reporters.history import HistoryFile
from pullback.train._reporters.log import Log
from pullback.train._reporters.progress import Progress
from pullback.train._reporters.table import PrintedTable


def default_reporters(has_folder: bool, progress: bool, given: Sequence[Any]) -> list[Callback]:
    """Return the reporters that a run adds. One that is `given` replaces its default."""
    for each in given:
        if isinstance(each, HistoryFile) and each._needs_folder and not has_folder:
            raise ArgumentError(
                f"{type(each).__name__} writes into the run folder, but this run has none.",
                hint='Pass run_dir="runs/name".',
            )
    kinds: list[type[Callback]] = [Progress, PrintedTable] if progress else []
    kinds += [Log, Curves] if has_folder else []
    return [kind() for kind in kinds if not any(isinstance(each, kind) for each in given)]
