"""The state of the global random generators: Pullback's, Python's, NumPy's and PyTorch's."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from pullback._base.shared_generators import NUMPY, PYTHON
from pullback._tensor import generator
from pullback._tensor.applying import assign


def capture() -> dict[str, Any]:
    version, words, gauss = PYTHON.get_state()
    ours = generator.current.generator
    state = {
        "key": +ours.key,
        "draws": +ours.draws,
        "python": (version, np.array(words, np.uint32), gauss),
        "numpy": NUMPY.get_state(),
    }
    if theirs := _of_torch():  # Its DataLoader shuffles with this one.
        state["torch"] = theirs.get_state().numpy()
    return state


def restore(state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    ours = generator.current.generator
    assign(ours.key, state["key"])
    assign(ours.draws, state["draws"])
    PYTHON.set_state((version, tuple(words.tolist()), gauss))
    NUMPY.set_state(state["numpy"])
    if "torch" in state and (theirs := _of_torch()):
        theirs.set_state(sys.modules["torch"].tensor(state["torch"]))


@contextlib.contextmanager
def borrowed(state: dict[str, Any]) -> Iterator[None]:
    present = capture()
    restore(state)
    try:
        yield
    finally:
        restore(present)


def _of_torch() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)
