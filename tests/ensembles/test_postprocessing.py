"""A recipe's post-processing steps."""

import numpy as np
import pytest
from prediction_data import make_calibrated_predictions, make_evaluator, make_time_plan
from scipy.special import expit, logit

from oofkit import OofkitError
from oofkit.ensembles import Members, PostProcessing, cross_fit_ensemble

Y = np.random.default_rng(0).integers(1, 9, 500) * 10.0
NOISE = np.random.default_rng(1).normal(size=500)


def apply_steps(steps, predictions, evaluator):
    members = Members(1, lambda _: predictions[:, None])
    oof, _ = cross_fit_ensemble(PostProcessing.from_recipe(steps), members, evaluator)
    return evaluator.metric.from_training_scale(oof)[:, 0]


@pytest.mark.parametrize("metric", ["mae", "rmsle"])
@pytest.mark.parametrize(
    ("steps", "predictions"),
    [
        ({"shift": True}, Y - 7),
        ({"scale": True}, Y * 0.8),
        ({"round": True}, Y + NOISE),
        ({"clip": True}, np.where(Y == 80, 200, Y)),
        ({"scale": 2, "shift": -3, "round": 10, "clip": (None, 80)}, (Y + 3 + NOISE) / 2),
    ],
)
def test_postprocessing_distorted_values_are_recovered(steps, predictions, metric):
    assert apply_steps(steps, predictions, make_evaluator(metric, Y)) == pytest.approx(Y, abs=0.2)


def test_postprocessing_probabilities_are_scaled_and_shifted_as_logits():
    y, probabilities = make_calibrated_predictions(20_000)
    distorted = expit(logit(probabilities) / 2 + 1)
    steps = {"shift": True, "scale": True, "clip": True}
    predictions = apply_steps(steps, distorted, make_evaluator("logloss", y))
    assert predictions == pytest.approx(probabilities, abs=0.04)


@pytest.mark.parametrize("metric", ["accuracy", "f1"])
def test_postprocessing_label_metric_recovers_the_threshold(metric):
    y, probabilities = make_calibrated_predictions(5000)
    evaluator = make_evaluator(metric, y)
    steps = dict.fromkeys(["shift", "scale", "clip"], True)
    predictions = apply_steps(steps, expit(logit(probabilities) + 2), evaluator)
    expected_score = evaluator.score(probabilities[:, None]).value
    assert evaluator.score(predictions[:, None]).value == pytest.approx(expected_score, abs=0.01)


def test_postprocessing_random_target_is_at_chance():
    # An in-sample shift would score about 0.57 on so few rows.
    scores = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        evaluator = make_evaluator("accuracy", rng.integers(0, 2, 60))
        steps = dict.fromkeys(["shift", "scale", "clip"], True)
        predictions = apply_steps(steps, rng.uniform(size=60), evaluator)
        scores.append(evaluator.score(predictions[:, None]).value)
    assert np.mean(scores) == pytest.approx(0.5, abs=0.03)


def test_postprocessing_fold_labels_do_not_reach_its_predictions():
    steps = dict.fromkeys(["scale", "shift", "clip", "round"], True)
    is_changed = np.arange(500) % 5 == 0
    before, after = (
        apply_steps(steps, Y + 5 * NOISE, make_evaluator("mae", y)) for y in (Y, Y + 3 * is_changed)
    )
    assert (before == after)[is_changed].all()
    assert (before != after)[~is_changed].any()


def test_postprocessing_first_time_fold_gets_only_fixed_steps():
    evaluator = make_evaluator("mae", Y, make_time_plan(500))
    predictions = apply_steps({"scale": 2, "shift": True}, Y / 2 - 1, evaluator)
    assert predictions[100:200] == pytest.approx(Y[100:200] - 2)
    assert predictions[200:] == pytest.approx(Y[200:], abs=0.1)


@pytest.mark.parametrize(
    ("steps", "metric", "message"),
    [
        (["clip"], "mae", "must be a dict"),
        ({"clamp": True}, "mae", "Unknown postprocessing step 'clamp'"),
        ({"clip": (5, 1)}, "mae", r"must be True or \(low, high\); got \(5, 1\)"),
        ({"round": 0}, "mae", "must be True or a positive number; got 0"),
        ({"shift": "up"}, "mae", "must be True or a number"),
    ],
)
def test_postprocessing_invalid_steps_are_named(steps, metric, message):
    with pytest.raises(OofkitError, match=message):
        apply_steps(steps, Y, make_evaluator(metric, Y))
