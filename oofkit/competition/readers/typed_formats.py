"""Convert xlsx and Parquet, which store typed cells, to what the CSV reader produces."""

import csv
import io
import re
import zipfile
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from oofkit.competition.readers.limits import validate_size
from oofkit.errors import OofkitError, format_list

# A larger float is a measurement, such as 6.02e23: no integer type could hold it.
MAX_INTEGER_CELL = 2**64
# Only a formula of type "str" can have the empty string as its saved result.
_UNEVALUATED_FORMULA_PATTERN = re.compile(
    rb'<c (?![^>]*t="str")[^>]*><f\b[^>]*>(?:[^<]*</f>)?(?:<v ?/>|<v></v>)?</c>'
)


def convert_workbook(file: io.BytesIO, filename: str) -> tuple[bytes, list[str]]:
    """Return the visible sheet with the most filled cells as CSV, and notes on what it omits."""
    from python_calamine import CalamineWorkbook, CellError, SheetVisibleEnum

    with zipfile.ZipFile(file) as archive:
        validate_size(filename, byte_count=sum(info.file_size for info in archive.infolist()))
        formula_count = sum(
            len(_UNEVALUATED_FORMULA_PATTERN.findall(archive.read(name)))
            for name in archive.namelist()
            if name.startswith("xl/worksheets/")
        )
    file.seek(0)
    with CalamineWorkbook.from_filelike(file) as workbook:
        sheets = {
            metadata.name: workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)
            for metadata in workbook.sheets_metadata
            if metadata.visible == SheetVisibleEnum.Visible
        }
    if not sheets:
        raise OofkitError(f"{filename} has no visible sheet. Unhide the one with the table.")
    name, *other_names = [name for name in sheets if sheets[name].height] or sheets
    notes = []
    if other_names:
        name = max(sheets, key=lambda name: _count_filled_cells(sheets[name]))
        notes.append(f"Read {name!r}, the largest visible sheet of {filename}.")
    rows = sheets[name].to_python(preserve_errors=True)
    if errors := [cell.value for row in rows for cell in row if isinstance(cell, CellError)]:
        notes.append(
            f"Treated {len(errors):,} cells as missing in {filename}, which hold the errors "
            f"{format_list(dict.fromkeys(errors))}."
        )
    if formula_count:
        notes.append(
            f"Treated {formula_count:,} formulas as missing in {filename}, which has no results "
            "for them. Open and save it in a spreadsheet program to compute them."
        )
    text = io.StringIO()
    csv.writer(text).writerows(
        ["" if isinstance(cell, CellError) else _convert_cell(cell) for cell in row] for row in rows
    )
    return text.getvalue().encode(), notes


def _count_filled_cells(sheet: Any) -> int:
    return sum(len(row) - row.count("") for row in sheet.iter_rows())


def _convert_cell(cell: object) -> object:
    value = cell.total_seconds() if isinstance(cell, timedelta) else cell
    if isinstance(value, float) and value.is_integer() and abs(value) < MAX_INTEGER_CELL:
        return int(value)
    return value


def read_parquet(source: Path | pa.NativeFile, filename: str, *, has_rows: bool) -> pa.Table:
    """Return the file's table, or only its columns, with any named pandas index."""
    import pyarrow.parquet

    # In nanoseconds, the INT96 timestamps of Spark and Hive overflow outside 1677 to 2262.
    with pyarrow.parquet.ParquetFile(source, coerce_int96_timestamp_unit="us") as file:
        schema = file.schema_arrow
        row_count = file.metadata.num_rows
        validate_size(filename, row_count=row_count)
        table = file.read() if has_rows else pa.Table.from_batches([], schema)
    pandas_metadata = schema.pandas_metadata or {}
    # pandas stores a period as its ordinal.
    for column in pandas_metadata.get("columns", ()):
        index = schema.get_field_index(column.get("field_name") or "")
        if index >= 0 and column["numpy_type"].startswith("period["):
            ordinals = table[index].cast(pa.int64()).fill_null(pd.NaT.value).to_numpy()
            periods = pd.arrays.PeriodArray(ordinals, pd.PeriodDtype(column["numpy_type"]))
            table = table.set_column(index, schema.names[index], pa.array(periods.start_time))
    # pandas stores an evenly spaced index as metadata, and not as a column.
    for index in pandas_metadata.get("index_columns", ()):
        if isinstance(index, dict) and index["name"] not in (None, *schema.names):
            ids = range(index["start"], index["stop"], index["step"])
            if len(ids) == row_count:
                values = ids.start + ids.step * np.arange(len(table))
                table = table.add_column(0, str(index["name"]), [values])
    return table


def normalize_column(column: pa.ChunkedArray, *, as_string: bool) -> pa.ChunkedArray:
    """Reduce a typed column to the data types that the CSV parser produces.

    Arrow raises its error for a column that has no such form: lists, structs or binary data.
    """
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_duration(column.type):
        column = pc.divide(column, pa.scalar(1, pa.duration("s")))
    elif pa.types.is_float16(column.type):
        column = column.cast(pa.float32())
    elif column.type == pa.uuid():
        strings = [value and str(value) for value in column.to_pylist()]
        column = pa.chunked_array([strings], pa.string())
    if not as_string:
        if pa.types.is_timestamp(column.type) and column.type.tz:
            return pc.local_timestamp(column)
        checks = (pa.types.is_primitive, pa.types.is_decimal, pa.types.is_null)
        if any(check(column.type) for check in checks):
            return column
    elif pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
    elif pa.types.is_boolean(column.type):
        column = pc.if_else(column, "True", "False")
    elif pa.types.is_timestamp(column.type):
        column = pa.chunked_array([pa.array(column.to_pandas().astype("str"))])
    return column.cast(pa.string())
