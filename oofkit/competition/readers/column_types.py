"""Column types: infer one from every file's cells, and convert any file's cells to it."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from itertools import chain
from typing import ClassVar, override

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from oofkit.competition.readers import dates, parsers
from oofkit.competition.readers.table_file import SourceTable, TableFile, read_source_table
from oofkit.errors import format_list

MAX_EXACT_FLOAT_INTEGER = 2**53
MAX_INT64 = 2**63 - 1
MARKER_COLUMN_SUFFIX = " (missing as)"
SAMPLE_SIZE = 200  # Bounds the cost of ruling out a type.

# One mistyped cell must not decide what every `1,234` in a column means.
MIN_DECIMAL_EVIDENCE_FRACTION = 0.05
# Databases write the years 1 and 9999 in place of a missing date.
MIN_REAL_DATE = datetime(2, 1, 1)
MAX_REAL_DATE = datetime(9999, 1, 1)
MAX_LISTED_VALUES = 3
MAX_LISTED_CHARACTERS = 30

# The sample has distinct values, among which errors are more frequent than among cells.
MIN_SAMPLE_MATCH_FRACTION = 0.4
# With few distinct values, a rare string is as likely to be a category as an error.
MAX_CATEGORY_LEVELS = 24
MAX_STRAY_CELLS = 2  # A spelling that occurs three times is deliberate.
MAX_INVALID_FRACTION_FEW_LEVELS = 0.01
MAX_INVALID_FRACTION = 0.2  # Beyond this, the type would discard more than a few errors.
MAX_STRAY_CODES = 5  # More codes such as `V57` make the numbers beside them codes too.
MIN_COMPACT_DATE = 190_001  # January 1900, as YYYYMM.
MIN_COMPACT_DATE_LEVELS = 6  # A few integers, or most of many, can be valid dates by chance.
MAX_INVALID_FRACTION_COMPACT_DATES = 0.05

_NUMBER_START_PATTERN = rf"^{parsers.CURRENCY_PATTERN}?[^a-z0-9]*(\d|inf(inity)?$)"
_BOOLEAN_WORDS = "^(true|false|yes|no|y|n|t|f|on|off)$"
# An integer that uint64 cannot hold is an identifier, which a float would merge with others.
# So is a hexadecimal code.
_IDENTIFIER_PATTERN = r"^(\d{21,}|[2-9]\d{19}|0x[\da-f]+)$"
_UNKNOWN_PATTERN = r"^(unk|unknown|undefined|unspecified|not [a-z ]+|tbd|nil|error|#[a-z]+[!?]?)$"
_CODE_PATTERN = r"^[a-z]+[_-]?\d[\w.-]*$|^\d+[a-z][a-z\d]*$"


@dataclass(frozen=True)
class ColumnCells:
    """The cells of column `name` in `file`. Most views have a row per distinct value."""

    name: str
    file: TableFile
    column: pa.ChunkedArray

    @property
    def location(self) -> str:
        """The column and the file, for messages."""
        return f"column {self.name} of {self.file.name}"

    @property
    def is_empty(self) -> bool:
        """Whether every cell is null."""
        return bool(self.column.null_count == len(self.column))

    @cached_property
    def sample(self) -> pa.Array:
        """Tokens of a few distinct values, which rule out most types cheaply."""
        is_text = self.column.type == pa.string()
        values = self.values if is_text else self.column[: 100 * SAMPLE_SIZE].drop_null()
        indices = np.arange(0, len(values), len(values) // SAMPLE_SIZE + 1)
        strings = pc.unique(values.take(indices)).cast(pa.string())
        return parsers.mask_missing_markers(parsers.normalize_strings(strings)).drop_null()

    @cached_property
    def _value_counts(self) -> pa.StructArray:
        return pc.value_counts(self.column)

    @property
    def values(self) -> pa.Array:
        """The distinct values, as the file spells them."""
        return self._value_counts.field("values")

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of cells with each value."""
        return self._value_counts.field("counts").to_numpy()

    @cached_property
    def indices(self) -> np.ndarray:
        """Each cell's index in `values`."""
        return pc.index_in(self.column, self.values).to_numpy()

    @cached_property
    def strings(self) -> pa.Array:
        """Trimmed strings, with null for an empty cell."""
        return parsers.normalize_strings(self.values.cast(pa.string()))

    @cached_property
    def tokens(self) -> pa.Array:
        """Lower-case strings, with null for a missing-value marker."""
        return parsers.mask_missing_markers(self.strings)

    @cached_property
    def is_present(self) -> np.ndarray:
        """Mask of the values that are not missing."""
        return np.asarray(self.tokens.is_valid())

    @cached_property
    def numbers(self) -> parsers.NumberStrings:
        """The values as numbers with units."""
        return parsers.NumberStrings(self.tokens)

    @cached_property
    def date_fields(self) -> dates.DateFields:
        """The values as calendar fields."""
        return dates.DateFields(self.tokens)

    def expand_to_rows(self, values: pa.Array) -> pa.ChunkedArray:
        """Return, for each cell, the element of `values` that belongs to its distinct value."""
        if values.equals(self.values):
            return self.column
        return pa.chunked_array([values]).take(self.indices)


@dataclass(frozen=True)
class ColumnType(ABC):
    """The type of one column, with the spelling conventions inferred for it.

    Attributes
    ----------
    markers : tuple of str
        Lower-case spellings of missing values, such as `none`, that a second column keeps.
    """

    plural_name: ClassVar[str]
    data_type: ClassVar[pa.DataType]
    markers: tuple[str, ...] = field(default=(), kw_only=True)

    @abstractmethod
    def parse_values(self, cells: ColumnCells) -> pa.Array:
        """Return the typed value of each distinct cell, or null for one that has none."""

    def accepts_native(self, cells: ColumnCells) -> bool:
        """Return whether the column is usable as it was read, without the text of its cells."""
        return cells.is_empty or cells.column.type == self.data_type

    def convert_cells(
        self, native: ColumnCells, text: ColumnCells
    ) -> tuple[pa.ChunkedArray, list[str]]:
        """Return the typed column, and notes on the cells that do not fit and became missing."""
        if self.accepts_native(native) or text.column.type == pa.null():
            is_exact = _is_numeric(native.column.type) and not native.is_empty
            return native.column if is_exact else native.column.cast(self.data_type, safe=False), []
        values = self.parse_values(text)
        is_invalid = text.is_present & np.asarray(values.is_null())
        notes = []
        if count := text.counts[is_invalid].sum():
            examples = [
                repr(str(s)[:MAX_LISTED_CHARACTERS]) for s in text.strings.filter(is_invalid)
            ]
            notes.append(
                f"Treated {count:,} {'cell' if count == 1 else 'cells'} as missing in "
                f"{text.location}, which holds {self.plural_name}: "
                f"{format_list(examples, MAX_LISTED_VALUES)}."
            )
        return text.expand_to_rows(values), notes

    def extract_markers(self, cells: ColumnCells) -> pa.ChunkedArray:
        """Return each cell's marker, or null for a value or an empty cell."""
        if cells.is_empty:
            return cells.column.cast(pa.string())
        markers = pa.array(self.markers)
        indices = pc.index_in(pc.utf8_lower(cells.strings), markers)
        return cells.expand_to_rows(markers.take(indices))


@dataclass(frozen=True)
class BooleanType(ColumnType):
    """Booleans in any of `BOOLEAN_SPELLINGS`."""

    plural_name = "booleans"
    data_type = pa.bool_()

    @override
    def parse_values(self, cells: ColumnCells) -> pa.Array:
        return parsers.parse_booleans(cells.tokens)


@dataclass(frozen=True)
class NumberType(ColumnType):
    """Numbers, with optional currency symbols, thousands separators and units.

    Attributes
    ----------
    decimal : {".", ","} or None
        Decimal separator that the column's unambiguous values show.
    separators : str
        The separators that occur in the file that shows it.
    delimiter : str or None
        That file's delimiter. A file with another one comes from another program.
    factor_by_unit : dict
        Factor from each accepted unit to the column's unit.
    """

    plural_name = "numbers"
    data_type = pa.float64()

    decimal: str | None = None
    separators: str = ""
    delimiter: str | None = None
    factor_by_unit: dict[str, float] = field(default_factory=lambda: {"": 1.0})

    @override
    def parse_values(self, cells: ColumnCells) -> pa.Array:
        plain = cells.numbers.to_plain_strings(self._choose_decimal(cells), cells.location)
        factors = cells.numbers.get_factors(self.factor_by_unit)
        plain = pc.if_else(np.isnan(factors), None, plain)
        if not (np.abs(factors - 1) > 0).any():
            for integer_type in (pa.int64(), pa.uint64()):
                try:
                    return plain.cast(integer_type)
                except pa.ArrowInvalid:
                    continue
        return pc.multiply(plain.cast(pa.float64()), factors)

    @override
    def accepts_native(self, cells: ColumnCells) -> bool:
        if pa.types.is_floating(cells.column.type) and cells.file.delimiter:
            # The parser took the file's separator for a decimal one, which the column may refute.
            separator = cells.file.decimal or "."
            return cells.is_empty or self._get_decimal(cells.file, separator) in (None, separator)
        return cells.is_empty or _is_numeric(cells.column.type)

    def _choose_decimal(self, cells: ColumnCells) -> str | None:
        numbers = cells.numbers
        separator = "," if "," in str(numbers.digits[numbers.is_ambiguous.argmax()]) else "."
        return (
            numbers.infer_decimal(cells.counts, MIN_DECIMAL_EVIDENCE_FRACTION)
            or self._get_decimal(cells.file, separator)
            or numbers.infer_decimal(cells.counts, 0)
        )

    def _get_decimal(self, file: TableFile, separator: str) -> str | None:
        """Return the decimal separator of a file whose numbers with `separator` show none."""
        if separator == "." and file.delimiter not in (None, self.delimiter):
            return file.decimal or ("." if self.decimal else None)
        if separator in self.separators and not file.has_declared_decimal:
            return self.decimal
        return file.decimal or self.decimal


@dataclass(frozen=True)
class DateType(ColumnType):
    """Dates and times, in local time.

    Attributes
    ----------
    order : str or None
        Field order for a file whose values show none.
    max_year : int
        End of the century in which two-digit years fall.
    """

    plural_name = "dates"
    data_type = pa.timestamp("us")

    order: str | None = None
    max_year: int = dates.MAX_ABBREVIATED_YEAR

    def get_order(self, cells: ColumnCells) -> str | None:
        """Return the field order of one file."""
        if self.order == dates.YEAR_FIRST:
            return self.order
        return cells.date_fields.infer_order() or self.order

    @override
    def parse_values(self, cells: ColumnCells) -> pa.Array:
        timestamps = dates.parse_serial_numbers(cells.tokens)
        if timestamps is None:
            timestamps = cells.date_fields.to_timestamps(self.get_order(cells), self.max_year)
        is_placeholder = parsers.match_pattern(cells.tokens, dates.PLACEHOLDER_PATTERN)
        return pc.if_else(is_placeholder, None, timestamps)

    @override
    def accepts_native(self, cells: ColumnCells) -> bool:
        if cells.is_empty or not _is_date(cells.column.type):
            return cells.is_empty
        # A column with placeholder dates is read as text, which their note quotes.
        bounds = pa.array(pc.min_max(cells.column).values()).cast(self.data_type, safe=False)
        return pc.all(
            pc.and_(pc.greater(bounds, MIN_REAL_DATE), pc.less(bounds, MAX_REAL_DATE))
        ).as_py()

    @override
    def convert_cells(
        self, native: ColumnCells, text: ColumnCells
    ) -> tuple[pa.ChunkedArray, list[str]]:
        if not self.accepts_native(native):
            text.date_fields.validate_order(self.get_order(text), text.location)
        return super().convert_cells(native, text)


@dataclass(frozen=True, eq=False)
class StringType(ColumnType):
    """Categories or text. `StringType()` only trims each cell.

    Attributes
    ----------
    levels : pyarrow.Array
        Known spellings. A variant of one, such as `male` for `Male`, is replaced by it.
    replacements : dict
        Levels for tokens that the training file spells differently, such as `Yes` for `true`.
        The empty token stands for an empty cell.
    """

    plural_name = "strings"
    data_type = pa.string()

    levels: pa.Array = field(default_factory=lambda: pa.array([], pa.string()))
    replacements: dict[str, str | None] = field(default_factory=dict)

    @override
    def parse_values(self, cells: ColumnCells) -> pa.Array:
        strings = cells.strings
        if not pc.all(pc.is_in(strings.drop_null(), self.levels), min_count=0).as_py():
            keys = parsers.compute_spelling_keys(strings)
            indices = pc.index_in(keys, parsers.compute_spelling_keys(self.levels))
            strings = pc.coalesce(self.levels.take(indices), strings)
        if self.replacements:
            tokens = pc.utf8_lower(strings).fill_null("")
            indices = pc.index_in(tokens, pa.array(list(self.replacements)))
            replaced = pa.array(list(self.replacements.values()), pa.string()).take(indices)
            strings = pc.if_else(indices.is_valid(), replaced, strings)
        return strings

    @override
    def accepts_native(self, cells: ColumnCells) -> bool:
        return False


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
        Its frame has `columns`, and then one more for each of those that has `markers`.
    """
    fixed_types = column_types or {}
    text_cells = {
        name: [ColumnCells(name, source.file, source.get_column(name)) for source in source_tables]
        for name in columns
    }
    native_cells = {name: list(map(_cast_digit_strings, text_cells[name])) for name in columns}
    types = {n: fixed_types.get(n) or _infer_native_type(native_cells[n]) for n in columns}
    for index, source in enumerate(source_tables):
        names = [name for name in columns if _lacks_text(text_cells[name], index, types[name])]
        if names := [name for name in names if source.column_names[name]]:
            text_source = read_source_table(source.file, (), names)
            for name in names:
                text_cells[name][index] = ColumnCells(
                    name, source.file, text_source.get_column(name)
                )
    converted = {}
    marker_columns = {}

    def convert_column(name: str) -> tuple[ColumnType, list[str]]:
        texts = text_cells.pop(name)
        present_texts = [cells for cells in texts if cells.column.type != pa.null()]
        column_type = types[name] or _infer_type(present_texts, date_order)
        # The original table can add a unit, but cannot decide on strings.
        if not types[name] and isinstance(column_type, StringType) and texts[2:]:
            known_texts = [cells for cells in texts[:2] if cells.column.type != pa.null()]
            column_type = _infer_type(known_texts or present_texts, date_order)
        conversions = list(
            map(column_type.convert_cells, native_cells.pop(name), texts, strict=True)
        )
        converted[name] = concatenate_columns([column for column, _ in conversions])
        notes = [note for _, file_notes in conversions for note in file_notes]
        if not types[name]:
            notes += _describe_inference(column_type, present_texts, converted[name])
        is_inferred = name not in fixed_types and not isinstance(column_type, StringType)
        if is_inferred and (markers := infer_markers(texts[0], conversions[0][0])):
            column_type = replace(column_type, markers=markers)
            notes.append(
                f"Column {name} has several kinds of missing value. Added the column "
                f"{name + MARKER_COLUMN_SUFFIX!r}, which keeps {format_list(map(repr, markers))}."
            )
        if column_type.markers:
            marker_columns[name] = concatenate_columns([*map(column_type.extract_markers, texts)])
        return column_type, notes

    with ThreadPoolExecutor(pa.cpu_count()) as executor:
        results = dict(zip(columns, executor.map(convert_column, columns), strict=True))
    notes = [note for source in source_tables for note in source.file.notes]
    typed_columns = {name: converted[name] for name in columns}
    for name in filter(marker_columns.__contains__, columns):
        typed_columns.setdefault(name + MARKER_COLUMN_SUFFIX, marker_columns[name])
    column_notes = {name: result[1] for name, result in results.items() if result[1]}
    notes += chain(*column_notes.values())
    column_types = {name: result[0] for name, result in results.items()}
    return TypedFrame(to_frame(typed_columns), notes, column_types, column_notes)


def concatenate_columns(columns: Sequence[pa.ChunkedArray]) -> pa.ChunkedArray:
    """Concatenate columns of one `ColumnType`, in a data type that holds every value."""
    data_type = columns[0].type
    if _is_numeric(data_type) or pa.types.is_boolean(data_type):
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


def _cast_digit_strings(cells: ColumnCells) -> ColumnCells:
    """Convert an id, which is read as text, without the cost of finding its distinct values."""
    if cells.column.type != pa.string() or parsers.parse_integers(cells.column[:1]) is None:
        return cells
    integers = parsers.parse_integers(cells.column)
    return cells if integers is None else replace(cells, column=integers)


def _lacks_text(columns: list[ColumnCells], index: int, column_type: ColumnType | None) -> bool:
    """Return whether the file at `index` must be read again for the exact text of a column."""
    cells = columns[index]
    if cells.column.type == pa.string():
        return False
    if column_type is None:
        return not all(_is_numeric(other.column.type) for other in columns)
    return bool(column_type.markers) or not column_type.accepts_native(cells)


def _is_numeric(data_type: pa.DataType) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    return any(check(data_type) for check in checks)


def _is_date(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(data_type) or pa.types.is_date(data_type))


# Inference. `columns` has one column's cells in each file, with the training file first.


def _infer_native_type(columns: Sequence[ColumnCells]) -> ColumnType | None:
    """Return the type on which the files' parsers agree, or None if the text must decide."""
    columns = [cells for cells in columns if not cells.is_empty]
    data_types = {cells.column.type for cells in columns}
    if all(map(_is_numeric, data_types)):
        if any(map(_may_hold_compact_dates, columns)):
            return None
        comma_columns = [cells for cells in columns if cells.file.decimal == ","]
        if not comma_columns:
            return NumberType()
        has_fractions = any(pa.types.is_floating(cells.column.type) for cells in comma_columns)
        return NumberType(",", "," if has_fractions else "", comma_columns[0].file.delimiter)
    if data_types == {pa.bool_()}:
        return BooleanType()
    return DateType() if all(map(_is_date, data_types)) else None


def _infer_type(columns: Sequence[ColumnCells], date_order: str | None) -> ColumnType:
    filled_columns = [cells for cells in columns if len(cells.sample)]
    if not filled_columns:
        is_text = all(cells.column.type == pa.string() for cells in columns)
        return infer_string_type(columns) if is_text else NumberType()
    # Arrow compiles a pattern on every call, so a column of words must not reach the long ones.
    samples = pa.concat_arrays([cells.sample for cells in filled_columns])
    if not parsers.match_pattern(samples, r"\d|^(true|false)$").any():
        return infer_string_type(columns)
    return (
        _infer_boolean_type(filled_columns)
        or _infer_date_type(filled_columns, date_order)
        or _infer_number_type(filled_columns)
        or infer_string_type(columns)
    )


def infer_string_type(columns: Sequence[ColumnCells]) -> StringType:
    """Return a string type whose levels are the most frequent spellings in `columns`."""
    encoded = pc.dictionary_encode(pa.concat_arrays([cells.strings for cells in columns]), "encode")
    counts = np.bincount(encoded.indices, np.concatenate([cells.counts for cells in columns]))
    levels = parsers.merge_case_variants(encoded.dictionary, counts).drop_null()
    string_type = StringType(levels)
    replacements = _map_boolean_synonyms(columns[0], string_type)
    if cells := next((cells for cells in columns if not cells.is_present.all()), None):
        replacements |= _map_missing_markers(cells, string_type)
    return StringType(levels, replacements)


def infer_markers(train: ColumnCells, converted: pa.ChunkedArray) -> tuple[str, ...]:
    """Return the spellings of the cells that became null, if several recur, but the empty one."""
    if train.column.type != pa.string() or not converted.null_count:
        return ()
    cells = ColumnCells(train.name, train.file, train.column.filter(converted.is_null()))
    counts = Counter[str]()
    for text, count in zip(cells.strings.to_pylist(), cells.counts.tolist(), strict=True):
        counts["" if text in (None, *parsers.NAN_SPELLINGS) else text.lower()] += count
    spellings = [text for text, count in counts.most_common() if count > MAX_STRAY_CELLS]
    return tuple(filter(None, spellings[:MAX_CATEGORY_LEVELS])) if len(spellings) > 1 else ()


def _map_missing_markers(cells: ColumnCells, string_type: StringType) -> dict[str, str | None]:
    """Map the markers that `cells` lack to theirs. pandas, for one, turns `NA` into null."""
    is_missing = ~cells.is_present
    order = np.argsort(-cells.counts[is_missing], kind="stable")
    levels = string_type.parse_values(cells).filter(is_missing).take(order).to_pylist()
    tokens = set(map(str.lower, parsers.CSV_NULL_VALUES))
    tokens -= {(level or "").lower() for level in levels}
    return dict.fromkeys(tokens, None if None in levels else levels[0])


def _map_boolean_synonyms(cells: ColumnCells, string_type: StringType) -> dict[str, str | None]:
    """If `cells` hold one pair of boolean words, map the other pairs to it."""
    if cells.is_present.sum() > MAX_CATEGORY_LEVELS:
        return {}
    levels = string_type.parse_values(cells).filter(cells.is_present).to_pylist()
    level_by_token = {level.lower(): level for level in levels}
    return {
        synonym: level_by_token[word]
        for words in parsers.BOOLEAN_SPELLINGS
        if level_by_token.keys() == set(words)
        for synonyms in parsers.BOOLEAN_SPELLINGS
        for synonym, word in zip(synonyms, words, strict=True)
    }


def _may_hold_compact_dates(cells: ColumnCells) -> bool:
    head = cells.column[:1000]
    return (pc.max(head).as_py() or 0) >= MIN_COMPACT_DATE and _is_frequent(
        dates.match_dates(cells.sample)
    )


def _is_frequent(sample_mask: np.ndarray) -> bool:
    return bool(sample_mask.sum() >= max(MIN_SAMPLE_MATCH_FRACTION * len(sample_mask), 1))


def _infer_boolean_type(columns: Sequence[ColumnCells]) -> BooleanType | None:
    """Accept true and false, or 0 and 1 beside words. User code expects Yes and No as strings."""
    train = columns[0]
    if len(train.sample) > MAX_CATEGORY_LEVELS:
        return None
    if not parsers.match_pattern(train.sample, "^(true|false)$").any():
        numbers = train.sample.filter(parsers.match_pattern(train.sample, r"^[\d.]+$"))
        has_words = any(parsers.match_pattern(c.sample, _BOOLEAN_WORDS).any() for c in columns)
        if not (len(numbers) and has_words) or parsers.parse_booleans(numbers).null_count:
            return None
    masks = [np.asarray(parsers.parse_booleans(cells.tokens).is_valid()) for cells in columns]
    return BooleanType() if _tolerates_invalid_cells(columns, masks) else None


def _infer_date_type(columns: Sequence[ColumnCells], date_order: str | None) -> DateType | None:
    if not any(_is_frequent(dates.match_dates(cells.sample)) for cells in columns):
        return None
    if all(cells.date_fields.has_only_month_and_number for cells in columns):
        return None
    order = next(filter(None, (cells.date_fields.infer_order() for cells in columns)), date_order)
    years = [c.date_fields.get_abbreviated_years(DateType(order).get_order(c)) for c in columns]
    date_type = DateType(order, dates.choose_max_year(np.concatenate(years)))
    date_masks = [np.asarray(date_type.parse_values(cells).is_valid()) for cells in columns]
    masks = [
        mask | parsers.match_pattern(cells.tokens, dates.PLACEHOLDER_PATTERN)
        for cells, mask in zip(columns, date_masks, strict=True)
    ]
    if all(parsers.match_pattern(cells.sample, r"^\d+(\.\d+)?$").all() for cells in columns):
        # Some amounts and codes are valid dates by chance, so digits alone need more evidence.
        date_count = sum(mask.sum() for mask in date_masks)
        invalid_count = sum((c.is_present & ~m).sum() for c, m in zip(columns, masks, strict=True))
        has_dates = all(dates.match_dates(cells.sample).any() for cells in columns)
        max_invalid_count = MAX_INVALID_FRACTION_COMPACT_DATES * date_count
        if (
            date_count < MIN_COMPACT_DATE_LEVELS
            or invalid_count > max_invalid_count
            or not has_dates
        ):
            return None
    is_tolerated = any(map(np.any, date_masks)) and _tolerates_invalid_cells(columns, masks)
    return date_type if is_tolerated else None


def _infer_number_type(columns: Sequence[ColumnCells]) -> NumberType | None:
    if not _is_frequent(parsers.match_pattern(columns[0].sample, _NUMBER_START_PATTERN)):
        return None
    if any(_is_frequent(parsers.match_pattern(c.sample, _IDENTIFIER_PATTERN)) for c in columns):
        return None
    factor_by_unit = parsers.choose_unit_factors(sum(map(_count_units, columns), Counter()))
    masks = [c.numbers.is_valid & ~np.isnan(c.numbers.get_factors(factor_by_unit)) for c in columns]
    if not _tolerates_invalid_cells(columns, masks):
        return None
    return NumberType(*_infer_number_format(columns), factor_by_unit)


def _infer_number_format(columns: Sequence[ColumnCells]) -> tuple[str | None, str, str | None]:
    """Return the `decimal`, `separators` and `delimiter` of a `NumberType`."""
    for cells in columns:
        if decimal := cells.numbers.infer_decimal(cells.counts, MIN_DECIMAL_EVIDENCE_FRACTION):
            return decimal, cells.numbers.separators, cells.file.delimiter
    known_columns = [cells for cells in columns if cells.file.decimal]
    # No value shows a fraction, so one file in which `1,234` is an integer decides for all.
    for cells in known_columns:
        separators = cells.numbers.separators
        if separators and str(cells.file.decimal) not in separators:
            return cells.file.decimal, separators, cells.file.delimiter
    for cells in known_columns:
        return cells.file.decimal, "", cells.file.delimiter
    return None, "", None


def _count_units(cells: ColumnCells) -> Counter[str]:
    """Count the cells with each unit. A suffix on a few cells is an error or part of a code."""
    encoded = pc.dictionary_encode(cells.numbers.units)
    totals = np.bincount(encoded.indices, cells.counts * cells.numbers.is_valid)
    counts = Counter(dict(zip(encoded.dictionary.to_pylist(), map(int, totals), strict=True)))
    has_units = counts[""] < (1 - MAX_INVALID_FRACTION) * counts.total()
    return counts if has_units else Counter()


def _tolerates_invalid_cells(
    columns: Sequence[ColumnCells], valid_masks: Sequence[np.ndarray]
) -> bool:
    """Return whether the cells outside `valid_masks` are errors, and not categories or codes."""
    for cells, mask in zip(columns, valid_masks, strict=True):
        if not mask.any() and cells.counts[cells.is_present].sum() > MAX_STRAY_CELLS:
            return False
    tokens = pa.concat_arrays([cells.tokens for cells in columns])
    counts = np.concatenate([cells.counts for cells in columns])
    is_valid = np.concatenate(valid_masks)
    is_invalid = np.asarray(tokens.is_valid()) & ~is_valid
    is_invalid[is_invalid] = ~parsers.match_pattern(tokens.filter(is_invalid), _UNKNOWN_PATTERN)
    # A category that train lacks would be of no use to a model.
    if not is_invalid[: len(valid_masks[0])].any():
        return True
    invalid_tokens = pc.dictionary_encode(tokens.filter(is_invalid))
    invalid_counts = np.bincount(invalid_tokens.indices, counts[is_invalid])
    invalid_count = invalid_counts.sum()
    cell_count = invalid_count + counts[is_valid].sum()
    if invalid_count <= min(MAX_STRAY_CELLS, MAX_INVALID_FRACTION * cell_count):
        return True
    level_count = pc.count_distinct(tokens.filter(is_valid)).as_py()
    if level_count <= MAX_CATEGORY_LEVELS:
        return bool(
            level_count > 1 and invalid_count <= MAX_INVALID_FRACTION_FEW_LEVELS * cell_count
        )
    code_count = parsers.match_pattern(invalid_tokens.dictionary, _CODE_PATTERN).sum()
    if code_count > MAX_STRAY_CODES and 2 * level_count < cell_count:
        return False
    # As a missing value, the most frequent string stays distinct from every valid value.
    return bool(invalid_count - invalid_counts.max() <= MAX_INVALID_FRACTION * cell_count)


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
            if not _is_date(cells.column.type) and len(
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
