"""Areas under the ROC and precision-recall curves, which depend only on the order of the scores."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from oofkit.arrays import EPSILON, Array
from oofkit.metrics.base import Metric, ScoreFunction, apply_weights, register_metric
from oofkit.metrics.probability import compute_log_loss_derivatives, compute_logit_derivatives

LOGIT_SMOOTHING = 0.2  # A fraction of the mean of p(1 - p).
HISTOGRAM_BIN_COUNT = 256  # The derivatives only rank steps, so coarse densities suffice.
GRADIENT_KERNEL = np.array([0.25, 0.5, 0.25])  # The lightest smoothing of a histogram.
HESSIAN_KERNEL = np.hanning(17) / 8  # Wider, as a density's slope is noisier. It sums to 1.


def _score_one_vs_rest(
    score_binary: ScoreFunction, y_true: Array, scores: Array, sample_weight: Array | None
) -> float:
    """Average `score_binary` over the classes in `y_true`. One class alone gives NaN."""
    if scores.ndim == 1:
        is_positive = y_true == 1
        has_both_classes = 0 < np.count_nonzero(is_positive) < len(y_true)
        return score_binary(is_positive, scores, sample_weight) if has_both_classes else np.nan
    classes = np.flatnonzero(np.bincount(y_true))
    if len(classes) <= 1:
        return np.nan
    return float(np.mean([score_binary(y_true == c, scores[:, c], sample_weight) for c in classes]))


def _sum_weights_by_score(is_positive: Array, scores: Array, weights: Array) -> tuple[Array, Array]:
    """Return the weight of positives and of negatives at each distinct score, ascending."""
    order = np.argsort(scores)
    sorted_scores = scores[order]
    starts = np.flatnonzero(np.r_[True, sorted_scores[1:] != sorted_scores[:-1]])
    sorted_weights = weights[order].astype(np.float64)
    positive_weights = np.add.reduceat(sorted_weights * is_positive[order], starts)
    return positive_weights, np.add.reduceat(sorted_weights, starts) - positive_weights


def _sort_by_class(is_positive: Array, scores: Array) -> tuple[Array, Array]:
    # Two sorts are several times faster than one argsort, but cannot carry row weights.
    return np.sort(scores.compress(is_positive)), np.sort(scores.compress(~is_positive))


def _compute_binary_auc(is_positive: Array, scores: Array, sample_weight: Array | None) -> float:
    if sample_weight is not None:
        positives, negatives = _sum_weights_by_score(is_positive, scores, sample_weight)
        concordant = positives @ (np.cumsum(negatives) - negatives / 2)
        return float(concordant / (positives.sum() * negatives.sum()))
    if (keys := _encode_sort_keys(is_positive, scores)) is not None:
        return _compute_auc_from_keys(keys)
    positives, negatives = _sort_by_class(is_positive, scores)
    lower_counts = negatives.searchsorted(positives)
    is_tied = negatives.take(lower_counts, mode="clip") == positives
    tie_counts = negatives.searchsorted(positives[is_tied], side="right") - lower_counts[is_tied]
    return float((lower_counts.sum() + tie_counts.sum() / 2) / (len(positives) * len(negatives)))


def _encode_sort_keys(is_positive: Array, scores: Array) -> Array | None:
    """Non-negative floats order as their bits, and the label replaces the sign bit."""
    if scores.ndim > 1 or scores.dtype.kind != "f" or np.signbit(scores).any():
        return None
    keys = scores.view(f"u{scores.itemsize}") << 1
    keys |= is_positive
    return keys


def _compute_subset_aucs(
    y_true: Array, scores: Array, subsets: Sequence[Array]
) -> list[float] | None:
    """Gather each subset from one array of keys, which halves the time for a large table."""
    keys = _encode_sort_keys(y_true == 1, scores)
    return None if keys is None else [_compute_auc_from_keys(keys.take(rows)) for rows in subsets]


def _compute_auc_from_keys(keys: Array) -> float:
    """Sort `keys` in place, and return their AUC."""
    keys.sort()
    (ranks,) = (keys.astype(np.uint8) & 1).view(bool).nonzero()
    if not 0 < len(ranks) < len(keys):
        return np.nan
    concordant_count: float = int(ranks.sum()) - len(ranks) * (len(ranks) - 1) // 2
    # Tied negatives directly precede tied positives, and each such pair counts as one half.
    (edges,) = (keys[1:] ^ keys[:-1] == 1).nonzero()
    if len(edges):
        negative_counts = edges + 1 - keys.searchsorted(keys[edges])
        positive_counts = keys.searchsorted(keys[edges + 1], side="right") - edges - 1
        concordant_count -= int(negative_counts @ positive_counts) / 2
    return concordant_count / (len(ranks) * (len(keys) - len(ranks)))


def _compute_binary_average_precision(
    is_positive: Array, scores: Array, sample_weight: Array | None
) -> float:
    if sample_weight is None:
        positives, negatives = _sort_by_class(is_positive, scores)
        true_positives = len(positives) - positives.searchsorted(positives)
        false_positives = len(negatives) - negatives.searchsorted(positives)
        return float((true_positives / (true_positives + false_positives)).mean())
    positives, negatives = map(np.flip, _sum_weights_by_score(is_positive, scores, sample_weight))
    precision = np.cumsum(positives) / np.maximum(np.cumsum(positives + negatives), EPSILON)
    return float(positives @ precision / positives.sum())


roc_auc_score = partial(_score_one_vs_rest, _compute_binary_auc)
average_precision_score = partial(_score_one_vs_rest, _compute_binary_average_precision)


def gini_score(y_true: Array, scores: Array, sample_weight: Array | None) -> float:
    """Return the normalized Gini coefficient of a binary target."""
    return 2 * roc_auc_score(y_true, scores, sample_weight) - 1


def _compute_auc_derivatives(
    y_true: Array, scores: Array, sample_weight: Array | None
) -> tuple[Array, Array]:
    """Bin probabilities by logit, because uniform bins merge those near 0 and near 1."""
    if scores.min() < 0 or scores.max() > 1:
        return _compute_auc_logit_derivatives(y_true, scores, sample_weight)
    # Without smoothing, the few most extreme rows would dominate.
    smoothing = LOGIT_SMOOTHING * float((scores * (1 - scores)).mean()) + 1e-6
    numerator = scores + smoothing
    denominator = 1 + smoothing - scores
    logits = np.log(numerator / denominator)
    gradient, hessian = _compute_auc_logit_derivatives(y_true, logits, sample_weight)
    jacobian = 1 / numerator + 1 / denominator
    return gradient * jacobian, hessian * jacobian**2


def _compute_auc_logit_derivatives(
    y_true: Array, scores: Array, sample_weight: Array | None
) -> tuple[Array, Array]:
    """Differentiate a smoothed 1 - AUC, estimated from each class's histogram.

    The gradient is the other class's density at the score. The Hessian is proportional to the
    rate at which the odds of the positive class increase with the score.
    """
    if scores.ndim > 1:
        derivatives = [
            _compute_auc_logit_derivatives(y_true == class_index, column, sample_weight)
            for class_index, column in enumerate(scores.T)
        ]
        gradients, hessians = zip(*derivatives, strict=True)
        return np.column_stack(gradients), np.column_stack(hessians)
    min_score = float(scores.min())
    bin_width = max(float(scores.max()) - min_score, 1e-12) / (HISTOGRAM_BIN_COUNT - 1)
    codes = ((scores - min_score) / bin_width).astype(np.intp) * 2 + y_true
    counts = np.bincount(codes, sample_weight, minlength=2 * HISTOGRAM_BIN_COUNT).reshape(-1, 2).T
    totals = np.maximum(counts.sum(axis=1), EPSILON)
    densities = counts / totals[:, None] / bin_width
    negative, positive = (np.convolve(density, GRADIENT_KERNEL, "same") for density in densities)
    gradient = np.column_stack([positive / totals[0], -negative / totals[1]])
    negative, positive = (np.convolve(density, HESSIAN_KERNEL, "same") for density in densities)
    odds_rate = np.gradient(positive, bin_width) * negative
    odds_rate -= np.gradient(negative, bin_width) * positive
    row_density = np.maximum(negative * totals[0] + positive * totals[1], EPSILON)
    hessian = np.maximum(odds_rate, 0) / row_density
    return apply_weights(
        gradient.astype(scores.dtype).take(codes),
        hessian.repeat(2).astype(scores.dtype).take(codes),
        sample_weight,
    )


_make_rank_metric = partial(
    Metric,
    prediction_type="probability",
    greater_is_better=True,
    is_rank_based=True,
)
_make_auc_metric = partial(
    _make_rank_metric,
    derivatives=_compute_auc_derivatives,
    logit_derivatives=_compute_auc_logit_derivatives,
)

for _metric in (
    _make_auc_metric(
        name="auc",
        function=roc_auc_score,
        subset_function=_compute_subset_aucs,
        aliases=(
            "ROC AUC",
            "Roc Auc Score",
            "Area Under Receiver Operating Characteristic Curve",
            "MCAUC",
            "Mean Column AUC",
            "Mean Columnwise Area Under Receiver Operating Characteristic Curve",
        ),
    ),
    _make_auc_metric(
        name="gini",
        function=gini_score,
        is_binary_only=True,
        regression_variant="regression_gini",
        aliases=("Normalized Gini", "Normalised Gini", "Normalized Gini Index"),
    ),
    _make_rank_metric(
        name="average_precision",
        function=average_precision_score,
        derivatives=compute_log_loss_derivatives,
        logit_derivatives=compute_logit_derivatives,
        aliases=("AP", "PR AUC", "Average Precision Score"),
    ),
):
    register_metric(_metric)
