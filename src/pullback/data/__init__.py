"""Loading data in batches: from arrays, data sets, streams, image folders and tables.

## Matching validation and prediction data

A learner matches the data of `valid`, `evaluate` and `predict` to its training data by name. Names
come from image folders, tables and data frames. They survive `np.asarray(table)`, `table["kind"]`,
`split`, `subset`, `concat` and `map`.

- If the second source has extra or reordered columns, the training data's are taken, in their
  order.
- If it has fewer or reordered classes or categories, they get the training data's numbers.
- A missing column, or a class or category that training lacks, is an error. `predict` ignores the
  labels.
- Different numbering is an error where it cannot be corrected: under a transform that the training
  data lacks, in another library's loader or data set that has `.classes`, or in a data set of your
  own that wraps one. Give both sources the same `classes` or `categories`.

An array that you compute from a table has no names. If two tables have the same columns in another
order or with other codes, the learner traces such arrays back to them by their contents. Arrays
that were converted or sliced, as by `x.astype(np.float32)` or `x[:, :-1]`, are then matched as
usual. Arrays that were scaled, or whose rows were picked or shuffled, give an error that names both
tables' columns. So does a slice of under 16 rows, or one beyond a table's first 262,144 cells.

For this to work, one of the two arrays must be recognisable by its names, by its rows, or by where
its columns rise and fall. The other must be recognisable too, unless every other table with the
same columns differs from the first. Nothing is traced if both arrays are shuffled and then scaled,
if both are shuffled labels, or if an array was assembled from separate columns or by another
library.
"""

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
