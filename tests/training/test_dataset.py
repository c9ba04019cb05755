"""The rows, labels and weights that each fold trains on."""

import numpy as np
import pytest
from helpers import create_workspace, make_tables
from model_candidates import ALL_ENCODERS, TWO_FOLDS

from oofkit import Candidate, Features


@pytest.mark.parametrize("mode", ["rows", "columns"])
def test_original_dataset_improves_the_score_and_is_never_validated(mode):
    train, test, sample = make_tables("regression", row_count=150)
    original = make_tables("regression", 3000, seed=1)[0]
    for table in (train, test, original):
        table["code"] = np.random.default_rng(0).permutation(150)[table.id % 150]
    for table in (train, original):
        table["y"] = np.sin(table.code * 99)
    workspace = create_workspace((train, test, sample), "r2", settings='original = "source.csv"\n')
    original.to_csv(workspace.path / "data" / "source.csv", index=False)
    params = {"n_estimators": 5, "max_features": 1.0}
    assert workspace.train("forest", params=params, features=Features(original="none")).score < 0.3
    assert workspace.train("forest", params=params, features=Features(original=mode)).score > 0.7
    assert len(workspace.predictions("forest").oof) == 150


def test_zero_weight_rows_change_no_model_or_encoding():
    train, test, sample = make_tables("regression")
    train, test = (table.assign(shop="s" + (table.id % 9).astype(str)) for table in (train, test))
    train["weight"] = (train.id % 4 > 0).astype(int)
    settings = 'weight = "weight"\n' + TWO_FOLDS
    candidates = [Candidate(name, features=ALL_ENCODERS) for name in ("knn", "kernel")]
    predictions = []
    for name, noise in (("clean", 0), ("corrupt", 1000 * train.b)):
        tables = (train.assign(y=train.y + noise * (1 - train.weight)), test, sample)
        workspace = create_workspace(tables, "rmse", name, settings)
        results = workspace.train_all(candidates)
        predictions.append([workspace.predictions(result.name).test for result in results])
    assert len(predictions[0]) == len(candidates)
    np.testing.assert_array_equal(*predictions)


@pytest.mark.parametrize("features", [None, ALL_ENCODERS], ids=["plain", "encoded"])
def test_each_target_trains_on_its_labeled_rows(features):
    train, test, sample = make_tables("regression")
    train["y"] = (3 * train.a).mask(train.id % 10 == 1)
    train["z"] = train.b.where(train.id % 5 == 1)
    workspace = create_workspace((train, test, sample.assign(z=0)), "rmse", settings=TWO_FOLDS)
    workspace.train("logistic", features=features)
    errors = workspace.predictions("logistic").test - np.c_[3 * test.a, test.b]
    assert np.abs(errors).mean(axis=0) == pytest.approx([0, 0], abs=0.2)
