"""Keep the default ensemble, the submission and the disk use current during a search."""

import logging
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from oofkit.ensembles import DEFAULT_ENSEMBLER
from oofkit.execution import Allocation, ComputeConfig, Task
from oofkit.features import Features
from oofkit.formatting import format_size
from oofkit.models import Candidate
from oofkit.search.costs import TableProfile
from oofkit.store import PredictionRecord, PredictionStore
from oofkit.submissions import Selection
from oofkit.training import EnsembleBuilder, Trainer

logger = logging.getLogger("oofkit")

ENSEMBLE_POOL = "ensembles"
# The time of an update until one has been measured.
FIXED_SECONDS = 0.15
SECONDS_PER_TARGET = 0.03
SECONDS_PER_ELEMENT = 1.2e-6
MEMBER_EXPONENT = 0.7  # Scoring and writing the result do not grow with the members.
SAFETY_FACTOR = 1.2  # Repeated updates vary by about this much.
MIN_INTERVAL_RATIO = 20  # Of the time between updates to an update's, so they take 5% of a core.
MIN_INTERVAL_FRACTION = 0.4  # Of the elapsed time, since later records change less.
MIN_REMAINING_RATIO = 3  # An update must not delay the last one.
MAX_MODEL_BYTES = 2 * 2**30  # A long search would otherwise fill a notebook's disk.
RETAINED_FRACTION = 0.75  # Eviction frees more than the excess, so that it is rarely needed.
MIN_RETAINED_RECORDS = 8  # These carry nearly all of an ensemble's gain.
EVICTION_REASON = "a search freed its saved models, since it had little ensemble weight"


class EnsembleUpdater:
    """Rebuilds the default ensemble in a background task, so that folds keep being dispatched.

    Attributes
    ----------
    weights : dict of str to float
        The members' weights in the latest ensemble.
    """

    def __init__(
        self,
        trainer: Trainer,
        ensemble_builder: EnsembleBuilder,
        update_submission: Callable[[], Selection | None],
        profile: TableProfile,
    ) -> None:
        self.weights: dict[str, float] = {}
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
        max_bytes = max(MAX_MODEL_BYTES, self._retained_bytes / RETAINED_FRACTION)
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

    def _update_ensemble(self, _: Allocation) -> None:
        if not self._has_baseline:
            self._train_baseline()
        selection = self._build_ensemble()
        # The main thread adds records meanwhile, so the sizes are copied.
        evicted_names = evict_models(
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
        return selection


def evict_models(
    store: PredictionStore,
    model_bytes: Mapping[str, int],
    weights: Mapping[str, float],
    selected_name: str,
) -> list[str]:
    """Delete the saved models of the lightest members while they exceed `MAX_MODEL_BYTES`.

    An evicted record keeps its predictions and is excluded from later ensembles, so that the
    rebuilt default ensemble can predict new rows without a refit.

    Parameters
    ----------
    model_bytes : mapping of str to int
        The size of the saved models of each of the search's records, by name.
    weights : mapping of str to float
        The default ensemble's weights. A record that is absent from it is not evicted.
    selected_name : str
        The selection, which is never evicted. Neither is a member of another ensemble.

    Returns
    -------
    list of str
        The names of the evicted records.
    """
    total_bytes = sum(model_bytes.values())
    if total_bytes <= MAX_MODEL_BYTES:
        return []
    records = store.get_current_records()
    protected_names = {selected_name}
    for record in records.values():
        protected_names.update(record.base_records)
        if record.name != DEFAULT_ENSEMBLER.name:
            protected_names.update(name for name, weight in record.weights.items() if weight)
    evicted_names = []
    for name in _sort_by_weight(weights, model_bytes.keys() & records.keys() - protected_names):
        if total_bytes <= RETAINED_FRACTION * MAX_MODEL_BYTES:
            break
        store.publish(replace(records[name], exclusion_reason=EVICTION_REASON))
        store.remove_artifacts(name, records[name].key)
        total_bytes -= model_bytes[name]
        evicted_names.append(name)
    if evicted_names:
        logger.info(
            "Saved models exceed %s, so those of the %d lightest members were deleted.",
            format_size(MAX_MODEL_BYTES),
            len(evicted_names),
        )
    return evicted_names


def _sort_by_weight(weights: Mapping[str, float], names: Collection[str]) -> list[str]:
    ranked_names = sorted(weights, key=lambda name: abs(weights[name]))
    return [name for name in ranked_names[:-MIN_RETAINED_RECORDS] if name in names]
