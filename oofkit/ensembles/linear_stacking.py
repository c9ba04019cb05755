"""The linear stack: ridge regression on values, or logistic regression on logits."""

from dataclasses import dataclass, replace
from typing import override

import numpy as np

from oofkit.ensembles.base import Ensembler, WeightedSum, register_ensembler
from oofkit.ensembles.calibration import calibrate_stack
from oofkit.ensembles.hill_climbing import HillClimbing
from oofkit.ensembles.links import Link
from oofkit.ensembles.objective import EnsembleObjective
from oofkit.ensembles.parallel import limit_blas_threads
from oofkit.ensembles.prediction_matrix import PredictionMatrix
from oofkit.ensembles.ridge_solver import QuadraticModel
from oofkit.ensembles.stack_objective import Iterate, StackObjective
from oofkit.metrics import Array, ScoringTarget
from oofkit.sampling import subsample_rows

MAX_NEWTON_ITERATIONS = 16
# The penalty and a sampled Hessian are kept once an iteration reduces the loss by less than this.
PENALTY_TOLERANCE = 0.02
CONVERGENCE_TOLERANCE = 1e-4
MAX_START_ROWS = 20_000
STEP_SIZES = (1, 0.5, 0.2, 0.05)
# Each such gain in cross-validated log-likelihood multiplies the odds of negative weights by e.
EVIDENCE_SCALE_NATS = 10
# n rows are no evidence for probabilities far below 1 / n, which separable classes would get.
SMOOTHING_ROWS = 0.3
BACKTEST_CLIMB_STEPS = 30
MAX_BACKTEST_ERROR_RATIO = 1.25


@register_ensembler
@dataclass(frozen=True, kw_only=True)
class LinearStack(Ensembler):
    """Fits one weight per member and one bias per output, by Newton's method.

    The penalty is cross-validated within the training rows. With `negative`, the result averages
    an unconstrained and a non-negative fit, in proportion to their cross-validated evidence.
    """

    name = "linear"
    negative: bool = True

    @override
    def get_link(self, target: ScoringTarget) -> Link:
        return "logit" if target.is_classification else "plain"

    @override
    @limit_blas_threads()
    def fit(self, matrix: PredictionMatrix, target: ScoringTarget) -> WeightedSum:
        if matrix.cv_plan and matrix.cv_plan.is_backtest and not target.is_classification:
            return _fit_backtest_weights(matrix, target, matrix.cv_plan.fold_count)
        stack = self.minimize_training_loss(matrix, target)
        if target.metric.needs_calibration:
            stack = calibrate_stack(stack, matrix, target)
        if target.is_classification and not target.metric.is_rank_based:
            return replace(stack, smoothing=SMOOTHING_ROWS / matrix.row_count)
        return stack

    @limit_blas_threads()
    def minimize_training_loss(
        self, matrix: PredictionMatrix, target: ScoringTarget
    ) -> WeightedSum:
        """Return the stack that minimizes the training loss, without calibration."""
        objective = StackObjective(matrix, target)
        params = np.r_[np.full(len(matrix), 1 / len(matrix)), np.zeros(matrix.output_count)]
        if objective.samples_hessians and target.is_classification:
            params = _calibrate_mean(matrix, target)
        current = objective.evaluate_params(params)
        improvement = 1.0
        for _ in range(MAX_NEWTON_ITERATIONS):
            if improvement > PENALTY_TOLERANCE or not objective.samples_hessians:
                hessians = objective.compute_hessians(current)
            model = QuadraticModel(
                current.params,
                current.loss,
                objective.compute_gradients(current),
                hessians,
                len(matrix),
                target.is_classification,
                objective.estimate_dispersion(current),
            )
            if improvement > PENALTY_TOLERANCE:
                penalties, _ = model.select_penalties(is_non_negative=not self.negative)
            params = model.minimize_loss(penalties, is_non_negative=not self.negative)
            previous_loss = current.compute_penalized_loss(penalties)
            current = _search_line(objective, current, params, penalties)
            improvement = 1 - current.compute_penalized_loss(penalties) / (previous_loss or 1)
            if objective.is_quadratic or improvement < CONVERGENCE_TOLERANCE:
                break
        params = current.params
        if self.negative and (params[: len(matrix)] < 0).any():
            params = _shrink_negative_weights(model, params, objective.estimate_dispersion(current))
        return WeightedSum(*objective.split_params(params))


def _calibrate_mean(matrix: PredictionMatrix, target: ScoringTarget) -> Array:
    """Return equal weights with a fitted scale and bias, a start that saves one Hessian."""
    weights = np.full(len(matrix), 1 / len(matrix))
    rows = subsample_rows(matrix.row_count, MAX_START_ROWS)
    if (sample_target := target.take(rows)).is_empty:
        return np.r_[weights, np.zeros(matrix.output_count)]
    mean = PredictionMatrix(matrix.compute_weighted_sum(weights)[None, rows], matrix.link)
    stack = LinearStack().minimize_training_loss(mean, sample_target)
    return np.r_[stack.weights * weights, stack.bias]


def _search_line(
    objective: StackObjective, current: Iterate, params: Array, penalties: Array
) -> Iterate:
    """Return the longest step toward `params` that reduces the loss, or else `current`."""
    for step_size in STEP_SIZES:
        trial = objective.evaluate_params(current.params + step_size * (params - current.params))
        if trial.compute_penalized_loss(penalties) < current.compute_penalized_loss(penalties):
            return trial
    return current


def _shrink_negative_weights(model: QuadraticModel, params: Array, dispersion: float) -> Array:
    """Average `params` with the non-negative solution, which is more accurate on few rows."""
    _, unconstrained_loss = model.select_penalties(is_non_negative=False)
    penalties, non_negative_loss = model.select_penalties(is_non_negative=True)
    if not dispersion:
        return params
    log_odds = (non_negative_loss - unconstrained_loss) / dispersion / EVIDENCE_SCALE_NATS
    fraction = (1 + np.tanh(log_odds / 2)) / 2
    return fraction * params + (1 - fraction) * model.minimize_loss(penalties, is_non_negative=True)


def _fit_backtest_weights(
    matrix: PredictionMatrix, target: ScoringTarget, origin_count: int
) -> WeightedSum:
    """Fit a convex combination, shrunk toward the mean of the accurate members.

    The rows of one origin share their errors, so a bias or a scale would fit that origin's level.
    """
    objective = EnsembleObjective(matrix, target, allows_negative=False)
    losses = np.nan_to_num([objective.compute_loss(values) for values in matrix.values])
    errors = losses - min(objective.compute_loss(target.y_true), losses.min())
    is_accurate = errors <= MAX_BACKTEST_ERROR_RATIO * errors.min()
    weights = HillClimbing(steps=BACKTEST_CLIMB_STEPS).fit(matrix, target).weights
    return WeightedSum(
        (origin_count * weights + is_accurate / is_accurate.sum()) / (origin_count + 1)
    )
