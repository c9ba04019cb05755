"""The description of a metric, and a metric bound to one target's labels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type ScoreFunction = Callable[[Array, Array, Array | None], float]
"""Maps `(y_true, decisions, sample_weight)` to a score."""
type DecisionRule = Callable[[Array], Array]
"""Maps predictions to decisions: values, labels, ordinal levels or top-k labels. Picklable."""
type DerivativeFunction = Callable[[Array, Array, Array | None], tuple[Array, Array]]
"""Maps `(y_true, predictions, sample_weight)` to a loss's elementwise gradient and Hessian."""
type PredictionType = Literal["value", "probability", "label", "level", "ranking"]
type Loss = Literal["squared", "absolute", "relative", "squared_relative"]

EPSILON = float(np.finfo(np.float64).eps)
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
    loss : {"squared", "absolute", "relative", "squared_relative"}
        The loss that regression models minimize. A relative one is a weighted one.
    quantile : float
        The quantile that minimizes an absolute loss.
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
    averages_labels : bool
        It averages over classes, or over the columns of a multi-label target. The latter differs
        from the mean of the columns' scores, so several targets are refused.
    needs_calibration : bool
        The training loss has another optimum, so the linear stack is calibrated on `function`.
    regression_variant : str
        The name of the metric that replaces this binary one for a continuous target.
    columns : tuple of str
        Training columns that `function` receives as a fourth argument, by name.
    """

    name: str
    function: ScoreFunction
    greater_is_better: bool
    prediction_type: PredictionType
    aliases: tuple[str, ...] = ()
    is_logarithmic: bool = False
    loss: Loss = "squared"
    quantile: float = 0.5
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
    averages_labels: bool = False
    needs_calibration: bool = False
    regression_variant: str = ""
    columns: tuple[str, ...] = ()

    @property
    def uses_absolute_error(self) -> bool:
        """Whether regression models minimize absolute rather than squared error."""
        return self.loss in ("absolute", "relative")

    @property
    def asymmetry(self) -> float:
        """The slope that, added to the absolute error, gives twice the pinball loss."""
        return 1 - 2 * self.quantile

    @property
    def uses_relative_error(self) -> bool:
        """Whether the training weights depend on the target's magnitude."""
        return self.loss in ("relative", "squared_relative")

    def to_training_scale(self, values: Array) -> Array:
        """Convert `values` from the target's units to the training scale."""
        return np.log1p(np.maximum(values, 0)) if self.is_logarithmic else values

    def from_training_scale(self, values: Array) -> Array:
        """Convert `values` from the training scale to the target's units."""
        return np.expm1(np.maximum(values, 0)) if self.is_logarithmic else values


@dataclass(frozen=True)
class ScoringTarget:
    """A metric bound to one target's labels.

    Attributes
    ----------
    metric : Metric
        The metric that scores this target.
    y_true : ndarray of shape (rows,)
        Class indices, or values on the training scale.
    sample_weight : ndarray of shape (rows,), optional
        Row weights.
    columns : dict of str to ndarray of shape (rows,)
        The values of `metric.columns`.
    """

    metric: Metric
    y_true: Array
    sample_weight: Array | None = None
    columns: dict[str, Array] = field(default_factory=dict)

    @property
    def is_classification(self) -> bool:
        """Whether `y_true` holds class indices."""
        return self.metric.prediction_type not in ("value", "level")

    @property
    def is_empty(self) -> bool:
        """Whether no row has a positive weight."""
        return not (len(self.y_true) if self.sample_weight is None else self.sample_weight.any())

    def take(self, indices: Array | slice) -> Self:
        """Return the target restricted to the rows at `indices`."""
        sample_weight = None if self.sample_weight is None else self.sample_weight[indices]
        columns = {name: values[indices] for name, values in self.columns.items()}
        return type(self)(self.metric, self.y_true[indices], sample_weight, columns)

    def compute_training_weights(self) -> Array:
        """Return row weights with mean 1, under which the training loss matches the metric."""
        weights = np.ones(len(self.y_true)) if self.sample_weight is None else self.sample_weight
        if self.metric.uses_relative_error and self.y_true.any():
            magnitudes = np.abs(self.y_true)
            min_magnitude = MIN_RELATIVE_MAGNITUDE * np.median(magnitudes[magnitudes > 0])
            weights = weights / np.maximum(magnitudes, min_magnitude)
            if self.metric.loss == "squared_relative":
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


def compute_mean(values: Array, weights: Array | None) -> float:
    """Return the weighted mean, accumulated in double precision."""
    if weights is None:
        return float(values.mean(dtype=np.float64))
    return float((values * weights).sum(dtype=np.float64) / weights.sum(dtype=np.float64))


def balance_weights(y_true: Array, sample_weight: Array | None) -> Array:
    """Return row weights that sum to 1 within each class."""
    class_weights = 1 / np.maximum(np.bincount(y_true, sample_weight), EPSILON)
    return class_weights[y_true] * (1 if sample_weight is None else sample_weight)


def apply_weights(gradient: Array, hessian: Array, weights: Array | None) -> tuple[Array, Array]:
    """Multiply each row of both derivatives by its weight."""
    if weights is None:
        return gradient, hessian
    return (gradient.T * weights).T, (hessian.T * weights).T
