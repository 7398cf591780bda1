"""Loading in threads, which cannot seed the generators that they share with the training loop.

So threads load only samples that draw from none of those, and every batch is watched for a draw.
"""

import collections
import contextlib
import itertools
from collections.abc import Generator, Iterator
from typing import Any

from pullback._base.errors import warn
from pullback._base.shared_generators import States
from pullback.data._errors import DataError
from pullback.data._jobs import Job, JobLoader
from pullback.data._workers.ahead import in_threads

# Yields batches, and returns whether threads may load the remaining jobs.
Phase = Generator[Any, None, bool]


def load_in_threads(
    loader: JobLoader, jobs: Iterator[Job], count: int, ahead: int, is_stream: bool
) -> Generator[Any]:
    """Load beside the loop while it draws nothing itself, then in turns with it, or else alone."""
    is_safe = True
    for job in itertools.islice(jobs, 1):
        batch, is_safe = loader.load_and_check(job)
        states = loader.states()
        yield batch
        # Reading a stream moves the generators too, as it has states of its own for them.
        if is_safe and not is_stream and not states.have_moved():
            yield from _beside_the_loop(loader, jobs, count, ahead)
    if is_safe and (yield from _in_turns(loader, jobs, count, ahead)):
        return
    warn(
        "This loader runs without its threads, because its samples draw from a generator that "
        "threads would share, such as `random` or `np.random`. Use processes, or pb.random."
    )
    yield from map(loader.load, jobs)


def _beside_the_loop(
    loader: JobLoader, jobs: Iterator[Job], count: int, ahead: int
) -> Generator[Any]:
    """Go on until a generator moves during a load, and then find out who drew from it."""
    started: collections.deque[Job] = collections.deque()
    moves: list[States] = []

    def watched(job: Job) -> Any:
        states = loader.states()
        try:
            return loader.load_unseeded(job)
        finally:
            if states.have_moved():
                moves.append(states)

    noted = (started.append(job) or job for job in jobs)  # type: ignore[func-returns-value]
    with contextlib.closing(in_threads(watched, noted, count, ahead)) as batches:
        for batch in batches:
            if moves:
                break
            started.popleft()
            yield batch
    again = [(job, *loader.load_and_check(job)) for job in started]
    for job, _, is_safe in again:
        if not is_safe:  # The loop may have seen the generator since, so it is too late to go on.
            raise DataError(
                f"The batch that begins with sample {job[0][0]} draws from a generator that "
                "threads share, such as `random` or `np.random`, so the run would not repeat.",
                hint="Draw from pb.random, or leave out threads=True.",
            )
    yield from (batch for _, batch, _ in again)


def _in_turns(loader: JobLoader, jobs: Iterator[Job], count: int, ahead: int) -> Phase:
    """Load while the loop waits, so that a draw is a sample's and can be undone."""
    while True:
        turn, failure = _until_failure(itertools.islice(jobs, ahead + 1))
        states = loader.states()
        batches, early = _until_failure(in_threads(loader.load_unseeded, iter(turn), count, ahead))
        if drew := states.have_moved():
            states.restore()
        yield from map(loader.load, turn) if drew else batches
        if failure := (None if drew else early) or failure:
            raise failure
        if drew or not turn:
            return not drew


def _until_failure(items: Iterator[Any]) -> tuple[list[Any], Exception | None]:
    """An exception waits its turn, as it would without threads."""
    taken = []
    try:
        for item in items:
            taken.append(item)
    except Exception as error:
        return taken, error
    return taken, None
