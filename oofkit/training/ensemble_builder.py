"""Cached ensembles of stored prediction sets. Building one never trains a level-1 model."""

import time
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from oofkit.arrays import Array
from oofkit.competition import Competition
from oofkit.ensembles import (
    DEFAULT_ENSEMBLER,
    Blend,
    Ensembler,
    EnsembleTree,
    FittedEnsemble,
    PostProcessing,
)
from oofkit.ensembles.prediction_matrix import is_probability_range
from oofkit.errors import OofkitError, make_unknown_name_error
from oofkit.hashing import compute_digest, digest_bytes, digest_source
from oofkit.progress import Progress
from oofkit.store import (
    TEST_ONLY_METHOD,
    CorruptRecordError,
    Fingerprint,
    PredictionRecord,
    Predictions,
    PredictionStore,
    RecordKind,
    validate_record_name,
)
from oofkit.training.stored_ensembles import (
    StoredEnsembles,
    refuse_test_only,
    serialize_climb_path,
    serialize_definition,
)


class EnsembleBuilder(StoredEnsembles):
    """Builds the ensembles of one competition.

    With the recipe's `postprocessing`, `build_default` also builds a post-processed ensemble.
    """

    def __init__(
        self,
        competition: Competition,
        store: PredictionStore,
        postprocessing: PostProcessing | None = None,
    ) -> None:
        super().__init__(competition, store)
        self.postprocessing = postprocessing

    def resolve_members(self, names: Iterable[str]) -> list[PredictionRecord]:
        """Return the current records of `names`, which may be excluded or be ensembles."""
        records = self.store.get_current_records()
        unique_names = list(dict.fromkeys(names))
        for name in unique_names:
            if name not in records:
                raise make_unknown_name_error("record", name, records)
            refuse_test_only(records[name])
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
        has_probabilities = self.competition.evaluator.targets[0].objective.link == "logit"
        if has_probabilities and not is_probability_range(test.min(), test.max()):
            raise OofkitError(
                f"The test-only file ranges from {test.min():.3g} to {test.max():.3g}; "
                "expected probabilities."
            )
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
        source_digest = digest_source("ensembles", "evaluation", "metrics", "tasks")
        components = fingerprint.components | {"version of oofkit": source_digest}
        member_keys = {member.name: member.key for member in members}
        key = compute_digest(self.store.context, components, list(member_keys.items()))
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
                climb_path=serialize_climb_path(fitted, names),
                method=ensembler.name,
                effective_params=serialize_definition(ensembler, with_features=with_features),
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
                oof_members, test_members = self._load_members(
                    members, repeat, with_features=with_features
                )
                subtrees = {} if is_leak_free else self._load_subtrees(members, repeat)
                tree = EnsembleTree(ensembler, oof_members, subtrees)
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
