"""The one table of sample inputs for every op. Each table of rules is tested from it."""

import importlib
import pkgutil

from tests.samples.table import COMPUTING, SAMPLES

__all__ = ["COMPUTING", "SAMPLES"]

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
