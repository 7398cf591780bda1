"""Messages to a chat channel."""

import html
import json
import urllib.parse
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from pullback import _cluster
from pullback._base.errors import ArgumentError, warn
from pullback.train._events import Callback, Event, Order
from pullback.train._reporters import text
from pullback.train._triggers import Every, as_trigger, fires

_MOST_LINES = 20
_MOST_CHARACTERS = 1000


class Webhook(Callback):
    """Post to a Slack-compatible webhook as a fit starts, ends or fails, and at each `trigger`.

    The default is after each epoch. Each message starts with `title`. Posts go out in the
    background, and a failure is a warning. The URL is a secret, so it is never saved or shown.
    """

    order = Order.READS

    def __init__(
        self, url: str, trigger: Any = None, *, title: str = "Training", timeout: float = 10.0
    ) -> None:
        if not _is_web_address(url):
            raise ArgumentError("A webhook's URL must start with https:// or http:// and a host.")
        if not isinstance(timeout, int | float) or not timeout > 0:
            raise ArgumentError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        self.trigger = as_trigger(Every(epochs=1) if trigger is None else trigger)
        self._url, self._title, self._timeout = url, title, timeout
        self._waiting: list[str] = []
        self._post: Future[str | None] | None = None
        self._problem: str | None = None
        self._fitting = False

    def before_fit(self, run: Any) -> None:
        self._fitting = True
        self._say(f"started at epoch {run.epoch}, step {run.step}")

    def after_batch(self, run: Any) -> None:
        if self._fitting and run.training and fires(self.trigger, Event.AFTER_BATCH, run):
            self._say(", ".join(text.named_numbers({"step": run.step, **run.recent()})))
        elif self._post is not None and self._post.done():
            self._advance()

    def after_epoch(self, run: Any) -> None:
        if fires(self.trigger, Event.AFTER_EPOCH, run) and run.history:
            self._say(", ".join(text.named_numbers(run.history[-1])))

    def after_fit(self, run: Any) -> None:
        self._finish(f"finished at epoch {run.epoch}, step {run.step}")

    def on_error(self, run: Any) -> None:
        cause = ": ".join(filter(None, [type(run.error).__name__, str(run.error)]))
        self._finish(f"stopped at epoch {run.epoch}, step {run.step} by {cause}")

    def _finish(self, message: str) -> None:
        self._fitting = False
        self._say(message)
        while self._post is not None:
            self._advance()

    def _say(self, message: str) -> None:
        """One post is under way at a time. What is said meanwhile goes out together."""
        if _cluster.rank:
            return
        line = f"{self._title}: {message}".replace(self._url, "<webhook>")[:_MOST_CHARACTERS]
        self._waiting = [*self._waiting, line][-_MOST_LINES:]
        if self._post is None or self._post.done():
            self._advance()

    def _advance(self) -> None:
        """Wait for the post under way, and start the next."""
        post, self._post = self._post, None
        if post is not None:
            earlier, self._problem = self._problem, post.result()
            if self._problem not in (None, earlier):
                warn(f"A post to the webhook failed: {self._problem}. Training goes on.")
        if self._waiting:
            sender = ThreadPoolExecutor(1, "webhook")
            self._post = sender.submit(_send, self._url, "\n".join(self._waiting), self._timeout)
            sender.shutdown(wait=False)
            self._waiting = []


def _is_web_address(url: Any) -> bool:
    try:
        parts = urllib.parse.urlsplit(url) if isinstance(url, str) else None
    except ValueError:
        return False
    return parts is not None and parts.scheme in ("http", "https") and bool(parts.hostname)


def _send(url: str, message: str, timeout: float) -> str | None:
    """Return what went wrong, in words that do not hold the URL."""
    from urllib import error, request

    class NoRedirects(request.HTTPRedirectHandler):  # Following one would drop the message.
        def redirect_request(self, *args: Any, **kwargs: Any) -> None:
            return None

    # Slack reads <...> as a link or a mention, and asks for just these three escapes.
    body = json.dumps({"text": html.escape(message, quote=False), "mrkdwn": False}).encode()
    try:
        post = request.Request(url, body, {"Content-Type": "application/json"})
        request.build_opener(NoRedirects).open(post, timeout=timeout).close()
    except error.HTTPError as failure:
        failure.close()
        return f"the server answered {failure.code}"
    except Exception as failure:
        cause = getattr(failure, "reason", failure)
        return str(cause) if isinstance(cause, OSError) else type(failure).__name__
    return None
