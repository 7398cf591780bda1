"""The pool of host memory."""

import numpy as np
import pytest

from pullback._backends import buffer
from pullback._graph.types import TensorType, uint8

MEGABYTE = 2**20


@pytest.fixture
def allocated(monkeypatch):
    """The sizes that a fresh pool asks the system for, and a maker of its buffers."""
    pool, sizes = buffer._Pool(), []

    def allocate(size):
        sizes.append(size)
        return buffer.Block(np.empty(0, uint8), 0)

    class Buffer(buffer.Buffer):
        def __del__(self):
            super().__del__(pool)

    monkeypatch.setattr(buffer, "_pool", pool)
    monkeypatch.setattr(buffer.Block, "allocate", allocate)
    return sizes, lambda size: Buffer(TensorType((size,), uint8))


def test_a_small_new_size_does_not_free_what_each_step_needs(allocated):
    sizes, new = allocated
    weights = [new(100 * MEGABYTE) for _ in range(3)]
    for step in range(4):
        new(step + 1)
        grads = [new(x.type.size) for x in weights]
        del grads
    assert sizes.count(100 * MEGABYTE) == 6


def test_idle_memory_makes_way_for_other_sizes(allocated):
    _, new = allocated
    weights = new(500 * MEGABYTE)
    for size in range(100, 110):
        new(size * MEGABYTE)
        assert buffer._pool.total <= weights.type.size + size * MEGABYTE + buffer._pool.slack
