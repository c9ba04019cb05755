"""Choose the cross-validation strategy that mirrors how test relates to train."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import pandas as pd

from oofkit.arrays import Array
from oofkit.competition.leakage import hash_rows, measure_excess_duplicates
from oofkit.competition.profiles import (
    MAX_MISSING_FRACTION,
    ColumnProfile,
    Profiles,
    has_id_name,
    is_placeholder,
    match_time_words,
    profile_columns,
)
from oofkit.competition.readers import SourceTable, TableFile
from oofkit.competition.settings import FoldSettings, Settings, parse_settings
from oofkit.competition.times import find_later_date
from oofkit.errors import OofkitError
from oofkit.evaluation import CVPlan
from oofkit.paths import SETTINGS_FILENAME
from oofkit.tasks import LearningTask

DEFAULT_FOLD_COUNT = 5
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

    def add_zero_rows(
        self, train: SourceTable, folds: FoldSettings, settings: Settings
    ) -> TableFile:
        """Return `train` with the rows that `folds.absent` declares to be zeros."""

    def compute_steps(self, train: pd.DataFrame, times: pd.Series, folds: FoldSettings) -> Array:
        """Return each row's step from 0 at `folds.frequency`, or -1 if its time is missing."""

    def assign_folds(self, table: pd.DataFrame, steps: Array, folds: FoldSettings) -> Array:
        """Return the fold ids of the training rows, with which `table` starts, or -1."""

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


def complete_folds(
    declared: FoldSettings,
    table: pd.DataFrame,
    profiles: Profiles,
    y: Array,
    targets: Sequence[LearningTask],
    id_name: str | None,
    backtests: BacktestScheme,
) -> tuple[FoldSettings, str]:
    """Infer the fold settings that are not declared.

    Parameters
    ----------
    declared : FoldSettings
        The fields that were set take precedence.
    table : DataFrame
        The training rows and then the test rows, without leaking columns.
    profiles : dict of str to ColumnProfile
        Its columns.
    y : ndarray of shape (training rows, targets)
        The targets.
    targets : sequence of LearningTask
        Their tasks.
    id_name : str or None
        The id column.
    backtests : BacktestScheme
        Infers the fields of a forecast.

    Returns
    -------
    folds : FoldSettings
        Settings with a `kind`.
    reason : str
        The evidence, for the run summary.
    """
    overrides = declared.model_dump(exclude_unset=True)
    values = overrides
    reason = f"{SETTINGS_FILENAME} says so"
    if declared.kind is None:
        can_stratify = len(targets) == 1 and targets[0].compute_strata(y) is not None
        values, reason = _infer_strategy(table, profiles, y, id_name, can_stratify=can_stratify)

    def infer_forecast(time_name: str) -> dict[str, Any]:
        rows = table.drop(columns=[name for name in table if name == id_name != time_name])
        return backtests.infer_settings(rows, y, time_name, is_declared=declared.is_backtest)

    if values["kind"] == "time":
        if values["column"] in table and (targets[0].can_forecast or declared.is_backtest):
            values = values | infer_forecast(values["column"])
    elif declared.kind is None and targets[0].can_forecast:
        for time in filter(_ends_in_test, profiles.values()):
            if (forecast := infer_forecast(time.name)).get("origin"):
                values = _make_time_folds(time) | forecast
                reason = "test continues each series"
                break
    folds = parse_settings({"folds": values | overrides}).folds or declared
    if folds.is_backtest and folds.horizon is None:
        raise OofkitError(
            f"The horizon cannot be inferred from {folds.column} in test. Set folds.horizon in "
            f"{SETTINGS_FILENAME}."
        )
    return folds, reason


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
    times, _ = find_time_columns(profiles, id_name)
    has_time = any(time.kind == "M" or time.distinct_count >= step_count for time in times[:1])
    return None if has_time else assembled.name


def _infer_strategy(
    table: pd.DataFrame, profiles: Profiles, y: Array, id_name: str | None, *, can_stratify: bool
) -> tuple[dict[str, Any], str]:
    shuffled: dict[str, Any] = {"kind": "stratified" if can_stratify else "plain"}
    test_count = len(table) - len(y)
    times, ambiguous_times = find_time_columns(profiles, id_name)
    if times:
        return _make_time_folds(times[0]), "test is later than train"
    if is_placeholder(test_count, len(y)):
        reason = f"train suggests that, and the {test_count} rows of test are too few to tell"
        return _infer_from_train(table.iloc[: len(y)], profiles, y, id_name) or shuffled, reason
    features = table.drop(columns=[id_name] if id_name in table else [])
    duplicate_fraction = features.shape[1] and measure_excess_duplicates(features, profiles, len(y))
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
    for time in find_time_columns(split_profiles, id_name)[0]:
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


def get_group_keys(column: pd.Series, part: str) -> pd.Series:
    """Return each row's group: its value, its day, or its text before the last `_` or `-`."""
    if part == "day":
        return column.dt.normalize()
    if part == "prefix":
        return column.astype("str").str.replace(r"[_-][^_-]*$", "", regex=True)
    return column


def find_time_columns(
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
        train_keys = get_group_keys(train.iloc[rows], part).dropna()
        test_keys = get_group_keys(test.iloc[rows], part).dropna()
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
