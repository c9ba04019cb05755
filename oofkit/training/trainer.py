"""Train candidates on the competition's folds as cores become free, and store their records."""

import itertools
import json
import logging
import math
import sys
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from filelock import Timeout

from oofkit.competition import Competition, digest_values
from oofkit.errors import OofkitError, format_list
from oofkit.evaluation import CVSplit
from oofkit.execution import ComputeConfig, DaskBackend, LocalBackend, Scheduler, Task, TaskState
from oofkit.features import Features
from oofkit.features.serialization import try_serialize_pipeline
from oofkit.features.steps import is_transformer
from oofkit.models import Candidate, Model
from oofkit.progress import Progress
from oofkit.store import CacheKey, PredictionRecord, Predictions, PredictionStore, RecordKind
from oofkit.training.dataset import SHARED_PIPELINE_LABEL, build_featureless_dataset
from oofkit.training.reproduction import (
    MODULES_LABEL,
    ModelMetadata,
    describe_candidate,
    get_versions,
    list_libraries,
    list_test_labels,
    rebuild_candidate,
    select_effective_params,
)
from oofkit.training.tasks import FoldResult, TaskGraph, Tracked, fit_fold

logger = logging.getLogger("oofkit")

type FoldCallback = Callable[[str, FoldResult], object]
type Request = tuple[Candidate, Sequence[CVSplit] | None]
"""A candidate and the only splits to fit it on, which creates no record. None is every split."""

MAX_LISTED_CHANGES = 3  # They share a line with the score.
REFERENCE_REASON = "a reference, for comparison"
MAX_VERSIONS_WITH_MODELS = 2  # The present one, and the one that undoing the last edit restores.
# Every listing of the leaderboard reads the manifests, which must stay small.
MAX_STORED_IMPORTANCES = 25
MAX_STORED_FEATURE_NAMES = 1000


@dataclass(frozen=True)
class TrainingResult:
    """The outcome of training one candidate.

    Attributes
    ----------
    record : PredictionRecord or None
        None after a `failure`, or if only some splits were requested.
    cached : bool
        The record was already stored, so nothing was fitted.
    changes : list of str
        Why the previous record of this name could not be reused.
    fold_results : dict of str to FoldResult
        The result of each split, by its label.
    elapsed_seconds : float
        Wall-clock time during which at least one of its tasks ran.
    """

    candidate: Candidate
    record: PredictionRecord | None = None
    cached: bool = False
    changes: list[str] = field(default_factory=list)
    failure: str = ""
    fold_results: dict[str, FoldResult] = field(default_factory=dict)
    elapsed_seconds: float = 0.0


def log_result(result: TrainingResult) -> None:
    """Log the score and the wall-clock time of `result`, or its failure."""
    if result.failure:
        logger.warning("%s failed: %s.", result.candidate.name, result.failure)
    elif result.record:
        duration = "cached" if result.cached else f"{result.elapsed_seconds:.1f} s"
        notes = result.changes
        if result.record.candidate.get("is_truncated"):
            notes = ["stopped by its time limit", *notes]
        reasons = f" ({format_list(notes, MAX_LISTED_CHANGES)})" if notes else ""
        logger.info(
            "%-24s %-30s %s%s", result.record.name, result.record.cv_score, duration, reasons
        )


def raise_if_all_failed(results: Sequence[TrainingResult]) -> list[PredictionRecord]:
    """Return the records of `results`, or raise the first failure if there is no record."""
    records = [result.record for result in results if result.record]
    if results and not records:
        raise OofkitError(f"{results[0].candidate.name} failed: {results[0].failure}.")
    return records


class Trainer:
    """A context manager that turns candidates into scheduled tasks and stored records.

    Parameters
    ----------
    competition : Competition
        The data and its folds.
    store : PredictionStore
        Cache of records and fold checkpoints.
    features : Features
        The recipe's features, for candidates that have no feature steps.
    compute : ComputeConfig
        The device and the cluster.
    scheduler : Scheduler, optional
        Replaces the scheduler that `compute` describes.
    """

    def __init__(
        self,
        competition: Competition,
        store: PredictionStore,
        features: Features,
        compute: ComputeConfig,
        scheduler: Scheduler | None = None,
    ) -> None:
        self.competition = competition
        self.store = store
        self.features = features
        self.compute = compute
        self.scheduler = scheduler or Scheduler(
            DaskBackend(compute.cluster)
            if compute.cluster
            else LocalBackend(store.paths.scratch_directory)
        )
        self.task_graph = TaskGraph(competition, store.paths.root)
        self.workspace_trainer = self
        """Finds the base records. An ablation copies it, with another store and no features."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.scheduler.backend.close()

    def compute_key(self, candidate: Candidate) -> str:
        """Return the cache key of the record that `candidate` would produce."""
        return CandidateRun(self, candidate).key

    def matches_record(self, candidate: Candidate, record: PredictionRecord) -> bool:
        """Return whether `record` was trained from `candidate`, as it is now."""
        return self.compute_key(candidate) == record.cache_key.digest

    def uses_gpu(self, model_class: type[Model], *, is_time_limited: bool) -> bool:
        """Return whether a fit uses the GPU: if time-limited, only where that is faster."""
        row_count = len(self.competition.train_ids) if is_time_limited else sys.maxsize
        return self.compute.device == "cuda" and row_count >= model_class.resources.min_gpu_rows

    def train(self, candidates: Iterable[Candidate]) -> list[TrainingResult]:
        """Train `candidates`, logging each result if there are several.

        Parameters
        ----------
        candidates : iterable of Candidate
            An invalid or failing candidate does not affect the others. Different candidates
            that have their model's default name are numbered, and a repeated one trains once.

        Returns
        -------
        list of TrainingResult
            One result for each distinct candidate, in the given order.
        """
        candidates = self._assign_unique_names(list(candidates))
        results = {}
        for has_bases in (False, True):
            stage = [c for c in candidates if bool(c.base_names) == has_bases]
            # Keys are computed before any feature function runs, since one may mutate its globals.
            runs = [self._prepare_run(candidate, validates=True) for candidate in stage]
            with closing(self._iterate_results(iter(runs))) as iterator:
                for result in iterator:
                    results[result.candidate.name] = result
                    if len(candidates) > 1:
                        log_result(result)
        return [results[candidate.name] for candidate in candidates]

    def run(
        self,
        candidates: Iterable[Candidate | Request | None],
        *,
        deadline: Callable[[], float] = lambda: math.inf,
        on_fold: FoldCallback | None = None,
    ) -> Generator[TrainingResult]:
        """Yield results in order of completion, without validation or logging.

        Parameters
        ----------
        candidates : iterable of Candidate, Request or None
            Consumed only when a core is about to be idle, so a generator can use the results so
            far. None means that it has nothing to start yet.
        deadline : callable, optional
            Returns the time on the scheduler's clock at which running tasks are canceled.
        on_fold : callable, optional
            Receives the candidate's name and the `FoldResult` as each fold ends.
        """
        requests = ((item, None) if isinstance(item, Candidate) else item for item in candidates)
        items = (self._prepare_run(*request) if request else None for request in requests)
        return self._iterate_results(items, deadline, on_fold)

    def restore_artifacts(self, record: PredictionRecord) -> None:
        """Refit the model of `record` and save its pipelines. Its predictions do not change."""
        run = self._create_restoring_run(record)
        self.store.remove_artifacts(record.name, record.key)
        (result,) = self._iterate_results(iter([run]))
        if result.failure:
            raise OofkitError(f"Refitting {record.name} failed: {result.failure}.")

    def restore_metadata(self, record: PredictionRecord) -> None:
        """Save the metadata of `record` as training it now would, without a fit."""
        self._create_restoring_run(record).save_metadata()

    def _create_restoring_run(self, record: PredictionRecord) -> CandidateRun:
        if record.recipe_key not in ("", self.store.recipe_key):
            raise OofkitError(
                f"{record.name} cannot be refitted, because the features in recipe.py have changed "
                "since it was trained. Undo the edit, or train it again."
            )
        cv_plan = self.competition.cv_plan
        labels = list_test_labels(record, cv_plan)
        splits = [split for split in (*cv_plan, cv_plan.refit_split) if split.label in labels]
        return CandidateRun(
            self, rebuild_candidate(record, self.store.context, {}), splits, record.key
        )

    def _prepare_run(
        self,
        candidate: Candidate,
        splits: Sequence[CVSplit] | None = None,
        *,
        validates: bool = False,
    ) -> CandidateRun | TrainingResult:
        try:
            run = CandidateRun(self, candidate, splits)
            # Validation may import the model's library, which a cached run must not wait for.
            if validates and not self.store.find_record(candidate.name, run.key):
                self.store.validate_name(candidate.name)
                candidate.validate()
        except OofkitError as error:
            return TrainingResult(candidate, failure=str(error).rstrip("."))
        return run

    def _iterate_results(
        self,
        items: Iterator[CandidateRun | TrainingResult | None],
        get_deadline: Callable[[], float] = lambda: math.inf,
        on_fold: FoldCallback | None = None,
    ) -> Generator[TrainingResult]:
        """Yield results until `items` is exhausted or the deadline passes."""
        scheduler = self.scheduler
        runs: dict[CandidateRun, Generator[TrainingResult | None]] = {}
        closed_count = 0
        is_exhausted = False

        def advance_run(run: CandidateRun) -> Iterator[TrainingResult]:
            nonlocal closed_count
            if result := next(runs[run]):
                runs.pop(run).close()
                closed_count += len(run.tasks)
                yield result

        try:
            with Progress() as progress:
                while scheduler.clock() < get_deadline():
                    while not is_exhausted and scheduler.needs_tasks:
                        item = next(items, False)
                        is_exhausted = item is False
                        if isinstance(item, TrainingResult):
                            yield item
                        elif isinstance(item, CandidateRun):
                            runs[item] = item.train(on_fold)
                            yield from advance_run(item)
                        else:
                            break
                    scheduler.dispatch(get_deadline())
                    if is_exhausted and not runs:
                        return
                    names = (t.name for t in scheduler.active_tasks if t.state is TaskState.RUNNING)
                    ended = [not task.is_active for run in runs for task in run.tasks.values()]
                    counts = closed_count + sum(ended), closed_count + len(ended)
                    progress.update(", ".join(dict.fromkeys(names)), *counts)
                    scheduler.wait(get_deadline() - scheduler.clock())
                    for run in runs:
                        tasks = run.tasks.values() if run.failure else ()
                        scheduler.cancel(t for t in tasks if t.state is TaskState.PENDING)
                    # Queued tasks start first, so that the workers do not wait for the disk.
                    scheduler.dispatch(get_deadline())
                    for run in list(runs):
                        yield from advance_run(run)
        finally:
            for steps in runs.values():
                steps.close()
            scheduler.cancel(task for task in scheduler.active_tasks if task.is_shared)

    def _assign_unique_names(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Remove repeats, number default names that collide, and refuse other collisions.

        Names are compared case-folded, as a case-insensitive file system compares directories.
        """
        name_counts = Counter(candidate.name.casefold() for candidate in candidates)
        identities = set()
        unique_candidates: dict[str, Candidate] = {}
        for candidate in candidates:
            name = candidate.name
            try:
                key = self.compute_key(candidate) if name_counts[name.casefold()] > 1 else ""
            except OofkitError:
                key = repr(candidate)
            if (name, key) in identities:
                continue
            identities.add((name, key))
            if name.casefold() in unique_candidates:
                if name != candidate.method:
                    raise OofkitError(
                        f"Two different candidates are named {name!r}, ignoring case. "
                        "Give each a distinct name."
                    )
                used_names = name_counts.keys() | unique_candidates.keys()
                numbered_names = (f"{candidate.name}-{number}" for number in itertools.count(2))
                name = next(name for name in numbered_names if name.casefold() not in used_names)
                logger.info(
                    "Another candidate is named %s, so this one is %s.", candidate.name, name
                )
            unique_candidates[name.casefold()] = replace(candidate, name=name)
        return list(unique_candidates.values())


class CandidateRun:
    """One candidate, from its cache key through its tasks and fold checkpoints to its record.

    Parameters
    ----------
    trainer : Trainer
        Provides the data, the store and the workers.
    candidate : Candidate
        If it has no feature steps, the trainer's precede its encoders.
    requested_splits : sequence of CVSplit, optional
        Fit only these splits, and create no record.
    restored_key : str, optional
        The key of a record that lacks its pipelines. The run saves them, and nothing else.

    Attributes
    ----------
    test_weights : dict of str to float
        The weight of each split's model in the test predictions, by label.
    tasks : dict of str to Task
        The task of each split that had no checkpoint, by label.
    """

    def __init__(
        self,
        trainer: Trainer,
        candidate: Candidate,
        requested_splits: Sequence[CVSplit] | None = None,
        restored_key: str = "",
    ) -> None:
        self._trainer = trainer
        self._store = trainer.store
        self._requested_candidate = candidate
        self._requested_splits = requested_splits
        self._is_restoring = bool(restored_key)
        self._is_featureless = candidate.model_class.resources.runs_in_process
        self._inherits_features = not (candidate.feature_steps.steps or self._is_featureless)
        inherited = trainer.features if self._inherits_features else None
        self.candidate = replace(candidate, features=Features(inherited, candidate.features))
        self._base_records = list(map(self._get_base_record, candidate.base_names))
        competition = trainer.competition
        self._fingerprint = self.candidate.compute_fingerprint(self._store.paths.root)
        objectives = [(type(task), task.objective) for task in competition.evaluator.targets]
        self._fingerprint.add("objective", list(dict.fromkeys(objectives)))
        for name in candidate.auxiliary_columns:
            self._fingerprint.add(f"column {name}", digest_values(competition.get_column(name)))
        for record in self._base_records:
            self._fingerprint.add(f"record {record.name}", record.key)
        self._cache_key = CacheKey(self._store.context, self._fingerprint.components)
        self.key = restored_key or self._cache_key.digest
        self._refit_weight = float(competition.cv_plan.is_time_ordered or candidate.refit)
        self.uses_gpu = False
        self.tasks: dict[str, Task[Tracked[FoldResult]]] = {}
        self._results: dict[str, FoldResult] = {}
        self._has_saved_metadata = False

    @property
    def failure(self) -> str:
        """The message of the first task that failed, if any."""
        return next((task.failure for task in self.tasks.values() if task.failure), "")

    def train(self, on_fold: FoldCallback | None) -> Generator[TrainingResult | None]:
        """Yield None whenever it must wait, and then the result. Closing it cancels its tasks."""
        # Another command that fits the same folds holds this lock, and its record is then reused.
        lock = self._store.get_lock(self.candidate.name, self.key)
        try:
            while not lock.is_locked:
                try:
                    lock.acquire(blocking=False)
                except Timeout:
                    yield None
            record = self._store.find_record(self.candidate.name, self.key)
            if self._requested_splits is None and record and self._store.verify(record):
                self._store.activate(record)
                yield TrainingResult(self.candidate, record, cached=True)
            else:
                yield (yield from self._fit_splits(on_fold))
        finally:
            self._trainer.scheduler.cancel(self.tasks.values())
            lock.release()

    def save_metadata(self) -> None:
        """Save what is needed to load and run the pipelines: versions, and imported modules."""
        metadata = ModelMetadata(
            get_versions(list_libraries(self._fingerprint.components)),
            has_functions=not all(map(is_transformer, self.candidate.feature_steps.steps)),
            uses_gpu=self.uses_gpu,
        )
        if modules := self._fingerprint.imported_modules:
            self._save_artifact(
                MODULES_LABEL, try_serialize_pipeline(modules, self._store.paths.root)
            )
        metadata.save(self._store, self.candidate.name, self.key)
        self._has_saved_metadata = True

    def _get_base_record(self, name: str) -> PredictionRecord:
        record = self._trainer.workspace_trainer.store.get_record(name)
        if self._trainer.competition.evaluator.targets[0].key_columns:
            raise OofkitError(
                f"A forecast cannot read the record {name}, whose predictions come from other "
                "origins. Give start_from a registered model, such as seasonal-linear."
            )
        if (
            record.kind is not RecordKind.MODEL
            or record.base_records
            or name == self.candidate.name
        ):
            raise OofkitError(
                f"{name} cannot be refitted on nested folds for {self.candidate.name}. Name "
                "another model's record, which reads no record itself, or use an ensemble."
            )
        return record

    def _fit_splits(self, on_fold: FoldCallback | None) -> Generator[None, None, TrainingResult]:
        cv_plan = self._trainer.competition.cv_plan
        splits = [*cv_plan, *([cv_plan.refit_split] if self._refit_weight else [])]
        fold_weight = (1 - self._refit_weight) / len(cv_plan)
        weights = {s.label: self._refit_weight if s.is_refit else fold_weight for s in splits}
        self.test_weights = {label: weight for label, weight in weights.items() if weight}
        scheduler = self._trainer.scheduler
        queued_tasks = set(scheduler.active_tasks)
        try:
            self._start_splits(self._load_checkpoints(self._requested_splits or splits))
        except OofkitError as error:
            return TrainingResult(self.candidate, failure=str(error).rstrip("."))
        owned_tasks = set(scheduler.active_tasks) - queued_tasks
        seconds = sum(result.seconds for result in self._results.values())
        while any(task.is_active for task in self.tasks.values()):
            yield None
            for label, task in self.tasks.items():
                if task.result:
                    self._save_fold(label, task.result, self._dataset.pipeline)
                    if on_fold:
                        on_fold(self.candidate.name, task.result.value)
                    task.result = None
        if self.failure:
            return TrainingResult(self.candidate, failure=self.failure.rstrip("."))
        seconds += _measure_busy_seconds(owned_tasks)
        result = TrainingResult(self.candidate, fold_results=self._results, elapsed_seconds=seconds)
        if self._requested_splits is not None:
            return result
        return replace(
            result, changes=self._list_changes(), record=self._save_record(splits, seconds)
        )

    def _load_checkpoints(self, splits: Sequence[CVSplit]) -> list[CVSplit]:
        """Load the results that an earlier run completed, and return the splits that remain."""
        for split in () if self._is_restoring else splits:
            if arrays := self._store.load_checkpoint(self.candidate.name, self.key, split.label):
                metadata = json.loads(arrays.pop("metadata").item())
                self._results[split.label] = FoldResult(**arrays, **metadata)
        return [split for split in splits if split.label not in self._results]

    def _start_splits(self, splits: Sequence[CVSplit]) -> None:
        """Queue a task for each split, or fit them at once for a model that reads only labels."""
        trainer = self._trainer
        if splits and self._is_featureless:
            dataset = build_featureless_dataset(trainer.competition)
            candidate = replace(self.candidate, features=None, meta_features=())
            for split in splits:
                with_test = split.label in self.test_weights
                result = fit_fold(dataset, split, candidate, (), with_test=with_test)
                self._save_fold(split.label, Tracked(result, {}), dataset.shared_pipeline)
        elif splits:
            self.uses_gpu = self._chooses_gpu()
            self._dataset = trainer.task_graph.get_dataset(self.candidate)
            bases = [self._create_base_tasks(record, splits) for record in self._base_records]
            tasks = trainer.task_graph.create_fold_tasks(
                self.candidate,
                self._dataset,
                splits,
                self.test_weights,
                bases,
                uses_gpu=self.uses_gpu,
            )
            self.tasks = {split.label: task for split, task in zip(splits, tasks, strict=True)}
            # Encodings go first, so that the folds' time limits are set after them.
            for task in [*(t for fold_task in tasks for t in fold_task.dependencies), *tasks]:
                trainer.scheduler.add(task)

    def _chooses_gpu(self) -> bool:
        is_time_limited = bool(self.candidate.seconds or self.candidate.fit_params)
        return self._trainer.uses_gpu(self.candidate.model_class, is_time_limited=is_time_limited)

    def _create_base_tasks(
        self, record: PredictionRecord, splits: Sequence[CVSplit]
    ) -> list[Task[Any]]:
        trainer = self._trainer.workspace_trainer
        base = CandidateRun(trainer, rebuild_candidate(record, trainer.store.context, {}))
        return trainer.task_graph.create_base_tasks(
            base.candidate,
            record.key,
            trainer.store.load(record),
            splits,
            uses_gpu=base._chooses_gpu(),
        )

    def _save_artifact(self, label: str, content: bytes | None) -> None:
        if content is not None:
            self._store.save_artifact(self.candidate.name, self.key, label, content)

    def _save_fold(
        self, label: str, result: Tracked[FoldResult], shared_pipeline: bytes | None
    ) -> None:
        """Save the pipelines of the split `label`, and then checkpoint its result."""
        if not self._has_saved_metadata:
            self.save_metadata()
            self._save_artifact(SHARED_PIPELINE_LABEL, shared_pipeline)
        self._save_artifact(label, result.value.pipeline)
        self._results[label] = replace(result.value, pipeline=None)
        if self._is_restoring:
            return
        name = self.candidate.name
        recipe_files = self._store.recipe_files if self._fingerprint.modules else {}
        self._store.add_input_files(name, self.key, result.input_files | recipe_files)
        # A checkpoint holds plain arrays, so that it loads without unpickling.
        values = vars(self._results[label])
        arrays = {key: value for key, value in values.items() if isinstance(value, np.ndarray)}
        metadata = json.dumps({key: value for key, value in values.items() if key not in arrays})
        self._store.save_checkpoint(name, self.key, label, arrays | {"metadata": metadata.encode()})

    def _list_changes(self) -> list[str]:
        """Explain why the latest record of this name cannot be reused."""
        if names := sorted(set(self._fingerprint.opaque_objects)):
            return [f"{format_list(names)} cannot be fingerprinted, so it is always retrained"]
        return self._store.list_changes(self.candidate.name, self._cache_key)

    def _save_record(self, splits: Sequence[CVSplit], seconds: float) -> PredictionRecord:
        """Assemble the fold results into a record, and store it."""
        competition = self._trainer.competition
        results = {split.label: self._results[split.label] for split in splits}
        oof = np.full((*competition.cv_plan.fold_ids.shape, len(competition.output_names)), np.nan)
        gains = Counter[str]()
        for split, result in zip(splits, results.values(), strict=True):
            oof[split.repeat, split.validation_indices] = result.validation_predictions
            gains.update(result.importance)
        tests: Any = [results[label].test_predictions for label in self.test_weights]
        test = np.average(tests, 0, list(self.test_weights.values()))
        predictions = Predictions.from_training_scale(competition.evaluator, oof, test)
        top_gains = gains.most_common(MAX_STORED_IMPORTANCES)
        record = PredictionRecord(
            name=self.candidate.name,
            key=self.key,
            kind=RecordKind.MODEL,
            cv_score=competition.evaluator.score(predictions.scored_oof),
            context=self._store.context,
            key_components=self._fingerprint.components,
            params={name: repr(value) for name, value in self.candidate.params.items()},
            effective_params=select_effective_params(results),
            candidate=describe_candidate(self._requested_candidate, results, self.test_weights),
            feature_names=result.feature_names[:MAX_STORED_FEATURE_NAMES],
            importance={name: gain / gains.total() for name, gain in top_gains},
            base_records={record.name: record.key for record in self._base_records},
            method=self.candidate.method,
            exclusion_reason=REFERENCE_REASON if self.candidate.reference else "",
            recipe_key=self._store.recipe_key if self._inherits_features else "",
            seconds=seconds,
        )
        record = self._store.save(record, predictions)
        for version in self._store.list_versions(record.name)[MAX_VERSIONS_WITH_MODELS:]:
            if version.candidate.get("definition"):  # Without one, it could not be refitted.
                self._store.remove_artifacts(version.name, version.key)
        return record


def _measure_busy_seconds(tasks: Iterable[Task[Any]]) -> float:
    """Return the wall-clock time during which at least one of the succeeded `tasks` ran."""
    intervals = sorted((t.start_time, t.end_time) for t in tasks if t.state is TaskState.SUCCEEDED)
    total_seconds = 0.0
    covered_time = -math.inf
    for start_time, end_time in intervals:
        total_seconds += max(end_time - max(start_time, covered_time), 0)
        covered_time = max(covered_time, end_time)
    return total_seconds
