"""Run tasks in processes on this machine, which share values through memory-mapped files."""

import atexit
import contextlib
import importlib
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, override

from filelock import FileLock, Timeout

from oofkit.execution import resources
from oofkit.execution.resources import Resources
from oofkit.execution.task import (
    Allocation,
    Backend,
    SharedFile,
    Task,
    WorkerLostError,
    execute_task,
)

PARENT_POLL_SECONDS = 0.3  # How long the worker of a killed command may keep its core.
PRELOADED_MODULES = ("pandas", "lightgbm")
PRELOAD_BYTES_PER_WORKER = 2**30  # Idle workers must leave memory for reading the tables.
WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    # loky would classify the import of a booster as a leak, and restart the worker with a warning.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e15",
}

USABLE_MEMORY_FRACTION = 0.85  # The tasks' requirements are estimates, and this process grows too.
LOCK_FILENAME = "lock"


@dataclass(frozen=True)
class WorkerKind:
    """The tasks that may share a process.

    PyTorch and LightGBM load conflicting OpenMP runtimes on macOS, so they use different pools.
    Each GPU has its own process, since every process that uses a GPU retains some of its memory.
    """

    pool: str = ""
    gpu_id: str | None = None


@dataclass(frozen=True)
class Worker:
    """An executor with one process, so that a crash or a cancellation affects one task."""

    kind: WorkerKind
    executor: Any

    def terminate(self) -> None:
        """Kill the process."""
        self.executor.shutdown(kill_workers=True)


class WorkerPool:
    """The idle workers. `submit` takes or starts one, and `release` returns it."""

    def __init__(self) -> None:
        self._idle_workers: defaultdict[WorkerKind, list[Worker]] = defaultdict(list)

    def submit(
        self, kind: WorkerKind, function: Callable[..., Any], *arguments: Any
    ) -> tuple[Worker, Future[Any]]:
        """Call `function` on a worker of `kind`, which stays reserved until it is released."""
        from loky import BrokenProcessPool

        idle_workers = self._idle_workers[kind]
        while idle_workers:
            worker = idle_workers.pop()
            with suppress(BrokenProcessPool):
                return worker, worker.executor.submit(function, *arguments)
        return _start_worker(kind, function, *arguments)

    def release(self, worker: Worker) -> None:
        """Make `worker` the next to be used."""
        self._idle_workers[worker.kind].append(worker)

    def preload(self, worker_count: int) -> None:
        """Start default workers until `worker_count` are idle."""
        for _ in range(worker_count - len(self._idle_workers[WorkerKind()])):
            self.release(_start_worker(WorkerKind(), _import_modules)[0])

    def shut_down_workers(self) -> None:
        """Terminate every idle worker."""
        for workers in self._idle_workers.values():
            while workers:
                workers.pop().terminate()


@cache
def get_default_pool() -> WorkerPool:
    """Return the pool that this process reuses between calls and shuts down at exit."""
    pool = WorkerPool()
    atexit.register(pool.shut_down_workers)
    return pool


def preload_workers() -> None:
    """Start the local workers, so that they import their libraries while the tables are read."""
    memory_limit = resources.get_available_memory() // PRELOAD_BYTES_PER_WORKER
    get_default_pool().preload(min(resources.count_cores(), memory_limit))


def _start_worker(
    kind: WorkerKind, function: Callable[..., Any], *arguments: Any
) -> tuple[Worker, Future[Any]]:
    from loky import ProcessPoolExecutor

    gpu_environment = {} if kind.gpu_id is None else {resources.GPU_VARIABLE: kind.gpu_id}
    executor = ProcessPoolExecutor(
        max_workers=1,
        initializer=_initialize_worker,
        initargs=(os.getpid(),),
        env=WORKER_ENVIRONMENT | gpu_environment,
    )
    with _block_interrupts():
        return Worker(kind, executor), executor.submit(function, *arguments)


@contextmanager
def _block_interrupts() -> Iterator[None]:
    """Block SIGINT. A child inherits the mask, so Ctrl-C cannot interrupt its start-up."""
    if sys.platform == "win32":
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _initialize_worker(parent_pid: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Windows cannot move or delete a directory that is an idle worker's working directory.
    os.chdir(tempfile.gettempdir())
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()


def _exit_with_parent(parent_pid: int) -> None:
    import psutil

    with suppress(psutil.NoSuchProcess):
        # Windows does not reparent an orphan, and `is_running` also detects a reused process id.
        parent = psutil.Process(parent_pid)
        while parent.is_running() if sys.platform == "win32" else os.getppid() == parent_pid:
            time.sleep(PARENT_POLL_SECONDS)
    os._exit(1)


def _import_modules() -> None:
    for name in PRELOADED_MODULES:
        importlib.import_module(name)


class LocalBackend(Backend):
    """Runs tasks on local workers, with scratch files in a subdirectory of `scratch_root`."""

    def __init__(self, scratch_root: Path) -> None:
        super().__init__()
        self._scratch_root = scratch_root.absolute()
        self._scratch_directory: Path | None = None
        self._scratch_mutex = threading.Lock()
        self._pool = get_default_pool()
        self._busy_workers: dict[Future[Any], Worker] = {}
        self._exit_stack = contextlib.ExitStack()

    @override
    def get_capacity(self) -> Resources:
        return self._capacity

    @override
    def share(self, value: object) -> SharedFile:
        return _write_shared_file(value, self._get_scratch_directory())

    @override
    def submit(self, task: Task[Any]) -> Future[Any]:
        gpu_index = task.allocation.gpu_index
        worker, future = self._pool.submit(
            WorkerKind(task.pool, None if gpu_index is None else self._gpu_ids[gpu_index]),
            _execute_shared_task if task.is_shared else _execute_task,
            Path.cwd(),
            task.function,
            task.allocation,
            task.resolve_arguments(),
            self._get_scratch_directory(),
        )
        self._busy_workers[future] = worker
        return future

    @override
    def get_result(self, future: Future[Any]) -> Any:
        from loky import BrokenProcessPool

        worker = self._busy_workers.pop(future)
        if isinstance(future.exception(), BrokenProcessPool):
            raise WorkerLostError
        self._pool.release(worker)
        return future.result()

    @override
    def cancel(self, future: Future[Any]) -> None:
        self._busy_workers.pop(future).terminate()

    @override
    def close(self) -> None:
        for future in list(self._busy_workers):
            self.cancel(future)
        self._exit_stack.close()

    @cached_property
    def _gpu_ids(self) -> list[str]:
        return resources.list_gpu_ids()

    @cached_property
    def _capacity(self) -> Resources:
        memory_bytes = USABLE_MEMORY_FRACTION * resources.get_available_memory()
        return Resources(resources.count_cores(), memory_bytes, len(self._gpu_ids))

    def _get_scratch_directory(self) -> Path:
        with self._scratch_mutex:
            if self._scratch_directory is None:
                self._scratch_directory = self._create_scratch_directory()
            return self._scratch_directory

    def _create_scratch_directory(self) -> Path:
        """Create a locked directory, and delete those of killed runs, whose locks are free."""
        self._scratch_root.mkdir(parents=True, exist_ok=True)
        with FileLock(self._scratch_root.with_suffix(".lock")):
            for directory in self._scratch_root.iterdir():
                with contextlib.suppress(Timeout, OSError):
                    # Windows cannot delete an open file, so the lock is released first.
                    with FileLock(directory / LOCK_FILENAME, blocking=False):
                        pass
                    shutil.rmtree(directory, ignore_errors=True)
            directory = Path(tempfile.mkdtemp(dir=self._scratch_root))
            self._exit_stack.callback(shutil.rmtree, directory, ignore_errors=True)
            self._exit_stack.enter_context(FileLock(directory / LOCK_FILENAME, thread_local=False))
        return directory


def _write_shared_file(value: object, scratch_directory: Path) -> SharedFile:
    import joblib

    shared_file = SharedFile(uuid.uuid4().hex)
    joblib.dump(value, scratch_directory / shared_file.name)
    return shared_file


def _execute_task(
    working_directory: Path,
    function: Callable[..., Any],
    allocation: Allocation,
    arguments: Sequence[Any],
    scratch_directory: Path,
) -> Any:
    with contextlib.chdir(working_directory):
        return execute_task(function, allocation, arguments, scratch_directory)


def _execute_shared_task(*arguments: Any) -> SharedFile:
    *_, scratch_directory = arguments
    return _write_shared_file(_execute_task(*arguments), scratch_directory)
