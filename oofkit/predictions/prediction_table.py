"""Read one external prediction file, and align its rows with the competition's."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa

from oofkit.competition import Competition, open_table, validate_unique_ids
from oofkit.competition.readers import (
    TABLE_SUFFIXES,
    build_typed_frame,
    match_ids,
    normalize_name,
    read_source_table,
    resolve_column_name,
)
from oofkit.competition.readers.archives import COMPRESSED_SUFFIXES
from oofkit.errors import OofkitError, format_list
from oofkit.metrics import Array

_METADATA_COLUMN_PATTERN = re.compile(r"(k|cv)?folds?(id)?|index|target|label|ytrue|true|actual")


@dataclass(frozen=True)
class PredictionTable:
    """A file's numbers in the competition's row order. An array file has no `columns`."""

    path: Path
    values: Array
    columns: list[str] = field(default_factory=list)
    note: str = ""

    def select(self, columns: list[str]) -> Array:
        """Return the `(rows, columns)` values of `columns`."""
        return self.values[:, [self.columns.index(column) for column in columns]]

    def drop(self, dropped_columns: list[str]) -> Self:
        """Return the table without `dropped_columns`, unless it has no others."""
        columns = [column for column in self.columns if column not in dropped_columns]
        return replace(self, values=self.select(columns), columns=columns) if columns else self


def read_prediction_table(
    path: Path, competition: Competition, *, is_train: bool
) -> PredictionTable:
    """Read the train or the test rows of a .npy, CSV or Parquet file."""
    if path.suffix.lower() == ".npy":
        values = _read_array(path)
        rows = _align_by_position(len(values), path, competition, is_train=is_train)
        dtype = np.float32 if values.dtype == np.float32 else np.float64
        return PredictionTable(path, np.asarray(values.reshape(len(values), -1)[rows], dtype))
    if path.suffix.lower() not in (*TABLE_SUFFIXES, *COMPRESSED_SUFFIXES):
        raise OofkitError(
            f"{path.name} is not .npy, CSV or Parquet. Pickles can run code, so none is opened"
        )
    file = open_table(path, competition.settings)
    id_names = (competition.settings.id, competition.submission_schema.id_column, "id")
    id_matches = (resolve_column_name(name, file.columns) for name in id_names if name)
    id_column = next(filter(None, id_matches), None)
    columns = [column for column in file.columns if column != id_column]
    if not columns:
        raise OofkitError(f"{path.name} holds only ids. Save the predictions beside them")
    source_table = read_source_table(file, columns, [id_column] if id_column else [])
    frame = build_typed_frame([source_table], columns, competition.settings.date_order).frame
    if id_column is None:
        rows = _align_by_position(len(frame), path, competition, is_train=is_train)
        return _select_prediction_columns(path, frame.iloc[rows], competition)
    file_ids = source_table.get_column(id_column).combine_chunks()
    validate_unique_ids(file_ids, path.name, id_column)
    row_indices = _align_by_id(file_ids, path, competition, is_train=is_train)
    table = _select_prediction_columns(path, frame.iloc[row_indices], competition)
    extra_row_count = len(file_ids) - (row_indices >= 0).sum()
    note = (
        f"ignored {extra_row_count:,} extra rows of {path.name}, whose ids are not in "
        f"{'train' if is_train else 'test'}"
    )
    return replace(table, note=note if extra_row_count else "")


def _read_array(path: Path) -> Array:
    try:
        values: Array = np.load(path, allow_pickle=False, mmap_mode="r")
    except ValueError, OSError, EOFError:
        raise OofkitError(
            f"{path.name} is not a plain array. Save it with numpy.save, as floats"
        ) from None
    if values.dtype.kind not in "biuf" or values.ndim not in (1, 2) or not values.size:
        raise OofkitError(
            f"{path.name} must hold numbers of shape (rows,) or (rows, outputs); got "
            f"{values.dtype} of shape {values.shape}"
        )
    # The map only validates the header. One read is twice as fast as its page faults.
    return np.load(path, allow_pickle=False)


def _select_prediction_columns(
    path: Path, frame: pd.DataFrame, competition: Competition
) -> PredictionTable:
    """Keep the numeric columns, except fold numbers and labels saved beside the predictions."""
    columns = list(frame.select_dtypes(["number", "bool"]))
    if len(columns) > 1:
        columns = [
            column
            for column in columns
            if frame[column].notna().any()
            and (
                resolve_column_name(column, competition.settings.target)
                or not _METADATA_COLUMN_PATTERN.fullmatch(normalize_name(column))
            )
        ]
    if not columns:
        cells = frame.iloc[:, -1].dropna().astype("str")
        examples = format_list(cells[~cells.str.fullmatch(r"[\d.,eE+-]+")].unique(), 2)
        detail = f", but text such as {examples}" if examples else ""
        raise OofkitError(
            f"{path.name} has no column of predictions{detail}. Save probabilities or values"
        )
    return PredictionTable(path, frame[columns].to_numpy(np.float64), columns)


def _align_by_id(
    file_ids: pa.Array, path: Path, competition: Competition, *, is_train: bool
) -> Array:
    """Return the file's row for each competition row, or -1 for a row that needs none."""
    ids = competition.train_ids if is_train else competition.test_ids
    rows = match_ids(ids, file_ids)
    if not (is_train or competition.settings.id_columns):
        # The test table has no ids, so the file follows those of the sample submission.
        schema = competition.submission_schema
        rows[schema.test_row_indices] = match_ids(schema.ids, file_ids)
    is_missing = (rows < 0) & (competition.evaluator.oof_mask if is_train else True)
    if is_missing.any():
        raise OofkitError(
            f"{path.name} lacks {is_missing.sum():,} ids, such as {ids[int(is_missing.argmax())]}"
        )
    return rows


def _align_by_position(
    row_count: int, path: Path, competition: Competition, *, is_train: bool
) -> Array | slice:
    expected_count = len(competition.train_ids if is_train else competition.test_ids)
    if row_count == expected_count:
        return slice(None)
    if not is_train or row_count != len(competition.unlabeled_mask):
        raise OofkitError(
            f"{path.name} has {row_count:,} rows for the {expected_count:,} of "
            f"{'train' if is_train else 'test'}, and no ids to align by. Save it with the id column"
        )
    return np.flatnonzero(~competition.unlabeled_mask)
