"""Every table is read in the same way: as train, a side table, folds, predictions or new rows."""

import gzip
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import create_workspace, make_tables, make_workspace, write_tables

from oofkit import OofkitError


@pytest.mark.parametrize(
    ("suffix", "encoding"),
    [
        ("csv", "utf-16"),
        ("csv.gz", "cp1252"),
        ("csv.bz2", "utf-8"),
        ("csv.xz", "utf-8"),
        ("csv.zip", "cp1252"),
        ("csv.tar", "utf-8"),
    ],
)
def test_tables_compressed_or_encoded_are_read_in_every_role(suffix, encoding):
    train, test, sample = (t.assign(id="é" + t.id.astype(str)) for t in make_tables())
    settings = (
        f'encoding = "{encoding}"\noriginal = "original.{suffix}"\n'
        f'join = [{{ file = "side.{suffix}", on = "colour" }}]\n'
        f'folds = {{ file = "folds.{suffix}" }}\n'
    )
    workspace = create_workspace((train, test, sample), "auc", settings=settings)
    for path in Path("ws/data").iterdir():
        path.unlink()
    tables = {
        "ws/data/train": train,
        "ws/data/test": test,
        "ws/data/sample_submission": sample,
        "ws/data/original": make_tables(row_count=60, seed=1)[0],
        "ws/data/side": pd.DataFrame({"colour": ["red", "green", "blue"], "shade": "rosé"}),
        "ws/data/folds": train[["id"]].assign(fold=train.index % 3),
        "sets/team_oof": train[["id"]].assign(y=1 / (1 + np.exp(-train.a))),
        "sets/team_test": test[["id"]].assign(y=1 / (1 + np.exp(-test.a))),
        "new": test[:3],
    }
    Path("sets").mkdir()
    for name, table in tables.items():
        table.to_csv(f"{name}.{suffix}", index=False, encoding=encoding)
    competition = workspace.competition
    assert len(competition.original_y) == 60
    assert set(competition.table.shade) == {"rosé"}
    assert competition.folds.tolist() == (train.index % 3).tolist()
    assert [result.record.name for result in workspace.add("sets")] == ["team"]
    workspace.train("logistic")
    assert workspace.predict(f"new.{suffix}", "logistic").id.tolist() == test.id[:3].tolist()


def test_export_under_an_encoding_can_be_added_again():
    tables = [table.assign(id="é" + table.id.astype(str)) for table in make_tables()]
    workspace = create_workspace(tables, "auc", settings='encoding = "cp1252"\n')
    for path in Path("ws/data").iterdir():
        path.write_text(path.read_text(), "cp1252")
    score = workspace.train("logistic").score
    workspace.export("exported", format="csv")
    assert workspace.add("exported")[0].record.score == pytest.approx(score)


def test_data_directory_with_a_compressed_copy_uses_the_extracted_table():
    workspace = make_workspace()
    Path("ws/data/train.csv.gz").write_bytes(gzip.compress(b"id,y\n1,0\n"))
    assert workspace.competition.settings.train == "train.csv"


@pytest.mark.parametrize("suffix", ["zip", "csv.gz", "csv.bz2"])
def test_original_that_is_a_corrupt_archive_is_refused(suffix):
    workspace = create_workspace(make_tables(), "auc", settings=f'original = "extra.{suffix}"\n')
    Path(f"ws/data/extra.{suffix}").write_text("id,y\n1,0\n")
    with pytest.raises(OofkitError, match=rf"extra\.{suffix}.* again"):
        _ = workspace.competition


def test_original_that_holds_two_tables_names_them():
    workspace = create_workspace(make_tables(), "auc", settings='original = "extra.zip"\n')
    with zipfile.ZipFile("ws/data/extra.zip", "w") as archive:
        for name in ("a.csv", "b.csv"):
            archive.writestr(name, "id,y\n1,0\n")
    with pytest.raises(OofkitError, match=r"got a\.csv, b\.csv"):
        _ = workspace.competition


def test_download_with_oversized_table_is_refused_before_any_copy(cli, monkeypatch):
    source = write_tables(Path("files"), *make_tables())
    monkeypatch.setattr("oofkit.competition.readers.archives.MAX_FILE_BYTES", 5000)
    cli("download", source, "--dir", "ws", "--metric", "auc", expected_error="the limit is 5,000")
    assert not Path("ws").exists()


def make_marked_tables():
    """Return tables whose target is 10 where `rooms` is None, and -10 where it is empty."""
    tables = make_tables("regression")
    for table in tables[:2]:
        table["rooms"] = np.resize(["1", "2", "None", ""], len(table))
    tables[0]["y"] = np.resize([1, 2, 10, -10], len(tables[0]))
    return tables


def test_predict_with_none_and_empty_cells_tells_them_apart():
    workspace = create_workspace(make_marked_tables(), "rmse")
    workspace.train("lightgbm")
    predictions = workspace.predict("ws/data/test.csv", "lightgbm").y[:4].astype(float)
    assert predictions.tolist() == pytest.approx([1, 2, 10, -10], abs=0.3)


def test_drop_of_a_column_with_markers_drops_them_too():
    workspace = create_workspace(make_marked_tables(), "rmse", settings='drop = ["rooms"]\n')
    assert list(workspace.competition.table) == ["id", "a", "b", "colour"]
