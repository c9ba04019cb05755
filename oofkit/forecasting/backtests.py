"""Infer a forecast's series and horizon, and assign folds that each forecast from one origin."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from oofkit.arrays import Array, subsample_rows
from oofkit.competition.settings import FoldSettings
from oofkit.errors import OofkitError
from oofkit.evaluation import CVPlan
from oofkit.forecasting.forecaster import ForecastTask
from oofkit.forecasting.panel import (
    DAY_SECONDS,
    MONTHS_BY_UNIT,
    SECONDS_BY_UNIT,
    YEAR_MONTHS,
    YEAR_SECONDS,
    Frequency,
    Panel,
    mask_outlying_steps,
)
from oofkit.paths import SETTINGS_FILENAME
from oofkit.tasks import LearningTask

MIN_FORECAST_STEPS = 8
MIN_MONTH_DAYS = 28
MIN_REGULAR_FRACTION = 0.9
MIN_STEP_DENSITY = 0.3
MIN_SERIES_DENSITY = 0.1
MIN_MEAN_SERIES_LENGTH = 4
MIN_KNOWN_SERIES_FRACTION = 0.3
MAX_REPEATED_FRACTION = 0.002
MAX_GAP_FRACTION = 0.25
KEY_SEARCH_STEPS = 60
MIN_PANEL_AUTOCORRELATION = 0.1
MIN_SINGLE_SERIES_AUTOCORRELATION = 0.5

MIN_ORIGIN_COUNT = 2
MIN_HISTORY_STEPS = 2
MIN_SHORTENED_FRACTION = 0.25


def infer_forecast_settings(
    table: pd.DataFrame, y: Array, time_column: str, *, is_declared: bool
) -> dict[str, Any]:
    """Return the fields of `FoldSettings` that describe a forecast, or nothing if it is not one.

    Parameters
    ----------
    table : DataFrame
        The training rows and then the test rows.
    y : ndarray of shape (training rows, targets)
        The targets.
    time_column : str
        The column in which test follows train.
    is_declared : bool
        The settings ask for a backtest, so return whatever can be inferred.
    """
    frequency = infer_frequency(table[time_column])
    if frequency is None:
        return {}
    steps = _mask_outliers_by_split(frequency.compute_steps(table[time_column]), len(y))
    train_steps = steps[: len(y)]
    test_steps = steps[len(y) :]
    values: dict[str, Any] = {"frequency": str(frequency)}
    if np.isnan(test_steps).all() or len(np.unique(train_steps)) < MIN_FORECAST_STEPS:
        return values if is_declared else {}
    # A few rows of either file may lie among the other file's steps.
    last_step = np.nanmax(train_steps[train_steps <= np.nanmedian(test_steps)], initial=-np.inf)
    future_steps = test_steps[test_steps > last_step]
    if len(future_steps):
        values["horizon"] = int(np.ptp(future_steps)) + 1
        values["gap"] = int(future_steps.min() - last_step) - 1
    keys = _find_series_keys(table.drop(columns=time_column), steps, len(y))
    if keys is not None:
        values["series"] = keys
    if is_declared:
        return values
    history_steps = np.nanmax(train_steps) - np.nanmin(train_steps) + 1
    if keys is None or not len(future_steps) or values["gap"] > MAX_GAP_FRACTION * history_steps:
        return {}
    threshold = MIN_PANEL_AUTOCORRELATION if keys else MIN_SINGLE_SERIES_AUTOCORRELATION
    series = _encode_keys(table.iloc[: len(y)], keys)
    has_covariates = table.shape[1] > len(keys) + 1
    is_persistent = _measure_autocorrelation(y[:, 0], series, train_steps, frequency) >= threshold
    return values if is_persistent or not has_covariates else {}


def _mask_outliers_by_split(steps: Array, train_count: int) -> Array:
    """Mask outliers in train and in test separately, since a long gap may lie between them."""
    parts = np.split(steps, [train_count])
    return np.concatenate([p if np.isnan(p).all() else mask_outlying_steps(p) for p in parts])


def infer_frequency(times: pd.Series) -> Frequency | None:
    """Return the most common interval between distinct times, if they lie on a regular grid."""
    if times.dtype.kind not in "Miuf":
        return None
    distinct = pd.Series(times.dropna().unique()).sort_values()
    is_date = times.dtype.kind == "M"
    differences = distinct.diff().dropna()
    intervals = (differences.dt.total_seconds() if is_date else differences).to_numpy(float)
    if len(intervals) < MIN_FORECAST_STEPS - 1:
        return None
    interval = float(pd.Series(intervals).mode()[0])
    month_count = round(interval * YEAR_MONTHS / YEAR_SECONDS)
    is_four_weeks = (intervals % (7 * DAY_SECONDS) == 0).all()
    if is_date and interval >= MIN_MONTH_DAYS * DAY_SECONDS and not is_four_weeks:
        frequency = _choose_unit(month_count, MONTHS_BY_UNIT)
    elif interval % 1 or (intervals % interval == 0).mean() < MIN_REGULAR_FRACTION:
        return None
    else:
        frequency = _choose_unit(int(interval), SECONDS_BY_UNIT if is_date else {"": 1})
    steps = mask_outlying_steps(frequency.compute_steps(distinct))
    steps = steps[~np.isnan(steps)]
    step_count = len(np.unique(steps))
    is_regular = step_count >= MIN_REGULAR_FRACTION * len(steps)
    return frequency if is_regular and step_count >= MIN_STEP_DENSITY * np.ptp(steps) else None


def _choose_unit(length: int, unit_lengths: dict[str, int]) -> Frequency:
    unit = next(unit for unit, unit_length in unit_lengths.items() if length % unit_length == 0)
    return Frequency(length // unit_lengths[unit], unit)


def _encode_keys(table: pd.DataFrame, keys: list[str]) -> Array:
    if not keys:
        return np.zeros(len(table), np.intp)
    return table.groupby(keys, sort=False, dropna=False).ngroup().to_numpy()


def _find_series_keys(table: pd.DataFrame, steps: Array, train_count: int) -> list[str] | None:
    """Return the fewest columns that leave one row per series and step, or None."""
    distinct_steps = np.unique(steps[~np.isnan(steps)])
    sampled_steps = distinct_steps[subsample_rows(len(distinct_steps), KEY_SEARCH_STEPS)]
    is_sampled = np.isin(steps, sampled_steps)
    step_codes = np.unique_inverse(steps[is_sampled]).inverse_indices
    step_count = step_codes.max() + 1
    codes = {}
    instability = {}
    for name, column in table[is_sampled].items():
        levels, distinct = pd.factorize(column, use_na_sentinel=False)
        if 1 < len(distinct) <= len(column) / MIN_MEAN_SERIES_LENGTH:
            counts = np.bincount(
                step_codes * len(distinct) + levels, minlength=step_count * len(distinct)
            ).reshape(step_count, -1)
            codes[name] = levels
            # A key has the same levels at each step. Other columns change as much as chance allows.
            instability[name] = np.abs(np.diff(counts, axis=0)).sum() / np.sqrt(counts).sum()
    sample = pd.DataFrame(codes, index=range(len(step_codes)))

    def is_unique_key(keys: list[str]) -> bool:
        pairs = _encode_keys(sample, keys) * step_count + step_codes
        return len(pairs) - len(pd.unique(pairs)) <= max(MAX_REPEATED_FRACTION * len(pairs), 1)

    candidates = sorted(codes, key=lambda name: (instability[name], -codes[name].max()))
    if not is_unique_key(candidates):
        return None
    key_count = next(n for n in range(len(candidates) + 1) if is_unique_key(candidates[:n]))
    keys = candidates[:key_count]
    # Attributes of a series, such as a store's region, have fewer levels than its key.
    for name in sorted(keys, key=lambda name: codes[name].max()):
        if is_unique_key(remaining := [key for key in keys if key != name]):
            keys = remaining
    keys = [name for name in table if name in keys]
    series = _encode_keys(table, keys)
    series_count = len(np.unique(series[:train_count]))
    train_step_count = len(np.unique(steps[:train_count]))
    min_length = max(MIN_MEAN_SERIES_LENGTH, MIN_SERIES_DENSITY * train_step_count)
    known_fraction = np.isin(series[train_count:], series[:train_count]).mean()
    is_panel = train_count >= min_length * series_count
    return keys if is_panel and known_fraction >= MIN_KNOWN_SERIES_FRACTION else None


def _measure_autocorrelation(y: Array, series: Array, steps: Array, frequency: Frequency) -> float:
    """Return the greatest correlation of a target's rank with the series' previous or seasonal one.

    For a single series the seasonal lags are omitted, as a weekday effect alone needs no history.
    """
    order = np.lexsort((steps, series))
    ranks = pd.Series(y[order]).rank()
    lags = [1, *frequency.seasons[:1]] if series.any() else [1]
    with np.errstate(invalid="ignore", divide="ignore"):
        correlations = [
            ranks.corr(ranks.groupby(series[order]).shift(lag), min_periods=3) for lag in lags
        ]
    return float(np.nan_to_num(correlations).max())


class Backtests:
    """The `BacktestScheme` of regular series."""

    def infer_settings(
        self, table: pd.DataFrame, y: Array, time_column: str, *, is_declared: bool
    ) -> dict[str, Any]:
        """Return the fields of `FoldSettings` that describe a forecast, if `table` holds one."""
        return infer_forecast_settings(table, y, time_column, is_declared=is_declared)

    def compute_steps(self, times: pd.Series, folds: FoldSettings) -> Array:
        """Return each row's step from 0, or -1 if its time is missing or far from the others."""
        steps = mask_outlying_steps(Frequency.parse(str(folds.frequency)).compute_steps(times))
        return np.nan_to_num(steps - np.nanmin(steps), nan=-1).astype(np.int64)

    def create_tasks(
        self, targets: Sequence[LearningTask], folds: FoldSettings, plan: CVPlan
    ) -> tuple[LearningTask, ...]:
        """Return the tasks that forecast `targets`, or `targets` if they cannot be forecast."""
        is_complete = folds.series is not None and folds.frequency and plan.times is not None
        if not (is_complete and targets[0].can_forecast):
            return tuple(targets)
        times: Any = plan.times
        panel = Panel(
            str(folds.column),
            tuple(folds.series or ()),
            Frequency.parse(str(folds.frequency)),
            folds.horizon or 1,
            folds.gap,
            int(times[plan.median_split.train_indices].max()) + 1,
        )
        return tuple(ForecastTask(**vars(task), panel=panel) for task in targets)

    def assign_folds(self, steps: Array, folds: FoldSettings) -> Array:
        """Return the `(rows,)` fold ids for zero-based `steps`, with -1 before the first origin."""
        lengths = choose_fold_lengths(int(steps.max()) + 1, folds)
        starts = steps.max() + 1 - np.cumsum(lengths, dtype=np.int64)[::-1]
        windows = starts.searchsorted(steps, "right") - 1
        # A window may be empty, as for a weekend in a series of business days.
        occupied = np.unique(windows[windows >= 0])
        if len(occupied) < MIN_ORIGIN_COUNT:
            raise OofkitError(
                f"The {steps.max() + 1:,} time steps of train are too few for two forecast origins "
                f"with folds.gap = {folds.gap}. Lower it in {SETTINGS_FILENAME}."
            )
        return np.where(windows < 0, -1, occupied.searchsorted(windows)).astype(np.int8)

    def describe(self, folds: FoldSettings, step_count: int) -> list[str]:
        """Return the run summary's lines on the forecast, and on what a short history limits."""
        series = f"series by {', '.join(folds.series)}; " if folds.series else ""
        lines = [
            f"Forecast: {series}frequency {folds.frequency or 'irregular'}, horizon "
            f"{folds.horizon:,} steps, gap {folds.gap:,}."
        ]
        lengths = choose_fold_lengths(step_count, folds)
        if len(lengths) < folds.count or lengths[-1] != folds.horizon:
            horizons = " and ".join(map(str, reversed(lengths)))
            detail = f", with horizons of {horizons} steps" if lengths[-1] != folds.horizon else ""
            lines.append(
                f"The history of {step_count:,} steps allows only {len(lengths)} forecast "
                f"origins{detail}, so the cross-validated score is less certain."
            )
        return lines


def choose_fold_lengths(step_count: int, folds: FoldSettings) -> list[int]:
    """Return the number of steps in each fold, the latest first, or none if history is too short.

    The first origin keeps a third of the history, and a whole season if that is at most half.
    Two origins are needed to measure variation and to score an ensemble, so if fewer fit, the
    earlier fold or both get a shorter horizon.
    """
    horizon = folds.horizon or 1
    seasons = Frequency.parse(folds.frequency).seasons if folds.frequency else []
    season_steps = min(max((s for s in seasons if s < step_count), default=0), step_count // 2)
    available = step_count - folds.gap - max(season_steps, step_count // 3, MIN_HISTORY_STEPS)
    if available >= MIN_ORIGIN_COUNT * horizon:
        return [horizon] * min(available // horizon, folds.count)
    if available - horizon >= max(MIN_SHORTENED_FRACTION * horizon, 1):
        return [horizon, available - horizon]
    return [available - available // 2, available // 2] if available >= MIN_ORIGIN_COUNT else []
