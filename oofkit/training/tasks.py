"""The work of one fold, as plain functions that run on any worker."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from oofkit.arrays import Array
from oofkit.errors import OofkitError
from oofkit.evaluation import CVSplit
from oofkit.features import Encoder, FeatureMatrix, Features, FoldData
from oofkit.features.serialization import serialize_pipeline, try_serialize_pipeline
from oofkit.models.base import FitOptions
from oofkit.models.candidate import Candidate
from oofkit.models.fold_pipeline import Encoding, FitContext, FoldInput, FoldPipeline
from oofkit.training.dataset import Dataset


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
    predictions = pipeline.fit_predict(
        candidate,
        dataset.select_fold(split, with_test=with_test or candidate.pseudo_labels),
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
