"""Exponential smoothing of all series at once, after their seasons are removed."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import ClassVar, NamedTuple, Self, override

import numpy as np
import scipy

from oofkit.arrays import EPSILON, Array
from oofkit.forecasting.forecaster import UnivariateModel
from oofkit.forecasting.history import compute_observed_mean, divide_or_nan
from oofkit.models.base import register_model
from oofkit.tasks import Quantile

# From a mean of about a hundred steps, which suits intermittent demand, to a random walk.
LEVEL_RATES = (0.02, 0.05, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1.0)
DRIFT_FRACTIONS = (0.0, 0.5, 1.0)  # The classical Theta method takes half of the slope.
MAX_SMOOTHED_STEPS = 400  # The slowest level rate has then forgotten all but 0.03%.
DRIFT_PRIOR_VARIANCE = 2  # In squared steps. It halves the slope of five observations.
PRIOR_SERIES_PER_SETTING = 0.1  # Keeps every setting possible in a panel of few series.

PROFILE_HALF_LIVES = (1, 3, 99)  # In cycles: a profile that changes quickly, slowly or never.
MAX_PROFILE_CYCLES = 40  # Their mean has a fortieth of the noise variance.
MIN_PROFILE_CYCLES = 1.5  # Half of the phases are then seen twice, which measures the noise.
MIN_WINDOW_COVERAGE = 0.75  # A moving average over less of a season holds part of the profile.
PROFILE_EVIDENCE_FRACTION = 0.5  # Neighboring phases share their errors.
MIN_SEASONAL_FACTOR = 0.1  # A phase with less, such as a closing day, says little about the level.


class SmoothingSetting(NamedTuple):
    """The rates of Holt's damped method, and the fraction of the long-run slope that is added."""

    level_rate: float
    trend_rate: float
    damping: float
    drift_fraction: float


THETA_SETTINGS = [
    SmoothingSetting(rate, 0, 1, fraction)
    for rate, fraction in product(LEVEL_RATES, DRIFT_FRACTIONS)
]
# The dampings span the range to which Hyndman's ETS limits them. Faster trends fit only noise.
DAMPED_SETTINGS = [
    SmoothingSetting(*values, drift_fraction=0)
    for values in product(LEVEL_RATES, (0.03, 0.1, 0.3), (0.8, 0.9, 0.98))
]


@dataclass(frozen=True)
class SmoothedStates:
    """The final state of each series under each setting. Arrays have shape `(settings, series)`.

    `weights` are the posterior probabilities of the settings. The prior is their frequency in the
    whole panel, so a short series follows the others.
    """

    settings: SmoothingSetting
    weights: Array
    levels: Array
    trends: Array
    drifts: Array
    variances: Array

    @classmethod
    def fit(cls, values: Array, settings: Sequence[SmoothingSetting]) -> Self:
        """Smooth the `(series, steps)` values, which have NaN where there is none."""
        means = np.nan_to_num(compute_observed_mean(values))
        values = values[:, -MAX_SMOOTHED_STEPS:] - means
        grid = SmoothingSetting(*np.array(settings, np.float32).T[..., None])
        levels, trends, drifts, squares = np.zeros((4, len(settings), len(values)), np.float32)
        counts = np.zeros(len(values), np.float32)
        columns = (np.nan_to_num(values), ~np.isnan(values), _compute_running_slopes(values))
        for observed, is_observed, slopes in zip(*(c.T.astype("f4") for c in columns), strict=True):
            trends *= grid.damping
            levels += trends + drifts
            errors = (observed - levels) * is_observed
            counts += is_observed
            # Until a rate has enough observations, the level is their mean.
            levels += np.maximum(grid.level_rate, 1 / np.maximum(counts, 1)) * errors
            errors *= counts > 1
            squares += np.square(errors)
            trends += grid.level_rate * grid.trend_rate * errors
            drifts = grid.drift_fraction * slopes
        error_counts = np.maximum(counts - 1, 1)
        log_likelihoods = _compute_log_likelihoods(squares, error_counts)
        prior = scipy.special.softmax(log_likelihoods, axis=0).sum(axis=1, keepdims=True)
        log_posteriors = log_likelihoods + np.log(prior + PRIOR_SERIES_PER_SETTING)
        weights = scipy.special.softmax(log_posteriors, axis=0)
        levels = levels + np.where(counts, means[:, 0], np.nan)
        return cls(grid, weights, levels, trends, drifts, squares / error_counts)

    def average(self, values: Array) -> Array:
        """Return each series' posterior mean of `(settings, series)` values."""
        return np.asarray((self.weights * values).sum(axis=0))

    def forecast(self, series: Array, leads: Array, quantile: float) -> Array:
        """Return the `quantile` of each of `series`, `leads` steps after the last one."""
        values = self.average(self.levels)[series] + self.average(self.drifts)[series] * leads
        for damping in np.unique(np.extract(self.settings.trend_rate, self.settings.damping)):
            trends = self.average(self.trends * (self.settings.damping == damping))
            values += trends[series] * damping * (1 - damping**leads) / (1 - damping)
        growth = self.average(self.variances * np.square(self.settings.level_rate))
        variances = self.average(self.variances)[series] + growth[series] * (leads - 1)
        return np.asarray(values + scipy.special.ndtri(quantile) * np.sqrt(variances))


def _compute_running_slopes(values: Array) -> Array:
    """Return each series' least-squares slope up to each step, so that no error sees its future."""
    steps = np.where(np.isnan(values), np.nan, np.arange(values.shape[1]))
    counts = np.maximum(np.cumsum(~np.isnan(values), axis=1), 1)
    step, value, cross, square = (
        np.nancumsum(terms, axis=1) / counts for terms in (steps, values, steps * values, steps**2)
    )
    return np.asarray((cross - step * value) / (square - step**2 + DRIFT_PRIOR_VARIANCE))


def _compute_log_likelihoods(squared_errors: Array, error_counts: Array) -> Array:
    """Return normal log-likelihoods up to a constant, with the variance of each at its optimum."""
    squares = np.nan_to_num(squared_errors).astype(float)
    return np.asarray(-error_counts / 2 * np.log(squares + np.finfo(float).tiny))


def estimate_profiles(values: Array, is_multiplicative: Array, season: int) -> Array:
    """Return `(series, season)` deviations from the level. Phase 0 follows the last step.

    A profile is an exponentially weighted mean over the cycles. It is shrunk toward the shape that
    the other series share, as far as it differs between cycles.
    """
    deviations = _compute_deviations(values, is_multiplicative, season)
    padding = ((0, 0), (-deviations.shape[1] % season, 0))
    cycles = np.pad(deviations, padding, constant_values=np.nan).reshape(len(values), -1, season)
    is_observed = ~np.isnan(cycles)
    estimates = []
    for half_life in PROFILE_HALF_LIVES:
        decay = 0.5 ** (1 / half_life)
        sums, counts = (
            scipy.signal.lfilter([1], [1, -decay], terms, axis=1)
            for terms in (np.nan_to_num(cycles), is_observed)
        )
        means = divide_or_nan(sums, counts)
        squares = np.square(cycles[:, 1:] - means[:, :-1]).reshape(len(values), -1)
        square_counts = decay ** (2 * np.arange(cycles.shape[1])[::-1]) @ is_observed
        sizes = divide_or_nan(np.square(counts[:, -1]), square_counts)
        estimates.append((means[:, -1], sizes, compute_observed_mean(squares)))
    means, sizes, errors = map(np.array, zip(*estimates, strict=True))
    evidence = PROFILE_EVIDENCE_FRACTION * (~np.isnan(squares)).sum(axis=1, keepdims=True)
    weights = scipy.special.softmax(_compute_log_likelihoods(errors, evidence), axis=0)
    mean, size, error = ((weights * terms).sum(axis=0) for terms in (means, sizes, errors))
    variance = compute_observed_mean(np.square(deviations))
    # A forecast's error is the noise of one cycle plus that of the profile.
    noise = np.fmin(error / (1 + 1 / compute_observed_mean(size)), variance) / size
    return _shrink_profiles(mean - compute_observed_mean(mean), noise, np.sqrt(variance))


def _compute_deviations(values: Array, is_multiplicative: Array, season: int) -> Array:
    """Return the relative or absolute deviations from a centered moving average of one season."""
    values = values[:, -MAX_PROFILE_CYCLES * season :]
    sums, coverage = (
        scipy.ndimage.uniform_filter1d(terms, season, mode="constant", output=float)
        for terms in (np.nan_to_num(values), (~np.isnan(values)).astype(float))
    )
    is_covered = coverage > MIN_WINDOW_COVERAGE * coverage.max(axis=1, keepdims=True)
    levels = divide_or_nan(sums, coverage * is_covered)
    if season % 2 == 0:  # An even window is centered half a step early.
        levels[:, :-1] = (levels[:, :-1] + levels[:, 1:]) / 2
    # The running sum leaves a rounding error in a run of zeros.
    is_positive = levels > np.sqrt(EPSILON) * compute_observed_mean(values)
    return divide_or_nan(values - levels, np.where(is_multiplicative, levels * is_positive, 1))


def _shrink_profiles(profiles: Array, noise: Array, scales: Array) -> Array:
    """Return the posterior means of `profiles`, whose errors have the variance `noise`."""
    shapes = np.nan_to_num(divide_or_nan(profiles, scales))
    prior = np.nan_to_num(scales) * (shapes.sum(axis=0) - shapes) / len(shapes)
    residuals = profiles - prior
    signal = np.maximum(compute_observed_mean(np.square(residuals) - noise), 0)
    return np.asarray(prior + np.nan_to_num(residuals * divide_or_nan(signal, signal + noise)))


class SmoothingModel(UnivariateModel):
    """Removes the seasons, and averages the forecasts of `settings`."""

    library = "scipy"
    settings: ClassVar[Sequence[SmoothingSetting]]

    @override
    def forecast(self, series: Array, leads: Array) -> Array:
        history = self.history
        values = history.mask_unlaunched_steps()
        is_multiplicative = ~(values < 0).any(axis=1, keepdims=True)
        factors = np.ones(len(series))
        shifts = np.zeros(len(series))
        for season in history.seasons:
            if history.structure_steps < MIN_PROFILE_CYCLES * season:
                continue
            profiles = estimate_profiles(values, is_multiplicative, season)
            phase_factors = np.maximum(1 + profiles * is_multiplicative, 0)
            phase_shifts = profiles * ~is_multiplicative
            divisors = np.where(phase_factors < MIN_SEASONAL_FACTOR, np.nan, phase_factors)
            phases = np.arange(-history.step_count, 0) % season
            values = (values - phase_shifts[:, phases]) / divisors[:, phases]
            factors *= phase_factors[series, (leads - 1) % season]
            shifts += phase_shifts[series, (leads - 1) % season]
        quantile = self.objective.quantile if isinstance(self.objective, Quantile) else 0.5
        states = SmoothedStates.fit(values, self.settings)
        return np.asarray(states.forecast(series, leads, quantile) * factors + shifts)


@register_model
class Theta(SmoothingModel):
    """Each series' seasons, its exponentially smoothed level, and part of its long-run slope."""

    name = "theta"
    settings = THETA_SETTINGS


@register_model
class DampedTrend(SmoothingModel):
    """Each series' seasons, and its exponentially smoothed level and trend, which fades."""

    name = "damped-trend"
    settings = DAMPED_SETTINGS
