"""Cutting one step into equal chunks of its outermost loop, such as the samples of a batch."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pullback._backends.cpu.layout import Digit, Layout
from pullback._backends.cpu.nests import FusedLoop
from pullback._backends.cpu.target import Target
from pullback._backends.cpu.terms import Storage, Term, members
from pullback._backends.cpu.tiles import Axis, Contraction, best_tile
from pullback._graph import ops
from pullback._graph.sizes import common_factor


class Access(NamedTuple):
    """How a step's chunks use a storage. Each is `stride` elements on from the one before."""

    storage: Storage
    stride: int
    is_own: bool  # Whether each keeps to a part that no other chunk has.


class Split(NamedTuple):
    """One way to cut a step. For a product, `axis` counts through the batch axes and the rows."""

    accesses: list[Access]
    axis: int = 0


def splits(step: FusedLoop | Contraction, count: int) -> Iterator[Split]:
    if isinstance(step, FusedLoop):
        yield from _loop_splits(step, count)
        return
    axes = [*step.batch, *step.rows, *step.summed]
    for number, axis in enumerate(axes[: len(step.batch) + 1]):
        if common_factor(axis.size) % count == 0:
            within = [*axes[:number], axis._replace(size=axis.size // count), *axes[number + 1 :]]
            accesses = []
            for operand, term in enumerate(step.terms, 1):
                digits = [Digit(each.size, each[operand]) for each in within + step.across]
                stride = axis[operand] * (axis.size // count)
                accesses.append(_access(term, stride, digits, count))
            yield Split(accesses, number)


def _loop_splits(loop: FusedLoop, count: int) -> Iterator[Split]:
    if common_factor(loop.size) % count or (
        loop.serial and (_cut(loop.serial, loop.size, count) or (1,))[0]
    ):
        return
    accesses = []
    for term in members(loop.terms):
        if term.layout:
            if (cut := _cut(term.layout, loop.size, count)) is None or (
                cut[0] and not term.storage
            ):
                return
            if term.storage:
                rows = [term.detail] if term.op is ops.gather else []
                accesses.append(_access(term, cut[0], [*cut[1], *rows], count))
    yield Split(accesses)


def _cut(layout: Layout, size: int, count: int) -> tuple[int, list[Digit]] | None:
    """Return the stride from chunk to chunk, and the digits within one."""
    if not layout.digits or common_factor(layout.digits[0].size) % count:
        return None
    (first, stride), *rest = layout.digits
    return first // count * stride, [Digit(first // count, stride), *rest]


def _access(term: Term, stride: int, digits: Sequence[Digit], count: int) -> Access:
    """A chunk's own part of a storage of `(any, count, stride)` elements is `[:, chunk, :]`."""
    (storage, layout), period = term.place, stride * count
    if not stride or stride < 0 or storage.size % period:
        return Access(storage, stride, False)
    within = [(size - 1, step) for size, step in digits if step % period]
    lowest = layout.offset % period + sum(last * step for last, step in within if step < 0)
    reach = sum(last * abs(step) for last, step in within)
    return Access(storage, stride, 0 <= lowest < stride - reach)


def one_chunk_of(storage: Storage, stride: int, count: int) -> Storage:
    rows = storage.size // (stride * count)
    return Storage((rows - 1) * _apart(stride) + stride, storage.dtype)


def _apart(stride: int) -> int:
    """Rows that are a power of two apart would all compete for one set of the cache."""
    return stride + 16 * (stride % 32 == 0)


def first_chunk(
    step: FusedLoop | Contraction,
    count: int,
    split: Split,
    small: Mapping[Storage, Storage],
    target: Target,
) -> FusedLoop | Contraction:
    """Return the step for one chunk. Storages in `small` give way to ones that hold only that."""
    periods = {x.storage: x.stride * count for x in split.accesses if x.storage in small}

    def packed(storage: Storage | None, stride: int) -> int:
        if storage not in periods or stride % periods[storage]:
            return stride
        return stride // periods[storage] * _apart(periods[storage] // count)

    def shrunk(layout: Layout, storage: Storage | None, is_cut: bool = True) -> Layout:
        digits = list(layout.digits)
        if is_cut:
            digits[0] = Digit(digits[0].size // count, digits[0].stride)
        within = layout.offset % periods[storage] if storage in periods else layout.offset
        offset = packed(storage, layout.offset - within) + within
        return Layout.of([Digit(size, packed(storage, stride)) for size, stride in digits], offset)

    def moved(term: Term, inputs: tuple[Term, ...], is_cut: bool = True) -> Term:
        layout = term.layout and shrunk(term.layout, term.storage, is_cut)
        storage = term.storage and small.get(term.storage, term.storage)
        detail = term.detail
        if term.op is ops.gather:
            detail = Digit(detail.size, packed(term.storage, detail.stride))
        return Term.of(term.op, term.dtype, inputs, storage, layout, detail)

    if isinstance(step, FusedLoop):
        new: dict[Term, Term] = {}
        for term in members(step.terms):
            new[term] = moved(term, tuple(new[each] for each in term.inputs))
        return dataclasses.replace(
            step,
            size=step.size // count,
            stores={new[place]: new[term] for place, term in step.stores.items()},
            serial=step.serial and shrunk(step.serial, None),
            totals=frozenset(new[place] for place in step.totals if place in new),
        )
    axes = [
        Axis(
            axis.size // count if number == split.axis else axis.size,
            *(packed(x.storage, stride) for x, stride in zip(step.terms, axis[1:], strict=True)),
        )
        for number, axis in enumerate([*step.batch, *step.rows, *step.summed])
    ]
    rows = axes[len(step.batch) : len(step.batch) + len(step.rows)]
    left, right, out = (moved(term, (), is_cut=False) for term in step.terms)
    return dataclasses.replace(
        step, left=left, right=right, out=out,
        batch=axes[: len(step.batch)], rows=rows, summed=axes[len(step.batch) + len(rows) :],
        panel_stride=packed(step.right.storage, step.panel_stride),
        tile=best_tile(tuple(rows), step.columns, step.out.dtype, target, step.tile.vectors),
        threads=1,
    )  # fmt: skip
