"""Exponential smoothing with drift, for seasonally adjusted series."""

import math
from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
import pandas as pd
import scipy

from oofkit.features.history import divide_or_nan
from oofkit.metrics import Array

MIN_OVERLAP_FRACTION = 0.04  # Two weeks of a year, over which its start and its end are compared.
MIN_TREND_ERROR_RATIO = 4  # Noise alone gives about 2 / 3, and over a few windows seldom more.
HALF_LIFE_COUNT = 8
MIN_HALF_LIFE_STEPS = 0.3
DRIFT_FRACTIONS = (0.5, 1.0)
MAX_EVALUATED_FORECASTS = 30_000
AVERAGED_SETTING_COUNT = 4


@dataclass(frozen=True)
class Trend:
    """Each series' line: its value at the last observed step, and its change per step."""

    levels: Array
    drifts: Array

    @classmethod
    def fit(cls, values: Array, weights: Array, leads: range, season: int) -> Self:
        """Average the smoothing settings whose forecasts within the history are best.

        Parameters
        ----------
        values : ndarray of shape (series, steps)
            Seasonally adjusted targets, with NaN where there is none.
        weights : ndarray of shape (series,)
            The importance of each series' errors.
        leads : range
            The distances in steps at which forecasts are needed.
        season : int
            The longest seasonal period.
        """
        step_count = values.shape[1]
        series, origins, steps = _sample_forecasts(values, leads)
        # The last origin's state is appended, to give the line that is returned.
        sample_count = len(series)
        series = np.r_[series, np.arange(len(values))]
        origins = np.r_[origins, np.full(len(values), step_count - 1)]
        half_lives = np.geomspace(MIN_HALF_LIFE_STEPS, step_count, HALF_LIFE_COUNT)
        states = [_smooth_exponentially(values, h, series, origins) for h in half_lives]
        drifts = [np.zeros(len(series))]
        for half_life in (max(season, leads[-1]), step_count):
            slope = _estimate_drifts(values, half_life, series, origins, prior_steps=leads[-1] / 2)
            drifts += [fraction * slope for fraction in DRIFT_FRACTIONS]
        lines = [
            (means + slope * (origins - mean_steps), slope)
            for (means, mean_steps), slope in product(states, drifts)
        ]
        sample = slice(sample_count)
        observed = values[series[sample], steps]
        distances = steps - origins[sample]
        errors = [
            np.nansum(
                weights[series[sample]]
                * np.abs(level[sample] + slope[sample] * distances - observed)
            )
            for level, slope in lines
        ]
        best = np.argsort(errors, kind="stable")[:AVERAGED_SETTING_COUNT]
        return cls(*np.mean([np.array(lines[index])[:, sample_count:] for index in best], axis=0))


def is_trend(values: Array, season: int, horizon: int) -> bool:
    """Return whether recent changes continue the preceding ones, rather than repeat a season's.

    Over fewer than two seasons, a curved trend would otherwise be fitted as a seasonal profile.
    """
    window = max(min(horizon, season // 8), 1)
    frame = pd.DataFrame(values.T)
    changes = frame.rolling(window, min_periods=1).mean().diff(window).mean(axis=1)
    lag = min(season, len(changes) - 3 * window)
    errors = pd.DataFrame({"season": changes.diff(lag), "trend": changes.diff(window)})
    squares = np.square(errors[2 * window + lag - 1 :].dropna()).sum()
    return bool(squares["season"] > MIN_TREND_ERROR_RATIO * squares["trend"])


def smooth_levels(values: Array, window: int) -> Array:
    """Return each series' centered moving average around its linear trend, for all steps."""
    is_observed = ~np.isnan(values)
    counts = np.maximum(is_observed.sum(axis=1, keepdims=True), 1)
    steps = np.arange(values.shape[1])
    offsets = steps - (is_observed * steps).sum(axis=1, keepdims=True) / counts
    line = np.nansum(values, axis=1, keepdims=True) / counts + np.zeros(values.shape)
    # Over less than two seasons, a slope would absorb part of the seasonal profile.
    variances = (is_observed * np.square(offsets)).sum(axis=1, keepdims=True)
    has_trend = np.sqrt(12 * variances / counts) >= 1.5 * window
    drifts = np.nansum(values * offsets, axis=1, keepdims=True) / np.maximum(variances, 1)
    # There, the change over one season gives a slope that is free of the profile.
    lag = min(window, values.shape[1] - math.ceil(MIN_OVERLAP_FRACTION * values.shape[1]))
    changes = np.ma.masked_invalid(values[:, lag:] - values[:, :-lag]).mean(axis=1, keepdims=True)
    line += np.where(has_trend, drifts, np.ma.filled(changes, 0) / lag) * offsets
    sums, fractions = (
        scipy.ndimage.uniform_filter1d(array, window, mode="constant")
        for array in (np.nan_to_num(values - line), is_observed.astype(float))
    )
    return line + has_trend * sums / np.maximum(fractions, 1 / window)


def _sample_forecasts(values: Array, leads: range) -> tuple[Array, Array, Array]:
    rng = np.random.default_rng(0)
    series, steps = np.nonzero(~np.isnan(values))
    first_origin = values.shape[1] // 4
    indices = np.flatnonzero(steps > first_origin)
    # Later forecasts are drawn more often.
    indices = rng.choice(indices, MAX_EVALUATED_FORECASTS, p=steps[indices] / steps[indices].sum())
    max_leads = np.minimum(steps[indices] - first_origin, leads[-1])
    distances = rng.integers(np.minimum(leads[0], max_leads), max_leads, endpoint=True)
    return series[indices], steps[indices] - distances, steps[indices]


def _compute_weighted_means(
    arrays: list[Array], is_observed: Array, half_life: float, series: Array, origins: Array
) -> list[Array]:
    """Return the exponentially weighted means of `arrays`, over the steps up to each origin."""
    coefficients = [1, -(0.5 ** (1 / half_life))]
    counts, *sums = (
        scipy.signal.lfilter([1], coefficients, np.where(is_observed, array, 0.0))[series, origins]
        for array in (np.ones(1), *arrays)
    )
    return [divide_or_nan(total, counts) for total in sums]


def _smooth_exponentially(
    values: Array, half_life: float, series: Array, origins: Array
) -> list[Array]:
    steps = np.arange(values.shape[1])
    return _compute_weighted_means([values, steps], ~np.isnan(values), half_life, series, origins)


def _estimate_drifts(
    values: Array, half_life: float, series: Array, origins: Array, prior_steps: float
) -> Array:
    """Return weighted least-squares drifts, shrunk if they rest on few steps."""
    steps = np.arange(values.shape[1], dtype=float)
    value, step, product_mean, square_mean = _compute_weighted_means(
        [values, steps, values * steps, steps * steps],
        ~np.isnan(values),
        half_life,
        series,
        origins,
    )
    variance = square_mean - step * step
    return np.nan_to_num((product_mean - value * step) / (variance + prior_steps**2 / 12))
