"""Leaving secrets out of what is shown or saved: messages, printed lines, configs and snapshots."""

import re
import traceback
import urllib.parse
from typing import Any, NoReturn

MARK = "REDACTED"

_NAMES = "sig|signature|token|key|secret|password|passwd|pwd|credential|auth|authorization"
_END = r"""[^\s&#'"]*[^\s&#'".,:;)]"""
# The secret is the second group of each.
_PATTERNS = [
    re.compile(r"(://[^\s/:@\[]*:)(?![0-9]*[/\\])([^\s@]+(?:@[^\s@/]*)*)(?=@)"),
    # A token in place of the user's name. Azure has a container's name there.
    re.compile(r"(://)([^\s/:@]{32,})(?=@(?![\w.-]+\.core\.windows\.net))"),
    re.compile(rf"([?&][\w.-]*(?:{_NAMES})=)({_END})", re.IGNORECASE),
    re.compile(r"""(https?://(?:hooks\.[\w.-]+|[^\s'"]+?/webhooks)/)([^\s'"]*[^\s'".,:;)])"""),
]
# The names of attributes that hold nothing but a secret. A bare "token" may be a word of a text.
_SECRET_NAME = re.compile(
    r"(password|passwd|secret|authorization|(api|access|secret|private).?key"
    r"|(api|access|auth|bearer|bot|hf|hub|session).?token)$",
    re.IGNORECASE,
)
# A shorter one could be part of any text.
_SHORTEST = 6
_known: set[str] = set()


def redacted(text: str, about: str = "") -> str:
    """Replace the passwords and signatures of URLs, and whatever was declared to be secret.

    A library's message `about` a URL may quote its password without the rest.
    """
    found = [match[2] for pattern in _PATTERNS for match in pattern.finditer(about)]
    for secret in sorted({*_known, *found, *map(urllib.parse.unquote, found)}, key=len)[::-1]:
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, MARK)
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\1{MARK}", text)
    return text


def withheld(value: Any, name: str) -> Any:
    """Return a value, or the mark if it is a text whose name says that it is a secret."""
    return MARK if type(value) is str and value and _SECRET_NAME.search(name) else value


def redacted_urls(value: Any) -> Any:
    """Redact the texts that hold a URL, in lists, tuples and dicts too."""
    if isinstance(value, str):
        return redacted(value) if "://" in value else value
    if isinstance(value, dict):
        return {redacted_urls(key): redacted_urls(x) for key, x in value.items()}
    return list(map(redacted_urls, value)) if isinstance(value, list | tuple) else value


def raise_from(error: Exception, cause: Exception, about: str = "") -> NoReturn:
    """Raise an error with its cause, unless a traceback of that might show a secret."""
    shown = about + "".join(traceback.format_exception(cause))
    if redacted(shown) == shown:
        raise error from cause
    try:
        raise error from None
    finally:
        error.__context__ = None


def declare_secret(text: str) -> None:
    """Redact this text from now on, as nothing in a webhook's URL need show that it is one."""
    _known.add(text)
