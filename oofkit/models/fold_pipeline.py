"""`FoldPipeline`: the fitted features and models of one candidate in one fold."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from oofkit.competition import Panel
from oofkit.features import FeatureMatrix, Features, TextNgrams, TrainingTarget
from oofkit.features.fitted_pipeline import FoldFeaturePipeline, FoldFeatures, SharedTable
from oofkit.features.function_step import FunctionStep
from oofkit.features.serialization import is_user_module, serialize_pipeline
from oofkit.features.steps import TransformerStep, drop_column, is_transformer
from oofkit.features.vectorizer import VectorizerConfig
from oofkit.hashing import digest_bytes
from oofkit.metrics import Array, TargetSchema
from oofkit.models.base import FitOptions
from oofkit.models.candidate import Candidate
from oofkit.models.forecaster import is_forecast_model
from oofkit.models.introspection import references_column
from oofkit.models.pseudo_labels import add_pseudo_labels
from oofkit.models.target_model import FitContext, ModelInput, TargetModel, take_input_rows

type FeatureCache = dict[tuple[str, ...], Any]
"""Features of one set of new rows, keyed by the digests of the fitted stages that made them."""


class FoldTarget(NamedTuple):
    """One target in one fold.

    Attributes
    ----------
    labels : TrainingTarget
        The labels of the training rows that have one.
    row_weight : ndarray or None
        Those rows' weights without the metric's own, which would distort an encoder's means.
    rows : ndarray or slice
        Selects those rows, and then the rows to predict, from the fold's table.
    classes : ndarray
        The target's class index for each class of `labels`. A rare class may be absent.
    """

    schema: TargetSchema
    labels: TrainingTarget
    row_weight: Array | None
    rows: Array | slice
    classes: Array

    @property
    def is_constant(self) -> bool:
        """Whether every training row has the same label."""
        return bool(np.ptp(self.labels.y) == 0)


class InputRows(NamedTuple):
    """Rows as a fold pipeline receives them.

    Attributes
    ----------
    table : FeatureMatrix, DataFrame or csr_array
        The output of the shared stage.
    stored_indices : ndarray of shape (rows,)
        Each row's index in the competition's table, or -1 for a row that is not stored.
    panel_keys : DataFrame
        The raw series and time columns of a forecasting competition; otherwise no columns.
    """

    table: SharedTable
    stored_indices: Array
    panel_keys: pd.DataFrame


@dataclass(frozen=True)
class FoldInput:
    """One fold: its training rows followed by the rows to predict, and the former's labels."""

    rows: InputRows
    y: pd.Series | pd.DataFrame
    targets: tuple[FoldTarget, ...]
    vectorizer_config: VectorizerConfig
    panel: Panel | None
    test_count: int
    """The number of test rows, which come last."""

    def fit_features(
        self, features: Features, *, needs_matrix: bool
    ) -> tuple[FoldFeaturePipeline, FoldFeatures]:
        """Fit the fold steps of `features`, and return them with their output."""
        id_column = self.vectorizer_config.id_column
        steps = [
            TransformerStep(
                step, None if _may_use_column(step, id_column) else id_column, self.panel
            )
            if is_transformer(step)
            else FunctionStep(step)
            for step in features.fold_steps
        ]
        pipeline = FoldFeaturePipeline(steps, self.vectorizer_config, needs_matrix=needs_matrix)
        return pipeline, pipeline.fit_transform(self.rows.table, self.y, self.rows.stored_indices)


class Encoding(NamedTuple):
    """A pickled `FittedEncoder`, and its columns for one target's rows of one fold."""

    fitted_encoder: bytes
    columns: FeatureMatrix


class _OutputLayout(NamedTuple):
    schema: TargetSchema
    classes: Array
    constant: float


class _ModelStage(NamedTuple):
    target_indices: list[int]
    fitted_encoders: list[bytes]
    model: TargetModel


class FoldPipeline:
    """Fits a candidate on one fold, and predicts new rows from picklable state."""

    _withheld_terms: tuple[str, ...] = ()

    def fit_predict(
        self,
        candidate: Candidate,
        fold: FoldInput,
        encodings: Sequence[Sequence[Encoding | None]],
        context: FitContext,
    ) -> Array:
        """Fit on the training rows of `fold`, and predict its other rows.

        Parameters
        ----------
        candidate : Candidate
            The fold steps and the model.
        fold : FoldInput
            The rows and the labels.
        encodings : sequence of sequence of Encoding
            For each of the candidate's encoders, one per target; None for a constant target.
        context : FitContext
            Compute resources. It collects the importance and the effective parameters.

        Returns
        -------
        ndarray of shape (rows, outputs)
            Probabilities, or values on the metric's training scale.
        """
        self._is_forecaster = is_forecast_model(candidate, fold.panel)
        self._takes_frame = candidate.takes_frame or self._is_forecaster
        id_column = fold.vectorizer_config.id_column
        is_id_used = id_column is not None and candidate.references_column(id_column)
        self._hidden_column = None if is_id_used else id_column
        self._withheld_terms = fold.vectorizer_config.withheld_terms
        self._hides_ngrams = TextNgrams() not in candidate.feature_steps.explicit_options
        self._feature_pipeline, features = fold.fit_features(
            candidate.feature_steps, needs_matrix=not self._takes_frame or bool(encodings)
        )
        model_input = self._select_input(features, fold.rows)
        self._layouts = [
            _OutputLayout(target.schema, target.classes, float(target.labels.y[0]))
            for target in fold.targets
        ]
        target_groups = _group_targets(candidate, fold)
        context.remaining_fit_count = (
            len(target_groups) * candidate.seeds * (1 + candidate.pseudo_labels)
        )
        context.predicted_row_count = len(fold.rows.stored_indices) - len(fold.y)
        self._stages = []
        outputs = []
        for indices in target_groups:
            target = fold.targets[indices[0]]
            labels = target.labels
            if len(indices) > 1:
                y = np.column_stack([fold.targets[index].labels.y for index in indices])
                labels = replace(labels, y=y, class_labels=())
            target_encodings = [item for items in encodings if (item := items[indices[0]])]
            X = _append_encodings(
                take_input_rows(model_input, target.rows),
                [encoding.columns for encoding in target_encodings],
            )
            model = TargetModel()
            X_train = take_input_rows(X, slice(len(labels.y)))
            X_predict = take_input_rows(X, slice(len(labels.y), None))
            model.fit(candidate, X_train, labels, context, f"target-{indices[0]}")
            if candidate.pseudo_labels:
                X_train, labels = add_pseudo_labels(model, X, labels, fold.test_count)
                model = TargetModel()
                model.fit(candidate, X_train, labels, context, f"pseudo-labeled-{indices[0]}")
            outputs.append(model.predict(X_predict))
            fitted_encoders = [encoding.fitted_encoder for encoding in target_encodings]
            self._stages.append(_ModelStage(indices, fitted_encoders, model))
        return self._assemble_outputs(outputs, context.predicted_row_count)

    def predict(self, rows: InputRows, cache: FeatureCache) -> Array:
        """Predict new rows as `fit_predict` does. Pipelines share features through `cache`."""

        def get_cached(key: tuple[str, ...], compute: Callable[[], Any]) -> Any:
            if key not in cache:
                cache[key] = compute()
            return cache[key]

        def encode_rows(fitted_encoder: bytes) -> FeatureMatrix:
            key = (steps_key, digest_bytes(fitted_encoder))
            return get_cached(key, lambda: pickle.loads(fitted_encoder).transform(features.matrix))

        steps_key = digest_bytes(serialize_pipeline(self._feature_pipeline))
        features = get_cached(
            (steps_key,), lambda: self._feature_pipeline.transform(rows.table, rows.stored_indices)
        )
        X = self._select_input(features, rows)
        outputs = [
            stage.model.predict(_append_encodings(X, [*map(encode_rows, stage.fitted_encoders)]))
            for stage in self._stages
        ]
        return self._assemble_outputs(outputs, len(X))

    def _select_input(self, features: FoldFeatures, rows: InputRows) -> ModelInput:
        if self._takes_frame and features.frame is not None:
            frame = drop_column(features.frame, self._hidden_column)
            if self._is_forecaster:  # A feature step may have dropped or changed these.
                frame = frame.drop(columns=list(self._withheld_terms), errors="ignore")
                frame = frame.assign(**rows.panel_keys.set_axis(frame.index))
            return frame.replace([np.inf, -np.inf], np.nan)
        matrix: Any = features.matrix
        # A sparse block without dense columns is the output of the user's own step.
        return replace(matrix, sparse=None) if self._hides_ngrams and matrix.names else matrix

    def _assemble_outputs(self, outputs: list[Array], row_count: int) -> Array:
        """Put each stage's output in its targets' columns. Other targets were constant."""
        by_target: dict[int, Array] = {}
        for stage, output in zip(self._stages, outputs, strict=True):
            blocks = output.T if len(stage.target_indices) > 1 else [output]
            by_target |= dict(zip(stage.target_indices, blocks, strict=True))
        columns = []
        for index, (schema, classes, constant) in enumerate(self._layouts):
            if not schema.is_classification:
                columns.append(by_target.get(index, np.full(row_count, constant)))
                continue
            output = by_target.get(index, np.ones((row_count, 1)))
            probabilities = np.zeros((row_count, len(schema.classes)))
            is_binary = output.ndim == 1
            probabilities[:, classes] = np.c_[1 - output, output] if is_binary else output
            columns.append(probabilities[:, -schema.output_count :])
        return np.column_stack(columns)


def _may_use_column(transformer: Any, name: str | None) -> bool:
    """Return False for a library's transformer that would only pass the id on, perhaps renamed."""
    params = transformer.get_params() if hasattr(transformer, "get_params") else {}
    modules = (getattr(value, "__module__", None) for value in (transformer, *params.values()))
    has_user_code = any(module and is_user_module(module) for module in modules)
    return has_user_code or (name is not None and references_column(transformer, name))


def _group_targets(candidate: Candidate, fold: FoldInput) -> list[list[int]]:
    """Return the indices of the targets that each model is fitted on."""
    targets = fold.targets
    indices = [index for index, target in enumerate(targets) if not target.is_constant]
    is_joint = (
        len(indices) > 1
        and fold.panel is None
        and not candidate.pseudo_labels
        and not (candidate.feature_steps.encoders or candidate.start_from or candidate.log_target)
        and candidate.create_model(FitOptions()).accepts_multiple_targets
        and all(_can_fit_jointly(targets[index], targets[indices[0]]) for index in indices)
    )
    return [indices] if is_joint else [[index] for index in indices]


def _can_fit_jointly(target: FoldTarget, first: FoldTarget) -> bool:
    weights: Any = target.labels.sample_weight
    return (
        isinstance(target.rows, slice)
        and not target.labels.is_multiclass
        and target.labels.class_count == first.labels.class_count
        and (weights is None or bool((weights == first.labels.sample_weight).all()))
    )


def _append_encodings(X: ModelInput, encodings: list[FeatureMatrix]) -> ModelInput:
    if isinstance(X, FeatureMatrix):
        return X.concatenate_columns(encodings)
    frames = [pd.DataFrame(matrix.values, X.index, matrix.names, float) for matrix in encodings]
    return pd.concat([X, *frames], axis=1)
