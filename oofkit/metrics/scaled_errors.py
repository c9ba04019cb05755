"""Errors relative to each series' past changes: MASE and RMSSE.

The row weights are already divided by the scales, so that models and ensemblers fit the metric.
"""

from functools import partial

import numpy as np

from oofkit.arrays import Array
from oofkit.errors import OofkitError
from oofkit.metrics.base import Metric, register_metric, register_metric_family
from oofkit.tasks import AbsoluteError, ErrorScaling, SquaredError


def mean_scaled_error(
    y_true: Array, y_pred: Array, sample_weight: Array, columns: dict[str, Array], *, power: int
) -> float:
    """Return the mean of the forecasts' scaled errors. A forecast is one series from one origin.

    `columns` has each row's `scale`, which is 0 if the row is not scored, and its `forecast` index.
    """
    errors = np.bincount(columns["forecast"], sample_weight * np.abs(y_pred - y_true) ** power)
    weights = np.bincount(columns["forecast"], sample_weight * columns["scale"])
    is_scored = weights > 0
    ratios = (errors[is_scored] / weights[is_scored]) ** (1 / power)
    return float(ratios @ weights[is_scored] / weights.sum())


def _create_metric(name: str, scaling: ErrorScaling, *aliases: str) -> Metric:
    return Metric(
        name=name,
        function=partial(mean_scaled_error, power=scaling.power),
        greater_is_better=False,
        prediction_type="value",
        aliases=aliases,
        objective=AbsoluteError() if scaling.power == 1 else SquaredError(),
        columns=("scale", "forecast"),
        scaling=scaling,
    )


def _create_mase(lag: float) -> Metric:
    if lag < 1 or lag % 1:
        raise OofkitError(f"LAG in mase@LAG must be a positive integer; got {lag:g}.")
    return _create_metric(f"mase@{lag:g}", ErrorScaling(power=1, lag=int(lag)))


register_metric(_create_metric("mase", ErrorScaling(power=1), "Mean Absolute Scaled Error"))
register_metric_family("mase", _create_mase, example=1)
register_metric(
    _create_metric("rmsse", ErrorScaling(power=2, lag=1), "Root Mean Squared Scaled Error")
)
