"""Cheap guides for feature selection: a small LightGBM model, and correlations."""

import math
from typing import Any

import numpy as np

from oofkit.arrays import Array, subsample_rows
from oofkit.booster_import import import_booster
from oofkit.features.matrix import FeatureMatrix
from oofkit.tasks import Logistic, Softmax, TrainingTarget, ValueObjective

MAX_PROXY_ROWS = 25_000  # Enough to rank columns, in a fraction of a second.
MAX_BINNING_ROWS = 4000  # Ample for 63 bins.
MAX_CORRELATION_ELEMENTS = 20_000_000  # 80 MB in single precision.
SMALL_TABLE_ROWS = 5000  # On fewer rows, large trees would rank columns by noise.
MAX_NATIVE_LEVELS = 64  # Categorical splits on more levels overfit, and inflate the gain.
PROXY_OBJECTIVES = {
    ValueObjective: ("l2", 50),
    Logistic: ("binary", 50),
    Softmax: ("multiclass", 30),
}
"""LightGBM's loss and the rounds. Each round of several classes grows a tree for each."""


def fit_proxy_model(
    matrix: FeatureMatrix,
    target: TrainingTarget,
    row_indices: Array,
    rounds: int = 0,
    **params: Any,
) -> Any:
    """Fit a fast, single-threaded LightGBM model.

    Parameters
    ----------
    matrix : FeatureMatrix
        Features, whose leading rows correspond to `target`.
    target : TrainingTarget
        Labels, usually simplified.
    row_indices : ndarray of int
        Rows to fit on. At most `MAX_PROXY_ROWS` of them are used.
    rounds : int, optional
        Boosting rounds. By default 30 for more than two classes, and 50 otherwise.
    **params
        LightGBM parameters that override the defaults.

    Returns
    -------
    lightgbm.Booster
    """
    lightgbm = import_booster("lightgbm")
    row_indices = row_indices[subsample_rows(len(row_indices), MAX_PROXY_ROWS)]
    objective, default_rounds = target.objective.select(PROXY_OBJECTIVES, "Feature selection")
    defaults = {
        "objective": objective,
        "num_class": math.prod(target.objective.output_shape),
        "learning_rate": 0.15,
        "num_leaves": 8 if len(row_indices) < SMALL_TABLE_ROWS else 24,
        "max_bin": 63,
        "lambda_l2": 5,
        "num_threads": 1,
        "force_col_wise": True,
        "verbosity": -1,
    }
    native_indices = [
        index
        for index in matrix.categorical_indices
        if matrix.level_counts[index] <= MAX_NATIVE_LEVELS
    ]
    dataset = lightgbm.Dataset(
        matrix.take(row_indices).values,
        target.y[row_indices],
        weight=None if target.sample_weight is None else target.sample_weight[row_indices],
        categorical_feature=native_indices,
        params={"bin_construct_sample_cnt": MAX_BINNING_ROWS},
    )
    return lightgbm.train(defaults | params, dataset, rounds or default_rounds)


def select_correlated_columns(
    matrix: FeatureMatrix, target: TrainingTarget, max_columns: int
) -> Array:
    """Return the sorted indices of the `max_columns` columns most correlated with the target.

    Categorical columns rank first, since the correlation of their codes means nothing.
    """
    max_rows = max(MAX_CORRELATION_ELEMENTS // len(matrix.names), 1)
    rows = subsample_rows(len(matrix), max_rows)
    sample = target.take(rows)
    outputs = (sample if sample.y.ndim > 1 else sample.simplify()).outputs
    strengths = np.square(_standardize(matrix.values[rows]).T @ _standardize(outputs)).sum(axis=1)
    strengths[matrix.categorical_indices] = np.inf
    return np.sort(np.argsort(-strengths, kind="stable")[:max_columns])


def _standardize(values: Array) -> Array:
    """Center each column and scale it to unit norm. A missing value becomes the mean."""
    is_present = ~np.isnan(values)
    means = values.sum(axis=0, where=is_present) / np.maximum(is_present.sum(axis=0), 1)
    centered = np.where(is_present, values - means.astype(values.dtype), 0)
    norms = np.linalg.norm(centered, axis=0)
    return (centered / np.where(norms > 0, norms, 1)).astype(np.float32, copy=False)
