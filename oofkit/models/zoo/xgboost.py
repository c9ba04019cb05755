"""XGBoost."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, override

import numpy as np

from oofkit.arrays import Array
from oofkit.booster_import import import_booster
from oofkit.errors import OofkitError
from oofkit.features import FeatureMatrix
from oofkit.models.base import register_model
from oofkit.models.boosting import ALIASES, Booster
from oofkit.tasks import (
    AbsoluteError,
    AcceleratedFailureTime,
    Cox,
    Logistic,
    Quantile,
    Softmax,
    SquaredError,
    TrainingTarget,
)

MIN_SAMPLED_COLUMNS = 2
FATAL_WARNING_PATTERN = "Parameters.*|No visible GPU|not compiled.*"
"""XGBoost only warns of a misspelled parameter, or of a GPU that it cannot use."""


@register_model
class XGBoost(Booster):
    """Depth-wise boosted trees."""

    name = "xgboost"
    library = "xgboost"
    resources = replace(Booster.resources, predicted_row_cost=0.2, min_gpu_rows=50_000)
    objectives: ClassVar = {
        SquaredError: "reg:squarederror",
        AbsoluteError: "reg:absoluteerror",
        Logistic: "binary:logistic",
        Softmax: "multi:softprob",
        Quantile: lambda loss: {"objective": "reg:quantileerror", "quantile_alpha": loss.quantile},
        Cox: "survival:cox",
        AcceleratedFailureTime: "survival:aft",
    }
    logit_objectives = ("reg:logistic", "binary:logitraw", "multi:softmax")
    defaults: ClassVar = {
        "learning_rate": 0.05,
        "categories": 0,
        "max_depth": 6,
        "min_child_weight": 2,
        "subsample": 0.8,
        "colsample_bytree": 0.6,
        "reg_lambda": 3.0,
    }
    search_space: ClassVar = {
        "max_depth": (2, 10),
        "min_child_weight": (0.3, 30.0),
        "subsample": (0.6, 1.0),
        "colsample_bytree": (0.3, 0.95),
        "reg_lambda": (0.1, 30.0),
    }

    @classmethod
    @override
    def get_aliases(cls) -> Mapping[str, str]:
        return ALIASES | {"lambda": "reg_lambda", "alpha": "reg_alpha", "min_split_loss": "gamma"}

    @override
    def fit(self, X: FeatureMatrix, target: TrainingTarget) -> None:
        xgboost = import_booster("xgboost")
        if self.params["colsample_bytree"] == self.defaults["colsample_bytree"]:
            # XGBoost rounds the column count down, and deep trees on one column only overfit.
            min_fraction = min((MIN_SAMPLED_COLUMNS + 1e-3) / len(X.names), 1)
            self.params["colsample_bytree"] = max(self.params["colsample_bytree"], min_fraction)
        # A worker starts with one OpenMP thread, and the parameter `nthread` cannot exceed that.
        with xgboost.config_context(nthread=self.options.threads):
            super().fit(X, target)

    @override
    def build_dataset(self, X: FeatureMatrix, target: TrainingTarget, reference: Any = None) -> Any:
        xgboost = import_booster("xgboost")
        indices = range(len(X.names))
        labels = {"label": target.y}
        if isinstance(target.objective, AcceleratedFailureTime):
            lower, upper = target.objective.get_bounds(target.y, np.inf)
            labels = {"label_lower_bound": lower, "label_upper_bound": upper}
        return xgboost.QuantileDMatrix(
            X.values,
            **labels,
            weight=target.sample_weight,
            base_margin=target.base_margin,
            feature_types=["c" if index in self._categorical_indices else "q" for index in indices],
            enable_categorical=True,
            max_bin=self.params.get("max_bin"),
            nthread=self.options.threads,
            ref=reference,
        )

    @override
    def run_boosting(self, train: Any, validation: Any, learning_rate: float, rounds: int) -> int:
        xgboost = import_booster("xgboost")
        options = self.options
        end_round = self.end_round

        class DeadlineCallback(xgboost.callback.TrainingCallback):  # type: ignore[name-defined]
            def after_iteration(self, *_: Any) -> bool:
                return end_round()

        params = {
            "objective": self._objective,
            "learning_rate": learning_rate,
            "seed": options.seed,
            "nthread": options.threads,
            "device": options.device,
        }
        if shape := self.objective.output_shape:
            params["num_class"] = shape[0]
        callbacks: list[Any] = [DeadlineCallback()]
        if validation:
            stopping_rounds = self.get_early_stopping_rounds(learning_rate)
            callbacks.insert(
                0, xgboost.callback.EarlyStopping(rounds=stopping_rounds, save_best=True)
            )
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            self._booster = xgboost.train(
                params | self.library_params,
                train,
                rounds,
                evals=[(validation, "validation")] if validation else [],
                callbacks=callbacks,
                verbose_eval=False,
            )
        for warning in caught:
            if match := re.search(FATAL_WARNING_PATTERN, str(warning.message)):
                raise OofkitError(f"XGBoost reported: {match[0]}")
        return int(self._booster.num_boosted_rounds())

    @override
    def predict_values(self, X: FeatureMatrix, *, is_raw: bool) -> Array:
        base_margin = None
        if self._has_base_margin:  # Without one, XGBoost would add its own intercept.
            base_margin = np.zeros((len(X), *self.objective.output_shape))
        values = self._booster.inplace_predict(
            X.values, predict_type="margin" if is_raw else "value", base_margin=base_margin
        )
        return np.asarray(values, np.float64)

    @override
    def get_importance(self) -> Array:
        gains = self._booster.get_score(importance_type="total_gain")
        return np.array([gains.get(f"f{i}", 0) for i in range(self._booster.num_features())])
