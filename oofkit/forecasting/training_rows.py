"""Adjust a forecast's training file: add its omitted zeros, and bound its history."""

import copy
from dataclasses import replace

import numpy as np
import pandas as pd

from oofkit.arrays import Array
from oofkit.competition.readers import FrameTable, SourceTable, TableFile, build_typed_frame
from oofkit.competition.settings import FoldSettings, Settings
from oofkit.errors import OofkitError
from oofkit.forecasting.panel import Frequency, encode_series, mask_outlying_steps
from oofkit.paths import SETTINGS_FILENAME

MIN_UNIT_COUNT_FRACTION = 0.05  # Counts that are 1 this often would also be 0 at times.


def lacks_zeros(y: Array) -> bool:
    """Return whether `y` holds counts that are often 1 and never 0, or their `log1p`."""
    values = y[~np.isnan(y)]
    return any(
        np.allclose(counts, counts.round())
        and counts.round().min() == 1
        and np.isclose(counts, 1).mean() >= MIN_UNIT_COUNT_FRACTION
        for counts in (values, np.expm1(np.minimum(values, np.log(np.finfo(np.float32).max))))
    )


def select_latest_rows(
    train: SourceTable, test: SourceTable, max_rows: int, date_order: str | None
) -> SourceTable:
    """Return train's latest whole steps within `max_rows`, or `train` unless test follows it."""
    names = [name for name, column in test.column_names.items() if column]
    future = build_typed_frame([test], names, date_order).frame[names]
    counts = future.nunique().sort_values(ascending=False, kind="stable")
    # The finest column is the time, unless no series share its values, as with an id.
    for name in counts.index[counts <= len(future) / 2]:
        if future[name].dtype.kind not in "Mi":
            continue
        column = build_typed_frame([train, test], [name], date_order).frame[name]
        times = column[: len(train.table)]
        if times.max() < column[len(times) :].min():
            totals = times.value_counts().sort_index(ascending=False).cumsum()
            file = copy.copy(train.file)
            file.row_mask = (times >= totals.index[totals <= max_rows].min()).to_numpy()
            if file.row_mask.any():
                return replace(train, file=file, table=train.table.filter(file.row_mask))
    return train


def add_zero_rows(train: SourceTable, folds: FoldSettings, settings: Settings) -> TableFile:
    """Return `train` and then a row with targets of 0 for each absent step after a series' first.

    A column with one value per step gets that value. Any other repeats the series' previous row,
    since a missing value would reveal the target. The new rows have negative ids.
    """
    file = train.file
    time_name = str(folds.column)
    names = [*(folds.series or ()), time_name]
    if not folds.frequency or not set(names) <= set(file.columns):
        raise OofkitError(
            f"The absent rows of {file.name} seem to be zeros, but it lacks one of the columns "
            f"{names} or a frequency. Add those rows. If they are unknown, set folds = {{ kind = "
            f'"time", column = "{time_name}", horizon = {folds.horizon} }} in {SETTINGS_FILENAME}.'
        )
    typed = build_typed_frame([train], names, settings.date_order).frame
    frequency = Frequency.parse(folds.frequency)
    steps = pd.Series(mask_outlying_steps(frequency.compute_steps(typed[time_name]))).dropna()
    steps = (steps - steps.min()).astype(int)
    series = encode_series(typed, names[:-1])[steps.index]
    row_indices = np.full((series.max() + 1, steps.max() + 1), np.nan)
    row_indices[series, steps] = steps.index
    previous_indices = pd.DataFrame(row_indices).ffill(axis=1).to_numpy()
    is_absent = np.isnan(row_indices) & ~np.isnan(previous_indices)
    absent_steps = np.nonzero(is_absent)[1]

    frame = file.read(file.columns).to_pandas()
    added = frame.iloc[previous_indices[is_absent].astype(int)].reset_index(drop=True)
    by_step = frame.groupby(steps)
    for name in frame.columns[by_step.nunique(dropna=False).max() == 1]:
        values = by_step[name].first()
        is_known = np.isin(absent_steps, values.index)
        added.loc[is_known, name] = values[absent_steps[is_known]].to_numpy()
    first_time = typed[time_name][steps.idxmin()]
    added[time_name] = frequency.list_times(first_time, steps.max() + 1)[absent_steps]
    added[settings.target] = "0"
    if settings.id in frame and settings.id != time_name:
        added[settings.id] = (-1 - added.index).astype("str")
    frame[time_name] = typed[time_name]
    return FrameTable(pd.concat([frame, added], ignore_index=True), file.name)
