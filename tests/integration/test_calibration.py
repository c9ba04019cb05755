"""The cross-validated score describes the submission, across sizes and time structures."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from calibration import (
    FIRST_STRUCTURED_SEED,
    MAX_ERROR_RATIO,
    MAX_Z_SCORE,
    generate_competition,
    run_competition,
)
from helpers import create_workspace, make_tables
from model_candidates import LEARNERS, TWO_FOLDS, make_candidates

import oofkit
from oofkit.features import Arithmetic, Crosses, TargetEncoding


def split_table(table, train_count, metric, settings=""):
    table = table.assign(id=np.random.default_rng(0).permutation(len(table)))
    tables = (table[:train_count], table[train_count:].drop(columns="y"), None)
    return create_workspace(tables, metric, settings=settings)


def make_dates(days):
    return pd.Timestamp("2021-01-01") + pd.to_timedelta(days, "D")


def compute_test_rmse(workspace, name, table):
    predictions = workspace.predictions(name).test[:, 0]
    return np.sqrt(np.mean(np.square(predictions - table.y[-len(predictions) :])))


@pytest.mark.parametrize("seed", [*range(10), FIRST_STRUCTURED_SEED, FIRST_STRUCTURED_SEED + 1])
def test_generated_competition_test_score_matches_baseline_and_cv(seed):
    competition = generate_competition(seed, max_rows=2500)
    outcome = run_competition(competition, Path("run"), is_fixed=True)
    assert outcome.error_ratio <= MAX_ERROR_RATIO, competition.description
    assert abs(outcome.z_score) <= MAX_Z_SCORE, competition.description


@pytest.mark.parametrize(
    ("model", "params", "train_count"),
    [
        ("lightgbm", {"learning_rate": 0.25}, 3000),
        ("lightgbm", {"learning_rate": 0.25, "num_leaves": 8}, 60_000),
        ("mlp", {"members": 1, "width": 32, "epochs": 25}, 3000),
        ("sparse-linear", {"penalty": 0.1, "number_scale": 1}, 3000),
    ],
)
def test_refit_under_time_folds_learns_from_the_latest_rows(model, params, train_count):
    rng = np.random.default_rng(0)
    indices = np.arange(int(1.05 * train_count))
    x = rng.normal(size=len(indices))
    is_new = indices >= 0.92 * train_count
    table = pd.DataFrame({"date": make_dates(indices * 200 // train_count), "x": x})
    table["plant"] = np.where(is_new, "new", rng.choice(["a", "b"], len(x)))
    table["y"] = x + 3 * is_new + rng.normal(0, 0.3, len(x))
    workspace = split_table(table, train_count, "rmse")
    workspace.train(model, params=params)
    assert compute_test_rmse(workspace, model, table) < 0.8


@pytest.mark.parametrize("month_format", [None, "number", "name"])
def test_time_folds_within_one_year_do_not_learn_a_trend_as_a_season(month_format):
    rng = np.random.default_rng(0)
    days = np.arange(4000) // 10
    table = pd.DataFrame({"date": make_dates(days), "x": rng.normal(size=len(days))})
    if month_format:
        dates = table.date.dt
        table["month"] = dates.month if month_format == "number" else dates.month_name()
    table["y"] = days / 50 + table.x + rng.normal(0, 0.3, len(days))
    workspace = split_table(table, 3650, "rmse", 'folds = { kind = "time", column = "date" }\n')
    names = workspace.train("lightgbm", params={"learning_rate": 0.2}).record.feature_names
    assert [name for name in names if "month" in name or "of year" in name] == []
    assert "date month" in " ".join(workspace.competition.summary)
    # The year's mean level is 4 below test's, and last January's is 7 below.
    assert compute_test_rmse(workspace, "lightgbm", table) < 1.5


def test_time_folds_over_three_years_keep_the_month():
    days = np.arange(1200)
    table = pd.DataFrame({"date": make_dates(days), "x": days % 5, "y": days % 2})
    workspace = split_table(table.assign(month=table.date.dt.month), 1100, "auc")
    assert {"month", "date month"} <= {*workspace.train("ridge").record.feature_names}


@pytest.mark.parametrize(
    ("frequency", "step_count", "horizon"), [("D", 350, 28), ("D", 450, 14), ("W", 54, 4)]
)
def test_forecast_of_a_trend_over_about_one_year_beats_the_last_value(
    frequency, step_count, horizon
):
    rates = np.linspace(20, 200, 5)[:, None] * np.ones(step_count + horizon)
    totals = np.random.default_rng(0).poisson(rates).cumsum(axis=1) + 1000
    dates = pd.date_range("2021-01-01", periods=step_count + horizon, freq=frequency)
    table = pd.DataFrame({"date": dates.repeat(5), "shop": np.resize([*"abcde"], totals.size)})
    table["y"] = totals.T.ravel()
    workspace = split_table(table, 5 * step_count, "rmse")
    workspace.train("seasonal-linear")
    naive_error = np.sqrt(np.mean(np.square(totals[:, step_count:] - totals[:, [step_count - 1]])))
    assert compute_test_rmse(workspace, "seasonal-linear", table) < naive_error


@pytest.mark.parametrize(
    ("metric", "chance_score"), [("auc", 0.5), ("gini", 0), ("spearman", 0), ("pearson", 0)]
)
@pytest.mark.parametrize(
    "folds",
    [
        '{ kind = "time", column = "day" }',
        '{ kind = "group", column = "day", repeats = 3 }',
        '{ kind = "plain" }',
    ],
)
def test_constant_under_any_folds_scores_at_chance(folds, metric, chance_score):
    rng = np.random.default_rng(0)
    days = np.arange(700) // 20
    table = pd.DataFrame({"day": days, "x": rng.normal(size=700)})
    table["y"] = (rng.random(700) < days / 35).astype(int)
    workspace = split_table(table, 600, metric, f"folds = {folds}\n")
    assert workspace.train("constant").score == pytest.approx(chance_score, abs=0.01)


def test_custom_rank_metric_under_time_folds_does_not_reward_drift():
    from sklearn.metrics import roc_auc_score

    rng = np.random.default_rng(0)
    days = np.arange(2200) // 20
    table = pd.DataFrame({"date": make_dates(days), "x": rng.normal(size=2200)})
    table["y"] = (rng.random(2200) < days / 120).astype(int)
    metric = oofkit.custom_metric(roc_auc_score, greater_is_better=True, needs="probability")
    workspace = oofkit.Workspace(split_table(table, 2000, "auc").path, metric=metric)
    assert workspace.train("constant").score == pytest.approx(0.5)


@pytest.mark.parametrize("repeat_count", [1, 6])
def test_stack_of_a_noise_target_scores_at_chance(repeat_count):
    values = np.random.default_rng(repeat_count).normal(size=(600, 6))
    table = pd.DataFrame(values, columns=[*"abcde", "y"])
    settings = f'folds = {{ kind = "plain", repeats = {repeat_count} }}\n'
    workspace = split_table(table, 300, "r2", settings)
    workspace.run(models=make_candidates(["ridge", "lightgbm", "constant"]))
    scores = {record.name: record.score for record in workspace.board()}
    assert -0.1 < scores["linear"] < 0.02
    assert -0.1 < scores["stack"] < 0.02
    test = table[300:].assign(id=range(300))
    expected = workspace.predictions("linear").test[:, 0]
    np.testing.assert_allclose(workspace.predict(test, "linear").y, expected, atol=1e-6)


def test_every_model_and_ensembler_under_pinball_loss_covers_the_quantile():
    tables = make_tables("regression", row_count=900)
    workspace = create_workspace(tables, "pinball@0.9", settings=TWO_FOLDS)
    workspace.run(models=make_candidates())
    coverages = {
        name: np.mean(tables[0].y <= workspace.predictions(name).oof[:, 0])
        for name in (*LEARNERS, "linear", "stack")
    }
    assert {name: value for name, value in coverages.items() if not 0.75 < value < 0.97} == {}


def test_encoders_after_a_transformer_of_neighbor_labels_do_no_harm():
    class LeaveOneOutMean:
        def fit(self, X, y):
            self.rows_ = X[["site", "a"]].assign(label=np.asarray(y))
            return self

        def transform(self, X):
            pairs = X[["site", "a"]].reset_index().merge(self.rows_, on="site")
            means = pairs[pairs.a_x != pairs.a_y].groupby("index").label.mean()
            return X.assign(neighbors=means)

    rng = np.random.default_rng(0)
    sites = rng.integers(200, size=2400)
    table = pd.DataFrame({"site": [f"s{site}" for site in sites], "a": rng.normal(size=2400)})
    table["y"] = (table.a + rng.normal(size=200)[sites] + rng.logistic(size=2400) > 0).astype(int)
    workspace = split_table(table, 2000, "logloss", TWO_FOLDS)
    options = {"params": {"rounds": 40, "num_leaves": 6, "learning_rate": 0.08}}
    encoders = [TargetEncoding(), Crosses(), Arithmetic()]
    plain = workspace.train("lightgbm", "plain", features=[LeaveOneOutMean()], **options)
    rich = workspace.train("lightgbm", "rich", features=[LeaveOneOutMean(), *encoders], **options)
    assert rich.score < 1.1 * plain.score


@pytest.mark.parametrize("separator", [" ", "|", ";", "_"])
@pytest.mark.parametrize("token_counts", [[1, 2, 3], [2]])
def test_short_delimited_text_is_a_feature(separator, token_counts):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=900)
    words = ["".join(rng.choice([*"abcdefgh"], 6)) for _ in range(80)]

    def make_value(label):
        others = rng.choice(words[20:], rng.choice(token_counts) - 1)
        return separator.join(rng.permutation([words[10 * label + rng.integers(10)], *others]))

    table = pd.DataFrame({"tags": [*map(make_value, labels)], "y": labels})
    assert split_table(table, 700, "accuracy", TWO_FOLDS).train("sparse-linear").score > 0.95
