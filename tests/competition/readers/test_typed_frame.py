"""Type inference across files, and the reuse of the inferred types for new rows."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from oofkit import OofkitError
from oofkit.competition.readers import FrameTable, TableFile, build_typed_frame, read_source_table

MEASUREMENTS = [f"{value / 8 + 0.01:.2f}" for value in range(100)]
DAYS = pd.date_range("2021-01-01", periods=400)


def write_column(name, values, delimiter=","):
    table = pd.DataFrame({"row": range(len(values)), "x": values})
    table.to_csv(name, index=False, sep=delimiter)
    return TableFile(Path(name))


def read_files(*files, **options):
    return build_typed_frame([read_source_table(file, ["x"]) for file in files], ["x"], **options)


def read_column(train_values, test_values=None, delimiter=",", **options):
    files = [write_column("train.csv", train_values, delimiter)]
    if test_values is not None:
        files.append(write_column("test.csv", test_values, delimiter))
    return read_files(*files, **options)


def assert_numbers(typed, expected):
    np.testing.assert_allclose(typed.frame.x.to_numpy(float), np.array(expected, float))


@pytest.mark.parametrize("cell", ["unknown", "<0.01", "12..5", "3O", "#NAME?", "2021-01-05"])
@pytest.mark.parametrize("is_in_test", [False, True])
def test_numbers_with_one_invalid_cell_stay_numbers(cell, is_in_test):
    columns = [[*MEASUREMENTS, cell], MEASUREMENTS][:: -1 if is_in_test else 1]
    typed = read_column(*columns)
    assert_numbers(typed, [None if value == cell else value for value in columns[0] + columns[1]])
    (note,) = typed.notes
    assert repr(cell) in note
    assert ("test.csv" if is_in_test else "train.csv") in note


def test_numbers_with_a_frequent_word_stay_numbers():
    typed = read_column(MEASUREMENTS + ["not measured"] * 150)
    assert_numbers(typed, MEASUREMENTS + [None] * 150)
    assert "150 cells" in typed.notes[0]


def test_small_integers_with_words_in_test_stay_numbers():
    assert_numbers(read_column([1, 2, 3] * 9, [2, "two"] * 9), [1, 2, 3] * 9 + [2, None] * 9)


def test_small_integers_with_frequent_unknowns_stay_numbers():
    assert_numbers(read_column([1, 2, "Unknown"] * 9), [1, 2, None] * 9)


@pytest.mark.parametrize(
    "values",
    [
        ["0"] * 970 + ["a", "b", "c"] * 10,
        ["0", "1", "2", "3+"] * 25,
        [str(400 + code) for code in range(90)] * 5 + [f"V{code}" for code in range(10)] * 2,
        ["1st", "2nd", "3rd"] * 20,
        ["1Story"] * 70 + ["2Story"] * 20 + ["SFoyer"] * 10,
        [f"Jan-{day:02}" for day in range(1, 29)],
        [f"{10**24 + key}" for key in range(50)],
        [f"{index % 3 + 1}.{index % 7 + 1}.{index + 10}" for index in range(40)],
        [f"{feet}'{inches}" for feet in (5, 6) for inches in range(12)],
        MEASUREMENTS + ["yes", "no"] * 90,
    ],
    ids=lambda values: values[-1],
)
def test_categories_that_resemble_numbers_stay_strings(values):
    typed = read_column(values)
    assert typed.frame.x.tolist() == values
    assert not typed.notes


def test_numbers_in_train_and_words_in_test_are_reported():
    assert "no value matches" in read_column(MEASUREMENTS, ["low", "high"] * 9).notes[0]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["850 km", "1,200 km", "7km"], [850, 1200, 7]),
        (["1.5 kg", "2 kg", "500 g"], [1.5, 2, 0.5]),
        (["1 week", "2 weeks", "14 days"], [1, 2, 2]),
        (["950", "1.5k", "2M"], [950, 1500, 2e6]),
        (["70 m²", "81.5 m²", "NA"], [70, 81.5, None]),
        (["$1,200.50", "(30)", "USD 5", "12%"], [1200.5, -30, 5, 12]),
        (["1 234 567", "1'000", "\u22125"], [1234567, 1000, -5]),
    ],
)
def test_numbers_with_units_and_symbols_are_parsed(values, expected):
    assert_numbers(read_column(values * 5), expected * 5)


def test_unit_in_one_file_only_gives_one_scale():
    assert_numbers(read_column([5, 6, 7], ["8 km", "9 km", "1 km"]), [5, 6, 7, 8, 9, 1])


@pytest.mark.parametrize(
    ("train", "test", "delimiter", "expected"),
    [
        (["1,5", "1,234"], ["2,345"], ",", [1.5, 1.234, 2.345]),
        (["1.234,5", "7"], ["2.345"], ";", [1234.5, 7, 2345]),
        (["1,234.5", "7"], ["2,345"], ";", [1234.5, 7, 2345]),
        (["2.345"], ["1.234,5"], ";", [2345, 1234.5]),
        (["1,5", "2,25"], ["3.5", "1.234"], ";", [1.5, 2.25, 3.5, 1.234]),
    ],
)
def test_ambiguous_numbers_follow_the_other_file(train, test, delimiter, expected):
    assert_numbers(read_column(train, test, delimiter), expected)


@pytest.mark.parametrize("order", [1, -1])
def test_ambiguous_numbers_in_files_with_different_decimals_get_one_format(order):
    Path("a.csv").write_text('x,y\n"1,234",0.5\n')
    Path("b.csv").write_text("x;y\n1,234;0,5\n")
    files = [TableFile(Path("a.csv")), TableFile(Path("b.csv"))]
    assert_numbers(read_files(*files[::order]), [1234, 1234])


def test_ambiguous_numbers_without_evidence_name_the_setting():
    with pytest.raises(OofkitError, match=r"column x of train.csv, 1,234 .* decimal = "):
        read_column(["1,234", "5,678"], delimiter=";")


@pytest.mark.parametrize("base", [1_700_000_000_000_000_000, 2**63 + 5])
def test_long_integers_with_a_missing_value_stay_exact(base):
    typed = read_column([str(base + 1), "", str(base + 2)], [str(base + 3)])
    assert typed.frame.x.dropna().tolist() == [base + 1, base + 2, base + 3]


def test_parquet_uint64_stays_exact():
    values = [2**64 - 1, 2**63, 5]
    pd.DataFrame({"x": np.array(values, np.uint64)}).to_parquet("train.parquet")
    assert read_files(TableFile(Path("train.parquet"))).frame.x.tolist() == values


@pytest.mark.parametrize(
    ("train", "test", "expected"),
    [
        ([True, False], ["No", "Yes"], [True, False, False, True]),
        ([1, 0], ["n", "Y"], [True, False, False, True]),
        (["TRUE", "false"], [0, 1], [True, False, False, True]),
        (["Yes", "No"], [False, True], ["Yes", "No", "No", "Yes"]),
        (["Y", "N"], [0, 1], ["Y", "N", "N", "Y"]),
        (["n", "y", "t"], ["f"], ["n", "y", "t", "f"]),
    ],
)
def test_booleans_respelled_in_test_match_train(train, test, expected):
    assert read_column(train, test).frame.x.tolist() == expected


def test_na_is_a_category_among_strings():
    values = read_column(["NA", "None", "big", None], ["big"]).frame.x
    assert values[:3].tolist() == ["NA", "None", "big"]
    assert pd.isna(values[3])


def test_na_in_test_only_equals_a_null_in_new_rows():
    column_types = read_column(["big", "small"], ["NA", "big"]).column_types
    new_rows = FrameTable(pd.DataFrame({"x": [None, "big"]}))
    assert read_files(new_rows, column_types=column_types).frame.x.tolist() == ["NA", "big"]


def test_na_is_missing_among_numbers():
    assert_numbers(read_column(["NA", "1.5", "2"], [1]), [None, 1.5, 2, 1])


def test_code_formatted_as_a_float_in_test_is_one_category():
    values = read_column(["2", "X", None] * 20, [2.0, None] * 10).frame.x
    assert values.nunique() == 2
    assert values.isna().sum() == 30


@pytest.mark.parametrize(
    "date_format",
    [
        "%d%b%Y",
        "%d%b%y",
        "%d%b%Y:%H:%M:%S",
        "%Y%m%d",
        "%Y%m%d.0",
        "%Y%m%d%H",
        "%Y%m%d%H%M%S",
        "%Y%m%dT%H%M%SZ",
        "%d%m%Y",
        "%m%d%Y",
        "%Y/%m/%d",
        "%y-%m-%d",
        "%m/%d/%y %I:%M %p",
        "%Y-%b-%d",
        "%B %d, %Y",
        "%A, %d %B %Y",
        "%a %b %d %H:%M:%S +0100 %Y",
        "%a, %d %b %Y %H:%M:%S GMT",
    ],
)
def test_dates_in_ordinary_spellings_are_parsed(date_format):
    strings = DAYS.strftime(date_format).tolist()
    assert read_column(strings[:300], strings[300:]).frame.x.tolist() == DAYS.tolist()


@pytest.mark.parametrize(
    ("date_format", "frequency"),
    [
        *((name, "MS") for name in ("%Y-%m", "%Y%m", "%m/%Y", "%b %Y", "%YM%m", "%b-%y")),
        ("%G-W%V", "W-MON"),
    ],
)
def test_periods_are_parsed_as_their_first_day(date_format, frequency):
    periods = pd.date_range("1998-01-01", periods=200, freq=frequency)
    assert read_column(periods.strftime(date_format)).frame.x.tolist() == periods.tolist()


@pytest.mark.parametrize("time_format", ["%I:%M:%S %p", "%H.%M", "%H%M", "%H:%M:%S,%f"])
def test_times_in_ordinary_spellings_are_parsed(time_format):
    times = pd.date_range("2021-01-20", periods=60, freq="37min")
    assert read_column(times.strftime(f"%d.%m.%Y {time_format}")).frame.x.tolist() == times.tolist()


def test_months_with_a_short_run_of_two_digit_numbers_are_years():
    months = pd.date_range("2012-01-01", periods=80, freq="MS")
    assert read_column(months.strftime("%b-%y")).frame.x.tolist() == months.tolist()


def test_quarters_are_parsed_as_their_first_day():
    values = read_column(["2020Q1", "2020-Q4", "Q2 2021"]).frame.x
    assert values.dt.strftime("%Y-%m-%d").tolist() == ["2020-01-01", "2020-10-01", "2021-04-01"]


@pytest.mark.parametrize("start", [190_000, 201_001, 20_210_101, 1_600_000_000])
def test_counters_that_contain_valid_dates_stay_numbers(start):
    assert_numbers(read_column(range(start, start + 300)), range(start, start + 300))


@pytest.mark.parametrize("cell", ["0000-00-00", "2021-02-30", "2021-13-01", "9999-12-31", "soon"])
def test_dates_with_one_invalid_cell_stay_dates(cell):
    typed = read_column([cell, *DAYS.strftime("%Y-%m-%d")])
    assert typed.frame.x.tolist() == [pd.NaT, *DAYS]
    (note,) = typed.notes
    assert cell in note


def test_dates_with_mostly_zero_dates_stay_dates():
    typed = read_column(["0000-00-00 00:00:00"] * 50 + ["2021-01-01 10:00:00"] * 5)
    assert typed.frame.x.dropna().tolist() == [pd.Timestamp("2021-01-01 10:00")] * 5


@pytest.mark.parametrize(("first_year", "last_year"), [(1945, 1999), (1925, 2006), (2015, 2050)])
def test_two_digit_years_stay_in_order_and_are_reported(first_year, last_year):
    days = pd.date_range(f"{first_year}-01-20", f"{last_year}-12-20", periods=400).normalize()
    typed = read_column(days.strftime("%d-%m-%y"))
    assert typed.frame.x.tolist() == days.tolist()
    assert f"{first_year}-01-20 to {last_year}-12-20" in typed.notes[0]


def test_date_order_shown_by_one_file_applies_to_the_other():
    assert read_column(["01/02/2024"], ["13/02/2024"]).frame.x.dt.month.tolist() == [2, 2]


def test_date_order_setting_decides_ambiguous_dates():
    assert read_column(["01/02/2024"], date_order="day-first").frame.x[0].month == 2


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_zoned_times_keep_their_local_time(suffix):
    table = pd.DataFrame({"row": range(400), "x": DAYS.tz_localize("Europe/Paris")})
    getattr(table, f"to_{suffix}")(f"train.{suffix}", index=False)
    assert read_files(TableFile(Path(f"train.{suffix}"))).frame.x.tolist() == DAYS.tolist()


@pytest.mark.parametrize(
    ("train", "new_values", "expected"),
    [
        (["1,5", "2,25"], ["1,234"], [1.234]),
        (["2 kg", "3 kg"], ["500 g", "heavy"], [0.5, None]),
        (["Male", "Female", "Male"], [" male", "other"], ["Male", "other"]),
        (["A1", "7", "B2", "C"], [7], ["7"]),
        (["NA", "big", "small"], [None, "big"], ["NA", "big"]),
        (["Yes", "No"], [True, False], ["Yes", "No"]),
        ([True, False], ["yes"], [True]),
        (["13/02/1950", "14/02/1999"], ["01/02/51"], [pd.Timestamp("1951-02-01")]),
        (DAYS.strftime("%Y%m%d"), [20240102], [pd.Timestamp("2024-01-02")]),
        (DAYS, [None], [None]),
    ],
)
@pytest.mark.parametrize("is_frame", [False, True])
def test_new_rows_get_the_training_types(train, new_values, expected, is_frame):
    column_types = read_column(train).column_types
    frame = pd.DataFrame({"x": new_values})
    file = FrameTable(frame) if is_frame else write_column("new.csv", new_values)
    values = read_files(file, column_types=column_types).frame.x
    assert [None if pd.isna(value) else value for value in values] == expected


FIXED_POINT_VALUES = [f"{1.001 + row / 100:.3f}" for row in range(100)]


def write_beside(name, values, other_values, delimiter):
    table = pd.DataFrame({"x": values, "other": np.resize(other_values, len(values))})
    table.to_csv(name, index=False, sep=delimiter)
    return TableFile(Path(name))


@pytest.mark.parametrize(
    ("delimiter", "other_values"),
    [
        (",", ["1,2", *["3"] * 99]),
        (",", [value.replace(".", ",") for value in MEASUREMENTS]),
        ("\t", ["1,2", "3"]),
        ("|", ["1,2", "3,4"]),
        (";", ["1,2", "3", "1,2,3"]),
        (";", ["1,2", "red", "green"]),
    ],
)
def test_decimal_points_beside_a_column_with_commas_are_kept(delimiter, other_values):
    file = write_beside("train.csv", FIXED_POINT_VALUES, other_values, delimiter)
    assert_numbers(read_files(file), FIXED_POINT_VALUES)


@pytest.mark.parametrize("delimiter", [";", "\t"])
def test_points_beside_measurements_with_decimal_commas_are_thousands(delimiter):
    other_values = [value.replace(".", ",") for value in MEASUREMENTS]
    file = write_beside("train.csv", ["1.234", "850"] * 50, other_values, delimiter)
    assert_numbers(read_files(file), [1234, 850] * 50)


def test_points_beside_one_decimal_comma_under_semicolons_name_the_setting():
    file = write_beside("train.csv", FIXED_POINT_VALUES, ["1,2", *["3"] * 99], ";")
    with pytest.raises(OofkitError, match="Set decimal = "):
        read_files(file)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("delimiter", [",", "\t"])
@pytest.mark.parametrize(("value", "expected"), [("1,5", 1.5), ("1.234,5", 1234.5), ("7.000", 7e3)])
def test_decimal_points_beside_a_file_with_decimal_commas_are_kept(
    order, delimiter, value, expected
):
    files = [
        write_column("a.csv", ["6.096"], delimiter),
        write_beside("b.csv", [value], ["0,5"], ";"),
    ]
    assert_numbers(read_files(*files[::order]), [6.096, expected][::order])


@pytest.mark.parametrize("is_frame", [False, True])
def test_new_rows_with_decimal_points_after_decimal_commas_keep_them(is_frame):
    column_types = read_column(["1.234,5", "2,5"], delimiter=";").column_types
    file = FrameTable(pd.DataFrame({"x": [6.096]})) if is_frame else write_column("a.csv", [6.096])
    assert_numbers(read_files(file, column_types=column_types), [6.096])


def test_words_in_the_original_table_leave_numbers_as_numbers():
    columns = {"train": [1, 2, 3], "test": [4], "original": ["low", "high"] * 2}
    typed = read_files(*(write_column(f"{name}.csv", cells) for name, cells in columns.items()))
    assert_numbers(typed, [1, 2, 3, 4, *[None] * 4])
    assert "original.csv" in typed.notes[0]


def test_spellings_in_the_original_table_follow_train():
    columns = {"train": ["Male"], "test": ["Male"], "original": ["male"] * 9}
    typed = read_files(*(write_column(f"{name}.csv", cells) for name, cells in columns.items()))
    assert set(typed.frame.x) == {"Male"}


def get_markers(typed):
    return typed.frame["x (missing as)"].fillna("").tolist()


@pytest.mark.parametrize("marker", ["None", "null", "NA", "?", "-", "missing", "unknown"])
@pytest.mark.parametrize("empty_count", [1, 3])
def test_marker_beside_empty_cells_among_numbers_stays_distinct(marker, empty_count):
    typed = read_column(["1", "2.5", marker, marker, *[""] * empty_count] * 9, [marker, "7"])
    assert_numbers(typed, [1, 2.5, None, None, *[None] * empty_count] * 9 + [None, 7])
    token = marker.lower()
    assert get_markers(typed) == ["", "", token, token, *[""] * empty_count] * 9 + [token, ""]
    assert repr(token) in typed.notes[-1]


@pytest.mark.parametrize(("value", "kind"), [("2021-01-05", "M"), ("true", "f"), ("1,5", "f")])
def test_two_markers_far_into_a_typed_column_stay_distinct(value, kind):
    typed = read_column([value] * 500 + ["None", "NA"] * 3, delimiter=";")
    assert typed.frame.x.dtype.kind == kind
    assert get_markers(typed) == [""] * 500 + ["none", "na"] * 3


@pytest.mark.parametrize(
    ("train", "test"),
    [
        (["1", "None"] * 9, ["", "2"] * 9),
        (["1", "", "NaN"] * 9, ["2"]),
        (["1", ""] * 9 + ["NA"], ["2"]),
    ],
)
def test_one_kind_of_missing_value_in_train_adds_no_column(train, test):
    assert list(read_column(train, test).frame) == ["x"]


@pytest.mark.parametrize(("values", "expected"), [(["None"], ["none"]), ([2, None], ["", ""])])
@pytest.mark.parametrize("is_frame", [False, True])
def test_new_rows_get_the_markers_of_train(values, expected, is_frame):
    column_types = read_column(["1", "2", "None", ""] * 9).column_types
    file = FrameTable(pd.DataFrame({"x": values})) if is_frame else write_column("a.csv", values)
    assert get_markers(read_files(file, column_types=column_types)) == expected


@pytest.mark.parametrize("values", [["0x1f", "0xffffffffffffffff"], ["0xa", "0xa"], ["0X1", "0X2"]])
def test_hexadecimal_codes_stay_strings(values):
    assert read_column(values * 9).frame.x.tolist() == values * 9


def test_hexadecimal_code_among_integers_is_reported():
    typed = read_column([*range(50), "0x10"])
    assert_numbers(typed, [*range(50), None])
    assert "'0x10'" in typed.notes[0]
