"""Fitted conversion of any DataFrame to a `FeatureMatrix`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Self

import numpy as np
import pandas as pd
import scipy

from oofkit.arrays import Array
from oofkit.errors import OofkitError
from oofkit.features.base import Column, ColumnEncoder, VectorizerOption
from oofkit.features.column_roles import (
    MAX_LOW_CARDINALITY,
    MIN_DELIMITED_FRACTION,
    is_text,
    sample_strings,
)
from oofkit.features.matrix import MIN_CATEGORICAL_LEVELS, FeatureMatrix, SparseMatrix
from oofkit.features.steps import StepTable, drop_column
from oofkit.features.text import TopicEncoder

MAX_DISTINCT_FRACTION = 0.7  # Beyond this, most new rows have an unseen code.
DELIMITERS = ("/", "_", "|", "-", ":", ",", " ")
MAX_DELIMITER_COUNT = 4  # A value with more parts is a list or text.
MIN_ALPHANUMERIC_FRACTION = 0.8  # Allows for placeholders among codes such as `C85`.
NUMBER_PATTERN = r"-?\d{1,15}(?:\.\d+)?"
# Delimiters alone would leave a sign, a bracket or `PM` attached to a number.
PART_PATTERNS = (
    r"(\d\d?):(\d\d)(?::\d\d)? ?([AaPp])\.?[Mm]\.?",
    *(
        r"(?:[A-Za-z]* ?[(\[])?" + "(?:[,;] ?| )".join([f"({NUMBER_PATTERN})"] * count) + r"[)\]]?"
        for count in range(2, MAX_DELIMITER_COUNT + 2)
    ),
)

MAX_FINITE_MAGNITUDE = 1e30  # Twice this still fits single precision.


@dataclass
class StringEncoder:
    """Encodes strings as categories, and at high cardinality also by their parts and words.

    Every statistic is computed on the distinct strings, and then expanded to the rows.

    Attributes
    ----------
    options : sequence of VectorizerOption
        They may add encoders if the column is text.
    is_declared_text : bool
        Treat the column as text even if it is not detected as such.
    """

    name: str
    options: Sequence[VectorizerOption] = ()
    is_declared_text: bool = False

    def fit_transform(self, series: pd.Series) -> list[Column]:
        """Fit on `series` and return its numeric columns."""
        codes, strings = _factorize_strings(series)
        counts = np.bincount(codes)
        self._category_encoder = CategoryEncoder(self.name).fit(strings, counts)
        self._pattern = None
        if len(strings) > MAX_LOW_CARDINALITY:
            self._pattern = _detect_part_pattern(sample_strings(strings))
        self._part_encoders = []
        columns = []
        for position, part in enumerate(self._extract_parts(strings), 1):
            self._part_encoders.append(
                _fit_part_encoder(f"{self.name} part {position}", part, counts)
            )
            columns += self._part_encoders[-1].transform(part, counts)
        self._text_encoders: list[ColumnEncoder] = []
        if self.is_declared_text or is_text(strings, len(series)):
            extra_encoders = (option.create_text_encoder(self.name) for option in self.options)
            self._text_encoders = [TopicEncoder(self.name), *filter(None, extra_encoders)]
        for encoder in self._text_encoders:
            columns += encoder.fit_transform(strings)
        self._is_kept = [_is_informative(column.values) for column in columns]
        return self._expand_columns(strings, columns, codes)

    def transform(self, series: pd.Series) -> list[Column]:
        """Return the numeric columns of `series`."""
        codes, strings = _factorize_strings(series)
        columns = []
        for encoder, part in zip(self._part_encoders, self._extract_parts(strings), strict=True):
            columns += encoder.transform(part, np.bincount(codes))
        for text_encoder in self._text_encoders:
            columns += text_encoder.transform(strings)
        return self._expand_columns(strings, columns, codes)

    def _extract_parts(self, strings: pd.Series) -> list[pd.Series]:
        if self._pattern is None:
            return []
        return [part for _, part in strings.str.extract(self._pattern).items()]

    def _expand_columns(
        self, strings: pd.Series, derived_columns: list[Column], codes: Array
    ) -> list[Column]:
        columns = [
            *self._category_encoder.transform(strings, np.bincount(codes)),
            *compress(derived_columns, self._is_kept),
        ]
        return [
            Column(name, values[codes], level_count, None if groups is None else groups[codes])
            for name, values, level_count, groups in columns
        ]


def _is_informative(values: Array | SparseMatrix) -> bool:
    if isinstance(values, np.ndarray):
        return bool(np.fmin.reduce(values) < np.fmax.reduce(values))
    return values.nnz > 0


@dataclass
class DeclaredCategoryEncoder:
    """Gives a column of any type its codes and counts, whatever its cardinality."""

    name: str

    def fit_transform(self, series: pd.Series) -> list[Column]:
        """Fit on `series` and return its codes, in the order of its values."""
        counts = _drop_categorical_dtype(series).value_counts(dropna=False, sort=False)
        self._encoder = CategoryEncoder(self.name, max_distinct_fraction=1)
        self._encoder.fit(counts.index.to_series(), counts.to_numpy())
        return self.transform(series)

    def transform(self, series: pd.Series) -> list[Column]:
        """Return the codes and the counts of `series`."""
        return self._encoder.transform(_drop_categorical_dtype(series))


def _drop_categorical_dtype(series: pd.Series) -> pd.Series:
    return pd.Series(series.to_numpy()) if series.dtype == "category" else series


@dataclass
class CategoryEncoder:
    """Gives codes in sorted order unless nearly every value is unique, and counts if many are."""

    name: str
    allows_codes: bool = True
    max_distinct_fraction: float = MAX_DISTINCT_FRACTION

    def fit(self, values: pd.Series, counts: Array) -> Self:
        """Fit on `values`, each of which stands for `counts` rows."""
        codes, categories = pd.factorize(values, use_na_sentinel=False)
        row_count = counts.sum()
        max_levels = max(self.max_distinct_fraction * row_count, MAX_LOW_CARDINALITY)
        self._has_codes = self.allows_codes and len(categories) <= max_levels
        self._has_counts = MAX_LOW_CARDINALITY < len(categories) < row_count
        category_counts = np.bincount(codes, counts)
        is_stored = self._has_codes | (category_counts > 1)
        self._categories, order = categories[is_stored].sort_values(return_indexer=True)
        # An unseen value has index -1.
        self._counts = np.append(category_counts[is_stored][order], 1)
        # Models read a two-level column as a number, where a third code would extrapolate.
        is_categorical = len(categories) >= MIN_CATEGORICAL_LEVELS
        self._unseen_code = len(categories) if is_categorical else self._counts.argmax()
        return self

    def transform(self, values: pd.Series, counts: Array | None = None) -> list[Column]:
        """Return the codes and the counts of `values`, which stand for `counts` rows each.

        An unseen value is counted among these rows, as it would have been among the test rows.
        """
        if not (self._has_codes or self._has_counts):
            return []
        indices = self._categories.get_indexer(values)
        is_unseen = indices < 0
        groups = indices.copy()
        if is_unseen.any():
            unseen_codes = pd.factorize(values[is_unseen], use_na_sentinel=False)[0]
            groups[is_unseen] = len(self._categories) + unseen_codes
        columns = []
        if self._has_codes:
            codes = np.where(is_unseen, self._unseen_code, indices)
            group_codes = groups if is_unseen.any() else None
            columns.append(Column(self.name, codes, len(self._categories), group_codes))
        if self._has_counts:
            new_counts = np.bincount(groups, counts)[groups]
            columns.append(
                Column(f"{self.name} count", np.where(is_unseen, new_counts, self._counts[indices]))
            )
        return columns


@dataclass
class NumericPartEncoder:
    """Converts a numeric part of a compound string, and counts its values if it has many."""

    name: str

    def fit(self, part: pd.Series, counts: Array) -> Self:
        """Fit on `part`, each value of which stands for `counts` rows."""
        numbers = part.astype("float64")
        self._count_encoder = CategoryEncoder(self.name, allows_codes=False).fit(numbers, counts)
        return self

    def transform(self, part: pd.Series, counts: Array) -> list[Column]:
        """Return the numbers, with NaN for any other string, and their counts."""
        numbers = part.where(part.str.fullmatch(NUMBER_PATTERN)).astype("float64")
        return [
            Column(self.name, numbers.to_numpy()),
            *self._count_encoder.transform(numbers, counts),
        ]


def _fit_part_encoder(
    name: str, part: pd.Series, counts: Array
) -> NumericPartEncoder | CategoryEncoder:
    is_numeric = part.dropna().str.fullmatch(NUMBER_PATTERN).all()
    return (NumericPartEncoder(name) if is_numeric else CategoryEncoder(name)).fit(part, counts)


def _factorize_strings(series: pd.Series) -> tuple[Array, pd.Series]:
    """Return each row's code, and the distinct values as strings."""
    if isinstance(series.dtype, pd.CategoricalDtype) and series.cat.categories.dtype.kind == "f":
        # One missing value turns integer categories into floats, which must not rename them.
        labels = series.cat.categories.astype("str").str.removesuffix(".0")
        series = series.cat.rename_categories(labels)
    codes, strings = pd.factorize(series.astype("str"), use_na_sentinel=False)
    return codes, pd.Series(strings)


def _detect_part_pattern(sample: pd.Series) -> str | None:
    """Return a regular expression with one group per part of strings such as `B/0/P` or `C85`."""
    for pattern in PART_PATTERNS:
        if sample.str.fullmatch(pattern).mean() > MIN_DELIMITED_FRACTION:
            return pattern
    for delimiter in DELIMITERS:
        counts = sample.str.count(f"[{delimiter}]")
        median_count = int(counts.median())
        is_regular = (counts == median_count).mean() > MIN_DELIMITED_FRACTION
        if 1 <= median_count <= MAX_DELIMITER_COUNT and is_regular:
            return f"[{delimiter}]".join([f"([^{delimiter}]*)"] * (median_count + 1))
    if sample.str.fullmatch(r"\D{0,12}\d+(\.\d+)?\D{0,12}").mean() > MIN_ALPHANUMERIC_FRACTION:
        return r"(\D*)(\d+(?:\.\d+)?)(\D*)"
    return None


@dataclass(frozen=True)
class VectorizerConfig:
    """What a `Vectorizer` is told about the columns, rather than infers.

    Attributes
    ----------
    id_column : str or None
        A column to omit, unless it is the only one.
    categorical_columns, text_columns : tuple of str
        Columns to treat as categories or as text, whatever their values.
    options : tuple of VectorizerOption
        Further ways to encode columns.
    withheld_terms : tuple of str
        Input and output columns to omit, because the folds cannot validate them.
    """

    id_column: str | None = None
    categorical_columns: tuple[str, ...] = ()
    text_columns: tuple[str, ...] = ()
    options: tuple[VectorizerOption, ...] = ()
    withheld_terms: tuple[str, ...] = ()


class Vectorizer:
    """Converts numbers, categories, dates, compound strings and text to numeric columns.

    It uses no labels, so it is fitted on the training and test rows together.
    """

    def __init__(self, config: VectorizerConfig | None = None) -> None:
        self._config = config or VectorizerConfig()

    def fit_transform(self, frame: StepTable) -> FeatureMatrix:
        """Choose and fit an encoder for each column of `frame`, and return the matrix."""
        if not isinstance(frame, pd.DataFrame):
            return self.transform(frame)
        self._encoders: list[ColumnEncoder] = []
        columns = []
        for name, series in drop_column(frame, self._config.id_column).items():
            series = series.convert_dtypes() if series.dtype == object else series
            self._encoders.append(self._select_encoder(str(name), series))
            columns += self._withhold_terms(name, self._encoders[-1].fit_transform(series))
        if not columns:
            raise OofkitError(
                f"None of the {frame.shape[1]} feature columns is usable as model input. "
                "Return at least one numeric, categorical, date or text column."
            )
        matrix = _build_matrix(columns, len(frame), None)
        self._dtype = matrix.values.dtype
        return matrix

    def transform(self, frame: StepTable) -> FeatureMatrix:
        """Return the matrix of `frame`, which has the fitted columns in the fitted order."""
        if not isinstance(frame, pd.DataFrame):
            values = np.empty((frame.shape[0], 0), np.float32)
            return FeatureMatrix(values, (), (), frame.astype(np.float32))
        frame = drop_column(frame, self._config.id_column)
        columns = []
        for encoder, (name, series) in zip(self._encoders, frame.items(), strict=True):
            columns += self._withhold_terms(name, encoder.transform(series))
        return _build_matrix(columns, len(frame), self._dtype)

    def _withhold_terms(self, input_name: object, columns: list[Column]) -> list[Column]:
        terms = self._config.withheld_terms
        return [] if input_name in terms else [c for c in columns if c.name not in terms]

    def _select_encoder(self, name: str, series: pd.Series) -> ColumnEncoder:
        config = self._config
        if name in config.text_columns:
            return StringEncoder(name, config.options, is_declared_text=True)
        if name in config.categorical_columns or any(
            option.is_categorical(series) for option in config.options
        ):
            return DeclaredCategoryEncoder(name)
        if isinstance(series.dtype, pd.CategoricalDtype) and series.cat.ordered:
            return OrdinalEncoder(name)
        if series.dtype.kind == "M":
            return DateEncoder(name)
        if series.dtype.kind in "biufm":
            return NumberEncoder(name)
        return StringEncoder(name, config.options)


def _build_matrix(columns: list[Column], row_count: int, dtype: np.dtype | None) -> FeatureMatrix:
    values_by_name: dict[str, Array] = {}
    level_counts = {}
    sparse_blocks = []
    group_codes = {}
    for name, values, level_count, groups in columns:
        if not isinstance(values, np.ndarray):
            sparse_blocks.append(values)
            continue
        while name in values_by_name:
            name += "'"
        values_by_name[name] = values
        level_counts[name] = level_count
        if groups is not None:
            group_codes[name] = groups
    matrix = FeatureMatrix.from_columns(values_by_name, row_count, level_counts, dtype)
    matrix = replace(matrix, group_codes=group_codes or None)
    if sparse_blocks:
        return replace(matrix, sparse=scipy.sparse.hstack(sparse_blocks, format="csr"))
    return matrix


@dataclass
class NumberEncoder:
    """Keeps numbers and converts durations to seconds. An infinity keeps its rank but is finite."""

    name: str

    def fit_transform(self, series: pd.Series) -> list[Column]:
        """Find a bound beyond every finite value, and convert `series`."""
        magnitudes = np.abs(_convert_to_floats(series))
        self._bound = 2 * magnitudes.max(initial=1, where=magnitudes <= MAX_FINITE_MAGNITUDE)
        return self.transform(series)

    def transform(self, series: pd.Series) -> list[Column]:
        """Convert `series` to floats."""
        values = _convert_to_floats(series)
        is_infinite = np.abs(values) > MAX_FINITE_MAGNITUDE
        if is_infinite.any():
            values = np.where(is_infinite, np.copysign(self._bound, values), values)
        return [Column(self.name, values)]


def _convert_to_floats(series: pd.Series) -> Array:
    if series.dtype.kind == "m":
        series = series.dt.total_seconds()
    return series.to_numpy(float, na_value=np.nan)


@dataclass
class OrdinalEncoder:
    """Converts an ordered categorical column to its ranks."""

    name: str

    def fit_transform(self, series: pd.Series) -> list[Column]:
        """Store the categories, and convert `series`."""
        self._categories = series.cat.categories
        return self.transform(series)

    def transform(self, series: pd.Series) -> list[Column]:
        """Return each row's rank, or NaN for a missing or unseen category."""
        # Bins from `pd.qcut` keep their number and their ranks when new rows move their edges.
        if len(series.cat.categories) != len(self._categories):
            series = series.cat.set_categories(self._categories)
        return [Column(self.name, np.where(series.isna(), np.nan, series.cat.codes))]


@dataclass
class DateEncoder:
    """Converts dates to elapsed days and to the calendar fields that vary, in local time."""

    name: str

    def fit_transform(self, series: pd.Series) -> list[Column]:
        """Store the earliest date and the fields that vary, and convert `series`."""
        dates = pd.DatetimeIndex(series.unique()).tz_localize(None)
        self._origin = dates.min()
        fields = _extract_calendar_fields(dates)
        self._field_names = [name for name, values in fields.items() if values.nunique() > 1]
        return self.transform(series)

    def transform(self, series: pd.Series) -> list[Column]:
        """Return the elapsed days and the calendar fields."""
        codes, distinct_dates = pd.factorize(series, use_na_sentinel=False)
        dates = pd.DatetimeIndex(distinct_dates).tz_localize(None)
        days = ((dates - self._origin) / pd.Timedelta(days=1)).to_numpy()
        fields = _extract_calendar_fields(dates)
        return [Column(self.name, days[codes])] + [
            Column(f"{self.name} {name}", fields[name].to_numpy(float, na_value=np.nan)[codes])
            for name in self._field_names
        ]


def _extract_calendar_fields(dates: pd.DatetimeIndex) -> dict[str, Any]:
    return {
        "year": dates.year,
        "month": dates.month,
        "week": dates.isocalendar().week,
        "day of year": dates.day_of_year,
        "day": dates.day,
        "weekday": dates.day_of_week,
        "hour": dates.hour + dates.minute / 60,
    }
