"""`track_file_reads` observes reads through Python and through native libraries."""

import functools
import os
import shutil
import sqlite3
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset
import pyarrow.parquet
import pytest
import python_calamine
import xgboost

from oofkit.paths import WorkspacePaths
from oofkit.store import Fingerprint, list_changed_files, track_file_reads
from oofkit.store.file_tracking import select_input_files


def write_file(path, value):
    path.parent.mkdir(exist_ok=True)
    frame = pd.DataFrame({"a": np.arange(50.0) * value})
    match path.suffix:
        case ".csv" | ".parquet" | ".xlsx" | ".feather":
            getattr(frame, f"to_{path.suffix[1:].replace('xlsx', 'excel')}")(path)
        case ".npy":
            np.save(path, frame.a)
        case ".db":
            with closing(sqlite3.connect(path)) as connection:
                frame.to_sql("t", connection, if_exists="replace")
        case ".txt":
            dataset = lightgbm.Dataset(frame, frame.a)
            lightgbm.train({"verbosity": -1, "num_threads": 1}, dataset, 1).save_model(path)
        case ".json":
            xgboost.train({"nthread": 1}, xgboost.DMatrix(frame, frame.a), 1).save_model(path)


def read_in_thread(path):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(pd.read_csv, path).result()


def track_reads(function, *arguments):
    with track_file_reads() as checksums:
        function(*arguments)
    return select_input_files(checksums, WorkspacePaths(Path.cwd()))


READERS = {
    "f-string.csv": lambda path: pd.read_csv(f"{path.parent}/{path.stem}.csv"),
    "thread.csv": read_in_thread,
    "memory-map.npy": lambda path: np.load(path, mmap_mode="r"),
    "arrow.csv": lambda path: pyarrow.csv.read_csv(str(path)),
    "arrow.parquet": lambda path: pyarrow.parquet.read_table(source=path),
    "arrow-file.parquet": lambda path: pyarrow.parquet.ParquetFile(path).read(),
    "arrow-map.feather": lambda path: pa.ipc.open_file(pa.memory_map(str(path))).read_all(),
    "arrow-dataset.parquet": lambda path: pyarrow.dataset.dataset(path.parent).to_table(),
    "directory.parquet": lambda path: pd.read_parquet(path.parent),
    "calamine.xlsx": lambda path: python_calamine.load_workbook(path),
    "sqlite.db": lambda path: sqlite3.connect(path).close(),
    "lightgbm.txt": lambda path: lightgbm.Booster(model_file=path),
    "xgboost.json": lambda path: xgboost.Booster().load_model(path),
}


@pytest.mark.parametrize("filename", READERS)
def test_track_file_reads_any_reader_detects_an_edit(filename):
    path = Path("extra", filename)
    write_file(path, 1)
    track_reads(READERS[filename], path)  # The hooks must also see a repeated call.
    input_files = track_reads(READERS[filename], path)
    assert not list_changed_files(input_files, Path.cwd())
    write_file(path, 2)
    assert list_changed_files(input_files, Path.cwd()) == [path.as_posix()]


@pytest.mark.parametrize(
    "function",
    [
        lambda: list(Path("extra").glob("*.parquet")),
        lambda: list(Path("extra").iterdir()),
        lambda: os.listdir("extra"),  # noqa: PTH208
        lambda: Path("extra/new.parquet").exists(),
        lambda: pd.read_parquet("extra"),
    ],
)
def test_track_file_reads_listing_detects_a_new_file(function):
    write_file(Path("extra/old.parquet"), 1)
    input_files = track_reads(function)
    assert not list_changed_files(input_files, Path.cwd())
    write_file(Path("extra/new.parquet"), 1)
    assert list_changed_files(input_files, Path.cwd())


def test_track_file_reads_outputs_and_library_files_are_omitted():
    def write_outputs():
        Path("count.txt").write_text(Path("count.txt").read_text() + "1")
        pd.DataFrame({"a": [1]}).to_parquet("log.parquet")
        pyarrow.parquet.write_table(pa.table({"a": [2]}), "log.parquet")
        if not Path("cache.parquet").exists():
            pyarrow.parquet.write_table(pa.table({"a": [2]}), "cache.parquet")
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).read_bytes()
        Path(pd.__file__).read_bytes()
        list(Path().glob("*.csv"))

    Path("count.txt").touch()
    input_files = track_reads(write_outputs)
    Path("submission.csv").touch()
    assert list(input_files) == ["*.csv"]
    assert not list_changed_files(input_files, Path.cwd())


def test_track_file_reads_memoized_reader_is_seen_each_time():
    write_file(Path("extra.csv"), 1)
    read_extra = functools.cache(lambda: pd.read_csv("extra.csv"))
    read_extra()
    Fingerprint(Path.cwd()).add("features", read_extra)
    assert list(track_reads(read_extra)) == ["extra.csv"]


def test_list_changed_files_project_moved_with_its_workspace_is_unchanged():
    write_file(Path("project/extra.csv"), 1)
    with track_file_reads() as input_files:
        pd.read_csv("project/extra.csv")
    shutil.move("project", "moved")
    assert not list_changed_files(input_files, Path("moved/ws").resolve())
    write_file(Path("moved/extra.csv"), 2)
    assert list_changed_files(input_files, Path("moved/ws").resolve())
