"""The time-limited search, with real workers."""

import signal
import subprocess
import sys

import pytest
from helpers import make_tables, make_workspace, read_submission

from oofkit import OofkitError
from oofkit.models import MODELS
from oofkit.search import parse_duration


def test_search_interrupted_writes_the_best_submission_so_far():
    workspace = make_workspace()
    command = [sys.executable, "-m", "oofkit", "run", "--dir", "ws"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        log = ""
        while "lightgbm" not in log:
            assert process.poll() is None
            log += process.stderr.readline()
        process.send_signal(signal.SIGINT)
        stdout, stderr = process.communicate()
    assert "Searching for 1 min" in log
    assert process.returncode == 130
    assert "best so far" in stdout
    assert "Traceback" not in stderr
    assert read_submission(workspace).y.astype(float).corr(make_tables()[1].a) > 0.6


def test_search_without_catboost_reports_it_once(cli, monkeypatch):
    make_workspace()
    monkeypatch.setattr(MODELS["catboost"], "library", "not-installed")
    assert cli("run", "--dir", "ws", "--time", "0.01s").stderr.count("omits catboost") == 1


@pytest.mark.parametrize(
    ("value", "seconds"), [("90s", 90), ("1h30m", 5400), ("2 min", 120), (7.5, 7.5)]
)
def test_parse_duration_valid_value_returns_seconds(value, seconds):
    assert parse_duration(value) == seconds


@pytest.mark.parametrize("value", ["", "0", "-5", "ten", "3d"])
def test_parse_duration_invalid_value_is_refused(value):
    with pytest.raises(OofkitError, match="time must be"):
        parse_duration(value)
