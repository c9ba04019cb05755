"""Booster parameters mean what the libraries document, and round selection respects deadlines."""

import itertools
import json
import os
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
from helpers import QUICK_PARAMS, make_workspace
from model_data import fit_model, make_matrix, make_signal_target, make_target

from oofkit import OofkitError
from oofkit.models import boosting

BOOSTERS = ["lightgbm", "xgboost", "catboost"]
X = make_matrix(300)
BINARY_TARGET = make_signal_target(X, 2)
REGRESSION_TARGET = make_signal_target(X)


def predict_booster(name, params, target=BINARY_TARGET):
    return fit_model(name, X, target, params).predict(X)


@pytest.mark.parametrize(
    ("name", "canonical_name", "alias", "value"),
    [
        *((name, "learning_rate", "eta", 0.7) for name in BOOSTERS),
        *((name, "seed", "random_state", 7) for name in BOOSTERS),
        ("lightgbm", "rounds", "num_iterations", 3),
        ("lightgbm", "lambda_l2", "reg_lambda", 500),
        ("xgboost", "reg_lambda", "lambda", 500),
        ("catboost", "rounds", "iterations", 3),
        ("catboost", "depth", "max_depth", 2),
        ("catboost", "rsm", "colsample_bylevel", 0.3),
    ],
)
def test_params_alias_acts_as_canonical_name(name, canonical_name, alias, value):
    other_params = {key: item for key, item in QUICK_PARAMS.items() if key != canonical_name}
    expected = predict_booster(name, other_params | {canonical_name: value})
    assert (predict_booster(name, other_params | {alias: value}) == expected).all()
    assert (predict_booster(name, QUICK_PARAMS) != expected).any()


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("lightgbm", {"objective": "tweedie"}),
        ("lightgbm", {"reg_sqrt": True}),
        ("lightgbm", {"boosting_type": "dart", "n_estimators": 300, "learning_rate": 0.3}),
        ("lightgbm", {"data_sample_strategy": "goss", "verbose": 1, "n_jobs": -1}),
        ("lightgbm", {"importance_type": "gain", "class_weight": None}),
        ("xgboost", {"objective": "reg:gamma", "enable_categorical": True}),
        ("catboost", {"loss_function": "Tweedie:variance_power=1.5", "verbose": 100}),
        ("catboost", {"use_best_model": True, "od_type": "Iter", "od_wait": 10}),
    ],
)
def test_predict_any_objective_is_on_target_scale(name, params):
    target = make_target(REGRESSION_TARGET.y + 20)
    errors = predict_booster(name, {"learning_rate": 0.2} | params, target) - target.y
    assert np.sqrt(np.mean(errors**2)) < 0.6 * target.y.std()


@pytest.mark.parametrize("name", BOOSTERS)
def test_rounds_with_early_stopping_are_upper_bound(name):
    def predict(params):
        return predict_booster(name, params, REGRESSION_TARGET)

    stopping = {"eta": 0.3, "early_stopping_rounds": 12}
    assert (predict(stopping | {"n_estimators": 10**6}) == predict(stopping)).all()
    two_rounds = {"eta": 0.25, "rounds": 2}
    assert predict(stopping | two_rounds) == pytest.approx(predict(two_rounds))


def test_seed_param_with_several_seeds_is_first_seed():
    workspace = make_workspace()

    def predict(seed, **options):
        workspace.train("lightgbm", params=QUICK_PARAMS | {"random_state": seed}, **options)
        return workspace.predictions("lightgbm").oof

    first, second = predict(7), predict(8)
    assert predict(7, seeds=2) == pytest.approx((first + second) / 2)
    assert (first != second).any()


@pytest.mark.parametrize(
    ("task", "name", "options", "message"),
    [
        ("binary", "xgboost", {"params": {"eta": 1, "learning_rate": 1}}, "are one parameter"),
        ("binary", "xgboost", {"params": {"device": "cuda"}}, "--device cuda"),
        ("binary", "xgboost", {"params": {"n_estimators": 0}}, "n_estimators must be a positive"),
        ("binary", "lightgbm", {"params": {"objective": "l2"}}, "no logits.*Use binary"),
        ("binary", "lightgbm", {"params": {"sigmoid": 2}}, "sigmoid"),
        ("binary", "lightgbm", {"params": {"categorical_feature": ["color"]}}, "mean 'colour'"),
        ("regression", "lightgbm", {"params": {"class_weight": "balanced"}}, "classification"),
        (
            "regression",
            "lightgbm",
            {"params": QUICK_PARAMS | {"objective": "poisson"}, "start_from": "knn"},
            "start_from",
        ),
    ],
)
def test_train_misleading_params_raises(task, name, options, message):
    with pytest.raises(OofkitError, match=message):
        make_workspace(task).train(name, **options)


@pytest.mark.parametrize("name", BOOSTERS)
@pytest.mark.parametrize("class_weight", [{"no": 9}, {"no": 9, "yes": 1}, "balanced"])
def test_class_weight_by_label_equals_sample_weights(name, class_weight):
    y = (np.arange(len(X)) % 10 > 0).astype(int)
    target = make_target(y, 2, class_labels=("no", "yes"))
    scale = 5 / 9 if class_weight == "balanced" else 1
    weighted_target = replace(target, sample_weight=np.where(y, 1.0, 9.0) * scale)
    expected = predict_booster(name, QUICK_PARAMS, weighted_target)
    params = QUICK_PARAMS | {"class_weight": class_weight}
    assert predict_booster(name, params, target) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("lightgbm", {"categorical_feature": ["a"], "min_data_per_group": 1, "cat_smooth": 1}),
        ("xgboost", {"cat_features": [0], "colsample_bytree": 1}),
        ("catboost", {"cat_features": ["a"], "one_hot_max_size": 2, "rsm": 1}),
    ],
)
def test_categorical_features_numeric_column_is_split_by_level(name, params):
    levels = np.arange(len(X)) % 12
    matrix = replace(X, values=np.c_[levels * 1.5 - 4, X.values[:, 1:]])
    params = params | {"rounds": 8, "learning_rate": 0.5, "max_depth": 1}
    model = fit_model(name, matrix, make_target(levels % 2, 2), params)
    assert ((model.predict(matrix) > 0.5) == levels % 2).all()
    assert np.isfinite(model.predict(X)).all()


@pytest.mark.parametrize("name", BOOSTERS)
@pytest.mark.parametrize("large_table_rows", [100, 40_000])
@pytest.mark.parametrize("clock_reads", [3, 60])
def test_effective_params_after_deadline_repeat_fit(
    name, large_table_rows, clock_reads, monkeypatch
):
    monkeypatch.setattr(boosting, "LARGE_TABLE_ROWS", large_table_rows)
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", itertools.count().__next__)
        model = fit_model(name, X, REGRESSION_TARGET, {}, deadline=clock_reads)
    params = json.loads(json.dumps(model.get_effective_params()))
    assert predict_booster(name, params, REGRESSION_TARGET) == pytest.approx(model.predict(X))


@pytest.mark.parametrize("name", BOOSTERS)
def test_fit_past_deadline_reports_truncation_and_real_rounds(name):
    model = fit_model(name, X, BINARY_TARGET, {"rounds": 40}, deadline=0)
    assert model.is_truncated
    assert model.get_effective_params()["rounds"] == 10
    assert not fit_model(name, X, BINARY_TARGET).is_truncated


@pytest.mark.parametrize("name", BOOSTERS)
def test_refit_past_deadline_still_fits_most_of_the_signal(name):
    target = replace(REGRESSION_TARGET, uses_all_rows=True)
    y_pred = fit_model(name, X, target, deadline=0).predict(X)
    assert np.var(target.y - y_pred) < 0.3 * np.var(target.y)


@pytest.mark.parametrize("clock_reads", [130, 250])
def test_fit_with_time_for_one_pilot_is_not_truncated(clock_reads, monkeypatch):
    monkeypatch.setattr(time, "monotonic", itertools.count().__next__)
    model = fit_model("lightgbm", X, BINARY_TARGET, {}, deadline=clock_reads)
    assert not model.is_truncated
    assert model.get_effective_params()["rounds"] > 10


THREAD_SCRIPT = """
import psutil
from model_data import *
X = make_matrix(5000)
counts = []
for threads in (1, 2):
    fit_model("xgboost", X, make_signal_target(X), threads=threads)
    counts.append(psutil.Process().num_threads())
print(counts[1] - counts[0])
"""


@pytest.mark.skipif(os.process_cpu_count() < 2, reason="requires two cores")
def test_xgboost_with_single_thread_environment_uses_requested_threads(python):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    assert int(python("-c", THREAD_SCRIPT, env=environment).stdout) > 0
