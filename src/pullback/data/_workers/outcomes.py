"""How a worker process reports a batch or an exception, and how its death is reported."""

import sys
import traceback
from collections.abc import Callable
from typing import Any

from pullback._base.system import processes
from pullback.data._errors import DataError, WorkerError

Work = Callable[[Any], Any]
Dumps = Callable[[Any], bytes]
Loads = Callable[[bytes], Any]


class WorkerTraceback(Exception):
    """The traceback of an exception in a worker process, which pickling would lose."""


def limit_threads() -> None:
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # Workers share the cores, and its pool hangs after a fork.


def outcome_of(work: Work, job: bytes, dumps: Dumps, loads: Loads) -> bytes:
    try:
        return pickled((work(job), ""), dumps, "a batch from a worker process")
    except Exception as error:
        report = traceback.format_exc()
        try:
            loads(message := dumps((error, report)))
        except Exception:
            stand_in = WorkerError(f"A loader's worker raised {type(error).__name__}: {error}")
            return dumps((stand_in, report))
        return message


def result_of(outcome: bytes, loads: Loads) -> Any:
    result, report = loads(outcome)
    if report:
        raise result from WorkerTraceback(f"\n{report}")
    return result


def pickled_job(job: Any, dumps: Dumps) -> bytes:
    return pickled(job, dumps, "the stream's items to a worker process")


def pickled(value: Any, dumps: Dumps, what: str) -> bytes:
    try:
        return dumps(value)
    except Exception as error:  # A `__reduce__` may raise anything.
        raise DataError(f"Cannot send {what}: {error}.", hint="Use threads=True.") from error


def death(process: int | None, code: int) -> WorkerError:
    cause = processes.cause_of_death(code)
    return WorkerError(
        f"A loader's worker (process {process}) died with {cause}.",
        hint="The system kills a process when memory runs out. To debug, use workers=0.",
    )
