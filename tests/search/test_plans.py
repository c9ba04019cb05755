"""Fixed plans."""

from pathlib import Path

import numpy as np
import pytest
from helpers import get_leaderboard_names, make_workspace, read_submission
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.model_selection import KFold
from sklearn.svm import SVC
from xgboost import XGBClassifier

from oofkit import Workspace
from oofkit.search.recipes import titanic


def get_modification_times():
    return {path: path.stat().st_mtime_ns for path in Path("titanic").glob("[ps]*/**/*.*")}


def test_default_plan_titanic_runs_offline_and_repeat_fits_nothing(fake_kaggle, python):
    fake_kaggle.reset()
    first_run = python("-m", "oofkit", "run", "titanic")
    assert "oofkit submit --dir titanic" in first_run.stdout
    assert "warning" not in first_run.output.lower()
    assert not fake_kaggle.calls
    modification_times = get_modification_times()
    submission = Path("titanic/submission.csv").read_bytes()
    assert python("-m", "oofkit", "run", "titanic").stderr.count("cached") == 5
    assert get_modification_times() == modification_times
    assert Path("titanic/submission.csv").read_bytes() == submission
    leaderboard = Workspace("titanic").board()
    scores = {record.name: record.score for record in leaderboard}
    assert leaderboard.selected_name == "regularised-blend"
    assert scores["woman-child-rule"] > 0.81
    assert scores["regularised-blend"] > 0.82
    assert read_submission(Workspace("titanic")).Survived.isin(["0", "1"]).sum() == 418


def test_notebook_stack_plan_equals_plain_loops(cli):
    cli("run", "titanic", "--plan", "notebook-stack")
    workspace = Workspace("titanic")
    X = titanic.make_notebook_features(workspace.competition.table).to_numpy(float)
    y = workspace.competition.y
    assert X.shape == (1309, 11)
    assert np.bincount(workspace.competition.folds).tolist() == [179, 178, 178, 178, 178]
    trees = ExtraTreesClassifier(500, max_depth=8, min_samples_leaf=2, random_state=0)
    for name, model in {"svm": SVC(kernel="linear", C=0.025), "extra-trees": trees}.items():
        oof = np.zeros(891)
        test = np.zeros(418)
        for train_indices, validation_indices in KFold(5).split(y):
            model.fit(X[train_indices], y[train_indices])
            oof[validation_indices] = model.predict(X[validation_indices])
            test += model.predict(X[891:]) / 5
        assert (workspace.predictions(name).oof[:, 0] == oof).all()
        assert workspace.predictions(name).test[:, 0] == pytest.approx(test)
    members = [workspace.predictions(name) for name in workspace.show("stack").record.members]
    level_2 = XGBClassifier(
        n_estimators=2000, max_depth=4, min_child_weight=2, gamma=0.9, subsample=0.8,
        colsample_bytree=0.8, random_state=0,
    ).fit(np.hstack([member.oof for member in members]), y)  # fmt: skip
    expected = level_2.predict_proba(np.hstack([member.test for member in members]))[:, 1]
    assert len(members) == 5
    assert workspace.predictions("stack").test[:, 0] == pytest.approx(expected, abs=1e-5)


def test_blend_climb_plan_stores_four_models_and_two_ensembles(cli):
    workspace = make_workspace()
    cli("run", "--dir", "ws", "--plan", "blend-climb")
    expected = {"logistic", "forest", "xgboost", "lightgbm", "blend", "climb"}
    assert get_leaderboard_names(workspace) == expected
    assert set(workspace.show("blend").record.weights.values()) == {0.25}
