"""Places that can show one changing line: a terminal, a pipe and a notebook."""

import html
import sys
from typing import NamedTuple, Protocol

_BAR_WIDTH = 16


class Line(NamedTuple):
    title: str
    fraction: float | None
    details: list[str]  # The most important first.

    def __str__(self) -> str:
        return "  ".join([self.title, *self.details])


class Display(Protocol):
    interval: float  # Seconds between updates.

    def show(self, line: Line) -> None: ...

    def close(self) -> None: ...


def open_display() -> Display:
    if "ipykernel" in sys.modules and type(sys.stdout).__module__.startswith("ipykernel"):
        return Notebook()
    if sys.stdout is not None and sys.stdout.isatty():
        from rich.console import Console

        if Console().is_interactive:
            return Terminal()
    return Pipe()


class Pipe:
    """Whole plain lines, seldom enough for a log file."""

    interval = 30.0

    def show(self, line: Line) -> None:
        print(line, flush=True)

    def close(self) -> None:
        pass


class Terminal:
    """A line that stays below whatever is printed, and vanishes at the end."""

    interval = 0.2

    def __init__(self) -> None:
        from rich.console import Console
        from rich.live import Live

        # The user's own prints pass through this console, and must come out as they went in.
        console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._live = Live(
            console=console, auto_refresh=False, transient=True, redirect_stderr=sys.stderr.isatty()
        )
        self._live.start()
        console.show_cursor()  # A killed process could not bring it back.
        self.show(Line("starting", None, []))

    def show(self, line: Line) -> None:
        from rich.text import Text

        console = self._live.console
        text = Text(line.title)
        if line.fraction is not None:
            done = round(line.fraction * _BAR_WIDTH)
            full, empty = "#-" if console.options.ascii_only else "━─"
            text.append(" " + full * done, "cyan").append(empty * (_BAR_WIDTH - done), "dim")
        for detail in line.details:
            if text.cell_len + len(detail) + 2 >= console.width:
                break
            text.append("  " + detail)
        text.truncate(console.width - 1)
        self._live.update(text, refresh=True)

    def close(self) -> None:
        self._live.stop()


class Notebook:
    """One output that is replaced in place. It needs no widgets."""

    interval = 0.5

    def __init__(self) -> None:
        self._handle = sys.modules["IPython"].display.DisplayHandle()
        self._handle.display({"text/plain": "starting"}, raw=True)

    def show(self, line: Line) -> None:
        value = "" if line.fraction is None else f' value="{line.fraction:.3f}"'
        page = (
            f'<progress{value} style="vertical-align: middle"></progress> '
            f'<span style="font-family: monospace; white-space: pre-wrap" '
            f'class="tex2jax_ignore mathjax_ignore">{html.escape(str(line))}</span>'
        )
        self._handle.update({"text/plain": str(line), "text/html": page}, raw=True)

    def close(self) -> None:
        self._handle.update({"text/plain": ""}, raw=True)
