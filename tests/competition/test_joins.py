"""Side tables are found, and add columns to the same rows without showing them their future."""

import shutil
import tomllib
from pathlib import Path
from tempfile import mkdtemp
from uuid import uuid4

import numpy as np
import pandas as pd
import pytest
from helpers import make_tables, write_tables
from scipy.signal import lfilter
from sklearn.metrics import roc_auc_score

from oofkit import OofkitError, Workspace
from oofkit.features import ForecastOrigins
from oofkit.submissions.notebook.inference import find_mounted_tables

START = pd.Timestamp("2023-01-01")


def make_rows(**columns):
    """Return 80 rows with an id, a feature and a target, of which the last 20 are test's."""
    rng = np.random.default_rng(0)
    return pd.DataFrame({"id": range(80), "x": rng.normal(size=80), **columns, "y": [0, 1] * 40})


def create_workspace(rows, settings="", *, test_count=20, metric="auc", **tables):
    source = Path(mkdtemp(dir="."))
    write_tables(source, rows[:-test_count], rows[-test_count:].drop(columns="y"), None)
    for name, table in tables.items():
        text = table if isinstance(table, str) else table.to_csv(index=False)
        (source / f"{name}.csv").write_text(text)
    workspace = Workspace.create(source, f"{source}-ws", metric=metric)
    with (workspace.path / "competition.toml").open("a") as file:
        file.write(settings)
    return workspace


def read_joins(workspace):
    assert workspace.competition
    return tomllib.loads((workspace.path / "competition.toml").read_text()).get("join")


def get_summary(workspace):
    return "\n".join(workspace.competition.summary)


def join_text(keys, text, options='on = "key"'):
    """Return the workspace whose rows repeat `keys`, joined to the CSV `text`."""
    rows = make_rows(key=pd.Series(keys).take(np.arange(80) % len(keys)).array)
    return create_workspace(rows, f'join = [{{ file = "side.csv", {options} }}]', side=text)


def make_customers(seed=0):
    """Return 80 dated rows for 10 customers, and their events before and after those dates."""
    rng = np.random.default_rng(seed)
    dates = START + pd.to_timedelta(20 + 3 * np.arange(80), "D")
    rows = make_rows(customer_id=rng.integers(10, size=80), date=dates)
    events = pd.DataFrame(
        {
            "customer_id": rng.integers(10, size=600),
            "paid_at": START + pd.to_timedelta(rng.integers(300 * 4, size=600) * 6, "h"),
            "amount": np.where(rng.random(600) < 0.1, np.nan, rng.normal(50, 9, 600)),
            "channel": rng.choice(["web", "shop", "phone"], 600),
        }
    )
    return rows, events.drop_duplicates(["customer_id", "paid_at"], ignore_index=True)


# Keys


@pytest.mark.parametrize("base", [1_700_000_000_000_000_000, 2**63 + 5])
def test_join_with_long_integer_keys_matches_exactly(base):
    text = "key,size\n,9\n" + "".join(f"{base + row},{row}\n" for row in range(20))
    table = join_text(pd.array([base + 2, None, base, base + 1], "UInt64"), text).competition.table
    np.testing.assert_array_equal(table["size"][:4], [2, np.nan, 0, 1])


@pytest.mark.parametrize(
    ("keys", "side_keys"),
    [
        ([2.0, 1.0], ["001", "002"]),
        (["north", "South"], ["south", " North"]),
        (["A7", "7"], ["7", "A7"]),
        (["007", "08", "A1"], ["08", "007"]),
        (pd.to_datetime(["2024-02-13", "2024-02-01"]), ["01/02/2024", "13/02/2024"]),
        (pd.to_datetime(["2024-02-13 09:30", "2024-02-01 12:00"]), ["2024-02-01", "2024-02-13"]),
    ],
)
def test_join_with_respelled_keys_matches_them(keys, side_keys):
    text = f"KEY,size\n{side_keys[0]},10\n{side_keys[1]},20\n"
    assert join_text(keys, text).competition.table["size"][:2].tolist() == [20, 10]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ('on = "kee"', "Did you mean 'key'"),
        ('on = "x"', "column of side.csv"),
        ('on = "key"', "its key holds text such as K1, K2, and key in train holds numbers"),
        ('on = "key", time = "a"', "Add row_time"),
        ('on = "key", time = "key", row_time = "x"', "all dates or all numbers"),
    ],
)
def test_join_with_invalid_columns_names_the_cause(options, message):
    with pytest.raises(OofkitError, match=message):
        get_summary(join_text([1, 2], "key,a\nK1,1\nK2,2\n", options))


def test_join_with_shared_names_adds_no_target_and_no_copy():
    side = "key,x,Y\n1,7,0\n2,8,1\n"
    assert [*join_text([1, 2], side).competition.table] == ["id", "x", "key", "x (side)"]


# Aggregates


def test_join_with_mean_aggregates_gives_count_means_and_constants():
    text = "key,a,city,item\n1,1,X,p\n1,2,X,q\n2,5,Z,p"
    workspace = join_text([2, 1], text, 'on = "key", aggregates = "mean"')
    expected = {"a": [5, 1.5], "city": ["Z", "X"], "rows": [1, 2]}
    assert workspace.competition.table.iloc[:2, 3:].to_dict("list") == expected
    assert "No aggregate of side.csv uses item" in get_summary(workspace)


def compute_expected(events):
    """Return statistics of one row's events, which are in time order."""
    amounts = events.amount.dropna()
    days = (events.paid_at[amounts.index] - START) / pd.Timedelta(days=1)
    return {
        "amount sum": amounts.sum(),
        "amount min": amounts.min(),
        "amount max": amounts.max(),
        "amount std": amounts.std(),
        "amount first": amounts.iloc[0],
        "amount last": amounts.iloc[-1],
        "amount trend": np.polyfit(days, amounts, 1)[0],
        "amount mean, last 3 rows": events.amount[-3:].mean(),
        "amount missing fraction": events.amount.isna().mean(),
        "count of channel=web": (events.channel == "web").sum(),
        "amount sum of channel=shop": events.amount[events.channel == "shop"].sum(),
        "amount mean of channel=shop": amounts[events.channel == "shop"].mean(),
        "amount last of channel=shop": [np.nan, *amounts[events.channel == "shop"]][-1],
    }


def test_aggregates_with_cutoffs_equal_those_of_the_earlier_rows():
    rows, events = make_customers()
    table = create_workspace(rows, events=events).competition.table
    for index, row in rows[20::6].iterrows():
        seen = events[(events.customer_id == row.customer_id) & (events.paid_at < row.date)]
        seen = seen.sort_values("paid_at")
        ages = (row.date - seen.paid_at) / pd.Timedelta(days=1)
        expected = compute_expected(seen) | {
            "count": len(seen),
            "days since last": ages.min(),
            "count, last 30 days": (ages <= 30).sum(),
            "amount sum, last 30 days": seen.amount[ages <= 30].sum(),
        }
        actual = {name: table[f"{name} (events)"][index] for name in expected}
        assert actual == pytest.approx(expected, rel=1e-5, nan_ok=True)
        assert table["channel last (events)"][index] == seen.channel.iloc[-1]


def test_aggregates_without_a_row_time_use_all_rows_in_time_order():
    rows, events = make_customers()
    table = create_workspace(rows.drop(columns="date"), events=events).competition.table
    for index, key in rows.customer_id[:8].items():
        seen = events[events.customer_id == key].sort_values("paid_at")
        expected = compute_expected(seen) | {"amount median": seen.amount.median()}
        actual = {name: table[f"{name} (events)"][index] for name in expected}
        assert actual == pytest.approx(expected, rel=1e-5, nan_ok=True)


def test_aggregates_of_long_histories_equal_those_of_the_earlier_rows():
    rows, _ = make_customers()
    rows["customer_id"] %= 2
    events = pd.concat(make_customers(seed)[1] for seed in range(6)).sort_values("paid_at")
    events["customer_id"] %= 2
    events = events.drop_duplicates(["customer_id", "paid_at"], ignore_index=True)
    table = create_workspace(rows, events=events).competition.table
    for index, row in rows[60::3].iterrows():
        seen = events[(events.customer_id == row.customer_id) & (events.paid_at < row.date)]
        expected = compute_expected(seen)
        actual = {name: table[f"{name} (events)"][index] for name in expected}
        assert actual == pytest.approx(expected, rel=1e-5, nan_ok=True)


def test_aggregates_of_numbered_levels_include_statistics_of_their_numbers():
    grades = np.random.default_rng(0).integers(1, 13, (80, 3))
    marks = pd.DataFrame({"id": np.arange(80).repeat(3), "grade": grades.ravel()})
    marks["grade"] = "grade " + marks.grade.astype(str)
    marks["receipt"] = "R" + (marks.id * 2 + marks.index % 2).astype(str)
    table = create_workspace(make_rows(), marks=marks).competition.table
    assert table["grade max (marks)"].tolist() == grades.max(axis=1).tolist()
    np.testing.assert_allclose(table["grade mean (marks)"], grades.mean(axis=1), rtol=1e-6)
    assert "receipt max (marks)" not in table


def test_column_that_is_equal_for_all_keys_at_each_time_gives_only_its_last_value():
    rows, _ = make_customers()
    dates = pd.date_range(START, periods=60, freq="W").repeat(10)
    events = pd.DataFrame({"customer_id": [*range(10)] * 60, "at": dates, "month": dates.month})
    events["is_refund"] = events.index == 77
    table = create_workspace(rows, events=events).competition.table
    assert [*table.filter(like="month")] == ["month last (events)"]
    assert "is_refund mean (events)" in table


def test_aggregates_do_not_depend_on_the_order_of_the_file():
    rows, events = make_customers()
    first, second = (
        create_workspace(rows, events=side).competition.table for side in (events, events[::-1])
    )
    pd.testing.assert_frame_equal(first, second)


# Time cutoffs


@pytest.mark.parametrize("seed", range(6))
def test_features_are_unchanged_by_side_rows_from_the_rows_time_on(seed):
    rows, events = make_customers(seed)
    rng = np.random.default_rng(seed)
    index = rng.integers(10, 80)
    cutoff = rows.date[index]
    later = make_customers(seed + 100)[1].assign(amount=lambda table: 1e9 * table.amount)
    later.loc[:50, "paid_at"] = cutoff
    changed = pd.concat([later[later.paid_at >= cutoff], events[events.paid_at < cutoff]])
    settings = 'join = [{ file = "events.csv", on = "customer_id" }]' * (seed % 2)
    before, after = (
        create_workspace(rows, settings, events=side).competition for side in (events, changed)
    )
    names = before.table.columns.intersection(after.table.columns)
    assert len(names) > 30
    expected = before.table[: index + 1]
    pd.testing.assert_frame_equal(
        after.table[names][: index + 1], expected[names], check_exact=True
    )
    parser = before.row_parser.replace_tables({"events.csv": changed}, before.settings)
    new_rows = parser.parse(rows, before.table.dtypes, before.submission_schema, before.settings)
    pd.testing.assert_frame_equal(new_rows.table[: index + 1], expected, check_exact=True)
    assert not new_rows.table.equals(before.table)


def test_cutoff_with_dates_without_times_hides_the_same_day():
    rows, _ = make_customers()
    events = pd.concat([rows, rows.assign(date=START)])[["customer_id", "date"]].assign(a=1)
    events = pd.concat([events, events])
    midnight, noon = (
        create_workspace(rows.assign(date=rows.date + pd.Timedelta(hours=hours)), events=events)
        for hours in (0, 12)
    )
    assert noon.competition.table["count (events)"].equals(
        midnight.competition.table["count (events)"]
    )


def test_backtest_counts_only_side_rows_that_its_origin_knew():
    rng = np.random.default_rng(0)
    dates = pd.date_range(START, periods=100)
    rows = pd.DataFrame({"visit_date": dates.repeat(2), "shop_id": [0, 1] * 100})
    rows["y"] = 50 * rows.shop_id + rng.normal(size=(100, 2)).cumsum(axis=0).ravel()
    bookings = rows.sample(1500, replace=True, random_state=0)[["shop_id", "visit_date"]]
    bookings["booked_at"] = bookings.visit_date - pd.to_timedelta(rng.integers(400, size=1500), "h")
    workspace = create_workspace(rows, test_count=20, metric="rmse", bookings=bookings)
    competition = workspace.competition
    assert competition.cv_plan.is_backtest
    origins = dates[::10].repeat(20)
    expected = [
        (
            (bookings.shop_id == key) & (bookings.visit_date == date) & (bookings.booked_at < at)
        ).sum()
        for key, date, at in zip(rows.shop_id, rows.visit_date, origins, strict=True)
    ]
    assert competition.table["count (bookings)"].tolist() == expected
    assert competition.parse_rows(rows[-20:]).table["count (bookings)"].tolist() == expected[-20:]


@pytest.mark.parametrize(
    ("times", "origins"),
    [
        (pd.date_range(START, periods=60), pd.date_range(START, periods=60)),
        (pd.date_range(START, periods=60, freq="W"), pd.date_range(START, periods=60, freq="W")),
        (pd.date_range(START, periods=60, freq="ME"), pd.date_range(START, periods=60, freq="MS")),
        (pd.Index(range(0, 120, 2)), pd.Index(range(0, 120, 2))),
    ],
)
def test_feature_step_after_forecast_origins_reads_the_origin_of_each_forecast(times, origins):
    rows = pd.DataFrame({"time": times.repeat(2), "shop": ["a", "b"] * 60, "y": np.arange(120) / 2})
    workspace = create_workspace(rows, test_count=20, metric="rmse")
    directory = Path(mkdtemp(dir=".")).resolve()

    def save_origins(table):
        table.to_parquet(directory / f"{uuid4()}.parquet")
        return table

    workspace.train("ridge", features=[ForecastOrigins(), save_origins])
    tables = [pd.read_parquet(path) for path in directory.iterdir()]
    # The backtests and the refit each forecast from one origin.
    last_origins = sorted({table.forecast_origin.max() for table in tables})
    assert last_origins == list(origins[10::10][-workspace.competition.cv_plan.fold_count - 1 :])
    for table in tables:
        expected = pd.Series(origins[::10].repeat(10), times)[table.time]
        expected = expected.clip(upper=table.forecast_origin.max())
        np.testing.assert_array_equal(table.forecast_origin, expected)


def make_drifting_customers(end_day, seed=0):
    """Return 360 days of rows whose target is a customer's state, and its readings to `end_day`."""
    rng = np.random.default_rng(seed)
    states = lfilter([1], [1, -0.97], rng.normal(size=(600, 460)))[:, 100:]
    keys, days = np.divmod(rng.choice(states.size, 30_000, replace=False), 360)
    events = pd.DataFrame({"customer_id": keys, "read_at": START + pd.to_timedelta(days, "D")})
    events = events.assign(level=states[keys, days].round(2))[days < end_day]
    keys, days = rng.integers(600, size=3600), np.arange(3600) // 10
    rows = pd.DataFrame({"id": rng.permutation(3600), "customer_id": keys})
    rows["date"] = START + pd.to_timedelta(days, "D")
    return rows.assign(y=(states[keys, days] + rng.normal(size=3600) > 0).astype(int)), events


@pytest.mark.parametrize("end_day", [270, 300, 330, 360])
def test_table_that_ends_before_test_scores_alike_in_validation_and_in_test(end_day):
    rows, events = make_drifting_customers(end_day)
    competition = create_workspace(rows, test_count=600, events=events).competition
    levels = competition.table["level last (events)"].fillna(0)
    is_validated = competition.cv_plan.oof_mask
    validation_score = roc_auc_score(competition.y[is_validated], levels[:3000][is_validated])
    assert validation_score == pytest.approx(roc_auc_score(rows.y[3000:], levels[3000:]), abs=0.06)
    assert ("as stale for train" in "".join(competition.summary)) == (end_day < 360)
    expected = competition.test.reset_index(drop=True)
    pd.testing.assert_frame_equal(competition.parse_rows(rows[3000:]).table, expected)


def test_stale_table_replaced_by_a_longer_one_gives_new_rows_its_later_rows():
    rows, events = make_drifting_customers(360)
    fresh, stale = (
        create_workspace(rows, test_count=600, events=side).competition
        for side in (events, make_drifting_customers(300)[1])
    )
    parser = stale.row_parser.replace_tables({"events.csv": events}, stale.settings)
    table = parser.parse(rows, stale.table.dtypes, stale.submission_schema, stale.settings).table
    pd.testing.assert_series_equal(table["count (events)"], fresh.table["count (events)"])


def test_stale_table_gives_its_age_only_to_rows_that_see_a_side_row():
    rows, events = make_drifting_customers(300)
    table = create_workspace(rows, test_count=600, events=events).competition.table
    assert table["days since cutoff (events)"].notna().equals(table["count (events)"] > 0)


def test_stale_table_with_a_placeholder_date_is_detected():
    rows, events = make_drifting_customers(300)
    events.loc[events.index[:20], "read_at"] = pd.Timestamp("2099-12-31")
    assert "as stale for train" in get_summary(
        create_workspace(rows, test_count=600, events=events)
    )


def test_table_that_ends_before_train_is_complete_for_every_row():
    rows, events = make_customers()
    events["paid_at"] -= pd.Timedelta(days=300)
    table = create_workspace(rows, events=events).competition.table
    expected = rows.customer_id.map(events.customer_id.value_counts())
    assert table["count (events)"].tolist() == expected.tolist()


def test_cutoff_with_monthly_side_rows_hides_the_same_month():
    rows, _ = make_customers()
    months = pd.date_range(START, periods=12, freq="MS")
    totals = pd.DataFrame({"customer_id": [*range(10)] * 12, "month": months.repeat(10)})
    table = create_workspace(
        rows, totals=totals.assign(total=totals.month.dt.month)
    ).competition.table
    np.testing.assert_array_equal(table["total last (totals)"].fillna(0), rows.date.dt.month - 1)


def test_table_of_one_later_event_per_key_is_hidden_until_then():
    rows, _ = make_customers()
    closings = pd.DataFrame({"customer_id": range(5), "closed_on": rows.date[40], "fee": range(5)})
    table = create_workspace(rows, closings=closings).competition.table
    expected = rows.customer_id.where((rows.customer_id < 5) & (rows.index > 40))
    np.testing.assert_array_equal(table["fee last (closings)"], expected)


def test_later_event_of_a_side_row_is_hidden_until_then():
    rows, events = make_customers()
    events["order_id"] = events.index
    returns = events[::3][["order_id"]].assign(returned_at=events.paid_at + pd.Timedelta(days=40))
    table = create_workspace(rows, orders=events, returns=returns).competition.table
    merged = returns.merge(events)
    expected = [
        ((merged.customer_id == row.customer_id) & (merged.returned_at < row.date)).sum()
        for row in rows.itertuples()
    ]
    assert table["count (returns)"].tolist() == expected
    assert not [name for name in table if "returned_at" in name and "(orders)" in name]


def test_side_rows_all_later_than_their_rows_stop_with_lines_that_work():
    rows, events = make_customers()
    events["paid_at"] += pd.Timedelta(days=400)
    with pytest.raises(OofkitError, match="hardly ever before its row's date") as error:
        read_joins(create_workspace(rows, events=events))
    lines = str(error.value).partition("\n")[2]
    assert "amount sum (events)" in create_workspace(rows, lines, events=events).competition.table


# Inference

CODES = [f"C{index}" for index in range(10)]


@pytest.mark.parametrize(
    ("columns", "side", "expected"),
    [
        ({"shop": [*range(10)] * 8}, {"Shop": range(10)}, {"on": "shop", "file_on": "Shop"}),
        ({"shop_id": [*range(10)] * 8}, {"id": range(10)}, {"on": "shop_id", "file_on": "id"}),
        ({"seller": CODES * 8}, {"vendor": CODES * 3}, {"on": "seller", "file_on": "vendor"}),
        (
            {"cust_no": [*range(10)] * 8},
            {"id": range(200), "customer_id": [*range(20)] * 10},
            {"on": "cust_no", "file_on": "customer_id"},
        ),
        (
            {"user_id": [*range(10)] * 8, "kind": ["a", "b"] * 40},
            {"id": range(90), "user_id": np.arange(90) // 9, "kind": ["a", "b"] * 45},
            {"on": "user_id"},
        ),
        (
            {"shop": CODES * 8, "item": np.arange(80) % 3},
            {"shop": CODES * 3, "item": np.arange(30) // 10},
            {"on": ["shop", "item"]},
        ),
        (
            {"date": pd.date_range(START, periods=80)},
            {"day": pd.date_range(START, periods=30, freq="3D")},
            {"on": "date", "file_on": "day"},
        ),
        (
            {"shop": CODES[:2] * 40, "date": pd.date_range(START, periods=40).repeat(2)},
            {"shop": CODES[:2] * 45, "date": pd.date_range(START, periods=45).repeat(2)},
            {"on": ["shop", "date"]},
        ),
        (
            {"user_id": [*range(10)] * 8, "week": 10 + np.arange(80) // 4},
            {"user_id": np.arange(600) // 60, "week": np.arange(600) % 30},
            {"on": "user_id", "time": "week", "row_time": "week"},
        ),
    ],
)
def test_inference_finds_the_key_and_writes_it(columns, side, expected):
    side = pd.DataFrame(side).assign(size=lambda table: np.sin(table.index))
    workspace = create_workspace(make_rows(**columns), shops=side)
    assert read_joins(workspace) == [{"file": "shops.csv", **expected}]
    assert "Joined shops.csv on" in get_summary(workspace)


def test_inference_follows_second_hops_in_both_directions():
    rows = make_rows(shop_id=[*range(10)] * 8)
    loans = pd.DataFrame({"loan_id": range(500, 740), "id": [*range(80)] * 3})
    loans["bank_id"] = np.arange(240) % 7
    payments = pd.DataFrame({"loan_id": [*range(500, 740)] * 2, "paid": np.arange(480) % 11})
    table = create_workspace(
        rows,
        loans=loans,
        payments=payments,
        banks=pd.DataFrame({"bank_id": range(7), "rate": np.arange(7) / 4}),
        shops=pd.DataFrame({"shop_id": range(10), "city_id": [3, 4] * 5}),
        cities=pd.DataFrame({"city_id": [3, 4], "area": [0.5, 0.75]}),
    ).competition.table
    assert table.area.tolist() == [0.5, 0.75] * 40
    assert table["rate max (loans)"].tolist() == (loans.groupby("id").bank_id.max() / 4).tolist()
    expected = payments.merge(loans).groupby("id").paid.sum()
    assert table["paid sum (payments)"].tolist() == expected.tolist()


@pytest.mark.parametrize("delay_days", [0, 5])
def test_dated_table_of_id_pairs_describes_side_rows_unless_it_is_later(delay_days):
    rows, events = make_customers()
    events = events.assign(fair_id=events.paid_at.dt.day_of_year // 10, stand_id=events.index % 4)
    stands = events.groupby(["fair_id", "stand_id"], as_index=False).paid_at.min()
    stands["date"] = stands.pop("paid_at") + pd.Timedelta(days=delay_days)
    stands["visitors"] = np.sin(stands.index)
    table = create_workspace(rows, events=events, stands=stands).competition.table
    assert ("visitors mean (events)" in table) == (delay_days == 0)


def test_inference_with_two_possible_keys_stops_and_names_both():
    rows = make_rows(home=CODES * 8, away=CODES[::-1] * 8)
    teams = pd.DataFrame({"team": CODES, "rating": np.arange(10) / 4})
    with pytest.raises(OofkitError, match="on home = team or on away = team") as error:
        read_joins(create_workspace(rows, teams=teams))
    table = create_workspace(
        rows, str(error.value).partition("\n")[2], teams=teams
    ).competition.table
    assert (table["rating"] + table["rating (teams)"] == 9 / 4).all()


@pytest.mark.parametrize(
    ("side", "reason"),
    [
        (make_tables(seed=1)[0], 'add original = "side.csv"'),
        (make_tables(seed=1)[0].rename(columns={"y": "churn"}), "name its target as in train"),
        (pd.DataFrame({"id": range(400), "Y": 1, "size": 2}), "it holds the target y"),
        (pd.DataFrame({"id": range(300), "label": 1}), "no row of test matches its id"),
        (pd.DataFrame({"id": ["A1", "A2"], "size": 1}), "its id holds text such as A1, A2"),
        (pd.DataFrame({"part_id": range(50), "size": 1}), "none of its columns is a key"),
        ("a,b\n", "has a header and no rows"),
    ],
)
def test_inference_leaves_a_doubtful_table_and_says_why(side, reason):
    train, test, _ = make_tables()
    workspace = create_workspace(pd.concat([train, test]), test_count=100, side=side)
    assert read_joins(workspace) is None
    assert reason in get_summary(workspace)


def test_inference_leaves_a_table_that_covers_train_and_little_of_test():
    rows = make_rows(user_id=[*range(60), 0, 1, *range(100, 118)])
    outcomes = pd.DataFrame({"user_id": range(60), "refund": rows.y[:60] + rows.x[:60] / 2})
    workspace = create_workspace(rows, outcomes=outcomes)
    assert read_joins(workspace) is None
    assert "its user_id matches 100% of train and 10% of test" in get_summary(workspace)


def test_inference_does_not_match_two_row_counters():
    rows = make_rows().assign(id=np.random.default_rng(0).permutation(80))
    workspace = create_workspace(
        rows, parts=pd.DataFrame({"id": range(30), "mass": np.sin(range(30))})
    )
    assert read_joins(workspace) is None
    assert "its id numbers its own rows" in get_summary(workspace)


@pytest.mark.parametrize(("count", "is_joined"), [(10, False), (80, True)])
def test_inference_matches_differently_named_ids_only_in_long_equal_ranges(count, is_joined):
    rows = make_rows(user_id=np.arange(80) * 7 % count).assign(id=range(1000, 1080))
    side = pd.DataFrame({"client_no": range(count), "size": np.sin(range(count))})
    assert ("size" in create_workspace(rows, side=side).competition.table) == is_joined


@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.parametrize("key", ["id", "date"])
def test_joined_target_with_a_placeholder_in_test_is_excluded(key, repeats):
    rows = make_rows(date=pd.date_range(START, periods=80))
    side = rows[[key]].assign(is_lost=rows.y.where(rows.index < 60, 0), is_winter=rows.index < 30)
    side = pd.concat([side] * repeats)
    workspace = create_workspace(rows, status=side)
    names = workspace.competition.table.columns
    assert not names.str.contains("is_lost").any()
    assert "is_winter" in names
    assert "constant in test" in get_summary(workspace)
    kept = create_workspace(rows, 'keep = ["is_lost"]', status=side)
    assert "is_lost" in kept.competition.table


@pytest.mark.parametrize(
    ("name", "side_name"),
    [("day", "order_day"), ("event_ts", "event_ts"), ("snapshot_time", "created_at")],
)
def test_inference_finds_a_cutoff_between_numeric_times_of_any_time_name(name, side_name):
    rows, events = make_customers()
    rows[name] = (rows.pop("date") - START).dt.days
    events[side_name] = (events.pop("paid_at") - START).dt.days
    events["wait_time"] = np.arange(len(events)) % 7
    (join,) = read_joins(create_workspace(rows, events=events))
    assert join == {"file": "events.csv", "on": "customer_id", "time": side_name, "row_time": name}


def test_inference_with_dates_and_numeric_side_times_stops():
    rows, events = make_customers()
    events["timestamp"] = (events.pop("paid_at") - START).dt.total_seconds()
    with pytest.raises(OofkitError, match=r"timestamp of events\.csv cannot be compared with date"):
        read_joins(create_workspace(rows, events=events))


def test_inference_with_attributes_recorded_at_the_end_of_train_stops():
    rows, _ = make_customers()
    last_dates = rows[:60].groupby("customer_id").date.max()
    customers = last_dates.rename("last_order").reset_index().assign(joined=START, spent=range(10))
    with pytest.raises(OofkitError, match=r"last_order of customers\.csv is later") as error:
        read_joins(create_workspace(rows, customers=customers))
    lines = str(error.value).partition("\n")[2]
    table = create_workspace(rows, lines, customers=customers).competition.table
    assert [*table][-2:] == ["joined", "spent"]


@pytest.mark.parametrize("line", ["join = []", 'join = [{ file = "b.csv", on = "id" }]'])
def test_join_line_added_after_inference_replaces_the_inferred_one(line):
    tables = {name: pd.DataFrame({"id": range(80), name: np.sin(range(80))}) for name in "ab"}
    workspace = create_workspace(make_rows(), **tables)
    assert len(read_joins(workspace)) == 2
    with (workspace.path / "competition.toml").open("a") as file:
        file.write(f"{line}\n")
    assert read_joins(workspace) == tomllib.loads(line)["join"]
    assert "a" not in workspace.competition.table


# Layouts


def test_tables_for_train_and_for_test_are_joined_each_to_its_own_rows():
    rows = make_rows().assign(id=[*range(60), *range(20)])
    events = pd.DataFrame({"id": [*range(60)] * 2, "a": np.arange(120) / 2})
    test_events = events[events.id < 20].assign(a=lambda table: -table.a)
    competition = create_workspace(rows, train_log=events, test_log=test_events).competition
    expected = [value / 2 for value in (*range(60, 120), *range(0, -20, -1))]
    assert competition.table["a max (log)"].tolist() == expected
    assert competition.parse_rows(rows[60:]).table["a max (log)"].tolist() == expected[60:]


def make_sequences():
    """Return a long table of 150 ids, whose label is the sign of the trend, and the sample."""
    rng = np.random.default_rng(0)
    slopes = rng.normal(size=150)
    long = pd.DataFrame({"run_id": np.arange(1000, 1150).repeat(4), "step": [*range(4)] * 150})
    long["level"] = (rng.normal(size=150).repeat(4) + slopes.repeat(4) * long.step).round(3)
    labels = pd.DataFrame({"run_id": range(1000, 1150), "y": (slopes > 0).astype(int)})
    return long, labels[:-30], labels[-30:].assign(y=0), slopes


def write_long_tables(long, labels, sample):
    return {"train.csv": long.merge(labels), "test.csv": long[-120:]}


def write_labels_apart(long, labels, sample):
    return {"train.csv": long[:-120], "test.csv": long[-120:], "train_labels.csv": labels}


def write_prefixed_tables(long, labels, sample):
    tables = {"train_base.csv": labels, "test_base.csv": sample[["run_id"]]}
    return tables | {"train_series.csv": long[:-120], "test_series.csv": long[-120:]}


def write_partitions(long, labels, sample):
    return {"train.csv": labels} | {
        f"series.parquet/run_id={key}/part-0.parquet": rows.drop(columns="run_id")
        for key, rows in long.groupby("run_id")
    }


def write_file_per_id(long, labels, sample):
    return {"train.csv": labels} | {
        f"runs/{key}.csv": rows[["level"]] for key, rows in long.groupby("run_id")
    }


@pytest.mark.parametrize(
    "write_layout",
    [
        write_long_tables,
        write_labels_apart,
        write_prefixed_tables,
        write_partitions,
        write_file_per_id,
    ],
)
@pytest.mark.parametrize("is_archive", [False, True])
def test_each_layout_of_sequences_gives_one_row_per_id_with_its_trend(write_layout, is_archive):
    *tables, slopes = make_sequences()
    for name, table in (write_layout(*tables) | {"sample_submission.csv": tables[2]}).items():
        path = Path("source", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        (table.to_csv if path.suffix == ".csv" else table.to_parquet)(path, index=False)
    source = shutil.make_archive("runs", "zip", "source") if is_archive else Path("source")
    workspace = Workspace.create(source, "ws", metric="auc")
    for competition in (workspace.competition, Workspace("ws").competition):
        assert competition.y.tolist() == tables[1].y.tolist()
        trends = competition.table.filter(like="level trend").squeeze()
        np.testing.assert_allclose(trends, slopes, atol=1e-3)
    names = competition.settings.side_filenames
    mounted = find_mounted_tables(Path("source"), names, Path(mkdtemp(dir=".")))
    assert mounted.keys() == set(names)
    new_rows = competition.parse_rows(workspace.path / "data" / competition.settings.test)
    pd.testing.assert_frame_equal(new_rows.table, competition.test.reset_index(drop=True))


def test_test_rows_are_split_from_the_sample_ids():
    dates = pd.date_range(START, periods=40).strftime("%Y-%m-%d")
    rows = pd.DataFrame({"date": dates.repeat(2), "shop": ["air_a1", "air_b2"] * 40})
    sample = pd.DataFrame({"id": rows.shop + "_" + rows.date, "y": 0})[-10:]
    source = write_tables(Path("source"), rows.assign(y=np.sin(rows.index))[:-10], None, sample)
    competition = Workspace.create(source, "ws", metric="rmse").competition
    assert competition.settings.id_from == ["shop", "date"]
    assert competition.test.date.tolist() == pd.to_datetime(rows.date[-10:]).tolist()
    new_rows = competition.parse_rows(source / "sample_submission.csv")
    assert new_rows.ids.to_pylist() == sample.id.tolist()
