"""The library calls that an operation cannot avoid, without oofkit.

    python benchmarks/floors.py SOURCE SETS_DIRECTORY STEP...

The whole process is the floor of a command. It prints the floor of a Python call: the seconds of
the steps less their imports, and less `read_tables`, since an open workspace holds its tables.
"""

import importlib
import os
import pickle
import shutil
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FOLD_COUNT = 5
ROUNDS = 40
CLIMB_STEPS = 100
# Two trials on three folds, the other two folds of the best trial, and the untuned model.
STUDY_FIT_COUNT = 13
FIGURE_COUNT = 7
MODULES_BY_STEP = {
    "read_tables": ["pandas", "pyarrow.csv"],
    "assign_folds": ["pandas", "pyarrow.csv", "sklearn.model_selection"],
    "load_sets": ["numpy"],
    "fit_booster": ["lightgbm"],
    "predict_rows": ["lightgbm", "pandas", "pyarrow.csv"],
    "fit_linear": ["sklearn.linear_model"],
    "fit_trees": ["xgboost"],
    "draw_figures": ["jinja2", "matplotlib.figure"],
    "call_kaggle": ["kagglesdk"],
    "run_study": ["lightgbm", "optuna"],
}


class Floor:
    def __init__(self, source: Path, sets_directory: Path) -> None:
        self.source = source
        self.sets_directory = sets_directory
        self.models_path = sets_directory / ".floor.pickle"

    def read_table(self, name: str):
        from pyarrow import csv

        return csv.read_csv(self.source / f"{name}.csv").to_pandas()

    def read_tables(self) -> None:
        import numpy as np

        self.train = self.read_table("train")
        self.test = self.read_table("test")
        self.sample = self.read_table("sample_submission")
        self.y = self.train.pop("y").to_numpy()
        fold_ids = np.arange(len(self.y)) % FOLD_COUNT
        self.train_masks = [fold_ids != fold for fold in range(FOLD_COUNT)]

    def assign_folds(self) -> None:
        from sklearn.model_selection import StratifiedKFold

        self.read_tables()
        list(StratifiedKFold(FOLD_COUNT, shuffle=True).split(self.y, self.y))

    def copy_tables(self) -> None:
        shutil.copytree(self.source, self.sets_directory.with_name("copy"), dirs_exist_ok=True)

    def fit_booster(self) -> None:
        from lightgbm import LGBMClassifier

        X = encode_categories(self.train)
        X_test = encode_categories(self.test)

        def fit_fold(mask) -> LGBMClassifier:
            model = LGBMClassifier(
                n_estimators=ROUNDS, num_leaves=24, colsample_bytree=0.6, n_jobs=1, verbose=-1
            ).fit(X[mask], self.y[mask])
            model.predict_proba(X[~mask])
            model.predict_proba(X_test)
            return model

        # One fold per core, because OpenMP threads spin for minutes if anything else runs.
        with ThreadPoolExecutor(os.process_cpu_count()) as executor:
            models = list(executor.map(fit_fold, self.train_masks))
        self.models_path.write_bytes(pickle.dumps(models[:FOLD_COUNT]))

    def predict_rows(self) -> None:
        """Needs the models that an earlier `fit_booster` saved."""
        X = encode_categories(self.read_table("test"))
        y = sum(m.predict_proba(X)[:, 1] for m in pickle.loads(self.models_path.read_bytes()))
        X[["id"]].assign(y=y).to_csv(self.sets_directory / ".floor.csv", index=False)

    def run_study(self) -> None:
        all_masks = self.train_masks
        self.train_masks = (all_masks * 3)[:STUDY_FIT_COUNT]
        self.fit_booster()
        self.train_masks = all_masks

    def load_sets(self) -> None:
        import numpy as np

        self.oof, self.test_predictions = (
            np.array([np.load(path) for path in sorted(self.sets_directory.glob(pattern))])
            for pattern in ("*_oof.npy", "*_test.npy")
        )

    def score_sets(self) -> None:
        """An AUC costs one sort."""
        for values in self.oof:
            values.argsort()

    def save_sets(self) -> None:
        import numpy as np

        np.savez(self.sets_directory / ".floor.npz", self.oof, self.test_predictions)

    def run_climb(self) -> None:
        """One product with a gradient per step, for each fold and for all rows."""
        for _ in range(CLIMB_STEPS * (len(self.train_masks) + 1)):
            self.oof @ self.oof[0]

    def fit_linear(self) -> None:
        import numpy as np
        from sklearn.linear_model import LogisticRegression

        logits = np.log(self.oof / (1 - self.oof + 1e-7)).T
        for rows in (*self.train_masks, slice(None)):
            LogisticRegression().fit(logits[rows], self.y[rows])

    def fit_trees(self) -> None:
        from xgboost import XGBClassifier

        for rows in (*self.train_masks, slice(None)):
            XGBClassifier(n_estimators=20, max_depth=3).fit(self.oof.T[rows], self.y[rows])

    def drop_folds(self) -> None:
        """The array functions fit nothing per fold."""
        self.train_masks = []

    def write_submission(self) -> None:
        self.sample.to_csv(self.sets_directory / ".floor.csv", index=False)

    def draw_figures(self) -> None:
        from matplotlib.figure import Figure

        for _ in range(FIGURE_COUNT):
            figure = Figure(layout="constrained")
            figure.subplots().barh([f"set {index}" for index in range(20)], range(20))
            figure.savefig(self.sets_directory / ".floor.svg")

    def verify_bundle(self) -> None:
        """Archive the tables, and predict from a new interpreter as the notebook will."""
        directory = self.sets_directory.with_name("bundle")
        archive_path = directory.with_suffix(".zip")
        with zipfile.ZipFile(archive_path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for path in self.source.glob("*.csv"):
                archive.write(path, path.name)
        shutil.unpack_archive(archive_path, directory)
        arguments = [sys.executable, __file__, directory, self.sets_directory, "predict_rows"]
        subprocess.run(arguments, check=True, capture_output=True)

    def call_kaggle(self) -> None:
        """Only the import counts, since the service is on loopback."""


def encode_categories(table):
    return table.astype(dict.fromkeys(table.select_dtypes("str"), "category"))


def main(source: str, sets_directory: str, *steps: str) -> None:
    importlib.import_module("typer")
    floor = Floor(Path(source), Path(sets_directory))
    seconds = 0.0
    for step in steps:
        for module in MODULES_BY_STEP.get(step, ()):
            importlib.import_module(module)
        start_time = time.perf_counter()
        getattr(floor, step)()
        if step != "read_tables":
            seconds += time.perf_counter() - start_time
    print(seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
