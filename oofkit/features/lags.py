"""Horizon-aware features: lags and rolling statistics of the targets before a forecast origin."""

from typing import Self

import numpy as np
import pandas as pd

from oofkit.competition import Panel
from oofkit.errors import OofkitError
from oofkit.features.history import History, PanelRows, divide_or_nan
from oofkit.metrics import Array

SHORT_WINDOW_STEPS = 4
LONG_WINDOW_STEPS = 52
SEASONAL_CYCLE_COUNT = 4
MIN_SMOOTHED_SEASON_STEPS = 50
MAX_GROUPED_KEYS = 3


class LagFeatures:
    """A transformer that adds each series' lags and rolling statistics, for later feature steps.

    Registered models get these features without it. A row to predict reads the targets up to the
    forecast origin. A training row reads them up to an earlier origin, at a distance within test's
    horizon and gap, so that it is as hard to predict.

    Attributes
    ----------
    history : History
        The training rows' targets, after `fit`.
    """

    def set_panel(self, panel: Panel) -> None:
        """Receive the competition's series, before `fit`."""
        self._panel = panel

    def fit(self, X: pd.DataFrame, y: pd.Series | pd.DataFrame) -> Self:
        """Store the history of the first target."""
        if not hasattr(self, "_panel"):
            raise OofkitError(
                "LagFeatures needs a forecasting competition. Set folds.series and folds.horizon."
            )
        self.history = History(self._panel, X, np.asarray(y, float).reshape(len(X), -1)[:, 0])
        return self

    def transform(self, X: pd.DataFrame) -> pd.DataFrame:
        """Return `X` with the features appended."""
        rows = self.history.locate_rows(X)
        leads = (self.history.step_count - 1 - rows.steps) % self._panel.horizon
        origins = self.history.choose_origins(rows.steps, self._panel.horizon - leads)
        levels, ratios = compute_lag_features(self.history, rows, origins)
        return X.assign(**levels, **ratios)


def list_windows(history: History) -> list[int]:
    """Return the lengths of the rolling windows, in ascending order."""
    seasons = history.seasons or [LONG_WINDOW_STEPS]
    longest = seasons[-1]
    windows = {1, *seasons, longest // 4, SHORT_WINDOW_STEPS * seasons[0], SHORT_WINDOW_STEPS}
    windows = {window for window in windows if 0 < window <= longest}
    return sorted(windows | {max(longest, 3 * SHORT_WINDOW_STEPS)})


def get_seasonal_steps(steps: Array, origins: Array, season: int) -> Array:
    """Return the latest step up to each origin that is a whole number of seasons before `steps`."""
    return steps + (origins - steps) // season * season


def compute_lag_features(
    history: History, rows: PanelRows, origins: Array
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Compute features from the targets at or before each row's origin.

    Parameters
    ----------
    history : History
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
    history: History, rows: PanelRows, origins: Array, season: int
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
    history: History, rows: PanelRows, origins: Array, level: Array, windows: list[int]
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
