"""The versioned store of prediction sets. Saving a version never rewrites another."""

import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import starmap

from oofkit.errors import OofkitError, make_unknown_name_error
from oofkit.file_io import write_atomically
from oofkit.hashing import compute_digest, digest_file
from oofkit.paths import WorkspacePaths
from oofkit.predictions.array_files import read_arrays, write_arrays
from oofkit.predictions.input_files import list_changed_files
from oofkit.predictions.record_files import ARRAYS_FILENAME, RecordFiles
from oofkit.predictions.records import (
    PredictionRecord,
    Predictions,
    RecordKind,
    select_fields,
    validate_record_name,
)
from oofkit.predictions.staleness import describe_cause, format_causes, list_changed_components


class CorruptRecordError(OofkitError):
    """A record's array file differs from what was written. The record has left the leaderboard."""


class PredictionStore(RecordFiles):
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
        super().__init__(paths)
        self.context = context
        self.recipe_key = recipe_key
        self.recipe_files: dict[str, str] = {}
        """Checksums of the files that recipe.py read while it was imported."""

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
        """Return the version with this key, or with this base key and unchanged input files."""
        record = self._read_manifest(name, key)
        if record is not None:
            return record
        for version in self.list_versions(name):
            if version.base_key == key and not self._list_changed_files(version):
                return version
        return None

    def list_changes(self, name: str, key_components: Mapping[str, str]) -> list[str]:
        """Return why the latest version of `name` does not match a candidate's `key_components`."""
        for record in self.list_versions(name)[:1]:
            before = record.context | record.key_components
            after = {**self.context, **key_components}
            labels = [
                label
                for label in list_changed_components(before, after)
                # A library that only one of the two uses has not changed its version.
                if not label.startswith("version of ") or (label in before and label in after)
            ]
            labels += [f"file {path}" for path in self._list_changed_files(record)]
            return [f"{label} changed" for label in dict.fromkeys(labels)]
        return []

    def describe_stale_records(self, current_names: Collection[str]) -> list[str]:
        """Return lines on which names have left the leaderboard, why, and what restores them."""
        causes = {}
        for name in sorted(set(self.list_names()) - set(current_names)):
            versions = list(self.iterate_versions(name))
            if versions:
                record = next((v for v in versions if v.context == self.context), versions[0])
                changed_files = self._list_changed_files(record)
                causes[name] = describe_cause(record, self.context, self.recipe_key, changed_files)
            else:
                causes[name] = (
                    "a stored file is corrupt or needs a newer oofkit. Train or add again"
                )
        return format_causes(causes)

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
        keyed_record = replace(
            record,
            key=compute_digest(record.key, input_files),
            base_key=record.key,
            input_files=input_files,
        )
        keyed_record = self.write_predictions(keyed_record, predictions)
        artifact_directory = self._get_artifact_directory(record.name, record.key)
        if artifact_directory.exists():
            self.remove_artifacts(record.name, keyed_record.key)
            artifact_directory.rename(self._get_artifact_directory(record.name, keyed_record.key))
        self.publish(keyed_record)
        self._remove_directory(self._get_directory(record.name, record.key))
        return keyed_record

    def write_predictions(
        self, record: PredictionRecord, predictions: Predictions
    ) -> PredictionRecord:
        """Write the arrays without publishing them, and return `record` with their checksum."""
        self.validate_name(record.name)
        path = self._get_directory(record.name, record.key) / ARRAYS_FILENAME
        with write_atomically(path) as temporary_path:
            write_arrays(temporary_path, vars(predictions.to_storage_precision()))
            return replace(record, checksum=digest_file(temporary_path))

    def publish(self, record: PredictionRecord) -> PredictionRecord:
        """Write the manifest of stored arrays. Until then the version does not exist."""
        self.write_manifest(record)
        self.activate(record)
        self._remove_checkpoints(record.name, record.key)
        return record

    def activate(self, record: PredictionRecord) -> None:
        """Make `record` the latest version of its name."""
        if self._read_order(record.name)[:1] != [record.key]:
            with self.get_lock(record.name):
                other_keys = [key for key in self._read_order(record.name) if key != record.key]
                self._write_order(record.name, [record.key, *other_keys])

    def verify(self, record: PredictionRecord) -> bool:
        """Return whether the array file has its checksum. If not, quarantine the record."""
        path = self._get_directory(record.name, record.key) / ARRAYS_FILENAME
        if path.is_file() and digest_file(path) == record.checksum:
            return True
        self._quarantine_record(record.name, record.key, path)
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
        path = self._get_directory(record.name, record.key) / ARRAYS_FILENAME
        if is_verified or self.verify(record):
            try:
                arrays = read_arrays(path, memory_map=is_verified and sys.platform != "win32")
                return Predictions(**select_fields(Predictions, arrays))
            except TypeError, ValueError:
                self._quarantine_record(record.name, record.key, path)
        raise CorruptRecordError(f"The record {record.name} is corrupt. Train or add it again.")

    def remove_records(self, names: Collection[str]) -> None:
        """Delete every version of `names`, and the ensemble versions that contain one of them."""
        versions = {(v.name, v.key): v for n in self.list_names() for v in self.list_versions(n)}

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
            has_other_files = bool(latest.base_key) and version.base_key == latest.base_key
            if (has_other_recipe or has_other_files) and self._has_current_inputs(version):
                return version
        return None

    def _retain_keys(self, name: str, keys: list[str]) -> None:
        with self.get_lock(name):
            previous_order = self._read_order(name)
            order = [key for key in previous_order if key in keys]
            if order != previous_order:
                self._write_order(name, order)
            for key in set(previous_order) - set(order):
                self._remove_directory(self._get_directory(name, key))
            if not keys:
                self._remove_directory(self.paths.predictions_directory / name)
