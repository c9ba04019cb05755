"""String columns as numbers: category codes, counts, the parts of compound strings, and topics."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Self

import numpy as np
import pandas as pd

from oofkit.features.column_roles import (
    MAX_LOW_CARDINALITY,
    MIN_DELIMITED_FRACTION,
    is_text,
    sample_strings,
)
from oofkit.features.columns import Column, ColumnEncoder, VectorizerOption
from oofkit.features.matrix import MIN_CATEGORICAL_LEVELS, SparseMatrix
from oofkit.features.text import TopicEncoder
from oofkit.metrics import Array

MAX_DISTINCT_FRACTION = 0.7
DELIMITERS = ("/", "_", "|", "-", ":", ",", " ")
MAX_DELIMITER_COUNT = 4
MIN_ALPHANUMERIC_FRACTION = 0.8
NUMBER_PATTERN = r"-?\d{1,15}(?:\.\d+)?"
# Delimiters alone would leave a sign, a bracket or `PM` attached to a number.
PART_PATTERNS = (
    r"(\d\d?):(\d\d)(?::\d\d)? ?([AaPp])\.?[Mm]\.?",
    *(
        r"(?:[A-Za-z]* ?[(\[])?" + "(?:[,;] ?| )".join([f"({NUMBER_PATTERN})"] * count) + r"[)\]]?"
        for count in range(2, MAX_DELIMITER_COUNT + 2)
    ),
)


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
