"""Every row of a file is read, or the error names the line."""

import csv
from pathlib import Path

import openpyxl
import pandas as pd
import psutil
import pytest

from oofkit import OofkitError
from oofkit.competition.readers import UNNAMED_COLUMN, TableFile

ROW_COUNT = 200


def make_lines(delimiter=",", **titles):
    """Return a header and rows. `titles` such as `row_7="text"` replace a row's title."""
    rows = [(row, titles.get(f"row_{row}", "oak chair"), row / 4) for row in range(ROW_COUNT)]
    return [delimiter.join(map(str, row)) for row in [("id", "title", "y"), *rows]]


def open_lines(lines, **options):
    Path("train.csv").write_text("\n".join(lines) + "\n")
    return TableFile(Path("train.csv"), **options)


@pytest.mark.parametrize("delimiter", [",", "\t"])
@pytest.mark.parametrize(
    "titles",
    [
        {"row_20": '"big lamp'},
        {"row_0": '"big lamp'},
        {"row_199": '"big lamp'},
        {"row_20": '"big lamp', "row_150": '"big lamp'},
        {"row_20": '"big lamp', "row_21": 'pipe 12"'},
        {"row_130": '"big lamp', "row_180": 'pipe 12"'},
    ],
    ids=str,
)
def test_read_with_stray_quotes_keeps_every_row(delimiter, titles):
    file = open_lines(make_lines(delimiter, **titles))
    table = file.read()
    assert table["y"].to_pylist() == [row / 4 for row in range(ROW_COUNT)]
    assert set(table["title"].to_pylist()) == {"oak chair", *titles.values()}
    assert "unmatched quotes" in file.notes[0]


@pytest.mark.parametrize(
    "titles", [{"row_0": '"big'}, {"row_0": '"big', "row_190": '12"'}], ids=str
)
def test_layout_with_early_stray_quote_is_detected_from_the_later_rows(titles):
    file = open_lines([line.replace(".", ",") for line in make_lines(";", **titles)])
    assert file.read()["y"].to_pylist() == [row / 4 for row in range(ROW_COUNT)]


def test_read_with_stray_quote_in_last_column_keeps_every_row():
    rows = [f"{row},{'"' if row == 150 else ''}text" for row in range(ROW_COUNT)]
    assert len(open_lines(["id,title", *rows]).read()) == ROW_COUNT


def test_read_with_stray_quote_before_a_delimiter_names_the_line():
    with pytest.raises(OofkitError, match=r"Line 22 of train\.csv has an unmatched quote"):
        open_lines(make_lines(row_20='"big, red lamp')).read()


def test_read_with_multiline_value_keeps_it_whole():
    file = open_lines(make_lines(row_150='"one, two\nthree, four\nfive, six, seven"'))
    assert file.read()["title"][150].as_py() == "one, two\nthree, four\nfive, six, seven"
    assert not file.notes


def test_read_with_long_cell_keeps_it_and_restores_the_csv_limit():
    limit = csv.field_size_limit()
    assert len(open_lines(make_lines(row_0="x" * 200_003)).read()["title"][0].as_py()) == 200_003
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize("row", [0, 150, 199])
@pytest.mark.parametrize("quote", ["", '"'])
def test_read_with_cell_of_several_megabytes_keeps_it(row, quote):
    text = "word" * 1_500_000
    table = open_lines(make_lines(**{f"row_{row}": quote + text + quote})).read()
    assert len(table) == ROW_COUNT
    assert table["title"][row].as_py() == text


def test_read_with_header_of_several_megabytes_keeps_every_column():
    names = [f"{'c' * 2000}{index}" for index in range(1200)]
    assert open_lines([",".join(names), *[",".join("1" * 1200)] * 3]).read().shape == (3, 1200)


def test_open_with_too_many_columns_names_the_limit():
    header = ",".join(f"column{index}" for index in range(150_000))
    with pytest.raises(OofkitError, match="150,000 columns; the limit is 20,000"):
        open_lines([header, ",".join("1" * 150_000)])


def test_open_with_unsupported_format_names_it():
    pd.DataFrame({"x": [1.5]}).to_feather("train.feather")
    with pytest.raises(OofkitError, match=r"got \.feather"):
        TableFile(Path("train.feather"))


@pytest.mark.parametrize(
    ("header", "row", "edge_row"),
    [
        ("quality,a,b", "Average,1.5,2", "Average,,2"),
        ("quality,a,b", "Good,1.5,2", "Average,1.5,2"),
        ("id,a", "q1,1.5", "q0,<0.01"),
        ("id,a,b", "q1,1.5,2", "q0,unknown,unknown"),
        ("name,a", "Ann Lee,1.5", "Bo Chan,"),
        ("a,b", "1.5,2", "NA,NA"),
    ],
)
def test_read_with_unusual_first_and_last_rows_keeps_them(header, row, edge_row):
    assert len(open_lines([header, edge_row, *[row] * 30, edge_row]).read()) == 32


@pytest.mark.parametrize(
    ("index", "line"),
    [
        (1, "number,text,kg"),
        (1, ",,-"),
        (0, "Key,Details,Values"),
        (201, "Total,,4975"),
        (201, "Source: our records"),
    ],
)
def test_read_with_caption_or_footer_skips_and_reports_it(index, line):
    lines = make_lines()
    lines.insert(index, line)
    file = open_lines(lines)
    assert file.read()["id"].to_pylist() == list(range(ROW_COUNT))
    assert line in file.notes[0]


@pytest.mark.parametrize("header", [",y", '"",y', "Unnamed: 0,y", "y"])
def test_read_with_unnamed_first_column_exposes_it_on_request(header):
    file = open_lines([header, *(f"{301 + row},0" for row in range(80))])
    assert file.read().column_names == ["y"]
    assert file.with_unnamed_column().read()[UNNAMED_COLUMN].to_pylist() == list(range(301, 381))


def test_read_with_unnamed_inner_column_reports_it():
    assert "Skipped column 2" in open_lines(["a,,b", "1,x,2", "3,y,4"]).notes[0]


def test_read_with_r_row_names_aligns_the_header():
    lines = ['"x" "kind" "y"', *(f'"{row + 1}" {row / 2} "a b" 1' for row in range(30))]
    assert open_lines(lines).read().to_pylist()[3] == {"x": 1.5, "kind": "a b", "y": 1}


def test_read_with_unquoted_delimiter_in_every_row_fails():
    lines = ["id,name,y", *(f"{row},Lee{row}, Ann,1" for row in range(30))]
    with pytest.raises(OofkitError, match=r"Line 2 of train\.csv has 4 fields"):
        open_lines(lines).read()


def test_read_with_a_nul_byte_reports_the_line():
    file = open_lines(make_lines(row_5="oak\0chair"))
    assert file.read()["title"].to_pylist() == ["oak chair"] * ROW_COUNT
    assert "NUL bytes in train.csv as spaces, from line 7" in file.notes[0]


def test_read_with_a_block_of_nul_bytes_fails():
    with pytest.raises(OofkitError, match="NUL bytes, first on line 7"):
        open_lines(make_lines(row_5="\0" * 4096))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_read_with_other_encoding_requires_the_setting(encoding):
    path = Path("train.csv")
    path.write_text("\n".join(make_lines(row_150="café")), encoding)
    with pytest.raises(OofkitError, match=r"not UTF-8 .* encoding = "):
        TableFile(path).read()
    assert TableFile(path, encoding=encoding).read()["title"][150].as_py() == "café"


def test_read_with_unknown_encoding_names_it():
    with pytest.raises(OofkitError, match="got 'cp9999'"):
        open_lines(make_lines(), encoding="cp9999")


def test_read_with_larger_hidden_sheet_uses_the_visible_one():
    workbook = openpyxl.Workbook()
    hidden_sheet = workbook.create_sheet("lookup")
    hidden_sheet.sheet_state = "hidden"
    for sheet, name, row_count in ((workbook.active, "x", 5), (hidden_sheet, "other", 50)):
        for row in [("id", name), *((row, row) for row in range(row_count))]:
            sheet.append(row)
    workbook.save("train.xlsx")
    assert TableFile(Path("train.xlsx")).read().shape == (5, 2)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_read_leaves_the_file_closed_and_unmapped(suffix):
    path = Path(f"train.{suffix}").resolve()
    getattr(pd.DataFrame({"id": [1, 2], "x": ["a", "b"]}), f"to_{suffix}")(path, index=False)
    file = TableFile(path)
    table = file.read()
    process = psutil.Process()
    assert str(path) not in [entry.path for entry in process.memory_maps() + process.open_files()]
    assert len(table) == 2
