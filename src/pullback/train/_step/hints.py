"""What a learner knows of its loss and its data, which one batch does not show.

No replay is guarded by these. They say how to read a step, and that holds for a whole run.
"""

import dataclasses
from collections.abc import Collection
from types import CodeType, FunctionType
from typing import Any

from pullback._base.thread_state import ThreadState
from pullback.distributed._shards import batch
from pullback.train import _dependencies
from pullback.train._batches import length_of, samples_in

# Their functions stack samples along a new first axis.
_STACKING = "pullback.data._collate", "torch.utils.data._utils.collate"


@dataclasses.dataclass
class Hints:
    batch_axis: int | None = None  # As the user has stated it.
    shown_axis: int | None = None  # As the size of an earlier batch has shown it.
    # What the loss and the metrics can reach before any batch, and so is no count of one.
    variables: set[tuple[CodeType, str]] = dataclasses.field(default_factory=set)
    numbers: set[float] = dataclasses.field(default_factory=set)
    numbers_by_name: dict[str, float] = dataclasses.field(default_factory=dict)
    # Of the pass under way.
    position: Any = None
    batch_size: int | None = None
    last_size: int | None = None
    full_sizes: Collection[int | None] = ()  # Of its batches and of those for training.
    accumulates: bool = False
    is_stacked: bool = False
    is_split: bool = False  # Whether a rank gets only a part of each batch.

    @classmethod
    def of(cls, functions: Any, batch_axis: int | None) -> "Hints":
        flat, hints = _dependencies.flatten(functions, _dependencies.DEPENDENCIES), cls(batch_axis)
        for value, owner, key in zip(flat.values, flat.owners, flat.keys, strict=True):
            if type(value) is FunctionType and _dependencies.is_users(value.__module__):
                for code in _dependencies.nested_code(value.__code__):
                    hints.numbers.update(x for x in code.co_consts if type(x) in (int, float))
            elif type(value) in (int, float):
                hints.numbers.add(value)
                hints.numbers_by_name[key] = value
            if type(function := flat.values[owner]) is FunctionType:
                codes = _dependencies.nested_code(function.__code__)
                hints.variables.update((x, key) for x in codes if key in x.co_freevars)
                hints.variables.add((function.__code__, key))
        return hints

    def begin_pass(self, source: Any, run: Any) -> None:
        """Ask a `Loader`, or PyTorch's `DataLoader`, how it makes batches."""
        size = getattr(source, "batch_size", None)
        self.position, self.is_split = run._position, run._strategy.splits(source)
        self.full_sizes = {_full_size(source), _full_size(run.train)} - {None}
        self.accumulates, self.shown_axis = run.accumulate > 1, None
        self.batch_size = size if type(size) is int else None
        collate = getattr(source, "collate", getattr(source, "collate_fn", False))
        module = getattr(getattr(collate, "func", collate), "__module__", None)
        self.is_stacked = bool(self.batch_size) and (collate is None or module in _STACKING)
        samples = getattr(source, "_source", getattr(source, "dataset", None))
        count = length_of(samples) if self.batch_size else None
        self.last_size = None
        if self.batch_size and count is not None:
            rest = (count - getattr(source, "_skipped", 0)) % self.batch_size
            is_whole = not rest or getattr(source, "drop_last", False)
            self.last_size = self.batch_size if is_whole else rest

    def possible_sizes(self) -> Collection[int] | None:
        """Return how many samples the source may have given this rank, if it says."""
        if self.batch_size is None:
            return None
        if (size := self._whole_size()) is None:
            return range(1, self.batch_size + 1)
        return max(size // (ranks := self.ranks()), 1), -(-size // ranks)

    def ranks(self) -> int:
        """Return how many ranks have a part of this batch."""
        return min(batch.parts, self._whole_size() or batch.parts) if self.is_split else 1

    def _whole_size(self) -> int | None:
        count = self.position.batch_count
        may_be_last = count is None or self.position.batch + 1 == count
        return self.last_size if may_be_last else self.batch_size

    @property
    def joins_gradients(self) -> bool:
        """Whether an update is made from several batches, or from several ranks' parts of one."""
        if self.position is None or not self.position.training:
            return False
        return batch.parts > 1 or (self.accumulates and self.position.batch_count != 1)


def _full_size(source: Any) -> int | None:
    """Return the size of a loader's whole batches, or of the first in a list."""
    if isinstance(source, list | tuple):
        return samples_in(source[0]) if source else None
    return size if type(size := getattr(source, "batch_size", None)) is int else None


class _Current(ThreadState):
    hints = Hints()


learner = _Current()
