"""The log: `history` as JSON Lines."""

import json
import math
from typing import Any

from pullback._base.redaction import redacted
from pullback.train._reporters.history import HistoryFile, plain


class Log(HistoryFile):
    def before_fit(self, run: Any) -> None:
        super().before_fit(run)
        self._try_to_write(run)  # Drops the rows that a killed run wrote after its last snapshot.

    def _write(self, run: Any) -> None:
        lines = [
            json.dumps({name: _as_json(value) for name, value in row.items()}) + "\n"
            for row in run.history
        ]
        run.folder.write("log.jsonl", "".join(lines).encode())


def _as_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value := plain(value), str):
        return redacted(value)
    if isinstance(value, list | tuple):
        return [_as_json(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
