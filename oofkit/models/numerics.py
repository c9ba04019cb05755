"""Array helpers for the models that are written in NumPy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from oofkit.features import FeatureMatrix, TrainingTarget
from oofkit.metrics import BINARY_CLASS_COUNT, Array
from oofkit.metrics.probability import from_logits, log_loss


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


def squeeze_outputs(outputs: Array) -> Array:
    """Return `(rows,)` for a single output column, and `(rows, outputs)` otherwise."""
    return outputs[:, 0] if outputs.shape[1] == 1 else outputs


def apply_link(outputs: Array, class_count: int) -> Array:
    """Return `(rows, outputs)` probabilities from logits, or regression outputs unchanged."""
    if class_count > BINARY_CLASS_COUNT:
        return from_logits(outputs)
    return from_logits(outputs.ravel()).reshape(outputs.shape) if class_count else outputs


def compute_loss(target: TrainingTarget, predictions: Array) -> float:
    """Return the weighted log loss, or squared or absolute error, of `Model.predict` outputs."""
    weights = target.sample_weight
    if target.y.ndim > 1 and weights is not None:
        weights = weights.repeat(target.y.shape[1])
    if target.y.ndim > 1 or not target.is_classification:
        predictions = predictions.ravel()
    if target.is_classification:
        return float(log_loss(target.y.ravel(), predictions, weights))
    errors = predictions - target.y.ravel()
    if target.uses_absolute_error:
        return float(
            np.average(np.abs(errors) + (1 - 2 * target.quantile) * errors, weights=weights)
        )
    return float(np.average(errors**2, weights=weights))


def normalize_weights(target: TrainingTarget) -> Array:
    """Return positive float32 sample weights with mean 1."""
    if target.sample_weight is None:
        return np.ones(len(target.y), np.float32)
    weights = target.sample_weight / target.sample_weight.mean()
    return np.maximum(weights, 1e-8).astype(np.float32)


def compute_quantile(values: Array, target: TrainingTarget) -> Array:
    """Return each column's weighted quantile: the constant that minimizes `target`'s loss."""
    weights = target.sample_weight
    method: Any = "linear" if weights is None else "inverted_cdf"
    return np.asarray(np.quantile(values, target.quantile, 0, weights=weights, method=method))


def compute_distances(left: Array, right: Array, dtype: type | None = None) -> Array:
    """Return the Euclidean distance from each row of `left` to each row of `right`."""
    values = (-2 * left) @ right.T
    values += np.square(left).sum(axis=1)[:, None]
    values += np.square(right).sum(axis=1)
    values = np.asarray(values, dtype)
    return np.asarray(np.sqrt(np.maximum(values, 0, out=values), out=values))


def add_to_diagonal(gram: Array, penalty: Array | float) -> Array:
    """Return a regularized copy of `gram`, in the column order in which LAPACK works in place."""
    regularized = gram.copy().T
    regularized[np.diag_indices(len(gram))] += penalty
    return regularized


def solve_kernel_system(gram: Array, outputs: Array, penalties: Array) -> tuple[Array, Array]:
    """Return the coefficients of kernel ridge regression, and its leave-one-out predictions."""
    from scipy import linalg

    regularized = add_to_diagonal(gram, penalties)
    factor = linalg.cholesky(regularized, overwrite_a=True, check_finite=False)
    inverse = linalg.get_lapack_funcs("trtri", [factor])(factor, overwrite_c=True)[0]
    coefficients = inverse @ (inverse.T @ outputs)
    return coefficients, outputs - coefficients / np.einsum("ij,ij->i", inverse, inverse)[:, None]


def predict_in_chunks(
    predict: Callable[[FeatureMatrix], Array], X: FeatureMatrix, chunk_rows: int
) -> Array:
    """Apply `predict` to `chunk_rows` rows at a time, which bounds its memory."""
    starts = range(0, max(len(X), 1), chunk_rows)
    return np.concatenate([predict(X.take(slice(start, start + chunk_rows))) for start in starts])
