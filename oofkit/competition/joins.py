"""Add a side table's columns or aggregates to rows, without changing their count or order."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from oofkit.arrays import Array
from oofkit.competition.aggregates import Aggregate, History, choose_aggregates, compute_aggregates
from oofkit.competition.files import get_stem
from oofkit.competition.profiles import is_test_later
from oofkit.competition.readers import (
    ColumnType,
    FrameTable,
    TableFile,
    build_typed_frame,
    read_source_table,
    require_column,
    resolve_column_name,
)
from oofkit.competition.readers.column_types import (
    ColumnCells,
    concatenate_columns,
    infer_string_type,
    to_frame,
)
from oofkit.competition.settings import JoinSettings
from oofkit.errors import OofkitError, format_list
from oofkit.evaluation import CVPlan
from oofkit.hashing import digest_bytes
from oofkit.paths import SETTINGS_FILENAME

ROW_COUNT_COLUMN = "rows"
STALENESS = Aggregate("{unit} since cutoff")
PREVIEW_KEYS = 100  # A few keys show that most columns vary within a key.
MIN_TIME_COUNT = 5  # Among fewer times, the last one can be far from the others by chance.
_TYPE_NAMES = {"O": "text", "M": "dates", "b": "booleans"}


@dataclass(frozen=True, eq=False)
class SideFile:
    """A side table's typed rows, the types that new rows get, and notes for the run summary."""

    frame: pd.DataFrame
    column_types: Mapping[str, ColumnType]
    notes: list[str]

    @classmethod
    def read(cls, files: Sequence[TableFile], date_order: str | None) -> list[Self]:
        """Read one file, or those for train and for test, whose shared columns get one type."""
        first, last = files[0], files[-1]
        names = [name for name in first.columns if resolve_column_name(name, last.columns)]
        if not names:
            raise OofkitError(f"{first.name} and {last.name} share no column. Check their headers.")
        sources = [read_source_table(file, names) for file in files]
        typed = build_typed_frame(sources, names, date_order)
        notes = list(typed.notes)
        if omitted_names := [name for name in first.columns if name not in names]:
            notes.append(f"Not in {last.name}, so not joined: {format_list(omitted_names)}.")
        count = len(sources[0].table)
        parts = typed.frame.iloc[:count], typed.frame.iloc[count:].reset_index(drop=True)
        return [cls(part, typed.column_types, notes) for part in parts[: len(files)]]

    def replace_rows(self, file: TableFile, date_order: str | None) -> Self:
        """Return another version of the table, read with the same types."""
        names = list(self.column_types)
        source = read_source_table(file, names)
        if missing_names := [name for name in names if not source.column_names[name]]:
            raise OofkitError(
                f"{file.name} lacks the column {format_list(missing_names, 10)}, which this side "
                "table had in training. Add it."
            )
        typed = build_typed_frame([source], names, date_order, self.column_types)
        return replace(self, frame=typed.frame, notes=typed.notes)


type SideFiles = Mapping[str, SideFile]
type Columns = dict[str | Aggregate, pd.Series]


@dataclass(frozen=True, eq=False)
class TrainingRows:
    """The rows that a join is fitted on.

    Attributes
    ----------
    table : DataFrame
        The training rows, then the test rows, and then any others.
    is_test : ndarray of shape (rows,)
        The rows that read a join's `test_file`.
    """

    table: pd.DataFrame
    is_test: Array


@dataclass(frozen=True, eq=False)
class SideTable:
    """A fitted join. It adds the same columns to any rows that have its `key_names`.

    Attributes
    ----------
    settings : JoinSettings
        The join, with the tables' spellings of the column names.
    lookups : tuple of SideTable
        The joins that add columns to the side rows first.
    value_names : list of str
        The side columns that are neither keys nor targets.
    constant_names : list of str or None
        The columns other than numbers that have one value per key. None for one row per key.
    aggregates : list of Aggregate
        The statistics other than those of `_summarize_keys`.
    origin : float
        No row sees side rows from this time on.
    is_stale : bool
        The table ends before test does, so no cutoff is later than its end.
    output_names : dict
        The joined table's name for each column or aggregate that is added.
    """

    settings: JoinSettings
    lookups: tuple[SideTable, ...]
    value_names: list[str]
    constant_names: list[str] | None = None
    aggregates: list[Aggregate] = field(default_factory=list)
    origin: float = np.inf
    is_stale: bool = False
    output_names: dict[str | Aggregate, str] = field(default_factory=dict)

    @property
    def key_names(self) -> list[str]:
        """The columns that `join` reads from the rows."""
        return [*self.settings.on, *filter(None, [self.settings.row_time])]

    def join(self, table: pd.DataFrame, files: SideFiles, *, is_test: bool = True) -> pd.DataFrame:
        """Return the test rows or new rows in `table`, with the side table's columns."""
        match = self._match(TrainingRows(table, np.full(len(table), is_test)), files)
        match = match.limit_cutoffs(self.origin)
        if self.is_stale:
            match = replace(match, cutoffs=np.minimum(match.cutoffs, match.end))
        return _append_columns(table, self._compute_columns(match), self.output_names)

    def limit_to_origins(
        self, rows: TrainingRows, files: SideFiles, plan: CVPlan
    ) -> tuple[Self, pd.DataFrame]:
        """Return a join and `rows.table` in which a row sees only what its forecast origin knew."""
        if not self.settings.time:
            return self, rows.table
        match = self._match(rows, files)
        origins, last_origin = _find_origins(match.times, plan)
        match = match.limit_cutoffs(origins)
        if self.is_stale:
            match = _mirror_staleness(match, rows.is_test)
        others = rows.table.drop(columns=list(self.output_names.values()))
        table = _append_columns(others, self._compute_columns(match), self.output_names)
        return replace(self, origin=last_origin), table[rows.table.columns]

    def _match(self, rows: TrainingRows, files: SideFiles) -> _Match:
        """Match the rows to the side rows of their own split, if test has its own file."""
        join = self.settings
        splits = np.unique(rows.is_test) if join.test_file else [False]
        parts = [self._read_side_rows(files, is_test=is_test) for is_test in splits]
        side = pd.concat(parts, ignore_index=True)
        keys, side_keys = encode_keys(rows.table[join.on], side[join.side_keys])
        if len(parts) > 1:
            keys = np.maximum(2 * keys + rows.is_test, -1)
            side_keys = np.maximum(2 * side_keys + (side.index >= len(parts[0])), -1)
        time_names = join.time or [name for name in [join.order] if name]
        side_times = get_side_times(side, time_names) if time_names else None
        has_dates = bool(time_names) and side[time_names[0]].dtype.kind == "M"
        times = to_time_numbers(rows.table[join.row_time]) if join.row_time else None
        return _Match(side, keys, side_keys, side_times, has_dates, times, times)

    def _read_side_rows(self, files: SideFiles, *, is_test: bool) -> pd.DataFrame:
        join = self.settings
        side = files[join.test_file if is_test and join.test_file else join.file].frame
        for lookup in self.lookups:
            side = lookup.join(side, files, is_test=is_test)
        if not (is_test and join.time):
            return side
        # Test's history begins in train's file, unless test's file repeats that period.
        earlier = self._read_side_rows(files, is_test=False)
        is_earlier = get_side_times(earlier, join.time) < np.nanmin(get_side_times(side, join.time))
        return pd.concat([earlier[is_earlier], side], ignore_index=True)

    def _compute_columns(self, match: _Match) -> Columns:
        columns: Columns = {}
        if not self.settings.time:
            values = match.side[self.value_names].set_axis(match.side_keys)[match.side_keys >= 0]
            if self.constant_names is not None:
                values = _summarize_keys(values, self.constant_names)
            elif not values.index.is_unique:
                raise OofkitError(
                    f"{self.settings.file} had one row per {format_list(self.settings.side_keys)} "
                    "in training, and now repeats one. Delete the repeated rows."
                )
            indices = values.index.get_indexer(match.keys)
            arrow_indices = pa.array(indices, mask=indices < 0)
            taken = {
                str(name): concatenate_columns([pa.table({"": series})[0].take(arrow_indices)])
                for name, series in values.items()
            }
            columns.update(to_frame(taken).items())
        if self.aggregates:
            values = self._get_values(match)
            columns.update(compute_aggregates(self.aggregates, match.history, values).items())
        if self.is_stale:
            # For a row that sees no side row, the age would only identify its date.
            has_rows = (match.history.stops > match.history.starts)[match.history.inverse_indices]
            ages = pd.Series(match.times - match.cutoffs, dtype=np.float32)
            columns[STALENESS] = ages.where(has_rows)
        return columns

    def _get_values(self, match: _Match) -> pd.DataFrame:
        """Return the columns to aggregate. A date becomes its distance from the side row's time."""
        join = self.settings
        excluded = {*(self.constant_names or ()), *join.time, join.order}
        values = match.side[[name for name in self.value_names if name not in excluded]]
        for name in [name for name in values if values[name].dtype.kind == "M"]:
            days = to_time_numbers(values[name])
            if match.side_times is not None:
                days = days - match.side_times
            # A later date, such as a closing date, was not known when the row was.
            values[name] = np.where(days > 0, np.nan, days) if join.time else days
        return values


@dataclass(frozen=True, eq=False)
class _Match:
    """Rows and side rows with common key codes. `times` and `cutoffs` are the rows', or None."""

    side: pd.DataFrame
    keys: Array
    side_keys: Array
    side_times: Any
    has_dates: bool
    times: Any
    cutoffs: Any

    def limit_cutoffs(self, origins: Array | float) -> Self:
        """Return a match whose cutoffs are no later than `origins`, and hide unfinished periods."""
        if self.cutoffs is None:
            return self
        cutoffs = np.minimum(self.cutoffs, origins)
        # A side row that is dated by its day, month or year may describe all of that period.
        for unit in "DMY" * self.has_dates:
            if (_floor_days(self.distinct_times, unit) == self.distinct_times).all():
                cutoffs = _floor_days(cutoffs, unit)
        return replace(self, cutoffs=cutoffs)

    @cached_property
    def distinct_times(self) -> Array:
        """The later half of the side times, without placeholders such as 2099-12-31."""
        times = np.unique(self.side_times[np.isfinite(self.side_times)])
        times = times[len(times) // 2 - 1 :]
        return times[times <= 2 * times[-2] - times[0]] if len(times) > MIN_TIME_COUNT else times

    @property
    def end(self) -> float:
        """The first cutoff at which the side table's next row could have been seen."""
        times = self.distinct_times
        return float(times[-1] + np.diff(times).min()) if len(times) > 1 else np.inf

    @cached_property
    def history(self) -> History:
        return History(self.side_keys, self.side_times, self.keys, self.cutoffs)


@dataclass(frozen=True)
class JoinedFrame:
    """A joined table, notes for the run summary, and the fitted join for new rows."""

    frame: pd.DataFrame
    notes: list[str]
    side_table: SideTable


def fit_join(
    join: JoinSettings,
    rows: TrainingRows,
    files: SideFiles,
    target_names: Collection[str],
    max_columns: int = 0,
) -> JoinedFrame:
    """Decide which columns a side table adds, and add them to `rows.table`.

    Parameters
    ----------
    join : JoinSettings
        The table, its keys and its time.
    rows : TrainingRows
        The competition's typed rows.
    files : mapping of str to SideFile
        The side tables, by filename.
    target_names : collection of str
        Columns that are never joined.
    max_columns : int, default=0
        The limit on the number of aggregates.
    """
    table = rows.table
    side, lookups = fit_lookups(join, files, target_names)
    join = _resolve_names(join, table, side)
    names = join.columns or list(map(str, side))
    names = [
        n for n in names if n not in join.side_keys and not resolve_column_name(n, target_names)
    ]
    fitted = SideTable(join, lookups, names)
    match = fitted._match(rows, files).limit_cutoffs(np.inf)
    is_matched = (match.keys >= 0) & np.isin(match.keys, match.side_keys)
    if not is_matched.any():
        raise OofkitError(
            f"No row of {join.file} matches on {format_list(join.on)}: "
            f"{describe_mismatch(table[join.on], side[join.side_keys])}. Check those columns."
        )
    if join.time and not (match.history.stops > match.history.starts).any():
        raise OofkitError(
            f"No {format_list(join.time)} of {join.file} is before its row's {join.row_time}. If "
            f"that table is known in advance, give its join `time = []` in {SETTINGS_FILENAME}."
        )
    if join.time and _ends_before_test(match, rows.is_test):
        fitted = replace(fitted, is_stale=True)
        match = _mirror_staleness(match, rows.is_test)
    is_lookup = not join.time and np.bincount(match.side_keys[match.side_keys >= 0]).max() == 1
    if not (is_lookup or join.time):
        fitted = replace(fitted, constant_names=_list_constant_columns(match, names))
    if not is_lookup and join.aggregates == "all":
        aggregates = choose_aggregates(
            match.history,
            fitted._get_values(match),
            has_dates=match.has_dates,
            max_count=max_columns,
        )
        fitted = replace(fitted, aggregates=aggregates)
    columns = fitted._compute_columns(match)
    output_names = _name_outputs(columns, table, join, "days" if match.has_dates else "steps")
    aggregates = [item for item in fitted.aggregates if item in output_names]
    fitted = replace(fitted, aggregates=aggregates, output_names=output_names)
    notes = _describe_join(fitted, side, int((~is_matched).sum()))
    return JoinedFrame(_append_columns(table, columns, output_names), notes, fitted)


def fit_lookups(
    join: JoinSettings, files: SideFiles, target_names: Collection[str]
) -> tuple[pd.DataFrame, tuple[SideTable, ...]]:
    """Return the rows of `join.file` with the columns of its nested joins, and those joins."""
    side = files[join.file].frame
    lookups = []
    for lookup in join.join:
        rows = TrainingRows(side, np.zeros(len(side), bool))
        joined = fit_join(lookup, rows, files, target_names)
        if joined.side_table.constant_names is not None:
            raise OofkitError(
                f"{lookup.file} must have one row per {format_list(lookup.side_keys)} to be joined "
                f"to {join.file}, and repeats one. Change `join` in {SETTINGS_FILENAME}."
            )
        side = joined.frame
        lookups.append(joined.side_table)
    return side, tuple(lookups)


def resolve_keys(join: JoinSettings, table: pd.DataFrame, side: pd.DataFrame) -> dict[str, Any]:
    """Return `on` and `file_on` as the tables spell them, or raise."""
    on = [require_column(name, table.columns, f"column to join {join.file} on") for name in join.on]
    file_on = [require_column(n, side.columns, f"column of {join.file}") for n in join.side_keys]
    return {"on": on, "file_on": file_on if file_on != on else []}


def _resolve_names(join: JoinSettings, table: pd.DataFrame, side: pd.DataFrame) -> JoinSettings:
    """Return `join` with the tables' spellings and a `row_time`, or raise."""

    def resolve_side_names(names: Sequence[str]) -> list[str]:
        return [require_column(name, side.columns, f"column of {join.file}") for name in names]

    values: dict[str, Any] = resolve_keys(join, table, side) | {
        "time": resolve_side_names(join.time),
        "columns": resolve_side_names(join.columns),
        "order": join.order and resolve_side_names([join.order])[0],
    }
    times = [side[name] for name in (*values["time"], values["order"]) if name]
    if join.time:
        dates = [name for name in table if table[name].dtype.kind == "M"]
        name = join.row_time or resolve_column_name(join.time[0], table.columns)
        if not name and len(dates) != 1:
            raise OofkitError(
                f"The join of {join.file} has a time, and train's own time could be "
                f'{" or ".join(map(str, dates)) or "no column"}. Add row_time = "COLUMN" to that '
                f"join in {SETTINGS_FILENAME}."
            )
        values["row_time"] = require_column(name or str(dates[0]), table.columns, "join.row_time")
        times.append(table[values["row_time"]])
    types = {f"{column.name} holds {_name_type(column)}": _name_type(column) for column in times}
    if set(types.values()) not in (set(), {"dates"}, {"numbers"}):
        raise OofkitError(
            f"The times in the join of {join.file} must be all dates or all numbers, and "
            f"{' while '.join(types)}. Correct the column, or `join` in {SETTINGS_FILENAME}."
        )
    return join.model_copy(update=values)


def _name_outputs(
    columns: Columns, table: pd.DataFrame, join: JoinSettings, unit: str
) -> dict[str | Aggregate, str]:
    """Return a new name for each column, except copies and aggregates that are constant."""
    stem = get_stem(join.file).removeprefix("train_" * bool(join.test_file))
    names: dict[str | Aggregate, str] = {}
    used_names = set(table)
    digests = set()
    for key, series in columns.items():
        if isinstance(key, Aggregate):
            digest = digest_bytes(pd.util.hash_pandas_object(series, index=False).to_numpy().data)
            is_constant = series.isna().all() or (series == series.iloc[0]).all()
            if is_constant or digest in digests:
                continue
            digests.add(digest)
            name = f"{key.get_name(unit)} ({stem})"
        elif key in table and series.equals(table[key].reset_index(drop=True)):
            continue
        else:
            name = f"{key} ({stem})" if key in table else key
        while name in used_names:
            name += f" by {'+'.join(join.on)}"
        used_names.add(name)
        names[key] = name
    return names


def _describe_join(fitted: SideTable, side: pd.DataFrame, unmatched_count: int) -> list[str]:
    join = fitted.settings
    keys = (a if a == b else f"{a} = {b}" for a, b in join.key_pairs)
    text = f"Joined {' and '.join(filter(None, (join.file, join.test_file)))} on {', '.join(keys)}"
    if join.join:
        text += (
            f", through {format_list(f'{item.file} on {"+".join(item.on)}' for item in join.join)}"
        )
    if join.time:
        text += f", using rows whose {' and '.join(join.time)} precedes the row's {join.row_time}"
    elif join.order:
        text += f", in the order of {join.order} and without a time cutoff"
    elif any(side[name].dtype.kind == "M" for name in (*join.side_keys, *fitted.value_names)):
        text += ", as known in advance"
    count = len(fitted.output_names)
    notes = [f"{text}: {count:,} {'column' if count == 1 else 'columns'}."]
    if fitted.is_stale:
        notes.append(f"{join.file} ends before test does, so it is made as stale for train.")
    if unmatched_count:
        notes.append(f"{unmatched_count:,} rows have no match in {join.file}.")
    used_names = {*join.time, join.order, *fitted.output_names}
    used_names |= {name for item in fitted.aggregates for name in (item.column, item.category)}
    omitted_names = [name for name in fitted.value_names if name not in used_names]
    if omitted_names and (join.time or fitted.constant_names is not None):
        notes.append(f"No aggregate of {join.file} uses {format_list(omitted_names)}.")
    return notes


def _list_constant_columns(match: _Match, names: Sequence[str]) -> list[str]:
    def is_constant(name: str, mask: Array) -> bool:
        return not match.side[name][mask].groupby(match.side_keys[mask]).nunique().max() > 1

    has_key = match.side_keys >= 0
    is_preview = np.isin(match.side_keys, pd.unique(match.side_keys[has_key])[:PREVIEW_KEYS])
    names = [name for name in names if match.side[name].dtype.kind in "OM"]
    return [name for name in names if is_constant(name, is_preview) and is_constant(name, has_key)]


def _summarize_keys(values: pd.DataFrame, constant_names: Sequence[str]) -> pd.DataFrame:
    """Return each key's means and constants under their own names, and its row count."""
    groups = values.groupby(level=0)
    count_name = ROW_COUNT_COLUMN if ROW_COUNT_COLUMN not in values else f"{ROW_COUNT_COLUMN} count"
    constants = {name: groups[name].first() for name in constant_names}
    return groups.mean(numeric_only=True).assign(**constants, **{count_name: groups.size()})


def _append_columns(
    table: pd.DataFrame, columns: Columns, output_names: Mapping[str | Aggregate, str]
) -> pd.DataFrame:
    added = {name: columns[key] for key, name in output_names.items()}
    return pd.concat([table, pd.DataFrame(added, range(len(table))).set_axis(table.index)], axis=1)


# Times


def to_time_numbers(column: pd.Series) -> Array:
    """Return dates as days, and numbers as they are, with NaN where one is missing."""
    if column.dtype.kind == "M":
        column = (column - pd.Timestamp(0).as_unit("s")) / pd.Timedelta(days=1).as_unit("s")
    return column.to_numpy(float, na_value=np.nan)


def _floor_days(days: Array, unit: str) -> Array:
    """Return the start of each time's day, month or year, for the NumPy `unit` D, M or Y."""
    starts = np.floor(days).astype("M8[D]").astype(f"M8[{unit}]").astype("M8[D]")
    return np.where(np.isnan(days), np.nan, starts.astype(float))


def get_side_times(side: pd.DataFrame, names: Sequence[str]) -> Array:
    """Return the time from which each side row is known: the latest of its times."""
    return np.max([to_time_numbers(side[name]) for name in names], axis=0)


def _ends_before_test(match: _Match, is_test: Array) -> bool:
    """Return whether test follows train, and outlasts the side rows by more than any gap."""
    train_times = pd.Series(match.times[: is_test.argmax()])
    if match.end == np.inf or not is_test_later(train_times, pd.Series(match.times[is_test])):
        return False
    times = match.distinct_times
    return bool(np.nanmax(match.cutoffs[is_test]) - times[-1] > np.diff(times).max())


def _mirror_staleness(match: _Match, is_test: Array) -> _Match:
    """Move each training row's cutoff back by the age that the table has at a random test row."""
    ages = np.maximum(match.cutoffs[is_test] - match.end, 0)
    delays = np.random.default_rng(0).choice(ages[~np.isnan(ages)], len(is_test))
    # A table that ends in train's earlier half is already complete for every validation row.
    is_delayed = ~is_test & (match.end > np.nanmedian(match.times[~is_test]))
    return replace(match, cutoffs=np.minimum(match.cutoffs - delays * is_delayed, match.end))


def _find_origins(times: Array, plan: CVPlan) -> tuple[Array, float]:
    """Return the first time that each row's forecast does not know, and that of test.

    Rows before the first fold get origins one fold apart, so that their side rows are as old.
    """
    steps: Any = plan.times
    fold_ids = plan.fold_ids[0]
    first_steps = pd.Series(steps).groupby(fold_ids).min().drop(-1, errors="ignore").to_numpy()
    length = steps.max() + 1 - first_steps[-1]
    first_steps = np.r_[np.arange(first_steps[0] - length, -length, -length)[::-1], first_steps]
    origin_steps = first_steps[first_steps.searchsorted(steps, "right") - 1] - plan.gap
    step_times = pd.Series(times[: len(steps)]).groupby(steps).min()
    origins = step_times.to_numpy()[step_times.index.searchsorted(origin_steps)]
    last_origin = float(step_times.max() + step_times.diff().min())
    return np.r_[origins, np.full(len(times) - len(steps), last_origin)], last_origin


# Keys


def encode_keys(keys: pd.DataFrame, side_keys: pd.DataFrame) -> tuple[Array, Array]:
    """Return a code for each row's key in both tables, with -1 if a part of it is missing."""
    codes = None
    for (_, column), (_, side_column) in zip(keys.items(), side_keys.items(), strict=True):
        part = _encode_key_part(column, side_column)
        if codes is not None:
            is_complete = (codes >= 0) & (part >= 0)
            part = np.where(is_complete, pd.factorize(codes * (part.max() + 1) + part)[0], -1)
        codes = part
    return part[: len(keys)], part[len(keys) :]


def _encode_key_part(*columns: pd.Series) -> Array:
    """Match the distinct values by reading them as one column of two files."""
    codes, distinct = zip(*(pd.factorize(column) for column in columns), strict=True)
    values, side_values = map(pd.Series, distinct)
    kinds = values.dtype.kind + side_values.dtype.kind
    if kinds == "MM" and any((part == part.dt.normalize()).all() for part in (values, side_values)):
        values, side_values = values.dt.normalize(), side_values.dt.normalize()
    elif kinds in ("Oi", "Of"):  # The side table has lost its leading zeros.
        values = values.str.replace(r"^0+(\d+)$", r"\1", regex=True)
    merged = np.full(len(values) + len(side_values), -1)
    if values.dtype == side_values.dtype and kinds != "OO":
        merged = pd.factorize(pd.concat([values, side_values]))[0]
    elif len(values) and len(side_values):
        frames = (part.to_frame("key") for part in (values, side_values))
        sources = [read_source_table(FrameTable(frame), ["key"]) for frame in frames]
        cells = [ColumnCells("key", source.file, source.get_column("key")) for source in sources]
        types = {"key": infer_string_type(cells)} if kinds[0] == "O" else {}
        merged = pd.factorize(build_typed_frame(sources, ["key"], None, types).frame["key"])[0]
    parts = np.split(merged, [len(values)])
    return np.concatenate([np.r_[part, -1][rows] for part, rows in zip(parts, codes, strict=True)])


def describe_mismatch(keys: pd.DataFrame, side_keys: pd.DataFrame) -> str:
    """Return why no key matches: the first part that shares no value, with its types."""
    for name, side_name in zip(keys, side_keys, strict=True):
        codes, side_codes = encode_keys(keys[[name]], side_keys[[side_name]])
        if not np.isin(codes[codes >= 0], side_codes).any():
            first, second = (
                f"{_name_type(column)} such as {format_list(column.dropna().unique()[:2])}"
                if column.count()
                else "no value"
                for column in (side_keys[side_name], keys[name])
            )
            return f"its {side_name} holds {first}, and {name} in train holds {second}"
    return "the values never occur together"


def _name_type(column: pd.Series) -> str:
    return _TYPE_NAMES.get(column.dtype.kind, "numbers")
