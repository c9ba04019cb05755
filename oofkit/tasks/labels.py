"""The labels of one target on some rows, and the interface by which a candidate changes them."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from oofkit.arrays import EPSILON, Array, squeeze_outputs, subsample_rows
from oofkit.tasks.objectives import Objective, SquaredError

INNER_FOLD_COUNT = 10  # A model can then validate on a tenth of its rows.
VALIDATED_INNER_FOLD_COUNT = 2
"""Models choose their rounds on the last inner folds, so added rows stay out of these."""
MAX_CALIBRATION_ROWS = 5000  # Ample for a slope and an intercept.


@dataclass(frozen=True)
class Labels:
    """Labels, and everything else that has one value per labeled row.

    Attributes
    ----------
    y : ndarray of shape (rows,) or (rows, targets)
        Class indices from 0, or values on the metric's training scale. Only a model that declares
        `accepts_multiple_targets` receives several targets, which share one objective.
    sample_weight : ndarray of shape (rows,), optional
        Row weights.
    objective : Objective
        The loss to minimize.
    columns : dict of str to ndarray of shape (rows,)
        Other training columns that the metric or the objective reads.
    """

    y: Array
    sample_weight: Array | None = None
    objective: Objective = field(default_factory=SquaredError)
    _: KW_ONLY
    columns: dict[str, Array] = field(default_factory=dict)

    @property
    def outputs(self) -> Array:
        """`(rows, outputs)`: the value, the positive class's indicator, or every class's."""
        return self.objective.encode_outputs(self.y)

    @property
    def is_empty(self) -> bool:
        """Whether no row has a positive weight."""
        return not (len(self.y) if self.sample_weight is None else self.sample_weight.any())

    def take(self, indices: Array | slice) -> Self:
        """Return the rows selected by indices, a boolean mask or a slice."""
        fields = vars(self).items()
        arrays = {name: value[indices] for name, value in fields if isinstance(value, np.ndarray)}
        columns = {name: values[indices] for name, values in self.columns.items()}
        return replace(self, columns=columns, **arrays)  # type: ignore[arg-type]


@dataclass(frozen=True, kw_only=True)
class TrainingTarget(Labels):
    """The labels that an encoder or a model may use inside one fold.

    Attributes
    ----------
    inner_fold_ids : ndarray of shape (rows,)
        Each row's inner fold, below `INNER_FOLD_COUNT`. A group stays in one inner fold.
    is_time_ordered : bool
        Whether the inner folds are consecutive periods.
    interleaved_fold_ids : ndarray of shape (rows,), optional
        Under time order, the inner folds that `get_validation_mask` selects from.
    base_margin : ndarray of shape (rows,) or (rows, classes), optional
        Another model's logits or values, from which a booster starts.
    class_labels : tuple of str
        The label of each class index, for a single target.
    uses_all_rows : bool
        The final fit must include the inner validation rows: in a refit, and under time order,
        where they include recent ones.
    planned_row_count : int
        The training rows of a typical fold, or 0 outside cross-validation.
    """

    inner_fold_ids: Array
    is_time_ordered: bool = False
    interleaved_fold_ids: Array | None = None
    base_margin: Array | None = None
    class_labels: tuple[str, ...] = ()
    uses_all_rows: bool = False
    planned_row_count: int = 0

    @property
    def structure_row_count(self) -> int:
        """The row count that decides a model's structure, alike in every fold and the refit."""
        return self.planned_row_count or len(self.y)

    def get_validation_mask(self, inner_fold_count: int, rotation: int = 0) -> Array:
        """Select rows on which to choose round counts or penalties.

        Parameters
        ----------
        inner_fold_count : int
            Number of inner folds to select.
        rotation : int, default=0
            Each value selects other inner folds. Consecutive periods always give the latest.

        Returns
        -------
        ndarray of bool of shape (rows,)
            Never all or none of the rows. One row of each class stays unselected.
        """
        fold_ids = self.interleaved_fold_ids
        if fold_ids is None:
            fold_ids = self.inner_fold_ids
            rotation *= not self.is_time_ordered
        rotated_ids = (fold_ids + rotation * inner_fold_count) % INNER_FOLD_COUNT
        mask: Array = rotated_ids >= INNER_FOLD_COUNT - inner_fold_count
        mask[self.objective.find_required_rows(self.y)] = False
        if mask.all() or not mask.any():
            mask = np.arange(len(mask)) == len(mask) - 1
        return mask

    def subsample_indices(self, max_rows: int) -> Array:
        """Return the sorted indices of `max_rows` random rows, and of one row of each class."""
        indices = np.arange(len(self.y))[subsample_rows(len(self.y), max_rows)]
        return np.union1d(indices, self.objective.find_required_rows(self.y))

    def compute_loss(self, predictions: Array) -> float:
        """Return the weighted mean loss of `predictions`. A joint fit's targets count equally."""
        weights = None if self.sample_weight is None else self.sample_weight.repeat(self.y[0].size)
        predictions = predictions.reshape(-1, *self.objective.output_shape)
        return self.objective.compute_loss(self.y.ravel(), predictions, weights)

    def simplify(self) -> Self:
        """Merge rare classes or clip outlying values, for cheap and stable statistics."""
        objective, y = self.objective.simplify(self.y)
        return replace(self, y=y, objective=objective)

    def remove_offset(self) -> tuple[Self, Array | float]:
        """Subtract an offset so large that float32 would lose the variation, and return it."""
        offset = self.objective.compute_offset(self.y)
        return replace(self, y=self.y - offset) if np.any(offset) else self, offset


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

        `predict_parts` maps indices of training rows to each fitted model's predictions. By
        default, one model's numbers are mapped linearly to the margin of `target`.
        """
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
