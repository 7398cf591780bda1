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
    batch_sampler = getattr(batches, "batch_sampler", None)
    if type(batch_sampler).__name__ != "BatchSampler":  # The one that PyTorch's DataLoader makes.
        return batches
    loader, batch_sampler = copy.copy(batches), copy.copy(batches.batch_sampler)
    if type(batch_sampler.sampler).__name__ in _SHUFFLERS:
        batch_sampler.sampler = getattr(batch_sampler.sampler, "indices", None)
        batch_sampler.sampler = (
            range(len(batches.dataset)) if batch_sampler.sampler is None else batch_sampler.sampler
        )
    batch_sampler.drop_last = False
    vars(loader).update(batch_sampler=batch_sampler, drop_last=False, _iterator=None)
    return loader
