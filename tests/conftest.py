"""Each test has a temporary working directory and home, and no route to the real Kaggle."""

import logging
import os
import subprocess
import sys
from dataclasses import dataclass

import pytest
from fake_kaggle import FakeKaggle
from hypothesis import HealthCheck, settings

from oofkit.cli import main

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def fake_kaggle(tmp_path_factory):
    server = FakeKaggle()
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.upper().startswith(("KAGGLE", "XDG_")) or name.upper().endswith("_PROXY"):
                patch.delenv(name)
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("KAGGLE_API_ENVIRONMENT", "LOCALHOST")
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("http_proxy", server.address)
        patch.setenv("https_proxy", server.address)
        # Workers and commands are other processes, which pytest's own filters do not reach.
        patch.setenv("PYTHONWARNINGS", "error::FutureWarning,error::DeprecationWarning")
        yield server
    server.shutdown()


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def dask_cluster(tmp_path):
    """A real Dask scheduler with two worker processes."""
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        local_directory=tmp_path / "dask",
    ) as cluster:
        yield cluster


@pytest.fixture
def scheduler_address(dask_cluster):
    return dask_cluster.scheduler_address


@dataclass
class CommandResult:
    exit_code: int
    stdout: str
    stderr: str

    @property
    def output(self):
        return self.stdout + self.stderr


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run a command in this process. With `expected_error`, it must fail with that text."""

    def run_command(*arguments, expected_error=None):
        logger = logging.getLogger("oofkit")
        monkeypatch.setattr(sys, "argv", ["oofkit", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        logger.handlers = []
        logger.propagate = True
        stdout, stderr = capsys.readouterr()
        code = exit_info.value.code
        if isinstance(code, str):
            result = CommandResult(1, stdout, stderr + code)
        else:
            result = CommandResult(code or 0, stdout, stderr)
        assert bool(result.exit_code) == (expected_error is not None), result.output
        assert (expected_error or "") in result.stderr
        return result

    return run_command


@pytest.fixture
def python():
    """Run a new interpreter, which must exit with `expected_exit_code` and print no traceback."""

    def run_interpreter(*arguments, expected_exit_code=0, **options):
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.run(command, capture_output=True, text=True, timeout=200, **options)
        result = CommandResult(process.returncode, process.stdout, process.stderr)
        assert result.exit_code == expected_exit_code, result.output
        assert "Traceback" not in result.stderr, result.output
        return result

    return run_interpreter
