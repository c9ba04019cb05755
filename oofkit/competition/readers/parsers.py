"""Parse strings as numbers, booleans or categories. Callers pass distinct values, for speed."""

import re
from collections import Counter
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oofkit.errors import OofkitError

DAY_SECONDS = 86_400
CSV_NULL_VALUES = ("", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "None", "#N/A", "?", "-")
# How a program prints a float that is missing. It means what an empty cell does.
NAN_SPELLINGS = ("NaN", "nan")
MISSING_VALUE_MARKERS = frozenset(
    {*map(str.lower, CSV_NULL_VALUES), ".", "--", "\u2013", "\u2014", "n.a.", "nat", "<na>"}
    | {"missing", "\\n", "#div/0!", "#value!", "#ref!", "#num!"}
)
BOOLEAN_SPELLINGS = (
    ("false", "true"),
    ("no", "yes"),
    ("n", "y"),
    ("f", "t"),
    ("0", "1"),
    ("0.0", "1.0"),
    ("off", "on"),
)
MAX_EXACT_FLOAT_DIGITS = 15
CURRENCY_PATTERN = r"(?:usd|eur|gbp|chf|inr|jpy|cad|aud|rs\.?|(?:us|r|a|c)\$)"

_NUMBER_TEMPLATE = (
    r"^[+-]?(([1-9]\d{{0,2}}({0}\d{{2,3}})*{0}\d{{3}}|\d+)({1}\d*)?|{1}\d+)(e[+-]?\d+)?$"
    r"|^[+-]?inf(inity)?$"
)
_NUMBER_REWRITES = (
    (rf"^{CURRENCY_PATTERN}|^'|[$€£¥₹%]", ""),
    # Matches cannot overlap, so one pass leaves every other separator.
    *[(r"(\d)[ '\x{2019}](\d{3})", r"\1\2")] * 2,
    (r"^\((.*)\)$|^([\d.,]+)-$", r"-\1\2"),
    ("\u2212", "-"),
)

_UNIT_PATTERN = r"^(?P<number>[^a-z]*\d) ?(?P<unit>[a-z°μ][a-z°/. ]{0,14}[23]?)$"
# Each quantity's units, in multiples of one base unit. The empty unit is a bare number.
_QUANTITIES: tuple[dict[str, float], ...] = (
    {"mm": 1e-3, "cm": 1e-2, "m": 1, "km": 1e3, "in": 0.0254, "ft": 0.3048, "mile": 1609.344},
    {"mg": 1e-3, "g": 1, "kg": 1e3, "oz": 28.349523125, "lb": 453.59237},
    {"ml": 1e-3, "cl": 1e-2, "l": 1},
    {"kb": 1, "mb": 2**10, "gb": 2**20, "tb": 2**30},
    {"": 1, "k": 1e3, "m": 1e6, "bn": 1e9, "b": 1e9, "million": 1e6, "billion": 1e9},
    {"ms": 1e-3, "s": 1, "sec": 1, "second": 1, "min": 60, "minute": 60}
    | {"h": 3600, "hr": 3600, "hour": 3600, "day": DAY_SECONDS, "week": 7 * DAY_SECONDS}
    | {"month": 30.4375 * DAY_SECONDS, "year": 365.25 * DAY_SECONDS},
)


def normalize_strings(values: pa.Array) -> pa.Array:
    """Trim and NFKC-normalize. Only an empty string becomes null, since `NA` may be a category."""
    if not pc.all(pc.string_is_ascii(values)).as_py():
        values = pc.utf8_normalize(values, "NFKC")
    values = pc.utf8_trim_whitespace(values)
    return pc.if_else(pc.equal(values, ""), None, values)


def mask_missing_markers(values: pa.Array) -> pa.Array:
    """Return `values` in lower case, with null for each missing-value marker."""
    lowercase = pc.utf8_lower(values)
    is_marker = pc.is_in(lowercase, pa.array(MISSING_VALUE_MARKERS, values.type))
    return pc.if_else(is_marker, None, lowercase)


def is_blank(column: pa.ChunkedArray, markers: Collection[str] = MISSING_VALUE_MARKERS) -> bool:
    """Return whether every cell is null or one of the lower-case `markers`."""
    if column.null_count == len(column) or column.type not in (pa.string(), pa.large_string()):
        return bool(column.null_count == len(column))
    # The first cell settles most columns.
    return all(
        value.strip().lower() in markers
        for cells in (column.drop_null()[:1], column)
        for value in pc.unique(cells).drop_null().to_pylist()
    )


def match_pattern(values: pa.Array, pattern: str) -> np.ndarray:
    """Return a mask of the values in which the regular expression `pattern` occurs."""
    return np.asarray(pc.match_substring_regex(values, pattern).fill_null(fill_value=False))


def mask_digits(text: str) -> str:
    """Return the notation of `text`, with 0 for each run of digits."""
    return re.sub(r"\d+", "0", text)


def is_number(text: str) -> bool:
    """Return whether `text` has the form of a number, under either decimal separator."""
    return re.fullmatch(r"[+-]?[\d.,]+(e[+-]?\d+)?", text) is not None


def parse_integers(values: pa.Array) -> pa.Array | None:
    """Return int64 values if all are short digit strings, as most ids are, or else None."""
    if not pc.all(pc.ascii_is_decimal(values)).as_py():
        return None
    max_length = pc.max(pc.binary_length(values)).as_py()
    return values.cast(pa.int64()) if max_length <= MAX_EXACT_FLOAT_DIGITS else None


def parse_booleans(tokens: pa.Array) -> pa.Array:
    """Return the boolean that each lower-case token spells, or null."""
    words = pa.array([word for pair in BOOLEAN_SPELLINGS for word in pair], tokens.type)
    return pc.bit_wise_and(pc.index_in(tokens, words), 1).cast(pa.bool_())


class NumberStrings:
    """Lower-case tokens, split into numbers and units.

    Attributes
    ----------
    digits : pyarrow.Array
        Each token without its unit and currency symbols.
    units : pyarrow.Array
        Each unit in the singular, or "".
    is_valid : ndarray
        Mask of the `digits` that are numbers under either decimal separator.
    is_ambiguous : ndarray
        Mask of those, such as `1,234`, whose value depends on the decimal separator.
    """

    def __init__(self, tokens: pa.Array) -> None:
        parts = pc.extract_regex(tokens, _UNIT_PATTERN)
        units = pc.struct_field(parts, "unit").fill_null("")
        self.units = pc.replace_substring_regex(units, r"^([a-z]{2,}?)s?\.?$", r"\1")
        digits = pc.coalesce(pc.struct_field(parts, "number"), tokens)
        if match_pattern(digits, r"[^\d.,]-|[^\d.,-]|-$").any():
            for pattern, replacement in _NUMBER_REWRITES:
                digits = pc.replace_substring_regex(digits, pattern, replacement)
                digits = pc.utf8_trim_whitespace(digits)
        self.digits = digits
        self._fits_point = match_pattern(digits, _NUMBER_TEMPLATE.format(",", r"\."))
        self._fits_comma = match_pattern(digits, _NUMBER_TEMPLATE.format(r"\.", ","))
        self.is_valid = self._fits_point | self._fits_comma
        self.is_ambiguous = self._fits_point & self._fits_comma & match_pattern(digits, "[.,]")

    @property
    def separators(self) -> str:
        """Those of `.` and `,` that occur in the numbers."""
        numbers = self.digits.filter(self.is_valid)
        return "".join(mark for mark in ".," if pc.any(pc.match_substring(numbers, mark)).as_py())

    def infer_decimal(self, counts: np.ndarray, min_fraction: float) -> str | None:
        """Return the decimal separator whose evidence is `min_fraction` of the ambiguous cells."""
        point_count = counts[self._fits_point & ~self._fits_comma].sum()
        comma_count = counts[self._fits_comma & ~self._fits_point].sum()
        if max(point_count, comma_count) <= min_fraction * counts[self.is_ambiguous].sum():
            return None
        return "," if comma_count > point_count else "."

    def get_factors(self, factor_by_unit: dict[str, float]) -> np.ndarray:
        """Return the factor of each unit, or NaN for a unit that is not accepted."""
        indices = pc.index_in(self.units, pa.array(list(factor_by_unit), self.units.type))
        return np.asarray(pa.array(list(factor_by_unit.values()), pa.float64()).take(indices))

    def to_plain_strings(self, decimal: str | None, location: str) -> pa.Array:
        """Return strings that Arrow can cast, or null. `decimal` decides the ambiguous ones."""
        if decimal is None and self.is_ambiguous.any():
            raise OofkitError(
                f"In {location}, {self.digits[self.is_ambiguous.argmax()]} could have a decimal "
                'separator or a thousands separator. Set decimal = "." or decimal = "," in '
                "competition.toml."
            )
        uses_comma = self._fits_comma & (~self._fits_point | (decimal == ","))
        plain = pc.if_else(
            uses_comma,
            pc.replace_substring(pc.replace_substring(self.digits, ".", ""), ",", "."),
            pc.replace_substring(self.digits, ",", ""),
        )
        return pc.if_else(self.is_valid, pc.utf8_ltrim(plain, "+"), None)


def compute_spelling_keys(values: pa.Array) -> pa.Array:
    """Return keys that are equal for `2` and `2.0`, and for `Male` and `male`.

    Short codes and codes with digits keep their case, which often carries meaning there.
    """
    plain = pc.replace_substring_regex(values, r"^(-?\d+)\.0+$", r"\1")
    is_word = pc.match_substring_regex(plain, r"(?i)^[^\d]{3,}$|^(no|y|n|m|f)$|[a-z]{3,}[ _-]")
    return pc.if_else(is_word, pc.utf8_lower(plain), plain)


def merge_case_variants(values: pa.Array, counts: np.ndarray) -> pa.Array:
    """Replace each value by the spelling of its key that has the largest of `counts`."""
    keys = pc.dictionary_encode(compute_spelling_keys(values), "encode")
    if len(keys.dictionary) == len(values):
        return values
    codes = keys.indices.to_numpy()
    order = np.argsort(counts, kind="stable")
    most_frequent_indices = np.empty(len(keys.dictionary), np.intp)
    most_frequent_indices[codes[order]] = order
    return values.take(most_frequent_indices[codes])


def choose_unit_factors(unit_counts: Counter[str]) -> dict[str, float]:
    """Return the factor from each accepted unit to the column's unit, which is the first key."""
    units = [unit for unit, count in unit_counts.most_common() if unit and count]
    if not units:
        return {"": 1.0}
    quantity = max(
        _QUANTITIES,
        key=lambda factors: (
            sum(unit_counts[unit] for unit in units if unit in factors),
            "" in factors and unit_counts[""] > 0,
        ),
    )
    if units[0] not in quantity:
        quantity = {units[0]: 1.0}
    base_unit = "" if "" in quantity else units[0]
    factors = {unit: factor / quantity[base_unit] for unit, factor in quantity.items()}
    return {base_unit: 1.0, "": 1.0} | factors
