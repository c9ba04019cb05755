"""Copy a competition's tables into a workspace's data directory. No other file is copied."""

import logging
import ntpath
import re
import tempfile
import unicodedata
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Self

from oofkit.competition.readers.archives import (
    TABLE_SUFFIXES,
    ExtractedTable,
    extract_tables,
    find_fragment_directories,
    get_source_signature,
    is_supported,
    list_fragment_directories,
    validate_size,
)
from oofkit.errors import OofkitError
from oofkit.file_io import read_json, write_bytes, write_json
from oofkit.hashing import digest_file
from oofkit.paths import WorkspacePaths, is_workspace

logger = logging.getLogger("oofkit")

BUNDLED_DIRECTORY = Path(__file__).parent / "bundled"
REPLACED_DIRECTORY_NAME = "replaced"

_URL_PATTERN = re.compile(r"(?:https?://)?(?:www\.)?kaggle\.com/(?:c|competitions)/([\w-]+)")
_ARCHIVE_NAME_PATTERN = re.compile(r"(\.tar\.(gz|bz2|xz)|\.zip|\.7z|\.tar|\.tgz)$", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    """A competition's slug, and the path of its files, or None if they must be downloaded."""

    slug: str
    path: Path | None

    @classmethod
    def parse(cls, source: str | Path) -> Self:
        """Interpret a slug, a Kaggle URL, a directory or an archive."""
        text = str(source)
        path = Path(source).expanduser()
        if match := _URL_PATTERN.match(text):
            return cls(match[1], None)
        is_slug = re.fullmatch(r"[A-Za-z0-9][\w-]*", text) is not None
        if is_slug and not (path.is_file() or is_workspace(path) or _find_files(path)):
            is_bundled = text in (entry.name for entry in BUNDLED_DIRECTORY.iterdir())
            return cls(text, BUNDLED_DIRECTORY / text if is_bundled else None)
        if path.is_file() and not _ARCHIVE_NAME_PATTERN.search(path.name):
            raise OofkitError(
                f"{path} is one file. Pass the directory or archive that holds train and test."
            )
        if not path.exists():
            raise OofkitError(
                f"{text} is not a directory, an archive, or a competition's slug or URL."
            )
        return cls(_ARCHIVE_NAME_PATTERN.sub("", path.resolve().name), path.resolve())


def ingest_files(
    source_path: Path,
    paths: WorkspacePaths,
    *,
    validate_files: Callable[[list[Path]], None] | None = None,
) -> None:
    """Copy the tables that are new or changed at the source. A replaced table is kept.

    Nothing is written if nothing changed, and an interrupted call can be repeated.

    Parameters
    ----------
    source_path : Path
        A directory, an archive, or a workspace, which may be the one in `paths`.
    paths : WorkspacePaths
        The destination workspace.
    validate_files : callable, optional
        Called with the new and changed tables before any is moved into the data directory.
    """
    entries = _read_source_entries(paths)
    sources = _list_sources(source_path, paths, entries)
    if _has_evaluation_api(source_path, sources.values()):
        write_bytes(paths.evaluation_api_marker, b"")
    signatures = {key: get_source_signature(path) for key, path in sources.items()}
    if all(_is_current(entries.get(key), signatures[key], paths) for key in sources):
        return
    recorded_digests = list_ingested_digests(paths)
    for path in sources.values():
        # An archive may be larger, because only its tables are extracted.
        if path.suffix.lower() in TABLE_SUFFIXES:
            validate_size(path.name, byte_count=path.stat().st_size)
    paths.data_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=paths.data_directory, prefix=".") as directory:
        tables_by_source = {
            key: extract_tables(path, PurePosixPath(key), Path(directory))
            for key, path in sources.items()
        }
        filenames = _choose_filenames(t for tables in tables_by_source.values() for t in tables)
        if not filenames:
            raise OofkitError(f"{source_path} holds no CSV, TSV, Parquet or xlsx file.")
        # A table that the user edited in data/ stays, unless its source changed too.
        staged_paths = [
            table.temporary_path.replace(Path(directory) / name)
            for name, table in {name: table for table, name in filenames.items()}.items()
            if table.digest != recorded_digests.get(name)
            or not (paths.data_directory / name).exists()
        ]
        if validate_files and staged_paths:
            validate_files(staged_paths)
        for staged_path in staged_paths:
            _move_table(staged_path, paths.data_directory)
    for key, tables in tables_by_source.items():
        digests = {filenames[table]: table.digest for table in tables}
        entries.pop(key, None)  # The latest entry must come last, where its digests prevail.
        entries[key] = {"signature": signatures[key], "digests": digests}
    write_json(paths.sources_file, entries)


def list_ingested_digests(paths: WorkspacePaths) -> dict[str, str]:
    """Return the digest that each file had when it came with the competition, by name."""
    entries = _read_source_entries(paths).values()
    return {name: digest for entry in entries for name, digest in entry["digests"].items()}


def _has_evaluation_api(source_path: Path, files: Iterable[Path]) -> bool:
    """Return whether the source has the package that serves a competition's hidden rows."""
    names = [path.name for pattern in ("*/", "*/*/") for path in source_path.glob(pattern)]
    for path in files:
        with suppress(zipfile.BadZipFile):  # Extraction reports it.
            if path.suffix.lower() == ".zip":
                with zipfile.ZipFile(path) as archive:
                    names += [part for name in archive.namelist() for part in name.split("/")]
    return (
        "kaggle_evaluation" in names or WorkspacePaths(source_path).evaluation_api_marker.exists()
    )


def _find_files(directory: Path) -> list[PurePosixPath]:
    """Return the tables and archives of the nearest level that has a training table."""
    levels = []
    for pattern in ("*", "*/*"):
        entries = sorted(directory.glob(pattern))
        names = (PurePosixPath(*path.relative_to(directory).parts) for path in entries)
        files = [name for name in names if is_supported(name) and (directory / name).is_file()]
        if any("train" in str(name).lower() for name in files):
            return files
        levels.append(files)
    return levels[0] or levels[1]


def _list_sources(
    source_path: Path, paths: WorkspacePaths, entries: dict[str, Any]
) -> dict[str, Path]:
    """Return the files to ingest, by their keys in sources.json."""
    if source_path.is_file():
        return {source_path.name: source_path}
    is_refresh = source_path == paths.root and is_workspace(paths.root)
    if is_workspace(source_path) and not is_refresh:
        source_path = WorkspacePaths(source_path).data_directory
    files = _find_files(source_path)
    directories = list_fragment_directories(source_path)
    if is_refresh:
        directories = {name: path for name, path in directories.items() if name in entries}
        files = [path for path in files if path.as_posix() in entries or path.name in entries]
    elif not files:
        raise OofkitError(f"{source_path} holds no CSV, TSV, Parquet or xlsx file.")
    fragments = find_fragment_directories(files)
    return directories | {
        str(path): source_path / path
        for path in files
        if path not in fragments
        and (
            (source_path / path).parent != paths.data_directory
            or path.suffix.lower() not in TABLE_SUFFIXES
        )
    }


def _read_source_entries(paths: WorkspacePaths) -> dict[str, Any]:
    """Return each source's signature and its tables' digests, if they name only files in data/."""
    entries = read_json(paths.sources_file)
    return {
        key: entry
        for key, entry in (entries.items() if isinstance(entries, dict) else ())
        if isinstance(entry, dict)
        and isinstance(entry.get("digests"), dict)
        and all(name == _sanitize_filename(name) for name in entry["digests"])
    }


def _is_current(entry: dict[str, Any] | None, signature: list[int], paths: WorkspacePaths) -> bool:
    return (
        entry is not None
        and entry.get("signature") == signature
        and all((paths.data_directory / name).exists() for name in entry["digests"])
    )


def _sanitize_filename(name: str) -> str:
    """Return a name that is one path component, and valid on Windows too."""
    name = re.sub(r'^\.|[\x00-\x1f<>:"/\\|?*]', "_", name)
    return f"_{name}" if ntpath.isreserved(name) else name


def _fold_filename(name: str) -> str:
    """Return what is equal for the names that macOS or Windows takes for one file."""
    return unicodedata.normalize("NFC", name).casefold()


def _choose_filenames(tables: Iterable[ExtractedTable]) -> dict[ExtractedTable, str]:
    """Give identical copies one name. Prefix other same-name tables with their directories."""
    paths_by_name = defaultdict[str, dict[str, PurePosixPath]](dict)
    tables = sorted(tables, key=lambda table: len(table.member_path.parts))
    for table in tables:
        path = table.member_path
        paths_by_name[_fold_filename(path.name)].setdefault(table.digest, path)
    filenames = {}
    digests: dict[str, str] = {}
    for table in tables:
        path_by_digest = paths_by_name[_fold_filename(table.member_path.name)]
        path = path_by_digest[table.digest]
        is_shallowest = all(
            other.parent == path.parent or len(other.parts) > len(path.parts)
            for other in path_by_digest.values()
        )
        name = _sanitize_filename(path.name if is_shallowest else "_".join(path.parts[-2:]))
        if digests.setdefault(_fold_filename(name), table.digest) != table.digest:
            raise OofkitError(
                f"The source holds two different files named {name}, ignoring case and "
                "compression. Extract it if it is an archive, and keep one."
            )
        filenames[table] = name
    return filenames


def _move_table(staged_path: Path, data_directory: Path) -> None:
    for path in list(data_directory.iterdir()):
        if _fold_filename(path.name) != _fold_filename(staged_path.name):
            continue
        digest = digest_file(path)
        if digest == digest_file(staged_path):
            return
        backup_path = data_directory / REPLACED_DIRECTORY_NAME / digest / path.name
        backup_path.parent.mkdir(parents=True, exist_ok=True)
        path.replace(backup_path)
        logger.warning(
            "%s changed at its source. The old file is kept in %s.", path.name, backup_path.parent
        )
    staged_path.replace(data_directory / staged_path.name)
