"""The multi-label F1 scores against scikit-learn, and their thresholds against a grid."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import f1_score

from oofkit.metrics import ScoringTarget, find_metric

AVERAGES = ["micro", "macro", "weighted", "samples"]


def make_target(average, seed):
    """Return labels, one of which never occurs, and probabilities that have ties."""
    rng = np.random.default_rng(seed)
    probabilities = (rng.beta(1, 3, (120, 5)) * [1, 1, 0.6, 0.3, 0]).round(2)
    y = (rng.random(probabilities.shape) < probabilities).astype(float)
    weights = rng.exponential(size=len(y)) if seed % 2 else None
    metric = find_metric(f"{average}_f1").multilabel_variant
    return ScoringTarget(y, weights, metric=metric), probabilities


@pytest.mark.parametrize("average", AVERAGES)
@pytest.mark.parametrize("seed", range(4))
def test_score_equals_scikit_learn(average, seed):
    target, probabilities = make_target(average, seed)
    decisions = probabilities > 0.3
    options = {"average": average, "sample_weight": target.sample_weight, "zero_division": 0}
    assert target.score(decisions) == pytest.approx(f1_score(target.y, decisions, **options))


@pytest.mark.parametrize("average", AVERAGES)
@pytest.mark.parametrize("seed", range(4))
def test_fitted_rule_is_no_worse_than_any_shared_threshold(average, seed):
    target, probabilities = make_target(average, seed)
    rule = target.fit_decision_rule(probabilities)
    rules = [replace(rule, thresholds=threshold) for threshold in np.arange(0.005, 1, 0.01)]
    best_score = max(target.score(other(probabilities)) for other in rules)
    assert target.score(rule(probabilities)) >= best_score - 1e-12


@pytest.mark.parametrize("average", AVERAGES)
def test_score_ignores_decisions_for_missing_labels(average):
    target, probabilities = make_target(average, 0)
    target.y[::3, 1] = np.nan
    decisions = probabilities > 0.3
    assert target.score(decisions | np.isnan(target.y)) == target.score(decisions)
