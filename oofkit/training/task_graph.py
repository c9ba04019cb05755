"""Build the dataset, encoding and fold tasks of a candidate. Candidates share the first two."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from oofkit.competition import Competition
from oofkit.errors import OofkitError
from oofkit.evaluation import CVSplit
from oofkit.execution import Allocation, Resources, Task
from oofkit.features import Encoder, Features
from oofkit.hashing import compute_digest
from oofkit.models import Candidate, fingerprint_features
from oofkit.store import Predictions, track_file_reads
from oofkit.training.candidate_run import CandidateRun
from oofkit.training.dataset import Dataset, build_dataset, build_featureless_dataset
from oofkit.training.tasks import (
    FoldResult,
    Tracked,
    fit_fold,
    merge_nested_predictions,
    run_encoding_task,
    run_fold_task,
    serialize_payload,
)

# On fewer rows a booster's threads mostly wait for each other, and one fold per core is faster.
MIN_MULTITHREADED_ROWS = 50_000
# An encoder's columns are held three times: as its result, in the fold's matrix, and binned.
ENCODER_MEMORY_MULTIPLIER = 3
FEATURE_POOL = "features"
ISOLATED_POOL = "isolated"


class SharedDataset:
    """The task that builds a `Dataset` and sends it to the workers, and its metadata."""

    def __init__(self, build: Callable[[], Dataset]) -> None:
        self.size_bytes = 0
        self.pipeline: bytes | None = None
        self.task = Task(
            partial(self._build_dataset, build),
            name="features",
            pool=FEATURE_POOL,
            runs_in_process=True,
            is_shared=True,
        )

    def get_resources(self, memory_multiplier: float, gpus: int = 0) -> Resources:
        """Return the requirement of a task that holds `memory_multiplier` copies of the table."""
        return Resources(memory_bytes=memory_multiplier * self.size_bytes, gpus=gpus)

    def _build_dataset(self, build: Callable[[], Dataset], _: Allocation) -> Tracked[Dataset]:
        with track_file_reads() as input_files:
            dataset = build()
        self.size_bytes = dataset.size_bytes
        self.pipeline = dataset.shared_pipeline
        return Tracked(dataset, input_files)


class TaskGraph:
    """The tasks of one `Trainer`. A dataset or an encoding is computed once for all candidates."""

    def __init__(self, competition: Competition, root: Path) -> None:
        self._competition = competition
        self._root = root
        self._datasets: dict[str, SharedDataset] = {}
        self._dataset_by_run_key: dict[str, SharedDataset] = {}
        self._encoding_tasks: dict[tuple[str, str, bool], Task[Any]] = {}
        self._nested_tasks: dict[str, dict[str, Task[Any]]] = {}

    def create_fold_tasks(
        self,
        run: CandidateRun,
        splits: Sequence[CVSplit],
        *,
        uses_gpu: bool,
        base_runs: Sequence[tuple[CandidateRun, Predictions]] = (),
        is_nested: bool = False,
    ) -> dict[str, Task[Tracked[FoldResult]]]:
        """Return a task for each of `splits` by label, with its dependencies as arguments."""
        candidate = run.candidate
        features = candidate.feature_steps
        profile = candidate.model_class.resources
        dataset_key, dataset = self._get_dataset(candidate)
        self._dataset_by_run_key[run.key] = dataset
        worker_candidate = replace(candidate, features=features.drop_shared_steps())
        payload = serialize_payload(
            worker_candidate, worker_candidate.compute_fingerprint(self._root)
        )
        encodings = [
            self._get_encoding_tasks(run, splits, dataset_key, encoder, is_nested=is_nested)
            for encoder in features.encoders
        ]
        memory_multiplier = profile.memory_multiplier + ENCODER_MEMORY_MULTIPLIER * len(encodings)
        bases = [[self._create_base_task(*base, split) for split in splits] for base in base_runs]
        is_large = len(self._competition.train_ids) >= MIN_MULTITHREADED_ROWS
        return {
            split.label: Task(
                partial(run_fold_task, with_test=run.predicts_test(split) and not is_nested),
                (payload, dataset.task, split, *inputs),
                name=candidate.name,
                get_resources=partial(dataset.get_resources, memory_multiplier, int(uses_gpu)),
                group=run.key,
                pool=ISOLATED_POOL if profile.needs_isolated_process else "",
                is_multithreaded=is_large and profile.is_multithreaded,
                is_shared=is_nested,
            )
            for split, *inputs in zip(splits, *encodings, *bases, strict=True)
        }

    def _create_base_task(
        self, run: CandidateRun, stored: Predictions, split: CVSplit
    ) -> Task[Any]:
        """Return the task that gives a record's predictions for the model of `split`."""
        nested_splits = self._competition.cv_plan.list_nested_splits(split)
        if not all(len(nested.train_indices) for nested in nested_splits):
            raise OofkitError(
                f"{run.candidate.name} must be refitted without two folds, which leaves no rows. "
                "Use three folds or more"
            )
        tasks = self._nested_tasks.setdefault(run.key, {})
        missing = [nested for nested in nested_splits if nested.label not in tasks]
        tasks |= self.create_fold_tasks(run, missing, uses_gpu=run.uses_gpu, is_nested=True)
        values = np.r_[stored.get_repeat(split.repeat), stored.test].astype(float)
        values = self._competition.evaluator.metric.to_training_scale(values)
        dependencies = [tasks[nested.label] for nested in nested_splits]
        arguments = (values, split, nested_splits, *dependencies)
        return Task(merge_nested_predictions, arguments, name=run.candidate.name, is_shared=True)

    def get_shared_pipeline(self, run: CandidateRun) -> bytes | None:
        """Return the pickled shared feature pipeline of `run`, once one of its folds has ended."""
        return self._dataset_by_run_key[run.key].pipeline

    def fit_in_process(self, run: CandidateRun, splits: Sequence[CVSplit]) -> None:
        """Fit a model that needs neither features nor a worker process."""
        dataset = build_featureless_dataset(self._competition)
        candidate = replace(run.candidate, features=None)
        for split in splits:
            result = fit_fold(dataset, split, candidate, (), with_test=run.predicts_test(split))
            run.save_fold(split.label, result, {}, dataset.shared_pipeline)

    def _get_dataset(self, candidate: Candidate) -> tuple[str, SharedDataset]:
        features = candidate.feature_steps
        keeps_frame = bool(features.fold_steps) or candidate.takes_frame
        fingerprint = fingerprint_features(features.dataset_features, self._root)
        key = compute_digest(fingerprint.components, keeps_frame)
        if key not in self._datasets:
            self._datasets[key] = SharedDataset(
                partial(
                    build_dataset, self._competition, features, self._root, keeps_frame=keeps_frame
                )
            )
        return key, self._datasets[key]

    def _get_encoding_tasks(
        self,
        run: CandidateRun,
        splits: Sequence[CVSplit],
        dataset_key: str,
        encoder: Encoder,
        *,
        is_nested: bool,
    ) -> list[Task[Any]]:
        features = Features(*run.candidate.feature_steps.fold_steps, encoder)
        fingerprint = fingerprint_features(features, self._root)
        payload = serialize_payload(features, fingerprint)
        encoding_key = compute_digest(dataset_key, fingerprint.components)
        dataset = self._datasets[dataset_key]
        tasks = []
        for split in splits:
            # A fold needs the encoded test rows to label them.
            with_test = (run.predicts_test(split) and not is_nested) or run.candidate.pseudo_labels
            key = (encoding_key, split.label, with_test)
            if key not in self._encoding_tasks:
                self._encoding_tasks[key] = Task(
                    partial(run_encoding_task, with_test=with_test),
                    (payload, dataset.task, split),
                    name=type(encoder).__name__,
                    get_resources=partial(dataset.get_resources, 2 * ENCODER_MEMORY_MULTIPLIER),
                    group=encoding_key,
                    is_shared=True,
                )
            tasks.append(self._encoding_tasks[key])
        return tasks
