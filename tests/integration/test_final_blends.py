"""Post-processing, nested ensembles, test-only files and metric columns, through the CLI."""

import pandas as pd
import pytest
from helpers import create_workspace, make_tables, make_workspace, read_submission

RIDGE_RECIPE = """
import oofkit
from sklearn.linear_model import Ridge
models = {"weak": Ridge(300), "strong": Ridge(1)}
"""


def test_postprocessing_is_selected_predicted_and_removable(cli):
    workspace = make_workspace("regression")
    recipe_path = workspace.path / "recipe.py"
    recipe_path.write_text(RIDGE_RECIPE + 'postprocessing = {"shift": True, "round": 0.25}')
    cli("train", "weak", "strong", "--dir", "ws")
    assert workspace.pick().record.name == "postprocessed"
    values = read_submission(workspace).y.astype(float)
    assert (values % 0.25 == 0).all()
    cli("predict", "ws/data/test.csv", "--dir", "ws", "--output", "predicted.csv")
    assert pd.read_csv("predicted.csv").y.tolist() == values.tolist()
    recipe_path.write_text(RIDGE_RECIPE)
    assert workspace.pick().record.name != "postprocessed"


@pytest.mark.parametrize(
    ("task", "metric"), [("binary", "accuracy"), ("multiclass", "macro_f1"), ("ordinal", "qwk")]
)
def test_postprocessing_label_metric_is_built_by_pick_and_predicted(task, metric):
    train, test, _ = make_tables(task)
    workspace = create_workspace((train, test, None), metric)
    workspace.train("logistic")
    (workspace.path / "recipe.py").write_text('postprocessing = {"scale": True, "clip": True}')
    assert workspace.pick().record.name == "postprocessed"
    assert workspace.predict(test).y.astype(str).tolist() == read_submission(workspace).y.tolist()


def test_postprocessing_multiclass_shift_is_refused_before_training(cli):
    workspace = make_workspace("multiclass")
    (workspace.path / "recipe.py").write_text('postprocessing = {"shift": True}')
    cli("train", "knn", "--dir", "ws", expected_error="no effect on a multiclass target")
    assert not workspace.board()


def test_nested_ensemble_predicts_and_blends_with_test_only_file(cli):
    workspace = make_workspace("regression")
    (workspace.path / "recipe.py").write_text(RIDGE_RECIPE)
    cli("train", "weak", "strong", "--dir", "ws")
    cli("climb", "--dir", "ws")
    cli("linear", "climb", "weak", "--name", "final", "--dir", "ws")
    expected = workspace.predict(pd.read_csv("ws/data/test.csv"), name="final")
    expected.assign(y=expected.y + 10)[::-1].to_csv("public.csv", index=False)
    cli("blend", "final", "--test-only", "public.csv", "--weight", "0.2", "--dir", "ws")
    assert read_submission(workspace).y.astype(float).tolist() == pytest.approx(expected.y + 2)
    assert "unscored" in cli("board", "--dir", "ws").stdout


def test_custom_metric_reads_a_column_that_test_lacks():
    train, test, sample = make_tables("regression")
    train["site"] = train.id % 2
    workspace = create_workspace((train, test, sample), "rmse", settings='target = "y"\n')
    (workspace.path / "recipe.py").write_text(f"""{RIDGE_RECIPE}
def compute_site_error(y_true, y_pred, columns):
    return abs(y_true - y_pred)[columns["site"] == 1].mean()

metric = oofkit.custom_metric(
    compute_site_error, greater_is_better=False, needs="value", columns="site"
)
""")
    score = workspace.train("weak").score
    errors = (workspace.predictions("weak").oof[:, 0] - train.y).abs()
    assert score == pytest.approx(errors[train.site == 1].mean())
