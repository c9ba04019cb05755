"""Weights, missing values, columns and labels reach an estimator however it is wrapped."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import create_workspace, make_tables, make_workspace
from lightgbm import LGBMClassifier
from model_data import make_matrix, make_signal_target, make_target
from sklearn import ensemble
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from xgboost import XGBRegressor

from oofkit import Candidate, OofkitError
from oofkit.models import FitOptions

X = make_matrix(300)
RIDGE = make_pipeline(StandardScaler(), Ridge())
LOGISTIC = make_pipeline(StandardScaler(), LogisticRegression())


class PlainRegressor:
    __sklearn_tags__ = Ridge().__sklearn_tags__

    def fit(self, X, y, sample_weight=None):
        self.ridge_ = Ridge().fit(X, y, sample_weight)

    def predict(self, X):
        return self.ridge_.predict(X)


class OutputEstimator:
    """Applies `transform_output` to a logistic regression's probabilities."""

    def __init__(self, transform_output):
        self.transform_output = transform_output

    def fit(self, X, y):
        self.logistic = LogisticRegression().fit(X, np.rint(y))

    def predict(self, X):
        return self.transform_output(self.logistic.predict_proba(X))


def predict_estimator(estimator, target, inputs=X):
    model = Candidate(estimator).create_model(FitOptions())
    model.fit(inputs, target)
    return model.predict(inputs)


def compute_scores(workspace, models):
    results = workspace.train_all([Candidate(model, f"m{i}") for i, model in enumerate(models)])
    assert len(results) == len(models)
    return np.array([result.score for result in results])


def test_train_weight_column_reaches_wrapped_estimators():
    train, test, sample = make_tables("regression")
    is_weighted = train.id % 2
    train["w"] = np.where(is_weighted, 1, 1e-6)
    train["y"] = np.where(is_weighted, train.a, -train.a)
    workspace = create_workspace((train, test, sample), "r2", settings='weight = "w"\n')
    models = ["svm", ensemble.VotingRegressor([("pipeline", RIDGE)])]
    assert (compute_scores(workspace, models) > 0.7).all()


@pytest.mark.parametrize(
    ("class_count", "estimator"),
    [
        (0, ensemble.VotingRegressor([("ridge", Ridge()), ("off", "drop")])),
        (0, ensemble.VotingRegressor([("a", RIDGE), ("b", XGBRegressor(n_estimators=9))])),
        (0, ensemble.VotingRegressor([("a", RIDGE), ("b", KNeighborsRegressor())])),
        (0, ensemble.StackingRegressor([("pipeline", RIDGE)])),
        (0, ensemble.StackingRegressor([("pipeline", RIDGE)], KNeighborsRegressor())),
        (0, ensemble.BaggingRegressor(RIDGE)),
        (0, ensemble.AdaBoostRegressor(Ridge(), n_estimators=3)),
        (0, ensemble.GradientBoostingRegressor(init=Ridge(), n_estimators=3)),
        (0, TransformedTargetRegressor(Ridge())),
        (0, TransformedTargetRegressor(RIDGE, transformer=StandardScaler())),
        (0, TransformedTargetRegressor(KNeighborsRegressor())),
        (0, make_pipeline(StandardScaler(), RIDGE)),
        (0, make_pipeline(SelectFromModel(Ridge(), threshold=0), Ridge())),
        (0, make_pipeline(StandardScaler(), PlainRegressor())),
        (0, GridSearchCV(RIDGE, {"ridge__alpha": [1]}, cv=2)),
        (0, GridSearchCV(RIDGE, {"ridge": [Ridge(2)]}, cv=2, scoring="neg_mean_squared_error")),
        (0, RFE(Ridge(), n_features_to_select=6)),
        (0, PlainRegressor()),
        (2, CalibratedClassifierCV(LOGISTIC, cv=2)),
        (2, OneVsRestClassifier(LOGISTIC)),
        (2, ensemble.StackingClassifier([("pipeline", LOGISTIC)])),
    ],
    ids=lambda value: type(value).__name__,
)
def test_fit_any_wrapper_uses_sample_weights(class_count, estimator):
    expected = X.values[:, 0] > 0 if class_count else X.values[:, 0]
    is_weighted = np.arange(len(X)) % 3 == 0
    y = np.where(is_weighted, expected, 1 - expected)
    target = make_target(y, class_count, np.where(is_weighted, 1, 1e-6))
    assert np.corrcoef(predict_estimator(estimator, target), expected)[0, 1] > 0.8


def test_train_pipeline_that_accepts_nan_receives_missing_values():
    train, test, sample = make_tables()
    train = train.assign(a=train.b.mask(train.y == 1), b=0)
    workspace = create_workspace((train, test.assign(a=test.a.mask(test.b > 0)), sample), "auc")
    imputing = make_pipeline(SimpleImputer(add_indicator=True), LogisticRegression())
    models = [
        imputing,
        GridSearchCV(imputing, {}, cv=2),
        make_pipeline(StandardScaler(), ensemble.HistGradientBoostingClassifier(max_iter=20)),
    ]
    assert (compute_scores(workspace, models) > 0.99).all()
    assert compute_scores(workspace, [LOGISTIC]) < 0.9


def test_train_estimator_that_names_columns_receives_raw_columns():
    one_hot = (OneHotEncoder(), ["colour"])
    named = make_pipeline(make_column_transformer(one_hot, ("passthrough", ["a"])), LOGISTIC)
    imputer = SimpleImputer(strategy="most_frequent").set_output(transform="pandas")
    models = [
        ensemble.VotingClassifier([("pipeline", named)], voting="soft"),
        ensemble.HistGradientBoostingClassifier(max_iter=20, categorical_features=["colour"]),
        make_pipeline("passthrough", LogisticRegression()),
        make_pipeline(imputer, make_column_transformer(one_hot, remainder="passthrough"), LOGISTIC),
        make_pipeline(
            make_column_transformer(("drop", ["id"]), one_hot, remainder="passthrough"), LOGISTIC
        ),
    ]
    assert (compute_scores(make_workspace(), models) > 0.8).all()


@pytest.mark.parametrize("columns", [["word", "code"], [0, 1]])
def test_fit_catboost_categories_accept_missing_values(columns):
    catboost = pytest.importorskip("catboost")
    frame = pd.DataFrame({"word": ["a", None, "b"] * 20, "code": [1, 2, np.nan] * 20})
    y = np.array([0.0, 5.0, 9.0] * 20)
    estimator = catboost.CatBoostRegressor(
        iterations=30, cat_features=columns, one_hot_max_size=3, learning_rate=0.5, verbose=0
    )
    assert predict_estimator(estimator, make_target(y), frame) == pytest.approx(y, abs=0.2)


@pytest.mark.parametrize(
    "vectorizer", [TfidfVectorizer(), make_union(TfidfVectorizer(), CountVectorizer())]
)
def test_fit_text_pipeline_reads_only_text_column(vectorizer):
    frame = pd.DataFrame({"review": ["very good", "very bad", None] * 20})
    target = make_target(np.array([1, 0, 0] * 20), 2)
    estimator = make_pipeline(vectorizer, LogisticRegression())
    assert Candidate(estimator).takes_frame
    assert ((predict_estimator(estimator, target, frame) > 0.5) == target.y).all()
    with pytest.raises(OofkitError, match=r"make_column_transformer.*'review'"):
        predict_estimator(estimator, target, frame.assign(stars=1))


def test_fit_sparse_block_reaches_estimator():
    y = np.arange(len(X)) % 2
    matrix = replace(X, sparse=scipy.sparse.csr_array(np.c_[y, 1 - y].astype(float)))
    assert Candidate(LogisticRegression()).create_model(FitOptions()).accepts_sparse
    assert ((predict_estimator(LogisticRegression(), make_target(y, 2), matrix) > 0.5) == y).all()


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("transform_output", [np.asarray, np.log, pd.DataFrame, lambda p: p / 2])
def test_predict_one_column_per_class_gives_probabilities(class_count, transform_output):
    target = make_signal_target(X, class_count)
    predictions = predict_estimator(OutputEstimator(transform_output), target)
    assert predictions == pytest.approx(predict_estimator(LogisticRegression(), target))


@pytest.mark.parametrize(
    ("class_count", "transform_output", "message"),
    [
        (0, np.asarray, r"must return shape \(300,\); got \(300, \d+\)"),
        (2, np.transpose, r"got \(2, 300\)"),
        (2, np.ravel, r"got \(600,\)"),
        (3, lambda p: p[:, :2], r"got \(300, 2\)"),
        (3, lambda p: p[:, 0], "must be a classifier"),
        (3, lambda p: p.argmax(axis=1) + 1, "class indices from 0 to 2"),
    ],
)
def test_predict_unexpected_output_raises(class_count, transform_output, message):
    with pytest.raises(OofkitError, match=message):
        predict_estimator(OutputEstimator(transform_output), make_signal_target(X, class_count))


@pytest.mark.parametrize(
    "estimator",
    [
        LogisticRegression(class_weight={1: 20}),
        make_pipeline(StandardScaler(), RidgeClassifier(class_weight={1.0: 20})),
        LGBMClassifier(n_estimators=5, class_weight={"1": 20, "3": 1}, verbose=-1),
        GridSearchCV(LOGISTIC, {"logisticregression__class_weight": [{1: 20}]}, cv=2),
    ],
)
def test_fit_class_weight_is_keyed_by_label(estimator):
    target = make_target(np.arange(len(X)) % 3, 3, class_labels=("1", "2", "3"))
    assert predict_estimator(estimator, target).mean(axis=0)[0] > 0.5


def test_train_class_weight_with_unknown_label_raises():
    with pytest.raises(OofkitError, match=r"labels of the target \(.*mid.*\); got 0"):
        make_workspace("multiclass").train("logistic", params={"class_weight": {0: 5}})


@pytest.mark.parametrize(
    ("candidate", "message"),
    [
        (Candidate("knn", params={"scale": "minmax"}), "robust"),
        (Candidate(Ridge(), params={"alfa": 1}), "Did you mean 'alpha'"),
    ],
)
def test_validate_unknown_param_raises(candidate, message):
    with pytest.raises(OofkitError, match=message):
        candidate.validate()
