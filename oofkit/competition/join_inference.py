"""Find each side table's keys and time, from the names and the values of the columns."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, islice, product
from typing import Any

import numpy as np
import pandas as pd

from oofkit.arrays import Array
from oofkit.competition.files import get_stem, get_test_filename
from oofkit.competition.joins import (
    SideFiles,
    TrainingRows,
    describe_mismatch,
    encode_keys,
    fit_join,
    fit_lookups,
    get_side_times,
    resolve_keys,
    to_time_numbers,
)
from oofkit.competition.leakage import MIN_Z_SCORE
from oofkit.competition.profiles import (
    MAX_MISSING_FRACTION,
    SAMPLE_ROWS,
    has_id_name,
    is_test_later,
    match_time_words,
)
from oofkit.competition.readers import resolve_column_name, split_words
from oofkit.competition.settings import JoinSettings, Settings, format_joins
from oofkit.errors import OofkitError, format_list
from oofkit.paths import SETTINGS_FILENAME

MAX_KEY_LENGTH = 3  # Such as store, item and date. Each further part multiplies the cost.
MAX_KEY_CANDIDATES = 6
MIN_AGREEMENT = 0.9  # Real keys have a few orphans and typing errors.
MIN_RENAMED_KEY_VALUES = 5  # Two unrelated columns can share a few values, such as A, B and C.
MIN_SHARED_FEATURES = 3  # A key and a time are not enough to make a table resemble train.
MIN_ABBREVIATION_LENGTH = 3
MAX_PHASE_COUNT = 53  # A shared `week`, `day` or `hour` with so few values may be a cycle.
# A cutoff that leaves fewer rows any side row means that the table describes the time after them.
MIN_EARLIER_FRACTION = 0.05
# A table of prices or weather covers some periods and keys beyond the rows, but not mostly those.
MAX_SIDE_ROWS_PER_ROW = 4
_GENERIC_WORDS = {"id", "key", "no", "nr", "num", "number", "code", "index", "idx", "sk"}
_BIRTH_PATTERN = re.compile(r"birth|born|\bdob\b")

type Key = Sequence[tuple[str, str]]
"""Pairs of a column of the rows and a column of the side table."""


@dataclass(frozen=True, eq=False)
class _Tables:
    """Rows and a side table, between which keys are compared."""

    rows: pd.DataFrame
    side: pd.DataFrame
    filename: str

    def encode(self, key: Key) -> tuple[Array, Array]:
        names, side_names = map(list, zip(*key, strict=True))
        return encode_keys(self.rows[names], self.side[side_names])

    def match_rows(self, key: Key) -> Array:
        codes, side_codes = self.encode(key)
        return (codes >= 0) & np.isin(codes, side_codes)

    def is_consistent(self, key: Key) -> bool:
        """Return whether the parts of a key match about as many rows together as alone."""
        if len(key) == 1:
            return True
        expected = min(self.match_rows([pair]).mean() for pair in key)
        return bool(self.match_rows(key).mean() >= MIN_AGREEMENT * expected)

    def measure_ages(self, key: Key, times: Array, side_times: Array) -> Array:
        """Return each row's time minus the earliest of its key's `side_times`, or NaN."""
        codes, side_codes = self.encode(key)
        first_times = pd.Series(side_times).groupby(side_codes).min().drop(-1, errors="ignore")
        return times - first_times.reindex(codes).to_numpy()

    def is_unique(self, key: Key) -> bool:
        side_names = [side_name for _, side_name in key]
        if self.side[side_names].iloc[:SAMPLE_ROWS].dropna().duplicated().any():
            return False
        side_codes = self.encode(key)[1]
        return bool(np.bincount(side_codes[side_codes >= 0]).max(initial=0) == 1)


def infer_joins(
    rows: TrainingRows, files: SideFiles, settings: Settings
) -> tuple[list[JoinSettings], dict[str, str]]:
    """Return the joins that the data supports, and the reason for each of `files` that has none.

    `rows` are those of train and test, with the columns that both have.
    """
    find_reason = partial(_find_exclusion_reason, table=rows.table, settings=settings)
    reasons = {name: reason for name in files if (reason := find_reason(name, files[name].frame))}
    inference = _JoinInference(rows, {n: files[n] for n in files if n not in reasons}, settings)
    test_files = inference.test_files
    pending = [name for name in files if name not in (*reasons, *test_files.values())]
    # A name in both tables is the best evidence, then a second hop, and then the values alone.
    for find_joins in (inference.join_by_name, inference.join_by_hop, inference.join_by_values):
        while joined := [name for name in pending if find_joins(name)]:
            pending = [name for name in pending if name not in joined]
            inference.add_lookup_columns()
    inference.add_nested_joins()
    # Tables with one row per key come first, since they may hold the rows' own time.
    inference.joins.sort(key=lambda join: join not in inference.lookup_joins)
    joins = inference.complete_joins()
    used_names = {name for join in joins for name in join.filenames}
    reasons |= {name: inference.explain_failure(name) for name in pending}
    reasons |= {test: reasons[name] for name, test in test_files.items() if name in reasons}
    return joins, {name: reason for name, reason in reasons.items() if name not in used_names}


def complete_declared_joins(
    rows: TrainingRows, files: SideFiles, settings: Settings
) -> list[JoinSettings]:
    """Return `settings.join`, with a time or an order for each join that says nothing of them."""
    if all(join.is_complete for join in settings.join):
        return settings.join
    inference = _JoinInference(rows, files, settings)
    for join in settings.join:
        inference.add_declared_join(join)
    return inference.complete_joins()


def _find_exclusion_reason(
    filename: str, side: pd.DataFrame, table: pd.DataFrame, settings: Settings
) -> str:
    """Return why a table must not be joined unless the user says so, or an empty string."""
    targets = [name for name in settings.target if resolve_column_name(name, side.columns)]
    features = [str(name) for name in table if name != settings.id]
    shared = [name for name in features if resolve_column_name(name, side.columns)]
    resembles_train = len(shared) >= MIN_SHARED_FEATURES and len(shared) > len(features) / 2
    has_measurements = any(not _may_be_key(table[name]) for name in shared)
    if resembles_train and (targets or has_measurements):
        hint = "" if targets else " name its target as in train, and"
        return (
            f"it has the columns of train. If it is the original dataset,{hint} add "
            f'original = "{filename}" to {SETTINGS_FILENAME}'
        )
    if targets:
        return f"it holds the target {targets[0]}. `join` adds its other columns"
    if any(re.fullmatch(r"k?folds?", word) for word in split_words(get_stem(filename))):
        return f'it seems to hold folds. To use them, set folds = {{ file = "{filename}" }}'
    return ""


class _JoinInference:
    """Collects joins. The columns of tables with one row per key can be keys of later ones."""

    def __init__(self, rows: TrainingRows, files: SideFiles, settings: Settings) -> None:
        self.joins: list[JoinSettings] = []
        self.lookup_joins: list[JoinSettings] = []
        self.test_files = {name: test for name in files if (test := get_test_filename(name, files))}
        self._rows = rows
        self._row_column_names = list(map(str, rows.table))
        self._files = files
        self._settings = settings
        self._added_count = 0
        self._reasons: dict[str, str] = {}
        self._ambiguities: list[str] = []

    def join_by_name(self, filename: str) -> bool:
        """Join on the columns that both tables name alike, unless they are mere attributes."""
        return self._add_joins(filename, self._choose_keys(filename, allows_attributes=False))

    def join_by_values(self, filename: str) -> bool:
        """Join on a renamed key, or else on any shared column."""
        pairs = list(_list_value_pairs(self._get_tables(filename)))
        pairs = [pair for pair in pairs if _names_same_entity(*pair)] or pairs
        pairs = [pair for pair in pairs if pair[0] in self._row_column_names] or pairs
        if len(pairs) > 1:
            readings = " or on ".join(f"{name} = {side_name}" for name, side_name in pairs)
            self._ambiguities.append(f"{filename} could be joined on {readings}, or on each.")
        choose_keys = partial(self._choose_keys, filename, allows_attributes=True)
        keys = [key for pair in pairs for key in choose_keys(renamed=pair)]
        return self._add_joins(filename, keys or choose_keys())

    def join_by_hop(self, filename: str) -> bool:
        """Join through a table with several rows per key, which it describes or is described by."""
        for parent in [join for join in self.joins if join not in self.lookup_joins]:
            parent_rows = self._files[parent.file].frame
            if parent.join and parent.join[0].columns:
                continue
            if self._find_attributes(parent, filename):
                return True  # `add_nested_joins` adds it.
            if link := self._find_lookup(self._files[filename].frame, (), parent.file):
                times = self._list_side_times(parent_rows)
                link = link.model_copy(update={"columns": [*parent.side_keys, *times]})
                self.joins.append(self._create_join(filename, parent.key_pairs, join=[link]))
                return True
        return False

    def add_declared_join(self, join: JoinSettings) -> None:
        """Add a join from the settings, whose keys may come from the joins before it."""
        side = fit_lookups(join, self._files, self._settings.target)[0]
        names = resolve_keys(join, self._rows.table, side)
        self.joins.append(join := join.model_copy(update=names))
        if _Tables(self._rows.table, side, join.file).is_unique(join.key_pairs):
            self.lookup_joins.append(join)
            self.add_lookup_columns()

    def add_lookup_columns(self) -> None:
        """Add the columns of the new tables that have one row per key, and need no cutoff."""
        for join in map(self._add_time, self.lookup_joins[self._added_count :]):
            if not join.time:
                frame = fit_join(join, self._rows, self._files, self._settings.target).frame
                self._rows = replace(self._rows, table=frame)
        self._added_count = len(self.lookup_joins)

    def add_nested_joins(self) -> None:
        """Give each table with several rows per key the tables that describe its other ids."""
        for index, join in enumerate(self.joins):
            if not (join.join or join in self.lookup_joins):
                names = [n for n in self._files if n not in (join.file, *self.test_files.values())]
                lookups = (self._find_attributes(join, name) for name in names)
                self.joins[index] = join.model_copy(update={"join": list(filter(None, lookups))})

    def complete_joins(self) -> list[JoinSettings]:
        """Return the joins with their times, or raise if the data supports several readings."""
        joins = list(map(self._add_time, self.joins))
        if self._ambiguities:
            raise OofkitError(
                f"{' '.join(dict.fromkeys(self._ambiguities))} To decide, correct these lines and "
                f"put them in {SETTINGS_FILENAME}:\n{format_joins(joins)}"
            )
        return joins

    def _add_time(self, join: JoinSettings) -> JoinSettings:
        """Return `join` with a cutoff if the rows have a time too, or else with an order."""
        if join.is_complete:
            return join
        if join in self.lookup_joins:
            return self._limit_lookup(join)
        side = self._files[join.file].frame
        times = self._list_side_times(side, join.side_keys)
        # A nested table's dates are the fallback, since they may be attributes such as a launch.
        has_dates = any(side[name].dtype.kind == "M" for name in times)
        if not has_dates or not set(join.side_keys) <= set(side):
            side = fit_lookups(join, self._files, self._settings.target)[0]
            times = self._list_side_times(side, join.side_keys)
        if not times:
            return join
        order = max(times, key=lambda name: side[name].iloc[:SAMPLE_ROWS].nunique())
        if row_time := self._find_row_time(side[times], join.file):
            if self._rows.table[row_time].dtype.kind != "M":
                times = [resolve_column_name(row_time, times) or order]
            if limited := self._add_cutoff(join, side, times, row_time):
                return limited
        elif np.nanmax(to_time_numbers(side[order])) > MAX_PHASE_COUNT:
            for name in [name for name in self._list_split_times() if name not in join.on][:1]:
                self._note_future(f"{order} of {join.file} cannot be compared with {name}")
        return join.model_copy(update={"order": order})

    def _add_cutoff(
        self, join: JoinSettings, side: pd.DataFrame, times: list[str], row_time: str
    ) -> JoinSettings | None:
        """Return `join` with a cutoff, or record that it would hide nearly every side row."""
        tables = _Tables(self._rows.table, side, join.file)
        row_times = to_time_numbers(tables.rows[row_time])
        ages = tables.measure_ages(join.key_pairs, row_times, get_side_times(side, times))
        if (ages > 0).sum() >= MIN_EARLIER_FRACTION * (~np.isnan(ages)).sum():
            return join.model_copy(update={"time": times, "row_time": row_time})
        self._note_future(
            f"{format_list(times)} of {join.file} is hardly ever before its row's {row_time}"
        )
        return None

    def _note_future(self, evidence: str) -> None:
        self._ambiguities.append(
            f"The {evidence}. If that table describes the rows' future, omit it; if it is known in "
            "advance, keep it."
        )

    def explain_failure(self, filename: str) -> str:
        """Return why a table has no key."""
        tables = self._get_tables(filename)
        if filename in self._reasons:
            return self._reasons[filename]
        if pairs := _list_named_pairs(tables):
            name, side_name = max(pairs, key=lambda pair: has_id_name(pair[0]))
            if not tables.match_rows([(name, side_name)]).any():
                return describe_mismatch(tables.rows[[name]], tables.side[[side_name]])
        return "none of its columns is a key of train. `join` can name one"

    def _get_tables(self, filename: str) -> _Tables:
        return _Tables(self._rows.table, self._files[filename].frame, filename)

    def _create_join(self, filename: str, key: Key, **values: Any) -> JoinSettings:
        names, side_names = map(list, zip(*key, strict=True))
        return JoinSettings(
            file=filename,
            test_file=self.test_files.get(filename),
            on=names,
            file_on=side_names if side_names != names else [],
            **values,
        )

    def _add_joins(self, filename: str, keys: list[Key]) -> bool:
        tables = self._get_tables(filename)
        test_tables = self._get_tables(self.test_files.get(filename, filename))
        count = len(self.joins)
        for key in keys:
            is_lookup = tables.is_unique(key) and test_tables.is_unique(key)
            if reason := self._check_coverage(tables, test_tables, key, is_lookup=is_lookup):
                self._reasons[filename] = reason
            else:
                self.joins.append(self._create_join(filename, key))
                self.lookup_joins += self.joins[-1:] * is_lookup
        return len(self.joins) > count

    def _check_coverage(
        self, tables: _Tables, test_tables: _Tables, key: Key, *, is_lookup: bool
    ) -> str:
        """Return why the rows that `key` matches make a join doubtful, or an empty string."""
        is_test = self._rows.is_test
        train_fraction = tables.match_rows(key)[~is_test].mean()
        test_fraction = test_tables.match_rows(key)[is_test].mean()
        name, side_name = key[0]
        if not (train_fraction and test_fraction):
            return f"no row of {'train' if test_fraction else 'test'} matches its {side_name}"
        key_count = len(np.unique(tables.encode(key)[0][is_test]))
        error = np.sqrt(train_fraction * (1 - train_fraction) / key_count)
        # A history may lack test's new keys, since a cutoff hides train's new keys too.
        is_lower = test_fraction < min(train_fraction / 2, train_fraction - MIN_Z_SCORE * error)
        if is_lower and (is_lookup or not self._list_time_pairs(tables)):
            fractions = f"{train_fraction:.0%} of train and {test_fraction:.0%} of test"
            return f"its {side_name} matches {fractions}. `join` can add it"
        values = tables.side[side_name]
        is_counter = values.dtype.kind == "i" and np.ptp(values) + 1 == len(values)
        if is_lookup and is_counter and _is_generic(name) and train_fraction < MIN_AGREEMENT:
            return f"its {side_name} numbers its own rows. `join` can name a key"
        return ""

    def _choose_keys(
        self, filename: str, *, allows_attributes: bool, renamed: tuple[str, str] | None = None
    ) -> list[Key]:
        """Return one key, or one for each of several entities, such as a user and an item."""
        tables = self._get_tables(filename)
        time_pairs = self._list_time_pairs(tables)
        pairs = self._list_key_candidates(tables, time_pairs, renamed)
        ids = [pair for pair in pairs if has_id_name(pair[0]) or pair == renamed]
        for pair in [pair for pair in ids if pair[0] == pair[1] and _is_generic(pair[0])]:
            # A table's own row counter matches train's id by chance.
            others = [other for other in ids if other != pair]
            is_used = _Tables(tables.side, tables.rows, filename).match_rows([pair])
            if tables.is_unique([pair]) and (
                (others and not tables.is_consistent([pair, others[0]]))
                or (not allows_attributes and is_used.mean() < 1 / 2)
            ):
                ids.remove(pair)
                pairs.remove(pair)
        if key := self._find_unique_key(tables, pairs, time_pairs):
            return [key]
        if not (ids or allows_attributes):
            return []
        if not pairs:  # Such as several holidays on one date.
            return [[pair] for pair in time_pairs[:1] if not _list_named_ids(tables.side)]
        if not tables.is_consistent(ids or pairs):
            return [[pair] for pair in ids or pairs[:1]]
        return [[*(ids or pairs), *_find_event_date(tables, time_pairs)]]

    def _list_time_pairs(self, tables: _Tables) -> Key:
        """Return the rows' own time with each side column that can be compared with it."""
        times = [str(name) for name, column in tables.side.items() if self._is_time(column)]
        row_time = self._find_row_time(tables.side[times]) if times else None
        if row_time is None:
            return []
        same_name = resolve_column_name(row_time, times)
        return [
            (row_time, name)
            for name in times
            if name == same_name or tables.side[name].dtype.kind == "M"
        ]

    def _list_key_candidates(
        self, tables: _Tables, time_pairs: Key, renamed: tuple[str, str] | None
    ) -> list[tuple[str, str]]:
        """Return the pairs of columns other than times that share a value, the likeliest first."""
        pairs = [pair for pair in _list_named_pairs(tables) if pair not in time_pairs]
        if renamed:
            pairs = [renamed, *(pair for pair in pairs if not _is_generic(pair[1]))]
        candidates = (
            pair
            for pair in pairs
            # A column from another side table is more likely an attribute of both than a key.
            if pair[0] in self._row_column_names or has_id_name(pair[0]) or tables.is_unique([pair])
            if tables.match_rows([pair]).any()
        )
        return list(islice(candidates, MAX_KEY_CANDIDATES))

    def _find_unique_key(self, tables: _Tables, pairs: Key, time_pairs: Key) -> Key | None:
        """Return the shortest key that leaves one side row for each row, if there is one."""
        for length in range(1, MAX_KEY_LENGTH + 1):
            for key in combinations(pairs, length):
                if tables.is_unique(key) and tables.is_consistent(key):
                    return key
            for key, time in product(combinations(pairs, length - 1), time_pairs):
                if self._is_known_in_advance(tables, key, time) and tables.is_unique([*key, time]):
                    return [*key, time]
        return None

    def _is_known_in_advance(self, tables: _Tables, key: Key, time: tuple[str, str]) -> bool:
        """Return whether a table with one row per key and time describes the rows themselves.

        A calendar may be sparse. Any other table must cover test, and hold little else: one that
        has many more times than the rows is their history.
        """
        if not key:
            return not _list_named_ids(tables.side)
        if len(tables.side) > MAX_SIDE_ROWS_PER_ROW * len(tables.rows):
            return False
        test_tables = self._get_tables(self.test_files.get(tables.filename, tables.filename))
        test_coverage = test_tables.match_rows([*key, time])[self._rows.is_test].mean()
        return bool(test_coverage >= MIN_AGREEMENT)

    def _find_lookup(
        self, rows: pd.DataFrame, excluded_names: Sequence[str], filename: str
    ) -> JoinSettings | None:
        """Return a join to `rows` of a table that has one row per value of one of their ids."""
        side = self._files[filename].frame
        tables = _Tables(rows, side, filename)
        pairs = [
            (name, side_name)
            for name, side_name in _list_named_pairs(tables)
            if name not in excluded_names and not _is_generic(name)
            if has_id_name(name) or side_name == side.columns[0]
        ][:MAX_KEY_CANDIDATES]
        # Rows for pairs of ids may be later events, which `_find_attributes` tells only by dates.
        has_steps = self._list_side_times(side) and not _list_dates(side)
        composite_keys = () if has_steps else combinations(pairs, 2)
        for key in (*combinations(pairs, 1), *composite_keys):
            if tables.is_unique(key) and tables.match_rows(key).any():
                return self._create_join(filename, key)
        return None

    def _find_attributes(self, parent: JoinSettings, filename: str) -> JoinSettings | None:
        """Return a nested join for `parent`, unless the table holds later events of its rows."""
        rows = self._files[parent.file].frame
        lookup = self._find_lookup(rows, parent.side_keys, filename)
        times = self._list_side_times(rows)
        tables = _Tables(rows, self._files[filename].frame, filename)
        dates = _list_dates(tables.side)
        if not (lookup and times and dates and rows[times[0]].dtype.kind == "M"):
            return lookup
        if not rows.duplicated(lookup.on).any():  # Such as the return of an order.
            return None
        for name in self._list_side_times(tables.side[dates]):
            side_times = to_time_numbers(tables.side[name])
            ages = tables.measure_ages(lookup.key_pairs, get_side_times(rows, times), side_times)
            if (ages < 0).any():
                self._reasons[filename] = f"its {name} is later than its rows in {parent.file}"
                return None
        return lookup

    def _list_split_times(self) -> list[str]:
        """Return the rows' dates, and numbers with a time in their names, that test continues."""
        is_test = self._rows.is_test
        return [
            str(name)
            for name, column in self._rows.table.items()
            if _is_named_time(column, any) and is_test_later(column[~is_test], column[is_test])
        ]

    def _is_time(self, column: pd.Series) -> bool:
        """Return whether a column is a time. Its values tell `order_day` from `wait_time`."""
        if _is_named_time(column, all) or not _is_named_time(column, any):
            return _is_named_time(column, all)
        return any(_has_same_scale(self._rows.table[n], column) for n in self._list_split_times())

    def _list_side_times(self, side: pd.DataFrame, keys: Sequence[str] = ()) -> list[str]:
        """Return the dates that nearly every row has, or else such numeric times, except `keys`."""
        times = [
            str(name)
            for name, column in side.items()
            if name not in keys and self._is_time(column)
            if column.isna().mean() <= MAX_MISSING_FRACTION
        ]
        return _list_dates(side[times]) or times

    def _find_row_time(self, side_times: pd.DataFrame, filename: str | None = None) -> str | None:
        """Return the rows' own time. With a `filename`, record if it is ambiguous."""
        table = self._rows.table
        has_dates = bool(_list_dates(side_times))
        names = [
            str(name)
            for name, column in table.items()
            if (column.dtype.kind == "M") == has_dates and self._is_time(column)
        ]
        folds = self._settings.folds
        if folds and folds.kind == "time" and folds.column in names and has_dates:
            return folds.column
        later = [name for name in self._list_split_times() if name in names]
        row_names = [name for name in names if name in self._row_column_names]
        shared = [name for name in names if resolve_column_name(name, side_times.columns)]
        if not has_dates:
            row_names = [name for name in shared if table[name].nunique() > MAX_PHASE_COUNT]
            later = [name for name in later if name in shared] or [
                name for name in later if _has_same_scale(table[name], side_times.iloc[:, 0])
            ]
        names = [name for name in later if name in self._row_column_names] or later or row_names
        names = [name for name in names if name in shared] or names
        if len(names) > 1 and not later:
            if not filename:
                return None
            self._ambiguities.append(
                f"{filename} has times, and a row's own time could be {' or '.join(names)}."
            )
        # The earliest of them is the safe cutoff.
        return min(names, key=lambda name: np.nanmean(to_time_numbers(table[name])), default=None)

    def _limit_lookup(self, join: JoinSettings) -> JoinSettings:
        """Hide what a table with one row per key says about the time after a row's own."""
        tables = self._get_tables(join.file)
        side = tables.side
        names = join.columns or [str(name) for name in side if name not in join.side_keys]
        names = [name for name in names if name in side]
        dates = _list_dates(side[names])
        row_time = self._find_row_time(side[dates], join.file) if dates else None
        if row_time is None or row_time not in self._row_column_names or row_time in join.on:
            return join
        measure_ages = partial(
            tables.measure_ages, join.key_pairs, to_time_numbers(tables.rows[row_time])
        )
        is_later = {name: measure_ages(np.floor(to_time_numbers(side[name]))) < 0 for name in dates}
        later = [name for name in dates if is_later[name].any()]
        if not later:
            return join
        # The earliest complete date says when a side row was recorded. Others, such as a closing
        # date, are only attributes.
        times = sorted(self._list_side_times(side[dates]), key=lambda name: side[name].mean())[:1]
        if set(times) & set(later) or later == names:
            limited = self._add_cutoff(join, side, times or later, row_time)
            return limited or join.model_copy(update={"time": []})
        is_test = self._rows.is_test
        for name in later:  # The other columns were then recorded after many training rows.
            if is_later[name].mean() > MIN_EARLIER_FRACTION and not is_later[name][is_test].any():
                self._note_future(f"{name} of {join.file} is later than {row_time} only in train")
        return join.model_copy(update={"columns": [name for name in names if name not in later]})


def _is_named_time(column: pd.Series, quantifier: Callable[[list[bool]], bool]) -> bool:
    """Return whether a column has dates other than of birth, or `all` or `any` words of time."""
    words = split_words(str(column.name))
    if column.dtype.kind == "M":
        return not _BIRTH_PATTERN.search(" ".join(words))
    matches = match_time_words(str(column.name)) + [True] * (words[-1:] == ["at"])
    return column.dtype.kind in "iuf" and bool(matches) and quantifier(matches)


def _list_dates(frame: pd.DataFrame) -> list[str]:
    return [str(n) for n in frame if frame[n].dtype.kind == "M" and _is_named_time(frame[n], all)]


def _has_same_scale(times: pd.Series, values: pd.Series) -> bool:
    """Return whether numbers span the middle of the rows' `times`, and end near their end."""
    return times.dtype.kind != "M" and bool(
        values.min() <= times.median() <= values.max() <= 2 * times.max() - times.min()
    )


def _may_be_key(column: pd.Series) -> bool:
    return column.dtype.kind != "f" or not (column.iloc[:SAMPLE_ROWS] % 1 > 0).any()


def _list_entity_words(name: str) -> list[str]:
    return [word for word in split_words(name) if word not in _GENERIC_WORDS]


def _is_generic(name: str) -> bool:
    """Return whether a name, such as `id`, does not say what it identifies."""
    return not _list_entity_words(name)


def _list_named_ids(frame: pd.DataFrame) -> list[str]:
    return [name for name in map(str, frame) if has_id_name(name) and not _is_generic(name)]


def _names_same_entity(first: str, second: str) -> bool:
    """Return whether names such as `cust_no`, `customer_id` and `customers` agree."""
    short, long = sorted(("".join(_list_entity_words(name)) for name in (first, second)), key=len)
    return len(short) >= MIN_ABBREVIATION_LENGTH and long.startswith(short.removesuffix("y"))


def _list_named_pairs(tables: _Tables) -> list[tuple[str, str]]:
    """Return the pairs of columns that are named alike, ids first and then by cardinality."""
    names = [str(name) for name, column in tables.rows.items() if _may_be_key(column)]
    stem = re.sub("^(train|test)[_-]", "", get_stem(tables.filename))
    pairs = []
    for side_name, column in tables.side.items():
        name = resolve_column_name(str(side_name), names)
        if _is_generic(str(side_name)):  # `id` of stores.csv is `store_id`.
            matches = [n for n in names if _names_same_entity(n, stem) and has_id_name(n)]
            name = min(matches, key=len, default=name) if column.is_unique else name
        if name and _may_be_key(column) and column.dtype.kind != "b":
            pairs.append((name, str(side_name)))
    return sorted(
        pairs, key=lambda pair: (not has_id_name(pair[0]), -tables.rows[pair[0]].nunique())
    )


def _find_event_date(tables: _Tables, time_pairs: Key) -> Key:
    """Return the side date that names the row's own event, as a booking's visit date does.

    It is part of the key if another date, which is never later, says when the side row was known.
    """
    for name, side_name in time_pairs:
        words, side_words = (
            [word for word in split_words(text) if not all(match_time_words(word))]
            for text in (name, side_name)
        )
        others = [tables.side[other] for _, other in time_pairs if other != side_name]
        is_booked = all(
            (dates <= tables.side[side_name]).mean() >= MIN_AGREEMENT for dates in others
        )
        if words and words == side_words and others and is_booked:
            return [(name, side_name)]
    return []


def _list_value_pairs(tables: _Tables) -> Iterator[tuple[str, str]]:
    """Yield the pairs of differently named columns that hold the same keys."""
    distinct = _find_distinct_values(tables.rows)
    for side_name, side_values in _find_distinct_values(tables.side).items():
        if resolve_column_name(side_name, distinct) and not _is_generic(side_name):
            continue
        for name, values in distinct.items():
            if name == side_name or (values.dtype.kind == "O") != (side_values.dtype.kind == "O"):
                continue
            smaller, larger = sorted((values, side_values), key=len)
            shared_count = smaller.isin(larger).sum()
            if shared_count < max(len(smaller) / 2, MIN_RENAMED_KEY_VALUES):
                continue
            if values.dtype.kind == "O" or _names_same_entity(name, side_name):
                yield name, side_name
                continue
            # Integers overlap by chance, unless their successors do not, or long ranges are equal.
            is_sparse = 2 * (smaller + 1).isin(larger).sum() < shared_count
            is_equal = shared_count >= MIN_AGREEMENT * len(larger) and smaller.max() == larger.max()
            is_named = has_id_name(name) or has_id_name(side_name)
            if (is_sparse or is_equal) and is_named and len(larger) > MAX_PHASE_COUNT:
                yield name, side_name


def _find_distinct_values(frame: pd.DataFrame) -> dict[str, pd.Index]:
    return {
        str(name): pd.Index(column.dropna().unique())
        for name, column in frame.items()
        if column.dtype.kind in "Oiuf" and _may_be_key(column) and not _is_named_time(column, all)
    }
