"""Locate the table in delimited text: its delimiter, its header and its last row."""

import codecs
import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from itertools import zip_longest

from oofkit.competition.readers.csv_annotations import Content, Row, find_footer, is_caption
from oofkit.competition.readers.limits import validate_size
from oofkit.competition.readers.parsers import CSV_NULL_VALUES, MISSING_VALUE_MARKERS, NAN_SPELLINGS
from oofkit.errors import OofkitError

HEAD_BYTES = 1 << 20
# Holds the header and one row of a table with far more columns than the limit.
MAX_HEAD_BYTES = 1 << 26
HEAD_ROWS = 120
MAX_FOOTER_ROWS = 4
MIN_NUMERIC_CELLS = 4
MIN_NUMERIC_FRACTION = 0.95
MIN_HEADER_FILL_FRACTION = 0.75
MAX_NARROW_COLUMNS = 3
MIN_SPACE_DELIMITED_COLUMNS = 3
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
