"""The interface by which a candidate is fitted on other labels than its task's own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from oofkit.arrays import Array
from oofkit.tasks.labels import TrainingTarget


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
