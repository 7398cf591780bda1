"""A rank's own part of a batch: which samples, how they count, and what is drawn for them."""

import contextlib
from collections.abc import Iterable, Iterator

import numpy as np

from pullback import _cluster
from pullback._base.thread_state import ThreadState, guard
from pullback._graph import ops
from pullback._graph.types import float64, uint64
from pullback._tensor import generator
from pullback._tensor.applying import apply, assign, from_array
from pullback._tensor.creation import astype, constant
from pullback._tensor.elementwise import maximum
from pullback._tensor.tensor import Tensor
from pullback.distributed._reduction import reduced

# It is 0 while this rank works on a stand-in, having no sample of its own.
_presence = from_array(np.array(1.0))
_stream = from_array(np.zeros((), uint64))
_SPREAD = 0x9E3779B97F4A7C15  # Keeps a rank's key far from the seeds that people choose.
_ALONE = contextlib.nullcontext()


class _BatchShare(ThreadState):
    # How many ranks each run their Python on a part of it. In a sharded run all see the whole.
    parts = _cluster.size


batch = _BatchShare()

if _cluster.size > 1:
    guard(batch, "parts")
    generator.current.generator.stream = _stream


def own_rows(count: int) -> slice:
    """Return this rank's run of a batch's samples. The first ranks get the odd ones."""
    each, odd = divmod(count, _cluster.size)
    start = _cluster.rank * each + min(_cluster.rank, odd)
    return slice(start, start + each + (_cluster.rank < odd))


def own_samples(count: int) -> contextlib.AbstractContextManager[None]:
    """Inside this block, the rank works on `count` samples, and draws numbers of its own."""
    return _ALONE if batch.parts == 1 else _own_samples(count)


@contextlib.contextmanager
def _own_samples(count: int) -> Iterator[None]:
    assign(_stream, from_array(np.array(_cluster.rank * _SPREAD % 2**64, uint64)))
    assign(_presence, from_array(np.array(float(count > 0))))
    try:
        yield
    finally:
        assign(_stream, from_array(np.zeros((), uint64)))
        assign(_presence, from_array(np.array(1.0)))


def moments(x: Tensor, axes: Iterable[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the count, mean and variance over some axes of all ranks' tensors together."""
    axes = tuple(axes)
    count = int(np.prod([x.shape[axis] for axis in axes]))
    centre = apply(ops.without_derivative, x.sum(axes) / constant(max(count, 1), x.dtype))
    # Summed about a centre and joined in float64, the squares do not cancel.
    first, second = (astype(y.sum(axes), float64) for y in (x - centre, (x - centre) ** 2))
    centre, own = astype(centre, float64), constant(count, float64)
    parts = own, first + own * centre, second + (first + first + own * centre) * centre
    total, sums, squares = reduced([_presence * part for part in parts])
    mean = sums / total
    variance = maximum(squares / total - mean * mean, constant(0, float64))
    return total, astype(mean, x.dtype), astype(variance, x.dtype)
