"""Test error, duration and memory of searches under several time limits.

    python benchmarks/time_limits.py TRAIN_FILE TARGET METRIC [SECONDS ...]

The first column of TRAIN_FILE is its id, and METRIC is auc, logloss or rmse. To check the limit
on one core, start this script with `taskset -c 0`. The last column is the share of the cores'
time in which models were fitted or predicted.
"""

import re
import sys
from pathlib import Path

import pandas as pd
from harness import print_header, print_row
from holdout import Holdout

DEFAULT_LIMITS = (30, 120, 600)


def main() -> None:
    path, target, metric, *limits = sys.argv[1:]
    holdout = Holdout(Path(path).parent.name, pd.read_csv(path, index_col=0), [target], metric)
    print_header("Limit, s", "Test error", "Duration, s", "Memory, GB", "In models")
    for seconds in map(int, limits or DEFAULT_LIMITS):
        error, measurement = holdout.run_search(seconds)
        model_share = re.findall(r"Models used (\d+%)", measurement.output)[0]
        costs = f"{measurement.seconds:.1f}", f"{measurement.gigabytes:.1f}"
        print_row(seconds, f"{error:.5g}", *costs, model_share)


if __name__ == "__main__":
    main()
