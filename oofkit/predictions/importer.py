"""Check external prediction sets and add them to the store."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from oofkit.competition import Competition
from oofkit.errors import OofkitError
from oofkit.evaluation import Evaluator
from oofkit.hashing import compute_digest, digest_bytes
from oofkit.predictions import external_checks
from oofkit.predictions.external_checks import SetSummary
from oofkit.predictions.external_files import read_file_pair
from oofkit.predictions.file_pairing import PredictionFilePair, find_file_pairs
from oofkit.predictions.ordinal_scale import convert_ordinal_scale
from oofkit.predictions.records import PredictionRecord, Predictions, RecordKind
from oofkit.predictions.store import CorruptRecordError, PredictionStore
from oofkit.progress import Progress

NAME_CONFLICT_SUFFIX = "-outside"
MIN_THREADED_ROWS = 50_000
MAX_THREADS = 8

type _NamedSet = tuple[str, Predictions | None, str]
"""A name, the arrays or None if the files were refused, and a note."""
type _StagedSet = tuple[ImportResult, SetSummary | None]
"""The summary is None for a prediction set that needs no comparison with others."""


@dataclass(frozen=True, repr=False)
class ImportResult:
    """The outcome for one external prediction set.

    Attributes
    ----------
    name : str
        Its name on the leaderboard.
    record : PredictionRecord or None
        None if it was refused.
    note : str
        Why it was refused, or which rows and columns were ignored.
    """

    name: str
    record: PredictionRecord | None
    note: str = ""

    def __repr__(self) -> str:
        if self.record is None:
            return f"{self.name}: refused: {self.note}."
        exclusion = self.record.exclusion_reason and f"excluded: {self.record.exclusion_reason}"
        parts = (f"{self.name}: {self.record.cv_score}", self.note, exclusion)
        return "; ".join(filter(None, parts)) + "."


def import_predictions(
    competition: Competition,
    store: PredictionStore,
    paths: Iterable[Path],
    reserved_names: Collection[str],
    trust: bool,  # noqa: FBT001
    estimate_baseline_error: Callable[[], float],
) -> list[ImportResult]:
    """Add the external prediction sets in `paths` to the store.

    Parameters
    ----------
    competition : Competition
        Provides the row order and the labels.
    store : PredictionStore
        Receives the records.
    paths : iterable of Path
        Files, or directories of files.
    reserved_names : collection of str
        Names that belong to ensembles.
    trust : bool
        Exclude no prediction set, whatever the checks find.
    estimate_baseline_error : callable
        Trains a baseline for the leakage check.

    Returns
    -------
    list of ImportResult
        The stored prediction sets, and then the refused ones.
    """
    pairs = find_file_pairs(paths)
    if not pairs:
        raise OofkitError("There is no .npy, CSV or Parquet file to add.")
    summaries = {} if trust else _summarize_eligible_records(competition, store)
    named_sets = _read_named_sets(pairs, competition, _NameAllocator(store, reserved_names))
    stage_set = partial(_stage_set, competition=competition, store=store, trust=trust)
    is_large = len(competition.train_ids) > MIN_THREADED_ROWS
    # The extra thread computes while another waits for the disk.
    thread_count = min((os.process_cpu_count() or 1) + 1, MAX_THREADS) if is_large else 1
    with ThreadPoolExecutor(thread_count) as executor, threadpool_limits(1, "blas"):
        # The checks compare the new prediction sets, so all are staged before any is published.
        staged_sets = list(executor.map(stage_set, named_sets, buffersize=2 * thread_count))
        reasons = _compare_sets(staged_sets, summaries, estimate_baseline_error)
        results = sorted((result for result, _ in staged_sets), key=lambda r: r.record is None)
        return list(executor.map(partial(_publish_set, store=store, reasons=reasons), results))


class _NameAllocator:
    """Gives unused names. They are compared case-folded, as Windows and macOS compare paths."""

    def __init__(self, store: PredictionStore, reserved_names: Collection[str]) -> None:
        self._used_names = {name.casefold() for name in reserved_names}
        self._external_names = {}
        for name in store.list_names():
            if all(version.kind == RecordKind.EXTERNAL for version in store.list_versions(name)):
                self._external_names[name.casefold()] = name
            else:
                self._used_names.add(name.casefold())

    def allocate_name(self, name: str) -> str:
        """Return `name`, extended unless it is free or exactly that of an external record."""
        while (
            name.casefold() in self._used_names
            or self._external_names.get(name.casefold(), name) != name
        ):
            name += NAME_CONFLICT_SUFFIX
        self._used_names.add(name.casefold())
        return name


def _summarize_eligible_records(
    competition: Competition, store: PredictionStore
) -> dict[str, SetSummary]:
    summaries = {}
    for record in store.get_eligible_records():
        with suppress(CorruptRecordError):
            summaries[record.name] = SetSummary.compute(store.load(record), competition.evaluator)
    return summaries


def _read_named_sets(
    pairs: list[PredictionFilePair], competition: Competition, allocator: _NameAllocator
) -> Iterator[_NamedSet]:
    with Progress() as progress:
        for index, pair in enumerate(pairs):
            progress.update(f"reading {pair.name}", index, len(pairs))
            try:
                for name, predictions, note in read_file_pair(pair, competition):
                    yield allocator.allocate_name(name), predictions, note
            except OofkitError as error:
                yield pair.name, None, str(error).rstrip(".")


def _stage_set(
    named_set: _NamedSet, *, competition: Competition, store: PredictionStore, trust: bool
) -> _StagedSet:
    """Score, check and write one prediction set, without publishing it."""
    name, predictions, note = named_set
    if predictions is None:
        return ImportResult(name, None, note), None
    evaluator = competition.evaluator
    try:
        predictions = _convert_predictions(predictions, evaluator)
        reason = external_checks.check_scale(predictions, evaluator)
        rescaled = external_checks.rescale_predictions(predictions, evaluator) if reason else None
        if rescaled:
            predictions = rescaled
            note = "; ".join(filter(None, [note, "rescaled for ensembles, in the same order"]))
        arrays = map(np.ascontiguousarray, (predictions.oof, predictions.test))
        content_digest = compute_digest(*map(digest_bytes, arrays))
        reason = "" if trust or rescaled else reason
        summary = None
        if not (trust or reason):
            summary = SetSummary.compute(predictions, evaluator, is_rescaled=bool(rescaled))
        reason = external_checks.check_signal(summary) if summary else reason
        record = PredictionRecord(
            name=name,
            key=compute_digest(store.context, content_digest),
            kind=RecordKind.EXTERNAL,
            cv_score=evaluator.score(predictions.oof),
            context=store.context,
            key_components={"arrays": content_digest},
            method=RecordKind.EXTERNAL.value,
            exclusion_reason=reason,
            verified_folds=False,
        )
        record = store.write_predictions(record, predictions)
    except OofkitError as error:
        return ImportResult(name, None, str(error).rstrip(".")), None
    return ImportResult(name, record, note), None if reason else summary


def _publish_set(
    result: ImportResult, *, store: PredictionStore, reasons: dict[str, str]
) -> ImportResult:
    if result.record is None:
        return result
    reason = result.record.exclusion_reason or reasons.get(result.name, "")
    return replace(result, record=store.publish(replace(result.record, exclusion_reason=reason)))


def _convert_predictions(predictions: Predictions, evaluator: Evaluator) -> Predictions:
    """Return the stored form of finite predictions."""
    invalid_masks = {
        "OOF": ~np.isfinite(predictions.oof) & evaluator.oof_mask[:, None],
        "test": ~np.isfinite(predictions.test),
    }
    for part, mask in invalid_masks.items():
        if mask.any():
            raise OofkitError(
                f"its {part} predictions have {mask.sum():,} missing or infinite values"
            )
    oof, test = (
        convert_ordinal_scale(values, evaluator.targets, to_labels=False)
        for values in (predictions.oof, predictions.test)
    )
    return Predictions(oof, test, predictions.covered).to_storage_precision()


def _compare_sets(
    staged_sets: list[_StagedSet],
    stored_summaries: dict[str, SetSummary],
    estimate_baseline_error: Callable[[], float],
) -> dict[str, str]:
    """Return the exclusion reasons that depend on the other prediction sets, by name."""
    replaced_names = {result.name for result, _ in staged_sets if result.record}
    summaries = {name: s for name, s in stored_summaries.items() if name not in replaced_names}
    accepted_errors = [summary.regression.error for summary in summaries.values()]
    reasons = {}
    regressions = {}
    for result, summary in staged_sets:
        if summary:
            reasons[result.name] = external_checks.check_duplicate(summary, summaries)
            if not reasons[result.name]:
                summaries[result.name] = summary
                regressions[result.name] = summary.regression
    for name in regressions:
        others = (summary for other, summary in summaries.items() if other != name)
        reasons[name] = external_checks.check_drift(summaries[name], others)
    return reasons | external_checks.check_leakage(
        regressions, accepted_errors, estimate_baseline_error
    )


def rescore_external_predictions(competition: Competition, store: PredictionStore) -> None:
    """Score external records in the store's context. They need only the same rows."""
    evaluator = competition.evaluator
    for name in store.list_names():
        record = next(store.iterate_versions(name), None)
        if (
            record is None
            or record.kind != RecordKind.EXTERNAL
            or record.context == store.context
            or record.context["rows"] != store.context["rows"]
        ):
            continue
        # The record may be corrupt, its score undefined, or the workspace read-only.
        with suppress(OofkitError, OSError):
            predictions = replace(store.load(record), covered=evaluator.oof_mask)
            if np.isfinite(predictions.oof[evaluator.oof_mask]).all():
                rescored_record = replace(
                    record,
                    key=compute_digest(store.context, record.key_components["arrays"]),
                    context=store.context,
                    cv_score=evaluator.score(predictions.oof),
                )
                store.save(rescored_record, predictions)
