"""A user's estimator as a `Model`, and the reading of any estimator's outputs."""

import re
from collections.abc import Mapping
from inspect import signature
from typing import Any, override

import numpy as np
import pandas as pd

from oofkit.errors import OofkitError, format_list, make_unknown_name_error
from oofkit.features import (
    FeatureMatrix,
    NumericPreprocessor,
    TrainingTarget,
    clone_estimator,
    set_random_state,
)
from oofkit.metrics import BINARY_CLASS_COUNT, Array
from oofkit.metrics.probability import from_logits
from oofkit.models import introspection
from oofkit.models.base import FitOptions, Model
from oofkit.models.weighting import fit_weighted, translate_class_weights

PROBABILITY_TOLERANCE = 1e-3
THREAD_PARAMS = {"n_jobs", "thread_count"}
MISSING_CATEGORY = "(missing)"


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
        self.accepts_sparse = introspection.accepts_sparse(self._estimator)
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
        self._class_count = target.class_count
        if isinstance(X, FeatureMatrix):
            impute = not introspection.accepts_nan(estimator)
            self._preprocessor = NumericPreprocessor("none", impute=impute).fit(X)
        elif introspection.takes_text(estimator):
            self._text_column = _find_text_column(X)
        else:
            self._string_columns = _find_catboost_columns(estimator, X)
        fit_weighted(estimator, self._prepare_input(X), target, self.options.seed)

    @override
    def predict(self, X: FeatureMatrix | pd.DataFrame) -> Array:
        return predict_outputs(self._estimator, self._prepare_input(X), self._class_count)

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


def predict_outputs(estimator: Any, X: Any, class_count: int, *, labels: bool = False) -> Array:
    """Predict with a fitted estimator, in the shape that `Model.predict` returns.

    Parameters
    ----------
    estimator : object
        Its `predict_proba`, `decision_function` or `predict` is called, in that order of priority.
    X : array-like of shape (rows, columns)
        The estimator's input.
    class_count : int
        Number of classes, or 0 for regression.
    labels : bool, default=False
        Return the decisions of `predict`, one-hot encoded, instead of probabilities.
    """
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
    for child in introspection.iterate_estimators(estimator):
        if hasattr(child, "set_params"):
            # By default scikit-learn uses one thread, and the boosters use every core.
            is_sklearn = type(child).__module__.startswith("sklearn.")
            params = introspection.get_params(child)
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
        for child in introspection.iterate_estimators(estimator)
        if type(child).__module__.startswith("catboost.")
        for column in introspection.get_listed_columns(child)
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
