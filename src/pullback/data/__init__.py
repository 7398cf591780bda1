"""Loading data in batches."""

from pullback.data._loader import Loader

__all__ = ["Loader"]
