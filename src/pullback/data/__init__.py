"""Loading data in batches: from arrays, data sets, streams, image folders and tables."""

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
    "DataError",
    "ImageFolder",
    "Loader",
    "Normalize",
    "RandomCrop",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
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
