"""The fixed plans reproduce the Titanic predictions that oofkit 0.1.0 recorded."""

from pathlib import Path

import numpy as np
import pytest
from helpers import get_leaderboard_names, read_submission

from oofkit import Workspace

RECORDED_PREDICTIONS_FILE = Path(__file__).parents[1] / "workspaces" / "fixed-plans.npz"
# The stack starts from the linear stack, which 0.2.0 corrected, so that release recorded it.
RECORDED_STACK_FILE = RECORDED_PREDICTIONS_FILE.with_name("default-stack-0.2.0.npy")


@pytest.mark.parametrize("plan", ["default", "blend-climb", "notebook-stack"])
def test_fixed_plan_titanic_reproduces_recorded_predictions(plan):
    with np.load(RECORDED_PREDICTIONS_FILE) as arrays:
        expected = {Path(key).name: arrays[key] for key in arrays if key.startswith(f"{plan}/")}
    workspace = Workspace.create("titanic")
    workspace.run(plan=plan)
    expected_labels = expected.pop("submission")
    assert get_leaderboard_names(workspace) == expected.keys()
    if plan == "default":
        expected["stack"] = np.load(RECORDED_STACK_FILE)
    for name, expected_values in expected.items():
        predictions = workspace.predictions(name)
        values = np.r_[predictions.oof, predictions.test][:, 0]
        np.testing.assert_allclose(values, expected_values, atol=1e-5, err_msg=name)
    np.testing.assert_array_equal(read_submission(workspace).Survived.astype(int), expected_labels)
