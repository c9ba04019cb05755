"""Users' functions as metrics."""

from functools import partial

import numpy as np
import pytest
from prediction_data import make_calibrated_predictions, make_evaluator, make_scoring_target
from sklearn.metrics import f1_score, mean_absolute_error

from oofkit import OofkitError, custom_metric, hill_climb

make_error_metric = partial(custom_metric, greater_is_better=False, needs="value")


def compute_max_group_error(y_true, y_pred, columns):
    errors = np.abs(y_true - y_pred)
    return max(errors[columns["site"] == site].mean() for site in set(columns["site"]))


@pytest.mark.parametrize("sign", [1, -1])
def test_custom_metric_asymmetric_cost_gets_its_threshold(sign):
    def compute_cost(y_true, y_pred):
        return sign * (9 * (y_true > y_pred).sum() + (y_true < y_pred).sum())

    y, probabilities = make_calibrated_predictions(20_000)
    metric = custom_metric(compute_cost, greater_is_better=sign < 0, needs="label")
    rule = make_scoring_target(metric, y).fit_decision_rule(probabilities)
    assert rule(np.array([0.05, 0.16])).tolist() == [0, 1]


def test_custom_metric_fractional_weights_are_passed_or_refused():
    y, predictions, weights = np.array([[1.0, 2.0], [2.0, 5.0], [1.5, 0.5]])
    weighted_metric = make_error_metric(mean_absolute_error)
    assert make_scoring_target(weighted_metric, y, weights).score(predictions) == 1.5
    unweighted_metric = make_error_metric(lambda a, b: abs(a - b).mean())
    with pytest.raises(OofkitError, match="`sample_weight` parameter"):
        make_scoring_target(unweighted_metric, y, weights).score(predictions)


def test_custom_metric_unknown_needs_suggests_closest():
    with pytest.raises(OofkitError, match="Did you mean 'label'"):
        make_error_metric(f1_score, needs="labels")


def test_custom_metric_columns_follow_the_scored_rows():
    sites = np.array(["north", "south"])[np.arange(200) % 2]
    predictions = np.where(sites == "south", 3.0, 1.0)[:, None]
    metric = make_error_metric(compute_max_group_error, columns="site")
    score = make_evaluator(metric, np.zeros(200), columns={"site": sites}).score(predictions)
    assert [score.value, *score.folds] == [3] * 6
    assert score.error == 0


def test_custom_metric_columns_set_the_threshold():
    def compute_cost(y_true, y_pred, columns):
        return np.where(y_pred, 1 - y_true, y_true * columns["amount"]).sum()

    y, probabilities = make_calibrated_predictions(20_000)
    metric = custom_metric(compute_cost, greater_is_better=False, needs="label", columns=["amount"])
    target = make_scoring_target(metric, y, columns={"amount": np.full(len(y), 9)})
    assert target.fit_decision_rule(probabilities)(np.array([0.05, 0.16])).tolist() == [0, 1]


def test_custom_metric_columns_without_parameter_or_workspace_are_refused():
    with pytest.raises(OofkitError, match="`columns` parameter"):
        make_error_metric(mean_absolute_error, columns="site")
    metric = make_error_metric(compute_max_group_error, columns="site")
    with pytest.raises(OofkitError, match="reads the columns site"):
        hill_climb({"a": [1.0, 2.0]}, [1.0, 2.0], metric=metric)
