"""Reading a workspace runs none of its code, and still follows edits of recipe.py."""

import shutil
from pathlib import Path

import pytest
from helpers import get_leaderboard_names, make_workspace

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
