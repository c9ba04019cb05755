"""The ensemblers as functions of arrays, for use without a workspace."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from oofkit.arrays import Array, squeeze_outputs
from oofkit.ensembles.base import Blend, Ensembler
from oofkit.ensembles.cross_fitting import FittedEnsemble, cross_fit_ensemble, fit_ensemble
from oofkit.ensembles.hill_climbing import HillClimbing
from oofkit.ensembles.linear_stacking import LinearStack
from oofkit.ensembles.model_stacking import XGBoostStack
from oofkit.ensembles.prediction_matrix import Link, LinkName, Members
from oofkit.errors import OofkitError, format_list
from oofkit.evaluation import CVPlan, Evaluator, Score
from oofkit.metrics import Metric, find_metric
from oofkit.tasks import BINARY_CLASS_COUNT, LearningTask, arrange_outputs

type NamedPredictions = Mapping[str, ArrayLike] | Any
"""A mapping from names to predictions, or a DataFrame with one column per prediction set."""

MATRIX_NDIM = 2

DEFAULT_FOLD_COUNT = 5  # As in a workspace.


def create_evaluator(
    y: ArrayLike, metric: str | Metric, sample_weight: ArrayLike | None, folds: ArrayLike | None
) -> Evaluator:
    """Validate the arguments and return their evaluator. Without `folds` there is one fold."""
    metric = find_metric(metric)
    labels = np.asarray(_move_to_host(y))
    if not labels.size or not 1 <= labels.ndim <= MATRIX_NDIM:
        raise OofkitError(f"y must have shape (rows,) or (rows, targets); got {labels.shape}.")
    if _has_missing_values(labels):
        raise OofkitError("y must have no missing values or infinities. Drop those rows.")
    if metric.regression_variant and len(np.unique(labels)) > BINARY_CLASS_COUNT:
        metric = find_metric(metric.regression_variant)
    row_count = len(labels)
    targets: list[LearningTask] = []
    encoded_columns = np.empty((labels[0:1].size, row_count))
    for index, column in enumerate(labels.reshape(row_count, -1).T):
        classes, encoded_columns[index] = LearningTask.encode_array(
            column, metric.prediction_type, metric.name
        )
        if metric.is_logarithmic and column.min() < 0:
            raise OofkitError(f"{metric.name} takes logarithms, but y holds negative values.")
        if len(classes) == 1 or (metric.is_binary_only and len(classes) > BINARY_CLASS_COUNT):
            raise OofkitError(f"{metric.name} cannot score the {len(classes)} class(es) of y.")
        targets.append(metric.create_task("y", classes))
    for name, values in (("sample_weight", sample_weight), ("folds", folds)):
        if values is not None and np.shape(values) != (row_count,):
            raise OofkitError(
                f"{name} must have one value for each of {row_count:,} rows; "
                f"got shape {np.shape(values)}."
            )
    fold_ids: Array = np.zeros(row_count, np.int8)
    if folds is not None:
        fold_ids = np.unique_inverse(np.asarray(_move_to_host(folds))).inverse_indices
        if not fold_ids.any():
            raise OofkitError("folds must hold at least two folds; got one.")
    weights = None if sample_weight is None else np.asarray(_move_to_host(sample_weight), float)
    if weights is not None and not (weights.min() >= 0 and 0 < weights.sum() < np.inf):
        raise OofkitError(
            "sample_weight must be finite, non-negative and not all zero; "
            f"got values from {weights.min():g} to {weights.max():g}."
        )
    evaluator = Evaluator(
        metric, arrange_outputs(targets), encoded_columns.T, CVPlan(fold_ids[None]), weights
    )
    evaluator.validate()
    return evaluator


def _move_to_host(values: Any) -> Any:
    """Copy a CuPy array or a CUDA tensor, which `np.asarray` refuses, from its device."""
    is_on_device = hasattr(values, "__cuda_array_interface__") and hasattr(values, "__dlpack__")
    return np.from_dlpack(values, device="cpu") if is_on_device else values


def _has_missing_values(labels: Array) -> bool:
    if labels.dtype == object:
        import pandas as pd

        return bool(pd.isna(labels).any())
    return labels.dtype.kind == "f" and not np.isfinite(labels).all()


def create_members(
    predictions: NamedPredictions,
    features: ArrayLike | None,
    ensembler: Ensembler,
    evaluator: Evaluator,
    row_count: int | None = None,
) -> Members:
    """Validate the arguments, and return each prediction set as a `(rows, outputs)` float array."""
    target = evaluator.scoring_targets[0]
    link = Link.create(ensembler.get_link(target), target)
    if not hasattr(predictions, "items") or not len(list(predictions)):
        raise OofkitError(
            "Predictions must be a non-empty dict of name -> array, or a DataFrame; "
            f"got {type(predictions).__name__}."
        )
    output_count = sum(target.output_count for target in evaluator.targets)
    is_binary = output_count == 1 and evaluator.targets[0].has_positive_class
    arrays: dict[str, Array] = {}
    for name, values in predictions.items():
        array = np.asarray(_move_to_host(values))
        if name in arrays:
            raise OofkitError(f"Two prediction sets are named {name!r}. Rename one.")
        if array.dtype.kind not in "biuf" or not array.size or not array.ndim:
            raise OofkitError(f"{name!r} must be a non-empty array of numbers; got {array.dtype}.")
        array = array.reshape(len(array), -1)
        if is_binary and array.shape[1] == BINARY_CLASS_COUNT:
            array = array[:, 1:]
        row_count = row_count or len(array)
        if array.shape != (expected_shape := (row_count, output_count)):
            raise OofkitError(f"{name!r} has shape {np.shape(values)}; expected {expected_shape}.")
        arrays[name] = array if array.dtype in (np.float32, np.float64) else array.astype(float)
    ranges = {repr(name): (values.min(), values.max()) for name, values in arrays.items()}
    if names := [name for name, bounds in ranges.items() if not np.isfinite(bounds).all()]:
        raise OofkitError(
            f"There are missing values or infinities in {format_list(names)}. Drop those rows."
        )
    if link.needs_probabilities or not target.metric.is_rank_based:
        for name, bounds in ranges.items():
            target.objective.validate_range(name, *bounds)
    try:
        X = None if features is None else np.asarray(_move_to_host(features), np.float32)
    except ValueError, TypeError:
        raise OofkitError("features must be numeric. Encode string columns first.") from None
    if X is not None and (X.ndim != MATRIX_NDIM or len(X) != row_count):
        raise OofkitError(f"features must be a table of {row_count:,} rows; got shape {X.shape}.")
    return Members(len(arrays), list(arrays.values()).__getitem__, X)


@dataclass(frozen=True, repr=False)
class Ensemble:
    """An ensemble fitted on arrays.

    Attributes
    ----------
    weights : dict
        Each member's weight by name, averaged over the targets.
    score : float
        The in-sample score, which is optimistically biased. Compare ensembles by `held_out`.
    """

    weights: dict[str, float]
    score: float
    _fitted: FittedEnsemble
    _evaluator: Evaluator
    _members: Members

    def predict(self, test: NamedPredictions, *, features: ArrayLike | None = None) -> Array:
        """Combine the members' predictions for other rows.

        Parameters
        ----------
        test : dict or DataFrame
            Predictions with the names, layout and scale of the fitted `oof`.
        features : array-like of shape (rows, columns), optional
            Required if and only if the fit had `features`.

        Returns
        -------
        ndarray of shape (rows,) or (rows, outputs)
            Values or probabilities. Each row's result is independent of the other rows.
        """
        if missing_names := [name for name in self.weights if name not in test]:
            raise OofkitError(f"test has no predictions for {format_list(missing_names)}.")
        if (features is None) != (self._members.features is None):
            raise OofkitError("Pass `features` to both the fit and `predict`, or to neither.")
        metric = self._evaluator.metric
        predictions = {name: test[name] for name in self.weights}
        members = create_members(predictions, features, self._fitted.ensembler, self._evaluator)
        widths = [X.shape[1] for X in (self._members.features, members.features) if X is not None]
        if len(set(widths)) > 1:
            raise OofkitError(
                f"features must have the {widths[0]} fitted columns; got {widths[1]}."
            )
        result = metric.from_training_scale(self._fitted.predict(members, metric))
        return squeeze_outputs(result)

    @cached_property
    def held_out(self) -> Score:
        """The cross-validated score: other folds fit each fold's weights and decision rule."""
        evaluator = self._evaluator
        if evaluator.cv_plan.fold_count == 1:
            fold_ids = np.random.default_rng(0).permutation(len(evaluator.y)) % DEFAULT_FOLD_COUNT
            evaluator = replace(evaluator, cv_plan=CVPlan(fold_ids[None]))
        oof, _ = cross_fit_ensemble(
            self._fitted.ensembler, self._members, evaluator, fitted=self._fitted
        )
        return evaluator.score(evaluator.metric.from_training_scale(oof))

    def __repr__(self) -> str:
        member_count = sum(weight != 0 for weight in self.weights.values())
        return (
            f"<{self._fitted.ensembler.name} of {member_count} members, "
            f"in-sample {self._evaluator.metric.name} {self.score:.5g}>"
        )


def hill_climb(
    oof: NamedPredictions,
    y: ArrayLike,
    *,
    metric: str | Metric,
    steps: int = 100,
    negative: bool = False,
    space: LinkName = "plain",
    stop_early: bool = False,
    sample_weight: ArrayLike | None = None,
    folds: ArrayLike | None = None,
) -> Ensemble:
    """Weight prediction sets by greedy selection with replacement.

    Parameters
    ----------
    oof : dict or DataFrame
        Out-of-fold predictions by name: `(rows,)` values or positive-class probabilities,
        `(rows, classes)` in the sorted order of the labels, or `(rows, targets)`. A DataFrame has
        one prediction set per column.
    y : array-like of shape (rows,) or (rows, targets)
        Labels or values.
    metric : str or Metric
        The metric to optimize.
    steps : int, default=100
        Number of selections. The result is the best prefix of them.
    negative : bool, default=False
        Also allow steps away from a member, which can give it a negative weight.
    space : {"plain", "logit", "rank"}, default="plain"
        Average the predictions, their logits or their ranks.
    stop_early : bool, default=False
        Stop at the first step that does not improve the score.
    sample_weight : array-like of shape (rows,), optional
        Row weights.
    folds : array-like of shape (rows,), optional
        The folds that produced `oof`. By default `held_out` uses five shuffled folds.

    Returns
    -------
    Ensemble
        The weights, the scores and `predict`.

    Examples
    --------
    >>> oof = {"high": [2.0, 3.0, 4.0], "low": [0.0, 1.0, 2.0]}
    >>> ensemble = hill_climb(oof, [1.0, 2.0, 3.0], metric="rmse")
    >>> ensemble.weights, ensemble.score
    ({'high': 0.5, 'low': 0.5}, 0.0)
    """
    ensembler = HillClimbing(steps=steps, negative=negative, space=space, stop_early=stop_early)
    return _fit_arrays(ensembler, oof, create_evaluator(y, metric, sample_weight, folds))


def blend(
    oof: NamedPredictions,
    y: ArrayLike,
    *,
    metric: str | Metric,
    weights: Mapping[str, float] | None = None,
    space: LinkName = "plain",
    sample_weight: ArrayLike | None = None,
    folds: ArrayLike | None = None,
) -> Ensemble:
    """Average prediction sets with equal or specified weights.

    Parameters
    ----------
    oof, y, metric, space, sample_weight, folds
        As in `hill_climb`.
    weights : dict, optional
        Weights by name, which are scaled to sum to 1. An omitted name has weight 0.

    Returns
    -------
    Ensemble
        The weights, the scores and `predict`.

    Examples
    --------
    >>> blend({"a": [1.0, 3.0], "b": [3.0, 5.0]}, [2.0, 4.0], metric="mae").score
    0.0
    """
    if unknown_names := [name for name in weights or () if name not in oof]:
        raise OofkitError(f"weights has names that are not in oof: {format_list(unknown_names)}.")
    member_weights = None if weights is None else tuple(weights.get(name, 0.0) for name in oof)
    ensembler = Blend(weights=member_weights, space=space)
    return _fit_arrays(ensembler, oof, create_evaluator(y, metric, sample_weight, folds))


def linear_stack(
    oof: NamedPredictions,
    y: ArrayLike,
    *,
    metric: str | Metric,
    negative: bool = True,
    sample_weight: ArrayLike | None = None,
    folds: ArrayLike | None = None,
) -> Ensemble:
    """Fit ridge regression on values, or logistic regression on logits.

    Parameters
    ----------
    oof, y, metric, sample_weight, folds
        As in `hill_climb`.
    negative : bool, default=True
        Allow negative weights.

    Returns
    -------
    Ensemble
        The weights, the scores and `predict`.
    """
    ensembler = LinearStack(negative=negative)
    return _fit_arrays(ensembler, oof, create_evaluator(y, metric, sample_weight, folds))


def xgboost_stack(
    oof: NamedPredictions,
    y: ArrayLike,
    *,
    metric: str | Metric,
    features: ArrayLike | None = None,
    rounds: int | None = None,
    params: Mapping[str, Any] | None = None,
    sample_weight: ArrayLike | None = None,
    folds: ArrayLike | None = None,
) -> Ensemble:
    """Fit XGBoost on prediction sets.

    Parameters
    ----------
    oof, y, metric, sample_weight, folds
        As in `hill_climb`.
    features : array-like of shape (rows, columns), optional
        Additional numeric inputs.
    rounds : int, optional
        Train plain XGBoost for this many rounds. By default the trees start from the linear
        stack, with early stopping on an inner split.
    params : dict, optional
        XGBoost parameters.

    Returns
    -------
    Ensemble
        The weights, the scores and `predict`.
    """
    ensembler = XGBoostStack(rounds=rounds, params=params)
    return _fit_arrays(ensembler, oof, create_evaluator(y, metric, sample_weight, folds), features)


def _fit_arrays(
    ensembler: Ensembler,
    oof: NamedPredictions,
    evaluator: Evaluator,
    features: ArrayLike | None = None,
) -> Ensemble:
    members = create_members(oof, features, ensembler, evaluator, len(evaluator.y))
    fitted = fit_ensemble(ensembler, members, evaluator)
    predictions = fitted.predict(members, evaluator.metric)
    scorer = evaluator.label_set_evaluator or evaluator
    scores = [
        target.score_in_sample(predictions[:, schema.output_columns])
        for schema, target in zip(scorer.targets, scorer.scoring_targets, strict=True)
    ]
    weights = dict(zip(oof, fitted.weights.tolist(), strict=True))
    return Ensemble(weights, float(np.mean(scores)), fitted, evaluator, members)
