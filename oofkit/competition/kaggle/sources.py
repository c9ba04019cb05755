"""Kaggle datasets and notebook outputs as sources of original data and of external predictions."""

import logging
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from oofkit.competition import kaggle
from oofkit.competition.files import find_competition_files, open_table
from oofkit.competition.ingestion import ingest_files
from oofkit.competition.readers import TABLE_SUFFIXES, resolve_column_name
from oofkit.competition.settings import Settings, read_settings, write_settings
from oofkit.errors import OofkitError, format_list, make_unknown_name_error
from oofkit.hashing import digest_file
from oofkit.paths import SETTINGS_FILENAME, WorkspacePaths

logger = logging.getLogger("oofkit")

# Pickles are never downloaded.
PREDICTION_SUFFIXES = {*TABLE_SUFFIXES, ".npy"} - {".txt"}
_HOST = r"(?:https?://)?(?:www\.)?kaggle\.com"
_OWNER_AND_SLUG = r"(?P<owner>[\w-]+)/(?P<slug>[\w-]+)"
_DATASET_PATTERNS = (
    rf"{_HOST}/datasets/{_OWNER_AND_SLUG}(?:/(?P<file>[^/?]+\.\w+)|[/?].*)?",
    rf"{_OWNER_AND_SLUG}(?:/(?P<file>[^/]+))?",
)
_NOTEBOOK_PATTERNS = (rf"{_HOST}/code/{_OWNER_AND_SLUG}(?:/\w*)?", _OWNER_AND_SLUG)


def download_original(paths: WorkspacePaths) -> None:
    """If the setting `original` names a Kaggle dataset, download its table into the workspace.

    The setting is then replaced by the file's name, so later commands need no network.
    """
    settings = read_settings(paths)
    match = _match_reference(settings.original or "", _DATASET_PATTERNS, paths.data_directory)
    if match is None:
        return
    train_columns = find_competition_files(paths, settings).train.columns
    dataset = kaggle.KaggleDataset(kaggle.KaggleSession(), match["owner"], match["slug"])
    with tempfile.TemporaryDirectory(dir=paths.root, prefix=".oofkit-") as directory:
        dataset_paths = WorkspacePaths(Path(directory))
        ingest_files(dataset.download_archive(Path(directory)), dataset_paths)
        tables = {path.name: path for path in sorted(dataset_paths.data_directory.iterdir())}
        filename = match["file"] or _choose_table(
            tables.values(), train_columns, dataset.reference, settings
        )
        if filename not in tables:
            raise make_unknown_name_error(f"file in {dataset.reference}", filename, tables)
        # The dataset's own name could be mistaken for the competition's train or test file.
        destination = paths.data_directory / f"original{tables[filename].suffix}"
        if destination.exists():
            destination = destination.with_stem(f"original-{digest_file(tables[filename])}")
        tables[filename].replace(destination)
    write_settings(paths, {"original": destination.name})
    logger.info(
        'Downloaded %s from %s, and set original = "%s".',
        filename,
        dataset.reference,
        destination.name,
    )


@contextmanager
def fetch_prediction_sources(sources: Iterable[str | Path]) -> Iterator[list[Path]]:
    """Yield a local path for each source. A notebook's output files last until the context ends.

    A source is a path, a notebook's URL, or "owner/notebook" where no directory `owner` exists.
    """
    with tempfile.TemporaryDirectory() as directory:
        local_paths = []
        for source in sources:
            # A command line parser may have converted the URL to a path.
            text = Path(source).as_posix().replace(":/", "://", 1)
            match = _match_reference(text, _NOTEBOOK_PATTERNS, Path())
            if match is None:
                local_paths.append(Path(source))
                continue
            notebook = kaggle.KaggleNotebook(kaggle.KaggleSession(), match["owner"], match["slug"])
            local_paths.append(Path(directory, notebook.owner, notebook.slug))
            notebook.download_outputs(local_paths[-1], PREDICTION_SUFFIXES)
        yield local_paths


def _match_reference(text: str, patterns: Iterable[str], directory: Path) -> re.Match[str] | None:
    """Match a reference to Kaggle, unless `text` starts with a subdirectory of `directory`."""
    match = next(filter(None, (re.fullmatch(pattern, text) for pattern in patterns)), None)
    return None if match and (directory / text.partition("/")[0]).exists() else match


def _choose_table(
    paths: Iterable[Path], train_columns: list[str], reference: str, settings: Settings
) -> str:
    """Return the name of the table that has the most columns of train."""
    shared_counts = {
        path.name: _count_shared_columns(path, train_columns, settings)
        for path in paths
        if path.suffix.lower() != ".txt"
    }
    max_count = max(shared_counts.values(), default=0)
    if max_count == 0:
        raise OofkitError(
            f"No table of {reference} has a column of train. Check `original` in "
            f"{SETTINGS_FILENAME}."
        )
    names = [name for name, count in shared_counts.items() if count == max_count]
    if len(names) > 1:
        raise OofkitError(
            f"{format_list(names)} of {reference} could each be the original table. Choose with "
            f'original = "{reference}/{names[0]}" in {SETTINGS_FILENAME}.'
        )
    return names[0]


def _count_shared_columns(path: Path, train_columns: list[str], settings: Settings) -> int:
    try:
        columns = open_table(path, settings).columns
    except OofkitError as error:
        logger.info("Skipped %s: %s", path.name, error)
        return 0
    return sum(resolve_column_name(name, columns) is not None for name in train_columns)
