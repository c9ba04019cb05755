"""Read a training table with one column per time step as one row per series and step."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from oofkit.competition.readers import FrameTable, TableFile, normalize_name, resolve_column_name
from oofkit.competition.readers.dates import parse_dates
from oofkit.errors import OofkitError, format_list

FREQUENCY_STEPS = 10  # Enough to show weekends. An earlier gap does not matter.
_NUMBER_PATTERN = re.compile(r"(?i)((?:d|day|w|week|m|month|t)[ _]?)(\d+)")
_DATE_PATTERN = re.compile(r"\d+([-/.]\d+){1,2}([ T][\d:]+)?")


class MeltedTables(NamedTuple):
    """Tables with one row per series and step. `test` replaces a sample that is wide too."""

    train: TableFile
    test: TableFile | None


def melt_wide_tables(
    train: TableFile, test: TableFile | None, sample: TableFile | None, date_order: str | None
) -> MeltedTables | None:
    """Return long tables if most columns of `train` are dates or numbered steps, as `d_17` is."""
    names = [n for n in train.columns if _NUMBER_PATTERN.fullmatch(n) or _DATE_PATTERN.fullmatch(n)]
    # A column that test or the sample has too is a feature or a target.
    shared_names = {name for file in (test, sample) if file for name in file.columns}
    if 2 * len(names) <= len(train.columns) or not shared_names.isdisjoint(names):
        return None
    key_names = [name for name in train.columns if name not in names]
    steps = _parse_step_names(names, date_order, train.name)
    if test:
        first_row = test.read(test.columns)[:1].to_pylist()[0]
        date_names = [n for n, cell in first_row.items() if _DATE_PATTERN.fullmatch(cell or "")]
        date_names = [name for name in date_names if not resolve_column_name(name, key_names)]
        if not date_names or "date" not in steps:
            return None
        steps.columns = date_names[:1]
    elif not sample:
        raise OofkitError(
            f"{train.name} has one column per day or other time step, and no file says which "
            "steps to forecast. Add sample_submission.csv, with one column for each of them."
        )
    cells = train.read(key_names).to_pandas()
    keys = cells[key_names]
    values = cells[names].to_numpy().ravel()
    if test or not sample or (rows := _find_sample_rows(keys, sample)) is None:
        target_name = sample.columns[-1] if sample else "value"
        frame = _repeat_rows(keys, steps).assign(**{target_name: values})
        return MeltedTables(FrameTable(frame, train.name), None)
    future_names = [name for name in sample.columns if not resolve_column_name(name, key_names)]
    future_steps = _continue_steps(steps, future_names, date_order, sample.name)
    keys = keys.rename(columns=lambda name: "series" if normalize_name(name) == "id" else name)
    test_frame = _repeat_rows(keys.iloc[rows], future_steps)
    test_frame.index += len(values)
    return MeltedTables(
        FrameTable(_repeat_rows(keys, steps).assign(value=values).rename_axis("id"), train.name),
        FrameTable(test_frame.rename_axis("id"), sample.name),
    )


def _parse_step_names(names: list[str], date_order: str | None, filename: str) -> pd.DataFrame:
    """Return each name's `date`, or else its `step` and the name, which a calendar may list."""
    matches = list(filter(None, map(_NUMBER_PATTERN.fullmatch, names)))
    if len(matches) == len(names) and len({match[1] for match in matches}) == 1:
        numbers = [int(match[2]) for match in matches]
        return pd.DataFrame({"step": numbers, matches[0][1].rstrip(" _"): names})
    if (dates := parse_dates(pa.array(names), date_order, f"the header of {filename}")) is None:
        raise OofkitError(
            f"The columns {format_list([names[0], names[-1]])} and others of {filename} are not "
            "one sequence of time steps. Reshape it to one row per series and step, as "
            "pandas.melt does."
        )
    return pd.DataFrame({"date": dates.to_pandas()})


def _continue_steps(
    steps: pd.DataFrame, names: list[str], date_order: str | None, filename: str
) -> pd.DataFrame:
    """Return the later steps that `names` are, or for names such as `F1` the next ones."""
    times = steps.iloc[:, 0].sort_values()
    pattern = _DATE_PATTERN if "date" in steps else _NUMBER_PATTERN
    if all(map(pattern.fullmatch, names)):
        named_steps = _parse_step_names(names, date_order, filename)
        if named_steps.columns.equals(steps.columns):
            return named_steps
    if "step" in steps:
        numbers = times.iloc[-1] + 1 + np.arange(len(names))
        prefix = steps.iloc[0, 1].rstrip("0123456789")
        return _parse_step_names([f"{prefix}{number}" for number in numbers], None, filename)
    with pd.option_context({"future.infer_freq_returns_offset": True}):
        frequency = (
            pd.infer_freq(times[-FREQUENCY_STEPS:]) if len(times) >= FREQUENCY_STEPS else None
        )
    if frequency is None:
        raise OofkitError(
            f"The dates in train's header are few or irregular, so those of "
            f"{format_list(names, 2)} in {filename} are unknown. Name these columns by their dates."
        )
    dates = pd.date_range(times.iloc[-1], periods=len(names) + 1, freq=frequency)
    return pd.DataFrame({"date": dates[1:]})


def _find_sample_rows(keys: pd.DataFrame, sample: TableFile) -> np.ndarray | None:
    """Return the row of `keys` for each row of `sample`, or None unless it has one per series."""
    columns = {n: key for n in sample.columns if (key := resolve_column_name(n, list(keys)))}
    if not columns or list(columns) != sample.columns[: len(columns)]:
        return None
    requested = pd.MultiIndex.from_frame(sample.read(columns, columns).to_pandas())
    if not requested.is_unique:
        return None
    available = pd.MultiIndex.from_frame(keys[list(columns.values())])
    if not available.is_unique or not requested.isin(available).all():
        raise OofkitError(
            f"Each {format_list(columns)} of {sample.name} must be in exactly one row of train, "
            "which has one column per time step. Delete the other rows."
        )
    return np.asarray(available.get_indexer(requested))


def _repeat_rows(keys: pd.DataFrame, steps: pd.DataFrame) -> pd.DataFrame:
    """Return every step of the first series, then of the second, and so on."""
    strings = dict.fromkeys(steps.select_dtypes("str"), "category")
    return keys.astype("category").merge(steps.astype(strings), how="cross")
