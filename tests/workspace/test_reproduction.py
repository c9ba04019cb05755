"""The exported directory retrains the selection without the workspace that it came from."""

import importlib.metadata
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import QUICK_PARAMS, create_workspace, make_tables, read_submission

from oofkit import Workspace

TWO_FOLDS = 'folds = { kind = "plain", count = 2 }\n'
RECIPE = """
from pathlib import Path
import openpyxl
from sklearn.linear_model import Ridge
import oofkit
import scaling

def add_scaled(table):
    factor = float((Path(__file__).parent / "factor.txt").read_text())
    return table.assign(scaled=scaling.scale(table.a, factor))

features = add_scaled
models = {"ridge": oofkit.Candidate(Ridge(), features=[add_scaled, lambda t: t[["scaled", "b"]]])}
"""


@pytest.mark.skipif(
    not list(importlib.metadata.distributions(name="oofkit")), reason="requires installed metadata"
)
def test_reproduction_mixed_members_matches_the_submission(python):
    workspace = create_workspace(make_tables("regression"), "rmse", settings=TWO_FOLDS)
    (workspace.path / "recipe.py").write_text(RECIPE)
    (workspace.path / "scaling.py").write_text("def scale(values, power): return values**power")
    (workspace.path / "factor.txt").write_text("3")
    workspace.train("ridge")
    workspace.train("lightgbm", params=QUICK_PARAMS, seconds=600)
    np.save("teammate_oof.npy", 20 + 2 * workspace.competition.train.a)
    np.save("teammate_test.npy", 20 + 2 * workspace.competition.test.a)
    workspace.add("teammate_oof.npy", "teammate_test.npy")
    workspace.blend({"ridge": 1, "lightgbm": 2, "teammate": 1}, name="final")
    workspace.pick("final")
    expected = read_submission(workspace).y.astype(float)
    workspace.export_reproduction("solution")
    shutil.rmtree("ws")

    assert [path.name for path in Path("solution/workspace/predictions").glob("*/")] == ["teammate"]
    requirements = Path("solution/requirements.txt").read_text().splitlines()
    for name in ("lightgbm", "openpyxl", "et-xmlfile"):
        assert f"{name}=={importlib.metadata.version(name)}" in requirements
    assert "matches" in python("solution/reproduce.py").stdout
    submission = read_submission(Workspace("solution/workspace"))
    np.testing.assert_allclose(submission.y.astype(float), expected, rtol=1e-6)

    Path("solution/workspace/factor.txt").write_text("2")
    assert "differs" in python("solution/reproduce.py", expected_exit_code=1).stderr
