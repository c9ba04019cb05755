"""Fit any ensembler on every target, and predict each fold from its training folds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from oofkit.arrays import Array
from oofkit.ensembles.base import Ensembler, FittedEnsembler, WeightedSum
from oofkit.ensembles.parallel import map_in_threads
from oofkit.ensembles.prediction_matrix import (
    LazyPredictions,
    Link,
    Members,
    PredictionMatrix,
    compute_large_offset,
)
from oofkit.errors import OofkitError
from oofkit.evaluation import Evaluator
from oofkit.metrics import Metric
from oofkit.progress import ProgressCallback
from oofkit.tasks import LearningTask

# Above this size, memory bandwidth limits the speed, and single precision halves the traffic.
MAX_FLOAT64_ELEMENTS = 2_000_000


@dataclass(frozen=True)
class _FittedTarget:
    schema: LearningTask
    fitted: FittedEnsembler
    link: Link

    def predict(self, members: Members, metric: Metric) -> Array:
        def load_member(member_index: int) -> Array:
            predictions = members.load(member_index)[:, self.schema.output_columns]
            return metric.to_training_scale(np.asarray(predictions, np.float64))

        return self.fitted.predict(LazyPredictions(load_member, self.link, members.features))


@dataclass(frozen=True)
class FittedEnsemble:
    """An ensembler fitted on every target. It is picklable, and holds no labels or metric."""

    ensembler: Ensembler
    targets: list[_FittedTarget]

    @classmethod
    def average(cls, fits: Sequence[FittedEnsemble]) -> FittedEnsemble:
        """Combine the fits of several repeats: weighted sums by their mean, others by the first."""
        targets = []
        for target, *others in zip(*(fit.targets for fit in fits), strict=True):
            sums: list[Any] = [item.fitted for item in (target, *others)]
            if others and isinstance(target.fitted, WeightedSum):
                weights = np.mean([item.weights for item in sums], axis=0)
                bias = np.mean([item.bias for item in sums], axis=0)
                target = replace(target, fitted=replace(target.fitted, weights=weights, bias=bias))
            targets.append(target)
        return cls(fits[0].ensembler, targets)

    @property
    def weights(self) -> Array:
        """The `(members,)` weights, averaged over the targets."""
        return np.mean([target.fitted.weights for target in self.targets], axis=0)

    @property
    def required_indices(self) -> list[int]:
        """The indices of the members that `predict` loads."""
        indices = [target.fitted.required_indices for target in self.targets]
        return np.unique(np.concatenate(indices)).tolist()

    @property
    def climb_path(self) -> list[Array]:
        """The first target's weights after each step of hill climbing, if it was used."""
        return getattr(self.targets[0].fitted, "path", [])

    def predict(self, members: Members, metric: Metric) -> Array:
        """Return `(rows, outputs)` predictions on the training scale of `metric`."""
        return np.column_stack([target.predict(members, metric) for target in self.targets])


def fit_ensemble(ensembler: Ensembler, members: Members, evaluator: Evaluator) -> FittedEnsemble:
    """Fit `ensembler` on each target's scored rows of the members' OOF predictions."""
    targets = []
    for index, target in enumerate(evaluator.scoring_targets):
        matrix = _stack_members(ensembler, members, evaluator, index)
        targets.append(
            _FittedTarget(evaluator.targets[index], ensembler.fit(matrix, target), matrix.link)
        )
        del matrix  # Frees this target's matrix before the next is allocated.
    return FittedEnsemble(ensembler, targets)


def cross_fit_ensemble(
    ensembler: Ensembler,
    members: Members,
    evaluator: Evaluator,
    *,
    fitted: FittedEnsemble | None = None,
    on_progress: ProgressCallback | None = None,
) -> tuple[Array, FittedEnsemble]:
    """Predict each fold with a fit on its training folds, and fit on all folds.

    Parameters
    ----------
    ensembler : Ensembler
        The method and its options.
    members : Members
        The members' OOF predictions for every training row.
    evaluator : Evaluator
        The labels and the folds. Under time folds only earlier folds are training folds.
    fitted : FittedEnsemble, optional
        The fit on all folds, if the caller has it already.
    on_progress : callable, optional
        Called after each fold.

    Returns
    -------
    oof : ndarray of shape (rows, outputs)
        Predictions on the training scale. Rows outside `evaluator.oof_mask` are NaN.
    fitted : FittedEnsemble
        The fit on all folds, for new rows.
    """
    oof = np.full((len(evaluator.y), sum(task.output_count for task in evaluator.targets)), np.nan)
    fitted_targets = list(fitted.targets) if fitted else []
    for index, task in enumerate(evaluator.targets):
        target = evaluator.scoring_targets[index]
        matrix = _stack_members(ensembler, members, evaluator, index)
        is_scored = evaluator.get_scored_mask(index)
        scored_rows = np.flatnonzero(is_scored)
        splits = list(evaluator.get_scored_plan(index))
        for split_index, fit in enumerate(ensembler.fit_splits(matrix, target, splits)):
            rows = splits[split_index].validation_indices
            oof[scored_rows[rows], task.output_columns] = fit.predict(matrix)[rows]
            if on_progress:
                progress = index + (split_index + 1) / (len(splits) + 1)
                on_progress(ensembler.name, progress, len(evaluator.targets))
        if not fitted:
            fitted_targets.append(_FittedTarget(task, ensembler.fit(matrix, target), matrix.link))
        # A row without this target's label is never scored, so any fit may predict it.
        if (is_unlabeled := evaluator.oof_mask & ~is_scored).any():
            predictions = fitted_targets[index].predict(
                members.take(is_unlabeled), evaluator.metric
            )
            oof[is_unlabeled, task.output_columns] = predictions
        del matrix
    return oof, FittedEnsemble(ensembler, fitted_targets)


def _stack_members(
    ensembler: Ensembler, members: Members, evaluator: Evaluator, target_index: int
) -> PredictionMatrix:
    """Return the matrix of one target's scored rows, holding one member per thread at a time."""
    target = evaluator.scoring_targets[target_index]
    link = Link.create(ensembler.get_link(target), target)
    shape = (members.count, len(target.y), *target.objective.output_shape)
    is_large = math.prod(shape) > MAX_FLOAT64_ELEMENTS
    values = np.empty(
        shape, np.float32 if is_large and not compute_large_offset(target.y) else float
    )

    def fill_member(index: int) -> None:
        predictions = evaluator.select_oof(members.load(index), target_index)
        values[index] = link.fit_transform(predictions, index)

    map_in_threads(fill_member, range(members.count), values.size)
    is_scored = evaluator.get_scored_mask(target_index)
    features = None if members.features is None else members.features[is_scored]
    return PredictionMatrix(values, link, features, evaluator.get_scored_plan(target_index))


@dataclass(frozen=True)
class EnsembleTree:
    """An ensembler and its members. `subtrees` has the member ensembles, by member index.

    A member ensemble's predictions for the training folds were fitted on the validation fold's
    labels. It is therefore cross-fitted again within each split, with those labels hidden.
    """

    ensembler: Ensembler
    members: Members
    subtrees: Mapping[int, EnsembleTree] = field(default_factory=dict)

    def cross_fit(
        self, evaluator: Evaluator, on_progress: ProgressCallback | None = None
    ) -> tuple[Array, FittedEnsemble]:
        """Return what `cross_fit_ensemble` does, with no fold's labels in its own predictions."""
        members = self._refit_members(evaluator)
        oof, fitted = cross_fit_ensemble(
            self.ensembler, members, evaluator, on_progress=on_progress
        )
        for split in evaluator.cv_plan.take(slice(None)) if self.subtrees else ():
            indices = split.validation_indices
            y = evaluator.y.copy()
            y[indices] = np.nan
            if np.isnan(y[evaluator.oof_mask]).all(axis=0).any():
                raise OofkitError("There are too few labeled folds for ensembles nested this deep.")
            train_evaluator = replace(evaluator, y=y)
            members = self._refit_members(train_evaluator)
            split_fit = fit_ensemble(self.ensembler, members, train_evaluator)
            oof[indices] = split_fit.predict(members.take(indices), evaluator.metric)
        return oof, fitted

    def _refit_members(self, evaluator: Evaluator) -> Members:
        refitted = {
            index: evaluator.metric.from_training_scale(subtree.cross_fit(evaluator)[0])
            for index, subtree in self.subtrees.items()
        }
        return replace(
            self.members,
            load=lambda index: refitted[index] if index in refitted else self.members.load(index),
        )
