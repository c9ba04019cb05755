"""Which columns are text, ids or plain categories."""

import numpy as np
import pytest
from helpers import create_workspace, make_tables
from model_candidates import TWO_FOLDS

from oofkit.features import IdCategories, TargetEncoding, find_id_columns, find_text_columns


def make_id_workspace(settings=""):
    """The target has a random effect of `shop`, a smooth one of `age`, and none of `zone`."""
    train, test, sample = make_tables("regression", row_count=900)
    rng = np.random.default_rng(0)
    for table in (train, test):
        table[["shop", "age", "zone"]] = rng.integers(100, 160, (len(table), 3))
        table["serial"] = rng.permutation(10**5)[: len(table)]
    train["y"] = train.b + 2 * np.sin(train.shop**2) + np.sin(train.age / 10)
    return create_workspace((train, test, sample), "r2", settings=settings + TWO_FOLDS)


def test_find_id_columns_lists_only_integers_with_an_effect_per_value():
    assert find_id_columns(make_id_workspace().competition) == ["shop"]


def test_id_categories_let_target_encoding_use_integer_ids():
    workspace = make_id_workspace()
    assert workspace.train("logistic", features=TargetEncoding()).score < 0.55
    result = workspace.train("logistic", features=[IdCategories(), TargetEncoding()])
    assert result.score > 0.8
    assert "serial count" not in result.record.feature_names


def test_categorical_setting_applies_to_every_candidate():
    workspace = make_id_workspace('categorical = ["shop"]\n')
    result = workspace.train("logistic", features=TargetEncoding())
    assert result.score > 0.8
    assert "zone target" not in result.record.feature_names


def make_string_competition(template, level_count):
    train, test, sample = make_tables("regression", row_count=3000)
    for table in (train, test):
        table["job"] = [template.format(index % level_count) for index in range(len(table))]
    return create_workspace((train, test, sample), "r2").competition


@pytest.mark.parametrize(("level_count", "expected_names"), [(30, []), (900, ["job"])])
def test_find_text_columns_omits_phrases_with_many_rows_each(level_count, expected_names):
    competition = make_string_competition("head of unit {}", level_count)
    assert find_text_columns(competition) == expected_names


@pytest.mark.parametrize(("level_count", "expected_names"), [(30, []), (900, ["job"])])
def test_find_id_columns_lists_strings_with_many_levels(level_count, expected_names):
    assert find_id_columns(make_string_competition("j{}", level_count)) == expected_names
