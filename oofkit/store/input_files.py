"""Checksums of the files that user code read, and their comparison with the present files."""

import glob
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

from oofkit.hashing import compute_digest, digest_file
from oofkit.paths import WorkspacePaths

MAX_CACHED_CHECKSUMS = 10_000
_LAYOUT = WorkspacePaths(Path())
# These appear during a run, which must not change the listing of a workspace.
_GENERATED_NAMES = {
    "__pycache__",
    _LAYOUT.folds_directory.name,
    _LAYOUT.predictions_directory.name,
    _LAYOUT.submissions_directory.name,
    _LAYOUT.submission_file.name,
    _LAYOUT.report_file.name,
}


def compute_checksum(path: Path) -> str:
    """Return the digest of a regular file or of a glob pattern's matches, or "" for neither."""
    try:
        if path.is_file():
            status = path.stat()
            return _digest_version(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return _digest_matches(path) if glob.has_magic(str(path)) else ""
    except OSError, ValueError:
        return ""


@lru_cache(MAX_CACHED_CHECKSUMS)
def _digest_version(path: Path, *_signature: int) -> str:
    return digest_file(path)


def _digest_matches(pattern: Path) -> str:
    directory = next(parent for parent in pattern.parents if parent.is_dir())
    matches = glob.glob(str(pattern.relative_to(directory)), root_dir=directory, recursive=True)  # noqa: PTH207
    paths = (Path(match) for match in matches)
    names = sorted(path.as_posix() for path in paths if _GENERATED_NAMES.isdisjoint(path.parts))
    return compute_digest(names) if names else ""


def select_input_files(checksums: Mapping[str, str], paths: WorkspacePaths) -> dict[str, str]:
    """Convert the result of `track_file_reads` to the form that records store.

    Paths in the workspace become relative. Omitted are oofkit's internal state, and files that no
    longer exist here: temporary files, and those on a remote worker's disk.
    """
    input_files = {}
    for name, checksum in checksums.items():
        path = Path(name)
        if path.is_relative_to(paths.state_directory) or (checksum and not compute_checksum(path)):
            continue
        is_inside = path.is_relative_to(paths.root)
        input_files[path.relative_to(paths.root).as_posix() if is_inside else name] = checksum
    return input_files


def list_changed_files(input_files: Mapping[str, str], root: Path) -> list[str]:
    """Return the paths in `input_files` whose content no longer has the stored checksum.

    Parameters
    ----------
    input_files : mapping of str to str
        Checksums by path or glob pattern, absolute or relative to `root`.
    root : Path
        The workspace directory.
    """
    return [
        name
        for name, checksum in input_files.items()
        if compute_checksum(root / name) != checksum and not _has_moved(Path(name), checksum, root)
    ]


def _has_moved(path: Path, checksum: str, root: Path) -> bool:
    """Return whether a file outside the workspace has moved with a directory that holds both."""
    if not path.is_absolute() or compute_checksum(path):
        return False
    return any(
        compute_checksum(new_parent / path.relative_to(old_parent)) == checksum
        for new_parent in root.parents
        for old_parent in path.parents
        if "**" not in path.relative_to(old_parent).parts[:1]
    )
