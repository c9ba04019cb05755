"""The history, backtests and forecast of a forecasting competition's largest series."""

from collections.abc import Iterator
from typing import Any

import matplotlib.dates
import numpy as np
import pandas as pd

from oofkit.competition import Competition
from oofkit.forecasting.panel import encode_series
from oofkit.report import plots
from oofkit.report.plots import Section
from oofkit.store import Predictions, RecordKind

MAX_PLOTTED_SERIES = 4  # About one screen of figures.
MAX_HISTORY_STEPS = 2000  # More than a figure has pixels.
HISTORY_COLOR = "#9aa3b0"


def make_forecast_sections(competition: Competition, predictions: Predictions) -> Iterator[Section]:
    """Yield one figure for each of the series with the largest mean absolute first target."""
    if not (key_columns := competition.evaluator.targets[0].key_columns):
        return
    *columns, time_column = key_columns
    train_row_count = len(competition.train)
    rows = competition.table.iloc[: train_row_count + len(competition.test)]
    values = pd.DataFrame(
        {
            "series": encode_series(rows, columns),
            "time": rows[time_column].to_numpy(),
            "actual": pd.Series(competition.evaluator.y[:, 0]),
            "predicted": np.concatenate([predictions.oof[:, 0], predictions.test[:, 0]]),
            "fold": pd.Series(competition.folds),
            "is_test": np.arange(len(rows)) >= train_row_count,
        },
        index=range(len(rows)),
    )
    forecast_series = values.series[values.is_test].unique()
    levels = values.actual.abs().groupby(values.series).mean()
    for series_id in levels[forecast_series].nlargest(MAX_PLOTTED_SERIES).index:
        series = values[values.series == series_id].sort_values("time")
        label = ", ".join(f"{name} {rows[name].iloc[series.index[0]]}" for name in columns)
        yield Section(
            f"Forecast for {label}" if label else "Forecast",
            "Each backtest predicts from the dashed line before it.",
            _plot_series(series, competition.evaluator.targets[0].name),
        )


def _plot_series(series: pd.DataFrame, target_name: str) -> str:
    axes = plots.create_axes()
    history = series[~series.is_test].tail(MAX_HISTORY_STEPS)
    forecast = series[series.is_test]
    axes.plot(history.time, history.actual, color=HISTORY_COLOR, linewidth=0.8, label="actual")
    line_style: dict[str, Any] = {"linewidth": 0.6, "marker": ".", "markersize": 1, "alpha": 0.6}
    for index, (_, backtest) in enumerate(history[history.fold >= 0].groupby("fold")):
        axes.axvline(backtest.time.iloc[0], color=HISTORY_COLOR, linestyle="--", linewidth=0.7)
        axes.plot(
            backtest.time,
            backtest.predicted,
            color=plots.COLORS[RecordKind.MODEL],
            label=None if index else "backtest",
            **line_style,
        )
    color = plots.COLORS[RecordKind.ENSEMBLE]
    axes.plot(forecast.time, forecast.predicted, color=color, label="forecast", **line_style)
    if series.time.dtype.kind == "M":
        locator = axes.xaxis.get_major_locator()
        axes.xaxis.set_major_formatter(matplotlib.dates.ConciseDateFormatter(locator))
    axes.set_ylabel(plots.truncate_label(target_name))
    axes.figure.legend(loc="outside upper center", ncols=3)
    return plots.to_data_url(axes)
