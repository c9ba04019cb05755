"""Run tasks in processes on this machine, which share values through memory-mapped files."""

import contextlib
import shutil
import tempfile
import threading
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import cached_property
from pathlib import Path
from typing import Any, override

from filelock import FileLock, Timeout

from oofkit.execution import resources
from oofkit.execution.backend import Backend
from oofkit.execution.resources import Resources
from oofkit.execution.task import Allocation, SharedFile, Task, WorkerLostError, execute_task
from oofkit.execution.worker_pool import Worker, WorkerKind, get_default_pool

USABLE_MEMORY_FRACTION = 0.85
LOCK_FILENAME = "lock"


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
