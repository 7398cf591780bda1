"""The signals that ask a process to stop."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator

if sys.platform == "win32":
    from pullback._base.system import win32

    # Ctrl-Break. Nothing outside a process can send it SIGTERM here.
    STOPS = signal.SIGINT, signal.SIGTERM, signal.SIGBREAK
else:
    STOPS = signal.SIGINT, signal.SIGTERM


@contextlib.contextmanager
def closing_as_a_signal() -> Iterator[None]:
    """Have a console window that is closed send SIGBREAK, and wait for the end of this block.

    Windows waits for about five seconds. Otherwise it would end the process at once.
    """
    has_ended = threading.Event()
    with contextlib.ExitStack() as stack:
        if sys.platform == "win32":

            def stop() -> None:
                signal.raise_signal(signal.SIGBREAK)
                has_ended.wait()

            stack.enter_context(win32.before_console_closes(stop))
        stack.callback(has_ended.set)
        yield
