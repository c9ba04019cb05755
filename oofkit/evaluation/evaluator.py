"""Cross-validated scores of out-of-fold predictions, with standard errors."""

import math
import warnings
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from oofkit.arrays import Array, squeeze_outputs, subsample_rows
from oofkit.errors import OofkitError, format_list
from oofkit.evaluation.cv_plan import CVPlan, CVSplit
from oofkit.evaluation.score import Score
from oofkit.metrics import METRICS, Metric, ScoringTarget
from oofkit.tasks import LabelSetTask, LearningTask, Logistic

SUBSAMPLE_COUNT = 48  # Estimates a standard error to about a tenth of itself.
MAX_SUBSAMPLE_ROWS = 16_000  # Bounds the time. The deviations are scaled to all rows.
MAX_SUBSAMPLE_FRACTION = 0.5  # Half-samples vary as much as bootstrap samples do.
# Up to this row count a subsample has an exact size. Above it, rows are drawn independently.
MAX_PERMUTED_ROWS = 100
MIN_GROUP_COUNT = 4  # Fewer groups have too few distinct halves.
MIN_SUBSAMPLE_GROUPS = 8  # A score of fewer groups is not near normal.

REPEATED_NDIM = 3
MAX_PROBED_ROWS = 2000  # Enough to show how the metric responds to a shift.
MAX_POOLING_BIAS = 0.01
"""How far from chance a constant may score. Real models are biased far less than a constant."""
ROUNDING_ROWS = 3
"""Even stratified folds differ by a row per class, which moves a constant by about this / rows."""


def draw_period_deviations(fold_scores: Array, sampling_deviations: Array) -> Array:
    """Return one deviation per subsample, for the variation between periods beyond sampling.

    Together with `sampling_deviations`, they give the standard error of the mean fold score. They
    are proportional to the folds' residuals, so their differences describe a paired comparison.
    """
    is_defined = np.isfinite(fold_scores)
    if (fold_count := int(is_defined.sum())) <= 1:
        return np.zeros(SUBSAMPLE_COUNT)
    residuals = np.where(is_defined, fold_scores - fold_scores[is_defined].mean(), 0)
    if variance := residuals @ residuals / (fold_count - 1):
        sampling_variance = fold_count * np.nan_to_num(sampling_deviations).var()
        residuals *= math.sqrt(max(1 - sampling_variance / variance, 0))
    # A variance from so few folds is itself uncertain: this is the deviation of Student's t.
    residuals *= math.sqrt((fold_count - 1) / max(fold_count - 3, (fold_count - 1) / 3))
    # Cosines of distinct frequencies are orthogonal, with mean 0 and mean square 1 / 2.
    frequencies = np.arange(len(fold_scores)) % (SUBSAMPLE_COUNT - 1) + 1
    basis = np.cos(
        np.outer(np.arange(SUBSAMPLE_COUNT) + 0.5, frequencies) * np.pi / SUBSAMPLE_COUNT
    )
    return basis @ residuals * math.sqrt(2 / fold_count / (fold_count - 1))


def draw_subsamples(row_count: int, groups: Array | None) -> tuple[list[Array], float]:
    """Return each subsample's row indices, and the factor that scales a deviation to all rows.

    They are the same on every call, so that any two scores are paired.
    """
    fraction = min(MAX_SUBSAMPLE_FRACTION, MAX_SUBSAMPLE_ROWS / row_count)
    # Stored scores must stay comparable, and NumPy freezes only this generator's stream.
    rng = np.random.RandomState(0)
    unique_groups, codes = np.unique([] if groups is None else groups, return_inverse=True)
    if (group_count := len(unique_groups)) >= MIN_GROUP_COUNT:
        size = min(max(round(group_count * fraction), MIN_SUBSAMPLE_GROUPS), group_count // 2)
        fraction = size / group_count
        indices = [
            np.flatnonzero((rng.permutation(group_count) < size)[codes])
            for _ in range(SUBSAMPLE_COUNT)
        ]
    elif row_count > MAX_PERMUTED_ROWS:
        indices = [
            np.flatnonzero(rng.random_sample(row_count) < fraction) for _ in range(SUBSAMPLE_COUNT)
        ]
    else:
        indices = [rng.permutation(row_count)[: row_count // 2] for _ in range(SUBSAMPLE_COUNT)]
    return indices, math.sqrt(fraction / (1 - fraction))


@dataclass(frozen=True, eq=False)
class Evaluator:
    """Scores `(rows, outputs)` out-of-fold (OOF) predictions.

    A target's scored rows are those that `cv_plan` validates and that have its label.

    Attributes
    ----------
    metric : Metric
        With several targets, the score is the mean of their scores, unless
        `label_set_evaluator` scores them jointly.
    targets : tuple of LearningTask
        Layout of the outputs.
    y : ndarray of shape (rows, targets)
        Class indices, or values in the target's units. NaN marks a missing label.
    cv_plan : CVPlan
        Its first repeat defines the fold scores.
    sample_weight : ndarray of shape (rows,), optional
        Row weights.
    columns : dict of str to ndarray of shape (rows,)
        The values of `metric.columns`, and the tasks' own columns.
    """

    metric: Metric
    targets: tuple[LearningTask, ...]
    y: Array
    cv_plan: CVPlan
    sample_weight: Array | None = None
    columns: dict[str, Array] = field(default_factory=dict)

    @property
    def oof_mask(self) -> Array:
        """The `(rows,)` mask of rows that have OOF predictions."""
        return self.cv_plan.oof_mask

    @cached_property
    def scoring_targets(self) -> list[ScoringTarget]:
        """One `ScoringTarget` per target, over its scored rows."""
        return [self._make_scoring_target(*item) for item in enumerate(self._scored_rows)]

    @cached_property
    def label_set_evaluator(self) -> Evaluator | None:
        """The evaluator of a multi-label metric, whose one target holds all binary targets."""
        variant = self.metric.multilabel_variant
        is_binary = all(target.has_positive_class for target in self.targets)
        if variant is None or len(self.targets) == 1 or not is_binary:
            return None
        name = format_list(target.name for target in self.targets)
        task = LabelSetTask(name, self.targets[0].classes, Logistic())
        return replace(self, metric=variant, targets=(task,), y=self.y[:, None])

    @cached_property
    def repeats(self) -> list[Evaluator]:
        """An evaluator for the folds of each repeat."""
        if self.cv_plan.repeat_count == 1:
            return [self]
        plans = (replace(self.cv_plan, fold_ids=ids[None]) for ids in self.cv_plan.fold_ids)
        return [replace(self, cv_plan=plan) for plan in plans]

    @cached_property
    def averages_folds(self) -> list[bool]:
        """Whether each target's score is the mean of its fold scores, rather than pooled.

        One model predicts test, so a score must not reward or punish differences between the fold
        models' levels. Under time folds those follow the target's drift. Under other folds they
        oppose each fold's mean label, which matters only if the folds' means differ.
        """
        return [self._is_biased_by_pooling(index) for index in range(len(self.targets))]

    def get_scored_mask(self, target_index: int) -> Array:
        """Return the `(rows,)` mask of a target's scored rows."""
        return self._scored_masks[target_index]

    def get_scored_plan(self, target_index: int) -> CVPlan:
        """Return the plan over a target's scored rows. Its first time split has no train rows."""
        return self.cv_plan.take(self._scored_rows[target_index])

    def select_oof(self, oof: Array, target_index: int) -> Array:
        """Return a target's predictions for its scored rows, on the training scale."""
        predictions = oof[:, self.targets[target_index].output_columns]
        return self.metric.to_training_scale(predictions[self._scored_rows[target_index]])

    def to_label_units(self, predictions: Array) -> Array:
        """Convert stored `(rows, outputs)` predictions to the units of an exported file."""
        parts = [t.to_label_units(predictions[:, t.output_columns]) for t in self.targets]
        return np.column_stack(parts).astype(predictions.dtype, copy=False)

    def from_label_units(self, predictions: Array) -> Array:
        """Convert a file's `(rows, outputs)` predictions to the stored units."""
        parts = [t.from_label_units(predictions[:, t.output_columns]) for t in self.targets]
        return parts[0].reshape(predictions.shape) if len(parts) == 1 else np.column_stack(parts)

    def validate(self) -> None:
        """Raise `OofkitError` if the labels leave the score undefined for any predictions."""
        if missing_names := [name for name in self.metric.columns if name not in self.columns]:
            raise OofkitError(
                f"{self.metric.name} reads the columns {format_list(missing_names)}, "
                "so it needs a workspace whose training file has them."
            )
        if self.metric.multilabel_variant and len(self.targets) > 1:
            for task in self.targets:
                if not task.has_positive_class:
                    raise OofkitError(
                        f"{self.metric.name} over several target columns is a multi-label metric, "
                        f"so each must be binary; {task.name} has {len(task.classes):,} classes. "
                        "Correct its labels, or choose another metric."
                    )
        for schema, target in zip(self.targets, self.scoring_targets, strict=True):
            needs_distinct_labels = target.metric.is_rank_based or target.metric.rule_fitter
            y_true = target.y_true
            if target.sample_weight is not None:
                y_true = y_true[target.sample_weight > 0]
            if not len(y_true):
                cause = "no validation row has a label and a positive weight"
            elif needs_distinct_labels and y_true.min() == y_true.max():
                label = schema.format_label(y_true[0])
                cause = f"all {len(y_true):,} validation rows have the one class or value {label!r}"
            else:
                continue
            raise OofkitError(
                f"{self.metric.name} is undefined for the target {schema.name!r}: {cause}. "
                "Set `folds` so that the validation rows include different labels."
            )

    def score(self, oof: Array) -> Score:
        """Score OOF predictions, with each fold's decision rule fitted on its training folds.

        Parameters
        ----------
        oof : ndarray of shape (rows, outputs) or (repeats, rows, outputs)
            Probabilities, or values in the target's units. Rows outside `oof_mask` are ignored.
            Each repeat is scored by itself, and the scores are averaged.

        Returns
        -------
        Score
            The score, the fold scores and the subsample deviations.

        Raises
        ------
        OofkitError
            If a target's score is NaN or infinite.
        """
        if self.label_set_evaluator:
            return self.label_set_evaluator.score(oof)
        if oof.ndim == REPEATED_NDIM:
            scores = list(map(Evaluator.score, self.repeats, oof, strict=True))
            return replace(
                scores[0],
                value=float(np.mean([score.value for score in scores])),
                deviations=np.mean([score.deviations for score in scores], axis=0).tolist(),
            )
        values, fold_scores, target_deviations = map(
            np.ma.masked_invalid,
            zip(*(self._score_target(oof, i) for i in range(len(self.targets))), strict=True),
        )
        folds = np.ma.filled(fold_scores.mean(axis=0), np.nan)
        _, scale = self._subsamples
        deviations = target_deviations.sum(axis=0) / len(values)
        deviations = np.ma.filled(deviations * scale, np.nan)
        period_count = 0
        if self.cv_plan.is_time_ordered:
            deviations += draw_period_deviations(folds, deviations)
            period_count = int(np.isfinite(folds).sum())
        return Score(
            metric=self.metric.name,
            greater_is_better=self.metric.greater_is_better,
            value=float(values.mean()),
            perfect=self._perfect_score,
            folds=folds.tolist(),
            deviations=deviations.tolist(),
            period_count=period_count,
        )

    def score_split(self, split: CVSplit, validation_predictions: Array) -> float:
        """Score one split's predictions, with a decision rule fitted on the same rows.

        Parameters
        ----------
        split : CVSplit
            A split of `cv_plan`.
        validation_predictions : ndarray of shape (validation_rows, outputs)
            Predictions on the training scale.

        Returns
        -------
        float
            The mean score of the targets where it is defined, or NaN. Greater is better.
        """
        if self.label_set_evaluator:
            return self.label_set_evaluator.score_split(split, validation_predictions)
        scores = []
        for target_index, schema in enumerate(self.targets):
            is_labeled = self._label_masks[target_index, split.validation_indices]
            if is_labeled.any():
                target = self._make_scoring_target(
                    target_index, split.validation_indices[is_labeled]
                )
                predictions = validation_predictions[is_labeled, schema.output_columns]
                scores.append(target.score_in_sample(predictions))
        scores = [score for score in scores if not np.isnan(score)]
        sign = 1 if self.metric.greater_is_better else -1
        return sign * float(np.mean(scores)) if scores else np.nan

    def _make_scoring_target(self, target_index: int, rows: Array | slice) -> ScoringTarget:
        task = self.targets[target_index]
        y_true = task.cast_labels(np.ascontiguousarray(self.y[rows, target_index]))
        sample_weight = None if self.sample_weight is None else self.sample_weight[rows]
        columns = {name: values[rows] for name, values in self.columns.items()}
        y_true = self.metric.to_training_scale(task.objective.derive_labels(y_true, columns))
        # A joint rule needs each target's calibrated probability, so ensembles fit the log loss.
        metric = METRICS["logloss"] if self.label_set_evaluator else self.metric
        return ScoringTarget(y_true, sample_weight, task.objective, columns=columns, metric=metric)

    def _score_target(self, oof: Array, target_index: int) -> tuple[float, list[float], Array]:
        """Return one target's score, its fold scores and its subsamples' deviations."""
        target = self.scoring_targets[target_index]
        predictions = self.select_oof(oof, target_index)
        if not self.metric.is_rank_based:  # Single precision sorts faster, in the same order.
            predictions = predictions.astype(np.float64)
        decisions = self._cross_fit_decisions(predictions, target_index)
        folds = self._to_scored_indices(self._fold_indices, target_index)
        subsamples = self._to_scored_indices(self._subsamples[0], target_index)
        fold_scores = target.score_subsets(decisions, folds)
        sizes = np.array([*map(len, folds)]) * np.isfinite(fold_scores)
        is_fold_mean = self.averages_folds[target_index] and sizes.any()
        if is_fold_mean and self.cv_plan.is_time_ordered:
            fold_ids = self.cv_plan.fold_ids[0, self.get_scored_mask(target_index)]
            all_ids = np.unique(self.cv_plan.fold_ids[0, self.oof_mask])
            parts = [rows[fold_ids[rows] == fold] for rows in subsamples for fold in all_ids]
            part_scores = np.reshape(target.score_subsets(decisions, parts), (-1, len(folds)))
            # A part that is undefined, such as AUC on one class, deviates from its fold by 0.
            part_scores = np.where(np.isfinite(part_scores), part_scores, fold_scores)
            means = np.average(np.nan_to_num([fold_scores, *part_scores]), axis=1, weights=sizes)
            return means[0], fold_scores, means[1:] - means[0]
        if np.isfinite(value := target.score_subset(decisions, slice(None))):
            # Exchangeable folds vary as the pooled score does, and their halves are too small.
            deviations = np.array(target.score_subsets(decisions, subsamples)) - value
            if is_fold_mean:
                value = np.average(np.nan_to_num(fold_scores), weights=sizes)
            return value, fold_scores, deviations
        self.validate()
        raise OofkitError(
            f"{self.metric.name} is undefined for the target {self.targets[target_index].name!r}: "
            f"it returned {value}. Check that the metric accepts these labels and predictions."
        )

    def _is_biased_by_pooling(self, target_index: int) -> bool:
        plan = self.get_scored_plan(target_index)
        target = self.scoring_targets[target_index]
        outputs = np.nan_to_num(squeeze_outputs(target.outputs).astype(float))
        if plan.is_time_ordered:
            return self.metric.is_variance_ratio or _ignores_level(target, outputs)
        if plan.fold_count == 1 or self.metric.rule_fitter or not _ignores_level(target, outputs):
            return False
        constants = np.empty_like(outputs)
        for split in plan:
            validation_total = outputs[split.validation_indices].sum(axis=0)
            mean = (outputs.sum(axis=0) - validation_total) / len(split.train_indices)
            constants[split.validation_indices] = mean
        tolerance = max(MAX_POOLING_BIAS, ROUNDING_ROWS / len(outputs))
        chance_score = target.score(np.zeros_like(outputs) + outputs.mean(axis=0))
        return abs(target.score(constants) - np.nan_to_num(chance_score)) > tolerance

    def _cross_fit_decisions(self, predictions: Array, target_index: int) -> Array:
        if self.metric.rule_fitter is None:
            return predictions
        target = self.scoring_targets[target_index]
        splits = list(self.get_scored_plan(target_index))
        fold_decisions = []
        for split in splits:
            validation_predictions = predictions[split.validation_indices]
            train_target = target.take(split.train_indices)
            if not train_target.is_empty:
                rule = train_target.fit_decision_rule(predictions[split.train_indices])
            else:
                # The first time fold has no earlier OOF rows.
                labels = self.y[~self.oof_mask, target_index]
                y_true = self.targets[target_index].simulate_labels(
                    validation_predictions, labels[~np.isnan(labels)]
                )
                validation_target = target.take(split.validation_indices)
                simulated_target = replace(validation_target, y=y_true, sample_weight=None)
                rule = simulated_target.fit_decision_rule(validation_predictions)
            fold_decisions.append(rule(validation_predictions))
        concatenated = np.concatenate(fold_decisions)
        decisions = np.empty_like(concatenated)
        decisions[np.concatenate([split.validation_indices for split in splits])] = concatenated
        return decisions

    def _to_scored_indices(self, subsets: list[Array], target_index: int) -> list[Array]:
        """Convert indices of OOF rows to indices of a target's scored rows."""
        is_scored = self.get_scored_mask(target_index)[self.oof_mask]
        if is_scored.all():
            return subsets
        scored_indices = np.cumsum(is_scored) - 1
        return [scored_indices[indices[is_scored[indices]]] for indices in subsets]

    @cached_property
    def _label_masks(self) -> Array:
        """`(targets, rows)`. A row of a label set counts if it has any of its labels."""
        return np.ascontiguousarray(~np.isnan(np.atleast_3d(self.y)).all(axis=2).T)

    @cached_property
    def _scored_masks(self) -> Array:
        return self.oof_mask & self._label_masks

    @cached_property
    def _scored_rows(self) -> list[Array | slice]:
        # A slice selects every row without a copy.
        return [slice(None) if mask.all() else mask for mask in self._scored_masks]

    @cached_property
    def _fold_indices(self) -> list[Array]:
        return [split.validation_indices for split in self.cv_plan.take(self.oof_mask)]

    @cached_property
    def _subsamples(self) -> tuple[list[Array], float]:
        return draw_subsamples(int(self.oof_mask.sum()), self.cv_plan.take(self.oof_mask).groups)

    @cached_property
    def _perfect_score(self) -> float:
        scores = [
            target.score_in_sample(np.nan_to_num(squeeze_outputs(target.outputs).astype(float)))
            for target in self.scoring_targets
        ]
        return float(np.mean(scores))


def _ignores_level(target: ScoringTarget, outputs: Array) -> bool:
    """Return whether two different constants score alike, as under AUC or a correlation."""
    if target.metric.is_rank_based:
        return True
    rows = subsample_rows(len(outputs), MAX_PROBED_ROWS)
    target, outputs = target.take(rows), outputs[rows]
    mean = outputs.mean(axis=0)
    # The mean and the most distant label are on opposite sides of any decision boundary.
    distant = outputs[np.abs(outputs - mean).reshape(len(outputs), -1).sum(axis=1).argmax()]
    with suppress(OofkitError), warnings.catch_warnings(action="ignore"):
        first, second = (
            target.score_in_sample(np.zeros_like(outputs) + constant)
            for constant in (mean, (mean + 9 * distant) / 10)
        )
        return bool(np.isclose(first, second, rtol=1e-9, atol=0, equal_nan=True))
    return False  # A custom metric may refuse constants.
