"""A numeric target that is fitted as classes."""

import numpy as np
import pytest
from helpers import create_workspace, make_tables, make_workspace

from oofkit import OofkitError


@pytest.mark.parametrize(
    ("metric", "expected"),
    [("rmse", 1), ("mae", np.log(2)), ("pinball@0.9", np.log(10))],
)
def test_binned_model_predicts_the_statistic_that_the_metric_rewards(metric, expected):
    train, test, sample = make_tables("regression", row_count=6000)
    scales = {"red": 1, "green": 3, "blue": 5}
    train["y"] = np.random.default_rng(0).exponential(train.colour.map(scales))
    workspace = create_workspace(
        (train[["id", "colour", "y"]], test[["id", "colour"]], sample), metric
    )
    workspace.train("logistic", target_transform="binned")
    predictions = workspace.predict(test[["id", "colour"]], name="logistic").y
    assert np.allclose(predictions / test.colour.map(scales), expected, rtol=0.12)


@pytest.mark.parametrize("model", ["mlp", "lightgbm"])
def test_binned_model_fits_an_ordinal_target(model):
    result = make_workspace("ordinal", metric="qwk").train(model, target_transform="binned")
    assert result.score > 0.75


def test_binned_model_fits_each_of_several_targets_even_with_two_values():
    train, test, sample = make_tables("regression")
    train["z"] = 2.5 * (train.a > 0)
    workspace = create_workspace((train, test, sample.assign(z=0.0)), "r2")
    assert workspace.train("logistic", target_transform="binned").score > 0.7


def test_binned_model_with_log_target_is_refused():
    with pytest.raises(OofkitError, match="replaces the target"):
        make_workspace("regression").train("mlp", target_transform="binned", log_target=True)
