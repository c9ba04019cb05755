"""scikit-learn's classic models. `params` go to the estimator, except `scale` and `labels`."""

import copy
import math
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, get_args, override

import numpy as np

from oofkit.arrays import Array
from oofkit.errors import OofkitError, make_unknown_name_error
from oofkit.features import FeatureMatrix, NumericPreprocessor, Scale, set_random_state
from oofkit.models.base import Model, register_model
from oofkit.models.sklearn_adapter import (
    aggregate_importance,
    fit_weighted,
    predict_outputs,
    translate_class_weights,
)
from oofkit.tasks import (
    AbsoluteError,
    ClassObjective,
    Objective,
    Quantile,
    SquaredError,
    TrainingTarget,
)

TRAINING_FIELDS = ("impurity", "n_node_samples", "weighted_n_node_samples")
LEAF_CHILD = -1  # scikit-learn's marker of a leaf.

MAX_ONE_HOT_LEVELS = 32  # Rarer levels would add columns faster than information.
MIN_TARGET_DEVIATION = 1e-4  # Well above where a node's variance meets the machine epsilon.
LARGE_FOREST_ROWS = 100_000  # From here, unlimited trees take about a gigabyte.
CALIBRATION_FOLD_COUNT = 3  # Each fold is one more quadratic fit.


def pack_forest(forest: Any) -> Any:
    """Return a copy of a fitted `forest` that is only for pickling, and unpickles as a forest."""
    packed = copy.copy(forest)
    packed.estimators_ = [copy.copy(estimator) for estimator in forest.estimators_]
    for estimator in packed.estimators_:
        estimator.tree_ = _PackedTree(estimator.tree_)
    return packed


@dataclass(frozen=True)
class _PackedTree:
    """Pickles the splits of the inner nodes and the nonzero values of the leaves."""

    tree: Any

    def __reduce__(self) -> tuple[Any, ...]:
        tree_class, arguments, state = self.tree.__reduce__()
        nodes = state["nodes"]
        is_split = nodes["left_child"] != LEAF_CHILD
        fields = {
            name: _compress_integers(nodes[name][is_split])
            for name in nodes.dtype.names
            if name not in TRAINING_FIELDS
        }
        leaf_values = state["values"][~is_split]
        is_nonzero = leaf_values != 0
        packed_state = state | {
            "nodes": (nodes.dtype, is_split, fields),
            "values": (leaf_values.shape, np.packbits(is_nonzero), leaf_values[is_nonzero]),
        }
        return _unpack_tree, (tree_class, arguments, packed_state)


def _compress_integers(values: Array) -> Array:
    if values.dtype.kind not in "iu" or values.min(initial=0) < 0:
        return values
    return values.astype(np.min_scalar_type(values.max(initial=0)))


def _unpack_tree(tree_class: type, arguments: tuple[Any, ...], state: dict[str, Any]) -> Any:
    dtype, is_split, fields = state["nodes"]
    nodes = np.zeros(len(is_split), dtype)
    nodes["left_child"] = LEAF_CHILD
    nodes["right_child"] = LEAF_CHILD
    for name, field_values in fields.items():
        nodes[name][is_split] = field_values
    shape, nonzero_bits, nonzero_values = state["values"]
    leaf_values = np.zeros(shape)
    leaf_values.flat[np.flatnonzero(np.unpackbits(nonzero_bits))] = nonzero_values
    values = np.zeros((len(nodes), *shape[1:]))
    values[~is_split] = leaf_values
    tree = tree_class(*arguments)
    tree.__setstate__(state | {"nodes": nodes, "values": values})
    return tree


class SklearnModel(Model):
    """A scikit-learn estimator on imputed columns.

    Attributes
    ----------
    classifier_path, regressor_path
        The import paths of the estimator classes.
    scale
        How numbers are scaled. Unscaled models read category codes, and the others one-hot columns.
    max_rows
        The row count above which a fit would take hours.
    """

    classifier_path: ClassVar[str]
    regressor_path: ClassVar[str]
    scale: ClassVar[Scale] = "none"
    max_rows: ClassVar[float] = math.inf
    objectives: ClassVar = {
        SquaredError: "regressor_path",
        Quantile: "regressor_path",
        ClassObjective: "classifier_path",
    }
    shifted_objectives: ClassVar[tuple[type[Objective], ...]] = (Quantile,)

    @classmethod
    @override
    def validate_params(cls, params: Mapping[str, Any]) -> None:
        """Validate `scale`. The estimator's `set_params` validates the other names."""
        scales = get_args(Scale.__value__)
        if params.get("scale", cls.scale) not in scales:
            raise make_unknown_name_error("scale", str(params["scale"]), scales)

    def build_estimator(self, target: TrainingTarget, params: dict[str, Any]) -> Any:
        """Return the unfitted estimator for `target`."""
        path = getattr(self, self.select_objective(target))
        estimator = pkgutil.resolve_name(path)().set_params(**params)
        set_random_state(estimator, self.options.seed)
        return estimator

    @override
    def fit(self, X: FeatureMatrix, target: TrainingTarget) -> None:
        if len(X) > self.max_rows:
            raise OofkitError(
                f"{self.name} would take hours on over {self.max_rows:,} rows; got {len(X):,}. "
                "Train kernel instead."
            )
        params = dict(self.params)
        self._predicts_labels = params.pop("labels", False)
        scale = params.pop("scale", self.scale)
        max_levels = 0 if scale == "none" else MAX_ONE_HOT_LEVELS
        self._preprocessor = NumericPreprocessor(scale, max_levels).fit(X)
        # scikit-learn's trees do not split a node whose variance is below the machine epsilon.
        deviation = float(target.y.std())
        is_regressor = self.select_objective(target) == "regressor_path"
        is_tiny = is_regressor and 0 < deviation < MIN_TARGET_DEVIATION
        self._target_scale = deviation if is_tiny else 1
        target = replace(target, y=target.y / deviation) if is_tiny else target
        self._estimator = self.build_estimator(target, params)
        translate_class_weights(self._estimator, target)
        fit_weighted(self._estimator, self._preprocessor.transform(X), target, self.options.seed)

    @override
    def predict(self, X: FeatureMatrix) -> Array:
        values = self._preprocessor.transform(X)
        return self._target_scale * predict_outputs(
            self._estimator, values, self.objective, labels=self._predicts_labels
        )

    @override
    def get_importance(self) -> Array | None:
        return aggregate_importance(self._estimator, self._preprocessor)


@register_model
class LinearModel(SklearnModel):
    """Logistic regression, or ridge regression for a numeric target."""

    name = "logistic"
    classifier_path = "sklearn.linear_model.LogisticRegression"
    regressor_path = "sklearn.linear_model.Ridge"
    scale = "standard"
    defaults: ClassVar = {"max_iter": 1000}
    search_space: ClassVar = {"alpha": (1e-4, 100.0)}


@register_model
class RandomForest(SklearnModel):
    """A random forest."""

    name = "forest"
    classifier_path = "sklearn.ensemble.RandomForestClassifier"
    regressor_path = "sklearn.ensemble.RandomForestRegressor"
    defaults: ClassVar = {"n_estimators": 200, "min_samples_leaf": 3, "max_features": 0.33}
    search_space: ClassVar = {"min_samples_leaf": (1, 30), "max_features": (0.15, 0.9)}

    @override
    def build_estimator(self, target: TrainingTarget, params: dict[str, Any]) -> Any:
        # Fully grown trees on millions of rows would need many gigabytes.
        limits = (
            {"max_leaf_nodes": 20_000} if target.structure_row_count > LARGE_FOREST_ROWS else {}
        )
        return super().build_estimator(target, limits | params)

    def __getstate__(self) -> dict[str, Any]:
        is_fitted = hasattr(self, "_estimator")
        return vars(self) | ({"_estimator": pack_forest(self._estimator)} if is_fitted else {})


@register_model
class ExtraTrees(RandomForest):
    """Extremely randomized trees."""

    name = "extra-trees"
    classifier_path = "sklearn.ensemble.ExtraTreesClassifier"
    regressor_path = "sklearn.ensemble.ExtraTreesRegressor"
    defaults: ClassVar = {"n_estimators": 200, "min_samples_leaf": 2, "max_features": 0.5}


@register_model
class AdaBoost(SklearnModel):
    """AdaBoost."""

    name = "adaboost"
    classifier_path = "sklearn.ensemble.AdaBoostClassifier"
    regressor_path = "sklearn.ensemble.AdaBoostRegressor"
    defaults: ClassVar = {"n_estimators": 100, "learning_rate": 0.5}
    search_space: ClassVar = {"n_estimators": (30, 500), "learning_rate": (0.05, 1.0)}


@register_model
class GradientBoosting(SklearnModel):
    """scikit-learn's exact gradient boosting."""

    name = "gradient-boosting"
    classifier_path = "sklearn.ensemble.GradientBoostingClassifier"
    regressor_path = "sklearn.ensemble.GradientBoostingRegressor"
    shifted_objectives = ()
    search_space: ClassVar = {
        "n_estimators": (30, 500),
        "max_depth": (2, 6),
        "subsample": (0.5, 1.0),
    }

    @override
    def build_estimator(self, target: TrainingTarget, params: dict[str, Any]) -> Any:
        losses: dict[type, dict[str, Any]] = {
            Objective: {},
            AbsoluteError: {"loss": "absolute_error"},
            Quantile: {"loss": "quantile", "alpha": getattr(target.objective, "quantile", None)},
        }
        loss = target.objective.select(losses, self.name)
        return super().build_estimator(target, loss | params)


@register_model
class SVM(SklearnModel):
    """A support vector machine, calibrated inside the fold."""

    name = "svm"
    classifier_path = "sklearn.svm.SVC"
    regressor_path = "sklearn.svm.SVR"
    scale = "standard"
    max_rows = 100_000
    search_space: ClassVar = {"C": (0.1, 30.0)}

    @override
    def build_estimator(self, target: TrainingTarget, params: dict[str, Any]) -> Any:
        from sklearn.base import is_regressor
        from sklearn.calibration import CalibratedClassifierCV
        from sklearn.compose import TransformedTargetRegressor
        from sklearn.preprocessing import StandardScaler

        estimator = super().build_estimator(target, params)
        if is_regressor(estimator):
            return TransformedTargetRegressor(estimator, transformer=StandardScaler())
        if self._predicts_labels or np.bincount(target.y).min() < CALIBRATION_FOLD_COUNT:
            return estimator
        return CalibratedClassifierCV(estimator, cv=CALIBRATION_FOLD_COUNT, ensemble=False)


@register_model
class KNeighbors(SklearnModel):
    """k-nearest neighbors."""

    name = "knn"
    classifier_path = "sklearn.neighbors.KNeighborsClassifier"
    regressor_path = "sklearn.neighbors.KNeighborsRegressor"
    scale = "standard"
    defaults: ClassVar = {"n_neighbors": 25}
    search_space: ClassVar = {"n_neighbors": (3, 100), "weights": ["uniform", "distance"]}

    @override
    def build_estimator(self, target: TrainingTarget, params: dict[str, Any]) -> Any:
        if params["n_neighbors"] == self.defaults["n_neighbors"]:
            params = params | {"n_neighbors": min(params["n_neighbors"], len(target.y))}
        return super().build_estimator(target, params)
