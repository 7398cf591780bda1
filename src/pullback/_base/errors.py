"""Errors and warnings, which say what is wrong, where, and how to mend it."""

import warnings
from typing import Any

from pullback._base.redaction import redacted
from pullback._base.source import Source, here


class PullbackError(Exception):
    """The base of Pullback's errors. Each also derives from the built-in that it resembles."""

    def __init__(self, message: str, *, hint: str = "", source: Source | None = None) -> None:
        super().__init__(redacted(message))
        self.place = str(source or here())
        self.hint = redacted(hint)

    def __str__(self) -> str:
        return "\n  ".join(filter(None, [self.args[0], f"at {self.place}", self.hint]))


class ShapeError(PullbackError, ValueError):
    """Shapes that do not fit an operation or each other."""


class DtypeError(PullbackError, TypeError):
    """A dtype that an operation does not take."""


class IndexRangeError(PullbackError, IndexError):
    """An index, label or axis outside its range."""


class ArgumentError(PullbackError, ValueError):
    """An argument or setting with an impossible value."""


class ArgumentTypeError(PullbackError, TypeError):
    """An argument of the wrong kind."""


class OutOfMemoryError(PullbackError, MemoryError):
    """A tensor or a step that the machine's memory cannot hold."""


class NotFiniteError(PullbackError, FloatingPointError):
    """A NaN or an infinity in a value that must be finite."""


class StepLimitError(PullbackError, RuntimeError):
    """A `while_loop` that its `max_steps` cut short."""


class TracingError(PullbackError, RuntimeError):
    """Python that cannot be part of a branch, a loop or another graph."""


class GradientError(PullbackError, AssertionError):
    """A gradient that differs from finite differences."""


class MissingExtraError(PullbackError, ImportError):
    """A feature whose optional packages are not installed."""


class StorageError(PullbackError, OSError):
    """A file or folder that cannot be read or written."""


class FolderInUseError(StorageError, RuntimeError):
    """A folder that another run has locked."""


class FormatError(PullbackError, ValueError):
    """A file of another kind, or of a newer version, than this release reads."""


class DamagedFileError(FormatError):
    """A file that is cut short or does not match its checksum."""


class UnsupportedError(FormatError, NotImplementedError):
    """A valid model that cannot cross between Pullback and ONNX or PyTorch."""


class ResumeError(PullbackError, ValueError):
    """A snapshot that does not fit the run that would resume from it."""


class PullbackWarning(UserWarning):
    """Something that is slower than it could be, or probably not what was meant."""


_shown: dict[Any, Any] = {}  # Lets Python show a warning once, not at every step of a loop.


def warn(message: str, source: Source | None = None) -> None:
    """Issue a warning at the user's line."""
    source = source or here()
    text = f"{redacted(message)}\n  at {source}"
    filename = source.code.co_filename
    warnings.warn_explicit(text, PullbackWarning, filename, source.line, registry=_shown)
