"""Column types: infer one from every file's cells, and convert any file's cells to it."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import override

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oofkit.competition.readers import dates, parsers
from oofkit.competition.readers.dates import DateFields
from oofkit.competition.readers.parsers import choose_unit_factors, get_factors, split_units
from oofkit.competition.readers.table_file import TableFile
from oofkit.errors import format_list

SAMPLE_SIZE = 200  # Bounds the cost of ruling out a type.

# One mistyped cell must not decide what every `1,234` in a column means.
MIN_DECIMAL_EVIDENCE_FRACTION = 0.05
MIN_REAL_DATE = datetime(2, 1, 1)
MAX_REAL_DATE = datetime(9998, 12, 31)
MAX_LISTED_VALUES = 3
MAX_LISTED_CHARACTERS = 30

type Conversion = tuple[pa.ChunkedArray, list[str]]
"""A converted column, and notes on the cells that were treated as missing."""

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
    """The cells of column `name` in `file`. Each view but `sample` has a row per distinct value."""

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
        if self.column.type == pa.string():
            values = self._value_counts.field("values")
        else:
            values = self.column[: 100 * SAMPLE_SIZE].drop_null()
        indices = np.arange(0, len(values), len(values) // SAMPLE_SIZE + 1)
        strings = pc.unique(values.take(indices)).cast(pa.string())
        return parsers.mask_missing_markers(parsers.normalize_strings(strings)).drop_null()

    @cached_property
    def _value_counts(self) -> pa.StructArray:
        return pc.value_counts(self.column)

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of cells with each value."""
        return self._value_counts.field("counts").to_numpy()

    @cached_property
    def strings(self) -> pa.Array:
        """Trimmed strings, with null for an empty cell."""
        return parsers.normalize_strings(self._value_counts.field("values").cast(pa.string()))

    @cached_property
    def tokens(self) -> pa.Array:
        """Lower-case strings, with null for a missing-value marker."""
        return parsers.mask_missing_markers(self.strings)

    @cached_property
    def is_present(self) -> np.ndarray:
        """Mask of the values that are not missing."""
        return np.asarray(self.tokens.is_valid())

    @cached_property
    def quantities(self) -> tuple[parsers.NumberStrings, pa.Array]:
        """The values as numbers, and their units."""
        numbers, units = split_units(self.tokens)
        return parsers.NumberStrings.from_tokens(numbers), units

    @cached_property
    def date_fields(self) -> DateFields:
        """The values as calendar fields."""
        return DateFields.from_tokens(self.tokens)

    def expand_to_rows(self, values: pa.Array) -> pa.ChunkedArray:
        """Return, for each cell, the element of `values` that belongs to its distinct value."""
        distinct_values = self._value_counts.field("values")
        if values.equals(distinct_values):
            return self.column
        return pa.chunked_array([values]).take(pc.index_in(self.column, distinct_values))


class ColumnType(ABC):
    """The type of one column, with the spelling conventions inferred for it."""

    plural_name: str

    @abstractmethod
    def parse_values(self, cells: ColumnCells) -> pa.Array:
        """Return the typed value of each distinct cell, or null for one that has none."""

    def accepts_native(self, cells: ColumnCells) -> bool:
        """Return whether the column is usable as it was read, without the text of its cells."""
        return cells.is_empty

    def convert_cells(self, cells: ColumnCells) -> Conversion:
        """Convert a column. A cell that does not fit the type becomes a missing value."""
        values = self.parse_values(cells)
        is_invalid = cells.is_present & np.asarray(values.is_null())
        notes = self._describe_invalid_cells(
            cells, cells.strings.filter(is_invalid), cells.counts[is_invalid].sum()
        )
        return cells.expand_to_rows(values), notes

    def _describe_invalid_cells(
        self, cells: ColumnCells, values: pa.Array, count: int
    ) -> list[str]:
        if not count:
            return []
        examples = [repr(str(value)[:MAX_LISTED_CHARACTERS]) for value in values]
        return [
            f"Treated {count:,} {'cell' if count == 1 else 'cells'} as missing in "
            f"{cells.location}, which holds {self.plural_name}: "
            f"{format_list(examples, MAX_LISTED_VALUES)}."
        ]


@dataclass(frozen=True)
class BooleanType(ColumnType):
    """Booleans in any of `BOOLEAN_SPELLINGS`."""

    plural_name = "booleans"

    @override
    def parse_values(self, cells: ColumnCells) -> pa.Array:
        return parsers.parse_booleans(cells.tokens)

    @override
    def accepts_native(self, cells: ColumnCells) -> bool:
        return cells.is_empty or pa.types.is_boolean(cells.column.type)

    @override
    def convert_cells(self, cells: ColumnCells) -> Conversion:
        if self.accepts_native(cells):
            return cells.column.cast(pa.bool_()), []
        return super().convert_cells(cells)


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

    decimal: str | None = None
    separators: str = ""
    delimiter: str | None = None
    factor_by_unit: dict[str, float] = field(default_factory=lambda: {"": 1.0})

    @override
    def parse_values(self, cells: ColumnCells) -> pa.Array:
        numbers, units = cells.quantities
        plain = numbers.to_plain_strings(self._choose_decimal(cells), cells.location)
        factors = get_factors(units, self.factor_by_unit)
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
        return cells.is_empty or is_numeric(cells.column.type)

    @override
    def convert_cells(self, cells: ColumnCells) -> Conversion:
        if self.accepts_native(cells):
            is_number = is_numeric(cells.column.type)
            return cells.column if is_number else cells.column.cast(pa.float64()), []
        if cells.column.type == pa.string():
            integers = parsers.parse_integers(cells.column)
            if integers is not None:
                return integers, []
        return super().convert_cells(cells)

    def _choose_decimal(self, cells: ColumnCells) -> str | None:
        numbers = cells.quantities[0]
        ambiguous_values = numbers.digits.filter(numbers.is_ambiguous)
        if not len(ambiguous_values):
            return None
        if decimal := infer_decimal(cells, MIN_DECIMAL_EVIDENCE_FRACTION):
            return decimal
        separator = "," if "," in ambiguous_values[0].as_py() else "."
        return self._get_decimal(cells.file, separator) or infer_decimal(cells, 0)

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
        # The text of a number loses nothing that a date needs.
        return cells.column.type != pa.string()

    @override
    def convert_cells(self, cells: ColumnCells) -> Conversion:
        if not (cells.is_empty or is_date(cells.column.type)):
            cells.date_fields.validate_order(self.get_order(cells), cells.location)
            return super().convert_cells(cells)
        column = cells.column.cast(pa.timestamp("us"), safe=False)
        is_placeholder = pc.or_(pc.less(column, MIN_REAL_DATE), pc.greater(column, MAX_REAL_DATE))
        placeholders = cells.column.filter(is_placeholder).cast(pa.string())
        notes = self._describe_invalid_cells(cells, pc.unique(placeholders), len(placeholders))
        return pc.if_else(is_placeholder, None, column) if notes else column, notes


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

    @override
    def convert_cells(self, cells: ColumnCells) -> Conversion:
        if cells.column.type == pa.null():
            return cells.column.cast(pa.string()), []
        return cells.expand_to_rows(self.parse_values(cells)), []


@dataclass(frozen=True)
class MarkedType(ColumnType):
    """A type whose missing values have several spellings, which may differ in meaning.

    Attributes
    ----------
    value_type : ColumnType
        The type of the cells that are not missing.
    markers : tuple of str
        The lower-case spellings, such as `none`, that a second column keeps.
    """

    value_type: ColumnType
    markers: tuple[str, ...]

    @override
    def parse_values(self, cells: ColumnCells) -> pa.Array:
        return self.value_type.parse_values(cells)

    @override
    def accepts_native(self, cells: ColumnCells) -> bool:
        return False

    @override
    def convert_cells(self, cells: ColumnCells) -> Conversion:
        return self.value_type.convert_cells(cells)

    def extract_markers(self, cells: ColumnCells) -> pa.ChunkedArray:
        """Return each cell's marker, or null for a value or an empty cell."""
        if cells.is_empty:
            return cells.column.cast(pa.string())
        markers = pa.array(self.markers)
        return cells.expand_to_rows(
            markers.take(pc.index_in(pc.utf8_lower(cells.strings), markers))
        )


def infer_decimal(cells: ColumnCells, min_fraction: float) -> str | None:
    """Return the decimal separator, if its evidence is `min_fraction` of the ambiguous cells."""
    numbers = cells.quantities[0]
    evidence = numbers.count_evidence(cells.counts)
    decimal = max(evidence, key=evidence.__getitem__)
    ambiguous_count = cells.counts[numbers.is_ambiguous].sum()
    return decimal if evidence[decimal] > min_fraction * ambiguous_count else None


def is_numeric(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is an integer, floating-point or decimal type."""
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    return any(check(data_type) for check in checks)


def is_date(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a date or timestamp type."""
    return bool(pa.types.is_timestamp(data_type) or pa.types.is_date(data_type))


def infer_native_type(columns: Sequence[ColumnCells]) -> ColumnType | None:
    """Return the type on which the files' parsers agree, or None if the text must decide."""
    columns = [cells for cells in columns if not cells.is_empty]
    data_types = {cells.column.type for cells in columns}
    if all(map(is_numeric, data_types)):
        if any(map(_may_hold_compact_dates, columns)):
            return None
        comma_columns = [cells for cells in columns if cells.file.decimal == ","]
        if not comma_columns:
            return NumberType()
        has_fractions = any(pa.types.is_floating(cells.column.type) for cells in comma_columns)
        return NumberType(",", "," if has_fractions else "", comma_columns[0].file.delimiter)
    if data_types == {pa.bool_()}:
        return BooleanType()
    return DateType() if all(map(is_date, data_types)) else None


def infer_column_type(columns: Sequence[ColumnCells], date_order: str | None) -> ColumnType:
    """Return the type of a column, given its cells in each file, with the training file first."""
    if all(_holds_integer_strings(cells) for cells in columns):
        return NumberType()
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


def _holds_integer_strings(cells: ColumnCells) -> bool:
    if cells.column.type != pa.string() or parsers.parse_integers(cells.column[:1]) is None:
        return False
    integers = parsers.parse_integers(cells.column)
    return integers is not None and not _may_hold_compact_dates(
        ColumnCells(cells.name, cells.file, integers)
    )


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
    factor_by_unit = choose_unit_factors(sum(map(_count_units, columns), Counter()))
    masks = [
        cells.quantities[0].is_valid & ~np.isnan(get_factors(cells.quantities[1], factor_by_unit))
        for cells in columns
    ]
    if not _tolerates_invalid_cells(columns, masks):
        return None
    return NumberType(*_infer_number_format(columns), factor_by_unit)


def _infer_number_format(columns: Sequence[ColumnCells]) -> tuple[str | None, str, str | None]:
    """Return the `decimal`, `separators` and `delimiter` of a `NumberType`."""
    for cells in columns:
        if decimal := infer_decimal(cells, MIN_DECIMAL_EVIDENCE_FRACTION):
            return decimal, cells.quantities[0].separators, cells.file.delimiter
    known_columns = [cells for cells in columns if cells.file.decimal]
    # No value shows a fraction, so one file in which `1,234` is an integer decides for all.
    for cells in known_columns:
        separators = cells.quantities[0].separators
        if separators and str(cells.file.decimal) not in separators:
            return cells.file.decimal, separators, cells.file.delimiter
    for cells in known_columns:
        return cells.file.decimal, "", cells.file.delimiter
    return None, "", None


def _count_units(cells: ColumnCells) -> Counter[str]:
    """Count the cells with each unit. A suffix on a few cells is an error or part of a code."""
    numbers, units = cells.quantities
    encoded = pc.dictionary_encode(units)
    totals = np.bincount(encoded.indices, cells.counts * numbers.is_valid)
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
