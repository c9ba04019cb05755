"""Thresholds, class weights, cut points and rankings."""

import numpy as np
import pytest
from prediction_data import make_calibrated_predictions, make_scoring_target

from oofkit.metrics import METRICS
from oofkit.metrics.decision_rules import fit_ordinal_rule


@pytest.mark.parametrize("name", ["f1", "macro_f1", "mcc", "balanced_accuracy", "fbeta@2"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_threshold_rare_positives_is_near_optimal(name, is_weighted):
    y, probabilities = make_calibrated_predictions(4000, offset=3)
    target = make_scoring_target(METRICS[name], y, 1 + 4.0 * y if is_weighted else None)
    scores = [target.score((probabilities > t).astype(np.intp)) for t in np.arange(1, 100) / 100]
    assert target.score_in_sample(probabilities) > max(scores) - 0.005
    assert target.score((probabilities > 0.5).astype(np.intp)) < max(scores) - 0.005


def test_class_weights_rare_classes_improve_balanced_accuracy():
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet([8, 1, 0.5], 3000)
    y = rng.multinomial(1, probabilities).argmax(axis=1)
    target = make_scoring_target(METRICS["balanced_accuracy"], y)
    assert target.score_in_sample(probabilities) > target.score(probabilities.argmax(axis=1)) + 0.1


def test_cut_points_shrunken_values_recover_levels():
    y = np.random.default_rng(0).choice([3.0, 4.0, 6.0, 9.0], 1500, p=[0.05, 0.5, 0.4, 0.05])
    rule = make_scoring_target(METRICS["qwk"], y).fit_decision_rule(5 + y / 10)
    assert (rule(5 + y / 10) == y).all()
    assert rule(np.array([-99.0, 99.0])).tolist() == [3, 9]


def test_kappa_rule_beats_free_cut_points_on_new_rows():
    gains = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        values = rng.normal(2.5, 0.5, 21_000)
        y = rng.normal(values, 0.6).round().clip(0, 5)
        train = make_scoring_target(METRICS["qwk"], y[:1000])
        test = make_scoring_target(METRICS["qwk"], y[1000:])
        rules = train.fit_decision_rule(values[:1000]), fit_ordinal_rule(train, values[:1000])
        score, free_score = (test.score(rule(values[1000:])) for rule in rules)
        gains.append(score - free_score)
    assert np.mean(gains) > 0.003


def test_top_k_rule_lists_most_probable_first():
    probabilities = np.array([[0.1, 0.2, 0.4, 0.3], [0.25, 0.25, 0.25, 0.25]])
    rule = make_scoring_target(METRICS["map@3"], np.array([0, 1])).fit_decision_rule(probabilities)
    assert rule(probabilities).tolist() == [[2, 3, 1], [0, 1, 2]]
