"""A feature function that is rerun with new rows.

A function may fit codes, scales or bins on its input. One new row then shifts the values of every
other row away from those that the models were trained on. The stored rows show such a shift, and
how to undo it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from oofkit.errors import OofkitError
from oofkit.features.steps import StepTable, apply_function, get_function_name, take_rows
from oofkit.metrics import Array

UNSEEN_CODE = -1
AFFINE_TOLERANCE = 1e-6
MIN_AFFINE_VALUES = 3  # A line passes through any two.
# An aggregate, such as a count, may include the new rows while most stored values hardly move.
MAX_RELATIVE_CHANGE = 0.1
MAX_CHANGED_FRACTION = 0.1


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
