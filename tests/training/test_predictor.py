"""Predictions for new rows."""

import shutil
import threading

import numpy as np
import pandas as pd
import pytest
from helpers import QUICK_PARAMS, create_workspace, make_tables
from model_candidates import ALL_ENCODERS, TWO_FOLDS, make_candidates
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.preprocessing import FunctionTransformer, LabelEncoder, OrdinalEncoder

from oofkit import Features, OofkitError
from oofkit.training.predictor import match_rows

RECIPE = """
from pathlib import Path
import pandas as pd

DIRECTORY = Path(__file__).parent

def features(table):
    import scaling
    return table.merge(pd.read_csv(DIRECTORY / "prices.csv")).assign(a=scaling.FACTOR * table.a)
"""


@pytest.fixture
def tables():
    return make_tables("regression", row_count=150)


@pytest.fixture
def workspace(tables):
    return create_workspace(tables, "rmse", settings=TWO_FOLDS)


def count_colours(table):
    return table.groupby("colour").a.transform("size")


@pytest.mark.parametrize("steps", [[], [FunctionTransformer()]], ids=["shared", "per-fold"])
def test_aggregating_function_counts_each_stored_and_new_row_once(steps, tables, workspace):
    train, test, _ = tables
    workspace.train("rule", features=[*steps, count_colours])
    new_rows = test[:4].assign(id=[900, 901, 902, 903], colour=["red", "red", "pink", "blue"])
    rows = pd.concat([test[10:13], new_rows, test[20:22]])
    counts = pd.concat([train, test, new_rows]).colour.value_counts()
    assert workspace.predict(rows, "rule").y.tolist() == counts[rows.colour].tolist()


def test_order_dependent_function_gives_a_test_row_its_stored_position(tables, workspace):
    workspace.train("rule", features=lambda table: table.a.cumsum())
    predictions = workspace.predict(tables[1].iloc[[30, 2]], "rule").y
    np.testing.assert_allclose(predictions, workspace.predictions("rule").test[[30, 2], 0])


@pytest.mark.parametrize(
    "encode_colour",
    [
        lambda table: pd.get_dummies(table[["a", "colour"]]),
        lambda table: table.assign(colour=LabelEncoder().fit_transform(table.colour)),
        lambda table: table.assign(colour=table.colour.astype("category").cat.codes),
    ],
    ids=["dummies", "label-encoder", "codes"],
)
def test_function_that_encodes_categories_is_unaffected_by_a_new_one(
    encode_colour, tables, workspace
):
    workspace.train("logistic", features=encode_colour)
    rows = pd.concat([tables[1], tables[1][:1].assign(id=900, colour="amber")])
    predictions = workspace.predict(rows, "logistic").y[:-1]
    np.testing.assert_allclose(predictions, workspace.predictions("logistic").test[:, 0])


def test_function_whose_unnamed_columns_change_is_refused(tables, workspace):
    workspace.train(
        "logistic", features=lambda table: TfidfVectorizer().fit_transform(table.colour)
    )
    with pytest.raises(OofkitError, match="3 columns in training and 4 for the new rows"):
        workspace.predict(tables[1].assign(colour="amber"), "logistic")


def test_unseen_categories_keep_the_effect_of_the_other_columns(tables, workspace):
    names = ["lightgbm", "catboost", "logistic", "mlp"]
    workspace.train_all(make_candidates(names, features=ALL_ENCODERS))
    rows = tables[1].assign(colour=[f"new {index}" for index in range(50)])
    for name in names:
        assert np.corrcoef(workspace.predict(rows, name).y, 2 * rows.a - rows.b)[0, 1] > 0.7, name


@pytest.mark.parametrize("mode", ["rows", "columns"])
def test_model_trained_with_the_original_dataset_reproduces_its_predictions(mode, tables):
    workspace = create_workspace(tables, "rmsle", settings='original = "source.csv"\n' + TWO_FOLDS)
    make_tables("regression", seed=1)[0].to_csv(workspace.path / "data" / "source.csv", index=False)
    workspace.train("logistic", features=Features(lambda table: table, original=mode))
    predictions = workspace.predict(tables[1][:10], "logistic").y
    np.testing.assert_allclose(predictions, workspace.predictions("logistic").test[:10, 0])


def test_member_without_a_saved_model_is_refitted_once_with_a_message(tables, workspace, caplog):
    workspace.train("lightgbm", params=QUICK_PARAMS)
    workspace.train("logistic")
    workspace.blend()
    workspace.remove("lightgbm", models=True)
    for _ in range(2):
        predictions = workspace.predict(tables[1], "blend").y
        np.testing.assert_allclose(predictions, workspace.predictions("blend").test[:, 0])
    assert caplog.text.count("has no saved model") == 1
    assert "lightgbm has no saved model" in caplog.text


def test_ensemble_with_an_external_member_is_refused_by_name(tables, workspace):
    train, test, _ = tables
    workspace.train("logistic")
    np.save("notebook_oof.npy", 20 + train.a)
    np.save("notebook_test.npy", 20 + test.a)
    workspace.add("notebook_oof.npy", "notebook_test.npy", trust=True)
    workspace.blend()
    with pytest.raises(OofkitError, match=r"blend cannot predict .* external predictions notebook"):
        workspace.predict(test, "blend")


def test_model_that_cannot_be_pickled_trains_but_is_refused(tables, workspace):
    class LockingRidge(Ridge):
        def fit(self, X, y):
            self.lock_ = threading.Lock()
            return super().fit(X, y)

    assert workspace.train(LockingRidge(), name="locking").score < 1
    with pytest.raises(OofkitError, match="locking"):
        workspace.predict(tables[1], "locking")


def test_recipe_that_reads_its_neighbors_predicts_in_a_copied_workspace(tables, workspace, cli):
    (workspace.path / "prices.csv").write_text("colour,price\nred,1\ngreen,0\nblue,0\n")
    (workspace.path / "scaling.py").write_text("FACTOR = 2\n")
    (workspace.path / "recipe.py").write_text(RECIPE)
    workspace.train("logistic")
    expected = workspace.predictions("logistic").test[:, 0]
    shutil.copytree(workspace.path, "moved")
    (workspace.path / "prices.csv").write_text("colour,price\nred,0\ngreen,5\nblue,0\n")
    cli("predict", "moved/data/test.csv", "--dir", "moved", "--output", "p.csv")
    np.testing.assert_allclose(pd.read_csv("p.csv").y, expected)


def test_match_rows_uses_each_equal_stored_row_once():
    stored = pd.DataFrame({"x": [0.1, 0.1, np.nan], "label": ["a", "a", None]})
    rows = pd.DataFrame({"x": [np.nan, 0.1 + 1e-16, 0.1, 0.1, 0.1], "label": [None, *"aaab"]})
    assert match_rows(rows, stored).tolist() == [2, 0, 1, -1, -1]


def test_fractional_refit_averages_the_refit_and_the_folds(tables, workspace):
    for name, refit in {"folds": False, "whole": True, "mixed": 0.25}.items():
        workspace.train("logistic", name=name, refit=refit)
    folds, whole, mixed = (workspace.predictions(n).test for n in ("folds", "whole", "mixed"))
    assert not np.allclose(folds, whole, atol=1e-3)
    np.testing.assert_allclose(mixed, 0.75 * folds + 0.25 * whole, atol=1e-5)
    workspace.remove("mixed", models=True)
    np.testing.assert_allclose(workspace.predict(tables[1], "mixed").y, mixed[:, 0], atol=1e-5)


@pytest.mark.parametrize(
    "derive",
    [
        lambda table: OrdinalEncoder().fit_transform(table[["colour"]])[:, 0],
        lambda table: pd.cut(table.a, 8, labels=False),
        lambda table: pd.cut(table.a, 8),
        lambda table: table.a.rank(pct=True),
        lambda table: (table.a + table.b) / (table.a + table.b).max(),
        lambda table: table.groupby("colour").a.transform("max"),
    ],
    ids=["float codes", "bins", "intervals", "ranks", "scale", "group maximum"],
)
def test_function_fitted_on_its_input_is_unaffected_by_outlying_rows(derive, tables, workspace):
    workspace.train("ridge", features=lambda table: table[["b"]].assign(value=derive(table)))
    outliers = tables[1][:2].assign(id=[900, 901], colour=["amber", "red"], a=40.0)
    predictions = workspace.predict(pd.concat([tables[1], outliers]), "ridge").y[:-2]
    np.testing.assert_allclose(predictions, workspace.predictions("ridge").test[:, 0])


def test_function_whose_shift_cannot_be_undone_is_refused(tables, workspace):
    def add_distance(table):
        return table.assign(distance=np.hypot(table.a - table.a.max(), table.b))

    workspace.train("ridge", features=add_distance)
    with pytest.raises(OofkitError, match="add_distance gives the training rows other values"):
        workspace.predict(tables[1][:1].assign(id=900, a=40.0), "ridge")


def test_unseen_groups_get_the_counts_and_means_that_test_rows_get():
    rng = np.random.default_rng(0)
    groups = np.arange(500).repeat(rng.integers(2, 12, 500))
    x = rng.normal(size=len(groups)) + rng.normal(size=500)[groups]
    table = pd.DataFrame({"id": rng.permutation(len(groups)), "x": x.round(3)})
    table["household"] = np.array(["".join(rng.choice([*"abcdefgh"], 9)) for _ in x])[groups]
    households = table.groupby("household").x
    y = households.transform("size") / 3 + table.x - households.transform("mean")
    hidden = table[groups > 400]
    tables = (table.assign(y=y)[groups < 400], table[groups == 400], None)
    workspace = create_workspace(tables, "rmse")
    score = workspace.train("lightgbm", features=ALL_ENCODERS, params=QUICK_PARAMS).score
    errors = workspace.predict(hidden).y.to_numpy() - y[groups > 400]
    assert np.sqrt(np.mean(errors**2)) < 1.25 * score


def test_invalid_cells_of_new_rows_are_reported(tables, workspace, caplog):
    workspace.train("ridge")
    workspace.predict(tables[1][:3].assign(a=["1.5", "oops", "2"]))
    assert "'oops'" in caplog.text


def test_column_of_new_rows_without_a_valid_cell_is_refused(tables, workspace):
    workspace.train("ridge")
    with pytest.raises(OofkitError, match="No value of a remains"):
        workspace.predict(tables[1][:2].assign(a=["72 kg", "80 kg"]))


def test_superseded_versions_keep_predictions_and_only_the_latest_models(tables, workspace):
    for neighbor_count in (3, 4, 5, 6):
        workspace.train("knn", params={"n_neighbors": neighbor_count})
    assert len(list(workspace.path.glob("predictions/knn/*/artifacts"))) == 2
    assert workspace.train("knn", params={"n_neighbors": 3}).cached
    np.testing.assert_allclose(
        workspace.predict(tables[1]).y, workspace.predictions("knn").test[:, 0]
    )
