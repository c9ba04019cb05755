"""The translation of Kaggle's metric names."""

import logging
from pathlib import Path

import pytest
from fake_kaggle import make_error_response
from helpers import make_tables
from kaggle_helpers import make_archive, make_competition_files

from oofkit.kaggle import fetch_metric_name

RMSE_LINK = "https://en.wikipedia.org/wiki/Root-mean-square_deviation"


@pytest.mark.parametrize(
    ("kaggle_name", "page", "expected"),
    [
        ("Roc Auc Score", "", "auc"),
        ("Categorization Accuracy", "Not RMSE.", "accuracy"),
        ("Mean Squared Log Error", "", "rmsle"),
        ("F-Score (Macro)", "", "macro_f1"),
        ("R^2 score (coefficient of determination)", "", "r2"),
        ("Mean Squared Error", "<h2>Root Mean Squared Error (RMSE)</h2>", "rmse"),
        ("Mean Squared Error", "Scored on the **root**-mean-square error.", "rmse"),
        ("Mean Squared Error", "The square root of the mean squared error.", "rmse"),
        ("Mean Squared Error", "Root Mean Squared Logarithmic Error", "rmsle"),
        ("Mean Squared Error", f"[Scored]({RMSE_LINK}) on mean squared error, not RMSE.", "mse"),
        ("Mean Squared Error", "", None),
        ("MAP@{K}", "Evaluated according to the Mean Average Precision @ 3 (MAP@3):", "map@3"),
        ("Mean Average Precision at K", "$$MAP@5 = \\frac{1}{U}$$", "map@5"),
        ("MAP@{K}", "", None),
        ("Cohen Kappa Score", "Scored on the quadratic weighted kappa.", "qwk"),
        ("Cohen Kappa Score", "Scored on Cohen's kappa.", None),
        ("F1 Score", "Scored on macro F1.", "macro_f1"),
        ("F1 Score", "Scored on F1 between predicted and expected answers.", "f1"),
        ("Custom Metric 7", "Scored on a time-weighted log loss.", None),
    ],
)
def test_fetch_metric_name_resolves_name_with_page(kaggle, kaggle_name, page, expected):
    kaggle.competition["evaluationMetric"] = kaggle_name
    kaggle.evaluation_page = page
    assert fetch_metric_name("demo") == expected


def test_fetch_metric_name_with_unknown_name_quotes_page(kaggle, caplog):
    kaggle.competition["evaluationMetric"] = "Custom Metric 7"
    kaggle.evaluation_page = "<p>Scored on a <b>stability</b> index.</p>"
    with caplog.at_level(logging.INFO, "oofkit"):
        fetch_metric_name("demo")
    assert "Scored on a stability index." in caplog.text


def test_fetch_metric_name_with_unavailable_page_does_not_guess(kaggle):
    kaggle.competition["evaluationMetric"] = "Mean Squared Error"
    kaggle.overrides["ListCompetitionPages"] = [make_error_response(404, "Not found")]
    assert fetch_metric_name("demo") is None


def test_download_with_top_k_metric_takes_k_from_sample(kaggle, cli):
    train, test, sample = make_tables("multiclass")
    sample = sample[["id"]].assign(y="low mid")
    kaggle.archives["demo"] = make_archive(make_competition_files([train, test, sample]))
    kaggle.competition["evaluationMetric"] = "MAP@{K}"
    cli("download", "demo")
    assert '"map@2"' in Path("demo/competition.toml").read_text()


@pytest.mark.parametrize("kaggle_name", ["", "Custom Metric 7"])
def test_download_with_undetermined_metric_requires_option(kaggle, cli, kaggle_name):
    kaggle.competition["evaluationMetric"] = kaggle_name
    cli("download", "demo", expected_error="--metric")
    cli("download", "demo", "--metric", "logloss")
    assert kaggle.calls.count("archive.zip") == 1
