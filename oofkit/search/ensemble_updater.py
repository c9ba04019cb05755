"""Keep the default ensemble, the submission and the disk use current during a search."""

import math
from collections.abc import Callable
from typing import Any

from oofkit.execution import Allocation, ComputeConfig, Task
from oofkit.features import Features
from oofkit.models import Candidate
from oofkit.search import disk_budget
from oofkit.search.table_profile import TableProfile
from oofkit.store import PredictionRecord
from oofkit.submissions import Selection
from oofkit.training import EnsembleBuilder, Trainer

ENSEMBLE_POOL = "ensembles"
FIXED_SECONDS = 0.3
SECONDS_PER_TARGET = 0.03
SECONDS_PER_ELEMENT = 1.2e-6
MEMBER_EXPONENT = 0.7
SAFETY_FACTOR = 1.2
MIN_INTERVAL_RATIO = 20
"""Minimum time between updates, as a multiple of an update's duration."""
MIN_INTERVAL_FRACTION = 0.4
"""Minimum time between updates, as a fraction of the elapsed time."""
MIN_REMAINING_RATIO = 3


class EnsembleUpdater:
    """Rebuilds the default ensemble in a background task, so that folds keep being dispatched.

    Attributes
    ----------
    weights : dict of str to float
        The members' weights in the latest ensemble.
    best_record : PredictionRecord or None
        The record or ensemble with the best score so far.
    """

    def __init__(
        self,
        trainer: Trainer,
        ensemble_builder: EnsembleBuilder,
        update_submission: Callable[[], Selection | None],
        profile: TableProfile,
    ) -> None:
        self.weights: dict[str, float] = {}
        self.best_record: PredictionRecord | None = None
        self._scheduler = trainer.scheduler
        self._store = trainer.store
        self._trainer = trainer
        self._has_baseline = False
        self._ensemble_builder = ensemble_builder
        self._update_submission = update_submission
        self._profile = profile
        self._start_time = self._scheduler.clock()
        self._task: Task[Any] | None = None
        self._update_seconds = FIXED_SECONDS
        self._update_time = -math.inf
        self._model_bytes: dict[str, int] = {}
        self._retained_bytes = 0

    def add_record(self, record: PredictionRecord) -> None:
        """Account for a record of the search."""
        if not record.exclusion_reason:
            self._model_bytes[record.name] = self._store.get_artifact_size(record.name, record.key)
            self._update_best_record(record)

    def estimate_seconds(self) -> float:
        """Return the time to reserve for the last update."""
        member_count = len(self._model_bytes)
        if len(self.weights) > 1:
            growth = max(member_count / len(self.weights), 1) ** MEMBER_EXPONENT
            return float(SAFETY_FACTOR * self._update_seconds * growth)
        profile = self._profile
        fit_seconds = FIXED_SECONDS + SECONDS_PER_TARGET * profile.target_count
        fit_seconds += SECONDS_PER_ELEMENT * member_count * profile.row_count * profile.output_count
        return SAFETY_FACTOR * (self._update_seconds + fit_seconds * bool(member_count))

    def update_if_due(self, deadline: float) -> None:
        """Queue an update, at intervals that keep the updates a small part of the search."""
        now = self._scheduler.clock()
        interval_seconds = max(
            MIN_INTERVAL_RATIO * self._update_seconds,
            MIN_INTERVAL_FRACTION * (now - self._start_time),
        )
        max_bytes = max(
            disk_budget.MAX_MODEL_BYTES, self._retained_bytes / disk_budget.RETAINED_FRACTION
        )
        is_due = now - self._update_time > interval_seconds or self._count_bytes() > max_bytes
        is_running = self._task is not None and self._task.is_active
        if (
            is_due
            and not is_running
            and deadline - now > MIN_REMAINING_RATIO * self._update_seconds
        ):
            self._task = Task(
                self._update_ensemble, name="ensemble", pool=ENSEMBLE_POOL, runs_in_process=True
            )
            self._scheduler.add(self._task)

    def finalize(self) -> None:
        """Wait for a running update, and then update with every completed record."""
        if self._task:
            self._scheduler.cancel([self._task])
            while self._task.is_active:
                self._scheduler.wait()
        self._update_ensemble(Allocation())

    def _count_bytes(self) -> int:
        return sum(self._model_bytes.copy().values())

    def _update_best_record(self, record: PredictionRecord) -> None:
        best_record = self.best_record
        if best_record is None or record.cv_score.signed_score > best_record.cv_score.signed_score:
            self.best_record = record

    def _update_ensemble(self, _: Allocation) -> None:
        if not self._has_baseline:
            self._train_baseline()
        selection = self._build_ensemble()
        # The main thread adds records meanwhile, so the sizes are copied.
        evicted_names = disk_budget.evict_models(
            self._store,
            self._model_bytes.copy(),
            self.weights,
            selection.record.name if selection else "",
        )
        for name in evicted_names:
            del self._model_bytes[name]
        self._retained_bytes = self._count_bytes()
        if evicted_names:
            self._build_ensemble()

    def _train_baseline(self) -> None:
        """Train the constant model, which is the submission until another model completes."""
        # The search's scheduler belongs to the main thread.
        with Trainer(
            self._trainer.competition, self._store, Features(), ComputeConfig()
        ) as trainer:
            trainer.train([Candidate("constant", reference=True)])
        self._has_baseline = True

    def _build_ensemble(self) -> Selection | None:
        start_time = self._scheduler.clock()
        ensemble = self._ensemble_builder.build_default()
        selection = self._update_submission()
        end_time = self._scheduler.clock()
        self.weights = ensemble.weights if ensemble else {}
        # A cached ensemble returns at once, and its record has the time of its fit.
        fit_seconds = ensemble.seconds if ensemble and ensemble.weights else 0
        self._update_seconds = max(end_time - start_time, fit_seconds)
        if ensemble:
            self._update_time = end_time
            self._update_best_record(ensemble)
        return selection
