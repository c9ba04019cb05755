"""Credential lookup, fallback and secrecy, with the real SDK against the fake."""

import json
import os
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from fake_kaggle import KEY, REFRESH_TOKEN, TOKEN, USER, make_error_response

from oofkit.kaggle import KaggleClient


def write_home_file(name, content):
    path = Path.home() / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def write_login(expired_minutes, refresh_token=REFRESH_TOKEN):
    expiration = datetime.now(UTC) - timedelta(minutes=expired_minutes)
    login = {
        "refresh_token": refresh_token,
        "access_token": "made-up-and-expired",
        "access_token_expiration": expiration.isoformat(),
        "username": USER,
    }
    return write_home_file(".kaggle/credentials.json", login)


@pytest.fixture
def no_key(kaggle, monkeypatch):
    monkeypatch.delenv("KAGGLE_USERNAME")
    monkeypatch.delenv("KAGGLE_KEY")


def test_run_with_submit_in_verbose_environment_leaks_no_credential(kaggle, python):
    # The download's first request is refused with the token, so the key is used too.
    kaggle.overrides["DownloadDataFiles"] = [make_error_response(401, "Unauthenticated")]
    environment = os.environ | {"KAGGLE_API_TOKEN": TOKEN, "VERBOSE": "1"}
    command = "-m oofkit run https://www.kaggle.com/competitions/demo/data --models knn --submit"
    result = python(*command.split(), env=environment)
    assert "Public score: 0.701" in result.stdout
    assert "so it is auc" in result.stderr
    assert kaggle.uploads == [Path("demo/submission.csv").read_bytes()]
    assert len(kaggle.submissions) == 1
    contents = [path.read_bytes() for path in Path().rglob("*") if path.is_file()]
    for secret in (KEY, TOKEN, "Authorization"):
        assert secret.encode() not in b"".join([result.output.encode(), *contents])


def test_run_with_submit_without_credentials_writes_submission(kaggle, no_key, cli):
    cli("run", "titanic", "--models", "knn", "--submit", expected_error="kaggle auth login")
    assert Path("titanic/submission.csv").exists()
    assert not kaggle.calls


def test_client_without_credentials_leaves_stdin_open(no_key, python):
    script = (
        "import oofkit\ntry: oofkit.Workspace.create('demo')\n"
        "except oofkit.OofkitError: print(input())"
    )
    assert python("-c", script, input="still open\n").stdout == "still open\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (".kaggle/access_token", f"{TOKEN}\n"),
        (".kaggle/kaggle.json", {"username": USER, "key": KEY}),
        ("custom/kaggle.json", {"username": USER, "key": KEY}),
    ],
)
def test_client_with_credential_file_authenticates(no_key, monkeypatch, name, content):
    path = write_home_file(name, content)
    if name.startswith("custom"):
        monkeypatch.setenv("KAGGLE_CONFIG_DIR", str(path.parent))
    assert KaggleClient("demo").fetch_competition().evaluation_metric == "Roc Auc Score"


def test_download_with_expired_token_falls_back_to_key(kaggle, cli, monkeypatch):
    monkeypatch.setenv("KAGGLE_API_TOKEN", "made-up-and-expired")
    result = cli("download", "demo")
    assert "300 train" in result.output
    assert "from KAGGLE_API_TOKEN. Trying KAGGLE_KEY" in result.stderr


def test_download_with_overlong_token_does_not_quote_it(no_key, cli, monkeypatch):
    monkeypatch.setenv("KAGGLE_API_TOKEN", "x" * 400)
    assert "xxx" not in cli("download", "demo", expected_error="credentials").output


def test_download_with_wrong_key_names_its_source(kaggle, cli, monkeypatch):
    monkeypatch.setenv("KAGGLE_KEY", "made-up-and-wrong")
    cli("download", "demo", expected_error="refused your credentials from KAGGLE_KEY")
    assert not Path("demo").exists()


@pytest.mark.parametrize("expired_minutes", [-60, 10, 60])
def test_client_with_expired_login_refreshes_once(kaggle, no_key, expired_minutes):
    write_login(expired_minutes)
    for _ in range(2):
        KaggleClient("demo").fetch_competition()
    assert kaggle.calls.count("GenerateAccessToken") == 1


def test_download_with_revoked_key_file_uses_login(no_key, cli):
    key_path = write_home_file(".kaggle/kaggle.json", {"username": USER, "key": "made-up-revoked"})
    write_login(expired_minutes=10)
    assert f"{key_path}. Trying ~/.kaggle/credentials.json" in cli("download", "demo").stderr


def test_download_with_revoked_login_names_it_and_keeps_the_file(no_key, cli):
    login_path = write_login(expired_minutes=60, refresh_token="made-up-revoked")
    cli("download", "demo", expected_error="credentials.json. Run `kaggle auth login --force`")
    assert login_path.exists()


def test_download_with_unreachable_refresh_does_not_blame_credentials(kaggle, no_key, cli):
    write_login(expired_minutes=10)
    kaggle.overrides["GenerateAccessToken"] = [make_error_response(503, "Maintenance")] * 4
    result = cli("download", "demo", expected_error="Could not sign in")
    assert "refused" not in result.stderr
