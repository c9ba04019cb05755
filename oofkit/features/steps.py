"""Running the user's feature functions and transformers."""

import copy
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import scipy

from oofkit.arrays import Array
from oofkit.errors import OofkitError, format_list, wrap_user_errors
from oofkit.features.matrix import SparseMatrix
from oofkit.tasks import LearningTask

type StepTable = pd.DataFrame | SparseMatrix
"""The input or the output of a feature step."""

UNIQUENESS_SAMPLE_ROWS = 1000  # Most columns repeat a value by then, which saves the full check.

UNSEEN_CODE = -1  # As in `pandas.factorize`.
AFFINE_TOLERANCE = 1e-6  # Allows for single precision.
MIN_AFFINE_VALUES = 3  # A line passes through any two.
# An aggregate, such as a count, may include the new rows while most stored values hardly move.
MAX_RELATIVE_CHANGE = 0.1
MAX_CHANGED_FRACTION = 0.1  # New rows move a few stored rows' values; a rescaling moves all.


def is_transformer(step: Any) -> bool:
    """Return whether `step` is fitted in each fold."""
    return hasattr(step, "fit") and hasattr(step, "transform")


def clone_estimator(estimator: Any) -> Any:
    """Return an unfitted copy of a scikit-learn estimator, or a deep copy of any other object."""
    if not hasattr(estimator, "get_params"):
        return copy.deepcopy(estimator)
    from sklearn.base import clone

    try:
        return clone(estimator)
    except RuntimeError:  # CatBoost copies a list of `cat_features`, which `clone` forbids.
        return type(estimator)(**estimator.get_params())


def set_random_state(estimator: Any, seed: int) -> Any:
    """Set each unset `random_state` of `estimator`, nested ones included, and return it."""
    params = estimator.get_params() if hasattr(estimator, "get_params") else {}
    unset_names = [
        name for name, value in params.items() if name.endswith("random_state") and value is None
    ]
    return estimator.set_params(**dict.fromkeys(unset_names, seed)) if unset_names else estimator


def get_function_name(step: Any) -> str:
    """Return the name of a function, of the function in a `partial`, or of an object's class."""
    function = step.func if isinstance(step, partial) else step
    return str(getattr(function, "__name__", type(function).__name__))


def apply_function(function: Any, table: StepTable) -> StepTable:
    """Call a feature function, and return its output in the row order of `table`."""
    description = f"The feature function {get_function_name(function)}"
    if not isinstance(table, pd.DataFrame):
        table = pd.DataFrame(table.toarray())
    with wrap_user_errors(description):
        output = function(table.copy(deep=False))
    return _convert_output(output, table, description)


def insert_rows(
    stored_table: StepTable, table: StepTable, stored_indices: Array
) -> tuple[StepTable, Array]:
    """Combine new rows with stored ones, for a function that may aggregate across rows.

    Parameters
    ----------
    stored_table : DataFrame or csr_array
        The function's input during training.
    table : DataFrame or csr_array
        The new rows.
    stored_indices : ndarray of int of shape (rows,)
        The stored row that each new row replaces, or -1 for a row that is appended.

    Returns
    -------
    combined_table : DataFrame or csr_array
        The stored rows in their positions, and then the appended rows.
    positions : ndarray of int of shape (rows,)
        The index of each new row in `combined_table`.
    """
    stored_count = stored_table.shape[0]
    is_appended = stored_indices < 0
    positions = np.where(is_appended, stored_count + np.cumsum(is_appended) - 1, stored_indices)
    source_indices = np.arange(stored_count + is_appended.sum())
    source_indices[positions] = stored_count + np.arange(len(positions))
    if isinstance(table, pd.DataFrame):
        # Concatenation keeps a categorical dtype only if both sides have the same categories.
        stored_table = stored_table.astype(table.select_dtypes("category").dtypes.to_dict())
    return take_rows(concatenate_rows(stored_table, table), source_indices), positions


class TransformerStep:
    """A copy of a user's transformer, which never sees `hidden_column`."""

    def __init__(
        self, transformer: Any, hidden_column: Hashable | None, task: LearningTask
    ) -> None:
        self._transformer = set_random_state(clone_estimator(transformer), 0)
        task.configure_transformer(self._transformer)
        self._hidden_column = hidden_column
        self._description = f"The feature transformer {type(transformer).__name__}"

    def fit_transform(self, table: StepTable, y: pd.Series | pd.DataFrame) -> StepTable:
        """Fit on the training rows and transform them."""
        table = drop_column(table, self._hidden_column)
        transformer = self._transformer
        with wrap_user_errors(self._description):
            if hasattr(transformer, "fit_transform"):
                output = transformer.fit_transform(self._prepare_input(table), y)
            else:
                transformer.fit(self._prepare_input(table), y)
                output = transformer.transform(self._prepare_input(table))
        return _convert_output(output, table, self._description)

    def transform(self, table: StepTable) -> StepTable:
        """Transform rows that were not trained on."""
        table = drop_column(table, self._hidden_column)
        with wrap_user_errors(self._description):
            output = self._transformer.transform(self._prepare_input(table))
        return _convert_output(output, table, self._description)

    def _prepare_input(self, table: StepTable) -> Any:
        if not isinstance(table, pd.DataFrame):
            return table if _accepts_sparse(self._transformer) else pd.DataFrame(table.toarray())
        if takes_documents(self._transformer):
            return select_text_column(table, self._description)
        return table.copy(deep=False)


def takes_documents(estimator: Any) -> bool:
    """Return whether `estimator` starts with a text vectorizer, whose input is one column."""
    for attribute in ("steps", "transformer_list"):
        if named_steps := getattr(estimator, attribute, None):
            return isinstance(named_steps[0], tuple) and takes_documents(named_steps[0][1])
    return hasattr(estimator, "build_analyzer")


def select_text_column(table: pd.DataFrame, description: str) -> pd.Series:
    """Return the only column of `table`, which `description` needs as its documents."""
    if table.shape[1] != 1:
        raise OofkitError(
            f"{description} takes one text column; got {table.shape[1]} columns: "
            f"{format_list(table.columns)}. Select it with a ColumnTransformer or a function."
        )
    return table.iloc[:, 0].astype("str").fillna("")


def take_rows(table: StepTable, rows: Array | slice) -> StepTable:
    """Return the selected rows, numbered from 0."""
    if isinstance(table, pd.DataFrame):
        return table.iloc[rows].reset_index(drop=True)
    return table[rows]


def concatenate_rows(first: StepTable, second: StepTable) -> StepTable:
    """Return the rows of `first` and then those of `second`, numbered from 0."""
    if isinstance(first, pd.DataFrame):
        return pd.concat([first, second], ignore_index=True)
    return scipy.sparse.vstack([first, second], format="csr")


def append_columns(table: StepTable, columns: pd.DataFrame) -> StepTable:
    """Append numeric columns. In a sparse table a missing value becomes 0."""
    if isinstance(table, pd.DataFrame):
        return pd.concat([table, columns.set_axis(table.index)], axis=1)
    return scipy.sparse.hstack([table, columns.to_numpy(float, na_value=0)], format="csr")


def drop_column(table: StepTable, name: Hashable | None) -> StepTable:
    """Drop the column `name`, unless it is absent or the only column."""
    if isinstance(table, pd.DataFrame) and name in table and table.shape[1] > 1:
        return table.drop(columns=name)
    return table


def get_columns(table: StepTable) -> pd.Index:
    """Return the column labels, which for a sparse table are its column indices."""
    return table.columns if isinstance(table, pd.DataFrame) else pd.RangeIndex(table.shape[1])


def select_columns(table: StepTable, expected_columns: pd.Index) -> StepTable:
    """Return the columns that the steps gave during training. New rows may have added others."""
    columns = get_columns(table)
    if columns.equals(expected_columns):
        return table
    missing_columns = expected_columns.difference(columns, sort=False)
    # Unnamed columns cannot be matched once their number has changed.
    if len(missing_columns) or isinstance(columns, pd.RangeIndex):
        detail = f", without {format_list(missing_columns)}" if len(missing_columns) else ""
        raise OofkitError(
            f"The feature steps returned {len(expected_columns):,} columns in training and "
            f"{len(columns):,} for the new rows{detail}. Choose columns in a transformer's fit()."
        )
    return table[expected_columns]


def _accepts_sparse(transformer: Any) -> bool:
    from sklearn.utils import get_tags

    return hasattr(transformer, "__sklearn_tags__") and get_tags(transformer).input_tags.sparse


def _convert_output(output: Any, table: StepTable, description: str) -> StepTable:
    row_count = table.shape[0]
    shape: tuple[int, ...] = () if output is None else np.shape(output)
    if len(shape) not in (1, 2) or shape[0] != row_count:
        received = f"shape {shape}" if shape else f"{output!r:.60}"
        raise OofkitError(
            f"{description} received {row_count:,} rows and returned {received}. "
            "Return a DataFrame with the same rows."
        )
    if hasattr(output, "tocsr"):
        return scipy.sparse.csr_array(output)
    is_labeled = isinstance(output, pd.DataFrame | pd.Series)
    frame = pd.DataFrame(output)
    if not (is_labeled and isinstance(table, pd.DataFrame)):
        return frame.reset_index(drop=True)
    if not frame.index.equals(table.index) and frame.index.sort_values().equals(table.index):
        return frame.sort_index()
    return _restore_row_order(frame.set_axis(table.index), table)


def _restore_row_order(output: pd.DataFrame, table: pd.DataFrame) -> pd.DataFrame:
    """Undo a merge or a sort that renumbered the rows, using a unique column that was retained."""
    shared_names = [name for name in table.columns if name in output and output[name].ndim == 1]
    for name in shared_names:
        before = table[name]
        after = output[name]
        may_be_key = before.dtype == after.dtype and before[:UNIQUENESS_SAMPLE_ROWS].is_unique
        if may_be_key and not before.equals(after) and after.is_unique and before.is_unique:
            indices = pd.Index(after).get_indexer(before)
            if (indices >= 0).all():
                reordered = output.iloc[indices].set_axis(table.index)
                other_names = [other for other in shared_names if other != name]
                match_count = _count_equal_columns(reordered, table, other_names)
                if match_count >= _count_equal_columns(output, table, other_names):
                    return reordered
    return output


def _count_equal_columns(output: pd.DataFrame, table: pd.DataFrame, names: list[str]) -> int:
    return sum(output[name].equals(table[name]) for name in names)


# A feature function that is rerun with new rows.
#
# A function may fit codes, scales or bins on its input. One new row then shifts the values of every
# other row away from those that the models were trained on. The stored rows show such a shift, and
# how to undo it.


class FunctionStep:
    """A user's function, whose output keeps its meaning when it is rerun with new rows."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def fit_transform(self, table: StepTable) -> StepTable:
        """Call the function."""
        return apply_function(self._function, table)

    def transform(self, table: StepTable, stored_count: int) -> StepTable:
        """Call the function on the `stored_count` fitted rows followed by new ones."""
        output = apply_function(self._function, table)
        if table.shape[0] == stored_count or not isinstance(output, pd.DataFrame):
            return output
        stored_table = take_rows(table, slice(stored_count))
        fitted: Any = apply_function(self._function, stored_table)
        inputs = [column for _, column in table.items()] if isinstance(table, pd.DataFrame) else []
        for name in fitted.columns.drop_duplicates(keep=False).intersection(output.columns):
            before, after = fitted[name], output[name]
            if before.equals(after[:stored_count]):
                continue
            if (restored := _restore_column(before, after, inputs)) is not None:
                output[name] = restored
            elif before.equals(pd.DataFrame(apply_function(self._function, stored_table))[name]):
                # Otherwise the function is random, and no value is more right than another.
                raise OofkitError(
                    f"The feature function {get_function_name(self._function)} gives the training "
                    f"rows other values of {name!r} once the new rows are added, so the saved "
                    "models do not apply. Compute it in a transformer's fit(), and train again."
                )
        return output


def _restore_column(
    before: pd.Series, after: pd.Series, inputs: list[pd.Series]
) -> pd.Series | None:
    """Return `after`, which starts with the rows of `before`, on their scale, or None."""
    old, new = _to_numbers(before), _to_numbers(after)
    if old is None or new is None:
        is_changed = (before.astype("str") != after[: len(before)].astype("str")) & before.notna()
    else:
        if (mapped := _invert_renumbering(old, new, inputs)) is not None:
            return _from_numbers(mapped, before)
        tolerances = MAX_RELATIVE_CHANGE * np.fmax(np.abs(old), np.nanstd(old))
        is_changed = ~np.isclose(new[: len(old)], old, 0, np.nan_to_num(tolerances), equal_nan=True)
    if is_changed.mean() <= MAX_CHANGED_FRACTION:
        return after
    for key in inputs:
        indices = _find_equal_rows(before, key)
        if indices is not None and key[: len(before)].nunique() <= len(before) / 2:
            return before.iloc[indices].set_axis(after.index).where(indices >= 0, after)
    return None


def _invert_renumbering(old: Array, new: Array, inputs: list[pd.Series]) -> Array | None:
    """Undo a change of codes, of a linear scale, or of the bins or ranks of one input column."""
    levels = np.unique(old[~np.isnan(old)])
    has_codes = len(levels) and levels[0] in (UNSEEN_CODE, 0, 1) and (np.diff(levels) == 1).all()
    for column in inputs:
        if column.dtype.kind in "iuf" and not (has_codes and column.nunique() <= len(levels) + 1):
            mapped = _interpolate_monotonic(old, new, column.to_numpy(float, na_value=np.nan))
            if mapped is not None:
                return mapped.round() if has_codes else mapped
    indices = _find_equal_rows(pd.Series(old), pd.Series(new))
    if has_codes and indices is not None:
        return np.where(indices < 0, UNSEEN_CODE, old[indices])
    return _invert_line(old, new)


def _invert_line(old: Array, new: Array) -> Array | None:
    is_known = np.isfinite(old + new[: len(old)])
    x, y = new[: len(old)][is_known], old[is_known]
    if len(np.unique(x)) < MIN_AFFINE_VALUES:
        return None
    line = np.polynomial.Polynomial.fit(x, y, 1)
    if np.abs(line(x) - y).max() > AFFINE_TOLERANCE * np.ptp(y):
        return None
    return np.r_[old, line(new[len(old) :])]  # A tree's threshold may depend on the last bit.


def _interpolate_monotonic(old: Array, new: Array, x: Array) -> Array | None:
    is_known = np.isfinite(old + x[: len(old)])
    order = np.flatnonzero(is_known)[x[: len(old)][is_known].argsort()]
    steps = np.diff(old[order])
    if not steps.any() or steps.min() < 0 < steps.max() or steps[np.diff(x[order]) == 0].any():
        return None
    if (mapped := _invert_line(old, new)) is not None:  # Unlike `interp`, it extrapolates.
        return mapped
    return np.where(np.isnan(x), new, np.interp(x, x[order], old[order]))


def _find_equal_rows(before: pd.Series, key: pd.Series) -> Array | None:
    """Return a stored row with each row's key or else -1, if the key determines `before`."""
    codes = pd.factorize(key, use_na_sentinel=False)[0]
    stored_codes, first_rows = np.unique(codes[: len(before)], return_index=True)
    indices = np.append(first_rows, -1)[pd.Index(stored_codes).get_indexer(codes)]
    return (
        indices
        if before.iloc[indices[: len(before)]].set_axis(before.index).equals(before)
        else None
    )


def _to_numbers(column: pd.Series) -> Array | None:
    """Return numbers, or the ranks of ordered categories such as bins, or else None."""
    if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered:
        return np.where(column.isna(), np.nan, column.cat.codes)
    return column.to_numpy(float, na_value=np.nan) if column.dtype.kind in "biuf" else None


def _from_numbers(values: Array, like: pd.Series) -> pd.Series:
    if isinstance(like.dtype, pd.CategoricalDtype):
        codes = np.nan_to_num(values, nan=-1).round().astype(int)
        return pd.Series(pd.Categorical.from_codes(codes, dtype=like.dtype))
    is_exact = like.dtype.kind == "f" or (values % 1 == 0).all()
    return pd.Series(values, dtype=like.dtype if is_exact and like.dtype.kind != "u" else float)
