"""Run tasks in processes on this machine, which share values through memory-mapped files."""

import atexit
import contextlib
import gc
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
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, override

from filelock import FileLock, Timeout

from oofkit.booster_import import WORKER_VARIABLE, import_booster
from oofkit.execution import resources
from oofkit.execution.resources import Resources
from oofkit.execution.task import Backend, SharedFile, Task, WorkerLostError, execute_task

PARENT_POLL_SECONDS = 0.3  # How long the worker of a killed command may keep its core.
PRELOADED_MODULE = "oofkit.training.tasks"
PRELOAD_BYTES_PER_WORKER = 2**30  # Idle workers must leave memory for reading the tables.
WORKER_ENVIRONMENT = {
    WORKER_VARIABLE: "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    # glibc would return freed arrays to the system, and their page faults slow NumPy by a third.
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(128 * 2**20),
    # loky would classify the import of a booster as a leak, and restart the worker with a warning.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e15",
}

USABLE_MEMORY_FRACTION = 0.85  # The tasks' requirements are estimates, and this process grows too.
LOCK_FILENAME = "lock"


type WorkerKind = tuple[str, str | None]
"""A pool and a GPU's id. Only tasks of one kind may share a process.

PyTorch and LightGBM load conflicting OpenMP runtimes on macOS, so they use different pools.
Each GPU has its own process, since every process that uses a GPU retains some of its memory.
"""
DEFAULT_KIND: WorkerKind = ("", None)

# Each executor has one process, so that a crash or a cancellation affects one task.
_idle_executors: defaultdict[WorkerKind, list[Any]] = defaultdict(list)


def preload_workers() -> None:
    """Start the local workers, so that they import their libraries while the tables are read."""
    memory_limit = resources.get_available_memory() // PRELOAD_BYTES_PER_WORKER
    executors = _idle_executors[DEFAULT_KIND]
    for _ in range(min(resources.count_cores(), memory_limit) - len(executors)):
        executors.append(_start_executor(None, _import_modules)[0])


@atexit.register
def _shut_down_executors() -> None:
    for executors in _idle_executors.values():
        while executors:
            executors.pop().shutdown(kill_workers=True)


def _submit_call(kind: WorkerKind, *call: Any) -> tuple[Any, Future[Any]]:
    """Run a function and its arguments on the executor that was idle last, or on a new one."""
    from loky import BrokenProcessPool

    while _idle_executors[kind]:
        executor = _idle_executors[kind].pop()
        with suppress(BrokenProcessPool):
            return executor, executor.submit(*call)
    return _start_executor(kind[1], *call)


def _start_executor(gpu_id: str | None, *call: Any) -> tuple[Any, Future[Any]]:
    from loky import ProcessPoolExecutor

    gpu_environment = {} if gpu_id is None else {resources.GPU_VARIABLE: gpu_id}
    executor = ProcessPoolExecutor(
        max_workers=1,
        initializer=_initialize_worker,
        initargs=(os.getpid(),),
        env=WORKER_ENVIRONMENT | gpu_environment,
    )
    with _block_interrupts():
        return executor, executor.submit(*call)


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
    gc.disable()  # Collections take a quarter of the imports' time, and free nothing.
    try:
        importlib.import_module(PRELOADED_MODULE)
        import_booster("lightgbm")
    finally:
        gc.freeze()
        gc.enable()


class LocalBackend(Backend):
    """Runs tasks on local workers, with scratch files in a subdirectory of `scratch_root`."""

    def __init__(self, scratch_root: Path) -> None:
        super().__init__()
        self._scratch_root = scratch_root.absolute()
        self._scratch_directory: Path | None = None
        self._scratch_mutex = threading.Lock()
        self._busy_executors: dict[Future[Any], tuple[WorkerKind, Any]] = {}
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
        kind = (task.pool, None if gpu_index is None else self._gpu_ids[gpu_index])
        call = (task.function, task.allocation, task.resolve_arguments())
        function = partial(_execute_task, is_shared=task.is_shared)
        executor, future = _submit_call(
            kind, function, call, Path.cwd(), self._get_scratch_directory()
        )
        self._busy_executors[future] = (kind, executor)
        return future

    @override
    def get_result(self, future: Future[Any]) -> Any:
        from loky import BrokenProcessPool

        kind, executor = self._busy_executors.pop(future)
        if isinstance(future.exception(), BrokenProcessPool):
            raise WorkerLostError
        _idle_executors[kind].append(executor)
        return future.result()

    @override
    def cancel(self, future: Future[Any]) -> None:
        self._busy_executors.pop(future)[1].shutdown(kill_workers=True)

    @override
    def close(self) -> None:
        for future in list(self._busy_executors):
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
    call: tuple[Any, Any, Any], working_directory: Path, scratch_directory: Path, *, is_shared: bool
) -> Any:
    with contextlib.chdir(working_directory):
        result = execute_task(*call, scratch_directory)
    return _write_shared_file(result, scratch_directory) if is_shared else result
