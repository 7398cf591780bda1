"""Finding the class, function or other value that a dotted name stands for."""

import builtins
import importlib
import importlib.util
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from pullback._base.errors import MissingExtraError
from pullback._base.extras import install_command
from pullback.config._errors import ConfigError, nearest

# Names start as they do in a script that has the usual imports.
_OURS = {"pb": "pullback"} | {name: f"pullback.{name}" for name in ("nn", "optim", "data", "train")}
_EXTRAS = {"sklearn": "data", "PIL": "data", "duckdb": "data", "pooch": "data"}


def find(name: str, folders: Sequence[str]) -> Any:
    """Import what `name` needs. Modules are sought where Python has them, then in `folders`."""
    first, *rest = parts = name.split(".")
    if not all(part.isidentifier() for part in parts):
        raise ConfigError(f"{name!r} is not a name.", hint="A name is like 'nn.Linear'.")
    if first in _OURS:
        value = importlib.import_module(_OURS[first])
    elif hasattr(builtins, first):
        value = getattr(builtins, first)
    else:
        sys.path += [folder for folder in folders if folder not in sys.path]
        importlib.invalidate_caches()
        if first == "models" and _is_our_model(rest):
            return find(f"pb.{name}", folders)
        if not sys.modules.get(first) and not importlib.util.find_spec(first):
            if first in _EXTRAS:
                hint = f"Run: {install_command(_EXTRAS[first])}"
                raise MissingExtraError(f"{name} needs {first}, which is missing.", hint=hint)
            lack = f"There is no module {first!r}." if rest else f"There is no {name!r}."
            raise ConfigError(lack, hint=_suggestion(name, []))
        value = importlib.import_module(first)
    for depth, part in enumerate(rest, 1):
        if hasattr(value, part):
            value = getattr(value, part)
        elif _is_package(value) and importlib.util.find_spec(f"{value.__name__}.{part}"):
            value = importlib.import_module(f"{value.__name__}.{part}")
        else:
            owner = ".".join(parts[:depth])
            hint = _suggestion(f"{owner}.{part}", [f"{owner}.{x}" for x in public_names(value)])
            raise ConfigError(f"{owner} has no {part!r}.", hint=hint)
    return value


def _is_our_model(rest: list[str]) -> bool:
    """Many a project has a `models.py`, which comes first. A folder of saved models does not."""
    spec = importlib.util.find_spec("models")
    if spec is None or spec.has_location:
        return spec is None
    return bool(rest) and rest[0] in importlib.import_module("pullback.models").__all__


def public_names(value: Any) -> list[str]:
    return list(getattr(value, "__all__", None) or (x for x in dir(value) if x[0] != "_"))


def ours_like(name: str) -> str | None:
    """Return the name of Pullback's that has the same last part, if there is one."""
    ours = _our_names()
    last = name.rpartition(".")[2]
    return name if name in ours else next((x for x in ours if x.endswith(f".{last}")), None)


def _our_names() -> list[str]:
    modules = {prefix: importlib.import_module(name) for prefix, name in _OURS.items()}
    return [f"{prefix}.{x}" for prefix, module in modules.items() for x in module.__all__]


def _suggestion(name: str, beside: list[str]) -> str:
    def by_last_part(names: list[str]) -> str | None:
        full = {each.rpartition(".")[2]: each for each in names}
        return full.get(nearest(name.rpartition(".")[2], full) or "")

    near = ours_like(name) or by_last_part(beside) or by_last_part(_our_names())
    return f"Did you mean {near!r}?" if near else ""


def _is_package(value: Any) -> bool:
    return isinstance(value, ModuleType) and hasattr(value, "__path__")
