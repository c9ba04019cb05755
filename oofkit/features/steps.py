"""Running the user's feature functions and transformers."""

import copy
from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import scipy

from oofkit.errors import OofkitError, format_list, wrap_user_errors
from oofkit.features.matrix import SparseMatrix
from oofkit.metrics import Array

type StepTable = pd.DataFrame | SparseMatrix
"""The input or the output of a feature step."""

UNIQUENESS_SAMPLE_ROWS = 1000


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

    def __init__(self, transformer: Any, hidden_column: Hashable | None, panel: object) -> None:
        self._transformer = set_random_state(clone_estimator(transformer), 0)
        if hasattr(transformer, "set_panel"):
            self._transformer.set_panel(panel)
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
