"""Candidates that are fitted on another column, or on a subset of the rows."""

import numpy as np
import pandas as pd
import pytest
from helpers import METRIC_BY_TASK, create_workspace, make_tables
from model_candidates import TWO_FOLDS

from oofkit import OofkitError

SETTINGS = TWO_FOLDS + 'auxiliary = ["cost", "source"]\n'


def make_train(task):
    """Return train with `cost`, a noise-free and reversed signal that a fifth of the rows lack."""
    train = make_tables(task)[0]
    cost = (1000 - 50 * (2 * train.a - train.b)).where(train.id % 5 > 0)
    return train.assign(cost=cost, source=np.where(train.id % 2, "survey", "guess"))


def create_auxiliary_workspace(train, task="regression"):
    tables = (train, *make_tables(task)[1:])
    return create_workspace(tables, METRIC_BY_TASK[task], settings=SETTINGS)


@pytest.mark.parametrize("task", ["regression", "multiclass", "several"])
def test_auxiliary_target_predicts_the_targets_scale_and_joins_the_ensemble(task):
    workspace = create_auxiliary_workspace(make_train(task), task)
    constant = workspace.train("constant").record.cv_score
    result = workspace.train("ridge", name="cost", auxiliary_target="cost")
    assert result.record.cv_score.compare(constant).is_significant
    workspace.train("logistic")
    assert "cost" in workspace.blend().record.members


def test_auxiliary_column_of_a_fold_changes_only_other_folds_and_retrains():
    train = make_train("regression")
    workspace = create_auxiliary_workspace(train)
    workspace.train("ridge", auxiliary_target="cost")
    before = np.array(workspace.predictions("ridge").oof)
    is_edited = workspace.competition.folds == 0
    train.loc[is_edited, "cost"] = train.b
    train.to_csv(workspace.path / "data" / "train.csv", index=False)
    workspace.train("ridge", auxiliary_target="cost")
    after = workspace.predictions("ridge").oof
    assert (after[is_edited] == before[is_edited]).all()
    assert (after[~is_edited] != before[~is_edited]).all()


def test_subset_omits_the_other_rows_also_for_new_rows():
    train = make_train("regression")
    train.loc[train.source == "guess", "y"] += 100
    workspace = create_auxiliary_workspace(train)
    workspace.train("ridge", subset={"source": "survey"})
    predictions = workspace.predict(make_tables("regression")[1]).y
    assert predictions.mean() == pytest.approx(20, abs=1)
    pd.testing.assert_series_equal(predictions, pd.read_csv(workspace.path / "submission.csv").y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"auxiliary_target": "a"}, "Add it to `auxiliary`"),
        ({"auxiliary_target": "source"}, "source holds text"),
        ({"subset": {"source": "surve"}}, "0 training rows"),
        ({"subset": "source"}, "subset must map"),
        ({"auxiliary_target": "cost", "pseudo_labels": True}, "cannot be combined"),
    ],
)
def test_invalid_auxiliary_option_is_refused_with_the_cause(options, message):
    workspace = create_auxiliary_workspace(make_train("regression"))
    with pytest.raises(OofkitError, match=message):
        workspace.train("ridge", **options)
