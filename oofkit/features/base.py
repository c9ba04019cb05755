"""The interfaces of encoders, of the vectorizer's column encoders and of its options."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
import pandas as pd

from oofkit.arrays import Array
from oofkit.features.matrix import FeatureMatrix, SparseMatrix
from oofkit.tasks import TrainingTarget
from oofkit.tasks.labels import INNER_FOLD_COUNT

MAX_ENCODED_ELEMENTS = 120_000_000  # 480 MB in single precision, for one encoder and fold.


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

    A subclass is a frozen dataclass. It uses no labels, so it runs once for all folds. Its
    `version` is part of the cache key, as an `Encoder`'s is.
    """

    version: ClassVar[int] = 1

    def is_categorical(self, series: pd.Series) -> bool:
        """Return whether a numeric column is to be encoded as a category."""
        return False

    def create_text_encoder(self, name: str) -> ColumnEncoder | None:
        """Return a further encoder for the text column `name`, if the option adds one."""
        return None

    def digest_inputs(self) -> list[str]:
        """Return digests of the local files that the option reads, for cache keys."""
        return []


@dataclass(frozen=True)
class FoldData:
    """The input of an encoder in one fold.

    Attributes
    ----------
    matrix : FeatureMatrix
        The fold's training rows, followed by the rows to predict. Statistics that use no label,
        such as counts, may use all of them.
    target : TrainingTarget
        The labels of the training rows.
    """

    matrix: FeatureMatrix
    target: TrainingTarget

    @property
    def X_train(self) -> FeatureMatrix:
        """The training rows of `matrix`."""
        return self.matrix.take(slice(len(self.target.y)))

    @cached_property
    def simplified_target(self) -> TrainingTarget:
        """The target with rare classes merged or outlying values clipped."""
        return self.target.simplify()

    def select_source_folds(self, omitted_count: int = 1) -> Array:
        """Return which inner folds' labels may encode each inner fold, as a square boolean array.

        They are the earlier ones under time order, and otherwise all but `omitted_count`, which
        include the fold itself.
        """
        lags = np.subtract.outer(np.arange(INNER_FOLD_COUNT), np.arange(INNER_FOLD_COUNT))
        return lags > 0 if self.target.is_time_ordered else lags % INNER_FOLD_COUNT >= omitted_count


class FittedEncoder(Protocol):
    """The picklable state of an encoder that was fitted in one fold."""

    def transform(self, matrix: FeatureMatrix) -> FeatureMatrix:
        """Return the added columns for rows that were not trained on."""


class Encoder:
    """Base class of encoders. A subclass is a frozen dataclass that holds only parameters.

    An encoder is fitted once per fold and target, and every model shares the result.

    Attributes
    ----------
    version : int
        Part of the cache key. Increment it when equal inputs give other columns.
    required_options : tuple of VectorizerOption
        The options that produce the encoder's input. Their sparse block is hidden from the model.
    """

    version: ClassVar[int] = 1
    required_options: ClassVar[tuple[VectorizerOption, ...]] = ()

    def fit_transform(self, fold: FoldData) -> tuple[FittedEncoder, FeatureMatrix]:
        """Fit on one fold and compute the added columns.

        Parameters
        ----------
        fold : FoldData
            The fold's rows and the labels of its training rows.

        Returns
        -------
        fitted_encoder : FittedEncoder
            The state that encodes new rows.
        columns : FeatureMatrix
            The added columns for every row of `fold.matrix`. No training row's value depends on
            its own label, and the other rows' values equal those of `fitted_encoder.transform`.
        """
        raise NotImplementedError
