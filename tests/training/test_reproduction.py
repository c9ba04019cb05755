"""Records as models: training them again without the clock, and restoring their pipelines."""

import json

import numpy as np
import pytest
from helpers import make_workspace
from sklearn.linear_model import Ridge

from oofkit import Candidate, Features, OofkitError
from oofkit.features import TargetEncoding, TextNgrams
from oofkit.training import rebuild_candidate


def add_product(table):
    return table.assign(product=table.a * table.b)


@pytest.fixture
def workspace():
    return make_workspace("regression")


@pytest.fixture
def limited_record(workspace):
    options = {"features": TargetEncoding(), "params": {"eta": 0.2}, "seconds": 5}
    return workspace.train("lightgbm", "limited", **options).record


def test_rebuild_candidate_time_limited_record_repeats_its_predictions(workspace, limited_record):
    candidate = rebuild_candidate(limited_record, limited_record.context, {"name": "repeat"})
    assert candidate.seconds is None
    assert candidate.params["rounds"] == limited_record.effective_params["rounds"]
    workspace.train(candidate)
    expected_oof = workspace.predictions("limited").oof
    np.testing.assert_allclose(workspace.predictions("repeat").oof, expected_oof)


def test_rebuild_candidate_requested_params_override_the_replay(workspace, limited_record):
    result = workspace.train("limited", "short", params={"n_estimators": 2})
    assert result.record.effective_params["rounds"] == 2
    assert "colour" in limited_record.feature_names


def test_rebuild_candidate_user_code_without_time_limit_is_cached(workspace):
    workspace.train(Ridge(3), "custom", features=add_product)
    assert workspace.train("custom").cached


def test_built_in_candidate_round_trips_through_json():
    features = Features(TargetEncoding(numbers=True), TextNgrams(), original="columns")
    candidate = Candidate("mlp", "wide", features=features, params={"width": 8}, refit=0.5)
    assert Candidate.from_json(json.loads(json.dumps(candidate.to_json()))) == candidate


@pytest.mark.parametrize(
    "candidate",
    [
        Candidate(Ridge()),
        Candidate("ridge", features=add_product),
        Candidate("mlp", params={"layers": (8, 8)}),
        Candidate("lightgbm", params={"eta": np.float64(0.1)}),
    ],
)
def test_candidate_that_json_would_change_has_no_json_form(candidate):
    assert candidate.to_json() is None


def test_rebuild_candidate_ensemble_is_refused(workspace):
    workspace.train_all(["knn", "logistic"])
    record = workspace.blend(name="mean").record
    with pytest.raises(OofkitError, match="an ensemble"):
        workspace.train(record.name)


def test_restore_artifacts_removed_models_predict_as_before(workspace, limited_record):
    expected_predictions = workspace.predictions("limited").test[:, 0]
    workspace._context.store.remove_artifacts("limited", limited_record.key)
    predictions = workspace.predict(workspace.competition.test, "limited")
    np.testing.assert_allclose(predictions.y.astype(float), expected_predictions)
    assert workspace.show("limited").record.key == limited_record.key
