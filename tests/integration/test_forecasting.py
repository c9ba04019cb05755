"""Forecasts extrapolate, and read no target after their origin."""

import numpy as np
import pandas as pd
import pytest
from helpers import create_workspace, make_workspace
from panels import get_panel, make_panel, split_panel
from sklearn.linear_model import Ridge

from oofkit import Candidate, OofkitError
from oofkit.forecasting.history import LagFeatures

PARAMS = {"rounds": 30, "learning_rate": 0.2, "num_leaves": 8}
CANDIDATES = [
    Candidate("seasonal-linear"),
    Candidate("lightgbm", params=PARAMS),
    Candidate("lightgbm", "residual", params=PARAMS, start_from="seasonal-linear"),
    Candidate(Ridge(), "ridge-lags", features=LagFeatures()),
]
UNIVARIATE_MODELS = ["theta", "damped-trend", "window-linear", "window-mlp"]
SETTINGS = "folds = { count = 2 }\n"


def train_models(table, candidates, name="ws", metric="mae", **options):
    tables, y_test = split_panel(table, **options)
    workspace = create_workspace(tables, metric, name, SETTINGS)
    workspace.train_all(candidates)
    return workspace, y_test


def get_test_error(workspace, name, y_test):
    return np.abs(workspace.predictions(name).test[:, 0] - y_test).mean()


def test_forecast_of_growing_series_beats_seasonal_naive():
    workspace, y_test = train_models(make_panel(), [*CANDIDATES, "seasonal-naive"])
    baseline_error = get_test_error(workspace, "seasonal-naive", y_test)
    for name in [*(candidate.name for candidate in CANDIDATES), "linear"]:
        assert get_test_error(workspace, name, y_test) < 0.6 * baseline_error, name
    assert "date" not in workspace.show("lightgbm").record.importance


def test_univariate_models_beat_seasonal_naive_and_reach_later_dates():
    table = make_panel(step_count=167)
    table["y"] /= 1 + 0.1 * table.pop("promotion")
    workspace, y_test = train_models(table[: 160 * 6], [*UNIVARIATE_MODELS, "seasonal-naive"])
    baseline_error = get_test_error(workspace, "seasonal-naive", y_test)
    later = table[160 * 6 :]
    for name in UNIVARIATE_MODELS:
        assert get_test_error(workspace, name, y_test) < 0.75 * baseline_error, name
        predictions = workspace.predict(later.drop(columns="y"), name=name).y.to_numpy()
        assert np.abs(predictions / later.y - 1).mean() < 0.1, name


def test_univariate_models_forecast_the_quantile_of_a_pinball_loss():
    table = make_panel(step_count=300).drop(columns="promotion")
    table["y"] = np.random.default_rng(0).normal(100, 10, len(table))
    workspace, _ = train_models(table, UNIVARIATE_MODELS, metric="pinball@0.9")
    for name in UNIVARIATE_MODELS:
        assert workspace.predictions(name).test.mean() == pytest.approx(112.8, abs=5), name


def test_theta_forecasts_discontinued_and_launched_series():
    table = make_panel(step_count=300)
    steps, series = np.divmod(table.id, 6)
    rates = np.select([series == 0, series == 1], [3 * (steps < 200), 3 * (steps > 265)], 3)
    table["y"] = np.random.default_rng(0).poisson(rates)
    workspace, _ = train_models(table, ["theta"], metric="rmse")
    means = workspace.predictions("theta").test.reshape(-1, 6).mean(axis=0)
    assert means == pytest.approx([0, 3, 3, 3, 3, 3], abs=0.6)


def test_seasonal_naive_repeats_the_last_season():
    table = make_panel()
    workspace, _ = train_models(table, ["seasonal-naive"])
    expected = np.tile(table.y[-21 * 6 : -14 * 6], 2)
    assert workspace.predictions("seasonal-naive").test[:, 0] == pytest.approx(expected)


def test_changing_targets_after_an_origin_changes_none_of_its_predictions():
    table = make_panel()
    candidates = [*CANDIDATES, *map(Candidate, ["seasonal-naive", "theta", "window-linear"])]
    workspace, _ = train_models(table, candidates, gap=2)
    folds = workspace.competition.folds
    origin = table.date[np.argmax(folds == 1)] - pd.Timedelta(days=3)
    changed_table = table.assign(y=table.y.where(table.date <= origin, 3 * table.y + 50))
    changed, _ = train_models(changed_table, candidates, "changed", gap=2)
    for candidate in candidates:
        before, after = (ws.predictions(candidate.name) for ws in (workspace, changed))
        assert (before.oof[folds == 1] == after.oof[folds == 1]).all(), candidate.name
        assert (before.test != after.test).all(), candidate.name


def test_lag_features_of_a_training_row_ignore_current_and_later_targets():
    competition = create_workspace(split_panel(make_panel(), gap=2)[0], "mae").competition
    X = competition.train
    frames = []
    for y in (competition.y, np.where(X.index < 600, competition.y, 0)):
        transformer = LagFeatures()
        transformer.set_panel(get_panel(competition))
        frames.append(transformer.fit(X, y).transform(X))
    pd.testing.assert_frame_equal(frames[0][:618], frames[1][:618])
    assert not frames[0][618:].equals(frames[1][618:])


@pytest.mark.parametrize("kind", ["negative", "intermittent", "new series"])
def test_forecast_of_irregular_series_beats_constant(kind):
    table = make_panel("MS" if kind == "negative" else "D")
    if kind == "negative":
        table["y"] = np.log(table.y) - 6
    elif kind == "intermittent":
        table["y"] = np.random.default_rng(0).poisson(table.y / 1500)
    else:
        table = table[(table.id % 6 != 3) | (table.id >= 146 * 6)]
    workspace, y_test = train_models(table, [*CANDIDATES[:2], "constant"], metric="rmse")
    baseline_error = get_test_error(workspace, "constant", y_test)
    for candidate in CANDIDATES[:2]:
        ratio = get_test_error(workspace, candidate.name, y_test) / baseline_error
        assert ratio < (0.85 if kind == "intermittent" else 0.2), candidate.name


def test_forecast_with_country_column_follows_a_moving_holiday():
    table = make_panel(step_count=1600).query("item == 1")
    table["shop"] = table.shop.map(
        {"north": "Norway", "south": "England", "west": "Czech Republic"}
    )
    good_fridays = ["2019-04-19", "2020-04-10", "2021-04-02", "2022-04-15", "2023-04-07"]
    is_holiday = table.date.isin(pd.to_datetime(good_fridays))
    table["y"] = table.y / 1.006 ** (table.id // 6) * (1 + is_holiday)
    workspace, y_test = train_models(table, ["seasonal-linear"], horizon=60)
    predictions = workspace.predictions("seasonal-linear").test[:, 0]
    is_holiday = is_holiday[-len(y_test) :]
    assert predictions[is_holiday] == pytest.approx(y_test[is_holiday], rel=0.15)


def test_predict_in_new_process_matches_test_and_reaches_later_dates(python):
    table = make_panel(step_count=170)
    workspace, _ = train_models(table[: 160 * 6], CANDIDATES)
    rows = table[146 * 6 :].drop(columns="y")
    rows[::-1].to_csv("later.csv", index=False)
    python(
        "-m",
        "oofkit",
        "predict",
        "later.csv",
        "--dir",
        "ws",
        "--name",
        "linear",
        "--output",
        "out.csv",
    )
    predictions = pd.read_csv("out.csv").y.to_numpy()[::-1]
    assert predictions[:84] == pytest.approx(workspace.predictions("linear").test[:, 0], rel=1e-5)
    assert np.abs(predictions[84:] / table.y[160 * 6 :] - 1).mean() < 0.06


def test_predict_with_observed_targets_forecasts_from_the_later_origin():
    table = make_panel(step_count=216)
    steps, series = np.divmod(table.id, 6)
    # Only the observed rows show that one series has fallen, and they fill a model's window.
    walk = np.exp(np.random.default_rng(0).normal(0, 0.02, (216, 6)).cumsum(axis=0)).ravel()
    table["y"] *= walk * np.where((series == 5) & (steps >= 150), 0.5, 1)
    candidates = [*CANDIDATES[:3], Candidate("theta", log_target=True)]
    candidates += map(Candidate, ["window-linear", "seasonal-naive"])
    workspace, _ = train_models(table[steps < 160], candidates)
    rows = table[steps >= 140].assign(y=table.y.where(steps < 209))
    is_later = rows.y.isna().to_numpy()
    for name in [*(candidate.name for candidate in candidates), "linear"]:
        before = workspace.predict(rows.drop(columns="y"), name=name).y.to_numpy()
        after = workspace.predict(rows, name=name).y.to_numpy()
        assert (after == before)[~is_later].all(), name
        errors = np.abs(after[is_later] / table.y[steps >= 209] - 1)
        assert errors.mean() < 0.1, name
        errors_before = np.abs(before[is_later] / table.y[steps >= 209] - 1)
        assert errors[series == 5].mean() < 0.3 * errors_before[series == 5].mean(), name


def test_predict_with_targets_up_to_different_steps_uses_one_origin_per_series():
    table = make_panel(step_count=180)
    steps, series = np.divmod(table.id, 6)
    workspace, _ = train_models(table[steps < 160], ["seasonal-naive"], metric="rmsle")
    origins = np.array([145, 150, 160, 160, 165, 170])[series]
    rows = table.assign(y=table.y.where(steps <= origins))[steps <= origins + 7]
    predictions = workspace.predict(rows[::-1], name="seasonal-naive").y.to_numpy()[::-1]
    assert predictions[rows.y.isna()] == pytest.approx(table.y[rows.id[rows.y.isna()] - 42])


def test_predict_with_observed_counts_reads_their_absent_rows_as_zeros():
    table = make_panel(step_count=174)
    steps = table.id // 6
    table["y"] = np.random.default_rng(0).poisson(1, len(table))
    is_listed = (table.y > 0) | steps.between(146, 159)
    workspace, _ = train_models(table[is_listed & (steps < 160)], [Candidate("seasonal-naive")])
    rows = table.assign(y=table.y.where(steps < 167))[(table.y > 0) | (steps >= 167)]
    predictions = workspace.predict(rows, name="seasonal-naive").y
    assert predictions[-42:].tolist() == table.y[-84:-42].tolist()


def test_seasonal_model_outside_a_forecast_is_refused():
    with pytest.raises(OofkitError, match="needs a forecasting competition"):
        make_workspace("regression").train("seasonal-linear")


def test_series_that_end_at_different_steps_are_forecast_from_separate_origins():
    table = make_panel()
    steps, series = np.divmod(table.id, 6)
    table["date"] -= pd.to_timedelta(30 * series, "D")
    train, test = table[steps < 146], table[steps >= 146]
    tables = train, test.drop(columns="y"), test[["id"]].assign(y=0)
    workspace = create_workspace(tables, "mae", settings=SETTINGS)
    workspace.train("seasonal-naive")
    predictions = workspace.predictions("seasonal-naive")
    assert predictions.test[:, 0] == pytest.approx(np.tile(train.y[-42:], 2))
    assert predictions.oof[-84:, 0] == pytest.approx(np.tile(train.y[-126:-84], 2))


def test_new_series_gets_the_level_of_series_with_its_attribute():
    table = make_panel()
    table["y"] /= table["item"]
    table["item"] = table.id % 6
    table = table[(table["item"] != 5) | (table.id >= 146 * 6)]
    workspace, y_test = train_models(table, ["seasonal-linear"])
    predictions = workspace.predictions("seasonal-linear").test[5::6, 0]
    assert predictions == pytest.approx(y_test[5::6], rel=0.2)


@pytest.mark.parametrize(("metric", "lag", "power"), [("mase", 7, 1), ("rmsse", 1, 2)])
def test_scaled_error_divides_by_the_changes_before_each_origin(metric, lag, power):
    table = make_panel()
    workspace, _ = train_models(table, ["seasonal-naive"], metric=metric)
    y = table.y.to_numpy().reshape(-1, 6)
    ratios = []
    for start in (118, 132):
        errors = np.abs(y[start : start + 14] - np.tile(y[start - 7 : start], (2, 1))) ** power
        scales = np.abs(y[lag:start] - y[: start - lag]) ** power
        ratios.append((errors.mean(axis=0) / scales.mean(axis=0)) ** (1 / power))
    assert workspace.show("seasonal-naive").record.score == pytest.approx(np.mean(ratios), rel=1e-5)


def test_scaled_error_outside_a_forecast_is_refused():
    tables, _ = split_panel(make_panel().drop(columns="shop"))
    with pytest.raises(OofkitError, match="mase needs a forecast"):
        _ = create_workspace(tables, "mase").competition
