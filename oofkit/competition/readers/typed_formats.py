"""Convert xlsx and Parquet, which store typed cells, to what the CSV reader produces."""

import csv
import io
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oofkit.competition.readers.limits import validate_size
from oofkit.errors import OofkitError


def convert_workbook(path: Path) -> tuple[bytes, list[str]]:
    """Return the largest visible sheet as CSV, and a note if there are others."""
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    with zipfile.ZipFile(path) as archive:
        validate_size(path.name, byte_count=sum(info.file_size for info in archive.infolist()))
    with CalamineWorkbook.from_path(path) as workbook:
        sheets = [
            workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)
            for metadata in workbook.sheets_metadata
            if metadata.visible == SheetVisibleEnum.Visible
        ]
    if not sheets:
        raise OofkitError(f"{path.name} has no visible sheet. Unhide the one with the table.")
    sheet = max(sheets, key=lambda sheet: sheet.height * sheet.width)
    notes = []
    if sum(other.height > 0 for other in sheets) > 1:
        notes.append(f"Read {sheet.name!r}, the largest visible sheet of {path.name}.")
    text = io.StringIO()
    csv.writer(text).writerows(
        [int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in row]
        for row in sheet.to_python()
    )
    return text.getvalue().encode(), notes


def read_parquet(path: Path, *, has_rows: bool) -> pa.Table:
    """Return the file's table, or only its columns, with any named pandas index."""
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        schema = file.schema_arrow
        row_count = file.metadata.num_rows
        validate_size(path.name, row_count=row_count)
        table = file.read() if has_rows else pa.Table.from_batches([], schema)
    # pandas stores an evenly spaced index as metadata, and not as a column.
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and index["name"] not in (None, *schema.names):
            ids = range(index["start"], index["stop"], index["step"])
            if len(ids) == row_count:
                values = ids.start + ids.step * np.arange(len(table))
                table = table.add_column(0, str(index["name"]), [values])
    return table


def normalize_column(column: pa.ChunkedArray, location: str, *, as_string: bool) -> pa.ChunkedArray:
    """Reduce a typed column to the data types that the CSV parser produces."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_nested(column.type):
        raise OofkitError(
            f"{location} has the nested type {column.type}. Give each value its own column."
        )
    if pa.types.is_duration(column.type):
        column = pc.divide(column, pa.scalar(1, pa.duration("s")))
    elif column.type == pa.uuid():
        strings = [value and str(value) for value in column.to_pylist()]
        column = pa.chunked_array([strings], pa.string())
    if not as_string:
        if pa.types.is_timestamp(column.type) and column.type.tz:
            return pc.local_timestamp(column)
        is_string = column.type in (pa.large_string(), pa.string_view())
        return column.cast(pa.string()) if is_string else column
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
    elif pa.types.is_boolean(column.type):
        column = pc.if_else(column, "True", "False")
    elif pa.types.is_timestamp(column.type):
        column = pa.chunked_array([pa.array(column.to_pandas().astype("str"))])
    return column.cast(pa.string())
