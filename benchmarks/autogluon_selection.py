"""Time AutoGluon's greedy ensemble selection on one pool, and print the result as JSON.

AutoGluon needs an older Python, so `ensembles.py peer` runs this file with another interpreter.
"""

import json
import sys
import time

import numpy as np
from autogluon.core.metrics import get_metric
from autogluon.core.models.greedy_ensemble.ensemble_selection import EnsembleSelection


def main(path: str, task: str, metric: str, steps: str) -> None:
    with np.load(path) as stored:
        oof = list(stored["oof"])
        y = stored["y"]
    selection = EnsembleSelection(int(steps), task, get_metric(metric, task))
    start = time.perf_counter()
    selection.fit(predictions=oof, labels=y)
    seconds = time.perf_counter() - start
    print(json.dumps({"seconds": seconds, "weights": selection.weights_.tolist()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
