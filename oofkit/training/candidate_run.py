"""One candidate in training: its cache key, tasks and fold checkpoints, and then its record."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from filelock import BaseFileLock

from oofkit.arrays import Array
from oofkit.competition import Competition, digest_values
from oofkit.errors import format_list
from oofkit.evaluation import CVSplit
from oofkit.execution import Task, TaskState
from oofkit.features import Features
from oofkit.features.serialization import try_serialize_pipeline
from oofkit.features.steps import is_transformer
from oofkit.models import Candidate
from oofkit.store import CacheKey, PredictionRecord, Predictions, PredictionStore, RecordKind
from oofkit.training.dataset import SHARED_PIPELINE_LABEL
from oofkit.training.reproduction import (
    MODULES_LABEL,
    ModelMetadata,
    describe_candidate,
    get_versions,
    list_libraries,
    select_effective_params,
)
from oofkit.training.tasks import FoldResult, Tracked

REFERENCE_REASON = "a reference, for comparison"
MAX_VERSIONS_WITH_MODELS = 2  # The present one, and the one that undoing the last edit restores.
# Every listing of the leaderboard reads the manifests, which must stay small.
MAX_STORED_IMPORTANCES = 25
MAX_STORED_FEATURE_NAMES = 1000


class CandidateRun:
    """The state of one candidate, from its cache key to its record.

    Parameters
    ----------
    candidate : Candidate
        If it has no feature steps, `recipe_features` precede its encoders.
    requested_splits : sequence of CVSplit, optional
        Fit only these splits, and create no record.
    restored_key : str, optional
        The key of a record that lacks its pipelines. The run saves them, and nothing else.
    base_records : sequence of PredictionRecord, optional
        The records of `candidate.base_names`.

    Attributes
    ----------
    fold_results : dict of str to FoldResult
        The completed splits, by label.
    tasks : dict of str to Task
        The task of each other split, by label.
    owned_tasks : list of Task
        Those tasks, and the shared ones that this run was the first to need.
    untimed_seconds : float
        Fit time of the folds that were restored from checkpoints or fitted in this process.
    """

    def __init__(
        self,
        candidate: Candidate,
        competition: Competition,
        store: PredictionStore,
        recipe_features: Features,
        requested_splits: Sequence[CVSplit] | None = None,
        restored_key: str = "",
        base_records: Sequence[PredictionRecord] = (),
    ) -> None:
        self._requested_candidate = candidate
        features = candidate.feature_steps
        self._inherits_features = not (
            features.steps or candidate.model_class.resources.runs_in_process
        )
        if self._inherits_features:
            features = Features(recipe_features, features)
        candidate = replace(candidate, features=features)
        self.candidate = candidate
        self.requested_splits = requested_splits
        self._is_restoring = bool(restored_key)
        self._has_saved_shared_pipeline = False
        self.fingerprint = candidate.compute_fingerprint(store.paths.root)
        objectives = [(type(task), task.objective) for task in competition.evaluator.targets]
        self.fingerprint.add("objective", list(dict.fromkeys(objectives)))
        for name in candidate.auxiliary_columns:
            self.fingerprint.add(f"column {name}", digest_values(competition.get_column(name)))
        self.base_records = base_records
        for record in base_records:
            self.fingerprint.add(f"record {record.name}", record.key)
        self.cache_key = CacheKey(store.context, self.fingerprint.components)
        self.key = restored_key or self.cache_key.digest
        self._refit_weight = float(competition.cv_plan.is_time_ordered or candidate.refit)
        self.fold_results: dict[str, FoldResult] = {}
        self.tasks: dict[str, Task[Tracked[FoldResult]]] = {}
        self.owned_tasks: list[Task[Any]] = []
        self.untimed_seconds = 0.0
        self.uses_gpu = False
        self._competition = competition
        self._store = store

    @cached_property
    def splits(self) -> list[CVSplit]:
        """The splits that the record needs, including the refit on all rows if there is one."""
        cv_plan = self._competition.cv_plan
        return [*cv_plan, *([cv_plan.refit_split] if self._refit_weight else [])]

    @cached_property
    def lock(self) -> BaseFileLock:
        """Held while the folds are fitted, so that another command waits for them."""
        return self._store.get_lock(self.candidate.name, self.key)

    @property
    def failure(self) -> str:
        """The message of the first task that failed, if any."""
        return next((task.failure for task in self.tasks.values() if task.failure), "")

    @property
    def elapsed_seconds(self) -> float:
        """Wall-clock time of its folds and of the shared tasks that it was first to need."""
        tasks = [task for task in self.owned_tasks if task.state is TaskState.SUCCEEDED]
        intervals = sorted((task.start_time, task.end_time) for task in tasks)
        total_seconds = self.untimed_seconds
        covered_time = -math.inf
        for start_time, end_time in intervals:
            total_seconds += max(end_time - max(start_time, covered_time), 0)
            covered_time = max(covered_time, end_time)
        return total_seconds

    def predicts_test(self, split: CVSplit) -> bool:
        """Return whether the model of `split` contributes to the test predictions."""
        return split.is_refit or self._refit_weight < 1

    @property
    def test_weights(self) -> dict[str, float]:
        """The weight of each split's model in the test predictions, by label."""
        fold_weight = (1 - self._refit_weight) / len(self._competition.cv_plan)
        return {
            split.label: self._refit_weight if split.is_refit else fold_weight
            for split in filter(self.predicts_test, self.splits)
        }

    def find_record(self) -> PredictionRecord | None:
        """Return the stored record of this candidate, if it is valid."""
        record = self._store.find_record(self.candidate.name, self.key)
        return record if record and self._store.verify(record) else None

    def load_checkpoints(self) -> list[CVSplit]:
        """Load the results that an earlier run completed, and return the splits that remain."""
        splits = self.requested_splits or self.splits
        for split in () if self._is_restoring else splits:
            if arrays := self._store.load_checkpoint(self.candidate.name, self.key, split.label):
                self.fold_results[split.label] = _deserialize_result(arrays)
        return [split for split in splits if split.label not in self.fold_results]

    def save_fold(
        self,
        label: str,
        result: FoldResult,
        input_files: dict[str, str],
        shared_pipeline: bytes | None,
    ) -> None:
        """Save the pipelines of the split `label`, and then checkpoint its result."""
        name = self.candidate.name
        pipelines = {label: result.pipeline}
        if not self._has_saved_shared_pipeline:
            self.save_metadata()
            pipelines = {SHARED_PIPELINE_LABEL: shared_pipeline} | pipelines
            self._has_saved_shared_pipeline = True
        for artifact_label, content in pipelines.items():
            if content is not None:
                self._store.save_artifact(name, self.key, artifact_label, content)
        self.fold_results[label] = replace(result, pipeline=None)
        if not self._is_restoring:
            recipe_files = self._store.recipe_files if self.fingerprint.modules else {}
            self._store.add_input_files(name, self.key, input_files | recipe_files)
            self._store.save_checkpoint(name, self.key, label, _serialize_result(result))

    def save_metadata(self) -> None:
        """Save what is needed to load and run the pipelines: versions, and imported modules."""
        steps = self.candidate.feature_steps.steps
        metadata = ModelMetadata(
            get_versions(list_libraries(self.fingerprint.components)),
            has_functions=not all(map(is_transformer, steps)),
            uses_gpu=self.uses_gpu,
        )
        name = self.candidate.name
        modules = self.fingerprint.imported_modules
        if modules and (content := try_serialize_pipeline(modules, self._store.paths.root)):
            self._store.save_artifact(name, self.key, MODULES_LABEL, content)
        metadata.save(self._store, name, self.key)

    def list_changes(self) -> list[str]:
        """Explain why the latest record of this name cannot be reused."""
        if self.fingerprint.opaque_objects:
            names = format_list(sorted(set(self.fingerprint.opaque_objects)))
            return [f"{names} cannot be fingerprinted, so it is always retrained"]
        return self._store.list_changes(self.candidate.name, self.cache_key)

    def save_record(self) -> PredictionRecord:
        """Assemble the fold results into a record, and store it."""
        evaluator = self._competition.evaluator
        predictions = Predictions.from_training_scale(evaluator, *self._assemble_predictions())
        fold_results = {split.label: self.fold_results[split.label] for split in self.splits}
        record = PredictionRecord(
            name=self.candidate.name,
            key=self.key,
            kind=RecordKind.MODEL,
            cv_score=evaluator.score(predictions.scored_oof),
            context=self._store.context,
            key_components=self.fingerprint.components,
            params={name: repr(value) for name, value in self.candidate.params.items()},
            effective_params=select_effective_params(fold_results),
            candidate=describe_candidate(
                self._requested_candidate, fold_results, self.test_weights
            ),
            feature_names=fold_results[self.splits[-1].label].feature_names[
                :MAX_STORED_FEATURE_NAMES
            ],
            importance=self._compute_importance(),
            base_records={record.name: record.key for record in self.base_records},
            method=self.candidate.method,
            exclusion_reason=REFERENCE_REASON if self.candidate.reference else "",
            recipe_key=self._store.recipe_key if self._inherits_features else "",
            seconds=self.elapsed_seconds,
        )
        record = self._store.save(record, predictions)
        for version in self._store.list_versions(record.name)[MAX_VERSIONS_WITH_MODELS:]:
            if version.candidate.get("definition"):  # Without one, it could not be refitted.
                self._store.remove_artifacts(version.name, version.key)
        return record

    def _assemble_predictions(self) -> tuple[Array, Array]:
        """Return each repeat's OOF predictions, and the mean test predictions."""
        shape = (*self._competition.cv_plan.fold_ids.shape, len(self._competition.output_names))
        oof = np.full(shape, np.nan)
        test_predictions = []
        for split in self.splits:
            result = self.fold_results[split.label]
            oof[split.repeat, split.validation_indices] = result.validation_predictions
            if result.test_predictions is not None:
                test_predictions.append(result.test_predictions)
        return oof, np.average(test_predictions, 0, list(self.test_weights.values()))

    def _compute_importance(self) -> dict[str, float]:
        gains = Counter[str]()
        for split in self.splits:
            gains.update(self.fold_results[split.label].importance)
        total_gain = gains.total()
        return {name: gain / total_gain for name, gain in gains.most_common(MAX_STORED_IMPORTANCES)}


def _serialize_result(result: FoldResult) -> dict[str, Array]:
    """Convert `result` to plain arrays, so that a checkpoint loads without unpickling."""
    values = {name: value for name, value in vars(result).items() if name != "pipeline"}
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    metadata = {name: value for name, value in values.items() if name not in arrays}
    return arrays | {"metadata": np.array(json.dumps(metadata).encode())}


def _deserialize_result(arrays: dict[str, Any]) -> FoldResult:
    metadata = json.loads(arrays.pop("metadata").item())
    return FoldResult(**arrays, **metadata, pipeline=None)
