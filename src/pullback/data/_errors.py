"""What can go wrong with data."""

import importlib
from typing import Any

from pullback._base.errors import MissingExtraError, PullbackError
from pullback._base.extras import install_command


class DataError(PullbackError, ValueError):
    """A file, cell or sample that cannot be used."""


class MissingFileError(DataError, FileNotFoundError):
    """A path at which there is nothing of the expected kind."""


class ColumnError(DataError, KeyError):
    """A name that is not one of a table's columns."""


class WorkerError(PullbackError, RuntimeError):
    """A worker process that died, or whose exception could not be sent back."""


def import_extra(name: str, purpose: str) -> Any:
    """Import a module of the extra `data` at its first use, which keeps `import pullback` light."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs {name.partition('.')[0]}, which cannot be imported: {error}.",
            hint=f"Run: {install_command('data')}",
        ) from None
