"""Downloads, retries and error messages, with the real SDK against the fake."""

import gzip
from pathlib import Path

import pytest
from fake_kaggle import KEY, Response, make_error_response
from kaggle_helpers import make_archive, make_competition_files


def test_download_with_wrong_slug_gives_next_step(kaggle, cli):
    cli(
        "download", "dmeo", expected_error="accept the rules at https://www.kaggle.com/c/dmeo/rules"
    )
    assert not Path("dmeo").exists()


@pytest.mark.parametrize(
    ("response", "message", "attempt_count"),
    [
        (make_error_response(403, "You must accept the rules"), "You must accept the rules", 1),
        (make_error_response(404, "Not found"), "Check the slug", 1),
        (make_error_response(429, "Slow down", Retry_After=2400), "Try again in 40 min", 1),
        (make_error_response(429, "Slow down"), "Slow down", 4),
        (make_error_response(503, "Maintenance"), "Maintenance", 4),
        (make_error_response(400, f"Bad key {KEY}"), "Bad key [hidden]", 1),
        (Response(body={"code": 403, "message": "An older shape"}), "An older shape", 1),
        (Response(body=b"<html>Sign in to this network</html>"), "unreadable", 4),
        (Response(fault="drop"), "connection", 4),
        (Response(fault="hang"), "timed out", 4),
    ],
)
def test_download_failure_gives_reason(kaggle, cli, monkeypatch, response, message, attempt_count):
    monkeypatch.setenv("OOFKIT_KAGGLE_TIMEOUT", "0.2" if response.fault == "hang" else "60")
    kaggle.overrides["DownloadDataFiles"] = [response] * 9
    cli("download", "demo", expected_error=message)
    assert kaggle.calls.count("DownloadDataFiles") == attempt_count
    assert not Path("demo").exists()


def test_download_with_retry_after_header_waits_that_long(kaggle, cli):
    kaggle.overrides["DownloadDataFiles"] = [make_error_response(429, "Slow down", Retry_After=7)]
    cli("download", "demo")
    assert kaggle.delays == [7]


@pytest.mark.parametrize(
    ("fault", "headers"),
    [("truncate", {}), ("truncate", {"Content-Length": None}), ("", {"x-goog-hash": "md5=AAAA"})],
)
def test_download_of_corrupt_archive_is_rejected(kaggle, cli, fault, headers):
    kaggle.overrides["archive.zip"] = [Response(200, kaggle.archives["demo"], headers, fault)] * 5
    cli("download", "demo", expected_error="truncated")
    assert not Path("demo").exists()
    cli("download", "demo")
    assert Path("demo/data/train.csv").read_text() == make_competition_files()["train.csv"]


def test_download_with_duplicates_and_partitions_extracts_tables(kaggle, cli):
    files = make_competition_files()
    files["train.csv.gz"] = gzip.compress(files["train.csv"].encode())
    files |= {f"series.parquet/id={index}/part-0.parquet": f"{index}" for index in range(3)}
    kaggle.archives["demo"] = make_archive(files)
    assert "300 train" in cli("download", "demo").output


@pytest.mark.parametrize("is_nested", [True, False])
def test_download_of_unsupported_archive_keeps_it(kaggle, cli, is_nested):
    content = b"7z\xbc\xaf\x27\x1c"
    kaggle.archives["demo"] = make_archive({"train.csv.7z": content}) if is_nested else content
    kaggle.archive_name = "archive.zip" if is_nested else "archive.7z"
    saved_path = Path(kaggle.archive_name).with_stem("demo").resolve()
    cli("download", "demo", expected_error=f"is kept as {saved_path}")
    assert saved_path.read_bytes() == kaggle.archives["demo"]
    assert not Path("demo").exists()


def test_download_failure_does_not_overwrite_existing_archive(kaggle, cli):
    Path("demo.zip").write_text("the user's file")
    kaggle.archives["demo"] = make_archive({"train.csv.7z": b"7z"})
    cli("download", "demo", expected_error="is kept as")
    assert Path("demo.zip").read_text() == "the user's file"
    assert [path.read_bytes() for path in Path().glob("demo-*.zip")] == [kaggle.archives["demo"]]


@pytest.mark.parametrize(
    ("flag", "message"),
    [("isKernelsSubmissionsOnly", "notebooks only"), ("submissionsDisabled", "has disabled")],
)
def test_download_of_restricted_competition_warns(kaggle, cli, flag, message):
    assert message not in cli("download", "demo", "--dir", "unrestricted").stderr
    kaggle.competition[flag] = True
    assert message in cli("download", "demo", "--metric", "auc").stderr
