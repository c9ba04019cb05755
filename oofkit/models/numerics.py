"""What the models that are written in NumPy share: scaling, chunks and calibration."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from oofkit.arrays import Array, from_logits, log_loss, squeeze_outputs
from oofkit.tasks import Logistic, Quantile, Softmax, SquaredError, TrainingTarget

MAX_MATRIX_CLASSES = 8
"""More classes share one temperature, since a matrix has too many parameters to fit."""
MAX_CALIBRATION_ELEMENTS = 2_000_000  # Ample for a few dozen parameters, and under a second.
CALIBRATION_PENALTY = 0.5  # Keeps the slopes finite when the classes are separable.
LOG_TEMPERATURE_BOUNDS = (-5.0, 6.0)  # From the class frequencies alone to near certainty.


@dataclass(frozen=True)
class OutputScaler:
    """Standardizes `(rows, outputs)` targets. A target's classes share one scale."""

    mean: Array
    scale: Array

    @classmethod
    def fit(cls, target: TrainingTarget) -> Self:
        """Return the scaler of `target.outputs`."""
        outputs = target.outputs
        scale = outputs.std(axis=0 if target.y.ndim > 1 else None)
        mean = np.average(outputs, axis=0, weights=target.sample_weight)
        return cls(mean, np.where(scale > 0, scale, 1))

    def transform(self, outputs: Array) -> Array:
        """Return standardized float32 outputs."""
        return np.asarray((outputs - self.mean) / self.scale, np.float32)

    def inverse_transform(self, outputs: Array) -> Array:
        """Return float64 outputs on the target's scale."""
        return np.asarray(outputs.astype(np.float64) * self.scale + self.mean)


def normalize_weights(target: TrainingTarget) -> Array:
    """Return positive float32 sample weights with mean 1."""
    if target.sample_weight is None:
        return np.ones(len(target.y), np.float32)
    weights = target.sample_weight / target.sample_weight.mean()
    return np.maximum(weights, 1e-8).astype(np.float32)


class OutputCalibrator:
    """Maps standardized `(rows, outputs)` predictions to the outputs of `Model.predict`."""

    def __init__(self, scaler: OutputScaler) -> None:
        self._scaler = scaler

    def fit(self, outputs: Array, target: TrainingTarget) -> Self:
        """Fit on out-of-sample `outputs`, such as leave-one-out predictions."""
        self.objective = target.objective
        self._slope: Array = np.ones(1)
        self._intercept: Array | float = 0.0
        indices = target.subsample_indices(MAX_CALIBRATION_ELEMENTS // outputs.shape[1])
        fit, _ = self.objective.select(CALIBRATIONS, "A least-squares model")
        fit(self, outputs[indices].astype(np.float64), target.take(indices))
        return self

    def transform(self, outputs: Array) -> Array:
        """Return probabilities, or values on the target's scale."""
        outputs = outputs.astype(np.float64)
        outputs = outputs @ self._slope if self._slope.ndim > 1 else outputs * self._slope
        outputs += self._intercept
        _, is_standardized = self.objective.select(CALIBRATIONS, "A least-squares model")
        if is_standardized:
            outputs = self._scaler.inverse_transform(outputs)
        return squeeze_outputs(self.objective.from_margin(outputs))

    def _fit_shift(self, outputs: Array, target: TrainingTarget) -> None:
        residuals = self._scaler.transform(target.outputs) - outputs
        self._intercept = target.objective.fit_constant(residuals, target.sample_weight)

    def _fit_sigmoids(self, outputs: Array, target: TrainingTarget) -> None:
        fits = [
            _fit_logistic(column[:, None], y, target.sample_weight)
            for column, y in zip(outputs.T, target.y.reshape(outputs.shape).T, strict=True)
        ]
        self._slope = np.ravel([slope for slope, _ in fits])
        self._intercept = np.ravel([intercept for _, intercept in fits])

    def _fit_softmax(self, outputs: Array, target: TrainingTarget) -> None:
        if len(np.unique(target.y)) == outputs.shape[1] <= MAX_MATRIX_CLASSES:
            self._slope, self._intercept = _fit_logistic(outputs, target.y, target.sample_weight)
        else:
            self._fit_temperature(outputs, target)

    def _fit_temperature(self, outputs: Array, target: TrainingTarget) -> None:
        from scipy.optimize import minimize_scalar

        self._intercept = np.log(np.maximum(self._scaler.mean, 1e-9))

        def compute_objective(log_slope: float) -> float:
            probabilities = from_logits(outputs * np.exp(log_slope) + self._intercept)
            return float(log_loss(target.y, probabilities, target.sample_weight))

        result = minimize_scalar(
            compute_objective, bounds=LOG_TEMPERATURE_BOUNDS, options={"xatol": 0.01}
        )
        self._slope = np.exp([result.x])


CALIBRATIONS: dict[type, tuple[Callable[..., None], bool]] = {
    SquaredError: (lambda *_: None, True),
    Quantile: (OutputCalibrator._fit_shift, True),
    Logistic: (OutputCalibrator._fit_sigmoids, False),
    Softmax: (OutputCalibrator._fit_softmax, False),
}
"""Each objective's fit, and whether its margin is a standardized value rather than a logit."""


def _fit_logistic(outputs: Array, y: Array, sample_weight: Array | None) -> tuple[Array, Array]:
    """Return the `(outputs, outputs)` coefficients and the intercepts of a logistic regression."""
    from sklearn.linear_model import LogisticRegression

    if np.ptp(y) == 0:
        return np.zeros((1, 1)), np.array([np.log(len(y) + 1) * (2 * y[0] - 1)])
    estimator = LogisticRegression(alpha=CALIBRATION_PENALTY, solver="newton-cholesky")
    estimator.fit(outputs, y, sample_weight=sample_weight)
    return estimator.coef_.T, estimator.intercept_
