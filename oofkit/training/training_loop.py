"""Feed candidates to the scheduler as cores become free, and collect their results."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from filelock import BaseFileLock, Timeout

from oofkit.errors import OofkitError
from oofkit.evaluation import CVSplit
from oofkit.execution import Scheduler, Task, TaskState
from oofkit.progress import Progress
from oofkit.store import PredictionStore
from oofkit.training.candidate_run import CandidateRun
from oofkit.training.results import TrainingResult, create_failure
from oofkit.training.task_graph import TaskGraph
from oofkit.training.tasks import FoldResult
from oofkit.training.worker_tasks import Tracked

type FoldCallback = Callable[[str, FoldResult], object]


@dataclass(eq=False)
class ActiveRun:
    """A candidate between its admission and its result. `requested_splits` is None for all."""

    run: CandidateRun
    requested_splits: Sequence[CVSplit] | None
    uses_gpu: bool
    lock: BaseFileLock
    tasks: dict[str, Task[Tracked[FoldResult]]] = field(default_factory=dict)
    owned_tasks: list[Task[Any]] = field(default_factory=list)
    untimed_seconds: float = 0.0
    """Fit time of the folds that were restored from checkpoints or fitted in this process."""

    @property
    def failure(self) -> str:
        """The message of the first task that failed, if any."""
        return next((task.failure for task in self.tasks.values() if task.failure), "")

    @property
    def elapsed_seconds(self) -> float:
        """Wall-clock time of its folds and of the shared tasks that it was first to need."""
        tasks = [task for task in self.owned_tasks if task.state is TaskState.SUCCEEDED]
        intervals = sorted((task.start_time, task.end_time) for task in tasks)
        total_seconds = 0.0
        covered_time = -math.inf
        for start_time, end_time in intervals:
            total_seconds += max(end_time - max(start_time, covered_time), 0)
            covered_time = max(covered_time, end_time)
        return total_seconds


class TrainingLoop:
    """The state of one call of `Trainer.run`."""

    def __init__(
        self,
        scheduler: Scheduler,
        task_graph: TaskGraph,
        store: PredictionStore,
        on_fold: FoldCallback | None = None,
    ) -> None:
        self._on_fold = on_fold
        self._scheduler = scheduler
        self._task_graph = task_graph
        self._store = store
        self._active_runs: list[ActiveRun] = []
        self._locked_runs: list[ActiveRun] = []
        self._completed_fold_count = 0
        self._is_exhausted = False

    def iterate_results(
        self,
        source: Iterator[ActiveRun | TrainingResult | None],
        get_deadline: Callable[[], float],
    ) -> Iterator[TrainingResult]:
        """Yield results until `source` is exhausted or the deadline passes."""
        scheduler = self._scheduler
        try:
            with Progress() as progress:
                while scheduler.clock() < get_deadline():
                    yield from self._admit_runs(source)
                    scheduler.dispatch(get_deadline())
                    if self._is_exhausted and not self._active_runs and not self._locked_runs:
                        return
                    self._update_progress(progress)
                    scheduler.wait(get_deadline() - scheduler.clock())
                    self._cancel_failed_runs()
                    # Queued tasks start first, so that the workers do not wait for the disk.
                    scheduler.dispatch(get_deadline())
                    yield from self._collect_results()
        finally:
            for active_run in self._active_runs:
                scheduler.cancel(active_run.tasks.values())
                active_run.lock.release()
            scheduler.cancel(task for task in scheduler.active_tasks if task.is_shared)

    def _admit_runs(
        self, source: Iterator[ActiveRun | TrainingResult | None]
    ) -> Iterator[TrainingResult]:
        locked_runs = self._locked_runs
        self._locked_runs = []
        for active_run in locked_runs:
            yield from self._admit_run(active_run)
        while not self._is_exhausted and self._scheduler.needs_tasks:
            try:
                item = next(source)
            except StopIteration:
                self._is_exhausted = True
                return
            if item is None:
                return
            yield from self._admit_run(item) if isinstance(item, ActiveRun) else [item]

    def _admit_run(self, active_run: ActiveRun) -> Iterator[TrainingResult]:
        """Queue the missing folds. If another command holds the lock, its result is awaited."""
        try:
            active_run.lock.acquire(blocking=False)
        except Timeout:
            self._locked_runs.append(active_run)
            return
        self._active_runs.append(active_run)
        run = active_run.run
        if active_run.requested_splits is None and (record := run.find_record()):
            self._store.activate(record)
            yield self._close_run(active_run, TrainingResult(run.candidate, record, cached=True))
            return
        try:
            self._queue_tasks(active_run)
        except OofkitError as error:
            yield self._close_run(active_run, create_failure(run.candidate, str(error)))
            return
        if not active_run.tasks:
            yield self._complete_run(active_run)

    def _queue_tasks(self, active_run: ActiveRun) -> None:
        run = active_run.run
        splits = active_run.requested_splits or run.splits
        run.load_checkpoints(splits)
        missing_splits = [split for split in splits if split.label not in run.fold_results]
        if missing_splits and run.candidate.model_class.resources.runs_in_process:
            self._task_graph.fit_in_process(run, missing_splits)
        elif missing_splits:
            active_run.tasks = self._task_graph.create_fold_tasks(
                run, missing_splits, uses_gpu=active_run.uses_gpu
            )
        active_run.untimed_seconds = sum(result.seconds for result in run.fold_results.values())
        fold_tasks = list(active_run.tasks.values())
        queued_tasks = set(self._scheduler.active_tasks)
        # Encodings go first, so that the folds' time limits are set after them.
        for task in [*(t for fold_task in fold_tasks for t in fold_task.dependencies), *fold_tasks]:
            self._scheduler.add(task)
        active_run.owned_tasks = [
            task for task in self._scheduler.active_tasks if task not in queued_tasks
        ]

    def _cancel_failed_runs(self) -> None:
        for active_run in self._active_runs:
            if active_run.failure:
                tasks = active_run.tasks.values()
                self._scheduler.cancel(task for task in tasks if task.state is TaskState.PENDING)

    def _collect_results(self) -> Iterator[TrainingResult]:
        for active_run in self._active_runs:
            for label, task in active_run.tasks.items():
                if task.result is not None:
                    active_run.run.save_fold(label, task.result.value, task.result.input_files)
                    if self._on_fold:
                        self._on_fold(active_run.run.candidate.name, task.result.value)
                    task.result = None
                    self._completed_fold_count += 1
        for active_run in list(self._active_runs):
            if not any(task.is_active for task in active_run.tasks.values()):
                yield self._complete_run(active_run)

    def _complete_run(self, active_run: ActiveRun) -> TrainingResult:
        run = active_run.run
        if active_run.failure:
            return self._close_run(active_run, create_failure(run.candidate, active_run.failure))
        elapsed_seconds = active_run.elapsed_seconds + active_run.untimed_seconds
        is_complete = active_run.requested_splits is None
        changes = run.list_changes() if is_complete else []
        result = TrainingResult(
            run.candidate,
            run.save_record(elapsed_seconds) if is_complete else None,
            changes=changes,
            fold_results=run.fold_results,
            elapsed_seconds=elapsed_seconds,
        )
        return self._close_run(active_run, result)

    def _close_run(self, active_run: ActiveRun, result: TrainingResult) -> TrainingResult:
        self._active_runs.remove(active_run)
        active_run.lock.release()
        return result

    def _update_progress(self, progress: Progress) -> None:
        running_tasks = [t for t in self._scheduler.active_tasks if t.state is TaskState.RUNNING]
        remaining_count = sum(
            task.is_active for active_run in self._active_runs for task in active_run.tasks.values()
        )
        progress.update(
            ", ".join(dict.fromkeys(task.name for task in running_tasks)),
            self._completed_fold_count,
            self._completed_fold_count + remaining_count,
        )
