"""The user's feature functions and transformers."""

import numpy as np
import pytest
from helpers import QUICK_PARAMS, create_workspace, make_tables, make_workspace
from model_candidates import TWO_FOLDS
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.compose import make_column_transformer
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import StandardScaler, TargetEncoder

from oofkit import Candidate, Features, OofkitError
from oofkit.features import Crosses


def make_text_workspace():
    train, test, sample = make_tables()
    train["review"] = np.where(train.y, "a great room ", "an awful room ") + train.colour
    test["review"] = "a great room " + test.colour
    tables = (train[["id", "review", "y"]], test[["id", "review"]], sample)
    return create_workspace(tables, "auc", settings=TWO_FOLDS)


def test_function_receives_all_rows_without_the_target_and_transformer_one_fold():
    def select_colour(table):
        assert "y" not in table
        assert len(table) == 400
        return table[["colour"]]

    result = make_workspace().train("logistic", features=[select_colour, TargetEncoder()])
    assert 0.5 < result.score < 0.7


def test_transformer_without_random_state_gives_the_same_predictions_each_time():
    workspace = make_workspace()
    for name in ("first", "second"):
        workspace.train("logistic", name, features=[lambda t: t[["colour"]], TargetEncoder()])
    first, second = (workspace.predictions(name).oof for name in ("first", "second"))
    assert (first == second).all()


def test_estimator_without_random_state_depends_only_on_the_seed():
    class NoisyClassifier(ClassifierMixin, BaseEstimator):
        def fit(self, X, y):
            self.classes_ = np.unique(y)
            self.probability_ = np.random.uniform()
            return self

        def predict_proba(self, X):
            return np.tile([1 - self.probability_, self.probability_], (len(X), 1))

    workspace = make_workspace()
    seeds = {"first": 1, "second": 1, "third": 2}
    for name, seed in seeds.items():
        workspace.train(NoisyClassifier(), name, seed=seed)
    first, second, third = (workspace.predictions(name).oof for name in seeds)
    assert (first == second).all()
    assert (first != third).all()


def test_function_that_reorders_rows_gives_the_same_score():
    workspace = make_workspace()
    result = workspace.train(
        "logistic", "sorted", features=lambda table: table.sort_values("a", ignore_index=True)
    )
    assert result.score == workspace.train("logistic").score


def test_function_that_raises_is_reported_with_its_location():
    with pytest.raises(OofkitError, match=r"lambda.* failed with KeyError.*test_steps.py"):
        make_workspace().train("knn", features=lambda table: table["absent"])


def test_function_that_drops_rows_is_refused():
    with pytest.raises(OofkitError, match=r"received 400 rows and returned shape \(399, 4\)"):
        make_workspace().train("knn", features=lambda table: table[1:])


def test_text_vectorizer_and_sparse_output_work_as_steps():
    step_lists = [
        [TfidfVectorizer()],
        [TfidfVectorizer(), TruncatedSVD(3)],
        [TfidfVectorizer(), StandardScaler(with_mean=False), lambda table: table + 1],
        [make_column_transformer((TfidfVectorizer(), "review"), sparse_threshold=1)],
        [lambda table: TfidfVectorizer().fit_transform(table.review)],
    ]
    candidates = [
        Candidate("lightgbm", f"steps-{index}", features=steps, params=QUICK_PARAMS)
        for index, steps in enumerate(step_lists)
    ]
    scores = [result.score for result in make_text_workspace().train_all(candidates)]
    assert scores == pytest.approx([1] * len(candidates), abs=0.01)


def test_text_vectorizer_on_several_columns_is_refused():
    with pytest.raises(OofkitError, match="takes one text column; got 3 columns: a, b, colour"):
        make_workspace().train("logistic", features=TfidfVectorizer())


def test_library_transformer_never_passes_the_row_id_on():
    train, test, sample = make_tables()
    train["y"] = (train.id % 100 < 50).astype(int)
    tables = (train.drop(columns="colour"), test.drop(columns="colour"), sample)
    workspace = create_workspace(tables, "auc", settings=TWO_FOLDS)
    assert workspace.train("lightgbm", features=StandardScaler(), params=QUICK_PARAMS).score < 0.65


def test_features_flattens_nested_lists():
    features = Features([abs, [len, (Crosses(), None)]], Features(repr))
    assert features.steps == (abs, len, repr)
    assert features.encoders == (Crosses(),)


@pytest.mark.parametrize(
    ("features", "expected_mode"),
    [
        (Features(), "rows"),
        (Features(Features(original="none"), Features()), "none"),
        (Features(Features(original="none"), Features(original="rows")), "rows"),
        (Features(Features(original="columns"), original="rows"), "rows"),
    ],
)
def test_features_original_takes_the_last_explicit_value(features, expected_mode):
    assert features.original == expected_mode


@pytest.mark.parametrize(("step", "message"), [(Crosses, r"Pass Crosses\(\)"), ("a", "got 'a'")])
def test_features_with_an_invalid_step_is_refused(step, message):
    with pytest.raises(OofkitError, match=message):
        Features(step)
