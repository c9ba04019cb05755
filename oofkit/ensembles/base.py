"""The ensembler interface, its registry, and the weighted sum with given or fitted weights."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import ClassVar, Protocol, override

import numpy as np

from oofkit.arrays import Array, subsample_rows
from oofkit.ensembles.prediction_matrix import LinkedPredictions, LinkName, PredictionMatrix
from oofkit.errors import OofkitError
from oofkit.evaluation import CVSplit
from oofkit.metrics import ScoringTarget
from oofkit.tasks import BINARY_CLASS_COUNT

MAX_CONSENSUS_ROWS = 2000  # Enough to rank the members' distances.


class FittedEnsembler(Protocol):
    """One target's fitted ensemble. It is picklable, and predicts each row independently."""

    @property
    def weights(self) -> Array:
        """Each member's weight, or for trees its fraction of the total gain."""

    @property
    def required_indices(self) -> Array:
        """The indices of the members that `predict` reads."""

    def predict(self, members: LinkedPredictions) -> Array:
        """Return `(rows,)` or `(rows, classes)` predictions on the training scale."""


@dataclass(frozen=True)
class WeightedSum:
    """A fitted linear combination on the link scale.

    With `is_probability`, predictions stay within [0, 1] even if some weights are negative.
    `min_value` is a lower bound on the link scale. `smoothing` is the weight of the uniform
    distribution that is mixed into probabilities. With sorted `levels`, the nearest is predicted.
    """

    weights: Array
    bias: Array | float = 0.0
    is_probability: bool = False
    min_value: float = -np.inf
    smoothing: float = 0.0
    levels: Array | None = None

    @property
    def required_indices(self) -> Array:
        """The indices of nonzero weights, or the first index if there is none."""
        return np.flatnonzero(self.weights) if self.weights.any() else np.zeros(1, np.intp)

    def compute_margin(self, members: LinkedPredictions) -> Array:
        """Return the predictions on the link scale."""
        total = members.compute_weighted_sum(self.weights).astype(np.float64, copy=False)
        margin = total + self.bias
        return np.maximum(margin, self.min_value, out=margin)

    def predict(self, members: LinkedPredictions) -> Array:
        """Return the predictions on the training scale."""
        needs_clipping = self.is_probability and bool((self.weights < 0).any())
        margin = self.compute_margin(members)
        predictions = members.link.invert(margin, needs_clipping=needs_clipping)
        if self.levels is not None:
            return snap_to_levels(predictions, self.levels)
        if not self.smoothing:
            return predictions
        class_count = BINARY_CLASS_COUNT if margin.ndim == 1 else margin.shape[1]
        return (1 - self.smoothing) * predictions + self.smoothing / class_count


def snap_to_levels(values: Array, levels: Array) -> Array:
    """Return the element of the sorted `levels` that is nearest to each of `values`."""
    return levels[((levels[1:] + levels[:-1]) / 2).searchsorted(values)]


class Ensembler:
    """A frozen dataclass of options, whose `fit` learns to combine one target's members.

    `version` is part of the cache key. Increment it when equal members give other predictions.
    """

    name: ClassVar[str]
    version: ClassVar[int] = 1

    def get_link(self, target: ScoringTarget) -> LinkName:
        """Return the name of the link function that `fit` expects."""
        return getattr(self, "space", "plain")

    def fit(self, matrix: PredictionMatrix, target: ScoringTarget) -> FittedEnsembler:
        """Fit on the members' OOF predictions in `matrix`, and the labels in `target`."""
        raise NotImplementedError

    def fit_splits(
        self, matrix: PredictionMatrix, target: ScoringTarget, splits: Sequence[CVSplit]
    ) -> Iterator[FittedEnsembler]:
        """Yield a fit on the training rows of each split, which is valid until the next one."""
        # The splits share one buffer, because mapping new pages costs more than filling them.
        buffer = np.empty_like(matrix.values)
        for split in splits:
            train_target = target.take(split.train_indices)
            if not train_target.is_empty:
                yield self.fit(matrix.take(split.train_indices, buffer), train_target)
            else:
                indices = split.validation_indices
                indices = indices[subsample_rows(len(indices), MAX_CONSENSUS_ROWS)]
                yield self.fit_without_labels(matrix.take(indices), train_target)

    def fit_without_labels(
        self, matrix: PredictionMatrix, target: ScoringTarget
    ) -> FittedEnsembler:
        """Fit on the predictions for the first time fold, which has no earlier OOF rows."""
        return fit_consensus(matrix)


def fit_consensus(matrix: PredictionMatrix) -> WeightedSum:
    """Average the half of the non-constant members that is closest to the median prediction."""
    is_eligible = np.ptp(matrix.values, axis=1).reshape(len(matrix), -1).any(axis=1)
    is_eligible |= not is_eligible.any()
    values = matrix.flat_values[is_eligible].astype(np.float64)
    distances = np.abs(values - np.median(values, axis=0)).mean(axis=1)
    cutoff = np.quantile(distances, 0.5, method="higher")
    weights = np.zeros(len(matrix))
    weights[is_eligible] = distances <= cutoff
    return WeightedSum(weights / weights.sum())


ENSEMBLERS: dict[str, type[Ensembler]] = {}


def register_ensembler[E: type[Ensembler]](ensembler_class: E) -> E:
    """Add `ensembler_class` to the registry under its `name`."""
    ENSEMBLERS[ensembler_class.name] = ensembler_class
    return ensembler_class


@register_ensembler
@dataclass(frozen=True, kw_only=True)
class Blend(Ensembler):
    """A mean on the scale of `space`, with equal weights or one weight per member."""

    name = "blend"
    weights: tuple[float, ...] | None = None
    space: LinkName = "plain"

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
