"""The settings of the training process, which a spawned worker adopts in each epoch."""

import dataclasses
import functools
import importlib.util
import os
import site
import sys
import sysconfig
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np

from pullback import _cluster
from pullback._base.source import PACKAGE
from pullback._cluster.launchers import JOINED
from pullback._graph.places import HOST
from pullback._tensor import dtypes
from pullback.data._workers import hashing


def worker_environment() -> dict[str, str]:
    """A worker computes on NumPy, knows its rank, and hashes text as the other workers do."""
    variables = {**os.environ, "PYTHONHASHSEED": hashing.workers_seed(), "PULLBACK_DEVICE": HOST}
    if _cluster.size > 1:
        variables.pop(JOINED, None)
    return variables


def library_settings() -> list[tuple[Any, str, Any]]:
    """Return what scripts set in Pillow, and the plugins that they register there."""
    if not (image := sys.modules.get("PIL.Image")):
        return []
    names = [(image, "MAX_IMAGE_PIXELS")]
    names.append((importlib.import_module("PIL.ImageFile"), "LOAD_TRUNCATED_IMAGES"))
    if not all(opener.__module__.startswith("PIL.") for opener, _ in image.OPEN.values()):
        image.init()  # These replace the worker's lists, so they must be whole.
        names += [(image, name) for name in ("OPEN", "ID", "EXTENSION")]
    return [(module, name, getattr(module, name)) for module, name in names]


def is_users_module(module: Any) -> bool:
    """Whether it can be imported, and is not part of Python or of an installed package."""
    if not issubclass(type(module), ModuleType) or module is sys.modules["__main__"]:
        return False
    path = object.__getattribute__(module, "__dict__").get("__file__")  # A lazy one stays so.
    return isinstance(path, str) and _is_users_file(path)


def is_users_code(scope: dict[str, Any]) -> bool:
    """Whether these are the globals of the main module or of another of the user's."""
    name = scope.get("__name__", "")
    return name == "__main__" or is_users_module(sys.modules.get(name))


@functools.cache
def _is_users_file(path: str) -> bool:
    return path.endswith(".py") and not os.path.normcase(path).startswith(_libraries())


@functools.cache
def _libraries() -> tuple[str, ...]:
    folders = [PACKAGE, sysconfig.get_path("stdlib"), site.getusersitepackages()]
    folders += [x for x in sys.path if str(x).endswith(("site-packages", "dist-packages"))]
    folders.append(os.path.dirname(os.path.dirname(np.__file__)))
    return tuple(os.path.join(os.path.normcase(folder), "") for folder in folders)


@dataclasses.dataclass
class ProcessState:
    """It holds nothing whose unpickling would import a module."""

    folder: str
    path: list[str]
    arguments: list[str]
    environment: dict[str, str]
    files: dict[str, str]  # Those of the user's modules, which may not be on the path.
    default_float: Any
    torch_float: str | None
    float_errors: Any
    warning_filters: list[Any]
    salt: int

    @staticmethod
    def current() -> "ProcessState":
        modules, torch = list(sys.modules.items()), sys.modules.get("torch")
        return ProcessState(
            os.getcwd(),
            list(sys.path),
            list(sys.argv),
            worker_environment(),
            {name: str(module.__file__) for name, module in modules if is_users_module(module)},
            dtypes.default_float(),
            str(torch.get_default_dtype()).removeprefix("torch.") if torch else None,
            np.geterr(),
            [
                (action, message, (category.__module__, category.__name__), *place)
                for action, message, categories, *place in warnings.filters
                for category in (categories if isinstance(categories, tuple) else [categories])
            ],
            hashing.salt(),
        )

    def adopt(self) -> None:
        os.chdir(self.folder)
        hashing.watch_hash(hashing.salt(), is_users_code)  # Importing may do as it likes.
        sys.path[:], sys.argv[:] = self.path, self.arguments
        for name in os.environ.keys() - self.environment.keys():
            del os.environ[name]
        os.environ.update(self.environment.items() - os.environ.items())
        others = [x for x in sys.meta_path if not isinstance(x, ProcessState)]
        sys.meta_path[:] = [self, *others]
        importlib.invalidate_caches()
        dtypes.set_default_float(self.default_float)
        np.seterr(**self.float_errors)
        warnings.resetwarnings()
        warnings.simplefilter("ignore")  # The training process has seen what importing warns of.

    def adopt_for_libraries(self) -> None:
        """Do the rest, once the data set has imported what it needs."""
        hashing.watch_hash(self.salt, is_users_code)
        if self.torch_float and (torch := sys.modules.get("torch")):
            torch.set_default_dtype(getattr(torch, self.torch_float))
        warnings.resetwarnings()
        for action, message, (module, name), *place in self.warning_filters:
            if category := getattr(sys.modules.get(module), name, None):
                warnings.filters.append((action, message, category, *place))  # type: ignore[attr-defined]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """As a finder of modules, take each of the user's from the same file."""
        file = self.files.get(name)
        return importlib.util.spec_from_file_location(name, file) if file else None
