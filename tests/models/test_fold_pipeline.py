"""Fold pipelines give the arrays of a plain cross-validation loop, and check what models return."""

import numpy as np
import pytest
from helpers import create_workspace, get_leaderboard_names, make_tables, make_workspace
from lightgbm import LGBMClassifier
from model_candidates import TWO_FOLDS
from sklearn.base import BaseEstimator, clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from xgboost import XGBClassifier

from oofkit import Candidate, Features, OofkitError
from oofkit.models import MODELS
from oofkit.training.dataset import build_dataset
from oofkit.training.tasks import fit_fold


def run_reference_cv(estimator, X, y, X_test):
    oof = np.zeros(len(y))
    test_predictions = []
    for train_rows, validation_rows in StratifiedKFold(5, shuffle=True, random_state=42).split(
        X, y
    ):
        fitted = clone(estimator).fit(X.iloc[train_rows], y[train_rows])
        oof[validation_rows] = fitted.predict_proba(X.iloc[validation_rows])[:, 1]
        test_predictions.append(fitted.predict_proba(X_test)[:, 1])
    return oof, np.mean(test_predictions, axis=0)


def run_reference_climb(oof_by_name, y):
    """Add the member that most raises the AUC of the mean, until none does."""
    selected = []
    best_score = 0
    while len(selected) < 100:
        total = sum(oof_by_name[name] for name in selected)
        scores = {
            name: roc_auc_score(y, (total + oof) / (len(selected) + 1))
            for name, oof in sorted(oof_by_name.items())
        }
        if max(scores.values()) <= best_score:
            break
        best_score = max(scores.values())
        selected.append(max(scores, key=scores.get))
    return {name: selected.count(name) / len(selected) for name in oof_by_name}


def fit_first_fold(workspace, candidate):
    dataset = build_dataset(workspace.competition, Features(), keeps_frame=False)
    return fit_fold(dataset, next(iter(dataset.cv_plan)), candidate, [], with_test=True)


def test_models_blend_and_climb_equal_reference_loops():
    train, test, _ = make_tables()
    estimators = {
        "logistic": LogisticRegression(alpha=300),
        "forest": RandomForestClassifier(20, random_state=0, warm_start=True),
        "xgboost": XGBClassifier(n_estimators=20, n_jobs=-1),
        "lightgbm": LGBMClassifier(n_estimators=20, verbose=-1),
    }
    expected_oof = {}
    expected_test = {}
    # Fitting here first also shows that workers do not deadlock on this process's threads.
    for name, estimator in estimators.items():
        expected_oof[name], expected_test[name] = run_reference_cv(
            estimator, train[["a", "b"]], train.y, test[["a", "b"]]
        )
    workspace = make_workspace()
    for name, estimator in estimators.items():
        result = workspace.train(estimator, name=name, features=lambda table: table[["a", "b"]])
        predictions = workspace.predictions(name)
        np.testing.assert_allclose(predictions.oof[:, 0], expected_oof[name], atol=1e-7)
        np.testing.assert_allclose(predictions.test[:, 0], expected_test[name], atol=1e-6)
        assert result.score == pytest.approx(roc_auc_score(train.y, expected_oof[name]))
    workspace.blend()
    expected_mean = np.mean(list(expected_test.values()), axis=0)
    np.testing.assert_allclose(workspace.predictions("blend").test[:, 0], expected_mean, atol=1e-6)
    expected_weights = run_reference_climb(expected_oof, train.y)
    assert workspace.climb(stop_early=True).weights == pytest.approx(expected_weights)


def test_pipeline_that_selects_columns_receives_the_raw_table():
    train, test, _ = make_tables()
    columns = make_column_transformer((OneHotEncoder(), ["colour"]), ("passthrough", ["a"]))
    estimator = make_pipeline(columns, LogisticRegression())
    workspace = make_workspace()
    workspace.train(estimator, name="custom")
    expected_oof = run_reference_cv(estimator, train, train.y, test)[0]
    np.testing.assert_allclose(workspace.predictions("custom").oof[:, 0], expected_oof, atol=1e-7)


class FailingEstimator(BaseEstimator):
    def fit(self, X, y):
        raise ValueError("invalid input")


def test_run_with_a_failing_model_reports_it_and_trains_the_others(caplog):
    workspace = make_workspace()
    workspace.run(models=[FailingEstimator(), "knn"])
    assert "FailingEstimator failed: ValueError: invalid input" in caplog.text
    assert get_leaderboard_names(workspace) == {"knn"}


@pytest.mark.parametrize("name", ["lightgbm", "xgboost", "forest", "mlp"])
def test_train_with_a_misspelled_parameter_is_refused(name):
    with pytest.raises(OofkitError, match="max_dpeth"):
        make_workspace().train(name, params={"max_dpeth": 2})


def test_estimator_that_defaults_to_every_core_receives_one():
    class SingleThreadedClassifier(LGBMClassifier):
        def fit(self, X, y):
            assert self.n_jobs == 1
            return super().fit(X, y)

    pipeline = make_pipeline(StandardScaler(), SingleThreadedClassifier(n_estimators=3, verbose=-1))
    assert make_workspace().train(pipeline).score > 0.8


@pytest.mark.parametrize(
    ("task", "make_output", "message"),
    [
        (
            "binary",
            lambda rows: np.ones((rows, 2)),
            r"shape \(160,\); got float64 of shape \(160, 2",
        ),
        ("regression", lambda rows: np.ones(rows - 1), r"shape \(160,\); got .* \(159,\)"),
        ("multiclass", lambda rows: np.ones(rows), r"shape \(160, 3\); got"),
        ("regression", lambda rows: np.full(rows, "a"), "must predict numbers"),
        ("regression", lambda rows: np.full(rows, np.inf), "160 missing or infinite"),
    ],
)
def test_fit_fold_with_a_malformed_model_output_is_refused(task, make_output, message, monkeypatch):
    monkeypatch.setattr(MODELS["constant"], "predict", lambda _, X: make_output(len(X)))
    with pytest.raises(OofkitError, match=message):
        fit_first_fold(make_workspace(task), Candidate("constant"))


def test_fit_fold_with_max_columns_keeps_the_correlated_and_categorical_columns():
    train, test, sample = make_tables("regression")
    rng = np.random.default_rng(0)
    for table in (train, test):
        table[[f"noise{index}" for index in range(20)]] = rng.normal(size=(len(table), 20))
    workspace = create_workspace((train, test, sample), "r2", settings=TWO_FOLDS)
    result = fit_first_fold(workspace, Candidate("logistic", max_columns=3))
    assert result.feature_names == ["a", "b", "colour"]


def test_fit_fold_with_max_rows_subsamples_and_keeps_every_class(monkeypatch):
    targets = []
    fit = MODELS["constant"].fit
    monkeypatch.setattr(
        MODELS["constant"], "fit", lambda *args: targets.append(args[2]) or fit(*args)
    )
    fit_first_fold(make_workspace("multiclass"), Candidate("constant", max_rows=2))
    assert len(targets[0].y) <= 5
    assert set(targets[0].y) == {0, 1, 2}
