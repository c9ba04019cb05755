"""Chronos in backtests, searches and exported solutions, with its smallest model."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import create_workspace
from panels import make_panel, split_panel

from oofkit.models import MODELS
from oofkit.search.costs import TableProfile
from oofkit.search.portfolio import list_candidate_specs

# Importing the library here would put its OpenMP runtime into the boosters' process.
UNAVAILABLE_REASON = MODELS["chronos"].get_unavailable_reason()
# The suite has no network and a scratch home directory, so it reads the user's earlier download.
HUB_CACHE = Path(os.environ.get("HF_HUB_CACHE", Path.home() / ".cache/huggingface/hub"))
SNAPSHOT = next(HUB_CACHE.glob("models--amazon--chronos-bolt-tiny/snapshots/*"), None)
needs_chronos = pytest.mark.skipif(
    bool(UNAVAILABLE_REASON) or SNAPSHOT is None,
    reason=UNAVAILABLE_REASON or "run `hf download amazon/chronos-bolt-tiny`",
)
REFUSAL_SCRIPT = """
import oofkit
try:
    oofkit.load_solution("solution").predict("rows.csv")
except oofkit.OofkitError as error:
    print(error)
"""
SETTINGS = "folds = { count = 2 }\n"


def test_search_lists_chronos_only_if_it_is_installed():
    competition = create_workspace(split_panel(make_panel())[0], "mae").competition
    specs = list_candidate_specs(competition, TableProfile.from_competition(competition))
    assert any(spec.model == "chronos" for spec in specs) == (not UNAVAILABLE_REASON)


@needs_chronos
def test_chronos_is_weighted_and_its_exported_solution_needs_no_download(python, monkeypatch):
    table = make_panel().drop(columns="promotion")
    table = table[(table.id % 6 != 1) | (table.id >= 300)]
    tables, y_test = split_panel(table)
    workspace = create_workspace(tables, "mae", settings=SETTINGS)
    workspace.train("seasonal-naive")
    monkeypatch.setenv("HF_HUB_CACHE", str(HUB_CACHE))
    parameter = "model=amazon/chronos-bolt-tiny"
    python("-m", "oofkit", "train", "chronos", "--dir", "ws", "--param", parameter)
    assert np.abs(workspace.predictions("chronos").test[:, 0] / y_test - 1).mean() < 0.1
    python("-m", "oofkit", "export", "--dir", "ws", "--solution", "solution")
    expected = pd.read_csv("ws/submission.csv").y.to_numpy()
    tables[1].to_csv("rows.csv", index=False)
    shutil.rmtree("ws")
    monkeypatch.setenv("HF_HUB_CACHE", "empty-cache")
    python("-c", "import oofkit; oofkit.load_solution('solution').predict('rows.csv').to_csv('y')")
    assert pd.read_csv("y").y.to_numpy() == pytest.approx(expected, rel=1e-4)
    assert expected != pytest.approx(np.tile(tables[0].y[-42:], 2), rel=1e-4)
    next(Path("solution").rglob("config.json")).write_text("{}")
    assert "have changed since" in python("-c", REFUSAL_SCRIPT).output


@needs_chronos
def test_chronos_from_a_directory_predicts_the_quantile_until_its_files_change(tmp_path):
    directory = tmp_path / "weights"
    shutil.copytree(SNAPSHOT, directory)
    table = make_panel(step_count=300).drop(columns="promotion")
    table["y"] = np.random.default_rng(0).normal(100, 10, len(table))
    tables, _ = split_panel(table)
    workspace = create_workspace(tables, "pinball@0.9", settings=SETTINGS)
    workspace.train("chronos", params={"model": str(directory)})
    assert workspace.predictions("chronos").test.mean() == pytest.approx(112.8, abs=3)
    with (directory / "config.json").open("a") as file:
        file.write("\n")
    assert "chronos" not in [record.name for record in workspace.board()]
