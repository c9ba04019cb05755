"""Failures, names and times of candidates that are trained together."""

import time
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import QUICK_PARAMS, get_leaderboard_names, make_workspace
from sklearn.linear_model import Ridge

from oofkit import Candidate, OofkitError
from oofkit.execution import LocalBackend, resources
from oofkit.features import TargetEncoding
from oofkit.models import MODELS


def raise_error(table):
    raise KeyError("absent")


@pytest.mark.parametrize(
    ("invalid_candidate", "message"),
    [
        (Candidate("knn", "invalid", params={"neighbors": 3}), "neighbors"),
        (Candidate("lightgmb", "invalid"), "Did you mean 'lightgbm'"),
        (Candidate("knn", "invalid", features=raise_error), "KeyError"),
        (Candidate(Ridge(alpha=-1), "invalid"), "alpha"),
    ],
)
def test_train_all_one_invalid_candidate_trains_the_others(caplog, invalid_candidate, message):
    workspace = make_workspace("regression")
    workspace.train_all([invalid_candidate, "logistic"])
    assert get_leaderboard_names(workspace) == {"logistic"}
    assert "invalid failed" in caplog.text
    assert message in caplog.text


def test_train_all_estimators_of_one_class_are_numbered():
    results = make_workspace("regression").train_all([Ridge(0.01), Ridge(1000), Ridge(0.01)])
    assert [result.name for result in results] == ["Ridge", "Ridge-2"]
    assert results[0].score < results[1].score


@pytest.mark.parametrize("second_name", ["ridge", "RIDGE"])
def test_train_all_different_candidates_with_one_name_are_refused(second_name):
    workspace = make_workspace("regression")
    with pytest.raises(OofkitError, match="Two different candidates"):
        workspace.train_all([Candidate(Ridge(1), "ridge"), Candidate(Ridge(9), second_name)])
    assert not get_leaderboard_names(workspace)


def test_train_parallel_folds_report_no_more_than_the_wall_clock_time(monkeypatch):
    class SlowEstimator(Ridge):
        def fit(self, X, y):
            time.sleep(0.3)
            return super().fit(X, y)

    monkeypatch.setattr(resources, "count_cores", lambda: 2)
    workspace = make_workspace("regression")
    start_time = time.monotonic()
    record = workspace.train(SlowEstimator()).record
    assert 0 < record.seconds <= time.monotonic() - start_time


def test_train_all_feature_function_runs_while_other_folds_are_dispatched():
    def wait_for_record(table):
        deadline = time.monotonic() + 60
        while not Path("ws/predictions/first/order.json").exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return table

    candidates = [Candidate("knn", "first"), Candidate("knn", "second", features=wait_for_record)]
    assert len(make_workspace().train_all(candidates)) == 2


def test_train_all_shared_encoder_is_computed_once_for_each_fold(monkeypatch):
    task_names = []
    submit = LocalBackend.submit

    def record_submission(backend, task):
        task_names.append(task.name)
        return submit(backend, task)

    monkeypatch.setattr(LocalBackend, "submit", record_submission)
    make_workspace().train_all(
        [Candidate(model, features=TargetEncoding()) for model in ("knn", "logistic")]
    )
    assert task_names.count("TargetEncoding") == 5


def test_train_isolated_model_never_shares_a_process_with_lightgbm(monkeypatch):
    class IsolatedEstimator(Ridge):
        def fit(self, X, y):
            import sys

            assert "lightgbm" not in sys.modules
            return super().fit(X, y)

    workspace = make_workspace("regression")
    workspace.train("lightgbm", params=QUICK_PARAMS)
    candidate = Candidate(IsolatedEstimator())
    profile = replace(candidate.model_class.resources, needs_isolated_process=True)
    monkeypatch.setattr(candidate.model_class, "resources", profile)
    assert workspace.train(candidate).score < 1
    assert MODELS["realmlp"].resources.needs_isolated_process


def test_train_all_different_dependents_of_an_untrained_base_are_both_kept():
    dependents = [Candidate(Ridge(alpha), meta_features="knn") for alpha in (1, 9)]
    results = make_workspace("regression").train_all([*dependents, "knn"])
    assert [result.name for result in results] == ["Ridge", "Ridge-2", "knn"]
