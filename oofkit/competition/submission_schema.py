"""The submission's columns, its ids in order, and what its cells hold."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oofkit.arrays import Array
from oofkit.competition.files import CompetitionFiles
from oofkit.competition.ids import RequestedRows, is_consecutive, join_ids, match_ids
from oofkit.competition.readers import UNNAMED_COLUMN, TableFile, resolve_column_name
from oofkit.competition.settings import Settings
from oofkit.competition.targets import find_shadowed_class_target, match_class_columns
from oofkit.errors import OofkitError, format_list
from oofkit.metrics import Metric
from oofkit.paths import SETTINGS_FILENAME
from oofkit.tasks import LearningTask, SubmissionFormat

EXAMPLE_ROWS = 1000  # A sample repeats a few placeholder values.


@dataclass(frozen=True)
class SubmissionSchema:
    """The layout of a valid submission.

    Attributes
    ----------
    format : {"value", "probability", "label", "classes", "ranking", "list"}
        What the predicted columns hold.
    header : list of str
        All column names, in order.
    id_column : str or None
        The column that holds `ids`, if there is one.
    output_indices : dict of str to int
        Each predicted column's target index, or its class index for the format "classes".
    ids : pyarrow.Array
        The ids, in submission order.
    test_row_indices : ndarray of shape (submission rows,)
        The test row of each id.
    copied_columns : dict of str to pyarrow.Array
        The strings of the columns that are copied from test or the sample, in submission order.
    label_prefix : str
        The spaces that precede each of the sample's labels, and so each expected label.
    wide : SubmissionSchema or None
        The file's layout, if it has consecutive rows of this schema side by side.
    """

    format: SubmissionFormat
    header: list[str]
    id_column: str | None
    output_indices: dict[str, int]
    ids: pa.Array
    test_row_indices: Array
    copied_columns: dict[str, pa.Array] = field(default_factory=dict)
    label_prefix: str = ""
    wide: SubmissionSchema | None = None


def list_predicted_columns(rows: RequestedRows, labels: pa.Table) -> dict[str, list[str]]:
    """Return the sample's columns that predict `labels`, each with some of its distinct cells."""
    files = rows.files
    targets = labels.column_names
    sample = rows.sample
    if sample is None:
        return {}
    names = rows.requested_columns
    examples = {n: pc.unique(sample[n][:EXAMPLE_ROWS]).drop_null().to_pylist() for n in names}
    test_names = set(files.test.columns)
    if len(names) > len(targets) and not find_shadowed_class_target(rows, labels):
        names = [
            name
            for name in names
            if resolve_column_name(name, targets) or not resolve_column_name(name, test_names)
        ]
    named = [name for name in names if resolve_column_name(name, targets)]
    if len(names) > len(targets) == len(named):
        _validate_extra_columns(files, {n: examples[n] for n in names if n not in named}, targets)
        names = named
    elif len(names) > len(targets):
        names = [name for name in names if not _has_words(examples[name])] or names
    return {name: examples[name] for name in names}


def build_submission_schema(
    rows: RequestedRows,
    examples: Mapping[str, list[str]],
    test_ids: pa.Array,
    targets: Sequence[LearningTask],
    metric: Metric,
    settings: Settings,
) -> SubmissionSchema:
    """Derive the schema from the sample, whose predicted columns are the keys of `examples`."""
    files = rows.files
    sample = rows.sample
    if sample is None or files.sample is None:
        has_probabilities = metric.prediction_type == "probability" or settings.format == "classes"
        names = [target.name for target in targets]
        if len(targets) == 1:
            names = targets[0].list_submission_columns(has_probabilities=has_probabilities)
        elif (list_column := targets[0].list_column) and not has_probabilities:
            names = [list_column.name]
        is_single = len(rows.id_columns.test) == 1 and not settings.id_from
        id_name = rows.id_columns.test[0] if is_single else settings.id or "id"
        kind, outputs = _map_outputs({name: [] for name in names}, targets, metric, settings.format)
        indices = np.arange(len(test_ids))
        wide = _build_wide_schema(files.wide_sample, len(test_ids)) if files.wide_sample else None
        header = [id_name, *names]
        return SubmissionSchema(kind, header, id_name, outputs, test_ids, indices, wide=wide)
    kind, outputs = _map_outputs(examples, targets, metric, settings.format)
    ids = join_ids(sample, rows.id_columns.sample, settings.id_separator, files.sample.name)
    if not rows.id_columns.sample and len(ids) == len(test_ids):
        ids = test_ids
    indices = _match_test_rows(rows, ids, test_ids)
    id_column = rows.id_columns.sample[0] if len(rows.id_columns.sample) == 1 else None
    copied = {
        name: sample[name].combine_chunks()
        for name in sample.column_names
        if name != id_column and name not in outputs
    }
    test_names = {
        name: column
        for name in copied
        if name not in rows.id_columns.sample
        and (column := resolve_column_name(name, files.test.columns))
    }
    if columns := list(test_names.values()):
        test = files.test.read(string_columns=columns, columns=columns).take(indices)
        copied |= {name: test[column].combine_chunks() for name, column in test_names.items()}
    copied = {name: cells.fill_null("") for name, cells in copied.items()}
    header = sample.column_names
    if id_column == UNNAMED_COLUMN:
        id_column = header[0] = files.sample.unnamed_header or ""
    labels = [cell for cells in examples.values() for cell in cells if cell.strip()]
    space_count = min((len(label) - len(label.lstrip(" ")) for label in labels), default=0)
    label_prefix = " " * space_count if kind == "label" and not files.sample.is_padded else ""
    return SubmissionSchema(kind, header, id_column, outputs, ids, indices, copied, label_prefix)


def _build_wide_schema(sample: TableFile, test_count: int) -> SubmissionSchema:
    """Return the layout of a sample whose last columns are steps, which `test_count` rows fill."""
    table = sample.read(sample.columns)
    step_count = test_count // len(table)
    keys = {name: table[name].combine_chunks() for name in sample.columns[:-step_count]}
    id_name = sample.columns[0]
    outputs = dict.fromkeys(sample.columns[-step_count:], 0)
    first_rows = np.arange(0, test_count, step_count)
    return SubmissionSchema(
        "value", sample.columns, id_name, outputs, keys[id_name], first_rows, keys
    )


def _has_words(cells: list[str]) -> bool:
    return any(re.match(r"[A-Za-z]", cell) and cell not in ("NA", "nan", "NaN") for cell in cells)


def _validate_extra_columns(
    files: CompetitionFiles, examples: Mapping[str, list[str]], targets: list[str]
) -> None:
    """Raise if a column with a placeholder number could be a renamed target."""
    placeholders = [n for n, cells in examples.items() if len(cells) <= 1 and not _has_words(cells)]
    candidates = [
        name
        for name in files.train.columns
        if name not in targets and not resolve_column_name(name, files.test.columns)
    ]
    if placeholders and candidates:
        raise OofkitError(
            f"The sample asks for {format_list(placeholders)}, which is not a target but could be "
            f"{' or '.join(candidates[:6])} of {files.train.name}. Set target to a list in the "
            f"order of the sample's columns, in {SETTINGS_FILENAME}."
        )


def _match_test_rows(rows: RequestedRows, ids: pa.Array, test_ids: pa.Array) -> Array:
    files = rows.files
    sample_name = files.sample and files.sample.name
    if not (rows.id_columns.test and rows.id_columns.sample):
        is_numbered = not rows.id_columns.sample or is_consecutive(ids)
        if is_numbered and len(ids) != len(test_ids):
            raise OofkitError(
                f"{sample_name} has {len(ids):,} rows and {files.test.name} has {len(test_ids):,}, "
                "and they share no id column. Check both files, or name the id with --id."
            )
        if is_numbered:
            return np.arange(len(ids))
        raise OofkitError(
            f"The {len(ids):,} ids of {sample_name}, such as {ids[0]}, are in no column of "
            f'{files.test.name}. In {SETTINGS_FILENAME}, set id = "COLUMN", or if they join '
            'several columns, id_from = ["FIRST", "SECOND"].'
        )
    indices = match_ids(ids, test_ids)
    if (indices < 0).any():
        raise OofkitError(
            f"{files.test.name} lacks {(indices < 0).sum():,} ids of {sample_name}, such as "
            f"{ids[int(indices.argmin())]}; its first id is {test_ids[0]}. Check both files."
        )
    return indices


def _map_outputs(
    examples: Mapping[str, list[str]],
    targets: Sequence[LearningTask],
    metric: Metric,
    declared: SubmissionFormat | None,
) -> tuple[SubmissionFormat, dict[str, int]]:
    names = list(examples)
    formats: list[SubmissionFormat] = ["classes"]
    if len(names) == len(targets):
        output_indices = _map_target_columns(names, [target.name for target in targets])
        formats = _list_formats(metric, targets)
    elif len(names) == 1 and targets[0].list_column and metric.prediction_type == "label":
        output_indices = {names[0]: 0}
        formats = ["list"]
    else:
        output_indices = _map_class_columns(names, targets)
    if declared and declared not in formats:
        raise OofkitError(
            f'format = "{declared}" does not suit {metric.name} and the sample\'s columns. '
            f"Set it to {' or '.join(formats)} in {SETTINGS_FILENAME}."
        )
    if declared or metric.prediction_type != "probability" or formats == ["classes"]:
        return declared or formats[0], output_indices
    choices = " or ".join(f'"{name}"' for name in formats)
    if _has_words(cells := examples[names[0]]):
        raise OofkitError(
            f"{metric.name} scores probabilities, but the sample holds labels such as "
            f"{format_list(cells, 2)}. Check the metric, or set format = {choices} in "
            f"{SETTINGS_FILENAME}."
        )
    for target in targets:
        if "probability" not in target.list_formats(metric.prediction_type):
            raise OofkitError(
                f"{target.name} has {len(target.classes)} classes ({format_list(target.classes)}), "
                f"but the sample has one column for it, and {metric.name} scores probabilities. "
                f"Correct the labels, check the metric, or set format = {choices} in "
                f"{SETTINGS_FILENAME}."
            )
    return formats[0], output_indices


def _map_target_columns(names: list[str], target_names: list[str]) -> dict[str, int]:
    """Match columns to targets by name, and the remaining ones by order."""
    matches = {name: resolve_column_name(name, target_names) for name in names}
    remaining = (target for target in target_names if target not in matches.values())
    return {name: target_names.index(match or next(remaining)) for name, match in matches.items()}


def _list_formats(metric: Metric, targets: Sequence[LearningTask]) -> list[SubmissionFormat]:
    """Return the formats that one column per target allows, the default first."""
    return min((target.list_formats(metric.prediction_type) for target in targets), key=len)


def _map_class_columns(names: list[str], targets: Sequence[LearningTask]) -> dict[str, int]:
    classes = targets[0].class_columns if len(targets) == 1 else ()
    if names and classes and (indices := match_class_columns(names, classes)):
        return indices
    outputs = f"the classes {format_list(classes)}" if classes else "one column each"
    raise OofkitError(
        f"The sample asks for {format_list(names) or 'no column'}, but "
        f"{format_list(target.name for target in targets)} gives {outputs}. "
        "Check --target and --metric."
    )
