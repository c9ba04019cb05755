"""A real Dask scheduler and two worker processes on loopback."""

import os
import signal
import sys
import sysconfig
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import QUICK_PARAMS, make_workspace
from sklearn.linear_model import LogisticRegression

from oofkit import Candidate, OofkitError, Workspace
from oofkit.execution import DaskBackend
from oofkit.features import Crosses

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:(distributed|tornado)")

RECIPE = """
import os
from sklearn.linear_model import LogisticRegression
import arithmetic

class Centerer:
    def fit(self, table, y):
        self.mean_ = table.a[y == 1].mean()
        return self

    def transform(self, table):
        import constants
        return table.assign(a=arithmetic.subtract(table.a, self.mean_) * constants.FACTOR)

class CrashingEstimator(LogisticRegression):
    def fit(self, table, y):
        try:
            os.remove(CRASH_MARKER)
        except FileNotFoundError:
            return super().fit(table, y)
        os.kill(os.getpid(), 9)

features = Centerer()
models = {"custom": CrashingEstimator()}
"""


@pytest.fixture
def thread_cluster(tmp_path):
    """A cluster in this process, which starts much faster than worker processes."""
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        processes=False,
        protocol="tcp://",
        host="127.0.0.1",
        dashboard_address=None,
        local_directory=tmp_path / "dask",
    ) as cluster:
        yield cluster


def test_dask_backend_killed_worker_gives_the_local_predictions(tmp_path, cli, scheduler_address):
    candidates = [Candidate("lightgbm", params=QUICK_PARAMS, features=Crosses()), "custom"]
    crash_marker = tmp_path / "crash"
    for name in ("local", "remote"):
        path = make_workspace(name=name).path
        (path / "recipe.py").write_text(f"CRASH_MARKER = {str(crash_marker)!r}\n{RECIPE}")
        (path / "arithmetic.py").write_text("def subtract(values, offset): return values - offset")
        (path / "constants.py").write_text("FACTOR = 3")
    local = Workspace("local")
    remote = Workspace("remote", cluster=scheduler_address)
    local.train_all(candidates)
    remote.train(candidates[0])
    crash_marker.touch()
    cli("train", "custom", "--dir", "remote", "--cluster", scheduler_address)
    assert not crash_marker.exists()
    for name in ("lightgbm", "custom"):
        assert (remote.predictions(name).oof == local.predictions(name).oof).all()
    assert Path("remote/submission.csv").read_bytes() == Path("local/submission.csv").read_bytes()


def test_dask_backend_worker_lost_during_a_broadcast_is_tolerated(tmp_path, dask_cluster):
    def kill_during_next_broadcast(worker_index):
        process_id = dask_cluster.workers[worker_index].pid
        os.kill(process_id, signal.SIGSTOP)
        threading.Timer(0.5, os.kill, (process_id, signal.SIGKILL)).start()

    backend = DaskBackend(dask_cluster.scheduler_address)
    kill_during_next_broadcast(0)
    backend.get_capacity()
    kill_during_next_broadcast(1)
    shared_file = backend.share(np.arange(10))
    with dask_cluster.get_client() as client:
        client.wait_for_workers(1)
        client.submit(os.getpid).result()
    assert [*tmp_path.rglob(shared_file.name)]
    backend.close()


def test_dask_backend_shared_value_stays_on_every_worker_until_closed(tmp_path, thread_cluster):
    backend = DaskBackend(thread_cluster.scheduler_address)
    shared_file = backend.share(np.arange(10))
    thread_cluster.scheduler.extensions["amm"].run_once()
    with thread_cluster.get_client() as client:
        thread_cluster.scale(3)
        client.wait_for_workers(3)
    assert len([*tmp_path.rglob(shared_file.name)]) == 3
    backend.close()
    assert not [*tmp_path.rglob(shared_file.name)]


def test_dask_backend_lost_scheduler_gives_a_short_error(tmp_path, thread_cluster):
    class BlockingEstimator(LogisticRegression):
        def fit(self, table, y):
            (tmp_path / "started").touch()
            time.sleep(1)
            return super().fit(table, y)

    def stop_scheduler():
        while not (tmp_path / "started").exists():
            time.sleep(0.1)
        thread_cluster.close()

    workspace = Workspace(make_workspace().path, cluster=thread_cluster.scheduler_address)
    thread = threading.Thread(target=stop_scheduler, daemon=True)
    thread.start()
    with pytest.raises(OofkitError, match="Lost the Dask scheduler"):
        workspace.train(BlockingEstimator())
    thread.join()


def test_dask_backend_worker_with_another_python_is_refused(dask_cluster):
    def report_other_version():
        sysconfig.get_config_vars()
        sysconfig._PY_VERSION_SHORT = "3.99"

    with dask_cluster.get_client() as client:
        client.run(report_other_version, workers=[dask_cluster.workers[0].worker_address])
    with pytest.raises(OofkitError, match=r"runs Python 3\.99; expected"):
        DaskBackend(dask_cluster.scheduler_address).get_capacity()


def test_dask_backend_missing_extra_names_the_install_command(cli, monkeypatch):
    make_workspace()
    monkeypatch.setitem(sys.modules, "distributed", None)
    arguments = ("train", "knn", "--dir", "ws", "--cluster", "127.0.0.1:1")
    cli(*arguments, expected_error='pip install ".[cluster]"')
