"""Array operations that several packages share."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]

EPSILON = float(np.finfo(np.float64).eps)
MAX_LOGIT = 80  # `exp` overflows single precision at 88.
MAX_CACHED_SUBSAMPLES = 32  # A command uses a few row counts, with a few limits each.


@lru_cache(MAX_CACHED_SUBSAMPLES)
def subsample_rows(row_count: int, max_rows: int) -> NDArray[np.intp] | slice:
    """Return an indexer of `max_rows` random rows in their order, or of all if there are no more.

    A stride would skip whole series of a sorted panel, if it shared a factor with their count.
    """
    if row_count <= max_rows:
        return slice(None)
    indices = np.sort(np.random.default_rng(0).choice(row_count, max_rows, replace=False))
    indices.flags.writeable = False
    return indices


def subsample_mask(mask: NDArray[np.bool_], max_rows: int) -> NDArray[np.intp] | slice:
    """Return an indexer of at most `max_rows` of the rows where `mask` is true."""
    rows = subsample_rows(np.count_nonzero(mask), max_rows)
    return rows if mask.all() else np.flatnonzero(mask)[rows]


def compute_mean(values: Array, weights: Array | None) -> float:
    """Return the weighted mean, accumulated in double precision."""
    if weights is None:
        return float(values.mean(dtype=np.float64))
    return float((values * weights).sum(dtype=np.float64) / weights.sum(dtype=np.float64))


def from_logits(logits: Array) -> Array:
    """Return the sigmoid of `(rows,)` logits, or the softmax of `(rows, classes)` logits."""
    if logits.ndim == 1:
        return 1 / (1 + np.exp(-np.clip(logits, -MAX_LOGIT, MAX_LOGIT)))
    if logits.min(initial=0) < -MAX_LOGIT or logits.max(initial=0) > MAX_LOGIT:
        # A row maximum is slow on short rows, so it is subtracted only if `exp` could overflow.
        logits = np.maximum(logits - logits.max(axis=1, keepdims=True), -MAX_LOGIT)
    return normalize_rows(np.exp(logits))


def to_logits(probabilities: Array, epsilon: float) -> Array:
    """Return the log odds of `(rows,)`, or the log of `(rows, classes)`, clipped probabilities."""
    clipped = np.clip(probabilities, epsilon, 1 - epsilon)
    if clipped.ndim == 1:
        clipped /= 1 - clipped
    return np.log(clipped, out=clipped)


def normalize_rows(values: Array) -> Array:
    """Scale each row of `values` to sum to 1."""
    # On short rows a matrix product is several times faster than `sum`.
    return values / (values @ np.ones(values.shape[1], values.dtype))[:, None]


def to_class_columns(probabilities: Array) -> Array:
    """Return `(rows, classes)` probabilities, also from those of a positive class alone."""
    if probabilities.ndim == 1:
        return np.column_stack([1 - probabilities, probabilities])
    return probabilities


def squeeze_outputs(outputs: Array) -> Array:
    """Return `(rows,)` for a single output column, and `(rows, outputs)` otherwise."""
    return outputs[:, 0] if outputs.shape[1] == 1 else outputs


def encode_one_hot(y_true: Array, probabilities: Array) -> Array:
    """Return `y_true` with the shape and dtype of `probabilities`."""
    if probabilities.ndim == 1:
        return y_true.astype(probabilities.dtype)
    return np.eye(probabilities.shape[1], dtype=probabilities.dtype).take(y_true, axis=0)


def log_loss(y_true: Array, probabilities: Array, sample_weight: Array | None) -> float:
    """Return the mean negative log-likelihood. Multiclass rows are normalized first."""
    if probabilities.ndim == 1:
        likelihoods = np.abs(np.clip(probabilities, 0, 1) - (y_true == 0))
    else:
        clipped = np.maximum(probabilities, 0)
        class_count = clipped.shape[1]
        totals = np.maximum(clipped @ np.ones(class_count, clipped.dtype), EPSILON)
        likelihoods = clipped.take(np.arange(len(y_true)) * class_count + y_true) / totals
    np.maximum(likelihoods, EPSILON, out=likelihoods)
    return -compute_mean(np.log(likelihoods, out=likelihoods), sample_weight)
