"""Statistical forecasters, which extrapolate each series' level, trend and seasons."""

import math
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, ClassVar, Self, override

import numpy as np
import pandas as pd
import scipy

from oofkit.arrays import Array
from oofkit.features import NumericPreprocessor
from oofkit.forecasting.calendar_terms import Cycle, HolidayEncoder, compute_cycles
from oofkit.forecasting.forecaster import CovariateEncoder, PanelModel
from oofkit.forecasting.history import PanelRows, SeriesHistory, divide_or_nan, get_seasonal_steps
from oofkit.models.base import ResourceProfile, register_model
from oofkit.tasks import Quantile, TrainingTarget

MIN_SMOOTHED_PHASES = 50  # In a year of weeks or days, neighboring phases are alike.
SMOOTHING_FRACTIONS = (0.04, 0.01)  # Of a year: two weeks for the seasons, and days for events.
MIN_PAIRED_FRACTION = 0.1  # Fewer phases that were seen twice cannot measure the noise.
# With a single cycle, noise and season cannot be told apart: pooled and smooth effects are kept.
UNVALIDATED_SHRINKAGE = 0.7

MIN_OVERLAP_FRACTION = 0.04  # Two weeks of a year, over which its start and its end are compared.
MIN_TREND_ERROR_RATIO = 4  # Noise alone gives about 2 / 3, and over a few windows seldom more.
HALF_LIFE_COUNT = 8  # For a year of days, each is under three times the one before.
MIN_HALF_LIFE_STEPS = 0.3  # The last value then has nine tenths of the weight.
DRIFT_FRACTIONS = (0.5, 1.0)  # A damped slope and a whole one.
MAX_EVALUATED_FORECASTS = 30_000  # Estimates a mean error to about 1%.
AVERAGED_SETTING_COUNT = 4  # The best few differ by less than their errors' noise.

BACKFIT_PASS_COUNT = 2  # The second estimates the level without the seasons.
MIN_LEVEL_WINDOW_STEPS = 12  # A shorter window would absorb the covariates' effects.
MIN_SMOOTHING_STEPS = 3  # The shortest centered window that averages.
LOG_OFFSET_FRACTION = 0.02  # Keeps the logarithm of a rare zero within 4 of the mean's.
COVARIATE_PENALTY = 0.01  # Shrinks an independent effect by 1%, and separates collinear ones.


def list_groupings(rows: PanelRows) -> list[Array]:
    """Return the rows' groups from coarse to fine: all series, each series column, each series."""
    keys = list(rows.groups) if len(rows.groups) > 1 else []
    return [np.zeros_like(rows.series), *keys, *([rows.series] if len(rows.groups) else [])]


@dataclass
class SeasonalEffects:
    """Additive profiles, fitted to residuals one after the other.

    Each is shrunk by how well its estimate from alternate cycles predicts the cycles between them.
    """

    profiles: dict[tuple[str, int], Array] = field(default_factory=dict)

    def fit(
        self, rows: PanelRows, cycles: dict[str, Cycle], values: Array, weights: Array
    ) -> Array:
        """Fit the profiles to detrended `values`, and return their sum for the same rows."""
        self.profiles = {}
        residuals = values.copy()
        groupings = list_groupings(rows)
        for grouping, groups in enumerate(groupings):
            for name, cycle in cycles.items():
                halves = ((rows.steps.max() - rows.steps) // cycle.step_count % 2).astype(np.intp)
                shape = (2, groups.max() + 1, cycle.phase_count)
                cells = np.ravel_multi_index((halves, groups, cycle.phases), shape)
                counts = np.bincount(cells, weights, np.prod(shape)).reshape(shape)
                sums = np.bincount(cells, weights * residuals, np.prod(shape)).reshape(shape)
                total = np.zeros(shape[1:])
                is_smooth = cycle.phase_count >= MIN_SMOOTHED_PHASES and not cycle.has_events
                for fraction in (*(SMOOTHING_FRACTIONS if is_smooth else ()), 0):
                    profile = _estimate_profile(
                        sums - counts * total, counts, fraction * cycle.phase_count
                    )
                    total += profile
                if cycle.has_events:
                    total[:, 0] = 0
                self.profiles[name, grouping] = total
                residuals -= total[groups, cycle.phases]
        return values - residuals

    def predict(self, rows: PanelRows, cycles: dict[str, Cycle]) -> Array:
        """Return the sum of the profiles. An unseen group has only the coarser groups' effects."""
        groupings = list_groupings(rows)
        total = np.zeros(len(rows.steps))
        for (name, grouping), profile in self.profiles.items():
            groups = groupings[grouping]
            phases = cycles[name].phases
            is_known = (groups >= 0) & (groups < len(profile))
            total[is_known] += profile[groups[is_known], phases[is_known]]
        return total


def _estimate_profile(sums: Array, counts: Array, bandwidth: float) -> Array:
    """Return shrunk `(groups, phases)` means, from weighted sums and counts in two halves."""
    smoothed_sums, smoothed_counts = (
        scipy.ndimage.gaussian_filter1d(values, bandwidth, mode="wrap") if bandwidth else values
        for values in (sums, counts)
    )
    means = smoothed_sums / np.maximum(smoothed_counts, np.finfo(float).tiny)
    is_paired = (counts > 0).all(axis=0)
    total_counts = np.maximum(smoothed_counts.sum(axis=0), np.finfo(float).tiny)
    pooled = smoothed_sums.sum(axis=0) / total_counts
    if is_paired.sum() < max(MIN_PAIRED_FRACTION * counts.any(axis=0).sum(), 1):
        return UNVALIDATED_SHRINKAGE * pooled
    # The halves differ only by noise, and the mean of both has half the noise variance of one.
    noise = np.average(np.square(means[0] - means[1]), weights=counts.min(axis=0)) / 2
    for mask, variance in ((is_paired, noise / 2), (~is_paired, noise)):
        weights = counts.sum(axis=0)[mask]
        signal = weights @ np.square(pooled[mask])
        pooled[mask] *= max(1 - variance * weights.sum() / signal, 0) if signal else 0
    return pooled


@dataclass(frozen=True)
class Trend:
    """Each series' line: its value at the last observed step, and its change per step.

    `level_rate` is the weight of a new observation. Its default is for models saved without one.
    """

    levels: Array
    drifts: Array
    level_rate: float = 0.2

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
        line = np.mean([np.array(lines[index])[:, sample_count:] for index in best], axis=0)
        return cls(line[0], line[1], 1 - np.mean(0.5 ** (1 / half_lives[best // len(drifts)])))

    def advance(self, values: Array) -> Self:
        """Return the lines after further `(series, steps)` values, which have NaN where missing."""
        levels = self.levels
        for observed in values.T:
            levels = levels + self.drifts
            levels += self.level_rate * np.nan_to_num(observed - levels)
        return replace(self, levels=levels)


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


@register_model
class SeasonalNaive(PanelModel):
    """The value one season earlier, or else the series' last value.

    The parameter `season` is in steps. By default it is the season that fits the history best.
    """

    name = "seasonal-naive"
    version = 2
    library = "numpy"
    defaults: ClassVar = {"season": None}
    resources = ResourceProfile(memory_multiplier=3)

    @override
    def fit_history(self, X: pd.DataFrame, target: TrainingTarget) -> None:
        history = self.history
        rows = history.locate_rows(X)
        seasons = [season for season in history.seasons if season <= history.structure_steps] or [1]
        # Each season is compared on the rows for which the longest one is available.
        indices = np.flatnonzero((rows.steps >= seasons[-1]) & (rows.steps < history.step_count))
        rows = rows.take(indices)
        leads = np.minimum(1 + indices % history.panel.horizon, seasons[-1])
        origins = history.choose_origins(rows.steps, leads)
        errors = {
            season: np.nansum(np.abs(self._look_up(rows, origins, season) - target.y[indices]))
            for season in reversed(seasons)
        }
        self._season = self.params["season"] or min(errors, key=errors.__getitem__)

    @override
    def predict(self, X: Any) -> Array:
        history = self.history
        rows = history.locate_rows(X)
        values = self._look_up(rows, history.choose_origins(rows.steps), self._season)
        return history.fill_missing(values, rows)

    def _look_up(self, rows: PanelRows, origins: Array, season: int) -> Array:
        history = self.history
        values = history.get_values(rows.series, get_seasonal_steps(rows.steps, origins, season))
        return np.where(np.isnan(values), history.get_last_values(rows.series, origins), values)


@register_model
class SeasonalLinear(PanelModel):
    """A sum of a level, a drift, calendar and holiday effects and linear covariate effects.

    Amounts are fitted on a log scale, so that the effects multiply. The parameter `drift` scales
    the estimated slope.
    """

    name = "seasonal-linear"
    version = 2
    library = "scipy"
    defaults: ClassVar = {"drift": 1.0}
    search_space: ClassVar = {"drift": (0.0, 1.5)}
    resources = ResourceProfile(memory_multiplier=10)
    _trend_cycles: tuple[str, ...] = ()

    @override
    def fit_history(self, X: pd.DataFrame, target: TrainingTarget) -> None:
        history = self.history
        panel = history.panel
        is_dated = history.locate_rows(X).steps < history.step_count
        X = X[is_dated]
        target = target.take(is_dated)
        rows = history.locate_rows(X)
        self._holidays = HolidayEncoder(panel, X)
        self._offsets = self._choose_log_offsets()
        values = self._to_model_scale(target.y, rows.series)
        weights = self._compute_weights(target, rows)
        table = self._tabulate(values, rows)
        self._trend_cycles = tuple(
            name
            for name, cycle in self._compute_cycles(X, rows).items()
            if not cycle.has_events
            and history.structure_steps < 2 * cycle.step_count
            and is_trend(table, round(cycle.step_count), panel.horizon)
        )
        cycles = self._compute_cycles(X, rows)
        covariates = self._encode_covariates(X, rows, is_fit=True)
        window = max(
            [
                MIN_LEVEL_WINDOW_STEPS,
                *(round(c.step_count) for c in cycles.values() if not c.has_events),
            ]
        )
        self._effects = SeasonalEffects()
        seasonal = np.zeros(len(values))
        linear = np.zeros(len(values))
        for _ in range(BACKFIT_PASS_COUNT):
            self._levels = smooth_levels(self._tabulate(values - seasonal - linear, rows), window)
            detrended = values - self._levels[rows.series, rows.steps]
            self._coefficients = _fit_ridge(covariates, detrended - seasonal, weights)
            linear = covariates @ self._coefficients
            seasonal = self._effects.fit(rows, cycles, detrended - linear, weights)
        adjusted = self._tabulate(values - seasonal - linear, rows)
        series_weights = np.nan_to_num(pd.DataFrame(self._tabulate(weights, rows).T).mean())
        leads = range(panel.gap + 1, panel.gap + panel.horizon + 1)
        self._trend = Trend.fit(adjusted, series_weights, leads, window)
        # The fitted values follow each series closely, so that a booster that starts from them
        # does not learn the trend a second time.
        self._levels = smooth_levels(
            adjusted, max(min(window, history.step_count // 4), MIN_SMOOTHING_STEPS)
        )
        self._corrections = np.zeros(history.series_count + 1)
        if self._offsets is not None:
            residuals = values - self._levels[rows.series, rows.steps] - seasonal - linear
            shifts = _estimate_retransformation(residuals, rows, target)
            self._corrections[shifts.index] = shifts

    @override
    def predict(self, X: Any) -> Array:
        history = self.history
        rows = history.locate_rows(X)
        distances = rows.steps - (history.step_count - 1)
        drifts = self.params["drift"] * self._trend.drifts[rows.series]
        # Logarithms are imputed additively, which `impute_unseen` does unless all are positive.
        shift = np.nanmax(self._trend.levels) + 1
        levels = history.impute_unseen(self._trend.levels - shift, rows) + shift
        fitted_levels = self._levels[rows.series, np.minimum(rows.steps, self._levels.shape[1] - 1)]
        is_fitted = (distances <= 0) & (rows.series < history.series_count)
        values = np.where(is_fitted, fitted_levels, levels + drifts * distances)
        values += self._predict_effects(X, rows)
        if self._offsets is None:
            return values
        values += self._corrections[rows.series]
        return np.maximum(np.exp(values) - self._offsets[rows.series], 0)

    @override
    def advance_origin(self, history: SeriesHistory, X: pd.DataFrame) -> None:
        start = self.history.step_count
        self.history = history
        rows = history.locate_rows(X)
        is_new = (rows.steps >= start) & (rows.steps < history.step_count)
        values = self._to_model_scale(history.values.T[start:], np.arange(len(history.values))).T
        effects = np.zeros(values.shape)
        effects[rows.series[is_new], rows.steps[is_new] - start] = self._predict_effects(X, rows)[
            is_new
        ]
        self._trend = self._trend.advance(values - effects)

    def _predict_effects(self, X: pd.DataFrame, rows: PanelRows) -> Array:
        linear = self._encode_covariates(X, rows, is_fit=False) @ self._coefficients
        return np.asarray(self._effects.predict(rows, self._compute_cycles(X, rows)) + linear)

    def _choose_log_offsets(self) -> Array | None:
        """Return what each series adds before the logarithm: more, the more often it is 0."""
        history = self.history
        if not history.is_multiplicative:
            return None
        frame = pd.DataFrame(history.values.T).clip(lower=0)
        zero_fractions = (frame == 0).sum() / frame.count()
        offsets = frame.where(frame > 0).mean() * (LOG_OFFSET_FRACTION + np.sqrt(zero_fractions))
        offsets = offsets.fillna(offsets.min()).to_numpy(copy=True)
        offsets[-1] = np.median(offsets)
        return offsets

    def _to_model_scale(self, y: Array, series: Array) -> Array:
        if self._offsets is None:
            return y
        return np.log(np.maximum(y, 0) + self._offsets[series])

    def _compute_weights(self, target: TrainingTarget, rows: PanelRows) -> Array:
        """Return row weights under which an error on the model's scale matches the metric's."""
        weights = np.ones(len(target.y)) if target.sample_weight is None else target.sample_weight
        if self._offsets is not None:
            weights = weights * (np.abs(target.y) + self._offsets[rows.series])
            weights = pd.Series(weights).groupby(rows.series).transform("mean").to_numpy()
        return weights / weights.mean()

    def _tabulate(self, values: Array, rows: PanelRows) -> Array:
        table = np.full(self.history.values.shape, np.nan)
        table[rows.series, rows.steps] = values
        return table

    def _compute_cycles(self, X: pd.DataFrame, rows: PanelRows) -> dict[str, Cycle]:
        history = self.history
        cycles = compute_cycles(history, X[history.panel.time_column], rows.steps)
        cycles = {name: cycle for name, cycle in cycles.items() if name not in self._trend_cycles}
        return cycles | self._holidays.compute_cycles(X, max(history.seasons, default=1))

    def _encode_covariates(self, X: pd.DataFrame, rows: PanelRows, *, is_fit: bool) -> Array:
        """Return the scaled covariates, as deviations from their series' means."""
        panel = self.history.panel
        frame = X.drop(columns=list(panel.series_columns))
        if is_fit:
            self._covariates = CovariateEncoder()
            matrix = self._covariates.fit_transform(frame, rows.steps, panel)
            self._preprocessor = NumericPreprocessor("standard").fit(matrix)
        values = self._preprocessor.transform(self._covariates.transform(frame), np.float64)
        if is_fit:
            means = pd.DataFrame(values).groupby(rows.series).mean()
            self._covariate_means = (
                means.reindex(range(len(self.history.values))).fillna(means.mean()).to_numpy()
            )
        return values - self._covariate_means[rows.series]


def _fit_ridge(X: Array, y: Array, weights: Array) -> Array:
    weighted = X.T * weights
    penalty = (COVARIATE_PENALTY * len(y) + 1) * np.eye(X.shape[1])
    return np.linalg.solve(weighted @ X + penalty, weighted @ y)


def _estimate_retransformation(
    residuals: Array, rows: PanelRows, target: TrainingTarget
) -> pd.Series:
    """Return the shift of each series' logarithm that gives its quantile, or else its mean."""
    if isinstance(target.objective, Quantile):
        return pd.Series(residuals).groupby(rows.series).quantile(target.objective.quantile)
    return pd.Series(np.exp(residuals)).groupby(rows.series).mean().map(np.log)
