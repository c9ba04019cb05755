"""Series keys, frequency, horizon, gap and backtest folds."""

from pathlib import Path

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
    assert ("item" in competition.train) != is_test_new
    items = competition.train.id.to_numpy() % 6
    for split in competition.cv_plan:
        is_new = ~np.isin(items[split.validation_indices], items[split.train_indices])
        assert (is_new == is_test_new).all()


@pytest.mark.parametrize(("step_count", "is_withheld"), [(160, True), (500, False)])
def test_yearly_sines_are_withheld_unless_the_folds_cover_a_year(step_count, is_withheld):
    table = make_panel(step_count=step_count)
    dates = table.date.dt
    table["a"] = np.sin(2 * np.pi * dates.month / 12).round(3)
    table["b"] = np.cos(2 * np.pi * (dates.day_of_year - 1) / 365.25)
    table["weekly"] = np.sin(2 * np.pi * dates.day_of_week / 7)
    table["rate"] = dates.month / 20
    lines = [line for line in load_panel(table).summary if line.startswith("Withheld")]
    assert [line.rpartition("day of year, ")[2] for line in lines] == ["a, b."] * is_withheld


def test_large_forecast_uses_its_latest_steps_until_max_rows_is_raised(monkeypatch):
    monkeypatch.setattr("oofkit.competition.loader.MAX_FORECAST_ROWS", 604)
    table = make_panel().sample(frac=1, random_state=0)
    # A currency sign makes the reader return to the file for this column's text.
    table["price"] = "$" + (table.id % 17).astype(str)
    for competition in (load_panel(table), Workspace("ws").competition):
        assert sorted(competition.train.id) == list(range(46 * 6, 146 * 6))
        assert (competition.train.price == competition.train.id % 17).all()
        assert competition.y.tolist() == table.y[competition.train.id].tolist()
        assert any("latest 600 of train's 876 rows" in line for line in competition.summary)
    path = Path("ws/competition.toml")
    path.write_text(path.read_text().replace("max_rows = 604", "max_rows = 900"))
    assert len(Workspace("ws").competition.train) == 876


def test_large_table_without_series_keeps_all_rows(monkeypatch):
    monkeypatch.setattr("oofkit.competition.loader.MAX_FORECAST_ROWS", 604)
    assert len(load_panel(make_panel().drop(columns="shop")).train) == 876


def make_counts(frequency="D"):
    """Return a panel of counts, and the same without the zeros of its training rows."""
    table = make_panel(frequency).assign(weather=lambda table: table.id // 6 * 7 % 5)
    table["y"] = np.random.default_rng(0).poisson(1, len(table)) + (table.id < 6)
    return table, table[(table.y > 0) | (table.id >= 146 * 6)]


@pytest.mark.parametrize(("metric", "frequency"), [("rmse", "D"), ("rmsle", "ME"), ("mae", "h")])
def test_counts_without_their_zero_rows_equal_the_full_table(metric, frequency):
    table, sparse_table = make_counts(frequency)
    inferred = load_panel(sparse_table, metric=metric)
    for competition in (inferred, Workspace("ws").competition):
        train = competition.train.assign(y=competition.y).sort_values(["date", "shop", "item"])
        for name in ("date", "item", "weather", "y"):
            assert train[name].tolist() == table[name][: 146 * 6].tolist(), name
        assert train.promotion.notna().all()
        assert any("absent rows were added" in line for line in competition.summary)
    assert competition.summary == inferred.summary


def test_counts_with_declared_horizon_keep_absent_rows_unknown():
    settings = 'folds = { kind = "time", column = "date", horizon = 14 }\n'
    competition = load_panel(make_counts()[1], settings=settings)
    assert get_panel(competition).series_columns == ("shop", "item")
    assert competition.y.min() == 1


def create_wide_workspace(directory, name_steps, **tables):
    """Return a workspace whose train has one column for each of 146 days, and its values."""
    values = make_panel().y.to_numpy().reshape(-1, 6).T[:, :146]
    train = pd.DataFrame(values, columns=name_steps(pd.date_range("2019-01-01", periods=146)))
    train.insert(0, "id", list("abcdef"))
    train.insert(1, "shop", list("nnssww"))
    (directory / "wide").mkdir()
    for name, table in {"train": train, **tables}.items():
        table.to_csv(directory / f"wide/{name}.csv", index=False)
    return Workspace.create(directory / "wide", "ws", metric="mae"), values


def format_dates(dates):
    return dates.strftime("%Y-%m-%d")


def number_days(dates):
    return [f"d_{day}" for day in dates.day_of_year]


LATER_DATES = pd.date_range("2019-05-27", periods=7)


@pytest.mark.parametrize(
    ("name_steps", "future_names", "gap"),
    [
        (number_days, [f"F{lead}" for lead in range(1, 8)], 0),
        (number_days, number_days(LATER_DATES.shift(2)), 2),
        (lambda dates: dates.strftime("%d/%m/%Y"), [f"F{lead}" for lead in range(1, 8)], 0),
        (format_dates, format_dates(LATER_DATES.shift(2)), 2),
    ],
)
def test_wide_tables_are_forecast_and_submitted_in_the_samples_layout(
    tmp_path, name_steps, future_names, gap
):
    sample = pd.DataFrame({"id": list("fba")} | dict.fromkeys(future_names, 0))
    workspace, values = create_wide_workspace(tmp_path, name_steps, sample_submission=sample)
    workspace.train("seasonal-naive")
    submission = pd.read_csv("ws/submission.csv")
    assert list(submission) == list(sample)
    assert submission.id.tolist() == list("fba")
    expected = np.roll(values[[5, 1, 0], -7:], -gap, axis=1)
    assert submission[future_names].to_numpy() == pytest.approx(expected)
    assert any("one column per time step" in line for line in workspace.competition.summary)


@pytest.mark.parametrize("has_test", [False, True])
def test_wide_train_with_long_sample_is_forecast(tmp_path, has_test):
    test = pd.DataFrame({"id": "c", "shop": "s", "day": format_dates(LATER_DATES)})
    test.insert(0, "key", test.id + "_" + test.day)
    tables = {"sample_submission": test[["key"]].assign(visits=0)}
    workspace, values = create_wide_workspace(
        tmp_path, format_dates, **tables, **({"test": test} if has_test else {})
    )
    workspace.train("seasonal-naive")
    assert pd.read_csv("ws/submission.csv").visits.to_numpy() == pytest.approx(values[2, -7:])


def test_wide_train_with_numbered_days_takes_its_dates_from_a_calendar(tmp_path):
    dates = pd.date_range("2019-01-01", periods=160)
    workspace, _ = create_wide_workspace(
        tmp_path,
        number_days,
        sample_submission=pd.DataFrame({"id": list("abcdef"), "F1": 0, "F2": 0}),
        calendar=pd.DataFrame({"date": dates, "d": number_days(dates), "event": dates.day == 1}),
    )
    assert get_panel(workspace.competition).time_column == "date"


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({}, "no file says which steps to forecast"),
        ({"sample_submission": pd.DataFrame({"id": ["z"], "F1": 0})}, "exactly one row of train"),
    ],
)
def test_wide_train_without_usable_sample_is_refused(tmp_path, tables, message):
    with pytest.raises(OofkitError, match=message):
        _ = create_wide_workspace(tmp_path, number_days, **tables)[0].competition
