"""Calendar features that recur, so that they hold for later dates: cycles and public holidays."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from oofkit.arrays import Array
from oofkit.competition.readers import normalize_name
from oofkit.competition.times import MIN_CYCLE_COVERAGE
from oofkit.forecasting.history import SeriesHistory
from oofkit.forecasting.panel import DAY_SECONDS, YEAR_SECONDS, Panel

FOURIER_ORDER = 2  # The phase itself is also a feature, and gives the finer shape.
MAX_HOLIDAY_DISTANCE_DAYS = 10  # Covers the week around a holiday, and the next weekend.
MAX_COUNTRY_COUNT = 250  # ISO 3166 has 249 codes.
MIN_COUNTRY_FRACTION = 0.6  # A clear majority, since some names have other spellings.
# Common English names that the `holidays` registry lacks.
COUNTRY_ALIASES = {
    "Czech Republic": "CZ",
    "Côte d'Ivoire": "CI",
    "Cote d'Ivoire": "CI",
    "England": "GB",
    "Great Britain": "GB",
    "Republic of Korea": "KR",
    "Russian Federation": "RU",
    "Türkiye": "TR",
    "Turkiye": "TR",
    "United States of America": "US",
}
WEEK_SECONDS = 7 * DAY_SECONDS
YEAR_DAYS = 365
_LEAP_DAY = 60


class Cycle(NamedTuple):
    """Each row's phase, from 0, in a cycle of `phase_count` phases and `step_count` steps.

    With `has_events`, the phases are unordered, and phase 0 stands for no event.
    """

    phases: Array
    phase_count: int
    step_count: float
    has_events: bool = False


def compute_cycles(history: SeriesHistory, times: pd.Series, steps: Array) -> dict[str, Cycle]:
    """Return the calendar cycles that are longer than one step and that the folds validate."""
    seconds = history.panel.frequency.seconds
    if seconds is None:
        return {f"phase of {n}": Cycle(steps % n, n, n) for n in history.seasons}
    codes, distinct = pd.factorize(times.fillna(pd.Timestamp(0)))
    dates = pd.DatetimeIndex(distinct)
    fields: dict[str, tuple[Any, int, float]] = {}
    if seconds < DAY_SECONDS:
        phase_count = int(np.ceil(DAY_SECONDS / seconds))
        phases = ((dates - dates.normalize()).total_seconds() // seconds).astype(int)
        fields["time of day"] = phases, phase_count, DAY_SECONDS
        fields["time of week"] = (
            dates.day_of_week * phase_count + phases,
            7 * phase_count,
            WEEK_SECONDS,
        )
    if seconds < WEEK_SECONDS:
        fields["weekday"] = dates.day_of_week, 7, WEEK_SECONDS
        # A date keeps its phase in a leap year.
        days = dates.day_of_year - 1 - (dates.is_leap_year & (dates.day_of_year >= _LEAP_DAY))
        fields["day of year"] = days, YEAR_DAYS, YEAR_SECONDS
        fields["day of month"] = dates.day - 1, 31, YEAR_SECONDS / 12
    elif seconds < 4 * WEEK_SECONDS:
        fields["week of year"] = np.minimum(dates.isocalendar().week, 52) - 1, 52, YEAR_SECONDS
    elif seconds < YEAR_SECONDS:
        fields["month"] = dates.month - 1, 12, YEAR_SECONDS
    return {
        name: Cycle(np.asarray(phases, np.intp)[codes], phase_count, length / seconds)
        for name, (phases, phase_count, length) in fields.items()
        if history.structure_steps * seconds >= MIN_CYCLE_COVERAGE * length
    }


def compute_calendar_features(
    history: SeriesHistory, times: pd.Series, steps: Array
) -> dict[str, Array]:
    """Return the phases and Fourier terms of the calendar cycles."""
    features = {}
    for name, cycle in compute_cycles(history, times, steps).items():
        features[name] = cycle.phases.astype(float)
        if name in ("time of week", "day of month"):
            continue
        for order in range(1, FOURIER_ORDER + 1):
            angles = 2 * np.pi * order * np.arange(cycle.phase_count) / cycle.phase_count
            features[f"{name} sine {order}"] = np.sin(angles)[cycle.phases]
            features[f"{name} cosine {order}"] = np.cos(angles)[cycle.phases]
    return features


class HolidayEncoder:
    """Locates each row relative to the public holidays of the country that a column names."""

    def __init__(self, panel: Panel, X: pd.DataFrame) -> None:
        self._time_column = panel.time_column
        self._country_column = None
        self._names = pd.Index([])
        seconds = panel.frequency.seconds
        if seconds is not None and seconds <= WEEK_SECONDS:
            candidates = (name for name in X if _holds_countries(X[name]))
            self._country_column = next(candidates, None)
        if self._country_column is not None:
            self._names = pd.Index(self._find_holidays(X)["name"].dropna().unique()).sort_values()

    def transform(self, X: pd.DataFrame) -> dict[str, Array]:
        """Return the latest holiday's code and the distances in days, or nothing without countries.

        The code is 0, and a distance is `MAX_HOLIDAY_DISTANCE_DAYS`, if no holiday is that near.
        """
        if self._country_column is None:
            return {}
        holidays = self._find_holidays(X)
        distances = holidays[["since", "until"]].astype(float).fillna(MAX_HOLIDAY_DISTANCE_DAYS)
        return {
            "holiday": self._names.get_indexer(holidays["name"]) + 1,
            "days since holiday": distances["since"].to_numpy(),
            "days until holiday": distances["until"].to_numpy(),
        }

    def compute_cycles(self, X: pd.DataFrame, year_steps: int) -> dict[str, Cycle]:
        """Return the days after any holiday, and after each one, as cycles of events."""
        if not (features := self.transform(X)):
            return {}
        codes = features["holiday"]
        days = np.where(codes, features["days since holiday"] + 1, 0).astype(np.intp)
        day_count = MAX_HOLIDAY_DISTANCE_DAYS + 1
        phase_count = day_count * (len(self._names) + 1)
        return {
            "any holiday": Cycle(days, day_count, year_steps / 4, has_events=True),
            "holiday": Cycle(codes * day_count + days, phase_count, year_steps, has_events=True),
        }

    def _find_holidays(self, X: pd.DataFrame) -> pd.DataFrame:
        import holidays

        days = X[self._time_column].dt.normalize().to_numpy()
        result = pd.DataFrame({"name": None, "since": np.nan, "until": np.nan}, range(len(X)))
        years = pd.DatetimeIndex(days).year.dropna().unique().astype(int)
        codes = _load_country_codes()
        for country, indices in X.groupby(self._country_column).indices.items():
            if (code := codes.get(normalize_name(str(country)))) is None:
                continue
            calendar = holidays.country_holidays(
                code, years=np.unique([years - 1, years, years + 1]).tolist(), language="en_US"
            )
            names = pd.Series(dict(calendar), dtype=object).sort_index()
            dates = pd.DatetimeIndex(names.index).as_unit("us")
            targets = pd.DatetimeIndex(days[indices]).fillna(pd.Timestamp(0))
            tolerance = pd.Timedelta(days=MAX_HOLIDAY_DISTANCE_DAYS - 1)
            for column, method in (("since", "ffill"), ("until", "bfill")):
                positions = dates.get_indexer(targets, method, tolerance=tolerance)
                is_near = positions >= 0
                distances = (targets[is_near] - dates[positions[is_near]]).days
                result.loc[indices[is_near], column] = np.abs(distances)
                if column == "since":
                    result.loc[indices[is_near], "name"] = names.to_numpy()[positions[is_near]]
        return result


def _load_country_codes() -> dict[str, str]:
    """Return the ISO code of each normalized country name, alias and code."""
    from holidays.registry import COUNTRIES

    codes = {name: names[1] for names in COUNTRIES.values() for name in names} | COUNTRY_ALIASES
    return {normalize_name(name): code for name, code in codes.items()}


def _holds_countries(column: pd.Series) -> bool:
    if column.dtype.kind != "O" or column.nunique() > MAX_COUNTRY_COUNT:
        return False
    values = [normalize_name(str(value)) for value in column.dropna().unique()]
    # Many abbreviations of states and products are also country codes.
    is_named = any(word in str(column.name).lower() for word in ("country", "nation", "iso"))
    codes = _load_country_codes()
    match_count = sum(value in codes and (is_named or len(value) > len("USA")) for value in values)
    return match_count > MIN_COUNTRY_FRACTION * len(values)
