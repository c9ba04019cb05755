"""Linear models: closed-form ridge, additive splines, and one on n-grams and crosses."""

import itertools
import math
from typing import Any, ClassVar, Self, override

import numpy as np
import pandas as pd

from oofkit.arrays import Array
from oofkit.features import (
    FeatureMatrix,
    Features,
    NumericPreprocessor,
    PiecewiseLinearEncoder,
    TextNgrams,
)
from oofkit.models.base import Model, ResourceProfile, register_model
from oofkit.models.numerics import (
    OutputCalibrator,
    OutputScaler,
    normalize_weights,
)
from oofkit.models.sklearn_adapter import predict_outputs
from oofkit.tasks import ClassObjective, Logistic, Quantile, Softmax, SquaredError, TrainingTarget

MAX_INPUT_ELEMENTS = 8_000_000  # Further rows barely change so few coefficients.
MIN_TRAIN_ROWS = 20_000  # A wide table still needs many rows for each column.
RIDGE_CHUNK_ROWS = 20_000  # Bounds the memory of the one-hot columns.
RELATIVE_PENALTIES = np.logspace(-6, 2, 17)
"""Candidate penalties, as multiples of the row count."""
MIN_RESIDUAL_FRACTION = 0.1  # Generalized cross-validation is unstable near interpolation.
MAX_LEVERAGE = 0.999  # Keeps a leave-one-out residual finite.

# Descending, so each fit starts from a smoother one.
SPLINE_PENALTIES = (100.0, 30.0, 10.0, 3.0, 1.0, 0.3, 0.1)
MAX_DESIGN_ELEMENTS = 60_000_000  # 240 MB in single precision.
SPLINE_CHUNK_ROWS = 50_000  # Bounds the memory of the basis.

INITIAL_PENALTY = 1.0  # scikit-learn's default, which suits rows of unit norm.
PENALTY_STEP = 3  # The loss is flat near its minimum, so a coarse grid suffices.
MAX_FITS = 6  # Reaches penalties 100 times above or below the first.
RIDGE_PENALTY_MULTIPLIER = 4  # The logistic loss has at most a quarter of the curvature.
GRADIENT_TOLERANCE = 0.5  # Of the summed loss: under one row's share of the gradient.
NGRAM_NUMBER_MULTIPLIER = 0.2
"""TF-IDF values are small, so numbers beside them are scaled down further."""
MAX_CROSSES = 130  # All pairs and triples of nine columns.
MAX_ONE_HOT_ELEMENTS = 30_000_000  # About 360 MB.
MIN_CROSS_FREQUENCY = 2  # A combination of one row could only memorize it.
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # Fibonacci hashing.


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
        return self._calibrator.transform(X.map_chunks(self._predict_chunk, RIDGE_CHUNK_ROWS))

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
    defaults: ClassVar = {"knots": 8, "penalty_count": len(SPLINE_PENALTIES)}
    search_space: ClassVar = {"knots": (2, 24)}

    @override
    def fit(self, X: FeatureMatrix, target: TrainingTarget) -> None:
        from sklearn import linear_model

        self._preprocessor = NumericPreprocessor("robust", max_levels=64).fit(X)
        values = self._preprocessor.transform(X, np.float32)
        self._splines = PiecewiseLinearEncoder(self.params["knots"])
        self._splines.fit(values[:, : self._preprocessor.numeric_count])
        column_count = values.shape[1] + self._splines.output_count
        indices = target.subsample_indices(MAX_DESIGN_ELEMENTS // column_count)
        design = self._build_design(values[indices])
        target = target.take(indices)
        classifier = linear_model.LogisticRegression(warm_start=True, max_iter=150, tol=3e-4)
        self._estimator: Any = (
            classifier if self.select_objective(target) == "logistic" else linear_model.Ridge()
        )
        self._fit_estimator(design, target, self._select_penalty(design, target))
        self._offset: Array | float = 0.0
        if self.select_objective(target) == "shifted ridge":
            residuals = target.y - self._estimator.predict(design)
            self._offset = target.objective.fit_constant(residuals, target.sample_weight)

    @override
    def predict(self, X: FeatureMatrix) -> Array:
        return X.map_chunks(self._predict_chunk, SPLINE_CHUNK_ROWS) + self._offset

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
        for penalty in SPLINE_PENALTIES[: self.params["penalty_count"]]:
            self._fit_estimator(train_design, target.take(~is_validation), penalty)
            predictions = predict_outputs(self._estimator, design[is_validation], self.objective)
            losses.append(target.take(is_validation).compute_loss(predictions))
            if losses[-1] > min(losses):
                break
            if self.options.remaining_seconds < 0 and penalty > SPLINE_PENALTIES[-1]:
                self.is_truncated = True
                self._effective_params = {"penalty_count": len(losses)}
                break
        return SPLINE_PENALTIES[int(np.argmin(losses))]

    def _fit_estimator(self, design: Array, target: TrainingTarget, penalty: float) -> None:
        self._estimator.set_params(alpha=penalty)
        self._estimator.fit(design, target.y, sample_weight=target.sample_weight)


@register_model
class SparseLinear(Model):
    """A linear model on text n-grams, categories and their crosses, with a tuned penalty."""

    name = "sparse-linear"
    resources = ResourceProfile(memory_multiplier=20)
    default_features = Features(TextNgrams())
    accepts_sparse = True
    accepts_multiple_targets = True
    objectives: ClassVar = {SquaredError: False, Quantile: False, Logistic: True, Softmax: False}
    """Whether one target gets logistic regression, rather than calibrated least squares."""
    defaults: ClassVar = {
        "cross_order": 2,
        "category_scale": 0.3,
        "number_scale": 0.1,
        "naive_bayes": 0.5,
        "penalty": None,
        "max_fits": None,
    }
    search_space: ClassVar = {
        "cross_order": [1, 2, 3],
        "category_scale": (0.1, 1.0),
        "number_scale": (0.02, 0.5),
        "naive_bayes": (0.0, 1.0),
    }

    @override
    def fit(self, X: FeatureMatrix, target: TrainingTarget) -> None:
        from sklearn import linear_model

        self._is_logistic = self.select_objective(target) and target.y.ndim == 1
        estimator = linear_model.Ridge(solver="sparse_cg", tol=1e-3)
        if self._is_logistic:
            tolerance = GRADIENT_TOLERANCE / len(X)
            estimator = linear_model.LogisticRegression(
                solver="newton-cg", tol=tolerance, warm_start=True
            )
        self._one_hot = CrossEncoder(self.params["cross_order"]).fit(X)
        self._preprocessor = NumericPreprocessor("robust", max_levels=1).fit(X)
        self._scaler = OutputScaler.fit(target)
        design = self._build_design(X)
        with self.limit_pilot_time(target):
            penalty, is_final = self._select_penalty(estimator, design, target)
        if target.uses_all_rows or not is_final:
            self._coefficients = self._fit_coefficients(estimator, design, target, penalty)

    @override
    def predict(self, X: FeatureMatrix) -> Array:
        return self._calibrator.transform(
            _compute_scores(self._build_design(X), self._coefficients)
        )

    def _build_design(self, X: FeatureMatrix) -> Any:
        from scipy import sparse

        numbers = self._preprocessor.transform(X, np.float64) * self.params["number_scale"]
        if X.sparse is not None:
            numbers *= NGRAM_NUMBER_MULTIPLIER
        one_hot = self._one_hot.transform(X) * self.params["category_scale"]
        blocks = [
            sparse.csr_array(numbers),
            one_hot,
            *([] if X.sparse is None else [X.sparse]),
        ]
        return sparse.hstack(blocks, format="csr", dtype=np.float64)

    def _select_penalty(
        self, estimator: Any, design: Any, target: TrainingTarget
    ) -> tuple[float, bool]:
        """Step the penalty downhill in validation loss, keeping the best fit and its calibrator.

        Return the best penalty, and whether a limit ended the search before a fit on all rows.
        """
        is_fixed = self.params["penalty"] is not None
        max_fits = 1 if is_fixed else self.params["max_fits"]
        is_validation = target.get_validation_mask(1 if is_fixed else 2)
        train = design[np.flatnonzero(~is_validation)], target.take(~is_validation)
        validation_design = design[np.flatnonzero(is_validation)]
        validation_target = target.take(is_validation)
        best_penalty = self.params["penalty"] if is_fixed else INITIAL_PENALTY
        penalty = best_penalty
        step = 1 / PENALTY_STEP
        best_loss = math.inf
        for fit_count in range(1, MAX_FITS + 1):
            coefficients = self._fit_coefficients(estimator, *train, penalty)
            scores = _compute_scores(validation_design, coefficients)
            calibrator = OutputCalibrator(self._scaler).fit(scores, validation_target)
            loss = validation_target.compute_loss(calibrator.transform(scores))
            is_improved = loss < best_loss
            if is_improved:
                best_loss = loss
                best_penalty = penalty
                self._coefficients = coefficients
                self._calibrator = calibrator
            if fit_count == max_fits:
                return best_penalty, True
            if self.options.remaining_seconds < 0:
                self.is_truncated = True
                self._effective_params = {"max_fits": fit_count}
                return best_penalty, True
            if not is_improved:
                if best_penalty != INITIAL_PENALTY or step > 1:
                    break
                step = PENALTY_STEP
            penalty = best_penalty * step
        return best_penalty, False

    def _fit_coefficients(
        self, estimator: Any, design: Any, target: TrainingTarget, penalty: float
    ) -> Array:
        """Return `(columns + 1, outputs)` coefficients. The last row is the intercept."""
        weights = normalize_weights(target).astype(np.float64)
        scales = np.ones(design.shape[1])
        if self._is_logistic:
            scales = _compute_log_count_ratios(design, target.y, weights)
            scales **= self.params["naive_bayes"]
            scales[: len(self._preprocessor.source_indices)] = 1  # Numbers are not counts.
            estimator.set_params(alpha=penalty).fit(design * scales, target.y, weights)
        else:
            estimator.set_params(alpha=RIDGE_PENALTY_MULTIPLIER * penalty)
            estimator.fit(design, self._scaler.transform(target.outputs), weights)
        coefficients = (np.atleast_2d(estimator.coef_) * scales).T
        return np.vstack([coefficients, estimator.intercept_]).astype(np.float32)


class CrossEncoder:
    """One-hot encodes each categorical column, and combinations of up to `max_order` of them."""

    def __init__(self, max_order: int) -> None:
        self._max_order = max_order

    def fit(self, X: FeatureMatrix) -> Self:
        """Store the hashes of the levels. A combination that occurs once gets no column."""
        columns = sorted(X.categorical_indices, key=lambda index: -X.level_counts[index])
        self._groups: list[tuple[int, ...]] = [(index,) for index in columns]
        max_crosses = min(MAX_CROSSES, MAX_ONE_HOT_ELEMENTS // len(X))
        orders = range(2, self._max_order + 1)
        while sum(math.comb(len(columns), order) for order in orders) > max_crosses:
            columns.pop()
        for order in orders:
            self._groups += itertools.combinations(columns, order)
        self._levels = []
        for group in self._groups:
            levels, counts = np.unique(_hash_columns(X, group), return_counts=True)
            self._levels.append(levels[counts >= MIN_CROSS_FREQUENCY] if len(group) > 1 else levels)
        return self

    def transform(self, X: FeatureMatrix) -> Any:
        """Return a CSR indicator matrix. An unseen level has no entry."""
        from scipy import sparse

        indices = np.empty((len(self._groups), len(X)), np.int32)
        offset = 0
        for row, group, levels in zip(indices, self._groups, self._levels, strict=True):
            positions = pd.Index(levels).get_indexer(_hash_columns(X, group))
            row[:] = np.where(positions < 0, -1, positions + offset)
            offset += len(levels)
        is_known = indices.T >= 0
        row_starts = np.r_[0, is_known.sum(axis=1).cumsum()].astype(np.int32)
        entries = np.ones(row_starts[-1]), indices.T[is_known], row_starts
        return sparse.csr_array(entries, shape=(len(X), offset))


def _compute_scores(design: Any, coefficients: Array) -> Array:
    return np.asarray(design @ coefficients[:-1] + coefficients[-1])


def _hash_columns(X: FeatureMatrix, indices: tuple[int, ...]) -> Array:
    hashes = np.zeros(len(X), np.uint64)
    for index in indices:
        hashes = hashes * HASH_MULTIPLIER + X.values[:, index].astype(np.uint64)
    return hashes


def _compute_log_count_ratios(design: Any, y: Array, weights: Array) -> Array:
    """Return the magnitude of each column's naive Bayes coefficient."""
    counts = 1 + (design != 0).T @ (np.column_stack([1 - y, y]) * weights[:, None])
    frequencies = counts / counts.sum(axis=0)
    return np.asarray(np.abs(np.log(frequencies[:, 1] / frequencies[:, 0])))
