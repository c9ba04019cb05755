"""The candidates that a search considers for a forecast."""

from collections.abc import Mapping
from typing import Any, NamedTuple

_BOOSTER = {"rounds": 120, "learning_rate": 0.08}
_RANDOM = {"extra_trees": True, "num_leaves": 48}
_RESIDUAL = {"start_from": "seasonal-linear"}


class ForecastCandidate(NamedTuple):
    """A candidate in JSON values. `options` are other fields of `Candidate`.

    `relative_cost` is the approximate seconds for one fold of 5,000 rows and 20 columns.
    """

    name: str
    model: str
    relative_cost: float
    params: Mapping[str, Any] = {}
    options: Mapping[str, Any] = {}


def list_forecast_candidates() -> list[ForecastCandidate]:
    """Return the candidates in the order in which to fit them: cheap and accurate ones first."""
    return [
        ForecastCandidate("seasonal-linear", "seasonal-linear", 0.02),
        ForecastCandidate("lightgbm-residual", "lightgbm", 0.4, _BOOSTER, _RESIDUAL),
        ForecastCandidate("lightgbm-lags", "lightgbm", 0.4, _BOOSTER | _RANDOM),
        ForecastCandidate("seasonal-naive", "seasonal-naive", 0.01),
        ForecastCandidate("xgboost-residual", "xgboost", 0.6, _BOOSTER, _RESIDUAL),
        ForecastCandidate("seasonal-linear-flat", "seasonal-linear", 0.02, {"drift": 0.0}),
        ForecastCandidate("logistic-lags", "logistic", 0.05),
        ForecastCandidate("catboost-lags", "catboost", 1.0, _BOOSTER | {"rounds": 300}),
    ]
