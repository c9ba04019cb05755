"""Greedy ensemble selection with replacement."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import override

import numpy as np

from oofkit.ensembles.base import Ensembler, FittedEnsembler, WeightedSum, register_ensembler
from oofkit.ensembles.gram import compress_residuals
from oofkit.ensembles.links import Link
from oofkit.ensembles.objective import EnsembleObjective
from oofkit.ensembles.parallel import limit_blas_threads
from oofkit.ensembles.prediction_matrix import PredictionMatrix
from oofkit.ensembles.step_evaluators import create_step_evaluator
from oofkit.errors import OofkitError
from oofkit.evaluation import CVSplit
from oofkit.metrics import METRICS, Array, ScoringTarget

MAX_STEPS = 10_000
MIN_COMPRESSED_ROWS_PER_MEMBER = 50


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
    steps: int = 100
    negative: bool = False
    stop_early: bool = False
    space: Link = "plain"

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
            zero_target = ScoringTarget(METRICS["mse"], np.zeros(residuals.shape[1]))
            yield self.fit(PredictionMatrix(residuals), zero_target)
