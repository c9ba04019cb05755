"""The models that can use a GPU, and a whole search, with and without one.

python benchmarks/gpu.py [boosters] [networks] [search]
"""

import os
import statistics
import subprocess
from unittest.mock import patch

import psutil
from harness import (
    make_competition,
    make_empty_directory,
    measure_oofkit,
    print_header,
    print_row,
    run_sections,
)

from oofkit import Workspace
from oofkit.training.trainer import CandidateRun

DEVICES = ("cpu", "cuda")
SEARCH_ROWS = 200_000
GPU_LOAD_COMMAND = ("nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits")


def train_model(workspace: Workspace, name: str, params: dict[str, int]) -> tuple[float, float]:
    """Return the median seconds of a fold, and the score."""
    save_fold = CandidateRun._save_fold
    with (
        # With as many cores as folds, no fold gets a second thread.
        patch.dict(os.environ, LOKY_MAX_CPU_COUNT="5"),
        patch.object(CandidateRun, "_save_fold", autospec=True, side_effect=save_fold) as spy,
    ):
        record = workspace.train(name, params=params).record
    return statistics.median(
        call.args[2].value.seconds for call in spy.call_args_list
    ), record.score


def measure_folds(names: list[str], params: dict[str, int], row_counts: list[int]) -> None:
    """Print the time of a fold. `params` fixes the work, so both devices do the same."""
    print_header("Model", "Rows x 30", "One core, s", "GPU, s", "CPU, AUC", "GPU, AUC")
    for name in names:
        for row_count in row_counts:
            source = make_competition(row_count)
            seconds = []
            scores = []
            for device in DEVICES:
                root = Workspace.create(source, make_empty_directory("gpu"), metric="auc").path
                fold_seconds, score = train_model(Workspace(root, device=device), name, params)
                seconds.append(f"{fold_seconds:.2f}")
                scores.append(f"{score:.4f}")
            print_row(name, f"{row_count:,}", *seconds, *scores)


def measure_boosters() -> None:
    measure_folds(["xgboost", "catboost"], {"rounds": 500}, [5000, 20_000, 50_000, 500_000])


def measure_networks() -> None:
    measure_folds(["realmlp", "tabm"], {"n_epochs": 4}, [2000, 20_000])


def measure_search() -> None:
    print_header("`--time 60`", "Seconds", "Models", "Cores busy", "GPU busy", "CV AUC")
    source = make_competition(SEARCH_ROWS)
    for device in DEVICES:
        root = make_empty_directory("gpu")
        options = "--dir", root, "--metric=auc", "--time=60", "--device", device
        with subprocess.Popen([*GPU_LOAD_COMMAND, "--loop=1"], stdout=subprocess.PIPE) as monitor:
            psutil.cpu_percent()
            run = measure_oofkit("run", source, *options)
            cpu_percent = psutil.cpu_percent()
            monitor.terminate()
            gpu_percent = statistics.fmean(map(int, monitor.stdout))
        records = Workspace(root).board()
        model_count = sum(r.kind == "model" and not r.exclusion_reason for r in records)
        loads = f"{cpu_percent:.0f}%", f"{gpu_percent:.0f}%"
        score = records[0].cv_score
        print_row(f"`--device {device}`", f"{run.seconds:.1f}", model_count, *loads, score)


if __name__ == "__main__":
    run_sections(boosters=measure_boosters, networks=measure_networks, search=measure_search)
