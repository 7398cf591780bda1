"""Running the user's code once more than the script asks for, without changing the run."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator

from pullback._base.shared_generators import preserved
from pullback.data import _randomness
from pullback.train._backup import Backup


@contextlib.contextmanager
def without_side_effects(backup: Backup) -> Iterator[None]:
    """Run the user's code in silence and with fixed random draws, and undo what it changes."""
    generators = _randomness.generators_of({}) | backup.generators
    level = logging.root.manager.disable
    logging.disable()
    try:
        with (
            preserved(list(generators.values())),
            _randomness.keyed(0, generators),
            contextlib.redirect_stdout(io.StringIO()),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        logging.disable(level)
        backup.restore()
