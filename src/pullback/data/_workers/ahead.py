"""Running jobs ahead of their use, in threads or processes, with results in order."""

import collections
import itertools
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pullback._base.system import processes
from pullback.data._jobs import Job, JobLoader
from pullback.data._workers.outcomes import Work

# Starts a job, and returns the function that waits for its result.
Submit = Callable[[Any], Callable[[], Any]]


def in_threads(work: Work, jobs: Iterator[Any], count: int, ahead: int) -> Generator[Any]:
    pool = ThreadPoolExecutor(count, thread_name_prefix="pullback-loader")
    try:
        yield from _in_order(lambda job: pool.submit(work, job).result, jobs, ahead)
    finally:
        # The garbage collector may end up here in one of the pool's own threads.
        inside = threading.current_thread().name.startswith("pullback-loader")
        pool.shutdown(wait=not inside, cancel_futures=True)


def in_processes(
    loader: JobLoader, jobs: Iterator[Job], count: int, ahead: int, owner: Any
) -> Generator[Any]:
    """What spawned workers can use again in the next epoch is kept for as long as `owner` lives."""
    started: Any
    if processes.FORK_IS_SAFE:
        from pullback.data._workers.forked import forked_workers

        started = forked_workers(loader.load, count)
    else:
        from pullback.data._workers.spawned import spawned_workers

        started = spawned_workers(loader, count, owner)
    with started as workers:
        turns = itertools.cycle(workers)
        yield from _in_order(lambda job: next(turns).submit(job), jobs, ahead)


def _in_order(submit: Submit, jobs: Iterator[Any], ahead: int) -> Iterator[Any]:
    waiting: collections.deque[Callable[[], Any]] = collections.deque()
    failure = None
    while True:
        try:
            for job in itertools.islice(jobs, ahead + 1 - len(waiting)):
                waiting.append(submit(job))
        except Exception as error:  # It waits its turn, as it would without workers.
            failure, jobs = error, iter(())
        if not waiting:
            break
        yield waiting.popleft()()
    if failure:
        raise failure
