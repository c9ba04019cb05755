"""Hill climbing against a naive implementation."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from prediction_data import make_evaluator, make_members, make_scoring_target, make_time_plan
from scipy.special import expit, logit
from scipy.stats import rankdata
from sklearn.metrics import max_error

from oofkit import blend, custom_metric, hill_climb
from oofkit.ensembles import HillClimbing, Members, fit_ensemble
from oofkit.metrics import METRICS

CASES = [
    ("auc", "binary"),
    ("logloss", "binary"),
    ("logloss", "multiclass"),
    ("accuracy", "binary"),
    ("accuracy", "multiclass"),
    ("rmse", "regression"),
    ("mae", "regression"),
]


def climb_naively(oof, compute_loss, steps=100, stop_early=True):
    """Score every member at every step. Return the best prefix's weights and loss."""
    selected = []
    losses = []
    total = 0
    while len(selected) < steps:
        trials = {name: compute_loss((total + oof[name]) / (len(selected) + 1)) for name in oof}
        name = min(trials, key=trials.get)
        if stop_early and losses and trials[name] >= losses[-1]:
            break
        selected.append(name)
        losses.append(trials[name])
        total = total + oof[name]
    selected = selected[: np.argmin(losses) + 1]
    return {name: selected.count(name) / len(selected) for name in oof}, min(losses)


def make_loss(metric, y, weights=None):
    target = make_scoring_target(METRICS[metric], y, weights)
    if metric != "accuracy":
        return target.compute_loss
    return lambda p: target.compute_loss(p.argmax(axis=1) if p.ndim == 2 else p > 0.5)


@pytest.mark.parametrize(("metric", "task"), CASES)
@pytest.mark.parametrize(("row_count", "member_count"), [(400, 5), (12_000, 14)])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_hill_climb_early_stopping_equals_naive(metric, task, row_count, member_count, is_weighted):
    oof, y = make_members(task, row_count, member_count)
    weights = np.random.default_rng(1).exponential(size=row_count) if is_weighted else None
    ensemble = hill_climb(oof, y, metric=metric, stop_early=True, sample_weight=weights)
    expected, loss = climb_naively(oof, make_loss(metric, y, weights))
    assert ensemble.weights == pytest.approx(expected)
    assert abs(ensemble.score) == pytest.approx(abs(loss))


@pytest.mark.parametrize(("metric", "task"), CASES)
def test_hill_climb_large_matrix_scores_as_naive(metric, task):
    oof, y = make_members(task, 20_000, 8)
    _, loss = climb_naively(oof, make_loss(metric, y), steps=40, stop_early=False)
    assert abs(hill_climb(oof, y, metric=metric, steps=40).score) == pytest.approx(abs(loss), 2e-4)


@pytest.mark.parametrize("task", ["binary", "multiclass"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_hill_climb_tied_votes_go_to_first_class(task, is_weighted):
    oof, y = make_members(task, 30_000, 6)
    votes = {n: p.round() if p.ndim == 1 else np.eye(4)[p.argmax(axis=1)] for n, p in oof.items()}
    weights = np.where(y == 0, 9.0, 1.0) if is_weighted else None
    expected, loss = climb_naively(votes, make_loss("accuracy", y, weights), 2, stop_early=False)
    ensemble = hill_climb(votes, y, metric="accuracy", steps=2, sample_weight=weights)
    assert ensemble.weights == expected
    assert ensemble.score == pytest.approx(-loss)


@pytest.mark.parametrize("metric", ["auc", "logloss", "accuracy"])
@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_hill_climb_negative_weights_give_probabilities(metric, task):
    oof, y = make_members(task)
    noise = make_members(task, seed=1)[0]["member0"]
    mixture = (oof["member0"] + noise) / 2
    ensemble = hill_climb({"mixture": mixture, "noise": noise}, y, metric=metric, negative=True)
    predictions = ensemble.predict({"mixture": mixture, "noise": noise[::-1]})
    assert ensemble.weights["noise"] < 0
    assert predictions.min() >= 0
    assert predictions.max() <= 1


def test_negative_weights_unbounded_scores_are_not_clipped():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=300)
    error = rng.normal(0, 9, 300)
    oof = {"near": 50 + y + error, "far": 50 + y + 2 * error}
    assert hill_climb(oof, y, metric="auc", negative=True).score == 1
    assert blend(oof, y, metric="auc", weights={"near": 2, "far": -1}).score == 1


@pytest.mark.parametrize(("metric", "shift", "digits"), [("auc", -8, 12), ("logloss", 0, 1)])
def test_hill_climb_rare_class_or_certain_members_scores_as_naive(metric, shift, digits):
    rng = np.random.default_rng(0)
    logits = rng.normal(shift, 2.5, 60_000)
    y = (rng.random(len(logits)) < expit(logits)).astype(int)
    oof = {
        f"member{scale}": expit(rng.normal(logits + rng.normal(), scale)).round(digits)
        for scale in np.linspace(0.8, 2, 10)
    }
    _, loss = climb_naively(oof, make_loss(metric, y), steps=50, stop_early=False)
    assert abs(hill_climb(oof, y, metric=metric, steps=50).score) == pytest.approx(abs(loss), 3e-4)


@pytest.mark.parametrize("function", [blend, hill_climb])
def test_rank_link_member_scale_is_ignored(function):
    oof, y = make_members("binary")
    oof["member1"] = oof["member1"].round(1)
    ranks = {name: (rankdata(values) - 0.5) / len(y) for name, values in oof.items()}
    oof["member0"] = 50 * logit(oof["member0"])
    predictions = function(oof, y, metric="auc", space="rank").predict(oof)
    assert predictions == pytest.approx(function(ranks, y, metric="auc").predict(ranks))


@pytest.mark.parametrize("row_count", [400, 30_000])
def test_logit_link_averages_logits(row_count):
    oof, y = make_members("binary", row_count)
    logits = {name: logit(values) for name, values in oof.items()}
    weights, _ = climb_naively(logits, lambda mean: make_loss("logloss", y)(expit(mean)))
    ensemble = hill_climb(oof, y, metric="logloss", space="logit", stop_early=True)
    assert ensemble.weights == pytest.approx(weights)
    expected = expit(sum(weights[name] * logits[name] for name in oof))
    assert ensemble.predict(oof) == pytest.approx(expected, abs=1e-4)


def test_hill_climb_custom_metric_equals_naive():
    oof, y = make_members("regression")
    metric = custom_metric(max_error, greater_is_better=False, needs="value")
    weights, _ = climb_naively(oof, partial(max_error, y))
    assert hill_climb(oof, y, metric=metric, stop_early=True).weights == pytest.approx(weights)


@pytest.mark.parametrize("metric", ["rmse", "r2"])
@pytest.mark.parametrize("negative", [False, True])
def test_held_out_gram_reduction_equals_separate_fits(metric, negative):
    rng = np.random.default_rng(0)
    y = 1e4 + rng.normal(size=900)
    weights = rng.random(900)
    folds = np.arange(900) % 3
    oof = pd.DataFrame({f"member{i}": y + rng.normal(0, 1 + i / 3, 900) for i in range(6)})
    oof = oof.assign(outlier=1e3 * oof.member0)
    fit_rows = partial(hill_climb, metric=metric, negative=negative, steps=30)
    expected = np.empty(900)
    for fold in range(3):
        is_train = folds != fold
        ensemble = fit_rows(oof[is_train], y[is_train], sample_weight=weights[is_train])
        expected[~is_train] = ensemble.predict(oof[~is_train])
    score = fit_rows(oof, y, sample_weight=weights, folds=folds).held_out.value
    assert score == pytest.approx(METRICS[metric].function(y, expected, weights), rel=1e-9)


@pytest.mark.parametrize("row_count", [1000, 50_000])
def test_hill_climb_time_folds_ignore_a_member_that_only_tracks_the_drift(row_count):
    rng = np.random.default_rng(0)
    plan = make_time_plan(row_count)
    signal, level = rng.normal(size=row_count), plan.fold_ids[0] - 1.5
    y = rng.random(row_count) < expit(signal + level)
    arrays = expit([signal, level + rng.normal(size=row_count)])[:, :, None]
    members = Members(2, arrays.__getitem__)
    fitted = fit_ensemble(HillClimbing(steps=10), members, make_evaluator("auc", y, plan))
    assert fitted.weights[0] > 0.75
