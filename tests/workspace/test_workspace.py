"""Saved models and stored records, through the commands."""

from pathlib import Path

import pandas as pd
import pytest
from helpers import QUICK_PARAMS, make_tables, make_workspace, read_submission


def test_predict_command_test_file_equals_submission(cli):
    workspace = make_workspace("multiclass")
    workspace.train_all(["knn", "logistic"])
    cli("predict", "ws-files/test.csv", "--dir", "ws", "--output", "new.csv")
    expected = pd.read_csv("ws/submission.csv")
    pd.testing.assert_frame_equal(pd.read_csv("new.csv"), expected)
    pd.testing.assert_frame_equal(workspace.predict(make_tables("multiclass")[1]), expected)


def test_predict_command_replaces_only_its_earlier_output(cli):
    make_workspace().train_all(["knn", "logistic"])
    arguments = ["predict", "ws-files/test.csv", "--dir", "ws", "--output"]
    cli(*arguments, "new.csv", "--name", "knn")
    knn_content = Path("new.csv").read_bytes()
    cli(*arguments, "new.csv", "--name", "logistic")
    assert Path("new.csv").read_bytes() != knn_content
    cli(*arguments, "ws-files/test.csv", expected_error="Nothing was written")
    assert "colour" in pd.read_csv("ws-files/test.csv")


def test_remove_models_keeps_predictions_and_predict_refits(cli):
    workspace = make_workspace()
    workspace.train_all(["knn", "logistic"])
    assert workspace.show("knn").model_size_bytes > 0
    cli("remove", "--models", "--dir", "ws")
    assert workspace.show("knn").model_size_bytes == 0
    result = cli("predict", "ws-files/test.csv", "--dir", "ws", "--output", "new.csv")
    assert "refitted" in result.stderr
    expected = read_submission(workspace).y.astype(float).to_numpy()
    assert pd.read_csv("new.csv").y.to_numpy() == pytest.approx(expected)


def test_train_record_name_reuses_its_definition(cli):
    workspace = make_workspace()
    workspace.train("lightgbm", "narrow", params=QUICK_PARAMS, features=lambda table: table[["a"]])
    assert workspace.train("narrow").cached
    cli("train", "narrow", "--seeds", 2, "--name", "narrow-2", "--dir", "ws")
    record = workspace.show("narrow-2").record
    assert record.params == workspace.show("narrow").record.params
    assert record.feature_names == ["a"]


def test_train_record_name_after_recipe_edit_uses_new_features():
    workspace = make_workspace()
    recipe_file = workspace.path / "recipe.py"
    recipe_file.write_text("def features(table): return table[['a', 'b']]\n")
    workspace.train("logistic", "linear-model")
    recipe_file.write_text("def features(table): return table[['b']]\n")
    assert workspace.train("linear-model").record.feature_names == ["b"]
