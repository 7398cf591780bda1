"""The terminal, and the encoding of what is printed."""

import os
import sys


def is_attached() -> bool:
    """Whether this process has a controlling terminal, wherever its output goes."""
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def encodable(text: str) -> str:
    """Escape what standard output cannot encode. On Windows, a pipe or a file has a code page."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
