"""The fixed subsamples of rows from which standard errors are estimated."""

import math
from dataclasses import dataclass

import numpy as np

from oofkit.metrics import Array

SUBSAMPLE_COUNT = 48
MAX_SUBSAMPLE_ROWS = 16_000
MAX_SUBSAMPLE_FRACTION = 0.5
# Up to this row count a subsample has an exact size. Above it, rows are drawn independently.
MAX_PERMUTED_ROWS = 100
MIN_GROUP_COUNT = 4
MIN_SUBSAMPLE_GROUPS = 8


@dataclass(frozen=True)
class Subsamples:
    """Row indices of each subsample, and the factor that scales a deviation to all rows."""

    indices: list[Array]
    scale: float


def draw_period_deviations(fold_scores: Array, sampling_deviations: Array) -> Array:
    """Return one deviation per subsample, for the variation between periods beyond sampling.

    Together with `sampling_deviations`, they give the standard error of the mean fold score. They
    are proportional to the folds' residuals, so their differences describe a paired comparison.
    """
    is_defined = np.isfinite(fold_scores)
    if (fold_count := int(is_defined.sum())) <= 1:
        return np.zeros(SUBSAMPLE_COUNT)
    residuals = np.where(is_defined, fold_scores - fold_scores[is_defined].mean(), 0)
    if variance := residuals @ residuals / (fold_count - 1):
        sampling_variance = fold_count * np.nan_to_num(sampling_deviations).var()
        residuals *= math.sqrt(max(1 - sampling_variance / variance, 0))
    # A variance from so few folds is itself uncertain: this is the deviation of Student's t.
    residuals *= math.sqrt((fold_count - 1) / max(fold_count - 3, (fold_count - 1) / 3))
    # Cosines of distinct frequencies are orthogonal, with mean 0 and mean square 1 / 2.
    frequencies = np.arange(len(fold_scores)) % (SUBSAMPLE_COUNT - 1) + 1
    basis = np.cos(
        np.outer(np.arange(SUBSAMPLE_COUNT) + 0.5, frequencies) * np.pi / SUBSAMPLE_COUNT
    )
    return basis @ residuals * math.sqrt(2 / fold_count / (fold_count - 1))


def draw_subsamples(row_count: int, groups: Array | None) -> Subsamples:
    """Draw the same subsamples on every call, so that any two scores are paired."""
    fraction = min(MAX_SUBSAMPLE_FRACTION, MAX_SUBSAMPLE_ROWS / row_count)
    # Stored scores must stay comparable, and NumPy freezes only this generator's stream.
    rng = np.random.RandomState(0)
    unique_groups, codes = np.unique([] if groups is None else groups, return_inverse=True)
    if (group_count := len(unique_groups)) >= MIN_GROUP_COUNT:
        size = min(max(round(group_count * fraction), MIN_SUBSAMPLE_GROUPS), group_count // 2)
        fraction = size / group_count
        indices = [
            np.flatnonzero((rng.permutation(group_count) < size)[codes])
            for _ in range(SUBSAMPLE_COUNT)
        ]
    elif row_count > MAX_PERMUTED_ROWS:
        indices = [
            np.flatnonzero(rng.random_sample(row_count) < fraction) for _ in range(SUBSAMPLE_COUNT)
        ]
    else:
        indices = [rng.permutation(row_count)[: row_count // 2] for _ in range(SUBSAMPLE_COUNT)]
    return Subsamples(indices, math.sqrt(fraction / (1 - fraction)))
