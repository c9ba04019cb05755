"""Find columns that can only leak the target, and features that predict it suspiciously well."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from oofkit.arrays import Array, subsample_rows
from oofkit.competition.readers import parsers
from oofkit.competition.times import (
    MIN_UNIQUE_FRACTION,
    is_placeholder,
    is_row_counter,
    is_test_later,
)
from oofkit.tasks import LearningTask

SAMPLE_ROWS = 1000
PREVIEW_ROWS = 16
ID_SAMPLE_ROWS = 20_000
MAX_CHECKED_TARGETS = 10
MIN_MINORITY_ROWS = 10
MAX_RELATIVE_ERROR = 0.02
SIGNIFICANCE_LEVEL = 0.01


def find_leaking_columns(train: pd.DataFrame, test: pd.DataFrame, y: Array) -> dict[str, str]:
    """Return the columns that no model should see, each with the reason."""
    reasons = {}
    # A few rows that continue train's dates are a short forecast, not examples.
    is_example = is_placeholder(len(test), len(train)) and not any(
        is_test_later(column, test[name])
        for name, column in train.select_dtypes("datetime").items()
    )
    for name, column in train.items():
        test_column = test[name]
        if _is_empty(test_column) and not is_example:
            # A sparse column can be empty by chance in a test file of a few rows.
            missing_fraction = column.isna().mean()
            if missing_fraction < 1 and missing_fraction ** len(test) < SIGNIFICANCE_LEVEL:
                reasons[name] = "empty in test"
        elif not _is_empty(test_column) and is_row_counter(column, test_column, y):
            reasons[name] = "row counter"
    return reasons


def is_informative_id(train_ids: pd.Series, test_ids: pd.Series) -> bool:
    """Return whether an id is a date, or has parts that test shares, as `0013_01` does."""
    if train_ids.dtype.kind != "O":
        return bool(train_ids.dtype.kind == "M")
    pattern = r"\w+[_/-]\w+"
    if not train_ids.iloc[:SAMPLE_ROWS].str.fullmatch(pattern).all():
        return False
    train_parts, test_parts = (
        ids.iloc[subsample_rows(len(ids), ID_SAMPLE_ROWS)].str.split(
            re.compile("[_/-]"), expand=True
        )
        for ids in (train_ids, test_ids)
    )
    for index in train_parts.columns.intersection(test_parts.columns):
        train_part = train_parts[index]
        test_part = test_parts[index]
        is_counter = train_part.nunique() >= MIN_UNIQUE_FRACTION * len(train_part)
        names_split = train_part.nunique() == 1 and not test_part.isin(train_part).any()
        if is_counter or names_split or is_test_later(train_part, test_part):
            return False
    return True


def find_perfect_predictors(
    train: pd.DataFrame, y: Array, targets: Sequence[LearningTask]
) -> dict[str, list[str]]:
    """Return, by target name, the features whose nearest value almost determines the target."""
    # Shuffled, so that ties do not inherit the order of a file that is sorted by its target.
    indices = np.random.default_rng(0).choice(len(y), min(len(y), SAMPLE_ROWS), replace=False)
    orders = np.empty((train.shape[1], len(indices)), np.intp)
    for position, (_, column) in enumerate(train.take(indices).items()):
        values = pd.factorize(column)[0] if column.dtype.kind == "O" else column.to_numpy()
        orders[position] = values.argsort(kind="stable")
    predictors = {}
    for target, values in zip(targets[:MAX_CHECKED_TARGETS], y[indices].T, strict=False):
        is_labeled = ~np.isnan(values)
        counts = np.unique_counts(values[is_labeled]).counts
        if counts.sum() - counts.max(initial=0) < MIN_MINORITY_ROWS:
            continue
        labeled_orders = orders[is_labeled[orders]].reshape(len(orders), counts.sum())
        if target.has_class_columns:
            change_counts = np.count_nonzero(np.diff(values[labeled_orders]), axis=1)
            errors = change_counts - (len(counts) - 1)
            chance_error = counts.sum() - counts @ counts / counts.sum()
        else:
            ranks = pd.Series(values).rank().to_numpy()
            errors = np.square(np.diff(ranks[labeled_orders])).mean(axis=1)
            chance_error = 2 * np.nanvar(ranks)
        if names := train.columns[errors < MAX_RELATIVE_ERROR * chance_error].tolist():
            predictors[target.name] = names
    return predictors


def _is_empty(column: pd.Series) -> bool:
    if column.dtype.kind != "O":
        return bool(pd.isna(column.array[0]) and column.isna().all())
    return all(
        str(value).lower() in parsers.MISSING_VALUE_MARKERS - {"none"}
        for cells in (column.iloc[:PREVIEW_ROWS], column)
        for value in cells.dropna().unique()
    )
