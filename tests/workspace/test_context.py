"""Reading a workspace runs none of its code, and still follows edits of recipe.py."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import create_workspace, get_leaderboard_names, make_tables, make_workspace

from oofkit import OofkitError, Workspace
from oofkit.hashing import compute_digest

RECIPE = """\
import oofkit
from columns import SELECTED

def features(table):
    return table[SELECTED]

def error_rate(y_true, y_pred):
    return (y_true != y_pred).mean()

metric = oofkit.custom_metric(error_rate, greater_is_better=False, needs="label")
models = {}
"""


@pytest.fixture
def workspace():
    workspace = make_workspace()
    Path("ws/columns.py").write_text("SELECTED = ['a', 'b']\n")
    Path("ws/recipe.py").write_text(RECIPE)
    workspace.train("logistic")
    return workspace


@pytest.mark.parametrize("ignored", [(), (".oofkit",)])
def test_read_only_commands_copied_workspace_run_no_recipe(workspace, cli, ignored):
    shutil.copytree("ws", "copy", ignore=shutil.ignore_patterns(*ignored))
    Path("copy/recipe.py").write_text(f"open({str(Path('marker').resolve())!r}, 'w')\n{RECIPE}")
    assert "logistic" in cli("board", "--dir", "copy").stdout
    assert "error_rate" in cli("show", "logistic", "--dir", "copy").stdout
    cli("history", "--offline", "--dir", "copy")
    cli("export", "exported", "--dir", "copy")
    assert Path("exported/logistic_oof.npy").exists()
    assert not Path("marker").exists()
    cli("train", "logistic", "--dir", "copy")
    assert Path("marker").exists()


@pytest.mark.parametrize(
    ("filename", "old", "new", "is_relevant"),
    [
        ("recipe.py", "table[SELECTED]", "table[SELECTED[:1]]", True),
        ("recipe.py", "models = {}", "SELECTED.pop()", True),
        ("recipe.py", "!= y_pred", "> y_pred", True),
        ("columns.py", "'b'", "'colour'", True),
        ("recipe.py", "models = {}", "models = {'other': 'knn'}", False),
        ("recipe.py", "(table):", "(table):  # Two columns.\n    'Select columns.'", False),
    ],
)
def test_board_after_recipe_edit_hides_only_affected_records(
    workspace, filename, old, new, is_relevant
):
    path = workspace.path / filename
    source = path.read_text()
    path.write_text(source.replace(old, new))
    assert get_leaderboard_names(workspace) == (set() if is_relevant else {"logistic"})
    assert bool(workspace.board().notices) == is_relevant
    path.write_text(source)
    assert get_leaderboard_names(workspace) == {"logistic"}


def read_stored_files():
    paths = (path for path in Path("ws").rglob("*") if ".oofkit" not in path.parts)
    return {path: path.read_bytes() for path in paths if path.is_file()}


def edit_manifest(**values):
    (path,) = Path("ws/predictions/logistic").glob("*/manifest.json")
    manifest = json.loads(path.read_text()) | values
    del manifest["manifest_checksum"]
    manifest["cv_score"] |= {"new_statistic": 1}
    path.write_text(json.dumps(manifest | {"manifest_checksum": compute_digest(manifest)}))


@pytest.mark.parametrize(
    ("values", "expected_names"), [({"new_field": 1}, {"logistic"}), ({"kind": "new"}, set())]
)
def test_board_with_manifest_of_a_later_release_changes_no_file(
    workspace, caplog, values, expected_names
):
    edit_manifest(**values)
    files = read_stored_files()
    assert get_leaderboard_names(workspace) == expected_names
    assert "corrupt" not in caplog.text
    assert read_stored_files() == files


@pytest.mark.parametrize("filename", ["manifest.json", "arrays.joblib"])
def test_predictions_with_corrupt_file_change_nothing_and_return_once_restored(workspace, filename):
    (path,) = Path("ws/predictions/logistic").glob(f"*/{filename}")
    content = path.read_bytes()
    path.write_bytes(content[:-9])
    files = read_stored_files()
    with pytest.raises(OofkitError):
        workspace.predictions("logistic")
    assert not workspace.board()
    assert read_stored_files() == files
    path.write_bytes(content)
    assert get_leaderboard_names(workspace) == {"logistic"}


@pytest.mark.parametrize("command", [["board"], ["export", "exported"]], ids=str)
def test_read_only_commands_before_the_first_load_write_no_settings_or_folds(cli, command):
    make_workspace()
    files = read_stored_files()
    cli(*command, "--dir", "ws")
    assert read_stored_files() == files


def test_train_after_board_stores_the_folds():
    workspace = make_workspace()
    workspace.board()
    workspace.train("knn")
    assert list(Path("ws/folds").glob("*.npy"))


def test_upgrade_that_reads_a_column_differently_keeps_records_and_refits_models(monkeypatch):
    train, test, sample = make_tables("regression")
    train["rooms"] = np.resize(["1", "None", ""], len(train))
    test["rooms"] = np.resize(["1", "None", ""], len(test))
    train["y"] += 50 * (train.rooms == "None")
    workspace = create_workspace((train, test, sample), "rmse")
    with monkeypatch.context() as patch:
        patch.setattr("oofkit.competition.readers.column_types.infer_markers", lambda *_: ())
        patch.setattr("oofkit.store.stored_context.compute_reader_digest", lambda: "earlier")
        score = workspace.train("ridge").score
    workspace = Workspace("ws")
    predictions = workspace.predict("ws/data/test.csv").y.astype(float)
    assert predictions[1] - predictions[2] > 35
    assert [record.score for record in workspace.board()] == [score]
    assert workspace.train("ridge").score < score / 5
