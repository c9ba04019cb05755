"""The linear stack: ridge regression on values, or logistic regression on logits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Self, override

import numpy as np

from oofkit.arrays import Array, subsample_rows
from oofkit.ensembles.backtest_weights import fit_backtest_weights
from oofkit.ensembles.base import Ensembler, WeightedSum, register_ensembler
from oofkit.ensembles.hill_climbing import EnsembleObjective, HillClimbing
from oofkit.ensembles.parallel import (
    GRAM_CHUNK_ELEMENTS,
    limit_blas_threads,
    make_slices,
    map_in_threads,
    sum_in_threads,
)
from oofkit.ensembles.prediction_matrix import LinkName, PredictionMatrix
from oofkit.metrics import ScoringTarget
from oofkit.tasks import ClassObjective, Quantile, SquaredError

# Multiples of the curvature along the differences between members.
PENALTIES = np.logspace(1, -4, 11)
NON_NEGATIVE_PENALTIES = PENALTIES[::2]  # The constraint already regularizes.
MIN_DISAGREEMENT_FRACTION = 1e-4  # Identical members would otherwise get no penalty.
# A normal prior with standard deviation 0.5, so that a rare class's few rows cannot set its bias.
CLASS_BIAS_PENALTY = 4.0
# A normal prior with standard deviation 2, which bounds the weights when the classes are separable.
MIN_LOGISTIC_PENALTY = 0.25
# A standard normal prior. Without it, a nearly constant member can get a weight in the hundreds.
MIN_REGRESSION_PENALTY = 1.0
MIN_PENALTY_SCALE = 0.01  # Even a constant member keeps some penalty.
# The expansion is not trusted where it predicts a greater relative increase in the loss.
MAX_LOSS_INCREASE = 0.5
RELATIVE_DAMPING = 1e-7  # The precision of a float32 Hessian.
MIN_CURVATURE = 1e-30  # Guards a division by zero.
MAX_REENTRY_ITERATIONS = 12  # Block pivoting can cycle, so weights then only leave.

MAX_CALIBRATION_ROWS = 50_000  # Ample for a few parameters, which take hundreds of metric calls.
MAX_CALIBRATION_ELEMENTS = 500_000  # The same bound for many classes.
CLIMB_MEMBER_COUNT = 8  # Each step calls the metric once for each member.
CLIMB_STEPS = 12  # The weights are only mixed in, so twelfths are fine enough.
MAX_SHIFTED_CLASSES = 8  # Nelder-Mead stalls in more dimensions.
EVALUATIONS_PER_PARAMETER = 50  # A quarter of SciPy's default, as the tolerance is coarse.
PARAMETER_TOLERANCE = 0.02  # In the units below.
# A search parameter of 1 changes the log scale, the shift or the mixture by these amounts.
LOG_SCALE_STEP = 0.1
SHIFT_STEP = 0.5
MIXTURE_STEP = 0.25

MIN_ROWS_PER_FOLD = 5  # The mean of fewer rows is signal, not a fold's effect.

MIN_INNER_FOLDS = 3  # With two, the penalty would be chosen for half the rows.
MAX_INNER_FOLDS = 5  # Each holds one Hessian.
BLOCKS_PER_INNER_FOLD = 4  # So that each inner fold spans a sorted table.
MIN_CHUNK_ROWS = 128  # A thinner matrix product is mostly overhead.
# Gradients are exact, so a Hessian from this many rows slows convergence without moving its limit.
HESSIAN_ROWS_PER_MEMBER = 100
MIN_HESSIAN_ROWS = 50_000
# The absolute error is smoothed over the larger of these fractions of its median and its mean.
MEDIAN_SMOOTHING_FRACTION = 0.1
MEAN_SMOOTHING_FRACTION = 1e-3
MIN_SMOOTHING = 1e-12  # Guards a division by zero.

MAX_NEWTON_ITERATIONS = 16  # Only separable classes need as many.
# The penalty and a sampled Hessian are kept once an iteration reduces the loss by less than this.
PENALTY_TOLERANCE = 0.02
CONVERGENCE_TOLERANCE = 1e-4  # Convergence is quadratic, so the next gain would be negligible.
MAX_START_ROWS = 20_000  # Ample for a scale and the biases.
STEP_SIZES = (1, 0.5, 0.2, 0.05)  # A backtracking line search.
# Each such gain in cross-validated log-likelihood multiplies the odds of negative weights by e.
EVIDENCE_SCALE_NATS = 10
# n rows are no evidence for probabilities far below 1 / n, which separable classes would get.
SMOOTHING_ROWS = 0.3
MIN_ROWS_PER_LEVEL = 10  # With fewer, a row would gain from snapping to its own label.


@dataclass
class QuadraticModel:
    """The second-order expansion of each inner fold's loss of values.

    Attributes
    ----------
    center : ndarray of shape (params,)
        The expansion point: `member_count` weights, followed by the biases.
    loss : float
        The total loss at `center`.
    gradients, hessians : ndarray of shape (inner_folds, params) and (inner_folds, params, params)
        Each inner fold's derivatives at `center`.
    member_count : int
        Number of weights.
    dispersion : float
        The divisor that makes the loss at `center` a negative log-likelihood.
    """

    center: Array
    loss: float
    gradients: Array
    hessians: Array
    member_count: int
    dispersion: float

    def __post_init__(self) -> None:
        self._gradient = self.gradients.sum(axis=0)
        self._hessian = self.hessians.sum(axis=0)

    def select_penalties(self, *, is_non_negative: bool) -> tuple[Array, float]:
        """Return the best `(params,)` penalties, and their cross-validated change in loss."""
        block = self._hessian[: self.member_count, : self.member_count]
        curvature = block.diagonal().mean()
        unit = max(curvature - block.mean(), MIN_DISAGREEMENT_FRACTION * curvature, MIN_CURVATURE)
        grid = NON_NEGATIVE_PENALTIES if is_non_negative else PENALTIES
        is_multiclass = len(self.center) > self.member_count + 1
        candidates = np.full((len(grid), len(self.center)), CLASS_BIAS_PENALTY * is_multiclass)
        candidates[:, : self.member_count] = unit * grid[:, None]
        self._add_weight_prior(candidates)
        losses = self._validate_penalties(candidates, is_non_negative=is_non_negative)
        return candidates[losses.argmin()], float(losses.min())

    def minimize_loss(self, penalties: Array, *, is_non_negative: bool) -> Array:
        """Return the parameters that minimize the penalized model of all inner folds."""
        totals = (self._gradient, self._hessian)
        return self._solve_path(*totals, penalties[None], is_non_negative=is_non_negative)[0]

    def _add_weight_prior(self, penalties: Array) -> None:
        """Add the prior on the weights to each row of `penalties`, of which the last is least."""
        best_fit = self.minimize_loss(penalties[-1], is_non_negative=False)
        (change,) = self._estimate_changes(best_fit[None], self._gradient, self._hessian)
        dispersion = self.dispersion * max(1 + change / (self.loss or 1), 0)
        penalties[:, : self.member_count] += MIN_REGRESSION_PENALTY * dispersion

    def _validate_penalties(self, penalties: Array, *, is_non_negative: bool) -> Array:
        """Return the cross-validated change in loss for each row of `penalties`."""

        def validate_path(fold: int) -> Array:
            gradient, hessian = self.gradients[fold], self.hessians[fold]
            train = (self._gradient - gradient, self._hessian - hessian)
            solutions = self._solve_path(*train, penalties, is_non_negative=is_non_negative)
            return self._estimate_changes(solutions, gradient, hessian)

        element_count = self.hessians.size * len(penalties)
        return np.sum(map_in_threads(validate_path, range(len(self.gradients)), element_count), 0)

    def _estimate_changes(self, solutions: Array, gradient: Array, hessian: Array) -> Array:
        steps = solutions - self.center
        return (steps * (gradient + steps @ hessian / 2)).sum(axis=1)

    def _solve_path(
        self, gradient: Array, hessian: Array, penalties: Array, *, is_non_negative: bool
    ) -> Array:
        """Return the `(penalties, params)` minimizers."""
        damping = RELATIVE_DAMPING * np.abs(hessian.diagonal()) + MIN_CURVATURE
        right_side = hessian @ self.center + damping * self.center - gradient
        systems = np.repeat(hessian[None], len(penalties), axis=0)
        diagonal = np.arange(len(hessian))
        systems[:, diagonal, diagonal] += penalties + damping
        if not is_non_negative:
            return np.linalg.solve(systems, right_side[:, None])[..., 0]
        is_bounded = diagonal < self.member_count
        solutions = [self.center]
        for system in systems:
            solutions.append(_solve_non_negative(system, right_side, is_bounded, solutions[-1] > 0))
        return np.array(solutions[1:])


class LogisticModel(QuadraticModel):
    """The expansion of a negative log-likelihood of classes, whose scale the weights calibrate."""

    @override
    def _add_weight_prior(self, penalties: Array) -> None:
        # An underconfident member needs a large weight, so its penalty is lower.
        curvatures = self._hessian.diagonal()[: self.member_count]
        scales = (curvatures / max(curvatures.mean(), MIN_CURVATURE)).clip(MIN_PENALTY_SCALE, 1)
        penalties[:, : self.member_count] += MIN_LOGISTIC_PENALTY
        penalties[:, : self.member_count] *= scales

    @override
    def _validate_penalties(self, penalties: Array, *, is_non_negative: bool) -> Array:
        totals = (self._gradient, self._hessian)
        solutions = self._solve_path(*totals, penalties, is_non_negative=is_non_negative)
        changes = self._estimate_changes(solutions, *totals)
        losses = super()._validate_penalties(penalties, is_non_negative=is_non_negative)
        return np.where(changes > max(MAX_LOSS_INCREASE * self.loss, changes.min()), np.inf, losses)


def _solve_non_negative(
    system: Array, right_side: Array, is_bounded: Array, is_active: Array
) -> Array:
    """Pivot in blocks: negative weights leave the active set, and those that would grow enter."""
    is_active = is_active | ~is_bounded
    for iteration in count():
        solution = np.zeros(len(system))
        solution[is_active] = np.linalg.solve(
            system[is_active][:, is_active], right_side[is_active]
        )
        is_violated = is_bounded & (solution < 0)
        if iteration < MAX_REENTRY_ITERATIONS:
            is_violated |= ~is_active & (system @ solution < right_side)
        if not is_violated.any():
            break
        is_active ^= is_violated
    return solution


def calibrate_stack(stack: WeightedSum, problem: StackObjective) -> WeightedSum:
    """Optimize the metric over a scale, a shift and a mixture with hill climbing's weights.

    The few parameters need only values of the metric, so a custom metric is optimized too.
    """
    max_rows = min(MAX_CALIBRATION_ROWS, MAX_CALIBRATION_ELEMENTS // problem.matrix.output_count)
    row_count = problem.matrix.row_count
    indices = np.arange(row_count)[subsample_rows(row_count, max_rows)]
    matrix = problem.matrix.take(indices)
    target = problem.target.take(indices)
    objective = EnsembleObjective(matrix, target, allows_negative=False)
    climb_weights = _climb_best_members(objective)
    stack_margin = stack.compute_margin(matrix)
    climb_margin = matrix.compute_weighted_sum(climb_weights)
    pivot, shift_directions, min_value = problem.describe_shifts(stack_margin, target.y)

    def decode_params(params: Array) -> tuple[float, float, Array]:
        """Return the coefficients of the stack and of hill climbing, and the bias."""
        scale = np.exp(LOG_SCALE_STEP * params[0])
        mixture = np.clip(MIXTURE_STEP * params[1], 0, 1)
        bias = (1 - scale) * pivot + SHIFT_STEP * params[2:] @ shift_directions
        return scale * (1 - mixture), scale * mixture, bias

    def compute_loss(params: Array) -> float:
        stack_factor, climb_factor, bias = decode_params(params)
        margin = stack_factor * stack_margin + climb_factor * climb_margin + bias
        return objective.compute_loss(np.maximum(margin, min_value))

    # A metric of ranks ignores the scale and the shift, and one member has no mixture.
    probes = (climb_margin, 2 * climb_margin + shift_directions.sum(axis=0))
    if len(matrix) == 1 and len({objective.compute_loss(margin) for margin in probes}) == 1:
        return WeightedSum(climb_weights)
    initial_params = np.zeros((2, 2 + len(shift_directions)))
    initial_params[1, 1] = 1 / MIXTURE_STEP
    params = minimize_loss(compute_loss, min(initial_params, key=compute_loss))
    stack_factor, climb_factor, bias = decode_params(params)
    weights = stack_factor * stack.weights + climb_factor * climb_weights
    return WeightedSum(weights, stack_factor * stack.bias + bias, min_value=min_value)


def minimize_loss(compute_loss: Callable[[Array], float], initial_params: Array) -> Array:
    """Run Nelder-Mead from a unit simplex. Return `initial_params` unless the loss improves."""
    from scipy.optimize import minimize

    param_count = len(initial_params)
    options = {
        "initial_simplex": initial_params + np.eye(param_count + 1, param_count, k=-1),
        "maxfev": EVALUATIONS_PER_PARAMETER * param_count,
        "xatol": PARAMETER_TOLERANCE,
        "fatol": np.inf,
    }
    with np.errstate(all="ignore"):
        result = minimize(compute_loss, initial_params, method="Nelder-Mead", options=options)
        return result.x if result.fun < compute_loss(initial_params) else initial_params


def _climb_best_members(objective: EnsembleObjective) -> Array:
    matrix = objective.matrix
    if len(matrix) == 1:
        return np.ones(1)
    losses = [objective.compute_loss(values) for values in matrix.values]
    indices = np.argsort(losses, kind="stable")[:CLIMB_MEMBER_COUNT]
    best_members = PredictionMatrix(matrix.values[indices], matrix.link)
    weights = np.zeros(len(matrix))
    weights[indices] = HillClimbing(steps=CLIMB_STEPS).fit(best_members, objective.target).weights
    return weights


@dataclass(frozen=True)
class FoldEffects:
    """Each member's mean in each fold, less its overall mean, from which labels could be read.

    A member's mean prediction in a fold is learned from the other folds, so it decreases with that
    fold's mean label. A stack that learns this gains in cross-validation and loses on test.

    Attributes
    ----------
    fold_ids : ndarray of shape (rows,)
        Each row's index into the second axis of `effects`.
    effects : ndarray of shape (members, folds, outputs)
        The differences, on the link scale.
    """

    fold_ids: Array
    effects: Array

    @classmethod
    def estimate(cls, matrix: PredictionMatrix, row_weights: Array) -> Self:
        """Return the effects, which are zero unless the folds were trained on each other."""
        plan = matrix.cv_plan
        max_fold_count = matrix.row_count / MIN_ROWS_PER_FOLD
        if plan is None or plan.is_time_ordered or not 1 < plan.fold_count <= max_fold_count:
            effects = np.zeros((len(matrix), 1, matrix.output_count))
            return cls(np.zeros(matrix.row_count, np.int8), effects)
        fold_ids = plan.fold_ids[0]
        fold_weights = (fold_ids == np.arange(fold_ids.max() + 1)[:, None]) * row_weights
        totals = fold_weights.sum(axis=1)
        fold_weights /= np.where(totals > 0, totals, 1)[:, None]
        values = matrix.values.reshape(len(matrix), matrix.row_count, -1)
        compute_means = partial(np.matmul, fold_weights.astype(values.dtype))
        means = np.array(map_in_threads(compute_means, values, values.size), np.float64)
        return cls(fold_ids, means - np.average(means, axis=1, weights=totals, keepdims=True))

    def get_row_effects(self, row_index: int) -> Array:
        """Return the `(members, outputs)` effects of one row's fold."""
        return self.effects[:, self.fold_ids[row_index]]

    def correct_columns(self, X: Array, member_indices: Array) -> None:
        """Remove the effects from the first columns of `X`, which hold these members' outputs."""
        effects = np.hstack(list(self.effects[member_indices]))
        X[:, : effects.shape[1]] -= effects[self.fold_ids]

    def correct_margin(self, margin: Array, weights: Array) -> Array:
        """Replace the effects in a weighted sum with the median member's, which has no weight."""
        corrections = np.median(self.effects, axis=0) - np.tensordot(weights, self.effects, 1)
        return margin + corrections.take(self.fold_ids, axis=0).reshape(margin.shape)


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

    The weights multiply the members' predictions without their `FoldEffects`. This class is for
    the squared error, and `STACK_OBJECTIVES` has those of the other losses.
    """

    model_class = QuadraticModel

    def __init__(self, matrix: PredictionMatrix, target: ScoringTarget) -> None:
        self.matrix = matrix
        self.target = target
        self._center = self._compute_center()
        self._row_weights = target.compute_training_weights()
        self._fold_effects = FoldEffects.estimate(matrix, self._row_weights)
        self._chunk_rows = max(GRAM_CHUNK_ELEMENTS // matrix.output_count, MIN_CHUNK_ROWS)
        self._hessian_rows = max(HESSIAN_ROWS_PER_MEMBER * len(matrix), MIN_HESSIAN_ROWS)
        # A squared loss needs one Hessian, and then only an exact one gives its minimum.
        is_large = matrix.row_count > self._hessian_rows
        self.samples_hessians = is_large and not target.objective.is_quadratic
        self._inner_folds = _make_inner_folds(matrix)
        self._inner_fold_ids = np.empty(matrix.row_count, np.int8)
        for inner_fold, blocks in enumerate(self._inner_folds):
            self._inner_fold_ids[np.concatenate(blocks)] = inner_fold
        self._smoothing = self._estimate_smoothing()

    @staticmethod
    def create(matrix: PredictionMatrix, target: ScoringTarget) -> StackObjective:
        """Return the instance for the objective of `target`."""
        return target.objective.select(STACK_OBJECTIVES, "The linear stack")(matrix, target)

    def fit(self, *, allows_negative: bool) -> WeightedSum:
        """Return the stack that is best for the metric."""
        plan = self.matrix.cv_plan
        if plan and plan.is_backtest:
            return fit_backtest_weights(self.matrix, self.target, plan)
        return self._fit_metric(allows_negative=allows_negative)

    @limit_blas_threads()
    def minimize(self, *, allows_negative: bool = True) -> WeightedSum:
        """Return the stack that minimizes the training loss, without calibration."""
        member_count = len(self.matrix)
        current = self.evaluate_params(self._choose_start())
        improvement = 1.0
        for _ in range(MAX_NEWTON_ITERATIONS):
            if improvement > PENALTY_TOLERANCE or not self.samples_hessians:
                hessians = self.compute_hessians(current)
            gradients = self.compute_gradients(current)
            dispersion = self._estimate_dispersion(current)
            model = self.model_class(
                current.params, current.loss, gradients, hessians, member_count, dispersion
            )
            if improvement > PENALTY_TOLERANCE:
                penalties, _ = model.select_penalties(is_non_negative=not allows_negative)
            params = model.minimize_loss(penalties, is_non_negative=not allows_negative)
            previous_loss = current.compute_penalized_loss(penalties)
            current = self._search_line(current, params, penalties)
            improvement = 1 - current.compute_penalized_loss(penalties) / (previous_loss or 1)
            if self.target.objective.is_quadratic or improvement < CONVERGENCE_TOLERANCE:
                break
        params = current.params
        if allows_negative and (params[:member_count] < 0).any():
            params = _shrink_negative_weights(model, params, self._estimate_dispersion(current))
        return WeightedSum(*self.split_params(params))

    def describe_shifts(self, margin: Array, y: Array) -> tuple[float, Array, float]:
        """Return the pivot of scaling, the `(directions, outputs)` shifts, and a lower bound."""
        # Metrics of a non-negative target are often undefined below zero.
        lowest_label = float(self.target.y.min())
        min_value = lowest_label / 2 if lowest_label >= 0 else -np.inf
        return float(np.median(margin)), np.array([[np.abs(margin - y).mean()]]), min_value

    def split_params(self, params: Array) -> tuple[Array, Array]:
        """Return the weights, and the biases that apply to uncentered predictions."""
        weights = params[: len(self.matrix)]
        return weights, params[len(self.matrix) :] + self._center * (1 - weights.sum())

    def evaluate_params(self, params: Array) -> Iterate:
        """Return the predictions and the loss at `params`."""
        weights, bias = self.split_params(params)
        margin = self.matrix.compute_weighted_sum(weights) + bias
        margin = self._fold_effects.correct_margin(margin, weights)
        objective = self.target.objective
        predictions = objective.from_margin(margin)
        loss = objective.compute_loss(
            self.target.y, predictions, self._row_weights, self._smoothing
        )
        return Iterate(params, predictions, objective.loss_scale * loss * len(predictions))

    def compute_gradients(self, iterate: Iterate) -> Array:
        """Return the `(inner_folds, params)` gradients."""
        matrix = self.matrix
        row_gradient = self.target.objective.compute_gradient(
            self.target.outputs, iterate.predictions.reshape(matrix.row_count, -1), self._smoothing
        )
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
        row_hessian = self.target.objective.compute_hessian(
            self.target.y, iterate.predictions, self._row_weights, self._smoothing
        )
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

    def _fit_metric(self, *, allows_negative: bool) -> WeightedSum:
        stack = self.minimize(allows_negative=allows_negative)
        return calibrate_stack(stack, self) if self.target.metric.needs_calibration else stack

    def _compute_center(self) -> float:
        """Return a typical margin, from which sums of squares are accurate."""
        return float(self.target.y.mean())

    def _estimate_smoothing(self) -> float:
        return 0.0

    def _estimate_dispersion(self, iterate: Iterate) -> float:
        """Return the divisor that makes the loss a negative log-likelihood."""
        return iterate.loss / self.matrix.row_count / self.target.objective.loss_scale

    def _choose_start(self) -> Array:
        member_count = len(self.matrix)
        return np.r_[np.full(member_count, 1 / member_count), np.zeros(self.matrix.output_count)]

    def _search_line(self, current: Iterate, params: Array, penalties: Array) -> Iterate:
        """Return the longest step toward `params` that reduces the loss, or else `current`."""
        for step_size in STEP_SIZES:
            trial = self.evaluate_params(current.params + step_size * (params - current.params))
            if trial.compute_penalized_loss(penalties) < current.compute_penalized_loss(penalties):
                return trial
        return current

    def _sample_rows(self, row_hessian: Array) -> Array:
        """Return unbiased row weights, most of them 0. Rows are drawn by their curvature."""
        variances = row_hessian if row_hessian.shape[1] == 1 else row_hessian * (1 - row_hessian)
        curvatures = variances.sum(axis=1) * self._row_weights
        probabilities = np.minimum(curvatures * self._hessian_rows / (curvatures.sum() or 1), 1)
        is_drawn = np.random.default_rng(0).random(len(probabilities)) < probabilities
        return self._row_weights / np.where(is_drawn, probabilities, np.inf)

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


class _QuantileObjective(StackObjective):
    @override
    def _fit_metric(self, *, allows_negative: bool) -> WeightedSum:
        """Predict the nearest observed label if that improves the metric."""
        stack = super()._fit_metric(allows_negative=allows_negative)
        levels = np.unique(self.target.y)
        if MIN_ROWS_PER_LEVEL * len(levels) > len(self.target.y):
            return stack
        stacks = (stack, replace(stack, levels=levels))
        return min(stacks, key=lambda fit: self.target.compute_loss(fit.predict(self.matrix)))

    @override
    def _estimate_smoothing(self) -> float:
        errors = np.abs(self.matrix.compute_mean() - self.target.y)
        return max(
            MEDIAN_SMOOTHING_FRACTION * float(np.median(errors)),
            MEAN_SMOOTHING_FRACTION * float(errors.mean()),
            MIN_SMOOTHING,
        )


class _LogisticObjective(StackObjective):
    model_class = LogisticModel

    @override
    def fit(self, *, allows_negative: bool) -> WeightedSum:
        stack = self._fit_metric(allows_negative=allows_negative)
        if self.target.metric.is_rank_based:
            return stack
        return replace(stack, smoothing=SMOOTHING_ROWS / self.matrix.row_count)

    @override
    def describe_shifts(self, margin: Array, y: Array) -> tuple[float, Array, float]:
        if (class_count := self.matrix.output_count) == 1:
            return 0, np.ones((1, 1)), -np.inf
        # This direction reweights the class priors, as class-balanced metrics require.
        directions = -np.log(np.bincount(y, minlength=class_count).clip(1))[None]
        directions -= directions.mean()
        if class_count <= MAX_SHIFTED_CLASSES:
            directions = np.vstack([directions, np.eye(class_count)[1:]])
        return 0, directions, -np.inf

    @override
    def _compute_center(self) -> float:
        return 0.0

    @override
    def _estimate_dispersion(self, iterate: Iterate) -> float:
        return 1.0

    @override
    def _choose_start(self) -> Array:
        """Return equal weights with a fitted scale and bias, if that saves a sampled Hessian."""
        params = super()._choose_start()
        rows = subsample_rows(self.matrix.row_count, MAX_START_ROWS)
        if not self.samples_hessians or (target := self.target.take(rows)).is_empty:
            return params
        mean = PredictionMatrix(self.matrix.compute_mean()[None, rows], self.matrix.link)
        stack = _LogisticObjective(mean, target).minimize()
        return np.r_[stack.weights * params[: len(self.matrix)], stack.bias]


STACK_OBJECTIVES = {
    SquaredError: StackObjective,
    Quantile: _QuantileObjective,
    ClassObjective: _LogisticObjective,
}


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


@register_ensembler
@dataclass(frozen=True, kw_only=True)
class LinearStack(Ensembler):
    """Fits one weight per member and one bias per output, by Newton's method.

    The penalty is cross-validated within the training rows. With `negative`, the result averages
    an unconstrained and a non-negative fit, in proportion to their cross-validated evidence.
    """

    name = "linear"
    version = 3
    negative: bool = True

    @override
    def get_link(self, target: ScoringTarget) -> LinkName:
        return target.objective.link

    @override
    @limit_blas_threads()
    def fit(self, matrix: PredictionMatrix, target: ScoringTarget) -> WeightedSum:
        return StackObjective.create(matrix, target).fit(allows_negative=self.negative)


def _shrink_negative_weights(model: QuadraticModel, params: Array, dispersion: float) -> Array:
    """Average `params` with the non-negative solution, which is more accurate on few rows."""
    _, unconstrained_loss = model.select_penalties(is_non_negative=False)
    penalties, non_negative_loss = model.select_penalties(is_non_negative=True)
    if not dispersion:
        return params
    log_odds = (non_negative_loss - unconstrained_loss) / dispersion / EVIDENCE_SCALE_NATS
    fraction = (1 + np.tanh(log_odds / 2)) / 2
    return fraction * params + (1 - fraction) * model.minimize_loss(penalties, is_non_negative=True)
