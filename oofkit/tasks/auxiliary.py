"""A candidate that is fitted on another column of train, or on a subset of the rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, override

import numpy as np

from oofkit.arrays import Array
from oofkit.errors import OofkitError
from oofkit.tasks.labels import TargetPart, TargetTransform, TrainingTarget
from oofkit.tasks.objectives import SquaredError


@dataclass(frozen=True)
class AuxiliaryTransform(TargetTransform):
    """Fits `column`, or else the task's own labels, on the rows that match `subset`."""

    column: str | None
    subset: Mapping[str, Any]

    @override
    def split_target(self, target: TrainingTarget) -> list[TargetPart]:
        is_used = np.ones(len(target.y), bool)
        for name, value in self.subset.items():
            is_used &= target.columns[name] == value
        if self.column:
            y = self._get_numbers(target.columns[self.column])
            target = replace(target, y=y, objective=SquaredError(), class_labels=())
            is_used &= np.isfinite(y)
        labels = target.take(is_used)
        label_count = len(np.unique(labels.y))
        if label_count < (min_count := max(target.objective.class_count, 2)):
            raise OofkitError(
                f"A fold has {is_used.sum():,} training rows with {self.column or 'the target'} "
                f"and subset={dict(self.subset)}. They need {min_count} different labels; got "
                f"{label_count}"
            )
        return [TargetPart(is_used, labels)]

    @override
    def fit_combiner(
        self, target: TrainingTarget, predict_parts: Callable[[Array], list[Array]]
    ) -> Callable[[list[Array]], Array]:
        return super().fit_combiner(target, predict_parts) if self.column else itemgetter(0)

    def _get_numbers(self, values: Array) -> Array:
        try:
            return values.astype(np.float64)
        except ValueError, TypeError:
            raise OofkitError(
                f"auxiliary_target must name a column of numbers; {self.column} holds text"
            ) from None
