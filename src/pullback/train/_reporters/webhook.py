"""Messages to a chat channel."""

import contextlib
import html
import json
import time
import urllib.parse
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from pullback._base.errors import ArgumentError, warn
from pullback._base.redaction import MARK, declare_secret, redacted
from pullback.train import _strategy
from pullback.train._events import Callback, Event, Order
from pullback.train._reporters import text
from pullback.train._triggers import Every, as_trigger, fires

_MOST_LINES = 20
_MOST_CHARACTERS = 1000
_LONGEST_WAIT = 60.0  # At the end of a fit, for a server that has too many requests.


class _Failure(NamedTuple):
    cause: str  # In words that do not hold the URL.
    retry_after: float | None = None


class Webhook(Callback):
    """Post to a Slack-compatible webhook as a fit starts, ends or fails, and at each `trigger`.

    The default is after each epoch. Each message starts with `title`. Posts go out in the
    background, and a failure is a warning. The URL is a secret, so it is never saved or shown.

    The body of a post is `{"text": ...}`. The end of a fit waits for up to two posts of `timeout`
    seconds each. A post that gets the status 429 is sent again after `Retry-After`, for which the
    end of a fit waits up to a minute.
    """

    order = Order.READS

    def __init__(
        self, url: str, trigger: Any = None, *, title: str = "Training", timeout: float = 10.0
    ) -> None:
        if is_left_out := isinstance(url, str) and MARK in url:
            warn("A saved config lacks the webhook's URL. To get posts, give it as an override.")
        elif not _is_web_address(url):
            raise ArgumentError("A webhook's URL must start with https:// or http:// and a host.")
        if not isinstance(timeout, int | float) or not timeout > 0:
            raise ArgumentError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        self.trigger = as_trigger(Every(epochs=1) if trigger is None else trigger)
        declare_secret(url)
        self._url, self._title, self._timeout = url, title, timeout
        self._is_silent = is_left_out
        self._waiting: list[str] = []
        self._sent: list[str] = []
        self._not_before = 0.0
        self._post: Future[_Failure | None] | None = None
        self._problem: str | None = None
        self._fitting = False

    def before_fit(self, run: Any) -> None:
        self._fitting = True
        self._say(f"started at epoch {run.epoch}, step {run.step}")

    def after_batch(self, run: Any) -> None:
        if self._fitting and run.training and fires(self.trigger, Event.AFTER_BATCH, run):
            self._say(", ".join(text.named_numbers({"step": run.step, **run.recent()})))
        elif self._waiting if self._post is None else self._post.done():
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
        deadline = time.monotonic() + _LONGEST_WAIT
        while self._post is not None or self._waiting:
            if self._post is None and self._not_before > deadline:
                self._waiting = []
                warn("The last post to the webhook is lost: the server keeps answering 429.")
            elif self._post is None:
                time.sleep(max(0.0, self._not_before - time.monotonic()))
            self._advance()

    def _say(self, message: str) -> None:
        """One post is under way at a time. What is said meanwhile goes out together."""
        if self._is_silent or not _strategy.chosen().is_writer:
            return
        line = redacted(f"{self._title}: {message}")[:_MOST_CHARACTERS]
        self._waiting = [*self._waiting, line][-_MOST_LINES:]
        if self._post is None or self._post.done():
            self._advance()

    def _advance(self) -> None:
        """Wait for the post under way, and start the next."""
        post, self._post = self._post, None
        failure = None if post is None else post.result()
        if failure and failure.retry_after is not None:
            self._waiting = [*self._sent, *self._waiting][-_MOST_LINES:]
            self._not_before = time.monotonic() + failure.retry_after
        elif post is not None:
            earlier, self._problem = self._problem, failure.cause if failure else None
            if self._problem not in (None, earlier):
                warn(f"A post to the webhook failed: {self._problem}. Training goes on.")
        if self._waiting and time.monotonic() >= self._not_before:
            sender = ThreadPoolExecutor(1, "webhook")
            self._post = sender.submit(_send, self._url, "\n".join(self._waiting), self._timeout)
            sender.shutdown(wait=False)
            self._sent, self._waiting = self._waiting, []


def _is_web_address(url: Any) -> bool:
    try:
        parts = urllib.parse.urlsplit(url) if isinstance(url, str) else None
    except ValueError:
        return False
    return parts is not None and parts.scheme in ("http", "https") and bool(parts.hostname)


def _send(url: str, message: str, timeout: float) -> _Failure | None:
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
        wait = (
            _seconds_until(failure.headers.get("Retry-After", "")) if failure.code == 429 else None
        )
        return _Failure(f"the server answered {failure.code}", wait)
    except Exception as failure:
        cause = getattr(failure, "reason", failure)
        return _Failure(str(cause) if isinstance(cause, OSError) else type(failure).__name__)
    return None


def _seconds_until(retry_after: str) -> float:
    """The header is a number of seconds or a date. Some pause is needed even if it is neither."""
    from email.utils import parsedate_to_datetime

    with contextlib.suppress(ValueError):
        return max(0.1, float(retry_after))
    with contextlib.suppress(ValueError):
        return max(0.1, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return 2.0
