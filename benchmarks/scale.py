"""Start-up, reading, growth with each dimension of a table, and a large store.

    python benchmarks/scale.py [titanic reading loading growth sets climb trainer clock]

The first five run by default. `titanic`, `loading` and `climb` use only the documented API, so
another release's Python runs them.
"""

import os
import shutil
import statistics
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.csv
from harness import (
    make_competition,
    make_empty_directory,
    make_external_predictions,
    make_panel_competition,
    make_text_competition,
    measure_oofkit,
    measure_seconds,
    print_header,
    print_row,
    run_sections,
)
from lightgbm import LGBMClassifier
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold
from xgboost import XGBClassifier

from oofkit import Candidate, Workspace, hill_climb

GROWTH_RECIPE = """
import oofkit
models = {"fixed": oofkit.Candidate("lightgbm", params={"rounds": 20})}
"""
GROWTH_FACTOR = 10
# Sorting and cache misses make linear work grow by somewhat more than its input.
MAX_GROWTH_RATIO = 15
# A smaller excess over the start-up memory is mostly noise, so it counts as this much.
MIN_GIGABYTES = 0.1
# dimension: its base size, the competition of a size, the metric, and the model beside LightGBM
DIMENSIONS = {
    "rows": (50_000, partial(make_competition, column_count=20), "auc", "ridge"),
    "columns": (200, partial(make_competition, 2000), "auc", "ridge"),
    "classes": (3, partial(make_competition, 10_000, 20), "logloss", "ridge"),
    "targets": (2, partial(make_competition, 10_000, 20, 0), "rmse", "ridge"),
    "series": (100, make_panel_competition, "smape", "seasonal-linear"),
    "words per text": (50, partial(make_text_competition, 3000), "auc", "sparse-linear"),
}
ESTIMATORS = {
    "logistic": LogisticRegression(),
    "forest": RandomForestClassifier(20, max_depth=6, n_jobs=-1),
    "xgboost": XGBClassifier(),
    "lightgbm": LGBMClassifier(verbose=-1),
}


def measure_titanic() -> None:
    run_command = ("run", "titanic", "--dir", make_empty_directory("titanic"))
    print_header("Command", "Seconds")
    print_row("`run titanic`, cold", f"{measure_oofkit(*run_command).seconds:.1f}")
    for label, command in (
        ("`run titanic`, again", run_command),
        ("`board`", ("board", *run_command[2:])),
        ("`--help`", ("--help",)),
    ):
        seconds = statistics.median(measure_oofkit(*command).seconds for _ in range(5))
        print_row(label, f"{seconds:.2f}")


def compare_with_pyarrow(label: str, function, csv_paths) -> None:
    def read_with_pyarrow() -> None:
        for path in csv_paths:
            pyarrow.csv.read_csv(path).to_pandas()

    timings = [(measure_seconds(function), measure_seconds(read_with_pyarrow)) for _ in range(7)]
    seconds, pyarrow_seconds = np.median(timings, axis=0)
    print_header("750,000 x 30", "oofkit, s", "pyarrow into pandas, s", "Ratio")
    print_row(label, f"{seconds:.2f}", f"{pyarrow_seconds:.2f}", f"{seconds / pyarrow_seconds:.2f}")


def measure_reading() -> None:
    from oofkit.competition.readers import TableFile, build_typed_frame, read_source_table

    path = make_competition(750_000) / "train.csv"

    def read_table() -> None:
        file = TableFile(path)
        build_typed_frame([read_source_table(file, file.columns)], file.columns)

    compare_with_pyarrow("Read, check and type train", read_table, [path])


def measure_loading() -> None:
    source = make_competition(750_000)
    root = Workspace.create(source, make_empty_directory("loading"), metric="auc").path
    label = "Load train, test and the sample"
    compare_with_pyarrow(label, lambda: Workspace(root).competition, list(source.glob("*.csv")))


def measure_climb() -> None:
    print_header("`hill_climb`, 40 sets x 200,000 rows", "Seconds", "Score")
    for metric, class_count in (("auc", 2), ("logloss", 2), ("rmse", 0), ("mae", 0)):
        source = make_competition(200_000, 10, class_count)
        directory = make_external_predictions(
            source, 200_000, 40, are_probabilities=bool(class_count)
        )
        oof = {path.stem: np.load(path) for path in sorted(directory.glob("*_oof.npy"))}
        y = pyarrow.csv.read_csv(source / "train.csv")["y"].to_numpy()
        climb = partial(hill_climb, oof, y, metric=metric, steps=100)
        score = climb().score
        seconds = statistics.median(measure_seconds(climb) for _ in range(5))
        print_row(metric, f"{seconds:.3f}", f"{score:.6f}")


def select_numeric_columns(table: pd.DataFrame) -> pd.DataFrame:
    return table.filter(like="x")


def run_plain_loop(workspace: Workspace) -> None:
    X = select_numeric_columns(workspace.competition.train)
    X_test = select_numeric_columns(workspace.competition.test)
    y = workspace.competition.y
    splitter = StratifiedKFold(5, shuffle=True, random_state=42)
    for estimator in ESTIMATORS.values():
        for train_indices, validation_indices in splitter.split(X, y):
            model = clone(estimator).fit(X.iloc[train_indices], y[train_indices])
            model.predict_proba(X.iloc[validation_indices])
            model.predict_proba(X_test)


def time_trainer_and_loop(row_count: int) -> tuple[float, float]:
    directory = make_empty_directory("trainer")
    workspace = Workspace.create(make_competition(row_count), directory, metric="auc")
    candidates = [
        Candidate(estimator, name, features=select_numeric_columns)
        for name, estimator in ESTIMATORS.items()
    ]
    loop_seconds = measure_seconds(partial(run_plain_loop, workspace))
    return measure_seconds(partial(workspace.train_all, candidates)), loop_seconds


def measure_trainer() -> None:
    """Both sides have their libraries loaded. oofkit also scores, stores, stacks and writes."""
    time_trainer_and_loop(500)
    print_header("Rows", "oofkit, s", "Plain loop, s", "Speed")
    for row_count, repeat_count in ((3000, 3), (200_000, 1)):
        timings = [time_trainer_and_loop(row_count) for _ in range(repeat_count)]
        seconds, loop_seconds = np.median(timings, axis=0)
        speed = f"{loop_seconds / seconds:.2f}x"
        print_row(f"{row_count:,}", f"{seconds:.1f}", f"{loop_seconds:.1f}", speed)


def make_growth_directory() -> Path:
    directory = make_empty_directory("growth")
    (directory / "recipe.py").write_text(GROWTH_RECIPE)
    return directory


def measure_run_seconds(source: Path, metric: str, model: str) -> float:
    """Load, train two models, build the four ensembles, and predict the test file again."""
    directory = make_growth_directory()

    def run_and_predict() -> None:
        workspace = Workspace.create(source, directory, metric=metric)
        workspace.run(models=["fixed", model])
        workspace.predict(source / "test.csv", output=directory / "new.csv")

    return measure_seconds(run_and_predict)


def measure_run_gigabytes(source: Path, metric: str, model: str) -> float:
    """Do the same with the commands, whose memory excludes this process's."""
    directory = make_growth_directory()
    options = "--dir", directory, "--metric", metric, f"--models=fixed,{model}"
    run = measure_oofkit("run", source, *options)
    output = directory / "new.csv"
    predict = measure_oofkit("predict", source / "test.csv", "--dir", directory, "--output", output)
    return max(run.gigabytes, predict.gigabytes)


def measure_growth() -> None:
    """Time is measured with the libraries loaded, and memory net of a tiny table's."""
    start_up_gigabytes = measure_run_gigabytes(make_competition(300, 5), "auc", "ridge")
    print_header("`run` and `predict` with", "Seconds", "Growth", "GB", "Growth")
    for dimension, (size, make_source, metric, model) in DIMENSIONS.items():
        sizes = size, GROWTH_FACTOR * size
        sources = list(map(make_source, sizes))
        measure_run_seconds(sources[0], metric, model)  # Loads the libraries in the workers.
        seconds = [measure_run_seconds(source, metric, model) for source in sources]
        gigabytes = [
            max(measure_run_gigabytes(source, metric, model) - start_up_gigabytes, MIN_GIGABYTES)
            for source in sources
        ]
        cells = []
        for base, grown in (seconds, gigabytes):
            text = f"{grown / base:.1f}x"
            is_excessive = grown > MAX_GROWTH_RATIO * base
            cells += [f"{base:.3g}, {grown:.3g}", f"**{text}**" if is_excessive else text]
        print_row(f"{sizes[0]:,} and {sizes[1]:,} {dimension}", *cells)


def measure_time_limits() -> None:
    print_header("Rows x 30", "`--time`", "Seconds", "GB", "Models")
    for row_count, time_limit in ((1000, 20), (750_000, 120)):
        directory = make_empty_directory("clock")
        options = "--dir", directory, "--metric=auc", "--time", time_limit
        run = measure_oofkit("run", make_competition(row_count), *options)
        records = Workspace(directory).board()
        model_count = sum(r.kind == "model" and not r.exclusion_reason for r in records)
        usage = f"{run.seconds:.1f}", f"{run.gigabytes:.1f}"
        print_row(f"{row_count:,}", time_limit, *usage, model_count)


def measure_large_store(row_count: int = 750_000, set_count: int = 500) -> None:
    source = make_competition(row_count, 10)
    directory = make_empty_directory("store")
    measure_oofkit("download", source, "--dir", directory, "--metric=auc")
    files = make_external_predictions(source, row_count, set_count, are_probabilities=True)
    os.sync()  # Otherwise `add` waits while the disk writes its input files.
    print_header(f"{set_count} sets x {row_count:,} rows, AUC", "Seconds", "GB")
    for command in (["add", files], ["climb"], ["board"]):
        run = measure_oofkit(*command, "--dir", directory)
        print_row(f"`{command[0]}`", f"{run.seconds:.1f}", f"{run.gigabytes:.1f}")
    shutil.rmtree(files)
    shutil.rmtree(directory)


if __name__ == "__main__":
    run_sections(
        *("titanic", "reading", "loading", "growth", "sets"),
        titanic=measure_titanic,
        reading=measure_reading,
        loading=measure_loading,
        growth=measure_growth,
        sets=measure_large_store,
        climb=measure_climb,
        trainer=measure_trainer,
        clock=measure_time_limits,
    )
