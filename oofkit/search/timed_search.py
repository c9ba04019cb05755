"""Spend a time budget on candidates, with a valid submission from the first seconds."""

import heapq
import logging
import math
import statistics
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from oofkit.execution import TaskState
from oofkit.file_io import write_bytes
from oofkit.hashing import compute_digest
from oofkit.models import MODELS, Candidate
from oofkit.search.costs import TableProfile
from oofkit.search.ensemble_updater import EnsembleUpdater
from oofkit.search.policy import MIN_FIT_SECONDS, FreeTime, SearchPolicy, Trial
from oofkit.search.portfolio import list_candidate_specs
from oofkit.store import PredictionStore, get_class_versions
from oofkit.submissions import Selection
from oofkit.training import (
    EnsembleBuilder,
    FoldResult,
    Trainer,
    TrainingResult,
    log_result,
    raise_if_all_failed,
)

logger = logging.getLogger("oofkit")

EXIT_SECONDS = 0.35  # Printing the leaderboard, and starting and stopping the interpreter.
MAX_INITIAL_FAILURES = 3  # Three failures before any record have one cause, such as the recipe.
IDLE_WAVE_FRACTION = 0.25  # Folds of unequal length leave cores idle at the end.
IDLE_OPTIMISM = 3  # A passing load on the machine can inflate a measured time this much.
MAX_UNUSED_FRACTION = 0.1  # With more time left, a search tries a doubtful fit, or says why not.


@dataclass
class SearchState:
    """The candidates and the time of all searches with one context and recipe.

    Attributes
    ----------
    spent_seconds : float
        Total duration of the searches.
    completed_budget_seconds : float
        The largest budget whose search ran to its end.
    trials : dict of str to Trial
        Every candidate that was started, by name.
    """

    spent_seconds: float = 0.0
    completed_budget_seconds: float = 0.0
    trials: dict[str, Trial] = field(default_factory=dict)

    @property
    def completed_specs(self) -> list[Candidate]:
        """The candidates that produced a record."""
        return [trial.spec for trial in self.trials.values() if trial.error is not None]

    @classmethod
    def read(cls, store: PredictionStore) -> SearchState:
        """Return the saved state, or an empty one if the store has none of its records."""
        try:
            state = _STATE_ADAPTER.validate_json(_get_state_path(store).read_bytes())
        except FileNotFoundError, KeyError, ValidationError:
            return cls()
        names = {spec.name for spec in state.completed_specs}
        return cls() if names.isdisjoint(store.list_names()) else state

    def write(self, store: PredictionStore) -> None:
        """Save the state atomically."""
        write_bytes(_get_state_path(store), _STATE_ADAPTER.dump_json(self))


_STATE_ADAPTER = TypeAdapter(SearchState)


def _get_state_path(store: PredictionStore) -> Path:
    # A changed model needs new fits, which the time of earlier searches must not count against.
    versions = {compute_digest(get_class_versions(model)) for model in MODELS.values()}
    key = compute_digest(store.context, store.recipe_key, sorted(versions))
    return store.paths.get_state_file(f"search-{key}.json")


class TimedSearch:
    """Trains the candidates that a `SearchPolicy` asks for, and ensembles them, until a deadline.

    Parameters
    ----------
    trainer : Trainer
        Its scheduler's clock measures the budget.
    ensemble_builder : EnsembleBuilder
        Builds the default ensemble as records complete.
    budget_seconds : float
        Total search time, including that of earlier searches in this workspace.
    start_time : float
        The clock's time at which the command started.
    update_submission : callable
        Writes the submission of the current selection.
    """

    def __init__(
        self,
        trainer: Trainer,
        ensemble_builder: EnsembleBuilder,
        budget_seconds: float,
        start_time: float,
        update_submission: Callable[[], Selection | None],
    ) -> None:
        competition = trainer.competition
        self._trainer = trainer
        self._scheduler = trainer.scheduler
        self._budget_seconds = budget_seconds
        self._state = SearchState.read(trainer.store)
        self._origin_time = start_time - self._state.spent_seconds
        self._profile = TableProfile.from_competition(competition)
        self._ensemble = EnsembleUpdater(
            trainer, ensemble_builder, update_submission, self._profile
        )
        first_spec, *other_specs = list_candidate_specs(competition, self._profile)
        self._policy = SearchPolicy(
            [first_spec, *sorted(other_specs, key=lambda spec: not self._uses_gpu(spec))],
            self._profile,
            self._state.trials,
            uses_gpu=self._uses_gpu,
            allows_variants=competition.evaluator.targets[0].allows_variants,
        )
        self._running_specs: dict[str, Candidate] = {}
        self._has_new_result = False
        self._has_record = bool(self._state.completed_specs)

    def run(self) -> None:
        """Run the search. On Ctrl-C, the completed records are ensembled and written first."""
        state = self._state
        is_spent = self._budget_seconds <= max(state.completed_budget_seconds, state.spent_seconds)
        try:
            self._restore_records()
            if is_spent:
                logger.info(
                    "%.0f s of search are spent already. A larger --time continues.",
                    state.spent_seconds,
                )
            else:
                self._train_candidates()
                state.completed_budget_seconds = self._budget_seconds
        finally:
            self._ensemble.finalize()
            if not is_spent:
                self._save_state()

    def _restore_records(self) -> None:
        """Reactivate the completed records. A corrupt one is retrained."""
        stored_names = set(self._trainer.store.list_names())
        specs = [spec for spec in self._state.completed_specs if spec.name in stored_names]
        for result in self._trainer.run(specs):
            if not result.cached:
                log_result(result)
            if result.record:
                self._ensemble.add_record(result.record)

    def _train_candidates(self) -> None:
        results = self._trainer.run(
            self._propose_candidates(), deadline=self._get_deadline, on_fold=self._record_fold
        )
        self._ensemble.update_if_due(math.inf)
        failures = []
        with closing(results):
            for result in results:
                log_result(result)
                self._record_result(result)
                if result.failure:
                    failures.append(result)
                if len(failures) >= MAX_INITIAL_FAILURES and not self._has_record:
                    break
        if not self._has_record:
            raise_if_all_failed(failures)
        fold_seconds = sum(sum(trial.fold_seconds) for trial in self._state.trials.values())
        core_seconds = self._scheduler.slot_count * (self._scheduler.clock() - self._origin_time)
        logger.info("Models used %.0f%% of the cores' time.", 100 * fold_seconds / core_seconds)
        if self._unused_fraction > MAX_UNUSED_FRACTION:
            logger.info(
                "The search ends %.0f s early: no untried candidate would finish in that time.",
                self._unused_fraction * self._budget_seconds,
            )

    def _get_deadline(self) -> float:
        """Return the time at which training must end for the last ensemble to fit the budget.

        Until there is a record it stays ahead of the clock, so the first model always finishes.
        """
        end_time = self._origin_time + self._budget_seconds
        deadline = end_time - self._ensemble.estimate_seconds() - EXIT_SECONDS
        if self._has_record:
            return deadline
        return max(deadline, self._scheduler.clock() + MIN_FIT_SECONDS)

    def _uses_gpu(self, spec: Candidate) -> bool:
        return self._trainer.uses_gpu(MODELS[spec.model], is_time_limited=True)

    def _ask_policy(self, optimism: float = 1) -> Candidate | None:
        """Ask for a candidate, as if `optimism` times the free time remained."""
        free_times = [self._forecast_free_time(uses_gpu=flag) for flag in (False, True)]
        free_times = [replace(time, seconds=optimism * time.seconds) for time in free_times]
        return self._policy.ask(
            lambda spec: free_times[self._uses_gpu(spec)],
            self._ensemble.weights,
            has_spare_cores=self._scheduler.slot_count > self._profile.fold_count,
        )

    @property
    def _unused_fraction(self) -> float:
        return (self._get_deadline() - self._scheduler.clock()) / self._budget_seconds

    def _propose_candidates(self) -> Iterator[Candidate | None]:
        while True:
            spec = self._ask_policy()
            if not (spec or self._running_specs) and self._unused_fraction > MAX_UNUSED_FRACTION:
                spec = self._ask_policy(IDLE_OPTIMISM)
            if spec:
                self._running_specs[spec.name] = spec
                self._save_state()
                yield spec
            elif self._running_specs:
                # Only a fold that ends sooner than estimated can make a candidate affordable.
                self._has_new_result = False
                while not self._has_new_result:
                    yield None
            else:
                return

    def _forecast_free_time(self, *, uses_gpu: bool) -> FreeTime:
        """Simulate the queued work, to find when a new candidate would start on a device."""
        scheduler = self._scheduler
        fold_count = self._profile.fold_count
        concurrency = scheduler.backend.get_capacity().gpus if uses_gpu else scheduler.slot_count
        end_times = [0.0] * max(concurrency, 1)
        durations = self._list_queued_durations(uses_gpu=uses_gpu)
        for seconds in durations:
            heapq.heapreplace(end_times, end_times[0] + seconds)
        start_time = scheduler.clock() + statistics.fmean(heapq.nsmallest(fold_count, end_times))
        # One waiting candidate keeps the GPUs busy, and later estimates are better.
        is_saturated = uses_gpu and len(durations) > concurrency + fold_count
        return FreeTime(
            0 if is_saturated else self._get_deadline() - start_time,
            max(fold_count / len(end_times) + IDLE_WAVE_FRACTION, 1),
        )

    def _list_queued_durations(self, *, uses_gpu: bool) -> list[float]:
        """Return the remaining seconds of each queued task, once for each core that it holds."""
        policy = self._policy
        task_seconds = {}
        for name, spec in self._running_specs.items():
            if self._uses_gpu(spec) == uses_gpu:
                expected_seconds = min(policy.estimate_fold_seconds(spec), spec.seconds or math.inf)
                task_seconds[name] = statistics.fmean(
                    policy.trials[name].fold_seconds or [expected_seconds]
                )
            for base_name in () if uses_gpu else spec.base_names:
                task_seconds[base_name] = policy.estimate_nested_seconds(base_name)
            for encoder_class in () if uses_gpu else map(type, spec.features.encoders):
                task_seconds[encoder_class.__name__] = policy.estimate_step_seconds(encoder_class)
        durations = []
        for task in self._scheduler.active_tasks:
            if task.name in task_seconds:
                is_running = task.state is TaskState.RUNNING
                cores = task.allocation.cores if is_running else 1
                elapsed_seconds = self._scheduler.clock() - task.start_time if is_running else 0
                durations += [max(task_seconds[task.name] / cores - elapsed_seconds, 0)] * cores
        return durations

    def _record_fold(self, name: str, result: FoldResult) -> None:
        self._has_new_result = True
        spec = self._running_specs[name]
        rate = {**MODELS[spec.model].defaults, **spec.params}.get("learning_rate", 1)
        used_rates = [p.get("learning_rate", rate) for p in result.effective_params.values()]
        self._policy.tell_fold(name, result.seconds, max([rate, *used_rates]) / rate)

    def _record_result(self, result: TrainingResult) -> None:
        name = result.candidate.name
        record = result.record
        self._has_new_result = True
        del self._running_specs[name]
        self._policy.tell(name, abs(record.cv_score.perfect - record.score) if record else None)
        if record:
            self._has_record = True
            self._ensemble.add_record(record)
            self._ensemble.update_if_due(self._get_deadline())
        self._save_state()

    def _save_state(self) -> None:
        self._state.spent_seconds = self._scheduler.clock() - self._origin_time
        self._state.write(self._trainer.store)
