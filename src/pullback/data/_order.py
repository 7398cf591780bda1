"""The order in which a source of batches gives its samples, whichever library it is from."""

import copy
from typing import Any

from pullback.data._loader import Loader

_SHUFFLERS = ("RandomSampler", "WeightedRandomSampler", "SubsetRandomSampler")


def in_source_order(batches: Any) -> Any:
    """Return a loader like this one that gives every sample once, in the order of its source."""
    if isinstance(batches, Loader):
        loader = copy.copy(batches)
        loader.shuffle = loader.drop_last = False
        loader._lengths = None
        return loader
    cutter = getattr(batches, "batch_sampler", None)
    if type(cutter).__name__ != "BatchSampler":  # The one that PyTorch's DataLoader makes.
        return batches
    loader, cutter = copy.copy(batches), copy.copy(batches.batch_sampler)
    if type(cutter.sampler).__name__ in _SHUFFLERS:
        cutter.sampler = getattr(cutter.sampler, "indices", None)
        cutter.sampler = range(len(batches.dataset)) if cutter.sampler is None else cutter.sampler
    cutter.drop_last = False
    vars(loader).update(batch_sampler=cutter, drop_last=False, _iterator=None)
    return loader
