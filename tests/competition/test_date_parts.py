"""Time folds over a date whose parts are in separate columns."""

import numpy as np
import pandas as pd
import pytest
from helpers import create_workspace, make_tables, read_submission
from panels import get_panel, make_panel, split_panel

from oofkit import Workspace

MONTHS = pd.date_range("2018-01-01", periods=34, freq="MS").repeat(12)[:400]
DAYS = pd.date_range("2019-03-01", periods=400)
WEEKS = pd.date_range("2018-01-01", periods=100, freq="W-MON").repeat(4)
QUARTERS = pd.date_range("2018-04-01", periods=8, freq="QS").repeat(50)
HOURS = pd.date_range("2019-12-25", periods=400, freq="h")


def create_with_columns(columns, settings=""):
    train, test, sample = make_tables()
    values = pd.DataFrame({name: np.asarray(column) for name, column in columns.items()})
    tables = train.join(values), test.join(values[300:].reset_index(drop=True)), sample
    return create_workspace(tables, "auc", settings=settings)


@pytest.mark.parametrize(
    ("dates", "columns"),
    [
        (MONTHS, {"YrSold": MONTHS.year, "MoSold": MONTHS.month}),
        (MONTHS, {"arrival_year": MONTHS.year, "arrival_month": MONTHS.month_name()}),
        (DAYS, {"year": DAYS.year, "month": DAYS.month, "day_of_month": DAYS.day}),
        (WEEKS, dict(WEEKS.isocalendar()[["year", "week"]])),
        (QUARTERS, {"year": QUARTERS.year, "quarter": QUARTERS.quarter.map("Q{}".format)}),
        (HOURS, {name: getattr(HOURS, name) for name in ("year", "month", "day", "hour")}),
    ],
)
def test_folds_with_date_parts_follow_the_assembled_date(dates, columns):
    competition = create_with_columns(columns).competition
    assert competition.settings.folds.kind == "time"
    assert competition.table[competition.settings.folds.column].tolist() == dates.tolist()
    assert Workspace("ws").competition.keys == competition.keys


def test_folds_with_unnamed_month_that_orders_a_shared_year_follow_time():
    months = MONTHS + pd.DateOffset(months=5)
    competition = create_with_columns({"p": months.year, "q": months.month}).competition
    assert competition.settings.folds.column == "p+q"


@pytest.mark.parametrize(
    "columns",
    [
        {"year": MONTHS.year[np.arange(400) * 7 % 400], "month": MONTHS.month},
        {"year": 2000 + np.arange(400) // 50, "store": 1 + np.arange(400) % 12},
        {"year": MONTHS.year, "month": MONTHS.month, "date": DAYS},
    ],
)
def test_folds_without_evidence_for_date_parts_add_no_column(columns):
    assert not any("+" in name for name in create_with_columns(columns).competition.table)


def test_stored_folds_with_date_parts_add_no_column():
    columns = {"year": MONTHS.year, "month": MONTHS.month}
    workspace = create_with_columns(columns, 'folds = { kind = "stratified" }\n')
    assert "year+month" not in workspace.competition.table


def test_forecast_with_date_parts_predicts_new_rows():
    tables, _ = split_panel(make_panel("MS"), 5, 0)
    train, test = (
        table.assign(year=table.date.dt.year, month=table.date.dt.month).drop(columns="date")
        for table in tables[:2]
    )
    workspace = create_workspace((train, test, tables[2]), "mae")
    workspace.train("seasonal-linear")
    assert get_panel(workspace.competition).columns == ["shop", "item", "year+month"]
    assert workspace.predict(test).y.tolist() == pytest.approx(
        read_submission(workspace).y.astype(float).tolist(), rel=1e-5
    )
