"""Match tasks to free cores, memory and GPUs."""

import logging
import math
import statistics
import time
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future
from typing import Any

from oofkit.execution.task import (
    Allocation,
    Backend,
    GpuBusyError,
    Task,
    TaskFailedError,
    TaskState,
    WorkerLostError,
)

logger = logging.getLogger("oofkit")

MAX_ATTEMPTS = 3  # Each retry halves the concurrency, so the last has four times the memory.
# Both are short beside a fold, and long enough that waiting takes no measurable CPU time.
GPU_RETRY_SECONDS = 0.25
POLL_SECONDS = 0.1
WORKER_BYTES = 400 * 2**20
"""Memory of a worker process with its libraries loaded."""
USABLE_TIME_FRACTION = 0.9  # The remainder lets a result return before its task is canceled.
NEARLY_DONE_FRACTION = 0.6  # A group's tasks take similar times, so less than half remains.


class Scheduler:
    """Starts tasks in order of submission, as their dependencies and resources allow.

    Parameters
    ----------
    backend : Backend
        Runs the tasks.
    clock : callable, default=time.monotonic
        Returns the current time in seconds.
    """

    def __init__(self, backend: Backend, clock: Callable[[], float] = time.monotonic) -> None:
        self.backend = backend
        self.clock = clock
        self._pending: list[Task[Any]] = []
        self._running: dict[Task[Any], Future[Any]] = {}
        self._min_group_bytes: dict[Hashable, float] = {}
        self._min_group_seconds: dict[Hashable, float] = {}

    @property
    def active_tasks(self) -> list[Task[Any]]:
        """The running tasks, then the pending ones."""
        return [*self._running, *self._pending]

    @property
    def slot_count(self) -> int:
        """The number of tasks, as large as the running ones, that can run concurrently."""
        capacity = self.backend.get_capacity()
        sizes = [task.allocation.memory_bytes for task in self._get_worker_tasks()]
        mean_bytes = statistics.fmean(sizes or [WORKER_BYTES])
        return min(capacity.cores, _count_fitting(capacity.memory_bytes, mean_bytes))

    @property
    def needs_tasks(self) -> bool:
        """Whether a core will be idle after the next completion, unless tasks are added."""
        if all(task.runs_in_process for task in self.active_tasks):
            return True
        slot_count = self.slot_count
        blocked_count = sum(not _has_arguments(task) for task in self._pending)
        ready_count = len(self._get_ready_tasks())
        running_tasks = self._get_worker_tasks()
        used_cores = sum(task.allocation.cores for task in running_tasks)
        return (
            used_cores + ready_count <= self.backend.get_capacity().cores
            and len(running_tasks) + ready_count <= slot_count
            and blocked_count <= slot_count
        )

    def add(self, task: Task[Any]) -> None:
        """Queue `task`, after its dependencies that are not queued, running or completed."""
        if task.state is TaskState.CANCELED:
            task.state = TaskState.PENDING
        if task.state is TaskState.PENDING and task not in self._pending:
            for dependency in task.dependencies:
                self.add(dependency)
            self._pending.append(task)
            self._propagate_failures()

    def dispatch(self, deadline: float = math.inf) -> None:
        """Start every task that can start. `deadline` determines the tasks' time limits."""
        for task in [task for task in self._pending if task.runs_in_process]:
            if _has_arguments(task):
                self._start_task(task, Allocation())
        while ready_tasks := self._get_ready_tasks():
            allocation = self._allocate_resources(ready_tasks, deadline)
            if allocation is None:
                return
            self._start_task(ready_tasks[0], allocation)

    def wait(self, timeout_seconds: float = math.inf) -> None:
        """Block until a task completes or briefly, and update the tasks' states."""
        # A short timeout also lets Windows deliver Ctrl-C, which does not interrupt a lock wait.
        self.backend.wait(self._running.values(), min(max(timeout_seconds, 0), POLL_SECONDS))
        for task in [task for task, future in self._running.items() if future.done()]:
            self._collect_result(task)
        self._propagate_failures()

    def run_task(self, task: Task[Any]) -> None:
        """Queue `task` unless it is queued or running, and block until it has ended."""
        self.add(task)
        while task.is_active:
            self.dispatch()
            self.wait()

    def cancel(self, tasks: Iterable[Task[Any]]) -> None:
        """Cancel `tasks`. A running in-process task cannot be interrupted, so it continues."""
        for task in list(tasks):
            if task in self._pending:
                self._pending.remove(task)
            elif task in self._running and not task.runs_in_process:
                self.backend.cancel(self._running.pop(task))
            elif task in self._running and self._running[task].cancel():
                del self._running[task]
            else:
                continue
            task.state = TaskState.CANCELED

    def _get_worker_tasks(self) -> list[Task[Any]]:
        return [task for task in self._running if not task.runs_in_process]

    def _get_free_gpu_indices(self) -> list[int]:
        used_indices = {task.allocation.gpu_index for task in self._running}
        gpu_count = self.backend.get_capacity().gpus
        return [index for index in range(gpu_count) if index not in used_indices]

    def _get_ready_tasks(self) -> list[Task[Any]]:
        """Return the worker tasks that wait only for cores or memory. A free GPU has priority."""
        now = self.clock()
        tasks = [
            task
            for task in self._pending
            if not task.runs_in_process and task.earliest_start_time <= now and _has_arguments(task)
        ]
        gpu_tasks = [task for task in tasks if task.resources.gpus]
        if not gpu_tasks:
            return tasks
        cpu_tasks = [task for task in tasks if task not in gpu_tasks]
        return gpu_tasks[: len(self._get_free_gpu_indices())] + cpu_tasks

    def _allocate_resources(
        self, ready_tasks: list[Task[Any]], deadline: float
    ) -> Allocation | None:
        """Return the allocation of the first of `ready_tasks`, or None if it must wait."""
        task = ready_tasks[0]
        required = task.resources
        memory_bytes = max(
            WORKER_BYTES + required.memory_bytes, self._min_group_bytes.get(task.group, 0)
        )
        capacity = self.backend.get_capacity()
        running_tasks = self._get_worker_tasks()
        free_cores = capacity.cores - sum(other.allocation.cores for other in running_tasks)
        free_bytes = capacity.memory_bytes - sum(
            other.allocation.memory_bytes for other in running_tasks
        )
        if running_tasks and (required.cores > free_cores or memory_bytes > free_bytes):
            return None
        cores = required.cores
        if task.is_multithreaded and (max_cores := self.backend.get_max_task_cores()) > 1:
            # The last task ends sooner if it waits briefly and then takes every core.
            if self._pending == [task] and running_tasks and self._are_nearly_done(running_tasks):
                return None
            sharing_count = min(len(ready_tasks), _count_fitting(free_bytes, memory_bytes))
            cores = min(max(free_cores // sharing_count, cores), max_cores)
        concurrency = min(
            capacity.gpus if required.gpus else capacity.cores,
            _count_fitting(capacity.memory_bytes, memory_bytes),
        )
        # One task that misses the deadline would waste the rest of its group.
        group_size = sum(other.group == task.group for other in self._pending)
        wave_count = math.ceil(group_size / concurrency)
        return Allocation(
            cores=cores,
            memory_bytes=memory_bytes,
            gpu_index=self._get_free_gpu_indices()[0] if required.gpus else None,
            time_limit_seconds=USABLE_TIME_FRACTION * (deadline - self.clock()) / wave_count,
        )

    def _are_nearly_done(self, tasks: list[Task[Any]]) -> bool:
        return all(
            self.clock() - task.start_time
            > NEARLY_DONE_FRACTION * self._min_group_seconds.get(task.group, math.inf)
            for task in tasks
        )

    def _start_task(self, task: Task[Any], allocation: Allocation) -> None:
        task.allocation = allocation
        task.start_time = self.clock()
        submit = self.backend.submit_in_process if task.runs_in_process else self.backend.submit
        self._running[task] = submit(task)
        self._pending.remove(task)
        task.state = TaskState.RUNNING

    def _collect_result(self, task: Task[Any]) -> None:
        future = self._running.pop(task)
        task.end_time = self.clock()
        task.state = TaskState.FAILED
        try:
            get_result = Future.result if task.runs_in_process else self.backend.get_result
            task.result = get_result(future)
        except TaskFailedError as error:
            task.failure = str(error)
        except GpuBusyError:
            for other in (task, *self._pending):
                if other.group == task.group:
                    other.earliest_start_time = task.end_time + GPU_RETRY_SECONDS
            self._requeue_task(task)
        except WorkerLostError:
            self._handle_worker_loss(task)
        else:
            task.state = TaskState.SUCCEEDED
            self._min_group_seconds[task.group] = min(
                task.end_time - task.start_time, self._min_group_seconds.get(task.group, math.inf)
            )

    def _handle_worker_loss(self, task: Task[Any]) -> None:
        task.worker_failure_count += 1
        if task.worker_failure_count == MAX_ATTEMPTS:
            task.failure = f"Its worker died in all {MAX_ATTEMPTS} attempts, probably out of memory"
            return
        logger.warning("A worker died while it ran %s. Retrying that task.", task.name)
        # The likely cause is a lack of memory, so the group's concurrency is halved.
        concurrency = max((len(self._get_worker_tasks()) + 1) // 2, 1)
        self._min_group_bytes[task.group] = self.backend.get_capacity().memory_bytes / concurrency
        self._requeue_task(task)

    def _requeue_task(self, task: Task[Any]) -> None:
        task.state = TaskState.PENDING
        self._pending.insert(0, task)

    def _propagate_failures(self) -> None:
        """Fail each pending task that has a failed dependency. Dependencies precede dependents."""
        for task in list(self._pending):
            for dependency in task.dependencies:
                if dependency.state is TaskState.FAILED:
                    task.state = TaskState.FAILED
                    task.failure = dependency.failure
                    self._pending.remove(task)
                    break


def _has_arguments(task: Task[Any]) -> bool:
    return all(dependency.state is TaskState.SUCCEEDED for dependency in task.dependencies)


def _count_fitting(memory_bytes: float, task_bytes: float) -> int:
    """Count the tasks that fit in `memory_bytes`. One task may always run."""
    return max(int(memory_bytes // task_bytes), 1)
