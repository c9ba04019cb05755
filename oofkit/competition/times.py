"""Calendar cycles that time folds cannot validate, and dates that are split over columns."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import product

import numpy as np
import pandas as pd

from oofkit.arrays import Array, subsample_rows
from oofkit.competition.profiles import PREVIEW_ROWS, is_test_later
from oofkit.competition.readers import split_words
from oofkit.competition.readers.dates import MONTH_NAMES, MONTHS_PER_YEAR
from oofkit.evaluation import CVPlan

MIN_CYCLE_COVERAGE = 0.9
"""Nearly a whole cycle suffices, so that 52 weeks count as a year."""
CYCLE_DAYS_BY_FIELD = {
    "month": 365,
    "week": 365,
    "day of year": 365,
    "day": 31,
    "weekday": 7,
    "hour": 1,
}
# A phase takes from three values to as many as a year has days, or as names the weeks.
MIN_PHASE_COUNT = 3
MAX_PHASE_NUMBER = 366
MAX_NAMED_PHASE_COUNT = 53
MAX_INSPECTED_ROWS = 5000  # Several rows for each day of a year.
WAVE_ORDERS = (1, 2, 3, 4)  # Cycles in a year. Shorter ones recur within most folds.
MAX_WAVE_ERROR = 0.05  # Allows for rounding, and for a year of 366 days.

PART_SEPARATOR = "+"
MAX_PART_COUNT = 4  # Year, month, day and hour.
# Wide enough for any dated record, and narrow enough to exclude most other four-digit numbers.
MIN_YEAR = 1800
MAX_YEAR = 2200
MONTHS_PER_QUARTER = 3
DAYS_PER_WEEK = 7
# The first match decides, since a name such as `day_of_month` holds two of these words.
_NAME_PATTERN_BY_UNIT = {
    "weekday": r"weekday|day ?(of ?)?(week|year)|week day|\bdo[wy]\b",
    "hour": r"hour|\b(hr|hora|heure|stunde)\b",
    "day": r"\b(day|dayofmonth|dd|dom|dia|día|jour|tag)\b",
    "week": r"week(?!end)|\b(wk|semana|semaine|woche)\b",
    "month": r"month|\b(mo|mon|mnth|mm|mes|mês|mois|monat)\b",
    "quarter": r"quarter|\b(qtr|trimestre|quartal)\b",
}
_MAX_VALUE_BY_UNIT = {"month": 12, "week": 53, "quarter": 4, "day": 31, "hour": 24}


# Find the calendar terms that time folds cannot validate.
#
# Within one year, the month only measures time, and a model learns a trend from it as a season. No
# fold shows the harm, which begins when test starts the next year.


def find_unvalidated_terms(table: pd.DataFrame, cv_plan: CVPlan) -> list[str]:
    """Return the terms of the cycles that the median fold's training rows do not cover.

    Parameters
    ----------
    table : DataFrame
        The training rows, and then any others.
    cv_plan : CVPlan
        The folds of the training rows. No term is returned unless they follow time.

    Returns
    -------
    list of str
        Columns that hold a phase, such as `month`, and fields of dates, such as `date month`.
    """
    if cv_plan.times is None:
        return []
    split = cv_plan.median_split
    early_rows = np.r_[split.train_indices, split.validation_indices]
    early_rows = early_rows[subsample_rows(len(early_rows), MAX_INSPECTED_ROWS)]
    early_rows = early_rows[cv_plan.times[early_rows].argsort(kind="stable")]
    is_late = cv_plan.times > cv_plan.times[early_rows[-1]]
    late_rows = np.r_[np.flatnonzero(is_late), len(is_late) : len(table)]
    late_rows = late_rows[subsample_rows(len(late_rows), MAX_INSPECTED_ROWS)]
    terms = []
    for name, column in table.items():
        if column.dtype.kind == "M":
            dates = column.iloc[split.train_indices]
            days = (dates.max() - dates.min()) / pd.Timedelta(days=1)
            fields = CYCLE_DAYS_BY_FIELD.items()
            terms += [f"{name} {field}" for field, n in fields if days < MIN_CYCLE_COVERAGE * n]
            if f"{name} month" in terms:
                terms += _find_yearly_waves(table.iloc[np.r_[early_rows, late_rows]], column.name)
        elif _restarts_later(column.array[early_rows], column.array[late_rows]):
            terms.append(str(name))
    return list(dict.fromkeys(terms))


def _find_yearly_waves(table: pd.DataFrame, date_name: object) -> Iterator[str]:
    """Yield the columns that are a sine or a cosine of the month, the week or the day of year."""
    table = table.dropna(subset=[date_name])
    dates = table[date_name].dt
    phases = (dates.month / 12, dates.isocalendar().week / 52, dates.day_of_year / 365)
    for name, column in table.select_dtypes(float).items():
        if column.nunique() < MIN_PHASE_COUNT or not column.between(-1, 1).all():
            continue
        for phase, order in product(phases, WAVE_ORDERS):
            angles = 2 * np.pi * order * phase.to_numpy(float)
            basis = np.c_[np.sin(angles), np.cos(angles)]
            coefficients = np.linalg.lstsq(basis, column)[0]
            errors = np.r_[basis @ coefficients - column, np.hypot(*coefficients) - 1]
            if np.abs(errors).max() < MAX_WAVE_ERROR:
                yield str(name)


def _restarts_later(early_values: Array, late_values: Array) -> bool:
    """Return whether no phase recurs among the time-ordered `early_values`, yet a cycle ends."""
    early = pd.Series(early_values).dropna()
    runs = early[early != early.shift()]
    if not MIN_PHASE_COUNT <= len(runs) <= MAX_PHASE_NUMBER or not runs.is_unique:
        return False
    late = pd.Series(late_values).dropna()
    if runs.dtype.kind not in "iuf":
        return len(runs) <= MAX_NAMED_PHASE_COUNT and bool(late.isin(runs.iloc[:-1]).any())
    is_phase = ((runs % 1 == 0) & runs.between(0, MAX_PHASE_NUMBER)).all()
    descent_count = (runs.astype(float).diff() < 0).sum()
    return bool(is_phase and descent_count <= 1 and (descent_count or (late < runs.iloc[-1]).any()))


# Assemble a date from the columns that hold its parts, such as a year and a month.
#
# The assembled column's name joins the parts' names with `+`, from the year down to the hour.


def list_date_parts(name: str | None, columns: Collection[str]) -> list[str]:
    """Return the `columns` that `name` joins, or nothing if it is not an assembled date."""
    parts = (name or "").split(PART_SEPARATOR)
    is_assembled = 1 < len(parts) <= MAX_PART_COUNT and all(part in columns for part in parts)
    return parts if is_assembled and name not in columns else []


def append_date(table: pd.DataFrame, name: str | None) -> pd.DataFrame:
    """Return `table` with the assembled date `name`, or unchanged if `name` is not one."""
    parts = list_date_parts(name, table.columns)
    return pd.concat([table, _assemble_date(table, parts)], axis=1) if parts else table


def find_later_date(table: pd.DataFrame, train_count: int) -> pd.Series | None:
    """Return the finest assembled date in which the rows from `train_count` on are later."""

    def is_later(date: pd.Series) -> bool:
        return is_test_later(date.iloc[:train_count], date.iloc[train_count:])

    years = [str(name) for name, column in table.items() if _holds_years(column)]
    names_by_unit = _group_by_unit(table) if years else {}
    for year in years:
        for parts in _list_candidates(year, names_by_unit):
            if is_later(date := _assemble_date(table, parts)):
                return date
        # Without a name, a month must order the rows within a year that both files share.
        for name in names_by_unit[""] if table[year].nunique() > 1 else ():
            reversed_months = table[[year]].assign(**{name: MONTHS_PER_YEAR + 1 - table[name]})
            date = _assemble_date(table, [year, name])
            if is_later(date) and not is_later(_assemble_date(reversed_months, [year, name])):
                return date
    return None


def _list_candidates(year: str, names_by_unit: dict[str, list[str]]) -> Iterator[list[str]]:
    """Yield lists of parts, the finest first. A part prefers the name most like the year's."""

    def sort_names(unit: str) -> list[str]:
        words = set(split_words(year))
        return sorted(names_by_unit[unit], key=lambda name: -len(words & set(split_words(name))))

    days = sort_names("day")[:1]
    hours = sort_names("hour")[:1]
    for month in sort_names("month") if days else ():
        if hours:
            yield [year, month, *days, *hours]
        yield [year, month, *days]
    for unit in ("week", "month", "quarter"):
        yield from ([year, name] for name in sort_names(unit))


def _holds_years(column: pd.Series) -> bool:
    if column.dtype.kind not in "if":
        return False
    head = column.to_numpy()[:PREVIEW_ROWS]
    return bool(np.mean((head >= MIN_YEAR) & (head <= MAX_YEAR) & (head % 1 == 0)) > 1 / 2)


def _group_by_unit(table: pd.DataFrame) -> dict[str, list[str]]:
    """Group the columns whose name and values suit a unit. "" has other columns of 1 to 12."""
    names_by_unit: dict[str, list[str]] = {unit: [] for unit in ("", *_MAX_VALUE_BY_UNIT)}
    for name, column in table.items():
        unit = _get_unit(str(name))
        if unit in _MAX_VALUE_BY_UNIT:
            values = _parse_part(column)
            is_valid = (values >= 0) & (values <= _MAX_VALUE_BY_UNIT[unit]) & (values % 1 == 0)
            is_weekday = unit == "day" and not (values > DAYS_PER_WEEK).any()
            if is_valid.mean() > 1 / 2 and not is_weekday:
                names_by_unit[unit].append(str(name))
        elif column.dtype.kind == "i" and (column.min(), column.max()) == (1, MONTHS_PER_YEAR):
            names_by_unit[""].append(str(name))
    return names_by_unit


def _get_unit(name: str) -> str:
    text = " ".join(split_words(name))
    return next((u for u, pattern in _NAME_PATTERN_BY_UNIT.items() if re.search(pattern, text)), "")


def _parse_part(column: pd.Series) -> Array:
    """Return numbers, with NaN where missing. Strings are month names, or hold digits as `Q3`."""
    if column.dtype.kind in "iuf":
        return column.to_numpy(float, na_value=np.nan)
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    strings = pd.Series(distinct).astype("str").str.lower()
    months = strings.str[:3].map({name: index + 1 for index, name in enumerate(MONTH_NAMES)})
    numbers = strings.str.extract(r"^\D*(\d+)$", expand=False).astype(float)
    return months.astype(float).fillna(numbers).to_numpy()[codes]


def _assemble_date(table: pd.DataFrame, parts: Sequence[str]) -> pd.Series:
    """Return each row's date, which is missing if a part is missing or out of range."""
    fields = dict(zip(("year", "month", "day", "hour"), parts, strict=False))
    values = pd.DataFrame({field: _parse_part(table[name]) for field, name in fields.items()})
    hours = values.pop("hour") if "hour" in values else 0
    unit = _get_unit(parts[1])
    if unit == "week":
        # ISO week 1 starts on the Monday on or before 4 January.
        anchors = pd.to_datetime(values.assign(month=1, day=4), errors="coerce")
        weeks = values.month.where(values.month.between(0, _MAX_VALUE_BY_UNIT[unit]))
        dates = anchors + pd.to_timedelta(DAYS_PER_WEEK * (weeks - 1) - anchors.dt.day_of_week, "D")
    else:
        if unit == "quarter":
            values["month"] = MONTHS_PER_QUARTER * (values.month - 1) + 1
        dates = pd.to_datetime(values.assign(day=values.get("day", 1)), errors="coerce")
    dates = (dates + pd.to_timedelta(hours, "h")).dt.as_unit("us")
    return dates.set_axis(table.index).rename(PART_SEPARATOR.join(parts))
