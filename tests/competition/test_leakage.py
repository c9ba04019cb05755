"""Columns and original rows that can only leak."""

import numpy as np
import pandas as pd
import pytest
from helpers import create_workspace, make_tables

ROWS = np.arange(400)


def load_sorted(name, values, settings=""):
    """Load a competition whose training rows are sorted by class."""
    train, test, sample = make_tables()
    values = np.asarray(values)
    train = train.sort_values("y").assign(**{name: values[:300]})
    test = test.assign(**{name: values[300:]})
    return create_workspace(
        (train, test, sample.assign(id=test.id)), "auc", settings=settings
    ).competition


@pytest.mark.parametrize(
    "values",
    [
        ROWS,
        ROWS % 300,
        ROWS * 10,
        np.r_[0:600:2, 1:200:2] * 2 // 3,
        [f"R-{row:05}" for row in ROWS],
        [f"train_{row}" if row < 300 else f"test_{row - 300}" for row in ROWS],
    ],
)
def test_row_counter_is_excluded_and_is_not_a_time(values):
    competition = load_sorted("x", values)
    assert "x" not in competition.table
    assert competition.settings.folds.kind == "stratified"
    assert "Excluded x: row counter" in "".join(competition.summary)


@pytest.mark.parametrize("values", [np.random.default_rng(0).permutation(400), ROWS % 20])
def test_integer_feature_is_not_a_row_counter(values):
    assert "x" in load_sorted("x", values).table


def test_row_counter_listed_in_keep_is_a_feature():
    assert "x" in load_sorted("x", ROWS % 300, 'keep = ["x"]\n').table


@pytest.mark.parametrize(
    ("ids", "is_feature"),
    [
        ([f"train_{row}" if row < 300 else f"test_{row}" for row in ROWS], False),
        ([f"row-{row}" for row in ROWS], False),
        ([f"{row // 2}_{row % 2}" for row in ROWS], False),
        ([f"{row % 50}_{row // 50 * 3 % 8}" for row in ROWS], True),
    ],
)
def test_compound_id_is_a_feature_only_without_a_counter(ids, is_feature):
    assert (load_sorted("id", ids).id_feature_name is None) == is_feature


def test_side_table_covering_only_train_is_excluded():
    train, test, sample = make_tables()
    settings = 'join = [{ file = "outcomes.csv", on = "id" }]\n'
    workspace = create_workspace((train, test, sample), "auc", settings=settings)
    side_table = train[["id"]].assign(code=train.y.map({0: "A", 1: "B"}), score=train.y)
    side_table.to_csv(workspace.path / "data" / "outcomes.csv", index=False)
    assert [*workspace.competition.table] == ["id", "a", "b", "colour"]
    assert "Excluded code, score: empty in test" in "".join(workspace.competition.summary)


@pytest.mark.parametrize(("task", "metric"), [("binary", "auc"), ("regression", "rmse")])
def test_perfect_predictor_is_reported(task, metric):
    train, test, sample = make_tables(task)
    train = train.sort_values("y").assign(copy=lambda table: -3 * table.y, constant=1)
    tables = train, test.assign(copy=train["copy"], constant=1), sample
    summary = create_workspace(tables, metric).competition.summary
    assert summary[-1].startswith("Possible leak: copy alone predicts y")


def test_original_rows_that_copy_training_rows_are_excluded():
    train, test, sample = make_tables()
    workspace = create_workspace((train, test, sample), "auc", settings='original = "source.csv"\n')
    original = pd.concat([train[:40], make_tables(seed=1)[0]]).drop(columns="id")
    original.to_csv(workspace.path / "data" / "source.csv", index=False)
    assert len(workspace.competition.original_y) == 300
    assert "Excluded 40 rows of source.csv" in workspace.competition.summary[-1]


def test_original_rows_after_first_time_fold_are_excluded():
    train, test, sample = make_tables()
    original = make_tables(seed=1)[0]
    for table in (train, test, original):
        table["day"] = table.id // 2
    workspace = create_workspace((train, test, sample), "auc", settings='original = "source.csv"\n')
    original.to_csv(workspace.path / "data" / "source.csv", index=False)
    competition = workspace.competition
    assert competition.table.day[400:].max() == competition.train.day[competition.folds < 0].max()
