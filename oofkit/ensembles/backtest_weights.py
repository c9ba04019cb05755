"""The default ensemble of a forecast: a weighted mean that few origins can estimate."""

from dataclasses import replace

import numpy as np

from oofkit.arrays import Array
from oofkit.ensembles.base import WeightedSum
from oofkit.ensembles.hill_climbing import EnsembleObjective, HillClimbing
from oofkit.ensembles.prediction_matrix import PredictionMatrix
from oofkit.evaluation import CVPlan
from oofkit.metrics import ScoringTarget

CLIMB_STEPS = 30  # A few origins cannot resolve finer weights.
# Each of this many latest origins counts twice as much as the one before. A member that learns
# across series is weakest at the first origins, whose histories are least like test's.
DOUBLED_ORIGIN_COUNT = 4
# In the prior, a member with 7% more error than the best has half its weight, and with 25% a tenth.
PRIOR_ERROR_EXPONENT = 10
PRIOR_ORIGIN_COUNT = 2  # The prior then equals the fewest origins that a plan can have.
RETAINED_FRACTIONS = (1, 0.75, 0.5, 0.25, 0.1)  # As coarse as the origins can resolve.


def fit_backtest_weights(
    matrix: PredictionMatrix, target: ScoringTarget, plan: CVPlan
) -> WeightedSum:
    """Fit a convex combination, shrunk toward weights that decrease with each member's error.

    The rows of one origin share their errors, so a bias or a scale would fit that origin's level.
    """
    fold_ids = plan.fold_ids[0]
    # Whole numbers, which a custom metric without `sample_weight` accepts too.
    first_fold = max(int(fold_ids.max()) - DOUBLED_ORIGIN_COUNT, 0)
    row_weights = 2.0 ** np.maximum(fold_ids.astype(float) - first_fold, 0)
    if target.sample_weight is not None:
        row_weights *= target.sample_weight
    recent_target = replace(target, sample_weight=row_weights)
    objective = EnsembleObjective(matrix, recent_target, allows_negative=False)
    losses = np.nan_to_num([objective.compute_loss(values) for values in matrix.values])
    errors = losses - min(objective.compute_loss(target.y_true), losses.min())
    is_best = errors == errors.min()
    prior = (
        np.where(is_best, 1, errors.min() / np.where(is_best, 1, errors)) ** PRIOR_ERROR_EXPONENT
    )
    weights = HillClimbing(steps=CLIMB_STEPS).fit(matrix, recent_target).weights
    total = plan.fold_count * weights + PRIOR_ORIGIN_COUNT * prior / prior.sum()
    return WeightedSum(_match_best_member(total / total.sum(), matrix, target))


def _match_best_member(weights: Array, matrix: PredictionMatrix, target: ScoringTarget) -> Array:
    """Move weight to the best member, until the sum is at least as good over all origins."""
    objective = EnsembleObjective(matrix, target, allows_negative=False)
    losses = [objective.compute_loss(values) for values in matrix.values]
    best_weights = np.eye(len(matrix))[np.argmin(losses)]
    mixtures = (f * weights + (1 - f) * best_weights for f in RETAINED_FRACTIONS)
    return next((w for w in mixtures if objective.evaluate_weights(w) <= min(losses)), best_weights)
