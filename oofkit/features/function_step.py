"""A feature function that is rerun with new rows.

A function such as `LabelEncoder().fit_transform` numbers the categories in sorted order. One
unseen category would shift the codes on which the models were trained, so they are restored.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from oofkit.features.steps import StepTable, apply_function
from oofkit.hashing import digest_bytes
from oofkit.metrics import Array

UNSEEN_CODE = -1


@dataclass(frozen=True)
class _CodeColumn:
    first_rows: Array
    codes: Array
    digest: str


class FunctionStep:
    """A user's function, whose label codes stay the same when it is rerun with new rows."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._code_columns: dict[Hashable, _CodeColumn] = {}

    def fit_transform(self, table: StepTable) -> StepTable:
        """Call the function, and remember the columns that hold every integer from 0 or -1 up."""
        output = apply_function(self._function, table)
        self._row_count = table.shape[0]
        for name, series in _list_integer_columns(output):
            if series.min() in (UNSEEN_CODE, 0):
                first_codes = series.drop_duplicates()
                if len(first_codes) == int(series.max()) - int(series.min()) + 1:
                    self._code_columns[name] = _CodeColumn(
                        first_codes.index.to_numpy(),
                        first_codes.to_numpy(np.int64),
                        _digest_codes(series),
                    )
        return output

    def transform(self, table: StepTable) -> StepTable:
        """Call the function on the fitted rows followed by new ones. A new code becomes -1."""
        output = apply_function(self._function, table)
        for name, series in _list_integer_columns(output):
            if (column := self._code_columns.get(name)) is None:
                continue
            new_codes = pd.Index(series.iloc[column.first_rows])
            if new_codes.is_unique and (new_codes != column.codes).any():
                restored = np.append(column.codes, UNSEEN_CODE)[new_codes.get_indexer(series)]
                # Only a pure renumbering of the fitted rows is undone.
                if _digest_codes(restored[: self._row_count]) == column.digest:
                    output[name] = restored
        return output


def _list_integer_columns(table: StepTable) -> list[tuple[Hashable, pd.Series]]:
    if not (isinstance(table, pd.DataFrame) and table.columns.is_unique):
        return []
    return [
        (name, table[name])
        for name, dtype in table.dtypes.items()
        if isinstance(dtype, np.dtype) and dtype.kind == "i"
    ]


def _digest_codes(codes: pd.Series | Array) -> str:
    return digest_bytes(np.asarray(codes, np.int64).tobytes())
