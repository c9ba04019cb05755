"""The cache never serves a stale result, and never refits without cause."""

import importlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pandas as pd
import pytest
from helpers import create_workspace, get_leaderboard_names, make_tables, make_workspace

from oofkit import Candidate, OofkitError, Workspace
from oofkit.features import TargetEncoding
from oofkit.models import Model

TWO_FOLDS = 'folds = { kind = "plain", count = 2 }\n'
# One candidate per kind of edit. On each line marked EDIT, the number 1 becomes 2.
SCRIPT = """
import json, sys
from functools import partial
import pandas as pd
import oofkit
from sklearn.linear_model import Ridge
import factors

SCALE = 1 # EDIT

def scale(table, factor): return table[["a"]] * factor
def body(table): return table[["a"]] * 1 # EDIT
def get_factor(): return 1 # EDIT
def helper(table): return scale(table, get_factor())
def module(table): return scale(table, factors.get_factor())
def global_value(table): return scale(table, SCALE)
def data_file(table): return scale(table, pd.read_csv("factor.csv").factor[0])

def inner_import(table):
    import late
    return scale(table, late.FACTOR)

def make_closure(factor):
    return lambda table: scale(table, factor)

class Step:
    def fit(self, table, y): return self
    def transform(self, table): return scale(table, self.get_scale())

class Attribute(Step):
    size = 1 # EDIT
    def get_scale(self): return self.size

class Method(Step):
    def get_scale(self): return 1 # EDIT

steps = {f.__name__: f for f in (body, helper, module, global_value, data_file, inner_import)}
steps["closure"] = make_closure(1) # EDIT
steps["partial"] = partial(scale, factor=1) # EDIT
steps |= {"attribute": Attribute(), "method": Method(), "unedited": partial(scale, factor=5)}
candidates = [oofkit.Candidate("rule", name, features=step) for name, step in steps.items()]
candidates.append(oofkit.Candidate(Ridge(alpha=1), "parameter")) # EDIT
results = oofkit.Workspace(sys.argv[1]).train_all(candidates)
print(json.dumps({r.name: [r.cached, r.changes, r.score] for r in results}))
"""


def write_script(factor, comment=""):
    lines = [
        line.replace("1", str(factor)) if line.endswith("# EDIT") else line
        for line in SCRIPT.splitlines()
    ]
    Path("script.py").write_text(f"{comment}\n".join(lines))
    Path("factors.py").write_text(f"{comment}\ndef get_factor(): return {factor}\n")
    Path("late.py").write_text(f"{comment}\nFACTOR = {factor}\n")
    Path("factor.csv").write_text(f"factor\n{factor}\n")


def test_cache_new_process_retrains_each_edit_and_nothing_else(python, monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # Each worker takes seconds to start.

    def run_script(directory):
        results = json.loads(python("-B", "script.py", directory).stdout)
        return pd.DataFrame.from_dict(results, "index", columns=["cached", "changes", "score"])

    create_workspace(make_tables("regression", 60), "rmse", settings=TWO_FOLDS)
    write_script(1)
    first = run_script("ws")
    assert len(first) == 12
    assert not first.cached.any()

    write_script(2)
    second = run_script("ws")
    assert list(second.index[second.cached]) == ["unedited"]
    assert list(second.index[second.score == first.score]) == ["unedited"]
    assert "value of SCALE changed" in second.changes["global_value"]
    assert "get_factor changed" in second.changes["helper"]
    assert second.changes["data_file"] == [f"file {Path('factor.csv').resolve()} changed"]

    write_script(1, comment="\n# a comment")
    shutil.move("ws", "moved")
    third = run_script("moved")
    assert third.cached.all()
    assert not any(third.changes)
    assert third.score.equals(first.score)


def test_cache_installed_package_is_keyed_on_its_metadata(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    workspace = make_workspace("regression")

    def train_with_package(version, file_hash, column):
        directory = Path(tempfile.mkdtemp(dir=".")).resolve()
        (directory / f"shelf_tools-{version}.dist-info").mkdir()
        (directory / f"shelf_tools-{version}.dist-info/RECORD").write_text(
            f"shelf.py,sha256={file_hash},9\n"
        )
        # Like many libraries, it holds state that cannot be pickled.
        (directory / "shelf.py").write_text(
            "import threading\nLOCK = threading.Lock()\n"
            "def select(table, column):\n    with LOCK: return table[[column]]"
        )
        (directory / "steps.py").write_text(
            f"import shelf\ndef features(table): return shelf.select(table, {column!r})"
        )
        monkeypatch.syspath_prepend(directory)
        try:
            return workspace.train("rule", features=importlib.import_module("steps").features)
        finally:
            del sys.modules["shelf"], sys.modules["steps"]

    assert not train_with_package(1, "first", "a").cached
    assert train_with_package(1, "first", "a").cached
    assert train_with_package(2, "first", "a").changes == ["version of shelf changed"]
    assert train_with_package(2, "second", "a").changes == ["version of shelf changed"]
    assert train_with_package(2, "second", "b").changes[0] == "features changed"


def train_from_source(workspace, source, filename):
    namespace = {"__name__": "__main__"}
    exec(compile(source, filename, "exec"), namespace)
    return workspace.train("knn", features=namespace["step"])


@pytest.mark.parametrize(
    "source",
    [
        "def step(table): return table[['a']] * {}",
        "class Step:\n  def fit(self, table, y): return self\n"
        "  def transform(self, table): return table[['a']] * {}\nstep = Step()",
    ],
    ids=["function", "class"],
)
def test_cache_script_under_a_launcher_is_user_code(monkeypatch, source):
    # Profilers and application servers run a script as `__main__` while that module is theirs.
    monkeypatch.setattr(sys.modules["__main__"], "__file__", pytest.__file__, raising=False)
    workspace = make_workspace()
    results = [train_from_source(workspace, source.format(f), "script.py") for f in (1, 1, 2)]
    assert [result.cached for result in results] == [False, True, False]


def test_cache_notebook_cell_is_retrained_only_after_an_edit():
    workspace = make_workspace()
    source = "def step(table):\n    return table[['a']] * {}"
    results = [
        train_from_source(workspace, source.format(factor), f"<cell {index}>")
        for index, factor in enumerate((1, 1, 2))
    ]
    assert [result.cached for result in results] == [False, True, False]


def test_cache_opaque_object_is_named_and_always_retrained():
    workspace = make_workspace()
    numbers = (number for number in range(9))

    def add_number(table):
        return table.assign(number=next(numbers))

    workspace.train("knn", features=add_number)
    result = workspace.train("knn", features=add_number)
    assert not result.cached
    assert "generator" in result.changes[0]


@pytest.mark.parametrize(
    ("component", "filename", "old", "new"),
    [
        ("data", "data/train.csv", "red", "blue"),
        ("folds", "competition.toml", "count = 5", "count = 4"),
    ],
)
def test_leaderboard_changed_context_hides_records_until_undone(cli, component, filename, old, new):
    workspace = make_workspace()
    scores = {result.name: result.score for result in workspace.train_all(["knn", "logistic"])}
    path = workspace.path / filename
    original = path.read_text()
    path.write_text(original.replace(old, new, 1))
    assert not workspace.board()
    assert f"left the leaderboard because the {component}" in cli("board", "--dir", "ws").output
    assert workspace.train("knn").changes == [f"{component} changed"]
    assert get_leaderboard_names(workspace) == {"knn"}
    path.write_text(original)
    assert {r.name: r.score for r in workspace.board() if not r.members} == scores


def make_leaky_workspace():
    train, test, sample = make_tables()
    return create_workspace(
        (train.assign(leak=train.y), test.assign(leak=test.id % 2), sample), "auc"
    )


def test_leaderboard_retrained_name_drops_its_leaky_ensembles():
    workspace = make_leaky_workspace()
    workspace.train("knn", features=lambda table: table[["a"]])
    assert workspace.train("logistic", "mine", features=lambda table: table[["leak"]]).score == 1
    workspace.climb(name="leaky-climb")
    workspace.train("logistic", "mine", features=lambda table: table[["b"]])
    assert "leaky-climb" not in get_leaderboard_names(workspace)
    assert workspace.board()[0].score < 0.99
    assert workspace.pick().record.score < 0.99


def test_leaderboard_recipe_edit_drops_its_records_and_says_so(cli):
    workspace = make_leaky_workspace()
    cli("recipe", "--dir", "ws")
    cli("run", "--dir", "ws", "--models", "logistic,knn")
    assert workspace.board()[0].score == 1
    recipe = workspace.path / "recipe.py"
    original = recipe.read_text()
    recipe.write_text(original.replace("return table", "return table[['a', 'b']]"))
    assert not workspace.board()
    output = " ".join(cli("board", "--dir", "ws").output.split())
    assert "2 records (knn, logistic) left the leaderboard because the features in" in output
    assert "Undo the edit" in output
    cli("train", "logistic", "--dir", "ws")
    assert get_leaderboard_names(workspace) == {"logistic"}
    assert workspace.board()[0].score < 0.99
    recipe.write_text(original)
    assert {"logistic", "knn", "climb"} < get_leaderboard_names(workspace)


READ_EXTRA = "pd.read_parquet(Path(__file__).parent / 'extra' / f'{NAME}.parquet')"
RECIPE_BY_READ_TIME = {
    "import": f"EXTRA = {READ_EXTRA}\ndef features(table): return table.merge(EXTRA, 'left')",
    "function": f"def features(table): return table.merge({READ_EXTRA}, 'left')",
    "fold": "class Join:\n  def fit(self, table, y): return self\n"
    f"  def transform(self, table): return table.merge({READ_EXTRA}, 'left')\nfeatures = Join()",
}


@pytest.mark.parametrize("read_time", RECIPE_BY_READ_TIME)
def test_leaderboard_edited_input_file_drops_its_records_until_undone(cli, read_time):
    workspace = make_workspace()
    train, test, _ = make_tables()
    rows = pd.concat([train, test]).drop_duplicates(["a", "b"]).fillna(0)
    path = workspace.path / "extra" / "values.parquet"
    path.parent.mkdir()
    rows[["a", "b"]].assign(value=rows.y).to_parquet(path)
    leaky_content = path.read_bytes()
    (workspace.path / "recipe.py").write_text(
        "from pathlib import Path\nimport pandas as pd\nNAME = 'values'\n"
        + RECIPE_BY_READ_TIME[read_time]
    )
    assert workspace.train_all(["logistic", "knn"])[0].score > 0.99
    assert workspace.train("logistic").cached

    rows[["a", "b"]].assign(value=rows.b**2).to_parquet(path)
    assert not Workspace("ws").board()
    assert "extra/values.parquet changed" in cli("board", "--dir", "ws").output
    assert workspace.train("logistic").score < 0.99
    assert get_leaderboard_names(workspace) == {"logistic"}

    path.write_bytes(leaky_content)
    shutil.move("ws", "moved")
    assert Workspace("moved").train("knn").cached
    assert Workspace("moved").board()[0].score > 0.99


UNTRUSTED_RECIPE = """
import pathlib, oofkit
pathlib.Path("marker").touch()
metric = oofkit.custom_metric(lambda y, p: abs(y - p).max(), greater_is_better=False, needs="value")
def features(table): return table[["a", "b"]]
"""


@pytest.mark.parametrize("ignored_name", ["locks", ".oofkit"])
def test_read_only_commands_copied_workspace_run_no_code(cli, ignored_name):
    workspace = make_workspace("regression")
    (workspace.path / "recipe.py").write_text(UNTRUSTED_RECIPE)
    workspace.train_all(["knn", "logistic"])
    Path("marker").unlink()
    shutil.copytree("ws", "copy", ignore=shutil.ignore_patterns(ignored_name))
    assert "knn" in cli("board", "--dir", "copy").stdout
    for command in ("show knn", "history --offline", "compare knn logistic", "export out"):
        cli(*command.split(), "--dir", "copy")
    assert Path("out/knn_oof.npy").exists()
    assert not Path("marker").exists()


def test_train_beside_other_records_reports_comparison_and_gain(cli):
    make_workspace().train_all(["knn", "splines"])
    output = cli("train", "logistic", "--dir", "ws", "-p", "alpha=2", "--name", "mine").stdout
    assert "the best of the others" in output
    assert "The ensemble with it" in output
    assert "±" in output
    assert "alpha=2" in cli("show", "mine", "--dir", "ws").stdout


def test_remove_member_names_and_deletes_its_ensembles(cli):
    workspace = make_workspace()
    workspace.train_all(["knn", "logistic", "splines"])
    workspace.blend(["knn", "logistic"], name="pair")
    workspace.blend(["splines", "logistic"], name="other")
    assert "pair" in cli("remove", "knn", "--dir", "ws").stdout
    assert get_leaderboard_names(workspace) == {"logistic", "splines", "other", "linear"}
    workspace.train("logistic", params={"alpha": 9})
    assert workspace.disk_use()[1] > 5000
    cli("remove", "--superseded", "--dir", "ws")
    assert workspace.disk_use()[1] < 500
    with pytest.raises(OofkitError, match="Unknown record 'knn'"):
        workspace.remove("knn")


COST_RECIPE = """\
from pathlib import Path
import oofkit

def read_factor():
    return float(Path(__file__).with_name("factor.txt").read_text())

FACTOR = {import_factor}

def compute_cost(y_true, y_pred, columns):
    return (abs(y_true - y_pred) * columns["cost"]).mean() * {call_factor}

metric = oofkit.custom_metric(compute_cost, greater_is_better=False, needs="value", columns="cost")
"""


@pytest.mark.parametrize("edited_input", ["column", "file at import", "file in the call"])
def test_cache_edited_input_of_the_metric_rescores_until_undone(edited_input):
    train, test, sample = make_tables("regression")
    workspace = create_workspace((train.assign(cost=1), test, sample), "rmse")
    path = Path("ws/factor.txt")
    path.write_text("1")
    is_at_import = edited_input == "file at import"
    factors = ("read_factor()", "FACTOR") if is_at_import else ("1", "read_factor()")
    recipe = COST_RECIPE.format(import_factor=factors[0], call_factor=factors[1])
    Path("ws/recipe.py").write_text(recipe)
    score = workspace.train("ridge").score

    def write_factor(factor):
        if edited_input == "column":
            train.assign(cost=factor).to_csv("ws/data/train.csv", index=False)
        else:
            path.write_text(str(factor))

    write_factor(100)
    assert not Workspace("ws").board()
    assert workspace.train("ridge").score == pytest.approx(100 * score)
    write_factor(1)
    assert workspace.train("ridge").cached
    assert "ridge" in get_leaderboard_names(Workspace("ws"))


@pytest.mark.parametrize("directory", [".cache/kagglehub", ".config/team"])
def test_cache_edited_file_in_a_home_cache_retrains(directory):
    path = Path.home() / directory / "columns.csv"
    path.parent.mkdir(parents=True)
    workspace = make_workspace()
    Path("ws/recipe.py").write_text(
        "import pandas as pd\n"
        f"def features(table): return table[list(pd.read_csv({str(path)!r}))]\n"
    )
    path.write_text("b\n")
    score = workspace.train("logistic").score
    path.write_text("a,b\n")
    assert workspace.train("logistic").score > score + 0.1


@pytest.mark.parametrize(
    "source",
    [
        "NAME = 'COLUMN_NAME'\ndef features(table): return table[[os.environ[NAME]]]",
        "def read(name): return os.getenv(name)\n"
        "def features(table): return table[[read('COLUMN_NAME')]]",
    ],
)
def test_cache_changed_variable_with_an_indirect_name_retrains(monkeypatch, source):
    make_workspace()
    Path("ws/recipe.py").write_text(f"import os\n{source}\n")
    monkeypatch.setenv("COLUMN_NAME", "b")
    score = Workspace("ws").train("logistic").score
    monkeypatch.setenv("COLUMN_NAME", "a")
    assert Workspace("ws").train("logistic").score > score + 0.1


def test_cache_edited_module_of_a_subpackage_retrains():
    workspace = make_workspace()
    path = Path("ws/team/inputs/columns.py")
    path.parent.mkdir(parents=True)
    Path("ws/recipe.py").write_text(
        "from team.inputs.columns import NAMES\ndef features(table): return table[NAMES]\n"
    )
    path.write_text("NAMES = ['b']")
    score = workspace.train("logistic").score
    path.write_text("NAMES = ['a']")
    assert workspace.train("logistic").score > score + 0.1


def test_recipe_never_imports_the_module_of_a_deleted_workspace():
    for name, column in {"first": "a", "second": "b"}.items():
        workspace = make_workspace(name=name)
        Path(name, "columns.py").write_text(f"NAME = {column!r}")
        Path(name, "recipe.py").write_text(
            "import columns\ndef features(table): return table[[columns.NAME]]"
        )
        assert workspace.train("ridge").record.feature_names == [column]
        shutil.rmtree(name)


def test_cache_new_version_of_a_class_retrains_only_its_users(monkeypatch):
    workspace = create_workspace(make_tables(), "auc", settings=TWO_FOLDS)
    candidates = ["knn", "ridge", Candidate("ridge", "encoded", features=TargetEncoding())]

    def list_changes():
        return {r.name: r.changes for r in workspace.train_all(candidates) if not r.cached}

    assert len(list_changes()) == 3
    knn_class = Candidate("knn").model_class
    monkeypatch.setattr(knn_class, "version", 99)
    assert list_changes() == {"knn": [f"implementation of {knn_class.__name__} changed"]}
    monkeypatch.setattr(TargetEncoding, "version", 99)
    assert list_changes() == {"encoded": ["implementation of TargetEncoding changed"]}
    monkeypatch.setattr(Model, "version", 99)
    assert len(list_changes()) == 3


def test_cache_edit_of_integers_below_float_precision_retrains():
    train, test, sample = make_tables()
    workspace = create_workspace((train.assign(key=2**60), test.assign(key=2**60), sample), "auc")
    workspace.train("knn")
    train.assign(key=2**60 + train.y).to_csv("ws/data/train.csv", index=False)
    assert not workspace.train("knn").cached


def test_cache_source_edited_with_its_size_and_time_kept_is_copied_again():
    workspace = make_workspace()
    path = Path("ws-files/train.csv")
    status = path.stat()
    path.write_text(path.read_text().replace("red", "tan"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    Workspace.create("ws-files", "ws")
    assert "tan" in set(workspace.competition.train.colour)


def test_train_with_a_new_feature_function_reports_no_version_change():
    workspace = make_workspace()
    workspace.train("knn")
    Path("ws/recipe.py").write_text(
        "import numpy as np\ndef features(table): return table.assign(c=np.square(table.a))\n"
    )
    changes = workspace.train("knn").changes
    assert "features changed" in changes
    assert not [change for change in changes if "version" in change]
