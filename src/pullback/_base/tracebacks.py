"""Leaving Pullback's own frames out of tracebacks."""

import functools
import logging
from collections.abc import Callable
from types import TracebackType
from typing import ParamSpec, TypeVar

from pullback._base.errors import PullbackError
from pullback._base.source import is_library

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def with_short_tracebacks(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate a function that calls the user's code, so that errors show only the user's frames.

    The log level DEBUG keeps every frame.
    """

    @functools.wraps(function)
    def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            shorten(error)
            raise

    return wrapper


def shorten(error: Exception) -> None:
    """Do what `with_short_tracebacks` does, to an error that is about to be raised again."""
    if logging.getLogger("pullback").isEnabledFor(logging.DEBUG):
        return
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    # Any other error that the library raises may be its own fault, and then the frames matter.
    if isinstance(error, PullbackError) or not is_library(entries[-1].tb_frame.f_code):
        kept = None
        for entry in reversed(entries):
            if not is_library(entry.tb_frame.f_code):
                kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
        error.__traceback__ = kept
