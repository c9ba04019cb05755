"""Type and join a competition's rows, and apply the same steps to new rows."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from oofkit.competition.files import open_data_file, open_table
from oofkit.competition.ids import concatenate_ids
from oofkit.competition.joins import SideTable, join_side_table
from oofkit.competition.readers import (
    UNNAMED_COLUMN,
    ColumnType,
    FrameTable,
    SourceTable,
    TableFile,
    build_typed_frame,
    read_source_table,
    resolve_column_name,
)
from oofkit.competition.settings import Settings
from oofkit.competition.submission_schema import SubmissionSchema
from oofkit.competition.times import append_date, list_date_parts
from oofkit.errors import OofkitError, format_list
from oofkit.paths import WorkspacePaths

logger = logging.getLogger("oofkit")


@dataclass(frozen=True, eq=False)
class NewRows:
    """Rows to predict, with the columns of `Competition.table`, and their submission's layout."""

    table: pd.DataFrame
    ids: pa.Array
    submission_schema: SubmissionSchema


@dataclass(frozen=True, eq=False)
class RowParser:
    """The column types and side tables of a competition's data."""

    column_types: Mapping[str, ColumnType]
    side_tables: Sequence[SideTable]

    def replace_tables(
        self, tables: Mapping[str, pd.DataFrame | Path], settings: Settings
    ) -> RowParser:
        """Return a parser that joins `tables` in place of the side tables of those file names."""
        side_tables = [
            side_table.replace_rows(_open_source(tables[join.file], settings))
            if join.file in tables
            else side_table
            for join, side_table in zip(settings.join, self.side_tables, strict=True)
        ]
        return replace(self, side_tables=side_tables)

    def parse(
        self,
        source: pd.DataFrame | Path,
        dtypes: pd.Series,
        schema: SubmissionSchema,
        settings: Settings,
    ) -> NewRows:
        """Return the columns of `source` that `dtypes` lists, and `schema` adapted to its rows."""
        file = _open_source(source, settings)
        id_names = settings.id_columns
        file = file.with_unnamed_column() if UNNAMED_COLUMN in id_names else file
        time_name = settings.folds.column if settings.folds else None
        used_names = {
            *dtypes.index,
            *list_date_parts(time_name, self.column_types),
            *(key for side in self.side_tables for key in side.key_names),
        }
        columns = [name for name in self.column_types if name in used_names]
        file_columns = set(file.columns)
        missing_names = [
            name
            for name in dict.fromkeys([*id_names, *columns])
            if not resolve_column_name(name, file_columns)
        ]
        if missing_names:
            raise OofkitError(
                f"{file.name} lacks the column {format_list(missing_names, 10)}. New rows need "
                f"the columns of {settings.test}."
            )
        source_table = read_source_table(file, columns, [*id_names, *schema.copied_columns])
        typed = build_typed_frame([source_table], columns, settings.date_order, self.column_types)
        frame = typed.frame
        for name in typed.column_notes:
            if frame[name].isna().all():
                raise OofkitError(
                    f"{' '.join(typed.column_notes[name])} No value of {name} remains, so "
                    f"nothing was predicted. Spell it as in {settings.train}."
                )
        for note in chain(*typed.column_notes.values()):
            logger.warning("%s", note)
        for side_table in self.side_tables:
            frame = side_table.join(frame)
        frame = append_date(frame, time_name)
        row_count = len(source_table.table)
        _validate_row_count(frame, row_count, file.name)
        if id_names:
            ids = concatenate_ids(
                list(map(source_table.get_column, id_names)), settings.id_separator
            )
        else:
            ids = pa.array(int(schema.ids[0].as_py()) + np.arange(row_count)).cast(pa.string())
        copied_columns = {
            name: source_table.get_column(name).combine_chunks().fill_null("")
            if source_table.column_names[name]
            else pa.repeat(cells[0], row_count)
            for name, cells in schema.copied_columns.items()
        }
        schema = replace(
            schema, ids=ids, test_row_indices=np.arange(row_count), copied_columns=copied_columns
        )
        # Integers and booleans are floats in a table where some are missing.
        frame = frame[dtypes.index].astype(dtypes[dtypes == np.float64].to_dict())
        return NewRows(frame, ids, schema)


def build_table(
    sources: Sequence[SourceTable], columns: list[str], paths: WorkspacePaths, settings: Settings
) -> tuple[pd.DataFrame, RowParser, list[str]]:
    """Return the typed and joined rows of `sources`, a parser for new rows, and summary notes."""
    typed = build_typed_frame(sources, columns, settings.date_order)
    frame = typed.frame
    notes = list(typed.notes)
    side_tables = []
    for join in settings.join:
        file = open_data_file(paths, join.file, settings)
        joined = join_side_table(frame, file, join.on, settings.target, settings.date_order)
        frame = joined.frame
        notes += joined.notes
        side_tables.append(joined.side_table)
    names = " and ".join(source.file.name for source in sources)
    _validate_row_count(frame, sum(len(source.table) for source in sources), names)
    frame = append_date(frame, settings.folds.column if settings.folds else None)
    return frame, RowParser(typed.column_types, side_tables), notes


def _open_source(source: pd.DataFrame | Path, settings: Settings) -> TableFile:
    if isinstance(source, pd.DataFrame):
        return FrameTable(source)
    if not source.is_file():
        raise OofkitError(
            f"{source} is not a file. Give a table with the columns of {settings.test}."
        )
    return open_table(source, settings)


def _validate_row_count(frame: pd.DataFrame, expected_count: int, filenames: str) -> None:
    """Labels and ids are aligned by position, so typing and joining must conserve the rows."""
    if len(frame) != expected_count:
        raise OofkitError(
            f"Typing and joining turned the {expected_count:,} rows of {filenames} into "
            f"{len(frame):,}. Check the files and the `join` setting."
        )
