"""The interfaces of the vectorizer's per-column encoders and of its options."""

from typing import NamedTuple, Protocol

import pandas as pd

from oofkit.features.matrix import SparseMatrix
from oofkit.metrics import Array


class Column(NamedTuple):
    """A numeric column, or a sparse block. It holds category codes if `level_count` is not 0."""

    name: str
    values: Array | SparseMatrix
    level_count: int = 0
    group_codes: Array | None = None


class ColumnEncoder(Protocol):
    """Converts one input column to numeric columns."""

    def fit_transform(self, series: pd.Series) -> list[Column]:
        """Fit on `series` and return its numeric columns."""

    def transform(self, series: pd.Series) -> list[Column]:
        """Return the same columns as `fit_transform` did."""


class VectorizerOption:
    """Base class of the feature steps that change how columns are vectorized.

    A subclass is a frozen dataclass. It uses no labels, so it runs once for all folds.
    """

    def is_categorical(self, series: pd.Series) -> bool:
        """Return whether a numeric column is to be encoded as a category."""
        return False

    def create_text_encoder(self, name: str) -> ColumnEncoder | None:
        """Return a further encoder for the text column `name`, if the option adds one."""
        return None

    def digest_inputs(self) -> list[str]:
        """Return digests of the local files that the option reads, for cache keys."""
        return []
