"""Ids, targets and copied columns, as the sample submission determines them."""

import numpy as np
import pandas as pd
import pytest
from helpers import create_workspace, make_tables, read_submission

from oofkit import OofkitError


def train_and_read(train, test, sample):
    workspace = create_workspace((train, test, sample), "rmse")
    workspace.train("logistic")
    return workspace.competition, read_submission(workspace)


@pytest.mark.parametrize(("test_name", "sample_name"), [("customer", "Id"), ("", ""), ("", "row")])
def test_ids_under_another_name_are_matched_by_value(test_name, sample_name):
    train, test, sample = make_tables("regression")
    shuffled = test.sample(frac=1, random_state=0)
    tables = [table.rename(columns={"id": test_name}) for table in (train, shuffled)]
    workspace = create_workspace((*tables, sample.rename(columns={"id": sample_name})), "rmse")
    workspace.train("logistic")
    assert (workspace.path / "submission.csv").read_text().startswith(f"{sample_name},y\n300,")
    assert np.corrcoef(read_submission(workspace).y.astype(float), test.a)[0, 1] > 0.8


def test_ids_in_two_columns_of_test_stop_the_load():
    train, test, sample = make_tables("regression")
    train, test = (t.assign(second=t.id[::-1].to_numpy()) for t in (train, test))
    workspace = create_workspace((train, test, sample.rename(columns={"id": "key"})), "rmse")
    with pytest.raises(OofkitError, match="could be 'id' or 'second'"):
        workspace.board()


def test_ids_absent_from_test_are_matched_by_position():
    train, test, sample = make_tables("regression")
    _, submission = train_and_read(train.drop(columns="id"), test.drop(columns="id"), sample)
    assert submission.id.tolist() == sample.id.astype(str).tolist()
    assert np.corrcoef(submission.y.astype(float), test.a)[0, 1] > 0.8


def test_ids_in_several_sample_columns_are_matched_together():
    train, test, _ = make_tables("regression")
    train, test = (
        t.assign(shop=t.id % 7, item=t.id // 7).drop(columns="id") for t in (train, test)
    )
    sample = test[["shop", "item"]].assign(y=0)[::-1]
    _, submission = train_and_read(train, test, sample)
    assert submission.item.tolist() == sample.item.astype(str).tolist()
    assert np.corrcoef(submission.y.astype(float), test.a[::-1])[0, 1] > 0.7


@pytest.mark.parametrize("sample_name", ["y", "prediction"])
def test_sample_with_extra_columns_has_them_copied(sample_name):
    train, test, sample = make_tables("regression")
    sample = sample[["id"]].assign(b=0, **{sample_name: 0}, Usage="Public")
    competition, submission = train_and_read(train, test, sample)
    assert competition.settings.target == ["y"]
    assert "b" in competition.table
    assert submission.b.astype(float).tolist() == test.b.tolist()
    assert set(submission.Usage) == {"Public"}


def test_sample_with_one_renamed_target_of_two_stops_the_load():
    train, test, sample = make_tables("several")
    workspace = create_workspace((train, test, sample.rename(columns={"z": "other"})), "auc")
    with pytest.raises(OofkitError, match=r"asks for other.*could be z"):
        workspace.board()


@pytest.mark.parametrize("placeholder", [np.nan, "?"])
def test_target_that_is_empty_in_test_is_found(placeholder):
    train, test, sample = make_tables("regression")
    train = train.rename(columns={"y": "price"}).assign(kfold=train.id % 5)
    tables = train, test.assign(price=placeholder), sample.rename(columns={"y": "prediction"})
    competition = create_workspace(tables, "rmse").competition
    assert competition.settings.target == ["price"]
    assert [*competition.table] == ["id", "a", "b", "colour"]


@pytest.mark.parametrize(
    ("labels", "prefix"),
    [(["A", "B", "C"], ""), (["a", "b"], ""), (["0", "1", "2"], "y0_")],
)
def test_class_columns_that_share_names_with_features_are_predicted(labels, prefix):
    train, test, sample = make_tables()
    train["y"] = pd.qcut(train.a, len(labels), labels)
    names = [prefix + label for label in labels]
    sample = sample[["id"]].assign(**dict.fromkeys(names, 0.5))
    tables = train.assign(y00=train.b), test.assign(y00=test.b), sample
    workspace = create_workspace(tables, "logloss")
    workspace.train("logistic")
    probabilities = read_submission(workspace)[names].astype(float)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert probabilities[names[-1]].corr(test.a.reset_index(drop=True)) > 0.7


def test_target_among_train_only_columns_is_found_by_class_columns():
    train, test, sample = make_tables("multiclass")
    train = train.rename(columns={"y": "grade"}).assign(subtype=train.id % 4)
    competition = create_workspace((train, test, sample), "logloss").competition
    assert competition.settings.target == ["grade"]
