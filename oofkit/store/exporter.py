"""Export prediction sets and folds in the conventions that teammates use."""

import io
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from oofkit.arrays import Array, squeeze_outputs
from oofkit.competition import Competition
from oofkit.errors import OofkitError, format_list, make_unknown_name_error
from oofkit.file_io import ignore_read_only, read_json, write_atomically, write_json
from oofkit.hashing import digest_bytes, digest_file
from oofkit.paths import WorkspacePaths
from oofkit.store.records import PredictionRecord
from oofkit.store.store import PredictionStore

FILE_FORMATS = ("npy", "csv")
EXPORT_LOG_FILENAME = "exported.json"


def export_predictions(
    competition: Competition,
    store: PredictionStore,
    records: Iterable[PredictionRecord],
    output_directory: Path,
    file_format: Literal["npy", "csv"],
) -> list[Path]:
    """Write folds.csv, and NAME_oof and NAME_test for each record, in the tables' row order.

    Parameters
    ----------
    competition : Competition
        Provides the ids and the folds.
    store : PredictionStore
        Holds the arrays of `records`.
    records : iterable of PredictionRecord
        The prediction sets to export.
    output_directory : Path
        Created if necessary. A file in it is replaced only if oofkit wrote it.
    file_format : {"npy", "csv"}
        Arrays of shape `(rows,)` or `(rows, outputs)`, or tables with the id column.

    Returns
    -------
    list of Path
        The files written.
    """
    if file_format not in FILE_FORMATS:
        raise make_unknown_name_error("format", file_format, FILE_FORMATS)
    id_column = competition.submission_schema.id_column or "id"
    ids = {"oof": competition.train_ids, "test": competition.test_ids}

    def serialize_table(part: str, values: Array, columns: list[str]) -> bytes:
        index = pd.Index(ids[part].to_pandas(), name=id_column)
        # `add` and `folds.file` read every text file in the competition's encoding.
        text: str = pd.DataFrame(values, index, columns).to_csv()
        return text.encode(competition.settings.encoding or "utf-8")

    def serialize_predictions(record: PredictionRecord, part: str) -> bytes:
        values = competition.evaluator.to_label_units(getattr(store.load(record), part))
        if file_format == "csv":
            return serialize_table(part, values, competition.output_names)
        buffer = io.BytesIO()
        np.save(buffer, squeeze_outputs(values))
        return buffer.getvalue()

    serializers = {"folds.csv": partial(serialize_table, "oof", competition.folds, ["fold"])} | {
        f"{record.name}_{part}.{file_format}": partial(serialize_predictions, record, part)
        for record in records
        for part in ids
    }
    return write_exported_files(store.paths, output_directory, serializers)


def write_exported_files(
    paths: WorkspacePaths, output_directory: Path, serializers: Mapping[str, Callable[[], bytes]]
) -> list[Path]:
    """Write each serializer's bytes under its relative path, and return the paths.

    Raises
    ------
    OofkitError
        Before any write, if a file exists that this workspace did not export.
    """
    if output_directory.is_file():
        raise OofkitError(
            f"The output directory must be a directory; got the file {output_directory}."
        )
    log_path = paths.get_state_file(EXPORT_LOG_FILENAME)
    exported = set(read_json(log_path, []))

    def is_replaceable(name: str) -> bool:
        path = output_directory / name
        if not path.is_file():
            return not path.exists()
        if not path.stat().st_size:
            return True
        checksum = digest_file(path)
        return f"{name} {checksum}" in exported or checksum == digest_bytes(serializers[name]())

    if conflicts := [name for name in serializers if not is_replaceable(name)]:
        raise OofkitError(
            f"{output_directory} holds {format_list(conflicts)}, which this workspace did not "
            "export or which changed since. Nothing was written. Choose another path."
        )
    for name, serialize in serializers.items():
        content = serialize()
        # An export can be repeated, so it does not wait for the disk after each file.
        with write_atomically(output_directory / name, durable=False) as temporary_path:
            temporary_path.write_bytes(content)
        exported.add(f"{name} {digest_bytes(content)}")
    with ignore_read_only():
        write_json(log_path, sorted(exported))
    return [output_directory / name for name in serializers]
