"""Metrics, with their training scales, decision rules and derivatives."""

# Importing these modules registers their metrics.
from oofkit.metrics import auc, classification, correlation, probability, regression  # noqa: F401
from oofkit.metrics.base import Array, DecisionRule, DerivativeFunction, Metric, ScoringTarget
from oofkit.metrics.custom import custom_metric
from oofkit.metrics.registry import METRICS, find_metric, list_metric_names, register_metric
from oofkit.metrics.targets import BINARY_CLASS_COUNT, TargetSchema, TaskType

__all__ = [
    "BINARY_CLASS_COUNT",
    "METRICS",
    "Array",
    "DecisionRule",
    "DerivativeFunction",
    "Metric",
    "ScoringTarget",
    "TargetSchema",
    "TaskType",
    "custom_metric",
    "find_metric",
    "list_metric_names",
    "register_metric",
]
