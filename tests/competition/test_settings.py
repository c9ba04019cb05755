"""competition.toml: inferred values, overrides and invalid settings."""

import re

import numpy as np
import pytest
from helpers import create_workspace, make_tables, make_workspace

from oofkit import OofkitError, Workspace


def test_settings_after_inference_are_written_for_editing():
    workspace = make_workspace()
    workspace.train("knn")
    path = workspace.path / "competition.toml"
    for line in ('id = "id"', 'target = ["y"]', 'task = "binary"', 'format = "probability"'):
        assert line in path.read_text()
    path.write_text(path.read_text() + 'drop = ["a"]  # a comment\n')
    assert "a" not in workspace.competition.table
    assert "# a comment" in path.read_text()
    path.write_text(path.read_text() + "metrik = 1\n")
    with pytest.raises(OofkitError, match="Did you mean 'metric'"):
        workspace.board()


def test_positive_class_when_edited_flips_the_labels():
    workspace = make_workspace()
    y = workspace.competition.y
    path = workspace.path / "competition.toml"
    path.write_text(path.read_text().replace('positive_class = "1"', 'positive_class = "0"'))
    for _ in range(2):
        assert (Workspace(workspace.path).competition.y == 1 - y).all()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('folds = { kind = "plain", colum = "a" }', "Did you mean 'folds.column'"),
        ('folds = { kind = "plain", column = "a" }', "folds.column = 'a' has no effect"),
        ('folds = { kind = "time", column = "a", repeats = 2 }', "folds.repeats = 2 has no effect"),
        ('folds = { kind = "group" }', "needs folds.column"),
        ('folds = { kind = "group", column = "a", part = "day" }', "needs dates"),
        ('folds = { kind = "time", column = "colour" }', "Time folds need dates or numbers"),
        ('folds = { kind = "time", column = "id", gap = 200 }', "no training rows"),
        ('folds = { kind = "time", column = "id", frequency = "daily" }', "got 'daily'"),
        ("folds = { horizon = 7 }", "folds.horizon = 7 has no effect"),
        ("folds = { seed = 99999999999 }", "folds.seed must be less than or equal to 4294967295"),
        ("folds = 5", "folds must be a table"),
        ('join = [{ file = "test.csv", on = [] }]', "join.on must name at least one column"),
        ('join = [{ on = "id" }]', "join.file is required"),
        ("weight_values = { a = 2 }", "weight_values has no effect without weight"),
        ('weight = "y"', "'y' is the target, so each class needs a weight"),
        ('weight = "a"', "must be numbers from 0 up"),
        ('drop = ["y"]', "drop names 'y', which is the target"),
        ('categorical = ["color"]', "Did you mean 'colour'"),
        ('categorical = "a"\ntext = "a"', "in both categorical and text"),
        ('positive_class = "2"', "Unknown positive_class for y '2'"),
        ('train = "../competition.toml"', "Unknown file in data/"),
    ],
)
def test_setting_when_invalid_or_ineffective_is_refused(line, message):
    workspace = create_workspace(make_tables(), "auc", settings=line + "\n")
    with pytest.raises(OofkitError, match=re.escape(message)):
        workspace.board()


def test_weight_from_target_gives_class_weights():
    settings = 'weight = "y"\nweight_values = { 1 = 4 }\n'
    competition = create_workspace(make_tables(), "logloss", settings=settings).competition
    assert (competition.evaluator.sample_weight == np.where(competition.y, 4, 1)).all()


def test_encoding_when_declared_applies_to_every_file():
    tables = [table.replace("red", "röd") for table in make_tables()]
    workspace = create_workspace(tables, "auc", settings='encoding = "cp1252"\n')
    for path in (workspace.path / "data").glob("*.csv"):
        path.write_bytes(path.read_text("utf-8").encode("cp1252"))
    assert "röd" in set(workspace.competition.test.colour)


def test_categorical_when_declared_changes_the_data_key():
    declared = create_workspace(make_tables(), "auc", "declared", 'categorical = ["A"]\n')
    assert declared.competition.settings.categorical == ["a"]
    assert declared.competition.keys["data"] != make_workspace().competition.keys["data"]
