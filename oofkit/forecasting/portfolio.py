"""The candidates that a search considers for a forecast."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from oofkit.forecasting.window_models import CONTEXT_HORIZONS

# Chronos reads five years of days if that takes a minute, and otherwise three weeks of hours.
MAX_FEW_SERIES = 100
LONG_CONTEXT = 2048
SHORT_CONTEXT = 512
# Measured for Chronos-2 on one core. A series has two more tokens than its steps fill.
TOKEN_STEPS = 16
TOKEN_SECONDS = 0.004
IMPORT_SECONDS = 3  # For each fold. A worker pays about twice as much, once.
BOLT_SPEEDUP = 3

_BOOSTER = {"rounds": 120, "learning_rate": 0.08}
_RANDOM = {"extra_trees": True, "num_leaves": 48}
_SMALL_BOOSTER = _RANDOM | {"rounds": 80, "learning_rate": 0.1, "max_bin": 63, "bagging_freq": 0}
_SAMPLED = {"max_rows": 40_000}
_RESIDUAL = {"start_from": "seasonal-linear"}
_LONG_MLP = {"steps": 1000, "decay": 0.3, "windows": 30_000, "differences": True}


class ForecastCandidate(NamedTuple):
    """A candidate in JSON values. `options` are other fields of `Candidate`.

    `relative_cost` is the approximate seconds for one fold of 5,000 rows and 20 columns.
    """

    name: str
    model: str
    relative_cost: float
    params: Mapping[str, Any] = {}
    options: Mapping[str, Any] = {}


def list_forecast_candidates(task: Any, table_cost: float) -> list[ForecastCandidate]:
    """Return the candidates of a `ForecastTask`, in order: cheap and accurate ones first.

    `table_cost` is the factor by which the search multiplies each `relative_cost`.
    """
    context = {"context": LONG_CONTEXT if task.series_count <= MAX_FEW_SERIES else SHORT_CONTEXT}
    token_count = (
        min(task.panel.validated_steps, context["context"]) + task.panel.horizon
    ) / TOKEN_STEPS + 2
    chronos_cost = (IMPORT_SECONDS + TOKEN_SECONDS * token_count * task.series_count) / table_cost
    bolt_params = context | {"model": "amazon/chronos-bolt-small"}
    candidates = [
        ForecastCandidate("theta", "theta", 0.015),
        ForecastCandidate("window-linear", "window-linear", 0.01),
        ForecastCandidate("seasonal-linear", "seasonal-linear", 0.02),
        ForecastCandidate("lightgbm-small", "lightgbm", 0.2, _SMALL_BOOSTER, _SAMPLED),
        ForecastCandidate("window-mlp", "window-mlp", 0.04),
        ForecastCandidate("damped-trend", "damped-trend", 0.015),
        ForecastCandidate("seasonal-naive", "seasonal-naive", 0.01),
        ForecastCandidate("window-mlp-differences", "window-mlp", 0.15, _LONG_MLP),
        ForecastCandidate("lightgbm-residual", "lightgbm", 0.4, _BOOSTER, _RESIDUAL),
        ForecastCandidate("chronos", "chronos", chronos_cost, context),
        ForecastCandidate("lightgbm-lags", "lightgbm", 0.4, _BOOSTER | _RANDOM),
        ForecastCandidate("xgboost-residual", "xgboost", 0.6, _BOOSTER, _RESIDUAL),
        ForecastCandidate("chronos-bolt", "chronos", chronos_cost / BOLT_SPEEDUP, bolt_params),
        ForecastCandidate("seasonal-linear-flat", "seasonal-linear", 0.02, {"drift": 0.0}),
        ForecastCandidate("logistic-lags", "logistic", 0.05),
        ForecastCandidate("catboost-lags", "catboost", 1.0, _BOOSTER | {"rounds": 300}),
    ]
    # In a shorter history all windows overlap, so a window model would learn one period by heart.
    has_windows = task.panel.validated_steps >= CONTEXT_HORIZONS * task.panel.horizon
    return [c for c in candidates if has_windows or not c.model.startswith("window")]
