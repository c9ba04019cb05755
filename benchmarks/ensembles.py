"""Time the ensemblers on out-of-fold predictions of real models, and print Markdown tables.

    python benchmarks/ensembles.py table [METRIC...]
    python benchmarks/ensembles.py peer PYTHON_WITH_AUTOGLUON

The first run fits the models of `pools.py`. AutoGluon takes over ten minutes, so its results are
kept in `work/` and reused.
"""

import argparse
import json
import statistics
import subprocess
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
from harness import measure_seconds, print_header, print_row
from pools import ROW_COUNT, SET_COUNT, build_pool, load_pool

import oofkit
from oofkit.metrics import METRICS, Metric, find_metric

STEP_COUNT = 100
# Task, oofkit's name for the metric, AutoGluon's name, and the target speedup.
COMPARISONS = (
    ("binary", "auc", "roc_auc", 100),
    ("binary", "logloss", "log_loss", 100),
    ("regression", "rmse", "root_mean_squared_error", 50),
    ("multiclass", "logloss", "log_loss", 20),
    ("regression", "mae", "mean_absolute_error", 20),
    ("binary", "accuracy", "accuracy", 20),
    ("multiclass", "accuracy", "accuracy", 20),
)
MAX_EXTRA_ERROR = 1e-4
ENSEMBLE_FUNCTIONS = (oofkit.blend, oofkit.hill_climb, oofkit.linear_stack, oofkit.xgboost_stack)
# One metric for each way in which the ensemblers optimize.
DEFAULT_METRICS = ("auc", "logloss", "accuracy", "f1", "qwk", "rmse", "mae", "smape")
TASKS_BY_PREDICTION_TYPE = {
    "value": ("regression",),
    "level": ("ordinal",),
    "ranking": ("multiclass",),
}


def compare_with_autogluon(interpreter: str) -> None:
    """Both sides get the same arrays, and one function scores both sides' weights."""
    print_header(
        "Task", "Metric", "AutoGluon, s", "oofkit, s", "Speedup", "Target", "Extra error", "Met"
    )
    for task, metric, autogluon_metric, target_speedup in COMPARISONS:
        autogluon = run_autogluon(interpreter, task, autogluon_metric)
        oof, y = load_pool(task)
        predictions = name_predictions(oof)
        climb = partial(oofkit.hill_climb, predictions, y, metric=metric, steps=STEP_COUNT)
        seconds = measure_median_seconds(climb, 5)
        weights = dict(zip(predictions, autogluon["weights"], strict=True))
        autogluon_score = oofkit.blend(predictions, y, metric=metric, weights=weights).score
        perfect_score = float(METRICS[metric].greater_is_better)
        extra_error = (climb().score - perfect_score) / (autogluon_score - perfect_score) - 1
        speedup = autogluon["seconds"] / seconds
        is_met = speedup >= target_speedup and extra_error <= MAX_EXTRA_ERROR
        print_row(
            task, metric, f"{autogluon['seconds']:.3g}", f"{seconds:.3g}", f"{speedup:.0f}x",
            f"{target_speedup}x", f"{extra_error:+.4%}", "yes" if is_met else "no",
        )  # fmt: skip


def run_autogluon(interpreter: str, task: str, metric: str) -> dict:
    pool_path = build_pool(task)
    result_path = pool_path.with_name(f"{pool_path.stem}-{metric}-autogluon.json")
    if not result_path.exists() or result_path.stat().st_mtime < pool_path.stat().st_mtime:
        script = Path(__file__).with_name("autogluon_selection.py")
        command = [interpreter, script, pool_path, task, metric, str(STEP_COUNT)]
        result_path.write_bytes(subprocess.check_output(command))
    return json.loads(result_path.read_bytes())


def measure_ensemblers(metric_names: list[str]) -> None:
    """Print the seconds of one fit with its in-sample score."""
    labels = [f"`{function.__name__}`, s" for function in ENSEMBLE_FUNCTIONS]
    print_header(f"{SET_COUNT} sets x {ROW_COUNT:,} rows", "Metric", *labels)
    for metric in map(find_metric, metric_names):
        for task in get_tasks(metric):
            oof, y = load_task_pool(task)
            calls = (
                partial(function, name_predictions(oof), y, metric=metric)
                for function in ENSEMBLE_FUNCTIONS
            )
            print_row(task, metric.name, *(f"{measure_seconds(call):.2f}" for call in calls))


def get_tasks(metric: Metric) -> tuple[str, ...]:
    if metric.is_binary_only:
        return ("binary",)
    return TASKS_BY_PREDICTION_TYPE.get(metric.prediction_type, ("binary", "multiclass"))


@cache
def load_task_pool(task: str) -> tuple[np.ndarray, np.ndarray]:
    oof, y = load_pool("multiclass" if task == "ordinal" else task)
    if task == "ordinal":
        return oof @ np.arange(oof.shape[2], dtype=oof.dtype), y
    # Logarithms and relative errors need a positive target, and flights also arrive early.
    shift = 1 - float(y.min()) if task == "regression" else 0
    return oof + shift, y + shift


def name_predictions(oof: np.ndarray) -> dict[str, np.ndarray]:
    return {f"set{index}": values for index, values in enumerate(oof)}


def measure_median_seconds(function: Callable[[], object], repeat_count: int) -> float:
    return statistics.median(measure_seconds(function) for _ in range(repeat_count))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    peer_parser = commands.add_parser("peer", help="hill climbing beside AutoGluon's")
    peer_parser.add_argument("interpreter", help="a Python that has autogluon.core installed")
    table_parser = commands.add_parser("table", help="every ensembler under some metrics")
    table_parser.add_argument("metrics", nargs="*", default=DEFAULT_METRICS)
    options = parser.parse_args()
    if options.command == "peer":
        compare_with_autogluon(options.interpreter)
    else:
        measure_ensemblers(options.metrics)
