"""Metrics, with their training scales, decision rules and derivatives."""

# Importing these modules registers their metrics.
from oofkit.metrics import auc, classification, concordance, probability, regression  # noqa: F401
from oofkit.metrics.base import (
    METRICS,
    DecisionRule,
    DerivativeFunction,
    Metric,
    ScoringTarget,
    find_metric,
    list_metric_names,
    register_metric,
)
from oofkit.metrics.custom import custom_metric

__all__ = [
    "METRICS",
    "DecisionRule",
    "DerivativeFunction",
    "Metric",
    "ScoringTarget",
    "custom_metric",
    "find_metric",
    "list_metric_names",
    "register_metric",
]
