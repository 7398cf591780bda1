"""Finding the secrets among a config's entries, without building any."""

from collections.abc import Iterator
from typing import Any

from pullback._base.redaction import MARK, declare_secret, redacted
from pullback.config._syntax import REFERENCE, Keys, descend, maker_of, references_in, walk


def declare_webhooks(tree: dict[str, Any]) -> None:
    """Keep their URLs out of errors, even before a webhook is built."""
    for keys in _secret_entries(tree):
        if "://" in (text := str(descend(tree, keys)[1])):
            declare_secret(text)


def without_secrets(tree: dict[str, Any]) -> dict[str, Any]:
    secret = _secret_entries(tree)

    def copied(keys: Keys, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: copied((*keys, key), item) for key, item in value.items()}
        if isinstance(value, list):
            return [copied((*keys, str(place)), item) for place, item in enumerate(value)]
        if keys in secret:
            return MARK
        return redacted(value) if isinstance(value, str) else value

    return {key: copied((key,), value) for key, value in tree.items()}


def _secret_entries(tree: dict[str, Any]) -> set[Keys]:
    """Return the entries that a webhook's URL, or the secret part of another, is made of."""
    waiting, seen, found = list(_starts(tree)), set(), set()
    while waiting:
        keys, value = descend(tree, wanted := waiting.pop())
        if keys == wanted and keys not in seen and isinstance(value, str):
            seen.add(keys)
            if not REFERENCE.fullmatch(value):
                found.add(keys)
            waiting += [tuple(name.split(".")) for name in references_in(value)]
    return found


def _starts(tree: dict[str, Any]) -> Iterator[Keys]:
    for keys, value in walk(tree):
        if (maker := maker_of(value)) and str(value[maker]).endswith("Webhook"):
            yield from [(*keys, "url"), (*keys, "args", "0")]
        elif names := references_in(value):
            left = references_in(redacted(value))
            yield from (tuple(name.split(".")) for name in names if name not in left)
