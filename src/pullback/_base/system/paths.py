"""The names of local files, and telling them from URLs."""

import os
import re
import sys
from pathlib import Path

from pullback._base.errors import ArgumentError

_IS_WINDOWS = sys.platform == "win32"
_LOCAL_SCHEMES = "file://", "local://"
_NOT_ON_WINDOWS = re.compile(
    r'[<>:"|?*\x00-\x1f]|(?<!^\.)[. ]$|^(con|prn|aux|nul|com[1-9]|lpt[1-9])(?= *(\.|$))', re.I
)
# Windows ends a plain path at 260 characters. This leaves room for the names within a run folder.
_LONGEST_PLAIN_FOLDER = 120


def is_remote(location: str) -> bool:
    """A scheme of one letter is a drive, as in `C://runs`."""
    return location.find("://") > 1 and not location.startswith(_LOCAL_SCHEMES)


def with_slashes(location: str) -> str:
    """Return a path with `/` between its names, as a URL has."""
    return location.replace("\\", "/") if _IS_WINDOWS and not is_remote(location) else location


def split(location: str) -> tuple[str, str]:
    """Return a file's folder, which may be empty, and its name."""
    location = with_slashes(location)
    folder, slash, name = location.rpartition("/")
    return (folder + slash, name) if slash else os.path.splitdrive(name)


def local_folder(location: str) -> Path:
    """Return the absolute path of a folder that is not remote."""
    if location.startswith(_LOCAL_SCHEMES):
        location = location.partition("://")[2]
        location = re.sub(r"^/(?=\w:)", "", location) if _IS_WINDOWS else location
    path = Path(location).expanduser()
    if not _IS_WINDOWS:
        return path.absolute()
    for name in path.parts[bool(path.anchor) :]:
        require_valid(name)
    return Path(_unlimited(os.path.abspath(path)))


def require_valid(name: str) -> None:
    """Windows would take some names for a device or a hidden stream, and shorten others."""
    if _IS_WINDOWS and (found := _NOT_ON_WINDOWS.search(name)):
        raise ArgumentError(
            f"Windows does not allow the name {name!r}, because of its {found[0]!r}.",
            hint='Write a time without colons, as with f"{now:%Y-%m-%d_%H-%M-%S}".'
            * (found[0] == ":"),
        )


def _unlimited(path: str) -> str:
    """Return a long absolute path of Windows in the form that has no limit."""
    if len(path) <= _LONGEST_PLAIN_FOLDER or path.startswith("\\\\?\\"):
        return path
    return rf"\\?\UNC{path[1:]}" if path.startswith("\\\\") else rf"\\?\{path}"
