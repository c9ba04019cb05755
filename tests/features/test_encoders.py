"""What the encoders find, and how they treat weights and unseen values."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import create_workspace, make_tables
from model_candidates import TWO_FOLDS

from oofkit.features import (
    AdditiveScores,
    AllPairs,
    Arithmetic,
    CategoryPairs,
    Crosses,
    FeatureMatrix,
    FoldData,
    Imputation,
    TargetEncoding,
    ValueEncoding,
)
from oofkit.tasks import Logistic, TrainingTarget


def make_shop_fold(y, sample_weight=None):
    matrix = FeatureMatrix.from_columns({"shop": np.arange(len(y)) % 5}, len(y), {"shop": 5})
    inner_fold_ids = np.arange(len(y)) // 10 % 10
    return FoldData(
        matrix, TrainingTarget(y, sample_weight, Logistic(), inner_fold_ids=inner_fold_ids)
    )


@pytest.mark.parametrize(
    "encoder",
    [Crosses(), Crosses(digits=True), CategoryPairs(), AllPairs(), Arithmetic()],
    ids=repr,
)
def test_encoder_finds_an_interaction_that_single_columns_lack(encoder):
    train, test, sample = make_tables("regression", row_count=3000)
    rng = np.random.default_rng(0)
    for table in (test, train):
        shops, items = rng.integers(0, 15, (2, len(table)))
        table["shop"] = [f"s{shop}" for shop in shops]
        table["item"] = [f"i{item}" for item in items]
    effects = rng.normal(size=(15, 15))[shops, items]
    train["y"] = train.a * train.b if encoder == Arithmetic() else effects
    workspace = create_workspace((train, test, sample), "r2", settings=TWO_FOLDS)
    assert workspace.train("logistic").score < 0.2
    assert workspace.train("logistic", features=encoder).score > 0.7


def test_target_encoding_of_an_unseen_category_is_the_overall_mean():
    y = (np.arange(200) % 5 == 0).astype(int)
    fitted_encoder, _ = TargetEncoding().fit_transform(make_shop_fold(y))
    new_rows = FeatureMatrix.from_columns({"shop": np.array([5, 0])}, 2, {"shop": 5})
    assert fitted_encoder.transform(new_rows).values[:, 0] == pytest.approx([0.2, 0.98], abs=0.01)


def test_target_encoding_with_weights_follows_the_heavy_rows():
    is_heavy = np.arange(200) % 10 < 5
    y = ((np.arange(200) % 5 == 0) == is_heavy).astype(int)
    fold = make_shop_fold(y, np.where(is_heavy, 2, 1e-6))
    _, columns = TargetEncoding().fit_transform(fold)
    assert columns.values[:5, 0] == pytest.approx([1, 0, 0, 0, 0], abs=0.05)


def test_crosses_finds_a_weak_cross_behind_copies_of_a_strong_one():
    rng = np.random.default_rng(0)
    day, month, shop, item = rng.integers(0, 20, (4, 6000))
    columns = {"shop": shop, "item": item}
    for copy in range(7):
        columns |= {f"day{copy}": rng.permutation(20)[day], f"month{copy}": month}
    effects = rng.normal(size=(2, 20, 20))
    y = 3 * effects[0, day, month] + effects[1, shop, item]
    matrix = FeatureMatrix.from_columns(columns, len(y), dict.fromkeys(columns, 20))
    fold = FoldData(matrix, TrainingTarget(y, inner_fold_ids=np.arange(len(y)) % 10))
    assert "item × shop target" in Crosses().fit_transform(fold)[1].names


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_crosses_with_digits_finds_an_effect_of_the_cents(dtype):
    rng = np.random.default_rng(0)
    cents = rng.integers(0, 10**6, 4000)
    y = (cents % 10 == 9) + rng.normal(0, 0.3, len(cents))
    matrix = FeatureMatrix.from_columns({"price": cents / 100}, len(y), dtype=dtype)
    fold = FoldData(matrix, TrainingTarget(y, inner_fold_ids=np.arange(len(y)) % 10))
    encoded = Crosses(digits=True).fit_transform(fold)[0].transform(matrix)
    column = encoded.values[:, encoded.names.index("price digit of 0.01 target")]
    assert ((column > 0.5) == (cents % 10 == 9)).all()


def make_sum_fold(**target_fields):
    """Return 2,000 training rows and 500 others, whose target is the sum of their 20 columns."""
    values = np.random.default_rng(0).poisson(5, (2500, 20)).astype(float)
    matrix = FeatureMatrix.from_columns({f"x{i}": x for i, x in enumerate(values.T)}, len(values))
    y = values.sum(axis=1)
    target = TrainingTarget(y[:2000], inner_fold_ids=np.arange(2000) // 200, **target_fields)
    return FoldData(matrix, target), y


def test_additive_scores_recover_the_sum_of_many_columns():
    fold, y = make_sum_fold()
    _, columns = AdditiveScores().fit_transform(fold)
    assert np.corrcoef(columns.values[:, 0], y)[0, 1] > 0.995


@pytest.mark.parametrize("is_time_ordered", [False, True])
def test_additive_scores_ignore_current_and_later_labels(is_time_ordered):
    fold, _ = make_sum_fold(is_time_ordered=is_time_ordered)
    _, before = AdditiveScores().fit_transform(fold)
    is_relabeled = fold.target.inner_fold_ids == 4
    y = fold.target.y.copy()
    y[is_relabeled] = y[is_relabeled][::-1]
    _, after = AdditiveScores().fit_transform(FoldData(fold.matrix, replace(fold.target, y=y)))
    is_changed = np.abs(after.values - before.values)[:2000, 0] > 1e-3
    expected_ids = {5, 6, 7, 8, 9} | (set() if is_time_ordered else {0, 1, 2, 3})
    assert set(fold.target.inner_fold_ids[is_changed]) == expected_ids


def test_imputation_estimates_missing_values_from_a_related_column():
    rng = np.random.default_rng(0)
    length = rng.normal(size=1000)
    weight = np.exp(length + rng.normal(0, 0.1, 1000))
    is_missing = np.arange(1000) % 10 == 0
    columns = {"length": length, "weight": np.where(is_missing, np.nan, weight)}
    matrix = FeatureMatrix.from_columns(columns | {"noise": rng.normal(size=1000)}, 1000)
    fold = FoldData(matrix, TrainingTarget(length, inner_fold_ids=np.arange(1000) % 10))
    _, added = Imputation().fit_transform(fold)
    assert set(added.names) == {"length residual", "weight residual", "weight imputed"}
    imputed = added.values[is_missing, added.names.index("weight imputed")]
    assert np.corrcoef(imputed, np.log(weight[is_missing]))[0, 1] > 0.95


def test_value_encoding_selects_only_the_number_with_an_irregular_effect():
    rng = np.random.default_rng(0)
    smooth, irregular, unused = rng.integers(0, 60, (3, 6000))
    effects = rng.normal(size=60)[irregular]
    columns = {"smooth": smooth, "irregular": irregular, "unused": unused}
    y = np.sqrt(smooth + 10) + effects + rng.normal(size=6000)
    target = TrainingTarget(y[:5000], inner_fold_ids=np.arange(5000) % 10)
    fold = FoldData(FeatureMatrix.from_columns(columns, 6000), target)
    _, encoded = ValueEncoding().fit_transform(fold)
    assert encoded.names == ("irregular target", "irregular count")
    assert np.corrcoef(encoded.values[5000:, 0], effects[5000:])[0, 1] > 0.95
