"""Which outputs a loss has masked or cut off, so that metrics leave them out too.

A walk back from the loss gives each element of each value the highest use that any path makes of
it. A mask is a factor, a condition or a selection that does not depend on the outputs. A cut is a
slice such as `x[i, :length]`, but not an index such as `x[:, 0]`, which picks one of several heads.
"""

import functools
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import numpy as np

from pullback._graph import ops
from pullback._graph.sizes import span
from pullback._graph.types import Shape, boolean, int32, is_float
from pullback._tensor.applying import apply
from pullback._tensor.creation import astype, constant
from pullback._tensor.elementwise import maximum, minimum, where
from pullback._tensor.shape import broadcast_to, expand_dims, permute_dims
from pullback._tensor.tensor import Operand, Tensor
from pullback.nn._targets import CLASS_NUMBERS
from pullback.train._step.dependence import Dependence, current
from pullback.train._step.kinds import REARRANGING, REDUCTIONS, Kind
from pullback.train._step.values import Value

_UNUSED, _CUT, _MASKED, _USED = range(4)
# What a value depends on. `cross_entropy` has its own ways to mask what comes from its labels.
_OUTPUTS, _TARGETS, _LABELS = 1, 2, 4
_PRODUCTS = ops.multiply, ops.chain
_ADDING = ops.add, ops.subtract, ops.negative, ops.identity, ops.convert

Use: TypeAlias = Tensor | None  # None if every element is used.


def masked_by_loss(outputs: Operand, by_rows: bool = False) -> Tensor | None:
    """Return which of these outputs are padding, or which rows of their last axis are."""
    if not isinstance(outputs, Tensor) or (dependence := current()) is None:
        return None
    if dependence.uses is None:
        dependence.uses = _Walk(dependence).uses()
    if (
        not dependence.uses
        or (use := _use_of(dependence.value_of(outputs).opened(), dependence)) is None
    ):
        return None
    use, cut = use.max(-1) if by_rows else use, constant(_CUT, int32)
    # A metric of nothing but what was cut off is meant for that part.
    is_padding = (use == constant(_MASKED, int32)) | ((use == cut) & (use > cut).any())
    dependence.add_mask(is_padding, outputs)
    return is_padding


def _use_of(x: Value, step: Dependence) -> Use:
    """Follow what a metric has done to the outputs, such as a slice or a softmax."""
    if x in step.uses:
        found: Tensor = step.uses[x]
        return found
    if x.node.op in REARRANGING and x.inputs:
        use = _use_of(x.inputs[0].opened(), step)
        return use if use is None else apply(x.node.op, use, **dict(x.node.attributes))
    alike = [each for each in x.inputs if each.kind and each.node.shape == x.node.shape]
    is_new = x.scope is not step or x.node.serial > step.outputs_made_at
    return _use_of(alike[0].opened(), step) if alike and is_new else None


class _Walk:
    def __init__(self, step: Dependence) -> None:
        self._step = step
        outputs = [Value(x, step) for x in step.outputs if is_float(x.dtype)]
        self._outputs = {x.opened() for x in outputs}
        self._depends = dict.fromkeys(self._outputs, _OUTPUTS)
        self._inputs: dict[Value, list[Value]] = {}  # Each value comes after its inputs.

    def uses(self) -> dict[Value, Tensor]:
        """Return the use of each of the outputs that a mask reaches."""
        if self._step.loss is None:
            return {}
        self._visit(loss := Value(self._step.loss, self._step).opened())
        masks = {x: self._mask_of(x) for x in self._inputs if self._depends[x] & _OUTPUTS}
        cuts = self._cuts([x for x in masks if x.node.op is ops.slice])
        if not any(masks.values()) and not cuts:
            return {}
        uses: dict[Value, Use] = {loss: None}
        terms = {loss}
        for x, inputs in reversed(self._inputs.items()):
            if x not in uses:
                continue
            is_scaled = x.node.op in (ops.multiply, ops.divide) and not all(y.kind for y in inputs)
            is_a_sum = x in terms and x.kind is Kind.POOLED and (is_scaled or x.node.op in _ADDING)
            terms.update(inputs if is_a_sum else ())
            for position, each in enumerate(inputs):
                # A term without targets, such as a penalty on the outputs, says nothing of padding.
                if self._depends[each] & _OUTPUTS and (
                    self._depends[each] & _TARGETS or not is_a_sum
                ):
                    use = _passed(x, uses[x], position, masks[x], cuts.get(x, ()))
                    old = uses.setdefault(each, use)
                    if old is not use:
                        uses[each] = None if old is None or use is None else maximum(old, use)
        return {x: use for x in self._outputs if (use := uses.get(x)) is not None}

    def _visit(self, root: Value) -> None:
        waiting, step = [root], self._step
        while waiting:
            if (x := waiting[-1]) in self._depends:
                waiting.pop()
            elif x.scope is step and (x.node.serial < step.outputs_made_at or not x.inputs):
                sources = x.sources(depth=4)
                self._depends[x] = _TARGETS * any(str(y).startswith("targets") for y in sources)
            else:
                inputs = [each.opened() for each in x.inputs]
                if new := [each for each in inputs if each not in self._depends]:
                    waiting += new
                    continue
                own = _LABELS * (x.scope.meaning == CLASS_NUMBERS)
                self._depends[x] = functools.reduce(
                    int.__or__, map(self._depends.__getitem__, inputs), own
                )
                self._inputs[x] = inputs

    def _cuts(self, slices: list[Value]) -> dict[Value, list[int]]:
        """Return the axes that each slice cuts, unless they all just take each sample in turn."""
        # An index is a slice of one, and then a reshape without that axis.
        dropped = {
            inputs[0]: len(inputs[0].node.shape) - len(x.node.shape)
            for x, inputs in self._inputs.items()
            if x.node.op is ops.reshape and x.node.source[:2] == inputs[0].node.source[:2]
        }
        cuts, picked, has_a_range = {}, set(), False
        unused = [x.node for x in self._step.unused()] if slices else []
        made = [x for x in unused if self._step.start < x.serial < self._step.loss_ends_at]
        has_read_a_length = any(x.dtype.kind in "iu" for x in made)
        for x in slices:
            whole = self._inputs[x][0]
            if whole.kind < Kind.ONE_SAMPLE:
                continue
            old, new, is_one = whole.node.shape, x.node.shape, x.kind is Kind.ONE_SAMPLE
            own = whole.spread.axis if whole.kind > Kind.ONE_SAMPLE else None
            narrowed = [n for n in range(len(old)) if old[n] != new[n]]
            ones = [n for n in range(len(old)) if new[n] == 1 and (n in narrowed or n == own)]
            indexed = sorted(ones, key=lambda n: (n != own, -n))[: max(dropped.get(x, 0), 0)]
            # Part of the last axis is some of the features, unless the data says where it ends.
            has_features = not is_one and len(old) - 1 != own and not has_read_a_length
            ranges = [n for n in narrowed if n not in indexed and (n < len(old) - has_features)]
            cuts[x] = sorted({*ranges, *(n for n in narrowed if n == own)})
            has_a_range |= any(n != own or not is_one for n in ranges)
            if is_one:
                picked.add(x.spread.sample)
        skips_a_sample = bool(picked) and len(picked) < (self._step.target_rows or 0)
        return cuts if has_a_range or skips_a_sample else {}

    def _mask_of(self, x: Value) -> Value | None:
        op, inputs = x.node.op, self._inputs[x]
        if op is ops.gather:
            return inputs[1] if not inputs[1].kind and self._is_selection(inputs[1]) else None
        if op not in (*_PRODUCTS, ops.where):
            return None
        masked = [each for each in inputs[op is ops.where :] if self._depends[each] & _OUTPUTS]
        mask = next(filter(self._is_mask, inputs[:1] if op is ops.where else inputs), None)
        if mask is None or len(masked) != 1:
            return None
        # In `targets * outputs`, as in a Dice loss, a zero is a target like any other.
        is_a_target = self._depends[mask] & _TARGETS and not self._depends[masked[0]] & _TARGETS
        return mask if not is_a_target or self._masks_the_targets(mask) else None

    def _masks_the_targets(self, mask: Value) -> bool:
        """Whether the loss has `targets * mask` too."""
        key = mask.key()
        return any(
            sorted(each.key() == key for each in inputs) == [False, True]
            for x, inputs in self._inputs.items()
            if x.node.op is ops.multiply and all(self._depends[y] == _TARGETS for y in inputs)
        )

    def _is_mask(self, x: Value) -> bool:
        if not x.node.shape or self._depends[x] & (_OUTPUTS | _LABELS):
            return False
        while not x.kind and x.inputs and (x.node.op.moves or x.node.op is ops.convert):
            x = x.inputs[0].opened()
        # One that NumPy has made in this step is not known to come from the batch.
        is_new = x.node.op is ops.parameter and x.node.serial > self._step.outputs_made_at
        return x.kind > Kind.POOLED or is_new

    def _is_selection(self, indices: Value) -> bool:
        """Whether these are the positions in a mask that Python has read, as in `x[mask]`."""
        read = [
            x.opened()
            for x in self._step.read()
            if x.node.dtype == boolean
            and indices.node.shape == (int(np.count_nonzero(x.node.value.view())),)
        ]
        walk = _Walk(self._step)
        for x in read:
            walk._visit(x)
        return bool(read) and not any(walk._depends[x] & _OUTPUTS for x in read)


def _passed(x: Value, use: Use, position: int, mask: Value | None, cuts: Sequence[int]) -> Use:
    """Return the use that an op makes of one input, given the use of its result."""
    node, op, shape = x.node, x.node.op, x.inputs[position].node.shape
    is_partial = op is ops.slice  # What it leaves out must not count as used.
    if use is None and mask is None and not is_partial:
        return None
    use = constant(_USED, int32, node.shape) if use is None else use
    if op is ops.gather:
        rest = constant(_MASKED if mask else _UNUSED, int32, shape)
        return None if position else apply(ops.scatter, rest, x.inputs[1].tensor(), use)
    if mask is not None:
        is_kept = astype(mask.tensor(), boolean)
        is_kept = ~is_kept if op is ops.where and position == 2 else is_kept
        use = where(is_kept, use, minimum(use, constant(_MASKED, int32)))
    if op is ops.slice:
        use = _widened(use, _CUT, cuts, node["ranges"], shape)
        return _widened(use, _UNUSED, set(range(len(shape))) - set(cuts), node["ranges"], shape)
    if op is ops.concatenate:
        axis, before = node["axis"], x.inputs[:position]
        start = sum(each.node.shape[axis] for each in before)
        return use[(slice(None),) * axis + (slice(start, start + shape[axis]),)]
    if op is ops.reshape:
        return use.reshape(shape)
    if op is ops.transpose:
        return permute_dims(use, sorted(range(len(shape)), key=node["axes"].__getitem__))
    if op in (ops.softmax, ops.log_softmax):
        return broadcast_to(use.max(node["axis"], keepdims=True), shape)
    if op in REDUCTIONS:
        return broadcast_to(expand_dims(use, node["axes"]), shape)
    return _fitted(use, shape)


def _widened(use: Tensor, fill: int, axes: Collection[int], ranges: Any, shape: Shape) -> Tensor:
    """Undo a slice along some of its axes."""
    ranges = tuple(x if n in axes else span(use.shape[n]) for n, x in enumerate(ranges))
    shape = tuple(x if n in axes else use.shape[n] for n, x in enumerate(shape))
    return apply(ops.pad, use, constant(fill, int32), ranges=ranges, shape=shape) if axes else use


def _fitted(use: Tensor, shape: Shape) -> Use:
    """An element counts as used by all that lie along the axes where the shapes differ."""
    if use.ndim < len(shape) or not use.size:
        return None
    use = use.max(tuple(range(use.ndim - len(shape))))
    differing = tuple(n for n, size in enumerate(shape) if use.shape[n] != size)
    return broadcast_to(use.max(differing, keepdims=True), shape)
