"""Determine which records of a format-1 workspace were current when it was last used."""

import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from oofkit.file_io import read_json
from oofkit.hashing import compute_digest, digest_file
from oofkit.paths import WorkspacePaths
from oofkit.store.input_files import compute_checksum
from oofkit.store.records import PredictionRecord
from oofkit.store.store import PredictionStore
from oofkit.workspace.stored_context import RecipeDigests

# A change to one of these either changes another digest than `data`, or none.
_NON_DATA_SETTINGS = {
    "workspace_format", "slug", "recipe", "metric", "train", "test", "sample", "id", "target",
    "task", "classes", "format", "folds",
}  # fmt: skip


@dataclass(frozen=True)
class LegacyState:
    """The last keys of a format-1 workspace, and digests of the inputs that gave them.

    Attributes
    ----------
    context, recipe_key
        The keys of the last command, as format 1 computed them.
    data_digest, features_digest, metric_digest
        Digests of the data and of the recipe's source. Each is empty if that input was edited
        after the last command.
    """

    context: dict[str, str]
    recipe_key: str
    data_digest: str
    features_digest: str
    metric_digest: str

    @classmethod
    def capture(cls, paths: WorkspacePaths) -> Self | None:
        """Inspect a workspace that nothing has written to since format 1. None if it is empty."""
        newest_keys = find_newest_keys(paths)
        if newest_keys is None:
            return None
        match read_json(paths.context_file):
            case [data_signature, code_digest, dict(context), str(recipe_key)]:
                is_same_data = data_signature == _compute_data_signature(paths)
                is_same_code = code_digest == _compute_code_digest(paths)
            case _:  # Format 1 stored no context for a metric that was passed as an argument.
                context, recipe_key = newest_keys
                is_same_data = False
                is_same_code = not _is_modified_last(paths.recipe_file, paths)
        is_same_data = is_same_data or _is_unedited_copy(paths)
        digests = RecipeDigests.compute(paths)
        return cls(
            context,
            recipe_key,
            compute_data_digest(paths) if is_same_data else "",
            digests.features if is_same_code else "",
            digests.metric if is_same_code else "",
        )


def read_raw_settings(paths: WorkspacePaths) -> dict[str, Any]:
    """Return the values in the settings file. A full load reports a file that does not parse."""
    try:
        return tomllib.loads(paths.settings_file.read_text("utf-8-sig"))
    except ValueError, OSError:
        return {}


def find_newest_keys(paths: WorkspacePaths) -> tuple[dict[str, str], str] | None:
    """Return the context and the recipe key of the records that were activated last."""
    store = PredictionStore(paths, {})
    names = sorted(store.list_names(), key=store.get_activation_time, reverse=True)
    records = [record for name in names for record in store.list_versions(name)[:1]]
    if not records:
        return None
    return records[0].context, next((r.recipe_key for r in records if r.recipe_key), "")


def compute_data_digest(paths: WorkspacePaths) -> str:
    """Return a digest of the data files and of the settings that decide how they are read."""
    checksums = {path.name: compute_checksum(path) for path in _list_data_files(paths)}
    return compute_digest(checksums, _read_data_settings(paths))


def locate_input_files(record: PredictionRecord, paths: WorkspacePaths) -> dict[str, str]:
    """Return the workspace's files that a format-1 record identified by base name and digest."""
    return {
        path.relative_to(paths.root).as_posix(): compute_checksum(path)
        for label, digest in record.key_components.items()
        if label.startswith("file ")
        for path in paths.root.rglob("*")
        if label == f"file {path.name}" and compute_digest([compute_checksum(path)]) == digest
    }


def _read_data_settings(paths: WorkspacePaths) -> dict[str, Any]:
    ignored_names = _NON_DATA_SETTINGS | set(read_json(paths.inferred_settings_file, {}))
    settings = read_raw_settings(paths)
    return {name: settings[name] for name in settings.keys() - ignored_names}


def _list_data_files(paths: WorkspacePaths) -> Iterable[Path]:
    return paths.data_directory.glob("[!.]*.*")


def _is_unedited_copy(paths: WorkspacePaths) -> bool:
    """Decide without the data signature, which a copy changes as an edit does."""
    ingested_checksums = {
        name: checksum
        for source in read_json(paths.sources_file, {}).values()
        for name, checksum in source.get("gave", {}).items()
    }
    has_ingested_data = all(
        ingested_checksums[path.name] == compute_checksum(path)
        for path in _list_data_files(paths)
        if path.name in ingested_checksums
    )
    return has_ingested_data and not (
        _read_data_settings(paths) and _is_modified_last(paths.settings_file, paths)
    )


def _is_modified_last(path: Path, paths: WorkspacePaths) -> bool:
    """Return whether no stored record or data file is newer than `path`."""
    others = [*paths.predictions_directory.glob("*/*.json"), *_list_data_files(paths)]
    return path.exists() and all(path.stat().st_mtime >= other.stat().st_mtime for other in others)


def _compute_data_signature(paths: WorkspacePaths) -> str:
    files = sorted((*_list_data_files(paths), *paths.folds_directory.glob("*.npy")))
    signatures = [
        (path.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        for path, status in zip(files, map(Path.stat, files), strict=True)
    ]
    return compute_digest(signatures, digest_file(paths.settings_file))


def _compute_code_digest(paths: WorkspacePaths) -> str:
    files = sorted((*paths.root.glob("*.py"), *paths.root.glob("[!.]*/*.py")))
    return compute_digest([(path.name, digest_file(path)) for path in files])
