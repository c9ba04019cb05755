"""Target means of groups: cross-fitted inside the fold, or taken from the original dataset."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import ClassVar, NamedTuple, Self, override

import numpy as np
import pandas as pd

from oofkit.arrays import Array, subsample_rows
from oofkit.features.base import MAX_ENCODED_ELEMENTS, Encoder, FoldData
from oofkit.features.column_roles import is_irregular
from oofkit.features.matrix import MIN_CATEGORICAL_LEVELS, FeatureMatrix
from oofkit.tasks import LearningTask
from oofkit.tasks.labels import INNER_FOLD_COUNT

MAX_QUANTILE_ROWS = 20_000  # Estimates a bin's edge to under one percent.

MAX_ENCODED_COLUMNS = 160  # A booster's time grows with its columns.
MIN_ENCODED_LEVELS = 5  # A tree separates fewer levels by itself.
MIN_DISTINCT_NUMBERS = 10  # The same holds for numbers, whose order helps the tree.
MIN_ROWS_PER_NUMBER = 5  # The mean of fewer rows is mostly noise.
MIN_ROWS_PER_CODE = 3  # With fewer, most rows have no neighbor in their group.
OMITTED_FOLD_COUNT = 3
"""The inner folds that do not encode a row. With only its own omitted, a tree that identifies the
group could subtract the encoding from the group's total, and read that fold's labels."""
SMOOTHING_RANGE = (1, 30)  # In rows. The estimate is noisy, and can be negative.
DIGIT_TOLERANCE = 2e-7  # Just above the relative rounding error of single precision.
VARIANCE_EPSILON = 1e-12  # Guards a division by zero.


@dataclass(frozen=True, eq=False)
class Discretizer:
    """Maps one column to codes: its categories, `distinct_values`, bins, or one decimal digit.

    Bins lie between `edges`. The digit is that of the power `digit_exponent` of ten.

    Codes are below `code_count`, except that an unseen value gets `code_count` itself.
    """

    column_index: int
    code_count: int
    distinct_values: Array | None = None
    edges: Array | None = None
    digit_exponent: int | None = None

    @property
    def has_levels(self) -> bool:
        """Whether each value has its own code, so that a new value can be unseen."""
        return self.edges is None and self.digit_exponent is None

    @classmethod
    def fit_transform(
        cls, matrix: FeatureMatrix, column_index: int, bin_count: int = 0
    ) -> tuple[Self, Array]:
        """Return a discretizer and its codes: one per value, or about `bin_count` quantile bins."""
        values = matrix.values[:, column_index]
        if matrix.level_counts[column_index]:
            discretizer = cls(column_index, matrix.level_counts[column_index])
        elif bin_count:
            sample = np.sort(values[subsample_rows(len(values), MAX_QUANTILE_ROWS)])
            edges = np.unique(sample[np.arange(1, bin_count) * len(sample) // bin_count])
            discretizer = cls(column_index, len(edges) + 2, edges=edges)
        else:
            codes, distinct_values = pd.factorize(values, use_na_sentinel=False)
            return cls(column_index, len(distinct_values), distinct_values), codes
        return discretizer, discretizer.transform(matrix)

    def transform(self, matrix: FeatureMatrix) -> Array:
        """Return the code of each row."""
        values = matrix.values[:, self.column_index]
        if self.digit_exponent is not None:
            # The factor undoes the rounding of a value such as 0.3 to just below it.
            scaled = np.abs(values, dtype=np.float64) * (1 + DIGIT_TOLERANCE)
            digits = scaled / 10.0**self.digit_exponent % 10
            return np.nan_to_num(digits, nan=self.code_count).astype(np.int64)
        if self.edges is not None:
            return np.where(np.isnan(values), 0, self.edges.searchsorted(values, "right") + 1)
        if self.distinct_values is not None:
            codes = pd.Index(self.distinct_values).get_indexer(values)
            return np.where(codes < 0, self.code_count, codes)
        return values.astype(np.int64)


def combine_codes(discretizers: Sequence[Discretizer], code_arrays: Sequence[Array]) -> Array:
    """Return one integer per row that identifies its combination of codes."""
    combined = code_arrays[0].astype(np.int64)
    for discretizer, codes in zip(discretizers[1:], code_arrays[1:], strict=True):
        combined = combined * (discretizer.code_count + 1) + codes
    return combined


class GroupingKey(NamedTuple):
    """One or more discretized columns, and the result of `combine_codes` for the fold's rows."""

    name: str
    discretizers: tuple[Discretizer, ...]
    codes: Array


class _LookupTable(NamedTuple):
    """Each array of `columns` has one value per group code, and then the default."""

    discretizers: tuple[Discretizer, ...]
    group_codes: Array
    columns: dict[str, Array]
    count_name: str = ""


@dataclass(frozen=True)
class FittedTargetEncoding:
    """The mean target, and optionally the row count, of each group of each key."""

    tables: tuple[_LookupTable, ...]

    def transform(self, matrix: FeatureMatrix) -> FeatureMatrix:
        """Look up each row's group. An unseen one gets the mean, and its count among these rows."""

        @cache
        def discretize_column(discretizer: Discretizer) -> Array:
            return discretizer.transform(matrix)

        columns: dict[str, Array] = {}
        for table in self.tables:
            code_arrays = [discretize_column(discretizer) for discretizer in table.discretizers]
            codes = combine_codes(table.discretizers, code_arrays)
            group_indices = pd.Index(table.group_codes).get_indexer(codes)
            columns |= {name: values[group_indices] for name, values in table.columns.items()}
            if table.count_name and (is_unseen := group_indices < 0).any():
                keys = pd.DataFrame(
                    {
                        index: matrix.get_groups(item.column_index) if item.has_levels else codes
                        for index, (item, codes) in enumerate(
                            zip(table.discretizers, code_arrays, strict=True)
                        )
                    }
                )[is_unseen]
                groups = keys.groupby(list(keys), sort=False, dropna=False).ngroup().to_numpy()
                columns[table.count_name][is_unseen] = np.bincount(groups)[groups]
        return FeatureMatrix.from_columns(columns, len(matrix), dtype=np.float32)


@dataclass(frozen=True)
class TargetEncoding(Encoder):
    """Adds the smoothed mean target of each category, cross-fitted inside the fold.

    Parameters
    ----------
    numbers : bool, default=False
        Also encode numeric columns whose values repeat, with each value as a category.
    """

    version: ClassVar[int] = 2
    numbers: bool = False

    @override
    def fit_transform(self, fold: FoldData) -> tuple[FittedTargetEncoding, FeatureMatrix]:
        return encode_keys(fold, self._generate_keys(fold.matrix), with_counts=False)

    def _generate_keys(self, matrix: FeatureMatrix) -> Iterator[GroupingKey]:
        yield from generate_category_keys(matrix, MIN_ENCODED_LEVELS)
        for index, level_count in enumerate(matrix.level_counts):
            if self.numbers and not level_count:
                discretizer, codes = Discretizer.fit_transform(matrix, index)
                max_count = len(matrix) / MIN_ROWS_PER_NUMBER + 1
                if MIN_DISTINCT_NUMBERS <= discretizer.code_count < max_count:
                    yield GroupingKey(matrix.names[index], (discretizer,), codes)


@dataclass(frozen=True)
class ValueEncoding(Encoder):
    """Adds the mean target and the row count of each value of the numbers with irregular effects.

    In a synthetic table, a value points to the source's rows that had it. Trees isolate few values.
    """

    @override
    def fit_transform(self, fold: FoldData) -> tuple[FittedTargetEncoding, FeatureMatrix]:
        return encode_keys(fold, self._generate_keys(fold), with_counts=True)

    def _generate_keys(self, fold: FoldData) -> Iterator[GroupingKey]:
        outputs = np.ascontiguousarray(fold.simplified_target.outputs.T)
        for index, values in enumerate(fold.X_train.values.T):
            value_count = 0 if fold.matrix.level_counts[index] else len(np.unique(values))
            is_repeated = MIN_DISTINCT_NUMBERS < value_count < len(values) / MIN_ROWS_PER_CODE
            if is_repeated and is_irregular(values, outputs):
                discretizer, codes = Discretizer.fit_transform(fold.matrix, index)
                yield GroupingKey(fold.matrix.names[index], (discretizer,), codes)


def generate_category_keys(matrix: FeatureMatrix, min_levels: int = 0) -> Iterator[GroupingKey]:
    """Yield a key for each categorical column, in order of decreasing cardinality."""
    for index in sorted(matrix.categorical_indices, key=lambda index: -matrix.level_counts[index]):
        if matrix.level_counts[index] >= min_levels:
            discretizer, codes = Discretizer.fit_transform(matrix, index)
            yield GroupingKey(matrix.names[index], (discretizer,), codes)


def encode_keys(
    fold: FoldData, keys: Iterable[GroupingKey], *, with_counts: bool
) -> tuple[FittedTargetEncoding, FeatureMatrix]:
    """Target-encode as many of the leading `keys` as the memory bound allows."""
    outputs = fold.simplified_target.outputs.T
    row_count = len(fold.matrix)
    max_columns = min(MAX_ENCODED_ELEMENTS // row_count, MAX_ENCODED_COLUMNS)
    tables = []
    columns = {}
    for key in islice(keys, max_columns // (len(outputs) + with_counts)):
        group_indices, group_codes = pd.factorize(key.codes)
        group_columns = {}
        for output_index, y in enumerate(outputs):
            name = f"{key.name} target" + (f" {output_index}" if len(outputs) > 1 else "")
            # One more group than was seen: it has no rows, so it gets the overall mean.
            group_columns[name], columns[name] = _compute_group_means(
                group_indices, len(group_codes) + 1, y, fold
            )
        name = f"{key.name} count" if with_counts else ""
        if with_counts:
            group_columns[name] = np.append(np.bincount(group_indices), 1).astype(np.float32)
            columns[name] = group_columns[name][group_indices]
        tables.append(_LookupTable(key.discretizers, group_codes, group_columns, name))
    matrix = FeatureMatrix.from_columns(columns, row_count, dtype=np.float32)
    return FittedTargetEncoding(tuple(tables)), matrix


def _compute_group_means(
    group_indices: Array, group_count: int, y: Array, fold: FoldData
) -> tuple[Array, Array]:
    """Return each group's smoothed mean, and each row's encoding.

    Each inner fold is encoded from most of the others, or under time order from the earlier ones.
    """
    target = fold.target
    train_groups = group_indices[: len(y)]
    weights = np.ones(len(y)) if target.sample_weight is None else target.sample_weight
    prior = np.average(y, weights=weights)
    residuals = weights * (y - prior)
    fold_ids = target.inner_fold_ids.astype(np.intp)
    cells = fold_ids * group_count + train_groups
    sums, counts = (
        np.bincount(cells, values, INNER_FOLD_COUNT * group_count).reshape(INNER_FOLD_COUNT, -1)
        for values in (residuals, weights)
    )
    smoothing = _estimate_smoothing(sums.sum(axis=0), counts.sum(axis=0), y - prior, weights)
    group_means = sums.sum(axis=0) / (counts.sum(axis=0) + smoothing)
    encoded = group_means[group_indices]
    is_source = fold.select_source_folds(OMITTED_FOLD_COUNT)
    encoded[: len(y)] = (is_source @ sums / (is_source @ counts + smoothing)).take(cells)
    return (group_means + prior).astype(np.float32), (encoded + prior).astype(np.float32)


def _estimate_smoothing(sums: Array, counts: Array, residuals: Array, weights: Array) -> float:
    """Estimate the ratio of within-group to between-group variance, by the method of moments."""
    weighted_residuals = weights * residuals
    variance = weighted_residuals @ residuals / counts.sum()
    pair_weight = counts @ counts - weights @ weights
    between_variance = (sums @ sums - weighted_residuals @ weighted_residuals) / max(pair_weight, 1)
    ratio = (variance - between_variance) / max(between_variance, VARIANCE_EPSILON)
    return float(np.clip(ratio, *SMOOTHING_RANGE))


@dataclass(frozen=True)
class OriginalTargetMeans:
    """For each column and value, the smoothed mean target of the original rows with that value.

    It uses no label of the competition, so it is fitted once for all folds.
    """

    means_by_column: dict[Hashable, pd.DataFrame]

    @classmethod
    def fit(cls, table: pd.DataFrame, original_y: Array, targets: tuple[LearningTask, ...]) -> Self:
        """Fit on `table`, whose last rows are the original ones.

        Parameters
        ----------
        table : DataFrame
            The competition's rows, followed by the original rows.
        original_y : ndarray of shape (original_rows, targets)
            Class indices, or values on the training scale. NaN marks a missing label.
        targets : tuple of LearningTask
            The schema of each column of `original_y`.

        Returns
        -------
        OriginalTargetMeans
        """
        indicators = (t.encode_indicators(y) for t, y in zip(targets, original_y.T, strict=True))
        outputs = pd.concat(map(pd.DataFrame, indicators), axis=1)
        competition_count = len(table) - len(original_y)
        means_by_column: dict[Hashable, pd.DataFrame] = {}
        for name, series in table.items():
            if len(means_by_column) * outputs.shape[1] >= MAX_ENCODED_COLUMNS:
                break
            codes, values = pd.factorize(series, use_na_sentinel=False)
            original_codes = codes[competition_count:]
            is_shared = np.isin(codes[:competition_count], original_codes).any()
            if len(values) >= MIN_CATEGORICAL_LEVELS and is_shared:
                groups = outputs.groupby(original_codes)
                means = (groups.sum() + outputs.mean()) / (groups.count() + 1)
                means.index = values[means.index]
                means.columns = [f"original {output} by {name}" for output in outputs]
                means_by_column[name] = means
        return cls(means_by_column)

    def transform(self, table: pd.DataFrame) -> pd.DataFrame:
        """Look up each row's means. A value that no original row has gives NaN."""
        frames = [
            means.reindex(table[name]).set_axis(table.index)
            for name, means in self.means_by_column.items()
        ]
        return pd.concat([table[[]], *frames], axis=1)
