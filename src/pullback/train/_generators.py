"""The state of the global random generators: Pullback's, Python's and NumPy's."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from pullback._base.shared_generators import NUMPY, PYTHON
from pullback._tensor import generator
from pullback._tensor.applying import assign


def capture() -> dict[str, Any]:
    version, words, gauss = PYTHON.get_state()
    ours = generator.current.generator
    return {
        "key": +ours.key,
        "draws": +ours.draws,
        "python": (version, np.array(words, np.uint32), gauss),
        "numpy": NUMPY.get_state(),
    }


def restore(state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    ours = generator.current.generator
    assign(ours.key, state["key"])
    assign(ours.draws, state["draws"])
    PYTHON.set_state((version, tuple(words.tolist()), gauss))
    NUMPY.set_state(state["numpy"])


@contextlib.contextmanager
def borrowed(state: dict[str, Any]) -> Iterator[None]:
    present = capture()
    restore(state)
    try:
        yield
    finally:
        restore(present)
