"""Feature crosses: column pairs, triples, bins and numbers as categories."""

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, combinations, islice
from typing import ClassVar, override

import numpy as np
import pandas as pd

from oofkit.arrays import Array, subsample_rows
from oofkit.features.base import Encoder, FoldData
from oofkit.features.matrix import FeatureMatrix
from oofkit.features.selection import MAX_NATIVE_LEVELS, fit_proxy_model
from oofkit.features.target_encoding import (
    MIN_ROWS_PER_CODE,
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
MAX_ALL_PAIRS_COLUMNS = 9  # Their 90 encodings already make a booster three times as slow.
BIN_COUNT = 12  # A pair of binned columns then has 144 well-filled cells.
MIN_BINNED_VALUES = 4 * BIN_COUNT  # Fewer values serve as bins themselves.
MAX_DIGIT_COLUMNS = 8  # Each gives up to six keys, which are scored singly.
DIGIT_EXPONENTS = (-2, -1, 0, 1)  # From cents to tens, where rounding habits leave their traces.
FINE_BIN_COUNTS = (96, 768)  # Steps of eight from `BIN_COUNT`.
MAX_ROUNDED_PAIR_COLUMNS = 4  # A fine grid of two columns, such as coordinates, is a location.
MIN_LEAD_FRACTION = 0.7  # Of the next cross's score, which is stale and so overstated.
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
    digits : bool, default=False
        Also consider each decimal digit of the numbers, and their finer roundings.
    """

    version: ClassVar[int] = 3
    most: int = 12
    digits: bool = False

    @override
    def fit_transform(self, fold: FoldData) -> tuple[FittedTargetEncoding, FeatureMatrix]:
        row_count = len(fold.target.y)
        row_indices = np.arange(row_count)[subsample_rows(row_count, MAX_SCORED_ROWS)]
        residuals, gains = _compute_residuals(fold, row_indices)
        keys = _select_keys(fold.matrix, gains)
        names = sorted(keys)
        trials = [*combinations(names, 1), *combinations(names, 2)]
        if self.digits:
            digit_keys, digit_trials = _create_digit_keys(fold.matrix, gains)
            keys |= digit_keys
            trials += digit_trials
        codes = {name: key.codes[row_indices] for name, key in keys.items()}
        z_scores = _score_crosses(codes, trials, residuals)
        pairs = [c for c in trials if len(c) > 1 and z_scores[c] > MIN_Z_SCORE]
        best_pairs = heapq.nlargest(EXTENDED_PAIR_COUNT, pairs, key=z_scores.__getitem__)
        triples = {tuple(sorted({*pair, name})) for pair in best_pairs for name in names}
        z_scores |= _score_crosses(codes, triples - z_scores.keys(), residuals)
        crosses = _select_crosses(codes, z_scores, residuals, self.most)
        crossed_keys = (_cross_keys([keys[name] for name in cross]) for cross in crosses)
        return encode_keys(fold, crossed_keys, with_counts=True)


@dataclass(frozen=True)
class AllPairs(Encoder):
    """Adds the mean target and the row count of the nine most useful columns, and of their pairs.

    Each value of a number is a category, since a synthetic table repeats its source's values.
    """

    version: ClassVar[int] = 2

    @override
    def fit_transform(self, fold: FoldData) -> tuple[FittedTargetEncoding, FeatureMatrix]:
        row_indices = np.arange(len(fold.target.y))
        model = fit_proxy_model(fold.X_train, fold.simplified_target, row_indices)
        keys = _select_keys(fold.matrix, model.feature_importance("gain"))
        value_keys = [key for key in keys.values() if key.discretizers[0].has_levels]
        value_keys = value_keys[:MAX_ALL_PAIRS_COLUMNS]
        pairs = map(_cross_keys, combinations(value_keys, 2))
        return encode_keys(fold, chain(value_keys, pairs), with_counts=True)


@dataclass(frozen=True)
class CategoryPairs(Encoder):
    """Adds the mean target and the row count of every pair of the 13 largest categorical columns.

    Between id columns, many pairs each carry too little signal for `Crosses` to select them.
    """

    version: ClassVar[int] = 2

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


def _create_digit_keys(
    matrix: FeatureMatrix, gains: Array
) -> tuple[dict[str, GroupingKey], list[Cross]]:
    """Return the digits and roundings of the most useful numbers, and their crosses to score."""
    keys = {}
    rounded_names = []
    indices = [i for i in np.argsort(-gains, kind="stable") if not matrix.level_counts[i]]
    for index in indices[:MAX_DIGIT_COLUMNS]:
        column_name = matrix.names[index]
        value_count = len(pd.unique(matrix.values[:, index]))
        discretizers = {
            f"{column_name} in {count} bins": Discretizer.fit_transform(matrix, index, count)[0]
            for count in FINE_BIN_COUNTS
            if count < value_count
        }
        rounded_names += list(discretizers)[:1]
        for exponent in DIGIT_EXPONENTS if value_count > MIN_BINNED_VALUES else ():
            name = f"{column_name} digit of {10.0**exponent:g}"
            discretizers[name] = Discretizer(index, 10, digit_exponent=exponent)
        for name, discretizer in discretizers.items():
            if np.ptp(codes := discretizer.transform(matrix).astype(np.int32)):
                keys[name] = GroupingKey(name, (discretizer,), codes)
    paired_names = sorted(keys.keys() & rounded_names[:MAX_ROUNDED_PAIR_COLUMNS])
    return keys, [*combinations(keys, 1), *combinations(paired_names, 2)]


def _cross_keys(keys: Sequence[GroupingKey]) -> GroupingKey:
    discretizers = tuple(key.discretizers[0] for key in keys)
    codes = combine_codes(discretizers, [key.codes for key in keys])
    return GroupingKey(" × ".join(key.name for key in keys), discretizers, codes)


def _select_crosses(
    codes: dict[str, Array], z_scores: dict[Cross, float], residuals: Array, max_count: int
) -> list[Cross]:
    """Select greedily. Removing each cross's effect from the residuals excludes near duplicates."""
    selected: list[Cross] = []
    # A selection seldom raises another cross's score, so only the leader is scored again.
    queue = sorted((-z, cross) for cross, z in z_scores.items() if z > MIN_Z_SCORE)
    while queue and len(selected) < max_count:
        _, cross = heapq.heappop(queue)
        groups = _assign_groups(codes, cross)
        if (z_score := _compute_z_score(groups, residuals)) <= MIN_Z_SCORE:
            continue
        if queue and z_score < -MIN_LEAD_FRACTION * queue[0][0]:
            heapq.heappush(queue, (-z_score, cross))
        else:
            selected.append(cross)
            effects = _compute_leave_one_out_means(groups, residuals)
            residuals = residuals - RESIDUAL_STEP_SIZE * effects
    return selected


def _score_crosses(
    codes: dict[str, Array], crosses: Iterable[Cross], residuals: Array
) -> dict[Cross, float]:
    return {cross: _compute_z_score(_assign_groups(codes, cross), residuals) for cross in crosses}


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
