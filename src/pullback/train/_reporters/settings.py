"""A run's settings, as its snapshots note them, in the form that people compare."""

import re
from collections.abc import Mapping
from typing import Any

from pullback._base.redaction import redacted_urls

_REPORTERS = "Snapshots|Log|Curves|Progress|PrintedTable|TensorBoard|Webhook|Statistics|SaveConfig"
_NO_SETTING = re.compile(
    rf"callbacks\.({_REPORTERS})\b|callbacks\..*\.(best|waited|watched|firings)$|loaders\.valid\."
)
_FIRST = ("optimizer", "loaders", "learner", "callbacks")  # A model may have thousands.


def plain_settings(noted: Mapping[str, Any]) -> dict[str, Any]:
    """Return numbers and texts by short names. An object or a function stands for its name."""
    found = {}
    for path in sorted(noted, key=_sort_key):
        value = noted[path]
        if isinstance(value, dict):
            value = value.get("object", value.get("script"))
        is_trainable = path.endswith(".frozen") and not value
        if not (value is None or value == [] or is_trainable or _NO_SETTING.match(path)):
            found[re.sub(r"^(learner|loaders\.train|callbacks)\.", "", path)] = value
    return dict(redacted_urls(found))


def _sort_key(path: str) -> int:
    part = path.partition(".")[0]
    return _FIRST.index(part) if part in _FIRST else len(_FIRST)
