"""One candidate in training: its cache key, its fold checkpoints and the assembly of its record."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, override

import numpy as np

from oofkit.arrays import Array
from oofkit.competition import Competition
from oofkit.errors import format_list
from oofkit.evaluation import CVSplit
from oofkit.features import Features
from oofkit.hashing import compute_digest
from oofkit.models import Candidate
from oofkit.store import PredictionRecord, Predictions, PredictionStore, RecordKind
from oofkit.training.dataset import SHARED_PIPELINE_LABEL
from oofkit.training.reproduction import describe_candidate, select_effective_params
from oofkit.training.tasks import FoldResult

REFERENCE_REASON = "a reference, for comparison"
MAX_STORED_IMPORTANCES = 25
MAX_STORED_FEATURE_NAMES = 1000


class CandidateRun:
    """The stored state of one candidate.

    Attributes
    ----------
    candidate : Candidate
        The requested candidate. If it has no feature steps, the recipe's precede its encoders.
    get_shared_pipeline : callable
        Returns the pickled shared feature pipeline, once a fold has completed.
    fold_results : dict of str to FoldResult
        The completed splits, by label.
    """

    def __init__(
        self,
        candidate: Candidate,
        competition: Competition,
        store: PredictionStore,
        recipe_features: Features,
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
        self.get_shared_pipeline: Callable[[], bytes | None] = lambda: None
        self._has_saved_shared_pipeline = False
        self.fingerprint = candidate.compute_fingerprint(store.paths.root)
        self.key = compute_digest(store.context, self.fingerprint.components)
        self._refit_weight = float(competition.cv_plan.is_time_ordered or candidate.refit)
        self.fold_results: dict[str, FoldResult] = {}
        self._competition = competition
        self._store = store

    @cached_property
    def splits(self) -> list[CVSplit]:
        """The splits that the record needs, including the refit on all rows if there is one."""
        cv_plan = self._competition.cv_plan
        return [*cv_plan, *([cv_plan.refit_split] if self._refit_weight else [])]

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

    def load_checkpoints(self, splits: Sequence[CVSplit]) -> None:
        """Load the results of those `splits` that an earlier run completed."""
        for split in splits:
            if arrays := self._store.load_checkpoint(self.candidate.name, self.key, split.label):
                self.fold_results[split.label] = _deserialize_result(arrays)

    def save_fold(self, label: str, result: FoldResult, input_files: dict[str, str]) -> None:
        """Save the pipeline of the split `label`, and then checkpoint its result."""
        name = self.candidate.name
        recipe_files = self._store.recipe_files if self.fingerprint.modules else {}
        self._store.add_input_files(name, self.key, input_files | recipe_files)
        self._save_pipeline(label, result)
        self._store.save_checkpoint(name, self.key, label, _serialize_result(result))

    def list_changes(self) -> list[str]:
        """Explain why the latest record of this name cannot be reused."""
        if self.fingerprint.opaque_objects:
            names = format_list(sorted(set(self.fingerprint.opaque_objects)))
            return [f"{names} cannot be fingerprinted, so it is always retrained"]
        return self._store.list_changes(self.candidate.name, self.fingerprint.components)

    def save_record(self, elapsed_seconds: float) -> PredictionRecord:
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
            method=self.candidate.method,
            exclusion_reason=REFERENCE_REASON if self.candidate.reference else "",
            recipe_key=self._store.recipe_key if self._inherits_features else "",
            seconds=elapsed_seconds,
        )
        return self._store.save(record, predictions)

    def _save_pipeline(self, label: str, result: FoldResult) -> None:
        pipelines = {label: result.pipeline}
        if not self._has_saved_shared_pipeline:
            pipelines = {SHARED_PIPELINE_LABEL: self.get_shared_pipeline()} | pipelines
            self._has_saved_shared_pipeline = True
        for artifact_label, content in pipelines.items():
            if content is not None:
                self._store.save_artifact(self.candidate.name, self.key, artifact_label, content)
        self.fold_results[label] = replace(result, pipeline=None)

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


class ArtifactRun(CandidateRun):
    """A refit that saves only pipelines. Set `key` to that of the record that lacks them."""

    @override
    def load_checkpoints(self, splits: Sequence[CVSplit]) -> None:
        pass

    @override
    def save_fold(self, label: str, result: FoldResult, input_files: dict[str, str]) -> None:
        self._save_pipeline(label, result)


def _serialize_result(result: FoldResult) -> dict[str, Array]:
    """Convert `result` to plain arrays, so that a checkpoint loads without unpickling."""
    values = {name: value for name, value in vars(result).items() if name != "pipeline"}
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    metadata = {name: value for name, value in values.items() if name not in arrays}
    return arrays | {"metadata": np.array(json.dumps(metadata).encode())}


def _deserialize_result(arrays: dict[str, Any]) -> FoldResult:
    metadata = json.loads(arrays.pop("metadata").item())
    return FoldResult(**arrays, **metadata, pipeline=None)
