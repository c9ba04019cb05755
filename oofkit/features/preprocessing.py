"""Imputation, one-hot encoding, scaling and a spline basis, for models that need plain numbers."""

from typing import Literal, Self

import numpy as np

from oofkit.arrays import Array, subsample_rows
from oofkit.features.matrix import FeatureMatrix

type Scale = Literal["none", "standard", "robust"]

MAX_FIT_ROWS = 50_000  # Estimates a quantile to a fraction of a percent.
MAX_ONE_HOT_COLUMNS = 400  # A dense model's time grows with its columns.
MIN_ONE_HOT_LEVELS = 4  # However many columns share that limit.
MIN_MISSING_FRACTION = 0.005  # A rarer indicator is nearly constant.
SCALE_EPSILON = 1e-12  # A smaller spread is rounding error.
SOFT_CLIP_BOUND = 3  # As in RealMLP (Holzmüller et al., 2024).
MAX_SCALED_VALUE = 1e15  # Its square is finite in single precision.
MIN_KNOT_COUNT = 3  # Two knots would only repeat the column.


class NumericPreprocessor:
    """Imputes medians, scales numeric columns and one-hot encodes frequent categories.

    Parameters
    ----------
    scale : {"none", "standard", "robust"}
        "robust" uses the median and the interquartile range, and then clips smoothly.
    max_levels : int, default=32
        Maximum number of one-hot columns per category. With 0, codes are treated as numbers.
    impute : bool, default=True
        Replace missing values with the median. Scaled output also gets missing-value indicators.

    Attributes
    ----------
    numeric_count : int
        Number of leading output columns that are numeric. The others are indicators.
    source_indices : list of int
        The input column of each output column.
    feature_names : list of str
        The name of each output column.
    """

    def __init__(self, scale: Scale, max_levels: int = 32, *, impute: bool = True) -> None:
        self.scale = scale
        self.max_levels = max_levels
        self.impute = impute

    def fit(self, matrix: FeatureMatrix) -> Self:
        """Compute the statistics of a subsample of `matrix`."""
        sample = matrix.values[subsample_rows(len(matrix), MAX_FIT_ROWS)]
        categorical_indices = matrix.categorical_indices if self.max_levels else []
        self._numeric_indices = sorted({*range(sample.shape[1])} - {*categorical_indices})
        numbers = sample[:, self._numeric_indices].astype(np.float64)
        missing_fractions = np.isnan(numbers).mean(axis=0)
        self._fit_scaling(numbers)
        self._indicator_indices = [
            index
            for index, fraction in zip(self._numeric_indices, missing_fractions, strict=True)
            if self.impute and self.scale != "none" and fraction > MIN_MISSING_FRACTION
        ]
        self._one_hot_codes = []
        for index in categorical_indices:
            counts = np.bincount(sample[:, index].astype(np.intp))
            level_budget = max(MAX_ONE_HOT_COLUMNS // len(categorical_indices), MIN_ONE_HOT_LEVELS)
            frequent_codes = np.argsort(-counts, kind="stable")[
                : min(self.max_levels, level_budget)
            ]
            self._one_hot_codes += [
                (index, code) for code in sorted(frequent_codes) if counts[code]
            ]
        self.numeric_count = len(self._numeric_indices)
        self.source_indices = [
            *self._numeric_indices,
            *self._indicator_indices,
            *(index for index, _ in self._one_hot_codes),
        ]
        self.feature_names = [
            *(matrix.names[index] for index in self._numeric_indices),
            *(f"{matrix.names[index]} missing" for index in self._indicator_indices),
            *(f"{matrix.names[index]} {code}" for index, code in self._one_hot_codes),
        ]
        return self

    def transform(self, matrix: FeatureMatrix, dtype: type | None = None) -> Array:
        """Return an array of shape `(rows, len(feature_names))`, by default of `matrix`'s dtype."""
        values = matrix.values
        output = np.empty((len(values), len(self.source_indices)), dtype or values.dtype, order="F")
        for position, index in enumerate(self._numeric_indices):
            column = values[:, index]
            if self.impute:
                column = np.where(np.isnan(column), self._medians[position], column)
            if self.scale != "none":
                column = (column - self._centers[position]) / self._scales[position]
            if self.scale == "robust":
                # Unlike a hard clip, this keeps the order of outliers.
                column = column.clip(-MAX_SCALED_VALUE, MAX_SCALED_VALUE)
                column /= np.sqrt(1 + np.square(column / SOFT_CLIP_BOUND))
            output[:, position] = column
        for position, index in enumerate(self._indicator_indices, self.numeric_count):
            output[:, position] = np.isnan(values[:, index])
        one_hot_start = self.numeric_count + len(self._indicator_indices)
        for position, (index, code) in enumerate(self._one_hot_codes, one_hot_start):
            output[:, position] = values[:, index] == code
        return output

    def _fit_scaling(self, numbers: Array) -> None:
        numbers[:, np.isnan(numbers).all(axis=0)] = 0
        # Sorting is faster than partitioning where values repeat.
        quartiles = np.nanquantile(np.sort(numbers, 0), [0.25, 0.5, 0.75], axis=0).reshape(3, -1)
        lower, self._medians, upper = quartiles
        numbers = np.where(np.isnan(numbers), self._medians, numbers)
        if self.scale == "robust":
            self._centers = self._medians
            scales = np.where(upper > lower, upper - lower, np.ptp(numbers, axis=0) / 2)
        else:
            self._centers = numbers.mean(axis=0)
            scales = numbers.std(axis=0)
        self._scales = np.where(scales > SCALE_EPSILON, scales, 1)


class PiecewiseLinearEncoder:
    """A linear spline basis: each output rises from 0 to 1 between two quantiles of an input.

    Parameters
    ----------
    knot_count : int
        Number of quantile intervals per input column.
    max_columns : int, default=600
        Approximate bound on the number of outputs. It lowers `knot_count` for a wide input.
    """

    def __init__(self, knot_count: int, max_columns: int = 600) -> None:
        self.knot_count = knot_count
        self.max_columns = max_columns

    @property
    def output_count(self) -> int:
        """Number of output columns."""
        return len(self._source_indices)

    def fit(self, values: Array) -> Self:
        """Place knots at quantiles of `(rows, columns)` values. A binary column gets none."""
        sample = values[subsample_rows(len(values), MAX_FIT_ROWS)]
        interval_count = max(min(self.knot_count, self.max_columns // max(values.shape[1], 1)), 1)
        ranks = np.linspace(0, len(sample) - 1, interval_count + 1).round().astype(np.intp)
        source_indices: list[int] = []
        starts: list[float] = []
        widths: list[float] = []
        for index, column in enumerate(sample.T):
            knots = np.unique(np.sort(column)[ranks])
            if len(knots) >= MIN_KNOT_COUNT:
                source_indices += [index] * (len(knots) - 1)
                starts.extend(knots[:-1])
                widths.extend(np.diff(knots))
        self._source_indices = np.array(source_indices, np.intp)
        self._starts = np.array(starts, np.float32)
        self._widths = np.array(widths, np.float32)
        return self

    def transform(self, values: Array) -> Array:
        """Return the basis, of shape `(rows, output_count)`."""
        return np.clip((values[:, self._source_indices] - self._starts) / self._widths, 0, 1)
