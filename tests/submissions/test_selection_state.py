"""Which record submission.csv holds, and which ones `submit` refuses."""

import pandas as pd
import pytest
from fake_kaggle import KEY, USER
from helpers import make_tables, make_workspace, read_submission


@pytest.fixture
def kaggle(fake_kaggle, monkeypatch):
    fake_kaggle.reset()
    fake_kaggle.archives["ws-files"] = b""
    monkeypatch.setenv("KAGGLE_USERNAME", USER)
    monkeypatch.setenv("KAGGLE_KEY", KEY)
    return fake_kaggle


def test_selection_default_ensemble_is_replaced_only_by_significant_winner():
    workspace = make_workspace("regression")
    workspace.train_all(["knn", "logistic", "splines"])
    workspace.climb()
    assert workspace.pick().record.name == "linear"
    workspace.remove("logistic", "splines")
    for name in ("knn", "logistic"):
        workspace.train(name, features=lambda table: table[["b"]])
    assert "is the default" in workspace.pick().reason
    workspace.stack(features=True)
    assert workspace.pick().record.name == "stack"
    assert "better than the default" in workspace.pick().reason
    assert pd.to_numeric(read_submission(workspace).y).corr(make_tables()[1].a) > 0.6


def test_manual_selection_lasts_until_leaderboard_changes():
    workspace = make_workspace()
    workspace.train_all(["knn", "logistic"])
    workspace.pick("knn")
    workspace.train("logistic")
    workspace.linear()
    workspace.report()
    assert workspace.board().selected_name == "knn"
    workspace.train("logistic", params={"alpha": 3})
    assert workspace.board().selected_name != "knn"


def test_pick_without_name_ends_manual_selection():
    workspace = make_workspace()
    workspace.train_all(["knn", "logistic"])
    workspace.pick("knn")
    assert workspace.pick().record.name != "knn"


def test_submit_stale_record_is_refused_unless_named(cli, kaggle):
    workspace = make_workspace()
    workspace.train("logistic")
    submission = (workspace.path / "submission.csv").read_bytes()
    (workspace.path / "recipe.py").write_text("def features(table): return table[['b']]\n")
    cli("submit", "--dir", "ws", expected_error="stale")
    assert not kaggle.uploads
    cli("submit", "logistic", "--dir", "ws")
    assert kaggle.uploads == [submission]


def test_submit_constant_is_refused_unless_named(cli, kaggle):
    make_workspace().train("constant")
    cli("submit", "--dir", "ws", expected_error="constant prediction")
    assert not kaggle.uploads
    cli("submit", "constant", "--dir", "ws")
    assert len(kaggle.uploads) == 1
