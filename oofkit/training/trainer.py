"""Train candidates on the competition's folds, and store their predictions."""

import math
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any, Self

from oofkit.competition import Competition
from oofkit.errors import OofkitError
from oofkit.evaluation import CVSplit
from oofkit.execution import ComputeConfig, DaskBackend, LocalBackend, Scheduler, Task
from oofkit.features import Features
from oofkit.hashing import compute_digest
from oofkit.models import Candidate, Model
from oofkit.store import PredictionRecord, PredictionStore
from oofkit.training.candidate_run import ArtifactRun, CandidateRun
from oofkit.training.naming import assign_unique_names
from oofkit.training.reproduction import rebuild_candidate
from oofkit.training.results import TrainingRequest, TrainingResult, create_failure, log_result
from oofkit.training.task_graph import ISOLATED_POOL, TaskGraph
from oofkit.training.training_loop import ActiveRun, FoldCallback, TrainingLoop
from oofkit.training.worker_tasks import run_function_task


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
        return self.compute_key(candidate) in (record.key, record.base_key)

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
        candidates = assign_unique_names(list(candidates), self.compute_key)
        # Keys are computed before any feature function runs, since one may mutate its globals.
        items = [self._prepare_run(TrainingRequest(c), validates=True) for c in candidates]
        results = {}
        with closing(self._iterate_results(iter(items))) as iterator:
            for result in iterator:
                results[result.candidate.name] = result
                if len(candidates) > 1:
                    log_result(result)
        return [results[candidate.name] for candidate in candidates]

    def run(
        self,
        candidates: Iterable[Candidate | TrainingRequest | None],
        *,
        deadline: Callable[[], float] = lambda: math.inf,
        splits: Sequence[CVSplit] | None = None,
        on_fold: FoldCallback | None = None,
    ) -> Generator[TrainingResult]:
        """Yield results in order of completion, without validation or logging.

        Parameters
        ----------
        candidates : iterable of Candidate, TrainingRequest or None
            Consumed only when a core is about to be idle, so a generator can use the results so
            far. None means that it has nothing to start yet.
        deadline : callable, optional
            Returns the time on the scheduler's clock at which running tasks are canceled.
        splits : sequence of CVSplit, optional
            Fit each `Candidate` on these splits only, and create no record.
        on_fold : callable, optional
            Receives the candidate's name and the `FoldResult` as each fold ends.
        """
        requests = (
            TrainingRequest(item, splits) if isinstance(item, Candidate) else item
            for item in candidates
        )
        items = (self._prepare_run(request) if request else None for request in requests)
        return self._iterate_results(items, deadline, on_fold)

    def get_test_splits(self, record: PredictionRecord) -> list[CVSplit]:
        """Return the splits whose models' mean prediction is the test prediction of `record`."""
        cv_plan = self.competition.cv_plan
        labels = record.candidate.get("test_splits") or [split.label for split in cv_plan]
        return [split for split in (*cv_plan, cv_plan.refit_split) if split.label in labels]

    def restore_artifacts(self, record: PredictionRecord) -> None:
        """Refit the model of `record` and save its pipelines. Its predictions do not change."""
        candidate = rebuild_candidate(record, self.store.context, {})
        run = ArtifactRun(candidate, self.competition, self.store, self.features)
        run.key = record.key
        active_run = self._activate_run(run, self.get_test_splits(record))
        (result,) = self._iterate_results(iter([active_run]))
        if result.failure:
            raise OofkitError(f"Refitting {record.name} failed: {result.failure}.")

    def run_isolated(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(*arguments)` from a worker of the models that need their own process."""
        task = Task(run_function_task, (function, *arguments), name="a model", pool=ISOLATED_POOL)
        self.scheduler.run_task(task)
        if task.failure:
            raise OofkitError(f"{task.failure.rstrip('.')}.")
        return task.result

    def _iterate_results(
        self,
        items: Iterator[ActiveRun | TrainingResult | None],
        deadline: Callable[[], float] = lambda: math.inf,
        on_fold: FoldCallback | None = None,
    ) -> Generator[TrainingResult]:
        loop = TrainingLoop(self.scheduler, self._task_graph, self.store, on_fold)
        yield from loop.iterate_results(items, deadline)

    def _create_run(self, candidate: Candidate) -> CandidateRun:
        run = CandidateRun(candidate, self.competition, self.store, self.features)
        if self.store.artifact_suffix:  # The context has the data key of an earlier reading.
            run.key = compute_digest(run.key, self.store.artifact_suffix)
        return run

    def _activate_run(self, run: CandidateRun, splits: Sequence[CVSplit] | None) -> ActiveRun:
        candidate = run.candidate
        is_time_limited = bool(candidate.seconds or candidate.fit_params)
        uses_gpu = self.uses_gpu(candidate.model_class, is_time_limited=is_time_limited)
        return ActiveRun(run, splits, uses_gpu, self.store.get_lock(candidate.name, run.key))

    def _prepare_run(
        self, request: TrainingRequest, *, validates: bool = False
    ) -> ActiveRun | TrainingResult:
        candidate = request.candidate
        try:
            run = self._create_run(candidate)
            # Validation may import the model's library, which a cached run must not wait for.
            if validates and not self.store.find_record(candidate.name, run.key):
                self.store.validate_name(candidate.name)
                candidate.validate()
        except OofkitError as error:
            return create_failure(candidate, str(error))
        return self._activate_run(run, request.splits)
