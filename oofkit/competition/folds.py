"""Build the cross-validation plan that the fold settings describe, and store its assignment."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from oofkit.competition.backtest import assign_backtest_folds, describe_backtest
from oofkit.competition.competition import digest_values
from oofkit.competition.cv_inference import complete_folds, get_group_keys
from oofkit.competition.duplicates import hash_rows
from oofkit.competition.fold_file import read_fold_file
from oofkit.competition.ordering import to_ordinals
from oofkit.competition.panel import Frequency, Panel, mask_outlying_steps
from oofkit.competition.settings import MAX_SEED, FoldSettings, Settings, write_settings
from oofkit.errors import OofkitError
from oofkit.evaluation import CVPlan, assign_folds
from oofkit.file_io import read_json, write_bytes, write_json
from oofkit.hashing import compute_digest
from oofkit.metrics import Array, TargetSchema, TaskType
from oofkit.paths import SETTINGS_FILENAME, WorkspacePaths

INFERENCE_FILENAME = "folds.json"
MIN_RESAMPLED_GROUPS = 4
QUANTILE_STRATUM_COUNT = 10
# A stored assignment is named after these fields, and after others only if they are set.
_KEY_FIELDS = {"kind", "count", "shuffle", "seed", "column", "part"}


@dataclass(frozen=True, eq=False)
class Validation:
    """The complete fold settings, their plan, a forecast's series, and lines for the summary."""

    folds: FoldSettings
    cv_plan: CVPlan
    panel: Panel | None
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
    """

    paths: WorkspacePaths
    settings: Settings
    table: pd.DataFrame
    feature_names: list[str]
    train_ids: pa.Array
    targets: Sequence[TargetSchema]
    y: Array
    rows_key: str
    _unsaved: dict[Path, Array] = field(default_factory=dict)
    _inference: dict[str, Any] | None = None

    @property
    def train(self) -> pd.DataFrame:
        """The training rows of `table`."""
        return self.table.iloc[: len(self.y)]

    def build_validation(self, unusable_names: list[str]) -> Validation:
        """Return the validation scheme. Columns in `unusable_names` are no evidence for it."""
        folds = self.settings.folds or FoldSettings()
        inference = read_json(self.paths.get_state_file(INFERENCE_FILENAME), {})
        if folds.file and not folds.kind:
            folds = folds.model_copy(update={"kind": "plain"})
        elif not folds.kind or (folds.is_backtest and None in (folds.horizon, folds.series)):
            evidence = self.table.drop(columns=unusable_names)
            folds, reason = complete_folds(folds, evidence, self.y, self.targets, self.settings.id)
            inference = {"folds": folds.to_toml(), "reason": reason}
            self._inference = inference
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
        if folds.is_backtest and times is not None:
            notes += describe_backtest(folds, int(times.max()) + 1)
        return Validation(folds, plan, self._build_panel(folds, plan), notes)

    def save(self) -> None:
        """Store new fold assignments, and inferred settings as if they had been declared."""
        for path, fold_ids in self._unsaved.items():
            content = io.BytesIO()
            np.save(content, fold_ids)
            write_bytes(path, content.getvalue())
        if self._inference:
            write_json(self.paths.get_state_file(INFERENCE_FILENAME), self._inference)
            write_settings(self.paths, {"folds": self._inference["folds"]})

    def _build_panel(self, folds: FoldSettings, plan: CVPlan) -> Panel | None:
        if folds.series is None or not (folds.column and folds.frequency and folds.horizon):
            return None
        frequency = Frequency.parse(folds.frequency)
        steps = 0 if plan.times is None else plan.times[plan.median_split.train_indices].max() + 1
        panel = Panel(
            folds.column, tuple(folds.series), frequency, folds.horizon, folds.gap, int(steps)
        )
        is_visible = set(panel.columns) <= set(self.feature_names)
        return panel if is_visible and self.targets[0].task_type == TaskType.REGRESSION else None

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
        steps = mask_outlying_steps(Frequency.parse(folds.frequency).compute_steps(keys))
        return np.nan_to_num(steps - np.nanmin(steps), nan=-1).astype(np.int64)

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
            fold_ids = assign_backtest_folds(codes, folds)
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
        elif len(self.targets) == 1:
            values = pd.Series(self.y[:, 0])
            if self.targets[0].task_type != TaskType.REGRESSION:
                return self.y[:, 0]
        elif self.targets[0].task_type == TaskType.REGRESSION:
            values = pd.Series(self.y[:, 0])
        else:
            return pd.factorize(hash_rows(pd.DataFrame(self.y)))[0]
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
