"""Cached ensembles of stored prediction sets. Building one never trains a level-1 model."""

import json
import logging
import pickle
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
import pandas as pd

from oofkit.arrays import Array
from oofkit.competition import Competition
from oofkit.ensembles import (
    DEFAULT_ENSEMBLER,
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
from oofkit.errors import OofkitError, make_unknown_name_error
from oofkit.features import Vectorizer
from oofkit.features.serialization import try_serialize_pipeline
from oofkit.file_io import ignore_read_only
from oofkit.hashing import compute_digest, digest_bytes
from oofkit.metrics import Metric
from oofkit.progress import Progress
from oofkit.store import (
    TEST_ONLY_METHOD,
    CacheKey,
    CorruptRecordError,
    Fingerprint,
    PredictionRecord,
    Predictions,
    PredictionStore,
    RecordKind,
    validate_record_name,
)

logger = logging.getLogger("oofkit")

ARTIFACT_LABEL = "ensemble"
# Each member holds three memory maps, and macOS allows 256 open files by default.
MAX_OPEN_MEMBERS = 48
# The default step count. Every listing of the leaderboard reads the path, in the manifest.
MAX_STORED_CLIMB_STEPS = 100


@dataclass(frozen=True)
class EnsembleArtifact:
    """A fitted ensemble, with its members' names in order and the vectorizer of its features."""

    fitted: FittedEnsemble
    member_names: list[str]
    vectorizer: Vectorizer | None

    @property
    def required_names(self) -> list[str]:
        """The members whose predictions `predict` reads."""
        return [self.member_names[index] for index in self.fitted.required_indices]

    def predict(
        self, member_predictions: Mapping[str, Array], table: pd.DataFrame, metric: Metric
    ) -> Array:
        """Predict the rows of `table`, which has no id. All arrays are `(rows, outputs)`."""
        names = self.member_names
        features = None
        if self.vectorizer is not None:
            features = self.vectorizer.transform(table).values.astype(np.float32)
        members = Members(len(names), lambda index: member_predictions[names[index]], features)
        return metric.from_training_scale(self.fitted.predict(members, metric))


def read_ensemble_artifact(
    store: PredictionStore, record: PredictionRecord
) -> EnsembleArtifact | None:
    """Return the saved fit of an ensemble, or None if it is missing or cannot be loaded."""
    _refuse_test_only(record)
    if content := store.load_artifact(record.name, record.key, ARTIFACT_LABEL):
        with suppress(Exception):  # Unpickling under other versions may raise anything.
            return pickle.loads(content)
    return None


class EnsembleBuilder:
    """Builds and reads the ensembles of one competition.

    With the recipe's `postprocessing`, `build_default` also builds a post-processed ensemble.
    """

    def __init__(
        self,
        competition: Competition,
        store: PredictionStore,
        postprocessing: PostProcessing | None = None,
    ) -> None:
        self.competition = competition
        self.store = store
        self.postprocessing = postprocessing

    def resolve_members(self, names: Iterable[str]) -> list[PredictionRecord]:
        """Return the current records of `names`, which may be excluded or be ensembles."""
        records = self.store.get_current_records()
        unique_names = list(dict.fromkeys(names))
        for name in unique_names:
            if name not in records:
                raise make_unknown_name_error("record", name, records)
            _refuse_test_only(records[name])
        return [records[name] for name in unique_names]

    def build(
        self,
        ensembler: Ensembler,
        members: list[PredictionRecord] | None = None,
        name: str = "",
        *,
        with_features: bool = False,
    ) -> tuple[PredictionRecord, bool]:
        """Store an ensemble, by default of all eligible records. Also return if it was cached."""
        if not isinstance(ensembler, Ensembler):
            raise OofkitError(
                f"ensembler must be an Ensembler instance; got {ensembler!r:.60}. "
                "Use `linear`, `climb`, `stack` or `blend`."
            )
        if members is None:
            members = self._drop_corrupt(self.store.get_eligible_records())
        elif len(self._drop_corrupt(members)) < len(members):
            raise CorruptRecordError("A member is corrupt. Train or add it again, or omit it.")
        return self._build_verified(ensembler, members, name, with_features=with_features)

    def build_default(self, without: str = "") -> PredictionRecord | None:
        """Return the default ensemble of the eligible records but `without`, or the only one."""
        eligible_records = self.store.get_eligible_records()
        members = self._drop_corrupt([r for r in eligible_records if r.name != without])
        if not members:
            return None
        record = members[0]
        if len(members) > 1 or self.competition.evaluator.metric.needs_calibration:
            record, _ = self._build_verified(DEFAULT_ENSEMBLER, members)
        if self.postprocessing is not None:
            record, _ = self._build_verified(self.postprocessing, members)
        return record

    def blend_test_predictions(
        self, record: PredictionRecord, test: Array, weight: float, name: str
    ) -> PredictionRecord:
        """Store `record` with `test` blended in at `weight`, excluded because it is unscored."""
        metric = self.competition.evaluator.metric
        if not 0 < weight <= 1:
            raise OofkitError(f"weight must be above 0 and at most 1; got {weight}.")
        if not np.isfinite(test).all():
            raise OofkitError("The test-only file has missing values or infinities.")
        objective = self.competition.evaluator.targets[0].objective
        objective.validate_range("The test-only file", test.min(), test.max())
        self._validate_name(name, [record])
        predictions = self.store.load(record)
        scaled = [metric.to_training_scale(values) for values in (predictions.test, test)]
        blended = metric.from_training_scale(np.average(scaled, 0, [1 - weight, weight]))
        blended_record = PredictionRecord(
            name=name,
            key=compute_digest(record.name, record.key, digest_bytes(blended.tobytes())),
            kind=RecordKind.ENSEMBLE,
            cv_score=record.cv_score,
            context=self.store.context,
            members={record.name: record.key},
            weights={record.name: 1 - weight},
            method=TEST_ONLY_METHOD,
            exclusion_reason=f"unscored: {weight:.0%} of it is a test-only file, and the score is "
            f"that of {record.name}",
            verified_folds=False,
        )
        return self.store.save(blended_record, replace(predictions, test=blended))

    def load_definition(self, record: PredictionRecord) -> tuple[Ensembler, bool]:
        """Return the ensembler that built `record`, and whether it was given the features."""
        _refuse_test_only(record)
        ensembler_class = (ENSEMBLERS | {PostProcessing.name: PostProcessing}).get(record.method)
        definition = record.effective_params
        if ensembler_class and definition:
            return ensembler_class(**definition["options"]), definition["with_features"]
        if artifact := read_ensemble_artifact(self.store, record):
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
        tree, _ = self._load_tree((HillClimbing(), False), records)
        fitted = fit_ensemble(tree.ensembler, tree.members, self.competition.evaluator)
        return _serialize_climb_path(fitted, [record.name for record in records])

    def refit_artifact(self, record: PredictionRecord) -> EnsembleArtifact:
        """Fit an ensemble again on its members' stored predictions, and save the fit."""
        ensembler, with_features = self.load_definition(record)
        logger.info("%s has no usable saved fit, so it is fitted again.", record.name)
        fits = []
        for repeat, evaluator in enumerate(self.competition.evaluator.repeats):
            tree, _ = self._load_tree(
                (ensembler, with_features), self._find_members(record), repeat
            )
            fits.append(fit_ensemble(ensembler, tree.members, evaluator))
        fitted = FittedEnsemble.average(fits)
        return self._save_artifact(record, fitted, with_features=with_features)

    def _build_verified(
        self,
        ensembler: Ensembler,
        members: list[PredictionRecord],
        name: str = "",
        *,
        with_features: bool = False,
    ) -> tuple[PredictionRecord, bool]:
        if not members:
            raise OofkitError(
                "There is no prediction set to ensemble. Run `oofkit train` or `oofkit add` first."
            )
        name = name or ensembler.name
        self._validate_name(name, members)
        fingerprint = Fingerprint(self.store.paths.root)
        fingerprint.add("options", (ensembler, with_features))
        member_keys = {member.name: member.key for member in members}
        components = fingerprint.components | {"members": compute_digest([*member_keys.items()])}
        key = CacheKey(self.store.context, components).digest
        with self.store.get_lock(name, key):
            record = self.store.find_record(name, key)
            if record and self.store.verify(record):
                self.store.activate(record)
                return record, True
            start_time = time.monotonic()
            predictions, fitted = self._cross_fit(ensembler, members, with_features=with_features)
            names = list(member_keys)
            record = PredictionRecord(
                name=name,
                key=key,
                kind=RecordKind.ENSEMBLE,
                cv_score=self.competition.evaluator.score(predictions.scored_oof),
                context=self.store.context,
                key_components=components,
                members=member_keys,
                weights=dict(zip(names, fitted.weights.tolist(), strict=True)),
                climb_path=_serialize_climb_path(fitted, names),
                method=ensembler.name,
                effective_params=_serialize_definition(ensembler, with_features=with_features),
                verified_folds=all(member.verified_folds for member in members),
                seconds=time.monotonic() - start_time,
            )
            self._save_artifact(record, fitted, with_features=with_features)
            return self.store.save(record, predictions), False

    def _cross_fit(
        self, ensembler: Ensembler, members: list[PredictionRecord], *, with_features: bool
    ) -> tuple[Predictions, FittedEnsemble]:
        evaluator = self.competition.evaluator
        # A blend reads no labels, and a time fold's training rows never saw its labels.
        is_leak_free = isinstance(ensembler, Blend) or evaluator.cv_plan.is_time_ordered
        results = []
        with Progress() as progress:
            for repeat, repeat_evaluator in enumerate(evaluator.repeats):
                tree, test_members = self._load_tree(
                    (ensembler, with_features), members, repeat, is_nested=not is_leak_free
                )
                results.append(tree.cross_fit(repeat_evaluator, progress.update))
        oof, fits = zip(*results, strict=True)
        fitted = FittedEnsemble.average(fits)
        test = fitted.predict(test_members, evaluator.metric)
        return Predictions.from_training_scale(evaluator, np.stack(oof), test), fitted

    def _validate_name(self, name: str, members: list[PredictionRecord]) -> None:
        versions = self.store.list_versions(validate_record_name(name))
        if any(version.kind != RecordKind.ENSEMBLE for version in versions[:1]):
            raise OofkitError(f"{name} is the name of a model. Choose another with --name.")
        for member in members:
            if member.name == name:
                raise OofkitError(f"{name} would contain itself. Choose another name with --name.")
            if member.members:
                self._validate_name(name, self._find_members(member))

    def _load_tree(
        self,
        definition: tuple[Ensembler, bool],
        records: list[PredictionRecord],
        repeat: int = 0,
        *,
        is_nested: bool = False,
    ) -> tuple[EnsembleTree, Members]:
        """Return the tree of verified records' OOF predictions in `repeat`, and their test ones."""

        @lru_cache(MAX_OPEN_MEMBERS)
        def load_member(index: int) -> Predictions:
            return self.store.load(records[index], is_verified=True)

        subtrees = {}
        for index, record in enumerate(records):
            if is_nested and record.kind == RecordKind.ENSEMBLE:
                arguments = (self.load_definition(record), self._find_members(record), repeat)
                subtrees[index], _ = self._load_tree(*arguments, is_nested=True)
        ensembler, with_features = definition
        _, X_train, X_test = self._features if with_features else (None, None, None)
        oof = Members(len(records), lambda index: load_member(index).get_repeat(repeat), X_train)
        test = Members(len(records), lambda index: load_member(index).test, X_test)
        return EnsembleTree(ensembler, oof, subtrees), test

    @cached_property
    def _features(self) -> tuple[Vectorizer, Array, Array]:
        vectorizer = Vectorizer()
        table = self.competition.table.drop(
            columns=self.competition.settings.id or [], errors="ignore"
        )
        values = vectorizer.fit_transform(table).values
        train, others = np.split(values.astype(np.float32), [len(self.competition.train_ids)])
        return vectorizer, train, others[: len(self.competition.test_ids)]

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
    ) -> EnsembleArtifact:
        vectorizer = self._features[0] if with_features else None
        artifact = EnsembleArtifact(fitted, list(record.members), vectorizer)
        if content := try_serialize_pipeline(artifact):
            with ignore_read_only():
                self.store.save_artifact(record.name, record.key, ARTIFACT_LABEL, content)
        return artifact


def _serialize_definition(ensembler: Ensembler, *, with_features: bool) -> dict[str, object]:
    """Return the JSON that `load_definition` reads, or nothing if an option is not JSON."""
    try:
        return json.loads(json.dumps({"options": vars(ensembler), "with_features": with_features}))
    except TypeError:
        return {}


def _serialize_climb_path(fitted: FittedEnsemble, names: list[str]) -> list[dict[str, float]]:
    """Return the nonzero weights by member name, after each of the first hill-climbing steps."""
    return [
        {names[index]: float(weights[index]) for index in np.flatnonzero(weights)}
        for weights in fitted.climb_path[:MAX_STORED_CLIMB_STEPS]
    ]


def _refuse_test_only(record: PredictionRecord) -> None:
    """Raise `OofkitError` if `record` has predictions only for the test file."""
    if not record.is_scored:
        raise OofkitError(
            f"{record.name} includes a test-only file, which has no predictions for other rows. "
            f"Use {next(iter(record.members))} instead."
        )
