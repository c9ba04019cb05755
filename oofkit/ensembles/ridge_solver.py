"""Ridge solutions of a quadratic model, with the penalty cross-validated on inner folds."""

from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np

from oofkit.ensembles.parallel import map_in_threads
from oofkit.metrics import Array

# Multiples of the curvature along the differences between members.
PENALTIES = np.logspace(1, -4, 11)
NON_NEGATIVE_PENALTIES = PENALTIES[::2]
MIN_DISAGREEMENT_FRACTION = 1e-4
# A normal prior with standard deviation 0.5, so that a rare class's few rows cannot set its bias.
CLASS_BIAS_PENALTY = 4.0
# A normal prior with standard deviation 2, which bounds the weights when the classes are separable.
MIN_LOGISTIC_PENALTY = 0.25
# A standard normal prior. Without it, a nearly constant member can get a weight in the hundreds.
MIN_REGRESSION_PENALTY = 1.0
MIN_PENALTY_SCALE = 0.01
# The expansion is not trusted where it predicts a greater relative increase in the loss.
MAX_LOSS_INCREASE = 0.5
RELATIVE_DAMPING = 1e-7
MIN_CURVATURE = 1e-30
MAX_REENTRY_ITERATIONS = 12


@dataclass(frozen=True)
class QuadraticModel:
    """The second-order expansion of each inner fold's loss.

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
    is_logistic : bool
        The loss is a negative log-likelihood of classes, whose scale the weights calibrate.
    dispersion : float
        The divisor that makes the loss at `center` a negative log-likelihood.
    """

    center: Array
    loss: float
    gradients: Array
    hessians: Array
    member_count: int
    is_logistic: bool
    dispersion: float

    def select_penalties(self, *, is_non_negative: bool) -> tuple[Array, float]:
        """Return the best `(params,)` penalties, and their cross-validated change in loss."""
        gradient = self.gradients.sum(axis=0)
        hessian = self.hessians.sum(axis=0)
        block = hessian[: self.member_count, : self.member_count]
        curvature = block.diagonal().mean()
        unit = max(curvature - block.mean(), MIN_DISAGREEMENT_FRACTION * curvature, MIN_CURVATURE)
        grid = NON_NEGATIVE_PENALTIES if is_non_negative else PENALTIES
        is_multiclass = len(self.center) > self.member_count + 1
        candidates = np.full((len(grid), len(self.center)), CLASS_BIAS_PENALTY * is_multiclass)
        candidates[:, : self.member_count] = unit * grid[:, None]
        if self.is_logistic:
            # An underconfident member needs a large weight, so its penalty is lower.
            scales = (block.diagonal() / max(curvature, MIN_CURVATURE)).clip(MIN_PENALTY_SCALE, 1)
            candidates[:, : self.member_count] += MIN_LOGISTIC_PENALTY
            candidates[:, : self.member_count] *= scales
        else:
            best_fit = self._solve_path(gradient, hessian, candidates[-1:], is_non_negative=False)
            change = self._estimate_changes(best_fit, gradient, hessian)[0] / (self.loss or 1)
            dispersion = self.dispersion * max(1 + change, 0)
            candidates[:, : self.member_count] += MIN_REGRESSION_PENALTY * dispersion
        solve_path = partial(
            self._solve_path, penalties=candidates, is_non_negative=is_non_negative
        )

        def validate_path(fold: int) -> Array:
            solutions = solve_path(gradient - self.gradients[fold], hessian - self.hessians[fold])
            return self._estimate_changes(solutions, self.gradients[fold], self.hessians[fold])

        folds = range(len(self.gradients))
        losses = np.sum(
            map_in_threads(validate_path, folds, self.hessians.size * len(grid)), axis=0
        )
        if self.is_logistic:
            changes = self._estimate_changes(solve_path(gradient, hessian), gradient, hessian)
            losses[changes > max(MAX_LOSS_INCREASE * self.loss, changes.min())] = np.inf
        return candidates[losses.argmin()], float(losses.min())

    def minimize_loss(self, penalties: Array, *, is_non_negative: bool) -> Array:
        """Return the parameters that minimize the penalized model of all inner folds."""
        derivatives = (self.gradients.sum(axis=0), self.hessians.sum(axis=0))
        return self._solve_path(*derivatives, penalties[None], is_non_negative=is_non_negative)[0]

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
