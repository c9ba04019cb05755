"""The fitted models of one target in one fold, and the check of every model's output."""

import math
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from oofkit.competition import Panel
from oofkit.errors import OofkitError
from oofkit.evaluation.cv_plan import VALIDATED_INNER_FOLD_COUNT
from oofkit.features import FeatureMatrix, TrainingTarget
from oofkit.features.base import MAX_ENCODED_ELEMENTS
from oofkit.features.selection import select_correlated_columns
from oofkit.features.training_target import remove_target_offset
from oofkit.metrics import Array
from oofkit.models.base import SEED_MODULUS, FitOptions, Model
from oofkit.models.candidate import Candidate
from oofkit.models.forecaster import create_forecaster, is_forecast_model
from oofkit.models.numerics import compute_quantile
from oofkit.sampling import subsample_rows

type ModelInput = FeatureMatrix | pd.DataFrame
type EffectiveParams = Mapping[str, Mapping[str, Any]]
"""For each fit of a fold, the parameters that repeat it without a deadline."""

MAX_FIT_TIME_FRACTION = 0.8
MIN_FIT_SECONDS = 0.2
LOG_UNIT_MEDIAN_FRACTION = 0.05
MAX_LOG_EXTRAPOLATION = 0.5
PROBABILITY_EPSILON = 1e-6


@dataclass
class FitContext:
    """Fits the models of one fold, divides its time between them, and collects their results.

    Attributes
    ----------
    options : FitOptions
        The threads, the device, and the deadline of the whole fold.
    replayed_params : mapping
        The `effective_params` of an earlier fit of this fold, to be repeated.
    panel : Panel or None
        The series of a forecasting competition, whose models are wrapped as forecasters.
    remaining_fit_count : int
        Number of fits that share the remaining time.
    predicted_row_count : int
        The rows to predict after each fit. Their time is reserved.
    """

    options: FitOptions
    replayed_params: EffectiveParams = field(default_factory=dict)
    panel: Panel | None = None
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
        if self.panel is not None and is_forecast_model(candidate, self.panel):
            model: Model = create_forecaster(candidate, options, self.panel)
        else:
            model = candidate.create_model(options)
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
        self._is_classification = target.is_classification
        self._output_shape = (target.class_count,) if target.is_multiclass else target.y.shape[1:]
        # A forecaster needs the whole history on its own scale, and subsamples it by itself.
        is_forecaster = is_forecast_model(candidate, context.panel)
        if candidate.max_rows and len(X) > candidate.max_rows and not is_forecaster:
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
            self._max_log = math.inf if is_forecaster else target.y.max() + MAX_LOG_EXTRAPOLATION
        base = Candidate(candidate.start_from) if candidate.start_from else None
        self._offset: Array | float = 0.0
        stages = [candidate] if base is None else [base, candidate]
        if not is_forecaster and all(stage.model_class.allows_target_offset for stage in stages):
            target, self._offset = remove_target_offset(target)
        self._base_model = None
        if base is not None:
            self._base_model = context.fit_model(base, candidate.seed, f"{label}-base", X, target)
            target = replace(target, base_margin=self._predict_margin(self._base_model, X))
        if target.is_asymmetric and not candidate.model_class.fits_quantiles:
            self._offset += self._estimate_quantile_shift(candidate, X, target, context, label)
        self._models = []
        for index in range(candidate.seeds):
            model = context.fit_model(
                candidate, candidate.seed + index, f"{label}-seed-{index}", X, target
            )
            context.record_result(model, X)
            self._models.append(model)

    def predict(self, X: ModelInput) -> Array:
        """Return the mean over seeds, in the shape that `Model.predict` documents."""
        if self._column_indices is not None:
            X = X.take_columns(self._column_indices)
        options = {}
        if self._base_model is not None:
            options["base_margin"] = self._predict_margin(self._base_model, X)
        outputs = [self._predict_checked(model, X, **options) for model in self._models]
        predictions = np.mean(outputs, axis=0, dtype=np.float64) + self._offset
        if self._log_unit is not None:
            predictions = np.expm1(np.minimum(predictions, self._max_log)) * self._log_unit
        return predictions

    def _estimate_quantile_shift(
        self,
        candidate: Candidate,
        X: ModelInput,
        target: TrainingTarget,
        context: FitContext,
        label: str,
    ) -> Array:
        """Return the target's quantile of a pilot model's residuals on inner validation rows."""
        is_validation = target.get_validation_mask(VALIDATED_INNER_FOLD_COUNT)
        X_train, X_validation = (take_input_rows(X, m) for m in (~is_validation, is_validation))
        pilot = context.fit_model(
            candidate, candidate.seed, f"{label}-pilot", X_train, target.take(~is_validation)
        )
        validation = target.take(is_validation)
        residuals = validation.y - self._predict_checked(pilot, X_validation)
        return compute_quantile(residuals, validation)

    def _predict_margin(self, model: Model, X: ModelInput) -> Array:
        predictions = self._predict_checked(model, X)
        if not self._is_classification:
            return predictions
        clipped = np.clip(predictions, PROBABILITY_EPSILON, 1 - PROBABILITY_EPSILON)
        return np.log(clipped if self._output_shape else clipped / (1 - clipped))

    def _predict_checked(self, model: Model, X: ModelInput, **options: Array) -> Array:
        """Every model's output passes through here, so that none is misread as other rows."""
        output = np.asarray(model.predict(_adapt_input(model, X), **options))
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
    return np.union1d(np.r_[later_rows, cut_rows], target.find_first_class_rows())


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
    if target.is_classification:
        raise OofkitError("log_target needs a regression target; got classes")
    if target.y.min() < 0:
        raise OofkitError(f"log_target needs target values of 0 or more; got {target.y.min():g}")
    return LOG_UNIT_MEDIAN_FRACTION * float(np.median(target.y[target.y > 0]))
