"""The weighted mean of the members."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import override

import numpy as np

from oofkit.ensembles.base import Ensembler, WeightedSum, register_ensembler
from oofkit.ensembles.prediction_matrix import Link, PredictionMatrix
from oofkit.errors import OofkitError
from oofkit.evaluation import CVSplit
from oofkit.metrics import ScoringTarget


@register_ensembler
@dataclass(frozen=True, kw_only=True)
class Blend(Ensembler):
    """A mean on the scale of `space`, with equal weights or one weight per member."""

    name = "blend"
    weights: tuple[float, ...] | None = None
    space: Link = "plain"

    @override
    def fit(self, matrix: PredictionMatrix, target: ScoringTarget) -> WeightedSum:
        weights = np.ones(len(matrix)) if self.weights is None else np.array(self.weights, float)
        if len(weights) != len(matrix) or not 0 < weights.sum() < np.inf:
            raise OofkitError(
                f"weights must be {len(matrix)} numbers, one per member, with a positive sum; "
                f"got {self.weights}."
            )
        is_probability = bool(weights.min() < 0) and matrix.contains_probabilities(target)
        return WeightedSum(weights / weights.sum(), is_probability=is_probability)

    @override
    def fit_splits(
        self, matrix: PredictionMatrix, target: ScoringTarget, splits: Sequence[CVSplit]
    ) -> Iterator[WeightedSum]:
        # `fit` reads no labels.
        return repeat(self.fit(matrix, target), len(splits))
