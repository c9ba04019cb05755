"""The members, definitions and saved fits of stored ensembles."""

import json
import logging
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import pandas as pd

from oofkit.arrays import Array
from oofkit.competition import Competition
from oofkit.ensembles import (
    ENSEMBLERS,
    Blend,
    Ensembler,
    EnsembleTree,
    FittedEnsemble,
    HillClimbing,
    Members,
    PostProcessing,
    fit_ensemble,
)
from oofkit.ensembles.parallel import map_in_threads
from oofkit.errors import OofkitError
from oofkit.features import Vectorizer
from oofkit.features.serialization import try_serialize_pipeline
from oofkit.file_io import ignore_read_only
from oofkit.store import (
    CorruptRecordError,
    PredictionRecord,
    Predictions,
    PredictionStore,
    RecordKind,
)

logger = logging.getLogger("oofkit")

ARTIFACT_LABEL = "ensemble"
# Each member holds three memory maps, and macOS allows 256 open files by default.
MAX_OPEN_MEMBERS = 48
MAX_STORED_CLIMB_STEPS = 100


@dataclass(frozen=True)
class _Artifact:
    """A fitted ensemble, with its members' names in order and the vectorizer of its features."""

    fitted: FittedEnsemble
    member_names: list[str]
    vectorizer: Vectorizer | None


class StoredEnsembles:
    """Reads the ensembles of one competition, and applies them to new rows."""

    def __init__(self, competition: Competition, store: PredictionStore) -> None:
        self.competition = competition
        self.store = store

    def load_definition(self, record: PredictionRecord) -> tuple[Ensembler, bool]:
        """Return the ensembler that built `record`, and whether it was given the features."""
        refuse_test_only(record)
        ensembler_class = (ENSEMBLERS | {PostProcessing.name: PostProcessing}).get(record.method)
        definition = record.effective_params
        if ensembler_class and definition:
            return ensembler_class(**definition["options"]), definition["with_features"]
        if artifact := self._read_artifact(record):
            return artifact.fitted.ensembler, artifact.vectorizer is not None
        if ensembler_class is None or ensembler_class is PostProcessing:
            raise OofkitError(f"The ensembler of {record.name} was not saved. Build it again.")
        logger.warning("The options of %s were not saved, so the defaults apply.", record.name)
        if ensembler_class is Blend:
            return Blend(weights=tuple(record.weights.values())), False
        return ensembler_class(), False

    def compute_climb_path(self, records: list[PredictionRecord]) -> list[dict[str, float]]:
        """Return the weights after each step of a hill climb over `records`, without storing it."""
        if len(records := self._drop_corrupt(records)) <= 1:
            return []
        members, _ = self._load_members(records, with_features=False)
        fitted = fit_ensemble(HillClimbing(), members, self.competition.evaluator)
        return serialize_climb_path(fitted, [record.name for record in records])

    def list_required_members(self, record: PredictionRecord) -> list[str]:
        """Return the names of the members whose predictions `predict` reads."""
        artifact = self._load_artifact(record)
        return [artifact.member_names[index] for index in artifact.fitted.required_indices]

    def predict(
        self, record: PredictionRecord, member_predictions: Mapping[str, Array], table: pd.DataFrame
    ) -> Array:
        """Apply an ensemble to the rows of `table`. All arrays are `(rows, outputs)`, as stored."""
        artifact = self._load_artifact(record)
        names = artifact.member_names
        features = None
        if artifact.vectorizer is not None:
            features = artifact.vectorizer.transform(self._drop_id(table)).values.astype(np.float32)
        members = Members(len(names), lambda index: member_predictions[names[index]], features)
        metric = self.competition.evaluator.metric
        return metric.from_training_scale(artifact.fitted.predict(members, metric))

    def _load_subtrees(
        self, records: list[PredictionRecord], repeat: int
    ) -> dict[int, EnsembleTree]:
        subtrees = {}
        for index, record in enumerate(records):
            if record.kind == RecordKind.ENSEMBLE:
                ensembler, with_features = self.load_definition(record)
                members = self._find_members(record)
                oof_members, _ = self._load_members(members, repeat, with_features=with_features)
                subtrees[index] = EnsembleTree(
                    ensembler, oof_members, self._load_subtrees(members, repeat)
                )
        return subtrees

    def _load_members(
        self, records: list[PredictionRecord], repeat: int = 0, *, with_features: bool
    ) -> tuple[Members, Members]:
        """Return the verified records' predictions: OOF ones in `repeat`, and test ones."""

        @lru_cache(MAX_OPEN_MEMBERS)
        def load_member(index: int) -> Predictions:
            return self.store.load(records[index], is_verified=True)

        _, train_features, test_features = self._features if with_features else (None, None, None)
        return (
            Members(
                len(records), lambda index: load_member(index).get_repeat(repeat), train_features
            ),
            Members(len(records), lambda index: load_member(index).test, test_features),
        )

    @cached_property
    def _features(self) -> tuple[Vectorizer, Array, Array]:
        vectorizer = Vectorizer()
        values = vectorizer.fit_transform(self._drop_id(self.competition.table)).values
        train, others = np.split(values.astype(np.float32), [len(self.competition.train_ids)])
        return vectorizer, train, others[: len(self.competition.test_ids)]

    def _drop_id(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.drop(columns=self.competition.settings.id or [], errors="ignore")

    def _drop_corrupt(self, records: list[PredictionRecord]) -> list[PredictionRecord]:
        element_count = len(records) * len(self.competition.train_ids)
        results = map_in_threads(self.store.verify, records, element_count)
        return [record for record, is_valid in zip(records, results, strict=True) if is_valid]

    def _find_members(self, record: PredictionRecord) -> list[PredictionRecord]:
        versions = (self.store.find_record(name, key) for name, key in record.members.items())
        members = self._drop_corrupt([version for version in versions if version])
        if len(members) < len(record.members):
            raise CorruptRecordError(f"A member of {record.name} is corrupt. Build it again.")
        return members

    def _save_artifact(
        self, record: PredictionRecord, fitted: FittedEnsemble, *, with_features: bool
    ) -> _Artifact:
        vectorizer = self._features[0] if with_features else None
        artifact = _Artifact(fitted, list(record.members), vectorizer)
        if content := try_serialize_pipeline(artifact):
            with ignore_read_only():
                self.store.save_artifact(record.name, record.key, ARTIFACT_LABEL, content)
        return artifact

    def _read_artifact(self, record: PredictionRecord) -> _Artifact | None:
        content = self.store.load_artifact(record.name, record.key, ARTIFACT_LABEL)
        return None if content is None else pickle.loads(content)

    def _load_artifact(self, record: PredictionRecord) -> _Artifact:
        if artifact := self._read_artifact(record):
            return artifact
        ensembler, with_features = self.load_definition(record)
        logger.info("%s has no saved fit, so it is fitted again.", record.name)
        fits = []
        for repeat, evaluator in enumerate(self.competition.evaluator.repeats):
            members, _ = self._load_members(
                self._find_members(record), repeat, with_features=with_features
            )
            fits.append(fit_ensemble(ensembler, members, evaluator))
        fitted = FittedEnsemble.average(fits)
        return self._save_artifact(record, fitted, with_features=with_features)


def serialize_definition(ensembler: Ensembler, *, with_features: bool) -> dict[str, object]:
    """Return the JSON that `load_definition` reads, or nothing if an option is not JSON."""
    try:
        return json.loads(json.dumps({"options": vars(ensembler), "with_features": with_features}))
    except TypeError:
        return {}


def serialize_climb_path(fitted: FittedEnsemble, names: list[str]) -> list[dict[str, float]]:
    """Return the nonzero weights by member name, after each of the first hill-climbing steps."""
    return [
        {names[index]: float(weights[index]) for index in np.flatnonzero(weights)}
        for weights in fitted.climb_path[:MAX_STORED_CLIMB_STEPS]
    ]


def refuse_test_only(record: PredictionRecord) -> None:
    """Raise `OofkitError` if `record` has predictions only for the test file."""
    if not record.is_scored:
        raise OofkitError(
            f"{record.name} includes a test-only file, which has no predictions for other rows. "
            f"Use {next(iter(record.members))} instead."
        )
