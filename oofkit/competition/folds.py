"""Build the cross-validation plan that the fold settings describe, and store its assignment."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from oofkit.arrays import Array
from oofkit.competition.competition import digest_values
from oofkit.competition.cv_inference import BacktestScheme, complete_folds, get_group_keys
from oofkit.competition.files import open_data_file
from oofkit.competition.ids import join_ids, match_ids
from oofkit.competition.leakage import hash_rows
from oofkit.competition.profiles import Profiles, to_ordinals
from oofkit.competition.readers import TableFile, normalize_name, resolve_column_name
from oofkit.competition.settings import (
    MAX_FOLD_COUNT,
    MAX_SEED,
    FoldSettings,
    Settings,
    write_settings,
)
from oofkit.errors import OofkitError, format_list
from oofkit.evaluation import CVPlan, assign_folds
from oofkit.file_io import read_json, write_bytes, write_json
from oofkit.hashing import compute_digest
from oofkit.paths import SETTINGS_FILENAME, WorkspacePaths
from oofkit.tasks import LearningTask

INFERENCE_FILENAME = "folds.json"
MIN_RESAMPLED_GROUPS = 4  # A subsample of half the groups then has two.
QUANTILE_STRATUM_COUNT = 10  # Deciles.
# A stored assignment is named after these fields, and after others only if they are set.
_KEY_FIELDS = {"kind", "count", "shuffle", "seed", "column", "part"}


def read_fold_file(
    paths: WorkspacePaths,
    settings: Settings,
    folds: FoldSettings,
    train_ids: pa.Array,
    codes: Array | None,
) -> Array:
    """Return the `(repeats, rows)` fold ids in `folds.file`, one repeat per fold column.

    Rows are matched by id, or by position if the file has no id column. Folds are renumbered from
    0 in sorted order, and -1 marks a row that is never validated. `codes` are the declared groups
    or time ranks, which the assignment must respect.
    """
    file = open_data_file(paths, folds.file or "", settings)
    id_names = settings.id_columns or ["id"]
    id_columns = [
        column for name in id_names if (column := resolve_column_name(name, file.columns))
    ]
    fold_columns = _find_fold_columns(file, id_columns)
    table = file.read(string_columns=id_columns)
    if id_columns:
        indices = match_ids(
            train_ids, join_ids(table, id_columns, settings.id_separator, file.name)
        )
        if (indices < 0).any():
            raise OofkitError(
                f"{file.name} lacks {(indices < 0).sum():,} ids of train, such as "
                f"{train_ids[int(indices.argmin())]}. Give every training row a fold."
            )
        table = table.take(indices)
    elif len(table) != len(train_ids):
        raise OofkitError(
            f"{file.name} has {len(table):,} rows and no column {format_list(id_names)}, and train "
            f"has {len(train_ids):,} rows. Add the id column."
        )
    fold_ids = np.stack([_encode_folds(table[name], name, file.name) for name in fold_columns])
    is_validated = fold_ids >= 0
    if np.ptp(fold_ids.max(axis=1)) or (is_validated != is_validated[0]).any():
        raise OofkitError(
            f"{format_list(fold_columns)} of {file.name} must have the same number of folds and "
            "validate the same rows. Keep one of them."
        )
    if codes is not None:
        _validate_codes(fold_ids, codes, folds)
    return fold_ids


def _find_fold_columns(file: TableFile, id_columns: list[str]) -> list[str]:
    names = [name for name in file.columns if name not in id_columns]
    fold_columns = [name for name in names if re.search("fold|^cv", normalize_name(name))]
    if not fold_columns and len(names) != 1:
        raise OofkitError(
            f"{file.name} must have one column of folds; got {format_list(names) or 'none'}. "
            "Name that column fold."
        )
    return fold_columns or names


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


@dataclass(frozen=True, eq=False)
class ValidationScheme:
    """The complete fold settings, their plan, the tasks under them, and lines for the summary."""

    folds: FoldSettings
    cv_plan: CVPlan
    targets: tuple[LearningTask, ...]
    notes: list[str]


@dataclass
class FoldAssigner:
    """Completes the fold settings, and assigns the training rows or reads their stored folds.

    Attributes
    ----------
    table : DataFrame
        The training rows and then the test rows, with the columns that are not features too.
    feature_names : list of str
        The columns of `Competition.table`.
    inference : dict or None
        The folds that were inferred, and the reason, until `save` stores them.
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
    _unsaved: dict[Path, Array] = field(default_factory=dict)

    @property
    def train(self) -> pd.DataFrame:
        """The training rows of `table`."""
        return self.table.iloc[: len(self.y)]

    def build_validation(self, profiles: Profiles) -> ValidationScheme:
        """Return the validation scheme. Only the columns in `profiles` are evidence for it."""
        folds = self.settings.folds or FoldSettings()
        inference = self.inference or read_json(self.paths.get_state_file(INFERENCE_FILENAME), {})
        if folds.file and not folds.kind:
            folds = folds.model_copy(update={"kind": "plain"})
        elif not folds.kind or (folds.is_backtest and None in (folds.horizon, folds.series)):
            evidence = self.table[list(profiles)]
            folds, reason = complete_folds(
                folds, evidence, profiles, self.y, self.targets, self.settings.id, self.backtests
            )
            inference = {"folds": folds.to_toml(), "reason": reason}
            self.inference = inference
        is_inferred = inference.get("folds") == folds.to_toml()
        reason = inference["reason"] if is_inferred else f"{SETTINGS_FILENAME} says so"
        codes = self._encode_keys(folds)
        if folds.file:
            fold_ids = read_fold_file(self.paths, self.settings, folds, self.train_ids, codes)
        else:
            fold_ids = np.atleast_2d(self._load_or_assign(folds, codes))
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
        plan = CVPlan(fold_ids, codes if has_groups else None, times, folds.gap, folds.is_backtest)
        notes = [f"Validation: {_describe_folds(folds, plan)}, because {reason}."]
        targets = tuple(self.targets)
        if folds.is_backtest and times is not None:
            notes += self.backtests.describe(folds, plan)
            if {folds.column, *(folds.series or ())} <= set(self.feature_names):
                targets = self.backtests.create_tasks(targets, self.table, folds, plan)
        return ValidationScheme(folds, plan, targets, notes)

    def save(self) -> None:
        """Store new fold assignments, and inferred settings as if they had been declared."""
        for path, fold_ids in self._unsaved.items():
            content = io.BytesIO()
            np.save(content, fold_ids)
            write_bytes(path, content.getvalue())
        if self.inference:
            write_json(self.paths.get_state_file(INFERENCE_FILENAME), self.inference)
            write_settings(self.paths, {"folds": self.inference["folds"]})

    def _encode_keys(self, folds: FoldSettings) -> Array | None:
        """Return group codes or time ranks, or None for independent rows."""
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
            keys = get_group_keys(column, folds.part)
            return pd.factorize(keys, sort=True, use_na_sentinel=False)[0]
        # A row without a time could be from any time, so only the refit may train on it.
        ranks = self._rank_times(folds)
        return np.where(ranks < 0, ranks.max(), ranks)

    def _rank_times(self, folds: FoldSettings) -> Array:
        """Return each row's time step from 0, or -1 if its time is missing."""
        keys = get_group_keys(self.train[folds.column], folds.part)
        ordinals = keys if keys.dtype.kind in "Miuf" else to_ordinals(keys)
        if ordinals is None or pd.isna(ordinals).all():
            raise OofkitError(
                f"Time folds need dates or numbers, and {folds.column} holds values such as "
                f"{keys.iloc[0]!r}. Change folds.column in {SETTINGS_FILENAME}."
            )
        if not folds.frequency:
            return pd.factorize(ordinals, sort=True)[0]
        return self.backtests.compute_steps(self.train, keys, folds)

    def _load_or_assign(self, folds: FoldSettings, codes: Array | None) -> Array:
        values = folds.model_dump(include=_KEY_FIELDS) | folds.model_dump(exclude_defaults=True)
        key = compute_digest(self.rows_key, values, digest_values(codes))
        path = self.paths.folds_directory / f"{key}.npy"
        try:
            return np.load(path)
        except OSError, ValueError, EOFError:
            self._unsaved[path] = self._assign_rows(folds, codes)
        return self._unsaved[path]

    def _assign_rows(self, folds: FoldSettings, codes: Array | None) -> Array:
        if folds.is_backtest and codes is not None:
            fold_ids = self.backtests.assign_folds(self.table, codes, folds)
            return np.where(self._rank_times(folds) < 0, np.int8(-1), fold_ids)
        kind = folds.kind or "plain"
        labels = self._compute_strata(folds) if kind == "stratified" else np.zeros(len(self.y))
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
            fold_ids[:, self._rank_times(folds) < 0] = -1
        return fold_ids

    def _compute_strata(self, folds: FoldSettings) -> Array:
        if folds.column:
            values = self.train[folds.column]
        elif (strata := self.targets[0].compute_strata(self.y)) is None:
            values = pd.Series(self.y[:, 0])
        else:
            is_single = len(self.targets) == 1
            return strata[:, 0] if is_single else pd.factorize(hash_rows(pd.DataFrame(strata)))[0]
        if values.dtype.kind in "Mif" and values.nunique() > QUANTILE_STRATUM_COUNT:
            values = np.ceil(values.rank(pct=True) * QUANTILE_STRATUM_COUNT)
        return pd.factorize(values, use_na_sentinel=False)[0]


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
