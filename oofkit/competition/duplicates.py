"""Rows with identical features, within train and in the original table."""

import numpy as np
import pandas as pd

from oofkit.arrays import Array, subsample_rows
from oofkit.competition.settings import Settings
from oofkit.errors import OofkitError
from oofkit.evaluation import CVPlan

SAMPLE_ROWS = 20_000
PREVIEW_ROWS = 256
SAMPLING_COLUMN_COUNT = 2
MIN_EXCESS_FRACTION = 0.01
LARGE_EXCESS_FRACTION = 0.5
MIN_Z_SCORE = 3
MIN_DISTINCT_FRACTION = 0.5


def hash_rows(table: pd.DataFrame) -> Array:
    """Return a 64-bit hash of each row's values."""
    return pd.util.hash_pandas_object(table, index=False).to_numpy()


def measure_excess_duplicates(features: pd.DataFrame, train_count: int) -> float:
    """Return the fraction of training rows with a copy in train, or 0 if test's is similar.

    `features` has the training rows and then the test rows. If the rows are independent, a test
    row is as likely to have a copy in train as a training row is, and shuffled folds mirror that.
    """
    indices = _sample_by_value(features)
    hashes = pd.Series(hash_rows(features.take(indices)))
    train_hashes = hashes[indices < train_count]
    has_copy = train_hashes.duplicated(keep=False).to_numpy()
    test_has_copy = hashes[indices >= train_count].isin(train_hashes).to_numpy()
    return float(has_copy.mean()) if _is_excessive(has_copy, test_has_copy) else 0.0


def find_original_copies(features: pd.DataFrame, train_count: int, test_count: int) -> Array:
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


def _sample_by_value(features: pd.DataFrame) -> Array:
    """Return about `SAMPLE_ROWS` row indices, selected by hash so that copies stay together."""
    if len(features) <= SAMPLE_ROWS:
        return np.arange(len(features))
    preview = features.iloc[subsample_rows(len(features), PREVIEW_ROWS)]
    distinct_counts = preview.nunique().sort_values(ascending=False, kind="stable")
    columns = distinct_counts.index[:SAMPLING_COLUMN_COUNT]
    if len(preview[columns].drop_duplicates()) < MIN_DISTINCT_FRACTION * len(preview):
        columns = distinct_counts.index
    threshold = np.uint64(2**64 * SAMPLE_ROWS // len(features))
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
    masks = {"copies of training rows": find_original_copies(table[names], train_count, test_count)}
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
