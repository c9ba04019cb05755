"""The linear stack and its calibration."""

import numpy as np
import pandas as pd
import pytest
from prediction_data import (
    make_calibrated_predictions,
    make_evaluator,
    make_members,
    make_time_plan,
)
from scipy.special import expit, logit, softmax
from sklearn.linear_model import LinearRegression, LogisticRegression

import oofkit
from oofkit import blend, custom_metric, linear_stack, xgboost_stack
from oofkit.ensembles import LinearStack, Members, fit_ensemble
from oofkit.metrics import METRICS


def compute_balanced_loss(y_true, y_pred):
    return -(np.log(y_pred[y_true == 1]).mean() + np.log(1 - y_pred[y_true == 0]).mean()) / 2


def test_linear_stack_many_rows_equals_linear_regression():
    oof, y = make_members("regression", 20_000)
    X = pd.DataFrame(oof)
    expected = LinearRegression().fit(X, y).predict(X)
    assert linear_stack(oof, y, metric="rmse").predict(oof) == pytest.approx(expected, abs=0.02)


def test_linear_stack_many_rows_equals_logistic_regression():
    oof, y = make_members("binary", 20_000)
    X = logit(pd.DataFrame(oof))
    expected = LogisticRegression(alpha=0).fit(X, y).predict_proba(X)[:, 1]
    assert linear_stack(oof, y, metric="auc").predict(oof) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(("separation", "temperature"), [(4, 1), (5, 8), (7, 20)])
def test_linear_stack_many_classes_few_rows_recovers_sharpness(separation, temperature):
    rng = np.random.default_rng(0)
    y = np.arange(600) % 60
    logits = separation * (separation * np.eye(60)[y] + rng.normal(size=(600, 60)))
    oof = {
        "underconfident": softmax(logits / separation / temperature, axis=1),
        "noise": softmax(rng.normal(size=logits.shape), axis=1),
    }
    optimal_loss = blend({"optimal": softmax(logits, axis=1)}, y, metric="logloss").score
    ensemble = linear_stack(oof, y, metric="logloss", folds=np.arange(600) // 120)
    assert ensemble.held_out.value < 1.05 * optimal_loss + 0.03


@pytest.mark.parametrize(
    "metric",
    [
        "balanced_logloss",
        custom_metric(compute_balanced_loss, greater_is_better=False, needs="probability"),
    ],
)
def test_linear_stack_balanced_metric_finds_the_prior_shift(metric):
    y, probabilities = make_calibrated_predictions(3000, offset=2.5)
    optimal_loss = compute_balanced_loss(y, expit(logit(probabilities) - logit(y.mean())))
    score = linear_stack({"calibrated": probabilities}, y, metric=metric).held_out
    assert score.value == pytest.approx(optimal_loss, rel=0.01)


def test_linear_stack_balanced_multiclass_metric_reweights_the_priors():
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet(np.geomspace(4, 0.2, 10), 3000)
    y = rng.multinomial(1, probabilities).argmax(axis=1)
    optimal_loss = METRICS["balanced_logloss"].function(y, probabilities / np.bincount(y), None)
    score = linear_stack({"calibrated": probabilities}, y, metric="balanced_logloss").held_out
    assert score.value == pytest.approx(optimal_loss, rel=0.02)


def test_xgboost_stack_balanced_metric_finds_the_prior_shift():
    y, probabilities = make_calibrated_predictions(3000, offset=2.5)
    optimal_loss = compute_balanced_loss(y, expit(logit(probabilities) - logit(y.mean())))
    score = xgboost_stack({"calibrated": probabilities}, y, metric="balanced_logloss").held_out
    assert score.value == pytest.approx(optimal_loss, rel=0.03)


def test_xgboost_stack_many_classes_learns_from_features():
    rng = np.random.default_rng(0)
    logits = 2.5 * rng.normal(size=(3000, 30))
    y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    features = rng.integers(2, size=(3000, 1))
    oof = {
        name: softmax(rng.normal(logits, np.where(features == index, 0.5, 3)), axis=1)
        for index, name in enumerate("ab")
    }
    options = {"metric": "logloss", "folds": np.arange(3000) % 2}
    ensemble = xgboost_stack(oof, y, features=features, **options)
    assert ensemble.held_out.compare(linear_stack(oof, y, **options).held_out).is_significant
    probabilities = ensemble.predict(oof, features=features)
    assert probabilities.sum(axis=1) == pytest.approx(1)
    first_rows = {name: values[:1] for name, values in oof.items()}
    assert ensemble.predict(first_rows, features=features[:1]) == pytest.approx(probabilities[:1])


def test_linear_stack_separable_classes_bounds_a_mislabeled_rows_loss():
    y = np.arange(600) % 5
    logits = 8 * np.eye(5)[y] + np.random.default_rng(0).normal(0, 1, (600, 5))
    oof = {"accurate": softmax(logits, axis=1), "underconfident": softmax(logits / 8, axis=1)}
    probabilities = linear_stack(oof, y, metric="logloss").predict(oof)
    assert probabilities.min() > 0.01 / len(y)
    assert probabilities.sum(axis=1) == pytest.approx(1)
    y[0] = 1
    assert linear_stack(oof, y, metric="logloss").held_out.value < 12 / len(y)


def test_linear_stack_pinball_loss_predicts_the_quantile():
    oof, y = make_members("regression", 3000)
    predictions = linear_stack(oof, y, metric="pinball@0.9").predict(oof)
    assert (y < predictions).mean() == pytest.approx(0.9, abs=0.02)


def test_linear_stack_custom_logarithmic_metric_matches_best_member():
    rng = np.random.default_rng(0)
    log_y = rng.normal(3, 2, 1000)
    oof = {f"member{scale}": np.exp(rng.normal(log_y, scale)) for scale in (0.3, 0.5, 1)}
    metric = custom_metric(
        lambda y_true, y_pred: np.abs(np.log(y_true / y_pred)).mean(),
        greater_is_better=False,
        needs="value",
    )
    best_score = blend({"best": oof["member0.3"]}, np.exp(log_y), metric=metric).score
    assert linear_stack(oof, np.exp(log_y), metric=metric).held_out.value < best_score


@pytest.mark.parametrize("seed", range(5))
def test_linear_stack_backtest_weights_are_no_worse_than_the_best_member(seed):
    rng = np.random.default_rng(seed)
    y = rng.normal(size=1000)
    # The others have the best member's error and slightly more, so no mixture gains.
    errors = rng.normal(size=1000)
    arrays = [(y + factor * errors)[:, None] for factor in (1, 1.02, 1.05, 1.1)]
    evaluator = make_evaluator("mae", y, make_time_plan(1000, is_backtest=True))
    members = Members(len(arrays), arrays.__getitem__)
    predictions = fit_ensemble(LinearStack(), members, evaluator).predict(members, evaluator.metric)
    assert predictions == pytest.approx(arrays[0])


def test_linear_stack_backtest_is_convex_and_ignores_a_level_error():
    oof, y = make_members("regression", 1000)
    arrays = [values[:, None] for values in (*oof.values(), 2 * y)]
    evaluator = make_evaluator("mae", y + 0.5, make_time_plan(1000, is_backtest=True))
    members = Members(len(arrays), arrays.__getitem__)
    fitted = fit_ensemble(LinearStack(), members, evaluator)
    assert fitted.weights.min() >= 0
    assert fitted.weights.sum() == pytest.approx(1)
    assert fitted.weights[-1] < 0.05
    expected = np.tensordot(fitted.weights, arrays, 1)
    assert fitted.predict(members, evaluator.metric) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("task", "metric"), [("binary", "logloss"), ("multiclass", "logloss"), ("regression", "mae")]
)
def test_linear_stack_sampled_hessians_match_exact_ones(task, metric, monkeypatch):
    oof, y = make_members(task, 6000)
    expected_score = linear_stack(oof, y, metric=metric).held_out.value
    monkeypatch.setattr("oofkit.ensembles.linear_stacking.MIN_HESSIAN_ROWS", 1000)
    monkeypatch.setattr("oofkit.ensembles.linear_stacking.MAX_START_ROWS", 500)
    score = linear_stack(oof, y, metric=metric).held_out.value
    assert score == pytest.approx(expected_score, rel=5e-4)


@pytest.mark.parametrize("metric", ["mae", "rmse"])
def test_linear_stack_snaps_to_observed_labels_only_where_the_metric_gains(metric):
    rng = np.random.default_rng(0)
    y = rng.choice([0.0, 10.0, 25.0], 1000)
    oof = {name: y + rng.normal(0, 2, len(y)) for name in "ab"}
    predictions = oofkit.linear_stack(oof, y, metric=metric).predict(oof)
    assert (set(predictions) == {0, 10, 25}) == (metric == "mae")
