"""Find the columns that identify a row, and read, validate and align ids."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oofkit.competition.files import CompetitionFiles, collapse_long_tables, get_file_column
from oofkit.competition.readers import (
    UNNAMED_COLUMN,
    normalize_name,
    parsers,
    resolve_column_name,
    resolve_column_names,
)
from oofkit.competition.readers.dates import parse_dates
from oofkit.competition.settings import Settings
from oofkit.errors import OofkitError, format_list
from oofkit.paths import SETTINGS_FILENAME

UNIQUENESS_SAMPLE_ROWS = 1000  # Nearly every column that is not an id repeats a value by then.
MIN_MATCHED_FRACTION = 0.5  # A column with most of the ids is the id, of an incomplete file.


class RequestedRows:
    """Test and the sample. The id is found by its declaration, its name or its values.

    Attributes
    ----------
    files : CompetitionFiles
        The files, with a saved index as a column if it is the id, and one row per id.
    test : pyarrow.Table
        Its id columns are strings.
    sample : pyarrow.Table
        All cells as strings. It has no columns if there is no sample.
    test_id_names, sample_id_names : list of str
        The columns that make up the id, or none if the rows are numbered.
    requested_columns : list of str
        The sample's other columns.
    """

    def __init__(self, files: CompetitionFiles, settings: Settings) -> None:
        indexed_files = replace(
            files, train=files.train.with_unnamed_column(), test=files.test.with_unnamed_column()
        )
        files = indexed_files if settings.id == UNNAMED_COLUMN else files
        self.sample = sample = _read_sample(files)
        names, self.sample_id_names = _find_named_ids(files, sample, settings)
        self.requested_columns = [n for n in sample.column_names if n not in self.sample_id_names]
        test = None
        if self.sample_id_names and not names and settings.id != "":
            test = indexed_files.test.read()
            ids = sample[self.sample_id_names[0]].combine_chunks()
            names = _find_column_by_ids(test, ids, files.test.name)
            files = indexed_files if names == [UNNAMED_COLUMN] else files
        test = files.test.read(names) if test is None or names else test.select(files.test.columns)
        if len(names) == 1 and 0 < 2 * len(sample) <= len(test) and not _is_unique(test[names[0]]):
            files = collapse_long_tables(files, names[0])
            test = files.test.read(names)
        self.files = files
        self.test = test
        self.test_id_names = names

    @cached_property
    def filled_columns(self) -> set[str]:
        """The columns of test that have a value."""
        return {name for name in self.test.column_names if not parsers.is_blank(self.test[name])}

    @property
    def has_shared_columns(self) -> bool:
        """Whether the sample asks for several columns, and test has one of them too."""
        names = resolve_column_names(self.requested_columns, self.files.test)
        return len(names) > 1 and any(names.values())


def _read_sample(files: CompetitionFiles) -> pa.Table:
    """Return the sample's cells as strings. An unnamed first column is kept if it is the id."""
    if files.sample is None:
        return pa.table({})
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
    files: CompetitionFiles, sample: pa.Table, settings: Settings
) -> tuple[list[str], list[str]]:
    """Return the id columns of test and of the sample that are declared, or that names indicate."""
    test_names = files.test.columns
    names = [get_file_column(files.test, name) for name in settings.id_columns]
    is_declared = bool(names) or settings.id == ""
    if not (header := sample.column_names):
        matches = [name for name in test_names if normalize_name(name) == "id"]
        matches += [name for name in test_names[:1] if re.search(r"(I[dD]|[_ ]id)$", name)]
        return names if is_declared else matches[:1], []
    shared = {column: name for name in header if (column := resolve_column_name(name, test_names))}
    is_id_last = len(header) > 1 and normalize_name(header[-1]).endswith("id")
    if not is_declared:
        name = header[-1] if is_id_last and header[0] not in shared.values() else header[0]
        names = [column for column in shared if shared[column] == name]
        if names and len(shared) > 1 and not _is_unique(sample[name]):
            names = [column for column in shared if _is_unique(sample[shared[column]])][:1]
            names = names or list(shared)
    if names and all(column in shared for column in names):
        return names, [shared[column] for column in names]
    train_only = [name for name in files.train.columns if name not in test_names]
    if len(header) == 1 or resolve_column_name(header[0], settings.target or train_only):
        return names, header[-1:] if is_id_last else []
    return names, header[:1]


def _find_column_by_ids(table: pa.Table, ids: pa.Array, filename: str) -> list[str]:
    """Return the column of test that holds the sample's `ids` under another name, or none."""
    matches = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        head = column[:UNIQUENESS_SAMPLE_ROWS]
        is_fractional = pa.types.is_floating(head.type) and not pc.floor(head).equals(head)
        if is_fractional or not _is_unique(head):
            continue
        values = column.cast(pa.string()).combine_chunks()
        indices = match_ids(ids, values)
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
    return list(matches)[:1]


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


def require_ids(
    requested_ids: pa.Array, available_ids: pa.Array, requester: str, filename: str
) -> np.ndarray:
    """Return `match_ids`, or raise if the file `filename` lacks an id of the file `requester`."""
    indices = match_ids(requested_ids, available_ids)
    if (indices < 0).any():
        raise OofkitError(
            f"{filename} lacks {(indices < 0).sum():,} ids of {requester}, such as "
            f"{requested_ids[int(indices.argmin())]}; its first id is {available_ids[0]}. Check "
            "both files."
        )
    return indices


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
