"""Identify a competition's train, test and sample files."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from oofkit.competition.readers import (
    TABLE_SUFFIXES,
    TableFile,
    normalize_name,
    require_column,
    select_files,
    strip_compression,
)
from oofkit.competition.settings import Settings
from oofkit.errors import OofkitError, format_list, make_unknown_name_error
from oofkit.paths import SETTINGS_FILENAME, WorkspacePaths

# Each role's patterns, the most specific first.
_FILENAME_PATTERNS = {
    "train": ("train", "train(ing)?(data|set)?", ".*train.*"),
    "test": ("test", "test(ing)?(data|set)?", "(?!.*(train|subm|sampl)).*test.*"),
    "sample": ("samplesubmission", ".*(sample|example).*(sub|solution).*|sample", ".*submi.*"),
}


@dataclass(frozen=True)
class CompetitionFiles:
    """The tables of a competition, and the files that a setting does or does not refer to."""

    train: TableFile
    test: TableFile
    sample: TableFile | None
    used_names: list[str]
    unused_names: list[str]

    @property
    def settings(self) -> dict[str, str | None]:
        """The values of the settings that name the tables."""
        sample_name = self.sample.name if self.sample else None
        return {"train": self.train.name, "test": self.test.name, "sample": sample_name}

    def with_unnamed_columns(self) -> Self:
        """Return a copy in which a saved index of train or test is a column."""
        return replace(
            self, train=self.train.with_unnamed_column(), test=self.test.with_unnamed_column()
        )


def find_competition_files(paths: WorkspacePaths, settings: Settings) -> CompetitionFiles:
    """Open the declared train, test and sample files, or identify them by their names."""
    names = [path.name for path in select_files(paths.data_directory.iterdir(), TABLE_SUFFIXES)]
    role_names = {
        role: getattr(settings, role) or _find_filename(role, names) for role in _FILENAME_PATTERNS
    }
    train, test, sample = (
        open_data_file(paths, name, settings) if name else None for name in role_names.values()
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
    return CompetitionFiles(
        train, test, sample, sorted(n for n in used_names if isinstance(n, str)), unused_names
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


def _find_filename(role: str, names: list[str]) -> str | None:
    for pattern in _FILENAME_PATTERNS[role]:
        matches = [name for name in names if re.fullmatch(pattern, normalize_name(get_stem(name)))]
        if len(matches) > 1:
            raise OofkitError(
                f"{' and '.join(matches[:4])} could each be the {role} table. "
                f'Choose with {role} = "{matches[0]}" in {SETTINGS_FILENAME}.'
            )
        if matches:
            return matches[0]
    return None
