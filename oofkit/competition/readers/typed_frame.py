"""Concatenate several files' rows into one DataFrame, with one type per column."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from oofkit.competition.readers import parsers
from oofkit.competition.readers.column_types import (
    ColumnCells,
    ColumnType,
    DateType,
    MarkedType,
    NumberType,
    StringType,
    infer_column_type,
    infer_markers,
    infer_native_type,
    is_date,
    is_numeric,
)
from oofkit.competition.readers.table_file import SourceTable
from oofkit.errors import format_list

MAX_EXACT_FLOAT_INTEGER = 2**53
MAX_INT64 = 2**63 - 1
MARKER_COLUMN_SUFFIX = " (missing as)"


@dataclass(frozen=True)
class TypedFrame:
    """Typed rows, notes on what was skipped or reinterpreted, and the reusable column types."""

    frame: pd.DataFrame
    notes: list[str]
    column_types: dict[str, ColumnType]
    column_notes: dict[str, list[str]]


def build_typed_frame(
    source_tables: Sequence[SourceTable],
    columns: Sequence[str],
    date_order: str | None = None,
    column_types: Mapping[str, ColumnType] | None = None,
) -> TypedFrame:
    """Concatenate the rows of `source_tables`, and give each column one type.

    Parameters
    ----------
    source_tables : sequence of SourceTable
        The files' rows: those of train, of test, and then of any others.
    columns : sequence of str
        Shared column names. A column that a file lacks has missing values in its rows.
    date_order : {"day-first", "month-first"}, optional
        Order for dates whose values show none.
    column_types : mapping of str to ColumnType, optional
        Types to apply, such as an earlier result's. The other columns' types are inferred.

    Returns
    -------
    TypedFrame
        Its frame has `columns`, and then one more for each of those that has a `MarkedType`.
    """
    fixed_types = column_types or {}
    native_cells = {
        name: [ColumnCells(name, source.file, source.get_column(name)) for source in source_tables]
        for name in columns
    }
    known_types = {
        name: fixed_types.get(name) or infer_native_type(native_cells[name]) for name in columns
    }
    train = source_tables[0]
    text_cells = {name: list(cells) for name, cells in native_cells.items()}
    for index, source in enumerate(source_tables):
        names = [
            name
            for name in columns
            if _requires_text(native_cells[name], index, known_types[name])
            or train.column_names[name] in train.file.mixed_missing_columns
        ]
        for name, column in _read_strings(source, names).items():
            text_cells[name][index] = ColumnCells(name, source.file, column)
    marker_columns = {}

    def convert_column(name: str) -> tuple[ColumnType, pa.ChunkedArray, list[str]]:
        all_cells = text_cells.pop(name)
        column_type = known_types[name] or _infer_type(all_cells, date_order)
        conversions = [
            column_type.convert_cells(native if column_type.accepts_native(native) else cells)
            for native, cells in zip(native_cells.pop(name), all_cells, strict=True)
        ]
        column = concatenate_columns([converted for converted, _ in conversions])
        notes = [note for _, file_notes in conversions for note in file_notes]
        if known_types[name] is None:
            notes += _describe_inference(column_type, _drop_absent(all_cells), column)
        is_inferred = name not in fixed_types and not isinstance(column_type, StringType)
        if is_inferred and (markers := infer_markers(all_cells[0], conversions[0][0])):
            column_type = MarkedType(column_type, markers)
            notes.append(
                f"Column {name} has several kinds of missing value. Added the column "
                f"{name + MARKER_COLUMN_SUFFIX!r}, which keeps {format_list(map(repr, markers))}."
            )
        if isinstance(column_type, MarkedType):
            marker_columns[name] = concatenate_columns(
                [*map(column_type.extract_markers, all_cells)]
            )
        return column_type, column, notes

    with ThreadPoolExecutor(pa.cpu_count()) as executor:
        results = dict(zip(columns, executor.map(convert_column, columns), strict=True))
    notes = [note for source in source_tables for note in source.file.notes]
    notes += [note for _, _, column_notes in results.values() for note in column_notes]
    typed_columns = {name: column for name, (_, column, _) in results.items()}
    for name in filter(marker_columns.__contains__, columns):
        typed_columns.setdefault(name + MARKER_COLUMN_SUFFIX, marker_columns[name])
    types = {name: result[0] for name, result in results.items()}
    column_notes_by_name = {name: result[2] for name, result in results.items() if result[2]}
    return TypedFrame(to_frame(typed_columns), notes, types, column_notes_by_name)


def _drop_absent(columns: Sequence[ColumnCells]) -> list[ColumnCells]:
    return [cells for cells in columns if cells.column.type != pa.null()]


def _infer_type(columns: Sequence[ColumnCells], date_order: str | None) -> ColumnType:
    """Infer a type. The original table can add a unit, but cannot decide on strings."""
    column_type = infer_column_type(_drop_absent(columns), date_order)
    train_and_test = _drop_absent(columns[:2])
    if isinstance(column_type, StringType) and train_and_test and columns[2:]:
        return infer_column_type(train_and_test, date_order)
    return column_type


def concatenate_columns(columns: Sequence[pa.ChunkedArray]) -> pa.ChunkedArray:
    """Concatenate columns of one `ColumnType`, in a data type that holds every value."""
    data_type = columns[0].type
    if is_numeric(data_type) or pa.types.is_boolean(data_type):
        data_type = _choose_numeric_type(columns)
    chunks = [chunk for column in columns for chunk in column.cast(data_type, safe=False).chunks]
    return pa.chunked_array(chunks, data_type)


def to_frame(columns: Mapping[str, pa.ChunkedArray]) -> pd.DataFrame:
    """Convert to pandas. An integer column with nulls gets a nullable dtype, to stay exact."""
    frame = pa.table(dict(columns)).to_pandas(split_blocks=True)
    nullable_dtypes = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}
    for name, column in columns.items():
        if column.null_count and column.type in nullable_dtypes:
            frame[name] = column.to_pandas(types_mapper=nullable_dtypes.get)
    return frame


def _choose_numeric_type(columns: Sequence[pa.ChunkedArray]) -> pa.DataType:
    has_nulls = any(column.null_count for column in columns)
    filled_columns = [column for column in columns if column.null_count < len(column)]
    data_types = {column.type for column in filled_columns}
    if data_types == {pa.bool_()} and not has_nulls:
        return pa.bool_()
    if not (data_types and all(map(pa.types.is_integer, data_types))):
        return pa.float64()
    if not has_nulls and pa.uint64() not in data_types:
        return pa.int64()
    bounds = [bound for column in filled_columns for bound in pc.min_max(column).as_py().values()]
    if has_nulls and max(map(abs, bounds)) <= MAX_EXACT_FLOAT_INTEGER:
        return pa.float64()
    if max(bounds) <= MAX_INT64:
        return pa.int64()
    return pa.uint64() if min(bounds) >= 0 else pa.float64()


def _requires_text(
    columns: Sequence[ColumnCells], index: int, column_type: ColumnType | None
) -> bool:
    cells = columns[index]
    if cells.column.type == pa.string():
        return False
    if column_type is None:
        return not all(is_numeric(other.column.type) for other in columns)
    return not column_type.accepts_native(cells)


def _read_strings(source: SourceTable, names: Sequence[str]) -> dict[str, pa.ChunkedArray]:
    file_names = {name: file_name for name in names if (file_name := source.column_names[name])}
    if not file_names:
        return {}
    table = source.file.read(set(file_names.values()))
    return {name: table[file_name] for name, file_name in file_names.items()}


def _describe_inference(
    column_type: ColumnType, columns: Sequence[ColumnCells], converted: pa.ChunkedArray
) -> list[str]:
    """Return notes on the interpretations that a user may want to check."""
    name = columns[0].name if columns else ""
    if isinstance(column_type, NumberType) and len(column_type.factor_by_unit) > 1:
        unit = next(iter(column_type.factor_by_unit))
        scale = f"in the unit {unit!r}" if unit else "with suffixes such as k and M multiplied out"
        return [f"Read column {name} as numbers {scale}."]
    if isinstance(column_type, DateType):
        for cells in columns:
            if not is_date(cells.column.type) and len(
                cells.date_fields.get_abbreviated_years(column_type.get_order(cells))
            ):
                first, last = pc.min_max(converted).as_py().values()
                return [
                    f"Column {name} has two-digit years, whose century is ambiguous. Read them as "
                    f"{first:%Y-%m-%d} to {last:%Y-%m-%d}; write four-digit years to change that."
                ]
    if isinstance(column_type, StringType) and len(columns) > 1:
        masks = [parsers.match_pattern(cells.sample, r"^[\d.,-]+$") for cells in columns[:2]]
        if all(map(len, masks)) and masks[0].all() and not masks[1].any():
            return [
                f"Column {name} holds numbers in {columns[0].file.name} and strings such as "
                f"{columns[1].sample[0].as_py()!r} in {columns[1].file.name}, so no value matches."
            ]
    return []
