"""A recipe's post-processing steps, fitted and cross-validated as part of an ensemble."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, Self, override

import numpy as np

from oofkit.arrays import Array, from_logits, normalize_rows
from oofkit.ensembles.base import Ensembler, WeightedSum, fit_consensus, snap_to_levels
from oofkit.ensembles.linear_stacking import LOG_SCALE_STEP, LinearStack, minimize_loss
from oofkit.ensembles.prediction_matrix import LinkedPredictions, LinkName, PredictionMatrix
from oofkit.errors import OofkitError, make_unknown_name_error
from oofkit.metrics import ScoringTarget
from oofkit.tasks import ClassObjective, LearningTask, ValueObjective

CLIP_EPSILONS = (0, 1e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1)  # From none to a tenth, on a log scale.
MAX_PROBABILITY = 1 - 1e-12  # Keeps logits finite.


def _clip_values(values: Array, bounds: Sequence[float | None]) -> Array:
    return np.clip(values, bounds[0], bounds[1])


def _round_values(values: Array, grid: float | Array) -> Array:
    """Round to a multiple of a number, or to the nearest element of a sorted array."""
    if not isinstance(grid, np.ndarray):
        return np.round(values / grid) * grid
    return snap_to_levels(values, grid)


def _transform_logits(values: Array, argument: float, operation: Callable[..., Array]) -> Array:
    values = values.clip(1 - MAX_PROBABILITY, MAX_PROBABILITY)
    logits = np.log(values if values.ndim > 1 else values / (1 - values))
    return from_logits(operation(logits, argument))


_VALUE_OPERATIONS: dict[str, Callable[[Array, Any], Array]] = {
    "clip": _clip_values,
    "shift": np.add,
    "scale": np.multiply,
    "round": _round_values,
}
_PROBABILITY_OPERATIONS = _VALUE_OPERATIONS | {
    name: partial(_transform_logits, operation=_VALUE_OPERATIONS[name])
    for name in ("shift", "scale")
}


@dataclass(frozen=True)
class FittedPostProcessing:
    """A stack, followed by operations on its predictions in the target's units."""

    stack: WeightedSum
    is_logarithmic: bool
    steps: list[tuple[Callable[[Array, Any], Array], Any]]

    @property
    def weights(self) -> Array:
        """The stack's weights."""
        return self.stack.weights

    @property
    def required_indices(self) -> Array:
        """The indices of the members that the stack reads."""
        return self.stack.required_indices

    def predict(self, members: LinkedPredictions) -> Array:
        """Return the predictions on the training scale."""
        values = self.stack.predict(members)
        values = np.expm1(values) if self.is_logarithmic else values
        for operation, argument in self.steps:
            values = _normalize_classes(operation(values, argument))
        return np.log1p(values.clip(0)) if self.is_logarithmic else values


@dataclass(frozen=True, kw_only=True)
class PostProcessing(Ensembler):
    """Applies `steps`, pairs of a name and an argument, to the linear stack or to one member."""

    name = "postprocessed"
    steps: Sequence[Sequence[Any]]

    @classmethod
    def from_recipe(cls, steps: object) -> Self:
        """Validate a recipe's `postprocessing`, which maps step names to True or an argument."""
        if not isinstance(steps, Mapping) or not steps:
            raise OofkitError(
                f"postprocessing must be a dict such as {{'scale': True, 'clip': (0, 100)}}; "
                f"got {steps!r:.60}."
            )
        return cls(steps=[[name, _validate_argument(name, steps[name])] for name in steps])

    def validate_targets(self, targets: Sequence[LearningTask]) -> None:
        """Raise `OofkitError` for a step that cannot apply to one of `targets`."""
        is_normalized = any(target.output_count > 1 for target in targets)
        if is_normalized and any(name == "shift" for name, _ in self.steps):
            raise OofkitError(
                "postprocessing['shift'] has no effect on a multiclass target, since it moves "
                "every class alike. Remove it from recipe.py, or use 'scale'."
            )

    @override
    def get_link(self, target: ScoringTarget) -> LinkName:
        return target.objective.link

    @override
    def fit(self, matrix: PredictionMatrix, target: ScoringTarget) -> FittedPostProcessing:
        stack = LinearStack().fit(matrix, target) if len(matrix) > 1 else WeightedSum(np.ones(1))
        return self._fit_steps(stack, matrix, target, self.steps)

    @override
    def fit_without_labels(
        self, matrix: PredictionMatrix, target: ScoringTarget
    ) -> FittedPostProcessing:
        fixed_steps = [step for step in self.steps if step[1] is not True]
        return self._fit_steps(fit_consensus(matrix), matrix, target, fixed_steps)

    def _fit_steps(
        self,
        stack: WeightedSum,
        matrix: PredictionMatrix,
        target: ScoringTarget,
        steps: Sequence[Sequence[Any]],
    ) -> FittedPostProcessing:
        operations, fit_argument = target.objective.select(_STEP_FITTERS, "Post-processing")
        fitted = FittedPostProcessing(stack, target.metric.is_logarithmic, [])
        for name, argument in steps:
            if argument is True:
                values = target.metric.from_training_scale(fitted.predict(matrix))
                compute_loss = _bind_loss(operations[name], values, target)
                argument = fit_argument(name, compute_loss, values, target)
            fitted.steps.append((operations[name], argument))
        return fitted


def _normalize_classes(values: Array) -> Array:
    return values if values.ndim == 1 else normalize_rows(values.clip(1 - MAX_PROBABILITY))


def _validate_argument(name: str, argument: Any) -> Any:
    """Return `argument` as a JSON value."""
    if name not in _VALUE_OPERATIONS:
        raise make_unknown_name_error("postprocessing step", str(name), _VALUE_OPERATIONS)
    match name, argument:
        case _, True:
            return True
        case "clip", [Real() | None as low, Real() | None as high]:
            bounds = [None if bound is None else float(bound) for bound in (low, high)]
            if low is None or high is None or float(low) <= float(high):
                return bounds
        case (("shift" | "scale" | "round"), Real() as number) if np.isfinite(float(number)):
            if number is not False and (name == "shift" or float(number) > 0):
                return float(number)
    expected = {"clip": "(low, high)", "shift": "a number"}.get(name, "a positive number")
    raise OofkitError(f"postprocessing[{name!r}] must be True or {expected}; got {argument!r:.60}.")


def _bind_loss(
    operation: Callable[[Array, Any], Array], values: Array, target: ScoringTarget
) -> Callable[[Any], float]:
    """Return the loss after `operation`, as a function of its argument."""
    # Fitted once, because a threshold that is fitted per argument would undo any shift or scale.
    decision_rule = target.fit_decision_rule(target.metric.to_training_scale(values))

    def compute_loss(argument: Any) -> float:
        predictions = _normalize_classes(operation(values, argument))
        loss = target.compute_loss(decision_rule(target.metric.to_training_scale(predictions)))
        return np.inf if np.isnan(loss) else loss

    return compute_loss


def _search_argument(name: str, compute_loss: Callable[[Any], float], shift_step: float) -> float:
    def decode_params(params: Array) -> float:
        return float(
            shift_step * params[0] if name == "shift" else np.exp(LOG_SCALE_STEP * params[0])
        )

    return decode_params(minimize_loss(lambda p: compute_loss(decode_params(p)), np.zeros(1)))


def _fit_value_argument(
    name: str, compute_loss: Callable[[Any], float], values: Array, target: ScoringTarget
) -> Any:
    y_true = target.metric.from_training_scale(target.y)
    if name == "round":
        return np.unique(y_true)
    if name == "clip":
        return y_true.min(), y_true.max()
    return _search_argument(name, compute_loss, float(np.median(np.abs(values - y_true))))


def _fit_probability_argument(name: str, compute_loss: Callable[[Any], float], *_: Any) -> Any:
    if name == "round":
        return np.array([0.0, 1.0])
    if name == "clip":
        return min(((epsilon, 1 - epsilon) for epsilon in CLIP_EPSILONS), key=compute_loss)
    return _search_argument(name, compute_loss, shift_step=1.0)


_STEP_FITTERS: dict[
    type, tuple[Mapping[str, Callable[[Array, Any], Array]], Callable[..., Any]]
] = {
    ValueObjective: (_VALUE_OPERATIONS, _fit_value_argument),
    ClassObjective: (_PROBABILITY_OPERATIONS, _fit_probability_argument),
}
