"""`history` as TensorBoard's events."""

import importlib.util
import os
import tempfile
import time
from pathlib import Path
from typing import Any

from pullback._base.errors import MissingExtraError
from pullback.train._reporters.history import HistoryFile, chosen_names, numbers_of

_NAME = "tensorboard/events.out.tfevents.pullback"


class TensorBoard(HistoryFile):
    """Write each row of `history`, against its step, to `tensorboard/` in the run folder."""

    def __init__(self) -> None:
        if importlib.util.find_spec("tensorboardX") is None:
            raise MissingExtraError(
                "TensorBoard events need the package tensorboardX.",
                hint='Run: pip install "pullback[tensorboard]"',
            )
        self.times: list[float] = []  # When each row was made.
        self._records: list[bytes] = []

    def before_fit(self, run: Any) -> None:
        super().before_fit(run)
        self._records = []
        self._try_to_write(run)

    def after_epoch(self, run: Any) -> None:
        self._note_times(run)
        super().after_epoch(run)

    def _note_times(self, run: Any) -> None:
        count = len(run.history)
        self.times = self.times[:count] + [time.time()] * (count - len(self.times))

    def _write(self, run: Any) -> None:
        self._note_times(run)
        done = len(self._records)
        self._records += map(_record, map(numbers_of, run.history[done:]), self.times[done:])
        data = b"".join(self._records)
        if run.folder.local_path is None:
            run.folder.write(_NAME, data)
            return
        # A running TensorBoard holds the file open, and would never see one that replaced it.
        path = run.folder.local_path / _NAME
        path.parent.mkdir(exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.write(data)
            file.truncate()


def _record(row: dict[str, float], wall_time: float) -> bytes:
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import RecordWriter

    event = Event(wall_time=wall_time, step=row["step"])
    for name in ["epoch", *chosen_names([row], None)]:
        event.summary.value.add(tag=name, simple_value=row[name])
    with tempfile.TemporaryDirectory() as folder:  # The writer takes only a path.
        writer = RecordWriter(path := os.path.join(folder, "record"))
        writer.write(event.SerializeToString())
        writer.close()
        return Path(path).read_bytes()
