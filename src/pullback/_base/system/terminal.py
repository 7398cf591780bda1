"""The terminal, and the encoding of what is printed."""

import io
import os
import sys


def is_attached() -> bool:
    """Whether this process has a controlling terminal, wherever its output goes."""
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def print_utf8() -> None:
    """Have a pipe or a file get UTF-8 on Windows too, so that a printed config can be read back."""
    if sys.platform == "win32" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")


def encodable(text: str) -> str:
    """Escape what standard output cannot encode. On Windows, a pipe or a file has a code page."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
