"""Notebook submissions, with the real SDK against the fake.

The runtime is the one part that needs the network. Its substitute has an installer that links to
this interpreter, so the generated notebook itself runs for real.
"""

import io
import os
import shlex
import sys
import zipfile
from pathlib import Path

import pandas as pd
import pytest
from fake_kaggle import USER, Response, make_error_response
from helpers import make_tables
from kaggle_helpers import make_archive, make_competition_files

from oofkit import OofkitError, Workspace
from oofkit.submissions.notebook import bundle, runtime, script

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

from library import scale


def features(table):
    return table.assign(c=scale(table.a, float((Path(__file__).parent / "factor.txt").read_text())))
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


def mount_inputs(kaggle, root, test):
    for reference, dataset in kaggle.datasets.items():
        for name, content in dataset["files"].items():
            path = root / "input" / "datasets" / reference / name
            path.parent.mkdir(parents=True)
            path.write_bytes(content)
    (root / "input" / "demo").mkdir()
    test.to_csv(root / "input" / "demo" / "test.csv", index=False)
    (root / "working").mkdir()
    return root / "working"


@pytest.mark.skipif(os.name == "nt", reason="the substitute installer is a shell script")
def test_notebook_on_hidden_test_file_matches_predict(
    workspace, kaggle, cli, python, runtime_builds, tmp_path
):
    Path("recipe.py").write_text(RECIPE)
    Path("library.py").write_text("def scale(values, factor):\n    return values**2 * factor\n")
    Path("factor.txt").write_text("3")
    Path("private_notes.py").write_text("SECRET = 1")
    workspace.train_all(["logistic", "knn"])
    workspace.blend(["logistic", "knn"])
    hidden_test = make_tables(row_count=900, seed=5)[1]
    expected = workspace.predict(hidden_test, "blend")
    assert "Public score: 0.701" in cli("submit", "blend", "--notebook").stdout
    assert {"sklearn", "pandas"} <= set(runtime_builds[0])
    models = [*kaggle.datasets.values()][-1]["files"]["models.bin"]
    assert not any("private" in name for name in zipfile.ZipFile(io.BytesIO(models)).namelist())
    working_directory = mount_inputs(kaggle, tmp_path / "kaggle", hidden_test)
    workspace.path.rename(tmp_path / "absent-on-kaggle")
    python("-I", "-S", "-c", kaggle.notebook_versions[NOTEBOOK][0]["text"], cwd=working_directory)
    pd.testing.assert_frame_equal(pd.read_csv(working_directory / "submission.csv"), expected)


def test_submit_notebook_with_broken_copy_uploads_nothing(workspace, kaggle, cli):
    Path("recipe.py").write_text("assert 'workspace' not in __file__.split('demo')[-1]\n")
    cli("submit", "--notebook", expected_error="nothing was uploaded")
    assert not kaggle.uploads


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


def test_submit_notebook_with_file_outside_workspace_is_refused(workspace, kaggle, tmp_path):
    (tmp_path / "outside.txt").write_text("1")
    Path("recipe.py").write_text("from pathlib import Path\nPath('../outside.txt').read_text()\n")
    with pytest.raises(OofkitError, match=r"outside\.txt, which is outside the workspace"):
        workspace.submit(notebook=True)
    assert not kaggle.uploads


def test_notebook_with_replaced_side_table_fails():
    Path("stores.csv").write_text("hidden rows")
    with pytest.raises(ValueError, match=r"stores\.csv differs"):
        script.check_joined_files(Path(), {"stores.csv": "0123456789abcdef"})


def create_other_workspace(extra_files, recipe=""):
    Path("other.zip").write_bytes(make_archive(make_competition_files() | extra_files))
    workspace = Workspace.create("other.zip", "other", metric="auc")
    (workspace.path / "recipe.py").write_text(recipe)
    return workspace


PRICES = {"prices.csv": "colour,price\nred,1\ngreen,2\nblue,3\n"}
READING_RECIPE = """
from pathlib import Path

def features(table):
    return table.assign(size=len((Path(__file__).parent / {path!r}).read_text()))
"""


@pytest.mark.parametrize(
    ("files", "recipe", "settings", "message"),
    [
        (PRICES, READING_RECIPE.format(path="data/prices.csv"), "", "prices.csv, which Kaggle may"),
        ({}, READING_RECIPE.format(path="data/test.csv"), "", "test.csv, which Kaggle may"),
        (PRICES, "", 'join = [{ file = "prices.csv", on = "colour" }]', "prices.csv, which Kaggle"),
        ({"kaggle_evaluation/gateway.py": ""}, "", "", "kaggle_evaluation server"),
        ({}, READING_RECIPE.format(path=".env"), "", r"\.env, which may hold credentials"),
    ],
    ids=["side file", "test file", "join", "evaluation API", "credentials"],
)
def test_submit_notebook_with_unsafe_solution_uploads_nothing(
    files, recipe, settings, message, kaggle
):
    workspace = create_other_workspace(files, recipe)
    (workspace.path / ".env").write_text("KEY=made-up")
    with (workspace.path / "competition.toml").open("a") as file:
        file.write(settings)
    workspace.train("ridge")
    with pytest.raises(OofkitError, match=message):
        workspace.submit(notebook=True)
    assert not kaggle.uploads


@pytest.mark.usefixtures("skipped_verification")
def test_submit_notebook_uploads_no_unused_file(workspace, kaggle):
    Path("data/kaggle.json").write_text("{}")
    Path("data/notes.txt").write_text("unused")
    workspace.submit(notebook=True)
    models = [*kaggle.datasets.values()][-1]["files"]["models.bin"]
    names = zipfile.ZipFile(io.BytesIO(models)).namelist()
    data_names = {Path(name).name for name in names if name.startswith("workspace/data/")}
    assert data_names == {"train.csv", "test.csv", "sample_submission.csv"}
