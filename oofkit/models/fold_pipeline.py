"""`FoldPipeline`: the fitted features and models of one candidate in one fold."""

import math
import pickle
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from oofkit.arrays import Array, squeeze_outputs, subsample_rows
from oofkit.errors import OofkitError
from oofkit.features import FeatureMatrix, Features, TextNgrams
from oofkit.features.base import MAX_ENCODED_ELEMENTS
from oofkit.features.fitted_pipeline import FoldFeaturePipeline, FoldFeatures, SharedTable
from oofkit.features.selection import select_correlated_columns
from oofkit.features.serialization import is_user_module, serialize_pipeline
from oofkit.features.steps import FunctionStep, TransformerStep, drop_column, is_transformer
from oofkit.features.vectorizer import VectorizerConfig
from oofkit.hashing import digest_bytes
from oofkit.models.base import SEED_MODULUS, FitOptions, Model
from oofkit.models.candidate import Candidate
from oofkit.models.sklearn_adapter import references_column
from oofkit.models.zoo import MODELS
from oofkit.tasks import BINARY_CLASS_COUNT, LearningTask, TrainingTarget
from oofkit.tasks.labels import INNER_FOLD_COUNT, VALIDATED_INNER_FOLD_COUNT, TargetTransform

type ModelInput = FeatureMatrix | pd.DataFrame
type EffectiveParams = Mapping[str, Mapping[str, Any]]
"""For each fit of a fold, the parameters that repeat it without a deadline."""

MAX_FIT_TIME_FRACTION = 0.8
MIN_FIT_SECONDS = 0.2  # An overdue fit still gets time for a few steps.
LOG_UNIT_MEDIAN_FRACTION = 0.05  # Zeros stay near the bulk, whatever the target's unit.
MAX_LOG_EXTRAPOLATION = 0.5  # The exponential would turn one stray prediction into the whole error.

type FeatureCache = dict[tuple[str, ...], Any]
"""Features of one set of new rows, keyed by the digests of the fitted stages that made them."""


@dataclass
class FitContext:
    """Fits the models of one fold, divides its time between them, and collects their results.

    Attributes
    ----------
    options : FitOptions
        The threads, the device, and the deadline of the whole fold.
    replayed_params : mapping
        The `effective_params` of an earlier fit of this fold, to be repeated.
    task : LearningTask
        It may adapt the models, as a forecast does.
    remaining_fit_count : int
        Number of fits that share the remaining time.
    predicted_row_count : int
        The rows to predict after each fit. Their time is reserved.
    """

    options: FitOptions
    task: LearningTask
    replayed_params: EffectiveParams = field(default_factory=dict)
    remaining_fit_count: int = 1
    predicted_row_count: int = 0
    effective_params: dict[str, dict[str, Any]] = field(default_factory=dict)
    importance: Counter[str] = field(default_factory=Counter)
    feature_names: dict[str, None] = field(default_factory=dict)
    is_truncated: bool = False

    def fit_model(
        self, candidate: Candidate, seed: int, label: str, X: ModelInput, target: TrainingTarget
    ) -> Model:
        """Fit one model. `label` identifies the fit in `effective_params`."""
        row_cost = candidate.model_class.resources.predicted_row_cost
        fit_fraction = len(X) / (len(X) + row_cost * self.predicted_row_count)
        fraction = min(MAX_FIT_TIME_FRACTION, fit_fraction)
        seconds = fraction * self.options.remaining_seconds / self.remaining_fit_count
        deadline = time.monotonic() + max(seconds, MIN_FIT_SECONDS)
        if label in self.replayed_params:
            params = candidate.model_class.resolve_aliases(candidate.params)
            candidate = replace(candidate, params={**params, **self.replayed_params[label]})
            deadline = math.inf
        options = replace(self.options, seed=seed, deadline=deadline)
        model = candidate.create_model(options)
        model.select_objective(target)
        if candidate.is_adapted(self.task):
            model = self.task.adapt_model(model, candidate.max_rows)
        np.random.seed(seed % SEED_MODULUS)  # For an estimator that has no `random_state`.
        model.fit(_adapt_input(model, X), target)
        self.effective_params[label] = model.get_effective_params()
        self.is_truncated |= model.is_truncated
        return model

    def record_result(self, model: Model, X: ModelInput) -> None:
        """Count one of the candidate's own fits as done, and add its normalized importance."""
        self.remaining_fit_count = max(self.remaining_fit_count - 1, 1)
        names = X.names if isinstance(X, FeatureMatrix) else tuple(map(str, X.columns))
        names = getattr(model, "feature_names", names)
        self.feature_names |= dict.fromkeys(names)
        gains = model.get_importance()
        if gains is not None and gains.sum() > 0:
            self.importance.update(dict(zip(names, (gains / gains.sum()).tolist(), strict=False)))


class TargetModel:
    """One model per seed, with the target's transforms and the optional base model."""

    def fit(
        self,
        candidate: Candidate,
        X: ModelInput,
        target: TrainingTarget,
        context: FitContext,
        label: str,
    ) -> None:
        """Fit `candidate`'s models. `label` identifies the target in `context.effective_params`."""
        self._method = candidate.method
        self.objective = target.objective
        self._output_shape = target.objective.output_shape or target.y.shape[1:]
        # An adapted model needs all labels on their own scale, and subsamples them by itself.
        is_adapted = candidate.is_adapted(context.task)
        if candidate.max_rows and len(X) > candidate.max_rows and not is_adapted:
            rows = _subsample_training_rows(target, candidate.max_rows)
            X = take_input_rows(X, rows)
            planned_count = min(target.structure_row_count, candidate.max_rows)
            target = replace(target.take(rows), planned_row_count=planned_count)
        self._column_indices = None
        if isinstance(X, FeatureMatrix) and len(X.names) > (candidate.max_columns or math.inf):
            self._column_indices = select_correlated_columns(X, target, candidate.max_columns or 0)
            X = X.take_columns(self._column_indices)
        self._log_unit = None
        if candidate.log_target:
            self._log_unit = _choose_log_unit(target)
            target = replace(target, y=np.log1p(target.y / self._log_unit))
            self._max_log = math.inf if is_adapted else target.y.max() + MAX_LOG_EXTRAPOLATION
        base = Candidate(candidate.start_from) if candidate.start_from in MODELS else None
        self._offset: Array | float = 0.0
        stages = [candidate] if base is None else [base, candidate]
        if not is_adapted and all(stage.model_class.allows_target_offset for stage in stages):
            target, self._offset = target.remove_offset()
        self._base_model = None
        if target.base_margin is not None:
            target = replace(target, base_margin=target.base_margin - self._offset)
        if base is not None:
            self._base_model = context.fit_model(base, candidate.seed, f"{label}-base", X, target)
            target = replace(target, base_margin=self._predict_margin(self._base_model, X))
        if type(target.objective) in candidate.model_class.shifted_objectives:
            self._offset = self._offset + self._estimate_shift(candidate, X, target, context, label)
        self._models = []
        for index in range(candidate.seeds):
            model = context.fit_model(
                candidate, candidate.seed + index, f"{label}-seed-{index}", X, target
            )
            context.record_result(model, X)
            self._models.append(model)

    def predict(
        self, X: ModelInput, base: Array | None = None, observed: Array | None = None
    ) -> Array:
        """Return the mean over seeds, shaped like `Model.predict` and a record's `base` for `X`."""
        if self._column_indices is not None:
            X = X.take_columns(self._column_indices)
        options = {}
        if base is not None:
            options["base_margin"] = self.objective.to_margin(base) - self._offset
        if observed is not None and self._log_unit is not None:
            observed = np.log1p(np.maximum(observed, 0) / self._log_unit)
        if self._base_model is not None:
            options["base_margin"] = self._predict_margin(self._base_model, X, observed)
        outputs = [self._predict_checked(model, X, observed, **options) for model in self._models]
        predictions = np.mean(outputs, axis=0, dtype=np.float64) + self._offset
        if self._log_unit is not None:
            predictions = np.expm1(np.minimum(predictions, self._max_log)) * self._log_unit
        return predictions

    def _estimate_shift(
        self,
        candidate: Candidate,
        X: ModelInput,
        target: TrainingTarget,
        context: FitContext,
        label: str,
    ) -> Array:
        """Return the best constant for a pilot model's residuals on inner validation rows."""
        is_validation = target.get_validation_mask(VALIDATED_INNER_FOLD_COUNT)
        X_train, X_validation = (take_input_rows(X, m) for m in (~is_validation, is_validation))
        pilot = context.fit_model(
            candidate, candidate.seed, f"{label}-pilot", X_train, target.take(~is_validation)
        )
        validation = target.take(is_validation)
        residuals = validation.y - self._predict_checked(pilot, X_validation)
        return target.objective.fit_constant(residuals, validation.sample_weight)

    def _predict_margin(self, model: Model, X: ModelInput, observed: Array | None = None) -> Array:
        return self.objective.to_margin(self._predict_checked(model, X, observed))

    def _predict_checked(
        self, model: Model, X: ModelInput, observed: Array | None = None, **options: Array
    ) -> Array:
        """Every model's output passes through here, so that none is misread as other rows."""
        predict = (
            model.predict if observed is None else partial(model.predict_after, observed=observed)
        )
        output = np.asarray(predict(_adapt_input(model, X), **options))
        expected_shape = (len(X), *self._output_shape)
        if output.shape == (*expected_shape, 1):
            output = output[..., 0]
        if output.shape != expected_shape or output.dtype.kind not in "biuf":
            raise OofkitError(
                f"{self._method} must predict numbers of shape {expected_shape}; "
                f"got {output.dtype} of shape {output.shape}"
            )
        if invalid_count := np.count_nonzero(~np.isfinite(output)):
            raise OofkitError(
                f"{self._method} predicted {invalid_count:,} missing or infinite values"
            )
        return output


class TransformedTargetModel:
    """One `TargetModel` for each part of a transform."""

    def __init__(self, transform: TargetTransform) -> None:
        self._transform = transform

    def fit(
        self,
        candidate: Candidate,
        X: ModelInput,
        target: TrainingTarget,
        context: FitContext,
        label: str,
    ) -> None:
        """Fit the parts, as `TargetModel.fit` does."""
        parts = self._transform.split_target(target)
        context.remaining_fit_count += (len(parts) - 1) * candidate.seeds
        self._models = [TargetModel() for _ in parts]
        for index, (model, (rows, labels)) in enumerate(zip(self._models, parts, strict=True)):
            model.fit(candidate, take_input_rows(X, rows), labels, context, f"{label}-part-{index}")
        self._combine = self._transform.fit_combiner(
            target, lambda rows: self._predict_parts(take_input_rows(X, rows))
        )

    def predict(self, X: ModelInput, _base: Array | None = None) -> Array:
        """Return the combined predictions, on the scale of the task's own labels."""
        return self._combine(self._predict_parts(X))

    def _predict_parts(self, X: ModelInput) -> list[Array]:
        return [model.predict(X) for model in self._models]


def take_input_rows(X: ModelInput, rows: Array | slice) -> ModelInput:
    """Return the selected rows of a matrix or a DataFrame."""
    return X.take(rows) if isinstance(X, FeatureMatrix) else X.iloc[rows]


def _subsample_training_rows(target: TrainingTarget, max_rows: int) -> Array:
    """Return random rows, or the latest under time order, and one row of each class besides."""
    if not target.is_time_ordered:
        return target.subsample_indices(max_rows)
    order = np.argsort(-target.inner_fold_ids, kind="stable")
    is_cut = target.inner_fold_ids == target.inner_fold_ids[order[max_rows]]
    later_rows = order[: np.argmax(is_cut[order])]
    cut_rows = np.flatnonzero(is_cut)[subsample_rows(is_cut.sum(), max_rows - len(later_rows))]
    return np.union1d(np.r_[later_rows, cut_rows], target.objective.find_required_rows(target.y))


def _adapt_input(model: Model, X: ModelInput) -> Any:
    if not isinstance(X, FeatureMatrix) or X.sparse is None or model.accepts_sparse:
        return X
    if len(X) * X.sparse.shape[1] > MAX_ENCODED_ELEMENTS:
        raise OofkitError(
            f"{model.name} needs dense features; got a sparse block of shape {X.sparse.shape}. "
            "Use TextScores or a TruncatedSVD step, or train sparse-linear"
        )
    return X.to_dense()


def _choose_log_unit(target: TrainingTarget) -> float:
    if target.objective.class_count:
        raise OofkitError("log_target needs a regression target; got classes")
    if target.y.min() < 0:
        raise OofkitError(f"log_target needs target values of 0 or more; got {target.y.min():g}")
    return LOG_UNIT_MEDIAN_FRACTION * float(np.median(target.y[target.y > 0]))


def add_pseudo_labels(
    model: TargetModel | TransformedTargetModel,
    X: ModelInput,
    target: TrainingTarget,
    test_count: int,
) -> tuple[ModelInput, TrainingTarget]:
    """Return the training rows and labels, extended by the test rows that `model` labels.

    `X` starts with the rows of `target` and ends with the test rows. A row is given a class only
    if the model is confident of it.
    """
    test_indices = np.arange(len(X) - test_count, len(X))
    predictions = model.predict(take_input_rows(X, test_indices))
    is_used, y = target.objective.select_pseudo_labels(predictions)
    test_indices = test_indices[is_used]
    weights = target.sample_weight
    inner_fold_ids = np.arange(len(y)) % (INNER_FOLD_COUNT - VALIDATED_INNER_FOLD_COUNT)
    extended_target = replace(
        target,
        y=np.r_[target.y, y],
        columns={},
        sample_weight=None if weights is None else np.r_[weights, np.full(len(y), weights.mean())],
        inner_fold_ids=np.r_[target.inner_fold_ids, inner_fold_ids],
    )
    return take_input_rows(X, np.r_[: len(target.y), test_indices]), extended_target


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

    task: LearningTask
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
    keys : DataFrame
        The task's `key_columns`, as they were before any feature step.
    base_predictions : mapping of str to ndarray of shape (rows, outputs)
        The predictions of `Candidate.base_names`, on the training scale.
    observed : ndarray of shape (rows, targets) or None
        The labels that new rows bring, on the training scale, with NaN where there is none.
    """

    table: SharedTable
    stored_indices: Array
    keys: pd.DataFrame
    base_predictions: Mapping[str, Array] = {}
    observed: Array | None = None


@dataclass(frozen=True)
class FoldInput:
    """One fold: its training rows followed by the rows to predict, and the former's labels."""

    rows: InputRows
    y: pd.Series | pd.DataFrame
    targets: tuple[FoldTarget, ...]
    vectorizer_config: VectorizerConfig
    test_count: int
    """The number of test rows, which come last."""

    def fit_features(
        self, features: Features, *, needs_matrix: bool
    ) -> tuple[FoldFeaturePipeline, FoldFeatures]:
        """Fit the fold steps of `features`, and return them with their output."""
        id_column = self.vectorizer_config.id_column
        steps = [
            TransformerStep(
                step, None if _may_use_column(step, id_column) else id_column, self.targets[0].task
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
    task: LearningTask
    classes: Array
    constant: float


class _ModelStage(NamedTuple):
    target_indices: list[int]
    fitted_encoders: list[bytes]
    model: TargetModel | TransformedTargetModel


class FoldPipeline:
    """Fits a candidate on one fold, and predicts new rows from picklable state."""

    _meta_features: Sequence[str] = ()
    _margin_record: str | None = None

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
        self._is_adapted = candidate.is_adapted(fold.targets[0].task)
        self._takes_frame = candidate.takes_frame or self._is_adapted
        id_column = fold.vectorizer_config.id_column
        is_id_used = id_column is not None and candidate.references_column(id_column)
        self._hidden_column = None if is_id_used else id_column
        self._withheld_terms = fold.vectorizer_config.withheld_terms
        self._hides_ngrams = TextNgrams() not in candidate.feature_steps.explicit_options
        self._feature_pipeline, features = fold.fit_features(
            candidate.feature_steps, needs_matrix=not self._takes_frame or bool(encodings)
        )
        self._meta_features = candidate.meta_features
        self._margin_record = candidate.margin_record
        self._layouts = [
            _OutputLayout(target.task, target.classes, float(target.labels.y[0]))
            for target in fold.targets
        ]
        model_input = self._append_meta_features(self._select_input(features, fold.rows), fold.rows)
        target_groups = _group_targets(candidate, fold)
        context.remaining_fit_count = (
            len(target_groups) * candidate.seeds * (1 + candidate.pseudo_labels)
        )
        context.predicted_row_count = len(fold.rows.stored_indices) - len(fold.y)
        transform = candidate.find_transform(context.task)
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
            if (base := self._get_base_outputs(fold.rows, indices[0])) is not None:
                train_base, base = np.split(base[target.rows], [len(labels.y)])
                labels = replace(labels, base_margin=labels.objective.to_margin(train_base))
            model = TransformedTargetModel(transform) if transform else TargetModel()
            X_train = take_input_rows(X, slice(len(labels.y)))
            X_predict = take_input_rows(X, slice(len(labels.y), None))
            model.fit(candidate, X_train, labels, context, f"target-{indices[0]}")
            if candidate.pseudo_labels:
                X_train, labels = add_pseudo_labels(model, X, labels, fold.test_count)
                model = TargetModel()
                model.fit(candidate, X_train, labels, context, f"pseudo-labeled-{indices[0]}")
            outputs.append(model.predict(X_predict, base))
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
        X = self._append_meta_features(self._select_input(features, rows), rows)
        outputs = [
            model.predict(
                _append_encodings(X, [*map(encode_rows, fitted_encoders)]),
                self._get_base_outputs(rows, indices[0]),
                **({} if rows.observed is None else {"observed": rows.observed[:, indices[0]]}),
            )
            for indices, fitted_encoders, model in self._stages
        ]
        return self._assemble_outputs(outputs, len(X))

    def _append_meta_features(self, X: ModelInput, rows: InputRows) -> ModelInput:
        """Add margins rather than probabilities, which a linear model could not pass through."""
        columns = {}
        for name in self._meta_features:
            for task, *_ in self._layouts:
                outputs = rows.base_predictions[name][:, task.start :][:, : task.output_count]
                margins = task.objective.to_margin(squeeze_outputs(outputs)).reshape(len(X), -1)
                for output_name, margin in zip(task.output_names, margins.T, strict=True):
                    columns[f"{output_name} from {name}"] = margin
        return _append_encodings(
            X, [FeatureMatrix.from_columns(columns, len(X))] if columns else []
        )

    def _get_base_outputs(self, rows: InputRows, target_index: int) -> Array | None:
        """Return the predictions of the record in `start_from`, for the classes of this fold."""
        if not self._margin_record:
            return None
        task, classes, _ = self._layouts[target_index]
        outputs = rows.base_predictions[self._margin_record][:, task.start :]
        outputs = outputs[:, classes] if task.output_count > 1 else outputs[:, :1]
        return outputs if outputs.shape[1] > BINARY_CLASS_COUNT else outputs[:, -1]

    def _select_input(self, features: FoldFeatures, rows: InputRows) -> ModelInput:
        if self._takes_frame and features.frame is not None:
            frame = drop_column(features.frame, self._hidden_column)
            if self._is_adapted:  # A feature step may have dropped or changed these.
                frame = frame.drop(columns=list(self._withheld_terms), errors="ignore")
                frame = frame.assign(**rows.keys.set_axis(frame.index))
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
        return np.column_stack(
            [
                task.expand_outputs(by_target[index], classes)
                if index in by_target
                else task.predict_constant(constant, classes, row_count)
                for index, (task, classes, constant) in enumerate(self._layouts)
            ]
        )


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
        and not candidate.is_adapted(targets[0].task)
        and not (candidate.pseudo_labels or candidate.find_transform(targets[0].task))
        and not (candidate.feature_steps.encoders or candidate.start_from or candidate.log_target)
        and candidate.create_model(FitOptions()).accepts_multiple_targets
        and all(_can_fit_jointly(targets[index], targets[indices[0]]) for index in indices)
    )
    return [indices] if is_joint else [[index] for index in indices]


def _can_fit_jointly(target: FoldTarget, first: FoldTarget) -> bool:
    weights: Any = target.labels.sample_weight
    return (
        isinstance(target.rows, slice)
        and not target.labels.objective.output_shape
        and target.labels.objective == first.labels.objective
        and (weights is None or bool((weights == first.labels.sample_weight).all()))
    )


def _append_encodings(X: ModelInput, encodings: list[FeatureMatrix]) -> ModelInput:
    if isinstance(X, FeatureMatrix):
        return X.concatenate_columns(encodings)
    frames = [pd.DataFrame(matrix.values, X.index, matrix.names, float) for matrix in encodings]
    return pd.concat([X, *frames], axis=1)
