"""Every registered model, encoder and ensembler predicts its test predictions from saved state."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import create_workspace, make_tables
from model_candidates import ALL_ENCODERS, LEARNERS, TWO_FOLDS, make_candidates

from oofkit import Candidate, features
from oofkit.ensembles import ENSEMBLERS
from oofkit.features.base import VectorizerOption

PREDICT_SCRIPT = """
import logging, numpy, oofkit, pandas
logging.basicConfig()
workspace = oofkit.Workspace("moved")
test = pandas.read_csv("moved/data/test.csv")
for record in workspace.board():
    for label, rows in (("shuffled", test.sample(frac=1, random_state=0)), ("ten", test[5:15])):
        workspace.predict(rows, record.name).to_csv(f"{record.name}.{label}.csv", index=False)
"""


def list_feature_steps():
    """Return an instance of each exported encoder and option that needs no download."""
    classes = [getattr(features, name) for name in features.__all__]
    bases = (features.Encoder, VectorizerOption)
    return [
        step()
        for step in classes
        if isinstance(step, type)
        and issubclass(step, bases)
        and step not in (*bases, features.TextEmbeddings)
    ]


def make_mixed_tables(task):
    train, test, sample = make_tables(task, row_count=240)
    rng = np.random.default_rng(0)
    for table in (train, test):
        shops = rng.integers(0, 30, len(table))
        table["shop"] = shops
        table["seat"] = [f"{'AB'[shop % 2]}/{rng.integers(50)}" for shop in shops]
        table["review"] = [f"shop {shop} was {rng.choice(['good', 'bad'])}" for shop in shops]
        table["date"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(shops * 3, "D")
        table["b"] = table.b.mask(shops == 3)
    if task == "regression":
        train["y"] += 3 * np.sin(train.shop * 99)
    return train, test, sample


@pytest.mark.parametrize(
    ("task", "metric", "names"),
    [("regression", "rmse", LEARNERS), ("multiclass", "logloss", ["logistic", "lightgbm"])],
    ids=["regression", "multiclass"],
)
def test_predict_in_a_new_process_reproduces_the_test_predictions(task, metric, names, python):
    train, test, sample = make_mixed_tables(task)
    workspace = create_workspace((train, test, sample), metric, settings=TWO_FOLDS)
    # The model "rule" reads its first column as the prediction, so it needs class indices there.
    candidates = [
        *make_candidates(["constant", *names], features=ALL_ENCODERS),
        Candidate("rule", features=lambda table: table[["shop"]] % 3),
        *(
            Candidate("logistic", type(step).__name__, features=step)
            for step in list_feature_steps()
        ),
        Candidate("lightgbm", "margin", start_from="logistic", refit=True, seeds=2, max_columns=9),
        Candidate("knn", "log", log_target=task == "regression"),
    ]
    assert len(workspace.train_all(candidates)) == len(candidates)
    members = ["logistic", "lightgbm", "margin"]
    for name, ensembler in ENSEMBLERS.items():
        workspace.ensemble(ensembler(), members, name=f"{name}-ensemble")
    workspace.stack(members, name="stack-with-features", features=True)
    expected_by_name = {
        record.name: pd.DataFrame(workspace.predictions(record.name).test, test.id)
        for record in workspace.board()
    }
    assert len(expected_by_name) > len(candidates) + len(ENSEMBLERS)
    columns = ["y"] if task == "regression" else workspace.competition.evaluator.targets[0].classes
    shutil.move(workspace.path, "moved")

    assert "refitted" not in python("-c", PREDICT_SCRIPT).stderr
    for name, expected in expected_by_name.items():
        for label, row_count in (("shuffled", len(test)), ("ten", 10)):
            predictions = pd.read_csv(Path(f"{name}.{label}.csv"), index_col="id")[list(columns)]
            assert len(predictions) == row_count
            np.testing.assert_allclose(
                predictions, expected.loc[predictions.index], rtol=1e-5, atol=1e-5, err_msg=name
            )
