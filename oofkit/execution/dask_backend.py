"""Run tasks on a Dask cluster. Workers need the same oofkit, and no shared disk."""

import io
import math
import shutil
import sysconfig
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, override

from oofkit.errors import OofkitError
from oofkit.execution.resources import Resources, get_gpu_key
from oofkit.execution.task import (
    Allocation,
    Backend,
    SharedFile,
    Task,
    WorkerLostError,
    execute_task,
)
from oofkit.hashing import digest_source

CONNECT_TIMEOUT_SECONDS = 20  # Allows for a worker that is still importing its libraries.
CAPACITY_REFRESH_SECONDS = 2  # Each refresh is a request, and workers seldom join or leave.
UNLIMITED_BYTES = 2**60
WORKER_PACKAGES = (
    "tasks",
    "metrics",
    "evaluation",
    "features",
    "models",
    "forecasting",
    "execution",
    "training",
)


class DaskBackend(Backend):
    """Runs tasks on the workers of the Dask scheduler at `address`."""

    def __init__(self, address: str) -> None:
        super().__init__()
        self._address = address
        self._run_id = uuid.uuid4().hex
        self._client: Any = None
        self._client_mutex = threading.Lock()
        self._plugin_names: list[str] = []
        self._submissions: dict[Future[Any], tuple[Any, Task[Any]]] = {}
        self._workers_by_gpu: list[list[str]] = []
        self._capacity = Resources()
        self._capacity_time = -math.inf

    @override
    def get_capacity(self) -> Resources:
        if time.monotonic() - self._capacity_time > CAPACITY_REFRESH_SECONDS:
            with self._use_client() as client:
                workers = client.scheduler_info(n_workers=-1)["workers"].values()
            self._capacity = Resources(
                cores=max(sum(worker["nthreads"] for worker in workers), 1),
                memory_bytes=sum(worker["memory_limit"] or UNLIMITED_BYTES for worker in workers),
                gpus=len(self._workers_by_gpu),
            )
            self._capacity_time = time.monotonic()
        return self._capacity

    @override
    def get_max_task_cores(self) -> int:
        return 1

    @override
    def share(self, value: object) -> SharedFile:
        import joblib

        # Dask's memory manager drops the replicas of scattered data. A worker plugin stays
        # installed, and also reaches the workers that join or restart later.
        shared_file = SharedFile(uuid.uuid4().hex)
        content = io.BytesIO()
        joblib.dump(value, content)
        with self._use_client() as client:
            plugin = _create_file_plugin((self._run_id, shared_file.name), content.getvalue())
            self._plugin_names.append(shared_file.name)
            try:
                client.register_plugin(plugin, name=shared_file.name)
            except OSError:  # A worker was lost during the transfer, or else this fails again.
                client.register_plugin(plugin, name=shared_file.name)
        return shared_file

    @override
    def submit(self, task: Task[Any]) -> Future[Any]:
        gpu_index = task.allocation.gpu_index
        with self._use_client() as client:
            remote_future = client.submit(
                _execute_task,
                self._run_id,
                task.function,
                task.allocation,
                *task.resolve_arguments(),
                pure=False,
                workers=None if gpu_index is None else self._workers_by_gpu[gpu_index],
                allow_other_workers=gpu_index is not None,
            )
        future: Future[Any] = Future()
        remote_future.add_done_callback(lambda _: future.set_result(None))
        self._submissions[future] = (remote_future, task)
        return future

    @override
    def get_result(self, future: Future[Any]) -> Any:
        from distributed import KilledWorker

        remote_future, task = self._submissions.pop(future)
        with self._use_client():
            if remote_future.cancelled() or isinstance(remote_future.exception(), KilledWorker):
                raise WorkerLostError
        if task.is_shared and remote_future.status != "error":
            return remote_future
        return remote_future.result()

    @override
    def cancel(self, future: Future[Any]) -> None:
        remote_future, _ = self._submissions.pop(future)
        with suppress(OofkitError), self._use_client():
            remote_future.cancel()

    @override
    def close(self) -> None:
        if self._client is None:
            return
        with suppress(OofkitError), self._use_client() as client:
            for name in self._plugin_names:
                with suppress(KeyError, ValueError):
                    client.unregister_worker_plugin(name)
            client.run(_remove_scratch_directory, self._run_id, on_error="ignore")
        self._client.close()

    @contextmanager
    def _use_client(self) -> Iterator[Any]:
        with self._client_mutex:
            if self._client is None:
                self._client = self._connect_client()
        with suppress(OSError):
            if self._client.status == "running":
                yield self._client
                return
        raise OofkitError(
            f"Lost the Dask scheduler at {self._address}. Completed folds are saved; "
            "restart it and repeat the command."
        )

    def _connect_client(self) -> Any:
        try:
            from distributed import Client
        except ImportError:
            raise OofkitError(
                '--cluster needs an extra: run `pip install ".[cluster]"` in a clone of oofkit.'
            ) from None
        try:
            client = Client(self._address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
            client.wait_for_workers(1, timeout=CONNECT_TIMEOUT_SECONDS)
        except OSError, ValueError:
            raise OofkitError(
                f"Found no Dask scheduler with a worker at {self._address}. Start "
                "`dask scheduler`, and `dask worker ADDRESS` on each machine."
            ) from None
        if problem := _find_incompatible_worker(client):
            client.close()
            raise OofkitError(problem)
        workers_by_gpu: dict[str, list[str]] = {}
        for address, gpu_key in client.run(get_gpu_key, on_error="ignore").items():
            workers_by_gpu.setdefault(gpu_key, []).append(address)
        # One worker for each GPU, since every process that uses a GPU retains some of its memory.
        self._workers_by_gpu = [addresses[:1] for addresses in workers_by_gpu.values()]
        return client


def _find_incompatible_worker(client: Any) -> str:
    """Return why a worker cannot run tasks, or "". An `OSError` is a worker that was lost."""
    # Tasks carry bytecode, which aborts an interpreter of another minor version.
    expected_version = sysconfig.get_python_version()
    for address, version in client.run(sysconfig.get_python_version, on_error="return").items():
        if not isinstance(version, OSError) and version != expected_version:
            return (
                f"The Dask worker at {address} runs Python {version}; expected "
                f"{expected_version}, as here. Start it with that version."
            )
    for address, digest in client.run(digest_source, *WORKER_PACKAGES, on_error="return").items():
        if not isinstance(digest, OSError) and digest != digest_source(*WORKER_PACKAGES):
            return f"The Dask worker at {address} lacks this version of oofkit. Install it there."
    return ""


def _create_file_plugin(path_parts: tuple[str, ...], content: bytes) -> Any:
    from distributed import WorkerPlugin

    class FilePlugin(WorkerPlugin):
        def __init__(self, path_parts: tuple[str, ...], content: bytes) -> None:
            self.path_parts = path_parts
            self.content = content

        def setup(self, worker: Any) -> None:
            path = Path(worker.local_directory, *self.path_parts)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(self.content)
            self.content = b""

    return FilePlugin(path_parts, content)


def _execute_task(
    run_id: str, function: Callable[..., Any], allocation: Allocation, *arguments: Any
) -> Any:
    from distributed import get_worker

    scratch_directory = Path(get_worker().local_directory, run_id)
    return execute_task(function, allocation, arguments, scratch_directory)


def _remove_scratch_directory(run_id: str, dask_worker: Any) -> None:
    shutil.rmtree(Path(dask_worker.local_directory, run_id), ignore_errors=True)
