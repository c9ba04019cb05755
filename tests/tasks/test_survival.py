"""Competitions whose target is a censored time."""

import numpy as np
import pandas as pd
import pytest
from helpers import QUICK_PARAMS, create_workspace, make_tables, make_workspace
from model_candidates import TWO_FOLDS

import oofkit
from oofkit import Candidate, OofkitError
from oofkit.features import TargetEncoding
from oofkit.metrics.concordance import compute_concordance

EVENT = 'event = "status"\n'
CANDIDATES = [
    Candidate("ridge", features=TargetEncoding()),
    Candidate("lightgbm", "two-part", params=QUICK_PARAMS, target_transform="two-part"),
    *(
        Candidate(model, f"{model}-{name}", params=QUICK_PARAMS, target_transform=name)
        for model, name in (("xgboost", "cox"), ("xgboost", "aft"), ("catboost", "aft"))
    ),
]


def make_survival_tables(row_count=400):
    """Return train, test and sample, and the test rows with their labels."""
    rng = np.random.default_rng(0)
    table = pd.concat(make_tables(row_count=row_count)[:2], ignore_index=True).drop(columns="y")
    event_times = rng.exponential(100 * np.exp(table.b - 1.5 * table.a))
    censoring_times = rng.uniform(0, 400, len(table))
    table["days"] = np.minimum(event_times, censoring_times).round()
    table["status"] = (event_times < censoring_times).astype(int)
    answers = table[row_count:]
    sample = answers[["id"]].assign(prediction=0.5)
    return (table[:row_count].copy(), answers.drop(columns=["days", "status"]), sample), answers


def load_competition(train=None, metric="concordance", settings=EVENT):
    tables, _ = make_survival_tables()
    train = tables[0].assign(**train or {})
    return create_workspace((train, *tables[1:]), metric, settings=settings).competition


def test_every_transform_ranks_test_rows_and_exports_the_same_risks(cli):
    tables, answers = make_survival_tables()
    workspace = create_workspace(tables, "concordance", settings=TWO_FOLDS)
    selection = workspace.run(models=CANDIDATES)
    labels = answers.days.to_numpy(), answers.status.to_numpy()
    for candidate in CANDIDATES:
        risks = workspace.predictions(candidate.name).test[:, 0]
        assert compute_concordance(*labels, risks) > 0.72, candidate.name
        assert 0.15 < risks.std() < 0.6, candidate.name
    submission = pd.read_csv(workspace.path / "submission.csv")
    test_score = compute_concordance(*labels, submission.prediction.to_numpy())
    assert test_score == pytest.approx(selection.record.cv_score.value, abs=0.06)
    cli("export", "--solution", "exported", "--dir", workspace.path)
    pd.testing.assert_frame_equal(
        oofkit.load_solution("exported").predict(tables[1]), submission, atol=1e-5
    )
    cli("report", "--dir", workspace.path)


def test_fold_after_relabeling_keeps_its_predictions():
    tables, _ = make_survival_tables()
    folds = np.arange(400) % 2
    tables[0]["fold"] = folds
    settings = EVENT + 'folds = { kind = "group", column = "fold", count = 2 }\n'
    workspace = create_workspace(tables, "concordance", settings=settings)

    def train_oof():
        workspace.train_all(CANDIDATES[:4])
        return np.hstack([workspace.predictions(c.name).oof for c in CANDIDATES[:4]])

    before = train_oof()
    tables[0].loc[folds == 1, ["days", "status"]] = [[5 * day + 1, 1] for day in range(200)]
    tables[0].to_csv(workspace.path / "data" / "train.csv", index=False)
    after = train_oof()
    assert (after[folds == 1] == before[folds == 1]).all()
    assert (after[folds == 0] != before[folds == 0]).any(axis=0).all()


def test_ensemble_labels_of_a_subset_ignore_the_other_rows():
    target = load_competition().evaluator.scoring_targets[0]
    subset = target.take(target.columns["time"] < 50)
    assert subset.y.mean() == pytest.approx(0)
    assert target.y[target.columns["time"] < 50].mean() > 0.1


def test_event_in_test_is_not_a_feature():
    (train, test, sample), _ = make_survival_tables()
    workspace = create_workspace(
        (train, test.assign(status=1), sample), "concordance", settings=EVENT
    )
    assert "status" not in workspace.competition.table


def test_row_without_an_event_is_excluded_and_words_are_read():
    competition = load_competition({"status": ["Event", "Censoring", "NA", "True"] * 100})
    assert competition.evaluator.columns["event"].tolist() == [1, 0, 1] * 100


def test_original_rows_are_trained_on():
    tables, _ = make_survival_tables()
    settings = TWO_FOLDS + 'original = "original.csv"\n'
    workspace = create_workspace(tables, "concordance", settings=settings)
    original = make_survival_tables(1500)[0][0].drop(columns="id")
    original.to_csv(workspace.path / "data" / "original.csv", index=False)
    options = {"params": QUICK_PARAMS, "target_transform": "two-part"}
    without = workspace.train("lightgbm", features=oofkit.Features(original="none"), **options)
    assert workspace.train("lightgbm", name="with", **options).score > without.score


def test_group_concordance_after_editing_its_train_only_column_scores_again():
    tables, _ = make_survival_tables()
    train = tables[0].assign(site=["north", "south"] * 200)
    workspace = create_workspace(
        (train, *tables[1:]), "concordance@site", settings='target = "days"\n'
    )
    first_score = workspace.train("ridge").score
    train.assign(site=np.where(train.a > 1, "north", "south")).to_csv(
        workspace.path / "data" / "train.csv", index=False
    )
    assert workspace.train("ridge").score < first_score


@pytest.mark.parametrize(
    ("columns", "metric", "settings", "message"),
    [
        ({"status": [1, 2] * 200}, "concordance", EVENT, "status in train.csv is not binary.* 2"),
        ({"status": [0, 1, 2, 3] * 100}, "concordance", "", "is binary: .*status holds 2"),
        ({"status": 0}, "concordance", EVENT, "every row is censored"),
        ({"days": -3}, "concordance", EVENT, "times of 0 or more"),
        ({"relapse": [0, 1] * 200}, "concordance", "", "could be status or relapse"),
        ({"status": 7, "censored": [0, 1] * 200}, "concordance", "", "by its name a censored row"),
        ({}, "concordance", 'event = "state"\n', "state"),
        ({}, "concordance", 'target = ["days", "status"]\n' + EVENT, "needs one target"),
        ({}, "rmse", EVENT, "which rmse ignores"),
    ],
)
def test_invalid_labels_are_refused_with_the_cause(columns, metric, settings, message):
    with pytest.raises(OofkitError, match=message):
        load_competition(columns, metric, settings)


@pytest.mark.parametrize(
    ("task", "message"),
    [("regression", "Unknown target_transform 'cox'"), ("binary", "has no target_transform")],
)
def test_survival_transform_on_another_target_is_refused(task, message):
    with pytest.raises(OofkitError, match=message):
        make_workspace(task).train("ridge", target_transform="cox")
