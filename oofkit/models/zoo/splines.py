"""An additive model: a smooth curve for each number, and a coefficient for each category."""

from typing import Any, ClassVar, override

import numpy as np

from oofkit.arrays import Array
from oofkit.features import FeatureMatrix, NumericPreprocessor, PiecewiseLinearEncoder
from oofkit.models.base import Model, ResourceProfile, register_model
from oofkit.models.numerics import predict_in_chunks
from oofkit.models.sklearn_adapter import predict_outputs
from oofkit.tasks import ClassObjective, Quantile, SquaredError, TrainingTarget

# Descending, so each fit starts from a smoother one.
PENALTIES = (100.0, 30.0, 10.0, 3.0, 1.0, 0.3, 0.1)
MAX_DESIGN_ELEMENTS = 60_000_000  # 240 MB in single precision.
CHUNK_ROWS = 50_000  # Bounds the memory of the basis.


@register_model
class Splines(Model):
    """A linear model on linear splines, with its penalty chosen inside the fold."""

    name = "splines"
    resources = ResourceProfile(memory_multiplier=12)
    objectives: ClassVar = {
        SquaredError: "ridge",
        Quantile: "shifted ridge",
        ClassObjective: "logistic",
    }
    defaults: ClassVar = {"knots": 8, "penalty_count": len(PENALTIES)}
    search_space: ClassVar = {"knots": (2, 24)}

    @override
    def fit(self, X: FeatureMatrix, target: TrainingTarget) -> None:
        from sklearn.linear_model import LogisticRegression, Ridge

        self._preprocessor = NumericPreprocessor("robust", max_levels=64).fit(X)
        values = self._preprocessor.transform(X, np.float32)
        self._splines = PiecewiseLinearEncoder(self.params["knots"])
        self._splines.fit(values[:, : self._preprocessor.numeric_count])
        column_count = values.shape[1] + self._splines.output_count
        indices = target.subsample_indices(MAX_DESIGN_ELEMENTS // column_count)
        design = self._build_design(values[indices])
        target = target.take(indices)
        classifier = LogisticRegression(warm_start=True, max_iter=150, tol=3e-4)
        self._estimator: Any = (
            classifier if self.select_objective(target) == "logistic" else Ridge()
        )
        self._fit_estimator(design, target, self._select_penalty(design, target))
        self._offset: Array | float = 0.0
        if self.select_objective(target) == "shifted ridge":
            residuals = target.y - self._estimator.predict(design)
            self._offset = target.objective.fit_constant(residuals, target.sample_weight)

    @override
    def predict(self, X: FeatureMatrix) -> Array:
        return predict_in_chunks(self._predict_chunk, X, CHUNK_ROWS) + self._offset

    def _predict_chunk(self, X: FeatureMatrix) -> Array:
        design = self._build_design(self._preprocessor.transform(X, np.float32))
        return predict_outputs(self._estimator, design, self.objective)

    def _build_design(self, values: Array) -> Array:
        return np.hstack([values, self._splines.transform(values) - 0.5])

    def _select_penalty(self, design: Array, target: TrainingTarget) -> float:
        """Lower the penalty until the validation loss rises."""
        is_validation = target.get_validation_mask(2)
        train_design = design[~is_validation]
        losses = []
        for penalty in PENALTIES[: self.params["penalty_count"]]:
            self._fit_estimator(train_design, target.take(~is_validation), penalty)
            predictions = predict_outputs(self._estimator, design[is_validation], self.objective)
            losses.append(target.take(is_validation).compute_loss(predictions))
            if losses[-1] > min(losses):
                break
            if self.options.remaining_seconds < 0 and penalty > PENALTIES[-1]:
                self.is_truncated = True
                self._effective_params = {"penalty_count": len(losses)}
                break
        return PENALTIES[int(np.argmin(losses))]

    def _fit_estimator(self, design: Array, target: TrainingTarget, penalty: float) -> None:
        self._estimator.set_params(alpha=penalty)
        self._estimator.fit(design, target.y, sample_weight=target.sample_weight)
