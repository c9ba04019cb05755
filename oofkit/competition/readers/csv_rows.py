"""Parse the data rows of delimited text with Arrow, so that every row of the file is kept."""

import csv
import io
import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from oofkit.competition.readers.csv_annotations import Content, Row
from oofkit.competition.readers.csv_layout import (
    NUMBER_PATTERN,
    CsvLayout,
    read_record,
    split_literally,
)
from oofkit.competition.readers.parsers import (
    CSV_NULL_VALUES,
    MISSING_VALUE_MARKERS,
    NAN_SPELLINGS,
    match_pattern,
)
from oofkit.errors import OofkitError, format_list

MIN_OVERFLOWING_INTEGER = 2**63
INEXACT_SAMPLE_ROWS = 10_000
MIN_BLOCK_BYTES = 1 << 20
BLOCK_BYTES_PER_COLUMN = 1 << 12
# Arrow takes the block size as a 32-bit integer.
MAX_BLOCK_BYTES = 1 << 30
# The first cells tell words from numbers, which spares most text columns a second parse.
MAX_INSPECTED_CELLS = 100
# Without numeric columns to check, a few lines of a real value can resemble rows by chance.
MIN_UNCHECKED_LINES = 4


@dataclass
class CsvRowParser:
    """Parse rows with the given `layout`. `field_names` has "" for a field that is not read."""

    filename: str
    layout: CsvLayout
    field_names: Sequence[str]
    decimal: str
    has_hexadecimals: bool
    notes: list[str] = field(default_factory=list)
    mixed_missing_columns: list[str] = field(default_factory=list)

    def parse_rows(
        self, rows: pa.Buffer, string_columns: Collection[str], *, has_quotes: bool
    ) -> pa.Table:
        """Return the table in `rows`. Irregular text is repaired line by line, or refused."""
        try:
            table = self._parse_buffer(rows, string_columns, has_quotes=has_quotes)
            is_regular = not (_has_empty_rows(table) or (has_quotes and self._may_hide_rows(table)))
        except pa.ArrowInvalid:
            is_regular = False
        if not is_regular:
            rows = self._repair_rows(bytes(rows).decode())
            if not len(rows):
                return pa.table({})
            table = self._parse_buffer(rows, string_columns, has_quotes=True)
        if any(map(pa.types.is_binary, table.schema.types)):
            raise UnicodeError
        columns = dict(zip(table.column_names, table.columns, strict=True))
        reparse = partial(self._parse_buffer, rows, has_quotes=has_quotes or not is_regular)
        marker_counts = {n: _count_markers(columns[n]) for n in columns if n not in string_columns}
        if names := [name for name, count in marker_counts.items() if count]:
            retyped = reparse((), names=names, null_values=CSV_NULL_VALUES)
            columns |= {name: retyped[name] for name in names}
            self.mixed_missing_columns = [name for name in names if marker_counts[name] > 1]
        if names := [
            name
            for name, column in columns.items()
            if _is_inexact(column) or (self.has_hexadecimals and column.type == pa.int64())
        ]:
            strings = reparse(names, names=names)
            columns |= {
                name: strings[name]
                for name in names
                if _is_inexact(columns[name]) or match_pattern(strings[name], "0[xX]").any()
            }
        table = pa.table(columns)
        self._validate_single_header(table)
        return table

    def _parse_buffer(
        self,
        rows: pa.Buffer,
        string_columns: Collection[str],
        *,
        has_quotes: bool,
        names: Sequence[str] = (),
        null_values: Sequence[str] = (),
    ) -> pa.Table:
        """Parse the columns `names`, or all. By default, other markers than the usual are text."""
        all_names = [name or f"\0{index}" for index, name in enumerate(self.field_names)]
        block_bytes = max(MIN_BLOCK_BYTES, BLOCK_BYTES_PER_COLUMN * len(all_names))
        while True:
            try:
                return pyarrow.csv.read_csv(
                    rows,
                    pyarrow.csv.ReadOptions(column_names=all_names, block_size=block_bytes),
                    pyarrow.csv.ParseOptions(
                        delimiter=self.layout.delimiter, newlines_in_values=has_quotes
                    ),
                    pyarrow.csv.ConvertOptions(
                        column_types=dict.fromkeys(string_columns, pa.string()),
                        null_values=null_values or [self.layout.null_value, *NAN_SPELLINGS],
                        decimal_point=self.decimal,
                        include_columns=list(filter(None, names or self.field_names)),
                    ),
                )
            except pa.ArrowInvalid as error:
                # A row cannot span more than two blocks.
                if "straddl" not in str(error) or block_bytes == MAX_BLOCK_BYTES:
                    raise
                block_bytes = min(8 * block_bytes, MAX_BLOCK_BYTES)

    def _may_hide_rows(self, table: pa.Table) -> bool:
        """Return whether a multi-line value has enough delimiters to contain another row."""
        for column in table.columns:
            if column.type == pa.string():
                values = column.filter(pc.match_substring_regex(column, r"[\r\n]"))
                counts = pc.count_substring(values, self.layout.delimiter)
                if (pc.max(counts).as_py() or 0) >= max(len(self.field_names) - 1, 1):
                    return True
        return False

    def _repair_rows(self, text: str) -> pa.Buffer:
        """Drop empty rows and surplus delimiters, and escape the quotes that open no value."""
        output = io.StringIO()
        writer = csv.writer(output, delimiter=self.layout.delimiter)
        field_count = len(self.field_names)
        empty_row_count = 0
        for line_number, row in self._split_rows(io.StringIO(text, newline="").readlines()):
            if not "".join(row).strip() and (field_count > 1 or not row):
                empty_row_count += len(row) > 1
            elif self._has_expected_length(row):
                writer.writerow((row + [""] * field_count)[:field_count])
            else:
                raise OofkitError(
                    f"Line {line_number:,} of {self.filename} has {len(row)} fields, and the "
                    f"header has {self._min_field_count}. Check that the file is complete, and "
                    "that values with delimiters or quotes are quoted."
                )
        if empty_row_count:
            self.notes.append(f"Skipped {empty_row_count:,} empty rows of {self.filename}.")
        return pa.py_buffer(output.getvalue().encode())

    def _split_rows(self, lines: list[str]) -> Iterator[tuple[int, Row]]:
        delimiter = self.layout.delimiter
        stray_quote_lines = []
        index = 0
        while index < len(lines):
            row, line_count = read_record(lines, index, delimiter, strict=True)
            if row is None or self._contains_rows(row, lines[index : index + line_count]):
                literal_row = split_literally(lines[index], delimiter)
                if self._has_expected_length(literal_row):
                    row = literal_row
                    line_count = 1
                    stray_quote_lines.append(self.layout.first_line_number + index)
                else:
                    row, line_count = read_record(lines, index, delimiter, strict=False)
                    self._validate_quoted_span(lines, index, line_count)
            yield self.layout.first_line_number + index, row or []
            index += line_count
        if stray_quote_lines:
            self.notes.append(
                f"Read the unmatched quotes in {self.filename} as text, on line "
                f"{format_list(stray_quote_lines)}."
            )

    def _validate_quoted_span(self, lines: list[str], index: int, line_count: int) -> None:
        later_lines = lines[index + 1 : index + line_count]
        if any(map(self._resembles_row, later_lines)):
            raise OofkitError(
                f"Line {self.layout.first_line_number + index:,} of {self.filename} has an "
                "unmatched quote, which encloses the rows after it. Close or delete the quote."
            )

    def _contains_rows(self, row: Row, lines: list[str]) -> bool:
        """Return whether a well-formed multi-line record is rows between two stray quotes."""
        if len(lines) == 1:
            return False
        if not self._has_expected_length(row):
            return True
        is_checkable = bool(self.layout.numeric_indices) or len(lines) >= MIN_UNCHECKED_LINES
        resemblances = [self._resembles_row(line) for line in lines if line.strip()]
        return is_checkable and sum(resemblances) >= max(2, len(resemblances) / 2)

    def _resembles_row(self, line: str) -> bool:
        row = split_literally(line, self.layout.delimiter)
        if len(self.field_names) == 1 or not self._has_expected_length(row):
            return False
        cells = [row[index].strip() for index in self.layout.numeric_indices if index < len(row)]
        present_cells = [cell for cell in cells if cell.lower() not in MISSING_VALUE_MARKERS]
        return bool(present_cells or not cells) and all(
            map(NUMBER_PATTERN.fullmatch, present_cells)
        )

    @cached_property
    def _min_field_count(self) -> int:
        return max(index for index, name in enumerate(self.field_names) if name) + 1

    def _has_expected_length(self, row: Row) -> bool:
        surplus = "".join(row[len(self.field_names) :]).strip()
        return not surplus and len(row) >= self._min_field_count

    def _validate_single_header(self, table: pa.Table) -> None:
        for index in (0, -1):
            column = table.column(index)
            name = table.column_names[index]
            if column.type != pa.string() or not pc.any(pc.equal(column, name)).as_py():
                return
        raise OofkitError(f"{self.filename} repeats its header among the rows. Delete that line.")


def contains_hexadecimals(content: Content, start: int) -> bool:
    """Return whether a cell after `start` may begin with 0x, which Arrow reads as an integer."""
    for letter in (b"x", b"X"):
        # A search for one byte is many times faster than the pattern, and settles numeric files.
        offset = content.find(letter, start)
        if offset >= 0 and re.compile(rb"%b(?<=\W0.)" % letter).search(content, offset):
            return True
    return False


def _count_markers(column: pa.ChunkedArray) -> int:
    """Return the distinct missing-value markers of a column that they alone may have made text."""
    if column.type != pa.string():
        return 0
    values = set(column[:MAX_INSPECTED_CELLS].to_pylist()).difference(CSV_NULL_VALUES)
    if not all(re.match(r"(?i)[\d\s.,+-]|true|false|inf", value) for value in values):
        return 0
    return len(pc.unique(column.filter(pc.is_in(column, pa.array(CSV_NULL_VALUES)))))


def _has_empty_rows(table: pa.Table) -> bool:
    is_empty = pa.scalar(value=True)
    for column in table.columns:
        is_blank = pc.equal(column, "") if column.type == pa.string() else pc.is_null(column)
        is_empty = pc.and_(is_empty, is_blank)
        if not pc.any(is_empty).as_py():
            return False
    return True


def _is_inexact(column: pa.ChunkedArray) -> bool:
    """Return whether Arrow converted local times to UTC, or may have rounded long integers."""
    if pa.types.is_floating(column.type):
        return bool(
            MIN_OVERFLOWING_INTEGER
            <= (pc.max(column[:INEXACT_SAMPLE_ROWS]).as_py() or 0)
            < math.inf
        )
    return bool(pa.types.is_timestamp(column.type) and column.type.tz)
