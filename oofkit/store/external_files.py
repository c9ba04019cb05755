"""Pair external OOF and test files, read them, and split them into prediction sets."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from oofkit.arrays import Array
from oofkit.competition import (
    Competition,
    match_class_columns,
    match_ids,
    open_table,
    validate_unique_ids,
)
from oofkit.competition.readers import (
    TABLE_SUFFIXES,
    build_typed_frame,
    normalize_name,
    read_source_table,
    resolve_column_name,
    select_files,
    strip_compression,
)
from oofkit.competition.readers.archives import COMPRESSED_SUFFIXES
from oofkit.errors import OofkitError, format_list
from oofkit.store.records import Predictions, derive_record_name

_METADATA_COLUMN_PATTERN = re.compile(r"(k|cv)?folds?(id)?|index|target|label|ytrue|true|actual")

_OOF_TOKENS = {"oof", "train", "val", "valid", "cv"}
_TEST_TOKENS = {"test", "sub", "submission"}
_GENERIC_TOKENS = {"pred", "preds", "prediction", "predictions", "prob", "probs", "proba", "probas"}
# Pickles are listed so that they are refused by name. Text files in a directory are notes.
_LISTED_SUFFIXES = {*TABLE_SUFFIXES, ".npy", ".pkl", ".joblib", ".npz"} - {".txt"}

type _Tokens = tuple[str, ...]

PROBABILITY_SUM_TOLERANCE = 1e-3  # Allows for probabilities saved with three decimals.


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


class _Role(IntEnum):
    OOF = 0
    UNKNOWN = 1
    TEST = 2


class PredictionFiles(NamedTuple):
    """The files of one prediction set, or of a wide table of them.

    `test_paths` are the candidates for the test file. With none, `oof_path` must hold both parts.
    """

    name: str
    oof_path: Path
    test_paths: list[Path]


def find_prediction_files(paths: Iterable[Path]) -> list[PredictionFiles]:
    """Pair the files that `paths` name or contain."""
    files = list(dict.fromkeys(file for path in paths for file in _list_files(path)))
    match sorted(files, key=_infer_role):
        case [oof_path, test_path] if _infer_role(oof_path) < _infer_role(test_path) or (
            _infer_role(oof_path) == _Role.UNKNOWN
        ):
            return [PredictionFiles(_derive_file_name(oof_path), oof_path, [test_path])]
    groups: dict[_Role, dict[_Tokens, list[Path]]] = {role: defaultdict(list) for role in _Role}
    for path in files:
        groups[_infer_role(path)][_extract_name_tokens(strip_compression(path).stem)].append(path)
    pairs = []
    paired_paths = set()
    for tokens, oof_paths in groups[_Role.OOF].items():
        test_paths = _find_test_paths(tokens, groups)
        paired_paths |= {*oof_paths, *test_paths}
        spans_directories = len({path.parent for path in oof_paths}) > 1
        for oof_path in oof_paths:
            matches = [path for path in test_paths if path.parent == oof_path.parent] or test_paths
            matches = [path for path in matches if path.suffix == oof_path.suffix] or matches
            name = _derive_file_name(oof_path, [oof_path.parent.name] if spans_directories else [])
            pairs.append(PredictionFiles(name, oof_path, matches))
    return pairs + [
        PredictionFiles(_derive_file_name(path), path, [])
        for path in files
        if path not in paired_paths and "fold" not in path.stem.lower()
    ]


def _list_files(path: Path) -> list[Path]:
    if not path.exists():
        raise OofkitError(f"{path} does not exist.")
    if not path.is_dir():
        return [path]
    return select_files(path.rglob("[!.]*"), _LISTED_SUFFIXES)


def _find_test_paths(tokens: _Tokens, groups: dict[_Role, dict[_Tokens, list[Path]]]) -> list[Path]:
    """Prefer test files of the same name, then of a longer name, then files without a role."""
    longer_named_paths = [
        path
        for test_tokens, paths in groups[_Role.TEST].items()
        if test_tokens[: len(tokens)] == tokens and test_tokens not in groups[_Role.OOF]
        for path in paths
    ]
    return (
        groups[_Role.TEST].get(tokens)
        or longer_named_paths
        or groups[_Role.UNKNOWN].get(tokens, [])
    )


def _split_tokens(text: str) -> list[str]:
    return [token for token in re.split(r"[_\s.-]+", text) if token]


def _extract_name_tokens(text: str) -> _Tokens:
    role_tokens = _OOF_TOKENS | _TEST_TOKENS | _GENERIC_TOKENS
    return tuple(token for token in _split_tokens(text) if token.lower() not in role_tokens)


def _infer_role(path: Path) -> _Role:
    file_tokens = set(_split_tokens(path.stem.lower()))
    for tokens in (file_tokens, {path.parent.name.lower()}):
        if tokens & _TEST_TOKENS:
            return _Role.TEST
        if tokens & _OOF_TOKENS:
            return _Role.OOF
    return _Role.TEST if file_tokens & _GENERIC_TOKENS else _Role.UNKNOWN


def _derive_file_name(path: Path, prefix_tokens: Iterable[str] = ()) -> str:
    tokens = (*prefix_tokens, *_extract_name_tokens(strip_compression(path).stem))
    return derive_record_name("_".join(tokens) or path.resolve().parent.name)


def read_prediction_sets(
    files: PredictionFiles, competition: Competition
) -> Iterator[tuple[str, Predictions, str]]:
    """Yield the name and arrays of each prediction set, and a note on what is ignored."""
    test_path, *other_test_paths = files.test_paths or [files.oof_path]
    if other_test_paths:
        filenames = " or ".join(path.name for path in files.test_paths)
        raise OofkitError(f"its test file could be {filenames}; add the right two files alone")
    try:
        oof_table = read_prediction_table(files.oof_path, competition, is_train=True)
        test_table = read_prediction_table(test_path, competition, is_train=False)
    except OofkitError as error:
        if files.test_paths:
            raise
        raise OofkitError(
            f"found no file to pair with {files.oof_path.name}, which lacks train or test ids. "
            "Name a pair NAME_oof and NAME_test, or add its two files alone"
        ) from error
    notes = [oof_table.note or test_table.note] if files.test_paths else []
    target_copies = _find_target_copies(oof_table, competition) if oof_table.columns[1:] else []
    if len(target_copies) < len(oof_table.columns):
        oof_table = oof_table.drop(target_copies)
        if len(test_table.columns) > len(oof_table.columns):
            test_table = test_table.drop(target_copies)
        notes += [
            f"ignored the column {column}, which equals the target"
            for column in target_copies
            if not resolve_column_name(column, competition.settings.target)
        ]
    oof_sets = _split_prediction_sets(oof_table, competition)
    test_sets = _split_prediction_sets(test_table, competition)
    if len(oof_sets) == len(test_sets) == 1:
        oof_sets = {files.name: oof_sets.popitem()[1]}
        test_sets = {files.name: test_sets.popitem()[1]}
    unmatched_names = sorted(oof_sets.keys() ^ test_sets.keys())
    if oof_sets.keys().isdisjoint(test_sets) or (unmatched_names and not oof_table.columns):
        raise OofkitError(
            f"{files.oof_path.name} holds {format_list(oof_table.columns or oof_sets)}, but "
            f"{test_path.name} holds {format_list(test_table.columns or test_sets)}. "
            "Check their headers"
        )
    if unmatched_names:
        notes.append(f"ignored {format_list(unmatched_names)}, which only one of the files holds")
    oof_mask = competition.evaluator.oof_mask
    for name in filter(test_sets.__contains__, oof_sets):
        oof = oof_sets[name]
        oof = oof if oof_mask.all() else np.where(oof_mask[:, None], oof, np.nan)
        yield (
            name if oof_table.columns or name == files.name else f"{files.name}_{name}",
            Predictions(oof, test_sets[name], oof_mask),
            "; ".join(filter(None, notes)),
        )
        notes = []


def read_test_predictions(path: Path, competition: Competition) -> Array:
    """Return the `(test rows, outputs)` values of a file that holds one set of test predictions."""
    table = read_prediction_table(path, competition, is_train=False)
    if (values := _select_single_set(table, competition)) is None:
        raise OofkitError(
            f"{path.name} must hold exactly the columns {format_list(competition.output_names)}."
        )
    return competition.evaluator.from_label_units(values)


def _find_target_copies(table: PredictionTable, competition: Competition) -> list[str]:
    """Return the columns that equal a target, as values, class indices or integer labels."""
    evaluator = competition.evaluator
    copies = []
    for target_index, target in enumerate(evaluator.targets):
        mask = evaluator.get_scored_mask(target_index)
        encodings = [evaluator.y[mask, target_index]]
        if target.classes and all(label.removeprefix("-").isdigit() for label in target.classes):
            encodings.append(np.array(target.classes, float)[encodings[0].astype(np.intp)])
        copies += [
            column
            for index, column in enumerate(table.columns)
            if any(np.allclose(table.values[mask, index], y_true) for y_true in encodings)
        ]
    return list(dict.fromkeys(copies))


def _split_prediction_sets(table: PredictionTable, competition: Competition) -> dict[str, Array]:
    """Return one unnamed set, or a wide table's set per column or per group of class columns."""
    if (values := _select_single_set(table, competition)) is not None:
        return {"": values}
    output_names = competition.output_names
    column_count = table.values.shape[1]
    if len(output_names) == 1:
        names = [
            derive_record_name("_".join(_extract_name_tokens(column.replace("/", "-"))) or column)
            for column in table.columns
        ]
        if len(set(names)) < len(names):
            names = [derive_record_name(column) for column in table.columns]
        names = names or [str(index) for index in range(column_count)]
        return {name: table.values[:, [index]] for index, name in enumerate(names)}
    targets = competition.evaluator.targets
    suffixes = targets[0].classes if len(targets) == 1 else output_names
    prefixes = [name.removesuffix(suffixes[0]) for name in table.columns]
    prediction_sets = {
        derive_record_name(prefix.strip("_")): table.select(columns)
        for prefix in prefixes
        if set(columns := [prefix + suffix for suffix in suffixes]) <= set(table.columns)
    }
    if not prediction_sets:
        raise OofkitError(
            f"{table.path.name} has {column_count} columns, and a prediction set needs "
            f"{len(output_names)}: {format_list(output_names)}"
        )
    return prediction_sets


def _select_single_set(table: PredictionTable, competition: Competition) -> Array | None:
    """Return the `(rows, outputs)` values if `table` holds exactly one prediction set."""
    output_names = competition.output_names
    target, *other_targets = competition.evaluator.targets
    column_count = table.values.shape[1]
    is_binary = target.has_positive_class and column_count > 1
    if is_binary:  # Two models named model_0 and model_1 are two classes only if they sum to 1.
        row_sums = np.nan_to_num(table.values.sum(axis=1), nan=1)
        is_binary = np.allclose(row_sums, 1, atol=PROBABILITY_SUM_TOLERANCE)
    if not other_targets and (is_binary or target.output_count > 1):
        if table.columns and (indices := match_class_columns(table.columns, target.classes)):
            columns = sorted(
                (name for name in indices if indices[name] >= 0), key=indices.__getitem__
            )
            return table.select(columns)[:, -len(output_names) :]
        if is_binary and column_count == len(target.classes):
            return table.values[:, 1:]
    if column_count != len(output_names):
        return None
    matches = [resolve_column_name(name, table.columns) for name in output_names]
    return table.select(list(filter(None, matches))) if all(matches) else table.values
