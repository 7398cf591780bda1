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

An array that you compute from a table has no names, and is never changed. The learner recognises
its columns by their values, and raises an error if they prove that the two sources differ in their
order or codes. It recognises:

- whole columns, even if they were converted, scaled, stacked or passed through pandas;
- rows that were sliced, picked or shuffled from `np.asarray(table)` with their values intact, and
  the labels beside them. That takes at least 16 distinct rows, and a few percent of a long table.

If it recognises nothing, as when rows were both picked and scaled, it warns of any two tables that
differ and could have given the arrays. Arrays that never came from a table cannot be checked, so
give the loader a data frame itself, and not its `to_numpy()`.
"""

import typing as _typing

from pullback._base import habits as _habits
from pullback.data._augmentation import ColorJitter, RandomErasing, RandomRotation
from pullback.data._collate import pad
from pullback.data._concat import concat
from pullback.data._derived import map, split, subset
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
