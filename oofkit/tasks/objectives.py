"""The losses that models and ensemblers minimize.

A model maps the objectives that it supports in a table, and `Objective.select` refuses the others.
Predictions have shape `(rows,)`, `(rows, classes)` under `Softmax`, or `(rows, targets)` for a
joint fit. A margin is a prediction on the scale on which models add up: a value or a logit.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, override

import numpy as np

from oofkit.arrays import Array, from_logits, log_loss, to_class_columns, to_logits
from oofkit.errors import OofkitError

BINARY_CLASS_COUNT = 2
MAX_SIMPLIFIED_CLASSES = 8  # Each class costs an encoder one column per key.
MARGIN_EPSILON = 1e-6  # Keeps the logit of a certain prediction finite, at about 14.
RANGE_TOLERANCE = 1e-3  # Summed or rounded probabilities can lie this far outside [0, 1].
MIN_PSEUDO_LABEL_PROBABILITY = 0.9  # Less certain labels add more errors than information.
OFFSET_QUANTILES = (0.05, 0.95)  # The bulk of the values, whatever their outliers.
MAX_OFFSET_RATIO = 200  # Beyond this, single precision keeps under five digits of the variation.


@dataclass(frozen=True)
class Objective:
    """A training loss, with its link function and the operations on its labels.

    Attributes
    ----------
    link : {"plain", "logit"}
        The name of the function from predictions to margins.
    bounds : tuple of float
        The range of the predictions.
    is_quadratic : bool
        One Newton step reaches the minimum.
    loss_scale : float
        The multiple of the loss that the derivatives refer to.
    predicts_margin : bool
        A booster's prediction is `from_margin` of its trees' sum, whatever the library's link.
    needs_events : bool
        The labels are times, and another column says which of them are censored.
    """

    link: ClassVar[Literal["plain", "logit"]] = "plain"
    bounds: ClassVar[tuple[float, float]] = (-np.inf, np.inf)
    is_quadratic: ClassVar[bool] = False
    loss_scale: ClassVar[float] = 1.0
    predicts_margin: ClassVar[bool] = False
    needs_events: ClassVar[bool] = False

    @property
    def class_count(self) -> int:
        """The number of classes, or 0 for values."""
        return 0

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of one row's prediction for one target."""
        return ()

    def select[T](self, table: Mapping[Any, T], owner: str) -> T:
        """Return the entry of this objective's nearest class, or refuse it on behalf of `owner`."""
        for objective_class in type(self).__mro__:
            if objective_class in table:
                return table[objective_class]
        raise OofkitError(f"{owner} does not support the objective {self}.")

    def derive_labels(self, y: Array, columns: Mapping[str, Array]) -> Array:
        """Return the labels that these rows have by themselves, where labels are relative."""
        return y

    def encode_outputs(self, y: Array) -> Array:
        """Return the `(rows, outputs)` predictions that equal the labels."""
        return y.reshape(len(y), -1).astype(np.float64)

    def to_margin(self, predictions: Array) -> Array:
        """Apply the link function."""
        return predictions

    def from_margin(self, margin: Array) -> Array:
        """Invert the link function."""
        return margin

    def is_probability_range(self, min_value: float, max_value: float) -> bool:
        """Return whether predictions within this range are probabilities, up to rounding."""
        return False

    def validate_range(self, name: str, min_value: float, max_value: float) -> None:
        """Raise `OofkitError` if the predictions `name` exceed `bounds` by more than rounding."""

    def compute_loss(
        self, y: Array, predictions: Array, weights: Array | None, smoothing: float = 0.0
    ) -> float:
        """Return the weighted mean loss of one target. A kink is rounded over `smoothing`."""
        raise NotImplementedError

    def compute_gradient(self, outputs: Array, predictions: Array, smoothing: float) -> Array:
        """Differentiate each row's loss, times `loss_scale`, by the margin."""
        return predictions - outputs

    def compute_hessian(
        self, y: Array, predictions: Array, weights: Array, smoothing: float
    ) -> Array:
        """Differentiate twice by the margin. Under `Softmax`, the probabilities stand for that."""
        raise NotImplementedError

    def fit_constant(self, y: Array, weights: Array | None) -> Array:
        """Return the `(outputs,)` prediction that minimizes the loss."""
        return np.average(self.encode_outputs(y), axis=0, weights=weights)

    def compute_offset(self, y: Array) -> Array | float:
        """Return a constant to subtract, if single precision would lose the labels' variation."""
        return 0.0

    def find_required_rows(self, y: Array) -> Array:
        """Return the rows without which a subsample could not be fitted."""
        return np.empty(0, np.intp)

    def restrict(self, y: Array) -> tuple[Objective, Array, Array]:
        """Return the objective and the labels for the classes that occur, and those classes."""
        return self, y, np.empty(0, np.intp)

    def simplify(self, y: Array) -> tuple[Objective, Array]:
        """Return an objective and labels whose statistics are cheap and stable."""
        raise NotImplementedError

    def select_pseudo_labels(self, predictions: Array) -> tuple[Array, Array]:
        """Return the mask of the predictions that can serve as labels, and those labels."""
        return np.ones(len(predictions), bool), predictions


@dataclass(frozen=True)
class ValueObjective(Objective):
    """A loss of the difference between values."""

    clip_quantiles: ClassVar[tuple[float, float]]

    @override
    def compute_offset(self, y: Array) -> Array | float:
        lower, upper = np.quantile(y, OFFSET_QUANTILES, axis=0)
        scale = np.where(upper > lower, upper - lower, y.std(axis=0))
        # The bulk of the shifted values is positive, as losses with a log link require.
        return np.where(np.abs(lower) > MAX_OFFSET_RATIO * scale, lower - scale, 0)

    @override
    def simplify(self, y: Array) -> tuple[Objective, Array]:
        lower, upper = np.quantile(y, self.clip_quantiles)
        return self, np.clip(y, lower, upper) if lower < upper else y


@dataclass(frozen=True)
class SquaredError(ValueObjective):
    """Minimized by the mean."""

    is_quadratic = True
    loss_scale = 0.5
    clip_quantiles = (0.001, 0.999)  # Large values matter to a mean, so only the rarest go.

    @override
    def compute_loss(
        self, y: Array, predictions: Array, weights: Array | None, smoothing: float = 0.0
    ) -> float:
        return float(np.average((predictions - y) ** 2, weights=weights))

    @override
    def compute_hessian(
        self, y: Array, predictions: Array, weights: Array, smoothing: float
    ) -> Array:
        return np.ones_like(predictions)


@dataclass(frozen=True)
class Quantile(ValueObjective):
    """Twice the pinball loss, which `quantile` minimizes."""

    quantile: float = 0.5
    clip_quantiles = (0.05, 0.95)  # A quantile ignores how far out the tails lie.

    @property
    def asymmetry(self) -> float:
        """The slope that this loss adds to the absolute error."""
        return 1 - 2 * self.quantile

    @override
    def compute_loss(
        self, y: Array, predictions: Array, weights: Array | None, smoothing: float = 0.0
    ) -> float:
        errors = predictions - y
        magnitudes = np.hypot(errors, smoothing) if smoothing else np.abs(errors)
        return float(np.average(magnitudes + self.asymmetry * errors, weights=weights))

    @override
    def compute_gradient(self, outputs: Array, predictions: Array, smoothing: float) -> Array:
        residuals = predictions - outputs
        return residuals / np.hypot(residuals, smoothing) + self.asymmetry

    @override
    def compute_hessian(
        self, y: Array, predictions: Array, weights: Array, smoothing: float
    ) -> Array:
        errors = np.hypot(predictions - y, smoothing)
        # The exact Hessian is concentrated on the few rows without error, so its mean is used.
        return np.full_like(errors, np.average((smoothing / errors) ** 2 / errors, weights=weights))

    @override
    def fit_constant(self, y: Array, weights: Array | None) -> Array:
        method: Any = "linear" if weights is None else "inverted_cdf"
        outputs = self.encode_outputs(y)
        return np.asarray(np.quantile(outputs, self.quantile, 0, weights=weights, method=method))


@dataclass(frozen=True)
class AbsoluteError(Quantile):
    """Minimized by the median."""


@dataclass(frozen=True)
class ClassObjective(Objective):
    """The log loss of class indices from 0."""

    link = "logit"
    bounds = (0.0, 1.0)
    predicts_margin = True

    @override
    def to_margin(self, predictions: Array) -> Array:
        return to_logits(predictions, MARGIN_EPSILON)

    @override
    def compute_loss(
        self, y: Array, predictions: Array, weights: Array | None, smoothing: float = 0.0
    ) -> float:
        return log_loss(y, predictions, weights)

    @override
    def is_probability_range(self, min_value: float, max_value: float) -> bool:
        return bool(min_value >= -RANGE_TOLERANCE and max_value <= 1 + RANGE_TOLERANCE)

    @override
    def validate_range(self, name: str, min_value: float, max_value: float) -> None:
        if not self.is_probability_range(min_value, max_value):
            raise OofkitError(
                f"{name} ranges from {min_value:.3g} to {max_value:.3g}; expected probabilities."
            )

    @override
    def find_required_rows(self, y: Array) -> Array:
        if y.ndim > 1:
            return np.union1d(y.argmin(axis=0), y.argmax(axis=0))
        return np.unique(y, return_index=True)[1]

    @override
    def restrict(self, y: Array) -> tuple[Objective, Array, Array]:
        classes, indices = np.unique(y.astype(np.intp), return_inverse=True)
        return create_class_objective(len(classes)), indices, classes

    @override
    def simplify(self, y: Array) -> tuple[Objective, Array]:
        if self.class_count <= MAX_SIMPLIFIED_CLASSES:
            return self, y
        frequency_ranks = np.argsort(np.argsort(-np.bincount(y), kind="stable"))
        merged_classes = np.minimum(frequency_ranks, MAX_SIMPLIFIED_CLASSES - 1)
        return Softmax(MAX_SIMPLIFIED_CLASSES), merged_classes[y]

    @override
    def select_pseudo_labels(self, predictions: Array) -> tuple[Array, Array]:
        probabilities = to_class_columns(predictions)
        is_confident = probabilities.max(axis=1) >= MIN_PSEUDO_LABEL_PROBABILITY
        return is_confident, probabilities[is_confident].argmax(axis=1)


@dataclass(frozen=True)
class Logistic(ClassObjective):
    """Two classes. The prediction is the probability of the second."""

    @property
    @override
    def class_count(self) -> int:
        return BINARY_CLASS_COUNT

    @override
    def from_margin(self, margin: Array) -> Array:
        return from_logits(margin.ravel()).reshape(margin.shape)

    @override
    def compute_hessian(
        self, y: Array, predictions: Array, weights: Array, smoothing: float
    ) -> Array:
        return predictions * (1 - predictions)


@dataclass(frozen=True)
class Softmax(ClassObjective):
    """More than two classes, with one probability each."""

    output_count: int

    @property
    @override
    def class_count(self) -> int:
        return self.output_count

    @property
    @override
    def output_shape(self) -> tuple[int, ...]:
        return (self.output_count,)

    @override
    def encode_outputs(self, y: Array) -> Array:
        return (y[:, None] == np.arange(self.output_count)).astype(np.float32)

    @override
    def from_margin(self, margin: Array) -> Array:
        return from_logits(margin)

    @override
    def compute_hessian(
        self, y: Array, predictions: Array, weights: Array, smoothing: float
    ) -> Array:
        return predictions


def create_class_objective(class_count: int) -> ClassObjective:
    """Return the log loss of `class_count` classes."""
    return Softmax(class_count) if class_count > BINARY_CLASS_COUNT else Logistic()
