"""The CPU time and memory of loading a competition with a side table, at two sizes.

    python benchmarks/side_tables.py [SIDE_ROWS]

SIDE_ROWS is 10 million by default, and the smaller size is a tenth of it. Each runs without and
with time cutoffs. The time covers reading, inferring the join and aggregating.
"""

import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from harness import make_empty_directory, measure_python, print_header, print_row

from oofkit import Workspace

DEFAULT_SIDE_ROWS = 10_000_000
IDS_PER_SIDE_ROW = 0.03
WARM_UP_SIDE_ROWS = 5000
YEAR_SECONDS = 365 * 86_400
START = np.datetime64("2024-01-01", "s")


def make_workspace(side_row_count: int, *, has_cutoffs: bool) -> Path:
    """Write one row per customer, and a year of their transactions in random order."""
    rng = np.random.default_rng(0)
    id_count = int(IDS_PER_SIDE_ROW * side_row_count)
    rows = pd.DataFrame({"customer_id": rng.permutation(id_count), "x": rng.normal(size=id_count)})
    if has_cutoffs:
        rows["date"] = START + rng.integers(YEAR_SECONDS // 2, YEAR_SECONDS, id_count).astype(
            "m8[s]"
        )
    rows["y"] = rng.integers(2, size=id_count)
    transactions = {
        "customer_id": rng.integers(id_count, size=side_row_count),
        "paid_at": START + rng.integers(YEAR_SECONDS, size=side_row_count).astype("m8[s]"),
        "amount": rng.lognormal(size=side_row_count).round(2),
        "quantity": rng.poisson(3, side_row_count),
        "channel": pd.Categorical.from_codes(rng.integers(8, size=side_row_count), [*"abcdefgh"]),
    }
    source = make_empty_directory("side-source")
    train_count = id_count * 3 // 4
    rows[:train_count].to_parquet(source / "train.parquet", index=False)
    rows[train_count:].drop(columns="y").to_parquet(source / "test.parquet", index=False)
    pd.DataFrame(transactions).to_parquet(source / "transactions.parquet")
    directory = make_empty_directory(f"side-{side_row_count}")
    return Workspace.create(source, directory, metric="auc").path


def print_load_cost(warm_up_path: str, path: str) -> None:
    """Print the CPU seconds and the column count of a load, after one that imports the modules."""
    for directory in (warm_up_path, path):
        start_time = time.process_time()
        table = Workspace(directory).competition.table
    print(time.process_time() - start_time, table.shape[1])


def measure_scaling(side_row_count: int) -> None:
    print_header("Cutoffs", "Side rows", "Columns", "CPU seconds", "Ratio", "GB")
    for has_cutoffs in (False, True):
        warm_up_path = make_workspace(WARM_UP_SIDE_ROWS, has_cutoffs=has_cutoffs)
        costs = []
        for row_count in (side_row_count // 10, side_row_count):
            path = make_workspace(row_count, has_cutoffs=has_cutoffs)
            measurement = measure_python(__file__, "load", warm_up_path, path)
            seconds, column_count = measurement.output.split()[-2:]
            costs.append(float(seconds))
            figures = (costs[-1], costs[-1] / costs[0], measurement.gigabytes)
            print_row(has_cutoffs, f"{row_count:,}", column_count, *(f"{n:.2f}" for n in figures))


if __name__ == "__main__":
    if sys.argv[1:2] == ["load"]:
        print_load_cost(*sys.argv[2:])
    else:
        measure_scaling(int(sys.argv[1]) if sys.argv[1:] else DEFAULT_SIDE_ROWS)
