"""Kernel ridge regression with a learned metric: a recursive feature machine."""

from typing import ClassVar, override

import numpy as np

from oofkit.arrays import Array
from oofkit.features import FeatureMatrix, NumericPreprocessor
from oofkit.models.base import Model, register_model
from oofkit.models.numerics import (
    OutputCalibrator,
    OutputScaler,
    add_to_diagonal,
    compute_distances,
    normalize_weights,
    predict_in_chunks,
    solve_kernel_system,
)
from oofkit.tasks import TrainingTarget

PILOT_ROWS = 1500  # Each pass factorizes three such matrices, in a few hundredths of a second each.
MAX_TRAIN_ROWS = 60_000  # Bounds the Nyström features to about 300 MB.
CHUNK_ROWS = 4000  # Bounds a kernel block to about 60 MB.
INITIAL_PENALTY = 0.1  # Of the kernel's unit diagonal. Each pass moves it by one step.
MIN_PENALTY = 4e-3  # A smaller one can make the factorization fail in single precision.
PENALTY_STEP = 4  # The error is flat near its minimum, so a coarse grid suffices.
CENTER_JITTER = 2e-3  # Keeps the matrix of duplicate centers positive definite.
MIN_DISTANCE = 1e-2  # The Laplace kernel has no derivative at zero.
MAX_GRADIENT_OUTPUTS = 8  # Each output costs one pass over the Gram matrix.


@register_model
class KernelRidge(Model):
    """A Laplace kernel on a distance learned from the gradients of the fit."""

    name = "kernel"
    accepts_multiple_targets = True
    defaults: ClassVar = {
        "bandwidth": 3.0,
        "passes": 3,
        "centres": 3500,
        "diagonal": True,
        "power": 0.5,
    }
    search_space: ClassVar = {
        "bandwidth": (1.0, 10.0),
        "diagonal": [True, False],
        "power": (0.25, 0.6),
    }

    @override
    def fit(self, X: FeatureMatrix, target: TrainingTarget) -> None:
        rng = np.random.default_rng(self.options.seed)
        indices = rng.permutation(target.subsample_indices(MAX_TRAIN_ROWS))
        target = target.take(indices)
        self._preprocessor = NumericPreprocessor("robust").fit(X)
        inputs = self._preprocessor.transform(X.take(indices), np.float32)
        scaler = OutputScaler.fit(target)
        outputs = scaler.transform(target.outputs)
        weights = normalize_weights(target)
        penalty = self._learn_projection(inputs, outputs, weights, target.get_validation_mask(2))
        inputs = _apply_projection(inputs, self._projection)
        if target.structure_row_count <= self.params["centres"]:
            self._centers = inputs
            gram = _compute_kernel(inputs, inputs)
            self._coefficients, loo_outputs = solve_kernel_system(gram, outputs, penalty / weights)
        else:
            self._centers = inputs[: max(self.params["centres"] // 3, 1)].copy()
            self._coefficients, loo_outputs = _solve_low_rank(
                inputs, self._centers, outputs, weights, penalty
            )
        self._calibrator = OutputCalibrator(scaler).fit(loo_outputs, target)

    @override
    def predict(self, X: FeatureMatrix) -> Array:
        return self._calibrator.transform(predict_in_chunks(self._predict_chunk, X, CHUNK_ROWS))

    def _predict_chunk(self, X: FeatureMatrix) -> Array:
        inputs = _apply_projection(self._preprocessor.transform(X, np.float32), self._projection)
        return np.asarray(_compute_kernel(inputs, self._centers) @ self._coefficients)

    def _learn_projection(
        self, inputs: Array, outputs: Array, weights: Array, is_validation: Array
    ) -> float:
        """Scale up the directions along which the fit varies. Return the best ridge penalty."""
        from scipy import linalg

        train = np.flatnonzero(~is_validation)[:PILOT_ROWS]
        validation = np.flatnonzero(is_validation)[:PILOT_ROWS]
        projection = np.ones(inputs.shape[1], np.float32)
        best_error = np.inf
        best_penalty = INITIAL_PENALTY
        for _ in range(self.params["passes"] + 1):
            typical_distance = np.sqrt(
                2 * _apply_projection(inputs[train], projection).var(axis=0).sum()
            )
            projection = projection / np.float32(self.params["bandwidth"] * (typical_distance or 1))
            centers = _apply_projection(inputs[train], projection)
            gram = _compute_kernel(centers, centers)
            cross_kernel = _compute_kernel(
                _apply_projection(inputs[validation], projection), centers
            )
            fits = []
            for penalty in (best_penalty / PENALTY_STEP, best_penalty, best_penalty * PENALTY_STEP):
                regularized = add_to_diagonal(gram, penalty / weights[train])
                factor = linalg.cho_factor(regularized, overwrite_a=True, check_finite=False)
                coefficients = linalg.cho_solve(factor, outputs[train], check_finite=False)
                errors = np.square(cross_kernel @ coefficients - outputs[validation]).mean(axis=1)
                fits.append((float(errors @ weights[validation]), penalty, coefficients))
            error, penalty, coefficients = min(fits, key=lambda fit: fit[0])
            if error >= best_error:
                break
            best_error = error
            best_penalty = max(penalty, MIN_PENALTY)
            self._projection = projection
            projection = self._update_projection(centers, gram, coefficients, projection)
        return best_penalty

    def _update_projection(
        self, centers: Array, gram: Array, coefficients: Array, projection: Array
    ) -> Array:
        """Return a power of the average outer product of the fit's gradients."""
        if coefficients.shape[1] > MAX_GRADIENT_OUTPUTS:  # A sketch has the same expectation.
            shape = (coefficients.shape[1], MAX_GRADIENT_OUTPUTS)
            rng = np.random.default_rng(self.options.seed)
            coefficients = coefficients @ rng.standard_normal(shape, np.float32)
        distances = -np.log(np.maximum(gram, 1e-30))
        derivatives = np.where(
            distances > MIN_DISTANCE, gram / np.maximum(distances, MIN_DISTANCE), 0
        )
        is_diagonal = self.params["diagonal"]
        moments = np.zeros((len(projection),) * (1 if is_diagonal else 2))
        for column in coefficients.T:
            gradients = derivatives @ (column[:, None] * centers)
            gradients -= (derivatives @ column)[:, None] * centers
            gradients = _apply_projection(gradients, projection.T)
            gradients -= gradients.mean(axis=0) * 0.5
            moments += np.square(gradients).sum(axis=0) if is_diagonal else gradients.T @ gradients
        moments /= moments.max() or 1
        eigenvalues, eigenvectors = (moments, 1) if is_diagonal else np.linalg.eigh(moments)
        scales = (np.abs(eigenvalues) + 1e-6) ** self.params["power"]
        return np.asarray(eigenvectors * scales, np.float32)


def _apply_projection(inputs: Array, projection: Array) -> Array:
    """Multiply by a matrix, or by a diagonal matrix that is stored as a vector."""
    return np.asarray(inputs * projection if projection.ndim == 1 else inputs @ projection)


def _compute_kernel(left: Array, right: Array) -> Array:
    values = compute_distances(left, right)
    return np.asarray(np.exp(np.negative(values, out=values), out=values))


def _solve_low_rank(
    inputs: Array, centers: Array, outputs: Array, weights: Array, penalty: float
) -> tuple[Array, Array]:
    """Like `solve_kernel_system`, with the Nyström approximation on `centers`."""
    from scipy import linalg

    center_gram = add_to_diagonal(_compute_kernel(centers, centers), CENTER_JITTER)
    whitening = linalg.lapack.strtri(linalg.cholesky(center_gram))[0]
    chunks = np.array_split(inputs, len(inputs) // CHUNK_ROWS + 1)
    features = np.concatenate([_compute_kernel(chunk, centers) @ whitening for chunk in chunks])
    root_weights = np.sqrt(weights)[:, None]
    features *= root_weights
    gram = (features.T @ features).astype(np.float64)
    gram = add_to_diagonal(gram, penalty + 1e-6 * len(inputs))
    coefficients = linalg.solve(gram, features.T @ (outputs * root_weights), assume_a="pos")
    coefficients = coefficients.astype(np.float32)
    # Every row gets the mean leverage, which is cheap to compute.
    leverage = (len(centers) - penalty * np.trace(linalg.inv(gram))) / len(inputs)
    residuals = outputs - features @ coefficients / root_weights
    return whitening @ coefficients, outputs - residuals / np.float32(1 - leverage)
