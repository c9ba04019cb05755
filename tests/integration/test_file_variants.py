"""Another encoding of a table gives the clean file's result, or an error that names the cause."""

import csv
import io
import shutil
from pathlib import Path
from tempfile import mkdtemp
from uuid import UUID

import numpy as np
import pandas as pd
import pytest
from helpers import create_workspace, make_tables, read_submission, write_tables
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from oofkit import OofkitError, Workspace
from oofkit.competition.readers import archives


def make_dated_tables():
    train, test, sample = make_tables(row_count=90)
    days = pd.date_range("2024-01-01", periods=30)
    train = train.assign(day=np.resize(days, 90), a=train.a.mask(train.id % 7 == 0))
    return train, test.assign(day=days, a=test.a.mask(test.id % 7 == 0)), sample


def format_csv(table, **options):
    return table.to_csv(**{"index": False} | options)


SERIALIZERS = {
    "semicolons and decimal commas": lambda t: format_csv(t, sep=";", decimal=","),
    "tabs": lambda t: format_csv(t, sep="\t"),
    "pipes": lambda t: format_csv(t, sep="|"),
    "spaces": lambda t: format_csv(t, sep=" ", na_rep="NA"),
    "byte order mark and CRLF": lambda t: "\ufeff" + format_csv(t, lineterminator="\r\n"),
    "title": lambda t: "Export of 3 May\n\n" + format_csv(t),
    "padded title": lambda t: "Export,,,,\n,,,,\n" + format_csv(t),
    "empty rows": lambda t: format_csv(t).replace("\n", "\n\n", 9) + ",,,,\n\n",
    "footer": lambda t: format_csv(t) + "\nSource: our own records\n",
    "all fields quoted": lambda t: format_csv(t, quoting=csv.QUOTE_ALL),
    "spaces after commas": lambda t: format_csv(t).replace(",", ", "),
    "trailing delimiter": lambda t: format_csv(t).replace("\n", ",\n"),
    "saved index": lambda t: format_csv(t, index=True),
    "R row names": lambda t: format_csv(t, index=True, index_label=False),
    "NA": lambda t: format_csv(t, na_rep="NA"),
    "#N/A": lambda t: format_csv(t, na_rep="#N/A"),
    "day-first dates": lambda t: format_csv(t, date_format="%d.%m.%Y"),
    "month-first dates": lambda t: format_csv(t, date_format="%m/%d/%Y"),
    "month names": lambda t: format_csv(t, date_format="%d %b %Y"),
    "compact dates": lambda t: format_csv(t, date_format="%Y%m%d"),
    "case variants": lambda t: format_csv(t).replace("red", "Red", 2),
    "reversed columns": lambda t: format_csv(t[t.columns[::-1]]),
}


def load_competition(source):
    return Workspace.create(source, f"{source}-ws", metric="auc").competition


def assert_same_competition(source, expected_source):
    actual = load_competition(source)
    expected = load_competition(expected_source)
    pd.testing.assert_frame_equal(actual.table, expected.table, check_like=True)
    np.testing.assert_array_equal(actual.y, expected.y)
    assert actual.test_ids.to_pylist() == expected.test_ids.to_pylist()


@pytest.fixture
def clean_directory():
    return write_tables(Path("clean"), *make_dated_tables())


@pytest.mark.parametrize("serializer", SERIALIZERS)
@pytest.mark.parametrize("name", ["train", "test"])
def test_load_with_one_table_reformatted_matches_clean(clean_directory, name, serializer):
    table = make_dated_tables()[name == "test"]
    directory = shutil.copytree(clean_directory, Path("other"))
    (directory / f"{name}.csv").write_text(SERIALIZERS[serializer](table))
    assert_same_competition(directory, clean_directory)


@pytest.mark.parametrize("suffix", ["parquet", "xlsx", "tsv", "csv.zip", "csv.gz"])
def test_load_with_other_file_format_matches_clean(clean_directory, suffix):
    Path("other").mkdir()
    for name, table in zip(("Train", "TEST", "sampleSubmission"), make_dated_tables(), strict=True):
        write = {"parquet": table.to_parquet, "xlsx": table.to_excel}.get(suffix, table.to_csv)
        write(f"other/{name}.{suffix}", index=False, **({"sep": "\t"} if suffix == "tsv" else {}))
    assert_same_competition("other", clean_directory)


def test_load_with_nested_zip_and_uppercase_header_matches_clean(clean_directory):
    test_path = shutil.copytree(clean_directory, Path("outer/inner")) / "test.csv"
    header, rows = test_path.read_text().split("\n", 1)
    test_path.write_text(f"{header.upper()}\n{rows}")
    archive = Path(shutil.make_archive("other", "zip", "outer"))
    assert_same_competition(archive.name, clean_directory)


def test_load_with_serial_numbers_in_train_matches_clean(clean_directory):
    train, test, sample = make_dated_tables()
    train = train.assign(day=(train.day - pd.Timestamp("1899-12-30")).dt.days)
    assert_same_competition(write_tables(Path("serials"), train, test, sample), clean_directory)


def edit_text(name, transform):
    def apply_edit(directory):
        path = directory / f"{name}.csv"
        path.write_text(transform(path.read_text()))

    return apply_edit


def edit_table(name, transform):
    return edit_text(name, lambda text: format_csv(transform(pd.read_csv(io.StringIO(text)))))


EDIT_BY_EXPECTED_ERROR = {
    "train.csv is empty": edit_text("train", lambda _: ""),
    "test.csv has a header and no rows": edit_table("test", lambda t: t[:0]),
    "train.csv has no target column": edit_table("train", lambda t: t.drop(columns="y")),
    "train.csv has duplicate ids in id: 0": edit_table("train", lambda t: pd.concat([t, t[:1]])),
    "test.csv lacks 1 ": edit_table("test", lambda t: t[1:]),
    "always 1": edit_table("train", lambda t: t.assign(y=1)),
    "Line 91 of train.csv has 3 fields": edit_text("train", lambda text: text.rsplit(",", 3)[0]),
    "two columns named a": edit_text("train", lambda text: text.replace("a,b", "a,a", 1)),
    "day-first or month-first": edit_table("train", lambda t: t.assign(day="01/02/2024")),
    "not UTF-8": lambda d: (d / "test.csv").write_text("id,a\n1,2\n", "utf-16"),
    "no test table": lambda d: (d / "test.csv").unlink(),
    "could each be the train table": lambda d: shutil.copy(d / "test.csv", d / "train.tsv"),
    "extra.zip is a corrupt archive": lambda d: (d / "extra.zip").write_bytes(b"PK\3\4 truncated"),
}


@pytest.mark.parametrize("message", EDIT_BY_EXPECTED_ERROR)
def test_run_with_invalid_input_fails_before_training(clean_directory, cli, message):
    EDIT_BY_EXPECTED_ERROR[message](clean_directory)
    cli("run", clean_directory, "--dir=ws", "--metric=auc", "--models=knn", expected_error=message)
    assert not Path("ws/predictions").exists()


def test_download_with_unlabeled_rows_and_train_only_column_excludes_them(clean_directory, cli):
    edit_table("train", lambda t: t.assign(y=t.y.mask(t.id < 5), leak=t.y))(clean_directory)
    result = cli("download", clean_directory, "--dir", "ws", "--metric", "auc")
    assert "5 rows" in result.stderr
    assert "leak" in result.stderr
    competition = Workspace("ws").competition
    assert len(competition.train) == 85
    assert "leak" not in competition.table
    assert competition.evaluator.targets[0].classes == ("0.0", "1.0")


@pytest.mark.parametrize("limit", ["MAX_ROWS", "MAX_COLUMNS", "MAX_FILE_BYTES"])
def test_load_above_a_limit_fails(clean_directory, monkeypatch, limit):
    monkeypatch.setattr(archives, limit, 4)
    with pytest.raises(OofkitError, match="the limit is 4"):
        load_competition(clean_directory)


# Each example loads a workspace, so shrinking a failure would take minutes.
without_shrinking = settings(phases=[Phase.generate])
STRINGS = st.text('abc é,;"\n', min_size=1, max_size=6).map(lambda text: f"x{text}x")
NUMBERS = st.floats(-1e12, 1e12) | st.none()
IDS = st.one_of(
    st.from_regex(r"\A0{1,3}[0-9]{1,6}\Z"),
    st.integers(2**53, 2**70).map(str),
    st.sampled_from(["1e5", "NA", "1.50", "True", "2024-01-02"]),
    STRINGS,
)


@without_shrinking
@given(st.lists(st.tuples(STRINGS, NUMBERS), min_size=20, max_size=20), st.sampled_from(",;\t"))
def test_load_with_any_strings_and_numbers_preserves_them(rows, delimiter):
    train, test, sample = make_tables(row_count=30)
    strings, numbers = map(list, zip(*rows, *[("word", 0.5)] * 10, strict=True))
    test = test.assign(word="word", number=0.5)
    directory = write_tables(Path(mkdtemp(dir=".")), None, test, sample)
    train.assign(word=strings, number=numbers).to_csv(directory / "train.csv", sep=delimiter)
    table = load_competition(directory).train
    assert table.word.tolist() == strings
    np.testing.assert_array_equal(table.number, np.array(numbers, float))


@without_shrinking
@given(st.lists(IDS, min_size=10, max_size=10, unique=True), st.permutations(range(10)))
def test_submission_with_any_ids_keeps_their_text_and_the_sample_order(ids, order):
    train, test, sample = make_tables(row_count=30)
    sample = sample.assign(id=ids).iloc[order]
    tables = train, test.assign(id=ids), sample
    workspace = create_workspace(tables, "auc", Path(mkdtemp(dir=".")).name)
    np.save("external_oof.npy", train.y * 0.5 + 0.2)
    np.save("external_test.npy", np.arange(10) / 10)
    workspace.add("external_oof.npy", "external_test.npy", trust=True)
    submission = read_submission(workspace)
    assert submission.id.tolist() == sample.id.tolist()
    assert submission.y.astype(float).tolist() == [index / 10 for index in order]


def test_folds_with_column_in_another_case_use_that_column():
    folds = 'folds = { kind = "time", column = "DAY" }'
    workspace = create_workspace(make_dated_tables(), "auc", settings=folds)
    assert (workspace.competition.folds[:14] == -1).all()


@pytest.mark.parametrize("make_id", [int, lambda number: UUID(int=number)], ids=["range", "uuid"])
def test_load_with_parquet_keeps_index_and_durations(make_id):
    Path("files").mkdir()
    names = "train", "test", "sample_submission"
    for name, table in zip(names, make_tables(row_count=90), strict=True):
        if "a" in table:
            table = table.assign(wait=pd.to_timedelta(table.index, "min"))
        table = table.set_index("id") if make_id is int else table.assign(id=table.id.map(make_id))
        table.to_parquet(f"files/{name}.parquet")
    workspace = Workspace.create("files", "ws", metric="auc")
    workspace.train("knn")
    expected_ids = [str(make_id(number)) for number in range(90, 120)]
    assert read_submission(workspace).id.tolist() == expected_ids
    assert workspace.competition.train.wait.tolist() == list(range(0, 90 * 60, 60))
