"""Infer one type for a column from its cells in every file, tolerating a few invalid cells."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oofkit.competition.readers import dates, parsers
from oofkit.competition.readers.cells import ColumnCells
from oofkit.competition.readers.column_types import (
    MIN_DECIMAL_EVIDENCE_FRACTION,
    BooleanType,
    ColumnType,
    DateType,
    NumberType,
    StringType,
    infer_decimal,
    is_date,
    is_numeric,
)
from oofkit.competition.readers.units import choose_unit_factors, get_factors

MIN_SAMPLE_MATCH_FRACTION = 0.4
# With few distinct values, a rare string is as likely to be a category as an error.
MAX_CATEGORY_LEVELS = 24
MAX_STRAY_CELLS = 2
MAX_INVALID_FRACTION_FEW_LEVELS = 0.01
MAX_INVALID_FRACTION = 0.2
MAX_STRAY_CODES = 5
MIN_COMPACT_DATE = 190_001
MIN_COMPACT_DATE_LEVELS = 6
MAX_INVALID_FRACTION_COMPACT_DATES = 0.05

_NUMBER_START_PATTERN = rf"^{parsers.CURRENCY_PATTERN}?[^a-z0-9]*(\d|inf(inity)?$)"
_BOOLEAN_WORDS = "^(true|false|yes|no|y|n|t|f|on|off)$"
# An integer that uint64 cannot hold is an identifier, which a float would merge with others.
# So is a hexadecimal code.
_IDENTIFIER_PATTERN = r"^(\d{21,}|[2-9]\d{19}|0x[\da-f]+)$"
_UNKNOWN_PATTERN = r"^(unk|unknown|undefined|unspecified|not [a-z ]+|tbd|nil|error|#[a-z]+[!?]?)$"
_CODE_PATTERN = r"^[a-z]+[_-]?\d[\w.-]*$|^\d+[a-z][a-z\d]*$"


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
