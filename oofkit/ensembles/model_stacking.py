"""XGBoost or any scikit-learn estimator as a level-2 model, on members and optional features."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, override

import numpy as np

from oofkit.arrays import Array, normalize_rows
from oofkit.ensembles.base import Ensembler, WeightedSum, register_ensembler
from oofkit.ensembles.linear_stacking import FoldEffects, StackObjective
from oofkit.ensembles.prediction_matrix import (
    LinkedPredictions,
    LinkName,
    PredictionMatrix,
    compute_large_offset,
)
from oofkit.errors import OofkitError, import_booster, wrap_user_errors
from oofkit.evaluation import CVPlan
from oofkit.metrics import ScoringTarget
from oofkit.tasks import AbsoluteError, Logistic, Quantile, Softmax, SquaredError
from oofkit.tasks.labels import INNER_FOLD_COUNT

MAX_MEMBER_COLUMNS = 24  # The members are nearly collinear, so more add only time.
MAX_ROUNDS = 500  # Early stopping ends a fit long before.
EARLY_STOPPING_ROUNDS = 10  # Boosting starts near the optimum, so a gain shows at once.
VALIDATION_INNER_FOLDS = 2
DEFAULT_PARAMS = {
    "max_depth": 3,
    "learning_rate": 0.1,
    "subsample": 0.8,
    "colsample_bytree": 0.8,
    "min_child_weight": 10,
    "reg_lambda": 10,
    "max_bin": 128,
}
OBJECTIVE_PARAMS: dict[type, Callable[[Any], dict[str, Any]]] = {
    SquaredError: lambda _: {"objective": "reg:squarederror"},
    AbsoluteError: lambda _: {"objective": "reg:absoluteerror"},
    Quantile: lambda loss: {"objective": "reg:quantileerror", "quantile_alpha": loss.quantile},
    Logistic: lambda _: {"objective": "binary:logistic"},
    Softmax: lambda loss: {"objective": "multi:softprob", "num_class": loss.class_count},
}
# Below this size, OpenMP threads spend longer spinning than working, above all on a busy machine.
MIN_THREADED_ROWS = 30_000
# On a large table the trees hardly overfit, and a higher learning rate halves the time.
LARGE_TABLE_ROWS = 50_000
LARGE_TABLE_PARAMS = {"learning_rate": 0.25, "subsample": 1}


def _build_inputs(members: LinkedPredictions, member_indices: Array, offset: float = 0.0) -> Array:
    """Return the outputs of the members at `member_indices` less `offset`, then the features."""
    columns = [members.get_member(index) - offset for index in member_indices]
    return np.column_stack(columns if members.features is None else [*columns, members.features])


@dataclass(frozen=True)
class FittedXGBoostStack:
    """A booster on the members at `column_indices`, optionally added to a linear stack.

    XGBoost computes in single precision, so `offset` is subtracted from its inputs and labels.
    """

    weights: Array
    column_indices: Array
    offset: float
    base_stack: WeightedSum | None
    booster: Any

    @property
    def required_indices(self) -> Array:
        """The indices of the members that `predict` reads."""
        if self.base_stack is None:
            return self.column_indices
        return np.union1d(self.column_indices, self.base_stack.required_indices)

    def predict(self, members: LinkedPredictions) -> Array:
        """Return the predictions on the training scale."""
        X = _build_inputs(members, self.column_indices, self.offset)
        base_margin = self.base_stack and self.base_stack.compute_margin(members) - self.offset
        self.booster.set_param("nthread", _get_thread_count(len(X)))
        predictions = np.asarray(self.booster.inplace_predict(X, base_margin=base_margin), float)
        return predictions + self.offset if predictions.ndim == 1 else normalize_rows(predictions)


@register_ensembler
@dataclass(frozen=True, kw_only=True)
class XGBoostStack(Ensembler):
    """Boosts from the linear stack, on the members with the largest weights in it.

    Early stopping uses a fifth of the training rows. With `rounds`, every member is a column,
    only `params` are set, and there is neither a linear stack nor early stopping.
    """

    name = "stack"
    rounds: int | None = None
    params: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.rounds is not None and self.rounds < 1:
            raise OofkitError(f"rounds must be at least 1; got {self.rounds}.")

    @override
    def get_link(self, target: ScoringTarget) -> LinkName:
        return "plain" if self.rounds else target.objective.link

    @override
    def fit(self, matrix: PredictionMatrix, target: ScoringTarget) -> FittedXGBoostStack:
        offset = compute_large_offset(target.y)
        params = {"seed": 0, "verbosity": 0, "nthread": _get_thread_count(matrix.row_count)}
        params |= target.objective.select(OBJECTIVE_PARAMS, "The XGBoost stack")(target.objective)
        if self.rounds is None:
            return self._fit_from_linear_stack(matrix, target, offset, params)
        return self._fit_fixed_rounds(matrix, target, offset, params)

    def _fit_fixed_rounds(
        self, matrix: PredictionMatrix, target: ScoringTarget, offset: float, params: dict[str, Any]
    ) -> FittedXGBoostStack:
        xgboost = import_booster("xgboost")

        column_indices = np.arange(len(matrix))
        X = _build_inputs(matrix, column_indices, offset)
        data = xgboost.DMatrix(
            X,
            target.y_true - offset,
            weight=target.compute_training_weights(),
            nthread=params["nthread"],
        )
        booster = xgboost.train(params | dict(self.params or {}), data, self.rounds or 0)
        gains = np.zeros(X.shape[1])
        for column_name, gain in booster.get_score(importance_type="total_gain").items():
            gains[int(column_name.removeprefix("f"))] = np.sum(gain)
        gains = gains[: len(matrix) * matrix.output_count].reshape(len(matrix), -1).sum(axis=1)
        return FittedXGBoostStack(gains / (gains.sum() or 1), column_indices, offset, None, booster)

    def _fit_from_linear_stack(
        self, matrix: PredictionMatrix, target: ScoringTarget, offset: float, params: dict[str, Any]
    ) -> FittedXGBoostStack:
        xgboost = import_booster("xgboost")

        base_stack = StackObjective.create(matrix, target).minimize()
        member_count = max(MAX_MEMBER_COLUMNS // matrix.output_count, 2)
        column_indices = np.argsort(-abs(base_stack.weights), kind="stable")[:member_count]
        X = _build_inputs(matrix, column_indices, offset)
        base_margin = base_stack.compute_margin(matrix) - offset
        y = target.y_true - offset
        weights = target.compute_training_weights()
        fold_effects = FoldEffects.estimate(matrix, weights)
        fold_effects.correct_columns(X, column_indices)
        base_margin = fold_effects.correct_margin(base_margin, base_stack.weights)
        is_validation = _make_validation_mask(matrix)
        # A table of a few rows can leave one side empty, which XGBoost refuses.
        masks = [mask | ~weights[mask].any() for mask in (~is_validation, is_validation)]
        train_data, validation_data = (
            xgboost.DMatrix(
                X[rows],
                y[rows],
                weight=weights[rows],
                base_margin=base_margin[rows],
                nthread=params["nthread"],
            )
            for rows in masks
        )
        params |= DEFAULT_PARAMS | (LARGE_TABLE_PARAMS if len(y) > LARGE_TABLE_ROWS else {})
        booster = xgboost.train(
            params | dict(self.params or {}),
            train_data,
            MAX_ROUNDS,
            evals=[(validation_data, "validation")],
            callbacks=[
                xgboost.callback.EarlyStopping(rounds=EARLY_STOPPING_ROUNDS, save_best=True)
            ],
            verbose_eval=False,
        )
        return FittedXGBoostStack(base_stack.weights, column_indices, offset, base_stack, booster)


def _get_thread_count(row_count: int) -> int:
    """Return XGBoost's `nthread`, in which 0 means every core."""
    return int(row_count < MIN_THREADED_ROWS)


def _make_validation_mask(matrix: PredictionMatrix) -> Array:
    """Select a fifth of the rows: whole groups or the latest times, if there are several."""
    plan = matrix.cv_plan
    if plan is None or plan.groups is None or np.ptp(plan.groups) == 0:
        plan = CVPlan(np.zeros((1, matrix.row_count), np.int8))
    inner_fold_ids = plan.make_inner_fold_ids(np.arange(matrix.row_count))
    return inner_fold_ids >= INNER_FOLD_COUNT - VALIDATION_INNER_FOLDS


@dataclass(frozen=True)
class FittedEstimatorStack:
    """A fitted estimator on every member. `class_count` is 0 for values."""

    estimator: Any
    member_count: int
    class_count: int

    @property
    def weights(self) -> Array:
        """Equal weights, since an arbitrary estimator reports none."""
        return np.full(self.member_count, 1 / self.member_count)

    @property
    def required_indices(self) -> Array:
        """The indices of all members."""
        return np.arange(self.member_count)

    def predict(self, members: LinkedPredictions) -> Array:
        """Return values on the training scale, or probabilities."""
        X = _build_inputs(members, self.required_indices)
        with wrap_user_errors("The level-2 estimator"):
            if not self.class_count:
                return np.ravel(self.estimator.predict(X))
            probabilities = np.zeros((len(X), self.class_count))
            # A rare class can be absent from the training folds.
            probabilities[:, self.estimator.classes_] = self.estimator.predict_proba(X)
        return probabilities[:, 1] if members.get_member(0).ndim == 1 else probabilities


@dataclass(frozen=True)
class EstimatorStack(Ensembler):
    """Fits a scikit-learn estimator on the members' values or logits, and optional features.

    Parameters
    ----------
    estimator : estimator
        A regressor, or for classes a classifier with `predict_proba`. It is cloned for each fit.
    """

    name = "estimator-stack"
    estimator: Any

    @override
    def get_link(self, target: ScoringTarget) -> LinkName:
        return target.objective.link

    @override
    def fit(self, matrix: PredictionMatrix, target: ScoringTarget) -> FittedEstimatorStack:
        from sklearn.base import clone, is_classifier

        class_count = target.objective.class_count
        with wrap_user_errors("The level-2 estimator"):
            estimator = clone(self.estimator)
        if bool(class_count) != is_classifier(estimator):
            raise OofkitError(
                f"The level-2 estimator must be a {'classifier' if class_count else 'regressor'} "
                f"for {target.metric.name}; got {type(estimator).__name__}."
            )
        unseeded_names = [
            name
            for name, value in estimator.get_params().items()
            if name.endswith("random_state") and value is None
        ]
        estimator.set_params(**dict.fromkeys(unseeded_names, 0))
        weights = target.compute_training_weights()
        X = _build_inputs(matrix, np.arange(len(matrix)))
        FoldEffects.estimate(matrix, weights).correct_columns(X, np.arange(len(matrix)))
        options = {"sample_weight": weights} if np.ptp(weights) else {}
        with wrap_user_errors("The level-2 estimator"):
            estimator.fit(X, target.y_true, **options)
        return FittedEstimatorStack(estimator, len(matrix), class_count)
