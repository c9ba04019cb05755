"""XGBoost or any scikit-learn estimator as a level-2 model, on members and optional features."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, override

import numpy as np

from oofkit.arrays import Array, normalize_rows
from oofkit.booster_import import import_booster
from oofkit.ensembles.base import Ensembler, WeightedSum, register_ensembler
from oofkit.ensembles.linear_stacking import FoldEffects, StackObjective
from oofkit.ensembles.prediction_matrix import (
    LinkedPredictions,
    LinkName,
    PredictionMatrix,
    compute_large_offset,
)
from oofkit.errors import OofkitError, wrap_user_errors
from oofkit.evaluation import CVPlan
from oofkit.metrics import METRICS, ScoringTarget
from oofkit.tasks import AbsoluteError, Logistic, Quantile, Softmax, SquaredError
from oofkit.tasks.labels import INNER_FOLD_COUNT

MAX_MEMBER_COLUMNS = 24  # The members are nearly collinear, so more add only time.
# Up to this class count each class has its own trees, on all classes of two members or more.
MAX_SEPARATE_CLASSES = MAX_MEMBER_COLUMNS // 2
RESCORED_CLASS_COUNT = (
    4  # Each costs one more row. The less probable classes seldom hold the label.
)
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


@dataclass(frozen=True)
class FittedPairStack(FittedXGBoostStack):
    """For many classes: `booster` is one binary stack that rescores pairs of a row and a class.

    One tree per class on one column per class would take time quadratic in the class count.
    """

    base_stack: WeightedSum

    def build_pairs(self, members: LinkedPredictions) -> tuple[PredictionMatrix, Array, Array]:
        """Return the pairs of each row's most probable classes, those classes, and probabilities.

        The pairs' first member is the logit of `base_stack`, and their first feature is the class.
        """
        probabilities = self.base_stack.predict(members)
        classes = probabilities.argpartition(-RESCORED_CLASS_COUNT)[:, -RESCORED_CLASS_COUNT:]
        rows = np.arange(len(classes)).repeat(RESCORED_CLASS_COUNT)
        cells = (rows, classes.ravel())
        values = [members.link.transform(probabilities[cells], 0)]
        values += [members.get_member(index)[cells] for index in self.column_indices]
        features = [] if members.features is None else [members.features[rows]]
        X = np.column_stack([classes.ravel().astype(np.float32), *features])
        return PredictionMatrix(np.array(values), members.link, X), classes, probabilities

    @override
    def predict(self, members: LinkedPredictions) -> Array:
        pairs, classes, probabilities = self.build_pairs(members)
        rescored = self.booster.predict(pairs).reshape(classes.shape)
        np.put_along_axis(probabilities, classes, rescored, axis=1)
        return normalize_rows(probabilities)


@register_ensembler
@dataclass(frozen=True, kw_only=True)
class XGBoostStack(Ensembler):
    """Boosts from the linear stack, on the members with the largest weights in it.

    Early stopping uses a fifth of the training rows. With `rounds`, every member is a column,
    only `params` are set, and there is neither a linear stack nor early stopping.
    """

    name = "stack"
    version = 2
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
        if self.rounds:
            return self._fit_fixed_rounds(matrix, target, self.rounds)
        base_stack = StackObjective.create(matrix, target).minimize()
        member_order = np.argsort(-abs(base_stack.weights), kind="stable")
        if matrix.output_count <= MAX_SEPARATE_CLASSES:
            column_indices = member_order[: MAX_MEMBER_COLUMNS // matrix.output_count]
            is_validation = _make_validation_mask(matrix)
            return self._boost_stack(base_stack, column_indices, matrix, target, is_validation)
        column_indices = member_order[: MAX_MEMBER_COLUMNS // RESCORED_CLASS_COUNT]
        stack = FittedPairStack(base_stack.weights, column_indices, 0.0, base_stack, None)
        pairs, classes, _ = stack.build_pairs(matrix)
        y = (classes == target.y[:, None]).ravel().astype(np.intp)
        weights = target.compute_training_weights().repeat(RESCORED_CLASS_COUNT)
        booster = self._boost_stack(
            WeightedSum(np.eye(len(pairs))[0]),
            np.arange(len(pairs)),
            pairs,
            ScoringTarget(y, weights, Logistic(), metric=METRICS["logloss"]),
            _make_validation_mask(matrix).repeat(RESCORED_CLASS_COUNT),
        )
        return replace(stack, booster=booster)

    def _fit_fixed_rounds(
        self, matrix: PredictionMatrix, target: ScoringTarget, rounds: int
    ) -> FittedXGBoostStack:
        offset = compute_large_offset(target.y)
        column_indices = np.arange(len(matrix))
        X = _build_inputs(matrix, column_indices, offset)
        data = _create_dmatrix(X, target.y - offset, target.compute_training_weights())
        booster = import_booster("xgboost").train(self._get_params(target, {}), data, rounds)
        gains = np.zeros(X.shape[1])
        for column_name, gain in booster.get_score(importance_type="total_gain").items():
            gains[int(column_name.removeprefix("f"))] = np.sum(gain)
        gains = gains[: len(matrix) * matrix.output_count].reshape(len(matrix), -1).sum(axis=1)
        return FittedXGBoostStack(gains / (gains.sum() or 1), column_indices, offset, None, booster)

    def _boost_stack(
        self,
        base_stack: WeightedSum,
        column_indices: Array,
        matrix: PredictionMatrix,
        target: ScoringTarget,
        is_validation: Array,
    ) -> FittedXGBoostStack:
        xgboost = import_booster("xgboost")

        offset = compute_large_offset(target.y)
        X = _build_inputs(matrix, column_indices, offset)
        weights = target.compute_training_weights()
        fold_effects = FoldEffects.estimate(matrix, weights)
        fold_effects.correct_columns(X, column_indices)
        margin = base_stack.compute_margin(matrix) - offset
        arrays = (
            X,
            target.y - offset,
            weights,
            fold_effects.correct_margin(margin, base_stack.weights),
        )
        # A table of a few rows can leave one side empty, which XGBoost refuses.
        masks = [mask | ~weights[mask].any() for mask in (~is_validation, is_validation)]
        train_data, validation_data = (
            _create_dmatrix(*(a[rows] for a in arrays)) for rows in masks
        )
        defaults = DEFAULT_PARAMS | (LARGE_TABLE_PARAMS if len(X) > LARGE_TABLE_ROWS else {})
        booster = xgboost.train(
            self._get_params(target, defaults),
            train_data,
            MAX_ROUNDS,
            evals=[(validation_data, "validation")],
            callbacks=[
                xgboost.callback.EarlyStopping(rounds=EARLY_STOPPING_ROUNDS, save_best=True)
            ],
            verbose_eval=False,
        )
        return FittedXGBoostStack(base_stack.weights, column_indices, offset, base_stack, booster)

    def _get_params(self, target: ScoringTarget, defaults: Mapping[str, Any]) -> dict[str, Any]:
        params = {"seed": 0, "verbosity": 0, "nthread": _get_thread_count(len(target.y))}
        params |= target.objective.select(OBJECTIVE_PARAMS, "The XGBoost stack")(target.objective)
        return {**params, **defaults, **(self.params or {})}


def _create_dmatrix(X: Array, y: Array, weights: Array, margin: Array | None = None) -> Any:
    return import_booster("xgboost").DMatrix(
        X, y, weight=weights, base_margin=margin, nthread=_get_thread_count(len(X))
    )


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
