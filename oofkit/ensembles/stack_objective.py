"""The training loss of the linear stack, and its derivatives on each inner fold."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from oofkit.ensembles.fold_effects import FoldEffects
from oofkit.ensembles.parallel import GRAM_CHUNK_ELEMENTS, make_slices, sum_in_threads
from oofkit.ensembles.prediction_matrix import PredictionMatrix
from oofkit.metrics import Array, ScoringTarget
from oofkit.metrics.probability import encode_one_hot, from_logits, log_loss

MIN_INNER_FOLDS = 3
MAX_INNER_FOLDS = 5
BLOCKS_PER_INNER_FOLD = 4
MIN_CHUNK_ROWS = 128
# Gradients are exact, so a Hessian from this many rows slows convergence without moving its limit.
HESSIAN_ROWS_PER_MEMBER = 100
MIN_HESSIAN_ROWS = 50_000
# The absolute error is smoothed over the larger of these fractions of its median and its mean.
MEDIAN_SMOOTHING_FRACTION = 0.1
MEAN_SMOOTHING_FRACTION = 1e-3
MIN_SMOOTHING = 1e-12


@dataclass(frozen=True)
class Iterate:
    """A parameter vector, with its predictions and its unpenalized total loss."""

    params: Array
    predictions: Array
    loss: float

    def compute_penalized_loss(self, penalties: Array) -> float:
        """Return the loss with a quadratic penalty per parameter."""
        return self.loss + float(penalties @ self.params**2) / 2


class StackObjective:
    """The loss as a function of the members' weights, followed by one bias per output.

    The weights multiply the members' predictions without their `FoldEffects`.
    """

    def __init__(self, matrix: PredictionMatrix, target: ScoringTarget) -> None:
        self.matrix = matrix
        self.target = target
        self.is_quadratic = not (target.is_classification or target.metric.uses_absolute_error)
        self._center = 0.0 if target.is_classification else float(target.y_true.mean())
        self._row_weights = target.compute_training_weights()
        self._fold_effects = FoldEffects.estimate(matrix, self._row_weights)
        self._chunk_rows = max(GRAM_CHUNK_ELEMENTS // matrix.output_count, MIN_CHUNK_ROWS)
        self._hessian_rows = max(HESSIAN_ROWS_PER_MEMBER * len(matrix), MIN_HESSIAN_ROWS)
        # A squared loss needs one Hessian, and then only an exact one gives its minimum.
        self.samples_hessians = matrix.row_count > self._hessian_rows and not self.is_quadratic
        self._inner_folds = _make_inner_folds(matrix)
        self._inner_fold_ids = np.empty(matrix.row_count, np.int8)
        for inner_fold, blocks in enumerate(self._inner_folds):
            self._inner_fold_ids[np.concatenate(blocks)] = inner_fold
        self._smoothing = 1.0
        if not target.is_classification and not self.is_quadratic:
            mean = matrix.compute_weighted_sum(np.full(len(matrix), 1 / len(matrix)))
            errors = np.abs(mean - target.y_true)
            self._smoothing = max(
                MEDIAN_SMOOTHING_FRACTION * float(np.median(errors)),
                MEAN_SMOOTHING_FRACTION * float(errors.mean()),
                MIN_SMOOTHING,
            )

    def split_params(self, params: Array) -> tuple[Array, Array]:
        """Return the weights, and the biases that apply to uncentered predictions."""
        weights = params[: len(self.matrix)]
        return weights, params[len(self.matrix) :] + self._center * (1 - weights.sum())

    def evaluate_params(self, params: Array) -> Iterate:
        """Return the predictions and the loss at `params`."""
        weights, bias = self.split_params(params)
        margin = self.matrix.compute_weighted_sum(weights) + bias
        margin = self._fold_effects.correct_margin(margin, weights)
        if self.target.is_classification:
            probabilities = from_logits(margin)
            loss = log_loss(self.target.y_true, probabilities, self._row_weights) * len(margin)
            return Iterate(params, probabilities, loss)
        residuals = margin - self.target.y_true
        losses = np.square(residuals) / 2
        if not self.is_quadratic:
            losses = np.hypot(residuals, self._smoothing) + self.target.metric.asymmetry * residuals
        return Iterate(params, margin, float(self._row_weights @ losses))

    def estimate_dispersion(self, iterate: Iterate) -> float:
        """Return the divisor that makes the loss a negative log-likelihood."""
        if self.target.is_classification:
            return 1.0
        return (2 if self.is_quadratic else 1) * iterate.loss / self.matrix.row_count

    def compute_gradients(self, iterate: Iterate) -> Array:
        """Return the `(inner_folds, params)` gradients."""
        matrix = self.matrix
        row_gradient = self._compute_row_gradient(iterate.predictions).reshape(matrix.row_count, -1)
        row_gradient = (row_gradient * self._row_weights[:, None]).astype(matrix.values.dtype)
        inner_fold_ids = np.arange(len(self._inner_folds))[:, None]

        def compute_chunk_gradients(rows: slice) -> Array:
            design = matrix.values[:, rows].reshape(len(matrix), -1)
            masked = (self._inner_fold_ids[rows] == inner_fold_ids)[:, :, None] * row_gradient[rows]
            centered = design - self._center if self._center else design
            return masked.reshape(len(inner_fold_ids), -1) @ centered.T

        chunks = make_slices(matrix.row_count, self._chunk_rows)
        weight_gradients = sum_in_threads(compute_chunk_gradients, chunks, matrix.values.size)
        bias_gradients = np.zeros((len(self._inner_folds), matrix.output_count))
        for inner_fold, blocks in enumerate(self._inner_folds):
            for indices in blocks:
                total = row_gradient.take(indices, axis=0).sum(axis=0, dtype=np.float64)
                bias_gradients[inner_fold] += total
                weight_gradients[inner_fold] -= (
                    self._fold_effects.get_row_effects(indices[0]) @ total
                )
        return np.hstack([weight_gradients, bias_gradients])

    def compute_hessians(self, iterate: Iterate) -> Array:
        """Return the `(inner_folds, params, params)` Hessians, estimated if `samples_hessians`."""
        row_hessian = self._compute_row_hessian(iterate.predictions)
        row_hessian = row_hessian.reshape(self.matrix.row_count, -1).astype(
            self.matrix.values.dtype
        )
        row_weights = self._sample_rows(row_hessian) if self.samples_hessians else self._row_weights
        compute_chunk = partial(self._compute_chunk_hessian, row_hessian, row_weights)

        def compute_hessian(blocks: list[Array]) -> Array:
            # A block without weight keeps one row, so that its inner fold has a Hessian.
            blocks = [b[row_weights[b] > 0] if row_weights[b].any() else b[:1] for b in blocks]
            chunks = [b[rows] for b in blocks for rows in make_slices(len(b), self._chunk_rows)]
            return sum_in_threads(compute_chunk, chunks, self.matrix.values.size // MAX_INNER_FOLDS)

        return np.array([compute_hessian(blocks) for blocks in self._inner_folds])

    def _sample_rows(self, row_hessian: Array) -> Array:
        """Return unbiased row weights, most of them 0. Rows are drawn by their curvature."""
        variances = row_hessian if row_hessian.shape[1] == 1 else row_hessian * (1 - row_hessian)
        curvatures = variances.sum(axis=1) * self._row_weights
        probabilities = np.minimum(curvatures * self._hessian_rows / (curvatures.sum() or 1), 1)
        is_drawn = np.random.default_rng(0).random(len(probabilities)) < probabilities
        return self._row_weights / np.where(is_drawn, probabilities, np.inf)

    def _compute_row_gradient(self, predictions: Array) -> Array:
        """Differentiate by the margin."""
        if self.target.is_classification:
            return predictions - encode_one_hot(self.target.y_true, predictions)
        residuals = predictions - self.target.y_true
        if self.is_quadratic:
            return residuals
        return residuals / np.hypot(residuals, self._smoothing) + self.target.metric.asymmetry

    def _compute_row_hessian(self, predictions: Array) -> Array:
        """Differentiate twice by the margin. For multiclass, the probabilities stand for that."""
        if self.target.is_classification:
            return predictions * (1 - predictions) if predictions.ndim == 1 else predictions
        if self.is_quadratic:
            return np.ones_like(predictions)
        errors = np.hypot(predictions - self.target.y_true, self._smoothing)
        # The exact Hessian is concentrated on the few rows without error, so its mean is used.
        hessian = np.average((self._smoothing / errors) ** 2 / errors, weights=self._row_weights)
        return np.full_like(errors, hessian)

    def _compute_chunk_hessian(
        self, row_hessian: Array, row_weights: Array, indices: Array
    ) -> Array:
        """Differentiate twice by the parameters, on rows that share one fold."""
        member_count = len(self.matrix)
        dtype = self.matrix.values.dtype
        values = self.matrix.values.take(indices, axis=1).reshape(member_count, len(indices), -1)
        shifts = (self._center + self._fold_effects.get_row_effects(indices[0])).astype(dtype)
        # Rows become the last axis, because NumPy is slow along an axis as short as the classes.
        design = np.subtract(values.transpose(0, 2, 1), shifts[:, :, None], order="C")
        hessian = np.ascontiguousarray(row_hessian[indices].T)
        weighted_hessian = hessian * row_weights[indices].astype(dtype)
        bias_block = np.diag(weighted_hessian.sum(axis=1, dtype=np.float64))
        if self.matrix.output_count > 1:
            # The softmax Hessian is a covariance over the classes.
            design -= np.einsum("mcr,cr->mr", design, hessian)[:, None]
            bias_block -= weighted_hessian @ hessian.T
        flat_design = design.reshape(member_count, -1)
        cross_block = np.einsum("mcr,cr->mc", design, weighted_hessian)
        flat_design *= np.sqrt(weighted_hessian).ravel()
        return np.block([[flat_design @ flat_design.T, cross_block], [cross_block.T, bias_block]])


def _make_inner_folds(matrix: PredictionMatrix) -> list[list[Array]]:
    """Return each inner fold's row indices, in blocks that lie within one of the members' folds.

    The members' folds serve as inner folds where there are enough, since they respect groups and
    time. Otherwise each inner fold has blocks from the whole table, which may be sorted.
    """
    plan = matrix.cv_plan
    folds = [np.arange(matrix.row_count)]
    if plan is not None:
        fold_ids = plan.fold_ids[0]
        folds = [np.flatnonzero(fold_ids == fold) for fold in np.flatnonzero(np.bincount(fold_ids))]
    if len(folds) < MIN_INNER_FOLDS:
        block_count = BLOCKS_PER_INNER_FOLD * MAX_INNER_FOLDS // len(folds)
        folds = [b for fold in folds for b in np.array_split(fold, min(block_count, len(fold)))]
    return [folds[index::MAX_INNER_FOLDS] for index in range(min(len(folds), MAX_INNER_FOLDS))]
