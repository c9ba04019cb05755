"""The functions that workers run: the work of one fold, and the loading of its user code."""

import math
import pickle
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from oofkit.arrays import Array
from oofkit.errors import OofkitError, format_exception
from oofkit.evaluation import CVSplit
from oofkit.execution import Allocation
from oofkit.features import Encoder, FeatureMatrix, Features, FoldData
from oofkit.features.serialization import serialize_pipeline, try_serialize_pipeline
from oofkit.models.base import FitOptions
from oofkit.models.candidate import Candidate
from oofkit.models.fold_pipeline import Encoding, FitContext, FoldInput, FoldPipeline
from oofkit.store import Fingerprint, track_file_reads
from oofkit.training.dataset import Dataset


@dataclass(frozen=True)
class Tracked[ValueT]:
    """A task's output, and the checksums of the files that it or its dependencies read."""

    value: ValueT
    input_files: dict[str, str]


@dataclass(frozen=True)
class EncodedFold:
    """One encoder on one split: an `Encoding` per target, or None for a constant target."""

    encodings: tuple[Encoding | None, ...]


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
    dataset: Dataset,
    split: CVSplit,
    features: Features,
    encoder: Encoder,
    *,
    with_test: bool,
) -> EncodedFold:
    """Fit `encoder` on `split` for each target, after the fold steps of `features`."""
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
    return EncodedFold(tuple(encodings))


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
    encoded_folds: Sequence[EncodedFold],
    *,
    with_test: bool,
    base_predictions: Mapping[str, Array] = {},
    threads: int = 1,
    device: str = "cpu",
    time_limit_seconds: float = math.inf,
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
    encoded_folds : sequence of EncodedFold
        The result of `encode_fold` for each of the candidate's encoders, in order.
    with_test : bool
        Also predict the test rows, and return the fitted pipeline.
    base_predictions : mapping of str to ndarray of shape (train and test rows, outputs)
        The result of `merge_nested_predictions` for each of `candidate.base_names`.
    threads : int, default=1
        Number of threads of each model.
    device : {"cpu", "cuda"}, default="cpu"
        The device of each model.
    time_limit_seconds : float, optional
        A further bound on `candidate.seconds`. A candidate without that limit ignores it.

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
    seconds = min(candidate.seconds, time_limit_seconds) if candidate.seconds else math.inf
    options = FitOptions(threads=threads, device=device, deadline=start_time + seconds)
    context = FitContext(options, dataset.targets[0], candidate.fit_params.get(split.label, {}))
    pipeline = FoldPipeline()
    fold = dataset.select_fold(split, with_test=with_test or candidate.pseudo_labels)
    selected = {name: values[fold.rows.stored_indices] for name, values in base_predictions.items()}
    predictions = pipeline.fit_predict(
        candidate,
        replace(fold, rows=fold.rows._replace(base_predictions=selected)),
        [encoded_fold.encodings for encoded_fold in encoded_folds],
        context,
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


def serialize_payload(value: object, fingerprint: Fingerprint) -> bytes:
    """Pickle `value` with its user modules by value, so that no worker runs a stale copy."""
    try:
        return serialize_pipeline((fingerprint.imported_modules, value))
    except Exception as error:
        raise OofkitError(f"It cannot be sent to a worker ({format_exception(error)})") from error


def run_encoding_task(
    _allocation: Allocation,
    payload: bytes,
    dataset: Tracked[Dataset],
    split: CVSplit,
    *,
    with_test: bool,
) -> Tracked[EncodedFold]:
    """Apply the only encoder of the `Features` in `payload` to `split`."""
    features = _load_payload(payload)
    (encoder,) = features.encoders
    with configure_libraries(), track_file_reads() as input_files:
        encoded_fold = encode_fold(dataset.value, split, features, encoder, with_test=with_test)
    return Tracked(encoded_fold, input_files)


def run_fold_task(
    allocation: Allocation,
    payload: bytes,
    dataset: Tracked[Dataset],
    split: CVSplit,
    *inputs: Tracked[Any],
    with_test: bool,
) -> Tracked[FoldResult]:
    """Fit the `Candidate` in `payload` on `split`, given its encodings and base predictions."""
    candidate = _load_payload(payload)
    values = [item.value for item in inputs]
    encoder_count = len(candidate.feature_steps.encoders)
    with configure_libraries(), track_file_reads() as input_files:
        result = fit_fold(
            dataset.value,
            split,
            candidate,
            values[:encoder_count],
            base_predictions=dict(zip(candidate.base_names, values[encoder_count:], strict=True)),
            with_test=with_test,
            threads=allocation.cores,
            device="cpu" if allocation.gpu_index is None else "cuda",
            time_limit_seconds=allocation.time_limit_seconds,
        )
    # The earliest checksum wins, so that an edit during training makes the record stale.
    for item in inputs:
        input_files |= item.input_files
    return Tracked(result, input_files | dataset.input_files)


def merge_nested_predictions(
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


def _load_payload(payload: bytes) -> Any:
    modules, value = pickle.loads(payload)
    sys.modules.update(modules)
    return value
