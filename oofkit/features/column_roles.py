"""Detection of text columns, and of integer columns that identify rather than measure."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, override

import numpy as np
import pandas as pd

from oofkit.arrays import Array, subsample_rows
from oofkit.features.base import VectorizerOption

if TYPE_CHECKING:
    from oofkit.competition import Competition

MAX_LOW_CARDINALITY = 24  # Hours, months and ratings stay below it.
MAX_CATEGORIES = 1000  # More distinct phrases share words, however many rows they have.
ROWS_PER_CATEGORY = 50
"""With this many rows each, a model learns the values directly, and their words add nothing."""
MAX_INSPECTED_STRINGS = 2000  # Estimates a fraction to about one percent.
MAX_INSPECTED_CHARACTERS = 200  # The start of a value shows whether it is text.
MAX_INSPECTED_ELEMENTS = 4_000_000  # Keeps the detection under a second.
MIN_MEAN_SPACE_COUNT = 1.5  # A first and a last name are not text.
MIN_MEAN_UNSPACED_LETTER_COUNT = 8  # Longer than a name in those scripts.
UNSPACED_LETTER_PATTERN = "[\u0e00-\u0eff\u3040-\u30ff\u4e00-\u9fff]"
"""Thai, Lao, kana and Han, which are written without spaces."""
TOKEN_PATTERN = r"\d+\.\d+|[^\W_]+"
MIN_SHARED_TOKEN_FRACTION = 0.2
"""The tokens of codes and names seldom change position, and those of lists nearly always."""
MIN_DELIMITED_FRACTION = 0.9  # Allows for placeholders among regular values.
MIN_ROWS_PER_ID = 2  # An id that does not repeat has no statistics.
MIN_STRING_IDS = 64
"""Fewer levels are one-hot encoded or split natively by every model."""
MIN_IRREGULAR_Z_SCORE = 4.0  # Rare by chance, even among hundreds of columns.
VARIANCE_EPSILON = 1e-12  # Guards a division by zero.
RATIO_VARIANCE = 4
"""The variance of a squared normal, 2, nearly doubled by the overlap of second differences."""


@dataclass(frozen=True)
class IdCategories(VectorizerOption):
    """Treats each integer column with more than 24 values, which repeat, as a category.

    Its codes keep the integers' order, and a column of counts is added.
    """

    @override
    def is_categorical(self, series: pd.Series) -> bool:
        return is_repeated_integer_column(series)


def is_repeated_integer_column(series: pd.Series) -> bool:
    """Return whether `series` has many distinct integers, and several rows for each on average."""
    if series.dtype.kind not in "iuf":
        return False
    values = series.dropna()
    if (values[:MAX_INSPECTED_STRINGS] % 1 != 0).any():
        return False
    distinct_values = values.unique()
    has_id_cardinality = MAX_LOW_CARDINALITY < len(distinct_values) <= len(values) / MIN_ROWS_PER_ID
    return has_id_cardinality and bool((distinct_values % 1 == 0).all())


def sample_strings(strings: pd.Series) -> pd.Series:
    """Return the start of a subsample of `strings`, without missing values."""
    sample = strings.iloc[subsample_rows(len(strings), MAX_INSPECTED_STRINGS)].dropna()
    return sample.str[:MAX_INSPECTED_CHARACTERS]


def is_text(distinct_strings: pd.Series, row_count: int) -> bool:
    """Return whether a column's distinct values have several tokens, and too few rows each."""
    max_categories = np.clip(row_count / ROWS_PER_CATEGORY, MAX_LOW_CARDINALITY, MAX_CATEGORIES)
    if len(distinct_strings) <= max_categories:
        return False
    sample = sample_strings(distinct_strings)
    return _is_token_list(sample) or bool(
        sample.str.count(" ").mean() >= MIN_MEAN_SPACE_COUNT
        or sample.str.count(UNSPACED_LETTER_PATTERN).mean() >= MIN_MEAN_UNSPACED_LETTER_COUNT
    )


def _is_token_list(sample: pd.Series) -> bool:
    """Return whether values are made of recurring tokens that have no fixed position.

    The parts of a code such as `B/0/P` have one, and are encoded by it.
    """
    tokens = sample.reset_index(drop=True).str.findall(TOKEN_PATTERN).explode().dropna()
    token_counts = tokens.groupby(level=0).size()
    if not len(tokens) or (token_counts > 1).mean() < MIN_SHARED_TOKEN_FRACTION:
        return False
    if token_counts.value_counts(normalize=True).iloc[0] > MIN_DELIMITED_FRACTION:
        tokens = tokens.mask(tokens.str.fullmatch(r"[\d.]+"))  # As in a time or a coordinate.
    positions = tokens.groupby(level=0).cumcount()
    position_counts = positions.groupby(tokens.to_numpy()).transform("nunique")
    return bool((position_counts > 1).mean() >= MIN_SHARED_TOKEN_FRACTION)


def find_text_columns(competition: Competition) -> list[str]:
    """Return the columns that the setting `text` names, and those that are detected as text."""
    settings = competition.settings
    return [
        name
        for name, series in _get_feature_table(competition).items()
        if name in settings.text
        or (
            name not in settings.categorical
            and series.dtype.kind == "O"
            and is_text(pd.Series(series.astype("str").unique()), len(series))
        )
    ]


def find_id_columns(competition: Competition) -> list[str]:
    """Return the categories that have few rows per value, and integers that act as ids.

    An integer column acts as an id if adjacent values differ in their mean target by more than
    chance. That reads the labels, so it may choose which candidates to try but never a feature.
    """
    table = _get_feature_table(competition)[: len(competition.train_ids)]
    rows = subsample_rows(len(table), MAX_INSPECTED_ELEMENTS // max(table.shape[1], 1))
    y = competition.evaluator.y[rows, 0]
    is_labeled = ~np.isnan(y)
    y = competition.evaluator.targets[0].to_numbers(y[is_labeled])
    ranks = pd.Series(y).rank().to_numpy()
    return [
        name
        for name, series in table.iloc[rows][is_labeled].items()
        if (name in competition.settings.categorical and series.nunique() > MAX_LOW_CARDINALITY)
        or (series.dtype.kind == "O" and _has_id_cardinality(series))
        or (is_repeated_integer_column(series) and is_irregular(series.to_numpy(float), [ranks]))
    ]


def _has_id_cardinality(series: pd.Series) -> bool:
    return MIN_STRING_IDS < series.nunique() <= len(series) / MIN_ROWS_PER_ID


def _get_feature_table(competition: Competition) -> pd.DataFrame:
    return competition.table.drop(columns=competition.id_feature_name or [])


def is_irregular(values: Array, outputs: Iterable[Array]) -> bool:
    """Test whether the mean output of each of the repeating `values` departs from its neighbors'.

    For a smooth effect the second differences have the variance that sampling alone gives them.
    """
    codes = pd.factorize(values, sort=True, use_na_sentinel=False)[0]
    counts = np.bincount(codes)
    variance_factors = np.convolve(1 / counts, [1, 4, 1], "valid")
    ratios = []
    for y in outputs:
        means = np.bincount(codes, y) / counts
        variance = np.square(y - means[codes]).sum() / (len(y) - len(counts))
        expected_squares = np.maximum(variance * variance_factors, VARIANCE_EPSILON)
        ratios.append(np.square(np.diff(means, 2)) / expected_squares)
    z_score = (np.mean(ratios) - 1) * np.sqrt(np.size(ratios) / RATIO_VARIANCE)
    return bool(z_score > MIN_IRREGULAR_Z_SCORE)
