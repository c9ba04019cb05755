"""Every example in the docs runs, in the order of its page."""

import os
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import nbformat
import pytest
from fake_kaggle import KEY, USER
from helpers import make_tables, write_tables
from nbclient import NotebookClient

from oofkit import Workspace
from oofkit.competition import Settings

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These install, test or benchmark oofkit itself, or start the cluster that a fixture provides.
SKIPPED_COMMANDS = ("pip ", "make ", "python", "dask ", "brew ")
FIXED_PLAN_PATTERN = re.compile(r"oofkit run titanic .*--plan (blend-climb|notebook-stack)")
"""The commands that test_fixed_plans.py runs."""


@pytest.fixture(scope="session")
def trained_titanic_path(tmp_path_factory):
    workspace = Workspace.create("titanic", tmp_path_factory.mktemp("docs") / "titanic")
    workspace.run()
    return workspace.path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_relative_links_exist(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.filterwarnings("ignore::DeprecationWarning:(distributed|tornado)")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples_run(page, cli, fake_kaggle, monkeypatch, request):
    fake_kaggle.reset()
    archive = shutil.make_archive("served", "zip", write_tables(Path("served"), *make_tables()))
    fake_kaggle.archives = {"titanic": b"", "my-competition": Path(archive).read_bytes()}
    monkeypatch.setenv("KAGGLE_USERNAME", USER)
    monkeypatch.setenv("KAGGLE_KEY", KEY)
    if re.search(r"^oofkit run titanic( --submit)? *(#|$)", page.read_text(), re.MULTILINE):
        shutil.copytree(request.getfixturevalue("trained_titanic_path"), "titanic")
    namespace = {"__name__": "__main__"}
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    for language, block in blocks:
        if language == "toml":
            Settings(**tomllib.loads(block))
        elif block.startswith("# recipe.py"):
            Path("recipe.py").write_text(block)
        elif language == "python":
            exec(compile(block, f"<{page.name}>", "exec"), namespace)
        for line in block.splitlines() if language == "sh" else ():
            if line.startswith(SKIPPED_COMMANDS) or FIXED_PLAN_PATTERN.match(line):
                continue
            line = line.replace("--time 10s", "--time 2s")
            if "--cluster" in line:
                line = line.replace("tcp://HOST:8786", request.getfixturevalue("scheduler_address"))
            program, *arguments = shlex.split(line, comments=True)
            {"oofkit": cli, "cd": os.chdir}[program](*arguments)


def test_tutorial_notebook_runs_in_real_kernel(monkeypatch):
    monkeypatch.delenv("PYTHONWARNINGS")
    notebook = nbformat.read(ROOT / "docs" / "tutorial.ipynb", 4)
    NotebookClient(notebook, timeout=200).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    results = [output.data for output in outputs if output.output_type == "execute_result"]
    assert "<table>" in results[1]["text/html"]
    assert "woman-child-rule" in results[1]["text/plain"]
    assert "The ensemble with it" in results[2]["text/plain"]
    assert results[3]["text/plain"] == "True"
    assert not [output for output in outputs if output.output_type == "stream"]


def test_reference_page_matches_generator(python):
    assert python(ROOT / "docs/reference.py").stdout == (ROOT / "docs/reference.md").read_text()
