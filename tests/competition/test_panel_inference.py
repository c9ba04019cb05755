"""Series keys, frequency, horizon, gap and backtest folds."""

import numpy as np
import pandas as pd
import pytest
from helpers import create_workspace
from panels import get_panel, make_panel, split_panel

from oofkit import OofkitError, Workspace


def load_panel(table, horizon=14, gap=0, settings="", metric="mae"):
    tables, _ = split_panel(table, horizon, gap)
    return create_workspace(tables, metric, settings=settings).competition


@pytest.mark.parametrize(
    ("frequency", "expected"),
    [("h", "1h"), ("30min", "30min"), ("D", "1D"), ("W-FRI", "1W"), ("MS", "1M"), ("ME", "1M")],
)
def test_backtest_with_any_frequency_has_tests_horizon_and_gap(frequency, expected):
    competition = load_panel(make_panel(frequency), horizon=10, gap=3)
    folds = Workspace("ws").competition.settings.folds
    assert (folds.series, folds.frequency) == (["shop", "item"], expected)
    assert (folds.horizon, folds.gap) == (10, 3)
    steps = competition.train.index // 6
    for split in competition.cv_plan:
        assert steps[split.validation_indices].nunique() == 10
        assert steps[split.validation_indices].min() - steps[split.train_indices].max() == 4


def test_series_keys_with_ragged_rows_and_other_columns_are_minimal():
    rng = np.random.default_rng(0)
    table = make_panel()
    table["region"] = table.shop == "west"
    table["visits"] = rng.integers(0, 40, len(table))
    table["weekday"] = table.date.dt.day_of_week
    is_late = (table.shop == "south") & (table.date < "2019-03-01")
    table = table[~is_late].sample(frac=0.7, random_state=0)
    assert get_panel(load_panel(table)).series_columns == ("shop", "item")


def test_backtest_with_step_numbers_has_unitless_frequency():
    panel = get_panel(load_panel(make_panel().assign(date=lambda table: table.id // 6)))
    assert (str(panel.frequency), panel.horizon) == ("1", 14)


def test_backtest_with_mistyped_date_ignores_that_row():
    table = make_panel()
    table.loc[30, "date"] = pd.Timestamp("1919-01-06")
    competition = load_panel(table)
    assert get_panel(competition).horizon == 14
    assert all(30 not in split.train_indices for split in competition.cv_plan)


def test_backtest_with_short_history_has_fewer_origins_and_says_so():
    competition = load_panel(make_panel(), horizon=55)
    assert competition.cv_plan.fold_count == 2
    assert "allows only 2 forecast origins, with horizons of 15 and 55" in competition.summary[4]


def test_backtest_with_declared_horizon_infers_the_rest():
    settings = 'folds = { kind = "time", column = "date", horizon = 7, count = 3 }\n'
    competition = load_panel(make_panel(), settings=settings)
    assert get_panel(competition).series_columns == ("shop", "item")
    assert np.bincount(competition.folds + 1)[1:].tolist() == [42, 42, 42]


@pytest.mark.parametrize(
    ("change", "metric"),
    [
        (lambda table: table.drop(columns="shop"), "mae"),
        (lambda table: table.assign(y=np.random.default_rng(0).normal(size=len(table))), "mae"),
        (lambda table: table.assign(y=table.promotion), "auc"),
    ],
)
def test_time_ordered_table_without_series_keeps_time_folds(change, metric):
    competition = load_panel(change(make_panel()), metric=metric)
    assert get_panel(competition) is None
    assert competition.cv_plan.is_time_ordered
    assert not competition.cv_plan.is_backtest


def test_backtest_with_opening_hours_is_a_forecast():
    table = make_panel("h", step_count=24 * 30)
    panel = get_panel(load_panel(table[table.date.dt.hour.between(11, 13)], horizon=6))
    assert (str(panel.frequency), panel.horizon, panel.gap) == ("1h", 27, 21)


@pytest.mark.parametrize("is_test_new", [False, True])
def test_backtest_scores_new_series_only_if_test_has_them(is_test_new):
    table = make_panel()
    steps, series = np.divmod(table.id, 6)
    table["item"] = series
    starts = np.array([0, 0, 0, 120, 135, 146 if is_test_new else 0])[series]
    is_kept = (steps >= starts) & ((steps < 146) | (series == 5) | (not is_test_new))
    competition = load_panel(table[is_kept & ((steps < 146) | (series != 4))].drop(columns="shop"))
    items = competition.train["item"].to_numpy()
    for split in competition.cv_plan:
        is_new = ~np.isin(items[split.validation_indices], items[split.train_indices])
        assert (is_new == is_test_new).all()


@pytest.mark.parametrize("metric", ["rmse", "rmsle"])
def test_counts_without_their_zero_rows_are_refused_until_the_folds_are_declared(metric):
    table = make_panel()
    table["y"] = np.random.default_rng(0).poisson(1, len(table))
    table = table[(table.y > 0) | (table.id >= 146 * 6)]
    with pytest.raises(OofkitError, match="If the absent rows are zeros"):
        load_panel(table, metric=metric)
    settings = 'folds = { kind = "time", column = "date", horizon = 14 }\n'
    workspace = create_workspace(split_panel(table)[0], metric, "declared", settings)
    assert get_panel(workspace.competition).series_columns == ("shop", "item")


def test_table_with_one_column_per_date_is_refused_with_the_layout_to_use(tmp_path):
    (tmp_path / "wide").mkdir()
    table = make_panel().astype({"date": str})
    table.pivot(index=["shop", "item"], columns="date", values="y").to_csv(
        tmp_path / "wide/train.csv"
    )
    with pytest.raises(OofkitError, match="one row per series and step"):
        _ = Workspace.create(tmp_path / "wide", "ws", metric="mae").competition
