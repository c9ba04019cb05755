"""Ablation ranks columns and steps by the paired effect of removing them."""

import pytest
from helpers import get_leaderboard_names, make_workspace

from oofkit import OofkitError

RECIPE = """
def add_sum(table): return table[["colour"]].assign(total=2 * table.a - table.b, b=table.b)
def add_noise(table): return table.assign(noise=range(len(table))).eval("noise = noise % 7")
def rename(table): return table.assign(renamed=table.total).drop(columns="total")
features = [add_sum, add_noise, rename]
"""


@pytest.fixture
def workspace():
    workspace = make_workspace("regression")
    (workspace.path / "recipe.py").write_text(RECIPE)
    return workspace


def test_ablate_columns_ranks_the_signal_first_and_stores_nothing(workspace):
    score = workspace.train("logistic").score
    ablation = workspace.ablate("logistic")
    assert ablation.baseline.value == pytest.approx(score)
    assert [effect.name for effect in ablation[:2]] == ["renamed", "colour"]
    assert {e.name for e in ablation[2:] if abs(e.difference.gain) < 0.02} == {"b", "noise"}
    assert get_leaderboard_names(workspace) == {"logistic"}
    assert not list((workspace.path / ".oofkit").rglob("arrays.joblib"))


def test_ablate_steps_scores_a_step_that_others_need(workspace):
    ablation = workspace.ablate("logistic", steps=True)
    with pytest.raises(OofkitError, match="Did you mean 'add_sum'"):
        workspace.ablate("logistic", ["add_sun"], steps=True)
    scores = {effect.name: effect.score.value for effect in ablation}
    assert scores.keys() == {"add_sum", "add_noise", "rename"}
    # Without `add_sum` the model has the columns `a` and `b`, which `total` combines.
    assert scores["add_sum"] == pytest.approx(ablation.baseline.value, rel=0.05)
    assert scores["add_sum"] != ablation.baseline.value
