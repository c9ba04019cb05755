"""Closed-form linear models, whose cost hardly depends on the number of classes or targets."""

from typing import ClassVar, override

import numpy as np

from oofkit.arrays import Array
from oofkit.features import FeatureMatrix, NumericPreprocessor
from oofkit.models.base import Model, ResourceProfile, register_model
from oofkit.models.numerics import (
    OutputCalibrator,
    OutputScaler,
    normalize_weights,
    predict_in_chunks,
)
from oofkit.tasks import TrainingTarget

MAX_INPUT_ELEMENTS = 8_000_000  # Further rows barely change so few coefficients.
MIN_TRAIN_ROWS = 20_000  # A wide table still needs many rows for each column.
CHUNK_ROWS = 20_000  # Bounds the memory of the one-hot columns.
RELATIVE_PENALTIES = np.logspace(-6, 2, 17)
"""Candidate penalties, as multiples of the row count."""
MIN_RESIDUAL_FRACTION = 0.1  # Generalized cross-validation is unstable near interpolation.
MAX_LEVERAGE = 0.999  # Keeps a leave-one-out residual finite.


@register_model
class Ridge(Model):
    """Ridge regression for all classes or targets at once, tuned by leave-one-out error."""

    name = "ridge"
    library = "numpy"
    resources = ResourceProfile(memory_multiplier=3)
    accepts_multiple_targets = True
    defaults: ClassVar = {"levels": 32}

    @override
    def fit(self, X: FeatureMatrix, target: TrainingTarget) -> None:
        indices = target.subsample_indices(max(MAX_INPUT_ELEMENTS // len(X.names), MIN_TRAIN_ROWS))
        X = X.take(indices)
        target = target.take(indices)
        self._preprocessor = NumericPreprocessor("robust", self.params["levels"]).fit(X)
        inputs = self._preprocessor.transform(X, np.float64)
        weights = normalize_weights(target).astype(np.float64)
        self._input_mean = np.average(inputs, axis=0, weights=weights)
        scaler = OutputScaler.fit(target)
        outputs = scaler.transform(target.outputs)
        inputs -= self._input_mean
        self._coefficients, loo_outputs = _solve_ridge(inputs, outputs, weights)
        self._calibrator = OutputCalibrator(scaler).fit(loo_outputs, target)

    @override
    def predict(self, X: FeatureMatrix) -> Array:
        return self._calibrator.transform(predict_in_chunks(self._predict_chunk, X, CHUNK_ROWS))

    def _predict_chunk(self, X: FeatureMatrix) -> Array:
        inputs = self._preprocessor.transform(X, np.float64) - self._input_mean
        return np.asarray(inputs @ self._coefficients)


def _solve_ridge(inputs: Array, outputs: Array, weights: Array) -> tuple[Array, Array]:
    """Return the coefficients and the leave-one-out predictions, for centered arguments."""
    root_weights = np.sqrt(weights)[:, None]
    inputs = inputs * root_weights
    weighted_outputs = outputs * root_weights
    # Both Gram matrices have the same nonzero eigenvalues, and the cost is cubic in their size.
    is_wide = inputs.shape[1] > len(inputs)
    eigenvalues, eigenvectors = np.linalg.eigh(inputs @ inputs.T if is_wide else inputs.T @ inputs)
    eigenvalues = np.maximum(eigenvalues, 0)
    components = eigenvectors * np.sqrt(eigenvalues) if is_wide else inputs @ eigenvectors
    projections = components.T @ weighted_outputs
    # Generalized cross-validation scores every penalty without a pass over the rows.
    inverses = 1 / (eigenvalues + len(inputs) * RELATIVE_PENALTIES[:, None])
    explained = ((2 - eigenvalues * inverses) * inverses) @ np.square(projections).sum(axis=1)
    residual_dof = np.maximum(len(inputs) - 1 - inverses @ eigenvalues, 1e-9)
    errors = np.maximum(np.square(weighted_outputs).sum() - explained, 0) / residual_dof**2
    inverse = inverses[
        np.argmin(np.where(residual_dof > MIN_RESIDUAL_FRACTION * len(inputs), errors, np.inf))
    ]
    coefficients = inverse[:, None] * projections
    leverages = np.minimum(np.square(components) @ inverse + weights / len(inputs), MAX_LEVERAGE)
    residuals = outputs - components @ coefficients / root_weights
    loo_outputs = outputs - residuals / (1 - leverages[:, None])
    if is_wide:
        dual_coefficients = eigenvectors @ (inverse[:, None] * (eigenvectors.T @ weighted_outputs))
        return inputs.T @ dual_coefficients, loo_outputs
    return eigenvectors @ coefficients, loo_outputs
