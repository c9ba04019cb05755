"""Properties of every registered model."""

import itertools
import json
import os
import pickle
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from model_data import (
    FAST_PARAMS,
    LEARNING_MODELS,
    fit_model,
    make_matrix,
    make_signal_target,
    make_target,
)

from oofkit import Candidate, OofkitError
from oofkit.models import MODELS

X = make_matrix(200)
X_TEST = make_matrix(60, seed=1)


@pytest.mark.parametrize("name", LEARNING_MODELS)
@pytest.mark.parametrize("class_count", [0, 2])
def test_fit_uses_sample_weights(name, class_count):
    def compute_labels(matrix):
        return (matrix.values[:, 0] > 0).astype(int) if class_count else matrix.values[:, 0]

    is_weighted = np.arange(len(X)) % 5 < 2
    y = np.where(is_weighted, compute_labels(X), 1 - compute_labels(X))
    model = fit_model(name, X, make_target(y, class_count, np.where(is_weighted, 2.5, 1e-4)))
    assert np.corrcoef(model.predict(X_TEST), compute_labels(X_TEST))[0, 1] > 0.6


@pytest.mark.parametrize("name", LEARNING_MODELS)
@pytest.mark.parametrize(("seed", "scale"), [(42, 1e-9), (99_999_999_999, 1e12)])
def test_fit_accepts_any_seed_and_target_scale(name, seed, scale):
    model = fit_model(name, X, make_target(make_signal_target(X).y * scale), seed=seed)
    assert np.corrcoef(model.predict(X_TEST), make_signal_target(X_TEST).y)[0, 1] > 0.7


@pytest.mark.parametrize("name", LEARNING_MODELS)
def test_predict_unseen_category_and_missing_value_is_finite(name):
    values = X_TEST.values.copy()
    values[::2, 0] = np.nan
    values[:, 2] = X.level_counts[2]
    model = fit_model(name, X, make_signal_target(X, 3))
    assert model.predict(replace(X_TEST, values=values)).sum(axis=1) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("name", LEARNING_MODELS)
def test_effective_params_after_deadline_repeat_fit(name, monkeypatch):
    target = make_signal_target(X, 2)
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", itertools.count().__next__)
        model = fit_model(name, X, target, deadline=1.5)
    params = FAST_PARAMS.get(name, {}) | json.loads(json.dumps(model.get_effective_params()))
    MODELS[name].validate_params(params)
    repeated = fit_model(name, X, target, params)
    assert repeated.predict(X_TEST) == pytest.approx(model.predict(X_TEST))


def test_pickle_in_new_process_predicts_same(python):
    names = [
        name for name in ("constant", *LEARNING_MODELS) if not MODELS[name].get_unavailable_reason()
    ]
    targets = [make_signal_target(X, class_count) for class_count in (0, 3)]
    models = [fit_model(name, X, target) for name in names for target in targets]
    expected = [model.predict(X_TEST)[::-7] for model in models]
    Path("input.pickle").write_bytes(pickle.dumps((models, X_TEST.take(slice(None, None, -7)))))
    python(
        "-c",
        "import pickle; models, X = pickle.load(open('input.pickle', 'rb'));"
        "pickle.dump([model.predict(X) for model in models], open('output.pickle', 'wb'))",
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    outputs = pickle.loads(Path("output.pickle").read_bytes())
    for model, output, expected_output in zip(models, outputs, expected, strict=True):
        assert output == pytest.approx(expected_output, abs=1e-4), model.name


@pytest.mark.parametrize("name", ["lightgbm", "xgboost", "catboost", "mlp", "splines", "logistic"])
def test_pickle_holds_no_training_rows(name):
    matrix = make_matrix(20_000)
    params = FAST_PARAMS.get(name, {}) | ({"epochs": 1} if name == "mlp" else {})
    model = fit_model(name, matrix, make_signal_target(matrix), params)
    assert len(pickle.dumps(model)) < 8 * len(matrix)


@pytest.mark.parametrize("name", [n for n in MODELS if MODELS[n].accepts_multiple_targets])
@pytest.mark.parametrize("class_count", [0, 2])
def test_fit_multiple_targets_predicts_each(name, class_count):
    def compute_labels(matrix):
        values = matrix.values[:, [0, 1, 0]] * [1, 1000, -1] + [0, 500, 0.5]
        return (values > 0).astype(int) if class_count else values

    predictions = fit_model(name, X, make_target(compute_labels(X), class_count)).predict(X_TEST)
    expected = compute_labels(X_TEST)
    assert (np.abs(predictions - expected).mean(axis=0) < 0.65 * expected.std(axis=0)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": -1}, "seed must be an integer, 0 or more; got -1"),
        ({"seeds": 1.5}, "seeds must be an integer"),
        ({"max_rows": 0}, "max_rows must be an integer"),
        ({"params": [1]}, "params must be a dict"),
        ({"seconds": "5s"}, "seconds must be a positive number"),
    ],
)
def test_candidate_invalid_field_raises(options, message):
    with pytest.raises(OofkitError, match=message):
        Candidate("mlp", **options)


@pytest.mark.parametrize("name", ["forest", "extra-trees"])
def test_pickle_forest_is_smaller_than_estimator(name):
    matrix = make_matrix(1000)
    model = fit_model(name, matrix, make_signal_target(matrix, 3), {"n_estimators": 10})
    content = pickle.dumps(model)
    assert (pickle.loads(content).predict(X_TEST) == model.predict(X_TEST)).all()
    assert len(content) < len(pickle.dumps(model._estimator)) / 3
