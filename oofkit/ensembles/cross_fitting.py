"""Fit any ensembler on every target, and predict each fold from its training folds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from oofkit.arrays import Array
from oofkit.ensembles.base import Ensembler, FittedEnsembler, WeightedSum
from oofkit.ensembles.prediction_matrix import (
    LazyPredictions,
    Link,
    Members,
    PredictionMatrix,
    RankTransform,
    stack_predictions,
    validate_link,
)
from oofkit.errors import OofkitError
from oofkit.evaluation import Evaluator
from oofkit.metrics import Metric
from oofkit.progress import ProgressCallback
from oofkit.tasks import LearningTask


@dataclass(frozen=True)
class _FittedTarget:
    schema: LearningTask
    fitted: FittedEnsembler
    link: Link
    rank_transforms: dict[int, RankTransform]

    def predict(self, members: Members, metric: Metric) -> Array:
        def load_member(member_index: int) -> Array:
            predictions = members.load(member_index)[:, self.schema.output_columns]
            return metric.to_training_scale(np.asarray(predictions, np.float64))

        return self.fitted.predict(
            LazyPredictions(load_member, self.link, self.rank_transforms, members.features)
        )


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
    targets = [
        _TargetProblem(ensembler, members, evaluator, target_index).fit()
        for target_index in range(len(evaluator.targets))
    ]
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
        Called before each fold.

    Returns
    -------
    oof : ndarray of shape (rows, outputs)
        Predictions on the training scale. Rows outside `evaluator.oof_mask` are NaN.
    fitted : FittedEnsemble
        The fit on all folds, for new rows.
    """
    target_count = len(evaluator.targets)
    output_count = sum(schema.output_count for schema in evaluator.targets)
    oof = np.full((len(evaluator.y), output_count), np.nan)
    fitted_targets = []

    def report_progress(target_index: int, fraction: float) -> None:
        if on_progress is not None:
            on_progress(ensembler.name, target_index + fraction, target_count)

    for target_index, schema in enumerate(evaluator.targets):
        problem = _TargetProblem(ensembler, members, evaluator, target_index)
        is_scored = evaluator.get_scored_mask(target_index)
        predictions = problem.predict_oof(partial(report_progress, target_index))
        oof[is_scored, schema.output_columns] = predictions
        fitted_targets.append(problem.fit() if fitted is None else fitted.targets[target_index])
        # A row without this target's label is never scored, so any fit may predict it.
        if (is_unlabeled := evaluator.oof_mask & ~is_scored).any():
            predictions = fitted_targets[-1].predict(members.take(is_unlabeled), evaluator.metric)
            oof[is_unlabeled, schema.output_columns] = predictions
        del problem  # Frees this target's matrix before the next is allocated.
    return oof, FittedEnsemble(ensembler, fitted_targets)


class _TargetProblem:
    """One target's prediction matrix and labels, over its scored rows."""

    def __init__(
        self, ensembler: Ensembler, members: Members, evaluator: Evaluator, target_index: int
    ) -> None:
        self.ensembler = ensembler
        self.schema = evaluator.targets[target_index]
        self.target = evaluator.scoring_targets[target_index]
        self.cv_plan = evaluator.get_scored_plan(target_index)
        link = ensembler.get_link(self.target)
        validate_link(link, self.target)
        values, self.rank_transforms = stack_predictions(
            lambda index: evaluator.select_oof(members.load(index), target_index),
            members.count,
            link,
            self.target,
        )
        features = members.features
        if features is not None:
            features = features[evaluator.get_scored_mask(target_index)]
        self.matrix = PredictionMatrix(values, link, features, self.cv_plan)

    def fit(self) -> _FittedTarget:
        fitted = self.ensembler.fit(self.matrix, self.target)
        return _FittedTarget(self.schema, fitted, self.matrix.link, self.rank_transforms)

    def predict_oof(self, report_progress: Callable[[float], None]) -> Array:
        predictions = np.empty(self.matrix.values.shape[1:])
        splits = list(self.cv_plan)
        fits = self.ensembler.fit_splits(self.matrix, self.target, splits)
        for split_index, split in enumerate(splits):
            report_progress(split_index / len(splits))
            indices = split.validation_indices
            predictions[indices] = next(fits).predict(self.matrix)[indices]
        return predictions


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
