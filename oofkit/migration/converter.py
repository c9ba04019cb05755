"""Convert a workspace of format 1 or 2 to the present format.

Every step is an atomic write that can be repeated, and the last one sets `workspace_format`, so a
killed conversion continues with the next command. No code from the workspace is run.
"""

import atexit
import base64
import logging
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from oofkit.competition import find_competition_files, read_settings, write_settings
from oofkit.competition.ids import RequestedRows, is_consecutive, match_ids
from oofkit.errors import OofkitError, format_list
from oofkit.evaluation import Evaluator
from oofkit.file_io import get_signature, ignore_read_only, read_json, write_bytes, write_json
from oofkit.hashing import compute_digest, digest_file
from oofkit.metrics.decision_rules import fit_kappa_rule
from oofkit.migration.saved_models import wrap_pickle
from oofkit.paths import WORKSPACE_FORMAT, WorkspacePaths
from oofkit.store.file_tracking import compute_checksum
from oofkit.store.records import PredictionRecord, RecordKind
from oofkit.store.store import CorruptRecordError, PredictionStore
from oofkit.store.stored_context import (
    StoredContext,
    compute_data_digest,
    list_data_files,
    read_declared_settings,
)

logger = logging.getLogger("oofkit")

AVERAGED_REPEATS_REASON = "its repeats were averaged, which leaks labels into a stack; train again"

_RENAMED_STATE_FILES = {"written": "provenance", "preferred.json": "default-selection.json"}
_OBSOLETE_PATHS = (
    ".oofkit/context.json",
    ".oofkit/keys.json",
    "predictions/aliases.json",
    "predictions/format-1.json",
)
_FORMAT_1_RECORD_FIELDS = {
    "held_out": "cv_score",
    "made_of": "key_components",
    "held_back": "exclusion_reason",
    "recipe": "recipe_key",
    "path": "climb_path",
}
_SUBMISSION_FIELDS = {
    "mark": "idempotency_token",
    "content": "content_digest",
    "held_out": "cv_score",
}
_SOURCE_FIELDS = {"stamp": "signature", "gave": "digests"}
# A change to one of these either changes another digest than `data`, or none.
_NON_DATA_SETTINGS = {
    "slug", "recipe", "metric", "train", "test", "sample", "id", "target", "task", "classes",
    "format", "folds",
}  # fmt: skip
_FORMAT_PATTERN = re.compile(rb"""^((?:\xef\xbb\xbf)?[ \t"']*workspace_format\W*=\s*)\d+""", re.M)


def convert_workspace(
    paths: WorkspacePaths,
    load_store: Callable[[], PredictionStore],
    *,
    converts_models: bool = True,
) -> None:
    """Convert the workspace in place. Hold its conversion lock.

    Parameters
    ----------
    paths : WorkspacePaths
        The workspace.
    load_store : callable
        Reads the competition and opens its store without running recipe.py. That adopts the
        records of unchanged inputs, and calls `rescore_records` unless recipe.py has the metric.
    converts_models : bool, default=True
        False leaves the saved models unreadable, which a temporary copy does not need.
    """
    store = PredictionStore(paths, {})
    records = list(_read_old_records(paths))
    if records:
        scores = {f"{record.name}/{record.key}": record.score for record in records}
        write_json(paths.pending_scores_file, read_json(paths.pending_scores_file, {}) | scores)
    if not paths.keys_file.exists():
        _convert_stored_context(paths, records).write()
    for record in records:
        if converts_models:
            _convert_pickles(store, record)
        store.write_manifest(record)
    _convert_state_files(store)
    _declare_joins(paths)
    _declare_row_numbers(paths)
    # The next command that needs the data reports what is wrong with it.
    with suppress(OofkitError):
        store = _load_scored_rows(paths, load_store)
    if _list_pending_records(store):
        logger.warning(
            "This release corrects some scores. The metric is defined in recipe.py, so the next "
            "command that runs it, such as `oofkit pick`, recomputes those that it affects."
        )
    content = paths.settings_file.read_bytes()
    content, count = _FORMAT_PATTERN.subn(rb"\g<1>%d" % WORKSPACE_FORMAT, content)
    if count:
        write_bytes(paths.settings_file, content)
    else:
        write_settings(paths, {"workspace_format": WORKSPACE_FORMAT})


def link_temporary_copy(paths: WorkspacePaths) -> WorkspacePaths:
    """Return a copy that lasts as long as this process. A write replaces a link, not its target."""
    root = Path(tempfile.mkdtemp(prefix="oofkit-")).resolve()
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    copy_file = shutil.copy2 if os.name == "nt" else os.symlink  # Links need a privilege there.
    # `shutil.copytree` would also copy the directories' read-only modes.
    for directory, _, filenames in paths.root.walk(follow_symlinks=True):
        if directory != paths.locks_directory:
            (copy := root / directory.relative_to(paths.root)).mkdir(exist_ok=True)
            for filename in filenames:
                copy_file(directory / filename, copy / filename)
    return WorkspacePaths(root)


def has_unconverted_records(paths: WorkspacePaths) -> bool:
    """Return whether a workspace whose settings name no format needs `convert_workspace`."""
    return paths.pending_scores_file.exists() or any(_read_old_records(paths))


def rescore_records(store: PredictionStore, evaluator: Evaluator) -> None:
    """Correct the scores of the converted records that belong to the context of `store`.

    Format 2 pooled every metric over the folds, scored the mean of the repeats, and left the
    variation between periods out of the standard error. It scored a multi-label metric by column,
    and fitted each cut point of `qwk` freely.
    """
    pending_scores = read_json(store.paths.pending_scores_file, {})
    has_repeats = evaluator.cv_plan.repeat_count > 1
    changes: dict[str, str] = {}
    with ignore_read_only():
        for record in _list_pending_records(store):
            old_value = pending_scores.pop(f"{record.name}/{record.key}")
            is_pooled = not (evaluator.cv_plan.is_time_ordered or any(evaluator.averages_folds))
            is_kappa = evaluator.metric.rule_fitter is fit_kappa_rule
            if has_repeats or not is_pooled or evaluator.label_set_evaluator or is_kappa:
                with suppress(CorruptRecordError):
                    score = evaluator.score(store.load(record).scored_oof)
                    is_leaky = has_repeats and record.kind is not RecordKind.EXTERNAL
                    reason = record.exclusion_reason or AVERAGED_REPEATS_REASON * is_leaky
                    store.write_manifest(replace(record, cv_score=score, exclusion_reason=reason))
                    change = f"{old_value:.5g} to {score.value:.5g} ± {score.error:.2g}"
                    changes.setdefault(record.name, f"{record.name} ({change})")
        if changes:
            logger.warning(
                "This release corrects how these folds are scored. Recomputed: %s.%s",
                format_list(changes.values()),
                " Train them again, since their repeats were stored only as a mean." * has_repeats,
            )
        # Records of other data or settings wait until an undone edit restores them.
        if any((store.paths.predictions_directory / path).exists() for path in pending_scores):
            write_json(store.paths.pending_scores_file, pending_scores)
        else:
            store.paths.pending_scores_file.unlink(missing_ok=True)


def _list_pending_records(store: PredictionStore) -> list[PredictionRecord]:
    pending_scores = read_json(store.paths.pending_scores_file, {})
    return [
        record
        for record in store.iterate_records()
        if record.context == store.context and f"{record.name}/{record.key}" in pending_scores
    ]


# Records


def _read_old_records(paths: WorkspacePaths) -> Iterator[PredictionRecord]:
    """Yield the records of older formats. The store reports a corrupt one when it is listed."""
    for path in paths.predictions_directory.glob("*/*/manifest.json"):
        manifest = read_json(path)
        with suppress(AttributeError, LookupError, TypeError, ValueError):
            checksum = manifest.pop({1: "seal", 2: "manifest_checksum"}[manifest["format"]])
            matches_path = (manifest["name"], manifest["key"]) == path.parts[-3:-1]
            if checksum == compute_digest(manifest) and matches_path:
                yield _parse_manifest(manifest, paths)


def _parse_manifest(manifest: dict[str, Any], paths: WorkspacePaths) -> PredictionRecord:
    if manifest["format"] == 1:
        manifest = _rename_fields(manifest | manifest["details"], _FORMAT_1_RECORD_FIELDS)
        manifest["input_files"] = _locate_input_files(manifest["key_components"], paths)
    if manifest["kind"] == "outside":
        manifest["kind"] = manifest["method"] = RecordKind.EXTERNAL.value
    manifest["context"] = _resolve_data_alias(manifest["context"], paths)
    return PredictionRecord.from_json(manifest)


def _locate_input_files(components: dict[str, str], paths: WorkspacePaths) -> dict[str, str]:
    """Return the workspace's files that a format-1 record identified by base name and digest."""
    return {
        path.relative_to(paths.root).as_posix(): compute_checksum(path)
        for label, digest in components.items()
        if label.startswith("file ")
        for path in paths.root.rglob("*")
        if label == f"file {path.name}" and compute_digest([compute_checksum(path)]) == digest
    }


def _resolve_data_alias(context: dict[str, str], paths: WorkspacePaths) -> dict[str, str]:
    """Return the digest of the data as format 2 read it, which its saved models were fitted on."""
    aliases = read_json(paths.predictions_directory / "aliases.json", {})
    digests = [digest for digest, alias in aliases.items() if alias == context["data"]]
    return context | {"data": digests[-1]} if digests else context


def _convert_pickles(store: PredictionStore, record: PredictionRecord) -> None:
    name, key = record.name, record.key
    # Only the pipelines of models store paths relative to the workspace.
    root = None if record.members else store.paths.root
    for path in (store.paths.predictions_directory / name / key).glob("artifacts/[!.]*"):
        if content := store.load_artifact(name, key, path.name):
            store.save_artifact(name, key, path.name, wrap_pickle(content, root))
    if definition := record.candidate.get("definition"):
        content = wrap_pickle(zlib.decompress(base64.b64decode(definition)))
        record.candidate["definition"] = base64.b64encode(zlib.compress(content)).decode()


# Cache keys


def _convert_stored_context(
    paths: WorkspacePaths, records: list[PredictionRecord]
) -> StoredContext:
    """Return the keys of the last command, for those inputs that are unchanged since.

    The present release then adopts the records of these keys, as it does after any upgrade.
    """
    keys = read_json(paths.get_state_file("keys.json"), {})
    stored = StoredContext(paths)
    is_same_data = False
    if keys.get("context"):
        stored.context = _resolve_data_alias(keys["context"], paths)
        stored.metric_keys = keys["metric_keys"]
        files = (paths.settings_file, *list_data_files(paths))
        checksums = [(path.name, compute_checksum(path)) for path in files if path.suffix]
        is_same_data = keys["data_digest"] == compute_digest(checksums)
    elif records:
        is_same_data = _infer_keys(stored, records) or _is_unedited_copy(paths)
    stored.data_digest = compute_data_digest(paths) if is_same_data else ""
    stored.recipe_keys = keys.get("recipe_keys") or stored.recipe_keys
    return stored


def _infer_keys(stored: StoredContext, records: list[PredictionRecord]) -> bool:
    """Set the last keys where keys.json lacks them, and return whether the data is unchanged."""
    paths = stored.paths
    match read_json(paths.get_state_file("context.json")):
        case [data_signature, code_digest, dict(context), str(recipe_key)]:
            files = [p for p in list_data_files(paths) if p.suffix and p.parent != paths.root]
            signatures = [(path.name, *get_signature(path)) for path in files]
            settings_digest = digest_file(paths.settings_file)
            is_same_data = data_signature == compute_digest(signatures, settings_digest)
            files = sorted((*paths.root.glob("*.py"), *paths.root.glob("[!.]*/*.py")))
            is_same_code = code_digest == compute_digest([(p.name, digest_file(p)) for p in files])
            has_stored_metric = True
        case _:  # The metric was passed as an argument, or the copy omits hidden directories.
            context, recipe_key = PredictionStore(paths, {}).find_latest_keys(records)
            is_same_data = has_stored_metric = False
            is_same_code = not _is_modified_last(paths.recipe_file, paths)
    stored.context = context
    with suppress(OofkitError):  # A recipe.py that does not parse has been edited.
        stored.recipe_keys[stored.features_digest if is_same_code else ""] = recipe_key
        if is_same_code and (has_stored_metric or stored.metric_digest):
            stored.metric_keys[stored.metric_digest] = context["metric"]
    return bool(is_same_data)


def _is_unedited_copy(paths: WorkspacePaths) -> bool:
    """Decide without the data signature, which a copy changes as an edit does."""
    ingested_checksums = {
        name: checksum
        for source in read_json(paths.sources_file, {}).values()
        for name, checksum in source.get("gave", {}).items()
    }
    has_ingested_data = bool(ingested_checksums) and all(
        ingested_checksums[path.name] == compute_checksum(path)
        for path in paths.data_directory.iterdir()
        if path.name in ingested_checksums
    )
    has_data_settings = read_declared_settings(paths).keys() - _NON_DATA_SETTINGS
    return has_ingested_data and not (
        has_data_settings and _is_modified_last(paths.settings_file, paths)
    )


def _is_modified_last(path: Path, paths: WorkspacePaths) -> bool:
    """Return whether no stored record or data file is newer than `path`."""
    others = [
        *paths.predictions_directory.glob("*/order.json"),
        *paths.data_directory.glob("[!.]*.*"),
    ]
    return path.exists() and all(path.stat().st_mtime >= other.stat().st_mtime for other in others)


# Settings and state files


def _declare_joins(paths: WorkspacePaths) -> None:
    """Keep the joined columns as they were: only declared tables, and only their means."""
    with suppress(OofkitError):
        settings = read_settings(paths)
        if settings.join or find_competition_files(paths, settings).unused_names:
            joins = [join.to_toml() | {"aggregates": "mean"} for join in settings.join]
            _declare_settings(StoredContext.read(paths), {"join": joins})


def _declare_row_numbers(paths: WorkspacePaths) -> None:
    """Keep the row numbers of a workspace that was scored without an id, if the id confirms them.

    Format 1 did not find an id that has another name in the sample.
    """
    with suppress(OofkitError):
        is_scored = "format" in read_json(paths.inferred_settings_file, {})
        if not is_scored or read_settings(paths, include_inferred=True).id_columns:
            return
        settings = read_settings(paths)
        rows = RequestedRows(find_competition_files(paths, settings), settings)
        if len(rows.test_id_names) == len(rows.sample_id_names) == 1:
            ids = rows.sample[rows.sample_id_names[0]].combine_chunks()
            indices = match_ids(ids, rows.test[rows.test_id_names[0]].combine_chunks())
            if is_consecutive(ids) and indices.tolist() == list(range(len(rows.test))):
                _declare_settings(StoredContext.read(paths), {"id": ""})


def _load_scored_rows(
    paths: WorkspacePaths, load_store: Callable[[], PredictionStore]
) -> PredictionStore:
    """Return the store, with the target of unchanged data read as it was scored.

    An older release chose a target or a positive class where the present one stops to ask, and
    read a list of labels as one class. Its choices are then declared.
    """
    with suppress(OofkitError):
        store = load_store()
        if store.context["rows"] == StoredContext.read(paths).context.get("rows"):
            return store
    stored = StoredContext.read(paths)
    if stored.matches_data():
        inferred = read_json(paths.inferred_settings_file, {})
        values = {"target": inferred.get("target")}
        if inferred.get("task") == "multiclass":
            values["task"] = "multiclass"
        elif inferred.get("task") == "binary" and inferred.get("positive_class", True):
            values["positive_class"] = (inferred.get("classes") or [None])[-1]
        declared = read_declared_settings(paths)
        _declare_settings(stored, {k: v for k, v in values.items() if v and k not in declared})
    return load_store()


def _declare_settings(stored: StoredContext, values: dict[str, Any]) -> None:
    """Write settings that keep the older reading, so that they do not count as an edit."""
    if stored.matches_data():
        # If this is killed, the signature matches before the write, and the digest after it.
        stored.data_digest = compute_data_digest(stored.paths, **values)
        stored.write()
    write_settings(stored.paths, values)


def _convert_state_files(store: PredictionStore) -> None:
    paths = store.paths
    for old_name, name in _RENAMED_STATE_FILES.items():
        if paths.get_state_file(old_name).exists() and not paths.get_state_file(name).exists():
            paths.get_state_file(old_name).rename(paths.get_state_file(name))
    keys = {(record.name, record.score): record.key for record in store.iterate_records()}

    def convert_provenance(values: dict[str, Any]) -> dict[str, Any]:
        values = _rename_fields(values, _SUBMISSION_FIELDS)
        # Format 1 identified the record by its score.
        return {"key": keys.get((values["name"], values["cv_score"]), "")} | values

    for path in paths.provenance_directory.glob("*.json"):
        _rewrite_json(path, convert_provenance)
    for path in paths.submissions_directory.glob("*.json"):
        _rewrite_json(path, _convert_submission)
    _rewrite_json(
        paths.sources_file,
        lambda entries: {key: _rename_fields(entries[key], _SOURCE_FIELDS) for key in entries},
    )
    for name in _OBSOLETE_PATHS:
        (paths.root / name).unlink(missing_ok=True)


def _convert_submission(values: dict[str, Any]) -> dict[str, Any]:
    if "mark" not in values:  # It is converted, or the user's own file.
        return values
    status = "unconfirmed" if values["status"] == "unsure" else values["status"]
    return _rename_fields(values, _SUBMISSION_FIELDS) | {"status": status}


def _rewrite_json(path: Path, convert: Callable[[Any], Any]) -> None:
    """Replace the value in `path`. A malformed one stays, for its reader to report."""
    value = converted = read_json(path)
    with suppress(AttributeError, LookupError, TypeError):
        converted = convert(value)
    if converted != value:
        write_json(path, converted)


def _rename_fields(values: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {names.get(name, name): value for name, value in values.items()}
