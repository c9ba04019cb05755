"""GPU sharing with a simulated GPU, and fits on a real one where there is one."""

import os
import subprocess
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import make_workspace
from sklearn.linear_model import LogisticRegression

from oofkit import Candidate, Workspace
from oofkit.execution import LocalBackend, resources
from oofkit.models import MODELS

GPU_MODEL_PARAMS = {
    "xgboost": {"learning_rate": 0.25},
    "catboost": {"learning_rate": 0.25},
    "realmlp": {"n_epochs": 8},
    "tabm": {"n_epochs": 15, "d_block": 64},
}
requires_gpu = pytest.mark.skipif(not resources.list_gpu_ids(), reason="requires an NVIDIA GPU")


@pytest.fixture
def gpu_candidate(monkeypatch, tmp_path):
    """A candidate that requests a GPU, and logs the interval and the process of each fit."""

    class LoggingEstimator(LogisticRegression):
        def fit(self, table, y):
            start_time = time.time()
            time.sleep(0.2)
            with (tmp_path / "fits").open("a") as file:
                print(start_time, time.time(), os.getpid(), file=file)
            return super().fit(table, y)

    candidate = Candidate(LoggingEstimator(), "logging")
    profile = replace(candidate.model_class.resources, min_gpu_rows=0)
    monkeypatch.setattr(candidate.model_class, "resources", profile)
    return candidate


def assert_sequential_fits(path):
    fits = sorted(np.loadtxt(path).tolist())
    assert len(fits) == 5
    assert all(first[1] <= second[0] for first, second in pairwise(fits))
    assert len({process_id for _, _, process_id in fits}) == 1


def test_local_gpu_folds_run_sequentially_beside_cpu_folds(gpu_candidate, monkeypatch, tmp_path):
    gpu_indices = []
    submit = LocalBackend.submit

    def record_submission(backend, task):
        gpu_indices.append(task.allocation.gpu_index)
        return submit(backend, task)

    monkeypatch.setattr(resources, "list_gpu_ids", lambda: ["0"])
    monkeypatch.setattr(resources, "count_cores", lambda: 3)
    monkeypatch.setattr(LocalBackend, "submit", record_submission)
    Workspace(make_workspace().path, device="cuda").train_all([gpu_candidate, "knn"])
    assert_sequential_fits(tmp_path / "fits")
    assert gpu_indices[0] == 0
    assert 0 in gpu_indices[gpu_indices.index(None) :]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:(distributed|tornado)")
def test_cluster_workers_with_one_gpu_run_sequentially(gpu_candidate, tmp_path, scheduler_address):
    Workspace(make_workspace().path, device="cuda", cluster=scheduler_address).train(gpu_candidate)
    assert_sequential_fits(tmp_path / "fits")


@pytest.mark.parametrize(
    ("visible_devices", "expected_ids"),
    [(None, ["0", "1", "2"]), ("2, 0", ["2", "0"]), ("1,-1,0", ["1"]), ("", []), ("-1", [])],
)
def test_list_gpu_ids_follows_cuda_visible_devices(monkeypatch, visible_devices, expected_ids):
    listing = subprocess.CompletedProcess([], 0, b"GPU 0: A\nGPU 1: A\n  MIG 1g\nGPU 2: A\n")
    monkeypatch.setattr(resources.shutil, "which", lambda name: name)
    monkeypatch.setattr(resources.subprocess, "run", lambda *_, **__: listing)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible_devices is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    assert resources.list_gpu_ids() == expected_ids


def test_get_available_memory_respects_a_container_limit(tmp_path):
    unlimited_bytes = resources.get_available_memory(tmp_path)
    (tmp_path / "memory.max").write_text(f"{unlimited_bytes // 2}\n")
    assert resources.get_available_memory(tmp_path) < unlimited_bytes // 2


@requires_gpu
@pytest.mark.parametrize(
    ("task", "metric"), [("binary", "auc"), ("multiclass", "logloss"), ("regression", "mae")]
)
def test_gpu_models_on_hardware_beat_a_constant(task, metric):
    workspace = Workspace(make_workspace(task, 2000, metric=metric).path, device="cuda")
    constant_score = workspace.train("constant", reference=True).record.cv_score
    candidates = [
        Candidate(name, params=params)
        for name, params in GPU_MODEL_PARAMS.items()
        if not MODELS[name].get_unavailable_reason()
    ]
    candidates.append(Candidate("xgboost", "margin", params={"rounds": 20}, start_from="logistic"))
    results = workspace.train_all(candidates)
    assert len(results) == len(candidates)
    for result in results:
        assert result.record.cv_score.compare(constant_score).is_significant, result


@requires_gpu
@pytest.mark.parametrize("name", GPU_MODEL_PARAMS)
def test_predict_gpu_trained_model_matches_the_submission_with_or_without_a_gpu(name, python):
    if reason := MODELS[name].get_unavailable_reason():
        pytest.skip(reason)
    workspace = Workspace(make_workspace(row_count=2000).path, device="cuda")
    workspace.train(name, params=GPU_MODEL_PARAMS[name])
    expected = pd.read_csv("ws/submission.csv").y.to_numpy()
    arguments = ("predict", "ws/data/test.csv", "--dir", "ws", "--output", "new.csv")
    for variables in ({}, {"CUDA_VISIBLE_DEVICES": ""}):
        Path("new.csv").unlink(missing_ok=True)
        python("-m", "oofkit", *arguments, env=os.environ | variables)
        assert pd.read_csv("new.csv").y.to_numpy() == pytest.approx(expected, abs=1e-4)
