"""Notebook submissions, with the real SDK against the fake.

The runtime is the one part that needs the network. Its substitute has an installer that links to
this interpreter, so the generated notebook itself runs for real.
"""

import gzip
import io
import os
import shlex
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fake_kaggle import USER, Response, make_error_response
from helpers import make_tables
from kaggle_helpers import make_archive, make_competition_files
from model_candidates import TWO_FOLDS

from oofkit import OofkitError, Workspace, load_solution
from oofkit.kaggle.session import MAX_ATTEMPTS
from oofkit.submissions.notebook import bundle, inference, runtime, script

NOTEBOOK = f"{USER}/oofkit-demo"
INSTALLER = f"""#!/bin/sh
mkdir -p "$3/bin" "$3/lib/python{runtime.PYTHON_VERSION}/site-packages"
cat > "$3/bin/python" <<'END'
#!/bin/sh
exec {shlex.quote(sys.executable)} "$@"
END
chmod +x "$3/bin/python"
"""
RECIPE = """
from pathlib import Path

import pandas as pd

DIRECTORY = Path(__file__).parent


def features(table):
    from library import scale

    values = table.id.map(pd.read_csv(DIRECTORY / "data" / "a.csv", index_col="id").a)
    return table.assign(a=scale(values, float((DIRECTORY / "factor.txt").read_text())))
"""


@pytest.fixture(autouse=True)
def runtime_builds(monkeypatch):
    builds = []

    def build_substitute(requirements, archive_path):
        builds.append(requirements)
        files = {"micromamba": INSTALLER.encode(), "conda/a.conda": b"", "site-packages/a.py": b""}
        bundle.write_archive(files, archive_path)

    monkeypatch.setattr(runtime, "resolve_requirements", sorted)
    monkeypatch.setattr(runtime, "build_runtime", build_substitute)
    return builds


@pytest.fixture
def skipped_verification(monkeypatch):
    """Save the start of an interpreter, where a test concerns only the requests."""
    monkeypatch.setattr(bundle, "verify_bundle", lambda *_: ["pandas"])


@pytest.fixture
def run_notebook(kaggle, python, tmp_path):
    """Run the pushed script on the given competition files, without the workspace."""

    def run_script(workspace, files):
        root = tmp_path / "kaggle"
        mounted_files = {f"competitions/DEMO/{name}": content for name, content in files.items()}
        for reference, dataset in kaggle.datasets.items():
            mounted_files |= {f"datasets/{reference}/{n}": c for n, c in dataset["files"].items()}
        zipfile.ZipFile(io.BytesIO(make_archive(mounted_files))).extractall(root / "input")
        (root / "working").mkdir()
        workspace.path.rename(tmp_path / "absent-on-kaggle")
        source = kaggle.notebook_versions[NOTEBOOK][0]["text"]
        python("-I", "-S", "-c", source, cwd=root / "working")
        return pd.read_csv(root / "working" / "submission.csv")

    return run_script


def create_other_workspace(files, recipe="", settings=""):
    Path("demo.zip").write_bytes(make_archive(files))
    workspace = Workspace.create("demo.zip", "other", metric="auc")
    (workspace.path / "recipe.py").write_text(recipe)
    with (workspace.path / "competition.toml").open("a") as file:
        file.write(settings + TWO_FOLDS)
    return workspace


def make_side_files(seed):
    """Return a competition whose columns `a` and `b` are in side files."""
    train, test, sample = make_tables()
    if seed:
        _, test, sample = make_tables(row_count=450, seed=seed)
    rows = pd.concat([train, test])
    files = make_competition_files([t.drop(columns=["a", "b"]) for t in (train, test)] + [sample])
    return files | {f"{name}.csv": rows[["id", name]].to_csv(index=False) for name in "ab"}


@pytest.mark.skipif(os.name == "nt", reason="the substitute installer is a shell script")
def test_notebook_on_hidden_files_writes_the_sample_rows_of_predict(
    kaggle, cli, run_notebook, runtime_builds
):
    join = 'join = [{ file = "b.csv", on = "id" }]\n'
    workspace = create_other_workspace(make_side_files(seed=0), RECIPE, join)
    (workspace.path / "library.py").write_text("def scale(values, factor): return values * factor")
    (workspace.path / "factor.txt").write_text("3")
    (workspace.path / "private_notes.py").write_text("SECRET = 1")
    workspace.train_all(["logistic", "knn"])
    workspace.blend(["logistic", "knn"])
    result = cli("submit", "blend", "--notebook", "--dir", workspace.path)
    assert "Public score: 0.701" in result.stdout
    assert "files/factor.txt" in result.stderr.partition("Uploading")[0]
    assert {"sklearn", "pandas"} <= set(runtime_builds[0])
    assert not any("private" in name for name in list_bundle_names(kaggle))

    hidden_files = make_side_files(seed=5)
    workspace.export_solution("solution", "blend")
    Path("solution/files/data/a.csv").write_text(hidden_files["a.csv"])
    test, side_table = (pd.read_csv(io.StringIO(hidden_files[n])) for n in ("test.csv", "b.csv"))
    predictions = load_solution("solution").predict(test, tables={"b.csv": side_table})
    expected = predictions[::-2].reset_index(drop=True)
    hidden_files["sample_submission.csv"] = expected.assign(y=0).to_csv(index=False)
    hidden_files["test.csv.zip"] = make_archive({"test.csv": hidden_files.pop("test.csv")})
    submission = run_notebook(workspace, hidden_files)
    pd.testing.assert_frame_equal(submission, expected)
    hidden = make_tables(row_count=450, seed=5)[1][::-2]
    assert np.corrcoef(submission.y, 2 * hidden.a - hidden.b)[0, 1] > 0.85


def list_bundle_names(kaggle):
    models = [*kaggle.datasets.values()][-1]["files"]["models.bin"]
    return zipfile.ZipFile(io.BytesIO(models)).namelist()


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("float(os.environ.get('DEMO_FACTOR', '-3'))", "differ from the stored ones"),
        ("len(socket.getaddrinfo('127.0.0.1', 0)[:1])", "has no network"),
        ("len(Path(''.join(PARTS), 'factor.txt').read_text())", "Use a path relative to"),
    ],
    ids=["variable", "network", "absolute path"],
)
def test_submit_notebook_that_needs_this_machine_uploads_nothing(
    expression, message, workspace, kaggle, monkeypatch
):
    monkeypatch.setenv("DEMO_FACTOR", "3")
    Path("factor.txt").write_text("3")
    Path("recipe.py").write_text(
        f"import os, socket\nfrom pathlib import Path\nPARTS = {list(str(workspace.path))}\n"
        f"def features(table): return table.assign(a=table.a * {expression})"
    )
    workspace.train("ridge")
    with pytest.raises(OofkitError, match=message):
        workspace.submit("ridge", notebook=True)
    assert not kaggle.uploads


def test_find_mounted_tables_uses_the_names_of_ingestion(tmp_path):
    files = {
        "test/data.csv": "test rows",
        "train/data.csv": "train rows",
        "extra.zip": make_archive({"inner/logs.tsv.gz": gzip.compress(b"log rows")}),
    }
    zipfile.ZipFile(io.BytesIO(make_archive(files))).extractall("mount")
    names = ["test_data.csv", "logs.tsv", "absent.csv"]
    paths = inference.find_mounted_tables(Path("mount"), names, tmp_path)
    contents = {name: path.read_text() for name, path in paths.items()}
    assert contents == {"test_data.csv": "test rows", "logs.tsv": "log rows"}


def test_notebook_accepts_a_dataset_that_kaggle_extracted(monkeypatch):
    files = {"solution.json": "{}", "files/a.csv": "rows"}
    zipfile.ZipFile(io.BytesIO(make_archive(files))).extractall("input/owner/models")
    monkeypatch.setattr(script, "INPUT_DIRECTORY", Path("input"))
    assert (script.extract_dataset("models", Path("copy")) / "files/a.csv").read_text() == "rows"


@pytest.mark.usefixtures("skipped_verification")
class TestRequests:
    def test_submit_notebook_creates_only_private_resources(self, workspace, kaggle, cli):
        kaggle.competition["isKernelsSubmissionsOnly"] = True
        cli("submit", "--notebook")
        (notebook,) = kaggle.notebook_versions[NOTEBOOK]
        assert [item["isPrivate"] for item in (notebook, *kaggle.datasets.values())] == [True] * 3
        assert notebook["submissionCount"] == 1
        assert [item.name for item in workspace.history()] == ["logistic"]

    def test_submit_notebook_lists_resources_before_uploading(self, workspace, kaggle, cli):
        kaggle.overrides["StartBlobUpload"] = [make_error_response(400, "Quota exceeded")]
        stderr = cli("submit", "--notebook", expected_error="Quota exceeded").stderr
        for name in ("oofkit-runtime-", "oofkit-models-", NOTEBOOK):
            assert name in stderr.partition("Uploading")[0]

    def test_submit_notebook_uploads_unchanged_runtime_once(
        self, workspace, kaggle, cli, runtime_builds
    ):
        cli("submit", "--notebook")
        workspace.train("knn")
        cli("submit", "knn", "--notebook")
        assert len(runtime_builds) == 1
        assert len(kaggle.uploads) == 3

    def test_submit_notebook_duplicate_requires_again(self, workspace, kaggle, cli):
        cli("submit", "--notebook")
        cli("submit", "--notebook", expected_error="--again")
        cli("submit", "--notebook", "--again")
        assert [item["submissionCount"] for item in kaggle.notebook_versions[NOTEBOOK]] == [1, 1]
        assert len(kaggle.uploads) == 2

    def test_submit_notebook_with_lost_response_submits_once(self, workspace, kaggle, cli):
        kaggle.overrides["CreateCodeSubmission"] = [Response(fault="drop", is_processed=True)]
        assert "Public score: 0.701" in cli("submit", "--notebook").stdout
        assert kaggle.calls.count("CreateCodeSubmission") == 1

    def test_submit_notebook_after_timeout_resumes_version(self, workspace, kaggle, cli):
        kaggle.overrides["GetKernelSessionStatus"] = [Response(body={"status": "QUEUED"})] * 9
        cli("submit", "--notebook", "--wait", 5, expected_error="still running version 1")
        assert not kaggle.submissions
        cli("submit", "--notebook")
        assert [item["submissionCount"] for item in kaggle.notebook_versions[NOTEBOOK]] == [1]

    def test_submit_notebook_deleted_after_timeout_is_pushed_again(self, workspace, kaggle, cli):
        kaggle.overrides["GetKernelSessionStatus"] = [Response(body={"status": "QUEUED"})] * 9
        cli("submit", "--notebook", "--wait", 5, expected_error="still running version 1")
        kaggle.overrides.clear()
        kaggle.notebook_versions.clear()
        cli("submit", "--notebook")
        assert len(kaggle.submissions) == 1

    def test_submit_notebook_resumes_interrupted_uploads(self, workspace, kaggle, cli):
        kaggle.max_upload_bytes = 40_000
        cli("submit", "--notebook")
        assert len(kaggle.uploads[-1]) > 2 * MAX_ATTEMPTS * kaggle.max_upload_bytes
        assert "solution.pickle" in list_bundle_names(kaggle)

    def test_submit_notebook_upload_without_progress_fails(self, workspace, kaggle, cli):
        kaggle.max_upload_bytes = 0
        cli("submit", "--notebook", expected_error="Check your connection")
        assert kaggle.calls.count("upload") == 2 * MAX_ATTEMPTS - 1

    @pytest.mark.parametrize(
        ("method", "body", "message"),
        [
            ("GetKernelSessionStatus", {"status": "ERROR", "failureMessage": "Killed"}, "Killed"),
            ("SaveKernel", {"error": "Too many sessions"}, "Too many sessions"),
            ("SaveKernel", {"versionNumber": 1, "invalidCompetitionSources": ["demo"]}, "attach"),
            ("CreateDataset", {"error": "Over quota"}, "Over quota"),
            ("GetDatasetStatus", {"status": "FAILED"}, "Delete it there"),
            ("GetCompetition", {"submissionsDisabled": True}, "disabled"),
        ],
    )
    def test_submit_notebook_failure_can_be_repeated(
        self, workspace, kaggle, cli, method, body, message
    ):
        kaggle.overrides[method] = [Response(body=body)] * 3
        cli("submit", "--notebook", expected_error=message)
        assert not kaggle.submissions
        kaggle.overrides.clear()
        cli("submit", "--notebook")
        assert len(kaggle.submissions) == 1


READING_RECIPE = """
from pathlib import Path

def features(table):
    return table.assign(size=len((Path(__file__).parent / {path!r}).read_text()))
"""
IMPORTING_RECIPE = """
from pathlib import Path

SIZE = len((Path(__file__).parent / "data/prices.csv").read_text())

def features(table):
    return table.assign(size=SIZE)
"""
FITTING_RECIPE = """
from pathlib import Path

class Size:
    def fit(self, X, y):
        self.size = len((Path(__file__).parent / "data/prices.csv").read_text())

    def transform(self, X):
        return X.assign(size=self.size)

features = Size()
"""


@pytest.mark.parametrize(
    ("files", "recipe", "message"),
    [
        ({"prices.csv": "price\n1\n"}, IMPORTING_RECIPE, "prices.csv only on import or in fit"),
        ({"prices.csv": "price\n1\n"}, FITTING_RECIPE, "prices.csv only on import or in fit"),
        ({"kaggle_evaluation/gateway.py": ""}, "", "kaggle_evaluation server"),
        ({}, READING_RECIPE.format(path=".env"), r"\.env, which may hold credentials"),
        ({}, READING_RECIPE.format(path="../demo.txt"), "outside the workspace"),
    ],
    ids=["import", "fit", "evaluation API", "credentials", "outside"],
)
def test_submit_notebook_with_unsafe_solution_uploads_nothing(files, recipe, message, kaggle):
    workspace = create_other_workspace(make_competition_files() | files, recipe)
    (workspace.path / ".env").write_text("KEY=made-up")
    Path("demo.txt").write_text("1")
    workspace.train("ridge")
    with pytest.raises(OofkitError, match=message):
        workspace.submit(notebook=True)
    assert not kaggle.uploads


@pytest.mark.usefixtures("skipped_verification")
def test_submit_notebook_uploads_no_unused_file(workspace, kaggle):
    Path("data/kaggle.json").write_text("{}")
    workspace.submit(notebook=True)
    names = {name for name in list_bundle_names(kaggle) if not name.startswith("oofkit/")}
    assert names == {"notebook.json", "requirements.txt", "solution.json", "solution.pickle"}
