"""Check external prediction sets and add them to the store."""

import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Self

import numpy as np
import scipy
from threadpoolctl import threadpool_limits

from oofkit.arrays import Array, subsample_mask, subsample_rows
from oofkit.competition import Competition
from oofkit.errors import OofkitError
from oofkit.evaluation import Evaluator
from oofkit.hashing import compute_digest, digest_bytes
from oofkit.progress import Progress
from oofkit.store.external_files import PredictionFiles, find_prediction_files, read_prediction_sets
from oofkit.store.records import CacheKey, PredictionRecord, Predictions, RecordKind
from oofkit.store.store import CorruptRecordError, PredictionStore

MAX_SAMPLE_ROWS = 5000  # The sampling noise of a drift is then 0.03, far below its limit.
MAX_CHECKED_ROWS = 200_000  # The standard error of a correlation is then about 0.002.
VARIANCE_EPSILON = 1e-300  # Gives constant predictions a correlation of 0, and changes no other.
MIN_Z_SCORE = 3  # Shuffled rows pass once in 740 sets, and a team adds hundreds.
# In standard deviations. It covers a copy that was saved as float32, or with four decimals.
DUPLICATE_TOLERANCE = 1e-3
# Comparing this many values first keeps hundreds of sets from being compared in full, pair by pair.
DUPLICATE_PREFIX_LENGTH = 32
MAX_PREFIX_DEVIATIONS = 10  # No rounding error lies this far beyond its standard deviation.
# Valid test predictions differ too, since a mean over the folds is narrower than one fold's output.
MAX_EXCESS_DRIFT = 0.2
DRIFT_CRITICAL_VALUE = 1.5  # That of the Kolmogorov-Smirnov test at a level of 2%.
# A valid model gains up to 30% over the others. A model that has memorized labels also understates
# them, so less gain is plausible as the slope grows.
LEAKAGE_COEFFICIENTS = (1.05, 1.2)
LEAKAGE_ERROR_RATIOS = (0.7, 0.92)
# A tuned model reaches about this fraction of the untuned baseline's error.
BASELINE_ERROR_FACTOR = 0.95

NAME_CONFLICT_SUFFIX = "-outside"
MIN_THREADED_ROWS = 50_000  # With fewer, the time goes to Python code, which threads cannot share.
MAX_THREADS = 8  # Bounds the memory, since two prediction sets wait for each thread.


type _NamedSet = tuple[str, Predictions | None, str]
"""A name, the arrays or None if the files were refused, and a note."""
type _StagedSet = tuple[ImportResult, SetSummary | None]
"""The summary is None for a prediction set that needs no comparison with others."""


@dataclass(frozen=True)
class LabelRegression:
    """The least-squares line of the labels on predictions, averaged over targets.

    Attributes
    ----------
    error : float
        The fraction of the labels' variance that remains. It shows a leak under any metric.
    slope : float
        About 1 for calibrated predictions. In-sample predictions have more.
    z_score : float
        The correlation in standard errors from 0.
    row_count : int
        The number of rows of the smallest target.
    """

    error: float
    slope: float
    z_score: float
    row_count: int

    @property
    def min_valid_error_ratio(self) -> float:
        """The least plausible ratio of `error` to a valid model's, allowing for sampling noise."""
        ratio = float(np.interp(self.slope, LEAKAGE_COEFFICIENTS, LEAKAGE_ERROR_RATIOS))
        return ratio * math.exp(-1 / math.sqrt(self.row_count))

    @classmethod
    def fit(cls, pairs: Iterable[tuple[Array, Array]]) -> Self:
        """Fit each target's pair of predictions and labels, which have equal shapes."""
        statistics = []
        for predictions, y_true in pairs:
            centered = predictions - predictions.mean(axis=0, dtype=np.float64)
            centered_labels = y_true - y_true.mean(axis=0)
            covariance = float(np.vdot(centered, centered_labels))
            variance = float(np.vdot(centered, centered))
            scale = math.sqrt(variance * np.vdot(centered_labels, centered_labels))
            correlation = covariance / max(scale, VARIANCE_EPSILON)
            slope = covariance / max(variance, VARIANCE_EPSILON)
            error = 1 - max(correlation, 0) ** 2
            statistics.append((error, slope, correlation * math.sqrt(len(y_true)), len(y_true)))
        errors, coefficients, z_scores, row_counts = zip(*statistics, strict=True)
        z_score = sum(z_scores) / math.sqrt(len(z_scores))
        return cls(float(np.mean(errors)), float(np.mean(coefficients)), z_score, min(row_counts))


@dataclass(frozen=True)
class SetSummary:
    """What the checks compare between prediction sets: OOF samples, fit and test drift."""

    sketch: Array
    regression: LabelRegression
    drift: float

    @classmethod
    def compute(
        cls, predictions: Predictions, evaluator: Evaluator, *, is_rescaled: bool = False
    ) -> Self:
        """Summarize a prediction set. `is_rescaled` means that only its order is its own."""
        sample = predictions.oof[subsample_mask(predictions.covered, MAX_SAMPLE_ROWS)]
        drift = _compute_drift(sample, predictions.test)
        pairs = []
        for target_index, target in enumerate(evaluator.scoring_targets):
            rows = subsample_rows(len(target.y_true), MAX_CHECKED_ROWS)
            oof = evaluator.select_oof(predictions.oof, target_index)[rows]
            y_true = target.y_true[rows]
            pairs.append(
                (oof, y_true if oof.ndim == 1 else y_true[:, None] == np.arange(oof.shape[1]))
            )
        regression = LabelRegression.fit(pairs)
        if is_rescaled:
            # Rescaling spreads out memorized labels, which only a monotone fit still reveals.
            error = float(np.mean([_estimate_monotone_error(*pair) for pair in pairs]))
            regression = replace(regression, error=error, slope=1)
        return cls(sample.astype(np.float32).ravel(), regression, drift)


def check_scale(predictions: Predictions, evaluator: Evaluator) -> str:
    """Detect logits, ranks, logarithms and other values that are not in the target's units."""
    for target_index, target in enumerate(evaluator.targets):
        rows = subsample_mask(evaluator.get_scored_mask(target_index), MAX_CHECKED_ROWS)
        oof = predictions.oof[:, target.output_columns][rows]
        y_true = evaluator.y[rows, target_index]
        if problem := target.check_scale(oof, predictions.test[:, target.output_columns], y_true):
            return f"on another scale: {problem}"
    return ""


def rescale_predictions(predictions: Predictions, evaluator: Evaluator) -> Predictions:
    """Return the same order as probabilities or in the target's units.

    OOF and test rows share one increasing function, which reads only the labels' mean and spread.
    """
    covered = predictions.covered
    values = np.concatenate([predictions.oof[covered], predictions.test], dtype=np.float64)
    for target, scoring_target in zip(evaluator.targets, evaluator.scoring_targets, strict=True):
        block = values[:, target.output_columns]
        ranks = scipy.stats.rankdata(block).reshape(block.shape)
        scores = scipy.special.ndtri((ranks - 0.5) / ranks.size)
        block[:] = target.from_normal_scores(scores, scoring_target.y_true)
    oof = np.full(predictions.oof.shape, np.nan)
    oof[covered], test = np.split(values, [covered.sum()])
    return Predictions(oof, test, covered).to_storage_precision()


def check_signal(summary: SetSummary) -> str:
    """Detect predictions that are not positively correlated with the labels."""
    if summary.regression.z_score < -MIN_Z_SCORE:
        return "worse than chance: it may predict the other class"
    if summary.regression.z_score < MIN_Z_SCORE:
        return "at chance: its rows may be in another order"
    return ""


def check_duplicate(summary: SetSummary, others: Mapping[str, SetSummary]) -> str:
    """Detect predictions that equal those of one of `others`."""
    tolerance = DUPLICATE_TOLERANCE * summary.sketch.std()
    prefix = summary.sketch[:DUPLICATE_PREFIX_LENGTH]
    prefixes = np.reshape([o.sketch[: len(prefix)] for o in others.values()], (-1, len(prefix)))
    for name in compress(
        others, np.abs(prefixes - prefix).max(axis=1) <= MAX_PREFIX_DEVIATIONS * tolerance
    ):
        if (summary.sketch - others[name].sketch).std() <= tolerance:
            return f"a duplicate of {name}"
    return ""


def check_drift(summary: SetSummary, others: Iterable[SetSummary]) -> str:
    """Detect drift beyond that of `others`, which all drift where test differs from train."""
    typical_drift = max(float(np.median([other.drift for other in others] or [0])), 0)
    if summary.drift > typical_drift + MAX_EXCESS_DRIFT:
        return "its test predictions are distributed unlike its OOF ones"
    return ""


def check_leakage(
    regressions: Mapping[str, LabelRegression],
    accepted_errors: list[float],
    estimate_baseline_error: Callable[[], float],
) -> dict[str, str]:
    """Return a reason for each name that gains too much over the eligible records to be OOF."""
    errors = {
        name: regression.error / regression.min_valid_error_ratio
        for name, regression in regressions.items()
    }
    reference_error = min(accepted_errors, default=1)
    if any(error < reference_error for error in errors.values()):
        # The eligible records may be weak.
        reference_error = min(reference_error, BASELINE_ERROR_FACTOR * estimate_baseline_error())
    reason = "too good to be out of fold: its model probably saw these rows (--trust accepts it)"
    return {name: reason for name, error in errors.items() if error < reference_error}


def _estimate_monotone_error(predictions: Array, y_true: Array) -> float:
    """Return the fraction of the labels' variance that no increasing function explains."""
    _, codes, counts = np.unique(predictions.ravel(), return_inverse=True, return_counts=True)
    labels = y_true.ravel()
    fit = scipy.optimize.isotonic_regression(np.bincount(codes, labels) / counts, weights=counts)
    # Mallows' correction of an in-sample error: each step of the function is a fitted parameter.
    optimism = 1 + 2 * len(fit.weights) / len(labels)
    return float(optimism * np.var(labels - fit.x[codes]) / np.var(labels))


def _compute_drift(oof_sample: Array, test_values: Array) -> float:
    """Return the largest Kolmogorov-Smirnov distance of OOF from test, less its sampling noise."""
    test_sample = test_values[subsample_rows(len(test_values), MAX_SAMPLE_ROWS)]
    distances = []
    for oof, test in zip(np.sort(oof_sample.T), np.sort(test_sample.T), strict=True):
        # Test predictions are means over folds, which breaks ties, so close values count as equal.
        tolerance = 0.1 * oof.std()
        points = np.r_[oof, test]
        for first, second in ((oof, test), (test, oof)):
            first_cdf = first.searchsorted(points - tolerance) / len(first)
            second_cdf = second.searchsorted(points + tolerance, "right") / len(second)
            distances.append((first_cdf - second_cdf).max())
    noise = DRIFT_CRITICAL_VALUE * math.sqrt(1 / len(oof_sample) + 1 / len(test_sample))
    return float(max(distances)) - noise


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
    *,
    trust: bool,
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
    all_files = find_prediction_files(paths)
    if not all_files:
        raise OofkitError("There is no .npy, CSV or Parquet file to add.")
    stage_set = partial(_stage_set, evaluator=competition.evaluator, store=store, trust=trust)
    named_sets = _read_named_sets(all_files, competition, store, reserved_names)
    is_large = len(competition.train_ids) > MIN_THREADED_ROWS
    # The extra thread computes while another waits for the disk.
    thread_count = min((os.process_cpu_count() or 1) + 1, MAX_THREADS) if is_large else 1
    with ThreadPoolExecutor(thread_count) as executor, threadpool_limits(1, "blas"):
        # The checks compare the new prediction sets, so all are staged before any is published.
        staged_sets = list(executor.map(stage_set, named_sets, buffersize=2 * thread_count))
        reasons = _compare_sets(staged_sets, competition.evaluator, store, estimate_baseline_error)

        def publish_set(result: ImportResult) -> ImportResult:
            if record := result.record:
                reason = record.exclusion_reason or reasons.get(record.name, "")
                record = store.publish(replace(record, exclusion_reason=reason))
            return replace(result, record=record)

        results = sorted((result for result, _ in staged_sets), key=lambda r: r.record is None)
        return list(executor.map(publish_set, results))


def _read_named_sets(
    all_files: list[PredictionFiles],
    competition: Competition,
    store: PredictionStore,
    reserved_names: Collection[str],
) -> Iterator[_NamedSet]:
    """Yield each prediction set under a name that is free, or exactly that of an external one."""
    # Names are compared case-folded, as Windows and macOS compare paths.
    stored_names = {name.casefold(): name for name in store.list_names()}
    used_names = {name.casefold() for name in reserved_names} | {
        record.name.casefold()
        for record in store.iterate_records()
        if record.kind != RecordKind.EXTERNAL
    }
    with Progress() as progress:
        for index, files in enumerate(all_files):
            progress.update(f"reading {files.name}", index, len(all_files))
            try:
                for name, predictions, note in read_prediction_sets(files, competition):
                    while (key := name.casefold()) in used_names or (
                        stored_names.get(key, name) != name
                    ):
                        name += NAME_CONFLICT_SUFFIX
                    used_names.add(key)
                    yield name, predictions, note
            except OofkitError as error:
                yield files.name, None, str(error).rstrip(".")


def _stage_set(
    named_set: _NamedSet, *, evaluator: Evaluator, store: PredictionStore, trust: bool
) -> _StagedSet:
    """Score, check and write one prediction set, without publishing it."""
    name, predictions, note = named_set
    if predictions is None:
        return ImportResult(name, None, note), None
    try:
        predictions = _convert_predictions(predictions, evaluator)
        reason = check_scale(predictions, evaluator)
        if is_rescaled := bool(reason) and evaluator.metric.ignores_scale:
            predictions = rescale_predictions(predictions, evaluator)
            note = "; ".join(filter(None, [note, "rescaled for ensembles, in the same order"]))
        reason = "" if trust or is_rescaled else reason
        summary = None
        if not (trust or reason):
            summary = SetSummary.compute(predictions, evaluator, is_rescaled=is_rescaled)
            reason = check_signal(summary)
        arrays = map(np.ascontiguousarray, (predictions.oof, predictions.test))
        components = {"arrays": compute_digest(*map(digest_bytes, arrays))}
        record = PredictionRecord(
            name=name,
            key=CacheKey(store.context, components).digest,
            kind=RecordKind.EXTERNAL,
            cv_score=evaluator.score(predictions.oof),
            context=store.context,
            key_components=components,
            method=RecordKind.EXTERNAL.value,
            exclusion_reason=reason,
            verified_folds=False,
        )
        record = store.write_predictions(record, predictions)
    except OofkitError as error:
        return ImportResult(name, None, str(error).rstrip(".")), None
    return ImportResult(name, record, note), None if reason else summary


def _convert_predictions(predictions: Predictions, evaluator: Evaluator) -> Predictions:
    """Return the stored form of finite predictions."""
    oof, test = predictions.oof, predictions.test
    for part, is_invalid in (
        ("OOF", ~np.isfinite(oof) & evaluator.oof_mask[:, None]),
        ("test", ~np.isfinite(test)),
    ):
        if count := np.count_nonzero(is_invalid):
            raise OofkitError(f"its {part} predictions have {count:,} missing or infinite values")
    convert = evaluator.from_label_units
    return Predictions(convert(oof), convert(test), predictions.covered).to_storage_precision()


def _compare_sets(
    staged_sets: list[_StagedSet],
    evaluator: Evaluator,
    store: PredictionStore,
    estimate_baseline_error: Callable[[], float],
) -> dict[str, str]:
    """Return the exclusion reasons that depend on the other prediction sets, by name."""
    new_summaries = {result.name: summary for result, summary in staged_sets if summary}
    replaced_names = {result.name for result, _ in staged_sets if result.record}
    summaries = {}
    for record in store.get_eligible_records() if new_summaries else ():
        if record.name not in replaced_names:
            with suppress(CorruptRecordError):
                summaries[record.name] = SetSummary.compute(store.load(record), evaluator)
    accepted_errors = [summary.regression.error for summary in summaries.values()]
    reasons = {}
    regressions = {}
    for name, summary in new_summaries.items():
        reasons[name] = check_duplicate(summary, summaries)
        if not reasons[name]:
            summaries[name] = summary
            regressions[name] = summary.regression
    for name in regressions:
        others = (summary for other, summary in summaries.items() if other != name)
        reasons[name] = check_drift(summaries[name], others)
    return reasons | check_leakage(regressions, accepted_errors, estimate_baseline_error)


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
                    key=CacheKey(store.context, record.key_components).digest,
                    context=store.context,
                    cv_score=evaluator.score(predictions.oof),
                )
                store.save(rescored_record, predictions)
