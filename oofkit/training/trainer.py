"""Train candidates on the competition's folds as cores become free, and store their records."""

import itertools
import logging
import math
import sys
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Self

from filelock import Timeout

from oofkit.competition import Competition
from oofkit.errors import OofkitError, format_list
from oofkit.evaluation import CVSplit
from oofkit.execution import ComputeConfig, DaskBackend, LocalBackend, Scheduler, TaskState
from oofkit.features import Features
from oofkit.models import Candidate, Model
from oofkit.progress import Progress
from oofkit.store import PredictionRecord, Predictions, PredictionStore, RecordKind
from oofkit.training.candidate_run import CandidateRun
from oofkit.training.reproduction import list_test_labels, rebuild_candidate
from oofkit.training.task_graph import TaskGraph
from oofkit.training.tasks import FoldResult

logger = logging.getLogger("oofkit")

type FoldCallback = Callable[[str, FoldResult], object]
type Request = tuple[Candidate, Sequence[CVSplit] | None]
"""A candidate and the only splits to fit it on, which creates no record. None is every split."""

MAX_LISTED_CHANGES = 3  # They share a line with the score.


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
        self._task_graph = TaskGraph(competition, store.paths.root)
        # An ablation replaces `store` and `features`, and must still find the base records.
        self._base_source = (store, features)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.scheduler.backend.close()

    @property
    def slot_count(self) -> int:
        """The number of single-threaded tasks that can run concurrently."""
        return self.scheduler.slot_count

    def compute_key(self, candidate: Candidate) -> str:
        """Return the cache key of the record that `candidate` would produce."""
        return self._create_run(candidate).key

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
        candidates = _assign_unique_names(list(candidates), self.compute_key)
        results = {}
        for has_bases in (False, True):
            stage = [c for c in candidates if bool(c.base_names) == has_bases]
            # Keys are computed before any feature function runs, since one may mutate its globals.
            items = [self._prepare_run(candidate, validates=True) for candidate in stage]
            with closing(self._iterate_results(iter(items))) as iterator:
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
        candidate = rebuild_candidate(record, self.store.context, {})
        cv_plan = self.competition.cv_plan
        labels = list_test_labels(record, cv_plan)
        splits = [split for split in (*cv_plan, cv_plan.refit_split) if split.label in labels]
        return self._create_run(candidate, splits, record.key)

    def _create_run(
        self, candidate: Candidate, splits: Sequence[CVSplit] | None = None, restored_key: str = ""
    ) -> CandidateRun:
        bases = [self._get_base_record(name, candidate) for name in candidate.base_names]
        return CandidateRun(
            candidate, self.competition, self.store, self.features, splits, restored_key, bases
        )

    def _get_base_record(self, name: str, candidate: Candidate) -> PredictionRecord:
        record = self._base_source[0].get_record(name)
        if self.competition.evaluator.targets[0].key_columns:
            raise OofkitError(
                f"A forecast cannot read the record {name}, whose predictions come from other "
                "origins. Give start_from a registered model, such as seasonal-linear."
            )
        if record.kind is not RecordKind.MODEL or record.base_records or name == candidate.name:
            raise OofkitError(
                f"{name} cannot be refitted on nested folds for {candidate.name}. Name another "
                "model's record, which reads no record itself, or combine them in an ensemble."
            )
        return record

    def _create_base_run(self, record: PredictionRecord) -> tuple[CandidateRun, Predictions]:
        store, features = self._base_source
        candidate = rebuild_candidate(record, store.context, {})
        run = CandidateRun(candidate, self.competition, store, features)
        run.uses_gpu = self.uses_gpu(
            candidate.model_class, is_time_limited=bool(candidate.fit_params)
        )
        return run, store.load(record)

    def _prepare_run(
        self,
        candidate: Candidate,
        splits: Sequence[CVSplit] | None = None,
        *,
        validates: bool = False,
    ) -> CandidateRun | TrainingResult:
        try:
            run = self._create_run(candidate, splits)
            # Validation may import the model's library, which a cached run must not wait for.
            if validates and not self.store.find_record(candidate.name, run.key):
                self.store.validate_name(candidate.name)
                candidate.validate()
        except OofkitError as error:
            return _create_failure(candidate, str(error))
        return run

    def _iterate_results(
        self,
        items: Iterator[CandidateRun | TrainingResult | None],
        get_deadline: Callable[[], float] = lambda: math.inf,
        on_fold: FoldCallback | None = None,
    ) -> Generator[TrainingResult]:
        """Yield results until `items` is exhausted or the deadline passes."""
        scheduler = self.scheduler
        runs: list[CandidateRun] = []
        is_exhausted = False
        completed_count = 0
        try:
            with Progress() as progress:
                while scheduler.clock() < get_deadline():
                    for run in [run for run in runs if not run.lock.is_locked]:
                        yield from self._start_run(run, runs)
                    while not is_exhausted and scheduler.needs_tasks:
                        try:
                            item = next(items)
                        except StopIteration:
                            is_exhausted = True
                            break
                        if item is None:
                            break
                        if isinstance(item, TrainingResult):
                            yield item
                        else:
                            runs.append(item)
                            yield from self._start_run(item, runs)
                    scheduler.dispatch(get_deadline())
                    if is_exhausted and not runs:
                        return
                    self._update_progress(progress, runs, completed_count)
                    scheduler.wait(get_deadline() - scheduler.clock())
                    for run in runs:
                        tasks = run.tasks.values() if run.failure else ()
                        scheduler.cancel(t for t in tasks if t.state is TaskState.PENDING)
                    # Queued tasks start first, so that the workers do not wait for the disk.
                    scheduler.dispatch(get_deadline())
                    completed_count += sum(self._save_folds(run, on_fold) for run in runs)
                    for run in [run for run in runs if run.tasks]:
                        if not any(task.is_active for task in run.tasks.values()):
                            yield _close_run(run, runs, _complete_run(run))
        finally:
            for run in runs:
                scheduler.cancel(run.tasks.values())
                run.lock.release()
            scheduler.cancel(task for task in scheduler.active_tasks if task.is_shared)

    def _start_run(self, run: CandidateRun, runs: list[CandidateRun]) -> Iterator[TrainingResult]:
        """Queue the missing folds, or yield the result. It waits while another holds the lock."""
        try:
            run.lock.acquire(blocking=False)
        except Timeout:
            return
        if run.requested_splits is None and (record := run.find_record()):
            self.store.activate(record)
            yield _close_run(run, runs, TrainingResult(run.candidate, record, cached=True))
            return
        try:
            self._queue_tasks(run)
        except OofkitError as error:
            yield _close_run(run, runs, _create_failure(run.candidate, str(error)))
            return
        if not run.tasks:
            yield _close_run(run, runs, _complete_run(run))

    def _queue_tasks(self, run: CandidateRun) -> None:
        candidate = run.candidate
        splits = run.load_checkpoints()
        if splits and candidate.model_class.resources.runs_in_process and not run.base_records:
            self._task_graph.fit_in_process(run, splits)
        elif splits:
            is_time_limited = bool(candidate.seconds or candidate.fit_params)
            run.uses_gpu = self.uses_gpu(candidate.model_class, is_time_limited=is_time_limited)
            run.tasks = self._task_graph.create_fold_tasks(
                run,
                splits,
                uses_gpu=run.uses_gpu,
                base_runs=[*map(self._create_base_run, run.base_records)],
            )
        run.untimed_seconds = sum(result.seconds for result in run.fold_results.values())
        fold_tasks = list(run.tasks.values())
        queued_tasks = set(self.scheduler.active_tasks)
        # Encodings go first, so that the folds' time limits are set after them.
        for task in [*(t for fold_task in fold_tasks for t in fold_task.dependencies), *fold_tasks]:
            self.scheduler.add(task)
        run.owned_tasks = [task for task in self.scheduler.active_tasks if task not in queued_tasks]

    def _save_folds(self, run: CandidateRun, on_fold: FoldCallback | None) -> int:
        """Save the folds that have ended since the last call, and return their count."""
        results = {label: task.result for label, task in run.tasks.items() if task.result}
        for label, result in results.items():
            shared_pipeline = self._task_graph.get_shared_pipeline(run)
            run.save_fold(label, result.value, result.input_files, shared_pipeline)
            if on_fold:
                on_fold(run.candidate.name, result.value)
            run.tasks[label].result = None
        return len(results)

    def _update_progress(
        self, progress: Progress, runs: list[CandidateRun], completed_count: int
    ) -> None:
        names = (t.name for t in self.scheduler.active_tasks if t.state is TaskState.RUNNING)
        remaining_count = sum(task.is_active for run in runs for task in run.tasks.values())
        progress.update(
            ", ".join(dict.fromkeys(names)), completed_count, completed_count + remaining_count
        )


def _complete_run(run: CandidateRun) -> TrainingResult:
    if run.failure:
        return _create_failure(run.candidate, run.failure)
    is_complete = run.requested_splits is None
    changes = run.list_changes() if is_complete else []
    return TrainingResult(
        run.candidate,
        run.save_record() if is_complete else None,
        changes=changes,
        fold_results=run.fold_results,
        elapsed_seconds=run.elapsed_seconds,
    )


def _close_run(
    run: CandidateRun, runs: list[CandidateRun], result: TrainingResult
) -> TrainingResult:
    runs.remove(run)
    run.lock.release()
    return result


def _create_failure(candidate: Candidate, message: str) -> TrainingResult:
    return TrainingResult(candidate, failure=message.rstrip("."))


def _assign_unique_names(
    candidates: Sequence[Candidate], compute_key: Callable[[Candidate], str]
) -> list[Candidate]:
    """Remove repeated candidates, number default names that collide, and refuse other collisions.

    Names are compared case-folded, as a case-insensitive file system compares directories.
    """
    requested_names = {candidate.name.casefold() for candidate in candidates}
    unique_candidates: dict[str, Candidate] = {}
    for candidate in _remove_repeats(candidates, compute_key):
        name = candidate.name
        if name.casefold() in unique_candidates:
            if name != candidate.method:
                raise OofkitError(
                    f"Two different candidates are named {name!r}, ignoring case. "
                    "Give each a distinct name."
                )
            used_names = requested_names | unique_candidates.keys()
            numbered_names = (f"{candidate.name}-{number}" for number in itertools.count(2))
            name = next(name for name in numbered_names if name.casefold() not in used_names)
            logger.info("Another candidate is named %s, so this one is %s.", candidate.name, name)
        unique_candidates[name.casefold()] = replace(candidate, name=name)
    return list(unique_candidates.values())


def _remove_repeats(
    candidates: Sequence[Candidate], compute_key: Callable[[Candidate], str]
) -> list[Candidate]:
    name_counts = Counter(candidate.name for candidate in candidates)
    distinct_candidates: dict[tuple[str, str], Candidate] = {}
    for candidate in candidates:
        try:
            key = compute_key(candidate) if name_counts[candidate.name] > 1 else ""
        except OofkitError as error:
            key = str(error)
        distinct_candidates.setdefault((candidate.name, key), candidate)
    return list(distinct_candidates.values())
