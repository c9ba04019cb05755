"""Find the columns that identify a row, and read, validate and align ids."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oofkit.competition.files import CompetitionFiles, collapse_long_tables, get_file_column
from oofkit.competition.readers import UNNAMED_COLUMN, normalize_name, parsers, resolve_column_name
from oofkit.competition.readers.dates import parse_dates
from oofkit.competition.settings import Settings
from oofkit.errors import OofkitError, format_list
from oofkit.paths import SETTINGS_FILENAME

UNIQUENESS_SAMPLE_ROWS = 1000  # Nearly every column that is not an id repeats a value by then.
MIN_MATCHED_FRACTION = 0.5  # A column with most of the ids is the id, of an incomplete file.


@dataclass(frozen=True)
class IdColumns:
    """The columns that make up the id in test and in the sample, or none if rows are numbered."""

    test: tuple[str, ...]
    sample: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class RequestedRows:
    """The rows to predict: test with its id columns as strings, and the sample as strings."""

    files: CompetitionFiles
    test: pa.Table
    sample: pa.Table | None
    id_columns: IdColumns

    @property
    def requested_columns(self) -> list[str]:
        """The sample's columns other than its id. Empty if there is no sample."""
        header = [] if self.sample is None else self.sample.column_names
        return [name for name in header if name not in self.id_columns.sample]

    @cached_property
    def filled_columns(self) -> set[str]:
        """The columns of test that have a value."""
        return {name for name in self.test.column_names if not parsers.is_blank(self.test[name])}


def read_requested_rows(
    files: CompetitionFiles, settings: Settings, *, prefers_row_numbers: bool
) -> RequestedRows:
    """Read test and the sample. The id is found by its declaration, its name or its values.

    With `prefers_row_numbers`, a renamed id that only confirms the row order is not adopted. That
    keeps the row ids of a workspace that was scored without it.
    """
    indexed_files = files.with_unnamed_columns()
    files = indexed_files if settings.id == UNNAMED_COLUMN else files
    sample = _read_sample(files)
    columns = IdColumns(*_find_named_ids(files, sample, settings))
    if sample is not None and columns.sample and not columns.test:
        ids = sample[columns.sample[0]].combine_chunks()
        is_order_known = prefers_row_numbers and is_consecutive(ids)
        test = indexed_files.test.read()
        if name := _find_column_by_ids(test, ids, files.test.name, skips_ordered=is_order_known):
            columns = IdColumns((name,), columns.sample)
            files = indexed_files if name == UNNAMED_COLUMN else files
        elif indexed_files.test is files.test:
            return RequestedRows(files, test, sample, columns)
    test = files.test.read(columns.test)
    is_long = sample is not None and len(test) >= 2 * len(sample) and len(columns.test) == 1
    if is_long and not _is_unique(test[columns.test[0]]):
        files = collapse_long_tables(files, columns.test[0])
        test = files.test.read(columns.test)
    return RequestedRows(files, test, sample, columns)


def _read_sample(files: CompetitionFiles) -> pa.Table | None:
    """Return the sample's cells as strings. An unnamed first column is kept if it is the id."""
    if files.sample is None:
        return None
    file = files.sample.with_unnamed_column()
    sample = file.read(string_columns=file.columns)
    names = files.sample.columns
    shared_names = [name for name in names if resolve_column_name(name, files.test.columns)]
    if not len(file.columns) > len(names) > 1:
        return sample
    is_target = names[0] not in shared_names and resolve_column_name(names[0], files.train.columns)
    has_named_id = len(shared_names) > 1 or (_is_unique(sample[names[0]]) and not is_target)
    return sample.select(names) if has_named_id else sample


def _find_named_ids(
    files: CompetitionFiles, sample: pa.Table | None, settings: Settings
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the declared id columns, or those that the sample and the column names indicate."""
    test_names = files.test.columns
    test_columns = tuple(get_file_column(files.test, name) for name in settings.id_columns)
    if sample is None:
        matches = [name for name in test_names if normalize_name(name) == "id"]
        matches += [name for name in test_names[:1] if re.search(r"(I[dD]|[_ ]id)$", name)]
        return (test_columns or tuple(matches[:1]), ())
    header = sample.column_names
    shared = {column: name for name in header if (column := resolve_column_name(name, test_names))}
    if not test_columns:
        is_id_last = normalize_name(header[-1]).endswith("id") and header[0] not in shared.values()
        name = header[-1] if is_id_last else header[0]
        test_columns = tuple(column for column in shared if shared[column] == name)
        if test_columns and len(shared) > 1 and not _is_unique(sample[name]):
            is_key = [_is_unique(sample[name]) for name in shared.values()]
            test_columns = (list(shared)[is_key.index(True)],) if any(is_key) else tuple(shared)
    if test_columns and all(column in shared for column in test_columns):
        return (test_columns, tuple(shared[column] for column in test_columns))
    train_only = [name for name in files.train.columns if name not in test_names]
    is_target_first = resolve_column_name(header[0], settings.target or train_only)
    if is_target_first and len(header) > 1 and normalize_name(header[-1]).endswith("id"):
        return (test_columns, (header[-1],))
    return (test_columns, () if len(header) == 1 or is_target_first else (header[0],))


def _find_column_by_ids(
    table: pa.Table, ids: pa.Array, filename: str, *, skips_ordered: bool
) -> str | None:
    """Return the column of test that holds the sample's `ids` under another name, if any."""
    matches = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        head = column[:UNIQUENESS_SAMPLE_ROWS]
        is_fractional = pa.types.is_floating(head.type) and not pc.floor(head).equals(head)
        if is_fractional or not _is_unique(head):
            continue
        values = column.cast(pa.string()).combine_chunks()
        indices = match_ids(ids, values)
        if skips_ordered and np.array_equal(indices, np.arange(len(table))):
            continue
        fraction = (indices >= 0).mean()
        # A counter that starts at another number confirms the row order. It is not the id.
        if fraction == 1 or (fraction >= MIN_MATCHED_FRACTION and not is_consecutive(values)):
            matches[name] = indices
    complete = {name: indices for name, indices in matches.items() if (indices >= 0).all()}
    matches = complete or matches
    if len(matches) > 1:
        matches.pop(UNNAMED_COLUMN, None)
    if len({indices.tobytes() for indices in matches.values()}) > 1:
        raise OofkitError(
            f"The sample's ids could be {' or '.join(map(repr, matches))} of {filename}. "
            f'Choose with --id, or set id = "COLUMN" in {SETTINGS_FILENAME}.'
        )
    return next(iter(matches), None)


def join_ids(table: pa.Table, columns: Sequence[str], separator: str, filename: str) -> pa.Array:
    """Return the validated ids that string `columns` make up, or row numbers without columns."""
    if not columns:
        return pa.array(np.arange(len(table))).cast(pa.string())
    ids = concatenate_ids([table[name] for name in columns], separator)
    validate_unique_ids(ids, filename, " and ".join(columns))
    return ids


def concatenate_ids(parts: Sequence[pa.ChunkedArray], separator: str) -> pa.Array:
    """Join string columns into one array of ids."""
    joined = parts[0] if len(parts) == 1 else pc.binary_join_element_wise(*parts, separator)
    return joined.combine_chunks()


def validate_unique_ids(ids: pa.Array, filename: str, column: str | None) -> None:
    """Raise if an id is missing or repeated."""
    if ids.null_count or pc.any(pc.equal(ids, "")).as_py():
        raise OofkitError(f"{filename} has a row without {column}. Fill it in, or delete the row.")
    numbers = parsers.parse_integers(ids)
    is_increasing = numbers is not None and (np.diff(numbers.to_numpy()) > 0).all()
    if not is_increasing and not _is_unique(ids):
        value_counts = pc.value_counts(ids)
        repeated = value_counts.field("values").filter(pc.greater(value_counts.field("counts"), 1))
        raise OofkitError(
            f"{filename} has duplicate ids in {column}: {format_list(repeated, 3)}. Delete the "
            "repeated rows, or name the id column with --id."
        )


def is_consecutive(ids: pa.Array) -> bool:
    """Return whether string `ids` are integers that increase by 1."""
    numbers = parsers.parse_integers(ids)
    return numbers is not None and bool((np.diff(numbers.to_numpy()) == 1).all())


def _is_unique(values: pa.Array | pa.ChunkedArray) -> bool:
    return values.null_count == 0 and bool(pc.count_distinct(values).as_py() == len(values))


def match_ids(requested_ids: pa.Array, available_ids: pa.Array) -> np.ndarray:
    """Find each requested id among the available ids.

    Exact spellings are tried first, then normalized numbers, then dates. A normalization that
    would merge two requested ids is not used.

    Parameters
    ----------
    requested_ids : pyarrow.StringArray of shape (requested,)
    available_ids : pyarrow.StringArray of shape (available,)

    Returns
    -------
    ndarray of shape (requested,)
        Index into `available_ids`, or -1 for an id that is absent.
    """
    if requested_ids.equals(available_ids):
        return np.arange(len(requested_ids))
    best_indices = np.full(len(requested_ids), -1)
    distinct_count = pc.count_distinct(requested_ids)
    for normalize in (lambda ids: ids, _normalize_numbers, _normalize_dates):
        requested = normalize(requested_ids)
        available = normalize(available_ids)
        if requested.type == available.type and pc.count_distinct(requested) == distinct_count:
            indices = pc.index_in(requested, available, skip_nulls=True).fill_null(-1).to_numpy()
            if (indices >= 0).sum() > (best_indices >= 0).sum():
                best_indices = indices
        if (best_indices >= 0).all():
            break
    return best_indices


def _normalize_numbers(ids: pa.Array) -> pa.Array:
    """Remove what a spreadsheet or a float conversion added, as in `012`, `12.0` and `1,200`."""
    ids = pc.utf8_lower(parsers.normalize_strings(ids))
    ids = pc.replace_substring_regex(ids, r"^0*(\d+?)([.,]0{1,2})?$", r"\1")
    has_separators = pc.match_substring_regex(ids, r"^\d{1,3}([., ']\d{3})+$")
    ids = pc.if_else(has_separators, pc.replace_substring_regex(ids, r"\D", ""), ids)
    has_exponent = pc.match_substring_regex(ids, r"^\d(\.\d+)?e\+\d+$")
    integers = pc.if_else(has_exponent, ids, None).cast(pa.float64()).cast(pa.int64(), safe=False)
    return pc.if_else(has_exponent, integers.cast(ids.type), ids)


def _normalize_dates(ids: pa.Array) -> pa.Array:
    try:
        timestamps = parse_dates(parsers.normalize_strings(ids), None, "the ids")
    except OofkitError:  # The order of day and month is ambiguous.
        return ids
    return ids if timestamps is None else timestamps
