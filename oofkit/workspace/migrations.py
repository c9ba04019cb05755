"""Keep stored records current across an upgrade of oofkit or Python.

An upgrade can change the digest of unchanged data, features or a metric. The new digest then
becomes an alias of the stored one, so records keep their keys and their files. Every step is one
atomic write that can be repeated, and a read-only workspace repeats them in memory.
"""

import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

import numpy as np

from oofkit.errors import OofkitError, format_list
from oofkit.evaluation.score import SCORE_VERSION
from oofkit.file_io import ignore_read_only, read_json, write_bytes, write_json
from oofkit.paths import WorkspacePaths
from oofkit.store.records import RECORD_FORMAT, PredictionRecord, RecordKind
from oofkit.store.store import CorruptRecordError, PredictionStore
from oofkit.workspace import format_1
from oofkit.workspace.format_1 import LegacyState
from oofkit.workspace.stored_context import RecipeDigests, StoredContext, compute_reader_digest

if TYPE_CHECKING:
    from oofkit.competition import Competition

logger = logging.getLogger("oofkit")

AVERAGED_REPEATS_REASON = "its repeats were averaged, which leaks labels into a stack; train again"
MAX_RESCORED_RECORDS = 5
SCORE_TOLERANCE = 1e-9
_FORMAT_1_PATTERN = re.compile(rb"(workspace_format\W*=\s*)1\b")

type _Aliases = dict[str, str]


def migrate_workspace(paths: WorkspacePaths) -> None:
    """Upgrade a format-1 workspace to format 2. Call it before any other write."""
    version = format_1.read_raw_settings(paths).get("workspace_format")
    if isinstance(version, int) and version > RECORD_FORMAT:
        raise OofkitError(
            f"{paths.root} has workspace_format = {version}, and this oofkit reads up to "
            f"{RECORD_FORMAT}. Upgrade oofkit; nothing was changed."
        )
    if version != 1:
        return
    with ignore_read_only():
        if state := _read_legacy_state(paths):
            write_json(paths.legacy_state_file, asdict(state))
            _add_input_files(paths)
        settings = paths.settings_file.read_bytes()
        write_bytes(paths.settings_file, _FORMAT_1_PATTERN.sub(rb"\g<1>2", settings))


def find_last_context(paths: WorkspacePaths) -> tuple[dict[str, str], str] | None:
    """Return the context and recipe key of the newest records, or None if adoption decides."""
    return None if _read_legacy_state(paths) else format_1.find_newest_keys(paths)


def adopt_legacy_records(
    competition: Competition, store: PredictionStore, *, can_score: bool = True
) -> None:
    """Replace the keys of `store` with the stored keys of the same data, metric and features.

    Parameters
    ----------
    competition : Competition
        The loaded competition.
    store : PredictionStore
        Its `context` and `recipe_key` are modified.
    can_score : bool, default=True
        False if recipe.py has not run. The metric is then not called, and nothing is written.
    """
    paths = store.paths
    stored_aliases = read_json(paths.aliases_file, {})
    aliases = dict(stored_aliases)
    state = _read_legacy_state(paths)
    # Once recipe.py has run, a stored key is adopted only once: a later change is a real one.
    adopted_keys = set(aliases.values()) if can_score else set()

    def resolve_key(key: str, stored_key: str | None) -> str:
        return aliases.setdefault(key, stored_key) if stored_key else aliases.get(key, key)

    context = store.context = dict(store.context)
    data_key = context["data"]
    context["data"] = resolve_key(data_key, _find_data_key(store, state, aliases))
    if context["data"] != data_key:
        store.artifact_suffix = f"-{data_key}"
    digests = RecipeDigests.compute(paths)
    if state and state.features_digest == digests.features and state.recipe_key not in adopted_keys:
        stored_recipe_key = state.recipe_key
    else:
        stored_recipe_key = _find_recipe_key(store, digests.features, aliases)
    store.recipe_key = resolve_key(store.recipe_key, stored_recipe_key)
    metric_key = context["metric"]
    if metric_key not in aliases and metric_key != competition.evaluator.metric.name:
        stored_key = _find_rescored_metric_key(competition, store) if can_score else None
        is_same_source = state and digests.metric and state.metric_digest == digests.metric
        if state and is_same_source and state.context["metric"] not in adopted_keys:
            stored_key = stored_key or state.context["metric"]
        resolve_key(metric_key, stored_key)
    context["metric"] = aliases.get(metric_key, metric_key)
    if can_score and aliases != stored_aliases:
        with ignore_read_only():
            write_json(paths.aliases_file, aliases)


def rescore_records(competition: Competition, store: PredictionStore) -> None:
    """Correct the scores that an earlier release pooled over folds or averaged over repeats."""
    evaluator = competition.evaluator
    records = [
        record
        for record in _iterate_records(store)
        if record.cv_score.version < SCORE_VERSION and record.context == store.context
    ]
    has_repeats = evaluator.cv_plan.repeat_count > 1
    if not records or not (has_repeats or any(evaluator.averages_folds)):
        return
    changes: dict[str, str] = {}
    for record in records:
        with suppress(CorruptRecordError), ignore_read_only():
            score = evaluator.score(store.load(record).scored_oof)
            rescored = replace(record, cv_score=score)
            if has_repeats and record.kind is not RecordKind.EXTERNAL:
                rescored = replace(rescored, exclusion_reason=AVERAGED_REPEATS_REASON)
            store.write_manifest(rescored)
            changes.setdefault(
                record.name, f"{record.name} ({record.score:.5g} to {score.value:.5g})"
            )
    logger.warning(
        "This release corrects how these folds are scored. Recomputed: %s.%s",
        format_list(changes.values()),
        " Train them again, since their repeats were stored only as a mean." * has_repeats,
    )


def _read_legacy_state(paths: WorkspacePaths) -> LegacyState | None:
    try:
        return LegacyState(**read_json(paths.legacy_state_file))
    except TypeError:
        version = format_1.read_raw_settings(paths).get("workspace_format")
        return LegacyState.capture(paths) if version == 1 else None


def _iterate_records(store: PredictionStore) -> Iterator[PredictionRecord]:
    for name in store.list_names():
        yield from store.iterate_versions(name)


def _add_input_files(paths: WorkspacePaths) -> None:
    """Rewrite the manifests that depend on a file, so that its next edit makes them stale."""
    store = PredictionStore(paths, {})
    for record in _iterate_records(store):
        if input_files := format_1.locate_input_files(record, paths):
            store.write_manifest(replace(record, input_files=input_files))


def _find_data_key(
    store: PredictionStore, state: LegacyState | None, aliases: _Aliases
) -> str | None:
    """Return an earlier release's data digest, if the files and settings are unchanged."""
    paths = store.paths
    data_key = store.context["data"]
    stored = StoredContext.read(paths)
    if state and state.context["data"] not in aliases.values():
        stored_key = state.context["data"]
        if stored_key == data_key:
            return stored_key
        is_unchanged = state.data_digest == format_1.compute_data_digest(paths)
    else:
        stored_key = stored.context.get("data", data_key)
        is_unchanged = (
            stored_key != aliases.get(data_key, data_key)
            and stored.reader_digest != compute_reader_digest()
            and stored.context["rows"] == store.context["rows"]
            and stored.matches_data(paths)
        )
    if not is_unchanged:
        return None
    logger.info(
        "This release reads some columns differently. Stored records keep their scores; "
        "train them again to apply the change."
    )
    return stored_key


def _find_recipe_key(store: PredictionStore, source_digest: str, aliases: _Aliases) -> str:
    """Return the key that the same source had under another Python, or ""."""
    previous_key = StoredContext.read(store.paths).recipe_keys.get(source_digest, "")
    # Within one Python, equal source with another key means that a value or a file has changed.
    known_keys = [previous_key, *(key for key in aliases if aliases[key] == previous_key)]
    prefix = store.recipe_key.partition(" ")[0]
    return "" if any(key.startswith(prefix) for key in known_keys) else previous_key


def _find_rescored_metric_key(competition: Competition, store: PredictionStore) -> str | None:
    """Return another key under which stored predictions have the present metric's scores."""
    metric = competition.evaluator.metric
    records_by_key: dict[str, list[PredictionRecord]] = {}
    for record in _iterate_records(store):
        key = record.context["metric"]
        if key == store.context["metric"]:
            return None
        if (
            record.context == store.context | {"metric": key}
            and record.cv_score.metric == metric.name
            and record.cv_score.greater_is_better == metric.greater_is_better
        ):
            records_by_key.setdefault(key, []).append(record)
    for key, records in records_by_key.items():
        if all(_has_same_score(r, competition, store) for r in records[:MAX_RESCORED_RECORDS]):
            return key
    return None


def _has_same_score(
    record: PredictionRecord, competition: Competition, store: PredictionStore
) -> bool:
    try:
        score = competition.evaluator.score(store.load(record).scored_oof)
    except OofkitError:
        return False
    values = [score.value, *score.folds]
    stored_values = [record.score, *record.cv_score.folds]
    return np.allclose(values, stored_values, rtol=SCORE_TOLERANCE, atol=0, equal_nan=True)
