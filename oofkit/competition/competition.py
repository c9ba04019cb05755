"""A loaded competition: its rows, targets, folds and submission schema."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from oofkit.arrays import Array
from oofkit.competition.leakage import find_perfect_predictors, is_informative_id
from oofkit.competition.readers import MAX_EXACT_FLOAT_INTEGER
from oofkit.competition.settings import Settings
from oofkit.competition.submission_schema import SubmissionSchema
from oofkit.competition.tables import NewRows, RowParser
from oofkit.competition.times import find_unvalidated_terms
from oofkit.errors import OofkitError, format_list
from oofkit.evaluation import CVPlan, Evaluator
from oofkit.hashing import compute_digest, digest_bytes
from oofkit.paths import SETTINGS_FILENAME


@dataclass(frozen=True, eq=False, repr=False)
class Competition:
    """A competition's data, as models and ensembles use it.

    Attributes
    ----------
    settings : Settings
        Declared and inferred settings.
    table : DataFrame
        The training rows, then the test rows, then any original rows, without the targets.
    train_ids, test_ids : pyarrow.Array
        The rows' ids, as strings.
    unlabeled_mask : ndarray of shape (rows in the training file,)
        The rows that were excluded because they have no target.
    original_y : ndarray of shape (original rows, targets)
        The targets of the original rows.
    label_columns : dict of str to ndarray of shape (train rows + original rows,)
        The columns from which a task derives its labels, such as a time and an event.
    auxiliary_columns : dict of str to ndarray of shape (train rows + original rows,)
        The columns of the setting `auxiliary`, which are missing in the original rows.
    rows_key : str
        A digest of the ids and the targets.
    row_parser : RowParser
        The column types and side tables, for `parse_rows`.
    notes : list of str
        The fold strategy, and what was excluded or reinterpreted while reading.
    """

    settings: Settings
    table: pd.DataFrame
    train_ids: pa.Array
    test_ids: pa.Array
    unlabeled_mask: Array
    evaluator: Evaluator
    submission_schema: SubmissionSchema
    original_y: Array
    label_columns: dict[str, Array]
    auxiliary_columns: dict[str, Array]
    rows_key: str
    row_parser: RowParser
    notes: list[str]

    @property
    def train(self) -> pd.DataFrame:
        """The training rows, without the targets."""
        return self.table.iloc[: len(self.train_ids)]

    @property
    def test(self) -> pd.DataFrame:
        """The test rows."""
        return self.table.iloc[len(self.train_ids) :].iloc[: len(self.test_ids)]

    @property
    def y(self) -> Array:
        """The values, class indices or risk scores of `train`: `(rows,)`, or `(rows, targets)`."""
        y = self.evaluator.y
        return y[:, 0] if y.shape[1] == 1 else y

    @property
    def cv_plan(self) -> CVPlan:
        """The cross-validation splits of `train`."""
        return self.evaluator.cv_plan

    @property
    def folds(self) -> Array:
        """Each training row's fold in the first repeat, or -1 if the row is never validated."""
        return self.cv_plan.fold_ids[0]

    @property
    def output_names(self) -> list[str]:
        """The names of the columns of a prediction set."""
        return [name for target in self.evaluator.targets for name in target.output_names]

    @cached_property
    def id_feature_name(self) -> str | None:
        """The id column, unless it is a feature: a date, or a compound id such as `0013_01`."""
        name = self.settings.id
        if name not in self.table:
            return None
        return None if is_informative_id(self.train[name], self.test[name]) else name

    @cached_property
    def keys(self) -> dict[str, str]:
        """Digests of the rows, the data and the folds. A change in any requires retraining."""
        plan = self.cv_plan
        columns = [(name, digest_values(self.table[name])) for name in self.table]
        extras = (
            digest_values(self.evaluator.sample_weight),
            digest_values(self.original_y),
            self.settings.original_weight,
        )
        # Optional parts are appended only if set, so that a new setting changes no stored key.
        data: list[object] = [columns, self.settings.id, extras]
        if self.settings.categorical or self.settings.text:
            data += [self.settings.categorical, self.settings.text]
        data += map(digest_values, self.label_columns.values())
        folds: list[object] = list(map(digest_values, (plan.fold_ids, plan.groups, plan.times)))
        if plan.gap or (self.settings.folds and self.settings.folds.horizon):
            folds += [plan.gap, self.evaluator.targets[0].fold_key]
        return {
            "rows": self.rows_key,
            "data": compute_digest(*data),
            "folds": compute_digest(*folds),
        }

    @cached_property
    def summary(self) -> list[str]:
        """The run summary's lines: the id, target, metric and folds, and anything excluded."""
        table = self.table.drop(columns=self.id_feature_name or [])
        features = table.iloc[: len(self.y)]
        test_count = len(self.test_ids)
        evaluator = self.evaluator
        targets = evaluator.targets
        id_text = " and ".join(self.settings.id_columns) or "row number"
        task = "; ".join(list(dict.fromkeys(target.describe() for target in targets))[:3])
        lines = [
            f"Data: {len(features):,} train rows, {test_count:,} test rows and "
            f"{features.shape[1]:,} features. Id: {id_text}.",
            f"Target: {format_list(target.name for target in targets)} ({task}). "
            f"Metric: {evaluator.metric.name}.",
            *self.notes,
        ]
        missing_counts = np.isnan(evaluator.y).sum(axis=0)
        if missing_counts.any():
            counts = (
                f"{target.name} ({count:,} missing)"
                for target, count in zip(targets, missing_counts, strict=True)
                if count
            )
            lines.append(f"Trained and scored on their labeled rows only: {format_list(counts)}.")
        if terms := find_unvalidated_terms(table, self.cv_plan):
            lines.append(
                "Withheld from the models, since most folds have less than one whole cycle: "
                f"{format_list(terms, 8)}."
            )
        if copied_names := self.submission_schema.copied_columns:
            lines.append(f"Copied to the submission, not predicted: {format_list(copied_names)}.")
        if unrequested_count := test_count - len(self.submission_schema.ids):
            lines.append(
                f"{unrequested_count:,} test rows are not in the sample, so are not submitted."
            )
        lines += [
            f"Possible leak: {format_list(names)} alone predicts {target} almost perfectly. If it "
            "does not mean the same in test, add it to `drop`."
            for target, names in find_perfect_predictors(features, evaluator.y, targets).items()
        ]
        return lines

    def get_column(self, name: str) -> Array:
        """Return one of `label_columns` or `auxiliary_columns`, or raise."""
        columns = self.auxiliary_columns | self.label_columns
        if name not in columns:
            raise OofkitError(
                f"{name!r} is not an auxiliary column. Add it to `auxiliary` in "
                f"{SETTINGS_FILENAME}, which has {self.settings.auxiliary}."
            )
        return columns[name]

    def parse_rows(self, source: pd.DataFrame | Path) -> NewRows:
        """Give new rows the types, category spellings and joins of the training data.

        Parameters
        ----------
        source : DataFrame or Path
            Rows with the columns of the test file, in any order. Other columns are ignored.

        Returns
        -------
        NewRows
            The rows with the columns of `table`, their ids, and their submission schema.
        """
        return self.row_parser.parse(
            source, self.table.dtypes, self.submission_schema, self.settings
        )

    def __repr__(self) -> str:
        rows = f"{len(self.train_ids):,} train and {len(self.test_ids):,} test rows"
        return f"<{self.settings.slug}: {rows}, {self.settings.task}, {self.evaluator.metric.name}>"


def digest_values(values: pd.Series | pa.Array | Array | None) -> str:
    """Return a digest of the values that is independent of library versions and memory layout."""
    if values is None:
        return ""
    if (
        isinstance(values, pa.Array)
        or values.dtype.kind == "O"
        or not isinstance(values.dtype, np.dtype)
    ):
        column = pa.table({"": values})[0].cast(pa.large_string())
        strings = pa.concat_arrays([column.fill_null("\0").combine_chunks()])
        _, offset_buffer, character_buffer = strings.buffers()
        offsets = np.frombuffer(offset_buffer, np.int64, len(strings) + 1)
        return compute_digest(
            digest_bytes(offsets.tobytes()), digest_bytes(character_buffer[: int(offsets[-1])])
        )
    array = np.asarray(values)
    if array.dtype.kind in "iu" and np.abs(array).max(initial=0) > MAX_EXACT_FLOAT_INTEGER:
        return digest_bytes(array.tobytes())
    numbers = array.view(np.int64) if array.dtype.kind == "M" else array.astype(np.float64)
    return digest_bytes(np.where(numbers != numbers, np.nan, numbers).tobytes())
