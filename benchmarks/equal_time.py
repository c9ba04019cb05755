"""A search's test error over a five-fold LightGBM script's, in the time that the script takes.

    python benchmarks/equal_time.py DIRECTORY [SLUG ...]

DIRECTORY/SLUG/train.csv comes from `kaggle competitions download SLUG`, and may be compressed.
A fifth of its rows are the test set.
"""

import statistics
import sys
import time
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from harness import print_header, print_row
from holdout import Holdout

MIN_SECONDS = 10  # A search spends the first seconds on imports and on reading the files.
FAULTS = ["Pastry", "Z_Scratch", "K_Scatch", "Stains", "Dirtiness", "Bumps", "Other_Faults"]
METRIC_AND_TARGETS = {
    "playground-series-s5e10": ("rmse", ["accident_risk"]),
    "playground-series-s5e6": ("logloss", ["Fertilizer Name"]),
    "playground-series-s4e1": ("auc", ["Exited"]),
    "playground-series-s4e3": ("auc", FAULTS),
    "prudential-life-insurance-assessment": ("rmse", ["Response"]),
}
OBJECTIVES = {"rmse": "l2", "auc": "binary", "logloss": "multiclass"}


def predict_with_script(holdout: Holdout) -> np.ndarray:
    """Read the files, and average five early-stopped models for each target."""
    train = pd.read_csv(holdout.source / "train.csv", index_col=0)
    test = pd.read_csv(holdout.source / "test.csv", index_col=0)
    X = pd.concat([train[test.columns], test])
    X = X.astype(dict.fromkeys(X.select_dtypes("str"), "category"))
    params = {"objective": OBJECTIVES[holdout.metric], "learning_rate": 0.05, "verbosity": -1}
    params["feature_fraction"] = 0.7
    columns = []
    for target in holdout.targets:
        y = train[target]
        if holdout.metric == "logloss":
            y, classes = pd.factorize(y, sort=True)
            params["num_class"] = len(classes)
        fold_ids = np.random.default_rng(0).permutation(len(train)) % 5
        dataset = lightgbm.Dataset(X[: len(train)], y, params=params)
        predictions = []
        for fold_id in range(5):
            booster = lightgbm.train(
                params,
                dataset.subset(np.flatnonzero(fold_ids != fold_id)),
                2000,
                valid_sets=[dataset.subset(np.flatnonzero(fold_ids == fold_id))],
                callbacks=[lightgbm.early_stopping(50, verbose=False)],
            )
            predictions.append(booster.predict(X[len(train) :]))
        columns.append(np.mean(predictions, axis=0))
    return np.column_stack(columns)


def main() -> None:
    ratios = []
    print_header("Competition", "Seconds", "Script's error", "oofkit's error", "Ratio")
    for slug in sys.argv[2:] or METRIC_AND_TARGETS:
        metric, targets = METRIC_AND_TARGETS[slug]
        table = pd.read_csv(next(Path(sys.argv[1], slug).glob("train.csv*")), index_col=0)
        holdout = Holdout(slug, table, targets, metric)
        start_time = time.monotonic()
        script_predictions = predict_with_script(holdout)
        seconds = max(round(time.monotonic() - start_time), MIN_SECONDS)
        script_error = holdout.compute_error(script_predictions)
        error, _ = holdout.run_search(seconds)
        ratios.append(error / script_error)
        print_row(slug, seconds, f"{script_error:.5g}", f"{error:.5g}", f"{ratios[-1]:.3f}")
    print_row("Geometric mean", "", "", "", f"{statistics.geometric_mean(ratios):.3f}")


if __name__ == "__main__":
    main()
