"""The training and validation rows of every cross-validation split."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, Self

import numpy as np

from oofkit.arrays import Array
from oofkit.tasks.labels import INNER_FOLD_COUNT

INTERLEAVED_PERIOD_COUNT = 5 * INNER_FOLD_COUNT  # Five periods per fold span the whole history.
NESTED_FOLD_COUNT = 5  # As many as the default folds, so that both kinds of fit are alike.


@dataclass(frozen=True, eq=False)
class CVSplit:
    """The row indices of one fold in one repeat. A refit has fold -1 and no validation rows."""

    repeat: int
    fold: int
    train_indices: Array
    validation_indices: Array

    @property
    def is_refit(self) -> bool:
        """Whether the split trains on every row and validates on none."""
        return not len(self.validation_indices)

    @property
    def label(self) -> str:
        """A name that is unique within the plan and valid in a file name."""
        if self.is_refit:
            return "refit"
        return f"repeat-{self.repeat}-fold-{self.fold}" if self.repeat else f"fold-{self.fold}"


@dataclass(frozen=True, eq=False)
class CVPlan:
    """A fold assignment. Iteration yields a `CVSplit` for each fold of each repeat.

    Attributes
    ----------
    fold_ids : ndarray of shape (repeats, rows)
        Each row's fold, or -1 for a row that is never validated.
    groups : ndarray of shape (rows,), optional
        Codes of dependent rows, which share inner folds and are resampled together.
    times : ndarray of shape (rows,), optional
        Time ranks. With them, a split trains only on rows before its first validation time.
    gap : int, default=0
        Number of time ranks that are omitted before each split's first validation time.
    is_backtest : bool, default=False
        Each fold is the forecast from one origin, and test is the forecast from one more.
    """

    fold_ids: Array
    groups: Array | None = None
    times: Array | None = None
    gap: int = 0
    is_backtest: bool = False

    @cached_property
    def fold_count(self) -> int:
        """The number of folds in one repeat."""
        return len(self._folds)

    @property
    def repeat_count(self) -> int:
        """The number of repeats."""
        return len(self.fold_ids)

    @cached_property
    def oof_mask(self) -> Array:
        """The `(rows,)` mask of rows that are validated."""
        return self.fold_ids[0] >= 0

    @property
    def is_time_ordered(self) -> bool:
        """Whether splits train only on earlier rows."""
        return self.times is not None

    @property
    def refit_split(self) -> CVSplit:
        """The split that trains on every row."""
        return CVSplit(0, -1, np.arange(self.fold_ids.shape[1]), np.empty(0, np.intp))

    @property
    def median_split(self) -> CVSplit:
        """The middle split. Under time folds, at least half have as much history as this one."""
        return next(islice(self, self.fold_count // 2, None))

    def __len__(self) -> int:
        return self.repeat_count * self.fold_count

    def __iter__(self) -> Iterator[CVSplit]:
        for repeat, fold_ids in enumerate(self.fold_ids):
            for fold in self._folds:
                is_validation = fold_ids == fold
                is_train = ~is_validation
                if self.times is not None:
                    is_train = self.times < self.times[is_validation].min() - self.gap
                yield CVSplit(repeat, fold, np.flatnonzero(is_train), np.flatnonzero(is_validation))

    def list_nested_splits(self, split: CVSplit) -> list[CVSplit]:
        """Return the fits that predict the training rows of `split` without its validation labels.

        The OOF predictions serve for the other training rows: in a refit, which validates none, and
        under time order, where they come from earlier rows. Equal splits have equal labels, since
        one fit without two folds serves both. The others cross-fit the rows that have no fold.
        """
        fold_ids = self.fold_ids[split.repeat]
        rows = np.flatnonzero(~self.oof_mask)
        splits = []
        if len(rows):
            known_rows = np.intersect1d(rows, next(iter(self)).train_indices)
            block_ids = np.zeros(len(fold_ids), np.int8)  # The rows of a gap are only predicted.
            block_ids[known_rows] = self.make_inner_fold_ids(known_rows) % NESTED_FOLD_COUNT
            for block in np.unique(block_ids[rows]).tolist():
                train_rows = known_rows[block_ids[known_rows] != block]
                splits.append(CVSplit(0, -2 - block, train_rows, rows[block_ids[rows] == block]))
        for fold in () if split.is_refit or self.is_time_ordered else self._folds:
            if fold != split.fold:
                low, high = sorted((fold, split.fold))
                is_held_out = np.isin(fold_ids, (low, high))
                indices = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
                splits.append(CVSplit(split.repeat, (self._folds[-1] + 1) * high + low, *indices))
        return splits

    def take(self, indices: Array | slice) -> Self:
        """Return the first repeat's plan for the rows at `indices`, renumbered from 0."""
        return replace(
            self,
            fold_ids=self.fold_ids[:1, indices],
            groups=None if self.groups is None else self.groups[indices],
            times=None if self.times is None else self.times[indices],
        )

    def make_inner_fold_ids(self, train_indices: Array) -> Array:
        """Assign a split's training rows to inner folds, without reading labels.

        Parameters
        ----------
        train_indices : ndarray of shape (train_rows,)
            Indices of the training rows.

        Returns
        -------
        ndarray of shape (train_rows,)
            Ids below `INNER_FOLD_COUNT`. They increase with time in a time-ordered plan, and are
            constant within a group. The last id always occurs.
        """
        keys = self.times if self.is_time_ordered else self.groups
        if keys is None:
            units = np.arange(len(train_indices))
        else:
            units = np.unique_inverse(keys[train_indices]).inverse_indices
        unit_count = units.max() + 1
        if not self.is_time_ordered:
            units = np.random.default_rng(0).permutation(unit_count)[units]
        reversed_ids = (unit_count - 1 - units) * INNER_FOLD_COUNT // unit_count
        return (INNER_FOLD_COUNT - 1 - reversed_ids).astype(np.int8)

    def make_interleaved_fold_ids(self, train_indices: Array) -> Array | None:
        """Return inner folds that each hold short periods from all times, or None without times.

        Models choose their rounds on these. On the latest period alone, a change of level would
        stop them long before they had learned it. The last fold does not hold the last period.
        """
        if self.times is None:
            return None
        ranks = np.unique_inverse(self.times[train_indices]).inverse_indices
        periods = (ranks.max() - ranks) * INTERLEAVED_PERIOD_COUNT // (ranks.max() + 1)
        periods = np.unique_inverse(periods).inverse_indices
        return ((periods + INNER_FOLD_COUNT // 2 + 1) % INNER_FOLD_COUNT).astype(np.int8)

    @cached_property
    def _folds(self) -> list[int]:
        return np.flatnonzero(np.bincount(self.fold_ids[0, self.oof_mask])).tolist()


def assign_folds(
    kind: str, count: int, *, shuffle: bool, seed: int, labels: Array, codes: Array | None
) -> Array:
    """Assign each row to a fold.

    Parameters
    ----------
    kind : {"stratified", "plain", "group", "time"}
        The strategy.
    count : int
        The number of folds.
    shuffle : bool
        Shuffle the rows or groups. Time folds are never shuffled.
    seed : int
        The seed of the shuffle.
    labels : ndarray of shape (rows,)
        The strata of stratified folds.
    codes : ndarray of shape (rows,) or None
        Group codes, or time ranks for time folds.

    Returns
    -------
    ndarray of shape (rows,)
        Fold indices as int8, with -1 for rows that are never validated.
    """
    if kind == "time" and codes is not None:
        return _assign_time_folds(count, codes)
    fold_ids = np.empty(len(labels), np.int8)
    if codes is not None:
        from sklearn.model_selection import GroupKFold

        splitter = GroupKFold(count, shuffle=shuffle, random_state=seed if shuffle else None)
        for fold, (_, indices) in enumerate(splitter.split(labels, groups=codes)):
            fold_ids[indices] = fold
        return fold_ids
    # These equal scikit-learn's KFold and StratifiedKFold, whose import would delay a first model
    # by up to two seconds.
    permute: Any = np.random.RandomState(seed).permutation if shuffle else np.asarray
    dealt_ids = np.arange(len(labels)) % count
    _, first_indices, classes, sizes = np.unique_all(labels)
    if kind != "stratified" or sizes.max() < count:
        fold_ids[permute(np.arange(len(labels)))] = np.sort(dealt_ids)
        return fold_ids
    order = np.argsort(first_indices[classes], kind="stable")
    blocks = np.split(dealt_ids, np.cumsum(sizes[np.argsort(first_indices)])[:-1])
    fold_ids[order] = np.concatenate([permute(np.sort(block)) for block in blocks])
    return fold_ids


def _assign_time_folds(count: int, times: Array) -> Array:
    # The earlier half is never validated, so that every fold has enough training rows.
    step_count = times.max() + 1
    first_time = min(max(int(np.median(times)), 1), step_count - count)
    fold_ids = (times - first_time) * count // (step_count - first_time)
    return np.where(times < first_time, -1, fold_ids).astype(np.int8)
