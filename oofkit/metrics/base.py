"""The description of a metric, the registry, and a metric bound to one target's labels."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, override

import numpy as np

from oofkit.arrays import EPSILON, Array, squeeze_outputs
from oofkit.errors import OofkitError, make_unknown_name_error
from oofkit.tasks import ErrorScaling, Labels, LearningTask, Objective, PredictionType, SquaredError

type ScoreFunction = Callable[[Array, Array, Array | None], float]
"""Maps `(y_true, decisions, sample_weight)` to a score."""
type DecisionRule = Callable[[Array], Array]
"""Maps predictions to decisions: values, labels, ordinal levels or top-k labels. Picklable."""
type DerivativeFunction = Callable[[Array, Array, Array | None], tuple[Array, Array]]
"""Maps `(y_true, predictions, sample_weight)` to a loss's elementwise gradient and Hessian."""

# Limits the weight of a target near zero under a relative error, as a fraction of the median.
MIN_RELATIVE_MAGNITUDE = 0.01


@dataclass(frozen=True, kw_only=True)
class Metric:
    """A score function, and how to train, decide and ensemble for it.

    Attributes
    ----------
    name : str
        Registry key and leaderboard label.
    function : callable
        `function(y_true, decisions, sample_weight)`, with both arrays on the training scale.
    greater_is_better : bool
        Direction of the score.
    prediction_type : {"value", "probability", "label", "level", "ranking"}
        What `function` scores. A level is a value of an ordinal target.
    aliases : tuple of str
        Other names, including Kaggle's.
    is_logarithmic : bool
        The training scale is `log(1 + value)`.
    objective : Objective
        The loss that models minimize for values.
    relative_power : int
        Each row's training weight is divided by its label's magnitude to this power.
    is_class_balanced : bool
        Each class has the same total weight in the training loss.
    is_binary_only : bool
        A target with more than two classes is refused.
    rule_fitter : callable, optional
        Fits a decision rule to `(ScoringTarget, predictions)`. By default predictions are scored
        unchanged.
    derivatives, logit_derivatives : callable, optional
        Derivatives of a smooth loss with respect to predictions and to logits. With them, hill
        climbing ranks all steps without scoring each.
    subset_function : callable, optional
        A faster `function` for many subsets of unweighted rows. It maps `(y_true, decisions,
        subsets)` to their scores, or to None for input that it does not support.
    is_quadratic : bool
        `derivatives` describe the loss exactly, so hill climbing reads the rows once.
    is_accuracy : bool
        The score is the fraction of rows whose most probable class is correct.
    is_rank_based : bool
        The score depends only on the order of the predictions.
    is_variance_ratio : bool
        The error is divided by the labels' variance, which grows if periods are pooled.
    multilabel_variant : Metric, optional
        It scores several binary targets jointly, on `(rows, targets)` arrays.
    needs_calibration : bool
        The training loss has another optimum, so the linear stack is calibrated on `function`.
    regression_variant : str
        The name of the metric that replaces this binary one for a continuous target.
    columns : tuple of str
        Columns of train, or of the task, that `function` receives as a fourth argument, by name.
    scaling : ErrorScaling, optional
        Errors are relative to each series' past changes. The task then computes `columns`.
    """

    name: str
    function: ScoreFunction
    greater_is_better: bool
    prediction_type: PredictionType
    aliases: tuple[str, ...] = ()
    is_logarithmic: bool = False
    objective: Objective = field(default_factory=SquaredError)
    relative_power: int = 0
    is_class_balanced: bool = False
    is_binary_only: bool = False
    rule_fitter: Callable[[ScoringTarget, Array], DecisionRule] | None = None
    derivatives: DerivativeFunction | None = None
    logit_derivatives: DerivativeFunction | None = None
    subset_function: Callable[[Array, Array, Sequence[Array]], list[float] | None] | None = None
    is_quadratic: bool = False
    is_accuracy: bool = False
    is_rank_based: bool = False
    is_variance_ratio: bool = False
    multilabel_variant: Metric | None = None
    needs_calibration: bool = False
    regression_variant: str = ""
    columns: tuple[str, ...] = ()
    scaling: ErrorScaling | None = None

    @property
    def ignores_scale(self) -> bool:
        """Whether one increasing function of all predictions leaves the score unchanged."""
        return self.is_rank_based or self.prediction_type == "ranking"

    def create_task(self, name: str, classes: Sequence[str] = ()) -> LearningTask:
        """Return the task of a target that this metric scores."""
        return LearningTask.create(name, self.prediction_type, classes, self.objective)

    def to_training_scale(self, values: Array) -> Array:
        """Convert `values` from the target's units to the training scale."""
        return np.log1p(np.maximum(values, 0)) if self.is_logarithmic else values

    def from_training_scale(self, values: Array) -> Array:
        """Convert `values` from the training scale to the target's units."""
        return np.expm1(np.maximum(values, 0)) if self.is_logarithmic else values


@dataclass(frozen=True, kw_only=True)
class ScoringTarget(Labels):
    """One target's labels, with the `metric` that scores them."""

    metric: Metric

    @property
    def y_true(self) -> Array:
        """The labels, under the name that score functions use."""
        return self.y

    @override
    def take(self, indices: Array | slice) -> Self:
        subset = super().take(indices)
        y = self.objective.derive_labels(subset.y, subset.columns)
        return subset if y is subset.y else replace(subset, y=y)

    def copy_perfect_decisions(self) -> Array:
        """Return the labels in the form of the decisions that `score` takes."""
        is_probability = self.metric.prediction_type == "probability"
        return squeeze_outputs(self.outputs).astype(float) if is_probability else self.y.copy()

    def compute_training_weights(self) -> Array:
        """Return row weights with mean 1, under which the training loss matches the metric."""
        weights = np.ones(len(self.y_true)) if self.sample_weight is None else self.sample_weight
        if self.metric.relative_power and self.y_true.any():
            magnitudes = np.abs(self.y_true)
            min_magnitude = MIN_RELATIVE_MAGNITUDE * np.median(magnitudes[magnitudes > 0])
            weights = weights / np.maximum(magnitudes, min_magnitude)
            if self.metric.relative_power > 1:
                weights = weights * (magnitudes > 0) / np.maximum(magnitudes, min_magnitude)
        if self.metric.is_class_balanced:
            weights = balance_weights(self.y_true.astype(np.intp), weights)
        return weights / weights.mean()

    def fit_decision_rule(self, predictions: Array) -> DecisionRule:
        """Return the rule that converts `predictions` for these rows to the best decisions."""
        rule_fitter = self.metric.rule_fitter
        return np.asarray if rule_fitter is None else rule_fitter(self, predictions)

    def score(self, decisions: Array) -> float:
        """Return the score of `decisions`, in the metric's units and sign, or NaN if undefined."""
        extra_arguments = [self.columns] if self.metric.columns else []
        with np.errstate(divide="ignore", invalid="ignore"):
            return self.metric.function(
                self.y_true, decisions, self.sample_weight, *extra_arguments
            )

    def score_subset(self, decisions: Array, indices: Array | slice) -> float:
        """Return the score of the rows at `indices`, or NaN where it is undefined."""
        subset = self.take(indices)
        return np.nan if subset.is_empty else subset.score(decisions[indices])

    def score_subsets(self, decisions: Array, subsets: Sequence[Array]) -> list[float]:
        """Return `score_subset` for each array of row indices."""
        scores = None
        if self.metric.subset_function and self.sample_weight is None:
            scores = self.metric.subset_function(self.y_true, decisions, subsets)
        return scores or [self.score_subset(decisions, indices) for indices in subsets]

    def score_in_sample(self, predictions: Array) -> float:
        """Return the score of `predictions`, with a decision rule fitted on the same rows."""
        return self.score(self.fit_decision_rule(predictions)(predictions))

    def compute_loss(self, decisions: Array) -> float:
        """Return the score of `decisions`, signed so that lower is better."""
        return -self.score(decisions) if self.metric.greater_is_better else self.score(decisions)


def balance_weights(y_true: Array, sample_weight: Array | None) -> Array:
    """Return row weights that sum to 1 within each class."""
    class_weights = 1 / np.maximum(np.bincount(y_true, sample_weight), EPSILON)
    return class_weights[y_true] * (1 if sample_weight is None else sample_weight)


def apply_weights(gradient: Array, hessian: Array, weights: Array | None) -> tuple[Array, Array]:
    """Multiply each row of both derivatives by its weight."""
    if weights is None:
        return gradient, hessian
    return (gradient.T * weights).T, (hessian.T * weights).T


METRICS: dict[str, Metric] = {}
_FAMILIES: dict[str, tuple[re.Pattern[str], Callable[[str], Metric]]] = {}
"""Each family's pattern, and its factory from the matched parameter, by its example's name."""


def register_metric(metric: Metric) -> Metric:
    """Add `metric` to the registry and return it."""
    if metric.name in METRICS:
        raise OofkitError(f"A metric named {metric.name!r} exists already. Choose another name.")
    METRICS[metric.name] = metric
    return metric


def register_metric_family[T: (float, str)](
    prefix_pattern: str, create_metric: Callable[[T], Metric], example: T
) -> None:
    """Resolve names such as `PREFIX@3` with `create_metric(3)`, and register one `example`."""
    parameter_type: Any = str if isinstance(example, str) else float
    suffix = "@(.+)" if parameter_type is str else r"[ _@]*(\d*\.?\d+)(?:[ _-]?score)?"
    pattern = re.compile(f"(?:{prefix_pattern}){suffix}", re.IGNORECASE)
    example_name = register_metric(create_metric(example)).name
    _FAMILIES[example_name] = (pattern, lambda text: create_metric(parameter_type(text)))


def find_metric(name: str | Metric) -> Metric:
    """Return the metric whose name or alias equals `name`, ignoring case and punctuation."""
    if isinstance(name, Metric):
        return name
    if not isinstance(name, str):
        raise OofkitError(
            f"metric must be a name or the result of custom_metric(); got {type(name).__name__}."
        )
    # Punctuation is significant in a parameter, so only the families match those names.
    for metric in METRICS.values():
        names = map(_normalize_name, (metric.name, *metric.aliases))
        if metric.name == name or ("@" not in metric.name and _normalize_name(name) in names):
            return metric
    for pattern, create_metric in _FAMILIES.values():
        if match := pattern.fullmatch(name.strip()):
            metric = create_metric(match[1])
            return METRICS.setdefault(metric.name, metric)
    raise make_unknown_name_error("metric", name, list_metric_names())


def list_metric_names() -> list[str]:
    """Return the registered names, with one example of each family."""
    return [name for name in METRICS if "@" not in name or name in _FAMILIES]


def _normalize_name(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower().replace("²", "2"))
