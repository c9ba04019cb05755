"""`FittedSolution`: everything between a table of new rows and its submission."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import pandas as pd
import pyarrow as pa

from oofkit.competition import Competition, NewRows, RowParser, Settings, SubmissionSchema
from oofkit.errors import OofkitError, format_list, make_unknown_name_error, wrap_user_errors
from oofkit.evaluation import Evaluator, PostProcessor
from oofkit.features.serialization import load_pipeline, try_serialize_pipeline
from oofkit.file_io import ignore_read_only, read_json, write_atomically
from oofkit.hashing import compute_digest, digest_bytes
from oofkit.store import PredictionRecord, PredictionStore
from oofkit.store.stored_context import compute_data_signature
from oofkit.submissions.csv_writer import build_submission_table, to_submission_frame
from oofkit.training.predictor import Predictor, PredictorLoader
from oofkit.training.reproduction import describe_version_changes, get_versions
from oofkit.training.trainer import Trainer

logger = logging.getLogger("oofkit")

SNAPSHOT_FILENAME = "competition-snapshot"
MANIFEST_FILENAME = "solution.json"
PICKLE_FILENAME = "solution.pickle"
ROOT_DIRECTORY_NAME = "files"

type TableSource = pd.DataFrame | str | Path


@dataclass(frozen=True, eq=False)
class CompetitionSnapshot:
    """A competition without its feature rows. It is stored so that `predict` parses no train."""

    settings: Settings
    row_parser: RowParser
    dtypes: pd.Series
    submission_schema: SubmissionSchema
    evaluator: Evaluator

    @classmethod
    def from_competition(cls, competition: Competition) -> Self:
        """Return the snapshot of `competition`."""
        return cls(
            competition.settings,
            competition.row_parser,
            competition.table.dtypes,
            competition.submission_schema,
            replace(competition.evaluator),  # The copy has none of the cached arrays.
        )

    @classmethod
    def load(cls, store: PredictionStore) -> Self | None:
        """Return the stored snapshot, unless the files, the context or a version have changed."""
        with suppress(Exception), store.paths.get_state_file(SNAPSHOT_FILENAME).open("rb") as file:
            if file.readline() == _compute_snapshot_header(store):
                return load_pipeline(file.read(), store.paths.root)
        return None

    def save(self, store: PredictionStore) -> None:
        """Store the snapshot, unless it is stored already or a custom metric cannot be pickled."""
        path = store.paths.get_state_file(SNAPSHOT_FILENAME)
        header = _compute_snapshot_header(store)
        with suppress(FileNotFoundError), path.open("rb") as file:
            if file.readline() == header:
                return
        if content := try_serialize_pipeline(self, store.paths.root):
            with ignore_read_only(), write_atomically(path) as temporary_path:
                temporary_path.write_bytes(header + content)


def _compute_snapshot_header(store: PredictionStore) -> bytes:
    key = compute_digest(compute_data_signature(store.paths), store.context, get_versions())
    return f"{key}\n".encode()


@dataclass(frozen=True, eq=False, repr=False)
class FittedSolution:
    """One record's row parser, joins, pipelines, ensemble, decision rules and submission schema.

    It holds the competition's rows only if a feature function needs them.

    Attributes
    ----------
    name : str
        The record's name.
    settings : Settings
        The competition's settings.
    """

    name: str
    settings: Settings
    row_parser: RowParser
    dtypes: pd.Series
    submission_schema: SubmissionSchema
    predictor: Predictor
    post_processor: PostProcessor

    @classmethod
    def from_record(
        cls,
        record: PredictionRecord,
        store: PredictionStore,
        snapshot: CompetitionSnapshot,
        get_trainer: Callable[[], Trainer],
    ) -> Self:
        """Load the saved models of `record`. `get_trainer` is as in `PredictorLoader`."""
        evaluator = snapshot.evaluator
        loader = PredictorLoader(store, evaluator, snapshot.settings.id, get_trainer)
        return cls(
            record.name,
            snapshot.settings,
            snapshot.row_parser,
            snapshot.dtypes,
            snapshot.submission_schema,
            loader.load(record),
            PostProcessor.fit(evaluator, store.load(record).oof),
        )

    def __repr__(self) -> str:
        return f"<solution {self.name} for {self.settings.slug}>"

    def predict(
        self, frame: TableSource, *, tables: Mapping[str, TableSource] | None = None
    ) -> pd.DataFrame:
        """Predict new rows.

        Parameters
        ----------
        frame : DataFrame, str or Path
            Rows with the columns of the test file, or a file that holds them.
        tables : mapping of str to DataFrame, str or Path, optional
            Newer versions of side tables, by their `file` in the `join` setting.

        Returns
        -------
        DataFrame
            The submission's columns, with one row per input row, in the input's order.
        """
        return to_submission_frame(self.predict_rows(self.parse_rows(frame, tables)))

    def parse_rows(
        self, frame: TableSource, tables: Mapping[str, TableSource] | None = None
    ) -> NewRows:
        """Type and join new rows. The parameters are those of `predict`."""
        join_names = self.settings.side_filenames
        sources = {name: _to_source(table) for name, table in (tables or {}).items()}
        for name in sources:
            if name not in join_names:
                raise make_unknown_name_error("side table", name, join_names)
        parser = self.row_parser.replace_tables(sources, self.settings)
        label_names = [task.name for task in self.post_processor.targets if task.reads_new_labels]
        return parser.parse(
            _to_source(frame), self.dtypes, self.submission_schema, self.settings, label_names
        )

    def predict_rows(self, rows: NewRows) -> pa.Table:
        """Return the submission that the schema of `rows` describes."""
        predictions = self.predictor.predict(rows.table, rows.observed)
        metric = self.predictor.metric
        return build_submission_table(
            rows.submission_schema, metric, self.post_processor, predictions
        )


def _to_source(table: TableSource) -> pd.DataFrame | Path:
    if not isinstance(table, pd.DataFrame | str | Path):
        raise OofkitError(f"A table must be a DataFrame or a path; got {type(table).__name__}.")
    return Path(table) if isinstance(table, str) else table


def load_solution(directory: str | Path) -> FittedSolution:
    """Load a solution that `oofkit export --solution` wrote. It needs no workspace.

    This runs the pickles in `directory`, so load only a solution that you trust.

    Parameters
    ----------
    directory : str or Path
        The exported directory, wherever it has been moved.

    Returns
    -------
    FittedSolution
        Its `predict(frame)` returns the submission's columns for new rows.
    """
    directory = Path(directory).resolve()
    path = directory / PICKLE_FILENAME
    match path.is_file() and read_json(directory / MANIFEST_FILENAME):
        case {"versions": dict(versions), "checksum": str(checksum)}:
            content = path.read_bytes()
        case _:
            raise OofkitError(
                f"{directory} has no {PICKLE_FILENAME} with a valid {MANIFEST_FILENAME}. Write a "
                "solution with `oofkit export --solution DIRECTORY`."
            )
    if digest_bytes(content) != checksum:
        raise OofkitError(f"{path} is corrupt. Copy or export the solution again.")
    changes = describe_version_changes(versions)
    remedy = (
        f"The solution in {directory} was exported under {format_list(changes, len(changes))}. "
        f"Use Python {versions['Python']} with its requirements.txt and its copy of oofkit, or "
        "export it again."
    )
    try:
        with wrap_user_errors("Loading it"):
            solution: FittedSolution = load_pipeline(content, directory / ROOT_DIRECTORY_NAME)
            solution.predictor.load_models()
    except OofkitError as error:
        if not changes:
            raise
        raise OofkitError(f"{remedy} {error}") from error
    if changes:
        logger.warning("%s Otherwise its predictions may differ.", remedy)
    return solution
