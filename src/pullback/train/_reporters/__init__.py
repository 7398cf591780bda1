"""Callbacks that show a run's progress and write its history."""

from collections.abc import Sequence
from typing import Any

from pullback.train._events import Callback


def default_reporters(has_folder: bool, progress: bool, given: Sequence[Any]) -> list[Callback]:
    """Return the reporters that a run adds to the `given` callbacks."""
    return []
