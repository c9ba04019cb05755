"""Parse the ordinary spellings of dates, in local time. Callers pass distinct values."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from oofkit.competition.readers.parsers import DAY_SECONDS, mask_missing_markers, match_pattern
from oofkit.errors import OofkitError

DAY_FIRST = "day-first"
MONTH_FIRST = "month-first"
YEAR_FIRST = "year-first"
MONTHS_PER_YEAR = 12
MAX_DAYS_PER_MONTH = 31
MIN_DAYS_PER_MONTH = 28
YEARS_PER_CENTURY = 100
# Constants and not the current year, so that a file always gives the same table.
MAX_ABBREVIATED_YEAR = 2030
MAX_MIDDLE_YEAR = 2035
MAX_SERIAL_NUMBER = 80_000  # A spreadsheet's day number in the year 2119.
PLACEHOLDER_PATTERN = (
    r"^(0+|9{8})(\.0)?$|^(0000|0001|9999)[/.-]?\d\d[/.-]?\d\d|^0?0[/.-]0?0[/.-]00"
    r"|^\d\d?[/.-]\d\d?[/.-](9999|0001)"
)

MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH_NAME = (
    r"(?P<month_name>jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?"
    r"|aug(?:ust)?|sep(?:t|tember)?|(?:oct|nov|dec)(?:ober|ember)?)\.?"
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?"
_YEAR = r"(?P<year>[1-9]\d{3}|\d\d)"
_FULL_YEAR = r"(?P<year>(?:19|20)\d\d)"
_PADDED_MONTH = r"(?P<month>0[1-9]|1[0-2])"
_CLOCK = r"\d\d?(?:[:.]\d\d){1,2}(?:[.,]\d+)?(?: ?[ap]\.?m\.?)?|\d\d? ?[ap]m|\d\d(?:\d\d){0,2}"
# The zone is matched and discarded, which leaves the local time.
_ZONE = r"(?: ?(?:z|utc|gmt|[a-z]{2,3}t))?(?: ?[+-]\d\d?(?::?\d\d)?)?(?: ?[\[(].*[\])])?"
_TIME = rf"(?:(?:[t_:]|,? +(?:at |- )?)(?P<time>{_CLOCK}))?{_ZONE}"
# `first` and `second` are the day and the month, in an order that the whole column decides.
_PATTERNS = (
    rf"(?P<year>[1-9]\d{{3}})[/.年-](?P<month>\d\d?)[/.月-](?P<day>\d\d?)日?{_TIME}",
    rf"{_WEEKDAY}(?P<first>\d\d?)[/-](?P<second>\d\d?)[/-]{_YEAR}{_TIME}",
    # A short form with points, such as 1.5.14, is more often a version number.
    rf"{_WEEKDAY}(?P<first>\d\d)\.(?P<second>\d\d)\.{_YEAR}{_TIME}",
    rf"{_WEEKDAY}(?P<first>\d\d?)\. ?(?P<second>\d\d?)\. ?{_FULL_YEAR}{_TIME}",
    rf"{_WEEKDAY}{_DAY}(?: of)?[ /-]?{_MONTH_NAME}[ ,/-]*{_YEAR}{_TIME}",
    rf"{_MONTH_NAME}[ ,/-]*{_FULL_YEAR}",
    rf"{_WEEKDAY}{_MONTH_NAME}[ /-]?{_DAY}[ ,/-]+{_YEAR}{_TIME}",
    rf"{_MONTH_NAME}(?P<day>\d\d){_FULL_YEAR}{_TIME}",
    rf"{_WEEKDAY}{_MONTH_NAME} +{_DAY} (?P<time>{_CLOCK}){_ZONE} {_FULL_YEAR}",
    rf"{_FULL_YEAR}[ /-]?{_MONTH_NAME}(?:[ /-]?{_DAY}{_TIME})?",
    rf"{_FULL_YEAR}{_PADDED_MONTH}(?P<day>\d\d)(?:\.0|[t _-]?(?P<time>{_CLOCK}){_ZONE})?",
    rf"(?P<first>[0-3]?\d)(?P<second>[0-3]\d){_FULL_YEAR}(?:\.0)?",
    rf"{_FULL_YEAR}(?:[/_-]|[ -]?m)(?P<month>\d\d?)",
    rf"{_FULL_YEAR}{_PADDED_MONTH}(?:\.0)?",
    rf"(?P<month>\d\d?)[/-]{_FULL_YEAR}",
    rf"{_FULL_YEAR}[ /-]?q(?P<quarter>[1-4])",
    rf"q(?P<quarter>[1-4])[ /-]?{_FULL_YEAR}",
    rf"{_FULL_YEAR}-?w(?P<week>[0-4]\d|5[0-3])",
    rf"{_MONTH_NAME}[ '-](?P<short_year>\d\d)",
)
# Every date matches this, which compiles many times faster.
_SCREENING_PATTERN = rf"(19|20)\d\d|\d[/.-]\d+[/.-]\d|({'|'.join(MONTH_NAMES)}).*\d\d"
_ANY_PATTERN = "^(?:" + "|".join(_PATTERNS) + ")$"
# Any `_CLOCK` to hh:mm:ss, which pandas parses without a per-value fallback.
_CLOCK_REWRITES = (
    (r" ?[ap].*", ""),
    (r"^$", "0"),
    (r"^(\d\d?)$", r"\1:00"),
    (r"^(\d\d?)[:.]?(\d\d)$", r"\1:\2:00"),
    (r"^(\d\d?)\.?(\d\d)\.?(\d\d)", r"\1:\2:\3"),
    (",", "."),
)
_NUMERIC_FIELDS = ("year", "short_year", "quarter", "month", "week", "day", "first", "second")
_SERIAL_EPOCH = np.datetime64("1899-12-30", "us")


def match_dates(tokens: pa.Array) -> np.ndarray:
    """Return a mask of the lower-case tokens that have the form of a date."""
    mask = match_pattern(tokens, _SCREENING_PATTERN)
    return match_pattern(tokens, _ANY_PATTERN) if mask.any() else mask


class DateFields:
    """The calendar fields of date strings, with one row per string and NaN for an absent field."""

    def __init__(self, tokens: pa.Array) -> None:
        """Split lower-case tokens by the first pattern that each matches."""
        columns = {name: np.full(len(tokens), np.nan) for name in _NUMERIC_FIELDS}
        times = np.zeros(len(tokens), "timedelta64[us]")
        indices = np.flatnonzero(match_dates(tokens))
        for pattern in _PATTERNS:
            if not len(indices):
                break
            groups = pc.extract_regex(tokens.take(indices), f"^{pattern}$")
            is_match = np.asarray(groups.is_valid())
            for field, values in zip(groups.type, groups.drop_null().flatten(), strict=True):
                if field.name == "time":
                    times[indices[is_match]] = _parse_times(values)
                elif field.name == "month_name":
                    prefixes = pc.utf8_slice_codeunits(values, 0, 3)
                    months = np.asarray(pc.index_in(prefixes, pa.array(MONTH_NAMES))) + 1
                    columns["month"][indices[is_match]] = months
                else:
                    numbers = pc.if_else(pc.equal(values, ""), None, values).cast(pa.float64())
                    columns[field.name][indices[is_match]] = np.asarray(numbers)
            indices = indices[~is_match]
        self.tokens = tokens
        self.fields = pd.DataFrame(columns).assign(time=times)

    @property
    def has_only_month_and_number(self) -> bool:
        """Whether values such as `Jan-20` could equally be a month and a day."""
        numbers = self.fields.short_year.dropna()
        if not len(numbers) or not numbers.between(1, MAX_DAYS_PER_MONTH).all():
            return False
        # Over several months, days would not be limited to a short run of consecutive numbers.
        is_short_run = numbers.max() - numbers.min() < numbers.nunique() < MIN_DAYS_PER_MONTH
        return not (is_short_run and self.fields.month.nunique() == MONTHS_PER_YEAR)

    def infer_order(self) -> str | None:
        """Return the field order that the values show, or None if they show none."""
        fields = self.fields[self.fields["first"].notna()]
        first = fields["first"]
        if len(fields) and fields.year.between(1, MAX_DAYS_PER_MONTH).all():
            # A field that takes nearly every value from 1 to 31 is the day, not the year.
            ends_with_day = fields.year.nunique() >= MIN_DAYS_PER_MONTH > 2 * first.nunique()
            if fields.second.max() <= MONTHS_PER_YEAR and (
                ends_with_day or (first > MAX_DAYS_PER_MONTH).sum() > 1
            ):
                return YEAR_FIRST
        is_first_a_day = first.between(MONTHS_PER_YEAR + 1, MAX_DAYS_PER_MONTH)
        is_second_a_day = fields.second.between(MONTHS_PER_YEAR + 1, MAX_DAYS_PER_MONTH)
        margin = (is_first_a_day & (fields.second <= MONTHS_PER_YEAR)).sum()
        margin -= (is_second_a_day & (first <= MONTHS_PER_YEAR)).sum()
        if not margin:
            return None
        return DAY_FIRST if margin > 0 else MONTH_FIRST

    def get_abbreviated_years(self, order: str | None) -> np.ndarray:
        """Return the distinct two-digit years."""
        years = self._get_years(order)
        return years[years < YEARS_PER_CENTURY].unique()

    def validate_order(self, order: str | None, location: str) -> None:
        """Raise an error if `order` is None and a date depends on it."""
        is_ambiguous = (self.fields["first"] - self.fields.second).abs() > 0
        is_ambiguous &= self.fields[["first", "second"]].max(axis=1) <= MONTHS_PER_YEAR
        if order is None and is_ambiguous.any():
            raise OofkitError(
                f"In {location}, {self.tokens[is_ambiguous.argmax()]} could be day-first or "
                'month-first. Set date_order = "day-first" or "month-first" in competition.toml.'
            )

    def to_timestamps(self, order: str | None, max_year: int) -> pa.Array:
        """Return timestamps, or null. A two-digit year falls in the century up to `max_year`."""
        fields = self.fields
        years = self._get_years(order)
        years = years.mask(years < YEARS_PER_CENTURY, _expand_years(years, max_year))
        months = fields.second if order in (DAY_FIRST, YEAR_FIRST) else fields["first"]
        days = fields["first"] if order == DAY_FIRST else fields.second
        if order == YEAR_FIRST:
            days = fields.year.where(fields["first"].notna())
        months = months.fillna(fields.month).fillna(3 * fields.quarter - 2).fillna(1)
        days = days.fillna(fields.day).fillna(1)
        digits = (years * 10_000 + months * 100 + days).fillna(0).astype(np.int64).astype("str")
        dates = pd.to_datetime(digits, format="%Y%m%d", errors="coerce")
        # ISO week 1 starts on the Monday on or before 4 January.
        week_offsets = 7 * (fields.week - 1) + 3 - (dates.dt.day_of_week + 3) % 7
        dates = dates.dt.as_unit("us") + pd.to_timedelta(week_offsets.fillna(0).astype(int), "D")
        return pa.array(dates + fields.time).cast(pa.timestamp("us"))

    def _get_years(self, order: str | None) -> pd.Series:
        years = self.fields.year.fillna(self.fields.short_year)
        return self.fields["first"].fillna(years) if order == YEAR_FIRST else years


def choose_max_year(abbreviated_years: np.ndarray) -> int:
    """Return the end of the 100-year window that keeps two-digit years closest together."""
    years = np.unique(_expand_years(abbreviated_years, MAX_ABBREVIATED_YEAR))
    if not len(years):
        return MAX_ABBREVIATED_YEAR
    intervals = np.diff(years, append=years[0] + YEARS_PER_CENTURY)
    index = len(years) - 1 - intervals[::-1].argmax()
    max_year = int(years[index] + intervals[index] // 2)
    return _expand_years(max_year, MAX_MIDDLE_YEAR + YEARS_PER_CENTURY // 2)


def _expand_years[T: (int, np.ndarray, pd.Series)](years: T, max_year: int) -> T:
    return max_year - (max_year - years) % YEARS_PER_CENTURY


def parse_serial_numbers(tokens: pa.Array) -> pa.Array | None:
    """Return the timestamps of spreadsheet day numbers, or None if any token is not one."""
    if match_pattern(tokens, r"^\d{1,5}(\.\d+)?$").sum() < len(tokens) - tokens.null_count:
        return None
    days = np.asarray(tokens.cast(pa.float64()))
    if ((days < 1) | (days >= MAX_SERIAL_NUMBER)).any():
        return None
    return pa.array(_SERIAL_EPOCH + np.round(days * DAY_SECONDS).astype("timedelta64[s]"))


def parse_dates(values: pa.Array, date_order: str | None, location: str) -> pa.Array | None:
    """Parse normalized strings as timestamps, or return None if any is not a date.

    `date_order` applies when the values show no order. `location` is for error messages.
    """
    tokens = mask_missing_markers(values)
    if not 0 < match_dates(tokens).sum() == len(tokens) - tokens.null_count:
        return None
    fields = DateFields(tokens)
    order = fields.infer_order() or date_order
    fields.validate_order(order, location)
    timestamps = fields.to_timestamps(order, choose_max_year(fields.get_abbreviated_years(order)))
    return None if timestamps.null_count > tokens.null_count else timestamps


def _parse_times(values: pa.Array) -> np.ndarray:
    """Return the time since midnight of each clock string, or NaT for an invalid one."""
    encoded = pc.dictionary_encode(values)
    clocks = encoded.dictionary
    for pattern, replacement in _CLOCK_REWRITES:
        clocks = pc.replace_substring_regex(clocks, pattern, replacement)
    times = pd.to_timedelta(pd.Series(clocks, dtype="str"), errors="coerce")
    half_day = pd.Timedelta(hours=12)
    times = times.mask(match_pattern(encoded.dictionary, "a"), times % half_day)
    times = times.mask(match_pattern(encoded.dictionary, "p"), times % half_day + half_day)
    return times.where(times <= 2 * half_day).to_numpy("timedelta64[us]")[encoded.indices]
