"""Record the task times of a real search, which the simulation of many cores replays.

python benchmarks/task_costs.py SOURCE METRIC SECONDS > tests/search/task_costs.json
"""

import json
import pickle
import sys
import time
from collections import defaultdict
from dataclasses import asdict
from unittest.mock import patch

from harness import make_empty_directory

from oofkit import Workspace
from oofkit.execution import Scheduler, Task, TaskState
from oofkit.search.costs import TableProfile


def get_cost_key(task: Task) -> str | None:
    """Return a key that does not depend on candidate names, or None for a subsampled fold."""
    if task.runs_in_process or task.is_shared:
        return task.name
    _, candidate = pickle.loads(task.arguments[0])
    if candidate.max_rows:
        return None
    return f"{candidate.model}-quick" if "rounds" in candidate.params else candidate.model


def record_costs(source: str, metric: str, budget_seconds: str) -> dict[str, object]:
    workspace = Workspace.create(source, make_empty_directory("costs"), metric=metric)
    profile = TableProfile.from_competition(workspace.competition)
    tasks = set()
    add_task = Scheduler.add

    def record_task(scheduler: Scheduler, task: Task) -> None:
        tasks.add(task)
        add_task(scheduler, task)

    start_time = time.thread_time()
    with patch.object(Scheduler, "add", record_task):
        workspace.run(time=budget_seconds)
    main_thread_seconds = time.thread_time() - start_time
    costs = {kind: defaultdict(list) for kind in ("background", "encoder", "fold")}
    for task in sorted(tasks, key=lambda task: task.name):
        key = get_cost_key(task)
        if key and task.state is TaskState.SUCCEEDED and task.allocation.cores == 1:
            kind = "background" if task.runs_in_process else "encoder" if task.is_shared else "fold"
            costs[kind][key].append(round(task.end_time - task.start_time, 2))
    return {
        "profile": asdict(profile),
        "main_thread_seconds_per_task": round(main_thread_seconds / len(tasks), 4),
        **{f"{kind}_seconds": seconds for kind, seconds in costs.items()},
    }


if __name__ == "__main__":
    print(json.dumps(record_costs(*sys.argv[1:]), indent=1))
