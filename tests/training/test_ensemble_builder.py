"""Stored ensembles: caching, saved fits, nesting, post-processing and test-only files."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import make_workspace

from oofkit import OofkitError
from oofkit.ensembles import Blend, HillClimbing, LinearStack, PostProcessing, XGBoostStack
from oofkit.paths import WorkspacePaths
from oofkit.store import PredictionRecord, Predictions, PredictionStore, RecordKind
from oofkit.training import EnsembleBuilder
from oofkit.training.ensemble_builder import read_ensemble_artifact


def make_builder(task="regression", metric=None, member_count=3):
    """Return a builder whose store holds noisy functions of the column `a`."""
    workspace = make_workspace(task, metric=metric)
    competition = workspace.competition
    evaluator = competition.evaluator
    store = PredictionStore(WorkspacePaths(workspace.path), competition.keys)
    for index in range(member_count):
        values = np.random.default_rng(index).normal(competition.table[["a"]], 0.5)
        values = 20 + 2 * values if task == "regression" else 1 / (1 + np.exp(-values))
        predictions = Predictions(*np.split(values, [len(evaluator.y)]), evaluator.oof_mask)
        record = PredictionRecord(
            name=f"model{index}",
            key=f"key{index}",
            kind=RecordKind.MODEL,
            cv_score=evaluator.score(predictions.oof),
            context=store.context,
        )
        store.save(record, predictions)
    return EnsembleBuilder(competition, store)


def predict_test_rows(builder, record, rows):
    artifact = read_ensemble_artifact(builder.store, record) or builder.refit_artifact(record)
    members = builder.resolve_members(artifact.required_names)
    predictions = {member.name: builder.store.load(member).test[rows] for member in members}
    table = builder.competition.test.iloc[rows].drop(columns="id")
    return artifact.predict(predictions, table, builder.competition.evaluator.metric)


@pytest.mark.parametrize(
    ("ensembler", "with_features"),
    [
        (LinearStack(), False),
        (Blend(weights=(2, 0, 1), space="rank"), False),
        (HillClimbing(steps=5, space="logit"), False),
        (XGBoostStack(rounds=5, params={"max_depth": 2}), True),
        (PostProcessing.from_recipe({"clip": (0.3, 0.8)}), False),
    ],
)
def test_predict_with_or_without_saved_fit_reproduces_test_rows(ensembler, with_features):
    builder = make_builder("binary")
    record, _ = builder.build(ensembler, with_features=with_features)
    expected = builder.store.load(record).test[[9, 2]]
    assert predict_test_rows(builder, record, [9, 2]) == pytest.approx(expected)
    builder.store.remove_artifacts(record.name, record.key)
    stored_record = builder.store.get_record(record.name)
    assert predict_test_rows(builder, stored_record, [9, 2]) == pytest.approx(expected)


def test_predict_blend_without_saved_options_uses_recorded_weights(caplog):
    builder = make_builder()
    record, _ = builder.build(Blend(weights=(3, 1, 0)))
    builder.store.remove_artifacts(record.name, record.key)
    predictions = predict_test_rows(builder, replace(record, effective_params={}), [0])
    assert predictions == pytest.approx(builder.store.load(record).test[:1])
    assert "options of blend were not saved" in caplog.text


def test_build_same_options_is_cached():
    builder = make_builder()
    results = [builder.build(HillClimbing(steps=steps)) for steps in (5, 6, 5)]
    assert [is_cached for _, is_cached in results] == [False, False, True]


def test_build_ensemble_as_member_is_current_and_cannot_contain_itself():
    builder = make_builder()
    builder.build(HillClimbing())
    builder.build(LinearStack(), builder.resolve_members(["climb", "model0"]), "a-final")
    members = builder.resolve_members(["a-final"])
    with pytest.raises(OofkitError, match="climb would contain itself"):
        builder.build(HillClimbing(), members)
    with pytest.raises(OofkitError, match="model1 is the name of a model"):
        builder.build(HillClimbing(), members, "model1")


def test_build_default_one_member_is_calibrated():
    assert make_builder(metric="pinball@0.9", member_count=1).build_default().name == "linear"


def test_build_default_postprocessing_is_listed_beside_the_stack():
    builder = make_builder()
    builder.postprocessing = PostProcessing.from_recipe({"round": 1})
    test = builder.store.load(builder.build_default()).test
    assert (test == builder.store.load(builder.store.get_record("linear")).test.round()).all()


def test_blend_test_predictions_is_weighted_excluded_and_not_reusable():
    builder = make_builder()
    base = builder.build_default()
    test = builder.store.load(base).test
    record = builder.blend_test_predictions(base, test + 4, 0.25, "blended")
    assert builder.store.load(record).test == pytest.approx(test + 1)
    assert record.exclusion_reason.startswith("unscored")
    with pytest.raises(OofkitError, match="includes a test-only file"):
        builder.resolve_members([record.name])
    with pytest.raises(OofkitError, match="weight must be"):
        builder.blend_test_predictions(base, test, 1.5, "blended")
