"""What the notebook runs: an exported solution on the competition's mounted files."""

import logging
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from oofkit.competition import NewRows, match_ids, open_table
from oofkit.competition.ids import concatenate_ids
from oofkit.competition.readers import TABLE_SUFFIXES, resolve_column_name, strip_compression
from oofkit.competition.readers.archives import (
    extract_tables,
    is_supported,
    list_fragment_directories,
)
from oofkit.errors import OofkitError, format_list
from oofkit.file_io import read_json, write_json
from oofkit.hashing import digest_file
from oofkit.store import track_file_reads
from oofkit.submissions.csv_writer import serialize_submission
from oofkit.submissions.solution import FittedSolution, load_solution

logger = logging.getLogger("oofkit")

PLAN_FILENAME = "notebook.json"
# Tables are near the top, and deeper levels may hold a million images.
MAX_DIRECTORY_DEPTH = 4


@dataclass(frozen=True)
class InferencePlan:
    """The competition's files that the notebook reads, by their names in the workspace.

    Attributes
    ----------
    checksums : dict of str to str
        The digests of the public test file and sample.
    join_names : list of str
        The side tables of the `join` setting.
    read_paths : list of str
        The side files that feature functions read, relative to the workspace.
    """

    checksums: dict[str, str]
    join_names: list[str]
    read_paths: list[str]


def run_inference(bundle: str, mount: str, output: str, report: str = "") -> None:
    """Write the submission of the solution in `bundle` for the files in `mount` to `output`.

    With `report`, the network is refused, and that file receives the modules that were imported
    and the files that user code read.
    """
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    try:
        if not report:
            _write_submission(Path(bundle), Path(mount), Path(output))
            return
        sys.addaudithook(_refuse_network)
        with track_file_reads() as input_files:
            _write_submission(Path(bundle), Path(mount), Path(output))
    except OofkitError as error:
        sys.exit(f"Error: {error}")
    modules = sorted({name.partition(".")[0] for name in list(sys.modules)})
    write_json(Path(report), {"modules": modules, "input_files": input_files})


def _refuse_network(event: str, _arguments: tuple[Any, ...]) -> None:
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"):
        raise ConnectionError("a scored notebook has no network")


def _write_submission(bundle_directory: Path, mount_directory: Path, output_path: Path) -> None:
    plan = InferencePlan(**read_json(bundle_directory / PLAN_FILENAME))
    solution = load_solution(bundle_directory)
    settings = solution.settings
    read_paths = [solution.predictor.root / name for name in plan.read_paths]
    names = {*plan.checksums, *plan.join_names, *(path.name for path in read_paths)}
    with tempfile.TemporaryDirectory() as directory:
        paths = find_mounted_tables(mount_directory, names, Path(directory))
        if settings.test not in paths:
            raise OofkitError(f"{mount_directory} has no {settings.test}, also in no archive.")
        if missing_names := names - paths.keys():
            logger.warning(
                "Kaggle has no %s, so the solution's own version applies.",
                format_list(sorted(missing_names)),
            )
        for path in read_paths:
            if path.name in paths:
                shutil.copyfile(paths[path.name], path)
        test_path = paths[settings.test]
        tables = {name: paths[name] for name in plan.join_names if name in paths}
        rows = solution.parse_rows(test_path, tables)
        is_public = {
            name: digest_file(paths[name]) == plan.checksums[name]
            for name in plan.checksums.keys() & paths.keys()
        }
        # A sample that Kaggle did not replace says nothing about the rows of a hidden test file.
        if settings.sample in paths and (
            is_public[settings.test] or not is_public[settings.sample]
        ):
            rows = _select_sample_rows(solution, rows, test_path, paths[settings.sample])
        output_path.write_bytes(serialize_submission(solution.predict_rows(rows)))


def find_mounted_tables(
    mount_directory: Path, names: Collection[str], scratch_directory: Path
) -> dict[str, Path]:
    """Return the least nested table that ingestion would give each of `names`, if there is one."""
    paths: dict[str, Path] = {}
    for member_path, path in _iterate_tables(mount_directory, names, scratch_directory):
        # Ingestion prefixes tables of one name, such as test/data.csv, with their directories.
        for name in (member_path.name, "_".join(member_path.parts[-2:])):
            if name in names:
                paths.setdefault(name, path)
        if len(paths) == len(names):
            break
    return paths


def _iterate_tables(
    mount_directory: Path, names: Collection[str], scratch_directory: Path
) -> Iterator[tuple[PurePosixPath, Path]]:
    """Yield each table's path in the mount, with archives as directories, and a readable file."""

    def rank_file(path: Path) -> tuple[bool, bool, Path]:
        is_named = any(name.startswith(strip_compression(path).name) for name in names)
        return path.suffix.lower() not in TABLE_SUFFIXES, not is_named, path

    for depth in range(MAX_DIRECTORY_DEPTH):
        for root in sorted(mount_directory.glob("*/" * depth)) if depth else [mount_directory]:
            for name, path in list_fragment_directories(root).items():
                if name in names:
                    for table in extract_tables(path, PurePosixPath(name), scratch_directory):
                        yield (
                            table.member_path,
                            table.temporary_path.rename(scratch_directory / name),
                        )
        for path in sorted(mount_directory.glob("*/" * depth + "*"), key=rank_file):
            member_path = PurePosixPath(path.relative_to(mount_directory).as_posix())
            if not (is_supported(member_path) and path.is_file()):
                continue
            if path.suffix.lower() in TABLE_SUFFIXES:
                yield member_path, path
                continue
            for table in extract_tables(path, member_path, scratch_directory):
                named_path = table.temporary_path.with_suffix(table.member_path.suffix)
                yield table.member_path, table.temporary_path.rename(named_path)


def list_sample_ids(solution: FittedSolution) -> list[str]:
    """Return the submission's columns that identify a test row. Without any, positions do."""
    schema = solution.submission_schema
    id_columns = solution.settings.id_columns
    if id_columns and schema.id_column is not None:
        return [schema.id_column]
    names = [resolve_column_name(name, schema.header) for name in id_columns]
    return [name for name in names if name] if all(names) else []


def _select_sample_rows(
    solution: FittedSolution, rows: NewRows, test_path: Path, sample_path: Path
) -> NewRows:
    """Return `rows` with a schema that has the ids and the copied cells of the sample."""
    settings = solution.settings
    schema = rows.submission_schema
    file = open_table(sample_path, settings).with_unnamed_column()
    sample = file.read(string_columns=file.columns)
    # A saved index comes first, and is in the header only if it is the id.
    columns = dict(zip(schema.header[::-1], sample.columns[::-1], strict=False))
    if id_names := list_sample_ids(solution):
        ids = concatenate_ids([columns[name] for name in id_names], settings.id_separator)
        indices = match_ids(ids, rows.ids)
        is_complete = bool((indices >= 0).all())
    else:
        ids = rows.ids if schema.id_column is None else columns[schema.id_column].combine_chunks()
        indices = np.arange(len(sample))
        is_complete = len(sample) == len(rows.ids)
    if not is_complete:
        raise OofkitError(
            f"{settings.test} does not have the rows that {settings.sample} asks for."
        )
    test_names = open_table(test_path, settings).columns
    copied_columns = {
        name: cells.take(indices)
        if name not in id_names and resolve_column_name(name, test_names)
        else columns[name].combine_chunks().fill_null("")
        for name, cells in schema.copied_columns.items()
    }
    schema = replace(schema, ids=ids, test_row_indices=indices, copied_columns=copied_columns)
    return replace(rows, submission_schema=schema)
