"""A fold's labels determine nothing about its own predictions."""

import numpy as np
import pandas as pd
import pytest
from helpers import QUICK_PARAMS, create_workspace, make_tables
from model_candidates import ALL_ENCODERS, TWO_FOLDS, make_candidates

from oofkit import Candidate, Workspace
from oofkit.search.recipes import titanic


def relabel_fold(workspace, fold, column, relabel):
    """Change one fold's labels but not the fold assignment, and return that fold's mask."""
    folds = workspace.competition.folds
    (stored_folds,) = [np.load(path) for path in workspace.path.glob("folds/*.npy")]
    train_path = workspace.path / "data" / "train.csv"
    train = pd.read_csv(train_path)
    train.loc[folds == fold, column] = relabel(train[column][folds == fold].to_numpy())
    train.to_csv(train_path, index=False)
    assert workspace.competition.folds is not folds
    for path in workspace.path.glob("folds/*.npy"):
        np.save(path, stored_folds)
    return folds == fold


def train_oof(workspace, candidates):
    results = workspace.train_all(candidates)
    assert len(results) == len(candidates)
    return {result.name: workspace.predictions(result.name).oof for result in results}


def assert_only_other_folds_changed(before, after, fold_mask):
    for name, oof in before.items():
        assert (after[name][fold_mask] == oof[fold_mask]).all(), name
        assert (after[name][~fold_mask] != oof[~fold_mask]).any(), name


@pytest.mark.parametrize(("task", "metric"), [("binary", "auc"), ("regression", "rmse")])
def test_every_model_after_relabeling_a_fold_keeps_its_predictions(task, metric):
    train, test, sample = make_tables(task, row_count=240)
    train, test = (table.assign(shop="s" + (table.id % 30).astype(str)) for table in (train, test))
    workspace = create_workspace((train, test, sample), metric, settings=TWO_FOLDS)
    early_stopping_params = {"learning_rate": 0.3}
    candidates = [
        *make_candidates(features=ALL_ENCODERS),
        Candidate("xgboost", "early-stopping", params=early_stopping_params, max_columns=2),
        Candidate("lightgbm", "margin", start_from="splines", refit=True, seeds=2),
    ]
    before = train_oof(workspace, candidates)
    fold_mask = relabel_fold(workspace, 1, "y", lambda y: y[::-1])
    assert_only_other_folds_changed(before, train_oof(workspace, candidates), fold_mask)


def test_group_features_after_relabeling_a_fold_keep_their_values():
    workspace = Workspace.create("titanic")
    candidates = [
        Candidate("rule", name, features=[titanic.features, lambda table, name=name: table[[name]]])
        for name in ("party_lived", "party_died", "woman_child_rule")
    ]
    before = train_oof(workspace, candidates)
    fold_mask = relabel_fold(workspace, 0, "Survived", lambda y: 1 - y)
    assert_only_other_folds_changed(before, train_oof(workspace, candidates), fold_mask)


def test_every_encoder_on_a_random_target_scores_at_chance():
    train, test, sample = make_tables(row_count=1500)
    rng = np.random.default_rng(1)
    train["y"] = rng.permutation(train.y)
    for table in (train, test):
        table["shop"] = [f"s{index}" for index in rng.integers(0, 400, len(table))]
    workspace = create_workspace((train, test, sample), "auc")
    assert workspace.train("lightgbm", features=ALL_ENCODERS, params=QUICK_PARAMS).score < 0.54
