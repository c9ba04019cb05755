"""A backend with a virtual clock, which runs schedules of any core count without processes."""

from concurrent.futures import Future

from oofkit.execution import Backend, Resources, Scheduler


class SimulatedBackend(Backend):
    """`simulate_task(task)` returns the task's duration, and its result or exception."""

    def __init__(self, capacity, simulate_task):
        super().__init__()
        self.capacity = capacity
        self.simulate_task = simulate_task
        self.now = 0.0
        self.busy_core_seconds = 0.0
        self.started_tasks = []
        self._submissions = {}

    def get_capacity(self):
        return self.capacity

    def share(self, value):
        return value

    def submit(self, task):
        seconds, outcome = self.simulate_task(task)
        future = Future()
        cores = 0 if task.runs_in_process else task.allocation.cores
        self._submissions[future] = (self.now + seconds, outcome, cores)
        self.started_tasks.append(task)
        return future

    def submit_in_process(self, task):
        future = self.submit(task)
        future.set_running_or_notify_cancel()
        return future

    def get_result(self, future):
        return future.result()

    def cancel(self, future):
        self._submissions.pop(future, None)

    def close(self):
        self._submissions.clear()

    def advance_clock(self, seconds):
        """Let `seconds` pass, as they do while the scheduler's thread is busy."""
        for end_time, _, cores in self._submissions.values():
            self.busy_core_seconds += cores * min(max(end_time - self.now, 0), seconds)
        self.now += seconds

    def wait(self, futures, timeout_seconds):
        end_times = [end_time for end_time, _, _ in self._submissions.values()]
        self.advance_clock(max(min([self.now + timeout_seconds, *end_times]) - self.now, 1e-9))
        for future, (end_time, outcome, _) in list(self._submissions.items()):
            if end_time <= self.now:
                del self._submissions[future]
                if isinstance(outcome, Exception):
                    future.set_exception(outcome)
                else:
                    future.set_result(outcome)


def create_simulated_scheduler(simulate_task, cores, memory_bytes=2**40, gpus=0):
    backend = SimulatedBackend(Resources(cores, memory_bytes, gpus), simulate_task)
    return Scheduler(backend, clock=lambda: backend.now)
