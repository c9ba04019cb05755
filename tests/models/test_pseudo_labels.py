"""Pseudo-labels change the fit, and cannot leak a fold's labels."""

import numpy as np
import pandas as pd
import pytest
from helpers import create_workspace, make_tables, make_workspace
from sklearn.neighbors import KNeighborsClassifier

from oofkit import OofkitError
from oofkit.features import TargetEncoding


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression", "several"])
def test_pseudo_labels_any_task_change_the_fit_and_predict_agrees(cli, task):
    workspace = make_workspace(task)
    plain_score = workspace.train("knn").record.cv_score
    cli("train", "knn", "--pseudo-labels", "--name", "pseudo", "--dir", "ws")
    score = workspace.show("pseudo").record.cv_score
    assert score.value != plain_score.value
    assert abs(score.value - plain_score.value) < 4 * plain_score.error
    workspace.pick("pseudo")
    expected = pd.read_csv("ws/submission.csv")
    pd.testing.assert_frame_equal(workspace.predict(make_tables(task)[1]), expected)


def test_pseudo_labels_random_target_scores_at_chance():
    # Each test row is next to a training row, so labels from another fold's model would leak.
    train = make_tables(row_count=600)[0]
    train["y"] = np.random.default_rng(1).integers(0, 2, len(train))
    test = train.drop(columns="y").assign(id=train.id + 1000, a=train.a + 1e-4)
    workspace = create_workspace((train, test, None), "auc", settings='folds = { kind = "plain" }')
    score = workspace.train(KNeighborsClassifier(1), pseudo_labels=True).record.cv_score
    assert abs(score.value - 0.5) < 3 * score.error


def test_pseudo_labels_with_refit_change_only_the_test_predictions():
    workspace = make_workspace("regression")
    for name in ("folds", "refit"):
        options = {"features": TargetEncoding(), "pseudo_labels": True, "refit": name == "refit"}
        workspace.train("knn", name, **options)
    expected = workspace.predictions("folds")
    predictions = workspace.predictions("refit")
    np.testing.assert_array_equal(predictions.oof, expected.oof)
    assert 0.95 < np.corrcoef(predictions.test.T, expected.test.T)[0, 1] < 0.9999


def test_pseudo_labels_with_time_folds_are_refused():
    settings = 'folds = { kind = "time", column = "id" }'
    workspace = create_workspace(make_tables(), "auc", settings=settings)
    with pytest.raises(OofkitError, match="cannot be combined with time folds"):
        workspace.train("knn", pseudo_labels=True)
