"""Starting, forking and ending processes."""

import os
import sys
from collections.abc import Callable


def at_fork(**hooks: Callable[[], object]) -> None:
    """Register hooks as `os.register_at_fork` does. Windows never forks."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)
