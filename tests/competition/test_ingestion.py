"""Bundle layouts, and what ingestion must never write or lose."""

import gzip
import io
import json
import shutil
import zipfile
from pathlib import Path

import py7zr
import pytest

from oofkit import OofkitError
from oofkit.competition.ingestion import Source, ingest_files
from oofkit.paths import WorkspacePaths

TRAIN = b"id,y\n1,0\n"
TEST = b"id\n2\n"
EXPECTED = {"train.csv": TRAIN, "test.csv": TEST}


def make_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def make_7z(members):
    buffer = io.BytesIO()
    with py7zr.SevenZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(content, name)
    return buffer.getvalue()


def write_directory(members):
    for name, content in members.items():
        Path("source", name).parent.mkdir(parents=True, exist_ok=True)
        Path("source", name).write_bytes(content)
    return Path("source")


def write_zip(members):
    Path("source.zip").write_bytes(make_zip(members))
    return Path("source.zip")


def ingest_source(source, **options):
    """Return the content of each file in the workspace's data directory."""
    ingest_files(source.resolve(), WorkspacePaths(Path("ws").resolve()), **options)
    return {path.name: path.read_bytes() for path in Path("ws/data").iterdir() if path.is_file()}


@pytest.mark.parametrize("write_source", [write_directory, write_zip])
@pytest.mark.parametrize(
    "members",
    [
        EXPECTED | {"train.csv.gz": gzip.compress(TRAIN), "train.csv.zip": make_zip(EXPECTED)},
        EXPECTED | {f"series.parquet/id={key}/part-0.parquet": b"%d" % key for key in range(3)},
        EXPECTED | {f"train_signals/{key}.csv": b"%d" % key for key in range(101)},
        EXPECTED | {"recipe.py": b"raise SystemExit", "._train.csv": b"", "image.png": b""},
        {"train.csv.7z": make_7z({"train.csv": TRAIN}), "test.7z": make_7z({"test.csv": TEST})},
        {"train/train.csv": TRAIN, "test/test.csv": TEST},
    ],
    ids=["identical copies", "partitions", "per-row files", "other files", "7z", "directories"],
)
def test_ingest_with_bundle_layout_keeps_each_table_once(write_source, members):
    assert ingest_source(write_source(members)) == EXPECTED
    assert not list(Path("ws").rglob("*.py"))


def test_ingest_with_partitions_names_the_skipped_directory(caplog):
    ingest_source(write_zip(EXPECTED | {"series/id=7/part-0.parquet": b""}))
    assert "Skipped series/:" in caplog.text


@pytest.mark.parametrize("suffix", [".7z", ".tar.gz"])
def test_ingest_with_other_archive_format_extracts_it(suffix):
    Path("bundle.7z").write_bytes(make_7z(EXPECTED))
    shutil.make_archive("bundle", "gztar", write_directory(EXPECTED))
    source = Source.parse(f"bundle{suffix}")
    assert source.slug == "bundle"
    assert ingest_source(source.path) == EXPECTED


def test_ingest_with_namesakes_in_two_directories_prefixes_them():
    files = ingest_source(write_zip({"train/data.csv": TRAIN, "test/data.csv": TEST}))
    assert files == {"train_data.csv": TRAIN, "test_data.csv": TEST}


@pytest.mark.parametrize("namesake", [{"Train.csv": TEST}, {"train.csv.gz": gzip.compress(TEST)}])
def test_ingest_with_different_namesakes_fails_and_copies_nothing(namesake):
    with pytest.raises(OofkitError, match=r"(?i)two different files named train\.csv"):
        ingest_source(write_zip(EXPECTED | namesake))
    assert not list(Path("ws/data").iterdir())


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"image.png": b""}, "holds no CSV"),
        *(
            ({f"train.csv.{suffix}": b"truncated"}, "corrupt archive")
            for suffix in ("7z", "gz", "bz2", "xz", "tar")
        ),
    ],
)
def test_ingest_without_a_readable_table_fails(members, message):
    with pytest.raises(OofkitError, match=message):
        ingest_source(write_zip(members))


def test_ingest_with_oversized_member_fails():
    with zipfile.ZipFile("huge.zip", "w") as archive:
        archive.writestr("train.csv", "id")
        archive.filelist[0].file_size = 2**40
    with pytest.raises(OofkitError, match="extracts to over 32 GiB"):
        ingest_source(Path("huge.zip"))


def test_ingest_with_unsafe_member_names_writes_only_portable_names_in_data():
    names = ["/nested/train.csv", "../../test.csv", "C:side?.csv", "aux.csv"]
    ingest_source(write_zip(dict.fromkeys(names, TRAIN)))
    paths = {path.as_posix() for path in Path().rglob("*.csv")}
    assert paths == {"ws/data/train.csv", "ws/data/C_side_.csv", "ws/data/_aux.csv"}


def test_ingest_with_changed_source_keeps_the_old_table_and_user_edits():
    ingest_source(write_directory(EXPECTED))
    Path("ws/data/test.csv").write_bytes(b"edited")
    Path("source/train.csv").unlink()
    files = ingest_source(write_directory({"Train.csv": TRAIN * 2}))
    assert files == {"Train.csv": TRAIN * 2, "test.csv": b"edited"}
    assert [path.read_bytes() for path in Path("ws/data/replaced").rglob("*.csv")] == [TRAIN]


def test_ingest_with_unchanged_source_writes_nothing():
    ingest_source(write_directory(EXPECTED))
    times = {path: path.stat().st_mtime_ns for path in Path("ws").rglob("*")}
    ingest_source(Path("source"))
    assert {path: path.stat().st_mtime_ns for path in Path("ws").rglob("*")} == times


def test_ingest_with_rejected_files_leaves_the_data_unchanged():
    def reject_files(paths):
        raise OofkitError(" ".join(path.name for path in paths))

    ingest_source(write_directory(EXPECTED))
    with pytest.raises(OofkitError, match=r"^train\.csv$"):
        ingest_source(write_directory({"train.csv": TEST}), validate_files=reject_files)
    assert Path("ws/data/train.csv").read_bytes() == TRAIN


@pytest.mark.parametrize("digests", [{"../../source/train.csv": "0"}, ["train.csv"], None])
def test_ingest_with_invalid_stored_entry_ignores_it(digests):
    ingest_source(write_directory(EXPECTED))
    sources_file = WorkspacePaths(Path("ws")).sources_file
    entries = json.loads(sources_file.read_text())
    entries["train.csv"]["digests"] = digests
    sources_file.write_text(json.dumps(entries))
    Path("ws/data/train.csv").unlink()
    assert ingest_source(Path("source")) == EXPECTED
