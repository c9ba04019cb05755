"""Ensembles whose members are ensembles."""

import numpy as np
import pytest
from prediction_data import make_evaluator, make_members

from oofkit.ensembles import EnsembleTree, HillClimbing, LinearStack, Members
from oofkit.evaluation import CVPlan


def make_tree(oof, evaluator, depth):
    """Return a linear stack of one member and of the previous level, which starts as a climb."""
    arrays = [values[:, None] for values in oof.values()]
    tree = EnsembleTree(HillClimbing(steps=10), Members(len(arrays), arrays.__getitem__))
    for _ in range(depth):
        level = [tree.cross_fit(evaluator)[0], arrays[0]]
        tree = EnsembleTree(LinearStack(), Members(2, level.__getitem__), {0: tree})
    return tree


@pytest.mark.parametrize("depth", [1, 2])
def test_ensemble_tree_fold_labels_do_not_reach_its_predictions(depth):
    oof, y = make_members("regression")
    folds = np.arange(300) % 4
    labels = (y, np.where(folds == 0, oof["member3"], y))
    evaluators = [make_evaluator("rmse", values, CVPlan(folds[None])) for values in labels]
    before, after = (make_tree(oof, item, depth).cross_fit(item)[0] for item in evaluators)
    assert (before == after)[folds == 0].all()
    assert (before != after)[folds != 0].all()


def test_ensemble_tree_random_target_is_at_chance():
    scores = []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        evaluator = make_evaluator("pearson", rng.normal(size=1000))
        tree = make_tree(dict(enumerate(rng.normal(size=(50, 1000)))), evaluator, depth=1)
        scores.append(evaluator.score(tree.cross_fit(evaluator)[0]).value)
    assert np.mean(scores) < 0.02
