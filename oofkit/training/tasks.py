"""The tasks of a candidate: its dataset, encodings and folds. Candidates share the first two."""

import math
import pickle
import sys
import time
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from oofkit.arrays import Array
from oofkit.competition import Competition
from oofkit.errors import OofkitError, format_exception
from oofkit.evaluation import CVSplit
from oofkit.execution import Allocation, Resources, Task
from oofkit.features import Encoder, FeatureMatrix, Features, FoldData
from oofkit.features.serialization import serialize_pipeline, try_serialize_pipeline
from oofkit.hashing import compute_digest
from oofkit.models.base import FitOptions
from oofkit.models.candidate import Candidate, fingerprint_features
from oofkit.models.fold_pipeline import Encoding, FitContext, FoldInput, FoldPipeline
from oofkit.store import Fingerprint, Predictions, track_file_reads
from oofkit.training.dataset import Dataset, build_dataset

# On fewer rows a booster's threads mostly wait for each other, and one fold per core is faster.
MIN_MULTITHREADED_ROWS = 50_000
# An encoder's columns are held three times: as its result, in the fold's matrix, and binned.
ENCODER_MEMORY_MULTIPLIER = 3
FEATURE_POOL = "features"
ISOLATED_POOL = "isolated"


@dataclass(frozen=True)
class Tracked[ValueT]:
    """A task's output, and the checksums of the files that it or its dependencies read."""

    value: ValueT
    input_files: dict[str, str]


@dataclass(frozen=True)
class FoldResult:
    """The result of fitting one candidate on one split.

    Attributes
    ----------
    validation_predictions, test_predictions : ndarray of shape (rows, outputs)
        Probabilities, or values on the training scale. The latter is None without test.
    importance : dict of str to float
        Each feature's normalized importance, summed over targets and seeds.
    seconds : float
        Elapsed time, without the encoders'.
    pipeline : bytes or None
        The pickled `FoldPipeline`. None without test, or if a user's object cannot be pickled.
    effective_params : dict
        This split's entry of `Candidate.fit_params`, which repeats the fit without a time limit.
    feature_names : list of str
        The dense columns that the models received.
    is_truncated : bool
        Whether the time limit stopped a model before it converged.
    """

    validation_predictions: Array
    test_predictions: Array | None
    importance: dict[str, float]
    seconds: float
    pipeline: bytes | None = None
    effective_params: dict[str, dict[str, Any]] = field(default_factory=dict)
    feature_names: list[str] = field(default_factory=list)
    is_truncated: bool = False


def encode_fold(
    dataset: Dataset, split: CVSplit, features: Features, encoder: Encoder, *, with_test: bool
) -> list[Encoding | None]:
    """Fit `encoder` after the fold steps of `features`, for each target that is not constant."""
    fold = dataset.select_fold(split, with_test=with_test)
    matrix = fold.fit_features(features, needs_matrix=True)[1].matrix
    if matrix is None or not matrix.names:
        raise OofkitError(
            f"{type(encoder).__name__} needs dense columns; the feature steps returned sparse ones"
        )
    if features.fold_steps:
        matrix = _hide_supervised_columns(matrix, fold, features)
    encodings: list[Encoding | None] = []
    for target in fold.targets:
        if target.is_constant:
            encodings.append(None)
            continue
        labels, _ = replace(target.labels, sample_weight=target.row_weight).remove_offset()
        fitted_encoder, columns = encoder.fit_transform(FoldData(matrix.take(target.rows), labels))
        encodings.append(Encoding(serialize_pipeline(fitted_encoder), columns))
    return encodings


def _hide_supervised_columns(
    matrix: FeatureMatrix, fold: FoldInput, features: Features
) -> FeatureMatrix:
    """Zero the columns that change when the transformers are fitted on shuffled labels.

    Such a column may hold the labels of a row's neighbors. Its difference from a group mean, or
    its cross with the group, then reveals the row's own label in training only.
    """
    order = np.random.default_rng(0).permutation(len(fold.y))
    shuffled_fold = replace(fold, y=fold.y.iloc[order].set_axis(fold.y.index))
    shuffled: Any = shuffled_fold.fit_features(features, needs_matrix=True)[1].matrix
    shuffled_columns = dict(zip(shuffled.names, shuffled.values.T, strict=True))
    values = matrix.values.copy(order="F")
    for name, column in zip(matrix.names, values.T, strict=True):
        # A selector chooses other columns for other labels, and does not change their values.
        if not np.array_equal(column, shuffled_columns.get(name, column), equal_nan=True):
            column[:] = 0
    return replace(matrix, values=values)


def fit_fold(
    dataset: Dataset,
    split: CVSplit,
    candidate: Candidate,
    inputs: Sequence[Any],
    *,
    with_test: bool,
    allocation: Allocation = Allocation(),  # noqa: B008
) -> FoldResult:
    """Fit `candidate` on one split.

    Parameters
    ----------
    dataset : Dataset
        The output of the candidate's shared steps.
    split : CVSplit
        The training and validation rows.
    candidate : Candidate
        The fold steps and the model.
    inputs : sequence
        The result of `encode_fold` for each of the candidate's encoders, and then the
        `(train and test rows, outputs)` predictions of each of its `base_names`.
    with_test : bool
        Also predict the test rows, and return the fitted pipeline.
    allocation : Allocation, optional
        The threads and the device of each model, and a further bound on `candidate.seconds`.
        A candidate without that limit ignores the bound.

    Returns
    -------
    FoldResult
    """
    if candidate.pseudo_labels and dataset.cv_plan.is_time_ordered:
        raise OofkitError(
            "pseudo_labels cannot be combined with time folds, because each fold would be fitted "
            "on test rows that are later than its validation rows. Omit it"
        )
    start_time = time.monotonic()
    seconds = (
        min(candidate.seconds, allocation.time_limit_seconds) if candidate.seconds else math.inf
    )
    device = "cpu" if allocation.gpu_index is None else "cuda"
    options = FitOptions(threads=allocation.cores, device=device, deadline=start_time + seconds)
    context = FitContext(options, dataset.targets[0], candidate.fit_params.get(split.label, {}))
    fold = dataset.select_fold(split, with_test=with_test or candidate.pseudo_labels)
    encoder_count = len(candidate.feature_steps.encoders)
    bases = zip(candidate.base_names, inputs[encoder_count:], strict=True)
    rows = fold.rows._replace(base_predictions={n: v[fold.rows.stored_indices] for n, v in bases})
    pipeline = FoldPipeline()
    predictions = pipeline.fit_predict(
        candidate, replace(fold, rows=rows), inputs[:encoder_count], context
    )
    validation_count = len(split.validation_indices)
    return FoldResult(
        validation_predictions=predictions[:validation_count],
        test_predictions=predictions[validation_count:] if with_test else None,
        importance=dict(context.importance),
        pipeline=try_serialize_pipeline(pipeline, dataset.root) if with_test else None,
        seconds=time.monotonic() - start_time,
        effective_params=context.effective_params,
        feature_names=list(context.feature_names),
        is_truncated=context.is_truncated,
    )


def _run_split_task(
    allocation: Allocation,
    payload: bytes,
    dataset: Tracked[Dataset],
    split: CVSplit,
    *inputs: Tracked[Any],
    with_test: bool,
) -> Tracked[Any]:
    """Fit the `Candidate` in `payload` on `split`, or the only encoder of its `Features`."""
    modules, subject = pickle.loads(payload)
    sys.modules.update(modules)
    arguments = (dataset.value, split, subject)
    with configure_libraries(), track_file_reads() as input_files:
        if isinstance(subject, Features):
            result: Any = encode_fold(*arguments, subject.encoders[0], with_test=with_test)
        else:
            values = [item.value for item in inputs]
            result = fit_fold(*arguments, values, with_test=with_test, allocation=allocation)
    # The earliest checksum wins, so that an edit during training makes the record stale.
    for item in (*inputs, dataset):
        input_files |= item.input_files
    return Tracked(result, input_files)


def _merge_nested_predictions(
    _allocation: Allocation,
    stored: Array,
    split: CVSplit,
    nested_splits: Sequence[CVSplit],
    *results: Tracked[FoldResult],
) -> Tracked[Array]:
    """Return a record's `stored` predictions, with nested ones for the training rows of `split`."""
    predictions = stored.copy()
    for nested_split, result in zip(nested_splits, results, strict=True):
        predictions[nested_split.validation_indices] = result.value.validation_predictions
    predictions[split.validation_indices] = stored[split.validation_indices]
    return Tracked(predictions, {})


def run_function_task(
    _allocation: Allocation, function: Callable[..., Any], *arguments: Any
) -> Any:
    """Return `function(*arguments)`."""
    with configure_libraries():
        return function(*arguments)


@contextmanager
def configure_libraries() -> Iterator[None]:
    """Make results reproducible, and silence numerical warnings.

    One BLAS thread fixes the order of sums. NumPy's global generator is seeded for code that takes
    no `random_state`, such as the shuffled folds of scikit-learn's `TargetEncoder`.
    """
    random_state = np.random.get_state()
    np.random.seed(0)
    with warnings.catch_warnings(), threadpool_limits(1, "blas"), np.errstate(all="ignore"):
        for category in (UserWarning, RuntimeWarning):
            warnings.simplefilter("ignore", category)
        try:
            yield
        finally:
            np.random.set_state(random_state)


class SharedDataset:
    """The task that builds a `Dataset` and sends it to the workers, and what is known of it then.

    Attributes
    ----------
    pipeline : bytes or None
        The dataset's `shared_pipeline`.
    """

    def __init__(self, build: Callable[[], Dataset]) -> None:
        self.pipeline: bytes | None = None
        self._size_bytes = 0
        self.task = Task(
            partial(self._build_dataset, build),
            name="features",
            pool=FEATURE_POOL,
            runs_in_process=True,
            is_shared=True,
        )

    def get_resources(self, memory_multiplier: float, gpus: int = 0) -> Resources:
        """Return the requirement of a task that holds `memory_multiplier` copies of the table."""
        return Resources(memory_bytes=memory_multiplier * self._size_bytes, gpus=gpus)

    def _build_dataset(self, build: Callable[[], Dataset], _: Allocation) -> Tracked[Dataset]:
        with track_file_reads() as input_files:
            dataset = build()
        self._size_bytes = dataset.size_bytes
        self.pipeline = dataset.shared_pipeline
        return Tracked(dataset, input_files)


class TaskGraph:
    """The tasks of one `Trainer`. What several candidates need is computed once for all."""

    def __init__(self, competition: Competition, root: Path) -> None:
        self._competition = competition
        self._root = root
        self._datasets: dict[str, SharedDataset] = {}
        self._shared_tasks: dict[Hashable, Task[Any]] = {}

    def get_dataset(self, candidate: Candidate) -> SharedDataset:
        """Return the dataset of the candidate's shared steps."""
        features = candidate.feature_steps
        keeps_frame = bool(features.fold_steps) or candidate.takes_frame
        fingerprint = fingerprint_features(features.dataset_features, self._root)
        build = partial(
            build_dataset, self._competition, features, self._root, keeps_frame=keeps_frame
        )
        key = compute_digest(fingerprint.components, keeps_frame)
        return self._datasets.setdefault(key, SharedDataset(build))

    def create_fold_tasks(
        self,
        candidate: Candidate,
        dataset: SharedDataset,
        splits: Sequence[CVSplit],
        test_labels: Collection[str],
        base_tasks: Sequence[Sequence[Task[Any]]],
        *,
        uses_gpu: bool,
    ) -> list[Task[Tracked[FoldResult]]]:
        """Return a task for each of `splits`. Those in `test_labels` also predict test.

        `base_tasks` has the result of `create_base_tasks` for each of `candidate.base_names`.
        """
        features = candidate.feature_steps
        profile = candidate.model_class.resources
        candidate = replace(candidate, features=features.drop_shared_steps())
        payload = _serialize_payload(candidate, candidate.compute_fingerprint(self._root))
        # A fold needs the encoded test rows to label them.
        encoded_labels = [s.label for s in splits] if candidate.pseudo_labels else test_labels
        encodings = [
            self._get_encoding_tasks(
                Features(features.fold_steps, e), dataset, splits, encoded_labels
            )
            for e in features.encoders
        ]
        memory_multiplier = profile.memory_multiplier + ENCODER_MEMORY_MULTIPLIER * len(encodings)
        is_large = len(self._competition.train_ids) >= MIN_MULTITHREADED_ROWS
        return [
            Task(
                partial(_run_split_task, with_test=split.label in test_labels),
                (payload, dataset.task, split, *inputs),
                name=candidate.name,
                get_resources=partial(dataset.get_resources, memory_multiplier, int(uses_gpu)),
                group=(candidate.name, dataset),
                pool=ISOLATED_POOL if profile.needs_isolated_process else "",
                is_multithreaded=is_large and profile.is_multithreaded,
            )
            for split, *inputs in zip(splits, *encodings, *base_tasks, strict=True)
        ]

    def create_base_tasks(
        self,
        base: Candidate,
        key: str,
        stored: Predictions,
        splits: Sequence[CVSplit],
        *,
        uses_gpu: bool,
    ) -> list[Task[Tracked[Array]]]:
        """Return the tasks that give the predictions of the record `key` to each of `splits`."""
        tasks = []
        for split in splits:
            nested_splits = self._competition.cv_plan.list_nested_splits(split)
            if not all(len(nested.train_indices) for nested in nested_splits):
                raise OofkitError(
                    f"{base.name} must be refitted without two folds, which leaves no rows. "
                    "Use three folds or more"
                )
            fits = self.create_fold_tasks(
                base, self.get_dataset(base), nested_splits, (), (), uses_gpu=uses_gpu
            )
            fits = [
                self._shared_tasks.setdefault((key, nested.label), replace(task, is_shared=True))
                for nested, task in zip(nested_splits, fits, strict=True)
            ]
            values = np.r_[stored.get_repeat(split.repeat), stored.test].astype(float)
            values = self._competition.evaluator.metric.to_training_scale(values)
            arguments = (values, split, nested_splits, *fits)
            tasks.append(Task(_merge_nested_predictions, arguments, name=base.name, is_shared=True))
        return tasks

    def _get_encoding_tasks(
        self,
        features: Features,
        dataset: SharedDataset,
        splits: Sequence[CVSplit],
        test_labels: Collection[str],
    ) -> list[Task[Any]]:
        fingerprint = fingerprint_features(features, self._root)
        payload = _serialize_payload(features, fingerprint)
        group = (dataset, compute_digest(fingerprint.components))
        tasks = []
        for split in splits:
            with_test = split.label in test_labels
            task = Task(
                partial(_run_split_task, with_test=with_test),
                (payload, dataset.task, split),
                name=type(features.encoders[0]).__name__,
                get_resources=partial(dataset.get_resources, 2 * ENCODER_MEMORY_MULTIPLIER),
                group=group,
                is_shared=True,
            )
            tasks.append(self._shared_tasks.setdefault((group, split.label, with_test), task))
        return tasks


def _serialize_payload(value: object, fingerprint: Fingerprint) -> bytes:
    """Pickle `value` with its user modules by value, so that no worker runs a stale copy."""
    try:
        return serialize_pipeline((fingerprint.imported_modules, value))
    except Exception as error:
        raise OofkitError(f"It cannot be sent to a worker ({format_exception(error)})") from error
