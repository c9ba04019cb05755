"""The inputs that the array functions accept and refuse."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from prediction_data import make_members
from scipy.special import logit

from oofkit import OofkitError, blend, hill_climb, linear_stack, xgboost_stack

PROBABILITIES = [0.2, 0.7, 0.4, 0.9]
LABELS = [0, 1, 0, 1]


@pytest.mark.parametrize("rounds", [None, 30])
def test_xgboost_stack_features_correct_the_members(rounds):
    oof, y = make_members("regression", 1000)
    flags = np.arange(1000)[:, None] % 2
    oof = {name: values + 4 * flags[:, 0] for name, values in oof.items()}
    ensemble = xgboost_stack(oof, y, metric="rmse", features=flags, rounds=rounds)
    baseline = xgboost_stack(oof, y, metric="rmse", rounds=rounds)
    assert ensemble.held_out.compare(baseline.held_out).is_significant
    with pytest.raises(OofkitError, match="both the fit and `predict`"):
        ensemble.predict(oof)
    with pytest.raises(OofkitError, match=r"features.*1,000 rows"):
        ensemble.predict(oof, features=flags[:5])


def test_hill_climb_frames_string_labels_and_two_columns_are_accepted():
    oof, y = make_members("binary")
    expected = hill_climb(oof, y, metric="auc").weights
    labels = pd.Series(y).map({0: "no", 1: "yes"})
    assert hill_climb(pd.DataFrame(oof), labels, metric="Roc Auc Score").weights == expected
    two_columns = {name: np.column_stack([1 - values, values]) for name, values in oof.items()}
    assert hill_climb(two_columns, y == 1, metric="auc").weights == expected


def test_blend_gini_continuous_target_uses_regression_variant():
    oof, y = make_members("regression")
    assert blend(oof, y, metric="gini").held_out.metric == "regression_gini"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"oof": {}}, "dict of name -> array"),
        ({"oof": np.array([PROBABILITIES] * 2)}, "dict of name -> array"),
        ({"oof": {"a": PROBABILITIES, "b": PROBABILITIES[:3]}}, r"'b' has shape \(3,\)"),
        ({"oof": {"a": list("abcd")}}, "'a' must be a non-empty array of numbers"),
        ({"oof": {"a": LABELS, "b": [0, 1, 0, np.nan]}}, "missing values or infinities in 'b'"),
        ({"oof": {"a": [0, 1, 0, np.inf]}, "metric": "rmse"}, "infinities in 'a'"),
        ({"oof": {"a": logit(PROBABILITIES)}}, "'a' ranges from -1.39 to 2.2.*probabilities"),
        ({"oof": {"a": logit(PROBABILITIES)}, "metric": "auc", "space": "logit"}, "probabilities"),
        ({"y": [0, 1, np.nan, 1]}, "no missing values"),
        ({"y": ["a", "b", None, "a"]}, "no missing values"),
        ({"y": pd.array(["a", "b", None, "a"], "string")}, "no missing values"),
        ({"y": [1, 1, 1, 1]}, "1 class"),
        ({"y": [0, 1, 2, 1], "metric": "f1"}, "3 class"),
        ({"y": list("abab"), "metric": "rmse"}, "holds strings"),
        ({"y": [0, 1, np.inf, 1], "metric": "rmse"}, "infinities"),
        ({"y": [0, -1, 0, 1], "metric": "rmsle"}, "negative"),
        ({"metric": "acuracy"}, "Did you mean 'accuracy'"),
        ({"steps": 0}, "steps must be from 1 to 10,000; got 0"),
        ({"space": "ranks"}, "Did you mean 'rank'"),
        ({"space": "rank"}, "discards the scale"),
        ({"space": "logit", "metric": "rmse"}, "needs probabilities"),
        ({"sample_weight": [1, 2]}, "sample_weight must have one value for each of 4 rows"),
        ({"sample_weight": [1, -1, 1, 1]}, "sample_weight must be"),
        ({"folds": [0, 1]}, "folds must have one value"),
        ({"folds": [1, 1, 1, 1]}, "at least two folds"),
    ],
)
def test_hill_climb_invalid_input_is_named(changes, message):
    with pytest.raises(OofkitError, match=message):
        hill_climb(**{"oof": {"a": PROBABILITIES}, "y": LABELS, "metric": "logloss"} | changes)


def test_blend_weights_and_test_members_are_validated():
    fit_blend = partial(blend, {"a": PROBABILITIES, "b": LABELS}, LABELS, metric="mae")
    assert fit_blend(weights={"a": 3, "b": 1}).predict({"b": [8], "a": [4]}) == [5]
    with pytest.raises(OofkitError, match="not in oof: c"):
        fit_blend(weights={"c": 1})
    with pytest.raises(OofkitError, match="positive sum"):
        fit_blend(weights={"a": 0})
    with pytest.raises(OofkitError, match="no predictions for b"):
        fit_blend().predict({"a": PROBABILITIES})


class DeviceArray:
    """Like a CuPy array, it converts to NumPy only through an explicit copy to the host."""

    __cuda_array_interface__ = None

    def __init__(self, values):
        self.values = values
        self.shape = values.shape

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __dlpack__(self, *, dl_device, **options):
        assert dl_device == self.values.__dlpack_device__()
        return self.values.__dlpack__(**options)


def test_linear_stack_copies_device_arrays_to_the_host():
    y, first, second = np.random.default_rng(0).normal(size=(3, 60))

    def fit_weights(convert):
        members = {"a": convert(y + first), "b": convert(y + second)}
        options = {"folds": convert(np.arange(60) % 3), "sample_weight": convert(np.ones(60))}
        return linear_stack(members, convert(y), metric="rmse", **options).weights

    assert fit_weights(DeviceArray) == fit_weights(np.asarray)
