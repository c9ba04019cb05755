"""Kernel methods that learn their distance: kernel ridge regression and a Gaussian process."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, override

import numpy as np

from oofkit.arrays import Array, from_logits
from oofkit.features import FeatureMatrix, NumericPreprocessor
from oofkit.models.base import Model, register_model
from oofkit.models.numerics import (
    OutputCalibrator,
    OutputScaler,
    normalize_weights,
)
from oofkit.tasks import ClassObjective, Quantile, SquaredError, TrainingTarget

PILOT_ROWS = 1500  # Each pass factorizes three such matrices, in a few hundredths of a second each.
MAX_TRAIN_ROWS = 60_000  # Bounds the Nyström features to about 300 MB.
KERNEL_CHUNK_ROWS = 4000  # Bounds a kernel block to about 60 MB.
INITIAL_PENALTY = 0.1  # Of the kernel's unit diagonal. Each pass moves it by one step.
MIN_PENALTY = 4e-3  # A smaller one can make the factorization fail in single precision.
PENALTY_STEP = 4  # The error is flat near its minimum, so a coarse grid suffices.
CENTER_JITTER = 2e-3  # Keeps the matrix of duplicate centers positive definite.
MIN_LAPLACE_DISTANCE = 1e-2  # The Laplace kernel has no derivative at zero.
MAX_GRADIENT_OUTPUTS = 8  # Each output costs one pass over the Gram matrix.

type Covariance = Callable[[Array, Array], Array]

CHILD_FRACTION = 0.58
"""The fraction of a cell's rows in each half. The overlap gives the boundary its neighbors."""

AMPLITUDES = (2, 6, 20, 60, 200)  # Steps of about 3, from noisy to separable classes.
MAX_NEWTON_STEPS = 8  # Each amplitude starts from the last one's mode, so few are needed.
LOGIT_TOLERANCE = 0.5  # Newton's method converges quadratically after a step this small.
MIN_VARIANCE = 1e-5  # Keeps the working response of a certain row finite.

CHUNK_ROWS = 5000  # Bounds a covariance block to about 100 MB.
COVARIANCE_CHUNK_ROWS = 64
"""So that the temporary arrays stay in the processor's cache."""
# The support rows are saved with the model, so this bounds its size.
MAX_SUPPORT_ELEMENTS = 15_000_000
MAX_BASIS_COLUMNS = 1200  # Each is a hyperparameter, and `tuning_rows` rows determine no more.
MAX_LAPLACE_COST = 1500**3
"""In outputs times rows cubed."""
OPTIMIZATION_TIME_FRACTION = 0.6  # The rest is for the solve on all rows.
MIN_NOISE = 1e-4  # Keeps the Gram matrix of duplicate rows positive definite.
RELATIVE_JITTER = 1e-5
"""The kernel's terms have single precision, so this fraction of their variance is noise."""
MIN_DISTANCE = 1e-5  # The rough kernel has no derivative at zero.
MAX_LOG_MAGNITUDE = 9  # Keeps a line search's trial within single precision.
MAX_EXPONENT = 40
"""Avoids subnormal numbers, on which arithmetic is slow."""
INTERCEPT_VARIANCE = 0.1  # The outputs are centered, so only a cell's own level is left.
KERNEL_PRIOR_MEANS = np.array([0.0, -1.0, -1.5, 0.0, -1.0])
KERNEL_PRIOR_SCALES = np.array([1.5, 1.5, 2.0, 1.0, 2.5])
"""The normal priors of the logarithms of the fields of `_Kernel`."""
KERNEL_STEP = 0.3
"""The optimizer's unit for the kernel's parameters, to which the likelihood is most sensitive."""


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
        return self._calibrator.transform(X.map_chunks(self._predict_chunk, KERNEL_CHUNK_ROWS))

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
            distances > MIN_LAPLACE_DISTANCE, gram / np.maximum(distances, MIN_LAPLACE_DISTANCE), 0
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
    chunks = np.array_split(inputs, len(inputs) // KERNEL_CHUNK_ROWS + 1)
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


@dataclass(frozen=True)
class Cell:
    """A range of the support rows, with which the points in a region are predicted."""

    rows: slice = field(default_factory=lambda: slice(None))

    def predict(
        self, points: Array, support: Array, coefficients: Array, covariance: Covariance
    ) -> Array:
        """Return the `(points, outputs)` predictions."""
        return np.asarray(covariance(points, support[self.rows]) @ coefficients[self.rows])


@dataclass(frozen=True)
class Split:
    """Sends each point to one of two regions, by its projection on `direction`."""

    direction: Array
    threshold: float
    children: tuple[Cell | Split, ...]

    def predict(
        self, points: Array, support: Array, coefficients: Array, covariance: Covariance
    ) -> Array:
        """Return the `(points, outputs)` predictions."""
        outputs = np.empty((len(points), coefficients.shape[1]))
        is_lower = points @ self.direction <= self.threshold
        for child, mask in zip(self.children, (is_lower, ~is_lower), strict=True):
            if mask.any():
                outputs[mask] = child.predict(points[mask], support, coefficients, covariance)
        return outputs


def solve_in_cells(
    points: Array, outputs: Array, noise: Array, covariance: Covariance, max_cell_rows: int
) -> tuple[Cell | Split, Array, Array, Array]:
    """Halve the rows along their principal axis until the cells are small, and solve each cell.

    Returns
    -------
    partition : Cell or Split
        Predicts from the next two arrays.
    support, coefficients : ndarray of shape (support_rows, dimensions) and (support_rows, outputs)
        The rows of every cell, in order.
    loo_outputs : ndarray of shape (rows, outputs)
        Leave-one-out predictions.
    """
    cell_indices: list[Array] = []
    cell_coefficients = []
    loo_outputs = np.empty_like(outputs)

    def build_partition(indices: Array, is_inside: Array) -> Cell | Split:
        values = points[indices]
        child_count = int(CHILD_FRACTION * len(indices))
        if len(indices) <= max_cell_rows or 2 * child_count < len(indices):
            coefficients, predictions = solve_kernel_system(
                covariance(values, values), outputs[indices], noise[indices]
            )
            loo_outputs[indices[is_inside]] = predictions[is_inside]
            start = sum(map(len, cell_indices))
            cell_indices.append(indices)
            cell_coefficients.append(coefficients)
            return Cell(slice(start, start + len(indices)))
        centered = values - values.mean(axis=0)
        direction = np.linalg.eigh(centered.T @ centered).eigenvectors[:, -1]
        projections = values @ direction
        order = np.argsort(projections, kind="stable")
        is_lower = np.arange(len(order)) < len(order) // 2
        children = tuple(
            build_partition(indices[order[part]], (is_inside[order] & mask)[part])
            for part, mask in (
                (slice(child_count), is_lower),
                (slice(-child_count, None), ~is_lower),
            )
        )
        return Split(direction, float(np.median(projections)), children)

    partition = build_partition(np.arange(len(points)), np.ones(len(points), bool))
    support = points[np.concatenate(cell_indices)]
    return partition, support, np.concatenate(cell_coefficients), loo_outputs


def fit_laplace(gram: Array, target: TrainingTarget) -> tuple[Array, OutputCalibrator]:
    """Return the `(rows, outputs)` kernel coefficients and their calibrator.

    The kernel's amplitude is raised until the approximate leave-one-out loss rises.
    """
    scaler = OutputScaler.fit(target)
    frequencies = np.clip(scaler.mean, MIN_VARIANCE, 1 - MIN_VARIANCE)
    prior_logits = np.log(frequencies / (1 - frequencies))
    weights = normalize_weights(target)
    logits = np.zeros(target.outputs.T.shape)
    best_loss = np.inf
    for amplitude in AMPLITUDES:
        modes = [
            _find_mode(amplitude * gram, y, weights, prior_logit, class_logits)
            for y, prior_logit, class_logits in zip(
                target.outputs.T, prior_logits, logits, strict=True
            )
        ]
        coefficients, loo_logits = np.concatenate(modes, axis=2)
        calibrator = OutputCalibrator(scaler).fit(loo_logits, target)
        loss = target.compute_loss(calibrator.transform(loo_logits))
        if loss > best_loss:
            break
        best_loss = loss
        best_fit = amplitude * coefficients, calibrator
    return best_fit


def _find_mode(
    gram: Array, y: Array, weights: Array, prior_logit: float, logits: Array
) -> tuple[Array, Array]:
    """Update `logits` in place by Newton's method. Return the last step's kernel regression."""
    for _ in range(MAX_NEWTON_STEPS):
        probabilities = from_logits(logits + prior_logit)
        variances = np.maximum(probabilities * (1 - probabilities), MIN_VARIANCE)
        responses = logits + (y - probabilities) / variances
        solution = solve_kernel_system(gram, responses[:, None], 1 / (weights * variances))
        step = gram @ solution[0][:, 0] - logits
        logits += step
        if np.abs(step).max() < LOGIT_TOLERANCE:
            break
    return solution


class _Kernel(NamedTuple):
    """The sum of a smooth Matérn 5/2 kernel, a rough exponential kernel and noise."""

    input_scale: float
    smooth_variance: float
    rough_variance: float
    rough_rate: float
    noise_variance: float

    @property
    def total_noise(self) -> float:
        jitter = RELATIVE_JITTER * (self.smooth_variance + self.rough_variance)
        return self.noise_variance + MIN_NOISE + jitter

    def compute_terms(self, distances: Array) -> tuple[Array, Array, Array]:
        """Return the smooth term, -3 / distance times its derivative, and the rough term."""
        decay = np.exp(-np.minimum(distances, MAX_EXPONENT))
        decay *= self.smooth_variance
        derivative = decay * distances
        smooth = derivative * distances
        smooth *= 1 / 3
        derivative += decay
        smooth += derivative
        np.multiply(distances, -self.rough_rate, out=decay)
        rough = np.exp(np.maximum(decay, -MAX_EXPONENT, out=decay), out=decay)
        rough *= self.rough_variance
        return smooth, derivative, rough

    def compute_covariance(self, left: Array, right: Array) -> Array:
        covariance = np.full((len(left), len(right)), INTERCEPT_VARIANCE)
        for start in range(0, len(left), COVARIANCE_CHUNK_ROWS):
            rows = slice(start, start + COVARIANCE_CHUNK_ROWS)
            smooth, _, rough = self.compute_terms(compute_distances(left[rows], right, np.float32))
            covariance[rows] += smooth + rough
        return covariance


class _WarpBasis:
    """Splits each number into segments between its quantiles. A weighted sum of them is monotone.

    Attributes
    ----------
    dimensions : ndarray of shape (basis_columns,)
        The embedding dimension to which each basis column contributes.
    sources : ndarray of shape (basis_columns,)
        The feature from which each basis column derives, numbered from 0.
    """

    def __init__(self, X: FeatureMatrix, knot_count: int) -> None:
        self._preprocessor = NumericPreprocessor("robust").fit(X)
        values = self._preprocessor.transform(X, np.float64)
        knot_count = max(min(knot_count, MAX_BASIS_COLUMNS // values.shape[1]), 1)
        all_knots = np.quantile(values, np.linspace(0, 1, knot_count + 1), 0, method="nearest")
        segments = []
        for dimension, column_knots in enumerate(all_knots.T):
            knots = np.unique(column_knots)
            widths = np.diff(knots) if len(knots) > 1 else np.ones(1)
            # The initial warp is halfway between the identity and the ranks.
            scales = np.sqrt(widths.mean() / widths)
            bounds = np.r_[-np.inf, knots[1:-1], np.inf]
            segments.append(np.c_[np.full(len(scales), dimension), bounds[:-1], bounds[1:], scales])
        dimensions, self._lower, self._upper, self._scales = np.concatenate(segments).T
        self.dimensions = dimensions.astype(np.intp)
        source_indices = np.array(self._preprocessor.source_indices)[self.dimensions]
        self.sources = np.unique_inverse(source_indices).inverse_indices
        self._mean: Array | float = 0.0
        self._mean = self.transform(X).mean(axis=0)

    def transform(self, X: FeatureMatrix) -> Array:
        values = self._preprocessor.transform(X, np.float64)[:, self.dimensions]
        return np.asarray(np.clip(values, self._lower, self._upper) * self._scales - self._mean)

    def compute_embedding(self, basis: Array, weights: Array) -> Array:
        starts = np.flatnonzero(np.diff(self.dimensions, prepend=-1))
        return np.add.reduceat(basis * weights, starts, axis=1)


@register_model
class GaussianProcess(Model):
    """A Gaussian process with one length scale and one monotone warp per feature.

    They maximize the marginal likelihood of `tuning_rows` rows. Classes then get a logistic
    likelihood if the table is small, and keep the squared error otherwise. More than `cell_rows`
    rows are solved in overlapping cells of at most that size.
    """

    name = "gaussian-process"
    library = "scipy"
    accepts_multiple_targets = True
    objectives: ClassVar = {SquaredError: "exact", Quantile: "exact", ClassObjective: "laplace"}
    defaults: ClassVar = {
        "iterations": 25,
        "tuning_rows": 1000,
        "cell_rows": 2500,
        "knots": 6,
        "scale_prior": 0.6,
        "warp_prior": 0.3,
    }
    search_space: ClassVar = {
        "knots": (1, 12),
        "scale_prior": (0.15, 1.2),
        "warp_prior": (0.1, 0.8),
    }

    _partition: Cell | Split = Cell()

    @override
    def fit(self, X: FeatureMatrix, target: TrainingTarget) -> None:
        indices = np.random.default_rng(self.options.seed).permutation(len(X))
        self._basis = _WarpBasis(X.take(indices[:CHUNK_ROWS]), self.params["knots"])
        indices = indices[: MAX_SUPPORT_ELEMENTS // (self._basis.dimensions[-1] + 1)]
        X = X.take(indices)
        target = target.take(indices)
        rows = slice(self.params["tuning_rows"])
        basis = self._basis.transform(X.take(rows))
        scaler = OutputScaler.fit(target)
        outputs = scaler.transform(target.outputs).astype(np.float64)
        weights = normalize_weights(target)
        total_variance = self._basis.compute_embedding(basis, np.ones(1)).var(axis=0).sum()
        self._unit_scale = 1 / np.sqrt(total_variance or 1)
        vector = self._optimize_hyperparameters(basis, outputs[rows], weights[rows])
        self._kernel, self._basis_weights = self._unpack_vector(vector)
        points = X.map_chunks(self._embed_rows, CHUNK_ROWS)
        covariance = self._kernel.compute_covariance
        laplace_cost = outputs.shape[1] * target.structure_row_count**3
        if self.select_objective(target) == "laplace" and laplace_cost <= MAX_LAPLACE_COST:
            self._support = points
            self._coefficients, self._calibrator = fit_laplace(covariance(points, points), target)
            return
        noise = self._kernel.total_noise / weights
        self._partition, self._support, self._coefficients, loo_outputs = solve_in_cells(
            points, outputs, noise, covariance, self.params["cell_rows"]
        )
        self._calibrator = OutputCalibrator(scaler).fit(loo_outputs, target)

    @override
    def predict(self, X: FeatureMatrix) -> Array:
        return self._calibrator.transform(X.map_chunks(self._predict_chunk, CHUNK_ROWS))

    def _predict_chunk(self, X: FeatureMatrix) -> Array:
        return self._partition.predict(
            self._embed_rows(X), self._support, self._coefficients, self._kernel.compute_covariance
        )

    def _embed_rows(self, X: FeatureMatrix) -> Array:
        return self._basis.compute_embedding(self._basis.transform(X), self._basis_weights)

    def _optimize_hyperparameters(self, basis: Array, outputs: Array, weights: Array) -> Array:
        """Return the vector of maximum posterior density, or the best one at the deadline."""
        from scipy import optimize

        sources = self._basis.sources
        vector = np.zeros(len(_Kernel._fields) + sources.max() + 1 + len(sources))
        reserved_seconds = (1 - OPTIMIZATION_TIME_FRACTION) * self.options.remaining_seconds

        def stop_at_deadline(_: Any) -> None:
            if self.options.remaining_seconds < reserved_seconds:
                self.is_truncated = True
                raise StopIteration

        result = optimize.minimize(
            self._compute_objective,
            vector,
            (basis, outputs, weights),
            "L-BFGS-B",
            jac=True,
            callback=stop_at_deadline,
            options={"maxiter": self.params["iterations"], "ftol": 1e-4},
        )
        self._effective_params = {"iterations": max(int(result.nit), 1)}
        return np.asarray(result.x)

    def _unpack_vector(self, vector: Array) -> tuple[_Kernel, Array]:
        """Return the kernel and the basis weights. `vector` holds their standardized logarithms."""
        sources = self._basis.sources
        kernel_part, scale_part, warp_part = np.split(vector, [len(_Kernel._fields), -len(sources)])
        log_fields = KERNEL_PRIOR_MEANS + KERNEL_STEP * kernel_part
        kernel = _Kernel(*_compute_clipped_exp(log_fields).tolist())
        log_weights = self.params["scale_prior"] * scale_part[sources]
        log_weights += self.params["warp_prior"] * warp_part
        return kernel, self._unit_scale * kernel.input_scale * _compute_clipped_exp(log_weights)

    def _compute_objective(
        self, vector: Array, basis: Array, outputs: Array, weights: Array
    ) -> tuple[float, Array]:
        """Return the negative log posterior per output, and its gradient."""
        kernel, basis_weights = self._unpack_vector(vector)
        embedding = self._basis.compute_embedding(basis, basis_weights)
        distances = compute_distances(embedding, embedding, np.float32)
        smooth, derivative, rough = kernel.compute_terms(distances)
        gram = (smooth + rough).astype(np.float64)
        gram += INTERCEPT_VARIANCE
        gram[np.diag_indices(len(gram))] += kernel.total_noise / weights
        try:
            loss, gram_gradient = _compute_likelihood(gram, outputs)
        except np.linalg.LinAlgError:
            return float(np.finfo(np.float32).max), vector
        rough *= gram_gradient
        derivative *= gram_gradient
        pair_gradient = np.zeros_like(rough)
        np.divide(rough, distances, out=pair_gradient, where=distances > MIN_DISTANCE)
        pair_gradient *= -2 * kernel.rough_rate
        pair_gradient -= 2 / 3 * derivative
        embedding_gradient = (
            pair_gradient.sum(axis=1)[:, None] * embedding - pair_gradient @ embedding
        )
        weight_gradient = (basis * embedding_gradient[:, self._basis.dimensions]).sum(axis=0)
        weight_gradient *= basis_weights
        kernel_gradient = np.array(
            [
                weight_gradient.sum(),
                np.vdot(gram_gradient, smooth),
                rough.sum(),
                -kernel.rough_rate * np.vdot(rough, distances),
                kernel.noise_variance * (gram_gradient.diagonal() / weights).sum(),
            ]
        )
        gradient = np.r_[
            KERNEL_STEP * kernel_gradient,
            self.params["scale_prior"] * np.bincount(self._basis.sources, weight_gradient),
            self.params["warp_prior"] * weight_gradient,
        ]
        precisions = np.ones(len(vector))
        precisions[: len(kernel)] = (KERNEL_STEP / KERNEL_PRIOR_SCALES) ** 2
        return loss + 0.5 * precisions @ vector**2, gradient + precisions * vector


def _compute_clipped_exp(logarithms: Array) -> Array:
    return np.exp(np.clip(logarithms, -MAX_LOG_MAGNITUDE, MAX_LOG_MAGNITUDE))


def _compute_likelihood(gram: Array, outputs: Array) -> tuple[float, Array]:
    """Return the negative log marginal likelihood per output, and its gradient in `gram`."""
    from scipy import linalg

    factor = linalg.cholesky(gram.T, overwrite_a=True, check_finite=False)
    coefficients = linalg.cho_solve((factor, False), outputs, check_finite=False)
    output_count = outputs.shape[1]
    loss = np.log(factor.diagonal()).sum() + 0.5 * np.vdot(coefficients, outputs) / output_count
    triangle = linalg.lapack.dpotri(factor, overwrite_c=True)[0].T
    gradient = np.ascontiguousarray(triangle + triangle.T)
    gradient[np.diag_indices(len(gram))] /= 2
    gradient -= (coefficients / output_count) @ coefficients.T
    return float(loss), np.multiply(gradient, 0.5, dtype=np.float32)
