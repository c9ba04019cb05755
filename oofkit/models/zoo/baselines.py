"""Baselines that the other models are compared with."""

from typing import override

import numpy as np

from oofkit.features import FeatureMatrix, TrainingTarget
from oofkit.metrics import BINARY_CLASS_COUNT, Array
from oofkit.models.base import Model, ResourceProfile
from oofkit.models.registry import register_model


@register_model
class Constant(Model):
    """The mean, the median or the class frequencies."""

    name = "constant"
    library = "numpy"
    resources = ResourceProfile(runs_in_process=True)

    @override
    def fit(self, X: FeatureMatrix, target: TrainingTarget) -> None:
        weights = target.sample_weight
        if target.uses_absolute_error:
            self._value = np.quantile(
                target.y, [target.quantile], weights=weights, method="inverted_cdf"
            )
        else:
            self._value = np.average(target.outputs, axis=0, weights=weights)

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

    @override
    def fit(self, X: FeatureMatrix, target: TrainingTarget) -> None:
        self._class_count = target.class_count

    @override
    def predict(self, X: FeatureMatrix) -> Array:
        values = X.values[:, 0]
        if self._class_count > BINARY_CLASS_COUNT:
            return np.eye(self._class_count)[values.astype(np.intp)]
        return values
