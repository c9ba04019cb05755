"""Left-join side tables on their declared keys, without changing the row count."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa

from oofkit.competition.files import get_file_column
from oofkit.competition.readers import (
    ColumnType,
    FrameTable,
    SourceTable,
    TableFile,
    build_typed_frame,
    read_source_table,
    require_column,
    resolve_column_name,
    strip_compression,
)
from oofkit.competition.readers.column_types import ColumnCells, infer_string_type
from oofkit.competition.readers.typed_frame import concatenate_columns, to_frame
from oofkit.errors import OofkitError, format_list

ROW_COUNT_COLUMN = "rows"


@dataclass(frozen=True, eq=False)
class SideTable:
    """A loaded side table, which can be joined to any rows that have its key columns.

    Attributes
    ----------
    source : SourceTable
        The file's rows, with the keys as strings under the main table's names.
    values : DataFrame
        The typed columns other than the keys, one row per row of the file.
    output_names : dict of str to str
        The joined table's name for each column that is added.
    """

    source: SourceTable
    key_names: list[str]
    date_order: str | None
    values: pd.DataFrame
    output_names: dict[str, str]
    column_types: dict[str, ColumnType]

    def replace_rows(self, file: TableFile) -> Self:
        """Return the same join of another version of the file, read with the fitted types."""
        key_columns = {name: get_file_column(file, name) for name in self.key_names}
        value_names = list(self.column_types)
        for name in value_names:
            get_file_column(file, name)
        source = read_source_table(file, value_names, list(key_columns.values()))
        typed = build_typed_frame([source], value_names, self.date_order, self.column_types)
        values = typed.frame.reindex(range(len(source.table)))
        return replace(self, source=replace(source, column_names=key_columns), values=values)

    def join(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return `table` with the side table's columns. An unmatched row gets missing values."""
        matches = self._match_rows(table)
        return _append_columns(table, matches.columns, self.output_names)

    def _match_rows(self, table: pd.DataFrame) -> _Matches:
        codes = self._encode_keys(table)
        side_codes = codes[len(table) :]
        values = self.values.set_axis(side_codes)[side_codes >= 0]
        if not values.index.is_unique:
            values = _aggregate_rows(values)
        indices = values.index.get_indexer(codes[: len(table)])
        arrow_indices = pa.array(indices, mask=indices < 0)
        columns = {
            str(name): concatenate_columns([pa.table({"": series})[0].take(arrow_indices)])
            for name, series in values.items()
        }
        return _Matches(to_frame(columns), int((indices < 0).sum()))

    def _encode_keys(self, table: pd.DataFrame) -> np.ndarray:
        """Return a code per key for the rows of `table` and then of the file; -1 if incomplete."""
        sources = [
            read_source_table(FrameTable(table[self.key_names]), self.key_names),
            self.source,
        ]
        string_types = {
            name: infer_string_type(
                [ColumnCells(name, s.file, s.get_column(name)) for s in sources]
            )
            for name in self.key_names
            if sources[0].get_column(name).type == pa.string()
        }
        keys = build_typed_frame(sources, self.key_names, self.date_order, string_types).frame
        return np.asarray(keys.groupby(self.key_names, sort=False).ngroup().fillna(-1), np.int64)


@dataclass(frozen=True)
class _Matches:
    columns: pd.DataFrame
    unmatched_count: int


@dataclass(frozen=True)
class JoinedFrame:
    """A joined table, notes for the run summary, and the side table for joining new rows."""

    frame: pd.DataFrame
    notes: list[str]
    side_table: SideTable


def join_side_table(
    table: pd.DataFrame,
    file: TableFile,
    key_names: Sequence[str],
    excluded_columns: Collection[str],
    date_order: str | None = None,
) -> JoinedFrame:
    """Add a side table's columns to `table`.

    Several rows per key give their row count, the means of their numeric columns, and the other
    columns that are constant within each key.

    Parameters
    ----------
    table : DataFrame of shape (rows, columns)
        The competition's typed rows.
    file : TableFile
        The side table.
    key_names : sequence of str
        Columns that both tables have.
    excluded_columns : collection of str
        Columns that must not be joined, such as the targets.
    date_order : {"day-first", "month-first"}, optional
        Order for dates whose values show none.

    Returns
    -------
    JoinedFrame
        Its frame has the rows of `table`, in the same order.
    """
    if not key_names:
        raise OofkitError(f"The join of {file.name} needs at least one column in `on`; got [].")
    file_key_by_name = {
        require_column(name, table.columns, f"column to join {file.name} on"): get_file_column(
            file, name
        )
        for name in key_names
    }
    file_keys = list(file_key_by_name.values())
    value_names = [
        name
        for name in file.columns
        if name not in file_keys and not resolve_column_name(name, excluded_columns)
    ]
    source = read_source_table(file, value_names, file_keys)
    typed = build_typed_frame([source], value_names, date_order)
    side_table = SideTable(
        source=replace(source, column_names=file_key_by_name),
        key_names=list(file_key_by_name),
        date_order=date_order,
        values=typed.frame.reindex(range(len(source.table))),
        output_names={},
        column_types=typed.column_types,
    )
    matches = side_table._match_rows(table)
    if matches.unmatched_count == len(table):
        raise OofkitError(
            f"No row of {file.name} matches on {format_list(file_key_by_name)}. "
            "Check those columns."
        )
    output_names = {
        name: f"{name} ({strip_compression(file.path).stem})" if name in table else name
        for name, series in matches.columns.items()
        if name not in table or not series.equals(table[name].reset_index(drop=True))
    }
    notes = list(typed.notes)
    if matches.unmatched_count:
        notes.append(f"{matches.unmatched_count:,} rows have no match in {file.name}.")
    if omitted_names := [name for name in value_names if name not in matches.columns]:
        notes.append(
            f"Not joined from {file.name}, since a key has several values that are not numbers: "
            f"{format_list(omitted_names)}."
        )
    frame = _append_columns(table, matches.columns, output_names)
    return JoinedFrame(frame, notes, replace(side_table, output_names=output_names))


def _aggregate_rows(values: pd.DataFrame) -> pd.DataFrame:
    groups = values.groupby(level=0)
    means = groups.mean(numeric_only=True)
    constant_names = [
        name for name in values if name not in means and groups[name].nunique().max() <= 1
    ]
    count_name = ROW_COUNT_COLUMN if ROW_COUNT_COLUMN not in values else f"{ROW_COUNT_COLUMN} count"
    constants = {name: groups[name].first() for name in constant_names}
    return means.assign(**constants, **{count_name: groups.size()})


def _append_columns(
    table: pd.DataFrame, columns: pd.DataFrame, output_names: dict[str, str]
) -> pd.DataFrame:
    added = columns.reindex(index=range(len(table)), columns=list(output_names))
    return pd.concat([table, added.rename(columns=output_names).set_axis(table.index)], axis=1)
