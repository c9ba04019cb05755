"""Baselines that the other models are compared with."""

from typing import override

import numpy as np

from oofkit.arrays import Array, squeeze_outputs
from oofkit.features import FeatureMatrix
from oofkit.models.base import Model, ResourceProfile, register_model
from oofkit.tasks import TrainingTarget


@register_model
class Constant(Model):
    """The mean, the median or the class frequencies."""

    name = "constant"
    library = "numpy"
    resources = ResourceProfile(runs_in_process=True)
    is_adaptable = False

    @override
    def fit(self, X: FeatureMatrix, target: TrainingTarget) -> None:
        self.select_objective(target)
        weights = np.ones(len(target.y)) if target.sample_weight is None else target.sample_weight
        self._value = target.objective.fit_constant(target.y, weights)

    @override
    def predict(self, X: FeatureMatrix) -> Array:
        if len(self._value) > 1:
            return np.tile(self._value, (len(X), 1))
        return self._value.repeat(len(X))


@register_model
class PassthroughModel(Model):
    """The first feature is the prediction: a hand-written rule, scored like any model."""

    name = "rule"
    library = "numpy"
    allows_target_offset = False
    is_adaptable = False

    @override
    def fit(self, X: FeatureMatrix, target: TrainingTarget) -> None:
        self.select_objective(target)

    @override
    def predict(self, X: FeatureMatrix) -> Array:
        return squeeze_outputs(self.objective.encode_outputs(X.values[:, 0]))
