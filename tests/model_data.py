"""Small in-memory inputs for tests that fit a `Model` directly."""

import numpy as np
import pytest
import scipy.linalg  # noqa: F401 (loads the BLAS library that THREAD_POOLS must find)
from threadpoolctl import ThreadpoolController

from oofkit.features import FeatureMatrix
from oofkit.forecasting.forecaster import PanelModel
from oofkit.models import MODELS, FitOptions
from oofkit.tasks import SquaredError, TrainingTarget, create_class_objective

THREAD_POOLS = ThreadpoolController()
FAST_PARAMS = {
    "forest": {"n_estimators": 10},
    "extra-trees": {"n_estimators": 20, "min_samples_leaf": 8},
    "adaboost": {"n_estimators": 10},
    "gradient-boosting": {"n_estimators": 30},
    "lightgbm": {"rounds": 20, "learning_rate": 0.2, "feature_fraction": 1},
    "xgboost": {"rounds": 20, "learning_rate": 0.2, "colsample_bytree": 1},
    "catboost": {"rounds": 20, "learning_rate": 0.3},
    "mlp": {"members": 1, "width": 32, "epochs": 30},
    "gaussian-process": {"iterations": 8},
    "realmlp": {"n_epochs": 16, "batch_size": 32},
    "tabm": {"n_epochs": 30, "tabm_k": 4, "d_block": 32, "lr": 0.02},
}
LEARNING_MODELS = [
    name
    for name, model_class in MODELS.items()
    if name not in ("constant", "rule", "tabicl") and not issubclass(model_class, PanelModel)
]


def make_matrix(row_count=200, seed=0):
    """Return the numeric columns `a` and `b`, and the category `c` with four levels."""
    rng = np.random.default_rng(seed)
    columns = {
        "a": rng.normal(size=row_count),
        "b": rng.normal(size=row_count),
        "c": rng.integers(4, size=row_count),
    }
    return FeatureMatrix.from_columns(columns, row_count, {"c": 4})


def make_target(y, class_count=0, sample_weight=None, **fields):
    inner_fold_ids = (np.random.default_rng(0).permutation(len(y)) % 10).astype(np.int8)
    objective = create_class_objective(class_count) if class_count else SquaredError()
    return TrainingTarget(y, sample_weight, objective, inner_fold_ids=inner_fold_ids, **fields)


def make_signal_target(X, class_count=0):
    """Return a target that depends on every column of `make_matrix`, with noise."""
    a, b, c = X.values.T
    signal = 2 * a - b + (c == 1) + np.random.default_rng(2).normal(0, 0.5, len(X))
    if not class_count:
        return make_target(signal)
    edges = np.quantile(signal, np.arange(1, class_count) / class_count)
    return make_target(np.digitize(signal, edges), class_count)


def fit_model(name, X, target, params=None, **options):
    """Fit a registered model, by default with `FAST_PARAMS`. Skip it if it is not installed."""
    if reason := MODELS[name].get_unavailable_reason():
        pytest.skip(reason)
    params = FAST_PARAMS.get(name, {}) if params is None else params
    model = MODELS[name](params, FitOptions(**options))
    with THREAD_POOLS.limit(limits=1, user_api="blas"):  # As in a worker process.
        model.fit(X, target)
    return model
