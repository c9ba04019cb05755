"""The structure of a forecasting competition: series that are observed at regular time steps."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from oofkit.arrays import Array
from oofkit.competition.readers.parsers import DAY_SECONDS
from oofkit.competition.settings import FREQUENCY_PATTERN
from oofkit.errors import OofkitError
from oofkit.paths import SETTINGS_FILENAME

YEAR_SECONDS = 365.25 * DAY_SECONDS
YEAR_MONTHS = 12
SECONDS_BY_UNIT = {"W": 7 * DAY_SECONDS, "D": DAY_SECONDS, "h": 3600, "min": 60, "s": 1}
MONTHS_BY_UNIT = {"Y": YEAR_MONTHS, "Q": 3, "M": 1}


@dataclass(frozen=True)
class Frequency:
    """The length of a time step: `count` calendar units, or a plain number without a `unit`."""

    count: int
    unit: str

    @classmethod
    def parse(cls, text: str) -> Frequency:
        """Parse a validated setting such as "D", "2W" or "1"."""
        count, unit = re.findall(FREQUENCY_PATTERN, text)[0]
        return cls(int(count or 1), unit)

    def __str__(self) -> str:
        return f"{self.count}{self.unit}"

    @property
    def seconds(self) -> float | None:
        """The mean length of a step, or None for plain numbers."""
        if self.unit in MONTHS_BY_UNIT:
            return self.count * MONTHS_BY_UNIT[self.unit] * YEAR_SECONDS / YEAR_MONTHS
        return self.count * SECONDS_BY_UNIT[self.unit] if self.unit else None

    @property
    def seasons(self) -> list[int]:
        """The lengths in steps of a day, a week and a year, where they span several steps."""
        if self.seconds is None:
            return []
        # A year of 52 weeks keeps the weekday.
        year_seconds = YEAR_SECONDS if self.unit in MONTHS_BY_UNIT else 364 * DAY_SECONDS
        lengths = np.array([DAY_SECONDS, 7 * DAY_SECONDS, year_seconds]) / self.seconds
        return [int(length) for length in lengths if length > 1 and length % 1 == 0]

    def list_times(self, start: Any, step_count: int) -> pd.Index:
        """Return the times of `step_count` steps, of which `start` is the first."""
        if not self.unit:
            return pd.Index(start + self.count * np.arange(step_count))
        if self.unit not in MONTHS_BY_UNIT:
            return pd.date_range(start, periods=step_count, freq=f"{self.seconds}s")
        months = self.count * MONTHS_BY_UNIT[self.unit]
        offset = f"{months}ME" if start.is_month_end else pd.DateOffset(months=months)
        return pd.date_range(start, periods=step_count, freq=offset)

    def compute_steps(self, times: pd.Series) -> Array:
        """Return each time's step index from a fixed epoch, as floats with NaN if missing."""
        if (times.dtype.kind == "M") != bool(self.unit) or times.dtype.kind not in "Miuf":
            raise OofkitError(
                f'folds.frequency = "{self}" does not suit {times.name}, which holds values such '
                f'as {times.iloc[0]}. In {SETTINGS_FILENAME}, use a unit such as "1D" for dates, '
                'and a number such as "1" for numbers.'
            )
        if not self.unit:
            return times.to_numpy(float, na_value=np.nan) // self.count
        is_monthly = self.unit in MONTHS_BY_UNIT
        ticks = times.to_numpy().astype("datetime64[M]" if is_monthly else "datetime64[s]")
        step_ticks = self.count * (MONTHS_BY_UNIT | SECONDS_BY_UNIT)[self.unit]
        return np.where(np.isnat(ticks), np.nan, ticks.view(np.int64) // step_ticks)

    def subtract_steps(self, times: pd.Series, step_counts: Array) -> Array:
        """Return `times` moved back by `step_counts`. Steps of months give a month's first day."""
        values = times.to_numpy()
        lengths = self.count * step_counts
        if self.unit in MONTHS_BY_UNIT:
            months = values.astype("M8[M]") - (MONTHS_BY_UNIT[self.unit] * lengths).astype("m8[M]")
            return months.astype(values.dtype)
        if self.unit:
            lengths = (SECONDS_BY_UNIT[self.unit] * lengths).astype("m8[s]")
        return values - lengths


@dataclass(frozen=True)
class Panel:
    """The series and the forecast window of a forecasting competition.

    Attributes
    ----------
    time_column : str
        The column of dates or step numbers.
    series_columns : tuple of str
        The columns that identify a series. Empty for a single series.
    frequency : Frequency
        The length of one time step.
    horizon : int
        The number of steps to forecast.
    gap : int
        The number of steps between the last observed step and the first forecast step.
    validated_steps : int
        The history of the median fold. It decides the seasonal terms of all folds and the refit.
    has_own_origins : bool
        Each series is forecast from its own last step, so steps are counted back from it.
    omits_zeros : bool
        The files have no row for a step whose target is 0.
    """

    time_column: str
    series_columns: tuple[str, ...]
    frequency: Frequency
    horizon: int
    gap: int
    validated_steps: int = field(default=0, repr=False)
    has_own_origins: bool = field(default=False, repr=False)
    omits_zeros: bool = field(default=False, repr=False)

    @property
    def columns(self) -> list[str]:
        """The columns that identify a row."""
        return [*self.series_columns, self.time_column]


def mask_outlying_steps(steps: Array) -> Array:
    """Replace with NaN the steps that lie far outside the range of the others, such as typos."""
    distinct = np.unique(steps[~np.isnan(steps)])
    # The inner four fifths of the steps set the range, so that a few typos cannot.
    low, high = np.quantile(distinct, [0.1, 0.9], method="nearest")
    margin = max(high - low, 1)
    return np.where((steps < low - margin) | (steps > high + margin), np.nan, steps)


def find_last_steps(steps: Array, series: Array, series_count: int) -> Array:
    """Return the latest of each series' `steps`, or NaN for a series that has none."""
    last_steps = np.full(series_count, np.nan)
    np.fmax.at(last_steps, series, steps)
    return last_steps


def encode_series(table: pd.DataFrame, keys: Sequence[str]) -> Array:
    """Return each row's series from 0. Without `keys`, there is one series."""
    if not keys:
        return np.zeros(len(table), np.intp)
    return table.groupby(list(keys), sort=False, dropna=False).ngroup().to_numpy()
