"""The kinds of target. Shared code calls these methods, and never tests the kind."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, override

import numpy as np

from oofkit.arrays import Array, from_logits, subsample_rows, to_class_columns
from oofkit.errors import OofkitError, make_unknown_name_error
from oofkit.tasks.binned_target import BinnedTransform
from oofkit.tasks.label_lists import ListStyle
from oofkit.tasks.labels import TargetTransform
from oofkit.tasks.objectives import (
    BINARY_CLASS_COUNT,
    MAX_SIMPLIFIED_CLASSES,
    Logistic,
    Objective,
    SquaredError,
    create_class_objective,
)

type PredictionType = Literal["value", "probability", "label", "level", "ranking"]
"""What a metric scores. A level is a value of an ordinal target."""
type SubmissionFormat = Literal["value", "probability", "label", "classes", "ranking", "list"]
"""What a submission's predicted columns hold."""
_PREDICTION_TYPES: dict[SubmissionFormat | None, PredictionType] = {
    "label": "label",
    "list": "label",
    "ranking": "ranking",
}

MIN_SKEWNESS = 0.7  # From about here, the logarithm is the more symmetric of the two.
# Limits on predictions from elsewhere. Regressors of classes overshoot 0 and 1 a little.
PROBABILITY_TOLERANCE = 0.05
RANK_TOLERANCE = 0.02  # The Kolmogorov-Smirnov distance that 5,000 uniform values stay within.
MAX_RANK_SAMPLE_ROWS = 5000
SCALE_RATIO_RANGE = (0.05, 3)  # Of the deviations of predictions and labels, for any real model.
MIN_RESCALED_CORRELATION = 0.3  # A weak model's predictions vary little, but a better one's do not.
LOG_MEAN_TOLERANCE = 0.5


class ErrorScaling(NamedTuple):
    """A series' scale: the mean `power` of its absolute changes over `lag` steps, or a season."""

    power: int
    lag: int | None = None


class CalibrationPoints(NamedTuple):
    """Each row's predicted and actual value, whose means agree if the model is calibrated."""

    predicted: Array
    actual: Array
    predicted_name: str
    actual_name: str


class ListColumn(NamedTuple):
    """A column of train whose cells list labels, and the style in which they are submitted."""

    name: str
    style: ListStyle


class TargetColumn(Protocol):
    """A file's column of labels, which a task can read as numbers, as classes or as text."""

    name: str
    prediction_type: PredictionType
    objective: Objective
    declared_kind: str | None

    @property
    def allows_label_lists(self) -> bool:
        """Whether this is the only target, and has no declared classes."""

    @property
    def classes(self) -> tuple[str, ...]:
        """The declared classes, or else the distinct labels in ascending order."""

    @property
    def has_label_lists(self) -> bool:
        """Whether each cell lists labels, rather than naming one class."""

    def describe_lists(self) -> tuple[list[str], ListStyle]:
        """Return the distinct labels of the cells' lists, and the submission's style."""

    def encode_membership(self, label: str) -> Array:
        """Return 1 where a row's list has `label`, 0 where it does not, or NaN."""

    def parse_values(self) -> Array:
        """Return the `(rows,)` numbers, with NaN where a label is missing."""

    def parse_durations(self) -> Array:
        """Return `parse_values`, or raise if one is negative."""

    def parse_events(self) -> Array:
        """Return 1 where a row's duration ended in an event, 0 where it is censored, or NaN."""

    def encode_classes(self, classes: Sequence[str]) -> Array:
        """Return each row's index in `classes`, a permutation of the column's, or NaN."""

    def find_positive_index(self) -> int:
        """Return the index of the positive one of two classes, or raise if it is ambiguous."""

    def validate_order(self) -> None:
        """Raise unless the order of the classes is numeric or declared."""


@dataclass(frozen=True)
class LearningTask:
    """One target: its kind, its objective, and its columns in a `(rows, outputs)` prediction array.

    The default methods are those of a target that models predict as a number.

    Attributes
    ----------
    name : str
        Name of the target column.
    classes : tuple of str
        Labels in the order of their indices, or none for values.
    objective : Objective
        The loss that models minimize.
    start : int
        Index of the target's first output.
    kind : str
        The value of the setting `task`.
    prediction_type : str, optional
        The one type of metric that scores this kind. Classes have several.
    portfolio : str
        The list of candidates that a search starts from.
    target_transforms : mapping
        The values of a candidate's `target_transform`.
    allows_variants : bool
        A search may subsample and mutate its candidates.
    reads_new_labels : bool
        The labels that some new rows bring inform the predictions of the others.
    """

    name: str
    classes: tuple[str, ...] = ()
    objective: Objective = field(default_factory=SquaredError)
    start: int = 0
    kind: ClassVar[str]
    prediction_type: ClassVar[PredictionType | None] = None
    portfolio: ClassVar[str] = "tabular"
    target_transforms: ClassVar[Mapping[str, TargetTransform]] = {}
    has_positive_class: ClassVar[bool] = False
    can_forecast: ClassVar[bool] = False
    allows_variants: ClassVar[bool] = True
    reads_new_labels: ClassVar[bool] = False

    @staticmethod
    def create(
        name: str, prediction_type: PredictionType, classes: Sequence[str], objective: Objective
    ) -> LearningTask:
        """Return the task for a metric's `prediction_type`. `objective` is its loss for values."""
        if prediction_type in ("value", "level"):
            task_class = RegressionTask if prediction_type == "value" else OrdinalTask
            return task_class(name, tuple(classes), objective)
        class_task = BinaryTask if len(classes) == BINARY_CLASS_COUNT else MulticlassTask
        return class_task(name, tuple(classes), create_class_objective(len(classes)))

    @staticmethod
    def encode_array(
        values: Array, prediction_type: PredictionType, metric_name: str
    ) -> tuple[tuple[str, ...], Array]:
        """Return the classes of a `(rows,)` array of labels, if any, and the labels to store."""
        if prediction_type not in ("value", "level"):
            classes = np.unique(values)
            return tuple(map(str, classes)), classes.searchsorted(values)
        if values.dtype.kind not in "biuf":
            raise OofkitError(f"{metric_name} scores numbers, but y holds strings.")
        return (), values

    # Labels

    @classmethod
    def accepts(cls, column: TargetColumn) -> bool:
        """Return whether `column` is of this kind. The first of `TASKS` that accepts reads it."""
        return column.prediction_type == cls.prediction_type

    @classmethod
    def from_column(cls, column: TargetColumn) -> list[LearningTask]:
        """Return the tasks of a training column: one, unless a cell has several labels."""
        return [cls.create(column.name, column.prediction_type, column.classes, column.objective)]

    @classmethod
    def infer_prediction_type(cls, submission_format: SubmissionFormat | None) -> PredictionType:
        """Return what the metric scores, given that it led to this kind and this format."""
        return cls.prediction_type or _PREDICTION_TYPES.get(submission_format, "probability")

    def parse_labels(self, column: TargetColumn) -> Array:
        """Return the `(rows,)` labels of train or of the original table, with NaN if missing."""
        return column.encode_classes(self.classes)

    def parse_columns(self, column: TargetColumn) -> dict[str, Array]:
        """Return the `(rows,)` arrays from which the objective derives the labels, by name."""
        return {}

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that describe this task, which are the only ones that it accepts."""
        return {"task": self.kind} | ({"classes": list(self.classes)} if self.classes else {})

    # Outputs

    @property
    def output_names(self) -> list[str]:
        """The names of this target's columns in a prediction set."""
        return [self.name]

    @property
    def output_count(self) -> int:
        """The number of outputs."""
        return math.prod(self.objective.output_shape)

    @property
    def output_columns(self) -> int | slice:
        """The column index that selects one target's predictions from all outputs."""
        return self.start

    def cast_labels(self, y: Array) -> Array:
        """Return stored labels, which are floats and not missing, in the objective's dtype."""
        return y

    def expand_outputs(self, output: Array, classes: Array) -> Array:
        """Return all outputs, from those of a model that saw only `classes`."""
        return output

    def predict_constant(self, label: float, classes: Array, row_count: int) -> Array:
        """Return the outputs for a fold whose training rows all have one label."""
        return np.full(row_count, label)

    # Folds

    def compute_strata(self, y: Array) -> Array | None:
        """Return the strata that folds should balance by default, or None."""
        return y

    def simulate_labels(self, predictions: Array, unscored_labels: Array) -> Array:
        """Return labels on which to fit a decision rule, for a fold that has no earlier ones."""
        # Levels follow the order of the predictions, with the frequencies of the unscored rows.
        if not len(levels := np.sort(unscored_labels)):
            return predictions.round()
        return levels[predictions.argsort().argsort() * len(levels) // len(predictions)]

    def compute_error_scales(
        self, scaling: ErrorScaling, train: Any, y: Array, plan: Any
    ) -> dict[str, Array] | None:
        """Return each row's `scale` and `forecast` index, or None if the task has no series."""
        return None

    # Features and models

    @property
    def key_columns(self) -> list[str]:
        """The columns that an adapted model needs unchanged, whatever the feature steps do."""
        return []

    def adapts(self, model_class: Any) -> bool:
        """Return whether `adapt_model` wraps this class. The result then takes a DataFrame."""
        return False

    def adapt_model(self, model: Any, max_rows: int | None) -> Any:
        """Return the model that fits this task, by fitting `model` on at most `max_rows` rows."""
        return model

    def find_target_transform(self, name: str) -> TargetTransform:
        """Return the entry `name` of `target_transforms`, or raise."""
        if not self.target_transforms:
            raise OofkitError(f"A {self.kind} target has no target_transform; got {name!r}.")
        if name not in self.target_transforms:
            raise make_unknown_name_error("target_transform", name, self.target_transforms)
        return self.target_transforms[name]

    def configure_transformer(self, transformer: Any) -> None:
        """Give a user's transformer what it needs to know about this task."""

    @property
    def fold_key(self) -> str:
        """What else, besides the assignment of rows, the predictions of a backtest depend on."""
        return repr(None)

    def estimate_input_shape(self, row_count: int, column_count: int) -> tuple[int, int]:
        """Return the shape of a model's training matrix, for a table of the given shape."""
        return row_count, column_count

    def encode_indicators(self, y: Array) -> dict[str, Array]:
        """Return a few named columns whose means describe the labels. NaN stays NaN."""
        return {self.name: y}

    def to_numbers(self, y: Array) -> Array:
        """Return one ordered number per label, for tests of an effect on the target."""
        return y

    def compute_neighbor_errors(self, ordered_labels: Array) -> Array:
        """Return how much adjacent labels differ in each `(orders, rows)` order. Chance gives 1."""
        labels = np.sort(ordered_labels[0])
        ranks = labels.searchsorted(ordered_labels) + labels.searchsorted(ordered_labels, "right")
        return np.square(np.diff(ranks)).mean(axis=1) / (2 * ranks[0].var())

    def is_skewed(self, y: Array) -> bool:
        """Return whether models may gain from the logarithm of the labels."""
        return False

    # Predictions from elsewhere

    def to_label_units(self, predictions: Array) -> Array:
        """Convert stored predictions to the units of a file."""
        return predictions

    def from_label_units(self, predictions: Array) -> Array:
        """Convert a file's predictions to the stored units."""
        return predictions

    def check_scale(self, oof: Array, test: Array, y: Array) -> str:
        """Return why predictions are not in this target's units, or an empty string."""
        low, high = np.quantile(y, [0.02, 0.98])
        margin = 0.01 * y.std()
        min_deviation, max_deviation = np.multiply(SCALE_RATIO_RANGE, y.std())
        is_compressed = 0 < oof.std() < min_deviation and (
            np.corrcoef(oof, y)[0, 1] > MIN_RESCALED_CORRELATION
        )
        is_centered = low - margin <= np.median(oof) <= high + margin
        if is_centered and not (is_compressed or oof.std() > max_deviation):
            return ""
        is_log = y.min() >= 0 and abs(oof.mean() - np.log1p(y).mean()) < LOG_MEAN_TOLERANCE
        hint = "; it looks like a logarithm, so save numpy.expm1 of it" if is_log else ""
        return f"it averages {oof.mean():.4g}, and the target {y.mean():.4g}{hint}"

    def from_normal_scores(self, scores: Array, y: Array) -> Array:
        """Map standard normal scores, in their order, to this target's units."""
        return y.mean() + y.std() * scores

    # Submissions and reports

    def describe(self) -> str:
        """Return the kind and the classes, for the run summary."""
        return f"{self.kind}, {len(self.classes):,} classes" if self.classes else self.kind

    @property
    def class_columns(self) -> tuple[str, ...]:
        """The labels that can each have a column of probabilities in a file."""
        return ()

    @property
    def list_column(self) -> ListColumn | None:
        """The column whose cells list this target's name, among those of the other targets."""
        return None

    def list_submission_columns(self, *, has_probabilities: bool) -> list[str]:
        """Return the predicted columns of a single target, for a submission without a sample."""
        return [self.name]

    def list_formats(self, prediction_type: PredictionType) -> list[SubmissionFormat]:
        """Return what one submission column can hold under such a metric, the default first."""
        return ["ranking" if prediction_type == "ranking" else "label"]

    def select_submitted(
        self, cells: SubmissionFormat, scored: PredictionType, outputs: Array, decisions: Array
    ) -> Array:
        """Return what `cells` hold: the `decisions` for a metric of type `scored`, if they fit."""
        return decisions

    def format_label(self, label: float) -> str:
        """Return one stored label as it was spelled."""
        return self.classes[int(label)] if self.classes else f"{label:.7g}"

    def compute_errors(
        self, y: Array, predictions: Array, compute_value_errors: Callable[[], tuple[Array, str]]
    ) -> tuple[Array, str]:
        """Return each row's error, and its name. Values have the error that the metric implies."""
        return compute_value_errors()

    def get_calibration_points(self, y: Array, predictions: Array) -> CalibrationPoints:
        """Return what a calibration plot compares."""
        return CalibrationPoints(predictions, y, "mean prediction", "mean actual value")


@dataclass(frozen=True)
class RegressionTask(LearningTask):
    """A number."""

    kind = "regression"
    prediction_type = "value"
    can_forecast: ClassVar[bool] = True
    target_transforms: ClassVar[Mapping[str, TargetTransform]] = {"binned": BinnedTransform()}

    @classmethod
    @override
    def from_column(cls, column: TargetColumn) -> list[LearningTask]:
        return [cls(column.name, objective=column.objective)]

    @override
    def parse_labels(self, column: TargetColumn) -> Array:
        return column.parse_values()

    @override
    def compute_strata(self, y: Array) -> Array | None:
        return None

    @override
    def is_skewed(self, y: Array) -> bool:
        third_moment = np.nanmean((y - np.nanmean(y)) ** 3)
        return bool(third_moment > MIN_SKEWNESS * np.nanstd(y) ** 3)

    @override
    def list_formats(self, prediction_type: PredictionType) -> list[SubmissionFormat]:
        return ["value"]


@dataclass(frozen=True)
class OrdinalTask(LearningTask):
    """Ordered classes. Models predict a class index as a number, and cut points decide."""

    kind = "ordinal"
    prediction_type = "level"
    target_transforms = RegressionTask.target_transforms

    @classmethod
    @override
    def from_column(cls, column: TargetColumn) -> list[LearningTask]:
        column.validate_order()
        return super().from_column(column)

    @override
    def to_label_units(self, predictions: Array) -> Array:
        return self._convert_units(predictions, 1)

    @override
    def from_label_units(self, predictions: Array) -> Array:
        return self._convert_units(predictions, -1)

    def _convert_units(self, values: Array, direction: int) -> Array:
        try:
            labels = np.array(self.classes, float)
        except ValueError:
            return values
        if (np.diff(labels) <= 0).any():
            return values
        source, destination = (np.arange(len(labels)), labels)[::direction]
        overshoot = values - np.clip(values, source[0], source[-1])
        return np.interp(values, source, destination) + overshoot


@dataclass(frozen=True)
class _ClassTask(LearningTask):
    """A target that models predict as probabilities."""

    @property
    @override
    def class_columns(self) -> tuple[str, ...]:
        return self.classes

    @override
    def compute_neighbor_errors(self, ordered_labels: Array) -> Array:
        counts = np.unique_counts(ordered_labels[0]).counts
        # Even a perfect order changes once between each two classes.
        change_counts = np.count_nonzero(np.diff(ordered_labels), axis=1) - (len(counts) - 1)
        return change_counts / (counts.sum() - counts @ counts / counts.sum())

    @override
    def cast_labels(self, y: Array) -> Array:
        return y.astype(np.intp)

    @override
    def expand_outputs(self, output: Array, classes: Array) -> Array:
        probabilities = np.zeros((len(output), len(self.classes)))
        probabilities[:, classes] = to_class_columns(output)
        return probabilities[:, -self.output_count :]

    @override
    def predict_constant(self, label: float, classes: Array, row_count: int) -> Array:
        return self.expand_outputs(np.ones((row_count, 1)), classes)

    @override
    def simulate_labels(self, predictions: Array, unscored_labels: Array) -> Array:
        uniform = np.random.default_rng(0).random(len(predictions))
        if predictions.ndim == 1:
            return (uniform < predictions).astype(np.intp)
        return (predictions.cumsum(axis=1)[:, :-1] < uniform[:, None]).sum(axis=1)

    @override
    def check_scale(self, oof: Array, test: Array, y: Array) -> str:
        for part, values in {"OOF": oof, "test": test}.items():
            if values.min() < -PROBABILITY_TOLERANCE or values.max() > 1 + PROBABILITY_TOLERANCE:
                return (
                    f"its {part} values run from {values.min():.3g} to {values.max():.3g}, "
                    "and probabilities run from 0 to 1"
                )
            if np.abs(to_class_columns(values).sum(axis=1) - 1).mean() > PROBABILITY_TOLERANCE:
                return f"its {part} probabilities do not add up to 1"
        return ""

    @override
    def from_normal_scores(self, scores: Array, y: Array) -> Array:
        # Normalizing each row would change the order of the rows within a class.
        prior = y.mean() if scores.ndim == 1 else 1 / self.output_count
        return from_logits(scores.ravel() + np.log(prior / (1 - prior))).reshape(scores.shape)

    @override
    def select_submitted(
        self, cells: SubmissionFormat, scored: PredictionType, outputs: Array, decisions: Array
    ) -> Array:
        if cells in ("probability", "classes"):
            return decisions if scored == "probability" else outputs.clip(0, 1)
        return to_class_columns(outputs).argmax(axis=1) if scored == "probability" else decisions

    @override
    def compute_errors(
        self, y: Array, predictions: Array, compute_value_errors: Callable[[], tuple[Array, str]]
    ) -> tuple[Array, str]:
        probabilities = to_class_columns(predictions.clip(0, 1))
        errors = 1 - probabilities[np.arange(len(y)), self.cast_labels(y)]
        return errors, "1 minus the probability of the actual class"


@dataclass(frozen=True)
class BinaryTask(_ClassTask):
    """Two classes. The one output is the probability of the second, the positive class."""

    kind = "binary"
    has_positive_class = True

    @classmethod
    @override
    def accepts(cls, column: TargetColumn) -> bool:
        return len(column.classes) == BINARY_CLASS_COUNT

    @classmethod
    @override
    def from_column(cls, column: TargetColumn) -> list[LearningTask]:
        classes = column.classes if column.find_positive_index() else column.classes[::-1]
        return [cls.create(column.name, column.prediction_type, classes, column.objective)]

    @property
    @override
    def settings(self) -> dict[str, Any]:
        return super().settings | {"positive_class": self.classes[1]}

    @override
    def check_scale(self, oof: Array, test: Array, y: Array) -> str:
        # Normalized ranks are uniform, and average 0.5 at any positive rate.
        quantiles = np.sort(oof[subsample_rows(len(oof), MAX_RANK_SAMPLE_ROWS)])
        distance = np.abs(quantiles - np.linspace(0, 1, len(quantiles))).max()
        holds_ranks = distance < RANK_TOLERANCE < abs(y.mean() - 0.5)
        problem = super().check_scale(oof, test, y)
        return problem or ("it holds ranks, not probabilities" if holds_ranks else "")

    @override
    def describe(self) -> str:
        return f"{self.kind}, positive class {self.classes[-1]!r}"

    @override
    def list_formats(self, prediction_type: PredictionType) -> list[SubmissionFormat]:
        if prediction_type == "ranking":
            return ["ranking"]
        formats: list[SubmissionFormat] = ["probability", "label"]
        return formats if prediction_type == "probability" else formats[::-1]

    @override
    def get_calibration_points(self, y: Array, predictions: Array) -> CalibrationPoints:
        name = f"probability of {self.classes[1]}"
        return CalibrationPoints(predictions.clip(0, 1), y, name, "observed frequency")


@dataclass(frozen=True)
class MulticlassTask(_ClassTask):
    """More than two classes, with one output each."""

    kind = "multiclass"

    @classmethod
    @override
    def accepts(cls, column: TargetColumn) -> bool:
        return len(column.classes) > BINARY_CLASS_COUNT

    @override
    def list_submission_columns(self, *, has_probabilities: bool) -> list[str]:
        return list(self.classes) if has_probabilities else [self.name]

    @property
    @override
    def output_names(self) -> list[str]:
        return [f"{self.name}_{label}" for label in self.classes]

    @property
    @override
    def output_columns(self) -> slice:
        return slice(self.start, self.start + len(self.classes))

    @override
    def encode_indicators(self, y: Array) -> dict[str, Array]:
        return {
            f"{self.name} {label}": np.where(np.isnan(y), np.nan, y == index)
            for index, label in enumerate(self.classes[:MAX_SIMPLIFIED_CLASSES])
        }

    @override
    def to_numbers(self, y: Array) -> Array:
        return y == np.bincount(self.cast_labels(y)).argmax()

    @override
    def get_calibration_points(self, y: Array, predictions: Array) -> CalibrationPoints:
        is_correct = predictions.argmax(axis=1) == y
        name = "probability of the most probable class"
        return CalibrationPoints(predictions.max(axis=1).clip(0, 1), is_correct, name, "accuracy")


@dataclass(frozen=True)
class MultilabelTask(BinaryTask):
    """Whether the label `name` is among those that a cell of the column `source` lists."""

    kind = "multilabel"
    source: ListColumn = field(kw_only=True)

    @classmethod
    @override
    def accepts(cls, column: TargetColumn) -> bool:
        kind = column.declared_kind
        return column.allows_label_lists and (kind == cls.kind if kind else column.has_label_lists)

    @classmethod
    @override
    def from_column(cls, column: TargetColumn) -> list[LearningTask]:
        if column.prediction_type == "ranking":
            raise OofkitError(
                f"{column.name} lists several labels per row, and a top-k metric scores one. "
                'Choose a multi-label metric such as samples_f1, or set task = "multiclass".'
            )
        labels, style = column.describe_lists()
        source = ListColumn(column.name, style)
        return [cls(label, ("0", "1"), Logistic(), source=source) for label in labels]

    @override
    def parse_labels(self, column: TargetColumn) -> Array:
        return column.encode_membership(self.name)

    @property
    @override
    def settings(self) -> dict[str, Any]:
        return {"task": self.kind}

    @property
    @override
    def list_column(self) -> ListColumn:
        return self.source

    @override
    def describe(self) -> str:
        return f"{self.kind}, from the lists in {self.source.name}"


@dataclass(frozen=True)
class LabelSetTask(BinaryTask):
    """All binary targets as one, for a joint metric. Its labels are `(rows, targets)`."""

    @property
    @override
    def output_columns(self) -> slice:
        return slice(None)

    @override
    def cast_labels(self, y: Array) -> Array:
        return y  # One target's label may be missing.

    @override
    def simulate_labels(self, predictions: Array, unscored_labels: Array) -> Array:
        labels = super().simulate_labels(predictions.ravel(), unscored_labels)
        return labels.reshape(predictions.shape).astype(np.float64)


def get_default_format(prediction_type: PredictionType) -> SubmissionFormat:
    """Return what a metric of this type expects in a submission's predicted columns."""
    return "label" if prediction_type == "level" else prediction_type


def arrange_outputs(tasks: Iterable[LearningTask]) -> tuple[LearningTask, ...]:
    """Give `tasks` consecutive output columns."""
    arranged: list[LearningTask] = []
    for task in tasks:
        arranged.append(replace(task, start=sum(other.output_count for other in arranged)))
    return tuple(arranged)
