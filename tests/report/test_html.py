"""The report: one self-contained file, in which users' names stay text."""

import base64
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from helpers import METRIC_BY_TASK, QUICK_PARAMS, create_workspace, make_tables, make_workspace

from oofkit import Candidate

MARKUP_NAME = "<script>alert($1$)</script>"


def get_figure_texts(page, title=""):
    """Return the texts in the figures whose titles start with `title`."""
    images = re.findall(rf'src="data:image/svg\+xml;base64,([^"]+)" alt="{title}', page)
    documents = (ElementTree.fromstring(base64.b64decode(image)) for image in images)
    return [text for document in documents for text in document.itertext()]


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_report_with_markup_in_column_names_is_complete_and_escaped(cli, task):
    names = {"a": MARKUP_NAME, "y": f"{MARKUP_NAME} y"}
    tables = [table.rename(columns=names) for table in make_tables(task)]
    workspace = create_workspace(tables, METRIC_BY_TASK[task])
    workspace.train_all([Candidate("lightgbm", params=QUICK_PARAMS), "knn"])
    cli("report", "--dir", "ws")
    page = (workspace.path / "report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert not re.search("https?:", page)
    for title in ("Feature importance", "Drift"):
        assert get_figure_texts(page, title).count(MARKUP_NAME) == 1
    errors_title = "Residuals" if task == "regression" else "Confusion"
    for title in (errors_title, "Calibration", "Segments", "Worst rows"):
        assert f"<h2>{title}" in page
    for title in ("Leaderboard", "Fold scores", "Correlation", "path", "importance", "Drift"):
        assert re.search(f"<h2>[^<]*{title}", page), title


def test_report_with_many_records_lists_all_and_plots_the_best():
    workspace = make_workspace("regression")
    rng = np.random.default_rng(0)
    tables = {"oof": workspace.competition.train, "test": workspace.competition.test}
    for suffix, table in tables.items():
        noise = rng.normal(size=(len(table), 60))
        np.save(f"m_{suffix}.npy", 20 + 2 * table[["a"]].to_numpy() + noise)
    workspace.add("m_oof.npy", "m_test.npy")
    page = workspace.report().read_text()
    plotted_names = {text for text in get_figure_texts(page) if re.fullmatch(r"m_\d+", text)}
    assert len(re.findall(r"<td>m_\d+<", page)) == 60
    assert 15 < len(plotted_names) < 45


def test_report_without_climb_plots_one_and_changes_no_file():
    workspace = make_workspace()
    workspace.train_all(["knn", "logistic"])
    expected_contents = {p: p.read_bytes() for p in workspace.path.rglob("*") if p.is_file()}
    report_path = workspace.report()
    contents = {p: p.read_bytes() for p in workspace.path.rglob("*") if p.is_file()}
    assert "logistic" in get_figure_texts(contents.pop(report_path).decode(), "Hill-climbing")
    assert contents == expected_contents


def test_report_with_foreign_file_leaves_it_unchanged():
    workspace = make_workspace()
    workspace.train("logistic")
    user_path = workspace.path / "report.html"
    user_path.write_text("the user's file")
    assert [workspace.report().name for _ in range(2)] == ["oofkit-report.html"] * 2
    assert user_path.read_text() == "the user's file"


def get_table_rows(page, title):
    section = page.partition(f"<h2>{title}")[2].partition("</table>")[0]
    return [row.strip().split("<td>") for row in section.split("<tr><td>")[1:]]


def test_report_finds_noisy_segment_and_wrong_label():
    train, test, sample = make_tables("regression")
    train["y"] += (train.colour == "green") * np.random.default_rng(1).normal(0, 4, len(train))
    train.loc[123, "y"] += 25
    workspace = create_workspace([train, test, sample], "rmse")
    workspace.train("logistic")
    page = workspace.report().read_text()
    assert get_table_rows(page, "Segments")[0][:2] == ["colour", "green"]
    assert get_table_rows(page, "Worst rows")[0][:2] == ["123", f"{train.y[123]:.7g}"]


def test_report_analyzes_the_features_of_the_recipe():
    train, test, sample = make_tables("regression")
    is_noisy = train.a * train.b > 0
    train["y"] += is_noisy * np.random.default_rng(1).normal(0, 4, len(train))
    workspace = create_workspace(
        [train, test.assign(b=test.a.abs() * np.sign(test.b)), sample], "rmse"
    )
    (workspace.path / "recipe.py").write_text(
        "def features(table):\n"
        "    same_size = table.a.abs() == table.b.abs()\n"
        "    return table[['a', 'b']].assign(same_sign=table.a * table.b > 0, same_size=same_size)"
    )
    workspace.train("logistic")
    page = workspace.report().read_text()
    assert get_table_rows(page, "Segments")[0][:2] == ["same_sign", "True"]
    names = [text for text in get_figure_texts(page, "Drift") if text in ("same_size", "colour")]
    assert names == ["same_size", "colour"]


def test_report_importance_omits_a_failed_model_and_keeps_long_names():
    long_name = "total_amount_of_the_previous_applications_that_were_refused"
    tables = [table.rename(columns={"a": long_name}) for table in make_tables()]
    workspace = create_workspace(tables, "auc")
    workspace.train("lightgbm", params=QUICK_PARAMS)
    workspace.train(
        "lightgbm",
        "failed",
        params=QUICK_PARAMS,
        features=lambda table: table[["b"]].add_prefix("only_"),
    )
    page = workspace.report().read_text()
    text = "".join(map(str.strip, get_figure_texts(page, "Feature importance")))
    assert long_name in text
    assert "only_b" not in text
    assert "best tree models: lightgbm." in page


def test_report_relative_metric_ranks_rows_by_relative_error():
    train, test, sample = make_tables("regression")
    train.loc[[7, 123], "y"] = [5, 45]
    workspace = create_workspace([train, test[:5], sample[:5]], "smape")
    workspace.train("logistic")
    page = workspace.report().read_text()
    assert [row[0] for row in get_table_rows(page, "Worst rows")[:2]] == ["7", "123"]
    assert "too few rows to measure it (5)" in page


def test_report_confusion_matrix_counts_oof_decisions():
    workspace = make_workspace()
    workspace.train("logistic")
    decisions = workspace.predictions("logistic").oof[:, 0] > 0.5
    expected_counts = pd.crosstab(workspace.competition.y, decisions).to_numpy().ravel()
    texts = get_figure_texts(workspace.report().read_text(), "Confusion")
    counts = [int(text) for text in texts if text.isdigit()]
    assert counts[-4:] == expected_counts.tolist()


@pytest.mark.parametrize(
    ("task", "metric", "title"),
    [("ordinal", "qwk", "Confusion matrix"), ("several", "auc", "Confusion matrix for z")],
)
def test_report_of_other_task_has_error_analysis(task, metric, title):
    workspace = make_workspace(task, metric=metric)
    workspace.train("logistic")
    assert get_figure_texts(workspace.report().read_text(), title)


def test_report_of_panel_plots_largest_series():
    dates = pd.date_range("2024-01-01", periods=140)
    table = pd.MultiIndex.from_product([dates, list("abcdef")], names=["date", "store"])
    table = table.to_frame(index=False).rename_axis("id").reset_index()
    noise = np.random.default_rng(0).normal(size=len(table))
    table["y"] = 10 * (table.id % 6 + 1) + table.date.dt.day_of_week + noise
    is_train = table.date < dates[-14]
    workspace = create_workspace([table[is_train], table[~is_train].drop(columns="y"), None], "mae")
    workspace.train("lightgbm", params=QUICK_PARAMS)
    page = workspace.report().read_text()
    assert re.findall(r"<h2>Forecast for store (\w)", page) == list("fedc")
    assert {"actual", "backtest", "forecast"} <= set(get_figure_texts(page, "Forecast"))
