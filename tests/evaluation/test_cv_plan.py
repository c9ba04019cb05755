"""The rows of each cross-validation split."""

import numpy as np
import pytest
from prediction_data import make_time_plan
from sklearn.model_selection import KFold, StratifiedKFold

from oofkit.evaluation import CVPlan
from oofkit.evaluation.cv_plan import assign_folds
from oofkit.tasks.labels import INNER_FOLD_COUNT


def test_cv_plan_repeats_yield_complementary_splits_with_unique_labels():
    plan = CVPlan(np.array([[0, 1, 0, 1], [0, 0, 1, 1]]))
    assert [split.validation_indices.tolist() for split in plan] == [[0, 2], [1, 3], [0, 1], [2, 3]]
    assert [split.train_indices.tolist() for split in plan] == [[1, 3], [0, 2], [2, 3], [0, 1]]
    assert len({split.label for split in [*plan, plan.refit_split]}) == len(plan) + 1


def test_cv_plan_time_folds_train_before_the_gap():
    plan = make_time_plan(50, gap=3)
    assert [split.validation_indices.min() for split in plan] == [10, 20, 30, 40]
    assert [split.train_indices.max() for split in plan] == [6, 16, 26, 36]


def test_make_inner_fold_ids_groups_stay_together():
    groups = np.arange(120) // 4
    plan = CVPlan(groups[None] % 3, groups=groups)
    inner_fold_ids = plan.make_inner_fold_ids(next(iter(plan)).train_indices).reshape(-1, 4)
    assert (inner_fold_ids == inner_fold_ids[:, :1]).all()
    assert set(inner_fold_ids.ravel()) == set(range(INNER_FOLD_COUNT))


def test_make_inner_fold_ids_time_ordered_increase_with_time():
    inner_fold_ids = make_time_plan(100).make_inner_fold_ids(np.arange(40))
    assert inner_fold_ids.tolist() == np.arange(INNER_FOLD_COUNT).repeat(4).tolist()


@pytest.mark.filterwarnings("ignore:The least populated class")
@pytest.mark.parametrize("seed", range(12))
def test_assign_folds_equals_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    labels = rng.zipf(2, rng.integers(40, 400)).clip(max=30)
    count, shuffle = int(rng.integers(2, 11)), bool(seed % 3)
    for kind, splitter_class in {"plain": KFold, "stratified": StratifiedKFold}.items():
        fold_ids = assign_folds(kind, count, shuffle=shuffle, seed=seed, labels=labels, codes=None)
        splitter = splitter_class(count, shuffle=shuffle, random_state=seed if shuffle else None)
        for fold, (_, indices) in enumerate(splitter.split(labels, labels)):
            assert np.flatnonzero(fold_ids == fold).tolist() == indices.tolist()
