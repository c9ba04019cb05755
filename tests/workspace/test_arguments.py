"""The arguments of `Workspace` methods."""

import pytest
from helpers import make_workspace
from sklearn.linear_model import LogisticRegression, Ridge

from oofkit import OofkitError


def test_train_all_estimators_of_one_class_are_numbered():
    results = make_workspace("regression").train_all([Ridge(0.01), Ridge(1000), Ridge(10_000)])
    assert [result.name for result in results] == ["Ridge", "Ridge-2", "Ridge-3"]
    assert results[0].score < results[1].score < results[2].score


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda workspace: workspace.train("knn", parms={}), "Did you mean 'params'"),
        (lambda workspace: workspace.tune("knn", sed=1), "Did you mean 'seed'"),
        (lambda workspace: workspace.climb(step=3), "Did you mean 'steps'"),
        (lambda workspace: workspace.stack(round=3), "Did you mean 'rounds'"),
        (lambda workspace: workspace.ensemble(LogisticRegression()), "got LogisticRegression"),
    ],
)
def test_method_invalid_argument_raises_short_error(call, message):
    with pytest.raises(OofkitError, match=message):
        call(make_workspace())
