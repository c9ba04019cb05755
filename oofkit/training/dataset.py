"""The data that a worker needs to fit any fold: the shared features and the labels."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from oofkit.arrays import Array
from oofkit.competition import Competition
from oofkit.errors import OofkitError
from oofkit.evaluation import CVPlan, CVSplit
from oofkit.features import FeatureMatrix, Features
from oofkit.features.fitted_pipeline import SharedFeaturePipeline, SharedTable
from oofkit.features.serialization import try_serialize_pipeline
from oofkit.features.steps import take_rows
from oofkit.features.vectorizer import VectorizerConfig
from oofkit.metrics import Metric, ScoringTarget
from oofkit.models.fold_pipeline import FoldInput, FoldTarget, InputRows
from oofkit.tasks import LearningTask, TrainingTarget
from oofkit.tasks.labels import INNER_FOLD_COUNT, VALIDATED_INNER_FOLD_COUNT

SHARED_PIPELINE_LABEL = "shared"
BYTES_PER_ELEMENT = 16  # A short string with its offset, or a sparse value with its index.


@dataclass(frozen=True)
class Dataset:
    """The shared features and the labels of a competition.

    Attributes
    ----------
    table : FeatureMatrix, DataFrame or csr_array
        The training rows, the test rows, and then any original rows that are trained on.
    shared_pipeline : bytes or None
        The pickled `SharedFeaturePipeline` that made `table`, if it can be pickled.
    vectorizer_config : VectorizerConfig
        The roles of the columns, for a `table` that is vectorized in each fold.
    y : ndarray of shape (labeled_rows, targets)
        The labels of the training and original rows on the training scale; NaN where missing.
    columns : dict of str to ndarray of shape (labeled_rows,)
        The tasks' own and the auxiliary columns, from which a fold derives its labels.
    row_weight : ndarray of shape (labeled_rows,) or None
        Their weights from the settings. The positive ones have a mean of 1.
    sample_weight : ndarray of shape (labeled_rows, targets) or None
        Their training weights, which also reflect the metric.
    """

    table: SharedTable
    shared_pipeline: bytes | None
    vectorizer_config: VectorizerConfig
    targets: tuple[LearningTask, ...]
    y: Array
    columns: dict[str, Array]
    row_weight: Array | None
    sample_weight: Array | None
    cv_plan: CVPlan
    planned_row_count: int
    train_count: int
    test_count: int
    keys: pd.DataFrame
    root: Path | None

    @property
    def size_bytes(self) -> int:
        """Approximate memory use."""
        if isinstance(self.table, FeatureMatrix):
            return self.table.size_bytes
        return BYTES_PER_ELEMENT * self.table.size

    def select_fold(self, split: CVSplit, *, with_test: bool) -> FoldInput:
        """Return the training rows of `split`, its validation rows, and optionally test."""
        label_indices = np.r_[split.train_indices, self.train_count : len(self.y)]
        if self.row_weight is not None:
            label_indices = label_indices[self.row_weight[label_indices] > 0]
        if not (label_indices < self.train_count).any():
            raise OofkitError(f"Every training row of {split.label} has weight 0")
        is_original = label_indices >= self.train_count
        test_count = self.test_count if with_test else 0
        stored_indices = np.r_[
            label_indices + self.test_count * is_original,
            split.validation_indices,
            self.train_count + np.arange(test_count),
        ]
        inner_fold_ids = self._assign_inner_folds(label_indices[~is_original], is_original.sum())
        targets = tuple(
            self._select_target(index, split, label_indices, inner_fold_ids, len(stored_indices))
            for index in range(len(self.targets))
        )
        if isinstance(self.table, FeatureMatrix):
            table = self.table.take(stored_indices)
        else:
            table = take_rows(self.table, stored_indices)
        y = self._build_label_frame(label_indices).squeeze(axis=1)
        rows = InputRows(table, stored_indices, self.keys.iloc[stored_indices])
        return FoldInput(rows, y, targets, self.vectorizer_config, test_count)

    def _assign_inner_folds(self, train_indices: Array, original_count: int) -> Array:
        """Original rows stay out of the last inner folds, on which models choose their rounds."""
        is_time_ordered = self.cv_plan.is_time_ordered
        fold_count = 1 if is_time_ordered else INNER_FOLD_COUNT - VALIDATED_INNER_FOLD_COUNT
        original_ids = np.random.default_rng(0).integers(0, fold_count, original_count)
        return np.r_[self.cv_plan.make_inner_fold_ids(train_indices), original_ids].astype(np.int8)

    def _select_target(
        self,
        index: int,
        split: CVSplit,
        label_indices: Array,
        inner_fold_ids: Array,
        row_count: int,
    ) -> FoldTarget:
        schema = self.targets[index]
        is_labeled = ~np.isnan(self.y[label_indices, index])
        if not is_labeled.any():
            raise OofkitError(
                f"The target {schema.name!r} has no labeled training row in one of the folds"
            )
        rows: Array | slice = slice(None)
        if not is_labeled.all():
            rows = np.r_[np.flatnonzero(is_labeled), len(label_indices) : row_count]
        is_original = label_indices >= self.train_count
        interleaved_ids = self.cv_plan.make_interleaved_fold_ids(label_indices[~is_original])
        if interleaved_ids is not None:
            interleaved_ids = np.r_[interleaved_ids, inner_fold_ids[is_original]][is_labeled]
        label_indices = label_indices[is_labeled]
        objective, y, classes = schema.objective.restrict(self._derive_labels(index, label_indices))
        labels = TrainingTarget(
            y,
            None if self.sample_weight is None else self.sample_weight[label_indices, index],
            objective,
            columns=self._take_columns(label_indices),
            inner_fold_ids=inner_fold_ids[is_labeled],
            is_time_ordered=self.cv_plan.is_time_ordered,
            class_labels=tuple(schema.classes[class_index] for class_index in classes),
            uses_all_rows=split.is_refit or self.cv_plan.is_time_ordered,
            interleaved_fold_ids=interleaved_ids,
            planned_row_count=self.planned_row_count,
        )
        row_weight = None if self.row_weight is None else self.row_weight[label_indices]
        return FoldTarget(schema, labels, row_weight, rows, classes)

    def _take_columns(self, label_indices: Array) -> dict[str, Array]:
        return {name: values[label_indices] for name, values in self.columns.items()}

    def _derive_labels(self, target_index: int, label_indices: Array) -> Array:
        y = self.y[label_indices, target_index]
        objective = self.targets[target_index].objective
        return objective.derive_labels(y, self._take_columns(label_indices))

    def _build_label_frame(self, label_indices: Array) -> pd.DataFrame:
        columns = {}
        for index, schema in enumerate(self.targets):
            y = self._derive_labels(index, label_indices)
            columns[schema.name] = y if np.isnan(y).any() else schema.cast_labels(y)
        return pd.DataFrame(columns)


def build_dataset(
    competition: Competition, features: Features, root: Path | None = None, *, keeps_frame: bool
) -> Dataset:
    """Run the steps that all folds share.

    Parameters
    ----------
    competition : Competition
        The tables and the labels.
    features : Features
        Only its `dataset_features` are used.
    root : Path, optional
        The workspace. Saved pipelines refer to its files by relative path.
    keeps_frame : bool
        Keep the steps' DataFrame, for fold steps or for a model that selects its own columns.

    Returns
    -------
    Dataset
    """
    evaluator = competition.evaluator
    original_y = evaluator.metric.to_training_scale(competition.original_y)
    config = VectorizerConfig(
        competition.id_feature_name,
        tuple(competition.settings.categorical),
        tuple(competition.settings.text),
        features.options,
    )
    key_columns = evaluator.targets[0].key_columns
    keeps_frame = keeps_frame or bool(key_columns)
    pipeline = SharedFeaturePipeline(features, config, keeps_frame=keeps_frame)
    table = pipeline.fit_transform(competition.table, original_y, evaluator)
    y = evaluator.metric.to_training_scale(evaluator.y)
    if features.original == "rows":
        y = np.concatenate([y, original_y])
    original_count = len(y) - len(evaluator.y)
    row_weight = _compute_row_weight(competition, original_count)
    columns = competition.auxiliary_columns | competition.label_columns
    return Dataset(
        table=table,
        shared_pipeline=try_serialize_pipeline(pipeline, root),
        vectorizer_config=pipeline.config,
        targets=evaluator.targets,
        y=y,
        columns={name: values[: len(y)] for name, values in columns.items()},
        row_weight=row_weight,
        sample_weight=_compute_sample_weight(evaluator.metric, y, row_weight),
        cv_plan=competition.cv_plan,
        planned_row_count=len(competition.cv_plan.median_split.train_indices) + original_count,
        train_count=len(competition.train_ids),
        test_count=len(competition.test_ids),
        root=root,
        keys=competition.table[key_columns],
    )


def build_featureless_dataset(competition: Competition) -> Dataset:
    """Return a dataset with one constant column, for a model that reads only the labels."""
    return build_dataset(competition, Features(_make_constant_column), keeps_frame=False)


def _make_constant_column(table: pd.DataFrame) -> pd.DataFrame:
    return table[[]].assign(constant=0)


def _compute_row_weight(competition: Competition, original_count: int) -> Array | None:
    weights = competition.evaluator.sample_weight
    if weights is None and not original_count:
        return None
    weights = np.ones(len(competition.train_ids)) if weights is None else weights
    original_weight = weights.mean() * competition.settings.original_weight
    weights = np.r_[weights, np.full(original_count, original_weight)]
    return weights / weights[weights > 0].mean()


def _compute_sample_weight(metric: Metric, y: Array, row_weight: Array | None) -> Array | None:
    if row_weight is None and not (metric.relative_power or metric.is_class_balanced):
        return None
    row_weight = np.ones(len(y)) if row_weight is None else row_weight
    sample_weight = np.zeros(y.shape)
    for index, labels in enumerate(y.T):
        is_used = ~np.isnan(labels) & (row_weight > 0)
        target = ScoringTarget(labels[is_used], row_weight[is_used], metric=metric)
        sample_weight[is_used, index] = target.compute_training_weights()
    return sample_weight
