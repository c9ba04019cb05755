"""Properties of every ensembler, for every metric and task."""

import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
from prediction_data import make_evaluator, make_members, make_time_plan
from sklearn import metrics as sk

from oofkit import blend, hill_climb, linear_stack, xgboost_stack
from oofkit.ensembles import ENSEMBLERS, Members, cross_fit_ensemble
from oofkit.evaluation import CVPlan
from oofkit.metrics import METRICS, list_metric_names

FUNCTIONS = [blend, hill_climb, linear_stack, xgboost_stack]
TASKS_BY_PREDICTION_TYPE = {
    "value": ["regression", "several values"],
    "level": ["ordinal", "several levels"],
    "ranking": ["multiclass"],
    "label": ["binary", "multiclass", "several labels"],
    "probability": ["binary", "multiclass", "several labels"],
}
CASES = [
    (name, task)
    for name in list_metric_names()
    for task in TASKS_BY_PREDICTION_TYPE[METRICS[name].prediction_type]
    if not (METRICS[name].is_binary_only and task == "multiclass")
    and not METRICS[name].columns  # It needs a forecast, or a time and an event.
]


def predict_oof(name, oof, evaluator):
    arrays = [values.reshape(len(values), -1) for values in oof.values()]
    members = Members(len(arrays), arrays.__getitem__)
    return cross_fit_ensemble(ENSEMBLERS[name](), members, evaluator)[0]


@pytest.mark.parametrize(("metric", "task"), CASES)
@pytest.mark.parametrize(
    "function", [blend, partial(hill_climb, steps=8), linear_stack, xgboost_stack]
)
def test_ensembler_any_metric_improves_on_noisy_member(function, metric, task):
    oof, y = make_members(task, 500)
    original_oof = {name: values.copy() for name, values in oof.items()}
    ensemble = function(oof, y, metric=metric)
    gain = ensemble.score - blend({"last": oof["member3"]}, y, metric=metric).score
    assert gain > 0 if METRICS[metric].greater_is_better else gain < 0
    predictions = ensemble.predict({name: values[:7] for name, values in oof.items()})
    assert predictions == pytest.approx(ensemble.predict(oof)[:7])
    assert predictions.shape == oof["member0"][:7].shape
    if task == "multiclass":
        assert predictions.sum(axis=1) == pytest.approx(1)
    assert all((oof[name] == original_oof[name]).all() for name in oof)


@pytest.mark.parametrize(("metric", "task"), [case for case in CASES if "several" not in case[1]])
def test_hill_climb_large_matrix_exceeds_best_member_and_matches_blend(metric, task):
    oof, y = make_members(task, 9_000, 12)
    sign = 1 if METRICS[metric].greater_is_better else -1
    climb_score = sign * hill_climb(oof, y, metric=metric).score
    blend_score = sign * blend(oof, y, metric=metric).score
    assert climb_score > sign * blend({"best": oof["member0"]}, y, metric=metric).score
    assert climb_score > blend_score - 0.005 * abs(blend_score)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(
    ("metric", "task", "reference"),
    [
        ("auc", "several labels", sk.roc_auc_score),
        ("logloss", "multiclass", sk.log_loss),
        ("rmsle", "several values", sk.root_mean_squared_log_error),
    ],
)
def test_ensembler_weighted_score_matches_its_predictions(function, metric, task, reference):
    oof, y = make_members(task)
    weights = np.random.default_rng(1).exponential(size=len(y))
    ensemble = function(oof, y, metric=metric, sample_weight=weights)
    expected = reference(y, ensemble.predict(oof), sample_weight=weights)
    assert ensemble.score == pytest.approx(expected)
    assert ensemble.held_out.value == pytest.approx(ensemble.score, rel=0.2)


@pytest.mark.parametrize("task", ["binary", "multiclass"])
@pytest.mark.parametrize(
    "function",
    [
        *FUNCTIONS,
        partial(blend, space="rank"),
        partial(hill_climb, space="rank", negative=True, steps=10),
        partial(hill_climb, space="logit", steps=10),
        partial(xgboost_stack, rounds=5),
    ],
)
def test_predict_single_shuffled_or_unpickled_rows_is_unchanged(function, task):
    ensemble = function(*make_members(task, 500), metric="auc")
    test, _ = make_members(task, 50, seed=1)
    expected = ensemble.predict(test)
    restored = pickle.loads(pickle.dumps(ensemble))
    for rows in ([7], np.random.default_rng(0).permutation(50)):
        predictions = restored.predict({name: values[rows] for name, values in test.items()})
        assert predictions == pytest.approx(expected[rows], rel=1e-12)


@pytest.mark.parametrize("function", [hill_climb, linear_stack])
@pytest.mark.parametrize(("metric", "row_count"), [("rmse", 500), ("mae", 500), ("mae", 60_000)])
def test_negative_weights_shared_error_is_cancelled(function, metric, row_count):
    y, error = np.random.default_rng(0).normal(size=(2, row_count))
    oof = {"near": y + error, "far": y + 2 * error}
    weights = function(oof, y, metric=metric, negative=True).weights
    assert weights == pytest.approx({"near": 2, "far": -1}, abs=0.05)
    assert min(function(oof, y, metric=metric, negative=False).weights.values()) >= 0


@pytest.mark.parametrize("function", [hill_climb, linear_stack])
@pytest.mark.parametrize("metric", ["rmse", "mae"])
def test_score_single_precision_matrix_is_independent_of_units(function, metric):
    oof, y = make_members("regression", 60_000, 36)
    expected = function(oof, y, metric=metric).score
    for scale, shift in ((1e-6, 0), (1e6, 1e9), (1, 1.7e9)):
        converted_oof = {name: values * scale + shift for name, values in oof.items()}
        score = function(converted_oof, y * scale + shift, metric=metric).score
        assert score / scale == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("function", [*FUNCTIONS, partial(xgboost_stack, rounds=20)])
def test_held_out_large_target_offset_is_unchanged(function):
    oof, y = make_members("regression")
    shifted_oof = {name: values + 1.7e9 for name, values in oof.items()}
    score = function(shifted_oof, y + 1.7e9, metric="rmse").held_out.value
    assert score == pytest.approx(function(oof, y, metric="rmse").held_out.value, rel=0.02)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(("metric", "task"), [("logloss", "binary"), ("mae", "regression")])
def test_ensembler_duplicate_constant_or_perfect_members_are_handled(function, metric, task):
    oof, y = make_members(task)
    constant = np.full(len(y), y.mean())
    fit_members = partial(function, y=y, metric=metric)
    baseline = blend({"constant": constant}, y, metric=metric).score
    assert fit_members({"constant": constant}).score < 1.02 * baseline
    assert fit_members({"a": oof["member0"], "b": oof["member0"], "c": constant}).score < baseline
    assert fit_members({"perfect": y}).score < 0.01 * baseline


def test_held_out_random_target_is_at_chance():
    in_sample_scores = []
    cv_scores = []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        y = rng.integers(2, size=1500)
        oof = pd.DataFrame(rng.random((1500, 200)))
        ensembles = {function: function(oof, y, metric="auc") for function in FUNCTIONS}
        in_sample_scores.append(ensembles[hill_climb].score)
        cv_scores.append([ensemble.held_out.value for ensemble in ensembles.values()])
    assert min(in_sample_scores) > 0.6
    assert np.mean(cv_scores, axis=0) == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("function", [linear_stack, xgboost_stack])
@pytest.mark.parametrize("metric", ["rmse", "mae", "logloss"])
def test_held_out_fold_means_of_members_do_not_leak(function, metric):
    """A fold's prediction from the other folds' mean is a decreasing function of its own mean."""
    rng = np.random.default_rng(0)
    folds = np.arange(600) % 5
    y = np.array([-1, -0.5, 0, 0.5, 1])[folds] + rng.normal(size=600)
    y = (y > 0).astype(float) if metric == "logloss" else y
    constant = np.array([y[folds != fold].mean() for fold in range(5)])[folds]
    oof = {"constant": constant, "noisy": constant + rng.normal(0, 0.02, 600)}
    baseline = blend({"mean": np.full(600, y.mean())}, y, metric=metric).score
    assert function(oof, y, metric=metric, folds=folds).held_out.value > baseline


@pytest.mark.parametrize("name", ENSEMBLERS)
@pytest.mark.parametrize("metric", ["auc", "f1", "balanced_logloss"])
def test_cross_fit_fold_labels_do_not_reach_its_predictions(name, metric):
    oof, y = make_members("binary")
    folds = np.arange(len(y)) % 3
    before, after = (
        predict_oof(name, oof, make_evaluator(metric, labels, CVPlan(folds[None])))
        for labels in (y, np.where(folds == 0, 1 - y, y))
    )
    assert (before == after)[folds == 0].all()
    assert name == "blend" or (before != after)[folds != 0].any()


@pytest.mark.parametrize("name", ENSEMBLERS)
@pytest.mark.parametrize("is_backtest", [False, True])
@pytest.mark.parametrize("first_changed_row", [200, 600])
def test_cross_fit_time_folds_use_only_earlier_labels(name, is_backtest, first_changed_row):
    oof, y = make_members("regression", 1000)
    plan = make_time_plan(1000, is_backtest=is_backtest)
    before, after = (
        predict_oof(name, oof, make_evaluator("rmse", labels, plan))
        for labels in (y, np.r_[y[:first_changed_row], oof["member3"][first_changed_row:]])
    )
    assert (before == after)[200 : first_changed_row + 200].all()
    assert name == "blend" or (before != after)[first_changed_row + 200 :].any()


@pytest.mark.parametrize("name", ENSEMBLERS)
def test_cross_fit_missing_labels_match_a_fit_on_the_labeled_rows(name):
    oof, y = make_members("several values")
    y[100:, 1] = np.nan
    predictions = predict_oof(name, oof, make_evaluator("rmse", y))
    labeled_oof = {member: values[:100, 1] for member, values in oof.items()}
    expected = predict_oof(name, labeled_oof, make_evaluator("rmse", y[:100, 1]))
    assert predictions[:100, 1:] == pytest.approx(expected)
    assert np.isfinite(predictions).all()
