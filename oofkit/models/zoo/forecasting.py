"""Statistical forecasters, which extrapolate each series' level, trend and seasons."""

from typing import Any, ClassVar, override

import numpy as np
import pandas as pd

from oofkit.features import NumericPreprocessor, TrainingTarget
from oofkit.features.calendar_terms import (
    Cycle,
    HolidayEncoder,
    compute_cycles,
)
from oofkit.features.history import PanelRows
from oofkit.features.lags import get_seasonal_steps
from oofkit.metrics import Array
from oofkit.models.base import ResourceProfile
from oofkit.models.panel_model import CovariateEncoder, PanelModel
from oofkit.models.registry import register_model
from oofkit.models.seasonality import SeasonalEffects
from oofkit.models.trend import Trend, is_trend, smooth_levels

BACKFIT_PASS_COUNT = 2
MIN_LEVEL_WINDOW_STEPS = 12
MIN_SMOOTHING_STEPS = 3
LOG_OFFSET_FRACTION = 0.02
COVARIATE_PENALTY = 0.01


@register_model
class SeasonalNaive(PanelModel):
    """The value one season earlier, or else the series' last value.

    The parameter `season` is in steps. By default it is the season that fits the history best.
    """

    name = "seasonal-naive"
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
        means = history.impute_unseen(history.compute_series_means(), rows)
        return np.where(np.isnan(values), means, values)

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
        values = self._to_model_scale(target.y, rows)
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
        fitted_levels = self._levels[rows.series, np.minimum(rows.steps, history.step_count - 1)]
        is_fitted = (distances <= 0) & (rows.series < history.series_count)
        values = np.where(is_fitted, fitted_levels, levels + drifts * distances)
        values += self._effects.predict(rows, self._compute_cycles(X, rows))
        values += self._encode_covariates(X, rows, is_fit=False) @ self._coefficients
        if self._offsets is None:
            return values
        values += self._corrections[rows.series]
        return np.maximum(np.exp(values) - self._offsets[rows.series], 0)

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

    def _to_model_scale(self, y: Array, rows: PanelRows) -> Array:
        if self._offsets is None:
            return y
        return np.log(np.maximum(y, 0) + self._offsets[rows.series])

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
    if target.uses_absolute_error:
        return pd.Series(residuals).groupby(rows.series).quantile(target.quantile)
    return pd.Series(np.exp(residuals)).groupby(rows.series).mean().map(np.log)
