"""Random numbers from Python and NumPy, of which an export would repeat one draw for ever.

No few trials can show that a draw never matters. So one is allowed only if the call cannot learn
its value, or has seeded the generator itself.
"""

import contextlib
import functools
import random
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NoReturn

import numpy as np

from pullback._base.errors import TracingError
from pullback._base.shared_generators import NUMPY, PYTHON, SharedGenerator, States

_SUBSTITUTED = {"random", "rand", "uniform", "seed"}
_USES = "add radd sub rsub mul rmul truediv rtruediv pow rpow neg float int round bool eq le array"


def drawing_error(generator: str) -> TracingError:
    return TracingError(
        f"The module draws random numbers from {generator}, and an export would repeat one draw "
        "for ever.",
        hint="Draw with torch. In transformers, set layerdrop to 0 and apply_spec_augment=False.",
    )


class _Fraction:
    """A draw from 0 to 1. It may be compared with zero, as LayerDrop does when it is off."""

    def __init__(self, generator: str) -> None:
        self._generator = generator

    def _use(self, *_: Any, **__: Any) -> NoReturn:
        raise drawing_error(self._generator)

    def __lt__(self, other: float) -> bool:
        return False if other <= 0 else self._use()

    def __gt__(self, other: float) -> bool:
        return not self < other

    __ge__ = __gt__


for _name in _USES.split():
    setattr(_Fraction, f"__{_name}__", _Fraction._use)


@contextlib.contextmanager
def without_draws() -> Iterator[None]:
    """Trace a module inside this. Only one thread at a time may."""
    with _watching(random, PYTHON, "Python's random"), _watching(np.random, NUMPY, "numpy.random"):
        yield


@contextlib.contextmanager
def _watching(module: ModuleType, generator: SharedGenerator, name: str) -> Iterator[None]:
    before, thread = States([generator]), threading.get_ident()
    originals = {key: x for key, x in vars(module).items() if key in _SUBSTITUTED}
    is_seeded = has_given_fractions = False

    def substitute(function: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal is_seeded, has_given_fractions
        if threading.get_ident() == thread and not (kwargs or is_seeded):
            if function == "seed":
                is_seeded = [type(x) for x in args] == [int] and not before.have_moved()
            elif not args or (function == "uniform" and args == (0, 1)):
                has_given_fractions = True
                return _Fraction(name)
        return original(*args, **kwargs)

    vars(module).update({k: functools.partial(substitute, k, x) for k, x in originals.items()})
    try:
        yield
    except (TypeError, RuntimeError) as error:  # PyTorch's own code has met a `_Fraction`.
        if has_given_fractions and _Fraction.__name__ in str(error):
            raise drawing_error(name) from error
        raise
    finally:
        vars(module).update(originals)
        has_drawn = before.have_moved() and not is_seeded
        before.restore()
        if has_drawn:  # That may also be why the call has failed.
            raise drawing_error(name)
