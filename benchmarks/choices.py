"""Compare the ensemblers by test error, on the workspaces that `packs.py` created.

python benchmarks/choices.py BENCH_DIRECTORY PACKS_DIRECTORY...
"""

import runpy
import statistics
import sys
from collections import defaultdict
from pathlib import Path

import pandas as pd
from harness import WORK_DIRECTORY, print_header, print_row

from oofkit import Workspace

BUILDER_BY_LABEL = {
    "linear": lambda workspace: workspace.linear(name="choice"),
    "linear, no negative weights": lambda workspace: workspace.linear(
        negative=False, name="choice"
    ),
    "climb": lambda workspace: workspace.climb(name="choice"),
    "stack": lambda workspace: workspace.stack(name="choice"),
    "blend": lambda workspace: workspace.blend(name="choice"),
    "best model": lambda workspace: next(r for r in workspace.board() if r.kind == "model"),
}


def main(bench_directory: Path, packs_directories: list[Path]) -> None:
    compute_error = runpy.run_path(str(bench_directory / "packs.py"))["error"]
    ratios_by_task = defaultdict(list)
    for pack in (pack for directory in packs_directories for pack in directory.iterdir()):
        root = WORK_DIRECTORY / "packs" / pack.name / "ws"
        if not root.exists():
            continue
        workspace = Workspace(root)
        errors = []
        for build_record in BUILDER_BY_LABEL.values():
            workspace.pick(build_record(workspace).name)
            errors.append(compute_error(pack, pd.read_csv(root / "submission.csv", index_col=0)))
        workspace.remove("choice")
        ratios = [error / errors[0] for error in errors]
        ratios_by_task[workspace.competition.settings.task].append(ratios)
    print_header("Task", "Packs", *BUILDER_BY_LABEL)
    for task, rows in ratios_by_task.items():
        means = (statistics.geometric_mean(column) for column in zip(*rows, strict=True))
        print_row(task, len(rows), *(f"{mean:.4f}" for mean in means))


if __name__ == "__main__":
    main(Path(sys.argv[1]), [Path(directory) for directory in sys.argv[2:]])
