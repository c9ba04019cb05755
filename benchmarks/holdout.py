"""A labeled table, cut into a competition whose test answers are known."""

import numpy as np
import pandas as pd
from harness import Measurement, make_empty_directory, measure_oofkit
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error

TEST_FRACTION = 0.2


class Holdout:
    """Writes the competition's files to `source`. By default, random rows are the test set."""

    def __init__(
        self,
        name: str,
        table: pd.DataFrame,
        targets: list[str],
        metric: str,
        is_test: np.ndarray | None = None,
    ) -> None:
        self.targets = targets
        self.metric = metric
        self.source = make_empty_directory(f"{name}-source")
        if is_test is None:
            is_test = np.random.default_rng(0).random(len(table)) < TEST_FRACTION
        if metric == "auc":
            table = table.assign(**{t: pd.factorize(table[t], sort=True)[0] for t in targets})
        table = table.reset_index(drop=True).rename_axis("id")
        answers = pd.get_dummies(table[targets[0]]) if metric == "logloss" else table[targets]
        self._answers = answers[is_test].astype(float)
        table[~is_test].to_csv(self.source / "train.csv")
        table[is_test].drop(columns=targets).to_csv(self.source / "test.csv")
        (0 * self._answers + 0.5).to_csv(self.source / "sample_submission.csv")

    def compute_error(self, y_pred: np.ndarray) -> float:
        """Return the metric on the test rows, with AUC as its distance from 1."""
        y_true = self._answers.to_numpy().squeeze()
        if self.metric == "auc":
            return 1 - roc_auc_score(y_true, y_pred.squeeze())
        function = log_loss if self.metric == "logloss" else root_mean_squared_error
        return function(y_true, y_pred.squeeze())

    def run_search(self, seconds: int) -> tuple[float, Measurement]:
        """Return the test error of `oofkit run` in a new workspace, and the command's cost."""
        path = make_empty_directory(f"{self.source.name}-search") / "workspace"
        measurement = measure_oofkit(
            "run", self.source, "--dir", path, "--metric", self.metric, "--time", f"{seconds}s"
        )
        submission = pd.read_csv(path / "submission.csv", index_col=0)
        return self.compute_error(submission.loc[self._answers.index].to_numpy()), measurement
