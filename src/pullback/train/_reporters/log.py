"""The log: `history` as JSON Lines."""

import json
import math
from typing import Any

from pullback.train._reporters.history import HistoryFile, plain


class Log(HistoryFile):
    def before_fit(self, run: Any) -> None:
        super().before_fit(run)
        self.after_fit(run)  # Drops the rows that a killed run wrote after its last snapshot.

    def _write(self, run: Any) -> None:
        lines = [
            json.dumps({name: _as_json(value) for name, value in row.items()}) + "\n"
            for row in run.history
        ]
        run.folder.write("log.jsonl", "".join(lines).encode())


def _as_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    value = plain(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value
