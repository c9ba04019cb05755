"""The files of the store. `predictions/NAME/KEY/` holds one version of a prediction set."""

import io
import json
import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from oofkit.errors import OofkitError
from oofkit.file_io import ignore_read_only, read_json, write_bytes, write_json
from oofkit.hashing import DIGEST_LENGTH, compute_digest, digest_bytes
from oofkit.paths import WorkspacePaths
from oofkit.predictions.input_files import list_changed_files, select_input_files
from oofkit.predictions.records import NAME_PATTERN, RECORD_FORMAT, PredictionRecord

if TYPE_CHECKING:
    from filelock import BaseFileLock

logger = logging.getLogger("oofkit")

ARRAYS_FILENAME = "arrays.joblib"
MANIFEST_FILENAME = "manifest.json"
ORDER_FILENAME = "order.json"
ARTIFACTS_DIRECTORY_NAME = "artifacts"
CHECKPOINTS_DIRECTORY_NAME = "checkpoints"
INPUT_FILES_FILENAME = "input-files.json"
_KEY_PATTERN = re.compile(r"\w{1,64}", re.ASCII)


class RecordFiles:
    """Manifests, fold checkpoints and artifacts by name and key, in any context."""

    def __init__(self, paths: WorkspacePaths) -> None:
        self.paths = paths
        self.artifact_suffix = ""
        """Separates the models that were fitted on different readings of the same files."""

    def list_names(self) -> list[str]:
        """Return the sorted names that have a published version."""
        order_files = self.paths.predictions_directory.glob(f"*/{ORDER_FILENAME}")
        names = (path.parent.name for path in order_files)
        return sorted(filter(NAME_PATTERN.fullmatch, names))

    def list_versions(self, name: str) -> list[PredictionRecord]:
        """Return every readable version of `name`, the latest first."""
        records = (self._read_manifest(name, key) for key in self._read_order(name))
        return [record for record in records if record]

    def iterate_versions(self, name: str) -> Iterator[PredictionRecord]:
        """Yield the latest first. Stop at a corrupt one, so that none it superseded returns."""
        for key in self._read_order(name):
            record = self._read_manifest(name, key)
            if record is None:
                return
            yield record

    def get_activation_time(self, name: str) -> float:
        """Return the timestamp at which `name` last changed its latest version."""
        return (self.paths.predictions_directory / name / ORDER_FILENAME).stat().st_mtime

    def list_files(self, record: PredictionRecord) -> list[Path]:
        """Return the files that put `record` on the leaderboard of another workspace."""
        directory = self._get_directory(record.name, record.key)
        return [
            directory / MANIFEST_FILENAME,
            directory / ARRAYS_FILENAME,
            directory.parent / ORDER_FILENAME,
        ]

    def get_size(self, *parts: str) -> int:
        """Return the size in bytes of the store, of a name, or of a name's key."""
        paths = self.paths.predictions_directory.joinpath(*parts).rglob("*")
        return sum(path.stat().st_size for path in paths if path.is_file())

    def get_lock(self, *parts: str) -> BaseFileLock:
        """Return the inter-process lock that `parts` identify."""
        from filelock import FileLock

        self.paths.locks_directory.mkdir(parents=True, exist_ok=True)
        return FileLock(self.paths.locks_directory / compute_digest(parts))

    def add_input_files(self, name: str, key: str, input_files: dict[str, str]) -> None:
        """Register files that an unpublished version's folds read. Call it before checkpointing."""
        registered_files = self._read_input_files(name, key)
        # The first checksum wins, so that an edit between two folds makes the version stale.
        merged_files = select_input_files(input_files, self.paths) | registered_files
        if merged_files != registered_files:
            write_json(self._get_checkpoint_path(name, key, INPUT_FILES_FILENAME), merged_files)

    def save_checkpoint(self, name: str, key: str, label: str, arrays: dict[str, Any]) -> None:
        """Save one fold's arrays until the version is published."""
        buffer = io.BytesIO()
        np.savez(buffer, **arrays)
        _write_with_checksum(self._get_checkpoint_path(name, key, label), buffer.getvalue())

    def load_checkpoint(self, name: str, key: str, label: str) -> dict[str, Any] | None:
        """Return a fold's arrays, or None if they are missing, corrupt or stale."""
        if list_changed_files(self._read_input_files(name, key), self.paths.root):
            self._remove_checkpoints(name, key)
        content = _read_with_checksum(self._get_checkpoint_path(name, key, label))
        return None if content is None else dict(np.load(io.BytesIO(content), allow_pickle=False))

    def save_artifact(self, name: str, key: str, label: str, content: bytes) -> None:
        """Save a fitted object's bytes with a version, atomically and with a checksum."""
        _write_with_checksum(self._get_artifact_path(name, key, label), content)

    def load_artifact(self, name: str, key: str, label: str) -> bytes | None:
        """Return an artifact's bytes, or None if it is missing or corrupt."""
        return _read_with_checksum(self._get_artifact_path(name, key, label))

    def remove_artifacts(self, name: str, key: str) -> None:
        """Delete a version's artifacts, and keep its predictions."""
        self._remove_directory(self._get_artifact_directory(name, key))

    def get_artifact_size(self, name: str, key: str) -> int:
        """Return the size in bytes of a version's artifacts."""
        return self.get_size(name, key, ARTIFACTS_DIRECTORY_NAME)

    def _get_directory(self, name: str, key: str) -> Path:
        """Names and keys also come from stored JSON, so they must not be able to form a path."""
        if not (NAME_PATTERN.fullmatch(name) and _KEY_PATTERN.fullmatch(key)):
            raise OofkitError(f"name={name!r} and key={key!r} do not identify a record.")
        return self.paths.predictions_directory / name / key

    def _get_artifact_directory(self, name: str, key: str) -> Path:
        return self._get_directory(name, key) / ARTIFACTS_DIRECTORY_NAME

    def _get_artifact_path(self, name: str, key: str, label: str) -> Path:
        return self._get_artifact_directory(name, key) / (label + self.artifact_suffix)

    def _get_checkpoint_path(self, name: str, key: str, label: str) -> Path:
        return self._get_directory(name, key) / CHECKPOINTS_DIRECTORY_NAME / label

    def _read_input_files(self, name: str, key: str) -> dict[str, str]:
        return dict(read_json(self._get_checkpoint_path(name, key, INPUT_FILES_FILENAME), {}))

    def _remove_checkpoints(self, name: str, key: str) -> None:
        self._remove_directory(self._get_directory(name, key) / CHECKPOINTS_DIRECTORY_NAME)

    def _remove_directory(self, directory: Path) -> None:
        """Delete `directory`, unless a symbolic link places it outside the store."""
        if directory.resolve().is_relative_to(self.paths.predictions_directory.resolve()):
            shutil.rmtree(directory, ignore_errors=True)

    def _read_order(self, name: str) -> list[str]:
        order = read_json(self.paths.predictions_directory / name / ORDER_FILENAME)
        keys = order if isinstance(order, list) and NAME_PATTERN.fullmatch(name) else []
        return [key for key in keys if isinstance(key, str) and _KEY_PATTERN.fullmatch(key)]

    def _write_order(self, name: str, keys: list[str]) -> None:
        write_json(self.paths.predictions_directory / name / ORDER_FILENAME, keys)

    def _read_manifest(self, name: str, key: str) -> PredictionRecord | None:
        path = self._get_directory(name, key) / MANIFEST_FILENAME
        manifest = read_json(path)
        problem = "is corrupt"
        with suppress(AttributeError, LookupError, TypeError, ValueError):
            if manifest["format"] > RECORD_FORMAT:
                raise OofkitError(
                    f"{path} has format {manifest['format']}, and this oofkit reads up to "
                    f"{RECORD_FORMAT}. Upgrade oofkit; nothing was changed."
                )
            checksum = manifest.pop("seal" if manifest["format"] == 1 else "manifest_checksum")
            if checksum == compute_digest(manifest):
                problem = "needs a newer oofkit"
                record = PredictionRecord.from_json(manifest)
                is_valid = (record.name, record.key) == (name, key)
                return record if is_valid and not self._get_marker(name, key).exists() else None
        if path.exists():
            _report_unreadable(path, problem, name)
        return None

    def write_manifest(self, record: PredictionRecord) -> None:
        """Write a version's manifest, without making it the latest."""
        # The checksum is that of the parsed JSON, in which tuples are lists and keys are strings.
        manifest = json.loads(json.dumps(record.to_json()))
        directory = self._get_directory(record.name, record.key)
        manifest["manifest_checksum"] = compute_digest(manifest)
        write_json(directory / MANIFEST_FILENAME, manifest)
        self._get_marker(record.name, record.key).unlink(missing_ok=True)

    def _get_marker(self, name: str, key: str) -> Path:
        """Return the path that marks the present array file as corrupt. Restoring it ends that."""
        signature = None
        with suppress(FileNotFoundError):
            status = (self._get_directory(name, key) / ARRAYS_FILENAME).stat()
            signature = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return self.paths.get_state_file("corrupt") / compute_digest(name, key, signature)

    def _quarantine_record(self, name: str, key: str, corrupt_path: Path) -> None:
        """Hide a version without changing its files. The leaderboard reads no arrays itself."""
        _report_unreadable(corrupt_path, "is corrupt", name)
        with ignore_read_only():
            write_bytes(self._get_marker(name, key), b"")


@cache  # One command lists the records many times.
def _report_unreadable(path: Path, problem: str, name: str) -> None:
    logger.warning(
        "%s %s, so %s leaves the leaderboard until it is trained or added again.",
        path,
        problem,
        name,
    )


def _write_with_checksum(path: Path, content: bytes) -> None:
    write_bytes(path, digest_bytes(content).encode() + content)


def _read_with_checksum(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            checksum = file.read(DIGEST_LENGTH)
            content = file.read()
    except FileNotFoundError:
        return None
    if checksum != digest_bytes(content).encode():
        logger.warning("%s is corrupt, so it is computed again.", path)
        return None
    return content
