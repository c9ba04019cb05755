"""Tuning resumes, prunes, survives failed trials and takes the user's own space."""

import json

import optuna
import pytest
from helpers import QUICK_PARAMS, get_leaderboard_names, make_workspace
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from oofkit import OofkitError


def find_journal(workspace):
    return next(workspace.path.glob(".oofkit/tuning-*.log"))


def test_tune_repeated_resumes_prunes_and_stores_best_trials(cli):
    workspace = make_workspace()
    output = cli("tune", "knn", "--dir", "ws", "--trials", 4, "--keep", 2).stdout
    assert "Best of 4 trials" in output
    result = workspace.tune("knn", trials=14, keep=2)
    assert result.trials == 14
    assert {record.name for record in result.kept} < get_leaderboard_names(workspace)
    lines = find_journal(workspace).read_text().splitlines()
    states = [json.loads(line).get("state") for line in lines]
    pruned_count = states.count(optuna.trial.TrialState.PRUNED)
    assert states.count(optuna.trial.TrialState.COMPLETE) + pruned_count == 14
    assert pruned_count > 0
    repeated = workspace.tune("knn", trials=14, keep=2)
    assert [record.key for record in repeated.kept] == [record.key for record in result.kept]
    assert "optimistic by" in cli("board", "--dir", "ws").stdout


@pytest.mark.parametrize(
    ("params", "expected_names"), [({}, set()), ({"n_neighbors": 3}, {"knn-untuned"})]
)
def test_tune_trained_model_is_the_baseline_only_if_equal(params, expected_names):
    workspace = make_workspace()
    record = workspace.train("knn", params=params).record
    workspace.tune("knn", trials=1, keep=1)
    assert get_leaderboard_names(workspace) & {"knn-untuned"} == expected_names
    assert workspace.show("knn").record.key == record.key


def test_tune_partially_written_journal_resumes():
    workspace = make_workspace()
    workspace.tune("knn", trials=2, keep=1)
    journal = find_journal(workspace)
    journal.write_bytes(journal.read_bytes()[:-20])
    assert [workspace.tune("knn", trials=count, keep=1).trials for count in (3, 4)] == [3, 4]


def test_tune_param_set_by_alias_stays_fixed():
    verbosity = optuna.logging.get_verbosity()
    result = make_workspace().tune("lightgbm", params=QUICK_PARAMS | {"max_leaves": 5}, trials=2)
    assert "lambda_l2" in result.params
    assert "num_leaves" not in result.params
    assert optuna.logging.get_verbosity() == verbosity


def test_tune_failed_trials_do_not_end_study(caplog):
    workspace = make_workspace(row_count=30)
    result = workspace.tune("knn", trials=8, keep=1)
    assert result.params["n_neighbors"] <= 24
    assert "trials failed" in caplog.text
    assert workspace.tune("knn", trials=9, keep=1).trials == 9


def test_tune_all_trials_failing_raises_with_cause():
    with pytest.raises(OofkitError, match=r"All 2 trials failed.*n_neighbors"):
        make_workspace().tune("knn", trials=2, space={"n_neighbors": (1000, 2000)})


def test_tune_estimator_with_space_improves_on_it():
    scalers = [StandardScaler(), MinMaxScaler()]
    result = make_workspace("regression").tune(
        make_pipeline(StandardScaler(), Ridge(1000)),
        space={
            "ridge__alpha": (1e-5, 9e-5),
            "ridge__tol": optuna.distributions.FloatDistribution(1e-4, 1e-3),
            "standardscaler": scalers,
        },
        trials=3,
        keep=1,
    )
    assert result.holdout_gain > 0.5
    assert result.params["standardscaler"] in scalers
    assert f"ridge__alpha={result.params['ridge__alpha']:.5e}"[:17] in repr(result)
    assert "e-05" in repr(result)


def test_tune_changed_space_starts_new_study():
    workspace = make_workspace()
    for choices in ([3, 4], [20, 21]):
        result = workspace.tune("knn", space={"n_neighbors": choices}, trials=1)
        assert result.params["n_neighbors"] in choices


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (Ridge(), {}, "Give a search space"),
        (Ridge(), {"space": {"alfa": (1, 2)}}, "Did you mean 'alpha'"),
        (Ridge(), {"space": {"alpha": (2, 1)}}, "low < high"),
        (Ridge(), {"space": {"alpha": []}}, "a list of choices"),
        ("xgboost", {"space": {"eta": [1]}, "params": {"learning_rate": 1}}, "params and space"),
    ],
)
def test_tune_invalid_space_raises(model, options, message):
    with pytest.raises(OofkitError, match=message):
        make_workspace("regression").tune(model, **options)
