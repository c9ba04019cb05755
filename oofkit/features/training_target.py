"""One target on the training rows of one fold."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from oofkit.evaluation import INNER_FOLD_COUNT
from oofkit.metrics import BINARY_CLASS_COUNT, Array
from oofkit.sampling import subsample_rows

MAX_ENCODED_CLASSES = 8
MEDIAN_QUANTILE = 0.5
ABSOLUTE_ERROR_CLIP_QUANTILES = (0.05, 0.95)
SQUARED_ERROR_CLIP_QUANTILES = (0.001, 0.999)
OFFSET_QUANTILES = (0.05, 0.95)
MAX_OFFSET_RATIO = 200


@dataclass(frozen=True)
class TrainingTarget:
    """The labels that an encoder or a model may use inside one fold.

    Attributes
    ----------
    y : ndarray of shape (rows,) or (rows, targets)
        Class indices from 0, or values on the metric's training scale. Only a model that declares
        `accepts_multiple_targets` receives several targets, which are all binary or all values.
    sample_weight : ndarray of shape (rows,) or None
        Row weights.
    class_count : int
        Number of classes in `y`, or 0 for values.
    uses_absolute_error : bool
        Whether values are scored by absolute error rather than squared error.
    inner_fold_ids : ndarray of shape (rows,)
        Each row's inner fold, below `INNER_FOLD_COUNT`. A group stays in one inner fold.
    is_time_ordered : bool
        Whether the inner folds are consecutive periods.
    base_margin : ndarray of shape (rows,) or (rows, classes), optional
        Another model's logits or values, from which a booster starts.
    class_labels : tuple of str
        The label of each class index, for a single target.
    quantile : float
        The quantile to predict if `uses_absolute_error`.
    uses_all_rows : bool
        The final fit must include the inner validation rows: in a refit, and under time order,
        where they include recent ones.
    planned_row_count : int
        The training rows of a typical fold, or 0 outside cross-validation.
    interleaved_fold_ids : ndarray of shape (rows,), optional
        Under time order, the inner folds that `get_validation_mask` selects from.
    """

    y: Array
    sample_weight: Array | None
    class_count: int
    uses_absolute_error: bool
    inner_fold_ids: Array
    is_time_ordered: bool = False
    base_margin: Array | None = None
    class_labels: tuple[str, ...] = ()
    quantile: float = MEDIAN_QUANTILE
    uses_all_rows: bool = False
    planned_row_count: int = 0
    interleaved_fold_ids: Array | None = None

    @property
    def structure_row_count(self) -> int:
        """The row count that decides a model's structure, alike in every fold and the refit."""
        return self.planned_row_count or len(self.y)

    @property
    def is_classification(self) -> bool:
        """Whether `y` holds class indices."""
        return self.class_count > 0

    @property
    def is_multiclass(self) -> bool:
        """Whether a prediction has one column per class."""
        return self.class_count > BINARY_CLASS_COUNT

    @property
    def is_asymmetric(self) -> bool:
        """Whether the loss is minimized by a quantile other than the median."""
        return self.uses_absolute_error and self.quantile != MEDIAN_QUANTILE

    @property
    def outputs(self) -> Array:
        """`(rows, outputs)`: the value, the positive class's indicator, or every class's."""
        if self.is_multiclass:
            return (self.y[:, None] == np.arange(self.class_count)).astype(np.float32)
        return self.y.reshape(len(self.y), -1).astype(np.float64)

    def take(self, indices: Array | slice) -> Self:
        """Return the rows selected by indices, a boolean mask or a slice."""
        interleaved_ids = self.interleaved_fold_ids
        return replace(
            self,
            interleaved_fold_ids=None if interleaved_ids is None else interleaved_ids[indices],
            y=self.y[indices],
            sample_weight=None if self.sample_weight is None else self.sample_weight[indices],
            inner_fold_ids=self.inner_fold_ids[indices],
            base_margin=None if self.base_margin is None else self.base_margin[indices],
        )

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
        mask[self.find_first_class_rows()] = False
        if mask.all() or not mask.any():
            mask = np.arange(len(mask)) == len(mask) - 1
        return mask

    def subsample_indices(self, max_rows: int) -> Array:
        """Return the sorted indices of `max_rows` random rows, and of one row of each class."""
        indices = np.arange(len(self.y))[subsample_rows(len(self.y), max_rows)]
        return np.union1d(indices, self.find_first_class_rows())

    def find_first_class_rows(self) -> Array:
        """Return the index of one row of each class, of each target. Values give none."""
        if not self.is_classification:
            return np.empty(0, np.intp)
        if self.y.ndim > 1:
            return np.union1d(self.y.argmin(axis=0), self.y.argmax(axis=0))
        return np.unique(self.y, return_index=True)[1]


def remove_target_offset(target: TrainingTarget) -> tuple[TrainingTarget, Array | float]:
    """Subtract an offset so large that float32 would lose the values' variation, and return it.

    The bulk of the shifted values is positive, as objectives with a log link require.
    """
    if target.is_classification:
        return target, 0.0
    lower, upper = np.quantile(target.y, OFFSET_QUANTILES, axis=0)
    scale = np.where(upper > lower, upper - lower, target.y.std(axis=0))
    offset = np.where(np.abs(lower) > MAX_OFFSET_RATIO * scale, lower - scale, 0)
    return replace(target, y=target.y - offset), offset


def simplify_target(target: TrainingTarget) -> TrainingTarget:
    """Merge rare classes or clip outlying values, for statistics that must be cheap and stable."""
    if not target.is_classification:
        is_absolute = target.uses_absolute_error
        quantiles = ABSOLUTE_ERROR_CLIP_QUANTILES if is_absolute else SQUARED_ERROR_CLIP_QUANTILES
        lower, upper = np.quantile(target.y, quantiles)
        return replace(target, y=np.clip(target.y, lower, upper)) if lower < upper else target
    if target.class_count <= MAX_ENCODED_CLASSES:
        return target
    frequency_ranks = np.argsort(np.argsort(-np.bincount(target.y), kind="stable"))
    y = np.minimum(frequency_ranks, MAX_ENCODED_CLASSES - 1)[target.y]
    return replace(target, y=y, class_count=MAX_ENCODED_CLASSES)
