"""Setup shared by the tests that use the fake Kaggle."""

import io
import shutil
import zipfile
from pathlib import Path
from types import SimpleNamespace

from fake_kaggle import KEY, USER
from helpers import make_tables

from oofkit import Workspace
from oofkit.kaggle import session


def make_archive(files):
    """Return a zip archive of `files`, which maps member names to text or bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def make_competition_files(tables=None):
    names = ("train.csv", "test.csv", "sample_submission.csv")
    pairs = zip(names, tables or make_tables(), strict=True)
    return {name: table.to_csv(index=False) for name, table in pairs}


def serve_competition(fake_kaggle, monkeypatch):
    """Serve the competition "demo" to a user with a valid key and an empty home directory.

    Retry and polling delays are appended to `fake_kaggle.delays` instead of being waited for.
    """
    fake_kaggle.reset()
    fake_kaggle.archives["demo"] = make_archive(make_competition_files())
    fake_kaggle.delays = []
    clock = SimpleNamespace(
        sleep=fake_kaggle.delays.append, monotonic=lambda: sum(fake_kaggle.delays)
    )
    monkeypatch.setattr(session, "time", clock)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(Path("home").resolve()))
    monkeypatch.setenv("KAGGLE_USERNAME", USER)
    monkeypatch.setenv("KAGGLE_KEY", KEY)
    return fake_kaggle


def create_trained_workspace(directory):
    """Create a workspace for "demo" in `directory`, with a logistic regression."""
    (directory / "demo.zip").write_bytes(make_archive(make_competition_files()))
    workspace = Workspace.create(directory / "demo.zip", directory / "demo", metric="auc")
    workspace.train("logistic")
    return workspace.path


def copy_workspace(template_path, monkeypatch):
    """Copy a workspace, and make the copy the working directory."""
    path = Path(shutil.copytree(template_path, "demo")).resolve()
    monkeypatch.chdir(path)
    return Workspace(path)
