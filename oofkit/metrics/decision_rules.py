"""Picklable decision rules, which convert predictions to labels, levels or rankings."""

from dataclasses import replace
from functools import partial

import numpy as np

from oofkit.arrays import Array, compute_mean, subsample_rows, to_class_columns
from oofkit.metrics.base import DecisionRule, ScoringTarget

CUT_POINT_GRID_SIZE = 128  # A finer grid would fit noise.
MAX_CLASS_WEIGHT_ROWS = 100_000  # Ample for one exponent.
# From argmax to just beyond balanced classes.
INVERSE_FREQUENCY_EXPONENTS = np.arange(0, 1.3, 0.125)
DEFAULT_THRESHOLD = 0.5
KAPPA_ITERATIONS = 3  # The spacing and the kappa that it achieves depend on each other.
KAPPA_MARGIN_ERRORS = 2  # In standard errors. Free cut points gain about one by fitting noise.
# Within these bounds, one pass over the values per edge is faster than a binary search per value.
MAX_LINEAR_SCAN_EDGES = 12
MIN_LINEAR_SCAN_VALUES = 1000


def compute_bin_indices(edges: Array, values: Array) -> Array:
    """Return the number of sorted `edges` below each value."""
    if len(edges) > MAX_LINEAR_SCAN_EDGES or len(values) < MIN_LINEAR_SCAN_VALUES:
        return edges.searchsorted(values)
    return (values > edges[:, None]).sum(axis=0, dtype=np.uint8).astype(np.intp)


def predict_labels(probabilities: Array) -> Array:
    """Return the index of each row's most probable class."""
    if probabilities.ndim == 1:
        return (probabilities > DEFAULT_THRESHOLD).astype(np.intp)
    return probabilities.argmax(axis=1)


def _rank_classes(k: int, probabilities: Array) -> Array:
    """Return the `(rows, k)` indices of the most probable classes, most probable first."""
    return np.argsort(-to_class_columns(probabilities), axis=1, kind="stable")[:, :k]


def _predict_weighted_labels(class_weights: Array, probabilities: Array) -> Array:
    """Return the index of each row's class with the greatest weighted probability."""
    return predict_labels(probabilities * class_weights)


def _predict_levels(cut_points: Array, levels: Array, predictions: Array) -> Array:
    """Select each row's level by sorted cut points. With two levels there is one threshold."""
    return levels.take(compute_bin_indices(cut_points, predictions))


def get_argmax_rule(target: ScoringTarget, predictions: Array) -> DecisionRule:
    """Return the argmax rule. Under accuracy a fitted threshold only adds variance."""
    return predict_labels


def get_top_k_rule(k: int, target: ScoringTarget, predictions: Array) -> DecisionRule:
    """Return the rule that ranks the `k` most probable classes."""
    return partial(_rank_classes, k)


def fit_label_rule(target: ScoringTarget, predictions: Array) -> DecisionRule:
    """Fit a threshold, or for multiclass weights that are a power of the inverse frequency."""
    if predictions.ndim == 1:
        return _fit_cut_points(target, predictions, levels=np.arange(2))
    class_counts = np.bincount(target.y_true, minlength=predictions.shape[1])
    inverse_frequency = 1 / np.maximum(class_counts, 1)
    rows = subsample_rows(len(predictions), MAX_CLASS_WEIGHT_ROWS)
    subsample = target.take(rows)
    trial_weights = (inverse_frequency**exponent for exponent in INVERSE_FREQUENCY_EXPONENTS)
    rules = (partial(_predict_weighted_labels, weights) for weights in trial_weights)
    return min(rules, key=lambda rule: subsample.compute_loss(rule(predictions[rows])))


def fit_ordinal_rule(target: ScoringTarget, predictions: Array) -> DecisionRule:
    """Fit cut points between the levels that occur in `target`."""
    return _fit_cut_points(target, predictions, levels=np.unique(target.y_true))


def fit_kappa_rule(target: ScoringTarget, predictions: Array) -> DecisionRule:
    """Space the cut points evenly, unless free ones are significantly better.

    Quadratic kappa is greatest at the level nearest to `mean + (expected level - mean) / kappa`.
    Where the expected level is linear in `predictions`, free cut points only add variance.
    """
    free_rule = fit_ordinal_rule(target, predictions)
    free_kappa = kappa = target.score(free_rule(predictions))
    levels, ranks = np.unique_inverse(target.y_true)
    average = partial(compute_mean, weights=target.sample_weight)
    center, mean_rank = average(predictions), average(ranks)
    covariance = average((predictions - center) * (ranks - mean_rank))
    for _ in range(KAPPA_ITERATIONS):
        if not (covariance > 0 and kappa > 0):
            return free_rule
        spacing = kappa * average(np.square(predictions - center)) / covariance
        cut_points = center + spacing * (np.arange(len(levels) - 1) + 0.5 - mean_rank)
        rule = partial(_predict_levels, cut_points, levels)
        kappa = target.score(rule(predictions))
    standard_error = (1 - free_kappa**2) / len(predictions) ** 0.5
    return rule if free_kappa - kappa <= KAPPA_MARGIN_ERRORS * standard_error else free_rule


def _fit_cut_points(target: ScoringTarget, predictions: Array, levels: Array) -> DecisionRule:
    """Run coordinate descent from the cut points that reproduce each level's frequency."""
    sorted_predictions = np.sort(predictions)
    level_counts = np.bincount(levels.searchsorted(target.y_true), minlength=len(levels))
    cumulative_fractions = np.cumsum(level_counts)[:-1] / len(predictions)

    def get_quantiles(fractions: Array) -> Array:
        return sorted_predictions[(fractions * (len(predictions) - 1)).astype(np.intp)]

    # Cosine spacing is finest in the tails, which hold the cut points of rare classes.
    grid = (1 - np.cos(np.linspace(0, np.pi, CUT_POINT_GRID_SIZE))) / 2
    quantiles = np.unique(get_quantiles(np.r_[grid, cumulative_fractions]))
    next_indices = sorted_predictions.searchsorted(quantiles, side="right")
    edges = (quantiles + sorted_predictions.take(next_indices, mode="clip")) / 2
    target, bin_indices = _aggregate_rows(target, edges.searchsorted(predictions), levels)

    def compute_loss(edge_indices: Array) -> float:
        return target.compute_loss(levels[edge_indices.searchsorted(bin_indices)])

    best_indices = quantiles.searchsorted(get_quantiles(cumulative_fractions))
    best_loss = compute_loss(best_indices)
    sweep_count = min(len(best_indices), 2)
    for cut_index in [*range(len(best_indices))] * sweep_count:
        bounds = np.r_[0, best_indices, len(edges) - 1]
        for edge_index in range(bounds[cut_index], bounds[cut_index + 2] + 1):
            trial_indices = best_indices.copy()
            trial_indices[cut_index] = edge_index
            if (loss := compute_loss(trial_indices)) < best_loss:
                best_indices = trial_indices
                best_loss = loss
    return partial(_predict_levels, edges[best_indices], levels)


def _aggregate_rows(
    target: ScoringTarget, bin_indices: Array, levels: Array
) -> tuple[ScoringTarget, Array]:
    """Merge the rows that share a bin and a level into one weighted row, and return its bin."""
    if target.metric.columns:
        return target, bin_indices
    codes = bin_indices * len(levels) + levels.searchsorted(target.y_true)
    total_weights = np.bincount(codes, target.sample_weight)
    codes = np.flatnonzero(total_weights)
    y_true = levels[codes % len(levels)]
    return replace(target, y=y_true, sample_weight=total_weights[codes]), codes // len(levels)
