"""Loading data in batches: from arrays, data sets, streams, image folders and tables."""

import typing as _typing

from pullback._base import habits as _habits
from pullback.data._augmentation import ColorJitter, RandomErasing, RandomRotation
from pullback.data._collate import pad
from pullback.data._concat import concat
from pullback.data._errors import DataError
from pullback.data._graphs import join_graphs
from pullback.data._image_folder import ImageFolder
from pullback.data._image_transforms import (
    CenterCrop,
    Normalize,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
)
from pullback.data._loader import Loader
from pullback.data._sources import map, split, subset
from pullback.data._table import Table

__all__ = [
    "CenterCrop",
    "ColorJitter",
    "DataError",
    "ImageFolder",
    "Loader",
    "Normalize",
    "RandomCrop",
    "RandomErasing",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomVerticalFlip",
    "Resize",
    "Table",
    "concat",
    "join_graphs",
    "map",
    "pad",
    "split",
    "subset",
]

if not _typing.TYPE_CHECKING:  # A type checker would take any misspelt name as defined.
    __getattr__ = _habits.module_getattr(__name__, __all__)
