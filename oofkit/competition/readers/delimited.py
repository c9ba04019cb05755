"""Delimited text: find its table, and parse the rows with Arrow so that every one is kept."""

import codecs
import csv
import io
import math
import mmap
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import zip_longest

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from oofkit.competition.readers.archives import validate_size
from oofkit.competition.readers.parsers import (
    CSV_NULL_VALUES,
    MISSING_VALUE_MARKERS,
    NAN_SPELLINGS,
    match_pattern,
)
from oofkit.errors import OofkitError, format_list

type Content = bytes | mmap.mmap
type Row = list[str]

TAIL_BYTES = 1 << 20  # The layout is read from the ends of a file, whatever its size.
_SUMMARY_PATTERN = re.compile(r"((grand |sub)?totals?|sum|average|mean):?", re.IGNORECASE)

HEAD_BYTES = 1 << 20
# Holds the header and one row of a table with far more columns than the limit.
MAX_HEAD_BYTES = 1 << 26
HEAD_ROWS = 120
MAX_FOOTER_ROWS = 4  # Totals and a source line. A longer run of irregular rows is data.
# Words in a column mark a row as no data only if the column clearly holds numbers.
MIN_NUMERIC_CELLS = 4
MIN_NUMERIC_FRACTION = 0.95
MIN_HEADER_FILL_FRACTION = 0.75  # A title fills a few cells, and a header nearly all.
MAX_NARROW_COLUMNS = 3  # A title with commas can be as wide as such a table.
MIN_SPACE_DELIMITED_COLUMNS = 3  # One column of names, such as `Ann Lee`, also splits in two.
MAX_QUOTED_CHARACTERS = 60
NUMBER_PATTERN = re.compile(r"[+-]?\d[\d., ]*(e[+-]?\d+)?", re.IGNORECASE)
# Measurements show their decimal separator in many rows. Short lists such as `1,2` rarely do.
MIN_DECIMAL_ROW_FRACTION = 0.2

_TWO_LINES_PATTERN = re.compile(rb"(?:[^\r\n]*+[\r\n]*+){2}")
_LIST_PATTERN = re.compile(r"\d+(,\d+)+,(\d\d?|\d{4,})")
# Three digits after a separator could be thousands, so they are no evidence.
_FRACTION_TEMPLATE = r"-?(\d[\d{0} ]*{1}(\d{{1,2}}|\d{{4,}})|0{1}\d+|\d+({0}\d{{3}})+{1}\d+)"
_FRACTION_PATTERN_BY_DECIMAL = {
    ".": re.compile(_FRACTION_TEMPLATE.format(",", r"\.")),
    ",": re.compile(_FRACTION_TEMPLATE.format(r"\.", ",")),
}

MIN_OVERFLOWING_INTEGER = 2**63
INEXACT_SAMPLE_ROWS = 10_000  # Identifiers that overflow do so in most rows.
# Arrow's default. A wide table needs larger blocks, since each has a cost per column.
MIN_BLOCK_BYTES = 1 << 20
BLOCK_BYTES_PER_COLUMN = 1 << 12
# Arrow takes the block size as a 32-bit integer.
MAX_BLOCK_BYTES = 1 << 30
# The first cells tell words from numbers, which spares most text columns a second parse.
MAX_INSPECTED_CELLS = 100
# Without numeric columns to check, a few lines of a real value can resemble rows by chance.
MIN_UNCHECKED_LINES = 4


def is_caption(row: Row, later_rows: list[Row], numeric_indices: list[int]) -> bool:
    """Return whether `row` holds units or descriptions, and no cell that resembles data."""
    if set(row) == {"", "-"}:
        return True
    label_count = 0
    for index, cell in enumerate(row):
        if cell.lower() in MISSING_VALUE_MARKERS:
            continue
        if index in numeric_indices:
            if re.match(r"\W*\d", cell):
                return False
            label_count += 1
        elif any(
            _mask_digits(cell) == _mask_digits(other[index])
            for other in later_rows
            if index < len(other)
        ):
            return False
    return label_count > 1 or (label_count == 1 and (0 in numeric_indices or not row[0]))


def _mask_digits(cell: str) -> str:
    return re.sub(r"\d+", "0", cell)


def find_footer(
    content: Content, start: int, delimiter: str, header: Row, numeric_indices: list[int]
) -> tuple[int, list[Row]]:
    """Return the end offset of the data rows, and the totals and comments that follow them."""
    stop = len(content)
    lines = content[max(start, stop - TAIL_BYTES) :].splitlines(keepends=True)
    footer_rows: list[Row] = []
    for index in range(len(lines) - 1, 0, -1):
        line = lines[index]
        row = [cell.strip() for cell in next(csv.reader([line.decode()], delimiter=delimiter), [])]
        filled_indices = [position for position, cell in enumerate(row) if cell.strip("\x1a")]
        if filled_indices:
            label = row[filled_indices[0]]
            is_detached = (
                filled_indices[0] in numeric_indices
                or len(row) < len(header)
                or not any(previous.strip(b",;|\t\r\n") for previous in lines[index - 1 : index])
            )
            is_total = _SUMMARY_PATTERN.fullmatch(label) and (
                is_detached
                or (
                    len(filled_indices) < sum(map(bool, header))
                    and set(filled_indices[1:]) <= set(numeric_indices)
                    and content.find(label.encode(), start, stop - len(line)) < 0
                )
            )
            is_comment = (
                len(filled_indices) == 1 < len(header)
                and (is_detached or ": " in label or bool(footer_rows))
                and " " in label
                and not label[0].isdigit()
                and b'"' not in line[1:]
            )
            if not (is_total or is_comment):
                break
            footer_rows.insert(0, row)
        stop -= len(line)
    return stop, footer_rows


@dataclass(frozen=True)
class CsvLayout:
    """The structure of a delimited file.

    Attributes
    ----------
    header : list of str
        One name per field of a data row, with "" for an unnamed field.
    start, stop : int
        Byte offsets of the data rows.
    first_line_number : int
        Line number of the first data row.
    decimal : {".", ","} or None
        Decimal separator, if the delimiter or the first rows establish one.
    likely_decimal : {".", ","}
        The separator with which to parse. Numbers that it does not fit stay text.
    null_value : str
        The usual spelling of a missing number in the first rows.
    numeric_indices : list of int
        Columns that hold numbers in the first rows.
    notes : list of str
        Descriptions of the rows that are not read as data.
    is_padded : bool
        A space follows the header's delimiters, so leading spaces are not part of the values.
    """

    delimiter: str
    header: Row
    start: int
    stop: int
    first_line_number: int
    decimal: str | None
    likely_decimal: str
    null_value: str
    numeric_indices: list[int]
    notes: list[str]
    is_padded: bool


@dataclass(frozen=True)
class _Head:
    """The first rows under one delimiter, and the line on which each ends."""

    delimiter: str
    rows: list[Row]
    end_lines: list[int]

    @property
    def regularity(self) -> tuple[bool, int, int]:
        lengths = Counter(len(row) for row in self.rows if any(row))
        length, count = max(lengths.items(), key=lambda item: item[::-1], default=(0, 0))
        return length > 1, count, length


def detect_layout(content: Content, filename: str) -> CsvLayout:
    """Return the layout of UTF-8 `content`, from its first and last rows."""
    # One line can be longer than `HEAD_BYTES`.
    match = _TWO_LINES_PATTERN.match(content, HEAD_BYTES, MAX_HEAD_BYTES)
    text = codecs.getincrementaldecoder("utf-8")().decode(content[: match and match.end()])
    lines = io.StringIO(text, newline="").readlines()
    head = _choose_delimiter(lines)
    if not any(map(any, head.rows)):
        raise OofkitError(f"{filename} is empty. Save or download it again.")
    header_index = _find_header_index(head.rows)
    validate_size(filename, column_count=len(head.rows[header_index]))
    body = head.rows[header_index + 1 :]
    header = _align_header(head.rows[header_index], body, lines[head.end_lines[header_index] :])
    numeric_indices = _find_numeric_indices(body[1:])
    skipped_rows = []
    if body and is_caption(body[0], body[1:], numeric_indices):
        # Of two header rows, the one that names an id names the columns.
        has_group_row = _names_id(body[0]) and not _names_id(header) and len(body[0]) == len(header)
        skipped_rows.append(header if has_group_row else body[0])
        header = body[0] if has_group_row else header
        header_index += 1
    line_count = head.end_lines[header_index]
    start = len("".join(lines[:line_count]).encode())
    stop, footer_rows = find_footer(content, start, head.delimiter, header, numeric_indices)
    notes = [
        f"Skipped a row of {filename} that holds units, totals or a comment: "
        f"{head.delimiter.join(row)[:MAX_QUOTED_CHARACTERS]!r}."
        for row in skipped_rows + footer_rows
    ]
    notes += [
        f"Skipped column {index + 1} of {filename}, which has values and no name."
        for index, name in enumerate(header)
        if index and not name and any(any(row[index : index + 1]) for row in body)
    ]
    data_rows = [row for row in head.rows[header_index + 1 :] if row not in footer_rows]
    return CsvLayout(
        head.delimiter,
        header,
        start,
        stop,
        line_count + 1,
        *_detect_decimal(data_rows, head.delimiter),
        _detect_null_value(data_rows, numeric_indices),
        numeric_indices,
        notes,
        is_padded=f"{head.delimiter} " in lines[line_count - 1],
    )


def read_record(
    lines: list[str], index: int, delimiter: str, *, strict: bool
) -> tuple[Row | None, int]:
    """Return the record that starts at `lines[index]`, or None if malformed, and its line count."""
    remaining_lines = map(lines.__getitem__, range(index, len(lines)))
    reader = csv.reader(remaining_lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        return next(reader), reader.line_num
    except csv.Error:
        return None, reader.line_num


def split_literally(line: str, delimiter: str) -> Row:
    """Split one line. Only a quote that closes at the end of a field encloses a value."""
    pattern = rf'(?:"((?:[^"]|"")*)"|([^{delimiter}]*))[{delimiter}]'
    fields = re.findall(pattern, line.rstrip("\r\n") + delimiter)
    return [quoted.replace('""', '"') or literal for quoted, literal in fields]


def _choose_delimiter(lines: list[str]) -> _Head:
    text = "".join(lines[:HEAD_ROWS])
    heads = (_split_lines(lines, mark) for mark in ",;\t|" if mark == "," or mark in text)
    head = max(heads, key=lambda head: head.regularity)
    if head.regularity[0]:
        return head
    spaced_head = _split_lines(lines, " ")
    _, row_count, column_count = spaced_head.regularity
    # R quotes its header, which lacks a name for the row names.
    is_regular = row_count >= len(head.rows) - "".join(lines[:1]).startswith('"')
    return spaced_head if is_regular and column_count >= MIN_SPACE_DELIMITED_COLUMNS else head


def _split_lines(lines: list[str], delimiter: str) -> _Head:
    head = _Head(delimiter, [], [])
    lines = [line.lstrip("\ufeff") for line in lines[:1]] + lines[1:]
    index = 0
    while index < len(lines) and len(head.rows) < HEAD_ROWS:
        row, line_count = read_record(lines, index, delimiter, strict=True)
        # A stray quote must not hide the rows from which the layout is inferred.
        if row is None or (
            line_count > 1
            and lines[index].count(delimiter) == lines[index + 1].count(delimiter) == len(row) - 1
        ):
            row = split_literally(lines[index], delimiter)
            line_count = 1
        index += line_count
        head.rows.append([cell.strip() for cell in row])
        head.end_lines.append(index)
    return head


def _find_header_index(rows: list[Row]) -> int:
    """Return the first row that is as wide as the table, and is not a title or a comment."""
    filled_counts = [sum(map(bool, row)) for row in rows]
    sorted_counts = sorted(filter(None, filled_counts))
    column_count = sorted_counts[len(sorted_counts) // 2]
    min_filled_count = max(min(column_count, 2), MIN_HEADER_FILL_FRACTION * (column_count - 1))
    for index, row in enumerate(rows):
        first_cell = next(filter(None, row), "")
        if not first_cell or first_cell.endswith(":") or first_cell.startswith(("sep=", "# ")):
            continue
        later_rows = rows[index + 1 :]
        is_title = (
            column_count <= MAX_NARROW_COLUMNS
            and 0 in filled_counts[index + 1 : index + 5]
            and any(map(_resembles_header, later_rows[:6]))
            and not any(map(_resembles_header, later_rows[6:]))
        )
        # The header of an index and one column has a single name.
        names_one_column = (
            row[-1] == first_cell
            and any(later_rows[:1] and later_rows[0])
            and (len(row) > 1 or all(map(NUMBER_PATTERN.fullmatch, later_rows[0])))
            and len(later_rows[0]) == column_count == 2  # noqa: PLR2004
        )
        if (filled_counts[index] >= min_filled_count or names_one_column) and not is_title:
            return index
    return filled_counts.index(max(filled_counts))


def _resembles_header(row: Row) -> bool:
    return sum(map(bool, row)) > 1 and not any(cell[:1].isdigit() for cell in row)


def _names_id(row: Row) -> bool:
    return any(re.search(r"(^|[_ ])(?i:id)$|[a-z]I[dD]$", cell) for cell in row)


def _align_header(header: Row, body: list[Row], body_lines: list[str]) -> Row:
    """Name the extra field of rows that end with a delimiter or start with an R row name."""
    rows = [row for row in body if any(row)]
    long_rows = [row for row in rows if len(row) == len(header) + 1]
    if not rows or len(rows[0]) != len(header) + 1:
        return header
    if not any(row[-1] for row in long_rows):
        return [*header, ""]
    # An unquoted delimiter in every row also adds a field, and must not shift the columns.
    unique_count = 2 if _names_id(header[:1]) else 1
    has_row_names = (
        len(long_rows) >= len(rows) - 1
        and all(len({row[index] for row in rows}) == len(rows) for index in range(unique_count))
        and ('"' in body_lines[0] or ", " not in body_lines[0])
    )
    return ["", *header] if has_row_names else header


def _find_numeric_indices(rows: list[Row]) -> list[int]:
    columns = zip_longest(*(row for row in rows[:-MAX_FOOTER_ROWS] if len(row) > 1), fillvalue="")
    numeric_indices = []
    for index, column in enumerate(columns):
        counts = {
            c: n for c, n in Counter(column).items() if c.lower() not in MISSING_VALUE_MARKERS
        }
        number_count = sum(n for cell, n in counts.items() if NUMBER_PATTERN.fullmatch(cell))
        if number_count >= max(MIN_NUMERIC_CELLS, MIN_NUMERIC_FRACTION * sum(counts.values())):
            numeric_indices.append(index)
    return numeric_indices


def _detect_decimal(rows: list[Row], delimiter: str) -> tuple[str | None, str]:
    """Return the decimal separator that the file establishes, or None, and the likely one."""
    if delimiter == ",":
        return ".", "."
    counts = Counter[str]()
    established = set()
    for cells in map(Counter, zip_longest(*rows, fillvalue="")):
        values = [cell for cell in cells if cell.lower() not in MISSING_VALUE_MARKERS]
        for decimal, pattern in _FRACTION_PATTERN_BY_DECIMAL.items():
            fractions = [cell for cell in values if decimal in cell and pattern.fullmatch(cell)]
            if not (fractions and _resembles_numbers(values)):
                continue
            # A semicolon suggests decimal commas. With another delimiter, they must also vary.
            count = sum(map(cells.__getitem__, fractions)) if delimiter == ";" else len(fractions)
            if decimal == "." or count >= MIN_DECIMAL_ROW_FRACTION * cells.total():
                established.add(decimal)
            if decimal in established or delimiter == ";":
                counts[decimal] += len(fractions)
    likely_decimal = "," if counts[","] > counts["."] else "."
    return likely_decimal if likely_decimal in established else None, likely_decimal


def _resembles_numbers(values: list[str]) -> bool:
    word_count = sum(not NUMBER_PATTERN.fullmatch(value) for value in values)
    return 2 * word_count <= len(values) and not any(map(_LIST_PATTERN.fullmatch, values))


def _detect_null_value(rows: list[Row], numeric_indices: list[int]) -> str:
    null_values = set(CSV_NULL_VALUES)
    counts = Counter(
        row[index]
        for row in rows
        if not null_values.isdisjoint(row)
        for index in numeric_indices
        if index < len(row)
    )
    value = max(CSV_NULL_VALUES, key=counts.__getitem__)
    return "" if any(map(counts.get, NAN_SPELLINGS)) else value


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
