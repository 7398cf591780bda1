"""What can go wrong with data."""

import functools

from pullback._base.errors import PullbackError
from pullback._base.extras import import_from_extra


class DataError(PullbackError, ValueError):
    """A file, cell or sample that cannot be used."""


class MissingFileError(DataError, FileNotFoundError):
    """A path at which there is nothing of the expected kind."""


class ColumnError(DataError, KeyError):
    """A name that is not one of a table's columns."""


class WorkerError(PullbackError, RuntimeError):
    """A worker process that died, or whose exception could not be sent back."""


import_extra = functools.partial(import_from_extra, "data")
