"""Reasons to exclude an external prediction set from ensembles. Each check returns "" or one."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import compress
from typing import Self

import numpy as np
import scipy

from oofkit.evaluation import Evaluator
from oofkit.metrics import Array, TaskType
from oofkit.predictions.records import Predictions
from oofkit.sampling import subsample_mask, subsample_rows

MAX_SAMPLE_ROWS = 5000
MAX_CHECKED_ROWS = 200_000
VARIANCE_EPSILON = 1e-300
MIN_Z_SCORE = 3
PROBABILITY_TOLERANCE = 0.05
RANK_TOLERANCE = 0.02
MIN_SCALE_RATIO = 0.05
MAX_SCALE_RATIO = 3
MIN_RESCALED_CORRELATION = 0.3
LOG_MEAN_TOLERANCE = 0.5
DUPLICATE_TOLERANCE = 1e-3
DUPLICATE_PREFIX_LENGTH = 32
MAX_EXCESS_DRIFT = 0.2
# A valid model gains up to 30% over the others. A model that has memorized labels also understates
# them, so less gain is plausible as the slope grows.
LEAKAGE_COEFFICIENTS = (1.05, 1.2)
LEAKAGE_ERROR_RATIOS = (0.7, 0.92)
# A tuned model reaches about this fraction of the untuned baseline's error.
BASELINE_ERROR_FACTOR = 0.95


@dataclass(frozen=True)
class Regression:
    """The least-squares line of the labels on predictions, averaged over targets.

    Attributes
    ----------
    error : float
        The fraction of the labels' variance that remains. It shows a leak under any metric.
    slope : float
        About 1 for calibrated predictions. In-sample predictions have more.
    z_score : float
        The correlation in standard errors from 0.
    row_count : int
        The number of rows of the smallest target.
    """

    error: float
    slope: float
    z_score: float
    row_count: int

    @property
    def min_valid_error_ratio(self) -> float:
        """The least plausible ratio of `error` to a valid model's, allowing for sampling noise."""
        ratio = float(np.interp(self.slope, LEAKAGE_COEFFICIENTS, LEAKAGE_ERROR_RATIOS))
        return ratio * math.exp(-1 / math.sqrt(self.row_count))

    @classmethod
    def fit(cls, pairs: Iterable[tuple[Array, Array]]) -> Self:
        """Fit each target's pair of predictions and labels, which have equal shapes."""
        statistics = []
        for predictions, y_true in pairs:
            correlation, slope = _regress_labels(predictions, y_true)
            error = 1 - max(correlation, 0) ** 2
            statistics.append((error, slope, correlation * math.sqrt(len(y_true)), len(y_true)))
        errors, coefficients, z_scores, row_counts = zip(*statistics, strict=True)
        z_score = sum(z_scores) / math.sqrt(len(z_scores))
        return cls(float(np.mean(errors)), float(np.mean(coefficients)), z_score, min(row_counts))


@dataclass(frozen=True)
class SetSummary:
    """What the checks compare between prediction sets: OOF samples, fit and test drift."""

    sketch: Array
    regression: Regression
    drift: float

    @classmethod
    def compute(
        cls, predictions: Predictions, evaluator: Evaluator, *, is_rescaled: bool = False
    ) -> Self:
        """Summarize a prediction set. `is_rescaled` means that only its order is its own."""
        sample = predictions.oof[subsample_mask(predictions.covered, MAX_SAMPLE_ROWS)]
        drift = _compute_drift(sample, predictions.test)
        regression = Regression.fit(_pair_with_labels(predictions, evaluator))
        if is_rescaled:
            # Rescaling spreads out memorized labels, which only a monotone fit still reveals.
            pairs = _pair_with_labels(predictions, evaluator)
            error = float(np.mean([_estimate_monotone_error(*pair) for pair in pairs]))
            regression = replace(regression, error=error, slope=1)
        return cls(sample.astype(np.float32).ravel(), regression, drift)


def check_scale(predictions: Predictions, evaluator: Evaluator) -> str:
    """Detect logits, ranks, logarithms and other values that are not in the target's units."""
    for target_index, target in enumerate(evaluator.targets):
        rows = subsample_mask(evaluator.get_scored_mask(target_index), MAX_CHECKED_ROWS)
        oof = predictions.oof[:, target.output_columns][rows]
        y_true = evaluator.y[rows, target_index]
        if target.is_classification:
            problem = (
                _check_probabilities(oof, "OOF")
                or _check_probabilities(predictions.test[:, target.output_columns], "test")
                or (_check_ranks(oof, y_true) if target.task_type == TaskType.BINARY else "")
            )
        else:
            problem = _check_values(oof, y_true)
        if problem:
            return f"on another scale: {problem}"
    return ""


def rescale_predictions(predictions: Predictions, evaluator: Evaluator) -> Predictions | None:
    """Return the same order as probabilities or in the target's units; None if scale is scored.

    OOF and test rows share one increasing function, which reads only the labels' mean and spread.
    """
    metric = evaluator.metric
    if not (metric.is_rank_based or metric.prediction_type == "ranking"):
        return None
    covered = predictions.covered
    values = np.concatenate([predictions.oof[covered], predictions.test], dtype=np.float64)
    for target, scoring_target in zip(evaluator.targets, evaluator.scoring_targets, strict=True):
        y_true = scoring_target.y_true
        block = values[:, target.output_columns]
        ranks = scipy.stats.rankdata(block).reshape(block.shape)
        scores = scipy.special.ndtri((ranks - 0.5) / ranks.size)
        if target.is_classification:
            # Normalizing each row would change the order of the rows within a class.
            prior = y_true.mean() if target.output_count == 1 else 1 / target.output_count
            block[:] = scipy.special.expit(scores + scipy.special.logit(prior))
        else:
            block[:] = y_true.mean() + y_true.std() * scores
    oof = np.full(predictions.oof.shape, np.nan)
    oof[covered], test = np.split(values, [covered.sum()])
    return Predictions(oof, test, covered).to_storage_precision()


def check_signal(summary: SetSummary) -> str:
    """Detect predictions that are not positively correlated with the labels."""
    if summary.regression.z_score < -MIN_Z_SCORE:
        return "worse than chance: it may predict the other class"
    if summary.regression.z_score < MIN_Z_SCORE:
        return "at chance: its rows may be in another order"
    return ""


def check_duplicate(summary: SetSummary, others: Mapping[str, SetSummary]) -> str:
    """Detect predictions that equal those of one of `others`."""
    tolerance = DUPLICATE_TOLERANCE * summary.sketch.std()
    prefix = summary.sketch[:DUPLICATE_PREFIX_LENGTH]
    prefixes = np.reshape([o.sketch[: len(prefix)] for o in others.values()], (-1, len(prefix)))
    for name in compress(others, np.abs(prefixes - prefix).max(axis=1) <= 10 * tolerance):
        if (summary.sketch - others[name].sketch).std() <= tolerance:
            return f"a duplicate of {name}"
    return ""


def check_drift(summary: SetSummary, others: Iterable[SetSummary]) -> str:
    """Detect drift beyond that of `others`, which all drift where test differs from train."""
    typical_drift = max(float(np.median([other.drift for other in others] or [0])), 0)
    if summary.drift > typical_drift + MAX_EXCESS_DRIFT:
        return "its test predictions are distributed unlike its OOF ones"
    return ""


def check_leakage(
    regressions: Mapping[str, Regression],
    accepted_errors: list[float],
    estimate_baseline_error: Callable[[], float],
) -> dict[str, str]:
    """Return a reason for each name that gains too much over the eligible records to be OOF."""
    errors = {
        name: regression.error / regression.min_valid_error_ratio
        for name, regression in regressions.items()
    }
    reference_error = min(accepted_errors, default=1)
    if any(error < reference_error for error in errors.values()):
        # The eligible records may be weak.
        reference_error = min(reference_error, BASELINE_ERROR_FACTOR * estimate_baseline_error())
    reason = "too good to be out of fold: its model probably saw these rows (--trust accepts it)"
    return {name: reason for name, error in errors.items() if error < reference_error}


def _check_probabilities(values: Array, part: str) -> str:
    if values.min() < -PROBABILITY_TOLERANCE or values.max() > 1 + PROBABILITY_TOLERANCE:
        return (
            f"its {part} values run from {values.min():.3g} to {values.max():.3g}, "
            "and probabilities run from 0 to 1"
        )
    if values.ndim > 1 and np.abs(values.sum(axis=1) - 1).mean() > PROBABILITY_TOLERANCE:
        return f"its {part} probabilities do not add up to 1"
    return ""


def _check_ranks(oof: Array, y_true: Array) -> str:
    """Detect normalized ranks, which are uniform and average 0.5 at any positive rate."""
    quantiles = np.sort(oof[subsample_rows(len(oof), MAX_SAMPLE_ROWS)])
    distance = np.abs(quantiles - np.linspace(0, 1, len(quantiles))).max()
    if distance < RANK_TOLERANCE < abs(y_true.mean() - 0.5):
        return "it holds ranks, not probabilities"
    return ""


def _check_values(oof: Array, y_true: Array) -> str:
    low, high = np.quantile(y_true, [0.02, 0.98])
    margin = 0.01 * y_true.std()
    is_compressed = (
        oof.std() < MIN_SCALE_RATIO * y_true.std()
        and _regress_labels(oof, y_true)[0] > MIN_RESCALED_CORRELATION
    )
    is_expanded = oof.std() > MAX_SCALE_RATIO * y_true.std()
    if not (is_compressed or is_expanded) and low - margin <= np.median(oof) <= high + margin:
        return ""
    is_log = y_true.min() >= 0 and abs(oof.mean() - np.log1p(y_true).mean()) < LOG_MEAN_TOLERANCE
    hint = "; it looks like a logarithm, so save numpy.expm1 of it" if is_log else ""
    return f"it averages {oof.mean():.4g}, and the target {y_true.mean():.4g}{hint}"


def _pair_with_labels(
    predictions: Predictions, evaluator: Evaluator
) -> Iterator[tuple[Array, Array]]:
    """Yield each target's OOF predictions on the training scale, and labels of the same shape."""
    for target_index, target in enumerate(evaluator.scoring_targets):
        rows = subsample_rows(len(target.y_true), MAX_CHECKED_ROWS)
        oof = evaluator.select_oof(predictions.oof, target_index)[rows]
        y_true = target.y_true[rows]
        yield oof, y_true if oof.ndim == 1 else y_true[:, None] == np.arange(oof.shape[1])


def _estimate_monotone_error(predictions: Array, y_true: Array) -> float:
    """Return the fraction of the labels' variance that no increasing function explains."""
    _, codes, counts = np.unique(predictions.ravel(), return_inverse=True, return_counts=True)
    labels = y_true.ravel()
    fit = scipy.optimize.isotonic_regression(np.bincount(codes, labels) / counts, weights=counts)
    # Mallows' correction of an in-sample error: each step of the function is a fitted parameter.
    optimism = 1 + 2 * len(fit.weights) / len(labels)
    return float(optimism * np.var(labels - fit.x[codes]) / np.var(labels))


def _regress_labels(predictions: Array, y_true: Array) -> tuple[float, float]:
    """Return the correlation, and the slope of `y_true` on `predictions`."""
    centered_predictions = predictions - predictions.mean(axis=0, dtype=np.float64)
    centered_labels = y_true - y_true.mean(axis=0)
    covariance = float(np.vdot(centered_predictions, centered_labels))
    variance = float(np.vdot(centered_predictions, centered_predictions))
    scale = math.sqrt(variance * np.vdot(centered_labels, centered_labels))
    return covariance / max(scale, VARIANCE_EPSILON), covariance / max(variance, VARIANCE_EPSILON)


def _compute_drift(oof_sample: Array, test_values: Array) -> float:
    """Return the largest Kolmogorov-Smirnov distance of OOF from test, less its sampling noise."""
    test_sample = test_values[subsample_rows(len(test_values), MAX_SAMPLE_ROWS)]
    distances = []
    for oof, test in zip(np.sort(oof_sample.T), np.sort(test_sample.T), strict=True):
        # Test predictions are means over folds, which breaks ties, so close values count as equal.
        tolerance = 0.1 * oof.std()
        points = np.r_[oof, test]
        for first, second in ((oof, test), (test, oof)):
            first_cdf = first.searchsorted(points - tolerance) / len(first)
            second_cdf = second.searchsorted(points + tolerance, "right") / len(second)
            distances.append((first_cdf - second_cdf).max())
    return float(max(distances)) - 1.5 * math.sqrt(1 / len(oof_sample) + 1 / len(test_sample))
