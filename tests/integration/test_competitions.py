"""From a competition's tables to a valid submission, on the right folds."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import (
    METRIC_BY_TASK,
    QUICK_PARAMS,
    SHARED_DIRECTORY,
    create_workspace,
    make_tables,
    make_workspace,
    read_submission,
    requires_shared_data,
    write_tables,
)

from oofkit import Candidate, Workspace, custom_metric

METRIC_BY_COMPETITION = {
    "titanic": "accuracy",
    "house-prices": "rmsle",
    "spaceship-titanic": "accuracy",
    "bike-sharing-demand": "rmsle",
    "playground-series-s3e26": "logloss",
    "playground-series-s3e5": "qwk",
    "playground-series-s5e3": "auc",
    "playground-series-s4e2": "accuracy",
    "playground-series-s3e13": "map@3",
    "playground-series-s4e3": "auc",
    "mercedes-benz-greener-manufacturing": "r2",
    "walmart-recruiting-store-sales-forecasting": "mae",
}
WALMART_SETTINGS = """
id_from = ["Store", "Dept", "Date"]
weight = "IsHoliday"
weight_values = { true = 5 }
join = [{ file = "stores.csv", on = "Store" }, { file = "features.csv", on = ["Store", "Date"] }]
"""


@pytest.mark.parametrize("task", METRIC_BY_TASK)
def test_run_of_each_task_builds_every_ensemble_and_a_submission(cli, task):
    train, test, sample = make_tables(task)
    sample = sample[::-1]
    source = write_tables(Path("files"), train, test, sample)
    cli("run", source, "--dir", "ws", "--metric", METRIC_BY_TASK[task], "--models", "logistic,knn")
    workspace = Workspace("ws")
    leaderboard = json.loads(cli("board", "--dir", "ws", "--json").stdout)
    names = {row["name"] for row in leaderboard}
    assert names == {"logistic", "knn", "blend", "climb", "linear", "stack"}
    submission = read_submission(workspace)
    assert [*submission] == [*sample]
    assert submission.id.tolist() == sample.id.astype(str).tolist()
    values = submission["high" if task == "multiclass" else "y"].astype(float).to_numpy()
    assert np.corrcoef(values[::-1], test.a)[0, 1] > 0.6
    baseline = workspace.train("constant", reference=True).record.cv_score
    for record in workspace.board():
        assert record.exclusion_reason or record.cv_score.compare(baseline).is_significant


@pytest.mark.parametrize(
    "labels",
    [("1", "3", "6"), ("no", "None", "NA"), ("False", "True"), ("01", "02"), ("a, b", 'c"')],
)
def test_submission_with_labels_keeps_their_spelling(labels):
    train, test, sample = make_tables()
    train["y"] = pd.cut(train.a, len(labels), labels=labels)
    workspace = create_workspace((train, test, sample.assign(y=labels[0])), "accuracy")
    assert workspace.train("lightgbm", params=QUICK_PARAMS).score > 0.9
    submitted = read_submission(workspace).y
    assert submitted[test.a.idxmin()] == labels[0]
    assert submitted[test.a.idxmax()] == labels[-1]


def test_submission_with_ranking_lists_most_probable_label_first():
    train, test, _ = make_tables("multiclass")
    workspace = create_workspace((train, test, test[["id"]].assign(y="low mid")), "map@2")
    workspace.train("logistic")
    submitted = read_submission(workspace).y
    assert submitted[test.a.idxmin()] == "low mid"
    assert submitted[test.a.idxmax()] == "high mid"


def test_submission_with_single_row_class_keeps_its_column():
    train, test, sample = make_tables("multiclass")
    train["y"] = ["rare", *train.y[1:]]
    sample = sample.assign(rare=0).add_prefix("y_").rename(columns={"y_id": "id"})
    workspace = create_workspace((train, test, sample), "logloss")
    boosters = [Candidate(name, params=QUICK_PARAMS) for name in ("lightgbm", "xgboost")]
    workspace.train_all([*boosters, "logistic", "splines", "kernel"])
    assert workspace.predictions("linear").oof.shape == (300, 4)
    submission = read_submission(workspace).drop(columns="id").astype(float)
    assert np.allclose(submission.sum(axis=1), 1)
    assert submission.y_rare.mean() < 0.05


def test_train_under_rmsle_fits_logarithms_and_stores_values():
    train, test, sample = make_tables("regression")
    train["y"] = np.expm1(train.y - 10)
    workspace = create_workspace((train, test, sample), "rmsle")
    score = workspace.train("logistic").score
    errors = np.log1p(workspace.predictions("logistic").oof[:, 0]) - np.log1p(train.y)
    assert score == pytest.approx(np.sqrt((errors**2).mean()))
    assert score < 0.8


def test_train_with_weights_uses_them_in_score_and_fit():
    train, test, sample = make_tables("regression")
    train["w"] = np.where(train.id % 2, 1000, 1)
    train["y"] += 10 * (train.id % 2)
    workspace = create_workspace((train, test, sample), "mae", settings='weight = "w"\n')
    score = workspace.train("logistic").score
    errors = (workspace.predictions("logistic").oof[:, 0] - train.y).abs()
    assert score == pytest.approx(np.average(errors, weights=train.w))
    assert score < 1


def test_train_with_custom_metric_reports_its_value():
    def compute_max_error(y_true, y_pred):
        return abs(y_true - y_pred).max()

    metric = custom_metric(compute_max_error, greater_is_better=False, needs="value")
    workspace = Workspace(make_workspace("regression").path, metric=metric)
    score = workspace.train("logistic").score
    oof = workspace.predictions("logistic").oof[:, 0]
    assert score == compute_max_error(workspace.competition.y, oof)


def test_download_with_two_possible_targets_stops_and_names_both(cli):
    train, test, _ = make_tables("several")
    source = write_tables(Path("files"), train, test, None)
    cli("download", source, "--dir", "ws", expected_error="The target could be y or z")
    cli("download", source, "--dir", "ws", "--target", "z", expected_error="never guessed")
    cli("run", "--dir", "ws", "--metric", "auc", "--models", "knn")
    assert [*read_submission(Workspace("ws"))] == ["id", "z"]


def test_train_with_group_folds_cannot_memorize_groups():
    train, test, sample = make_tables(row_count=600)
    outcomes = np.arange(60) % 2  # Neighboring patients do not predict each other.
    train = train.assign(patient=train.id // 10, y=outcomes[train.id // 10])
    train["height"] = np.sin(train.patient * 99)
    test = test.assign(patient=test.id // 10, height=0)
    workspace = create_workspace((train, test, sample), "auc")
    assert train.groupby(workspace.competition.folds).patient.nunique().sum() == 60
    assert workspace.train("forest", params={"n_estimators": 30}).score < 0.75


def test_run_with_time_folds_trains_on_earlier_rows_and_refits(cli):
    train, test, sample = make_tables("regression")
    for table in (train, test):
        table["date"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(table.id // 5, "D")
    train = train.assign(y=train.y + train.id / 10).sample(frac=1, random_state=0)
    source = write_tables(Path("files"), train, test, sample)
    assert "folds follow time" in cli("download", source, "--dir", "ws", "--metric", "rmse").output
    workspace = Workspace("ws")
    workspace.run(models=[Candidate("constant"), "logistic"])
    predictions = workspace.predictions("constant")
    folds = workspace.competition.folds
    for fold in range(5):
        is_earlier = train.date < train.date[folds == fold].min()
        assert predictions.oof[folds == fold] == pytest.approx(train.y[is_earlier].mean())
    assert predictions.test == pytest.approx(train.y.mean())
    ensemble = workspace.predictions("climb")
    assert not ensemble.covered.all()
    assert np.isnan(ensemble.oof[~ensemble.covered]).all()
    errors = (ensemble.oof[:, 0] - train.y)[ensemble.covered]
    assert workspace.show("climb").record.score == pytest.approx(np.sqrt((errors**2).mean()))


def test_train_with_side_table_and_composite_id_matches_sample():
    train, test, sample = make_tables("regression")
    sample["id"] = test.colour + "_" + test.id.astype(str)
    shops = pd.concat([train, test])[["id", "a"]].rename(columns={"id": "shop"})
    train, test = (t.drop(columns="a").rename(columns={"id": "shop"}) for t in (train, test))
    settings = 'id_from = ["colour", "shop"]\njoin = [{file = "shops.csv", on = "shop"}]\n'
    workspace = create_workspace((train, test, sample), "rmse", settings=settings)
    shops[::-1].to_csv(workspace.path / "data" / "shops.csv", index=False)
    assert workspace.train("logistic").score < 0.8
    assert read_submission(workspace).id.tolist() == sample.id.tolist()


def test_train_with_partly_missing_targets_uses_each_targets_rows():
    train, test, sample = make_tables("regression")
    train["z"] = (3 * train.b).where(train.id % 10 == 0)
    workspace = create_workspace((train, test, sample.assign(z=0)), "rmse")
    workspace.train("logistic")
    assert len(workspace.competition.train) == len(train)
    assert "z (270 missing)" in "".join(workspace.competition.summary)
    assert np.corrcoef(read_submission(workspace).z.astype(float), test.b)[0, 1] > 0.95


def test_train_with_repeated_folds_averages_the_repeats():
    settings = 'folds = { kind = "plain", count = 3, repeats = 2 }\n'
    workspace = create_workspace(make_tables("regression"), "rmse", settings=settings)
    workspace.train("constant")
    competition = workspace.competition
    expected = np.zeros(len(competition.y))
    for split in competition.cv_plan:
        expected[split.validation_indices] += competition.y[split.train_indices].mean() / 2
    assert workspace.predictions("constant").oof[:, 0] == pytest.approx(expected)


@requires_shared_data
@pytest.mark.parametrize("name", METRIC_BY_COMPETITION)
def test_run_of_real_competition_matches_sample_and_beats_constant(name):
    source = SHARED_DIRECTORY / "competitions" / name
    workspace = Workspace.create(source, metric=METRIC_BY_COMPETITION[name])
    is_walmart = name.startswith("walmart")
    with (workspace.path / "competition.toml").open("a") as file:
        file.write(WALMART_SETTINGS if is_walmart else "")
    params = {"rounds": 12, "learning_rate": 0.25, "num_leaves": 8}
    result = workspace.train(
        "seasonal-linear" if is_walmart else Candidate("lightgbm", params=params)
    )
    baseline = workspace.train("constant", reference=True)
    assert result.record.cv_score.compare(baseline.record.cv_score).is_significant
    sample = pd.read_csv(next(source.glob("*ubmission*")), dtype=str)
    submission = read_submission(workspace)
    assert [*submission] == [*sample]
    assert submission.iloc[:, 0].equals(sample.iloc[:, 0])
