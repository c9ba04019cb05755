"""The observed targets of a panel, and the lag features that they give before an origin."""

import copy
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple, Self, override

import numpy as np
import pandas as pd

from oofkit.arrays import Array
from oofkit.errors import OofkitError, format_list
from oofkit.forecasting.panel import Panel, find_last_steps, mask_outlying_steps

MAX_NEGATIVE_FRACTION = 0.02  # Returns make a few sales negative.
# Below these, the levels are too few or too alike to show how the variation scales with them.
MIN_SCALING_SERIES = 5
MIN_LEVEL_LOG_RANGE = 0.2
MIN_SCALING_EXPONENT = 0.25  # Halfway between constant noise and that of counts.
MIN_SEASONAL_AUTOCORRELATION = 0.2  # Two standard errors for one series of a hundred steps.
MIN_LAUNCH_EVIDENCE = 10  # In nats: chance gives such a run of zeros to one series in 20,000.
CANDIDATE_SEASONS = (4, 7, 12, 24, 52)  # Quarters, weekdays, months, hours and weeks.

SHORT_WINDOW_STEPS = 4  # Halves the noise of the last value.
LONG_WINDOW_STEPS = 52  # Without a season, the longest of `CANDIDATE_SEASONS`.
SEASONAL_CYCLE_COUNT = 4  # Halves the noise of the seasonal lag.
MIN_SMOOTHED_SEASON_STEPS = 50  # In a year of weeks or days, neighboring phases are alike.
MAX_GROUPED_KEYS = 3  # Each adds three columns and one pass over the history.


class PanelRows(NamedTuple):
    """The position of some rows in a `SeriesHistory`.

    Attributes
    ----------
    series : ndarray of shape (rows,)
        Series indices. A series without history has the index `SeriesHistory.series_count`.
    groups : ndarray of shape (keys, rows)
        The level of each series column, or -1 for a level without history.
    attributes : ndarray of shape (attributes, rows)
        The same for the other columns that are constant within each series.
    steps : ndarray of shape (rows,)
        Time steps from the first observed one. A row without a time gets the next unobserved one.
    """

    series: Array
    groups: Array
    attributes: Array
    steps: Array

    def take(self, indices: Array) -> PanelRows:
        """Return the rows at `indices`."""
        return PanelRows(*(values[..., indices] for values in self))


class SeriesHistory:
    """The targets of the training rows. Everything that reads the past goes through this class.

    Parameters
    ----------
    panel : Panel
        The time and series columns.
    X : DataFrame of shape (rows, columns)
        The training rows.
    y : ndarray of shape (rows,)
        Their targets, with NaN where one is missing.

    Attributes
    ----------
    values : ndarray of shape (series_count + 1, step_count)
        Mean targets, with NaN where there is none. The last row is for unseen series.
    series_groups : ndarray of shape (keys, series_count)
        Each series' level of each series column.
    """

    def __init__(self, panel: Panel, X: pd.DataFrame, y: Array) -> None:
        if missing_names := [name for name in panel.columns if name not in X]:
            raise OofkitError(
                f"Lags need the column {format_list(missing_names)}, which an earlier feature step "
                "removed. Keep it, or reorder the steps."
            )
        self.panel = panel
        self._levels = [pd.Index(X[name].unique()) for name in panel.series_columns]
        groups = _encode_levels(X, zip(panel.series_columns, self._levels, strict=True))
        self._series_index = pd.MultiIndex.from_arrays([np.zeros(len(X)), *groups]).unique()
        self.series_count = len(self._series_index)
        series = self._find_series(groups)
        if panel.has_own_origins:
            times = panel.frequency.compute_steps(X[panel.time_column])
            self._last_steps = find_last_steps(times, series, self.series_count + 1)
        steps = mask_outlying_steps(self._compute_steps(X, series))
        self._first_step = np.nanmin(steps)
        self.step_count = int(np.nanmax(steps) - self._first_step) + 1
        series_rows = np.empty(self.series_count, np.intp)
        series_rows[series] = np.arange(len(X))
        self.series_groups = groups[:, series_rows]
        self._attribute_levels = _find_attributes(
            X.drop(columns=panel.columns), series, series_rows
        )
        self._series_attributes = _encode_levels(
            X.iloc[series_rows], self._attribute_levels.items()
        )
        is_observed = ~np.isnan(steps + y)
        columns = (steps[is_observed] - self._first_step).astype(np.intp)
        shape = (self.series_count + 1, self.step_count)
        cells = np.ravel_multi_index((series[is_observed], columns), shape)
        totals, counts = (np.bincount(cells, w, np.prod(shape)) for w in (y[is_observed], None))
        self.values = divide_or_nan(totals, counts).reshape(shape)

    @property
    def structure_steps(self) -> int:
        """The length of history that decides which seasons are used, alike in every fold."""
        return self.panel.validated_steps or self.step_count

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_cumulative_sums"}

    def locate_rows(self, X: pd.DataFrame) -> PanelRows:
        """Return the series and the step of each row of `X`."""
        groups = _encode_levels(X, zip(self.panel.series_columns, self._levels, strict=True))
        attributes = _encode_levels(X, self._attribute_levels.items())
        series = self._find_series(groups)
        steps = self._compute_steps(X, series) - self._first_step
        steps = np.where(steps >= 0, steps, self.step_count)
        return PanelRows(series, groups, attributes, steps.astype(np.intp))

    def iterate_extensions(self, X: pd.DataFrame, y: Array) -> Iterator[tuple[Array, Self]]:
        """Yield each later origin's rows to forecast, as a mask, and the history up to it.

        `y` has the targets of `X`, with NaN where there is none. A series' origin is its last step
        with a target, so no row reads its own target or a later one.
        """
        series = self.locate_rows(X).series
        steps = self._compute_steps(X, series) - self._first_step
        is_new = ~np.isnan(y) & (steps >= self.step_count) & (series < self.series_count)
        origins = find_last_steps(steps[is_new], series[is_new], len(self.values))
        if self.panel.omits_zeros:
            origins[:-1] = np.fmax.reduce(origins)
        is_later = steps > origins[series]
        season = min(*self.seasons, self.step_count) if self.seasons else 1
        for origin in np.unique(origins[series[is_later]]).astype(int):
            # The series that `X` lacks repeat their last season, so the groups' means keep them.
            new_steps = np.arange(self.step_count, origin + 1)
            values = self.values[:, get_seasonal_steps(new_steps, self.step_count - 1, season)]
            values[series[series < self.series_count]] = 0 if self.panel.omits_zeros else np.nan
            is_used = is_new & (steps <= origin)
            values[series[is_used], steps[is_used].astype(int) - self.step_count] = y[is_used]
            history = copy.copy(self)
            history.values = np.hstack([self.values, values])
            history.step_count = origin + 1
            yield is_later & (origins[series] == origin), history

    def choose_origins(self, steps: Array, leads: Array | int = 1) -> Array:
        """Return the last step that a forecast may read: `leads` and the gap before `steps`."""
        origins = np.minimum(steps - self.panel.gap - leads, self.step_count - 1)
        return np.where(steps >= self.step_count, self.step_count - 1, origins)

    def get_values(self, series: Array, steps: Array) -> Array:
        """Return the targets at `steps`, which are observed or negative."""
        return np.where(steps >= 0, self.values[series, np.maximum(steps, 0)], np.nan)

    def compute_mean(self, series: Array, last_steps: Array, window: int, power: int = 1) -> Array:
        """Return the mean of the targets to the `power`, in the `window` up to `last_steps`."""
        stops = np.clip(last_steps + 1, 0, self.step_count)
        starts = np.clip(last_steps + 1 - window, 0, self.step_count)
        counts, totals = (
            sums[series, stops] - sums[series, starts]
            for sums in (self._cumulative_sums[0], self._cumulative_sums[power])
        )
        return divide_or_nan(totals, counts)

    def get_last_values(self, series: Array, origins: Array) -> Array:
        """Return the latest observed targets up to `origins`."""
        steps = np.where(np.isnan(self.values), -1, np.arange(self.step_count))
        last_steps = np.maximum.accumulate(steps, axis=1)[series, np.maximum(origins, 0)]
        return self.get_values(series, np.where(origins >= 0, last_steps, -1))

    def aggregate_series(self, key_index: int | None) -> SeriesHistory:
        """Return the history of the mean of each level of one series column, or of all series."""
        groups = np.zeros(self.series_count) if key_index is None else self.series_groups[key_index]
        means = pd.DataFrame(self.values[:-1]).groupby(groups).mean().to_numpy()
        history = object.__new__(SeriesHistory)
        history.step_count = self.step_count
        history.values = np.vstack([means, self.values[-1:]])
        return history

    def compute_series_means(self) -> Array:
        """Return the mean of each row of `values`, or NaN for one without a target."""
        return self.compute_mean(
            np.arange(len(self.values)), np.array(self.step_count - 1), self.step_count
        )

    def mask_unlaunched_steps(self) -> Array:
        """Return the `(series_count, step_count)` targets, without the zeros before a launch."""
        values = self.values[:-1]
        is_active = np.nan_to_num(values) != 0
        is_leading = ~np.logical_or.accumulate(is_active, axis=1)
        is_observed = ~np.isnan(values)
        active_rates = compute_observed_mean(np.where(is_leading | ~is_observed, np.nan, is_active))
        expected_counts = active_rates * (is_leading & is_observed).sum(axis=1, keepdims=True)
        return np.where(is_leading & (expected_counts > MIN_LAUNCH_EVIDENCE), np.nan, values)

    def fill_missing(self, forecasts: Array, rows: PanelRows) -> Array:
        """Replace NaN with the last value of the row's series, or with that of similar series."""
        if not (is_missing := np.isnan(forecasts)).any():
            return forecasts
        rows = rows.take(is_missing)
        values = self.get_last_values(rows.series, self.choose_origins(rows.steps))
        means = self.impute_unseen(self.compute_series_means(), rows)
        forecasts[is_missing] = np.where(np.isnan(values), means, values)
        return forecasts

    def impute_unseen(self, series_values: Array, rows: PanelRows) -> Array:
        """Return each row's series' value, or else an estimate from its keys and attributes."""
        values = np.append(series_values[: self.series_count], np.nan)
        residuals = pd.Series(values[:-1])
        is_multiplicative = residuals.min() > 0
        add, remove = (np.multiply, np.divide) if is_multiplicative else (np.add, np.subtract)
        estimates = np.full(len(rows.series), residuals.mean())
        residuals = remove(residuals, residuals.mean())
        columns = zip(
            [*self._series_attributes, *self.series_groups],
            [*rows.attributes, *rows.groups],
            strict=True,
        )
        # Each column explains what the coarser ones left, so nested ones do not count twice.
        for series_levels, levels in sorted(columns, key=lambda column: column[0].max()):
            effects = residuals.groupby(series_levels).mean()
            estimates = add(estimates, effects.reindex(levels).fillna(add.identity).to_numpy())
            residuals = remove(residuals, effects[series_levels].to_numpy())
        return np.where(np.isnan(values[rows.series]), estimates, values[rows.series])

    @cached_property
    def seasons(self) -> list[int]:
        """The seasonal periods in steps, from the calendar or else from the autocorrelation."""
        if self.panel.frequency.unit:
            return self.panel.frequency.seasons
        changes = np.nan_to_num(np.diff(self.values))
        covariances = {
            season: (changes[:, season:] * changes[:, :-season]).sum()
            for season in CANDIDATE_SEASONS
            if 2 * season <= self.structure_steps
        }
        threshold = MIN_SEASONAL_AUTOCORRELATION * np.square(changes).sum()
        significant = [season for season in covariances if covariances[season] > threshold]
        return sorted(significant, key=covariances.__getitem__)[-1:]

    @cached_property
    def is_multiplicative(self) -> bool:
        """Whether the targets are amounts whose variation grows with their level."""
        if (self.values < 0).sum() > MAX_NEGATIVE_FRACTION * (~np.isnan(self.values)).sum():
            return False
        frame = pd.DataFrame(self.values.T)
        moments = pd.DataFrame({"level": frame.mean(), "scale": frame.std()})
        logs = np.log(moments[(moments > 0).all(axis=1)])
        if len(logs) < MIN_SCALING_SERIES or logs.level.std() < MIN_LEVEL_LOG_RANGE:
            return bool(len(logs))
        return bool(logs.level.cov(logs.scale) > MIN_SCALING_EXPONENT * logs.level.var())

    @cached_property
    def _cumulative_sums(self) -> list[Array]:
        """The running sums of the powers 0, 1 and 2 of the observed targets."""
        is_observed = ~np.isnan(self.values)
        padded = np.pad(np.nan_to_num(self.values), ((0, 0), (1, 0)))
        counts = np.pad(is_observed, ((0, 0), (1, 0))).cumsum(axis=1)
        return [counts, padded.cumsum(axis=1), np.square(padded).cumsum(axis=1)]

    def _find_series(self, groups: Array) -> Array:
        keys = pd.MultiIndex.from_arrays([np.zeros(groups.shape[1]), *groups])
        return np.asarray(self._series_index.get_indexer(keys) % (self.series_count + 1))

    def _compute_steps(self, X: pd.DataFrame, series: Array) -> Array:
        steps = self.panel.frequency.compute_steps(X[self.panel.time_column])
        return steps - self._last_steps[series] if self.panel.has_own_origins else steps


def _encode_levels(X: pd.DataFrame, columns: Iterable[tuple[str, pd.Index]]) -> Array:
    """Return the `(columns, rows)` indices into each named column's levels, or -1."""
    codes = []
    for name, levels in columns:
        # Looking up only the distinct values avoids converting every string to an object.
        row_codes, distinct = pd.factorize(X[name], use_na_sentinel=False)
        codes.append(levels.get_indexer(distinct)[row_codes])
    return np.array(codes, np.intp).reshape(len(codes), len(X))


def _find_attributes(X: pd.DataFrame, series: Array, series_rows: Array) -> dict[Any, pd.Index]:
    """Return the levels of the columns that group the series, given one row of each series."""
    attributes = {}
    for name, column in X.items():
        if column.iloc[series_rows].nunique() < len(series_rows):
            codes, levels = pd.factorize(column, use_na_sentinel=False)
            if (codes == codes[series_rows][series]).all():
                attributes[name] = levels
    return attributes


def divide_or_nan(numerators: Array, denominators: Array) -> Array:
    """Divide elementwise, with NaN where the denominator is 0."""
    return numerators / np.where(denominators == 0, np.nan, denominators)


def compute_observed_mean(values: Array) -> Array:
    """Return the `(rows, 1)` means of the values that are not NaN, or NaN if a row has none."""
    is_observed = ~np.isnan(values)
    counts = is_observed.sum(axis=1, keepdims=True, dtype=values.dtype)
    return divide_or_nan(np.where(is_observed, values, 0).sum(axis=1, keepdims=True), counts)


class LagFeatures:
    """A transformer that adds each series' lags and rolling statistics, for later feature steps.

    Registered models get these features without it. A row to predict reads the targets up to the
    forecast origin. A training row reads them up to an earlier origin, at a distance within test's
    horizon and gap, so that it is as hard to predict.

    Attributes
    ----------
    history : SeriesHistory
        The training rows' targets, after `fit`.
    """

    def set_panel(self, panel: Panel) -> None:
        """Receive the competition's series, before `fit`."""
        self._panel = panel

    def fit(self, X: pd.DataFrame, y: pd.Series | pd.DataFrame) -> Self:
        """Store the history of the first target."""
        if not hasattr(self, "_panel"):
            raise OofkitError(
                f"{type(self).__name__} needs a forecasting competition. Set folds.series and "
                "folds.horizon."
            )
        self.history = SeriesHistory(self._panel, X, np.asarray(y, float).reshape(len(X), -1)[:, 0])
        return self

    def transform(self, X: pd.DataFrame) -> pd.DataFrame:
        """Return `X` with the features appended."""
        rows = self.history.locate_rows(X)
        levels, ratios = compute_lag_features(self.history, rows, self._choose_origins(rows.steps))
        return X.assign(**levels, **ratios)

    def _choose_origins(self, steps: Array) -> Array:
        leads = (self.history.step_count - 1 - steps) % self._panel.horizon
        return self.history.choose_origins(steps, self._panel.horizon - leads)


class ForecastOrigins(LagFeatures):
    """A transformer that adds `forecast_origin`: the first time that a row's forecast cannot know.

    For a row to predict, it follows the training rows. Those get earlier origins, one horizon
    apart, as in `LagFeatures`.
    """

    @override
    def transform(self, X: pd.DataFrame) -> pd.DataFrame:
        """Return `X` with the origins appended, in the type of the time column."""
        steps = self.history.locate_rows(X).steps
        step_counts = steps - self._choose_origins(steps) - 1
        times = X[self._panel.time_column]
        return X.assign(forecast_origin=self._panel.frequency.subtract_steps(times, step_counts))


def list_windows(history: SeriesHistory) -> list[int]:
    """Return the lengths of the rolling windows, in ascending order."""
    seasons = history.seasons or [LONG_WINDOW_STEPS]
    longest = seasons[-1]
    windows = {1, *seasons, longest // 4, SHORT_WINDOW_STEPS * seasons[0], SHORT_WINDOW_STEPS}
    windows = {window for window in windows if 0 < window <= longest}
    return sorted(windows | {max(longest, 3 * SHORT_WINDOW_STEPS)})


def get_seasonal_steps(steps: Array, origins: Array | int, season: int) -> Array:
    """Return the latest step up to each origin that is a whole number of seasons before `steps`."""
    return steps + (origins - steps) // season * season


def compute_lag_features(
    history: SeriesHistory, rows: PanelRows, origins: Array
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Compute features from the targets at or before each row's origin.

    Parameters
    ----------
    history : SeriesHistory
        The observed targets.
    rows : PanelRows
        The rows to forecast.
    origins : ndarray of shape (rows,)
        The last step that each row may read, or a negative number for none.

    Returns
    -------
    levels : dict of str to ndarray of shape (rows,)
        Estimates of the target, in its units.
    ratios : dict of str to ndarray of shape (rows,)
        Features that do not depend on the series' level.
    """
    series = rows.series
    windows = list_windows(history)
    levels = {f"mean of last {w}": history.compute_mean(series, origins, w) for w in windows}
    level = levels[f"mean of last {windows[-1]}"]
    levels["last value"] = history.get_last_values(series, origins)
    levels["mean of history"] = history.compute_mean(series, origins, history.step_count)
    variance = history.compute_mean(series, origins, windows[-1], power=2) - np.square(level)
    ratios = {
        "steps ahead": (rows.steps - origins).astype(float),
        "coefficient of variation": divide_or_nan(np.sqrt(np.maximum(variance, 0)), np.abs(level)),
    }
    for season in history.seasons:
        if season < history.structure_steps:
            levels |= _compute_seasonal_lags(history, rows, origins, season)
    if history.series_count > 1:
        ratios |= _compute_group_ratios(history, rows, origins, level, windows)
    return levels, ratios


def _compute_seasonal_lags(
    history: SeriesHistory, rows: PanelRows, origins: Array, season: int
) -> dict[str, Array]:
    series = rows.series
    steps = get_seasonal_steps(rows.steps, origins, season)
    cycles = [history.get_values(series, steps - n * season) for n in range(SEASONAL_CYCLE_COUNT)]
    counts = np.count_nonzero(~np.isnan(np.array(cycles)), axis=0)
    features = {
        f"lag {season}": cycles[0],
        f"mean of lags {season}": divide_or_nan(np.nansum(cycles, axis=0), counts),
    }
    seasonal_value = cycles[0]
    if season >= MIN_SMOOTHED_SEASON_STEPS:
        radius = season // MIN_SMOOTHED_SEASON_STEPS
        smoothed = history.compute_mean(series, np.minimum(steps + radius, origins), 2 * radius)
        features[f"smoothed lag {season}"] = smoothed
        features[f"lag {season - 1}"] = history.get_values(series, np.minimum(steps + 1, origins))
        features[f"lag {season + 1}"] = history.get_values(series, steps - 1)
    for window in {max(season // 4, 1), season}:
        recent = history.compute_mean(series, origins, window)
        earlier = history.compute_mean(series, origins - season, window)
        features[f"lag {season} plus growth over {window}"] = seasonal_value + recent - earlier
    return features


def _compute_group_ratios(
    history: SeriesHistory, rows: PanelRows, origins: Array, level: Array, windows: list[int]
) -> dict[str, Array]:
    """Return the series' share of each group, and the group's recent and seasonal deviations."""
    names = history.panel.series_columns
    keys: dict[str, int | None] = {"all series": None}
    if len(names) > 1:
        keys |= {name: index for index, name in enumerate(names[:MAX_GROUPED_KEYS])}
    ratios = {}
    for name, index in keys.items():
        totals = history.aggregate_series(index)
        groups = np.zeros_like(rows.series) if index is None else rows.groups[index]
        group_level = totals.compute_mean(groups, origins, windows[-1])
        ratios[f"share of {name}"] = divide_or_nan(level, group_level)
        estimates = {"recent": totals.compute_mean(groups, origins, windows[1])}
        for season in [s for s in history.seasons if s < history.structure_steps][-1:]:
            steps = get_seasonal_steps(rows.steps, origins, season)
            estimates["seasonal"] = totals.get_values(groups, steps)
        for kind, estimate in estimates.items():
            ratios[f"{kind} index of {name}"] = divide_or_nan(estimate, np.abs(group_level))
    return ratios
