"""Spend a time budget on candidates, with a valid submission from the first seconds."""

import logging
import math
import statistics
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import cached_property

from oofkit.evaluation import CVSplit
from oofkit.models import MODELS
from oofkit.models.boosting import LARGE_TABLE_ROWS
from oofkit.search.candidate_selector import CandidateSelector
from oofkit.search.candidate_spec import CandidateSpec
from oofkit.search.cost_model import CostModel
from oofkit.search.ensemble_updater import EnsembleUpdater
from oofkit.search.portfolio import list_candidate_specs
from oofkit.search.racing import get_race_split, improves_incumbent
from oofkit.search.search_state import SearchState
from oofkit.search.table_profile import TableProfile
from oofkit.search.time_allocator import TimeAllocator
from oofkit.store import CorruptRecordError
from oofkit.submissions import Selection
from oofkit.training import (
    EnsembleBuilder,
    FoldResult,
    Request,
    Trainer,
    TrainingResult,
    log_result,
    raise_if_all_failed,
)

logger = logging.getLogger("oofkit")

EXIT_SECONDS = 1.2
MAX_EXIT_FRACTION = 0.1
MAX_INITIAL_FAILURES = 3
MIN_RECORDS_BEFORE_RACING = 2
MIN_RACE_SLACK = 1.5
"""A race delays the other folds, so it needs this multiple of the candidate's time."""


class TimedSearch:
    """Trains and ensembles candidates until the budget is spent.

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
        self._trainer = trainer
        self._budget_seconds = budget_seconds
        self._update_submission = update_submission
        self._state = SearchState.read(trainer.store)
        self._origin_time = start_time - self._state.spent_seconds
        self._end_time = self._origin_time + budget_seconds
        self._profile = TableProfile.from_competition(trainer.competition)
        self._cost_model = CostModel(self._profile, self._state, self._uses_gpu)
        self._allocator = TimeAllocator(
            trainer.scheduler, self._cost_model, budget_seconds, self._get_deadline
        )
        self._ensemble = EnsembleUpdater(
            trainer, ensemble_builder, update_submission, self._profile
        )
        self._race_winners: deque[CandidateSpec] = deque()
        self._has_new_result = False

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
        for result in self._trainer.run(spec.create_candidate() for spec in specs):
            if not result.cached:
                log_result(result)
            if result.record:
                self._ensemble.add_record(result.record)

    def _train_candidates(self) -> None:
        competition = self._trainer.competition
        first_spec, *other_specs = list_candidate_specs(competition, self._profile)
        selector = CandidateSelector(
            [first_spec, *sorted(other_specs, key=lambda spec: not self._uses_gpu(spec))],
            self._state,
            self._cost_model,
            self._allocator,
            # Subsampling would break a forecast's lags, and mutations would overfit its backtest.
            allows_variants=not competition.cv_plan.is_backtest,
        )
        results = self._trainer.run(
            self._propose_candidates(selector),
            deadline=lambda: self._get_deadline() if self._state.errors else self._end_time,
            on_fold=self._record_fold,
        )
        self._ensemble.update_if_due(math.inf)
        failures = []
        with closing(results):
            for result in results:
                log_result(result)
                self._record_result(result)
                if result.failure:
                    failures.append(result)
                if len(failures) >= MAX_INITIAL_FAILURES and not self._state.errors:
                    raise_if_all_failed(failures)
        for name in self._state.eliminated_names:
            self._trainer.store.remove_unpublished(name)
        if not self._state.errors:
            logger.warning(
                "No model finished in time, so the submission is a constant. Increase --time."
            )

    def _get_deadline(self) -> float:
        """Return the time at which training must end for the last ensemble to fit the budget."""
        exit_seconds = min(EXIT_SECONDS, MAX_EXIT_FRACTION * self._budget_seconds)
        return self._end_time - self._ensemble.estimate_seconds() - exit_seconds

    def _uses_gpu(self, spec: CandidateSpec) -> bool:
        return self._trainer.uses_gpu(MODELS[spec.model], is_time_limited=True)

    def _propose_candidates(self, selector: CandidateSelector) -> Iterator[Request | None]:
        allocator = self._allocator
        allocator.update_forecast()
        if not self._state.started_specs:
            yield self._start_candidate(selector.select_first_spec())
        else:
            for spec in self._state.unfinished_specs:
                if allocator.estimate_limited_seconds(spec) < allocator.get_available_seconds(spec):
                    yield self._start_candidate(spec)
                    allocator.update_forecast()
        while True:
            if self._race_winners:
                yield self._start_candidate(self._race_winners.popleft())
                continue
            allocator.update_forecast()
            has_spare_cores = self._trainer.slot_count > self._profile.fold_count
            next_spec = selector.select_next_spec(
                self._ensemble.weights, mutates_running=has_spare_cores
            )
            if next_spec:
                is_raced = not has_spare_cores and self._should_race(next_spec)
                yield self._start_candidate(next_spec, is_raced=is_raced)
            elif allocator.has_running_candidates:
                # Only a fold that ends sooner than estimated can make a candidate affordable.
                self._has_new_result = False
                while not self._has_new_result:
                    yield None
            else:
                return

    def _should_race(self, spec: CandidateSpec) -> bool:
        required_seconds = MIN_RACE_SLACK * self._allocator.estimate_limited_seconds(spec)
        return (
            self._profile.row_count >= LARGE_TABLE_ROWS
            and not self._trainer.competition.cv_plan.is_backtest
            and len(self._state.errors) >= MIN_RECORDS_BEFORE_RACING
            and self._allocator.get_available_seconds(spec) >= required_seconds
        )

    @cached_property
    def _race_split(self) -> CVSplit:
        return get_race_split(self._trainer.competition)

    def _start_candidate(self, spec: CandidateSpec, *, is_raced: bool = False) -> Request:
        self._allocator.remove_candidate(spec.name)
        if is_raced:
            self._allocator.reserved_fold_counts[spec.name] = self._profile.fold_count - 1
        self._allocator.add_candidate(spec)
        self._state.started_specs[spec.name] = spec
        self._save_state()
        return (spec.create_candidate(), [self._race_split] if is_raced else None)

    def _record_fold(self, name: str, result: FoldResult) -> None:
        """Use the fastest fold until the candidate completes, since a first fold also imports."""
        self._has_new_result = True
        fold_seconds = self._state.fold_seconds
        fold_seconds[name] = min(result.seconds, fold_seconds.get(name, result.seconds))
        self._cost_model.update_ratios()

    def _record_result(self, result: TrainingResult) -> None:
        state = self._state
        name = result.candidate.name
        self._has_new_result = True
        if record := result.record:
            state.errors[name] = abs(record.cv_score.perfect - record.score)
            if seconds := [fold_result.seconds for fold_result in result.fold_results.values()]:
                state.fold_seconds[name] = statistics.median(seconds)
                self._cost_model.update_ratios()
            if record.candidate["is_truncated"]:
                state.truncated_names.append(name)
            self._ensemble.add_record(record)
            self._ensemble.update_if_due(self._get_deadline())
        elif result.failure:
            state.failed_names.append(name)
        elif self._is_race_winner(result):
            self._race_winners.append(state.started_specs[name])
            return
        else:
            logger.info("%-24s stopped after one fold, where it did not improve the best", name)
            state.eliminated_names.append(name)
        self._allocator.remove_candidate(name)
        self._save_state()

    def _is_race_winner(self, result: TrainingResult) -> bool:
        trainer = self._trainer
        predictions = result.fold_results[self._race_split.label].validation_predictions
        if incumbent := self._ensemble.best_record:
            with suppress(CorruptRecordError):
                return improves_incumbent(
                    trainer.competition, trainer.store, incumbent, self._race_split, predictions
                )
        return True

    def _save_state(self) -> None:
        self._state.spent_seconds = self._trainer.scheduler.clock() - self._origin_time
        self._state.write(self._trainer.store)
