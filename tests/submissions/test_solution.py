"""Exported solutions, and saved models under other versions."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import QUICK_PARAMS, create_workspace, make_tables
from model_candidates import TWO_FOLDS
from sklearn.preprocessing import FunctionTransformer

from oofkit import OofkitError, Workspace, load_solution
from oofkit.competition import CompetitionLoader
from oofkit.features import serialization
from oofkit.training import reproduction

RECIPE = """
from pathlib import Path
import pandas as pd

PRICES = Path(__file__).parent / "prices.csv"

def features(table):
    import scaling
    return table.merge(pd.read_csv(PRICES)).assign(a=scaling.FACTOR * table.a)
"""


@pytest.fixture
def tables():
    return make_tables("regression", row_count=150)


@pytest.fixture
def workspace(tables):
    return create_workspace(tables, "rmse", settings=TWO_FOLDS)


@pytest.fixture
def upgrade_python(monkeypatch):
    def set_version():
        for module in (serialization, reproduction):
            monkeypatch.setattr(module, "PYTHON_VERSION", "4.0")

    return set_version


@pytest.mark.parametrize(("task", "metric"), [("multiclass", "logloss"), ("ordinal", "qwk")])
def test_moved_solution_without_workspace_gives_the_submission(task, metric, cli):
    tables = make_tables(task, row_count=150)
    workspace = create_workspace(tables, metric, settings=TWO_FOLDS)
    (workspace.path / "prices.csv").write_text("colour,price\nred,1\ngreen,0\nblue,0\n")
    (workspace.path / "scaling.py").write_text("FACTOR = 2\n")
    (workspace.path / "recipe.py").write_text(RECIPE)
    workspace.train("lightgbm", params=QUICK_PARAMS)
    workspace.train("logistic")
    expected = pd.read_csv(workspace.path / "submission.csv")
    cli("export", "--solution", "exported", "--dir", workspace.path)
    shutil.rmtree(workspace.path)
    solution = load_solution(Path("exported").rename("moved"))
    pd.testing.assert_frame_equal(solution.predict(tables[1]), expected, check_dtype=False)


def test_solution_without_feature_function_needs_no_training_rows(tables, workspace, monkeypatch):
    workspace.train("ridge", features=FunctionTransformer())
    expected = workspace.predictions("ridge").test[:, 0]
    monkeypatch.delattr(CompetitionLoader, "load")
    workspace = Workspace(workspace.path)
    np.testing.assert_allclose(workspace.predict(tables[1]).y, expected)
    workspace.export_solution("solution")
    assert load_solution("solution").predictor.stored_table is None


def test_solution_joins_a_newer_side_table(tables):
    train, test, sample = tables
    settings = 'join = [{ file = "side.csv", on = "id" }]\n' + TWO_FOLDS
    narrow_tables = (train.drop(columns="a"), test.drop(columns="a"), sample)
    workspace = create_workspace(narrow_tables, "rmse", settings=settings)
    pd.concat([train, test])[["id", "a"]].to_csv(workspace.path / "data/side.csv", index=False)
    workspace.train("ridge")
    workspace.export_solution("solution")
    solution = load_solution("solution")
    rows = test.assign(id=test.id + 1000)
    predictions = solution.predict(rows.drop(columns="a"), tables={"side.csv": rows[["id", "a"]]})
    np.testing.assert_allclose(predictions.y, workspace.predictions("ridge").test[:, 0])
    with pytest.raises(OofkitError, match=r"Unknown side table 'sides\.csv'"):
        solution.predict(rows, tables={"sides.csv": rows})


def test_predict_after_recipe_edit_uses_the_saved_features(tables, workspace):
    recipe = "def features(table): return table.assign(a=table.a ** {})"
    (workspace.path / "recipe.py").write_text(recipe.format(1))
    workspace.train_all(["ridge", "knn"])
    expected = workspace.predict(tables[1])
    (workspace.path / "recipe.py").write_text(recipe.format(2))
    pd.testing.assert_frame_equal(Workspace(workspace.path).predict(tables[1]), expected)
    workspace.remove("ridge", models=True)
    with pytest.raises(OofkitError, match=r"features in recipe\.py have changed"):
        workspace.predict(tables[1], "ridge")


def test_model_of_another_python_is_refitted_from_source(tables, workspace, upgrade_python, caplog):
    exponent = 3

    def add_power(table, name="c"):
        return table.assign(**{name: lambda frame: frame.a**exponent})

    workspace.train("ridge", features=[add_power, lambda table: table.drop(columns="b")])
    workspace.train("knn")
    upgrade_python()
    for name in ("ridge", "knn", "ridge"):
        expected = workspace.predictions(name).test[:, 0]
        np.testing.assert_allclose(workspace.predict(tables[1], name).y, expected)
    assert caplog.text.count("refitted") == 1
    assert "ridge was saved under Python" in caplog.text


def test_solution_of_another_python_names_its_versions(workspace, upgrade_python):
    workspace.train("ridge", features=lambda table: table)
    workspace.export_solution("solution")
    python_version = json.loads(Path("solution/solution.json").read_text())["versions"]["Python"]
    upgrade_python()
    with pytest.raises(OofkitError, match=rf"Python {python_version} \(now 4.0\)"):
        load_solution("solution")


def test_load_solution_with_truncated_or_missing_file_names_it(workspace):
    workspace.train("ridge")
    workspace.export_solution("solution")
    Path("solution/solution.pickle").write_bytes(b"truncated")
    with pytest.raises(OofkitError, match=r"solution\.pickle is corrupt"):
        load_solution("solution")
    with pytest.raises(OofkitError, match=r"has no solution\.pickle"):
        load_solution("ws")


def test_solution_includes_the_weights_that_user_code_reads_from_the_hub_cache(
    tables, workspace, monkeypatch
):
    constants = pytest.importorskip("huggingface_hub.constants")
    repository = Path("hub/models--owner--weights").resolve()
    for name, content in {"refs/main": "0" * 40, f"snapshots/{'0' * 40}/factor": "3"}.items():
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(content)
    monkeypatch.setenv("HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))

    def scale(table):
        from huggingface_hub import try_to_load_from_cache

        cache_directory = os.environ.get("HF_HUB_CACHE")
        path = try_to_load_from_cache("owner/weights", "factor", cache_directory)
        return table.a * float(Path(path).read_text())

    workspace.train("rule", features=scale)
    workspace.export_solution("solution")
    shutil.rmtree("hub")
    monkeypatch.delenv("HF_HUB_CACHE")
    np.testing.assert_allclose(load_solution("solution").predict(tables[1]).y, 3 * tables[1].a)
