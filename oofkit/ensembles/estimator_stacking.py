"""Any scikit-learn estimator as the level-2 model."""

from dataclasses import dataclass
from typing import Any, override

import numpy as np

from oofkit.arrays import Array
from oofkit.ensembles.base import Ensembler
from oofkit.ensembles.linear_stacking import FoldEffects
from oofkit.ensembles.prediction_matrix import Link, LinkedPredictions, PredictionMatrix
from oofkit.errors import OofkitError, wrap_user_errors
from oofkit.metrics import ScoringTarget


@dataclass(frozen=True)
class FittedEstimatorStack:
    """A fitted estimator on every member. `class_count` is 0 for values."""

    estimator: Any
    member_count: int
    class_count: int

    @property
    def weights(self) -> Array:
        """Equal weights, since an arbitrary estimator reports none."""
        return np.full(self.member_count, 1 / self.member_count)

    @property
    def required_indices(self) -> Array:
        """The indices of all members."""
        return np.arange(self.member_count)

    def predict(self, members: LinkedPredictions) -> Array:
        """Return values on the training scale, or probabilities."""
        X = _build_inputs(members, self.member_count)
        with wrap_user_errors("The level-2 estimator"):
            if not self.class_count:
                return np.ravel(self.estimator.predict(X))
            probabilities = np.zeros((len(X), self.class_count))
            # A rare class can be absent from the training folds.
            probabilities[:, self.estimator.classes_] = self.estimator.predict_proba(X)
        return probabilities[:, 1] if members.get_member(0).ndim == 1 else probabilities


@dataclass(frozen=True)
class EstimatorStack(Ensembler):
    """Fits a scikit-learn estimator on the members' values or logits, and optional features.

    Parameters
    ----------
    estimator : estimator
        A regressor, or for classes a classifier with `predict_proba`. It is cloned for each fit.
    """

    name = "estimator-stack"
    estimator: Any

    @override
    def get_link(self, target: ScoringTarget) -> Link:
        return target.objective.link

    @override
    def fit(self, matrix: PredictionMatrix, target: ScoringTarget) -> FittedEstimatorStack:
        from sklearn.base import clone, is_classifier

        class_count = target.objective.class_count
        with wrap_user_errors("The level-2 estimator"):
            estimator = clone(self.estimator)
        if bool(class_count) != is_classifier(estimator):
            raise OofkitError(
                f"The level-2 estimator must be a {'classifier' if class_count else 'regressor'} "
                f"for {target.metric.name}; got {type(estimator).__name__}."
            )
        unseeded_names = [
            name
            for name, value in estimator.get_params().items()
            if name.endswith("random_state") and value is None
        ]
        estimator.set_params(**dict.fromkeys(unseeded_names, 0))
        weights = target.compute_training_weights()
        effects = FoldEffects.estimate(matrix, weights).get_column_effects(np.arange(len(matrix)))
        X = _build_inputs(matrix, len(matrix))
        X[:, : effects.shape[1]] -= effects
        options = {"sample_weight": weights} if np.ptp(weights) else {}
        with wrap_user_errors("The level-2 estimator"):
            estimator.fit(X, target.y_true, **options)
        return FittedEstimatorStack(estimator, len(matrix), class_count)


def _build_inputs(members: LinkedPredictions, member_count: int) -> Array:
    columns = [members.get_member(index) for index in range(member_count)]
    return np.column_stack(columns if members.features is None else [*columns, members.features])
