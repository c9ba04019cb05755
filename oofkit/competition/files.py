"""Identify a competition's train, test and sample files."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import pandas as pd

from oofkit.competition.readers import (
    TABLE_SUFFIXES,
    FrameTable,
    TableFile,
    normalize_name,
    parsers,
    require_column,
    resolve_column_name,
    select_files,
    strip_compression,
)
from oofkit.competition.settings import Settings
from oofkit.competition.wide_tables import melt_wide_tables
from oofkit.errors import OofkitError, format_list, make_unknown_name_error
from oofkit.paths import SETTINGS_FILENAME, WorkspacePaths

# Each role's patterns, the most specific first.
_FILENAME_PATTERNS = {
    "train": ("train", "train(ing)?(data|set)?", ".*train.*"),
    "test": ("test", "test(ing)?(data|set)?", "(?!.*(train|subm|sampl)).*test.*"),
    "sample": ("samplesubmission", ".*(sample|example).*(sub|solution).*|sample", ".*submi.*"),
}
_LABELS_PATTERN = re.compile("(train(ing)?)?(labels?|targets?|y)(train)?")


@dataclass(frozen=True)
class CompetitionFiles:
    """The tables of a competition, and the files that a setting does or does not refer to.

    `wide_sample` has one row per series and one column per step, and `test` then lists its cells.
    """

    train: TableFile
    test: TableFile
    sample: TableFile | None
    used_names: list[str]
    unused_names: list[str]
    wide_sample: TableFile | None
    notes: list[str]


def find_competition_files(paths: WorkspacePaths, settings: Settings) -> CompetitionFiles:
    """Open the declared train, test and sample files, or identify them by their names."""
    names = [path.name for path in select_files(paths.data_directory.iterdir(), TABLE_SUFFIXES)]
    role_names = _find_role_names(paths, settings, names)
    train, test, sample = (
        open_data_file(paths, name, settings) if name else None for name in role_names.values()
    )
    has_test = role_names["test"] not in (None, role_names["sample"])
    melted = train and melt_wide_tables(
        train, test if has_test else None, sample, settings.date_order
    )
    wide_sample = None
    if melted:
        train = melted.train
        if melted.test:
            test, sample, wide_sample = melted.test, None, sample
    if train and sample and not has_test:
        test = _select_sample_ids(
            train, sample, settings, has_side_tables=len(names) > len((train, sample))
        )
    if train is None or test is None:
        role = "test" if train else "train"
        raise OofkitError(
            f"There is no {role} table among {format_list(names, 12) or 'the files'}. "
            f'Name it {role}.csv, or set {role} = "FILE" in {SETTINGS_FILENAME}.'
        )
    used_names = {
        *role_names.values(),
        settings.original,
        settings.folds and settings.folds.file,
        *settings.side_filenames,
    }
    stems = {get_stem(name) for name in used_names if isinstance(name, str)}
    unused_names = [n for n in names if get_stem(n) not in stems and not n.endswith(".txt")]
    used = sorted(n for n in used_names if isinstance(n, str))
    notes = [f"{train.name} has one column per time step, so each row is read as a series."]
    return CompetitionFiles(
        train, test, sample, used, unused_names, wide_sample, notes if melted else []
    )


def open_data_file(paths: WorkspacePaths, name: str, settings: Settings) -> TableFile:
    """Open a file in the data directory."""
    path = paths.data_directory / name
    choices = [entry.name for entry in paths.data_directory.iterdir() if entry.is_file()]
    # The cache watches only data/, and a copied workspace must not read files outside it.
    if path.parent != paths.data_directory or not path.is_file():
        raise make_unknown_name_error("file in data/", name, choices)
    return open_table(path, settings)


def open_table(path: Path, settings: Settings) -> TableFile:
    """Open any table of a competition, with its `decimal` and `encoding` settings."""
    return TableFile(path, settings.decimal, settings.encoding)


def get_file_column(file: TableFile, name: str) -> str:
    """Return the column of `file` that `name` refers to, or raise."""
    return require_column(name, file.columns, f"column of {file.name}")


def get_stem(filename: str) -> str:
    """Return a file's name without its suffixes for the format and the compression."""
    return strip_compression(Path(filename)).stem


def get_test_filename(filename: str, names: Iterable[str]) -> str | None:
    """Return the one of `names` that has `test` where `filename` has `train`, if any."""
    stem, count = re.subn("train(ing)?", "test", get_stem(filename).lower())
    matches = (name for name in names if get_stem(name).lower().replace("testing", "test") == stem)
    return next(matches, None) if count else None


def _find_role_names(
    paths: WorkspacePaths, settings: Settings, names: list[str]
) -> dict[str, str | None]:
    """Return the names of train, test and the sample. Train is the table with the target."""

    def list_columns(name: str) -> list[str]:
        return open_data_file(paths, name, settings).columns

    sample = settings.sample or _select_filename("sample", _match_filenames("sample", names))
    matches = [settings.train] if settings.train else _match_filenames("train", names)
    label_names = [
        name for name in names if _LABELS_PATTERN.fullmatch(normalize_name(get_stem(name)))
    ]
    # Test may have an empty target column, so the sample must ask for a column that train lacks.
    if sample and not settings.train and (len(set(map(get_stem, matches))) > 1 or label_names):
        target_name = list_columns(sample)[-1]

        def may_be_train(name: str) -> bool:
            """Return whether a table has the target, or any column that its counterpart lacks."""
            test_name = get_test_filename(name, names)
            test_columns = list_columns(test_name) if test_name else []
            columns = list_columns(name)
            is_side_table = all(resolve_column_name(column, test_columns) for column in columns)
            return not is_side_table or bool(resolve_column_name(target_name, columns))

        matches = list(filter(may_be_train, matches)) or label_names or matches
    train = _select_filename("train", matches)
    # The counterpart of another training table is a side table.
    side_names = {
        get_test_filename(n, names) for n in names if get_stem(n) != get_stem(train or "")
    }
    matches = _match_filenames("test", [name for name in names if name not in side_names])
    test = settings.test or _select_filename("test", matches)
    return {"train": train, "test": test, "sample": sample}


def _match_filenames(role: str, names: list[str]) -> list[str]:
    for pattern in _FILENAME_PATTERNS[role]:
        if matches := [n for n in names if re.fullmatch(pattern, normalize_name(get_stem(n)))]:
            return matches
    return []


def _select_filename(role: str, matches: list[str]) -> str | None:
    if len(matches) > 1:
        raise OofkitError(
            f"{' and '.join(matches[:4])} could each be the {role} table. "
            f'Choose with {role} = "{matches[0]}" in {SETTINGS_FILENAME}.'
        )
    return next(iter(matches), None)


# Test rows that exist only as the sample's ids, and long tables.


def _select_sample_ids(
    train: TableFile, sample: TableFile, settings: Settings, *, has_side_tables: bool
) -> TableFile | None:
    """Return the sample's id, or the columns of train that it joins, as the test table."""
    id_name = sample.columns[0]
    if not settings.id_from and resolve_column_name(id_name, train.columns):
        # Without another table, rows that have only an id have no features.
        return read_distinct_rows(sample, [id_name]) if has_side_tables else None
    names = settings.id_from or _find_id_parts(train, sample, settings.id_separator)
    return split_ids(sample, names, settings.id_separator) if names else None


def read_distinct_rows(file: TableFile, names: list[str]) -> TableFile:
    """Return the distinct rows of some columns of `file`, as text and in the file's order."""
    names = [get_file_column(file, name) for name in names]
    return FrameTable(file.read(names, names).to_pandas().drop_duplicates(), file.name)


def split_ids(file: TableFile, names: list[str], separator: str) -> TableFile:
    """Return the columns `names` that the first column of `file` joins with `separator`."""
    ids = file.read(file.columns[:1])[file.columns[0]].to_pandas()
    # Codes such as `air_0a1b` tend to come first, and dates or numbers last.
    parts = ids.str.rsplit(separator, n=len(names) - 1, expand=True)
    if parts.shape[1] != len(names) or parts.isna().any(axis=None):
        raise OofkitError(
            f"The ids of {file.name}, such as {ids[0]}, must join {format_list(names)} with "
            f"{separator!r}. Check id_from and id_separator in {SETTINGS_FILENAME}."
        )
    return FrameTable(parts.set_axis(names, axis=1), file.name)


def _find_id_parts(train: TableFile, sample: TableFile, separator: str) -> list[str]:
    """Return the columns of train that the sample's ids join, if there is one such reading."""
    names = [name for name in train.columns if not resolve_column_name(name, sample.columns)]
    names = [name for name in names if name not in train.nested_columns]
    values = train.read(names, names).to_pandas()
    ids = sample.read(sample.columns[:1])[sample.columns[0]].to_pandas()

    def find_columns(part: pd.Series) -> list[str]:
        # A time has new values, in the same notation.
        notation = parsers.mask_digits(str(part[0]))
        return [name for name in names if part.isin(values[name].unique()).mean() > 1 / 2] or [
            name for name in names if parsers.mask_digits(str(values[name][0])) == notation
        ]

    readings = []
    for count in range(2, int(ids.str.count(re.escape(separator)).min()) + 2):
        parts = ids.str.rsplit(separator, n=count - 1, expand=True)
        for reading in map(list, product(*(find_columns(part) for _, part in parts.items()))):
            if len(set(reading)) == count and not values.duplicated(reading).any():
                readings.append(reading)
    if len(readings) > 1:
        raise OofkitError(
            f"The ids of {sample.name} could join {' or '.join(map(str, readings[:3]))}. Choose "
            f"with id_from = {readings[0]} in {SETTINGS_FILENAME}."
        )
    return readings[0] if readings else []


def collapse_long_tables(files: CompetitionFiles, id_name: str) -> CompetitionFiles:
    """Return one row per id with its labels, if train and test are long. They become side tables.

    They are long if an id has two rows on average, and one value in each column that test lacks.
    """
    if not resolve_column_name(id_name, files.train.columns):
        return files
    label_names = [n for n in files.train.columns if not resolve_column_name(n, files.test.columns)]
    id_column = get_file_column(files.train, id_name)
    names = [id_column, *label_names]
    rows = files.train.read(names, names).to_pandas()
    is_constant = rows.groupby(id_column)[label_names].nunique().max() <= 1
    labels = rows.groupby(id_column, sort=False, as_index=False)[
        is_constant.index[is_constant]
    ].first()
    if not is_constant.any() or 2 * len(labels) > len(rows):
        return files
    return replace(
        files,
        train=FrameTable(labels, files.train.name),
        test=read_distinct_rows(files.test, [id_name]),
        unused_names=[*files.unused_names, files.train.name, files.test.name],
    )
