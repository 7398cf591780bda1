"""Which snapshots are kept. A file may belong to several series, and goes when none has it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from pullback.train._resume.store import WHOLE, name_of, numbered

_MOST_STALE = 16


@dataclasses.dataclass
class Retention:
    """A whole snapshot stores this, so a resumed run goes on pruning as the unbroken one does."""

    series: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    ends: list[str] = dataclasses.field(default_factory=list)  # Those that fits have ended with.
    permanent: list[str] = dataclasses.field(default_factory=list)  # Of those, what never goes.
    numbers: dict[str, int] = dataclasses.field(default_factory=dict)  # The last, by prefix.
    stale: list[str] = dataclasses.field(default_factory=list)  # A crash may have left these.
    # Written after the snapshot that the run went back to. Each stays until it has a successor.
    abandoned: list[str] = dataclasses.field(default_factory=list)

    @staticmethod
    def of(content: Mapping[str, Any], names: list[str], series: Mapping[str, str]) -> "Retention":
        """`series` has one for each prefix, to adopt the files of version 1, which has no list."""
        if "retention" in content:
            stored = content["retention"]
            return Retention(**{name: x.copy() for name, x in stored.items()})
        retention = Retention()
        for prefix in set(map(_prefix_of, names)):
            if files := numbered(names, prefix):
                retention.numbers[prefix] = files[-1][0]
                if prefix in series:
                    retention.series[series[prefix]] = [name for _, name in files]
        return retention

    def leftovers(self, names: list[str]) -> list[str]:
        """Return the files that a killed run did not get to remove, and number on from the rest."""
        self.numbers[WHOLE] = max([0, *(number for number, _ in numbered(names, WHOLE))])
        self.abandoned = [
            name
            for prefix in {_prefix_of(name) for name in names}
            for number, name in numbered(names, prefix)
            if number > self.numbers.get(prefix, 0)
        ]
        stale, self.stale = self.stale, []
        return [name for name in stale if name in names]

    def next_name(self, prefix: str, step: int) -> str:
        self.numbers[prefix] = self.numbers.get(prefix, 0) + 1
        return name_of(prefix, self.numbers[prefix], step)

    def add(
        self, name: str, keeps: Mapping[str, int | None], ends: list[str] | None = None
    ) -> list[str]:
        """Give a new file to some series, and return the files that are no longer kept."""
        before = self._kept() | {x for x in self.abandoned if _prefix_of(x) == _prefix_of(name)}
        self.abandoned = [each for each in self.abandoned if each not in before]
        for key, keep in keeps.items():
            if keep is not None:
                self.series[key] = [*self.series.get(key, ()), name][-keep:]
        self.ends = self.ends if ends is None else ends
        permanent = self.permanent + [name] * (None in keeps.values())
        kept = self._kept()
        self.permanent = [each for each in permanent if each in kept]
        stale = sorted(before - kept - set(permanent))
        self.stale = [each for each in self.stale[-_MOST_STALE:] if each != name] + stale
        return stale

    def _kept(self) -> set[str]:
        return set(self.ends).union(*self.series.values())


def _prefix_of(name: str) -> str:
    return name.rsplit("-", 3)[0]
