"""Counts of the work done so far."""

import dataclasses


@dataclasses.dataclass
class Counters:
    """How often functions were traced, and programs compiled, run natively or interpreted."""

    traces: int = 0
    compilations: int = 0
    compiled_runs: int = 0
    interpreted_runs: int = 0


totals = Counters()


def counters() -> Counters:
    """Return this process's `traces`, `compilations`, `compiled_runs` and `interpreted_runs`."""
    return dataclasses.replace(totals)
