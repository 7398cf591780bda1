"""Which code a call ran, and which names that code uses."""

import dis
import functools
import itertools
import os
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from pullback._base.collector import without_collections
from pullback._base.source import PACKAGE
from pullback._runtime.context import context

# Our code that reads only its arguments and guarded thread state, and changes only tensors.
_TRUSTED = tuple(
    os.path.join(PACKAGE, *path.split("/"))
    for path in (
        *("_base/", "_graph/", "_backends/", "_runtime/", "_tensor/", "_capture/", "_transforms/"),
        *("random/", "fft.py", "linalg/", "distributed/", "nn/", "optim/", "graph/", "onnx/"),
        *("_importing/", "_pytorch/"),
        *("train/_step/", "train/_batches.py", "train/_direction.py", "train/_metrics/"),
    )
)
# These read a count, and attributes by computed names.
_IMPURE = tuple(
    os.path.join(PACKAGE, *x) for x in [("_base", "counters.py"), ("nn", "_descriptions.py")]
)
# What trusted code may call. Files, clocks and the network are reached through none of these.
_HELPERS = frozenset(
    {"_weakrefset", "abc", "collections", "contextlib", "copy", "copyreg", "dataclasses", "dis"}
    | {"enum", "fnmatch", "functools", "inspect", "ml_dtypes", "ntpath", "numpy", "opcode"}
    | {"posixpath", "re", "reprlib", "threading", "types", "typing", "weakref"}
)
_GLOBALS = frozenset({"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL"})
_LOADS = frozenset({"LOAD_ATTR", "LOAD_METHOD"})
_ATTRIBUTES = _LOADS | {"LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR"}
_HARMLESS_DUNDERS = frozenset({"__call__", "__init__", "__name__", "__post_init__"})
# These look names up from text, reach frames, or write files.
_BACK_DOORS = frozenset(
    {"format", "format_map", "mro", "gi_frame", "cr_frame", "ag_frame", "tofile", "dump"}
)


def is_trusted(file: str) -> bool:
    return file.startswith(_TRUSTED) and file not in _IMPURE


def declares(kind: type, name: str) -> bool:
    """Whether a class has one of our own methods. A user's may have the same name."""
    code = getattr(getattr(kind, name, None), "__code__", None)
    return code is not None and is_trusted(code.co_filename)


class Watch:
    """Notes the code that runs within a trace, whoever owns it. `from_host` runs outside."""

    def __init__(self) -> None:
        self.codes: dict[int, CodeType] = {}  # By id, since equal code may have other globals.
        self.unexplained: set[int] = set()  # Neither trusted, nor a helper of what is.

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        codes = self.codes

        def note(frame: FrameType, event: str, argument: object) -> None:
            if event == "call" and id(frame.f_code) not in codes and context.trace is not None:
                self._add(frame)

        other: Any = sys.getprofile()
        with without_collections():  # Other libraries' callbacks would seem part of the call.
            sys.setprofile(note)
            try:
                return function(*args, **kwargs)
            finally:
                if sys.getprofile() is not note:  # Something was missed.
                    self.unexplained.add(0)
                elif hasattr(other, "enable"):  # cProfile's is no function.
                    other.enable()
                else:
                    sys.setprofile(other)

    def _add(self, frame: FrameType) -> None:
        code = self.codes[id(frame.f_code)] = frame.f_code
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        is_helper = package in _HELPERS or package.startswith("namedtuple_")
        is_generated = package == "pullback" and code.co_filename.startswith("<")
        if not (is_trusted(code.co_filename) or is_helper or is_generated):
            self.unexplained.add(id(code))


class Names(NamedTuple):
    """Each use of a global, with the attributes that are read from it at once, as in `np.pi`."""

    globals: tuple[tuple[str, ...], ...]
    attributes: frozenset[str]
    is_plain: bool  # Whether it reaches nothing but through these names.


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    steps = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    chains, attributes, is_plain = [], set(), True
    for number, step in enumerate(steps):
        if step.opname in _GLOBALS:
            rest = steps[number + 1 :] if step.opname == "LOAD_GLOBAL" else []
            loads = itertools.takewhile(lambda x: x.opname in _LOADS, rest)
            chains.append((step.argval, *[load.argval for load in loads]))
        elif step.opname in _ATTRIBUTES:
            attributes.add(step.argval)
        elif step.opcode in dis.hasname or step.opname in ("MATCH_CLASS", "LOAD_BUILD_CLASS"):
            is_plain = False
    dunders = {name for name in attributes if is_dunder(name)}
    is_plain &= dunders <= _HARMLESS_DUNDERS and _BACK_DOORS.isdisjoint(attributes)
    return Names(tuple(dict.fromkeys(chains)), frozenset(attributes), is_plain)


def is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")
