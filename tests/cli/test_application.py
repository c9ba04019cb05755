"""What every command guarantees: a fast start, short errors, and no side effects on its input."""

import importlib.metadata
import json
import signal
import subprocess
import sys

import pytest
from helpers import make_tables, make_workspace, write_tables

from oofkit.formatting import format_command
from oofkit.models import MODELS

HEAVY_LIBRARIES = {"pandas", "sklearn", "xgboost", "lightgbm", "kaggle"}


@pytest.mark.parametrize(
    "arguments", [["--help"], ["board", "--dir", "ws"], ["models"], ["recipe", "--dir", "ws"]]
)
def test_startup_light_command_imports_no_heavy_library(python, arguments):
    make_workspace().train("knn")
    import_log = python("-X", "importtime", "-m", "oofkit", *arguments).stderr
    imported = {line.rpartition("|")[2].strip() for line in import_log.splitlines()}
    assert "typer" in imported
    assert not imported & HEAVY_LIBRARIES


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run --dir ws --models knn,lightgmb", "Did you mean 'lightgbm'?"),
        ("run --dir ws --metric rsme", "Unknown metric"),
        ("run --dir ws --time soon", "90s, 10m or 2h"),
        ("run --dir ws --time 9s --models knn", "only one of"),
        ("run --dir ws --plan none", "blend-climb"),
        ("run --dir ws --device cuda", "No NVIDIA GPU"),
        ("run no/such/directory", "is not a directory"),
        ("run titanic --dir ws", "Choose another --dir"),
        ("board", "--dir ws"),
        ("climb --dir ws", "oofkit train"),
        ("submit --dir ws", "oofkit run"),
        ("report --dir ws", "oofkit run"),
        ("add absent.npy --dir ws", "does not exist"),
        ("train knn --dir ws --name ../up", "'../up'"),
        ("train knn --dir ws --name linear", "reserved for an ensemble"),
        ("train knn --dir ws -p k", "NAME=VALUE"),
        ("blend knn=much --dir ws", "as a number"),
    ],
)
def test_command_invalid_input_names_cause_and_next_step(cli, monkeypatch, command, message):
    workspace = make_workspace()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    cli(*command.split(), expected_error=message)
    assert not workspace.board()


@pytest.mark.parametrize("metric", ["auc", "logloss"])
def test_board_any_metric_direction_lists_best_first(cli, metric):
    make_workspace(metric=metric).train_all(["knn", "logistic"])
    for command in ("blend knn=1 logistic=3", "climb --negative --space logit", "stack --features"):
        cli(*command.split(), "--dir", "ws")
    rows = json.loads(cli("board", "--json", "--dir", "ws").stdout)
    scores = [row["score"] for row in rows]
    row_by_name = {row["name"]: row for row in rows}
    assert scores == sorted(scores, reverse=metric == "auc")
    assert min(scores) > 0
    assert row_by_name["blend"]["weights"] == {"knn": 0.25, "logistic": 0.75}
    assert row_by_name["knn"]["kind"] == "model"
    assert row_by_name["stack"]["kind"] == "ensemble"


def test_models_command_lists_every_registered_model(cli):
    descriptions = dict(line.split(maxsplit=1) for line in cli("models").stdout.splitlines())
    assert list(descriptions) == sorted(MODELS)
    for name, model in MODELS.items():
        summary, _, reason = descriptions[name].partition(" Unavailable: ")
        assert summary == model.__doc__.partition("\n")[0]
        assert reason.removesuffix(".") == model.get_unavailable_reason()


def test_param_value_with_equals_sign_splits_at_the_first(cli):
    pytest.importorskip("catboost")
    workspace = make_workspace("regression")
    arguments = ["-p", "loss_function=Quantile:alpha=0.5", "-p", "rounds=5"]
    cli("train", "catboost", "--dir", "ws", *arguments)
    assert "Quantile:alpha=0.5" in workspace.show("catboost").record.params["loss_function"]


def test_run_read_only_source_writes_nothing_there_and_uses_no_network(cli, fake_kaggle, tmp_path):
    source = write_tables(tmp_path / "input", *make_tables())
    paths = [source, *source.iterdir()]
    for path in paths:
        path.chmod(path.stat().st_mode & ~0o222)
    # Root can write regardless of the mode, so the change times are compared too.
    change_times = [path.stat().st_ctime_ns for path in paths]
    call_count = len(fake_kaggle.calls)
    cli("run", source, "--dir", "ws", "--metric", "auc", "--models", "knn,logistic")
    cli("report", "--dir", "ws")
    assert [path.stat().st_ctime_ns for path in paths] == change_times
    assert len(fake_kaggle.calls) == call_count


def test_progress_script_that_imports_ipykernel_prints_nothing(python):
    make_workspace()
    script = "import ipykernel, IPython.display, oofkit; oofkit.Workspace('ws').train('knn')"
    assert python("-c", script).stdout == ""


@pytest.mark.parametrize("module", ["click", "numpy", "pandas"])
def test_interrupt_during_imports_exits_without_traceback(module):
    command = [sys.executable, "-X", "importtime", "-m", "oofkit", "run", "titanic"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while module not in process.stderr.readline():
            assert process.poll() is None
        process.send_signal(signal.SIGINT)
        stderr = process.stderr.read()
    assert process.returncode == 130
    assert "Traceback" not in stderr


@pytest.mark.parametrize(
    ("platform", "argument", "expected"),
    [
        ("linux", "my data", "oofkit 'my data'"),
        ("win32", r"C:\my data", r'oofkit "C:\my data"'),
        ("win32", r"C:\data", r"oofkit C:\data"),
        ("win32", "a&b", 'oofkit "a&b"'),
    ],
)
def test_format_command_each_platform_uses_its_quotes(monkeypatch, platform, argument, expected):
    monkeypatch.setattr(sys, "platform", platform)
    assert format_command("oofkit", argument) == expected


def test_version_option_prints_the_installed_version(cli):
    assert cli("--version").stdout == f"oofkit {importlib.metadata.version('oofkit')}\n"
