"""The conversion of stored predictions to submitted values."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from oofkit.arrays import Array
from oofkit.evaluation.evaluator import Evaluator
from oofkit.metrics import DecisionRule
from oofkit.tasks import LearningTask, Objective


@dataclass(frozen=True)
class PostProcessor:
    """The fitted decision rules. It is picklable, and holds no labels or user code.

    There is one rule for each target, or with `is_joint` one for all.
    """

    targets: tuple[LearningTask, ...]
    rules: tuple[DecisionRule, ...]
    bounds: tuple[float, float]
    is_joint: bool = False

    @classmethod
    def fit(cls, evaluator: Evaluator, oof: Array) -> Self:
        """Fit the decision rules on `(rows, outputs)` OOF predictions in the target's units."""
        scorer = evaluator.label_set_evaluator or evaluator
        rules = tuple(
            target.fit_decision_rule(scorer.select_oof(oof, target_index).astype(np.float64))
            for target_index, target in enumerate(scorer.scoring_targets)
        )
        # A decision rule receives what it was fitted on, since clipping could tie two classes.
        bounds = (
            Objective.bounds if scorer.metric.rule_fitter else scorer.targets[0].objective.bounds
        )
        bounds = (0.0, np.inf) if scorer.metric.is_logarithmic else bounds
        return cls(evaluator.targets, rules, bounds, is_joint=scorer is not evaluator)

    def transform(self, predictions: Array, target_index: int) -> Array:
        """Convert stored predictions to what the metric scores for one target.

        Parameters
        ----------
        predictions : ndarray of shape (rows, outputs)
            Probabilities, or values in the target's units.
        target_index : int
            Index into `targets`.

        Returns
        -------
        ndarray of shape (rows,), (rows, classes) or (rows, k)
            Values, probabilities, class indices, ordinal levels or top-k class indices.
        """
        if self.is_joint:
            return self.transform_targets(predictions)[target_index]
        outputs = np.asarray(predictions[:, self.targets[target_index].output_columns], np.float64)
        return self.rules[target_index](outputs.clip(*self.bounds))

    def transform_targets(self, predictions: Array) -> list[Array]:
        """Return `transform` for every target."""
        if self.is_joint:
            return list(self.rules[0](np.asarray(predictions, np.float64)).T)
        return [self.transform(predictions, index) for index in range(len(self.targets))]
