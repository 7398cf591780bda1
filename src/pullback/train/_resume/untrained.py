"""Refusing to evaluate a model that has yet to be restored from its run folder.

A script may well evaluate before it trains, so a run notes the lines that did, and allows those.
"""

import linecache
import os
from collections.abc import Mapping
from typing import Any

from pullback._base.errors import ResumeError, warn
from pullback._base.source import here
from pullback._runtime import pending
from pullback._runtime.context import context
from pullback._tensor.leaves import leaves
from pullback._tensor.tensor import Tensor
from pullback.nn._weights import was_loaded
from pullback.train._checksums import checksum
from pullback.train._loop import TrainingLoop

_MOST_TENSORS, _MOST_BYTES = 16, 2**12


class Untrained:
    def __init__(self, run: TrainingLoop) -> None:
        self._run = run
        self._lines: list[str] = []
        self._initial: list[int] | None = None

    def note_start(self) -> None:
        if self._initial is None:
            self._initial = self._checksums()

    def describe(self) -> dict[str, Any]:
        return {"lines": list(self._lines), "initial": self._initial, "now": self._checksums()}

    def adopt(self, content: Mapping[str, Any]) -> None:
        if saved := content.get("untrained"):
            self._lines = list(dict.fromkeys(saved["lines"] + self._lines))
            self._initial = saved["initial"]

    def check(self, content: Mapping[str, Any] | None, url: str, strict: bool) -> None:
        line, saved = _calling_line(), content and content.get("untrained")
        if saved and line not in saved["lines"] and not self._is_chosen(saved):
            text = (
                f"{url} holds a trained run, but only `fit` restores it, and has not been called."
            )
            hint = "Call learner.fit(epochs=0) first. For the model as it is, leave out run_dir."
            if strict:
                raise ResumeError(text, hint=hint)
            warn(f"{text} {hint}")
        self._lines += [line] * (line not in self._lines)

    def _is_chosen(self, saved: Mapping[str, Any]) -> bool:
        """Whether the weights are the run's, or were loaded from a file other than its first."""
        live = self._checksums()
        is_loaded = bool(live) and all(map(was_loaded, self._tensors()))
        return live == saved["now"] or (is_loaded and live != saved["initial"])

    def _tensors(self) -> list[Tensor]:
        tensors = list(leaves(self._run.objects.get("model")).values())
        return tensors[:: -1 - len(tensors) // _MOST_TENSORS]

    def _checksums(self) -> list[int]:
        with context.changed(always_compile=True):
            buffers = map(pending.read, self._tensors())
            return [checksum(buffer.view(), _MOST_BYTES) for buffer in buffers]


def _calling_line() -> str:
    """Name the user's line in a way that edits elsewhere in the file do not change."""
    source = here()
    name = source.code.co_filename
    *above, text = linecache.getlines(name)[: source.line] or [str(source.line)]
    return f"{os.path.basename(name)} {checksum(list(text.encode()))} {above.count(text)}"
