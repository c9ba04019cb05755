"""LightGBM."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any, ClassVar, override

import numpy as np

from oofkit.arrays import Array
from oofkit.booster_import import import_booster
from oofkit.errors import OofkitError, make_unknown_name_error
from oofkit.features import FeatureMatrix
from oofkit.models.base import FitOptions, register_model
from oofkit.models.boosting import ALIASES, RESERVED_PARAMS, Booster
from oofkit.tasks import (
    AbsoluteError,
    Logistic,
    Quantile,
    Softmax,
    SquaredError,
    TrainingTarget,
)


@register_model
class LightGBM(Booster):
    """Leaf-wise boosted trees."""

    name = "lightgbm"
    library = "lightgbm"
    resources = replace(Booster.resources, predicted_row_cost=0.6)
    objectives: ClassVar = {
        SquaredError: "l2",
        AbsoluteError: "l1",
        Logistic: "binary",
        Softmax: "multiclass",
        Quantile: lambda loss: {"objective": "quantile", "alpha": loss.quantile},
    }
    logit_objectives = ("softmax", "cross_entropy", "xentropy")
    defaults: ClassVar = {
        "learning_rate": 0.04,
        "categories": 64,
        "num_leaves": 24,
        "min_data_in_leaf": 15,
        "feature_fraction": 0.6,
        "bagging_fraction": 0.85,
        "bagging_freq": 1,
        "lambda_l2": 2.0,
        "min_data_per_group": 30,
        "cat_smooth": 20,
    }
    search_space: ClassVar = {
        "num_leaves": (4, 160),
        "min_data_in_leaf": (3, 100),
        "feature_fraction": (0.25, 0.95),
        "lambda_l2": (0.05, 30.0),
        "extra_trees": [False, True],
    }

    def __init__(self, params: Mapping[str, Any], options: FitOptions) -> None:
        params = self.resolve_aliases(params)
        # With an L2 penalty DART can find no split, and then leaves its dropped trees negated.
        if params.get("boosting") == "dart":
            params.setdefault("lambda_l2", 0)
        if "goss" in (params.get("boosting"), params.get("data_sample_strategy")):
            params.setdefault("bagging_freq", 0)
        super().__init__(params, options)

    @classmethod
    @override
    def get_aliases(cls) -> Mapping[str, str]:
        return _load_aliases()

    @classmethod
    @override
    def resolve_aliases(cls, params: Mapping[str, Any]) -> dict[str, Any]:
        return dict(params) if cls._has_canonical_names(params) else super().resolve_aliases(params)

    @classmethod
    @override
    def validate_params(cls, params: Mapping[str, Any]) -> None:
        """Reject unknown names, which LightGBM only logs."""
        super().validate_params(params)
        if cls._has_canonical_names(params):
            return
        valid_names = {*cls.get_aliases().values(), *RESERVED_PARAMS}
        for name in cls.resolve_aliases(params).keys() - valid_names:
            raise make_unknown_name_error("parameter of lightgbm", name, valid_names)
        if params.get("sigmoid", 1) != 1:
            raise OofkitError(f"sigmoid must be 1, as it rescales logits; got {params['sigmoid']}.")

    @override
    def build_dataset(self, X: FeatureMatrix, target: TrainingTarget, reference: Any = None) -> Any:
        lightgbm = import_booster("lightgbm")
        return lightgbm.Dataset(
            X.values,
            target.y,
            weight=target.sample_weight,
            init_score=target.base_margin,
            reference=reference,
            categorical_feature=self._categorical_indices,
            params=self._build_params(),
        )

    @override
    def run_boosting(self, train: Any, validation: Any, learning_rate: float, rounds: int) -> int:
        lightgbm = import_booster("lightgbm")

        def stop_at_deadline(state: Any) -> None:
            if self.end_round():
                raise lightgbm.EarlyStopException(state.iteration, state.evaluation_result_list)

        callbacks: list[Any] = [stop_at_deadline]
        if validation:
            stopping_rounds = self.get_early_stopping_rounds(learning_rate)
            callbacks.append(lightgbm.early_stopping(stopping_rounds, verbose=False))
        self._booster = lightgbm.train(
            self._build_params() | {"learning_rate": learning_rate},
            train,
            rounds,
            valid_sets=[validation] if validation else None,
            callbacks=callbacks,
        )
        return int(self._booster.current_iteration())

    @override
    def predict_values(self, X: FeatureMatrix, *, is_raw: bool) -> Array:
        threads = self.options.threads
        return np.asarray(self._booster.predict(X.values, raw_score=is_raw, num_threads=threads))

    @override
    def get_importance(self) -> Array:
        return np.asarray(self._booster.feature_importance("gain"))

    @classmethod
    def _has_canonical_names(cls, params: Mapping[str, Any]) -> bool:
        """Return whether all names are known without LightGBM, which is slow to import."""
        return params.keys() <= {
            *cls.defaults,
            *cls.search_space,
            *RESERVED_PARAMS,
            "bin_construct_sample_cnt",
        }

    def _build_params(self) -> dict[str, Any]:
        return {
            "objective": self._objective,
            "num_class": math.prod(self.objective.output_shape),
            "seed": self.options.seed,
            "num_threads": self.options.threads,
            "deterministic": True,
            "force_col_wise": True,
            "verbosity": -1,
        } | self.library_params


@cache
def _load_aliases() -> dict[str, str]:
    config_aliases = import_booster("lightgbm").basic._ConfigAliases
    config_aliases.get("seed")  # The first call fills `aliases`.
    aliases = ALIASES | {
        "num_iterations": "rounds",
        "early_stopping_round": "early_stopping_rounds",
    }
    return aliases | {
        alias: aliases.get(canonical_name, canonical_name)
        for canonical_name, names in (config_aliases.aliases or {}).items()
        for alias in names
    }
