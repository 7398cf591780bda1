"""`compile`: a function as one program, whether its Python is followed, traced or replayed."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar

from pullback._base import trees
from pullback._base.errors import ArgumentTypeError, IndexRangeError, NotFiniteError, StepLimitError
from pullback._base.tracebacks import shorten
from pullback._capture.assignments import Assignments
from pullback._capture.cache import MISSED, Cache
from pullback._capture.stand_ins import for_arrays
from pullback._runtime import pending
from pullback._runtime.context import context

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# These undo a call. Any other exception leaves what the uncompiled function would have left.
_FAILURES = (IndexRangeError, NotFiniteError, StepLimitError, MemoryError, KeyboardInterrupt)


def compile(
    function: Callable[Parameters, Result], *, assume_pure: bool = False
) -> Callable[Parameters, Result]:
    """Return `function` as one compiled program, with the same results and effects at every call.

    The function's Python runs at each call, unless that provably makes no difference. NumPy arrays
    among its arguments arrive as tensors. Reading a tensor's value splits the program in two, as do
    boolean masks, `nonzero`, `unique_*` and a tensor of counts in `repeat`.

    With `assume_pure=True`, you promise that the function changes nothing but tensors, and reads
    only its arguments and the variables and attributes that it names. Its Python then runs only
    when one of those or a shape has changed, or if it reads a tensor's value.

    **Sizes that vary.** On `cpu`, the first one to three sizes are compiled individually, and the
    next gets code for any size. A size that keeps recurring gets its own slightly faster code. The
    bits of a result depend only on its shapes, never on the sizes that ran before. A new program is
    still needed for a size of 0 or 1, for one about eight times smaller or larger than those
    before, and past a length at which a long sum changes its method. Matrix factorisations and FFTs
    are compiled for each size. `len(x)`, `range(n)` and `math.sqrt(n)` need a plain integer, so
    they cause a new trace for each size, but no compilation. On XLA every shape is compiled, and a
    warning tells you if a line keeps compiling.

    **Updates in place.** A step overwrites the old weights and optimizer state only after all of
    its checks have passed, so a step that fails or is interrupted changes nothing. If you still
    hold an old value, in a copy, a pullback or a snapshot in progress, the step writes elsewhere.
    Likewise, `buffer[i] = row` on a large tensor costs one row.

    **Rounding.** Compiled code adds in another order than NumPy and has its own `exp` and `tanh`,
    so its last digits differ from those under `pb.eager()`. They do not depend on the number of
    threads. Wide 3x3 convolutions in float32 use Winograd's method, in which an infinite input may
    give NaN. Attention skips the keys that a block of queries cannot see, so a NaN there may not
    spread, and it treats a weight below 2e-35 of its query's largest as zero.

    **The cache.** `PULLBACK_CACHE_DIR` keeps the most recently used code: about 256 MiB of `cpu`
    kernels, 64 MiB of large steps and 2 GiB of XLA executables. `PULLBACK_THREADS`, from 1 to
    1,024, also limits the processes that compile, of which there are at most 8.
    """
    if not callable(function):
        raise ArgumentTypeError(f"compile takes a function, not {function!r}.")
    return Compiled(function, bool(assume_pure))


def never() -> bool:
    return False


def _always() -> bool:
    return True


class Compiled(Generic[Parameters, Result]):
    def __init__(self, function: Callable[Parameters, Result], assume_pure: bool = False) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self._cache = function, Cache(assume_pure)
        self._assignments = Assignments()

    def __call__(self, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            if context.eager or not context.is_outermost:
                return self.call(args, kwargs, never)
            # Outside a step or a derivative, a compiled call is a whole step, and so runs now.
            with pending.compiled_step(_FAILURES):
                return self.call(args, kwargs, _always)
        except Exception as error:
            shorten(error)
            raise

    def call(
        self, args: Any, kwargs: Any, is_last: Callable[[], bool], with_arrays: bool = True
    ) -> Result:
        """If the call `is_last` in the outermost step, a replay runs at once and in place."""
        cache, function = self._cache, self.function
        result: Result = cache.replay_latest(function, args, kwargs, is_last)
        if result is not MISSED:
            return result
        stand_ins = for_arrays((*args, *kwargs.values())) if with_arrays else None
        if stand_ins is not None:
            args, named = stand_ins.tree[: len(args)], stand_ins.tree[len(args) :]
            kwargs = dict(zip(kwargs, named, strict=True))
        try:
            if is_last is _always:
                around = functools.partial(
                    self._assignments.undoably, {"": (function, args, kwargs)}
                )
                result = cache.call(function, args, kwargs, is_last, around)
            else:
                result = cache.call(function, args, kwargs, is_last)
        finally:
            if stand_ins is not None:
                stand_ins.write_back()
        return result

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self.function, self._cache.assume_pure)

    def __copy__(self) -> "Compiled[Parameters, Result]":
        """Return a twin that shares the recordings, which hold for any copy of the function."""
        twin = Compiled(self.function)
        twin._cache = self._cache
        return twin

    def _guarded(self) -> dict[str, Any]:
        return {"function": self.function}


# The parameters of a compiled layer are part of any tree that holds it.
trees.readers[Compiled] = lambda compiled: {"function": compiled.function}
