"""A search's test error over the published ones, on the first split of TabArena's datasets.

    python benchmarks/tabarena.py DIRECTORY [NAME ...]

TabArena (autogluon/tabarena on GitHub) lists each dataset's OpenML task, and publishes each
method's error on each split. DIRECTORY holds:

- NAME.csv, perhaps compressed: a task's table, with `is_test` set to 1 in its first test fold.
- datasets.csv, with the columns `name`, `target` and `metric`: auc, logloss or rmse.
- published.csv, with the columns `dataset`, `method` and `error`, for that fold.
"""

import statistics
import sys
from pathlib import Path

import pandas as pd
from harness import print_header, print_row
from holdout import Holdout

MIN_LARGE_ROWS = 20_000  # These get two minutes instead of one.


def main() -> None:
    directory = Path(sys.argv[1])
    datasets = pd.read_csv(directory / "datasets.csv", index_col="name")
    errors = {}
    print_header("Dataset", "Test error")
    for name in sys.argv[2:] or datasets.index:
        path = next(directory.glob(f"{name}.csv*"))
        table = pd.read_csv(path, keep_default_na=False, na_values=[""], low_memory=False)
        is_test = table.pop("is_test").to_numpy(bool)
        holdout = Holdout(name, table, [datasets.target[name]], datasets.metric[name], is_test)
        errors[name], _ = holdout.run_search(120 if len(table) >= MIN_LARGE_ROWS else 60)
        print_row(name, f"{errors[name]:.5g}")
    published = pd.read_csv(directory / "published.csv")
    ratios = (published.dataset.map(errors) / published.error).dropna()
    print_header("Published method", "Ratio", "oofkit is lower on")
    for method, values in ratios.groupby(published.method):
        print_row(method, f"{statistics.geometric_mean(values):.3f}", (values < 1).sum())


if __name__ == "__main__":
    main()
