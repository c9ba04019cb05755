"""Find the columns that identify a row, and read and validate ids."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oofkit.competition.files import CompetitionFiles, get_file_column
from oofkit.competition.readers import (
    UNNAMED_COLUMN,
    TableFile,
    match_ids,
    normalize_name,
    parsers,
    resolve_column_name,
)
from oofkit.competition.settings import Settings
from oofkit.errors import OofkitError, format_list
from oofkit.paths import SETTINGS_FILENAME

UNIQUENESS_SAMPLE_ROWS = 1000
MIN_MATCHED_FRACTION = 0.5


@dataclass(frozen=True, eq=False)
class Identification:
    """The test and sample tables, and the columns that make up the id in each.

    Attributes
    ----------
    test : pyarrow.Table
        The test rows, with the id columns as strings.
    sample : pyarrow.Table or None
        The sample's cells as strings.
    test_columns, sample_columns : tuple of str
        Empty if the rows are matched by position.
    """

    files: CompetitionFiles
    test: pa.Table
    sample: pa.Table | None
    test_columns: tuple[str, ...]
    sample_columns: tuple[str, ...]

    @property
    def requested_columns(self) -> list[str]:
        """The sample's columns other than its id. Empty if there is no sample."""
        header = [] if self.sample is None else self.sample.column_names
        return [name for name in header if name not in self.sample_columns]


def identify_rows(
    files: CompetitionFiles, settings: Settings, *, prefers_row_numbers: bool
) -> Identification:
    """Find the id by its declaration, by its name, or else by the sample's values.

    With `prefers_row_numbers`, a renamed id that only confirms the row order is not adopted. That
    keeps the row ids of a workspace that was scored without it.
    """
    indexed_files = replace(
        files, train=files.train.with_unnamed_column(), test=files.test.with_unnamed_column()
    )
    files = indexed_files if settings.id == UNNAMED_COLUMN else files
    sample = _read_sample(files)
    test_columns, sample_columns = _find_named_ids(files, sample, settings)
    if sample is not None and sample_columns and not test_columns:
        ids = sample[sample_columns[0]].combine_chunks()
        is_order_known = prefers_row_numbers and is_consecutive(ids)
        if name := _find_column_by_ids(indexed_files.test, ids, skips_ordered=is_order_known):
            test_columns = (name,)
            files = indexed_files if name == UNNAMED_COLUMN else files
    test = files.test.read(string_columns=test_columns)
    return Identification(files, test, sample, test_columns, sample_columns)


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


def _find_column_by_ids(file: TableFile, ids: pa.Array, *, skips_ordered: bool) -> str | None:
    """Return the column of test that holds the sample's `ids` under another name, if any."""
    table = file.read()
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
            f"The sample's ids could be {' or '.join(map(repr, matches))} of {file.name}. "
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
