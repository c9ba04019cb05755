"""Fitted conversion of any DataFrame to a `FeatureMatrix`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import scipy

from oofkit.errors import OofkitError
from oofkit.features.columns import Column, ColumnEncoder, VectorizerOption
from oofkit.features.matrix import FeatureMatrix
from oofkit.features.steps import StepTable, drop_column
from oofkit.features.strings import DeclaredCategoryEncoder, StringEncoder
from oofkit.metrics import Array

MAX_FINITE_MAGNITUDE = 1e30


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
