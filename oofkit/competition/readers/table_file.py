"""Read one CSV, TSV, Parquet or xlsx file, or a DataFrame, as an Arrow table."""

import copy
import csv
import io
import re
import zipfile
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Self, override

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from oofkit.competition.readers.archives import (
    COMPRESSED_SUFFIXES,
    PARQUET_SUFFIXES,
    read_compressed_table,
    validate_size,
)
from oofkit.competition.readers.delimited import DelimitedText
from oofkit.errors import OofkitError, format_list, make_unknown_name_error

# A larger float is a measurement, such as 6.02e23: no integer type could hold it.
MAX_INTEGER_CELL = 2**64
# Only a formula of type "str" can have the empty string as its saved result.
_UNEVALUATED_FORMULA_PATTERN = re.compile(
    rb'<c (?![^>]*t="str")[^>]*><f\b[^>]*>(?:[^<]*</f>)?(?:<v ?/>|<v></v>)?</c>'
)

UNNAMED_COLUMN = "Unnamed: 0"
UNREADABLE_CELL = "unreadable"
MAX_FIELD_CHARACTERS = 2**30
MAX_REASON_CHARACTERS = 150

# Binary formats that would otherwise be refused as text in an unknown encoding.
_UNSUPPORTED_SUFFIXES = (".xls", ".ods", ".feather", ".arrow", ".pkl", ".npy", ".h5", ".db", ".zst")
_INDEX_HEADERS = ("", UNNAMED_COLUMN, "__index_level_0__")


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


def normalize_column(column: pa.ChunkedArray, *, as_string: bool) -> pa.ChunkedArray:
    """Reduce a typed column to the data types that the CSV parser produces.

    Arrow raises its error for a column that has no such form: structs, binary data, and lists,
    except those of labels with `as_string`.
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
    elif as_string and _is_label_list(column.type):
        lists = column.cast(pa.large_list(pa.string())).to_pylist()
        strings = [None if labels is None else repr(labels) for labels in lists]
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


def _is_label_list(data_type: pa.DataType) -> bool:
    is_list = pa.types.is_list(data_type) or pa.types.is_large_list(data_type)
    return bool(is_list and not pa.types.is_floating(data_type.value_type))


class TableFile:
    """A table in a file. The constructor reads the header, and `read` reads the rows.

    Parameters
    ----------
    path : Path
        A file with one of `TABLE_SUFFIXES`, which may be compressed or alone in an archive.
    decimal : {".", ","}, optional
        Decimal separator. By default, the first rows decide.
    encoding : str, optional
        Python codec of a text file. The default is UTF-8.

    Attributes
    ----------
    columns : list of str
        The named columns.
    unnamed_header : str or None
        Header text of a saved index or of R row names, or None if the file has neither.
    decimal : {".", ","} or None
        Decides numbers such as `1,234` where their own column does not. None if it is unknown.
    delimiter : str or None
        None unless the file is delimited text.
    is_padded : bool
        The file's style puts a space after each delimiter.
    nested_columns : set of str
        The columns of lists or structs, which have no usable values.
    notes : list of str
        Descriptions of what was skipped or repaired.
    """

    nested_columns: Collection[str] = ()
    delimiter: str | None = None
    is_padded = False
    _encoding: str | None = None
    _text: DelimitedText | None = None

    row_mask: np.ndarray | None = None
    """The rows that `read` returns, if not all."""

    def __init__(self, path: Path, decimal: str | None = None, encoding: str | None = None) -> None:
        self.path = path
        self.name = path.name
        self.notes: list[str] = []
        self._encoding = encoding
        self._source: Path | bytes = path
        suffix = path.suffix.lower()
        if suffix in _UNSUPPORTED_SUFFIXES:
            raise OofkitError(
                f"{self.name} must be a CSV, TSV, Parquet or xlsx file; got {suffix}. Convert it."
            )
        with self._translate_errors():
            validate_size(self.name, byte_count=path.stat().st_size)
            if suffix in COMPRESSED_SUFFIXES:
                self._source, suffix = read_compressed_table(path)
            if suffix in PARQUET_SUFFIXES:
                schema = self._read_typed_table(has_rows=False).schema
                self.nested_columns = {f.name for f in schema if pa.types.is_nested(f.type)}
                self._set_header(schema.names, decimal)
                return
            text, notes = self._convert_to_utf8(is_workbook=suffix == ".xlsx")
            self._text = DelimitedText(text, self.name)
        self.notes = self._text.notes
        self.notes[:0] = notes
        self.delimiter = None if suffix == ".xlsx" else self._text.delimiter
        self.is_padded = self._text.is_padded
        self._set_header(self._text.header, decimal)

    def with_unnamed_column(self) -> Self:
        """Return a copy whose `columns` start with the saved index, as `UNNAMED_COLUMN`."""
        if self.unnamed_header is None or UNNAMED_COLUMN in self.columns:
            return self
        file = copy.copy(self)
        file.columns = [UNNAMED_COLUMN, *self.columns]
        file._field_names = list(self._field_names)
        file._field_names[self._header.index(self.unnamed_header)] = UNNAMED_COLUMN
        return file

    def read(
        self, string_columns: Collection[str] = (), columns: Collection[str] | None = None
    ) -> pa.Table:
        """Return all rows of `columns`. The `string_columns` keep their exact text."""
        with self._translate_errors():
            if self._text:
                # The numeric cells of a workbook have decimal points, whatever `decimal` declares.
                decimal = (self.decimal or self._text.likely_decimal) if self.delimiter else "."
                table = self._text.read(self._field_names, set(string_columns), decimal)
            else:
                table = self._normalize_table(self._read_typed_table(), set(string_columns))
        if not len(table):
            raise OofkitError(f"{self.name} has a header and no rows. Save or download it again.")
        table = table.select(list(self.columns if columns is None else columns))
        return table if self.row_mask is None else table.filter(self.row_mask)

    def _set_header(self, header: list[str], decimal: str | None) -> None:
        validate_size(self.name, column_count=len(header))
        self._header = [name.strip() for name in header]
        self._field_names = ["" if name in _INDEX_HEADERS else name for name in self._header]
        self.columns = list(filter(None, self._field_names))
        index_headers = [self._header[0], *filter(None, self._header)] if header else []
        self.unnamed_header = next((name for name in index_headers if name in _INDEX_HEADERS), None)
        if not self.columns:
            raise OofkitError(f"{self.name} has no named column. Add a header row.")
        if duplicates := [name for name, count in Counter(self.columns).items() if count > 1]:
            raise OofkitError(
                f"{self.name} has two columns named {format_list(duplicates)}. Rename one."
            )
        self.has_declared_decimal = decimal is not None
        self.decimal = decimal or (self._text.decimal if self._text else ".")

    def _convert_to_utf8(self, *, is_workbook: bool) -> tuple[Path | bytes, list[str]]:
        """Return delimited text, or the file if it needs no conversion, and notes."""
        source = self._source
        # An empty file cannot be mapped.
        if isinstance(source, Path) and (
            is_workbook or self._encoding or not source.stat().st_size
        ):
            source = source.read_bytes()
        if isinstance(source, Path) or not (is_workbook or self._encoding):
            return source, []
        if is_workbook:
            return convert_workbook(io.BytesIO(source), self.name)
        try:
            return source.decode(str(self._encoding)).encode(), []
        except LookupError:
            raise OofkitError(
                f'encoding must name a Python codec, such as "cp1252"; got {self._encoding!r}.'
            ) from None

    def _normalize_table(self, table: pa.Table, string_columns: Collection[str]) -> pa.Table:
        columns = {}
        for name, column in zip(self._field_names, table.columns, strict=True):
            try:
                columns[name] = normalize_column(column, as_string=name in string_columns)
            except pa.ArrowInvalid, pa.ArrowNotImplementedError:
                problem = (
                    f"Column {name} of {self.name} has the type {column.type}, which is neither "
                    "a number, a date nor text"
                )
                if name in string_columns:
                    raise OofkitError(f"{problem}. Save it as one of those.") from None
                # A constant keeps the name valid in settings such as `drop`, and affects no model.
                columns[name] = pa.repeat(UNREADABLE_CELL, len(column))
                if name and (note := f"{problem}, so its values are not used.") not in self.notes:
                    self.notes.append(note)
        return pa.table(columns)

    def _read_typed_table(self, *, has_rows: bool = True) -> pa.Table:
        """Return a Parquet file's table, or only its columns, with any named pandas index."""
        import pyarrow.parquet

        source = self._source if isinstance(self._source, Path) else pa.BufferReader(self._source)
        # In nanoseconds, the INT96 timestamps of Spark and Hive overflow outside 1677 to 2262.
        with pyarrow.parquet.ParquetFile(source, coerce_int96_timestamp_unit="us") as file:
            schema = file.schema_arrow
            row_count = file.metadata.num_rows
            validate_size(self.name, row_count=row_count)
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

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert parser errors to `OofkitError`, and lift the csv module's field size limit."""
        from python_calamine import CalamineError

        previous_limit = csv.field_size_limit(MAX_FIELD_CHARACTERS)
        try:
            yield
        except UnicodeError:
            raise OofkitError(
                f"{self.name} is not {self._encoding or 'UTF-8'} text. Save it as CSV UTF-8, or "
                'set its encoding, such as encoding = "cp1252", in competition.toml.'
            ) from None
        except PermissionError:
            raise OofkitError(f"Cannot read {self.path}. Check its permissions.") from None
        except MemoryError:  # Arrow's is also an `ArrowException`, and is no fault of the file.
            raise
        except (pa.ArrowException, OSError, zipfile.BadZipFile, CalamineError, csv.Error) as error:
            reason = str(error).partition("\n")[0][:MAX_REASON_CHARACTERS]
            raise OofkitError(
                f"Cannot read {self.name}: {reason}. Save or download it again."
            ) from None
        finally:
            csv.field_size_limit(previous_limit)


class FrameTable(TableFile):
    """A DataFrame with the interface of a file. A named index counts as columns."""

    def __init__(self, frame: pd.DataFrame, name: str = "the DataFrame") -> None:
        self.name = name
        self.notes = []
        index_names = [level for level in frame.index.names if level not in (None, *frame.columns)]
        self._frame = frame.reset_index(index_names) if index_names else frame
        self._set_header(list(map(str, self._frame.columns)), None)

    @override
    def _read_typed_table(self, *, has_rows: bool = True) -> pa.Table:
        arrays = []
        for _, series in self._frame.items():
            if series.dtype.name.startswith("period"):
                series = series.dt.start_time
            try:
                arrays.append(pa.array(series, from_pandas=True))
            except pa.ArrowException, OverflowError:  # An object column mixes types.
                arrays.append(pa.array(series.astype("str")))
        return pa.table(arrays, self._header)


def normalize_name(name: str) -> str:
    """Return `name` without case, spaces, underscores and hyphens."""
    return re.sub(r"[\s_-]+", "", name.casefold())


def split_words(name: str) -> list[str]:
    """Return the lower-case words, numbers and comparison signs of a name or a label."""
    separated = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[^\W\d])(?=\d)", " ", name)
    return re.findall(r"[<>]=?|-?\d+(?:\.\d+)?|[^\W\d_]+", separated.casefold())


def resolve_column_name(name: str, columns: Collection[str]) -> str | None:
    """Return the one of `columns` that equals `name`, exactly or normalized, or else None."""
    if name in columns:
        return name
    normalized_name = normalize_name(name)
    matches = [column for column in columns if normalize_name(column) == normalized_name]
    return matches[0] if len(matches) == 1 else None


def require_column(name: str, columns: Collection[str], description: str) -> str:
    """Return the one of `columns` that `name` refers to, or raise an error that lists them."""
    if resolved_name := resolve_column_name(name, columns):
        return resolved_name
    raise make_unknown_name_error(description, name, columns)


@dataclass(frozen=True)
class SourceTable:
    """A file's rows. `column_names` maps each shared name to the file's spelling, or to None."""

    file: TableFile
    table: pa.Table
    column_names: Mapping[str, str | None]

    def get_column(self, name: str) -> pa.ChunkedArray:
        """Return the column with the shared `name`, or nulls if the file lacks it."""
        file_column = self.column_names[name]
        if file_column is None:
            return pa.chunked_array([pa.nulls(len(self.table))])
        return self.table[file_column]


def read_source_table(
    file: TableFile, columns: Sequence[str], string_columns: Collection[str] = ()
) -> SourceTable:
    """Read `file` and resolve `columns` in it. `string_columns` keep their exact text."""
    names = resolve_column_names([*columns, *string_columns], file)
    return SourceTable(file, file.read([names[name] or name for name in string_columns]), names)


def resolve_column_names(names: Sequence[str], file: TableFile) -> dict[str, str | None]:
    """Return the file's spelling of each of `names`, or None if it lacks that column."""
    file_columns = set(file.columns)
    return {name: resolve_column_name(name, file_columns) for name in names}
