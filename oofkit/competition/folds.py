"""Choose the folds that mirror how test relates to train, assign the rows, and store that."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pandas as pd
import pyarrow as pa

from oofkit.arrays import Array
from oofkit.competition.competition import digest_values
from oofkit.competition.files import open_data_file
from oofkit.competition.ids import join_ids, require_ids
from oofkit.competition.leakage import hash_rows, measure_excess_duplicates
from oofkit.competition.profiles import (
    MAX_MISSING_FRACTION,
    ColumnProfile,
    Profiles,
    has_id_name,
    is_placeholder,
    match_time_words,
    profile_columns,
    to_ordinals,
)
from oofkit.competition.readers import SourceTable, TableFile, normalize_name, resolve_column_names
from oofkit.competition.settings import (
    MAX_FOLD_COUNT,
    MAX_SEED,
    FoldSettings,
    Settings,
    parse_settings,
    write_settings,
)
from oofkit.competition.times import find_later_date
from oofkit.errors import OofkitError, format_list
from oofkit.evaluation import CVPlan, assign_folds
from oofkit.file_io import read_json, write_bytes, write_json
from oofkit.hashing import compute_digest
from oofkit.paths import SETTINGS_FILENAME, WorkspacePaths
from oofkit.tasks import LearningTask

INFERENCE_FILENAME = "folds.json"
DECLARED_REASON = f"{SETTINGS_FILENAME} says so"
MIN_RESAMPLED_GROUPS = 4  # A subsample of half the groups then has two.
QUANTILE_STRATUM_COUNT = 10  # Deciles.
# A stored assignment is named after these fields, and after others only if they are set.
_KEY_FIELDS = {"kind", "count", "shuffle", "seed", "column", "part"}

DEFAULT_FOLD_COUNT = 5  # Ten take twice the time, and gain no more on test than a refit does.
MIN_DISTINCT_ROWS = 2 * DEFAULT_FOLD_COUNT  # Two per fold.
MIN_TIME_STEPS = 3  # One to train on, and two folds.
MIN_GROUP_COUNT = DEFAULT_FOLD_COUNT + 1
# With fewer rows in groups, shuffled folds are hardly optimistic, and repeats may be chance.
MIN_GROUPED_FRACTION = 0.2
MIN_GROUPED_ROWS = 20
# Under a random split, test shares a value as often as training rows do, and not a tenth as often.
MAX_SHARED_RATIO = 0.1
NEGLIGIBLE_SHARED_FRACTION = 0.01
PREVIEW_ROWS = 3000  # Bounds the cost of the columns that hold no groups.


class BacktestScheme(Protocol):
    """Time folds that each forecast test's horizon. `oofkit.forecasting` implements them."""

    def infer_settings(
        self, table: pd.DataFrame, y: Array, time_column: str, *, is_declared: bool
    ) -> dict[str, Any]:
        """Return the fields of `FoldSettings` that describe a forecast, if `table` holds one."""

    def select_latest_rows(
        self, train: SourceTable, test: SourceTable, max_rows: int, date_order: str | None
    ) -> SourceTable:
        """Return train's latest whole steps within `max_rows`, or `train` if it has no steps."""

    def add_zero_rows(
        self, train: SourceTable, folds: FoldSettings, settings: Settings
    ) -> TableFile:
        """Return `train` with the rows that `folds.absent` declares to be zeros."""

    def compute_steps(self, train: pd.DataFrame, times: pd.Series, folds: FoldSettings) -> Array:
        """Return each row's step from 0 at `folds.frequency`, or -1 if its time is missing."""

    def assign_folds(self, table: pd.DataFrame, steps: Array, folds: FoldSettings) -> Array:
        """Return the fold ids of the training rows, with which `table` starts, or -1."""

    def list_new_keys(
        self, table: pd.DataFrame, folds: FoldSettings, train_count: int
    ) -> list[str]:
        """Return the series columns whose values after `train_count` rows are mostly new."""

    def describe(self, folds: FoldSettings, plan: CVPlan) -> list[str]:
        """Return the run summary's lines."""

    def create_tasks(
        self,
        targets: Sequence[LearningTask],
        table: pd.DataFrame,
        folds: FoldSettings,
        plan: CVPlan,
    ) -> tuple[LearningTask, ...]:
        """Return the tasks that forecast `targets`, or `targets` if they cannot be forecast."""


@dataclass
class ValidationScheme:
    """Completes the fold settings, and assigns the training rows or reads their stored folds.

    Attributes
    ----------
    table : DataFrame
        The training rows and then the test rows, with the columns that are not features too.
    feature_names : list of str
        The columns of `Competition.table`.
    targets : sequence of LearningTask
        The tasks, which `build_plan` adapts to the folds.
    inference : dict or None
        The folds that were inferred, and the reason, until `save` stores them.
    folds : FoldSettings
        The settings that `build_plan` completed.
    """

    paths: WorkspacePaths
    settings: Settings
    table: pd.DataFrame
    feature_names: list[str]
    train_ids: pa.Array
    targets: Sequence[LearningTask]
    y: Array
    rows_key: str
    backtests: BacktestScheme
    inference: dict[str, Any] | None = None
    folds: FoldSettings = field(init=False)
    _unsaved: dict[Path, Array] = field(default_factory=dict)

    @property
    def train(self) -> pd.DataFrame:
        """The training rows of `table`."""
        return self.table.iloc[: len(self.y)]

    def build_plan(self, profiles: Profiles) -> tuple[CVPlan, list[str]]:
        """Return the plan and the summary's lines. Only the columns in `profiles` are evidence."""
        folds = self.settings.folds or FoldSettings()
        is_forecast = (folds.horizon, folds.frequency, folds.series) != (None, None, None)
        if folds.file and not folds.kind:
            folds = folds.model_copy(update={"kind": "plain"})
        elif not folds.kind or (is_forecast and None in (folds.horizon, folds.series)):
            folds = self._complete_folds(folds, profiles, is_forecast=is_forecast)
        self.folds = folds
        inference = self.inference or read_json(self.paths.get_state_file(INFERENCE_FILENAME), {})
        is_inferred = inference.get("folds") == folds.to_toml()
        reason = inference["reason"] if is_inferred else DECLARED_REASON
        codes = self._encode_keys()
        fold_ids = self._read_fold_file(codes) if folds.file else self._load_or_assign(codes)
        # Rows with one timestamp are as dependent as rows of one group.
        has_groups = (
            codes is not None
            and np.count_nonzero(np.bincount(codes[fold_ids[0] >= 0])) >= MIN_RESAMPLED_GROUPS
        )
        times = codes if folds.kind == "time" else None
        if times is not None and times[fold_ids[0] >= 0].min() <= folds.gap:
            raise OofkitError(
                f"folds.gap = {folds.gap} leaves the first fold no training rows. Lower it in "
                f"{SETTINGS_FILENAME}."
            )
        plan = CVPlan(
            fold_ids, codes if has_groups else None, times, folds.gap, bool(folds.horizon)
        )
        notes = [f"Validation: {_describe_folds(folds, plan)}, because {reason}."]
        if folds.horizon:
            notes += self.backtests.describe(folds, plan)
            if {folds.column, *(folds.series or ())} <= set(self.feature_names):
                self.targets = self.backtests.create_tasks(self.targets, self.table, folds, plan)
        return plan, notes

    def save(self) -> None:
        """Store new fold assignments, and inferred settings as if they had been declared."""
        for path, fold_ids in self._unsaved.items():
            content = io.BytesIO()
            np.save(content, fold_ids)
            write_bytes(path, content.getvalue())
        if self.inference:
            write_json(self.paths.get_state_file(INFERENCE_FILENAME), self.inference)
            write_settings(self.paths, {"folds": self.inference["folds"]})

    def _complete_folds(
        self, declared: FoldSettings, profiles: Profiles, *, is_forecast: bool
    ) -> FoldSettings:
        """Infer the fields that `declared` does not set, and keep the evidence in `inference`."""
        overrides = declared.model_dump(exclude_unset=True)
        values, reason = (
            (overrides, DECLARED_REASON) if declared.kind else self._infer_kind(profiles)
        )
        can_forecast = self.targets[0].can_forecast

        def infer_forecast(time_name: str) -> dict[str, Any]:
            rows = self.table[[n for n in profiles if n != self.settings.id or n == time_name]]
            return self.backtests.infer_settings(rows, self.y, time_name, is_declared=is_forecast)

        if values["kind"] == "time":
            if values["column"] in profiles and (can_forecast or is_forecast):
                values = values | infer_forecast(values["column"])
        elif declared.kind is None and can_forecast:
            for time in filter(_ends_in_test, profiles.values()):
                if (forecast := infer_forecast(time.name)).get("origin"):
                    values = _make_time_folds(time) | forecast
                    reason = "test continues each series"
                    break
        folds = parse_settings({"folds": values | overrides}).folds or declared
        if is_forecast and not folds.horizon:
            raise OofkitError(
                f"The horizon cannot be inferred from {folds.column} in test. Set folds.horizon in "
                f"{SETTINGS_FILENAME}."
            )
        self.inference = {"folds": folds.to_toml(), "reason": reason}
        return folds

    def _infer_kind(self, profiles: Profiles) -> tuple[dict[str, Any], str]:
        table = self.table[list(profiles)]
        y = self.y
        id_name = self.settings.id
        can_stratify = len(self.targets) == 1 and self.targets[0].compute_strata(y) is not None
        shuffled: dict[str, Any] = {"kind": "stratified" if can_stratify else "plain"}
        test_count = len(table) - len(y)
        times, ambiguous_times = _find_time_columns(profiles, id_name)
        if times:
            return _make_time_folds(times[0]), "test is later than train"
        if is_placeholder(test_count, len(y)):
            reason = f"train suggests that, and the {test_count} rows of test are too few to tell"
            return _infer_from_train(table.iloc[: len(y)], profiles, y, id_name) or shuffled, reason
        features = table.drop(columns=[id_name] if id_name in table else [])
        duplicate_fraction = features.shape[1] and measure_excess_duplicates(
            features, profiles, len(y)
        )
        if duplicate_fraction:
            # Every continuous column of a repeated row would otherwise pass for a group.
            is_first = ~pd.Series(hash_rows(features.iloc[: len(y)])).duplicated().to_numpy()
            y = y[is_first]
            profiles = profile_columns(table[np.r_[is_first, np.ones(test_count, bool)]], y)
        if group := _find_group_folds(profiles):
            name = group["column"]
            key = name if group["part"] == "whole" else f"{group['part']} of {name}"
            return group, f"rows of train share a {key} and test has other ones"
        if ambiguous_times:
            return _make_time_folds(ambiguous_times[0]), "test is later than train"
        if duplicate_fraction and len(y) >= MIN_DISTINCT_ROWS:
            reason = f"{duplicate_fraction:.0%} of train has a copy in train, unlike test"
            return shuffled | {"group_duplicates": True}, reason
        return shuffled, "no time order or group separates test from train"

    def _read_fold_file(self, codes: Array | None) -> Array:
        """Return the `(repeats, rows)` fold ids in `folds.file`, one repeat per fold column.

        Rows are matched by id, or by position if the file has no id column. Folds are renumbered
        from 0 in sorted order, and -1 marks a row that is never validated. `codes` are the declared
        groups or time ranks, which the assignment must respect.
        """
        file = open_data_file(self.paths, self.folds.file or "", self.settings)
        id_names = self.settings.id_columns or ["id"]
        id_columns = list(filter(None, resolve_column_names(id_names, file).values()))
        names = [name for name in file.columns if name not in id_columns]
        fold_names = [name for name in names if re.search("fold|^cv", normalize_name(name))]
        if not fold_names and len(names) != 1:
            raise OofkitError(
                f"{file.name} must have one column of folds; got {format_list(names) or 'none'}. "
                "Name that column fold."
            )
        table = file.read(string_columns=id_columns)
        if id_columns:
            ids = join_ids(table, id_columns, self.settings.id_separator, file.name)
            table = table.take(require_ids(self.train_ids, ids, "train", file.name))
        elif len(table) != len(self.y):
            raise OofkitError(
                f"{file.name} has {len(table):,} rows and no column {format_list(id_names)}, and "
                f"train has {len(self.y):,} rows. Add the id column."
            )
        fold_ids = np.stack([_encode_folds(table[n], n, file.name) for n in fold_names or names])
        is_validated = fold_ids >= 0
        if np.ptp(fold_ids.max(axis=1)) or (is_validated != is_validated[0]).any():
            raise OofkitError(
                f"{format_list(fold_names)} of {file.name} must have the same number of folds and "
                "validate the same rows. Keep one of them."
            )
        if codes is not None:
            _validate_codes(fold_ids, codes, self.folds)
        return fold_ids

    def _encode_keys(self) -> Array | None:
        """Return group codes or time ranks, or None for independent rows."""
        folds = self.folds
        if folds.group_duplicates:
            names = [name for name in self.feature_names if name != self.settings.id]
            return pd.factorize(hash_rows(self.train[names or self.feature_names]))[0]
        if folds.kind not in ("group", "time"):
            return None
        column = self.train[folds.column]
        if folds.part == "day" and column.dtype.kind != "M":
            raise OofkitError(
                f'folds.part = "day" needs dates, and {folds.column} holds values such as '
                f"{column.iloc[0]}. Change it in {SETTINGS_FILENAME}."
            )
        if folds.kind == "group":
            keys = _get_group_keys(column, folds.part)
            return pd.factorize(keys, sort=True, use_na_sentinel=False)[0]
        # A row without a time could be from any time, so only the refit may train on it.
        ranks = self._rank_times()
        return np.where(ranks < 0, ranks.max(), ranks)

    def _rank_times(self) -> Array:
        """Return each row's time step from 0, or -1 if its time is missing."""
        folds = self.folds
        keys = _get_group_keys(self.train[folds.column], folds.part)
        ordinals = keys if keys.dtype.kind in "Miuf" else to_ordinals(keys)
        if ordinals is None or pd.isna(ordinals).all():
            raise OofkitError(
                f"Time folds need dates or numbers, and {folds.column} holds values such as "
                f"{keys.iloc[0]!r}. Change folds.column in {SETTINGS_FILENAME}."
            )
        if not folds.frequency:
            return pd.factorize(ordinals, sort=True)[0]
        return self.backtests.compute_steps(self.train, keys, folds)

    def _load_or_assign(self, codes: Array | None) -> Array:
        folds = self.folds
        values = folds.model_dump(include=_KEY_FIELDS) | folds.model_dump(exclude_defaults=True)
        key = compute_digest(self.rows_key, values, digest_values(codes))
        path = self.paths.folds_directory / f"{key}.npy"
        try:
            return np.atleast_2d(np.load(path))
        except OSError, ValueError, EOFError:
            self._unsaved[path] = self._assign_rows(codes)
        return np.atleast_2d(self._unsaved[path])

    def _assign_rows(self, codes: Array | None) -> Array:
        folds = self.folds
        if folds.horizon and codes is not None:
            fold_ids = self.backtests.assign_folds(self.table, codes, folds)
            return np.where(self._rank_times() < 0, np.int8(-1), fold_ids)
        kind = folds.kind or "plain"
        labels = self._compute_strata() if kind == "stratified" else np.zeros(len(self.y))
        rows = np.arange(len(labels))
        if folds.group_duplicates and codes is not None:
            labels = labels[np.unique(codes, return_index=True)[1]]
            rows = codes
            codes = None
        max_count = len(labels) // 2 if codes is None else codes.max() + (kind == "group")
        if max_count < folds.count:
            units = f"{len(labels)} rows" if codes is None else f"the few values of {folds.column}"
            raise OofkitError(
                f"{folds.count} folds cannot be made of {units}. Lower folds.count in "
                f"{SETTINGS_FILENAME}."
            )
        seeds = ((folds.seed + repeat) % (MAX_SEED + 1) for repeat in range(folds.repeats))
        fold_ids = np.stack(
            [
                assign_folds(
                    kind, folds.count, shuffle=folds.shuffle, seed=seed, labels=labels, codes=codes
                )[rows]
                for seed in seeds
            ]
        )
        if kind == "time":
            fold_ids[:, self._rank_times() < 0] = -1
        return fold_ids

    def _compute_strata(self) -> Array:
        if self.folds.column:
            values = self.train[self.folds.column]
        elif (strata := self.targets[0].compute_strata(self.y)) is None:
            values = pd.Series(self.y[:, 0])
        else:
            is_single = len(self.targets) == 1
            return strata[:, 0] if is_single else pd.factorize(hash_rows(pd.DataFrame(strata)))[0]
        if values.dtype.kind in "Mif" and values.nunique() > QUANTILE_STRATUM_COUNT:
            values = np.ceil(values.rank(pct=True) * QUANTILE_STRATUM_COUNT)
        return pd.factorize(values, use_na_sentinel=False)[0]


def _encode_folds(column: pa.ChunkedArray, name: str, filename: str) -> Array:
    values = column.to_pandas()
    if values.isna().any() or (values == "").any():
        raise OofkitError(f"{name} in {filename} has a missing value. Give every row a fold.")
    fold_ids, distinct = pd.factorize(values.mask(values == -1), sort=True)
    if not 1 < len(distinct) <= MAX_FOLD_COUNT:
        raise OofkitError(
            f"{name} in {filename} must hold 2 to {MAX_FOLD_COUNT} folds; got {len(distinct):,}."
        )
    return fold_ids.astype(np.int8)


def _validate_codes(fold_ids: Array, codes: Array, folds: FoldSettings) -> None:
    for repeat_ids in fold_ids:
        if folds.kind == "time":
            limits = (
                pd.Series(codes).groupby(repeat_ids).agg(["min", "max"]).drop(-1, errors="ignore")
            )
            first_times = limits["min"].to_numpy()
            is_valid = (first_times > np.r_[codes.min(), limits["max"].to_numpy()[:-1]]).all()
            requirement = f"follow {folds.column}, and the earliest rows must have fold -1"
        else:
            is_valid = pd.Series(repeat_ids).groupby(codes).nunique().max() == 1
            requirement = f"keep each {folds.column or 'duplicate row'} in one fold"
        if not is_valid:
            raise OofkitError(
                f"The folds of {folds.file} must {requirement}. Correct the file, or keep only "
                "`file` in the folds setting."
            )


def _describe_folds(folds: FoldSettings, plan: CVPlan) -> str:
    count = plan.fold_count
    if folds.file:
        return f"{count} folds from {folds.file}"
    if folds.kind == "time":
        return f"{count} folds follow time in {folds.column}"
    key = folds.column if folds.part == "whole" else f"the {folds.part} of {folds.column}"
    text = (
        f"{count} folds grouped by {key}"
        if folds.kind == "group"
        else f"{count} {folds.kind} folds"
    )
    text += f" by {folds.column}" if folds.kind == "stratified" and folds.column else ""
    text += " that keep duplicate rows together" if folds.group_duplicates else ""
    return text + (f", repeated {folds.repeats} times" if folds.repeats > 1 else "")


# The evidence of times and groups


def find_assembled_time(
    table: pd.DataFrame, profiles: Profiles, y: Array, id_name: str | None
) -> str | None:
    """Return the name of an assembled date that is a finer time than any column of `table`."""
    date = find_later_date(table, len(y))
    if date is None:
        return None
    (assembled,) = profile_columns(date.to_frame(), y).values()
    step_count = assembled.distinct_count
    if step_count < MIN_TIME_STEPS or assembled.missing_fraction > MAX_MISSING_FRACTION:
        return None
    times, _ = _find_time_columns(profiles, id_name)
    has_time = any(time.kind == "M" or time.distinct_count >= step_count for time in times[:1])
    return None if has_time else assembled.name


def _ends_in_test(column: ColumnProfile) -> bool:
    """Return whether a column is a time whose latest value is in test."""
    is_time = column.kind == "M" or (column.kind in "iuf" and any(match_time_words(column.name)))
    return is_time and column.test.max() > column.train.max()


def _make_time_folds(time: ColumnProfile) -> dict[str, Any]:
    count = min(DEFAULT_FOLD_COUNT, time.distinct_count - 1)
    return {"kind": "time", "column": time.name, "count": count}


def _infer_from_train(
    train: pd.DataFrame, profiles: Profiles, y: Array, id_name: str | None
) -> dict[str, Any] | None:
    """Return time or group folds if train's own order or keys suggest them.

    The last fifth of the file stands in for test. A key that is spread over the file counts if it
    is an identifier, since grouping needlessly costs less than letting a group leak.
    """
    split_profiles = profile_columns(train, y[: len(y) - len(y) // DEFAULT_FOLD_COUNT])
    for time in _find_time_columns(split_profiles, id_name)[0]:
        if time.kind == "M" or profiles[time.name].is_named_time(numbers_rows=False):
            return _make_time_folds(profiles[time.name])
    if group := _find_group_folds(split_profiles):
        return group
    for name, column in profiles.items():
        is_code = column.kind == "O" and column.train.iloc[:PREVIEW_ROWS].str.contains(r"\d").all()
        # An entity has fewer rows than there are entities, unlike a category.
        if (is_code or has_id_name(name)) and len(y) ** 0.5 < column.distinct_count <= len(y) / 2:
            return {"kind": "group", "column": name, "part": "whole"}
    return None


def _get_group_keys(column: pd.Series, part: str) -> pd.Series:
    """Return each row's group: its value, its day, or its text before the last `_` or `-`."""
    if part == "day":
        return column.dt.normalize()
    if part == "prefix":
        return column.astype("str").str.replace(r"[_-][^_-]*$", "", regex=True)
    return column


def _find_time_columns(
    profiles: Profiles, id_name: str | None
) -> tuple[list[ColumnProfile], list[ColumnProfile]]:
    """Return the columns that are times, best first, and those that could also be groups."""
    ranks = {}
    ambiguous = []
    for name, column in profiles.items():
        if not column.is_test_later:
            continue
        is_id = name == id_name or has_id_name(name)
        is_named_time = column.is_named_time(numbers_rows=is_id)
        if is_id and not is_named_time and column.kind != "M":
            continue
        ordinals = column.ordinals
        if ordinals is None or np.isnan(ordinals).mean() > MAX_MISSING_FRACTION:
            continue
        step_count = len(pd.unique(ordinals[~np.isnan(ordinals)]))
        if step_count < MIN_TIME_STEPS:
            continue
        is_string = column.kind == "O"
        if column.kind == "M":
            ranks[column] = (0, -step_count)
        elif is_named_time or (
            is_string
            and column.train.iloc[:PREVIEW_ROWS].dropna().str.match(r"(19|20)\d\d\D").all()
        ):
            ranks[column] = (1, -step_count)
        elif is_string:
            continue
        elif step_count > len(ordinals) / 2 or column.has_target_drift:
            ranks[column] = (2, -step_count)
        else:
            ambiguous.append(column)
    return sorted(ranks, key=ranks.__getitem__), ambiguous


def _find_group_folds(profiles: Profiles) -> dict[str, Any] | None:
    """Return folds by the column, or part of one, with the fewest groups that test lacks."""
    candidates = []
    for name, column in profiles.items():
        if not _may_hold_groups(column.train.iloc[:PREVIEW_ROWS], column.test.iloc[:PREVIEW_ROWS]):
            continue
        parts = {"M": ("day", "whole"), "b": (), "O": ("whole", "prefix")}
        for part in parts.get(column.kind, ("whole",)):
            if rank := _rank_group_keys(column.train, column.test, part):
                candidates.append((rank, {"kind": "group", "column": name, "part": part}))
    return min(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _may_hold_groups(train: pd.Series, test: pd.Series) -> bool:
    """Reject most columns in a few calls, since pandas' overhead dominates on wide tables."""
    if train.dtype.kind not in "if":
        return not test.dropna().isin(train.unique()).mean() > MAX_SHARED_RATIO
    values = np.sort(train.to_numpy())
    test_values = np.sort(test.to_numpy())
    repeated_fraction = min(2 * (values[1:] == values[:-1]).mean(), 1)
    nearest = values[np.minimum(values.searchsorted(test_values), len(values) - 1)]
    return bool((nearest == test_values).mean() < MAX_SHARED_RATIO * repeated_fraction)


def _rank_group_keys(train: pd.Series, test: pd.Series, part: str) -> tuple[bool, bool, int] | None:
    """Return a sort key, lowest for the best grouping, or None if the keys are not groups."""
    for rows in (slice(PREVIEW_ROWS), slice(None)):
        train_keys = _get_group_keys(train.iloc[rows], part).dropna()
        test_keys = _get_group_keys(test.iloc[rows], part).dropna()
        if not (len(train_keys) and len(test_keys)):
            continue
        codes = pd.factorize(pd.concat([train_keys, test_keys]))[0]
        sizes = np.bincount(codes[: len(train_keys)], minlength=codes.max() + 1)
        test_codes = codes[len(train_keys) :]
        grouped_fraction = sizes[sizes > 1].sum() / len(train_keys)
        shared_fraction = (sizes[test_codes] > 0).mean()
        if not grouped_fraction or shared_fraction > MAX_SHARED_RATIO * grouped_fraction:
            return None
    if not (len(train_keys) and len(test_keys)):
        return None
    is_float = train.dtype.kind == "f" and bool((train_keys % 1).any())
    is_grouped = (
        sizes[sizes > 1].sum() > max(MIN_GROUPED_FRACTION * len(train), MIN_GROUPED_ROWS)
        and (sizes > 1).sum() >= MIN_GROUP_COUNT
        # A placeholder test file of constant rows shares no measurement with train either.
        and not (train.dtype.kind == "f" and len(np.unique(test_codes)) < MIN_GROUP_COUNT)
    )
    is_shared = bool(shared_fraction > NEGLIGIBLE_SHARED_FRACTION)
    return (is_shared, is_float, int(np.count_nonzero(sizes))) if is_grouped else None
