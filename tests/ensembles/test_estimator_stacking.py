"""A scikit-learn estimator as the level-2 model."""

import numpy as np
import pytest
from helpers import QUICK_PARAMS, make_workspace
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor

from oofkit import OofkitError
from oofkit.ensembles import EstimatorStack


@pytest.mark.parametrize(
    ("task", "estimator"),
    [
        ("regression", Ridge()),
        ("binary", LogisticRegression()),
        ("multiclass", LogisticRegression(max_iter=1000)),
    ],
)
def test_linear_estimator_agrees_with_the_linear_stack(task, estimator):
    workspace = make_workspace(task)
    workspace.train("ridge")
    workspace.train("lightgbm", params=QUICK_PARAMS)
    workspace.linear()
    assert not workspace.ensemble(EstimatorStack(estimator), name="mine").cached
    assert workspace.ensemble(EstimatorStack(estimator), name="mine").cached
    mine, linear = (workspace.predictions(name).test.ravel() for name in ("mine", "linear"))
    assert np.corrcoef(mine, linear)[0, 1] > 0.97


def test_memorizing_estimator_is_scored_on_other_folds():
    workspace = make_workspace("regression", metric="rmse")
    member = workspace.train("ridge")
    assert workspace.ensemble(EstimatorStack(KNeighborsRegressor(1))).score > member.score
    with pytest.raises(OofkitError, match="must be a regressor"):
        workspace.ensemble(EstimatorStack(LogisticRegression()))
