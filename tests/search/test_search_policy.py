"""The decisions of a search, through `ask` and `tell` alone."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from oofkit.search.costs import TableProfile
from oofkit.search.policy import FreeTime, SearchPolicy
from oofkit.search.variants import create_candidate

PROFILE = TableProfile(100_000, 50_000, 20, 1, 1, 0, 5)
PORTFOLIO = [
    create_candidate("lightgbm-crossed", "lightgbm", "crossed", 0.5),
    create_candidate("xgboost-plain", "xgboost", "plain", 0.5),
    create_candidate("mlp-plain", "mlp", "plain", 0.5),
    create_candidate("catboost-plain", "catboost", "plain", 0.5),
    create_candidate("kernel-plain", "kernel", "plain", 0.5),
]


def ask(policy, fold_seconds, weights=None):
    return policy.ask(lambda _: FreeTime(fold_seconds, 1), weights or {})


def simulate(policy, fold_seconds, slowdown=1.0, errors=None):
    """Run until `ask` declines. Return the candidates and the unused seconds."""
    specs = []
    while spec := ask(policy, fold_seconds):
        seconds = min(slowdown * PROFILE.estimate_fold_seconds(spec), spec.seconds)
        policy.tell_fold(spec.name, seconds)
        policy.tell(spec.name, (errors or {}).get(spec.model, 1))
        fold_seconds -= seconds
        specs.append(spec)
    return specs, fold_seconds


def test_ask_with_ample_time_follows_the_portfolio_and_then_mutates():
    specs, _ = simulate(SearchPolicy(PORTFOLIO, PROFILE, {}), 200)
    names = [spec.name for spec in specs]
    assert names[:2] == ["lightgbm-crossed", "xgboost-plain"]
    assert {spec.name for spec in PORTFOLIO} < set(names)
    assert "+" in names[-1]


def test_ask_with_little_time_drops_encoders_before_rows():
    spec = ask(SearchPolicy(PORTFOLIO, PROFILE, {}), 2.5)
    assert spec.name == "lightgbm-values"
    assert 2 < spec.seconds < 2.5


@pytest.mark.parametrize("fold_seconds", [-5, 0, 0.01])
def test_ask_without_time_still_gives_one_model(fold_seconds):
    policy = SearchPolicy(PORTFOLIO, replace(PROFILE, row_count=5_000_000), {})
    spec = ask(policy, fold_seconds)
    assert spec.max_rows < 20_000
    assert spec.seconds > 0
    assert ask(policy, fold_seconds) is None


def test_ask_after_a_failed_first_candidate_gives_another_model():
    policy = SearchPolicy(PORTFOLIO, PROFILE, {})
    policy.tell(ask(policy, 100).name, None)
    assert ask(policy, 100).model == "xgboost"


@pytest.mark.parametrize("seed", range(20))
def test_any_search_stays_within_its_time_and_uses_most_of_it(seed):
    rng = np.random.default_rng(seed)
    budget_seconds, slowdown = 10 ** rng.uniform([0.7, -0.7], [2.3, 0.7])
    specs, unused_seconds = simulate(SearchPolicy(PORTFOLIO, PROFILE, {}), budget_seconds, slowdown)
    assert -0.01 <= unused_seconds <= 0.25 * budget_seconds
    assert len({spec.name for spec in specs}) == len(specs)
    assert not any(spec.is_subsampled for spec in specs)


def test_tell_fold_rescales_the_estimates_of_other_models():
    policy = SearchPolicy(PORTFOLIO, PROFILE, {})
    prior_seconds = policy.estimate_fold_seconds(PORTFOLIO[-1])
    spec = ask(policy, 1000)
    policy.tell_fold(spec.name, 3 * policy.estimate_fold_seconds(spec))
    assert policy.estimate_fold_seconds(PORTFOLIO[-1]) == pytest.approx(3 * prior_seconds, rel=0.1)


def test_inaccurate_model_is_not_mutated():
    specs, _ = simulate(SearchPolicy(PORTFOLIO, PROFILE, {}), 400, errors={"xgboost": 9})
    counts = Counter(spec.model for spec in specs)
    assert counts["xgboost"] == 1
    assert counts["lightgbm"] > 4


def test_ask_resumes_an_interrupted_candidate_with_its_time_limit():
    trials = {}
    spec = ask(SearchPolicy(PORTFOLIO, PROFILE, trials), 50)
    assert ask(SearchPolicy(PORTFOLIO, PROFILE, trials), 500) == spec


@pytest.mark.parametrize(("base_error", "is_expected"), [(1, True), (None, False)])
def test_ask_gives_a_dependent_candidate_only_after_its_base_has_a_record(base_error, is_expected):
    boosted = replace(PORTFOLIO[0], name="lightgbm-boosted", start_from="mlp-plain")
    policy = SearchPolicy([PORTFOLIO[2], boosted, PORTFOLIO[1]], PROFILE, {})
    assert [ask(policy, 100).name for _ in range(2)] == ["mlp-plain", "xgboost-plain"]
    policy.tell_fold("mlp-plain", 1)
    policy.tell("mlp-plain", base_error)
    policy.tell("xgboost-plain", 1)
    assert (ask(policy, 100).name == "lightgbm-boosted") == is_expected


def test_ask_drops_cheap_encoders_only_where_they_take_much_of_the_time():
    portfolio = [create_candidate("lightgbm-scored", "lightgbm", "scored", 0.5)]
    specs = [ask(SearchPolicy(portfolio, PROFILE, {}), s) for s in np.geomspace(30, 0.1, 200)]
    feature_sets = dict.fromkeys(spec.name.split("-")[1] for spec in specs)
    assert list(feature_sets) == ["scored", "additive", "values", "plain"]
    assert next(spec.name for spec in specs if spec.max_rows) == "lightgbm-additive-rows50000"
