"""The state of the global random generators: Pullback's, Python's and NumPy's."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from pullback._tensor import generator
from pullback._tensor.applying import assign


def capture() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    ours = generator.current.generator
    return {
        "key": +ours.key,
        "draws": +ours.draws,
        "python": (version, np.array(words, np.uint32), gauss),
        "numpy": np.random.get_state(legacy=False),
    }


def restore(state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    ours = generator.current.generator
    assign(ours.key, state["key"])
    assign(ours.draws, state["draws"])
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(state["numpy"])


@contextlib.contextmanager
def borrowed(state: dict[str, Any]) -> Iterator[None]:
    present = capture()
    restore(state)
    try:
        yield
    finally:
        restore(present)
