"""Every registered model learns from a table with irregular columns."""

import numpy as np
import pytest
from helpers import create_workspace, make_tables
from model_candidates import LEARNERS, TWO_FOLDS, make_candidates


def make_edge_case_tables(task):
    train, test, sample = make_tables(task, row_count=360)
    train, test = (
        table.assign(
            **{
                "distance, km": table.id % 3,
                "distance: km": table.id % 4,
                "[a].b": np.where(table.id % 9, table.b, np.inf),
                "always": 1,
                "never": np.nan,
                "flag": np.resize([True, False, None], len(table)),
                "colour": table.colour.mask(table.id % 11 == 0),
                "a": table.a.mask(table.id % 40 == 0),
            }
        )
        for table in (train, test)
    )
    train.loc[5, "colour"] = "only in one fold"
    test.loc[5, "colour"] = "only in test"
    return train, test, sample


@pytest.mark.parametrize(
    ("task", "metric"),
    [("binary", "auc"), ("multiclass", "accuracy"), ("regression", "mae"), ("ordinal", "qwk")],
)
def test_every_model_on_edge_case_columns_beats_a_constant(task, metric):
    workspace = create_workspace(make_edge_case_tables(task), metric, settings=TWO_FOLDS)
    constant_score = workspace.train("constant", reference=True).record.cv_score
    results = workspace.train_all(make_candidates())
    assert [result.name for result in results] == LEARNERS
    for result in results:
        assert result.record.cv_score.compare(constant_score).is_significant, result
    assert "a" in results[LEARNERS.index("lightgbm")].record.importance


def test_every_model_on_a_target_with_a_large_offset_beats_a_constant():
    train, test, sample = make_tables("regression")
    tables = (train.assign(y=train.y + 1.7e9), test, sample)
    workspace = create_workspace(tables, "r2", settings=TWO_FOLDS)
    scores = {result.name: result.score for result in workspace.train_all(make_candidates())}
    assert {name: scores[name] for name in LEARNERS if scores[name] < 0.5} == {}
