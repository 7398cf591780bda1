"""The logs as TensorBoard's events."""

import dataclasses
import importlib.util
import io
import itertools
import math
import struct
import time
from typing import Any

from pullback._base.errors import MissingExtraError
from pullback._base.extras import install_command
from pullback.train._reporters.history import LONGEST_LAG, HistoryFile
from pullback.train._reporters.log import step_log
from pullback.train._reporters.scalars import ReadPosition, Scalars

_NAME = "tensorboard/events.out.tfevents.pullback"
_HEAD, _TAIL = 12, 4  # A record is a length and an event, each followed by its checksum.
_RECORDS_AT_A_TIME = 2**16


class TensorBoard(HistoryFile):
    """Write the rows of the logs, against their steps, to `tensorboard/` in the run folder."""

    def __init__(self) -> None:
        if importlib.util.find_spec("tensorboardX") is None:
            raise MissingExtraError(
                "TensorBoard events need the package tensorboardX.",
                hint=f"Run: {install_command('tensorboard')}",
            )
        # A folder, and the file's size.
        self._written: tuple[Any, ReadPosition, int] = None, ReadPosition(), 0

    def before_fit(self, run: Any) -> None:
        super().before_fit(run)
        if run.folder is None:
            return
        # An append costs by its rows, so putting it off would gain nothing.
        self._longest_pause = LONGEST_LAG if run.folder.local_path else math.inf
        log = step_log(run)
        last = run.step if log is None or log.last_step is None else log.last_step
        self._start = ReadPosition(len(run.history), last)
        folder, cursor, _ = self._written
        if folder is not run.folder or cursor.epoch > self._start.epoch or cursor.step > last:
            self._written = None, ReadPosition(), 0
        self._try_to_write(run)

    def _write(self, run: Any) -> None:
        if self._written[0] is None:
            cursor, size = _kept(run.folder.read(_NAME) or b"", self._start)
            run.folder.write_from(_NAME, size, b"")
            self._written = run.folder, cursor, size
        _, cursor, size = self._written
        unread = cursor.unread(run)
        while rows := list(itertools.islice(unread, _RECORDS_AT_A_TIME)):
            run.folder.write_from(_NAME, size, data := b"".join(map(_record, rows)))
            cursor, size = dataclasses.replace(cursor), size + len(data)
            for row in rows:
                cursor.advance(*row)
            self._written = run.folder, cursor, size


def _record(row: Scalars) -> bytes:
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    event = Event(wall_time=time.time(), step=row[0])
    for name, value in row[1].items():
        event.summary.value.add(tag=name, simple_value=value)
    data: bytes = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    return b"".join(x + struct.pack("<I", masked_crc32c(x)) for x in (length, data))


def _kept(data: bytes, end: ReadPosition) -> tuple[ReadPosition, int]:
    """Return how far a file goes without what a killed run wrote after `end`, and its size then."""
    from google.protobuf.message import DecodeError
    from tensorboardX.proto.event_pb2 import Event

    file, cursor, size = io.BytesIO(data), ReadPosition(), 0
    while len(head := file.read(_HEAD)) == _HEAD:
        length = int.from_bytes(head[:8], "little")
        if not 0 < length <= len(data) - size - _HEAD - _TAIL:
            break
        try:
            event = Event.FromString(file.read(length + _TAIL)[:length])
        except DecodeError:
            break
        epochs = {x.tag: x.simple_value for x in event.summary.value[:1] if x.tag == "epoch"}
        if epochs["epoch"] > end.epoch if epochs else event.step > end.step:
            break
        cursor.advance(event.step, epochs)
        size = file.tell()
    return cursor, size
