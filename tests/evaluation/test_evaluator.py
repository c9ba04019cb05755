"""Cross-validated scores and their standard errors."""

import numpy as np
import pytest
from prediction_data import (
    make_calibrated_predictions,
    make_evaluator,
    make_scoring_target,
    make_time_plan,
)
from sklearn.metrics import mean_absolute_error, root_mean_squared_log_error

from oofkit import OofkitError, custom_metric
from oofkit.evaluation import CVPlan
from oofkit.metrics import METRICS


def test_score_several_targets_is_mean_over_oof_rows():
    y, oof = np.random.default_rng(0).exponential(size=(2, 300, 2))
    folds = np.arange(300) % 4 - 1
    oof[folds < 0] = np.nan
    score = make_evaluator("rmsle", y, CVPlan(folds[None])).score(oof)
    masks = (folds >= 0, folds == 0, folds == 1, folds == 2)
    expected = [root_mean_squared_log_error(y[mask], oof[mask]) for mask in masks]
    assert [score.value, *score.folds] == pytest.approx(expected)
    assert score.perfect == 0


def test_score_missing_labels_uses_each_targets_labeled_rows():
    y, oof = np.random.default_rng(0).normal(size=(2, 300, 2))
    y[3:, 1] = np.nan
    evaluator = make_evaluator("mae", y)
    score = evaluator.score(oof)
    errors = [mean_absolute_error(y[:, 0], oof[:, 0]), mean_absolute_error(y[:3, 1], oof[:3, 1])]
    assert score.value == pytest.approx(np.mean(errors))
    assert score.error > 0
    split_scores = [evaluator.score_split(s, oof[s.validation_indices]) for s in evaluator.cv_plan]
    assert split_scores == pytest.approx(-np.array(score.folds))


def test_score_random_labels_threshold_is_cross_fitted():
    cv_scores = []
    in_sample_scores = []
    for seed in range(30):
        rng = np.random.default_rng(seed)
        y = rng.integers(2, size=100)
        probabilities = rng.random(100)
        cv_scores.append(make_evaluator("mcc", y).score(probabilities[:, None]).value)
        in_sample_scores.append(
            make_scoring_target(METRICS["mcc"], y).score_in_sample(probabilities)
        )
    assert abs(np.mean(cv_scores)) < 0.05
    assert np.mean(in_sample_scores) > 0.1


@pytest.mark.parametrize("metric", ["f1", "qwk"])
def test_score_time_folds_later_labels_do_not_change_earlier_folds(metric):
    y, probabilities = make_calibrated_predictions(2000, offset=2)
    scores = [
        make_evaluator(metric, labels, make_time_plan(2000)).score(probabilities[:, None])
        for labels in (y, np.r_[y[:1200], 1 - y[1200:]])
    ]
    assert scores[0].folds[:2] == scores[1].folds[:2]
    assert scores[0].folds[0] == pytest.approx(np.mean(scores[0].folds[1:]), abs=0.1)


@pytest.mark.parametrize("metric", ["auc", "f1", "mcc", "qwk", "spearman"])
def test_validate_one_label_in_validation_rows_is_refused(metric):
    evaluator = make_evaluator(metric, np.arange(100) < 10, make_time_plan(100))
    with pytest.raises(OofkitError, match=rf"{metric} is undefined.*all 80 validation rows"):
        evaluator.validate()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_score_non_finite_value_is_refused(value):
    metric = custom_metric(lambda *_: value, greater_is_better=True, needs="value", name="broken")
    with pytest.raises(OofkitError, match=f"broken is undefined.*returned {value}"):
        make_evaluator(metric, np.arange(20)).score(np.zeros((20, 1)))


def test_score_positives_without_weight_is_refused():
    y, probabilities = make_calibrated_predictions(50)
    with pytest.raises(OofkitError, match=r"auc is undefined.*'no'"):
        make_evaluator("auc", y, sample_weight=1.0 - y).score(probabilities[:, None])


@pytest.mark.parametrize(
    ("metric", "row_count"), [("auc", 90), ("auc", 1000), ("logloss", 1000), ("accuracy", 1000)]
)
def test_standard_error_matches_variation_between_tables(metric, row_count):
    scores = []
    differences = []
    for seed in range(100):
        y, probabilities = make_calibrated_predictions(row_count, seed)
        evaluator = make_evaluator(metric, y)
        noisy = 0.8 * probabilities + 0.2 * np.random.default_rng([seed, 1]).random(row_count)
        scores.append(evaluator.score(probabilities[:, None]))
        differences.append(scores[-1].compare(evaluator.score(noisy[:, None])))
    error = np.mean([score.error for score in scores])
    paired_error = np.mean([difference.error for difference in differences])
    assert error == pytest.approx(np.std([score.value for score in scores]), rel=0.2)
    assert paired_error == pytest.approx(np.std([d.gain for d in differences]), rel=0.2)
    assert paired_error < error


def test_standard_error_large_table_is_scaled_from_subsamples():
    y = np.random.default_rng(0).normal(size=150_000)
    score = make_evaluator("mae", y).score(np.zeros((len(y), 1)))
    assert score.error == pytest.approx(np.abs(y).std() / len(y) ** 0.5, rel=0.25)


def test_standard_error_copies_within_groups_count_once():
    y = np.random.default_rng(0).normal(size=200)
    groups = np.arange(200).repeat(25)
    evaluator = make_evaluator("mae", y[groups], CVPlan(groups[None] % 5, groups=groups))
    expected = np.abs(y).std() / len(y) ** 0.5
    assert evaluator.score(np.zeros((5000, 1))).error == pytest.approx(expected, rel=0.25)


def test_standard_error_backtest_covers_a_new_origin():
    plan = make_time_plan(5000, is_backtest=True)
    origin_errors = np.array([1.0, 4.0, 2.0, 7.0])
    oof = origin_errors[plan.fold_ids[0]][:, None]
    evaluator = make_evaluator("mae", np.zeros(5000), plan)
    score = evaluator.score(oof)
    student_variance = 3  # Of Student's t with three degrees of freedom.
    expected = origin_errors.std(ddof=1) * ((1 + 1 / 4) * student_variance) ** 0.5
    assert score.error == pytest.approx(expected, rel=0.05)
    assert score.compare(evaluator.score(oof + 1)).error == pytest.approx(0, abs=1e-9)


def test_compare_is_significant_only_beyond_two_errors():
    y, probabilities = make_calibrated_predictions(1000)
    accurate, rounded, constant = (
        make_evaluator("logloss", y).score(predictions[:, None])
        for predictions in (probabilities, probabilities.round(2), np.full(1000, 0.5))
    )
    assert accurate.compare(constant).is_significant
    assert not constant.compare(accurate).is_significant
    assert str(constant.compare(accurate)).endswith("worse")
    assert str(accurate.compare(rounded)).endswith("within noise")
