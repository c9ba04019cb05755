"""Small synthetic competitions, and accessors that several test modules share."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import oofkit

METRIC_BY_TASK = {
    "binary": "auc",
    "multiclass": "logloss",
    "regression": "rmse",
    "ordinal": "qwk",
    "several": "auc",
}
QUICK_PARAMS = {"rounds": 20, "learning_rate": 0.2}
SHARED_DIRECTORY = Path(os.environ.get("OOFKIT_SHARED", Path(__file__).parents[2] / "shared"))
requires_shared_data = pytest.mark.skipif(
    not SHARED_DIRECTORY.is_dir(), reason="requires the files of real competitions"
)


def make_tables(task="binary", row_count=300, seed=0):
    """Return train, test and sample. The target depends on `a`, `b` and `colour`."""
    rng = np.random.default_rng(seed)
    total_rows = row_count + row_count // 3
    table = pd.DataFrame(
        {
            "id": np.arange(total_rows),
            "a": rng.normal(size=total_rows).round(3),
            "b": rng.normal(size=total_rows).round(3),
            "colour": rng.choice(["red", "green", "blue"], total_rows),
        }
    )
    signal = 2 * table.a - table.b + (table.colour == "red") + rng.normal(0, 0.7, total_rows)
    targets = {
        "binary": {"y": (signal > 0).astype(int)},
        "multiclass": {"y": pd.cut(signal, [-99, -1, 1, 99], labels=["low", "mid", "high"])},
        "regression": {"y": (20 + signal).round(3)},
        "ordinal": {"y": 3 + np.digitize(signal, [-2, 0, 2])},
        "several": {"y": (signal > 0).astype(int), "z": (table.b + signal / 4 > 0).astype(int)},
    }[task]
    output_columns = ["low", "mid", "high"] if task == "multiclass" else targets
    test = table[row_count:].reset_index(drop=True)
    sample = test[["id"]].assign(**dict.fromkeys(output_columns, 0))
    return table.assign(**targets)[:row_count], test, sample


def write_tables(directory, train, test, sample):
    """Write each table that is not None as a CSV file, and return `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, table in {"train": train, "test": test, "sample_submission": sample}.items():
        if table is not None:
            table.to_csv(directory / f"{name}.csv", index=False)
    return directory


def create_workspace(tables, metric, name="ws", settings=""):
    """Create a workspace in the working directory. `settings` is appended to competition.toml."""
    source = write_tables(Path(f"{name}-files"), *tables)
    workspace = oofkit.Workspace.create(source, name, metric=metric)
    with (workspace.path / "competition.toml").open("a") as file:
        file.write(settings)
    return workspace


def make_workspace(task="binary", row_count=300, name="ws", metric=None):
    return create_workspace(make_tables(task, row_count), metric or METRIC_BY_TASK[task], name)


def read_submission(workspace):
    return pd.read_csv(workspace.path / "submission.csv", dtype=str, keep_default_na=False)


def get_leaderboard_names(workspace):
    return {record.name for record in workspace.board()}
