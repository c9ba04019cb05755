"""The versioned store of prediction sets. Saving a version never rewrites another."""

import io
import json
import logging
import os
import re
import secrets
import shutil
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import starmap, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from oofkit.errors import OofkitError, format_list, make_unknown_name_error
from oofkit.file_io import (
    get_signature,
    ignore_read_only,
    read_json,
    write_atomically,
    write_bytes,
    write_json,
)
from oofkit.hashing import DIGEST_LENGTH, compute_digest, digest_bytes, digest_file
from oofkit.paths import WORKSPACE_FORMAT, WorkspacePaths
from oofkit.store.file_tracking import list_changed_files, select_input_files
from oofkit.store.records import (
    NAME_PATTERN,
    CacheKey,
    PredictionRecord,
    Predictions,
    RecordKind,
    validate_record_name,
)

if TYPE_CHECKING:
    from filelock import BaseFileLock


logger = logging.getLogger("oofkit")

ARRAYS_FILENAME = "arrays.joblib"
MANIFEST_FILENAME = "manifest.json"
ORDER_FILENAME = "order.json"
ARTIFACTS_DIRECTORY = "artifacts"
CHECKPOINTS_DIRECTORY = "checkpoints"
INPUT_FILES_PATH = f"{CHECKPOINTS_DIRECTORY}/input-files.json"
_KEY_PATTERN = re.compile(r"\w{1,64}", re.ASCII)

_CONTEXT_DESCRIPTIONS = {
    "rows": "the ids or the target changed, or an upgrade corrected how they are read",
    "folds": "the folds changed",
    "data": "the data or its settings changed",
    "metric": "the metric {metric} was replaced or edited",
}
_MEMBER_CAUSE = "a member was retrained or has left. Restore the members, or ensemble again"


class CorruptRecordError(OofkitError):
    """A record's array file differs from what was written. The record has left the leaderboard."""


class PredictionStore:
    """The records of one workspace, as seen from one context.

    Parameters
    ----------
    paths : WorkspacePaths
        The workspace.
    context : dict
        Digests of the present rows, data, folds and metric.
    recipe_key : str
        The key of the recipe's present features. A record of other features may hold a leak.
    """

    def __init__(
        self, paths: WorkspacePaths, context: dict[str, str], recipe_key: str = ""
    ) -> None:
        self.paths = paths
        self.context = context
        self.recipe_key = recipe_key
        self.recipe_files: dict[str, str] = {}
        """Checksums of the files that recipe.py read while it was imported."""
        self.replaced_keys: dict[str, str] = {}
        """The present digest of each earlier one that a manifest may still hold."""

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
        records = (self._read_manifest(name, key) for key in self._read_order(name))
        return filter(None, takewhile(bool, records))

    def iterate_records(self) -> Iterator[PredictionRecord]:
        """Yield every readable version of every name."""
        for name in self.list_names():
            yield from self.list_versions(name)

    def find_latest_keys(self, records: Iterable[PredictionRecord]) -> tuple[dict[str, str], str]:
        """Return the context and the recipe key of those `records` that were activated last."""
        latest = [record for record in records if self._read_order(record.name)[:1] == [record.key]]
        latest.sort(key=lambda record: -self._get_order_path(record.name).stat().st_mtime)
        recipe_key = next((record.recipe_key for record in latest if record.recipe_key), "")
        return latest[0].context if latest else {}, recipe_key

    def resolve_keys(self, keys: dict[str, str]) -> dict[str, str]:
        """Return `keys` with the values in `replaced_keys` replaced."""
        return {label: self.replaced_keys.get(key, key) for label, key in keys.items()}

    def rewrite_replaced_keys(self) -> None:
        """Apply `replaced_keys` to the manifests."""
        for record in PredictionStore(self.paths, {}).iterate_records():
            if (resolved := self._resolve_record(record)) != record:
                self.write_manifest(resolved)

    def invalidate_fits(self, data_key: str) -> None:
        """Keep the records of `data_key` from being cache hits, and set their artifacts aside."""
        for record in self.iterate_records():
            if record.context["data"] == data_key:
                directory = self._get_path(record.name, record.key, ARTIFACTS_DIRECTORY)
                with suppress(FileNotFoundError):
                    directory.rename(f"{directory}-{secrets.token_hex(4)}")
                components = record.key_components | {"parsing of the data": data_key}
                self.write_manifest(replace(record, key_components=components))

    def list_files(self, record: PredictionRecord) -> list[Path]:
        """Return the files that put `record` on the leaderboard of another workspace."""
        filenames = (MANIFEST_FILENAME, ARRAYS_FILENAME)
        paths = [self._get_path(record.name, record.key, filename) for filename in filenames]
        return [*paths, self._get_order_path(record.name)]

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
            write_json(self._get_path(name, key, INPUT_FILES_PATH), merged_files)

    def save_checkpoint(self, name: str, key: str, label: str, arrays: dict[str, Any]) -> None:
        """Save one fold's arrays until the version is published."""
        buffer = io.BytesIO()
        np.savez(buffer, **arrays)
        _write_with_checksum(
            self._get_path(name, key, CHECKPOINTS_DIRECTORY, label), buffer.getvalue()
        )

    def load_checkpoint(self, name: str, key: str, label: str) -> dict[str, Any] | None:
        """Return a fold's arrays, or None if they are missing, corrupt or stale."""
        if list_changed_files(self._read_input_files(name, key), self.paths.root):
            self._remove_directory(self._get_path(name, key, CHECKPOINTS_DIRECTORY))
        content = _read_with_checksum(self._get_path(name, key, CHECKPOINTS_DIRECTORY, label))
        return None if content is None else dict(np.load(io.BytesIO(content), allow_pickle=False))

    def save_artifact(self, name: str, key: str, label: str, content: bytes) -> None:
        """Save a fitted object's bytes with a version, atomically and with a checksum."""
        _write_with_checksum(self._get_path(name, key, ARTIFACTS_DIRECTORY, label), content)

    def load_artifact(self, name: str, key: str, label: str) -> bytes | None:
        """Return an artifact's bytes, or None if it is missing or corrupt."""
        return _read_with_checksum(self._get_path(name, key, ARTIFACTS_DIRECTORY, label))

    def remove_artifacts(self, name: str, key: str) -> None:
        """Delete a version's artifacts, and keep its predictions."""
        self._remove_directory(self._get_path(name, key, ARTIFACTS_DIRECTORY))

    def get_artifact_size(self, name: str, key: str) -> int:
        """Return the size in bytes of a version's artifacts."""
        return self.get_size(name, key, ARTIFACTS_DIRECTORY)

    def get_current_records(self) -> dict[str, PredictionRecord]:
        """Return each name's latest version whose inputs and members are all current."""
        records: dict[str, PredictionRecord] = {}
        ensemble_histories = {}
        for name in self.list_names():
            versions = (v for v in self.iterate_versions(name) if v.context == self.context)
            latest = next(versions, None)
            if latest is None:
                continue
            if latest.members:
                ensemble_histories[name] = [latest, *(v for v in versions if v.members)]
            elif self._has_current_inputs(latest):
                records[name] = latest
            elif earlier := self._find_restored_version(latest, versions):
                records[name] = earlier
        keys = {name: record.key for name, record in records.items()}
        records = {name: r for name, r in records.items() if r.base_records.items() <= keys.items()}

        def resolve_key(name: str) -> str | None:
            # Removing the history first ends a cycle of ensembles.
            for version in ensemble_histories.pop(name, ()):
                if all(resolve_key(member) == key for member, key in version.members.items()):
                    records[name] = version
                    break
            return records[name].key if name in records else None

        for name in list(ensemble_histories):
            resolve_key(name)
        return dict(sorted(records.items()))

    def get_eligible_records(self) -> list[PredictionRecord]:
        """Return the current records that are neither ensembles nor excluded."""
        return [
            record
            for record in self.get_current_records().values()
            if record.kind != RecordKind.ENSEMBLE and not record.exclusion_reason
        ]

    def get_record(self, name: str) -> PredictionRecord:
        """Return the current record of `name`, or raise `OofkitError`."""
        records = self.get_current_records()
        if name not in records:
            raise make_unknown_name_error("record", name, records)
        return records[name]

    def find_record(self, name: str, key: str) -> PredictionRecord | None:
        """Return the version with this key, or whose `cache_key` has this digest and is current."""
        if record := self._read_manifest(name, key):
            return record
        for version in self.list_versions(name):
            if version.cache_key.digest == key and not self._list_changed_files(version):
                return version
        return None

    def list_changes(self, name: str, cache_key: CacheKey) -> list[str]:
        """Return why the latest version of `name` does not match a candidate's `cache_key`."""
        for record in self.list_versions(name)[:1]:
            labels = cache_key.list_changes(record.cache_key)
            labels += [f"file {path}" for path in self._list_changed_files(record)]
            return [f"{label} changed" for label in dict.fromkeys(labels)]
        return []

    def describe_stale_records(self, current_names: Collection[str]) -> list[str]:
        """Return lines on which names have left the leaderboard, why, and what restores them."""
        names_by_cause = defaultdict(list)
        for name in sorted(set(self.list_names()) - set(current_names)):
            names_by_cause[self._describe_cause(name)].append(name)
        # An ensemble's departure follows from its members'.
        return [
            f"{len(names)} record{'s' * (len(names) > 1)} ({format_list(names)}) left the "
            f"leaderboard because {cause}."
            for cause, names in sorted(names_by_cause.items(), key=lambda i: i[0] == _MEMBER_CAUSE)
        ]

    def validate_name(self, name: str) -> None:
        """Raise `OofkitError` if `name` would share a directory on a case-insensitive disk."""
        validate_record_name(name)
        directory = self.paths.predictions_directory
        # Path objects would dominate an import of hundreds of prediction sets.
        names = os.listdir(directory) if directory.is_dir() else []  # noqa: PTH208
        folded_name = name.casefold()
        conflicts = [other for other in names if other.casefold() == folded_name]
        if conflicts and name not in conflicts and conflicts[0] in self.list_names():
            raise OofkitError(
                f"name {name!r} differs only in case from the record {conflicts[0]!r}, and Windows "
                "and macOS would store both in one directory. Choose another name."
            )

    def save(self, record: PredictionRecord, predictions: Predictions) -> PredictionRecord:
        """Write a version and make it current.

        Returns
        -------
        PredictionRecord
            The stored record. If `add_input_files` was called, its key covers those files, and
            the artifacts have moved to that key.
        """
        input_files = self._read_input_files(record.name, record.key)
        if not input_files:
            return self.publish(self.write_predictions(record, predictions))
        key = compute_digest(record.key, input_files)
        keyed_record = replace(record, key=key, input_files=input_files)
        keyed_record = self.write_predictions(keyed_record, predictions)
        artifact_directory = self._get_path(record.name, record.key, ARTIFACTS_DIRECTORY)
        if artifact_directory.exists():
            self.remove_artifacts(record.name, key)
            artifact_directory.rename(self._get_path(record.name, key, ARTIFACTS_DIRECTORY))
        self.publish(keyed_record)
        self._remove_directory(self._get_path(record.name, record.key))
        return keyed_record

    def write_predictions(
        self, record: PredictionRecord, predictions: Predictions
    ) -> PredictionRecord:
        """Write the arrays without publishing them, and return `record` with their checksum."""
        self.validate_name(record.name)
        path = self._get_path(record.name, record.key, ARRAYS_FILENAME)
        with write_atomically(path) as temporary_path:
            predictions.to_storage_precision().write(temporary_path)
            return replace(record, checksum=digest_file(temporary_path))

    def write_manifest(self, record: PredictionRecord) -> None:
        """Write a version's manifest, without making it the latest."""
        # The checksum is that of the parsed JSON, in which tuples are lists and keys are strings.
        manifest = json.loads(json.dumps(record.to_json()))
        manifest["manifest_checksum"] = compute_digest(manifest)
        write_json(self._get_path(record.name, record.key, MANIFEST_FILENAME), manifest)
        self._get_marker(record.name, record.key).unlink(missing_ok=True)

    def publish(self, record: PredictionRecord) -> PredictionRecord:
        """Write the manifest of stored arrays. Until then the version does not exist."""
        self.write_manifest(record)
        self.activate(record)
        self._remove_directory(self._get_path(record.name, record.key, CHECKPOINTS_DIRECTORY))
        return record

    def activate(self, record: PredictionRecord) -> None:
        """Make `record` the latest version of its name."""
        if self._read_order(record.name)[:1] != [record.key]:
            with self.get_lock(record.name):
                other_keys = [key for key in self._read_order(record.name) if key != record.key]
                write_json(self._get_order_path(record.name), [record.key, *other_keys])

    def verify(self, record: PredictionRecord) -> bool:
        """Return whether the array file has its checksum. If not, quarantine the record."""
        path = self._get_path(record.name, record.key, ARRAYS_FILENAME)
        if path.is_file() and digest_file(path) == record.checksum:
            return True
        self._quarantine_record(record, path)
        return False

    def load(self, record: PredictionRecord, *, is_verified: bool = False) -> Predictions:
        """Read a record's arrays. No code in the file is executed.

        Parameters
        ----------
        record : PredictionRecord
            The version to read.
        is_verified : bool, default=False
            Whether `verify` has just passed. The arrays are then read-only memory maps, except
            on Windows, where a mapped file cannot be replaced. Otherwise they are copies.
        """
        path = self._get_path(record.name, record.key, ARRAYS_FILENAME)
        if is_verified or self.verify(record):
            try:
                return Predictions.read(path, memory_map=is_verified and sys.platform != "win32")
            except ValueError:
                self._quarantine_record(record, path)
        raise CorruptRecordError(f"The record {record.name} is corrupt. Train or add it again.")

    def remove_records(self, names: Collection[str]) -> None:
        """Delete every version of `names`, and the ensemble versions that contain one of them."""
        versions = {(v.name, v.key): v for v in self.iterate_records()}

        def is_removed(name: str, key: str) -> bool:
            members = versions[name, key].members if (name, key) in versions else {}
            return name in names or any(starmap(is_removed, members.items()))

        for name in self.list_names():
            keys = self._read_order(name)
            self._retain_keys(name, [key for key in keys if not is_removed(name, key)])

    def remove_models(self, names: Iterable[str]) -> None:
        """Delete the saved models of every version of `names`, and keep the predictions."""
        for name in names:
            for version in self.list_versions(name):
                if not version.members:
                    self.remove_artifacts(name, version.key)

    def remove_superseded(self) -> None:
        """Delete every version that is not current."""
        records = self.get_current_records()
        for name in self.list_names():
            self._retain_keys(name, [records[name].key] if name in records else [])

    def remove_unpublished(self, name_prefix: str) -> None:
        """Delete the checkpoints of names that start with `name_prefix` and have no version."""
        published_names = set(self.list_names())
        for directory in self.paths.predictions_directory.glob("*/"):
            if directory.name.startswith(name_prefix) and directory.name not in published_names:
                self._remove_directory(directory)

    def _describe_cause(self, name: str) -> str:
        """Return why `name` has no current version, and how to restore it."""
        versions = list(self.iterate_versions(name))
        if not versions:
            return "a stored file is corrupt or needs a newer oofkit. Train or add again"
        record = next((v for v in versions if v.context == self.context), versions[0])
        remedy = "Undo the edit to restore, or train again"
        for label, description in _CONTEXT_DESCRIPTIONS.items():
            if record.context.get(label) != self.context.get(label):
                return f"{description.format(metric=record.cv_score.metric)}. {remedy}"
        if changed_files := self._list_changed_files(record):
            return f"the input file {format_list(changed_files, 3)} changed. {remedy}"
        if record.recipe_key not in ("", self.recipe_key):
            return f"the features in recipe.py changed. {remedy}"
        if record.base_records:
            return f"{format_list(record.base_records)} was retrained or has left. Train again"
        return _MEMBER_CAUSE

    def _list_changed_files(self, record: PredictionRecord) -> list[str]:
        return list_changed_files(record.input_files, self.paths.root)

    def _has_current_inputs(self, record: PredictionRecord) -> bool:
        return record.recipe_key in ("", self.recipe_key) and not self._list_changed_files(record)

    def _find_restored_version(
        self, latest: PredictionRecord, earlier_versions: Iterator[PredictionRecord]
    ) -> PredictionRecord | None:
        """Find the version that undoing an edit restores, never one that `latest` replaced."""
        for version in earlier_versions:
            has_other_recipe = version.recipe_key not in ("", latest.recipe_key)
            has_other_files = bool(latest.input_files) and version.cache_key == latest.cache_key
            if (has_other_recipe or has_other_files) and self._has_current_inputs(version):
                return version
        return None

    def _retain_keys(self, name: str, keys: list[str]) -> None:
        with self.get_lock(name):
            previous_order = self._read_order(name)
            order = [key for key in previous_order if key in keys]
            if order != previous_order:
                write_json(self._get_order_path(name), order)
            for key in set(previous_order) - set(order):
                self._remove_directory(self._get_path(name, key))
            if not keys:
                self._remove_directory(self.paths.predictions_directory / name)

    def _get_path(self, name: str, key: str, *parts: str) -> Path:
        """Names and keys also come from stored JSON, so they must not be able to form a path."""
        if not (NAME_PATTERN.fullmatch(name) and _KEY_PATTERN.fullmatch(key)):
            raise OofkitError(f"name={name!r} and key={key!r} do not identify a record.")
        return self.paths.predictions_directory.joinpath(name, key, *parts)

    def _get_order_path(self, name: str) -> Path:
        return self.paths.predictions_directory / name / ORDER_FILENAME

    def _read_input_files(self, name: str, key: str) -> dict[str, str]:
        return dict(read_json(self._get_path(name, key, INPUT_FILES_PATH), {}))

    def _remove_directory(self, directory: Path) -> None:
        """Delete `directory`, unless a symbolic link places it outside the store."""
        if directory.resolve().is_relative_to(self.paths.predictions_directory.resolve()):
            shutil.rmtree(directory, ignore_errors=True)

    def _read_order(self, name: str) -> list[str]:
        order = read_json(self._get_order_path(name))
        keys = order if isinstance(order, list) and NAME_PATTERN.fullmatch(name) else []
        return [key for key in keys if isinstance(key, str) and _KEY_PATTERN.fullmatch(key)]

    def _read_manifest(self, name: str, key: str) -> PredictionRecord | None:
        path = self._get_path(name, key, MANIFEST_FILENAME)
        manifest = read_json(path)
        problem = "is corrupt"
        with suppress(AttributeError, LookupError, TypeError, ValueError):
            if manifest["format"] > WORKSPACE_FORMAT:
                raise OofkitError(
                    f"{path} has format {manifest['format']}, and this oofkit reads up to "
                    f"{WORKSPACE_FORMAT}. Upgrade oofkit; nothing was changed."
                )
            if manifest["format"] < WORKSPACE_FORMAT:
                problem = "is corrupt, or was copied from an unconverted workspace"
            elif manifest.pop("manifest_checksum") == compute_digest(manifest):
                problem = "needs a newer oofkit"
                record = self._resolve_record(PredictionRecord.from_json(manifest))
                is_valid = (record.name, record.key) == (name, key)
                return record if is_valid and not self._get_marker(name, key).exists() else None
        if path.exists():
            _report_unreadable(path, problem, name)
        return None

    def _resolve_record(self, record: PredictionRecord) -> PredictionRecord:
        if not self.replaced_keys:
            return record
        recipe_key = self.replaced_keys.get(record.recipe_key, record.recipe_key)
        return replace(record, context=self.resolve_keys(record.context), recipe_key=recipe_key)

    def _get_marker(self, name: str, key: str) -> Path:
        """Return the path that marks the present array file as corrupt. Restoring it ends that."""
        signature = None
        with suppress(FileNotFoundError):
            signature = get_signature(self._get_path(name, key, ARRAYS_FILENAME))
        return self.paths.get_state_file("corrupt") / compute_digest(name, key, signature)

    def _quarantine_record(self, record: PredictionRecord, corrupt_path: Path) -> None:
        """Hide a version without changing its files. The leaderboard reads no arrays itself."""
        _report_unreadable(corrupt_path, "is corrupt", record.name)
        with ignore_read_only():
            write_bytes(self._get_marker(record.name, record.key), b"")


@cache  # One command lists the records many times.
def _report_unreadable(path: Path, problem: str, name: str) -> None:
    consequence = f"{name} leaves the leaderboard until it is trained or added again"
    logger.warning("%s %s, so %s.", path, problem, consequence)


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
