"""Recognising a launcher's restart, which must not repeat the fresh start of `resume=False`."""

import collections
import os

# For each launcher, the variables that have the job's name and how often it has restarted.
_LAUNCHERS = (
    ("PULLBACK_JOB", "PULLBACK_RESTARTS"),
    ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
    ("SLURM_JOB_ID", "SLURM_RESTART_COUNT"),
)

_starts: collections.Counter[str] = collections.Counter()


def marks_of_a_new_start(url: str) -> tuple[list[str], set[str]]:
    """Return what to mark this start with, and the marks with which an earlier try has made it."""
    _starts[url] += 1  # A script may start several runs in one folder.
    jobs = [(name, count) for name, count in _LAUNCHERS if name in os.environ]
    marks = [f"{name}={'_'.join(os.environ[name].split())}/{_starts[url]}" for name, _ in jobs]
    counts = (os.environ.get(count, "0") for _, count in jobs)
    return marks, {mark for mark, count in zip(marks, counts, strict=True) if count != "0"}
