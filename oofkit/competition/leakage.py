"""Columns and rows that leak the target: counters, duplicates and perfect predictors."""

import re
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from oofkit.arrays import Array, subsample_rows
from oofkit.competition.profiles import (
    MIN_UNIQUE_FRACTION,
    SAMPLE_ROWS,
    ColumnProfile,
    Profiles,
    has_id_name,
    is_placeholder,
    is_test_later,
    match_time_words,
)
from oofkit.competition.settings import Settings
from oofkit.errors import OofkitError
from oofkit.evaluation import CVPlan
from oofkit.tasks import LearningTask

MIN_COUNTER_ROWS = 20  # Fewer distinct integers can be in order by chance.
MIN_UNIT_STEP_FRACTION = 0.3  # Train keeps most rows of a numbered table, and so most steps of 1.
SIGNIFICANCE_LEVEL = 0.01
# These three bound the cost of checks that run at every load.
MAX_PREDICTOR_ROWS = 1000
MAX_CHECKED_TARGETS = 10
MAX_COMPARED_ROWS = 20_000
MIN_MINORITY_ROWS = 10  # Fewer rows of other labels can be adjacent by chance.
MAX_RELATIVE_ERROR = 0.02  # Of the error by chance. It allows for a few corrupt rows.
SAMPLING_COLUMN_COUNT = 2
# Duplicates matter if they are significant, move a score, and are not mostly explained by chance.
MIN_Z_SCORE = 3
MIN_EXCESS_FRACTION = 0.01
LARGE_EXCESS_FRACTION = 0.5
MIN_DISTINCT_FRACTION = 0.5


def find_leaking_columns(profiles: Collection[ColumnProfile]) -> dict[str, str]:
    """Return the columns that no model should see, each with the reason."""
    # A few rows that continue train's dates are a short forecast, not examples.
    is_forecast = any(column.kind == "M" and column.is_test_later for column in profiles)
    reasons = {}
    for column in profiles:
        test_count = len(column.test)
        if not column.is_empty_in_test:
            if _is_row_counter(column):
                reasons[column.name] = "row counter"
            continue
        has_real_test = is_forecast or not is_placeholder(test_count, len(column.train))
        # A sparse column can be empty by chance in a test file of a few rows.
        if has_real_test and column.missing_fraction**test_count < SIGNIFICANCE_LEVEL:
            reasons[column.name] = "empty in test"
    return reasons


def is_placeholder_in_test(column: ColumnProfile, keys: pd.DataFrame) -> bool:
    """Return whether one value fills test, although no comparable stretch of train is constant.

    `keys` has the training rows' join keys. In their order, with times first, a season or an
    attribute of one store has long runs.
    """
    if column.test.nunique() != 1 or column.distinct_count <= 1:
        return False
    times = [n for n in keys if keys[n].dtype.kind == "M" or any(match_time_words(str(n)))]
    order = keys.sort_values(list(dict.fromkeys([*times, *keys]))).index
    codes = pd.factorize(column.train[order].dropna())[0]
    run_lengths = np.diff(np.flatnonzero(np.diff(codes, prepend=-1, append=-1)))
    return bool(2 * run_lengths.max() < min(column.test.count(), len(codes)))


def _is_row_counter(column: ColumnProfile) -> bool:
    """Return whether a column numbers the rows, with or without a prefix such as `train_`."""
    if len(column.train) < MIN_COUNTER_ROWS or column.counters is None:
        return False
    values, test_values = column.counters
    is_id = has_id_name(column.name)
    is_later = column.is_test_later
    if is_later and column.is_named_time(numbers_rows=is_id):
        return False
    is_ordered = is_later or (np.diff(values[:SAMPLE_ROWS]) > 0).mean() >= MIN_UNIQUE_FRACTION
    if not (is_ordered or (np.diff(test_values) > 0).all() or column.has_split_prefix):
        return False
    order = values.argsort()
    steps = np.diff(values[order])
    if (steps > 0).mean() < MIN_UNIQUE_FRACTION:
        return False
    if (steps == 1).mean() >= MIN_UNIT_STEP_FRACTION:
        return not column.is_named_time(numbers_rows=True)
    # With larger steps it could be a time, unless its name or the order of the labels says not.
    labels = column.y[order]
    change_count = int(np.count_nonzero(np.diff(labels)))
    is_sorted_by_class = change_count < len(np.unique(labels)) <= len(labels) // 10
    return bool(is_ordered and (is_id or (is_later and is_sorted_by_class)))


def is_informative_id(train_ids: pd.Series, test_ids: pd.Series) -> bool:
    """Return whether an id is a date, or has parts that test shares, as `0013_01` does."""
    if train_ids.dtype.kind != "O":
        return bool(train_ids.dtype.kind == "M")
    pattern = r"\w+[_/-]\w+"
    if not train_ids.iloc[:MAX_PREDICTOR_ROWS].str.fullmatch(pattern).all():
        return False
    train_parts, test_parts = (
        ids.iloc[subsample_rows(len(ids), MAX_COMPARED_ROWS)].str.split(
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
    indices = np.random.default_rng(0).choice(
        len(y), min(len(y), MAX_PREDICTOR_ROWS), replace=False
    )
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
        errors = target.compute_neighbor_errors(values[labeled_orders])
        if names := train.columns[errors < MAX_RELATIVE_ERROR].tolist():
            predictors[target.name] = names
    return predictors


def hash_rows(table: pd.DataFrame) -> Array:
    """Return a 64-bit hash of each row's values."""
    return pd.util.hash_pandas_object(table, index=False).to_numpy()


def measure_excess_duplicates(
    features: pd.DataFrame, profiles: Profiles, train_count: int
) -> float:
    """Return the fraction of training rows with a copy in train, or 0 if test's is similar.

    `features` has the training rows and then the test rows. If the rows are independent, a test
    row is as likely to have a copy in train as a training row is, and shuffled folds mirror that.
    """
    indices = _sample_by_value(features, profiles)
    hashes = pd.Series(hash_rows(features.take(indices)))
    train_hashes = hashes[indices < train_count]
    has_copy = train_hashes.duplicated(keep=False).to_numpy()
    test_has_copy = hashes[indices >= train_count].isin(train_hashes).to_numpy()
    return float(has_copy.mean()) if _is_excessive(has_copy, test_has_copy) else 0.0


def _find_original_copies(features: pd.DataFrame, train_count: int, test_count: int) -> Array:
    """Return the mask of the original rows, which come last, that are copies of training rows.

    Where the features take so few values that rows coincide by chance, a match is not a copy.
    """
    train, test, original = map(
        pd.Series, np.split(hash_rows(features), [train_count, train_count + test_count])
    )
    are_rows_distinct = train.nunique() >= MIN_DISTINCT_FRACTION * train_count and (
        test.isin(train).mean() < MIN_EXCESS_FRACTION
    )
    is_excessive = _is_excessive(train.isin(original).to_numpy(), test.isin(original).to_numpy())
    return original.isin(train).to_numpy() & (are_rows_distinct or is_excessive)


def _is_excessive(train_mask: Array, test_mask: Array) -> bool:
    if not train_mask.any() or not len(test_mask):
        return False
    train_rate = train_mask.mean()
    test_rate = test_mask.mean()
    excess = train_rate - test_rate
    variance = train_rate * (1 - train_rate) * (2 / len(train_mask) + 1 / len(test_mask))
    return bool(
        excess > max(MIN_EXCESS_FRACTION, MIN_Z_SCORE * np.sqrt(variance))
        and excess > min(test_rate, LARGE_EXCESS_FRACTION * (1 - test_rate))
    )


def _sample_by_value(features: pd.DataFrame, profiles: Profiles) -> Array:
    """Return about `MAX_COMPARED_ROWS` row indices, selected by hash to keep copies together."""
    if len(features) <= MAX_COMPARED_ROWS:
        return np.arange(len(features))
    columns = sorted(features, key=lambda name: -profiles[name].distinct_fraction)
    # Hashing a few columns is faster, if they nearly identify a row.
    if profiles[columns[0]].distinct_fraction >= MIN_DISTINCT_FRACTION:
        columns = columns[:SAMPLING_COLUMN_COUNT]
    threshold = np.uint64(2**64 * MAX_COMPARED_ROWS // len(features))
    return np.flatnonzero(hash_rows(features[columns]) < threshold)


def select_original_rows(
    table: pd.DataFrame,
    feature_names: list[str],
    original_count: int,
    plan: CVPlan,
    settings: Settings,
) -> tuple[Array, list[str]]:
    """Return the mask of the last `original_count` rows that leak no validation row, and notes."""
    if not original_count:
        return np.ones(0, bool), []
    train_count = len(plan.oof_mask)
    original = table.iloc[-original_count:]
    names = [name for name in feature_names if name != settings.id and original[name].count()]
    if not names:
        raise OofkitError(f"{settings.original} shares no feature with train. Check its header.")
    test_count = len(table) - train_count - original_count
    masks = {
        "copies of training rows": _find_original_copies(table[names], train_count, test_count)
    }
    if plan.is_time_ordered and settings.folds:
        column = settings.folds.column
        first_time = table[column].iloc[:train_count][plan.oof_mask].min()
        masks["not earlier than the first fold"] = (original[column] >= first_time).to_numpy(bool)
    notes = [
        f"Excluded {mask.sum():,} rows of {settings.original} that are {description}."
        for description, mask in masks.items()
        if mask.any()
    ]
    return ~np.any(list(masks.values()), axis=0), notes
