"""Telling the user's code from libraries', and reading which names it uses."""

import dis
import functools
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from types import CodeType, ModuleType

from pullback._base.source import Source

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


@functools.cache
def is_users(module_name: str | None) -> bool:
    """Whether a module is the user's: it is not installed, or it is built on Pullback."""
    package = (module_name or "").partition(".")[0]
    if package == "pullback" or package in sys.builtin_module_names:
        return False
    namespace = getattr(sys.modules.get(module_name or ""), "__dict__", {})
    if package in sys.stdlib_module_names and not namespace.get("__file__"):
        return False
    return not (namespace.get("__file__") or "").startswith(_INSTALLED) or any(
        isinstance(value, ModuleType) and value.__name__.partition(".")[0] == "pullback"
        for value in list(namespace.values())
    )


def line_naming(codes: Iterable[CodeType], names: Iterable[object]) -> Source | None:
    """Return the first line that assigns one of `names`, or else the first that uses one."""
    steps = list(_instructions(codes))
    for prefix in ("STORE_", "LOAD_"):
        for name in names:
            for code, step in steps:
                if step.opname.startswith(prefix) and "CONST" not in step.opname:
                    used = step.argval if isinstance(step.argval, tuple) else (step.argval,)
                    if name in used and step.opname != "LOAD_CLOSURE":
                        return Source(code, step.offset)
    return None


def _instructions(codes: Iterable[CodeType]) -> Iterator[tuple[CodeType, dis.Instruction]]:
    for code in codes:
        yield from ((code, step) for step in dis.get_instructions(code))
        yield from _instructions(each for each in code.co_consts if isinstance(each, CodeType))
