"""Competitions with several labels per row, as columns or as lists."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import create_workspace, make_tables, read_submission
from hypothesis import given
from hypothesis import strategies as st
from model_candidates import TWO_FOLDS
from sklearn.metrics import f1_score

import oofkit
from oofkit import OofkitError
from oofkit.tasks.label_lists import ListStyle

LABELS = np.array(["cs.AI", "cs.LG", "math", "stat"])
TRAIN_COUNT = 600


def make_indicators():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2 * TRAIN_COUNT, len(LABELS))).round(3)
    table = pd.DataFrame(X).add_prefix("x").assign(id=range(len(X)))
    return table, X + rng.normal(size=X.shape) > [0.5, 1, 1.5, 2]


def create_list_workspace(join_labels, sample_cells, metric="micro_f1", settings=""):
    table, y = make_indicators()
    train = table.assign(tags=[join_labels(LABELS[row].tolist()) for row in y])[:TRAIN_COUNT]
    test = table[TRAIN_COUNT:]
    sample = None if sample_cells is None else test[["id"]].assign(**sample_cells)
    return create_workspace((train, test, sample), metric, settings=TWO_FOLDS + settings)


@pytest.mark.parametrize("average", ["micro", "macro", "samples"])
def test_columns_cv_score_describes_the_submission(average):
    table, y = make_indicators()
    labels = dict(zip(LABELS, np.where(y, "yes", "no").T, strict=True))
    sample = table[["id"]].assign(**dict.fromkeys(LABELS[::-1], "no"))[TRAIN_COUNT:]
    tables = (table.assign(**labels)[:TRAIN_COUNT], table[TRAIN_COUNT:], sample)
    workspace = create_workspace(tables, f"{average}_f1", settings=TWO_FOLDS)
    result = workspace.train("logistic")
    decisions = read_submission(workspace)[LABELS] == "yes"
    options = {"y_true": y[TRAIN_COUNT:], "average": average, "zero_division": 0}
    test_score = f1_score(y_pred=decisions, **options)
    assert test_score == pytest.approx(result.score, abs=0.05)
    assert test_score > f1_score(y_pred=workspace.predictions("logistic").test > 0.5, **options)


def test_lists_are_submitted_and_exported_in_the_samples_style(cli):
    workspace = create_list_workspace(str, {"tags": "math stat"})
    workspace.run(models=["logistic", "ridge"])
    submission = read_submission(workspace)
    table, y = make_indicators()
    decisions = [np.isin(LABELS, cell.split(" ")) for cell in submission.tags]
    assert f1_score(y[TRAIN_COUNT:], decisions, average="micro") > 0.55
    cli("export", "--solution", "exported", "--dir", workspace.path)
    predictions = oofkit.load_solution("exported").predict(table[TRAIN_COUNT:])
    assert predictions.tags.tolist() == submission.tags.tolist()
    cli("report", "--dir", workspace.path)


@pytest.mark.parametrize(
    ("join_labels", "sample_cells", "expected"),
    [
        (str, None, "['math', 'stat']"),
        (json.dumps, {"prediction": 0}, '["math", "stat"]'),
        (lambda labels: str(np.array(labels, str)), {"tags": "[]"}, "['math' 'stat']"),
        ("|".join, {"tags": "math"}, "math|stat"),
        (", ".join, {"tags": '["math"]'}, '["math", "stat"]'),
        (" ".join, {"tags": "math;stat"}, "math;stat"),
    ],
)
def test_list_spellings_give_the_same_labels(join_labels, sample_cells, expected):
    competition = create_list_workspace(join_labels, sample_cells).competition
    assert (competition.y == make_indicators()[1][:TRAIN_COUNT]).all()
    style = competition.evaluator.targets[0].list_column.style
    assert style.join_labels(["math", "stat"]) == expected


def test_parquet_lists_give_the_same_labels():
    table, y = make_indicators()
    Path("files").mkdir()
    table.assign(tags=[LABELS[row] for row in y])[:TRAIN_COUNT].to_parquet("files/train.parquet")
    table[TRAIN_COUNT:].to_parquet("files/test.parquet")
    competition = oofkit.Workspace.create("files", "ws", metric="micro_f1").competition
    assert (competition.y == y[:TRAIN_COUNT]).all()


def test_lists_with_a_sample_column_per_label_submit_probabilities():
    workspace = create_list_workspace(" ".join, dict.fromkeys(LABELS[::-1], 0.5), "auc")
    workspace.train("logistic")
    probabilities = read_submission(workspace)[LABELS].astype(float)
    assert probabilities.to_numpy() == pytest.approx(workspace.predictions("logistic").test)


def test_thresholds_of_a_fold_ignore_its_labels():
    evaluator = create_list_workspace(str, None).competition.evaluator
    is_first_fold = evaluator.cv_plan.fold_ids[0] == 0
    # Only a threshold that is fitted on the first fold itself can separate its labels.
    oof = np.where(is_first_fold[:, None], 0.1 + 0.1 * evaluator.y, 0.5 + 0.4 * evaluator.y)
    assert evaluator.score(oof).folds[0] == 0


def test_time_folds_with_missing_and_early_labels_are_scored():
    table, y = make_indicators()
    table["date"] = pd.Timestamp("2021-01-01") + pd.to_timedelta(table.id // 6, "D")
    labels = pd.DataFrame(y.astype(float), columns=LABELS).assign(early=(table.id < 50) * 1)
    labels.loc[::7, "math"] = np.nan
    tables = (table.join(labels)[:TRAIN_COUNT], table[TRAIN_COUNT:], None)
    settings = f"target = {list(labels)}\n"
    workspace = create_workspace(tables, "samples_f1", settings=settings)
    assert workspace.competition.cv_plan.is_time_ordered
    assert workspace.train("logistic").score > 0.2


@pytest.mark.parametrize(
    "cells",
    [
        ["Good", "Very Good", "Bad", "Very Bad"],
        ["red car", "red bus", "blue car", "blue bus", "green car", "green bus"],
        ["Italian", "American", "Italian American", "South Indian", "New Mexican"],
        ["[0, 10]", "[10, 20]", "[20, 30]"],
    ],
)
def test_class_names_of_several_words_are_not_lists(cells):
    assert not ListStyle.infer(cells).are_lists(cells)


def test_declared_task_overrides_the_lists():
    workspace = create_list_workspace(" ".join, None, settings='task = "multiclass"\n')
    assert "cs.AI math" in workspace.competition.evaluator.targets[0].classes


@given(st.lists(st.text(st.characters(categories=["L", "P", "Zs"]), min_size=1), max_size=4))
def test_quoted_style_splits_what_it_joined(labels):
    for quote in "'\"":
        style = ListStyle(", ", "[]", quote)
        assert style.split_cell(style.join_labels(labels)) == labels


def test_multiclass_column_under_a_multilabel_metric_is_refused():
    train, test, sample = make_tables("several")
    with pytest.raises(OofkitError, match="each must be binary; z has 3 classes"):
        create_workspace((train.assign(z=train.id % 3), test, sample), "micro_f1").train("ridge")


def test_lists_under_a_top_k_metric_are_refused():
    with pytest.raises(OofkitError, match="several labels per row"):
        create_list_workspace(str, None, "map@3").train("ridge")
