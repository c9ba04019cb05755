"""Kills, full disks, concurrent commands and corrupt files lose no work and change no result."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from helpers import get_leaderboard_names, make_workspace

RECIPE = """
import contextlib, os, time
from sklearn.linear_model import LogisticRegression

class SlowEstimator(LogisticRegression):
    def fit(self, table, y):
        while os.path.exists("limit") and os.path.getsize("fits") >= os.path.getsize("limit"):
            time.sleep(0.05)
        with contextlib.suppress(FileNotFoundError):
            os.remove("crash-once")
            os.kill(os.getpid(), 9)
        with open("fits", "a") as log:
            log.write(".")
        return super().fit(table, y)

models = {"first": SlowEstimator(alpha=1), "second": SlowEstimator(alpha=300)}
"""
ARGUMENTS = ["run", "--dir", "ws", "--models", "first,second"]
ONE_WORKER = {"LOKY_MAX_CPU_COUNT": "1"}  # Each worker takes seconds to start.
FOLD_COUNT = 5
TOTAL_FIT_COUNT = 2 * FOLD_COUNT


def create_recipe_workspace(name):
    workspace = make_workspace(name=name)
    (workspace.path / "recipe.py").write_text(RECIPE)
    return workspace


def count_fits():
    return Path("fits").stat().st_size


def count_saved_folds():
    record_directories = [*Path("ws/predictions").glob("*/*/")]
    return sum(
        FOLD_COUNT
        if (directory / "manifest.json").exists()
        else len([*directory.glob("checkpoints/fold*")])
        for directory in record_directories
        if directory.parent.name in ("first", "second")
    )


def read_submission_bytes():
    return Path("ws/submission.csv").read_bytes()


def start_command():
    return subprocess.Popen(
        [sys.executable, "-m", "oofkit", *ARGUMENTS],
        env=os.environ | ONE_WORKER,
        text=True,
        start_new_session=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )


def wait_until(condition, timeout_seconds=100):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(scope="module")
def uninterrupted_submission(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("uninterrupted")):
        create_recipe_workspace("ws").run(models=["first", "second"])
        return read_submission_bytes()


@pytest.fixture
def expected_submission(uninterrupted_submission):
    create_recipe_workspace("ws")
    return uninterrupted_submission


@pytest.mark.parametrize(
    ("fit_count", "signal_number"), [(3, signal.SIGKILL), (10, signal.SIGKILL), (6, signal.SIGINT)]
)
def test_run_killed_resumes_from_saved_folds(expected_submission, cli, fit_count, signal_number):
    Path("fits").touch()
    Path("limit").write_text("." * fit_count)
    with start_command() as process:
        wait_until(lambda: count_saved_folds() >= fit_count)
        os.killpg(process.pid, signal_number)
        assert "Traceback" not in process.stdout.read()
    Path("limit").unlink()
    previous_fit_count = count_fits()
    cli(*ARGUMENTS)
    assert read_submission_bytes() == expected_submission
    assert count_fits() - previous_fit_count <= TOTAL_FIT_COUNT - fit_count


def test_run_concurrent_commands_fit_each_fold_once(expected_submission, cli):
    Path("fits").touch()
    Path("limit").write_text("...")
    with start_command() as process:
        wait_until(lambda: count_saved_folds() >= 3)
        # The first command stays in the middle of a model until the second one has started.
        threading.Timer(1, Path("limit").resolve().unlink).start()
        cli(*ARGUMENTS)
        output = process.stdout.read()
    assert process.returncode == 0, output
    assert count_fits() == TOTAL_FIT_COUNT
    assert read_submission_bytes() == expected_submission


def test_run_killed_worker_repeats_its_fold(expected_submission, cli):
    Path("crash-once").touch()
    assert "A worker died" in cli(*ARGUMENTS).stderr
    assert read_submission_bytes() == expected_submission


def test_run_full_disk_keeps_the_previous_submission(expected_submission, cli, python):
    cli("train", "first", "--dir", "ws")
    previous_submission = read_submission_bytes()

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    options = {"preexec_fn": limit_file_size, "env": os.environ | ONE_WORKER}
    result = python("-B", "-m", "oofkit", *ARGUMENTS, expected_exit_code=1, **options)
    assert "disk space" in result.stderr
    assert read_submission_bytes() == previous_submission
    assert not [*Path("ws").rglob("*.part")]
    cli(*ARGUMENTS)
    assert read_submission_bytes() == expected_submission


@pytest.mark.parametrize("filename", ["arrays.joblib", "manifest.json"])
def test_record_with_flipped_byte_is_reported_excluded_and_retrained(cli, filename):
    workspace = make_workspace()
    workspace.run(models=["knn", "logistic", "splines"])
    previous_submission = read_submission_bytes()
    path = next(workspace.path.rglob(f"knn/*/{filename}"))
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert f"{filename} is corrupt, so knn" in cli("blend", "--dir", "ws").stderr
    assert "knn" not in get_leaderboard_names(workspace)
    assert "knn" not in workspace.show("blend").record.members
    assert not workspace.train("knn").cached
    assert read_submission_bytes() == previous_submission


def test_submission_edited_manually_is_archived():
    workspace = make_workspace()
    workspace.train("knn")
    (workspace.path / "submission.csv").write_text("manual edit")
    workspace.pick()
    archived_paths = workspace.path.glob("submissions/*.csv")
    assert [path.read_text() for path in archived_paths] == ["manual edit"]
