"""The supported files and their size limits, and the tables in archives, also nested ones."""

import bz2
import gzip
import io
import logging
import lzma
import re
import tarfile
import tempfile
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, Any, NamedTuple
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
    OSError,  # gzip and bz2 raise it without an error number.
    tarfile.TarError,
    lzma.LZMAError,
    zlib.error,
    EOFError,
    RuntimeError,  # An encrypted member, or an unsupported compression method.
)


class Member(NamedTuple):
    """A file in an archive or in a directory: its size in bytes, and a function that opens it."""

    size: int
    open: Callable[[], Any]


type Members = dict[PurePosixPath, Member]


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


def extract_tables(
    path: Path, member_path: PurePosixPath, output_directory: Path
) -> list[ExtractedTable]:
    """Copy each table in `path` into `output_directory`, under a name that no member chooses.

    `path` is a table, an archive, or a directory of fragments. Fragments are merged.
    """
    if path.is_dir():
        files = _list_files(path).items()
        members = {name: Member(p.stat().st_size, partial(p.open, "rb")) for name, p in files}
        return _merge_fragments(PurePosixPath(path.name), members, output_directory)
    try:
        with path.open("rb") as file:
            return list(_iterate_tables(member_path, file, output_directory, 0))
    except _CORRUPT_ARCHIVE_ERRORS as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise OofkitError(
            f"{path.name} is a corrupt archive ({error}). Download it again."
        ) from None


def _iterate_tables(
    path: PurePosixPath, file: IO[bytes], directory: Path, depth: int
) -> Iterator[ExtractedTable]:
    suffix = path.suffix.lower()
    if suffix in TABLE_SUFFIXES:
        yield _copy_table(path, file, directory)
    elif depth < MAX_NESTING_DEPTH and suffix in _OPENER_BY_SUFFIX:
        with _OPENER_BY_SUFFIX[suffix](file) as content:
            yield from _iterate_tables(path.with_suffix(""), content, directory, depth + 1)
    elif depth < MAX_NESTING_DEPTH and suffix in ARCHIVE_SUFFIXES:
        members = _list_members(path, file, directory)
        fragments = defaultdict[PurePosixPath, Members](dict)
        for fragment, parent in find_fragment_directories(members).items():
            fragments[parent][fragment] = members.pop(fragment)
        _validate_extracted_size(sum(member.size for member in members.values()), path)
        for member_path, member in members.items():
            with member.open() as content:
                yield from _iterate_tables(member_path, content, directory, depth + 1)
        for parent, members in fragments.items():
            yield from _merge_fragments(parent, members, directory)


def _list_members(path: PurePosixPath, file: IO[bytes], directory: Path) -> Members:
    """Return the supported files of the archive `path`, by paths that have it as a directory."""
    if path.suffix.lower() == ".zip":
        archive = zipfile.ZipFile(file)
        infos = [info for info in archive.infolist() if not info.is_dir()]
        entries = {i.filename: Member(i.file_size, partial(archive.open, i)) for i in infos}
    elif path.suffix.lower() == ".7z":
        entries = _extract_7z(path, file, Path(tempfile.mkdtemp(dir=directory)))
    else:
        tar = tarfile.TarFile.open(fileobj=file)
        entries = {i.name: Member(i.size, partial(tar.extractfile, i)) for i in tar if i.isfile()}
    members = {}
    for name, member in entries.items():
        member_path = PurePosixPath(name.replace("\\", "/").lstrip("/"))
        # The member of train.csv.zip is a sibling of train.csv, not in another directory.
        is_wrapper = path.stem in (member_path.name, member_path.stem)
        if is_supported(member_path):
            members[(path.parent if is_wrapper else path.with_suffix("")) / member_path] = member
    return members


def _extract_7z(path: PurePosixPath, file: IO[bytes], directory: Path) -> dict[str, Member]:
    """Extract all supported files at once, since each may depend on those before it."""
    import py7zr

    try:
        with py7zr.SevenZipFile(file) as archive:
            infos = [i for i in archive.list() if i.is_file and is_supported(PurePath(i.filename))]
            _validate_extracted_size(sum(info.uncompressed for info in infos), path)
            archive.extract(directory, [info.filename for info in infos])
    except (py7zr.exceptions.ArchiveError, py7zr.exceptions.PasswordRequired) as error:
        raise RuntimeError(error) from None
    return {
        i.filename: Member(i.uncompressed, partial((directory / i.filename.lstrip("/")).open, "rb"))
        for i in infos
    }


def _copy_table(path: PurePosixPath, content: IO[bytes], directory: Path) -> ExtractedTable:
    with tempfile.NamedTemporaryFile(dir=directory, delete=False) as copy:
        while block := content.read(BLOCK_BYTES):
            copy.write(block)
            _validate_extracted_size(copy.tell(), path)
    return ExtractedTable(Path(copy.name), path, digest_file(Path(copy.name)))


def _validate_extracted_size(byte_count: int, path: PurePosixPath) -> None:
    if byte_count > MAX_FILE_BYTES:
        raise OofkitError(
            f"{path.name} extracts to over {MAX_FILE_BYTES >> 30} GiB, the limit. Use a subset."
        )


# Fragments: the files of a directory that together hold one table.


def find_fragment_directories(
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


def list_fragment_directories(root: Path) -> dict[str, Path]:
    """Return the directories directly in `root` that each hold one table, by its filename."""
    directories = {}
    for directory in sorted(root.glob("[!.]*/")):
        # A directory may hold a million images, so its first entries decide whether to search it.
        names = [path.name for path in islice(directory.glob("*"), 2 * MAX_TABLES_PER_DIRECTORY)]
        is_crowded = sum(map(is_supported, map(Path, names))) > MAX_TABLES_PER_DIRECTORY
        if is_crowded or directory.suffix == ".parquet" or any("=" in name for name in names):
            for fragment, parent in find_fragment_directories(_list_files(directory), 1).items():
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
    directory: PurePosixPath, members: Members, output_directory: Path
) -> list[ExtractedTable]:
    """Concatenate fragments. Partition values, or a file's name and row number, become columns."""
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet

    def read_fragment(fragment: PurePosixPath) -> pa.Table:
        with members[fragment].open() as file:
            content = pa.BufferReader(file.read())
        is_csv = fragment.suffix.lower() == ".csv"
        table = (pyarrow.csv.read_csv if is_csv else pyarrow.parquet.read_table)(content)
        parts = fragment.relative_to(directory).with_suffix("").parts
        pairs = (part.split("=", 1) for part in parts[:-1] if "=" in part)
        columns = {name: pa.repeat(unquote(value), len(table)) for name, value in pairs}
        if _is_named_by_id(directory, fragment):
            columns = {"id": pa.repeat(parts[0], len(table)), "step": pa.arange(0, len(table))}
        return pa.table(columns | dict(zip(table.column_names, table.columns, strict=True)))

    reason = f"it is not under {MAX_MERGED_BYTES >> 30} GiB of CSV or Parquet files"
    is_mergeable = all(path.suffix.lower() in (".csv", *PARQUET_SUFFIXES) for path in members)
    if is_mergeable and sum(member.size for member in members.values()) < MAX_MERGED_BYTES:
        try:
            tables = map(read_fragment, sorted(members))
            table = pa.concat_tables(tables, promote_options="permissive")
        except (pa.ArrowException, OSError) as error:
            reason = f"its files are not one table ({str(error).splitlines()[0]})"
        else:
            pyarrow.parquet.write_table(table, merged := io.BytesIO())
            merged.seek(0)
            path = _name_merged_table(directory, min(members))
            return [_copy_table(path, merged, output_directory)]
    logger.warning(
        "Skipped %s/: %s. To use it, summarize it as one table in data/.", directory.name, reason
    )
    return []
