"""Parquet and xlsx cells keep their values, whatever the libraries' defaults."""

from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from helpers import make_tables

from oofkit import Workspace
from oofkit.competition.readers import FrameTable, TableFile, build_typed_frame, read_source_table


def read_column(file):
    typed = build_typed_frame([read_source_table(file, ["x"])], ["x"])
    return [None if pd.isna(value) else value for value in typed.frame.x], typed.notes


def open_workbook(values, note_addresses=(), **options):
    workbook = openpyxl.Workbook()
    for row in [("id", "x"), *enumerate(values)]:
        workbook.active.append(row)
    notes_sheet = workbook.create_sheet("notes")
    for address in note_addresses:
        notes_sheet[address] = "note"
    workbook.save("train.xlsx")
    return TableFile(Path("train.xlsx"), **options)


def open_parquet(values, **options):
    pyarrow.parquet.write_table(pa.table({"x": values}), "train.parquet", **options)
    return TableFile(Path("train.parquet"))


def write_parquet_tables(values):
    Path("files").mkdir()
    for name, table in zip(("train", "test"), make_tables(row_count=90), strict=False):
        table.assign(extra=[values] * len(table)).to_parquet(f"files/{name}.parquet")


def test_workbook_with_scattered_notes_on_another_sheet_gives_the_table():
    assert read_column(open_workbook([1.5] * 5, ["A1", "Z40"]))[0] == [1.5] * 5


@pytest.mark.parametrize("value", ["oak", 1.5])
@pytest.mark.parametrize(("cell", "expected_note"), [("#REF!", "#REF!"), ("=1+1", "1 formulas")])
def test_workbook_cell_without_a_value_is_missing_and_reported(value, cell, expected_note):
    values, (note,) = read_column(open_workbook([value, cell, value]))
    assert values == [value, None, value]
    assert expected_note in note


def test_workbook_large_floats_stay_numbers():
    assert read_column(open_workbook([6.02e23, 1.5e30]))[0] == [6.02e23, 1.5e30]


def test_workbook_durations_are_seconds():
    durations = [timedelta(hours=30), timedelta(minutes=1.5)]
    assert read_column(open_workbook(durations))[0] == [108_000, 90]


def test_workbook_numbers_ignore_the_decimal_setting():
    assert read_column(open_workbook([1.125, 2.375], decimal=","))[0] == [1.125, 2.375]


def test_parquet_int96_dates_beyond_nanoseconds_keep_their_value():
    dates = [datetime(1600, 1, 1), datetime(9999, 12, 31), datetime(1, 1, 1)]
    values, (note,) = read_column(open_parquet(dates, use_deprecated_int96_timestamps=True))
    assert values == [dates[0], None, None]
    assert "9999-12-31" in note


@pytest.mark.parametrize("frequency", ["M", "Q", "D", "Y"])
@pytest.mark.parametrize("is_frame", [False, True])
def test_periods_are_their_first_day(frequency, is_frame):
    frame = pd.DataFrame({"x": pd.PeriodIndex(["2020-01-01", None], freq=frequency)})
    frame.to_parquet("train.parquet")
    file = FrameTable(frame) if is_frame else TableFile(Path("train.parquet"))
    assert read_column(file)[0] == [datetime(2020, 1, 1), None]


def test_parquet_half_precision_is_read_as_numbers():
    assert read_column(open_parquet(np.array([0.5, 2], np.float16)))[0] == [0.5, 2]


@pytest.mark.parametrize("values", [[1.0, 2.0], {"key": 1}, b"\xff\xfe"], ids=str)
@pytest.mark.parametrize("settings", ["", 'drop = ["extra"]\n'])
def test_parquet_column_of_unreadable_type_is_reported_and_the_rest_is_used(cli, values, settings):
    write_parquet_tables(values)
    summary = cli("download", "files", "--dir", "ws", "--metric", "auc").stderr
    assert "Column extra of train.parquet has the type" in summary
    with Path("ws/competition.toml").open("a") as file:
        file.write(settings)
    assert Workspace("ws").train("logistic").score > 0.85


def test_parquet_target_of_unreadable_type_is_refused_with_its_type(cli):
    write_parquet_tables([1.0])
    arguments = ("--metric", "auc", "--target", "extra")
    cli("download", "files", *arguments, expected_error="has the type list<")
