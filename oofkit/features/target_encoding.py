"""Target encoding, cross-fitted inside the fold so that no row is encoded with its own label."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import NamedTuple, override

import numpy as np
import pandas as pd

from oofkit.evaluation import INNER_FOLD_COUNT
from oofkit.features.base import MAX_ENCODED_ELEMENTS, Encoder, FoldData
from oofkit.features.discretization import Discretizer, combine_codes
from oofkit.features.matrix import FeatureMatrix
from oofkit.features.training_target import TrainingTarget
from oofkit.metrics import Array

MAX_ENCODED_COLUMNS = 160
MIN_ENCODED_LEVELS = 5
MIN_DISTINCT_NUMBERS = 10
MIN_ROWS_PER_NUMBER = 5
SMOOTHING_RANGE = (1, 30)
VARIANCE_EPSILON = 1e-12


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
                        index: matrix.get_groups(item.column_index) if item.edges is None else codes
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
    target = fold.simplified_target
    outputs = target.outputs.T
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
                group_indices, len(group_codes) + 1, y, target
            )
        name = f"{key.name} count" if with_counts else ""
        if with_counts:
            group_columns[name] = np.append(np.bincount(group_indices), 1).astype(np.float32)
            columns[name] = group_columns[name][group_indices]
        tables.append(_LookupTable(key.discretizers, group_codes, group_columns, name))
    matrix = FeatureMatrix.from_columns(columns, row_count, dtype=np.float32)
    return FittedTargetEncoding(tuple(tables)), matrix


def _compute_group_means(
    group_indices: Array, group_count: int, y: Array, target: TrainingTarget
) -> tuple[Array, Array]:
    """Return each group's smoothed mean, and each row's encoding.

    Each inner fold is encoded from the others, or under time order from the earlier ones.
    """
    train_groups = group_indices[: len(y)]
    weights = np.ones(len(y)) if target.sample_weight is None else target.sample_weight
    prior = np.average(y, weights=weights)
    residuals = weights * (y - prior)
    sums = np.bincount(train_groups, residuals, group_count)
    counts = np.bincount(train_groups, weights, group_count)
    smoothing = _estimate_smoothing(sums, counts, y - prior, weights)
    group_means = sums / (counts + smoothing)
    encoded = group_means[group_indices]
    for inner_fold in reversed(range(INNER_FOLD_COUNT)):
        rows = np.flatnonzero(target.inner_fold_ids == inner_fold)
        groups = train_groups[rows]
        other_sums = sums - np.bincount(groups, residuals[rows], group_count)
        other_counts = counts - np.bincount(groups, weights[rows], group_count)
        encoded[rows] = other_sums[groups] / (other_counts[groups] + smoothing)
        if target.is_time_ordered:
            sums = other_sums
            counts = other_counts
    return (group_means + prior).astype(np.float32), (encoded + prior).astype(np.float32)


def _estimate_smoothing(sums: Array, counts: Array, residuals: Array, weights: Array) -> float:
    """Estimate the ratio of within-group to between-group variance, by the method of moments."""
    weighted_residuals = weights * residuals
    variance = weighted_residuals @ residuals / counts.sum()
    pair_weight = counts @ counts - weights @ weights
    between_variance = (sums @ sums - weighted_residuals @ weighted_residuals) / max(pair_weight, 1)
    ratio = (variance - between_variance) / max(between_variance, VARIANCE_EPSILON)
    return float(np.clip(ratio, *SMOOTHING_RANGE))
