"""A numeric target that is fitted as classes, so that a model learns its whole distribution."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import override

import numpy as np

from oofkit.arrays import Array, to_class_columns
from oofkit.tasks.labels import TargetPart, TargetTransform, TrainingTarget
from oofkit.tasks.objectives import Quantile, create_class_objective

MAX_BIN_COUNT = 32  # A uniform target then keeps all but a thousandth of its variance.
QUANTILES_PER_BIN = 17  # They describe the labels within a bin, in sixteenths.


@dataclass(frozen=True)
class BinnedTransform(TargetTransform):
    """Fits one class per value or quantile bin, and predicts the mean or the metric's quantile."""

    @override
    def split_target(self, target: TrainingTarget) -> list[TargetPart]:
        bins = _assign_bins(target.y)
        labels = tuple(map(str, range(bins.max() + 1)))
        objective = create_class_objective(len(labels))
        binned = replace(target, y=bins, objective=objective, class_labels=labels)
        return [TargetPart(slice(None), binned)]

    @override
    def fit_combiner(
        self, target: TrainingTarget, predict_parts: Callable[[Array], list[Array]]
    ) -> Callable[[list[Array]], Array]:
        bins = _assign_bins(target.y)
        groups = [target.take(bins == index) for index in range(bins.max() + 1)]
        if isinstance(target.objective, Quantile):
            levels = np.linspace(0, 1, QUANTILES_PER_BIN)
            quantiles = np.array([np.quantile(group.y, levels) for group in groups])
            return partial(_predict_quantile, target.objective.quantile, quantiles)
        means = np.array([np.average(group.y, weights=group.sample_weight) for group in groups])
        return partial(_predict_mean, means)


def _assign_bins(y: Array) -> Array:
    """Return consecutive bin indices. A target with two values has at least two bins."""
    edges = np.unique(y)[:-1]
    if len(edges) >= MAX_BIN_COUNT:
        levels = np.arange(1, MAX_BIN_COUNT) / MAX_BIN_COUNT
        edges = np.unique(np.minimum(np.quantile(y, levels, method="lower"), edges[-1]))
    return edges.searchsorted(y)


def _predict_mean(means: Array, predictions: list[Array]) -> Array:
    return to_class_columns(predictions[0]) @ means


def _predict_quantile(level: float, quantiles: Array, predictions: list[Array]) -> Array:
    """Find the bin in which each row's distribution reaches `level`, and interpolate within it."""
    probabilities = to_class_columns(predictions[0])
    cumulative = probabilities.cumsum(axis=1)
    bins = (cumulative[:, :-1] < level).sum(axis=1)
    cells = np.arange(len(bins)), bins
    fractions = (1 - (cumulative[cells] - level) / probabilities[cells]).clip(0, 1)
    positions = bins * quantiles.shape[1] + fractions * (quantiles.shape[1] - 1)
    return np.interp(positions, np.arange(quantiles.size), quantiles.ravel())
