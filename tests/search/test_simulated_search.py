"""A whole search, with simulated fits on a virtual clock."""

import json
import pickle
import shutil
import zlib
from dataclasses import replace
from itertools import chain
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import get_leaderboard_names, make_workspace, read_submission
from simulation import create_simulated_scheduler

from oofkit.execution import ComputeConfig, resources
from oofkit.features import Features
from oofkit.models import MODELS
from oofkit.search import TimedSearch, ensemble_updater, portfolio
from oofkit.search.costs import TableProfile
from oofkit.search.record_names import explain_record_name
from oofkit.training import EnsembleBuilder, FoldResult, Trainer
from oofkit.training.tasks import Tracked

FOLD_SECONDS = {"lightgbm": 20, "xgboost": 25, "catboost": 35, "mlp": 15, "splines": 8}
"""Invented times of one fold, for the tests of decisions."""
DEFAULT_FOLD_SECONDS = 2
SHARED_TASK_SECONDS = {
    "TargetEncoding": 0.3,
    "ValueEncoding": 0.3,
    "Crosses": 3,
    "Arithmetic": 2,
    "AllPairs": 1.5,
    "AdditiveScores": 0.5,
    "Imputation": 0.2,
}
BACKGROUND_TASK_SECONDS = 2
RECORDED_COSTS = json.loads(Path(__file__).with_name("task_costs.json").read_text())
"""A search of TabArena's customer_satisfaction_in_airline, from benchmarks/task_costs.py."""
MEDIUM_TABLE = TableProfile(9000, 8000, 20, 1, 1, 0, 5)
LARGE_TABLE = replace(MEDIUM_TABLE, row_count=200_000, predicted_row_count=170_000)


class SimulatedSearch:
    """A search on a small real workspace that it plans for as if it had the size `profile`."""

    def __init__(self, monkeypatch, profile, cores=2, noise_by_model=None, speed=1, gpus=0):
        self.workspace = make_workspace("regression", row_count=100)
        self.profile = profile
        self.noise_by_model = noise_by_model or {}
        self.speed = speed
        self.scheduler = create_simulated_scheduler(self.simulate_task, cores, gpus=gpus)
        self.backend = self.scheduler.backend
        self.fitted_names = []
        self.competition = self.workspace.competition
        for model in MODELS.values():
            if model.extra:
                monkeypatch.setattr(model, "library", "not-installed")
        virtual_time = SimpleNamespace(monotonic=self.scheduler.clock)
        monkeypatch.setattr("oofkit.training.ensemble_builder.time", virtual_time)
        self.store = self.workspace._context.store
        monkeypatch.setattr(TableProfile, "from_competition", lambda competition: profile)
        if profile.row_count >= portfolio.LARGE_TABLE_ROWS:
            monkeypatch.setattr(portfolio, "LARGE_TABLE_ROWS", 0)

    def run(self, budget_seconds, device="cpu"):
        trainer = Trainer(
            self.competition, self.store, Features(), ComputeConfig(device), self.scheduler
        )
        builder = EnsembleBuilder(self.competition, self.store)
        TimedSearch(trainer, builder, budget_seconds, self.backend.now, self.workspace.pick).run()
        return self

    def simulate_task(self, task):
        self.backend.advance_clock(RECORDED_COSTS["main_thread_seconds_per_task"])
        if task.runs_in_process:
            return self.get_background_seconds(task.name), task.function(task.allocation)
        if task.is_shared:
            return self.get_encoder_seconds(task.name), None
        payload, _, split, *_ = task.arguments
        _, candidate = pickle.loads(payload)
        self.fitted_names.append(candidate.name)
        return self.simulate_fold(candidate, split, task.allocation.time_limit_seconds)

    def get_background_seconds(self, name):
        return BACKGROUND_TASK_SECONDS

    def get_encoder_seconds(self, name):
        is_nested_fit = name == "mlp-small"
        return (FOLD_SECONDS["mlp"] if is_nested_fit else SHARED_TASK_SECONDS[name]) / self.speed

    def draw_fold_seconds(self, candidate, rng):
        is_quick = "rounds" in candidate.params
        seconds = FOLD_SECONDS.get(None if is_quick else candidate.model, DEFAULT_FOLD_SECONDS)
        return seconds * rng.uniform(0.7, 1.3) / self.speed

    def simulate_fold(self, candidate, split, time_limit_seconds):
        rng = np.random.default_rng(zlib.crc32(f"{candidate.name} {split.label}".encode()))
        seconds = self.draw_fold_seconds(candidate, rng)
        seconds *= (candidate.max_rows or self.profile.row_count) / self.profile.row_count
        limited_seconds = min(seconds, candidate.seconds, max(time_limit_seconds, 0.2))
        y = self.competition.y[split.validation_indices, None]
        noise = self.noise_by_model.get(candidate.model, 0.3)
        # The error that all models share is the part that no ensemble removes.
        shared_error = np.sin(1000 * y)
        result = FoldResult(
            y + shared_error + rng.normal(0, noise, y.shape),
            np.zeros((len(self.competition.test_ids), 1)),
            importance={},
            seconds=limited_seconds,
            pipeline=bytes(1000),
            is_truncated=limited_seconds < seconds,
        )
        return limited_seconds, Tracked(result, {})

    @property
    def started_names(self):
        return list(dict.fromkeys(self.fitted_names))


class RecordedSearch(SimulatedSearch):
    """A search with recorded task times. A model or encoder without any takes the others'."""

    def list_recorded_seconds(self, kind, name):
        seconds_by_name = RECORDED_COSTS[f"{kind}_seconds"]
        return seconds_by_name.get(name) or list(chain(*seconds_by_name.values()))

    def get_background_seconds(self, name):
        return max(self.list_recorded_seconds("background", name))

    def get_encoder_seconds(self, name):
        return float(np.mean(self.list_recorded_seconds("encoder", name)))

    def draw_fold_seconds(self, candidate, rng):
        name = f"{candidate.model}-quick" if "rounds" in candidate.params else candidate.model
        return float(rng.choice(self.list_recorded_seconds("fold", name)))


@pytest.mark.parametrize("cores", [16, 64])
def test_search_many_cores_are_at_least_85_percent_busy(monkeypatch, cores):
    profile = TableProfile(**RECORDED_COSTS["profile"])
    backend = RecordedSearch(monkeypatch, profile, cores).run(120).backend
    assert backend.now <= 1.05 * 120
    assert backend.busy_core_seconds >= 0.85 * cores * 120


def test_search_short_budget_starts_on_a_row_subsample(monkeypatch):
    profile = replace(LARGE_TABLE, row_count=5_000_000)
    search = SimulatedSearch(monkeypatch, profile).run(20)
    record = search.workspace.show(search.started_names[0]).record
    assert list(explain_record_name(record)) == record.name.split("-")
    assert "each fold is fitted on at most" in list(explain_record_name(record).values())[-1]


@pytest.mark.parametrize(
    ("shape", "expected_name"),
    [
        ({"column_count": 3000}, "ridge-plain-cols100"),
        ({"target_count": 50, "output_count": 50}, "ridge-plain"),
        ({"output_count": 99}, "ridge-plain"),
        ({"character_count": 10**6}, "sparse-linear-ngrams"),
        ({"character_count": 1000}, "lightgbm-quick"),
    ],
)
def test_search_first_model_suits_the_table_shape(monkeypatch, shape, expected_name):
    monkeypatch.setitem(SHARED_TASK_SECONDS, "TextScores", 1)
    search = SimulatedSearch(monkeypatch, replace(MEDIUM_TABLE, row_count=8000, **shape)).run(20)
    assert search.started_names[0] == expected_name


def test_search_repeated_fits_nothing_and_a_larger_budget_continues(monkeypatch, cli):
    search = SimulatedSearch(monkeypatch, MEDIUM_TABLE, speed=6).run(20)
    workspace = search.workspace
    first_keys = {record.name: record.key for record in workspace.board()}
    first_submission = read_submission(workspace)
    assert workspace.pick().record.score < 1
    assert "spent already" in cli("run", "--dir", "ws", "--time", "20").stderr
    assert {record.name: record.key for record in workspace.board()} == first_keys
    assert read_submission(workspace).equals(first_submission)
    search.run(40)
    del first_keys["linear"]
    model_keys = {record.name: record.key for record in workspace.board() if not record.members}
    assert model_keys.items() > first_keys.items()


def test_search_deleted_predictions_restart_the_search(monkeypatch):
    search = SimulatedSearch(monkeypatch, MEDIUM_TABLE, speed=6).run(20)
    shutil.rmtree(search.workspace.path / "predictions")
    assert {"lightgbm-quick", "linear"} <= get_leaderboard_names(search.run(20).workspace)


def test_search_gpu_device_is_used_only_from_min_gpu_rows(monkeypatch):
    search = SimulatedSearch(monkeypatch, MEDIUM_TABLE, speed=6, gpus=1)
    monkeypatch.setattr(resources, "list_gpu_ids", lambda: ["0"])
    for model, min_rows in {"splines": 100, "xgboost": 101, "catboost": 101}.items():
        profile = replace(MODELS[model].resources, min_gpu_rows=min_rows)
        monkeypatch.setattr(MODELS[model], "resources", profile)
    tasks = search.run(40, device="cuda").backend.started_tasks
    gpu_names = {task.name for task in tasks if task.allocation.gpu_index is not None}
    assert {name.partition("-")[0] for name in gpu_names} == {"splines"}
    assert "catboost-rich" in search.started_names


def test_search_disk_budget_keeps_the_models_of_all_members(monkeypatch):
    monkeypatch.setattr(ensemble_updater, "MAX_MODEL_BYTES", 100_000)
    search = SimulatedSearch(monkeypatch, MEDIUM_TABLE, speed=6).run(200)
    records = {record.name: record for record in search.workspace.board()}
    sizes = {
        name: search.store.get_artifact_size(name, records[name].key)
        for name in records.keys() & search.started_names
    }
    assert 0 in sizes.values()
    assert sum(sizes.values()) <= 100_000
    assert all(sizes[name] for name in records["linear"].members)
