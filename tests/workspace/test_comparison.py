"""Paired comparisons of records and of their versions."""

import numpy as np
import pytest
from helpers import make_workspace

from oofkit import OofkitError


@pytest.fixture
def workspace():
    workspace = make_workspace("regression")
    workspace.train("logistic", features=lambda table: table[["b"]], params={"alpha": 2})
    workspace.train("logistic", features=lambda table: table[["a", "b"]], params={"alpha": 3})
    return workspace


def test_compare_previous_version_gives_gain_features_and_parameters(workspace):
    comparison = workspace.compare("logistic")
    assert comparison.difference.gain == comparison.second.score - comparison.first.score
    assert comparison.difference.is_significant
    assert np.mean(comparison.fold_gains) == pytest.approx(comparison.difference.gain, rel=0.05)
    rows = {row[0]: row[1:3] for row in comparison.get_rows()}
    assert rows["folds won"] == ["5", "0"]
    assert rows["parameter alpha"] == ["3", "2"]
    assert rows["features not shared"] == ["a", "-"]


def test_compare_swapped_names_negates_the_gain(workspace):
    workspace.train("knn")
    forward = workspace.compare("knn", "logistic~1").difference
    backward = workspace.compare("logistic~1", "knn").difference
    assert (forward.gain, forward.error) == (-backward.gain, backward.error)


def test_compare_version_of_other_folds_is_refused(workspace):
    settings_file = workspace.path / "competition.toml"
    settings_file.write_text(settings_file.read_text().replace("count = 5", "count = 4"))
    workspace.train("logistic")
    with pytest.raises(OofkitError, match="0 earlier version"):
        workspace.compare("logistic")


def test_compare_equal_predictions_prints_unsigned_zeros(workspace):
    rows = workspace.compare("logistic", "logistic").get_rows()
    assert {row[3] for row in rows if row[0].startswith("fold ")} == {"0"}
