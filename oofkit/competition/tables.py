"""Type and join a competition's rows, and apply the same steps to new rows."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from oofkit.competition.files import (
    get_test_filename,
    open_data_file,
    open_table,
    read_distinct_rows,
    split_ids,
)
from oofkit.competition.ids import concatenate_ids
from oofkit.competition.join_inference import complete_declared_joins, infer_joins
from oofkit.competition.joins import SideFile, SideFiles, SideTable, TrainingRows, fit_join
from oofkit.competition.readers import (
    UNNAMED_COLUMN,
    ColumnType,
    FrameTable,
    NumberType,
    SourceTable,
    TableFile,
    build_typed_frame,
    read_source_table,
    resolve_column_name,
    resolve_column_names,
)
from oofkit.competition.settings import JoinSettings, Settings
from oofkit.competition.submission_schema import SubmissionSchema
from oofkit.competition.times import append_date, list_date_parts
from oofkit.errors import OofkitError, format_list
from oofkit.evaluation import CVPlan
from oofkit.paths import WorkspacePaths

logger = logging.getLogger("oofkit")

# The limits on the aggregates are constants, so that every machine builds the same table.
MAX_AGGREGATE_CELLS = 100_000_000  # 400 MB of float32, which each worker copies.
MAX_AGGREGATES = 600  # A booster's time grows with its columns, and later aggregates add little.
MIN_ROWS_PER_AGGREGATE = 10  # Further columns are selected by chance more than for their signal.
MIN_AGGREGATES_PER_JOIN = 100  # The main statistics of ten columns.


@dataclass(frozen=True, eq=False)
class NewRows:
    """Rows to predict, with the columns of `Competition.table`, and their submission's layout.

    `observed` has the `(rows, targets)` labels that the rows bring, with NaN where there is none.
    """

    table: pd.DataFrame
    ids: pa.Array
    submission_schema: SubmissionSchema
    observed: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class RowParser:
    """The column types and side tables of a competition's data."""

    column_types: Mapping[str, ColumnType]
    side_tables: Sequence[SideTable]
    side_files: SideFiles

    @property
    def aggregate_names(self) -> set[str]:
        """The joined columns that are statistics of side rows."""
        outputs = chain(*(side.output_names.items() for side in self.side_tables))
        return {name for key, name in outputs if not isinstance(key, str)}

    def replace_tables(
        self, tables: Mapping[str, pd.DataFrame | Path], settings: Settings
    ) -> RowParser:
        """Return a parser that joins `tables` in place of the side tables of those file names."""
        files = dict(self.side_files)
        for name, table in tables.items():
            file = _open_source(table, settings, name)
            files[name] = files[name].replace_rows(file, settings.date_order)
        return replace(self, side_files=files)

    def limit_to_origins(self, rows: TrainingRows, plan: CVPlan) -> tuple[RowParser, pd.DataFrame]:
        """Return a parser and a table whose time cutoffs are the origins of backtests."""
        side_tables = []
        for side_table in self.side_tables:
            limited, table = side_table.limit_to_origins(rows, self.side_files, plan)
            side_tables.append(limited)
            rows = replace(rows, table=table)
        return replace(self, side_tables=side_tables), rows.table

    def parse(
        self,
        source: pd.DataFrame | Path,
        dtypes: pd.Series,
        schema: SubmissionSchema,
        settings: Settings,
        label_names: Sequence[str] = (),
    ) -> NewRows:
        """Return the columns of `source` that `dtypes` lists, and `schema` adapted to its rows.

        The numbers in `label_names` are read too, if `source` has any of these columns.
        """
        file = _open_source(source, settings)
        id_names = settings.id_columns
        side_files = dict(self.side_files)
        if settings.test in side_files:  # New rows of a long table are their own side rows.
            side_files[settings.test] = side_files[settings.test].replace_rows(
                file, settings.date_order
            )
            file = read_distinct_rows(file, id_names)
        elif (
            settings.test == settings.sample and file.columns == schema.header and settings.id_from
        ):
            file = split_ids(file, id_names, settings.id_separator)
        file = file.with_unnamed_column() if UNNAMED_COLUMN in id_names else file
        used_names = {
            *dtypes.index,
            *list_date_parts(settings.fold_column, self.column_types),
            *(key for side in self.side_tables for key in side.key_names),
        }
        columns = [name for name in self.column_types if name in used_names]
        file_columns = resolve_column_names([*id_names, *columns], file)
        if missing_names := [name for name in file_columns if not file_columns[name]]:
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
            frame = side_table.join(frame, side_files)
        frame = append_date(frame, settings.fold_column)
        row_count = len(source_table.table)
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
            schema,
            ids=ids,
            test_row_indices=np.arange(row_count),
            copied_columns=copied_columns,
            wide=None,
        )
        # Integers and booleans are floats in a table where some are missing.
        frame = frame[dtypes.index].astype(dtypes[dtypes == np.float64].to_dict())
        return NewRows(frame, ids, schema, _read_labels(file, label_names))


@dataclass(frozen=True, eq=False)
class JoinedTable:
    """A competition's typed and joined rows, their joins, a parser for new rows, and notes."""

    rows: TrainingRows
    joins: list[JoinSettings]
    row_parser: RowParser
    notes: list[str]


def build_table(
    sources: Sequence[SourceTable],
    columns: list[str],
    unused_names: list[str],
    paths: WorkspacePaths,
    settings: Settings,
) -> JoinedTable:
    """Type the rows of `sources`, and join the declared tables, or else any of `unused_names`."""
    typed = build_typed_frame(sources, columns, settings.date_order)
    is_test = np.repeat(np.arange(len(sources)) == 1, [len(source.table) for source in sources])
    rows = TrainingRows(typed.frame, is_test)
    known_count = len(sources[0].table) + len(sources[1].table)
    known_rows = TrainingRows(typed.frame.iloc[:known_count], is_test[:known_count])
    joins, files, reasons = _find_joins(known_rows, unused_names, paths, settings)
    notes = list(typed.notes)
    side_tables: list[SideTable] = []
    row_count = len(is_test)
    for index, join in enumerate(joins):
        # Each join gets an equal part of what the earlier ones have left.
        used_count = sum(len(side_table.aggregates) for side_table in side_tables)
        join_count = len(joins) - index
        useful_count = min(len(sources[0].table) // MIN_ROWS_PER_AGGREGATE, MAX_AGGREGATES)
        max_columns = min(
            max((useful_count - used_count) // join_count, MIN_AGGREGATES_PER_JOIN),
            max(MAX_AGGREGATE_CELLS // row_count - used_count, 0) // join_count,
        )
        joined = fit_join(join, rows, files, settings.target, max_columns)
        rows = replace(rows, table=joined.frame)
        notes += joined.notes
        side_tables.append(joined.side_table)
    notes += dict.fromkeys(note for file in files.values() for note in file.notes)
    for reason in dict.fromkeys(reasons.values()):
        notes.append(
            f"Not used: {format_list(n for n in reasons if reasons[n] == reason)}: {reason}."
        )
    rows = replace(rows, table=append_date(rows.table, settings.fold_column))
    return JoinedTable(rows, joins, RowParser(typed.column_types, side_tables, files), notes)


def _find_joins(
    rows: TrainingRows, unused_names: list[str], paths: WorkspacePaths, settings: Settings
) -> tuple[list[JoinSettings], SideFiles, dict[str, str]]:
    """Return the joins, their files, and why each other file is not used."""

    def read_files(*names: str | None) -> dict[str, SideFile]:
        opened = [open_data_file(paths, name, settings) for name in names if name]
        side_files = SideFile.read(opened, settings.date_order)
        return {file.name: side for file, side in zip(opened, side_files, strict=True)}

    files: dict[str, SideFile] = {}
    if "join" in settings.model_fields_set:
        for join in chain(settings.join, *(parent.join for parent in settings.join)):
            if join.file not in files or (join.test_file and join.test_file not in files):
                files |= read_files(join.file, join.test_file)
        reasons = {name: "`join` does not list it" for name in unused_names if name not in files}
        return complete_declared_joins(rows, files, settings), files, reasons
    test_names = {name: get_test_filename(name, unused_names) for name in unused_names}
    read_errors = {}
    for name in [name for name in unused_names if name not in test_names.values()]:
        try:
            files |= read_files(name, test_names[name])
        except OofkitError as error:  # Such as a data dictionary in another encoding.
            read_errors[name] = str(error).removesuffix(".")
    joins, reasons = infer_joins(rows, files, settings)
    used_files = {name: files[name] for join in joins for name in join.filenames}
    return joins, used_files, reasons | read_errors


def _open_source(
    source: pd.DataFrame | Path, settings: Settings, side_name: str | None = None
) -> TableFile:
    if isinstance(source, pd.DataFrame):
        return FrameTable(
            source, f"the DataFrame for {side_name}" if side_name else "the DataFrame"
        )
    if not source.is_file():
        raise OofkitError(
            f"{source} is not a file. Give a table with the columns of "
            f"{side_name or settings.test}."
        )
    return open_table(source, settings)


def _read_labels(file: TableFile, names: Sequence[str]) -> np.ndarray | None:
    if not any(resolve_column_name(name, file.columns) for name in names):
        return None
    column_types = dict.fromkeys(names, NumberType())
    typed = build_typed_frame([read_source_table(file, names)], names, None, column_types)
    for note in chain(*typed.column_notes.values()):
        logger.warning("%s", note)
    return typed.frame[list(names)].to_numpy(float, na_value=np.nan)
