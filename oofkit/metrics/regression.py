"""Regression and correlation metrics, and their derivatives. A constant's correlation is 0."""

from functools import partial

import numpy as np

from oofkit.arrays import EPSILON, Array, compute_mean, subsample_rows
from oofkit.errors import OofkitError
from oofkit.metrics.base import Metric, apply_weights, register_metric, register_metric_family
from oofkit.tasks import AbsoluteError, ErrorScaling, Quantile, SquaredError

BANDWIDTH_SAMPLE_ROWS = 2000  # Estimates a quantile to about one percent.
# The bandwidth's lower bound, as a fraction of the mean absolute error.
MIN_BANDWIDTH_FRACTION = 0.02


def mean_squared_error(y_true: Array, y_pred: Array, sample_weight: Array | None) -> float:
    """Return the mean squared error."""
    return compute_mean(np.square(y_pred - y_true), sample_weight)


def root_mean_squared_error(y_true: Array, y_pred: Array, sample_weight: Array | None) -> float:
    """Return the root mean squared error."""
    return float(np.sqrt(mean_squared_error(y_true, y_pred, sample_weight)))


def r2_score(y_true: Array, y_pred: Array, sample_weight: Array | None) -> float:
    """Return the coefficient of determination."""
    error = mean_squared_error(y_true, y_pred, sample_weight)
    variance = compute_mean(np.square(y_true - compute_mean(y_true, sample_weight)), sample_weight)
    return 1 - error / variance if variance else float(error == 0)


def mean_absolute_error(y_true: Array, y_pred: Array, sample_weight: Array | None) -> float:
    """Return the mean absolute error."""
    return compute_mean(np.abs(y_pred - y_true), sample_weight)


def median_absolute_error(y_true: Array, y_pred: Array, sample_weight: Array | None) -> float:
    """Return the median absolute error."""
    errors = np.abs(y_pred - y_true)
    if sample_weight is None:
        return float(np.median(errors))
    compute_median = partial(np.quantile, q=0.5, weights=sample_weight, method="inverted_cdf")
    return float(compute_median(errors) - compute_median(-errors)) / 2


def mean_absolute_percentage_error(
    y_true: Array, y_pred: Array, sample_weight: Array | None
) -> float:
    """Return the mean absolute error relative to `y_true`, as a fraction."""
    magnitudes = np.maximum(np.abs(y_true), EPSILON)
    return compute_mean(np.abs(y_pred - y_true) / magnitudes, sample_weight)


def symmetric_percentage_error(y_true: Array, y_pred: Array, sample_weight: Array | None) -> float:
    """Return SMAPE in percent, from 0 to 200. A prediction of 0 for 0 has no error."""
    magnitudes = np.maximum(np.abs(y_true) + np.abs(y_pred), EPSILON)
    return 200 * compute_mean(np.abs(y_pred - y_true) / magnitudes, sample_weight)


def root_mean_squared_percentage_error(
    y_true: Array, y_pred: Array, sample_weight: Array | None
) -> float:
    """Return RMSPE as a fraction, over the rows where `y_true` is not 0."""
    is_scored = y_true != 0
    if not is_scored.any():
        return np.nan
    ratios = y_pred[is_scored] / y_true[is_scored]
    weights = None if sample_weight is None else sample_weight[is_scored]
    return float(np.sqrt(compute_mean(np.square(ratios - 1), weights)))


def mean_pinball_loss(
    y_true: Array, y_pred: Array, sample_weight: Array | None, quantile: float
) -> float:
    """Return the pinball loss, which the conditional `quantile` minimizes."""
    residuals = y_true - y_pred
    return compute_mean(np.maximum(quantile * residuals, (quantile - 1) * residuals), sample_weight)


def compute_squared_derivatives(
    y_true: Array, y_pred: Array, sample_weight: Array | None
) -> tuple[Array, Array]:
    """Return the derivatives of half the squared error."""
    return apply_weights(y_pred - y_true, np.ones_like(y_pred), sample_weight)


def _compute_absolute_derivatives(
    y_true: Array, y_pred: Array, sample_weight: Array | None
) -> tuple[Array, Array]:
    """Smooth the kink at zero over the fifth of the rows with the smallest errors."""
    residuals = y_pred - y_true
    errors = np.abs(residuals)
    sample = np.sort(errors[subsample_rows(len(errors), BANDWIDTH_SAMPLE_ROWS)])
    min_bandwidth = MIN_BANDWIDTH_FRACTION * float(sample.mean())
    bandwidth = max(float(sample[len(sample) // 5]), min_bandwidth, EPSILON)
    hessian = (errors <= bandwidth) / y_pred.dtype.type(bandwidth)
    return apply_weights(np.sign(residuals), hessian, sample_weight)


def _compute_mape_derivatives(
    y_true: Array, y_pred: Array, sample_weight: Array | None
) -> tuple[Array, Array]:
    derivatives = _compute_absolute_derivatives(y_true, y_pred, sample_weight)
    return apply_weights(*derivatives, 1 / np.maximum(np.abs(y_true), EPSILON))


def _compute_smape_derivatives(
    y_true: Array, y_pred: Array, sample_weight: Array | None
) -> tuple[Array, Array]:
    derivatives = _compute_absolute_derivatives(y_true, y_pred, sample_weight)
    magnitudes = np.maximum(np.abs(y_true) + np.abs(y_pred), EPSILON)
    return apply_weights(*derivatives, np.abs(y_true) / magnitudes / magnitudes)


def _compute_rmspe_derivatives(
    y_true: Array, y_pred: Array, sample_weight: Array | None
) -> tuple[Array, Array]:
    derivatives = compute_squared_derivatives(y_true, y_pred, sample_weight)
    return apply_weights(*derivatives, (y_true != 0) / np.square(np.where(y_true, y_true, 1)))


def _compute_pinball_derivatives(
    y_true: Array, y_pred: Array, sample_weight: Array | None, quantile: float
) -> tuple[Array, Array]:
    gradient, hessian = _compute_absolute_derivatives(y_true, y_pred, None)
    return apply_weights(gradient + (1 - 2 * quantile), hessian, sample_weight)


_make_error_metric = partial(Metric, prediction_type="value", greater_is_better=False)
_make_squared_metric = partial(
    _make_error_metric, derivatives=compute_squared_derivatives, is_quadratic=True
)
_make_absolute_metric = partial(
    _make_error_metric, objective=AbsoluteError(), derivatives=_compute_absolute_derivatives
)
_make_relative_metric = partial(
    _make_error_metric, objective=AbsoluteError(), relative_power=1, needs_calibration=True
)

for _metric in (
    _make_squared_metric(
        name="rmse",
        function=root_mean_squared_error,
        aliases=("Root Mean Squared Error", "MCRMSE", "Mean Columnwise Root Mean Squared Error"),
    ),
    _make_squared_metric(
        name="rmsle",
        function=root_mean_squared_error,
        is_logarithmic=True,
        aliases=(
            "Root Mean Squared Logarithmic Error",
            "Root Mean Squared Log Error",
            "Mean Squared Log Error",
            "Mean Columnwise Root Mean Squared Logarithmic Error",
        ),
    ),
    _make_squared_metric(name="mse", function=mean_squared_error, aliases=("Mean Squared Error",)),
    _make_squared_metric(
        name="r2",
        function=r2_score,
        is_variance_ratio=True,
        greater_is_better=True,
        aliases=("R2 Score", "R Squared", "R^2 score (coefficient of determination)"),
    ),
    _make_absolute_metric(
        name="mae",
        function=mean_absolute_error,
        aliases=(
            "Mean Absolute Error",
            "WMAE",
            "Weighted Mean Absolute Error",
            "Mean Columnwise Mean Absolute Error",
        ),
    ),
    _make_absolute_metric(
        name="medae",
        function=median_absolute_error,
        needs_calibration=True,
        aliases=("Median Absolute Error",),
    ),
    _make_relative_metric(
        name="mape",
        function=mean_absolute_percentage_error,
        derivatives=_compute_mape_derivatives,
        aliases=("Mean Absolute Percentage Error",),
    ),
    _make_relative_metric(
        name="smape",
        function=symmetric_percentage_error,
        derivatives=_compute_smape_derivatives,
        aliases=("Symmetric Mean Absolute Percentage Error",),
    ),
    _make_relative_metric(
        name="rmspe",
        function=root_mean_squared_percentage_error,
        objective=SquaredError(),
        relative_power=2,
        derivatives=_compute_rmspe_derivatives,
        aliases=("Root Mean Square Percentage Error", "Root Mean Squared Percentage Error"),
    ),
):
    register_metric(_metric)


def _create_pinball_metric(quantile: float) -> Metric:
    if not 0 < quantile < 1:
        raise OofkitError(
            f"QUANTILE in pinball@QUANTILE must be between 0 and 1; got {quantile:g}."
        )
    return _make_absolute_metric(
        name=f"pinball@{quantile:g}",
        function=partial(mean_pinball_loss, quantile=quantile),
        derivatives=partial(_compute_pinball_derivatives, quantile=quantile),
        objective=AbsoluteError() if quantile == AbsoluteError.quantile else Quantile(quantile),
        needs_calibration=True,
    )


register_metric_family("(?:pinball|quantile)(?:[ _]loss)?", _create_pinball_metric, example=0.9)


def mean_scaled_error(
    y_true: Array, y_pred: Array, sample_weight: Array, columns: dict[str, Array], *, power: int
) -> float:
    """Return the mean of the forecasts' scaled errors. A forecast is one series from one origin.

    `columns` has each row's `scale`, which is 0 if the row is not scored, and its `forecast` index.
    The row weights are already divided by the scales, so that models and ensemblers fit the metric.
    """
    errors = np.bincount(columns["forecast"], sample_weight * np.abs(y_pred - y_true) ** power)
    weights = np.bincount(columns["forecast"], sample_weight * columns["scale"])
    is_scored = weights > 0
    ratios = (errors[is_scored] / weights[is_scored]) ** (1 / power)
    return float(ratios @ weights[is_scored] / weights.sum())


def _create_scaled_metric(name: str, scaling: ErrorScaling, *aliases: str) -> Metric:
    return _make_error_metric(
        name=name,
        function=partial(mean_scaled_error, power=scaling.power),
        aliases=aliases,
        objective=AbsoluteError() if scaling.power == 1 else SquaredError(),
        columns=("scale", "forecast"),
        scaling=scaling,
    )


def _create_mase(lag: float) -> Metric:
    if lag < 1 or lag % 1:
        raise OofkitError(f"LAG in mase@LAG must be a positive integer; got {lag:g}.")
    return _create_scaled_metric(f"mase@{lag:g}", ErrorScaling(power=1, lag=int(lag)))


register_metric(_create_scaled_metric("mase", ErrorScaling(power=1), "Mean Absolute Scaled Error"))
register_metric_family("mase", _create_mase, example=1)
register_metric(
    _create_scaled_metric("rmsse", ErrorScaling(power=2, lag=1), "Root Mean Squared Scaled Error")
)


def pearson_correlation(y_true: Array, y_pred: Array, sample_weight: Array | None) -> float:
    """Return the linear correlation, or NaN if `y_true` is constant."""
    if np.ptp(y_true) == 0:
        return np.nan
    if np.ptp(y_pred) == 0:
        return 0.0
    compute_covariance = partial(_compute_covariance, weights=sample_weight)
    variance_product = compute_covariance(y_true, y_true) * compute_covariance(y_pred, y_pred)
    return float(compute_covariance(y_true, y_pred) / np.sqrt(variance_product))


def spearman_correlation(y_true: Array, y_pred: Array, sample_weight: Array | None) -> float:
    """Return the linear correlation of the midranks."""
    true_ranks = _compute_midranks(y_true, sample_weight)
    return pearson_correlation(true_ranks, _compute_midranks(y_pred, sample_weight), sample_weight)


def normalized_gini(y_true: Array, y_pred: Array, sample_weight: Array | None) -> float:
    """Return the Gini coefficient of the order of `y_pred`, relative to the perfect order."""
    if np.ptp(y_true) == 0:
        return np.nan
    gini, perfect_gini = (
        _compute_covariance(y_true, _compute_midranks(values, sample_weight), sample_weight)
        for values in (y_pred, y_true)
    )
    return float(np.divide(gini, perfect_gini))


def _compute_covariance(left: Array, right: Array, weights: Array | None) -> float:
    products = (left - compute_mean(left, weights)) * (right - compute_mean(right, weights))
    return compute_mean(products, weights)


def _compute_midranks(values: Array, weights: Array | None) -> Array:
    codes = np.unique_inverse(values).inverse_indices
    totals = np.bincount(codes, weights)
    return (np.cumsum(totals) - totals / 2)[codes]


_make_correlation_metric = partial(
    Metric, greater_is_better=True, prediction_type="value", derivatives=compute_squared_derivatives
)

for _metric in (
    _make_correlation_metric(
        name="pearson",
        function=pearson_correlation,
        aliases=("PearsonR", "Pearson Correlation", "Pearson Correlation Coefficient"),
    ),
    _make_correlation_metric(
        name="spearman",
        function=spearman_correlation,
        is_rank_based=True,
        aliases=("SpearmanR", "Spearman Correlation", "MCSpearmanR", "Mean Columnwise SpearmanR"),
    ),
    _make_correlation_metric(name="regression_gini", function=normalized_gini, is_rank_based=True),
):
    register_metric(_metric)
