"""The gradient of a sliding window's input, where each place gathers what it gave to.

With a stride, a place meets only some of the window's taps. So the places are split into phases,
each with a dense window of its own, and no work is spent on the zeros between them.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pullback._backends.cpu.rules.shape import assembled
from pullback._graph import ops
from pullback._graph.node import Node
from pullback._graph.ops import Window
from pullback._graph.ops.window import padded
from pullback._graph.sizes import counted, larger, length_of, span
from pullback._graph.types import Shape


class _Phase(NamedTuple):
    """Along one axis: some places of the input, their taps from the last, and the outputs met."""

    places: range
    taps: range
    dilation: int
    outputs: range


def by_phases(
    gather: Callable[..., Node], seeds: Sequence[Node], windows: tuple[Window, ...], shape: Shape
) -> Node:
    """Return an input of `shape`. The `seeds` have the output's shape, and are zero beyond it.

    `gather(taps, dilations, *parts of the seeds)` slides one phase's taps over the parts.
    """
    lengths = seeds[0].shape[1:-1]
    axes = [_phases(*each) for each in zip(windows, shape[1:-1], lengths, strict=True)]
    margins = tuple(
        Window(
            1,
            before=max(0, *(-x.outputs.start for x in phases)),
            after=functools.reduce(larger, [x.outputs.stop - length for x in phases if x.taps], 0),
        )
        for phases, length in zip(axes, lengths, strict=True)
    )
    seeds, parts, regions = [padded(seed, margins) for seed in seeds], [], []
    for phases in itertools.product(*axes):
        regions.append((span(shape[0]), *(x.places for x in phases), span(shape[-1])))
        if not all(x.taps for x in phases):
            parts.append(ops.filled(0, seeds[0].dtype, tuple(map(length_of, regions[-1]))))
            continue
        used = [
            counted(x.outputs.start + margin.before, length_of(x.outputs))
            for x, margin in zip(phases, margins, strict=True)
        ]
        ranges = span(shape[0]), *used, span(seeds[0].shape[-1])
        taps, dilations = tuple(x.taps for x in phases), tuple(x.dilation for x in phases)
        parts.append(gather(taps, dilations, *(ops.slice(x, ranges=ranges) for x in seeds)))
    return parts[0] if len(parts) == 1 else assembled(*parts, regions=tuple(regions), shape=shape)


def _phases(window: Window, inputs: int, outputs: int) -> list[_Phase]:
    common, found = math.gcd(window.stride, window.dilation), []
    for offset in range(min(window.stride, inputs)):
        places = span(offset, inputs, window.stride)
        # Through tap t, the n-th place meets the output at n + shifts[t].
        reaches = {t: offset + window.before - t * window.dilation for t in range(window.size)}
        shifts = {t: x // window.stride for t, x in reaches.items() if x % window.stride == 0}
        shifts = {t: x for t, x in shifts.items() if -length_of(places) < x < outputs}
        taps = met = range(0)
        if shifts:
            taps = range(max(shifts), min(shifts) - 1, -(window.stride // common))
            met = span(min(shifts.values()), max(shifts.values()) + length_of(places))
        found.append(_Phase(places, taps, window.dilation // common, met))
    return found
