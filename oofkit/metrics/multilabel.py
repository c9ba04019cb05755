"""F1 scores of `(rows, labels)` indicators, and their thresholds. NaN marks an unscored cell."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from oofkit.arrays import EPSILON, Array, compute_mean, subsample_rows
from oofkit.metrics.base import Metric, ScoringTarget
from oofkit.metrics.decision_rules import DEFAULT_THRESHOLD

MAX_SORTED_CELLS = 1_000_000  # Ample for the one threshold that all labels share.


def _count_outcomes(y_true: Array, y_pred: Array) -> tuple[Array, Array]:
    """Return each cell's term in the numerator and in the denominator of F1."""
    is_positive = y_true == 1
    is_selected = (y_pred == 1) & ~np.isnan(y_true)
    return np.int8(2) * (is_positive & is_selected), is_positive.astype(np.int8) + is_selected


def _sum_rows(values: Array, sample_weight: Array | None) -> Array:
    return values.sum(axis=0) if sample_weight is None else sample_weight @ values


def _divide(numerators: Array, denominators: Array) -> Array:
    """Return the quotients, with 0 for 0 / 0 as in scikit-learn."""
    return numerators / np.maximum(denominators, EPSILON)


def _compute_label_scores(y_true: Array, y_pred: Array, sample_weight: Array | None) -> Array:
    return _divide(*(_sum_rows(terms, sample_weight) for terms in _count_outcomes(y_true, y_pred)))


def micro_f1_score(y_true: Array, y_pred: Array, sample_weight: Array | None) -> float:
    """Return the F1 score of all cells."""
    terms = _count_outcomes(y_true, y_pred)
    return float(_divide(*(_sum_rows(values, sample_weight).sum() for values in terms)))


def macro_f1_score(y_true: Array, y_pred: Array, sample_weight: Array | None) -> float:
    """Return the mean of the labels' F1 scores."""
    return float(_compute_label_scores(y_true, y_pred, sample_weight).mean())


def weighted_f1_score(y_true: Array, y_pred: Array, sample_weight: Array | None) -> float:
    """Return the mean of the labels' F1 scores, weighted by their frequency in `y_true`."""
    support = _sum_rows(y_true == 1, sample_weight)
    scores = _compute_label_scores(y_true, y_pred, sample_weight)
    return float(_divide(support @ scores, support.sum()))


def samples_f1_score(y_true: Array, y_pred: Array, sample_weight: Array | None) -> float:
    """Return the mean of the rows' F1 scores."""
    terms = _count_outcomes(y_true, y_pred)
    return compute_mean(_divide(*(values.sum(axis=1) for values in terms)), sample_weight)


@dataclass(frozen=True)
class LabelSetRule:
    """Selects the labels above their thresholds, and with `selects_best` the most probable one."""

    thresholds: Array | float
    selects_best: bool

    def __call__(self, probabilities: Array) -> Array:
        """Return `(rows, labels)` indicators."""
        is_selected = probabilities > self.thresholds
        if self.selects_best:
            best_indices = probabilities.argmax(axis=1)
            is_selected[np.arange(len(probabilities)), best_indices] = True
        return is_selected.view(np.int8)


def _find_threshold(probabilities: Array, compute_scores: Callable[[Array], Array]) -> float:
    """Return the best threshold. `compute_scores` scores every prefix of an order, also `[]`."""
    order = np.argsort(-probabilities)
    values = np.r_[1, probabilities[order], 0]
    scores = np.where(values[:-1] > values[1:], compute_scores(order), -np.inf)
    count = scores.argmax()
    return float(values[count : count + 2].mean())


def _fit_cell_threshold(y_true: Array, probabilities: Array, weights: Array) -> float:
    """Return the threshold that maximizes the F1 score of cells in arrays of one shape."""
    is_scored = ~np.isnan(y_true)
    weights = weights[is_scored]
    positive_weights = y_true[is_scored] * weights
    if not positive_weights.any():
        return DEFAULT_THRESHOLD

    def compute_scores(order: Array) -> Array:
        totals = positive_weights.sum() + weights[order].cumsum()
        return np.r_[0, 2 * positive_weights[order].cumsum() / totals]

    return _find_threshold(probabilities[is_scored], compute_scores)


def _get_cell_weights(target: ScoringTarget) -> Array:
    weights = 1.0 if target.sample_weight is None else target.sample_weight[:, None]
    return np.broadcast_to(weights, target.y.shape)


def _has_no_empty_row(target: ScoringTarget) -> bool:
    """Return whether an empty prediction is certainly wrong. Kaggle refuses an empty cell."""
    return bool((target.y == 1).any(axis=1).all())


def _subsample_cells(target: ScoringTarget, predictions: Array) -> tuple[Array, Array, Array]:
    rows = subsample_rows(len(predictions), MAX_SORTED_CELLS // predictions.shape[1])
    return target.y[rows], predictions[rows], _get_cell_weights(target)[rows]


def fit_micro_rule(target: ScoringTarget, predictions: Array) -> LabelSetRule:
    """Fit one threshold for all labels, which is optimal if the probabilities are calibrated."""
    threshold = _fit_cell_threshold(*_subsample_cells(target, predictions))
    return LabelSetRule(threshold, _has_no_empty_row(target))


def fit_macro_rule(target: ScoringTarget, predictions: Array) -> LabelSetRule:
    """Fit each label's threshold on its own F1 score."""
    columns = (target.y.T, predictions.T, _get_cell_weights(target).T)
    thresholds = np.array(list(map(_fit_cell_threshold, *columns, strict=True)))
    return LabelSetRule(thresholds, _has_no_empty_row(target))


def fit_samples_rule(target: ScoringTarget, predictions: Array) -> LabelSetRule:
    """Fit one threshold for all but each row's best label, since an empty prediction scores 0."""
    y_true, probabilities, weights = _subsample_cells(target, predictions)
    ranking = np.argsort(-probabilities, axis=1)
    y_true, probabilities = (np.take_along_axis(a, ranking, 1) for a in (y_true, probabilities))
    is_positive = y_true == 1
    totals = is_positive.sum(axis=1, keepdims=True) + (~np.isnan(y_true)).cumsum(axis=1)
    # A lower threshold adds each row's labels in its own order, so their gains add up.
    gains = np.diff(weights * _divide(2 * is_positive.cumsum(axis=1), totals)).ravel()
    threshold = _find_threshold(
        probabilities[:, 1:].ravel(), lambda order: np.r_[0, gains[order].cumsum()]
    )
    return LabelSetRule(threshold, selects_best=True)


_make_metric = partial(Metric, greater_is_better=True, prediction_type="label")
MICRO_F1 = _make_metric(name="micro_f1", function=micro_f1_score, rule_fitter=fit_micro_rule)
MACRO_F1 = _make_metric(name="macro_f1", function=macro_f1_score, rule_fitter=fit_macro_rule)
WEIGHTED_F1 = replace(MACRO_F1, name="weighted_f1", function=weighted_f1_score)
SAMPLES_F1 = _make_metric(
    name="samples_f1", function=samples_f1_score, rule_fitter=fit_samples_rule
)
