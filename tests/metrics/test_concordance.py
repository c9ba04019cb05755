"""The concordance index and the risk scores against their pairwise definitions."""

import numpy as np
import pytest

from oofkit import OofkitError
from oofkit.metrics import find_metric
from oofkit.metrics.concordance import compute_concordance
from oofkit.tasks.survival import compute_risk_scores


def find_comparable_pairs(times, events):
    is_outlived = (times[:, None] < times) | ((times[:, None] == times) & (events == 0))
    return is_outlived & (events[:, None] == 1)


def compute_pairwise_concordance(times, events, risks, weights):
    pair_weights = np.outer(weights, weights) * find_comparable_pairs(times, events)
    return np.average((np.sign(risks[:, None] - risks) + 1) / 2, weights=pair_weights)


def draw_rows(seed):
    """Return times, events and risks. Some seeds give many ties in either."""
    rng = np.random.default_rng(seed)
    row_count = rng.integers(30, 300)
    times = rng.exponential(3, row_count).round(rng.choice([0, 6]))
    risks = (rng.normal(size=row_count) - times / 3).round(rng.choice([0, 6]))
    return times, (rng.random(row_count) < rng.choice([0.4, 1])).astype(float), risks


@pytest.mark.parametrize("seed", range(20))
def test_concordance_with_ties_and_weights_equals_pairwise_definition(seed):
    times, events, risks = draw_rows(seed)
    weights = np.random.default_rng(seed).integers(0, 4, len(times)) / 3
    for sample_weight in (None, weights):
        expected_weights = np.ones(len(times)) if sample_weight is None else weights
        expected = compute_pairwise_concordance(times, events, risks, expected_weights)
        assert compute_concordance(times, events, risks, sample_weight) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(5))
def test_risk_scores_equal_net_fraction_of_comparable_pairs(seed):
    times, events, _ = draw_rows(seed)
    pairs = find_comparable_pairs(times, events)
    assert compute_risk_scores(times, events) == pytest.approx(pairs.mean(1) - pairs.mean(0))


def test_concordance_without_an_event_is_undefined():
    assert np.isnan(compute_concordance(np.arange(5.0), np.zeros(5), np.arange(5.0)))


def test_group_concordance_is_mean_less_deviation_of_defined_groups():
    times, events, risks = draw_rows(1)
    groups = np.array(["a", "b", None], object)[np.arange(len(times)) % 3]
    groups[0] = "single row"
    masks = [np.array([group == name for group in groups]) for name in ("a", "b", None)]
    scores = [compute_pairwise_concordance(times[m], events[m], risks[m], m[m]) for m in masks]
    columns = {"time": times, "event": events, "Race group": groups}
    score = find_metric("concordance@Race group").function(None, risks, None, columns)
    assert score == pytest.approx(np.mean(scores) - np.std(scores))


def test_group_concordance_on_a_reserved_name_is_refused():
    with pytest.raises(OofkitError, match="reserved for the labels"):
        find_metric("concordance@event")
