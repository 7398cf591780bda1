"""Sums of products over labelled axes, as matrix multiplications."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeAlias

from pullback._base.errors import ArgumentError, ArgumentTypeError, ShapeError
from pullback._graph import ops
from pullback._graph.ops.requirements import joint_size, listed
from pullback._graph.sizes import counted, same, span
from pullback._graph.traced_sizes import for_choice
from pullback._tensor.applying import apply
from pullback._tensor.arguments import as_axes, as_integer
from pullback._tensor.creation import promote
from pullback._tensor.following import followed
from pullback._tensor.reduction import sum as sum_of
from pullback._tensor.shape import moveaxis, permute_dims, reshape, squeeze
from pullback._tensor.tensor import Operand, Tensor

# A letter, or for an axis that an ellipsis covers, its place counted from the ellipsis's end.
Label: TypeAlias = str | int

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


class _Factor(NamedTuple):
    tensor: Tensor
    labels: Sequence[Label]


@followed
def einsum(subscripts: str, /, *operands: Operand) -> Tensor:
    """Multiply the operands, and sum over the letters that the output lacks: `"ij,jk->ik"`.

    A letter that repeats in one operand takes its diagonal, and `...` stands for any other axes.
    Axes of size 1 broadcast. Without `->`, the output is `...` and then the letters that occur
    once, in alphabetical order.

    Operands are contracted in pairs, each as one matrix product. The pair that adds least to memory
    goes first. This is a greedy choice, so nest two calls to force an order.
    """
    if not isinstance(subscripts, str):
        raise ArgumentTypeError(
            f"einsum takes a string such as 'ij,jk->ik' first, not a {type(subscripts).__name__}."
        )
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(operands):
        raise ArgumentError(f"{subscripts!r} names {len(terms)} operands, but got {len(operands)}.")
    factors = [
        _Factor(x, _labels_of(x, term)) for x, term in zip(promote(*operands), terms, strict=True)
    ]
    counts = Counter(label for factor in factors for label in factor.labels)
    if not arrow:
        once = [label for label in counts if isinstance(label, str) and counts[label] == 1]
        output = "..." + "".join(sorted(once))
    spare = sum(isinstance(label, int) for label in counts)
    return _contracted(factors, _output_labels(output, spare, counts))


@followed
def tensordot(
    x1: Operand, x2: Operand, /, *, axes: int | tuple[Sequence[int], Sequence[int]] = 2
) -> Tensor:
    """Sum the products over paired axes. The result has the rest of `x1`'s, then those of `x2`.

    `axes` lists the axes of each operand, or counts the last of `x1` and the first of `x2`.
    """
    left, right = promote(x1, x2)
    if not isinstance(axes, tuple | list):
        count = as_integer(axes, "axes", least=0)
        axes = range(-count, 0), range(count)
    if len(axes) != 2:
        raise ArgumentError(f"axes must be a count, or the axes of each of two operands: {axes}.")
    ours, theirs = as_axes(axes[0], left.shape), as_axes(axes[1], right.shape)
    if [left.shape[axis] for axis in ours] != [right.shape[axis] for axis in theirs]:
        raise ShapeError(
            f"Cannot pair axes {ours} of shape {left.shape} with {theirs} of {right.shape}."
        )
    partners = dict(zip(theirs, ours, strict=True))
    labels = [partners.get(axis, left.ndim + axis) for axis in range(right.ndim)]
    output = [label for label in (*range(left.ndim), *labels) if label not in ours]
    return _contracted([_Factor(left, range(left.ndim)), _Factor(right, labels)], output)


def _parts(term: str) -> tuple[str, str, str]:
    """Return the letters before the ellipsis, the ellipsis if any, and the letters after it."""
    if not (match := _TERM.fullmatch(term)):
        raise ArgumentError(f"An einsum term has letters and at most one '...', unlike {term!r}.")
    return match[1], match[2] or "", match[3]


def _labels_of(x: Tensor, term: str) -> list[Label]:
    before, ellipsis, after = _parts(term)
    spare = x.ndim - len(before + after)
    if spare < 0 or (spare and not ellipsis):
        raise ShapeError(f"The einsum term {term!r} does not fit shape {x.shape}.")
    return [*before, *range(-spare, 0), *after]


def _output_labels(term: str, spare: int, known: Collection[Label]) -> list[Label]:
    before, ellipsis, after = _parts(term)
    letters = before + after
    for letter in letters:
        if letter not in known:
            raise ArgumentError(f"The einsum output {term!r} has {letter!r}, but no operand does.")
        if letters.count(letter) > 1:
            raise ArgumentError(f"The einsum output {term!r} repeats {letter!r}.")
    if spare and not ellipsis:
        raise ArgumentError(
            f"The einsum output {term!r} has no '...' for the operands' other axes.",
            hint="To sum over them, name them with letters.",
        )
    return [*before, *range(-spare, 0), *after]


def _contracted(factors: list[_Factor], output: Sequence[Label]) -> Tensor:
    sizes = _sizes(factors)
    factors = [_with_distinct_labels(factor, sizes) for factor in factors]

    def needed_without(pair: Collection[int]) -> set[Label]:
        others = (factor.labels for place, factor in enumerate(factors) if place not in pair)
        return set(output).union(*others)

    def cost(pair: tuple[int, int]) -> tuple[int, int]:
        """First how much the pair's product adds to memory, and then its multiplications."""
        left, right = (factors[place] for place in pair)
        labels = {*left.labels, *right.labels}
        size = math.prod(sizes[label] for label in labels & needed_without(pair))
        products = math.prod(map(sizes.__getitem__, labels))
        return for_choice(size - left.tensor.size - right.tensor.size), for_choice(products)

    while len(factors) > 1:
        first, second = pair = min(itertools.combinations(range(len(factors)), 2), key=cost)
        factors[first] = _product(factors[first], factors[second], needed_without(pair), sizes)
        del factors[second]
    return _arranged(factors[0], output)


def _sizes(factors: Sequence[_Factor]) -> dict[Label, int]:
    sizes: dict[Label, int] = {}
    for x, labels in factors:
        own = dict(zip(labels, x.shape, strict=True))
        for label, size in zip(labels, x.shape, strict=True):
            if size != own[label] or (joint := joint_size([sizes.get(label, 1), size])) is None:
                raise ShapeError(
                    f"The einsum axis {label if isinstance(label, str) else '...'!r} has different "
                    f"sizes in {listed([factor.tensor.shape for factor in factors])}."
                )
            sizes[label] = joint
    return sizes


def _with_distinct_labels(factor: _Factor, sizes: dict[Label, int]) -> _Factor:
    """Drop the axes that broadcast, and take the diagonal of those that share a label."""
    x, labels = factor
    dropped = [
        axis
        for axis, (size, label) in enumerate(zip(x.shape, labels, strict=True))
        if not same(size, sizes[label]) and (same(size, 1) or size != sizes[label])
    ]
    x, labels = squeeze(x, dropped), [n for axis, n in enumerate(labels) if axis not in dropped]
    for label, count in Counter(labels).items():
        if count > 1:
            axes = [axis for axis, other in enumerate(labels) if other == label]
            x, size = moveaxis(x, axes, range(count)), sizes[label]
            step = sum(size**power for power in range(count))
            x = reshape(x, (size**count, *x.shape[count:]))
            x = apply(ops.slice, x, ranges=(counted(0, size, step), *map(span, x.shape[1:])))
            labels = [label, *(other for other in labels if other != label)]
    return _Factor(x, labels)


def _product(left: _Factor, right: _Factor, needed: set[Label], sizes: dict[Label, int]) -> _Factor:
    shared = [label for label in left.labels if label in right.labels]
    batch = [label for label in shared if label in needed]
    inner = [label for label in shared if label not in needed]
    rows, columns = (
        [label for label in factor.labels if label in needed and label not in shared]
        for factor in (left, right)
    )

    def matrices(factor: _Factor, *groups: list[Label]) -> Tensor:
        shape = [math.prod(sizes[label] for label in group) for group in groups]
        x = _arranged(factor, [*batch, *itertools.chain(*groups)])
        return reshape(x, [*x.shape[: len(batch)], *shape])

    x, y = matrices(left, rows, inner), matrices(right, inner, columns)
    product = apply(ops.matmul, x, y) if inner else x * y
    labels = batch + rows + columns
    return _Factor(reshape(product, [sizes[label] for label in labels]), labels)


def _arranged(factor: _Factor, wanted: Sequence[Label]) -> Tensor:
    """Sum over the labels that are not wanted, and put the others in order."""
    x, labels = factor
    if axes := [axis for axis, label in enumerate(labels) if label not in wanted]:
        x = sum_of(x, axis=axes, dtype=x.dtype)
    kept = [label for label in labels if label in wanted]
    return permute_dims(x, [kept.index(label) for label in wanted])
