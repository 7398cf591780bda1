"""Settings that come from the environment."""

import logging
import os
from pathlib import Path

from pullback._base.errors import ArgumentError

MOST_THREADS = 1024

logger = logging.getLogger("pullback")


def starts_eager() -> bool:
    return os.environ.get("PULLBACK_EAGER", "").lower() not in ("", "0", "false")


def uses_matrix_unit() -> bool:
    return os.environ.get("PULLBACK_AMX", "").lower() not in ("0", "false")


def device() -> str:
    return os.environ.get("PULLBACK_DEVICE", "").strip()


def threads() -> int | None:
    text = os.environ.get("PULLBACK_THREADS", "").strip()
    if not text:
        return None
    if not (text.isdecimal() and 1 <= int(text) <= MOST_THREADS):
        raise ArgumentError(
            f"PULLBACK_THREADS must be a whole number from 1 to {MOST_THREADS}, not {text!r}."
        )
    return int(text)


def cache_folder() -> Path:
    import platformdirs

    chosen = os.environ.get("PULLBACK_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("pullback")


def configure_logging() -> None:
    if level := os.environ.get("PULLBACK_LOG_LEVEL", "").upper():
        if level not in logging.getLevelNamesMapping():
            raise ArgumentError(
                f"PULLBACK_LOG_LEVEL must be DEBUG, INFO, WARNING or ERROR, not {level!r}."
            )
        logger.setLevel(level)
        logger.addHandler(logging.StreamHandler())
