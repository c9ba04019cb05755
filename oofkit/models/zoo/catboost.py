"""CatBoost."""

from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, ClassVar, override

import numpy as np
import pandas as pd

from oofkit.arrays import Array
from oofkit.features import FeatureMatrix
from oofkit.models.base import register_model
from oofkit.models.boosting import ALIASES, Booster
from oofkit.tasks import (
    AbsoluteError,
    AcceleratedFailureTime,
    Logistic,
    Quantile,
    Softmax,
    SquaredError,
    TrainingTarget,
)

ROUND_DEPENDENT_PARAMS = ("leaf_estimation_iterations", "max_ctr_complexity")
"""CatBoost changes the defaults of these when it is asked for fewer than 200 rounds."""


@register_model
class CatBoost(Booster):
    """Symmetric boosted trees."""

    name = "catboost"
    library = "catboost"
    resources = replace(Booster.resources, min_gpu_rows=50_000)
    objectives: ClassVar = {
        SquaredError: "RMSE",
        AbsoluteError: "MAE",
        Logistic: "Logloss",
        Softmax: "MultiClass",
        Quantile: lambda loss: {"objective": f"Quantile:alpha={loss.quantile}"},
        # Its Cox loss is omitted, because it is worse than chance on rows sorted by time.
        AcceleratedFailureTime: "SurvivalAft",
    }
    logit_objectives = ("CrossEntropy", "Focal")
    defaults: ClassVar = {
        "learning_rate": 0.06,
        "categories": None,
        "depth": 6,
        "one_hot_max_size": 64,
        "border_count": 128,
        "rsm": 0.6,
    }
    search_space: ClassVar = {
        "depth": (3, 8),
        "l2_leaf_reg": (1.0, 20.0),
        "random_strength": (0.1, 3.0),
    }

    @classmethod
    @override
    def get_aliases(cls) -> Mapping[str, str]:
        return ALIASES | {
            "loss_function": "objective",
            "od_wait": "early_stopping_rounds",
            "max_bin": "border_count",
            "max_depth": "depth",
            "colsample_bylevel": "rsm",
            "reg_lambda": "l2_leaf_reg",
            "class_weights": "class_weight",
        }

    @property
    @override
    def is_interruptible(self) -> bool:
        """CatBoost supports no callbacks on a GPU."""
        return self.options.device == "cpu"

    @override
    def build_dataset(self, X: FeatureMatrix, target: TrainingTarget, reference: Any = None) -> Any:
        import catboost

        y = target.y
        if isinstance(target.objective, AcceleratedFailureTime):
            y = np.column_stack(target.objective.get_bounds(y, -1))
        return catboost.Pool(
            self._build_frame(X),
            y,
            cat_features=self._categorical_indices,
            weight=target.sample_weight,
            baseline=target.base_margin,
            thread_count=self.options.threads,
        )

    @override
    def run_boosting(self, train: Any, validation: Any, learning_rate: float, rounds: int) -> int:
        import catboost

        params = {
            "loss_function": self._objective,
            "learning_rate": learning_rate,
            "iterations": rounds,
            "random_seed": self.options.seed,
            "thread_count": self.options.threads,
            "allow_writing_files": False,
            "logging_level": "Silent",
        } | self.library_params
        if self.options.device == "cuda":
            # On a GPU it cannot sample columns, and its default boosting type is slower.
            params = {"boosting_type": "Plain"} | params | {"task_type": "GPU", "rsm": 1}
            if "subsample" in params:  # The default there, Bayesian, refuses it.
                params.setdefault("bootstrap_type", "Bernoulli")
        callback = SimpleNamespace(after_iteration=lambda _: not self.end_round())
        stopping_rounds = self.get_early_stopping_rounds(learning_rate)
        self._booster = catboost.CatBoost(params).fit(
            train,
            eval_set=validation,
            early_stopping_rounds=None if validation is None else stopping_rounds,
            callbacks=[callback] if self.is_interruptible else None,
        )
        return int(self._booster.tree_count_)

    @override
    def predict_values(self, X: FeatureMatrix, *, is_raw: bool) -> Array:
        has_log_link = str(self._objective).startswith(("Poisson", "Tweedie"))
        prediction_type = "Exponent" if has_log_link and not is_raw else "RawFormulaVal"
        return np.asarray(
            self._booster.predict(
                self._build_frame(X), prediction_type, thread_count=self.options.threads
            )
        )

    @override
    def get_importance(self) -> Array:
        return np.asarray(self._booster.feature_importances_)

    @override
    def get_effective_params(self) -> dict[str, Any]:
        resolved = self._booster.get_all_params()
        pinned = {name: resolved[name] for name in ROUND_DEPENDENT_PARAMS if name in resolved}
        return super().get_effective_params() | pinned

    def _build_frame(self, X: FeatureMatrix) -> pd.DataFrame:
        dtypes = dict.fromkeys(self._categorical_indices, np.int32)
        return pd.DataFrame(X.values, copy=False).astype(dtypes)
