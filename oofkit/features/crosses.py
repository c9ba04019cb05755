"""Feature crosses: column pairs, triples, bins and numbers as categories."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, islice
from typing import override

import numpy as np
import pandas as pd

from oofkit.arrays import Array, subsample_rows
from oofkit.features.base import Encoder, FoldData
from oofkit.features.matrix import FeatureMatrix
from oofkit.features.selection import MAX_NATIVE_LEVELS, fit_proxy_model
from oofkit.features.target_encoding import (
    Discretizer,
    FittedTargetEncoding,
    GroupingKey,
    combine_codes,
    encode_keys,
    generate_category_keys,
)

type Cross = tuple[str, ...]
"""The sorted names of the keys that are crossed."""

MAX_SCORED_ROWS = 120_000  # Hundreds of crosses are scored, each in a pass over these rows.
MAX_KEY_COLUMNS = 20  # The pairs grow quadratically.
MAX_KEYS = 24  # A number can give two keys: its values, and its bins.
MAX_PAIRED_COLUMNS = 13  # Their 78 pairs, with counts, fill `MAX_ENCODED_COLUMNS`.
MIN_ROWS_PER_CODE = 3  # With fewer, most rows have no neighbor in their group.
BIN_COUNT = 12  # A pair of binned columns then has 144 well-filled cells.
MIN_BINNED_VALUES = 4 * BIN_COUNT  # Fewer values serve as bins themselves.
SHORTLIST_SIZE = 30  # Only these are scored again after each selection.
MAX_SHORTLISTS = 3  # Each costs a pass over all pairs.
EXTENDED_PAIR_COUNT = 5  # All triples would take seven times as long as the pairs.
MIN_Z_SCORE = 3.0  # Under one of 300 crosses passes by chance.
SMOOTHING_ROWS = 8  # Within `SMOOTHING_RANGE` of the encoding that follows.
RESIDUAL_STEP_SIZE = 0.5  # The effects are noisy, so only part of each is removed.
VARIANCE_EPSILON = 1e-30  # Guards a division by zero.


@dataclass(frozen=True)
class Crosses(Encoder):
    """Adds the mean target and the row count of the crosses that explain a proxy model's residuals.

    Parameters
    ----------
    most : int, default=12
        Maximum number of crosses.
    """

    most: int = 12

    @override
    def fit_transform(self, fold: FoldData) -> tuple[FittedTargetEncoding, FeatureMatrix]:
        row_count = len(fold.target.y)
        row_indices = np.arange(row_count)[subsample_rows(row_count, MAX_SCORED_ROWS)]
        residuals, gains = _compute_residuals(fold, row_indices)
        keys = _select_keys(fold.matrix, gains)
        sampled_codes = {name: key.codes[row_indices] for name, key in keys.items()}
        crosses = _select_crosses(sampled_codes, residuals, self.most)
        crossed_keys = (_cross_keys([keys[name] for name in cross]) for cross in crosses)
        return encode_keys(fold, crossed_keys, with_counts=True)


@dataclass(frozen=True)
class CategoryPairs(Encoder):
    """Adds the mean target and the row count of every pair of the 13 largest categorical columns.

    Between id columns, many pairs each carry too little signal for `Crosses` to select them.
    """

    @override
    def fit_transform(self, fold: FoldData) -> tuple[FittedTargetEncoding, FeatureMatrix]:
        keys = list(islice(generate_category_keys(fold.matrix), MAX_PAIRED_COLUMNS))
        return encode_keys(fold, map(_cross_keys, combinations(keys, 2)), with_counts=True)


def _compute_residuals(fold: FoldData, row_indices: Array) -> tuple[Array, Array]:
    """Return two-fold proxy residuals of shape `(outputs, rows)`, and each column's gain."""
    X_train = fold.X_train
    target = fold.simplified_target
    residuals = target.outputs[row_indices].astype(np.float64)
    gains = np.zeros(len(X_train.names))
    for parity in (0, 1):
        train_indices = np.flatnonzero(target.inner_fold_ids % 2 != parity)
        validation_mask = target.inner_fold_ids[row_indices] % 2 == parity
        if len(train_indices) and validation_mask.any():
            model = fit_proxy_model(X_train, target, train_indices)
            X_validation = X_train.take(row_indices[validation_mask])
            predictions = model.predict(X_validation.values, num_threads=1)
            residuals[validation_mask] -= predictions.reshape(len(X_validation), -1)
            gains += model.feature_importance("gain")
    return np.ascontiguousarray((residuals - residuals.mean(axis=0)).T), gains


def _select_keys(matrix: FeatureMatrix, gains: Array) -> dict[str, GroupingKey]:
    """Discretize the most useful columns. High cardinality ranks first, as trees undervalue it."""
    keys = {}
    is_high_cardinality = np.array(matrix.level_counts) > MAX_NATIVE_LEVELS
    for index in np.lexsort((-gains, ~is_high_cardinality))[:MAX_KEY_COLUMNS]:
        name = matrix.names[index]
        discretizer, codes = Discretizer.fit_transform(matrix, index)
        if 0 < codes.max() < len(codes) / MIN_ROWS_PER_CODE:
            keys[name] = GroupingKey(name, (discretizer,), codes.astype(np.int32))
        if not matrix.level_counts[index] and codes.max() > MIN_BINNED_VALUES:
            name = f"{name} bin"
            discretizer, codes = Discretizer.fit_transform(matrix, index, BIN_COUNT)
            keys[name] = GroupingKey(name, (discretizer,), codes.astype(np.int32))
    return dict(list(keys.items())[:MAX_KEYS])


def _cross_keys(keys: Sequence[GroupingKey]) -> GroupingKey:
    discretizers = tuple(key.discretizers[0] for key in keys)
    codes = combine_codes(discretizers, [key.codes for key in keys])
    return GroupingKey(" × ".join(key.name for key in keys), discretizers, codes)


def _select_crosses(codes: dict[str, Array], residuals: Array, max_count: int) -> list[Cross]:
    """Select greedily. Removing each cross's effect from the residuals excludes near duplicates."""
    selected: list[Cross] = []
    for _ in range(MAX_SHORTLISTS):
        shortlist = _shortlist_crosses(codes, residuals)
        groups = {
            cross: _assign_groups(codes, cross) for cross in shortlist if cross not in selected
        }
        while len(selected) < max_count:
            z_scores = {cross: _compute_z_score(groups[cross], residuals) for cross in groups}
            if not (ranked := _rank_crosses(z_scores)):
                break
            selected.append(ranked[0])
            effects = _compute_leave_one_out_means(groups.pop(ranked[0]), residuals)
            residuals = residuals - RESIDUAL_STEP_SIZE * effects
        # Near duplicates of one strong cross can fill a shortlist, and so hide every other cross.
        if len(shortlist) < SHORTLIST_SIZE or len(selected) == max_count:
            break
    return selected


def _shortlist_crosses(codes: dict[str, Array], residuals: Array) -> list[Cross]:
    """Score every key and pair of keys, and then the triples that extend the best pairs."""
    z_scores: dict[Cross, float] = {}

    def score_crosses(crosses: list[Cross]) -> None:
        for cross in crosses:
            if cross not in z_scores:
                z_scores[cross] = _compute_z_score(_assign_groups(codes, cross), residuals)

    score_crosses([*combinations(sorted(codes), 1), *combinations(sorted(codes), 2)])
    best_pairs = [cross for cross in _rank_crosses(z_scores) if len(cross) > 1]
    for pair in best_pairs[:EXTENDED_PAIR_COUNT]:
        score_crosses([tuple(sorted({*pair, name})) for name in codes])
    return _rank_crosses(z_scores)


def _rank_crosses(z_scores: dict[Cross, float]) -> list[Cross]:
    ranked = sorted(z_scores, key=lambda cross: -z_scores[cross])[:SHORTLIST_SIZE]
    return [cross for cross in ranked if z_scores[cross] > MIN_Z_SCORE]


def _assign_groups(codes: dict[str, Array], cross: Cross) -> Array:
    """Return group indices no larger than the row count, as `bincount` needs."""
    groups = codes[cross[0]].astype(np.int64)
    for name in cross[1:]:
        groups = groups * (int(codes[name].max()) + 1) + codes[name]
        if groups.max() > len(groups):
            groups = pd.factorize(groups)[0]
    return groups


def _compute_z_score(groups: Array, residuals: Array) -> float:
    """Test the products of residuals within groups, whose mean is zero without a group effect."""
    group_weights = 1 / (np.bincount(groups) + SMOOTHING_ROWS)
    row_weights = group_weights[groups]
    statistic = 0.0
    variance = 0.0
    for output_residuals in residuals:
        squares = output_residuals * output_residuals
        sums = np.bincount(groups, output_residuals)
        square_sums = np.bincount(groups, squares)
        statistic += float(group_weights @ (sums * sums - square_sums))
        variance += 2 * float(
            np.square(group_weights * square_sums).sum() - np.square(row_weights * squares).sum()
        )
    return statistic / np.sqrt(variance) if variance > VARIANCE_EPSILON else 0.0


def _compute_leave_one_out_means(groups: Array, residuals: Array) -> Array:
    denominators = np.bincount(groups)[groups] - 1 + SMOOTHING_ROWS
    return np.array([(np.bincount(groups, row)[groups] - row) / denominators for row in residuals])
