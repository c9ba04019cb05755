"""A task, its execution on a worker, and the interface of the backends that run it."""

import math
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, contextmanager
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from oofkit.errors import format_exception, is_disk_full
from oofkit.execution.resources import Resources, get_gpu_key
from oofkit.hashing import compute_digest


class TaskState(Enum):
    """The lifecycle of a task."""

    PENDING = auto()
    RUNNING = auto()
    SUCCEEDED = auto()
    FAILED = auto()
    CANCELED = auto()


class TaskFailedError(Exception):
    """A task raised. Only the message is kept, since a user's exception may be unpicklable."""


class WorkerLostError(Exception):
    """The worker process terminated while it ran a task."""


class GpuBusyError(Exception):
    """Another process holds the lock of the allocated GPU."""


@dataclass(frozen=True)
class Allocation:
    """What the scheduler grants a task.

    Attributes
    ----------
    cores : int
        Number of threads that the task may use.
    memory_bytes : float
        Memory that is reserved for it.
    gpu_index : int or None
        Index of its GPU among the backend's.
    time_limit_seconds : float
        Run time that lets the task's whole group finish before the deadline.
    """

    cores: int = 1
    memory_bytes: float = 0
    gpu_index: int | None = None
    time_limit_seconds: float = math.inf


@dataclass(eq=False)
class Task[ResultT]:
    """A call of `function(allocation, *arguments)`, and its state.

    Attributes
    ----------
    arguments : tuple
        A `Task` among them is a dependency, and is replaced by its result.
    name : str
        Name in progress bars and log messages.
    get_resources : callable
        Returns the requirement. It is called once the dependencies have succeeded.
    group : hashable
        Tasks of similar cost that are only useful if all of them finish.
    pool : str
        Tasks of different pools never share a local process or thread.
    is_multithreaded : bool
        The task may be allocated idle cores beyond its requirement.
    runs_in_process : bool
        It runs on a background thread of this process, one task at a time for each pool, and
        reserves no resources.
    is_shared : bool
        The result stays with the backend for dependent tasks, and `result` is a reference to it.
    """

    function: Callable[..., ResultT]
    arguments: tuple[Any, ...] = ()
    _: KW_ONLY
    name: str = ""
    get_resources: Callable[[], Resources] = Resources
    group: Hashable = field(default_factory=object)
    pool: str = ""
    is_multithreaded: bool = False
    runs_in_process: bool = False
    is_shared: bool = False

    state: TaskState = field(default=TaskState.PENDING, init=False)
    result: ResultT | None = field(default=None, init=False)
    failure: str = field(default="", init=False)
    allocation: Allocation = field(default=Allocation(), init=False)
    start_time: float = field(default=math.nan, init=False)
    end_time: float = field(default=math.nan, init=False)
    earliest_start_time: float = field(default=-math.inf, init=False)
    worker_failure_count: int = field(default=0, init=False)

    @cached_property
    def resources(self) -> Resources:
        """The result of `get_resources`."""
        return self.get_resources()

    @cached_property
    def dependencies(self) -> list[Task[Any]]:
        """The tasks whose results are arguments."""
        return [argument for argument in self.arguments if isinstance(argument, Task)]

    @property
    def is_active(self) -> bool:
        """Whether the task is pending or running."""
        return self.state in (TaskState.PENDING, TaskState.RUNNING)

    def resolve_arguments(self) -> list[Any]:
        """Return `arguments` with each dependency replaced by its result."""
        return [value.result if isinstance(value, Task) else value for value in self.arguments]


@dataclass(frozen=True)
class SharedFile:
    """A reference to a value in each worker's scratch directory."""

    name: str


def execute_task(
    function: Callable[..., Any],
    allocation: Allocation,
    arguments: Sequence[Any],
    scratch_directory: Path,
) -> Any:
    """Call `function` on a worker, with each `SharedFile` argument memory-mapped."""
    import joblib

    with ExitStack() as stack:
        if allocation.gpu_index is not None:
            stack.enter_context(_lock_gpu())
        stack.enter_context(convert_task_errors())
        values = [
            joblib.load(scratch_directory / value.name, mmap_mode="r")
            if isinstance(value, SharedFile)
            else value
            for value in arguments
        ]
        return function(allocation, *values)


@contextmanager
def convert_task_errors() -> Iterator[None]:
    """Convert an exception to `TaskFailedError`. A full disk is not specific to one task."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if is_disk_full(error):
            raise
        raise TaskFailedError(format_exception(error)) from None


@contextmanager
def _lock_gpu() -> Iterator[None]:
    """Exclude other commands: concurrent fits are slower, and CatBoost takes all GPU memory."""
    # One lock file for each user, since another user's file would not be writable.
    name = f"oofkit-gpu-{compute_digest(Path.home(), get_gpu_key())}.lock"
    try:
        lock = FileLock(Path(tempfile.gettempdir()) / name).acquire(blocking=False)
    except Timeout:
        raise GpuBusyError from None
    with lock:
        yield


class Backend(ABC):
    """Runs tasks. It acquires workers on first use, so that a cached run starts none."""

    def __init__(self) -> None:
        self._pool_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    @abstractmethod
    def get_capacity(self) -> Resources:
        """Return the total resources of the workers."""

    def get_max_task_cores(self) -> int:
        """Return the number of cores that one task can use."""
        return self.get_capacity().cores

    @abstractmethod
    def share(self, value: object) -> Any:
        """Send `value` to the workers, and return a reference to pass as a task argument."""

    @abstractmethod
    def submit(self, task: Task[Any]) -> Future[Any]:
        """Start `task` on a worker, with `task.allocation`."""

    @abstractmethod
    def get_result(self, future: Future[Any]) -> Any:
        """Return the result of a completed `submit`, or raise its error or `WorkerLostError`."""

    @abstractmethod
    def cancel(self, future: Future[Any]) -> None:
        """Stop the task of a `submit`."""

    @abstractmethod
    def close(self) -> None:
        """Release the workers and delete the shared values."""

    def submit_in_process(self, task: Task[Any]) -> Future[Any]:
        """Start `task` on a daemon thread, which does not delay the exit after Ctrl-C."""
        future: Future[Any] = Future()
        pool_lock = self._pool_locks[task.pool]

        def run_task() -> None:
            with pool_lock:
                if not future.set_running_or_notify_cancel():
                    return
                try:
                    with convert_task_errors():
                        result = task.function(task.allocation, *task.resolve_arguments())
                    future.set_result(self.share(result) if task.is_shared else result)
                except BaseException as error:
                    future.set_exception(error)

        threading.Thread(target=run_task, daemon=True).start()
        return future

    def wait(self, futures: Collection[Future[Any]], timeout_seconds: float) -> None:
        """Block until one of `futures` is done, or for `timeout_seconds`."""
        if futures:
            wait(futures, timeout_seconds, FIRST_COMPLETED)
        else:
            time.sleep(timeout_seconds)
