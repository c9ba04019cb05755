"""What a column's values show about order, time and identity. Every detector reads these."""

import re
import string
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa

from oofkit.arrays import Array, subsample_rows
from oofkit.competition.readers import parsers, split_words

# Sample sizes bound the cost on long tables. The preview rejects most columns of a wide one.
SAMPLE_ROWS = 2000
PREVIEW_ROWS = 64
# Real times have a few late entries and typing errors, and real counters a few repeated rows.
MAX_OVERLAP_FRACTION = 0.03
MAX_PREVIEW_OVERLAP_FRACTION = 0.2
MIN_OVERLAP_ROWS = 2
MIN_UNIQUE_FRACTION = 0.95
MAX_MISSING_FRACTION = 0.1  # A row without a time is in no time fold.
MAX_TIED_PAIR_FRACTION = 0.3  # Above the 0.25 of a period that is half of each file.
MIN_DRIFT_Z_SCORE = 3  # Chance exceeds this once in 700 columns.
# Example files have from 3 to 20 rows. A small table's real test file is a larger part of it.
MAX_PLACEHOLDER_ROWS = 20
MAX_PLACEHOLDER_FRACTION = 0.05
_TIME_UNIT_PATTERN = "date|time|year|month|week|day|hour|period|quarter|season|epoch"
_TIME_WORD_PATTERN = re.compile(rf"({_TIME_UNIT_PATTERN}|of|stamp|step)+s?|era|dt|ts|t")
_COUNTER_WORDS = {"id", "idx", "index", "key", "no", "nr", "num", "number"}
_ID_WORDS_PATTERN = re.compile(
    r"(?i:(^|[^a-z])(id|idx|index|row|rownames?|key|no|nr|serial|record))([^a-z]|$)"
    r"|[a-z](Id|ID|No|Key)$"
)

type Profiles = dict[str, ColumnProfile]


@dataclass(frozen=True, eq=False)
class ColumnProfile:
    """One column in train and in test. Each property is computed once, when it is first read.

    Attributes
    ----------
    train, test : Series
        The column's typed values.
    y : ndarray of shape (training rows,)
        The first target.
    """

    train: pd.Series
    test: pd.Series
    y: Array

    @property
    def name(self) -> str:
        """The column's name."""
        return str(self.train.name)

    @property
    def kind(self) -> str:
        """The NumPy kind of the values, such as "O" for strings and "M" for dates."""
        return self.train.dtype.kind

    @cached_property
    def distinct_count(self) -> int:
        """The number of distinct values in train."""
        return self.train.nunique()

    @cached_property
    def distinct_fraction(self) -> float:
        """The distinct values per row, among the first rows of train."""
        head = self.train.iloc[:SAMPLE_ROWS]
        return head.nunique() / len(head)

    @cached_property
    def missing_fraction(self) -> float:
        """The fraction of train that is missing."""
        return self.train.isna().mean()

    @cached_property
    def is_empty_in_test(self) -> bool:
        """Whether test holds only missing values. Among strings, `None` is a category."""
        if self.kind != "O":
            return bool(pd.isna(self.test.array[0]) and self.test.isna().all())
        markers = parsers.MISSING_VALUE_MARKERS - {"none"}
        return parsers.is_blank(pa.table({"": self.test})[0], markers)

    @cached_property
    def is_test_later(self) -> bool:
        """Whether test's values follow train's, apart from a few rows of either."""
        return is_test_later(self.train, self.test)

    @cached_property
    def ordinals(self) -> Array | None:
        """Train's values as ordered floats, or None if they have no order."""
        return to_ordinals(self.train)

    @cached_property
    def has_target_drift(self) -> bool:
        """Whether the mean target of each distinct value correlates with the next value's."""
        if self.ordinals is None:
            return False
        means = pd.Series(self.y).groupby(self.ordinals).mean().dropna().rank().to_numpy()
        centered = means - means.mean()
        covariance = centered[1:] @ centered[:-1]
        return bool(covariance * np.sqrt(len(means)) > MIN_DRIFT_Z_SCORE * (centered @ centered))

    @cached_property
    def counters(self) -> tuple[Array, Array] | None:
        """Train's integers and test's first ones, without a prefix, if nearly all differ."""
        if self.kind in "Mb" or self.is_fractional or self.distinct_fraction < MIN_UNIQUE_FRACTION:
            return None
        if _parse_counter(self.train.iloc[:PREVIEW_ROWS]) is None:
            return None
        train, test = map(_parse_counter, (self.train, self.test.iloc[:PREVIEW_ROWS]))
        return None if train is None or test is None else (train, test)

    @property
    def is_fractional(self) -> bool:
        """Whether the first rows hold a number that is not an integer."""
        return self.kind == "f" and bool((np.modf(self.train.values[:PREVIEW_ROWS])[0] > 0).any())

    @property
    def has_split_prefix(self) -> bool:
        """Whether train and test have different text before their digits, as in `train_7`."""
        first, second = (
            str(rows.iloc[0]).rstrip(string.digits) for rows in (self.train, self.test)
        )
        return self.kind == "O" and first != second

    def is_named_time(self, *, numbers_rows: bool) -> bool:
        """Return whether the name suggests a time, and the values do not contradict that.

        If the column `numbers_rows`, all of its name must say so, as `day_id` does. Otherwise one
        word suffices. Any weaker hint, as in `saledate` or `candidate_id`, needs a drifting target.
        """
        matches = match_time_words(self.name)
        if any(matches) and (all(matches) or not numbers_rows):
            return True
        has_hint = any(matches) or re.search(_TIME_UNIT_PATTERN, self.name.lower())
        return bool(has_hint) and self.has_target_drift


def profile_columns(table: pd.DataFrame, y: Array) -> Profiles:
    """Return the profiles of `table`, which has one row per row of `y`, and then the test rows."""
    pairs = zip(table.iloc[: len(y)].items(), table.iloc[len(y) :].items(), strict=True)
    return {str(name): ColumnProfile(train, test, y[:, 0]) for (name, train), (_, test) in pairs}


def match_time_words(name: str) -> list[bool]:
    """Return whether each word of `name`, other than one such as `id`, names a unit of time."""
    words = [word for word in split_words(name) if word not in _COUNTER_WORDS]
    return [word != "of" and bool(_TIME_WORD_PATTERN.fullmatch(word)) for word in words]


def is_placeholder(test_count: int, train_count: int) -> bool:
    """Return whether test has only the few example rows that a notebook competition publishes."""
    return test_count <= min(MAX_PLACEHOLDER_ROWS, MAX_PLACEHOLDER_FRACTION * train_count)


def has_id_name(name: str) -> bool:
    """Return whether a column name suggests an identifier."""
    return _ID_WORDS_PATTERN.search(name) is not None


def to_ordinals(column: pd.Series) -> Array | None:
    """Return floats in the order of dates, numbers or strings such as `2015-W03`, or else None."""
    if column.dtype.kind == "M":
        return np.where(column.isna(), np.nan, column.to_numpy().view(np.int64))
    if column.dtype.kind in "iuf":
        return column.to_numpy(float, na_value=np.nan)
    if column.dtype.kind != "O":
        return None
    templates = {parsers.mask_digits(str(cell)) for cell in column.iloc[:PREVIEW_ROWS].dropna()}
    if len(templates) != 1 or templates.pop().count("0") not in (1, 2):
        return None
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    parts = pd.Series(distinct, dtype="str").str.extract(r"(\d+)\D*(\d*)")
    major, minor = (pd.to_numeric(parts[index]).astype(float) for index in parts)
    return (major + minor.fillna(0) / 1000).to_numpy()[codes]


def is_test_later(train: pd.Series, test: pd.Series) -> bool:
    """Return whether test's values follow train's, apart from a few rows of either."""
    # Strings are slow to sample and to parse, and a period cannot start both files.
    if train.dtype.kind == "O":
        train_head, test_head = (set(column.iloc[:PREVIEW_ROWS]) for column in (train, test))
        if len(train_head & test_head) > MIN_OVERLAP_ROWS:
            return False
    for max_rows in (PREVIEW_ROWS, SAMPLE_ROWS):
        samples = []
        limits = []
        for column in (train, test):
            rows = subsample_rows(len(column), max_rows)
            is_number = column.dtype.kind in "if"
            values = column.to_numpy()[rows] if is_number else to_ordinals(column.iloc[rows])
            if values is None:
                return False
            is_missing = np.isnan(values)
            if (
                is_missing.sum() > max(2 * MAX_MISSING_FRACTION * len(values), 1)
                or is_missing.all()
            ):
                return False
            values = np.sort(values[~is_missing])
            fraction = (
                MAX_OVERLAP_FRACTION if max_rows == SAMPLE_ROWS else MAX_PREVIEW_OVERLAP_FRACTION
            )
            outlier_count = min(
                max(int(fraction * len(values)), MIN_OVERLAP_ROWS), len(values) // 5
            )
            samples.append(values)
            limits.append((values[outlier_count], values[-1 - outlier_count]))
        (_, train_end), (test_start, test_end) = limits
        if test_start < train_end:
            return False
    # The files may share one period. In a sparse column, they share the value of nearly every row.
    tied_fraction = np.prod([np.mean(values == train_end) for values in samples])
    return bool(test_end > train_end and tied_fraction <= MAX_TIED_PAIR_FRACTION)


def _parse_counter(column: pd.Series) -> Array | None:
    """Return the integers of a column of integers, or of one prefix and digits."""
    if column.dtype.kind == "O":
        strings = column.astype("str")
        prefixes = strings.str.rstrip(string.digits)
        if prefixes.nunique() != 1:
            return None
        digits = strings.str.slice(len(prefixes.dropna().iloc[0]))
        column = digits.mask(digits == "").astype(float)
    values = column.to_numpy(float, na_value=np.nan)
    present = values[~np.isnan(values)]
    is_counter = len(present) >= MIN_UNIQUE_FRACTION * len(values) and (present % 1 == 0).all()
    return values if is_counter else None
