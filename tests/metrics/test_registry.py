"""Metric names, including Kaggle's."""

import pytest

from oofkit import OofkitError
from oofkit.metrics import METRICS, find_metric, register_metric

METRIC_BY_ALIAS = {
    "Roc Auc Score": "auc",
    "Area Under Receiver Operating Characteristic Curve": "auc",
    "Mean Columnwise Area Under Receiver Operating Characteristic Curve": "auc",
    "AUC": "auc",
    "MCAUC": "auc",
    "Categorization Accuracy": "accuracy",
    "Root Mean Squared Logarithmic Error": "rmsle",
    "Mean Columnwise Root Mean Squared Logarithmic Error": "rmsle",
    "Mean Squared Log Error": "rmsle",
    "RMSLE": "rmsle",
    "Root Mean Squared Error": "rmse",
    "Mean Columnwise Root Mean Squared Error": "rmse",
    "MCRMSE": "rmse",
    "Mean Squared Error": "mse",
    "Log Loss": "logloss",
    "Multiclass Loss": "logloss",
    "Mean Columnwise Log Loss": "logloss",
    "Balanced Log Loss": "balanced_logloss",
    "Mean Absolute Error": "mae",
    "Normalized Gini Index": "gini",
    "MAP@3": "map@3",
    "MAP@100": "map@100",
    "QuadraticWeightedKappa": "qwk",
    "MacroFScore": "macro_f1",
    "F-Score (Macro)": "macro_f1",
    "F-Score (Micro)": "micro_f1",
    "MicroF1": "micro_f1",
    "Mean F-Score": "samples_f1",
    "F1": "f1",
    "F2": "fbeta@2",
    "F0.5 score": "fbeta@0.5",
    "fbeta@1.5": "fbeta@1.5",
    "fbeta@15": "fbeta@15",
    "pinball@.1": "pinball@0.1",
    "R²": "r2",
    "R^2 score (coefficient of determination)": "r2",
    "Root Mean Square Percentage Error": "rmspe",
    "SpearmanR": "spearman",
}


@pytest.mark.parametrize(("alias", "name"), METRIC_BY_ALIAS.items())
def test_find_metric_alias_returns_metric(alias, name):
    assert find_metric(alias).name == name


@pytest.mark.parametrize("name", ["Cohen Kappa Score", "F-beta", "MAP@{K}", "Squared Error", ""])
def test_find_metric_ambiguous_name_is_refused(name):
    with pytest.raises(OofkitError, match=r"Unknown metric.*Choose from.*auc.*rmse"):
        find_metric(name)


@pytest.mark.parametrize("name", ["map@0", "map@2.5", "pinball@1", "fbeta@0", len])
def test_find_metric_invalid_parameter_is_named(name):
    with pytest.raises(OofkitError, match=r"must be .*; got "):
        find_metric(name)


def test_register_metric_duplicate_name_is_refused():
    with pytest.raises(OofkitError, match="exists already"):
        register_metric(METRICS["auc"])
