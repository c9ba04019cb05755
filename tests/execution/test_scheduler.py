"""Scheduling decisions, on a virtual clock."""

import math

import pytest
from simulation import create_simulated_scheduler

from oofkit.execution import Resources, Task, TaskFailedError, TaskState, WorkerLostError
from oofkit.execution.task import GpuBusyError

GIGABYTE = 2**30


def simulate_task(task):
    return task.function(task.allocation, *task.resolve_arguments())


def create_task(seconds, *dependencies, outcomes=(), resources=None, **options):
    """Create a task that produces each of `outcomes` in turn, and then 1 + its arguments."""
    remaining_outcomes = iter(outcomes)

    def compute_outcome(allocation, *arguments):
        return seconds / allocation.cores, next(remaining_outcomes, 1 + sum(arguments))

    return Task(
        compute_outcome, dependencies, get_resources=lambda: resources or Resources(), **options
    )


def run_tasks(tasks, cores=2, deadline=math.inf, **capacity):
    scheduler = create_simulated_scheduler(simulate_task, cores, **capacity)
    for task in tasks:
        scheduler.add(task)
    while scheduler.active_tasks:
        scheduler.dispatch(deadline)
        scheduler.wait(0.1)
    return scheduler


def get_start_times(tasks):
    return [round(task.start_time, 3) for task in tasks]


def test_scheduler_shared_dependency_runs_once_and_passes_its_result():
    shared = create_task(1)
    dependents = [create_task(1, shared), create_task(1, shared)]
    scheduler = run_tasks(dependents)
    assert scheduler.backend.started_tasks == [shared, *dependents]
    assert [task.result for task in dependents] == [2, 2]


def test_scheduler_blocked_task_leaves_its_core_to_a_later_task():
    shared = create_task(3)
    tasks = [create_task(1, shared), create_task(1)]
    run_tasks(tasks)
    assert get_start_times(tasks) == [3, 0]


def test_scheduler_in_process_task_reserves_no_core():
    tasks = [create_task(5, runs_in_process=True), create_task(1), create_task(1)]
    run_tasks(tasks)
    assert get_start_times(tasks) == [0, 0, 0]


def test_scheduler_failed_dependency_fails_only_its_dependents():
    shared = create_task(1, outcomes=[TaskFailedError("no such column")])
    dependent = create_task(1, create_task(1, shared))
    independent = create_task(1)
    run_tasks([dependent, independent])
    assert dependent.failure == "no such column"
    assert independent.state is TaskState.SUCCEEDED


@pytest.mark.parametrize(("gigabytes", "start_times"), [(4, [0, 0, 1]), (20, [0, 1, 2])])
def test_scheduler_limited_memory_reduces_concurrency(gigabytes, start_times):
    resources = Resources(memory_bytes=gigabytes * GIGABYTE)
    tasks = [create_task(1, resources=resources) for _ in range(3)]
    run_tasks(tasks, cores=8, memory_bytes=10 * GIGABYTE)
    assert get_start_times(tasks) == start_times


def test_scheduler_several_gpus_each_run_one_task_beside_cpu_tasks():
    gpu_tasks = [create_task(1, resources=Resources(gpus=1)) for _ in range(3)]
    cpu_task = create_task(1)
    run_tasks([*gpu_tasks, cpu_task], cores=4, gpus=2)
    assert [task.allocation.gpu_index for task in gpu_tasks] == [0, 1, 0]
    assert get_start_times([*gpu_tasks, cpu_task]) == [0, 0, 1, 0]


def test_scheduler_gpu_locked_by_another_command_frees_the_core():
    gpu_task = create_task(0.01, outcomes=[GpuBusyError()], resources=Resources(gpus=1))
    cpu_task = create_task(1)
    scheduler = run_tasks([gpu_task, cpu_task], cores=1, gpus=1)
    assert scheduler.backend.started_tasks == [gpu_task, cpu_task, gpu_task]
    assert gpu_task.state is TaskState.SUCCEEDED


def test_scheduler_last_multithreaded_task_waits_briefly_for_every_core():
    tasks = [create_task(seconds, group="model", is_multithreaded=True) for seconds in (4, 4.5, 4)]
    run_tasks(tasks)
    assert [task.allocation.cores for task in tasks] == [1, 1, 2]


def test_scheduler_deadline_is_divided_among_the_waves_of_a_group():
    tasks = [create_task(1, group="model") for _ in range(5)]
    run_tasks(tasks, deadline=30)
    assert tasks[0].allocation.time_limit_seconds == pytest.approx(0.9 * 30 / 3)
    assert tasks[4].allocation.time_limit_seconds == pytest.approx(0.9 * 28)


def test_scheduler_lost_worker_reruns_its_task_with_less_concurrency():
    crashing = create_task(1, outcomes=[WorkerLostError()], group="model")
    others = [create_task(2, group="model") for _ in range(2)]
    run_tasks([crashing, *others])
    assert crashing.state is TaskState.SUCCEEDED
    assert get_start_times([crashing, others[1]]) == [2, 3]


def test_scheduler_worker_lost_in_every_attempt_fails_the_task():
    task = create_task(1, outcomes=[WorkerLostError()] * 3)
    run_tasks([task])
    assert "died in all 3 attempts" in task.failure


def test_scheduler_canceled_dependency_runs_for_a_new_dependent():
    scheduler = create_simulated_scheduler(simulate_task, cores=1)
    shared = create_task(1)
    scheduler.add(shared)
    scheduler.dispatch()
    scheduler.cancel([shared])
    assert shared.state is TaskState.CANCELED
    scheduler.add(create_task(1, shared))
    assert scheduler.active_tasks[0] is shared
