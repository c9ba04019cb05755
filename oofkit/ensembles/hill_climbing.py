"""Greedy ensemble selection with replacement."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import override

import numpy as np

from oofkit.arrays import Array, subsample_rows
from oofkit.ensembles.base import Ensembler, FittedEnsembler, WeightedSum, register_ensembler
from oofkit.ensembles.parallel import (
    GRAM_CHUNK_ELEMENTS,
    limit_blas_threads,
    make_slices,
    map_in_threads,
    sum_in_threads,
)
from oofkit.ensembles.prediction_matrix import LinkName, PredictionMatrix
from oofkit.errors import OofkitError
from oofkit.evaluation import CVSplit
from oofkit.metrics import METRICS, DecisionRule, DerivativeFunction, ScoringTarget

# Computing and scoring a weighted sum reads each element at least this many times.
PASSES_PER_STEP = 4

MAX_REFERENCE_SAMPLE_ROWS = 500  # Any accurate member serves as the reference.

# Every step is scored exactly up to this cost, in which each call counts as a number of elements.
MAX_EXACT_ELEMENTS = 100_000
CALL_OVERHEAD_ELEMENTS = 2_000
HESSIAN_SAMPLE_ELEMENTS = 12_000  # The Hessian only ranks steps, which the metric then verifies.
MIN_HESSIAN_SAMPLE_ROWS = 100  # However many classes there are.
BLOCK_ELEMENTS = 250_000  # Fits the processor's cache.
SHORTLIST_SIZE = 3  # Each entry costs one call of the metric.
LONG_SHORTLIST_SIZE = 8  # Where a wrong step would end the climb or set its start.
# The step size is 1 / step, so the quadratic model stays accurate for geometrically longer.
RECENTER_GROWTH_FACTOR = 1.35
TIE_TOLERANCE_ULPS = 4  # Sums in another order differ by this much.
INVARIANT_POLYNOMIAL_DEGREE = 3  # A cubic approximates the monotonic transformations.

MAX_STEPS = 10_000  # The weights then have four decimals.
MIN_COMPRESSED_ROWS_PER_MEMBER = 50  # On fewer rows, the decomposition costs more than it saves.


class EnsembleObjective:
    """The metric as a loss over weighted sums, which hill climbing minimizes."""

    def __init__(
        self, matrix: PredictionMatrix, target: ScoringTarget, *, allows_negative: bool
    ) -> None:
        if target.y.dtype.kind == "f" and not target.metric.rule_fitter:  # Levels stay exact.
            target = replace(target, y=target.y_true.astype(matrix.values.dtype))
        self.matrix = matrix
        self.target = target
        self.allows_negative = allows_negative
        self.needs_clipping = allows_negative and matrix.contains_probabilities(target)
        # Under time folds a rank metric is the mean over the folds, so the levels do not count.
        self._periods: list[Array] = []
        if (plan := matrix.cv_plan) and plan.is_time_ordered and target.metric.is_rank_based:
            self._periods = [split.validation_indices for split in plan]
            row_weights = target.compute_training_weights()
            self._period_weights = np.array([row_weights[rows].sum() for rows in self._periods])
        # One rule serves every step, because a refit per step would cost a hundred times more.
        self._decision_rule: DecisionRule = np.asarray
        if target.metric.rule_fitter is not None:
            self._decision_rule = target.fit_decision_rule(
                matrix.link.invert(matrix.compute_mean())
            )

    def compute_loss(self, weighted_sum: Array, rows: Array | slice | None = None) -> float:
        """Return the loss of `weighted_sum` on `rows`, or infinity where it is undefined."""
        target = self.target
        if rows is not None:
            target = target.take(rows)
            weighted_sum = weighted_sum[rows]
        predictions = self.matrix.link.invert(weighted_sum, needs_clipping=self.needs_clipping)
        if self._periods and rows is None:
            scores = np.array(target.score_subsets(predictions, self._periods))
            return -float(np.nansum(scores * self._period_weights)) / len(predictions)
        loss = target.compute_loss(self._decision_rule(predictions))
        return np.inf if np.isnan(loss) else loss

    def compute_derivatives(self, function: DerivativeFunction, margin: Array) -> Sequence[Array]:
        """Return the gradient and the Hessian that `function` gives, within each period if any."""
        if not self._periods:
            return function(self.target.y, margin, self.target.sample_weight)
        gradient, hessian = np.empty_like(margin), np.empty_like(margin)
        for rows in self._periods:
            period = self.target.take(rows)
            gradient[rows], hessian[rows] = function(period.y, margin[rows], period.sample_weight)
        return gradient, hessian

    def evaluate_weights(self, weights: Array) -> float:
        """Return the loss of the sum with `(members,)` weights."""
        return self.compute_loss(self.matrix.compute_weighted_sum(weights))

    def compute_step_losses(
        self, weighted_sum: Array, step_sizes: Array, step_indices: Array
    ) -> list[float]:
        """Return the loss after each step. `step_indices` index a flat `(step_sizes, members)`."""
        directions = [(size, (1 - size) * weighted_sum) for size in step_sizes.tolist()]

        def compute_step_loss(step_index: int) -> float:
            direction, member_index = divmod(step_index, len(self.matrix))
            step_size, remainder = directions[direction]
            updated_sum = step_size * self.matrix.values[member_index]
            updated_sum += remainder
            return self.compute_loss(updated_sum)

        element_count = len(step_indices) * weighted_sum.size * PASSES_PER_STEP
        return map_in_threads(compute_step_loss, step_indices.tolist(), element_count)


@limit_blas_threads()
def compress_residuals(matrix: PredictionMatrix, target: ScoringTarget, indices: Array) -> Array:
    """Return a `(members, members + 1)` square root of the Gram matrix of these rows' residuals."""
    # Differences from an accurate member retain the digits that distinguish similar members.
    sample_indices = indices[subsample_rows(len(indices), MAX_REFERENCE_SAMPLE_ROWS)]
    sample_residuals = matrix.values[:, sample_indices] - target.y_true[sample_indices]
    reference_index = np.square(sample_residuals).sum(axis=1).argmin()

    def compute_chunk_gram(chunk: slice) -> Array:
        rows = indices[chunk]
        differences = np.empty((len(matrix) + 1, len(rows)), matrix.values.dtype)
        matrix.values.take(rows, axis=1, out=differences[:-1], mode="clip")
        differences[-1] = differences[reference_index] - target.y_true[rows]
        differences[:-1] -= differences[reference_index].copy()
        if target.sample_weight is not None:
            differences *= np.sqrt(target.sample_weight[rows])
        return differences @ differences.T

    chunks = make_slices(len(indices), GRAM_CHUNK_ELEMENTS)
    gram = sum_in_threads(compute_chunk_gram, chunks, len(matrix) * len(indices))
    scales = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    eigenvalues, eigenvectors = np.linalg.eigh(gram / np.outer(scales, scales))
    root = scales[:, None] * eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))
    return np.asarray(root[:-1] + root[-1])


class ExactStepEvaluator:
    """Scores every step with the metric."""

    def __init__(self, objective: EnsembleObjective) -> None:
        self.objective = objective
        self._path_losses: list[float] = []

    def evaluate_steps(self, weights: Array, step_sizes: Array) -> Array:
        """Return the `(step_sizes, members)` losses after a step from `weights` to each member."""
        losses = self._compute_losses(weights, step_sizes).reshape(len(step_sizes), -1)
        self._path_losses.append(losses.min())
        return losses

    def select_best(self, path: list[Array]) -> Array:
        """Return the weights in `path` with the lowest loss."""
        return path[int(np.argmin(self._path_losses))]

    def _compute_losses(self, weights: Array, step_sizes: Array) -> Array:
        weighted_sum = self.objective.matrix.compute_weighted_sum(weights)
        step_indices = np.arange(len(step_sizes) * len(weights))
        return np.array(self.objective.compute_step_losses(weighted_sum, step_sizes, step_indices))


class AccuracyStepEvaluator(ExactStepEvaluator):
    """Counts errors exactly, on only the rows whose label one step can change.

    A class pair is a row's true class and one competing class, and its margin is the true class's
    lead. Arrays of pairs have shape `(classes - 1, rows)`.
    """

    def __init__(self, objective: EnsembleObjective) -> None:
        super().__init__(objective)
        matrix = objective.matrix
        y_true = objective.target.y_true
        class_count = max(matrix.output_count, 2)
        competing_classes = (y_true + np.arange(1, class_count)[:, None]) % class_count
        row_starts = np.arange(len(y_true)) * class_count
        self._signs = (y_true - competing_classes).astype(matrix.values.dtype)
        self._true_indices = np.tile(row_starts + y_true, (class_count - 1, 1))
        self._competing_indices = row_starts + competing_classes
        # A tie goes to the lower class index, so the margin to exceed is just above or below zero.
        tolerance = TIE_TOLERANCE_ULPS * np.finfo(matrix.values.dtype).eps
        self._tie_margins = np.sign(self._signs) * tolerance
        self._selection_counts = np.zeros(len(matrix))
        self._total_margins = np.zeros_like(self._tie_margins)
        self._min_margins = self._total_margins + np.inf
        self._max_margins = self._total_margins - np.inf
        for member_values in matrix.flat_values:
            margins = self._compute_all_margins(member_values)
            np.minimum(self._min_margins, margins, out=self._min_margins)
            np.maximum(self._max_margins, margins, out=self._max_margins)

    def _compute_margins(self, flat_values: Array, pairs: Array | slice) -> Array:
        """Return the margins of `pairs`, for one member or for a block of members."""
        matrix = self.objective.matrix
        if matrix.output_count == 1:
            return (flat_values[..., pairs] - matrix.link.threshold) * self._signs.ravel()[pairs]
        true_values = flat_values.take(self._true_indices.ravel()[pairs], axis=-1)
        return true_values - flat_values.take(self._competing_indices.ravel()[pairs], axis=-1)

    def _compute_all_margins(self, flat_values: Array) -> Array:
        return self._compute_margins(flat_values, slice(None)).reshape(self._tie_margins.shape)

    @override
    def _compute_losses(self, weights: Array, step_sizes: Array) -> Array:
        matrix = self.objective.matrix
        sample_weight = self.objective.target.sample_weight
        selection_counts = np.rint(weights * (1 / step_sizes[0] - 1))
        for member_index in np.flatnonzero(selection_counts != self._selection_counts):
            self._total_margins += self._compute_all_margins(matrix.flat_values[member_index])
        self._selection_counts = selection_counts
        required_margins = self._tie_margins - self._total_margins
        can_be_correct = (self._max_margins > required_margins).all(axis=0)
        is_undecided = (self._min_margins <= required_margins) & can_be_correct
        rows, pair_offsets = np.divmod(np.flatnonzero(is_undecided.T), len(required_margins))
        pairs = pair_offsets * matrix.row_count + rows
        required_margins = required_margins.take(pairs)
        row_starts = np.flatnonzero(np.diff(rows, prepend=-1))

        def count_errors(block: slice) -> Array:
            is_error = self._compute_margins(matrix.flat_values[block], pairs) <= required_margins
            if len(row_starts) < len(rows):
                is_error = np.logical_or.reduceat(is_error, row_starts, axis=1)
            if sample_weight is None:
                return is_error.sum(axis=1)
            return is_error @ sample_weight[rows[row_starts]]

        blocks = make_slices(len(matrix), BLOCK_ELEMENTS // (len(rows) + 1) + 1)
        error_counts = np.concatenate(map_in_threads(count_errors, blocks, len(rows) * len(matrix)))
        if sample_weight is None:
            return np.count_nonzero(~can_be_correct) + error_counts
        return ~can_be_correct @ sample_weight + error_counts


class QuadraticStepEvaluator:
    """Ranks every step by a quadratic model of the loss, whose cost is independent of the rows.

    At a few steps the model is re-centered, and its shortlist is scored with the metric.
    """

    def __init__(
        self,
        objective: EnsembleObjective,
        derivatives: DerivativeFunction,
        *,
        verify_each_step: bool,
    ) -> None:
        self.objective = objective
        self._derivatives = derivatives
        self._verify_each_step = verify_each_step
        self._is_exact = objective.target.metric.is_quadratic
        matrix = objective.matrix
        max_rows = max(HESSIAN_SAMPLE_ELEMENTS // matrix.output_count, MIN_HESSIAN_SAMPLE_ROWS)
        self._sample_rows = (
            slice(None) if self._is_exact else subsample_rows(matrix.row_count, max_rows)
        )
        self._sample_values = np.ascontiguousarray(matrix.values[:, self._sample_rows])
        self._step_count = 0
        self._next_recenter_step = 1.0
        self._verified_losses: dict[int, float] = {}
        if self._is_exact:
            # Rounding error grows with the distance from the center, so that is an accurate member.
            rows = subsample_rows(matrix.row_count, MAX_REFERENCE_SAMPLE_ROWS)
            self._center_model(np.eye(1, len(matrix), np.argmin(self._evaluate_members(rows)))[0])

    def evaluate_steps(self, weights: Array, step_sizes: Array) -> Array:
        """Return `(step_sizes, members)` values whose minimum is at the best step."""
        step = self._step_count
        self._step_count += 1
        if self._is_exact or (0 < step < self._next_recenter_step and not self._verify_each_step):
            return self._estimate_losses(weights, step_sizes)
        if step:
            weighted_sum = self._center_model(weights)
            self._next_recenter_step = step * RECENTER_GROWTH_FACTOR
            estimates = self._estimate_losses(weights, step_sizes)
        else:
            weighted_sum = np.zeros_like(self.objective.matrix.values[0])
            estimates = self._evaluate_members(self._sample_rows)
        size = LONG_SHORTLIST_SIZE if self._verify_each_step or not step else SHORTLIST_SIZE
        shortlist = np.argsort(estimates, axis=None)[:size]
        losses = np.full(estimates.shape, np.inf)
        np.put(
            losses,
            shortlist,
            self.objective.compute_step_losses(weighted_sum, step_sizes, shortlist),
        )
        self._verified_losses[step] = float(losses.min())
        return losses

    def select_best(self, path: list[Array]) -> Array:
        """Return the weights in `path` with the lowest loss, among those that are verified."""
        if not self._is_exact:
            self._center_model(path[-1])
        offsets = np.array(path) - self._center
        estimates = offsets @ self._gradient + ((offsets @ self._hessian) * offsets).sum(axis=1) / 2
        if self._is_exact:
            return path[int(np.argmin(estimates))]
        for step in np.argsort(estimates)[:SHORTLIST_SIZE].tolist():
            self._verified_losses[step] = self.objective.evaluate_weights(path[step])
        return path[min(self._verified_losses, key=self._verified_losses.__getitem__)]

    def _evaluate_members(self, rows: Array | slice) -> Array:
        members = self.objective.matrix.values
        return np.array([[self.objective.compute_loss(values, rows) for values in members]])

    def _center_model(self, weights: Array) -> Array:
        """Rebuild the quadratic model around `weights`, and return their weighted sum."""
        matrix = self.objective.matrix
        weighted_sum = matrix.compute_weighted_sum(weights)
        gradient, diagonal = self.objective.compute_derivatives(self._derivatives, weighted_sum)
        gradient = gradient.astype(weighted_sum.dtype, copy=False).ravel()
        sample_values = self._sample_values.reshape(len(matrix), -1)
        sample_sum = weighted_sum[self._sample_rows].ravel()
        row_scales = np.sqrt(diagonal[self._sample_rows].ravel(), dtype=weighted_sum.dtype)
        basis = gradient if self._is_exact else self._make_invariant_basis(sample_sum, row_scales)
        needs_scaling = not self._is_exact or self.objective.target.sample_weight is not None

        def compute_chunk_products(chunk: slice) -> Array:
            # Differences from the sum retain the digits that distinguish similar members.
            differences = sample_values[:, chunk] - sample_sum[chunk]
            projections = differences @ basis[chunk]
            if needs_scaling:
                differences *= row_scales[chunk]
            return np.column_stack([differences @ differences.T, projections])

        chunks = make_slices(len(sample_sum), GRAM_CHUNK_ELEMENTS)
        totals = sum_in_threads(compute_chunk_products, chunks, sample_values.size)
        hessian, products = np.hsplit(totals, [len(matrix)])
        if self._is_exact:
            products = products[:, 0]
        else:
            hessian = (hessian - products @ products.T) * (weighted_sum.size / sample_sum.size)
            products = matrix.compute_dot_products(gradient)
        self._center = weights
        self._gradient = products - products @ weights
        self._hessian = hessian
        return weighted_sum

    def _make_invariant_basis(self, weighted_sum: Array, row_scales: Array) -> Array:
        """Return the `(elements, directions)` along which the loss has no curvature.

        A rank-based metric is invariant to smooth monotonic transformations of the sum.
        """
        if not self.objective.target.metric.is_rank_based:
            return np.empty((len(weighted_sum), 0), weighted_sum.dtype)
        centered_sum = weighted_sum - weighted_sum.mean(dtype=np.float64)
        polynomials = np.vander(centered_sum, INVARIANT_POLYNOMIAL_DEGREE + 1)
        basis = np.linalg.qr(polynomials * row_scales[:, None]).Q
        return (basis * row_scales[:, None]).astype(weighted_sum.dtype)

    def _estimate_losses(self, weights: Array, step_sizes: Array) -> Array:
        estimates = []
        for step_size in step_sizes.tolist():
            offset = (1 - step_size) * weights - self._center
            gradient_change = self._hessian @ offset
            base_loss = offset @ (self._gradient + gradient_change / 2)
            slope = self._gradient + gradient_change + step_size / 2 * self._hessian.diagonal()
            estimates.append(base_loss + step_size * slope)
        return np.array(estimates)


def create_step_evaluator(
    objective: EnsembleObjective, *, verify_each_step: bool
) -> ExactStepEvaluator | QuadraticStepEvaluator:
    """Return the fastest evaluator that suits the metric and the size of the matrix."""
    metric = objective.target.metric
    matrix = objective.matrix
    if metric.is_accuracy and not objective.allows_negative:
        return AccuracyStepEvaluator(objective)
    derivatives = matrix.link.get_derivatives(metric, needs_clipping=objective.needs_clipping)
    is_small = matrix.values.size + CALL_OVERHEAD_ELEMENTS * len(matrix) <= MAX_EXACT_ELEMENTS
    if derivatives is None or (is_small and not metric.is_quadratic):
        return ExactStepEvaluator(objective)
    return QuadraticStepEvaluator(objective, derivatives, verify_each_step=verify_each_step)


@dataclass(frozen=True)
class FittedHillClimbing(WeightedSum):
    """The best weights, and in `path` the weights after each step."""

    path: list[Array] = field(default_factory=list)


@register_ensembler
@dataclass(frozen=True, kw_only=True)
class HillClimbing(Ensembler):
    """At each step, selects the member that improves the mean of the selected members most.

    The options are those of `hill_climb`.
    """

    name = "climb"
    version = 2
    steps: int = 100
    negative: bool = False
    stop_early: bool = False
    space: LinkName = "plain"

    def __post_init__(self) -> None:
        if not 1 <= self.steps <= MAX_STEPS:
            raise OofkitError(f"steps must be from 1 to {MAX_STEPS:,}; got {self.steps}.")

    @override
    @limit_blas_threads()
    def fit(self, matrix: PredictionMatrix, target: ScoringTarget) -> FittedHillClimbing:
        objective = EnsembleObjective(matrix, target, allows_negative=self.negative)
        step_evaluator = create_step_evaluator(objective, verify_each_step=self.stop_early)
        selection_counts = np.zeros(len(matrix))
        path: list[Array] = []
        previous_loss = np.inf
        for step in range(self.steps):
            # A step moves the weights by this fraction toward a member, or away from it.
            step_sizes = np.array([1, -1] if self.negative and step else [1]) / (step + 1)
            losses = step_evaluator.evaluate_steps(selection_counts / max(step, 1), step_sizes)
            # Ties go to a member that is already selected, which keeps the ensemble small.
            priorities = (losses == losses.min()) * (1 + (selection_counts != 0))
            is_negative, member_index = divmod(int(np.argmax(priorities)), len(matrix))
            if is_negative:
                selection_counts *= (step + 2) / step
            selection_counts[member_index] += -1 if is_negative else 1
            weights = selection_counts / (step + 1)
            if self.stop_early:
                loss = objective.evaluate_weights(weights)
                if path and loss >= previous_loss:
                    break
                previous_loss = loss
            path.append(weights)
        best_weights = path[-1] if self.stop_early else step_evaluator.select_best(path)
        return FittedHillClimbing(best_weights, is_probability=objective.needs_clipping, path=path)

    @override
    def fit_splits(
        self, matrix: PredictionMatrix, target: ScoringTarget, splits: Sequence[CVSplit]
    ) -> Iterator[FittedEnsembler]:
        is_complementary = len(splits) > 1 and all(
            len(split.train_indices) + len(split.validation_indices) == matrix.row_count
            for split in splits
        )
        is_large = matrix.row_count >= MIN_COMPRESSED_ROWS_PER_MEMBER * len(matrix)
        if not (target.metric.is_quadratic and is_complementary and is_large):
            yield from super().fit_splits(matrix, target, splits)
            return
        # Under squared error each fold is read once, instead of once per other fold.
        blocks = [compress_residuals(matrix, target, split.validation_indices) for split in splits]
        for split_index in range(len(splits)):
            residuals = np.hstack(blocks[:split_index] + blocks[split_index + 1 :])
            zero_target = ScoringTarget(np.zeros(residuals.shape[1]), metric=METRICS["mse"])
            yield self.fit(PredictionMatrix(residuals), zero_target)
