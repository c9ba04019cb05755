"""Metrics of labels, ordinal levels and top-k rankings."""

from functools import partial

import numpy as np

from oofkit.arrays import Array, compute_mean
from oofkit.errors import OofkitError
from oofkit.metrics import decision_rules, multilabel
from oofkit.metrics.base import Metric, register_metric, register_metric_family
from oofkit.metrics.probability import compute_log_loss_derivatives, compute_logit_derivatives
from oofkit.metrics.regression import compute_squared_derivatives


def _compute_confusion_matrix(y_true: Array, y_pred: Array, sample_weight: Array | None) -> Array:
    class_count = max(int(y_true.max()), int(y_pred.max()), 1) + 1
    counts = np.bincount(y_true * class_count + y_pred, sample_weight, class_count**2)
    return counts.reshape(class_count, class_count).astype(float)


def accuracy_score(y_true: Array, y_pred: Array, sample_weight: Array | None) -> float:
    """Return the fraction of correct labels."""
    return compute_mean(y_true == y_pred, sample_weight)


def balanced_accuracy_score(y_true: Array, y_pred: Array, sample_weight: Array | None) -> float:
    """Return the mean recall of the classes in `y_true`."""
    confusion = _compute_confusion_matrix(y_true, y_pred, sample_weight)
    support = confusion.sum(axis=1)
    return float((confusion.diagonal()[support > 0] / support[support > 0]).mean())


def fbeta_score(
    y_true: Array, y_pred: Array, sample_weight: Array | None, beta: float = 1
) -> float:
    """Return the F-beta score of class 1, in which recall has `beta` times precision's weight."""
    confusion = _compute_confusion_matrix(y_true, y_pred, sample_weight)
    denominator = beta**2 * confusion[1].sum() + confusion[:, 1].sum()
    return float((1 + beta**2) * confusion[1, 1] / denominator) if denominator else 0.0


def macro_f1_score(y_true: Array, y_pred: Array, sample_weight: Array | None) -> float:
    """Return the mean F1 score of the classes in `y_true` or `y_pred`."""
    return float(_compute_class_f1_scores(y_true, y_pred, sample_weight)[0].mean())


def weighted_f1_score(y_true: Array, y_pred: Array, sample_weight: Array | None) -> float:
    """Return the mean F1 score of the classes, weighted by their frequency in `y_true`."""
    return compute_mean(*_compute_class_f1_scores(y_true, y_pred, sample_weight))


def _compute_class_f1_scores(
    y_true: Array, y_pred: Array, sample_weight: Array | None
) -> tuple[Array, Array]:
    """Return the F1 score and the support of each class in `y_true` or `y_pred`."""
    confusion = _compute_confusion_matrix(y_true, y_pred, sample_weight)
    support = confusion.sum(axis=1)
    totals = support + confusion.sum(axis=0)
    return 2 * confusion.diagonal()[totals > 0] / totals[totals > 0], support[totals > 0]


def matthews_corrcoef(y_true: Array, y_pred: Array, sample_weight: Array | None) -> float:
    """Return the Matthews correlation coefficient."""
    confusion = _compute_confusion_matrix(y_true, y_pred, sample_weight)
    true_counts = confusion.sum(axis=1)
    predicted_counts = confusion.sum(axis=0)
    true_variance = true_counts.sum() ** 2 - true_counts @ true_counts
    predicted_variance = predicted_counts.sum() ** 2 - predicted_counts @ predicted_counts
    covariance = confusion.trace() * confusion.sum() - true_counts @ predicted_counts
    variance_product = true_variance * predicted_variance
    return float(covariance / np.sqrt(variance_product)) if variance_product > 0 else 0.0


def quadratic_kappa_score(y_true: Array, y_pred: Array, sample_weight: Array | None) -> float:
    """Return quadratic weighted kappa, with distances between level ranks as in scikit-learn."""
    levels = np.union1d(y_true, y_pred)
    true_ranks = decision_rules.compute_bin_indices(levels, y_true)
    predicted_ranks = decision_rules.compute_bin_indices(levels, y_pred)
    average = partial(compute_mean, weights=sample_weight)
    chance_error = average(true_ranks**2) + average(predicted_ranks**2)
    chance_error -= 2 * average(true_ranks) * average(predicted_ranks)
    return (
        1 - average((true_ranks - predicted_ranks) ** 2) / chance_error if chance_error else np.nan
    )


def mean_average_precision(y_true: Array, ranking: Array, sample_weight: Array | None) -> float:
    """Return MAP@K for a `(rows, k)` ranking and one correct label per row."""
    reciprocal_ranks = 1 / np.arange(1, ranking.shape[1] + 1)
    return compute_mean((ranking == y_true[:, None]) @ reciprocal_ranks, sample_weight)


# These scores are piecewise constant, so hill climbing shortlists its steps by log loss.
_make_class_metric = partial(
    Metric,
    greater_is_better=True,
    derivatives=compute_log_loss_derivatives,
    logit_derivatives=compute_logit_derivatives,
)
_make_label_metric = partial(
    _make_class_metric, prediction_type="label", rule_fitter=decision_rules.fit_label_rule
)
_make_accuracy_metric = partial(
    _make_label_metric,
    function=accuracy_score,
    rule_fitter=decision_rules.get_argmax_rule,
    is_accuracy=True,
)

for _metric in (
    _make_accuracy_metric(name="accuracy", aliases=("Categorization Accuracy", "Accuracy Score")),
    _make_label_metric(
        name="balanced_accuracy",
        function=balanced_accuracy_score,
        aliases=("Balanced Accuracy Score",),
    ),
    _make_label_metric(
        name="f1", function=fbeta_score, is_binary_only=True, aliases=("F1 Score", "Binary F1")
    ),
    _make_label_metric(
        name="macro_f1",
        function=macro_f1_score,
        multilabel_variant=multilabel.MACRO_F1,
        aliases=("F1 Macro", "MacroFScore", "F-Score (Macro)"),
    ),
    # With one label per row, micro F1 and the mean of the rows' F1 are accuracy.
    _make_accuracy_metric(
        name="micro_f1",
        multilabel_variant=multilabel.MICRO_F1,
        aliases=("F1 Micro", "MicroFScore", "F-Score (Micro)"),
    ),
    _make_accuracy_metric(
        name="samples_f1",
        multilabel_variant=multilabel.SAMPLES_F1,
        aliases=("F1 Samples", "Mean F-Score"),
    ),
    _make_label_metric(
        name="weighted_f1",
        function=weighted_f1_score,
        multilabel_variant=multilabel.WEIGHTED_F1,
        aliases=("F1 Weighted", "F-Score (Weighted)"),
    ),
    _make_label_metric(
        name="mcc",
        function=matthews_corrcoef,
        aliases=("Matthews Correlation Coefficient", "Matthews Corrcoef"),
    ),
    Metric(
        name="qwk",
        function=quadratic_kappa_score,
        greater_is_better=True,
        prediction_type="level",
        rule_fitter=decision_rules.fit_kappa_rule,
        derivatives=compute_squared_derivatives,
        aliases=("Quadratic Weighted Kappa",),
    ),
):
    register_metric(_metric)


def _create_map_metric(k: float) -> Metric:
    if k < 1 or k != int(k):
        raise OofkitError(f"K in map@K must be a positive integer; got {k:g}.")
    return _make_class_metric(
        name=f"map@{int(k)}",
        function=mean_average_precision,
        prediction_type="ranking",
        rule_fitter=partial(decision_rules.get_top_k_rule, int(k)),
    )


def _create_fbeta_metric(beta: float) -> Metric:
    if beta <= 0:
        raise OofkitError(f"BETA in fbeta@BETA must be positive; got {beta:g}.")
    function = partial(fbeta_score, beta=beta)
    return _make_label_metric(name=f"fbeta@{beta:g}", function=function, is_binary_only=True)


register_metric_family("map|mean average precision at", _create_map_metric, example=3)
register_metric_family("f[ _-]?beta|f", _create_fbeta_metric, example=2)
