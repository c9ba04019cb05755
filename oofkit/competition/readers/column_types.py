"""Column types: each converts any file's cells as the training data's were converted."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from datetime import datetime
from typing import override

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oofkit.competition.readers import dates, parsers
from oofkit.competition.readers.cells import ColumnCells
from oofkit.competition.readers.table_file import TableFile
from oofkit.competition.readers.units import get_factors
from oofkit.errors import format_list

# One mistyped cell must not decide what every `1,234` in a column means.
MIN_DECIMAL_EVIDENCE_FRACTION = 0.05
MIN_REAL_DATE = datetime(2, 1, 1)
MAX_REAL_DATE = datetime(9998, 12, 31)
MAX_LISTED_VALUES = 3
MAX_LISTED_CHARACTERS = 30

type Conversion = tuple[pa.ChunkedArray, list[str]]
"""A converted column, and notes on the cells that were treated as missing."""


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
