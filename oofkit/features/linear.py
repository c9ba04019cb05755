"""Columns from linear models, which trees approximate only with many splits."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import override

import numpy as np

from oofkit.arrays import Array, subsample_rows
from oofkit.features.base import Encoder, FoldData
from oofkit.features.matrix import FeatureMatrix
from oofkit.features.preprocessing import NumericPreprocessor, PiecewiseLinearEncoder
from oofkit.tasks.labels import INNER_FOLD_COUNT

KNOT_COUNT = 6  # The trees add the finer shape.
MAX_SPLINE_COLUMNS = 200  # The Gram matrix's time is quadratic in the columns.
MAX_SCORED_COLUMNS = 1000  # Beyond this, solving for each inner fold takes seconds.
MAX_DESIGN_ELEMENTS = 20_000_000  # 80 MB in single precision, and many rows per coefficient.
CHUNK_ROWS = 4096  # A design of this many rows stays in the processor's cache.
RIDGE_PENALTY = 3  # In rows of weight 1. It keeps the system regular, and shrinks rare levels.

MAX_IMPUTED_COLUMNS = 8  # A booster's time grows with its columns.
MAX_PREDICTOR_COLUMNS = 32  # Each is ranked in a pass over all rows.
MAX_COVARIANCE_ROWS = 20_000  # Estimates a correlation to under 0.01.
MIN_DISTINCT_VALUES = 9  # With fewer, a residual mostly repeats the other columns.
MIN_EXPLAINED_FRACTION = 0.25  # Otherwise the residual nearly repeats the column.
COVARIANCE_JITTER = 1e-4  # Keeps the covariance of duplicate columns invertible.
QUANTILE_LEVELS = np.linspace(0.001, 0.999, 200)
NORMAL_QUANTILES = np.array([NormalDist().inv_cdf(level) for level in QUANTILE_LEVELS])


class FittedAdditiveScores:
    """A spline basis of the columns, and its `coefficients` of shape `(terms, outputs)`."""

    coefficients: Array

    def __init__(self, matrix: FeatureMatrix) -> None:
        self._column_indices = np.arange(min(len(matrix.names), MAX_SCORED_COLUMNS))
        sample = matrix.take(subsample_rows(len(matrix), MAX_COVARIANCE_ROWS))
        sample = sample.take_columns(self._column_indices)
        self._preprocessor = NumericPreprocessor("robust").fit(sample)
        values = self._preprocessor.transform(sample, np.float32)
        self._splines = PiecewiseLinearEncoder(KNOT_COUNT, MAX_SPLINE_COLUMNS)
        self._splines.fit(values[:, : self._preprocessor.numeric_count])
        self.max_rows = MAX_DESIGN_ELEMENTS // (values.shape[1] + self._splines.output_count + 1)

    def build_design(self, matrix: FeatureMatrix, dtype: type = np.float64) -> Array:
        """Return the scaled columns, their splines and an intercept."""
        values = self._preprocessor.transform(matrix.take_columns(self._column_indices), np.float32)
        blocks = values, self._splines.transform(values), np.ones_like(values[:, :1])
        return np.concatenate([block.T for block in blocks], dtype=dtype).T

    def predict(self, matrix: FeatureMatrix, coefficients: Array) -> Array:
        """Return the scores under `coefficients`, of shape `(rows, outputs)`."""
        # In double precision, a row's score does not depend on the other rows of its chunk.
        return matrix.map_chunks(lambda rows: self.build_design(rows) @ coefficients, CHUNK_ROWS)

    def transform(self, matrix: FeatureMatrix) -> FeatureMatrix:
        """Return one column for each output."""
        return _name_scores(self.predict(matrix, self.coefficients))


@dataclass(frozen=True)
class AdditiveScores(Encoder):
    """Adds the predictions of a ridge model on every column's splines, cross-fitted in the fold."""

    @override
    def fit_transform(self, fold: FoldData) -> tuple[FittedAdditiveScores, FeatureMatrix]:
        fitted = FittedAdditiveScores(fold.X_train)
        target = fold.simplified_target
        rows = subsample_rows(len(target.y), fitted.max_rows)
        sample = target.take(rows)
        design = fitted.build_design(fold.X_train.take(rows), np.float32)
        outputs = sample.outputs - sample.outputs.mean(axis=0)
        weights = np.ones(len(design)) if sample.sample_weight is None else sample.sample_weight
        scales = np.sqrt(weights / weights.mean())[:, None]
        masks = [sample.inner_fold_ids == fold_id for fold_id in range(INNER_FOLD_COUNT)]
        blocks = ((design[mask] * scales[mask], outputs[mask] * scales[mask]) for mask in masks)
        grams, moments = map(np.array, zip(*((X.T @ X, X.T @ y) for X, y in blocks), strict=True))

        def solve_ridge(is_source: Array) -> Array:
            gram = grams[is_source].sum(axis=0) + RIDGE_PENALTY * np.eye(design.shape[1])
            return np.linalg.solve(gram, moments[is_source].sum(axis=0))

        fitted.coefficients = solve_ridge(np.ones(INNER_FOLD_COUNT, bool))
        new_scores = fitted.predict(
            fold.matrix.take(slice(len(target.y), None)), fitted.coefficients
        )
        scores = np.empty((len(target.y), outputs.shape[1]))
        for fold_id, is_source in enumerate(fold.select_source_folds()):
            is_scored = target.inner_fold_ids == fold_id
            scores[is_scored] = fitted.predict(fold.X_train.take(is_scored), solve_ridge(is_source))
        return fitted, _name_scores(np.vstack([scores, new_scores]))


def _name_scores(scores: Array) -> FeatureMatrix:
    columns = {f"additive score {index}": values for index, values in enumerate(scores.T)}
    return FeatureMatrix.from_columns(columns, len(scores), dtype=np.float32)


@dataclass(frozen=True)
class FittedImputation:
    """The quantiles of each predictor by column index, and each imputed column's regression."""

    quantiles: dict[int, Array]
    regressions: dict[int, Array]
    incomplete_indices: frozenset[int]

    def normalize(self, matrix: FeatureMatrix) -> Array:
        """Map each predictor to a standard normal distribution. A missing value stays NaN."""
        columns = [
            np.interp(matrix.values[:, index], quantiles, NORMAL_QUANTILES)
            for index, quantiles in self.quantiles.items()
        ]
        return np.reshape(columns, (len(columns), len(matrix)))

    def transform(self, matrix: FeatureMatrix) -> FeatureMatrix:
        """Return the residuals, and the incomplete columns with their estimates filled in."""
        values = self.normalize(matrix)
        values_by_index = dict(zip(self.quantiles, values, strict=True))
        filled_values = np.nan_to_num(values)
        columns = {}
        for index, coefficients in self.regressions.items():
            actual = values_by_index[index]
            estimate = coefficients @ filled_values
            columns[f"{matrix.names[index]} residual"] = actual - estimate
            if index in self.incomplete_indices:
                imputed = np.where(np.isnan(actual), estimate, actual)
                columns[f"{matrix.names[index]} imputed"] = imputed
        return FeatureMatrix.from_columns(columns, len(matrix), dtype=np.float32)


@dataclass(frozen=True)
class Imputation(Encoder):
    """Estimates the most predictable numbers from the other numbers, without labels.

    It adds each one's difference from its estimate, and a copy whose missing values are estimated.
    """

    @override
    def fit_transform(self, fold: FoldData) -> tuple[FittedImputation, FeatureMatrix]:
        sample = fold.matrix.take(subsample_rows(len(fold.matrix), MAX_COVARIANCE_ROWS))
        quantiles: dict[int, Array] = {}
        for index, column in enumerate(sample.values.T):
            is_eligible = not sample.level_counts[index] and len(quantiles) < MAX_PREDICTOR_COLUMNS
            if is_eligible and len(np.unique(column)) >= MIN_DISTINCT_VALUES:
                quantiles[index] = np.nanquantile(column, QUANTILE_LEVELS)
        values = np.nan_to_num(FittedImputation(quantiles, {}, frozenset()).normalize(sample))
        covariance = values @ values.T / len(sample) + COVARIANCE_JITTER * np.eye(len(values))
        precision = np.linalg.inv(covariance)
        # A row of the precision matrix holds one column's regression on all the others.
        coefficients = np.eye(len(values)) - precision / precision.diagonal()[:, None]
        explained_fractions = 1 - 1 / (precision.diagonal() * covariance.diagonal())
        regressions = {
            list(quantiles)[position]: coefficients[position]
            for position in np.argsort(-explained_fractions)[:MAX_IMPUTED_COLUMNS]
            if explained_fractions[position] >= MIN_EXPLAINED_FRACTION
        }
        incomplete_indices = np.flatnonzero(np.isnan(sample.values).any(axis=0)).tolist()
        fitted = FittedImputation(quantiles, regressions, frozenset(incomplete_indices))
        return fitted, fitted.transform(fold.matrix)
