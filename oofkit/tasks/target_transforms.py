"""The interface by which a candidate is fitted on other labels than its task's own."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from oofkit.arrays import EPSILON, Array, squeeze_outputs
from oofkit.tasks.labels import TrainingTarget
from oofkit.tasks.objectives import Objective

MAX_CALIBRATION_ROWS = 5000  # Ample for a slope and an intercept.


class TargetPart(NamedTuple):
    """The training rows of one model, as a mask or a slice, and the labels of those rows."""

    rows: Array | slice
    labels: TrainingTarget


@dataclass(frozen=True)
class TargetTransform:
    """Splits one fold's labels among several models, and combines their predictions."""

    def split_target(self, target: TrainingTarget) -> list[TargetPart]:
        """Return the rows and labels of each model."""
        raise NotImplementedError

    def fit_combiner(
        self, target: TrainingTarget, predict_parts: Callable[[Array], list[Array]]
    ) -> Callable[[list[Array]], Array]:
        """Return a picklable function from the models' predictions to those of `target`.

        `predict_parts` maps indices of training rows to each fitted model's predictions.
        """
        raise NotImplementedError


def fit_scale(
    target: TrainingTarget, predict_parts: Callable[[Array], list[Array]]
) -> Callable[[list[Array]], Array]:
    """Return the combiner that maps one model's numbers linearly to the margin of `target`."""
    rows = target.subsample_indices(MAX_CALIBRATION_ROWS)
    (values,) = predict_parts(rows)
    y = target.y[rows]
    center, scale = values.mean(), max(values.std(), EPSILON)
    scores = (values - center) / scale
    if target.objective.class_count:
        from sklearn.linear_model import LogisticRegression

        classifier = LogisticRegression().fit(scores[:, None], y)
        slopes, intercepts = classifier.coef_[:, 0], classifier.intercept_
    else:
        slopes = np.array([np.mean(scores * (y - y.mean()))])
        intercepts = target.objective.fit_constant(y - slopes * scores, None)
    return partial(_apply_scale, target.objective, center, slopes / scale, intercepts)


def _apply_scale(
    objective: Objective, center: float, slopes: Array, intercepts: Array, predictions: list[Array]
) -> Array:
    margin = np.outer(predictions[0] - center, slopes) + intercepts
    return objective.from_margin(squeeze_outputs(margin))
