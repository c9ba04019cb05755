"""The models for many classes, sparse inputs and small tables learn what they are meant for."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import create_workspace, make_tables
from model_data import fit_model, make_target
from sklearn.metrics import log_loss, roc_auc_score

from oofkit.features import FeatureMatrix
from oofkit.tasks import Quantile


def make_numeric_matrix(values):
    return FeatureMatrix.from_columns({f"x{i}": c for i, c in enumerate(values.T)}, len(values))


@pytest.mark.parametrize("name", ["ridge", "kernel", "gaussian-process"])
def test_fit_many_small_classes_gives_sharp_probabilities(name):
    rng = np.random.default_rng(0)
    y = np.arange(400) % 40
    X = make_numeric_matrix(rng.normal(size=(40, 50))[y] + rng.normal(0, 0.8, (400, 50)))
    model = fit_model(name, X.take(slice(240)), make_target(y[:240], 40))
    assert log_loss(y[240:], model.predict(X.take(slice(240, None)))) < 0.3


@pytest.mark.parametrize("name", ["ridge", "kernel", "gaussian-process", "sparse-linear"])
@pytest.mark.parametrize("class_count", [2, 12])
def test_fit_random_labels_is_not_confident(name, class_count):
    rng = np.random.default_rng(0)
    y = rng.permutation(480) % class_count
    X = make_numeric_matrix(rng.normal(size=(480, 60)))
    model = fit_model(name, X.take(slice(240)), make_target(y[:240], class_count))
    loss = log_loss(y[240:], model.predict(X.take(slice(240, None))))
    assert loss < 1.15 * np.log(class_count)


def test_gaussian_process_ignores_noise_columns_and_learns_warp():
    values = np.random.default_rng(0).uniform(size=(300, 6))
    y = np.sin(9 * values[:, 0]) * values[:, 1]
    values[:, 0] = np.exp(5 * values[:, 0])
    X = make_numeric_matrix(values)
    model = fit_model("gaussian-process", X.take(slice(200)), make_target(y[:200]), {})
    assert np.std(model.predict(X.take(slice(200, None))) - y[200:]) < 0.15 * y.std()


@pytest.mark.parametrize(("cross_order", "is_learned"), [(1, False), (2, True)])
def test_sparse_linear_learns_interaction_only_with_crosses(cross_order, is_learned):
    first, second = np.random.default_rng(0).integers(12, size=(2, 1200))
    y = (first + second) % 2
    X = FeatureMatrix.from_columns({"a": first, "b": second}, 1200, {"a": 12, "b": 12})
    params = {"cross_order": cross_order}
    model = fit_model("sparse-linear", X.take(slice(900)), make_target(y[:900], 2), params)
    score = roc_auc_score(y[900:], model.predict(X.take(slice(900, None))))
    assert (score > 0.9) == is_learned


@pytest.mark.parametrize(("params", "deadline"), [({"penalty": 0.3}, np.inf), ({}, 0)])
def test_sparse_linear_single_fit_is_accurate(params, deadline):
    codes = np.random.default_rng(0).integers(50, size=600)
    X = FeatureMatrix.from_columns({"a": codes}, 600, {"a": 50})
    model = fit_model("sparse-linear", X, make_target(codes % 3, 3), params, deadline=deadline)
    assert log_loss(codes % 3, model.predict(X)) < 0.2
    assert model.is_truncated == (deadline == 0)


def test_train_sparse_linear_reads_text_column():
    train, test, sample = make_tables()
    rng = np.random.default_rng(0)

    def make_reviews(labels):
        words = rng.integers(100, size=(len(labels), 8))
        return [
            " ".join([*(f"word{word}" for word in row), "great" if label else "awful"])
            for row, label in zip(words, labels, strict=True)
        ]

    train = train[["id", "y"]].assign(review=make_reviews(train.y))
    test = test[["id"]].assign(review=make_reviews(test.a > 0))
    assert create_workspace((train, test, sample), "auc").train("sparse-linear").score > 0.99


def test_catboost_treats_many_levels_as_categories():
    rng = np.random.default_rng(0)
    codes = rng.integers(400, size=4000)
    y = rng.integers(2, size=400)[codes]
    X = FeatureMatrix.from_columns({"id": codes}, 4000, {"id": 400})
    model = fit_model("catboost", X.take(slice(3000)), make_target(y[:3000], 2))
    assert roc_auc_score(y[3000:], model.predict(X.take(slice(3000, None)))) > 0.95


def test_gaussian_process_in_cells_is_almost_as_accurate_as_exact():
    values = np.random.default_rng(0).uniform(size=(900, 2))
    y = np.sin(12 * values[:, 0]) * np.cos(12 * values[:, 1])
    X = make_numeric_matrix(values)

    def compute_error(row_count, cell_rows):
        params = {"tuning_rows": 150, "iterations": 8, "cell_rows": cell_rows}
        rows = slice(row_count)
        model = fit_model("gaussian-process", X.take(rows), make_target(y[rows]), params)
        return np.std(model.predict(X.take(slice(700, None))) - y[700:])

    assert compute_error(700, 150) < 0.5 * compute_error(150, 150)
    assert compute_error(700, 150) < compute_error(700, 700) + 0.05 * y.std()


@pytest.mark.parametrize("name", ["lightgbm", "xgboost", "catboost", "gradient-boosting", "mlp"])
def test_fit_pinball_follows_a_spread_that_depends_on_a_feature(name):
    rng = np.random.default_rng(0)
    values = rng.uniform(size=(1200, 1))
    is_wide = values[:, 0] > 0.5
    y = rng.normal(size=1200) * np.where(is_wide, 4, 1)
    target = replace(make_target(y), objective=Quantile(0.9))
    X = make_numeric_matrix(values)
    is_covered = y <= fit_model(name, X, target).predict(X)
    assert is_covered[is_wide].mean() == pytest.approx(0.9, abs=0.07)
    assert is_covered[~is_wide].mean() == pytest.approx(0.9, abs=0.09)


def test_ridge_with_more_columns_than_rows_matches_the_narrow_fit():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(60, 20))
    y = values[:40] @ rng.normal(size=20) + rng.normal(0, 2, 40)
    target = make_target(y, sample_weight=rng.uniform(0.5, 2, 40))
    predictions = []
    # Ten copies of each column shift the best penalty by exactly two steps of its grid.
    for copy_count in (1, 10):
        X = make_numeric_matrix(values.repeat(copy_count, axis=1))
        predictions.append(fit_model("ridge", X.take(slice(40)), target).predict(X))
    assert np.corrcoef(predictions[0][:40], y)[0, 1] > 0.8
    np.testing.assert_allclose(*predictions, atol=1e-6)
