"""The submission's columns, its ids in order, and what its cells hold."""

import re
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oofkit.arrays import Array
from oofkit.competition.ids import RequestedRows, is_consecutive, join_ids, require_ids
from oofkit.competition.readers import (
    UNNAMED_COLUMN,
    SourceTable,
    TableFile,
    resolve_column_name,
    resolve_column_names,
)
from oofkit.competition.targets import Targets, has_class_columns, match_class_columns
from oofkit.errors import OofkitError, format_list
from oofkit.paths import SETTINGS_FILENAME
from oofkit.tasks import SubmissionFormat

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


def list_predicted_columns(
    rows: RequestedRows, train: SourceTable, targets: list[str]
) -> dict[str, list[str]]:
    """Return the sample's columns that predict `targets`, each with some of its distinct cells."""
    names = rows.requested_columns
    examples = {n: pc.unique(rows.sample[n][:EXAMPLE_ROWS]).drop_null().to_pylist() for n in names}
    test_names = set(rows.files.test.columns)
    named = [name for name in names if resolve_column_name(name, targets)]
    is_per_class = rows.has_shared_columns and has_class_columns(train, targets[0], names)
    if len(names) > len(targets) and not is_per_class:
        names = [n for n in names if n in named or not resolve_column_name(n, test_names)]
    if len(names) > len(targets) == len(named):
        # A column with a placeholder number could be a renamed target.
        extra_names = [name for name in names if name not in named and len(examples[name]) <= 1]
        placeholders = [name for name in extra_names if not _has_words(examples[name])]
        candidates = [name for name in train.file.columns if name not in targets]
        candidates = [name for name in candidates if not resolve_column_name(name, test_names)]
        if placeholders and candidates:
            raise OofkitError(
                f"The sample asks for {format_list(placeholders)}, which is not a target but could "
                f"be {' or '.join(candidates[:6])} of {train.file.name}. Set target to a list in "
                f"the order of the sample's columns, in {SETTINGS_FILENAME}."
            )
        names = named
    elif len(names) > len(targets):
        names = [name for name in names if not _has_words(examples[name])] or names
    return {name: examples[name] for name in names}


def build_submission_schema(
    rows: RequestedRows, test_ids: pa.Array, targets: Targets
) -> SubmissionSchema:
    """Derive the schema from the sample, or without one from the targets."""
    files = rows.files
    sample = rows.sample
    settings = targets.settings
    id_names = rows.sample_id_names
    if files.sample is None:
        first, *others = targets.tasks
        has_probabilities = targets.default_format == "probability" or settings.format == "classes"
        names = [task.name for task in targets.tasks]
        if not others:
            names = first.list_submission_columns(has_probabilities=has_probabilities)
        elif first.list_column and not has_probabilities:
            names = [first.list_column.name]
        id_name = settings.id or "id"
        kind, outputs = _map_outputs(names, targets)
        indices = np.arange(len(test_ids))
        wide = _build_wide_schema(files.wide_sample, len(test_ids)) if files.wide_sample else None
        header = [id_name, *names]
        return SubmissionSchema(kind, header, id_name, outputs, test_ids, indices, wide=wide)
    kind, outputs = _map_outputs(list(targets.sample_values), targets)
    ids = join_ids(sample, id_names, settings.id_separator, files.sample.name)
    if not id_names and len(ids) == len(test_ids):
        ids = test_ids
    indices = _match_test_rows(rows, ids, test_ids)
    header = sample.column_names
    id_column = id_names[0] if len(id_names) == 1 else None
    copied = {name: sample[name] for name in header if name != id_column and name not in outputs}
    test_names = resolve_column_names([name for name in copied if name not in id_names], files.test)
    if columns := list(filter(None, test_names.values())):
        test = files.test.read(string_columns=columns, columns=columns).take(indices)
        copied |= {name: test[column] for name, column in test_names.items() if column}
    copied = {name: cells.combine_chunks().fill_null("") for name, cells in copied.items()}
    if id_column == UNNAMED_COLUMN:
        id_column = header[0] = files.sample.unnamed_header or ""
    labels = [cell for cells in targets.sample_values.values() for cell in cells if cell.strip()]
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


def _match_test_rows(rows: RequestedRows, ids: pa.Array, test_ids: pa.Array) -> Array:
    files = rows.files
    sample_name = files.sample.name if files.sample else ""
    if rows.test_id_names and rows.sample_id_names:
        return require_ids(ids, test_ids, sample_name, files.test.name)
    if rows.sample_id_names and not is_consecutive(ids):
        raise OofkitError(
            f"The {len(ids):,} ids of {sample_name}, such as {ids[0]}, are in no column of "
            f'{files.test.name}. In {SETTINGS_FILENAME}, set id = "COLUMN", or if they join '
            'several columns, id_from = ["FIRST", "SECOND"].'
        )
    if len(ids) != len(test_ids):
        raise OofkitError(
            f"{sample_name} has {len(ids):,} rows and {files.test.name} has {len(test_ids):,}, "
            "and they share no id column. Check both files, or name the id with --id."
        )
    return np.arange(len(ids))


def _map_outputs(names: list[str], targets: Targets) -> tuple[SubmissionFormat, dict[str, int]]:
    """Return the format of the predicted columns `names`, and their `output_indices`."""
    tasks = targets.tasks
    metric = targets.metric
    task_names = [task.name for task in tasks]
    classes = tasks[0].class_columns if len(tasks) == 1 else ()
    formats: list[SubmissionFormat]
    if len(names) == len(tasks):
        # Columns are matched by name, and the remaining ones by order.
        matches = {name: resolve_column_name(name, task_names) for name in names}
        remaining = (name for name in task_names if name not in matches.values())
        indices = {name: task_names.index(matches[name] or next(remaining)) for name in names}
        formats = min((task.list_formats(metric.prediction_type) for task in tasks), key=len)
    elif len(names) == 1 and tasks[0].list_column and targets.default_format == "label":
        indices = {names[0]: 0}
        formats = ["list"]
    elif names and classes and (class_indices := match_class_columns(names, classes)):
        indices = class_indices
        formats = ["classes"]
    else:
        outputs = f"the classes {format_list(classes)}" if classes else "one column each"
        raise OofkitError(
            f"The sample asks for {format_list(names) or 'no column'}, but "
            f"{format_list(task_names)} gives {outputs}. Check --target and --metric."
        )
    declared = targets.settings.format
    if declared and declared not in formats:
        raise OofkitError(
            f'format = "{declared}" does not suit {metric.name} and the sample\'s columns. '
            f"Set it to {' or '.join(formats)} in {SETTINGS_FILENAME}."
        )
    if declared or targets.default_format != "probability" or formats == ["classes"]:
        return declared or formats[0], indices
    choices = " or ".join(f'"{name}"' for name in formats)
    if _has_words(cells := targets.sample_values.get(names[0], [])):
        raise OofkitError(
            f"{metric.name} scores probabilities, but the sample holds labels such as "
            f"{format_list(cells, 2)}. Check the metric, or set format = {choices} in "
            f"{SETTINGS_FILENAME}."
        )
    if "probability" not in formats:
        task = max(tasks, key=lambda task: len(task.classes))
        raise OofkitError(
            f"{task.name} has {len(task.classes)} classes ({format_list(task.classes)}), but the "
            f"sample has one column for it, and {metric.name} scores probabilities. Correct the "
            f"labels, check the metric, or set format = {choices} in {SETTINGS_FILENAME}."
        )
    return formats[0], indices
