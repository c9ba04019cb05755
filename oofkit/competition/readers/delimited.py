"""Delimited text: find its table, and parse the rows with Arrow so that every one is kept."""

import codecs
import csv
import io
import math
import mmap
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from oofkit.competition.readers.archives import validate_size
from oofkit.competition.readers.parsers import (
    CSV_NULL_VALUES,
    MISSING_VALUE_MARKERS,
    NAN_SPELLINGS,
    mask_digits,
    match_pattern,
)
from oofkit.errors import OofkitError, format_list

type Content = bytes | mmap.mmap
type Row = list[str]

EDGE_BYTES = 1 << 20  # The layout is read from the ends of a file, whatever its size.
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

_SUMMARY_PATTERN = re.compile(r"((grand |sub)?totals?|sum|average|mean):?", re.IGNORECASE)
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
# An interrupted write or download leaves a block of zeros in place of rows.
ZERO_BLOCK = bytes(64)


class DelimitedText:
    """The table in UTF-8 text. The constructor finds it from the first and the last rows.

    Attributes
    ----------
    header : list of str
        One name per field of a data row, with "" for an unnamed field.
    decimal : {".", ","} or None
        Decimal separator, if the delimiter or the first rows establish one.
    likely_decimal : {".", ","}
        The separator with which to parse. Numbers that it does not fit stay text.
    is_padded : bool
        A space follows the header's delimiters, so leading spaces are not part of the values.
    notes : list of str
        Descriptions of the rows that are repaired, or not read as data.
    """

    def __init__(self, source: Path | bytes, filename: str) -> None:
        self._source = source
        self._filename = filename
        self.notes: list[str] = []
        self._replace_nul_bytes()
        with self._open_content() as content:
            self._detect_layout(content)

    def read(self, names: list[str], string_columns: Collection[str], decimal: str) -> pa.Table:
        """Return the rows. Irregular text is repaired line by line, or refused.

        `names` has one name per field, with "" for a field that is not read.
        """
        byte_count = self._stop - self._start
        if byte_count <= 0:
            return pa.table({})
        with self._open_content() as content:
            head = content[self._start : self._start + EDGE_BYTES]
            has_quotes = content.find(b'"', self._start) >= 0
            has_hexadecimals = _contains_hexadecimals(content, self._start)
        validate_size(self._filename, row_count=byte_count * head.count(b"\n") // len(head))
        source = self._source
        stream = pa.memory_map(str(source)) if isinstance(source, Path) else pa.BufferReader(source)
        with stream:
            rows = stream.read_buffer().slice(self._start, byte_count)

        def parse_columns(
            columns: list[str],
            strings: Collection[str] = (),
            null_values: Sequence[str] = (self._null_value, *NAN_SPELLINGS),
        ) -> pa.Table:
            conversion = pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(strings, pa.string()),
                null_values=null_values,
                decimal_point=decimal,
                include_columns=list(filter(None, columns)),
            )
            syntax = pyarrow.csv.ParseOptions(
                delimiter=self.delimiter, newlines_in_values=has_quotes
            )
            return _parse_buffer(rows, names, syntax, conversion)

        try:
            table = parse_columns(names, string_columns)
            is_regular = not (_has_empty_rows(table) or (has_quotes and self._may_hide_rows(table)))
        except pa.ArrowInvalid:
            is_regular = False
        if not is_regular:
            rows = self._repair_rows(bytes(rows).decode())
            has_quotes = True
            if not len(rows):
                return pa.table({})
            table = parse_columns(names, string_columns)
        if any(map(pa.types.is_binary, table.schema.types)):
            raise UnicodeError
        if all(_repeats_name(table, index) for index in (0, -1)):
            raise OofkitError(
                f"{self._filename} repeats its header among the rows. Delete that line."
            )
        columns = dict(zip(table.column_names, table.columns, strict=True))
        if marked := [n for n in columns if n not in string_columns and _is_marked(columns[n])]:
            retyped = parse_columns(marked, null_values=CSV_NULL_VALUES)
            columns |= {name: retyped[name] for name in marked}
        if doubtful := [
            name
            for name, column in columns.items()
            if _is_inexact(column) or (has_hexadecimals and column.type == pa.int64())
        ]:
            strings = parse_columns(doubtful, doubtful)
            columns |= {
                name: strings[name]
                for name in doubtful
                if _is_inexact(columns[name]) or match_pattern(strings[name], "0[xX]").any()
            }
        return pa.table(columns)

    @contextmanager
    def _open_content(self) -> Iterator[Content]:
        """Map the file only while it is in use, since Windows cannot replace a mapped file."""
        if isinstance(self._source, bytes):
            yield self._source
            return
        with (
            self._source.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            yield content

    def _replace_nul_bytes(self) -> None:
        with self._open_content() as content:
            if (offset := content.find(b"\0")) < 0:
                return
            line_number = content[:offset].count(b"\n") + 1
            if line_number == 1 or content.find(ZERO_BLOCK) >= 0:
                content[:offset].decode()  # Text in another encoding raises UnicodeError here.
                raise OofkitError(
                    f"{self._filename} has NUL bytes, first on line {line_number:,}. Download it "
                    'again if it is corrupt, or set its encoding, such as encoding = "utf-16-le", '
                    "in competition.toml."
                )
            self._source = content[:].replace(b"\0", b" ")
        self.notes.append(
            f"Read the NUL bytes in {self._filename} as spaces, from line {line_number}."
        )

    def _detect_layout(self, content: Content) -> None:
        # One line can be longer than `EDGE_BYTES`.
        match = _TWO_LINES_PATTERN.match(content, EDGE_BYTES, MAX_HEAD_BYTES)
        text = codecs.getincrementaldecoder("utf-8")().decode(content[: match and match.end()])
        lines = io.StringIO(text, newline="").readlines()
        self.delimiter, row_by_end_line = _choose_delimiter(lines)
        end_lines = list(row_by_end_line)
        rows = list(row_by_end_line.values())
        if not any(map(any, rows)):
            raise OofkitError(f"{self._filename} is empty. Save or download it again.")
        header_index = _find_header_index(rows)
        validate_size(self._filename, column_count=len(rows[header_index]))
        body = rows[header_index + 1 :]
        header = _align_header(rows[header_index], body, lines[end_lines[header_index] :])
        self._numeric_indices, self._null_value = _find_numeric_columns(body[1:-MAX_FOOTER_ROWS])
        skipped_rows = []
        if body and _is_caption(body[0], body[1:], self._numeric_indices):
            caption = body.pop(0)
            header_index += 1
            # Of two header rows, the one that names an id names the columns.
            if _names_id(caption) and not _names_id(header) and len(caption) == len(header):
                header, caption = caption, header
            skipped_rows.append(caption)
        self.header = header
        self._header_line_count = end_lines[header_index]
        self._start = len("".join(lines[: self._header_line_count]).encode())
        self._stop, footer_rows = self._find_footer(content)
        self.notes += [
            f"Skipped a row of {self._filename} that holds units, totals or a comment: "
            f"{self.delimiter.join(row)[:MAX_QUOTED_CHARACTERS]!r}."
            for row in skipped_rows + footer_rows
        ]
        self.notes += [
            f"Skipped column {index + 1} of {self._filename}, which has values and no name."
            for index, name in enumerate(header)
            if index and not name and any(any(row[index : index + 1]) for row in body)
        ]
        data_rows = [row for row in body if row not in footer_rows]
        self.decimal, self.likely_decimal = _detect_decimal(data_rows, self.delimiter)
        self.is_padded = f"{self.delimiter} " in lines[self._header_line_count - 1]
        self._min_field_count = max((i + 1 for i, name in enumerate(header) if name), default=0)

    def _find_footer(self, content: Content) -> tuple[int, list[Row]]:
        """Return the end offset of the data rows, and the totals and comments that follow them."""
        stop = len(content)
        lines = content[max(self._start, stop - EDGE_BYTES) :].splitlines(keepends=True)
        footer_rows: list[Row] = []
        for previous_line, line in zip(lines[-2::-1], reversed(lines), strict=False):
            cells = next(csv.reader([line.decode()], delimiter=self.delimiter), [])
            row = [cell.strip() for cell in cells]
            if filled_indices := [index for index, cell in enumerate(row) if cell.strip("\x1a")]:
                label = row[filled_indices[0]]
                is_detached = (
                    filled_indices[0] in self._numeric_indices
                    or len(row) < len(self.header)
                    or not previous_line.strip(b",;|\t\r\n")
                )
                is_total = _SUMMARY_PATTERN.fullmatch(label) and (
                    is_detached
                    or (
                        len(filled_indices) < sum(map(bool, self.header))
                        and set(filled_indices[1:]) <= set(self._numeric_indices)
                        and content.find(label.encode(), self._start, stop - len(line)) < 0
                    )
                )
                is_comment = (
                    len(filled_indices) == 1 < len(self.header)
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

    def _may_hide_rows(self, table: pa.Table) -> bool:
        """Return whether a multi-line value has enough delimiters to contain another row."""
        for column in table.columns:
            if column.type == pa.string():
                values = column.filter(pc.match_substring_regex(column, r"[\r\n]"))
                counts = pc.count_substring(values, self.delimiter)
                if (pc.max(counts).as_py() or 0) >= max(len(self.header) - 1, 1):
                    return True
        return False

    def _repair_rows(self, text: str) -> pa.Buffer:
        """Drop empty rows and surplus delimiters, and escape the quotes that open no value."""
        lines = io.StringIO(text, newline="").readlines()
        output = io.StringIO()
        writer = csv.writer(output, delimiter=self.delimiter)
        field_count = len(self.header)
        empty_row_count = 0
        stray_quote_lines = []
        index = 0
        while index < len(lines):
            line_number = self._header_line_count + index + 1
            row, line_count = _read_record(lines, index, self.delimiter, strict=True)
            if row is None or self._contains_rows(row, lines[index : index + line_count]):
                row, line_count = _split_literally(lines[index], self.delimiter), 1
                if self._has_expected_length(row):
                    stray_quote_lines.append(line_number)
                else:
                    row, line_count = _read_record(lines, index, self.delimiter, strict=False)
                    if any(map(self._resembles_row, lines[index + 1 : index + line_count])):
                        raise OofkitError(
                            f"Line {line_number:,} of {self._filename} has an unmatched quote, "
                            "which encloses the rows after it. Close or delete the quote."
                        )
            index += line_count
            if not row or (field_count > 1 and not "".join(row).strip()):
                empty_row_count += len(row or ()) > 1
            elif self._has_expected_length(row):
                writer.writerow((row + [""] * field_count)[:field_count])
            else:
                raise OofkitError(
                    f"Line {line_number:,} of {self._filename} has {len(row)} fields, and the "
                    f"header has {self._min_field_count}. Check that the file is complete, and "
                    "that values with delimiters or quotes are quoted."
                )
        findings = {
            f"Read the unmatched quotes in {self._filename} as text, on line "
            f"{format_list(stray_quote_lines)}.": stray_quote_lines,
            f"Skipped {empty_row_count:,} empty rows of {self._filename}.": empty_row_count,
        }
        self.notes += [note for note, found in findings.items() if found and note not in self.notes]
        return pa.py_buffer(output.getvalue().encode())

    def _contains_rows(self, row: Row, lines: list[str]) -> bool:
        """Return whether a well-formed multi-line record is rows between two stray quotes."""
        if len(lines) == 1:
            return False
        if not self._has_expected_length(row):
            return True
        is_checkable = bool(self._numeric_indices) or len(lines) >= MIN_UNCHECKED_LINES
        resemblances = [self._resembles_row(line) for line in lines if line.strip()]
        return is_checkable and sum(resemblances) >= max(2, len(resemblances) / 2)

    def _resembles_row(self, line: str) -> bool:
        row = _split_literally(line, self.delimiter)
        if len(self.header) == 1 or not self._has_expected_length(row):
            return False
        cells = [row[index].strip() for index in self._numeric_indices if index < len(row)]
        present_cells = [cell for cell in cells if cell.lower() not in MISSING_VALUE_MARKERS]
        return bool(present_cells or not cells) and all(
            map(NUMBER_PATTERN.fullmatch, present_cells)
        )

    def _has_expected_length(self, row: Row) -> bool:
        surplus = "".join(row[len(self.header) :]).strip()
        return not surplus and len(row) >= self._min_field_count


# The layout


def _read_record(
    lines: list[str], index: int, delimiter: str, *, strict: bool
) -> tuple[Row | None, int]:
    """Return the record that starts at `lines[index]`, or None if malformed, and its line count."""
    remaining_lines = map(lines.__getitem__, range(index, len(lines)))
    reader = csv.reader(remaining_lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        return next(reader), reader.line_num
    except csv.Error:
        return None, reader.line_num


def _split_literally(line: str, delimiter: str) -> Row:
    """Split one line. Only a quote that closes at the end of a field encloses a value."""
    pattern = rf'(?:"((?:[^"]|"")*)"|([^{delimiter}]*))[{delimiter}]'
    fields = re.findall(pattern, line.rstrip("\r\n") + delimiter)
    return [quoted.replace('""', '"') or literal for quoted, literal in fields]


def _choose_delimiter(lines: list[str]) -> tuple[str, dict[int, Row]]:
    """Return the delimiter that gives most rows one length, and its `_split_head`."""
    text = "".join(lines[:HEAD_ROWS])
    heads = {mark: _split_head(lines, mark) for mark in ",;\t|" if mark == "," or mark in text}
    delimiter = max(heads, key=lambda mark: _measure_regularity(heads[mark]))
    if not _measure_regularity(heads[delimiter])[0]:
        _, row_count, column_count = _measure_regularity(spaced_head := _split_head(lines, " "))
        # R quotes its header, which lacks a name for the row names.
        is_regular = row_count >= len(heads[delimiter]) - text.startswith('"')
        if is_regular and column_count >= MIN_SPACE_DELIMITED_COLUMNS:
            return " ", spaced_head
    return delimiter, heads[delimiter]


def _measure_regularity(head: dict[int, Row]) -> tuple[bool, int, int]:
    """Return whether the most frequent row length exceeds 1, its row count, and that length."""
    lengths = Counter(len(row) for row in head.values() if any(row))
    length, count = max(lengths.items(), key=lambda item: item[::-1], default=(0, 0))
    return length > 1, count, length


def _split_head(lines: list[str], delimiter: str) -> dict[int, Row]:
    """Return the first rows, by the number of the line on which each ends."""
    rows: dict[int, Row] = {}
    lines = [line.lstrip("\ufeff") for line in lines[:1]] + lines[1:]
    index = 0
    while index < len(lines) and len(rows) < HEAD_ROWS:
        row, line_count = _read_record(lines, index, delimiter, strict=True)
        # A stray quote must not hide the rows from which the layout is inferred.
        if row is None or (
            line_count > 1
            and lines[index].count(delimiter) == lines[index + 1].count(delimiter) == len(row) - 1
        ):
            row, line_count = _split_literally(lines[index], delimiter), 1
        index += line_count
        rows[index] = [cell.strip() for cell in row]
    return rows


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


def _is_caption(row: Row, later_rows: list[Row], numeric_indices: list[int]) -> bool:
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
            mask_digits(cell) == mask_digits(other[index])
            for other in later_rows
            if index < len(other)
        ):
            return False
    return label_count > 1 or (label_count == 1 and (0 in numeric_indices or not row[0]))


def _find_numeric_columns(rows: list[Row]) -> tuple[list[int], str]:
    """Return the indices of the columns of numbers, and their usual spelling of a missing one."""
    indices = []
    marker_counts = Counter[str]()
    columns = zip_longest(*(row for row in rows if len(row) > 1), fillvalue="")
    for index, counts in enumerate(map(Counter, columns)):
        markers = {c: counts.pop(c) for c in list(counts) if c.lower() in MISSING_VALUE_MARKERS}
        number_count = sum(n for cell, n in counts.items() if NUMBER_PATTERN.fullmatch(cell))
        if number_count >= max(MIN_NUMERIC_CELLS, MIN_NUMERIC_FRACTION * counts.total()):
            indices.append(index)
            marker_counts.update(markers)
    has_nan = any(map(marker_counts.get, NAN_SPELLINGS))
    return indices, "" if has_nan else max(CSV_NULL_VALUES, key=marker_counts.__getitem__)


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


# The limits of Arrow's parser


def _parse_buffer(
    rows: pa.Buffer,
    names: list[str],
    syntax: pyarrow.csv.ParseOptions,
    conversion: pyarrow.csv.ConvertOptions,
) -> pa.Table:
    """Parse with blocks that are as large as the longest row needs."""
    names = [name or f"\0{index}" for index, name in enumerate(names)]
    block_bytes = max(MIN_BLOCK_BYTES, BLOCK_BYTES_PER_COLUMN * len(names))
    while True:
        blocks = pyarrow.csv.ReadOptions(column_names=names, block_size=block_bytes)
        try:
            return pyarrow.csv.read_csv(rows, blocks, syntax, conversion)
        except pa.ArrowInvalid as error:
            # A row cannot span more than two blocks.
            if "straddl" not in str(error) or block_bytes == MAX_BLOCK_BYTES:
                raise
            block_bytes = min(8 * block_bytes, MAX_BLOCK_BYTES)


def _contains_hexadecimals(content: Content, start: int) -> bool:
    """Return whether a cell after `start` may begin with 0x, which Arrow reads as an integer."""
    for letter in (b"x", b"X"):
        # A search for one byte is many times faster than the pattern, and settles numeric files.
        offset = content.find(letter, start)
        if offset >= 0 and re.compile(rb"%b(?<=\W0.)" % letter).search(content, offset):
            return True
    return False


def _repeats_name(table: pa.Table, index: int) -> bool:
    column = table.column(index)
    is_text = column.type == pa.string()
    return is_text and pc.any(pc.equal(column, table.column_names[index])).as_py()


def _is_marked(column: pa.ChunkedArray) -> bool:
    """Return whether one missing-value marker may alone have made a column text.

    A column with several stays text, so that its spellings can be told apart.
    """
    if column.type != pa.string():
        return False
    values = set(column[:MAX_INSPECTED_CELLS].to_pylist()).difference(CSV_NULL_VALUES)
    if not all(re.match(r"(?i)[\d\s.,+-]|true|false|inf", value) for value in values):
        return False
    return len(pc.unique(column.filter(pc.is_in(column, pa.array(CSV_NULL_VALUES))))) == 1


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
