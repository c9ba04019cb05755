"""Every registered metric against scikit-learn, SciPy or its definition."""

import pickle
from functools import partial

import numpy as np
import pytest
from prediction_data import make_scoring_target
from scipy import stats
from sklearn import metrics as sk

from oofkit.metrics import find_metric, list_metric_names

# The scaled errors and the concordance read other columns, and have their own tests.
METRIC_NAMES = [
    *(name for name in list_metric_names() if not find_metric(name).columns),
    "map@1",
    "map@12",
    "map@40",
    "fbeta@0.5",
    "pinball@0.25",
]


def score_one_vs_rest(function, y_true, probabilities, sample_weight):
    indicators = y_true if probabilities.ndim == 1 else np.eye(probabilities.shape[1])[y_true]
    return function(indicators, probabilities, sample_weight=sample_weight)


def compute_gini(y_true, y_pred, sample_weight):
    """Sum the differences of all pairs, signed by the predicted order, relative to the best."""
    weights = np.ones(len(y_true)) if sample_weight is None else sample_weight
    differences = np.outer(weights, weights) * (y_true[:, None] - y_true)
    return (differences * np.sign(y_pred[:, None] - y_pred)).sum() / np.abs(differences).sum()


def compute_pearson(y_true, y_pred, sample_weight):
    covariance = np.cov(y_true, y_pred, aweights=sample_weight)
    return covariance[0, 1] / np.sqrt(covariance.diagonal().prod())


def compute_spearman(y_true, y_pred, sample_weight):
    if sample_weight is None:
        return stats.spearmanr(y_true, y_pred).statistic
    ranks = [np.sign(values[:, None] - values) @ sample_weight for values in (y_true, y_pred)]
    return compute_pearson(*ranks, sample_weight)


def compute_smape(y_true, y_pred, sample_weight):
    errors = [
        200 * abs(a - b) / (a + b) if a + b else 0 for a, b in zip(y_true, y_pred, strict=True)
    ]
    return np.average(errors, weights=sample_weight)


def compute_rmspe(y_true, y_pred, sample_weight):
    rows = y_true != 0
    weights = None if sample_weight is None else sample_weight[rows]
    return np.average(((y_true - y_pred)[rows] / y_true[rows]) ** 2, weights=weights) ** 0.5


def compute_balanced_log_loss(y_true, probabilities, sample_weight):
    weights = np.ones(len(y_true)) if sample_weight is None else sample_weight
    masks = [y_true == label for label in np.unique(y_true)]
    return np.mean([sk.log_loss(y_true, probabilities, sample_weight=weights * m) for m in masks])


def compute_map(k, y_true, ranking, sample_weight):
    rows = zip(y_true, ranking[:, :k].tolist(), strict=True)
    precisions = [1 / (top.index(label) + 1) if label in top else 0 for label, top in rows]
    return np.average(precisions, weights=sample_weight)


REFERENCES = {
    "accuracy": sk.accuracy_score,
    "auc": partial(score_one_vs_rest, sk.roc_auc_score),
    "average_precision": partial(score_one_vs_rest, sk.average_precision_score),
    "balanced_accuracy": sk.balanced_accuracy_score,
    "balanced_logloss": compute_balanced_log_loss,
    "brier": sk.brier_score_loss,
    "f1": sk.f1_score,
    "fbeta@0.5": partial(sk.fbeta_score, beta=0.5),
    "fbeta@2": partial(sk.fbeta_score, beta=2),
    "gini": compute_gini,
    "logloss": sk.log_loss,
    "macro_f1": partial(sk.f1_score, average="macro"),
    "mae": sk.mean_absolute_error,
    "mape": sk.mean_absolute_percentage_error,
    "mcc": sk.matthews_corrcoef,
    "medae": sk.median_absolute_error,
    "micro_f1": partial(sk.f1_score, average="micro"),
    "mse": sk.mean_squared_error,
    "pearson": compute_pearson,
    "pinball@0.25": partial(sk.mean_pinball_loss, alpha=0.25),
    "pinball@0.9": partial(sk.mean_pinball_loss, alpha=0.9),
    "qwk": partial(sk.cohen_kappa_score, weights="quadratic"),
    "r2": sk.r2_score,
    "regression_gini": compute_gini,
    "rmse": sk.root_mean_squared_error,
    "rmsle": sk.root_mean_squared_log_error,
    "rmspe": compute_rmspe,
    "samples_f1": sk.accuracy_score,
    "smape": compute_smape,
    "spearman": compute_spearman,
    "weighted_f1": partial(sk.f1_score, average="weighted"),
} | {f"map@{k}": partial(compute_map, k) for k in (1, 3, 12, 40)}


def draw_decisions(metric, rng, is_coarse):
    """Return labels and decisions for `metric`. Coarse ones have ties, zeros and certainties."""
    row_count = rng.integers(15, 80) * rng.choice([1, 20], p=[0.8, 0.2])
    class_count = 2 if metric.is_binary_only else rng.choice([2, 3, 14])
    if metric.prediction_type == "value":
        return rng.exponential(2, (2, row_count)).round(0 if is_coarse else 9)
    y = rng.permutation(row_count) % class_count
    probabilities = rng.dirichlet(np.ones(class_count), row_count)
    if is_coarse:
        probabilities = rng.multinomial(4, probabilities) / 4
    if metric.prediction_type == "probability":
        return y, probabilities[:, 1] if class_count == 2 else probabilities
    if metric.prediction_type == "ranking":
        return y, make_scoring_target(metric, y).fit_decision_rule(probabilities)(probabilities)
    if metric.prediction_type == "level":
        return y**2 + 3, probabilities.argmax(axis=1) ** 2 + 3
    return y, probabilities.argmax(axis=1)


@pytest.mark.parametrize("name", METRIC_NAMES)
@pytest.mark.parametrize("weighting", ["none", "counts", "real"])
def test_metric_random_input_matches_reference(name, weighting):
    metric = find_metric(name)
    for seed in range(12):
        rng = np.random.default_rng(seed)
        y, decisions = draw_decisions(metric, rng, is_coarse=seed % 2)
        weights = {
            "none": None,
            "counts": rng.integers(1, 4, len(y)).astype(float),
            "real": rng.exponential(size=len(y)),
        }[weighting]
        score = metric.function(*map(metric.to_training_scale, (y, decisions)), weights)
        assert score == pytest.approx(REFERENCES[name](y, decisions, sample_weight=weights))


@pytest.mark.parametrize("name", METRIC_NAMES)
def test_metric_perfect_predictions_have_lower_loss(name):
    metric = find_metric(name)
    y = np.arange(60) % 2
    target = make_scoring_target(metric, y + 1.0 if metric.prediction_type == "value" else y)
    predictions = target.y_true.astype(float)
    rule = pickle.loads(pickle.dumps(target.fit_decision_rule(predictions)))
    assert target.compute_loss(rule(predictions)) < target.compute_loss(rule(predictions[::-1]))


@pytest.mark.parametrize("name", METRIC_NAMES)
def test_metric_name_and_aliases_resolve_to_it(name):
    metric = find_metric(name)
    assert all(find_metric(alias) is metric for alias in (metric.name, *metric.aliases))


@pytest.mark.parametrize("offset", [0, -0.5])
def test_score_subsets_auc_with_ties_equals_scoring_each_subset(offset):
    rng = np.random.default_rng(0)
    target = make_scoring_target(find_metric("auc"), rng.integers(0, 2, 200))
    scores = rng.random(200, np.float32).round(1) + offset
    subsets = [np.arange(50), np.arange(0, 200, 3), np.flatnonzero(target.y_true), np.arange(0)]
    expected = [target.score_subset(scores, indices) for indices in subsets]
    np.testing.assert_array_equal(target.score_subsets(scores, subsets), expected)
