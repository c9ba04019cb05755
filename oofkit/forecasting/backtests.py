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
    encode_series,
    find_last_steps,
    mask_outlying_steps,
)
from oofkit.forecasting.training_rows import add_zero_rows, lacks_zeros, select_latest_rows
from oofkit.paths import SETTINGS_FILENAME
from oofkit.tasks import LearningTask

MIN_FORECAST_STEPS = 8  # Fewer leave no history for two origins and a level.
MIN_MONTH_DAYS = 28
MIN_REGULAR_FRACTION = 0.9  # Allows for clock changes and a few mistyped times.
# On a sparser grid, most lags would be missing.
MIN_STEP_DENSITY = 0.3
MIN_SERIES_DENSITY = 0.1
MIN_MEAN_SERIES_LENGTH = 4  # Columns with more levels make rows unique by chance.
MIN_KNOWN_SERIES_FRACTION = 0.3  # If fewer test rows have a history, lags are of little use.
MAX_REPEATED_FRACTION = 0.002  # A clock change repeats one hour in a year, and exports a few rows.
MAX_GAP_FRACTION = 0.25  # A longer gap leaves the backtests too little history.
KEY_SEARCH_STEPS = 60  # Bounds the cost. A column that is no key repeats within a few steps.
# A panel's correlation has many pairs. One series must be persistent to be worth its lags.
MIN_PANEL_AUTOCORRELATION = 0.1
MIN_SINGLE_SERIES_AUTOCORRELATION = 0.5
MIN_ABSENT_FRACTION = 0.1  # Fewer absent zeros bias a mean by less than a tenth.

MIN_ORIGIN_COUNT = 2  # To measure variation, and to score an ensemble.
MIN_HISTORY_STEPS = 2  # One change.
MIN_SHORTENED_FRACTION = 0.25  # A shorter fold would validate only the easiest leads.
SHORT_HISTORY_QUANTILE = 0.01  # Fewer test rows hardly change the score.
MIN_HISTORY_FRACTION = 0.5  # Every series is younger at an earlier origin, so allow a margin.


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
    times = frequency.compute_steps(table[time_column])
    steps = _mask_outliers_by_split(times, len(y))
    train_steps, test_steps = np.split(steps, [len(y)])
    values: dict[str, Any] = {"frequency": str(frequency)}
    if np.isnan(test_steps).all() or len(np.unique(train_steps)) < MIN_FORECAST_STEPS:
        return values if is_declared else {}
    keys = _find_series_keys(table.drop(columns=time_column), steps, len(y))
    series = encode_series(table, keys or [])
    if keys is not None:
        values["series"] = keys
    if keys and _has_series_origins(aligned := _align_steps(times, series, len(y)), test_steps):
        values["origin"] = "series"
        train_steps, test_steps = np.split(_mask_outliers_by_split(aligned, len(y)), [len(y)])
    # A few rows of either file may lie among the other file's steps.
    last_step = np.nanmax(train_steps[train_steps <= np.nanmedian(test_steps)], initial=-np.inf)
    future_steps = test_steps[test_steps > last_step]
    if len(future_steps):
        values["horizon"] = int(np.ptp(future_steps)) + 1
        values["gap"] = int(future_steps.min() - last_step) - 1
    if is_declared:
        return values
    history_steps = np.nanmax(train_steps) - np.nanmin(train_steps) + 1
    if keys is None or not len(future_steps) or values["gap"] > MAX_GAP_FRACTION * history_steps:
        return {}
    train_series = series[: len(y)]
    spans = pd.Series(train_steps).groupby(train_series).agg(["min", "max"])
    if _is_cold_start(series, len(y)) and spans["min"].max() <= np.nanmedian(train_steps):
        return {}  # No backtest would have a new series.
    train_density = len(y) / (spans["max"] - spans["min"] + 1).sum()
    test_density = len(test_steps) / len(np.unique(series[len(y) :])) / values["horizon"]
    is_test_fuller = test_density >= max(MIN_REGULAR_FRACTION, train_density + MIN_ABSENT_FRACTION)
    if is_test_fuller and "origin" not in values and lacks_zeros(y[:, 0]):
        return values | {"absent": "zero"}
    threshold = MIN_PANEL_AUTOCORRELATION if keys else MIN_SINGLE_SERIES_AUTOCORRELATION
    has_covariates = table.shape[1] > len(keys) + 1
    autocorrelation = _measure_autocorrelation(y[:, 0], train_series, train_steps, frequency)
    return values if autocorrelation >= threshold or not has_covariates else {}


def _align_steps(steps: Array, series: Array, train_count: int) -> Array:
    """Count each series' steps from its last one among the first `train_count` rows."""
    last_steps = find_last_steps(steps[:train_count], series[:train_count], series.max() + 1)
    return np.asarray(steps - last_steps[series])


def _has_series_origins(aligned_steps: Array, test_steps: Array) -> bool:
    """Return whether test follows each series, in a shorter window than any that all share."""
    leads = pd.Series(aligned_steps[-len(test_steps) :])
    is_shorter = leads.max() - leads.min() < np.nanmax(test_steps) - np.nanmin(test_steps)
    return bool(is_shorter and (leads > 0).mean() >= MIN_REGULAR_FRACTION)


def _is_cold_start(series: Array, train_count: int) -> bool:
    """Return whether most of the rows after `train_count` belong to new series."""
    is_known = np.isin(series[train_count:], series[:train_count])
    return bool(is_known.mean() < MIN_KNOWN_SERIES_FRACTION)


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
    open_count = np.ptp(steps)
    # The steps outside the opening hours do not count, once enough days have shown which they are.
    if (season := min(frequency.seasons, default=1)) <= open_count / MIN_FORECAST_STEPS:
        open_count *= len(np.unique(steps % season)) / season
    return frequency if is_regular and step_count >= MIN_STEP_DENSITY * open_count else None


def _choose_unit(length: int, unit_lengths: dict[str, int]) -> Frequency:
    unit = next(unit for unit, unit_length in unit_lengths.items() if length % unit_length == 0)
    return Frequency(length // unit_lengths[unit], unit)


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
        pairs = encode_series(sample, keys) * step_count + step_codes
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
    series = encode_series(table, keys)
    series_count = len(np.unique(series[:train_count]))
    train_step_count = len(np.unique(steps[:train_count]))
    min_length = max(MIN_MEAN_SERIES_LENGTH, MIN_SERIES_DENSITY * train_step_count)
    return keys if train_count >= min_length * series_count else None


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

    infer_settings = staticmethod(infer_forecast_settings)
    add_zero_rows = staticmethod(add_zero_rows)
    select_latest_rows = staticmethod(select_latest_rows)

    def compute_steps(self, train: pd.DataFrame, times: pd.Series, folds: FoldSettings) -> Array:
        """Return each row's step from 0, or -1 if its time is missing or far from the others."""
        steps = Frequency.parse(str(folds.frequency)).compute_steps(times)
        if folds.origin == "series":
            steps = _align_steps(steps, encode_series(train, folds.series or []), len(train))
        steps = mask_outlying_steps(steps)
        return np.nan_to_num(steps - np.nanmin(steps), nan=-1).astype(np.int64)

    def create_tasks(
        self,
        targets: Sequence[LearningTask],
        table: pd.DataFrame,
        folds: FoldSettings,
        plan: CVPlan,
    ) -> tuple[LearningTask, ...]:
        """Return the tasks that forecast `targets`, or `targets` if they cannot be forecast."""
        times = plan.times
        if folds.series is None or not folds.frequency or times is None:
            return tuple(targets)
        series = encode_series(table, folds.series)
        if not targets[0].can_forecast or _is_cold_start(series, len(times)):
            return tuple(targets)
        panel = Panel(
            str(folds.column),
            tuple(folds.series),
            Frequency.parse(str(folds.frequency)),
            folds.horizon or 1,
            folds.gap,
            int(times[plan.median_split.train_indices].max()) + 1,
            folds.origin == "series",
            folds.absent == "zero",
        )
        count = int(series.max()) + 1
        return tuple(
            ForecastTask(**vars(task), panel=panel, series_count=count) for task in targets
        )

    def assign_folds(self, table: pd.DataFrame, steps: Array, folds: FoldSettings) -> Array:
        """Return the fold ids for train's zero-based `steps`, with -1 for rows that none scores."""
        lengths = choose_fold_lengths(int(steps.max()) + 1, folds)
        starts = steps.max() + 1 - np.cumsum(lengths, dtype=np.int64)[::-1]
        windows = starts.searchsorted(steps, "right") - 1
        # A window may be empty, as for a weekend in a series of business days.
        if len(np.unique(windows[windows >= 0])) < MIN_ORIGIN_COUNT:
            raise OofkitError(
                f"The {steps.max() + 1:,} time steps of train are too few for two forecast origins "
                f"with folds.gap = {folds.gap}. Lower it in {SETTINGS_FILENAME}."
            )
        series = encode_series(table, folds.series or [])
        is_like_test = (windows >= 0) & _match_histories(series, steps, starts[windows] - folds.gap)
        if len(np.unique(windows[is_like_test])) >= MIN_ORIGIN_COUNT:
            windows = np.where(is_like_test, windows, -1)
        occupied = np.unique(windows[windows >= 0])
        return np.where(windows < 0, -1, occupied.searchsorted(windows)).astype(np.int8)

    def list_new_keys(
        self, table: pd.DataFrame, folds: FoldSettings, train_count: int
    ) -> list[str]:
        """Return the keys that are mostly new in test. A model would learn them, not attributes."""
        keys = folds.series or []
        return [key for key in keys if _is_cold_start(encode_series(table, [key]), train_count)]

    def describe(self, folds: FoldSettings, plan: CVPlan) -> list[str]:
        """Return the run summary's lines on the forecast, and on what a short history limits."""
        series = f"series by {', '.join(folds.series)}; " if folds.series else ""
        lines = [
            f"Forecast: {series}frequency {folds.frequency or 'irregular'}, horizon "
            f"{folds.horizon:,} steps, gap {folds.gap:,}."
        ]
        if folds.origin == "series":
            lines.append("Each series is forecast from its own last step.")
        if folds.absent == "zero":
            lines.append(
                "Train's absent rows were added with a target of 0, from each series' first row "
                f"on. If they are unknown, delete folds.absent in {SETTINGS_FILENAME}."
            )
        steps: Any = plan.times
        # Rows without a time have the last step, so that step is not counted.
        is_omitted = ~plan.oof_mask & (steps >= steps[plan.oof_mask].min()) & (steps < steps.max())
        if is_omitted.any():
            lines.append(
                f"The backtests do not score {is_omitted.mean():.1%} of train, because those "
                "series' histories are much shorter or longer than in test."
            )
        step_count = int(steps.max()) + 1
        lengths = choose_fold_lengths(step_count, folds)
        if len(lengths) < folds.count or lengths[-1] != folds.horizon:
            horizons = " and ".join(map(str, reversed(lengths)))
            detail = f", with horizons of {horizons} steps" if lengths[-1] != folds.horizon else ""
            lines.append(
                f"The history of {step_count:,} steps allows only {len(lengths)} forecast "
                f"origins{detail}, so the cross-validated score is less certain."
            )
        return lines


def _match_histories(series: Array, steps: Array, history_steps: Array) -> Array:
    """Return which training rows are as new or as established as test's, given their origins.

    `series` has the training rows and then the test rows. The other arrays have the training rows.
    """
    first_steps = -find_last_steps(-steps, series[: len(steps)], series.max() + 1)[series]
    train_starts, test_starts = np.split(first_steps, [len(steps)])
    coverage = np.maximum(1 - train_starts / history_steps, 0)
    if _is_cold_start(series, len(steps)):
        return np.asarray(coverage == 0)
    test_coverage = np.nan_to_num(1 - test_starts / (steps.max() + 1))
    min_coverage = MIN_HISTORY_FRACTION * np.quantile(test_coverage, SHORT_HISTORY_QUANTILE)
    return np.asarray(coverage >= min_coverage)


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
