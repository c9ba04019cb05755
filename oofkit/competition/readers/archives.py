"""The supported files and their size limits, and the tables in archives, also nested ones."""

import bz2
import gzip
import logging
import lzma
import re
import tarfile
import tempfile
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, Any
from urllib.parse import unquote

from oofkit.errors import OofkitError, format_list
from oofkit.file_io import get_signature
from oofkit.hashing import digest_file

logger = logging.getLogger("oofkit")

PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *PARQUET_SUFFIXES, ".xlsx")
ARCHIVE_SUFFIXES = (".zip", ".7z", ".tar", ".tgz")
# Tables must fit in memory. These refuse a corrupt file or a decompression bomb before it is full.
MAX_ROWS = 100_000_000
MAX_COLUMNS = 20_000
MAX_FILE_BYTES = 32 * 2**30
MAX_NESTING_DEPTH = 4  # An archive can contain itself.
MAX_TABLES_PER_DIRECTORY = 100  # More files are the parts of one table.
MAX_MERGED_BYTES = 2 * 2**30  # Parquet takes several times its size in memory.
BLOCK_BYTES = 1 << 20

_OPENER_BY_SUFFIX: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
COMPRESSED_SUFFIXES = (*ARCHIVE_SUFFIXES, *_OPENER_BY_SUFFIX)
_SUPPORTED_SUFFIXES = (*TABLE_SUFFIXES, *COMPRESSED_SUFFIXES)
_CORRUPT_ARCHIVE_ERRORS = (
    zipfile.BadZipFile,
    gzip.BadGzipFile,
    tarfile.TarError,
    lzma.LZMAError,
    zlib.error,
    EOFError,
    RuntimeError,  # An encrypted member, or an unsupported compression method.
)

type Members = Iterator[tuple[PurePosixPath, IO[bytes]]]


@dataclass(frozen=True)
class ExtractedTable:
    """A table's temporary copy, its path in the source with archives as directories, and digest."""

    temporary_path: Path
    member_path: PurePosixPath
    digest: str


def validate_size(
    filename: str, *, byte_count: int = 0, row_count: int = 0, column_count: int = 0
) -> None:
    """Raise an error if a count exceeds its limit."""
    for count, limit, unit in (
        (byte_count, MAX_FILE_BYTES, "bytes"),
        (row_count, MAX_ROWS, "rows"),
        (column_count, MAX_COLUMNS, "columns"),
    ):
        if count > limit:
            raise OofkitError(
                f"{filename} has about {count:,} {unit}; the limit is {limit:,}. Use a subset."
            )


def is_supported(path: PurePath) -> bool:
    """Return whether the relative `path` names a table or an archive that is not hidden."""
    is_hidden = any(part.startswith((".", "__MACOSX", "~$")) for part in path.parts)
    return path.suffix.lower() in _SUPPORTED_SUFFIXES and not is_hidden


def strip_compression[PathT: PurePath](path: PathT) -> PathT:
    """Return `path` without its compression suffixes, as train.csv for train.csv.gz."""
    while path.suffix.lower() in COMPRESSED_SUFFIXES:
        path = path.with_suffix("")
    return path


def select_files(paths: Iterable[Path], suffixes: Collection[str]) -> list[Path]:
    """Return the sorted paths with one of `suffixes`, compressed only if not also extracted."""
    path_by_stripped_path = {strip_compression(path): path for path in sorted(paths, reverse=True)}
    return sorted(
        path for name, path in path_by_stripped_path.items() if name.suffix.lower() in suffixes
    )


def read_compressed_table(path: Path) -> tuple[bytes, str]:
    """Return the content and the suffix of the only table in the compressed file `path`."""
    with tempfile.TemporaryDirectory() as directory:
        tables = extract_tables(path, PurePosixPath(path.name), Path(directory))
        if len(tables) != 1:
            names = format_list(table.member_path.name for table in tables)
            raise OofkitError(
                f"{path.name} must hold one CSV, TSV, Parquet or xlsx file; got {names or 'none'}. "
                "Extract the table."
            )
        return tables[0].temporary_path.read_bytes(), tables[0].member_path.suffix.lower()


def select_members(names: Iterable[str]) -> dict[str, PurePosixPath]:
    """Return the paths of the tables and archives that are not fragments of a table, by name."""
    paths = _list_supported_paths(names)
    directories = _find_fragment_directories(paths.values())
    return {name: path for name, path in paths.items() if path not in directories}


def _list_supported_paths(names: Iterable[str]) -> dict[str, PurePosixPath]:
    paths = {name: PurePosixPath(name.replace("\\", "/")) for name in names}
    return {name: path for name, path in paths.items() if is_supported(path)}


def _find_fragment_directories(
    paths: Collection[PurePosixPath], min_depth: int | None = None
) -> dict[PurePosixPath, PurePosixPath]:
    """Return the directory of each path that is a partition, or one of many files in it."""
    counts = Counter(parent for path in paths for parent in path.parents)
    min_depth = min_depth or min((len(path.parts) for path in paths), default=0)
    directories = {}
    for path in paths:
        for parent in path.parents:
            is_crowded = (
                len(parent.parts) >= min_depth and counts[parent] > MAX_TABLES_PER_DIRECTORY
            )
            if re.match(r"\w+=", parent.name):
                directories[path] = parent.parent
            elif is_crowded or parent.suffix == ".parquet":
                directories.setdefault(path, parent)
                break
    return directories


def _select_fragments(
    sizes: Mapping[PurePosixPath, int], min_depth: int | None = None
) -> dict[PurePosixPath, PurePosixPath]:
    """Return the directory of each fragment that will be merged, and warn about the others."""
    directories = _find_fragment_directories(sizes, min_depth)
    totals: Counter[PurePosixPath] = Counter()
    for path, directory in directories.items():
        is_mergeable = path.suffix.lower() in (".csv", *PARQUET_SUFFIXES)
        totals[directory] += sizes[path] if is_mergeable else MAX_MERGED_BYTES
    for directory in [directory for directory in totals if totals[directory] >= MAX_MERGED_BYTES]:
        _warn_of_skipped(
            directory, f"it is not under {MAX_MERGED_BYTES >> 30} GiB of CSV or Parquet files"
        )
    return {path: d for path, d in directories.items() if totals[d] < MAX_MERGED_BYTES}


def _warn_of_skipped(directory: PurePosixPath, reason: str) -> None:
    logger.warning(
        "Skipped %s/: %s. To use it, summarize it as one table in data/.", directory.name, reason
    )


def list_fragment_directories(root: Path) -> dict[str, Path]:
    """Return the directories directly in `root` that each hold one table, by its filename."""
    directories = {}
    for directory in sorted(root.glob("[!.]*/")):
        # A directory may hold a million images, so its first entries decide whether to search it.
        entries = list(islice(directory.glob("*"), 2 * MAX_TABLES_PER_DIRECTORY))
        is_crowded = (
            sum(is_supported(Path(path.name)) for path in entries) > MAX_TABLES_PER_DIRECTORY
        )
        if is_crowded or directory.suffix == ".parquet" or any("=" in p.name for p in entries):
            sizes = {name: path.stat().st_size for name, path in _list_files(directory).items()}
            for fragment, parent in _select_fragments(sizes, 1).items():
                if len(parent.parts) == 1:
                    directories[_name_merged_table(parent, fragment).name] = directory
    return directories


def get_source_signature(path: Path) -> list[int]:
    """Return metadata that any write to a file, or to a directory's fragments, changes."""
    files = _list_files(path).values() if path.is_dir() else [path]
    return list(map(sum, zip(*map(get_signature, files), strict=True)))


def _list_files(directory: Path) -> dict[PurePosixPath, Path]:
    """Return the tables in `directory`, by their paths from its parent."""
    paths = {
        PurePosixPath(p.relative_to(directory.parent).as_posix()): p for p in directory.rglob("*")
    }
    return {name: path for name, path in paths.items() if is_supported(name) and path.is_file()}


def _name_merged_table(directory: PurePosixPath, fragment: PurePosixPath) -> PurePosixPath:
    """Return a Parquet path. The suffix `_files` keeps train/ apart from train.csv."""
    suffix = "_files" if _is_named_by_id(directory, fragment) else ""
    return directory.parent / f"{directory.name.removesuffix('.parquet')}{suffix}.parquet"


def _is_named_by_id(directory: PurePosixPath, fragment: PurePosixPath) -> bool:
    return directory.suffix != ".parquet" and "=" not in fragment.parent.name


def _merge_fragments(
    directory: PurePosixPath, files: Mapping[PurePosixPath, Path], output_directory: Path
) -> list[ExtractedTable]:
    """Concatenate fragments. Partition values, or a file's name and row number, become columns."""
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet

    def read_fragment(fragment: PurePosixPath) -> pa.Table:
        if fragment.suffix.lower() == ".csv":
            table = pyarrow.csv.read_csv(files[fragment])
        else:
            table = pyarrow.parquet.read_table(files[fragment], partitioning=None)
        parts = fragment.relative_to(directory).with_suffix("").parts
        pairs = (part.split("=", 1) for part in parts[:-1] if "=" in part)
        columns = {name: pa.repeat(unquote(value), len(table)) for name, value in pairs}
        if _is_named_by_id(directory, fragment):
            columns = {"id": pa.repeat(parts[0], len(table)), "step": pa.arange(0, len(table))}
        return pa.table(columns | dict(zip(table.column_names, table.columns, strict=True)))

    try:
        table = pa.concat_tables(map(read_fragment, sorted(files)), promote_options="permissive")
    except (pa.ArrowException, OSError) as error:
        _warn_of_skipped(directory, f"its files are not one table ({str(error).splitlines()[0]})")
        return []
    with tempfile.NamedTemporaryFile(dir=output_directory, delete=False) as file:
        pyarrow.parquet.write_table(table, file)
    path = Path(file.name)
    return [ExtractedTable(path, _name_merged_table(directory, min(files)), digest_file(path))]


def extract_tables(
    path: Path, member_path: PurePosixPath, output_directory: Path
) -> list[ExtractedTable]:
    """Copy each table in `path` into `output_directory`, under a name that no member chooses.

    `path` is a table, an archive, or a directory of fragments. Fragments are merged.
    """
    if path.is_dir():
        return _merge_fragments(PurePosixPath(path.name), _list_files(path), output_directory)
    tables = []
    try:
        with path.open("rb") as file:
            for table_path, content in _iterate_tables(member_path, file, output_directory, 0):
                with tempfile.NamedTemporaryFile(dir=output_directory, delete=False) as copy:
                    while block := content.read(BLOCK_BYTES):
                        copy.write(block)
                        _validate_extracted_size(copy.tell(), path.name)
                tables.append(
                    ExtractedTable(Path(copy.name), table_path, digest_file(Path(copy.name)))
                )
    except _CORRUPT_ARCHIVE_ERRORS as error:
        raise _make_corrupt_archive_error(path.name, error) from None
    directories = _find_fragment_directories([table.member_path for table in tables])
    fragments = defaultdict[PurePosixPath, dict[PurePosixPath, Path]](dict)
    for table in [table for table in tables if table.member_path in directories]:
        fragments[directories[table.member_path]][table.member_path] = table.temporary_path
    tables = [table for table in tables if table.member_path not in directories]
    for directory, files in fragments.items():
        tables += _merge_fragments(directory, files, output_directory)
    return tables


def _make_corrupt_archive_error(filename: str, error: Exception) -> OofkitError:
    return OofkitError(f"{filename} is a corrupt archive ({error}). Download it again.")


def _validate_extracted_size(byte_count: int, filename: str) -> None:
    if byte_count > MAX_FILE_BYTES:
        raise OofkitError(
            f"{filename} extracts to over {MAX_FILE_BYTES >> 30} GiB, the limit. Use a subset."
        )


def _iterate_tables(path: PurePosixPath, file: IO[bytes], directory: Path, depth: int) -> Members:
    suffix = path.suffix.lower()
    if suffix in TABLE_SUFFIXES:
        yield path, file
    elif depth == MAX_NESTING_DEPTH:
        return
    elif suffix in _OPENER_BY_SUFFIX:
        with _OPENER_BY_SUFFIX[suffix](file) as content:
            yield from _iterate_tables(path.with_suffix(""), content, directory, depth + 1)
    elif suffix in ARCHIVE_SUFFIXES:
        if suffix == ".7z":
            members = _iterate_7z(file, path.name, directory)
        else:
            members = (_iterate_zip if suffix == ".zip" else _iterate_tar)(file, path.name)
        for member_path, content in members:
            # The member of train.csv.zip is a sibling of train.csv, not in another directory.
            is_wrapper = path.stem in (member_path.name, member_path.stem)
            parent = path.parent if is_wrapper else path.with_suffix("")
            nested_path = parent.joinpath(*member_path.relative_to(member_path.anchor).parts)
            yield from _iterate_tables(nested_path, content, directory, depth + 1)


def _iterate_zip(file: IO[bytes], filename: str) -> Members:
    with zipfile.ZipFile(file) as archive:
        sizes = {info.filename: info.file_size for info in archive.infolist() if not info.is_dir()}
        for name, path in _select_within_limit(sizes, filename).items():
            with archive.open(name) as content:
                yield path, content


def _iterate_tar(file: IO[bytes], filename: str) -> Members:
    with tarfile.open(fileobj=file) as archive:
        sizes = {info.name: info.size for info in archive if info.isfile()}
        for name, path in _select_within_limit(sizes, filename).items():
            if content := archive.extractfile(name):
                yield path, content


def _iterate_7z(file: IO[bytes], filename: str, directory: Path) -> Members:
    import py7zr

    output_directory = Path(tempfile.mkdtemp(dir=directory))
    try:
        with py7zr.SevenZipFile(file) as archive:
            sizes = {info.filename: info.uncompressed for info in archive.list() if info.is_file}
            paths = _select_within_limit(sizes, filename)
            archive.extract(output_directory, list(paths))
    except (py7zr.exceptions.ArchiveError, py7zr.exceptions.PasswordRequired) as error:
        raise _make_corrupt_archive_error(filename, error) from None
    for path in paths.values():
        with (output_directory / path.relative_to(path.anchor)).open("rb") as content:
            yield path, content


def _select_within_limit(sizes: dict[str, int], filename: str) -> dict[str, PurePosixPath]:
    paths = _list_supported_paths(sizes)
    fragments = _select_fragments({path: sizes[name] for name, path in paths.items()})
    paths = select_members(sizes) | {name: p for name, p in paths.items() if p in fragments}
    _validate_extracted_size(sum(sizes[name] for name in paths), filename)
    return paths
