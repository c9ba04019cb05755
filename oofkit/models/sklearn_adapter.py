"""Any estimator as a `Model`: the inputs that it supports, its weights, and its outputs."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from inspect import signature
from itertools import takewhile
from typing import Any, override

import numpy as np
import pandas as pd

from oofkit.arrays import Array, from_logits
from oofkit.competition import normalize_label
from oofkit.errors import OofkitError, format_list, make_unknown_name_error
from oofkit.features import FeatureMatrix, NumericPreprocessor, clone_estimator, set_random_state
from oofkit.models.base import FitOptions, Model
from oofkit.tasks import BINARY_CLASS_COUNT, Objective, TrainingTarget

COLUMN_SELECTOR_ATTRIBUTES = ("transformers", "func", "transformer_list")
COLUMN_LIST_PARAMS = ("categorical_features", "cat_features", "text_features")

PROBABILITY_TOLERANCE = 1e-3  # Allows for single precision and for rounded outputs.
THREAD_PARAMS = {"n_jobs", "thread_count"}
MISSING_CATEGORY = "(missing)"

CLASS_WEIGHT_PARAMS = ("class_weight", "class_weights")
GRID_PARAMS = ("param_grid", "param_distributions")


def iterate_estimators(estimator: Any) -> Iterator[Any]:
    """Yield `estimator` and every estimator or transformer nested in its parameters."""
    if isinstance(estimator, list | tuple | dict):
        for item in estimator.values() if isinstance(estimator, dict) else estimator:
            yield from iterate_estimators(item)
    elif hasattr(estimator, "fit") and not isinstance(estimator, type):
        yield estimator
        yield from iterate_estimators(get_params(estimator))


def get_params(estimator: Any) -> dict[str, Any]:
    """Return the estimator's own parameters, or an empty dict if it does not expose them."""
    return estimator.get_params(deep=False) if hasattr(estimator, "get_params") else {}


def takes_frame(estimator: Any) -> bool:
    """Return whether `estimator` selects or encodes columns itself."""
    if steps := _get_children(estimator, "steps"):
        is_third_party = not type(steps[0]).__module__.startswith("sklearn.") and len(steps) > 1
        return (
            is_third_party
            or takes_text(estimator)
            or any(hasattr(steps[0], name) for name in COLUMN_SELECTOR_ATTRIBUTES)
            or any(_get_selected_names(step) for step in steps)
            or takes_frame(steps[0])
            or _get_input_tag(steps[0], "categorical")
        )
    return bool(get_listed_columns(estimator)) or any(map(takes_frame, _get_wrapped(estimator)))


def takes_text(estimator: Any) -> bool:
    """Return whether `estimator` takes a one-dimensional sequence of documents."""
    children = (
        _get_children(estimator, "steps")[:1]
        or _get_children(estimator, "transformer_list")
        or _get_wrapped(estimator)
    )
    if children:
        return all(map(takes_text, children))
    return _get_input_tag(estimator, "string") and not _get_input_tag(estimator, "two_d_array")


def accepts_nan(estimator: Any) -> bool:
    """Return whether `estimator` accepts missing values.

    The tags of a pipeline, and of a meta-estimator around one, are False whatever its steps.
    """
    if steps := _get_children(estimator, "steps"):
        unimputed_steps = takewhile(lambda step: "Imputer" not in type(step).__name__, steps)
        return all(map(accepts_nan, unimputed_steps))
    wrapped = _get_wrapped(estimator)
    if any(hasattr(child, "steps") for child in wrapped):
        return all(map(accepts_nan, wrapped))
    return _get_input_tag(estimator, "allow_nan")


def find_weight_keyword(estimator: Any) -> str | None:
    """Return the argument of `fit` that weights every predictor without metadata routing."""
    if _get_children(estimator, "steps"):
        name, last_step = estimator.steps[-1]
        keyword = find_weight_keyword(last_step)
        return keyword and f"{name}__{keyword}"
    is_forwarded = all(
        find_weight_keyword(c) == "sample_weight" for c in _get_predictors(estimator)
    )
    is_accepted = "sample_weight" in signature(estimator.fit).parameters
    return "sample_weight" if is_accepted and is_forwarded else None


def supports_weight_routing(estimator: Any) -> bool:
    """Return whether scikit-learn's metadata routing can weight every predictor."""
    try:
        estimator.get_metadata_routing()
    except AttributeError, NotImplementedError:
        return False
    predictors = _get_children(estimator, "steps")[-1:] or _get_predictors(estimator)
    if predictors and type(estimator).__module__.startswith("sklearn."):
        return all(map(supports_weight_routing, predictors))
    return find_weight_keyword(estimator) == "sample_weight"


def references_column(estimator: Any, name: str) -> bool:
    """Return whether `estimator` selects the column `name` explicitly."""
    return any(name in _get_selected_names(child) for child in iterate_estimators(estimator))


def get_listed_columns(estimator: Any) -> list[Any]:
    """Return the names or indices that `estimator` declares as categorical or text columns."""
    values = map(get_params(estimator).get, COLUMN_LIST_PARAMS)
    return [
        column
        for columns in values
        if columns is not None and np.ndim(columns)
        for column in columns
    ]


def _get_selected_names(estimator: Any) -> list[str]:
    selections = [selection for *_, selection in get_params(estimator).get("transformers", ())]
    columns = [column for item in selections for column in np.ravel(np.array(item, object))]
    return [name for name in (*columns, *get_listed_columns(estimator)) if isinstance(name, str)]


def _get_children(estimator: Any, parameter: str) -> list[Any]:
    """Return the estimators of a list of `(name, estimator)`, without the disabled ones."""
    pairs = get_params(estimator).get(parameter)
    pairs = pairs if isinstance(pairs, list | tuple) else ()
    return [pair[1] for pair in pairs if isinstance(pair, tuple) and hasattr(pair[1], "fit")]


def _get_wrapped(estimator: Any) -> list[Any]:
    children = map(get_params(estimator).get, ("estimator", "regressor"))
    return [*_get_children(estimator, "estimators"), *(c for c in children if hasattr(c, "fit"))]


def _get_predictors(estimator: Any) -> list[Any]:
    """Return the wrapped estimators, and those that are fitted on their outputs or before them."""
    children = map(get_params(estimator).get, ("final_estimator", "init"))
    return [*_get_wrapped(estimator), *(child for child in children if hasattr(child, "fit"))]


def _get_input_tag(estimator: Any, name: str) -> bool:
    from sklearn.utils import get_tags

    try:
        return bool(getattr(get_tags(estimator).input_tags, name))
    except AttributeError:
        return False


class EstimatorAdapter(Model):
    """Gives an estimator unscaled numeric columns, or the raw ones if it selects its own."""

    name = "estimator"
    allows_target_offset = False

    def __init__(self, params: Mapping[str, Any], options: FitOptions, estimator: Any) -> None:
        super().__init__(params, options)
        estimator = clone_estimator(estimator)
        if params and not hasattr(estimator, "set_params"):
            raise OofkitError(
                f"params needs an estimator with set_params(), which {type(estimator).__name__} "
                f"lacks. Pass {format_list(params)} to its constructor."
            )
        self._estimator = estimator.set_params(**params) if params else estimator
        self.accepts_sparse = _get_input_tag(self._estimator, "sparse")
        self._preprocessor: NumericPreprocessor | None = None
        self._text_column: str | None = None
        self._string_columns: list[str] = []

    @classmethod
    @override
    def validate_params(cls, params: Mapping[str, Any]) -> None:
        """Accept all names, as they depend on the estimator."""

    @staticmethod
    def validate_estimator_params(estimator: Any, params: Mapping[str, Any]) -> None:
        """Raise `OofkitError` for a name that the estimator's `set_params` rejects."""
        for name, value in params.items():
            try:
                clone_estimator(estimator).set_params(**{name: value})
            except ValueError:
                kind = f"parameter of {type(estimator).__name__}"
                raise make_unknown_name_error(kind, name, estimator.get_params()) from None

    @override
    def fit(self, X: FeatureMatrix | pd.DataFrame, target: TrainingTarget) -> None:
        estimator = self._estimator
        set_random_state(estimator, self.options.seed)
        _limit_threads(estimator)
        translate_class_weights(estimator, target)
        self.select_objective(target)
        if isinstance(X, FeatureMatrix):
            impute = not accepts_nan(estimator)
            self._preprocessor = NumericPreprocessor("none", impute=impute).fit(X)
        elif takes_text(estimator):
            self._text_column = _find_text_column(X)
        else:
            self._string_columns = _find_catboost_columns(estimator, X)
        fit_weighted(estimator, self._prepare_input(X), target, self.options.seed)

    @override
    def predict(self, X: FeatureMatrix | pd.DataFrame) -> Array:
        return predict_outputs(self._estimator, self._prepare_input(X), self.objective)

    @override
    def get_importance(self) -> Array | None:
        if self._preprocessor is None:
            return None
        return aggregate_importance(self._estimator, self._preprocessor)

    def _prepare_input(self, X: Any) -> Any:
        from scipy import sparse

        if self._text_column is not None:
            return X[self._text_column].astype("str").fillna("")
        if self._preprocessor is None:
            return X.assign(**{name: _format_categories(X[name]) for name in self._string_columns})
        if X.sparse is not None:
            return sparse.hstack([self._preprocessor.transform(X), X.sparse], format="csr")
        # Boosters reject this punctuation in names, and two names may differ in nothing else.
        names = [re.sub(r'[\[\]{}<":,\s]', "_", name) for name in self._preprocessor.feature_names]
        if len(set(names)) < len(names):
            names = [f"{name}_{index}" for index, name in enumerate(names)]
        return pd.DataFrame(self._preprocessor.transform(X), columns=names, copy=False)


def predict_outputs(estimator: Any, X: Any, objective: Objective, *, labels: bool = False) -> Array:
    """Predict with a fitted estimator, in the shape that `Model.predict` returns.

    Parameters
    ----------
    estimator : object
        Its `predict_proba`, `decision_function` or `predict` is called, in that order of priority.
    X : array-like of shape (rows, columns)
        The estimator's input.
    objective : Objective
        The objective that it was fitted for.
    labels : bool, default=False
        Return the decisions of `predict`, one-hot encoded, instead of probabilities.
    """
    class_count = objective.class_count
    methods = ("predict_proba", "decision_function") if class_count and not labels else ()
    method = next((name for name in methods if hasattr(estimator, name)), "predict")
    outputs = np.asarray(getattr(estimator, method)(X))
    row_count = X.shape[0]
    if outputs.shape == (row_count, 1):
        outputs = outputs[:, 0]
    is_per_class = class_count > 0 and outputs.shape == (row_count, class_count)
    needs_columns = class_count > BINARY_CLASS_COUNT and method != "predict"
    if not is_per_class and (outputs.shape != (row_count,) or needs_columns):
        expected = f"({row_count}, {class_count})" if needs_columns else f"({row_count},)"
        raise OofkitError(
            f"{type(estimator).__name__}.{method}() must return shape {expected}; "
            f"got {outputs.shape}."
        )
    if not class_count:
        return outputs
    if method == "decision_function" or (is_per_class and not _is_probability_matrix(outputs)):
        outputs = _convert_scores(outputs, method)
    if is_per_class:
        return outputs[:, 1] if class_count == BINARY_CLASS_COUNT else outputs
    if class_count == BINARY_CLASS_COUNT:
        return np.clip(outputs, 0, 1)
    if not np.isin(outputs, np.arange(class_count)).all():
        raise OofkitError(
            f"The target has {class_count} classes, so the model must be a classifier whose "
            f"predict() returns class indices from 0 to {class_count - 1}."
        )
    return np.eye(class_count)[outputs.astype(np.intp)]


def aggregate_importance(estimator: Any, preprocessor: NumericPreprocessor) -> Array | None:
    """Sum the estimator's `feature_importances_` over each input column's derived columns."""
    importance = np.asarray(getattr(estimator, "feature_importances_", ()))
    if importance.shape != (len(preprocessor.source_indices),):
        return None
    return np.bincount(preprocessor.source_indices, importance)


def _is_probability_matrix(outputs: Array) -> bool:
    is_normalized = np.allclose(outputs.sum(axis=1), 1, atol=PROBABILITY_TOLERANCE)
    return bool(is_normalized and (outputs >= 0).all())


def _convert_scores(scores: Array, method: str) -> Array:
    """Return probabilities from one-vs-rest probabilities or from logits."""
    if method != "decision_function" and scores.min() >= 0 and scores.max() <= 1:
        scores = scores + np.finfo(np.float32).tiny
        return np.asarray(scores / scores.sum(axis=1, keepdims=True))
    return from_logits(scores)


def _limit_threads(estimator: Any) -> None:
    """Use one thread, because the scheduler gives each core its own fold."""
    for child in iterate_estimators(estimator):
        if hasattr(child, "set_params"):
            # By default scikit-learn uses one thread, and the boosters use every core.
            is_sklearn = type(child).__module__.startswith("sklearn.")
            params = get_params(child)
            for name in THREAD_PARAMS & {*params, *signature(type(child)).parameters}:
                if params.get(name) or not is_sklearn:
                    child.set_params(**{name: 1})


def _find_text_column(frame: pd.DataFrame) -> str:
    names = list(frame.select_dtypes(["str", "object", "category"]))
    if len(names) != 1 or frame.shape[1] > 1:
        example = names[0] if names else "text"
        raise OofkitError(
            f"A text vectorizer reads one text column; got the columns {format_list(frame)}. "
            f"Select one with make_column_transformer((TfidfVectorizer(), {example!r}))."
        )
    return str(names[0])


def _find_catboost_columns(estimator: Any, frame: pd.DataFrame) -> list[str]:
    """Return the categorical and text columns of CatBoost, which rejects NaN and floats there."""
    columns = [
        column
        for child in iterate_estimators(estimator)
        if type(child).__module__.startswith("catboost.")
        for column in get_listed_columns(child)
    ]
    is_direct = type(estimator).__module__.startswith("catboost.")
    names = [frame.columns[c] if is_direct and not isinstance(c, str) else c for c in columns]
    return [name for name in names if name in frame]


def _format_categories(column: pd.Series) -> pd.Series:
    """Return strings that do not depend on whether missing values made the column a float."""
    strings = column.astype("str")
    if column.dtype.kind == "f":
        strings = strings.str.removesuffix(".0")
    return strings.fillna(MISSING_CATEGORY)


def fit_weighted(estimator: Any, X: Any, target: TrainingTarget, seed: int) -> None:
    """Fit `estimator` with the target's weights, or on a weighted resample if it takes none."""
    weights = target.sample_weight
    if weights is None:
        estimator.fit(X, target.y)
    elif keyword := find_weight_keyword(estimator):
        estimator.fit(X, target.y, **{keyword: weights})
    elif supports_weight_routing(estimator):
        import sklearn

        with sklearn.config_context(enable_metadata_routing=True):
            for child in iterate_estimators(estimator):
                _request_weights(child)
            estimator.fit(X, target.y, sample_weight=weights)
    else:
        indices = resample_rows(target, seed)
        is_pandas = isinstance(X, pd.DataFrame | pd.Series)
        X = X.iloc[indices].reset_index(drop=True) if is_pandas else X[indices]
        estimator.fit(X, target.y[indices])


def resample_rows(target: TrainingTarget, seed: int) -> Array:
    """Return sorted row indices in which each row recurs in proportion to its weight.

    Systematic resampling returns every row once if the weights are equal. Every class is kept.
    """
    row_count = len(target.y)
    if target.sample_weight is None:
        return np.arange(row_count)
    rng = np.random.default_rng(seed)
    order = rng.permutation(row_count)
    boundaries = np.cumsum(target.sample_weight[order], dtype=np.float64)
    positions = (np.arange(row_count) + 0.5) * (boundaries[-1] / row_count)
    indices = order[boundaries.searchsorted(positions)]
    if target.y.ndim == 1:
        required_rows = target.objective.find_required_rows(target.y)
        indices = np.r_[
            indices, required_rows[~np.isin(target.y[required_rows], target.y[indices])]
        ]
    return np.sort(indices)


def get_weights_by_index(class_weight: Mapping[Any, float], target: TrainingTarget) -> list[float]:
    """Return the weight of each class index, from weights by label. The default weight is 1."""
    if not (class_count := target.objective.class_count):
        raise OofkitError("class_weight needs a classification target. Remove the parameter.")
    labels = list(target.class_labels) or [str(index) for index in range(class_count)]
    indices = {normalize_label(label): index for index, label in enumerate(labels)}
    indices |= {label: index for index, label in enumerate(labels)}
    weights = [1.0] * len(labels)
    unknown_labels = []
    for label, weight in class_weight.items():
        index = indices.get(str(label), indices.get(normalize_label(str(label))))
        if index is None:
            unknown_labels.append(label)
        else:
            weights[index] = float(weight)
    # A rare class can be absent from a fold, so extra labels pass if all the others have a weight.
    if unknown_labels and len(class_weight) - len(unknown_labels) < len(labels):
        raise OofkitError(
            f"The keys of class_weight must be labels of the target ({format_list(labels)}); "
            f"got {format_list(unknown_labels)}."
        )
    return weights


def apply_class_weight(class_weight: Any, target: TrainingTarget) -> TrainingTarget:
    """Multiply the sample weights by `class_weight`: "balanced", or weights by label or index."""
    if class_weight is None:
        return target
    class_count = target.objective.class_count
    if class_weight == "balanced" and class_count:
        weights = len(target.y) / (class_count * np.bincount(target.y))
    elif isinstance(class_weight, list | tuple) and len(class_weight) == class_count:
        weights = np.array(class_weight, float)
    elif isinstance(class_weight, Mapping):
        weights = np.array(get_weights_by_index(class_weight, target))
    else:
        raise OofkitError(
            "class_weight needs a classification target, and must be 'balanced' or a dict of "
            f"weights by label; got {class_weight!r:.60}."
        )
    sample_weight = 1 if target.sample_weight is None else target.sample_weight
    return replace(target, sample_weight=weights[target.y] * sample_weight)


def translate_class_weights(estimator: Any, target: TrainingTarget) -> None:
    """Rekey each `class_weight` dict inside `estimator` from labels to class indices."""
    for child in iterate_estimators(estimator):
        for name, value in get_params(child).items():
            if name in CLASS_WEIGHT_PARAMS + GRID_PARAMS and isinstance(value, Mapping | list):
                child.set_params(**{name: _translate_param(name, value, target)})


def _translate_param(name: str, value: Any, target: TrainingTarget) -> Any:
    if isinstance(value, list):
        return [_translate_param(name, item, target) for item in value]
    if isinstance(value, Mapping) and name.endswith(CLASS_WEIGHT_PARAMS):
        return dict(enumerate(get_weights_by_index(value, target)))
    if isinstance(value, Mapping) and name in GRID_PARAMS:
        return {key: _translate_param(key, item, target) for key, item in value.items()}
    return value


def _request_weights(estimator: Any) -> None:
    """Route the weights to predictors and scorers. Transformers stay unweighted."""
    for method in ("fit", "score"):
        set_request = getattr(estimator, f"set_{method}_request", None)
        if set_request and "sample_weight" in signature(set_request).parameters:
            set_request(sample_weight=hasattr(estimator, "predict"))
