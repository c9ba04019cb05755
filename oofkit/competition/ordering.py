"""Detect columns in which test follows train, and tell times from row counters."""

import re
import string

import numpy as np
import pandas as pd

from oofkit.competition.readers.source_table import split_words
from oofkit.metrics import Array
from oofkit.sampling import subsample_rows

SAMPLE_ROWS = 2000
PREVIEW_ROWS = 64
MAX_OVERLAP_FRACTION = 0.03
MIN_OVERLAP_ROWS = 2
MAX_TIED_PAIR_FRACTION = 0.3
MAX_MISSING_FRACTION = 0.1
MIN_UNIQUE_FRACTION = 0.95
MIN_COUNTER_ROWS = 20
MIN_UNIT_STEP_FRACTION = 0.3
MIN_DRIFT_Z_SCORE = 3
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


def is_named_time(column: pd.Series, y: Array, *, numbers_rows: bool) -> bool:
    """Return whether a column's name suggests a time, and its values do not contradict that.

    If the column `numbers_rows`, all of its name must say so, as `day_id` does. Otherwise one word
    suffices. Any weaker hint, as in `saledate` or `candidate_id`, needs a target that drifts.
    """
    name = str(column.name)
    words = [word for word in split_words(name) if word not in _COUNTER_WORDS]
    matches = [word != "of" and bool(_TIME_WORD_PATTERN.fullmatch(word)) for word in words]
    if any(matches) and (all(matches) or not numbers_rows):
        return True
    if not (any(matches) or re.search(_TIME_UNIT_PATTERN, name.lower())):
        return False
    ordinals = to_ordinals(column)
    return ordinals is not None and has_target_drift(ordinals, y[:, 0])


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
    templates = {re.sub(r"\d+", "0", str(cell)) for cell in column.iloc[:PREVIEW_ROWS].dropna()}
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
            # The preview only rejects quickly, so it is more tolerant.
            fraction = MAX_OVERLAP_FRACTION if max_rows == SAMPLE_ROWS else 0.2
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


def is_row_counter(train: pd.Series, test: pd.Series, y: Array) -> bool:
    """Return whether a column numbers the rows, with or without a prefix such as `train_`."""
    name = str(train.name)
    if len(train) < MIN_COUNTER_ROWS or train.dtype.kind in "Mb":
        return False
    if train.dtype.kind == "f" and (np.modf(train.to_numpy()[:PREVIEW_ROWS])[0] > 0).any():
        return False
    for row_count in (PREVIEW_ROWS, SAMPLE_ROWS):
        head = train.iloc[:row_count]
        if head.nunique() < MIN_UNIQUE_FRACTION * len(head):
            return False
    if (preview := _parse_counter(head)) is None:
        return False
    is_increasing = (np.diff(preview) > 0).mean() >= MIN_UNIQUE_FRACTION
    is_later = is_test_later(train, test)
    test_preview = _parse_counter(test.iloc[:PREVIEW_ROWS])
    if test_preview is None:
        return False
    if is_later and is_named_time(train, y, numbers_rows=has_id_name(name)):
        return False
    is_test_increasing = bool((np.diff(test_preview) > 0).all())
    has_split_prefix = train.dtype.kind == "O" and len({_get_prefix(train), _get_prefix(test)}) > 1
    if not (is_increasing or is_later or is_test_increasing or has_split_prefix):
        return False
    values = _parse_counter(train)
    if values is None:
        return False
    order = values.argsort()
    steps = np.diff(values[order])
    if (steps > 0).mean() < MIN_UNIQUE_FRACTION:
        return False
    if (steps == 1).mean() >= MIN_UNIT_STEP_FRACTION:
        return not is_named_time(train, y, numbers_rows=True)
    # With larger steps it could be a time, unless its name or the order of the labels says not.
    labels = y[order, 0]
    is_sorted_by_class = (
        int(np.count_nonzero(np.diff(labels))) < len(np.unique(labels)) <= len(y) // 10
    )
    is_ordered = is_later or bool(is_increasing)
    return is_ordered and (has_id_name(name) or (is_later and is_sorted_by_class))


def has_target_drift(ordinals: Array, y: Array) -> bool:
    """Return whether the mean target of each distinct value correlates with the next value's."""
    means = pd.Series(y).groupby(ordinals).mean().dropna().rank().to_numpy()
    centered = means - means.mean()
    covariance = centered[1:] @ centered[:-1]
    return bool(covariance * np.sqrt(len(means)) > MIN_DRIFT_Z_SCORE * (centered @ centered))


def _get_prefix(column: pd.Series) -> str:
    return str(column.iloc[0]).rstrip(string.digits)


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
