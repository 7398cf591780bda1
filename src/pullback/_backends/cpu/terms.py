"""Terms: values that have not been stored, as formulas for one element."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from pullback._backends.cpu.layout import Layout
from pullback._graph import ops
from pullback._graph.node import Op
from pullback._graph.sizes import typical
from pullback._graph.types import Dtype


class Storage:
    """Memory for some elements. Where it lies is decided last."""

    def __init__(self, size: int, dtype: Dtype) -> None:
        self.size, self.dtype = size, dtype
        self.shares: Storage | None = None

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def typical_bytes(self) -> int:
        return typical(self.size) * self.dtype.itemsize

    @property
    def home(self) -> Storage:
        """The storage whose memory this one uses."""
        storage = self
        while storage.shares:
            storage = storage.shares
        return storage

    def whole(self) -> Term:
        return self.seen_through(Layout.contiguous(self.size))

    def seen_through(self, layout: Layout) -> Term:
        return Term.of(ops.parameter, self.dtype, storage=self, layout=layout)


class Cursor(Storage):
    """Memory that a loop points at anew for each iteration."""


class Term:
    """An elementwise op on other terms, or one of these:

    - `parameter` loads from `storage` through `layout`, and a `detail` sets it apart from its like;
    - `gather` does so too, from the row that its input names, where `detail` is the rows' digit;
    - `iota` is the position that `layout` gives;
    - `constant` is the number whose bits are `detail`: bytes, or an integer that varies.

    Equal terms are one object.
    """

    op: Op
    dtype: Dtype
    inputs: tuple[Term, ...]
    storage: Storage | None
    layout: Layout | None
    detail: Any
    below: tuple[Term, ...]

    _known: ClassVar[weakref.WeakValueDictionary[Any, Term]] = weakref.WeakValueDictionary()

    @staticmethod
    def of(
        op: Op,
        dtype: Dtype,
        inputs: tuple[Term, ...] = (),
        storage: Storage | None = None,
        layout: Layout | None = None,
        detail: Any = None,
    ) -> Term:
        key = op, dtype, inputs, storage, layout, detail
        if (term := Term._known.get(key)) is None:
            term = Term()
            term.op, term.dtype, term.inputs, term.storage, term.layout, term.detail = key
            term.below = tuple(members(inputs))
            Term._known[key] = term
        return term

    @property
    def is_load(self) -> bool:
        return self.op is ops.parameter

    @property
    def place(self) -> tuple[Storage, Layout]:
        assert self.storage and self.layout
        return self.storage, self.layout

    def rebuilt(
        self, relocate: Callable[[Layout], Layout], replacements: dict[Term, Term] | None = None
    ) -> Term:
        """Return this term with each layout changed, and some of its members replaced."""
        new = dict(replacements or {})
        for term in members([self]):
            if term not in new:
                inputs = tuple(new[each] for each in term.inputs)
                layout = term.layout and relocate(term.layout)
                new[term] = Term.of(term.op, term.dtype, inputs, term.storage, layout, term.detail)
        return new[self]


def members(terms: Iterable[Term]) -> list[Term]:
    """Return the terms and all that they are made of, each after its inputs."""
    return list(dict.fromkeys(member for term in terms for member in (*term.below, term)))


def layouts(terms: Iterable[Term]) -> list[Layout]:
    return list(dict.fromkeys(term.layout for term in members(terms) if term.layout))


def storages(terms: Iterable[Term]) -> list[Storage]:
    return list(dict.fromkeys(term.storage for term in members(terms) if term.storage))
