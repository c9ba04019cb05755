"""External predictions: pairing files, aligning rows, and the checks that exclude them."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import (
    SHARED_DIRECTORY,
    create_workspace,
    get_leaderboard_names,
    make_tables,
    make_workspace,
    requires_shared_data,
)
from scipy.special import expit, logit
from sklearn import ensemble
from sklearn.model_selection import cross_val_predict

from oofkit import Workspace

ROW_COUNT = 900


@pytest.fixture
def workspace():
    return make_workspace(row_count=ROW_COUNT)


def make_valid_predictions(seed):
    """Return OOF and test predictions that see the signal through their own noise."""
    rng = np.random.default_rng(seed)
    tables = make_tables(row_count=ROW_COUNT)[:2]
    return [expit(2 * t.a - t.b + rng.normal(0, 0.5, len(t))).to_numpy() for t in tables]


def save_pair(name, oof, test):
    Path("sets").mkdir(exist_ok=True)
    np.save(f"sets/{name}_oof.npy", oof)
    np.save(f"sets/{name}_test.npy", test)


def assert_stored_predictions(workspace, name, oof, test):
    predictions = workspace.predictions(name)
    assert predictions.oof[:, 0] == pytest.approx(oof)
    assert predictions.test[:, 0] == pytest.approx(test)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_add_shuffled_rows_are_aligned_by_id(workspace, suffix):
    oof, test = make_valid_predictions(0)
    train = pd.DataFrame({"ID": np.arange(900.0), "fold": 1, "y": workspace.competition.y})
    tables = {
        "oof_teammate": train.assign(pred=oof),
        "teammate_submission": pd.DataFrame({"id": np.arange(900, 1200), "y": test}),
    }
    for name, table in tables.items():
        getattr(table.sample(frac=1), f"to_{suffix}")(f"{name}.{suffix}", index=False)
    workspace.add(*(f"{name}.{suffix}" for name in tables))
    assert_stored_predictions(workspace, "teammate", oof, test)


def test_add_parquet_range_index_aligns_rows(workspace):
    oof, test = make_valid_predictions(0)
    for name, values, first_id in (("teammate_oof", oof, 0), ("teammate_test", test, ROW_COUNT)):
        ids = pd.RangeIndex(first_id, first_id + len(values), name="id")
        pd.DataFrame({"y": values}, ids)[::-1].to_parquet(f"{name}.parquet")
    workspace.add("teammate_oof.parquet", "teammate_test.parquet")
    assert_stored_predictions(workspace, "teammate", oof, test)


def test_add_wide_table_gives_a_record_per_column(workspace):
    columns = {f"m{seed}": np.concatenate(make_valid_predictions(seed)) for seed in range(3)}
    pd.DataFrame(columns).to_csv("all.csv", index_label="id")
    workspace.add("all.csv")
    assert get_leaderboard_names(workspace) == {"m0", "m1", "m2", "linear"}
    assert not any(record.verified_folds for record in workspace.board())


@pytest.mark.parametrize("test_value", [0.5, np.nan, None])
@pytest.mark.parametrize("model_count", [1, 3])
def test_add_wide_table_with_target_copy_loses_only_that_column(workspace, model_count, test_value):
    pairs = {f"m{seed}": make_valid_predictions(seed) for seed in range(model_count)}
    oof, test = (pd.DataFrame({name: pairs[name][i] for name in pairs}) for i in range(2))
    oof.insert(0, "model_x", workspace.competition.y)
    if test_value is not None:
        test.insert(0, "model_x", test_value)
    oof.to_csv("wide_oof.csv", index=False)
    test.to_csv("wide_test.csv", index=False)
    results = workspace.add("wide_oof.csv", "wide_test.csv")
    assert "model_x, which equals the target" in results[0].note
    for result, pair in zip(results, pairs.values(), strict=True):
        assert not result.record.exclusion_reason
        assert_stored_predictions(workspace, result.name, *pair)


def test_add_name_of_a_model_in_another_case_keeps_the_model(workspace):
    workspace.train("knn")
    save_pair("KNN", *make_valid_predictions(0))
    assert workspace.add("sets")[0].name == "KNN-outside"
    assert workspace.add("sets")[0].name == "KNN-outside"
    assert get_leaderboard_names(workspace) == {"knn", "KNN-outside", "linear"}


class SideEffectOnUnpickle:
    def __reduce__(self):
        return Path.touch, (Path("unpickled").resolve(),)


def test_add_invalid_sets_are_named_and_the_valid_ones_are_used(cli, workspace):
    for seed in range(3):
        save_pair(f"good{seed}", *make_valid_predictions(seed))
    oof, test = make_valid_predictions(9)
    save_pair("repeated", *make_valid_predictions(0))
    save_pair("shuffled", oof[::-1], test)
    save_pair("drifted", oof, test / 4)
    save_pair("leaky", 0.9 * workspace.competition.y + 0.1 * oof, test.round() * 0.9 + 0.1 * test)
    save_pair("short", oof[1:], test)
    save_pair("incomplete", np.r_[np.nan, oof[1:]], test)
    save_pair("objects", np.array([SideEffectOnUnpickle()] * ROW_COUNT), test)
    for part in ("oof", "test"):
        Path(f"sets/pickled_{part}.pkl").write_bytes(pickle.dumps(SideEffectOnUnpickle()))
    lines = cli("add", "sets", "--dir", "ws").stdout.splitlines()
    messages = dict(line.split(": ", 1) for line in lines if ": " in line)
    expected_reasons = {
        "repeated": "a duplicate of good0",
        "shuffled": "at chance",
        "drifted": "distributed unlike",
        "leaky": "too good",
        "short": "899 rows for the 900",
        "incomplete": "1 missing or infinite",
        "objects": "not a plain array",
        "pickled": "Pickles can run code",
    }
    for name, reason in expected_reasons.items():
        assert reason in messages[name]
    assert not Path("unpickled").exists()
    assert workspace.pick().record.members.keys() == {"good0", "good1", "good2"}
    assert workspace.board()[0].name != "leaky"
    assert "leaky" in workspace.blend(["leaky", "good0"]).weights


def test_add_logits_under_log_loss_are_excluded():
    workspace = make_workspace(row_count=ROW_COUNT, metric="logloss")
    save_pair("logits", *map(logit, make_valid_predictions(0)))
    assert "another scale" in workspace.add("sets")[0].record.exclusion_reason


@pytest.mark.parametrize(
    ("task", "metric"),
    [("binary", "auc"), ("binary", "average_precision"), ("regression", "spearman")],
)
def test_add_any_scale_under_a_rank_metric_keeps_its_score_and_is_ensembled(task, metric):
    workspace = make_workspace(task, ROW_COUNT, metric=metric)
    weak_score = workspace.train("ridge", features=lambda table: table[["b"]]).score
    for transform in (logit, lambda p: 100 * p, lambda p: (p / (1 - p)) ** 3):
        oof, test = map(transform, make_valid_predictions(0))
        save_pair("team", oof, test)
        (result,) = workspace.add("sets")
        assert not result.record.exclusion_reason
        assert result.record.score == workspace.competition.evaluator.score(oof[:, None]).value
        assert (workspace.predictions("team").test[:, 0].argsort() == test.argsort()).all()
        for combined in (workspace.linear(), workspace.climb()):
            assert combined.score > result.record.score - 0.01 > weak_score


@pytest.mark.parametrize("metric", ["auc", "map@3"])
def test_add_class_scores_under_a_rank_metric_keep_their_score(metric):
    train, test, sample = make_tables("multiclass", ROW_COUNT)
    workspace = create_workspace((train, test, sample if metric == "auc" else None), metric)
    slopes = [
        {"low": -1, "mid": 0, "high": 1}[name[2:]] for name in workspace.competition.output_names
    ]
    oof, test = (np.outer(logit(values), slopes) for values in make_valid_predictions(0))
    save_pair("team", oof, test)
    (result,) = workspace.add("sets")
    assert not result.record.exclusion_reason
    assert result.record.score == workspace.competition.evaluator.score(oof).value


def test_add_ranks_with_a_plausible_gain_under_a_rank_metric_are_eligible():
    train, test, sample = make_tables("regression", ROW_COUNT)
    rng = np.random.default_rng(1)
    hidden = rng.normal(0, 1.5, len(train) + len(test))
    train["y"] += hidden[: len(train)] + rng.normal(0, 2, len(train))
    workspace = create_workspace((train, test, sample), "spearman")
    baseline_score = workspace.train("ridge").score
    rows = pd.concat([train, test])
    save_pair("ranks", *np.split((2 * rows.a - rows.b + hidden).rank().to_numpy(), [len(train)]))
    record = workspace.add("sets")[0].record
    assert record.score > baseline_score + 0.05
    assert not record.exclusion_reason


def test_add_rescaled_leak_and_noise_are_still_excluded(workspace):
    oof, test = make_valid_predictions(0)
    save_pair("leaky", 90 * workspace.competition.y + 10 * oof, 90 * test.round() + 10 * test)
    save_pair("shuffled", logit(oof[::-1]), logit(test))
    leaky, shuffled = (result.record.exclusion_reason for result in workspace.add("sets"))
    assert "too good" in leaky
    assert "at chance" in shuffled


def test_add_single_leaky_set_is_excluded_until_trusted(workspace):
    oof, test = make_valid_predictions(0)
    save_pair("leaky", 0.9 * workspace.competition.y + 0.1 * oof, test.round())
    assert "too good" in workspace.add("sets")[0].record.exclusion_reason
    assert not (workspace.path / "submission.csv").exists()
    workspace.add("sets", trust=True)
    assert workspace.pick().record.name == "leaky"


def test_add_in_sample_predictions_are_excluded_and_cross_validated_ones_are_not():
    train, test, sample = make_tables("regression", ROW_COUNT)
    train["y"] += np.random.default_rng(1).normal(0, 3, ROW_COUNT)
    workspace = create_workspace((train, test, sample), "rmse")
    models = {
        "forest": ensemble.RandomForestRegressor(20, min_samples_leaf=8, random_state=0),
        "boosting": ensemble.GradientBoostingRegressor(n_estimators=80, random_state=0),
    }
    X_train = train[["a", "b"]]
    for name, model in models.items():
        test_predictions = model.fit(X_train, train.y).predict(test[["a", "b"]])
        save_pair(f"{name}-fitted", model.predict(X_train), test_predictions)
        save_pair(name, cross_val_predict(model, X_train, train.y), test_predictions)
    reasons = {result.name: result.record.exclusion_reason for result in workspace.add("sets")}
    assert {name for name in reasons if reasons[name]} == {"forest_fitted", "boosting_fitted"}


def test_add_logarithms_are_excluded():
    workspace = make_workspace("regression")
    save_pair("logs", *(np.log1p(20 + 2 * table.a) for table in make_tables("regression")[:2]))
    assert "logarithm" in workspace.add("sets")[0].record.exclusion_reason


@pytest.mark.parametrize(
    ("columns", "cause"), [({}, "only ids"), ({"y": ["0.5", "oops"] * 150}, "such as oops")]
)
def test_add_file_without_predictions_is_refused_with_the_cause(columns, cause):
    workspace = make_workspace()
    pd.DataFrame({"id": range(300)} | columns).to_csv("x_oof.csv", index=False)
    np.save("x_test.npy", np.zeros(100))
    (result,) = workspace.add("x_oof.csv", "x_test.npy")
    assert result.record is None
    assert cause in result.note


def add_shared_files(competition, directory_name, metric):
    workspace = Workspace.create(SHARED_DIRECTORY / "competitions" / competition, metric=metric)
    results = workspace.add(SHARED_DIRECTORY / "outside-predictions" / directory_name)
    return [r for r in results if r.record], [r for r in results if not r.record]


@requires_shared_data
def test_add_real_arrays_with_irregular_names_are_paired():
    stored, refused = add_shared_files("spaceship-titanic", "spaceship-titanic-npy", "accuracy")
    assert len(stored) == 6
    for result in stored:
        assert 0.795 <= result.record.score < 0.825
        assert "too good" not in result.record.exclusion_reason
    assert [result.name for result in refused] == ["v110"]
    assert "could be" in refused[0].note


@requires_shared_data
def test_add_real_tables_with_extra_rows_are_aligned():
    competition = "mercedes-benz-greener-manufacturing"
    stored, refused = add_shared_files(competition, "mercedes-csv-pairs", "r2")
    assert len(stored) == 6
    assert not refused
    for result in stored:
        assert 0.525 <= result.record.score < 0.585
        assert "too good" not in result.record.exclusion_reason
        assert "42 extra rows" in result.note


@requires_shared_data
def test_add_real_arrays_with_missing_rows_are_refused():
    stored, refused = add_shared_files("house-prices", "house-prices-npy", "rmsle")
    assert not stored
    assert all("1,458 rows for the 1,460" in result.note for result in refused)
