"""Exports can be imported, and replace only earlier exports."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import METRIC_BY_TASK, make_workspace

from oofkit import OofkitError


@pytest.mark.parametrize("task", METRIC_BY_TASK)
def test_export_any_task_and_format_is_imported_with_the_same_score(cli, task):
    workspace = make_workspace(task)
    score = workspace.train("logistic").score
    for file_format in ("npy", "csv"):
        teammate = make_workspace(task, name=f"teammate-{file_format}")
        cli("export", file_format, "--dir", "ws", "--format", file_format)
        cli("add", file_format, "--dir", teammate.path)
        (record,) = teammate.board()
        assert (record.name, record.kind, record.exclusion_reason) == ("logistic", "external", "")
        assert record.score == pytest.approx(score)
        assert (pd.read_csv(f"{file_format}/folds.csv").fold == workspace.competition.folds).all()


def test_export_existing_files_replaces_only_earlier_exports():
    workspace = make_workspace()
    workspace.train("logistic")
    workspace.export("out")
    workspace.train("logistic", params={"alpha": 50})
    workspace.export("out")
    assert (np.load("out/logistic_oof.npy") == workspace.predictions("logistic").oof[:, 0]).all()

    Path("out/logistic_test.npy").write_text("the user's file")
    Path("out/folds.csv").unlink()
    with pytest.raises(OofkitError, match=r"logistic_test\.npy"):
        workspace.export("out")
    assert Path("out/logistic_test.npy").read_text() == "the user's file"
    assert not Path("out/folds.csv").exists()
