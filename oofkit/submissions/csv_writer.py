"""Convert test predictions to a submission's CSV bytes, and validate those bytes."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from oofkit.arrays import Array, to_class_columns
from oofkit.competition import Competition, SubmissionSchema
from oofkit.errors import OofkitError, format_list
from oofkit.evaluation import PostProcessor
from oofkit.metrics import Metric
from oofkit.store import Predictions
from oofkit.tasks import LearningTask
from oofkit.tasks.label_lists import ListStyle

# Strings of these forms convert to the type and back without loss.
_LOSSLESS_PATTERNS = {pa.int64(): r"^(0|-?[1-9]\d{0,17})$", pa.bool_(): r"^(True|False)$"}


def render_submission(competition: Competition, predictions: Predictions) -> bytes:
    """Return the CSV bytes of one record's test predictions."""
    if len(predictions.test) != len(competition.test_ids):
        raise OofkitError(
            f"The test file has {len(competition.test_ids):,} rows; got predictions for "
            f"{len(predictions.test):,}. Retrain the record."
        )
    evaluator = competition.evaluator
    post_processor = PostProcessor.fit(evaluator, predictions.oof)
    schema = competition.submission_schema
    return serialize_submission(
        build_submission_table(schema, evaluator.metric, post_processor, predictions.test)
    )


def build_submission_table(
    schema: SubmissionSchema, metric: Metric, post_processor: PostProcessor, predictions: Array
) -> pa.Table:
    """Return the submission's columns, with one row per id of `schema`.

    Parameters
    ----------
    schema : SubmissionSchema
        The columns, ids and row order.
    metric : Metric
        The competition's metric.
    post_processor : PostProcessor
        Fitted on the out-of-fold predictions of the same record.
    predictions : ndarray of shape (test_rows, outputs)
        Probabilities, or values in the targets' units.
    """
    _check_row_indices(schema, len(predictions))
    predictions = np.asarray(predictions, np.float64)[schema.test_row_indices]
    columns = dict(schema.copied_columns)
    if schema.id_column is not None:
        columns[schema.id_column] = schema.ids
    targets = post_processor.targets
    decisions = post_processor.transform_targets(predictions)

    def get_target_values(index: int) -> Array:
        outputs = predictions[:, targets[index].output_columns]
        return targets[index].select_submitted(
            schema.format, metric.prediction_type, outputs, decisions[index]
        )

    if schema.format == "classes":
        probabilities = to_class_columns(get_target_values(0))
        probabilities = probabilities / probabilities.sum(axis=1, keepdims=True)
    for name, index in schema.output_indices.items():
        if schema.format == "classes":
            # A class that is in the sample and absent from train has index -1.
            values = probabilities[:, index] if index >= 0 else np.zeros(len(predictions))
        elif schema.format == "list":
            values = _to_label_lists(targets, decisions)
        elif schema.format in ("label", "ranking"):
            values = _to_labels(targets[index], get_target_values(index))
        else:
            values = get_target_values(index)
        if schema.label_prefix:
            values = pc.binary_join_element_wise(schema.label_prefix, values, "")
        columns[name] = values
    if wide := schema.wide:
        step_values = np.reshape(values, (len(wide.ids), -1)).T
        columns = {
            **wide.copied_columns,
            **dict(zip(wide.output_indices, step_values, strict=True)),
        }
        schema = wide
    return pa.table([columns[name] for name in schema.header], names=schema.header)


def serialize_submission(table: pa.Table) -> bytes:
    """Return `table` as CSV, quoted only where required, so that ids and labels are unchanged."""
    lines = [",".join(_format_cells(pa.array(table.column_names)).to_pylist())]
    lines += pc.binary_join_element_wise(*map(_format_cells, table.columns), ",").to_pylist()
    return "\n".join([*lines, ""]).encode()


def to_submission_frame(table: pa.Table) -> pd.DataFrame:
    """Return `table` as a DataFrame, with integer and boolean ids and labels in those dtypes."""
    return pa.table(list(map(_cast_losslessly, table.columns)), table.column_names).to_pandas()


def _check_row_indices(schema: SubmissionSchema, test_row_count: int) -> None:
    indices = schema.test_row_indices
    is_in_range = (indices >= 0) & (indices < test_row_count)
    predicted_count = np.count_nonzero(np.bincount(indices[is_in_range]))
    if not predicted_count == len(indices) == len(schema.ids):
        raise OofkitError(
            f"Each of the {len(schema.ids):,} submission ids needs its own test row; got "
            f"predictions for {predicted_count:,}. Check the test file and the sample for "
            "missing or duplicate ids."
        )


def _to_labels(target: LearningTask, class_indices: Array) -> pa.Array:
    classes = pa.array(target.classes, pa.string())
    indices_by_rank = np.atleast_2d(class_indices.astype(np.intp).T)
    return pc.binary_join_element_wise(*map(classes.take, indices_by_rank), " ")


def _get_list_style(targets: Sequence[LearningTask]) -> ListStyle:
    return next(column.style for target in targets if (column := target.list_column))


def _to_label_lists(targets: Sequence[LearningTask], decisions: list[Array]) -> pa.Array:
    names = np.array([target.name for target in targets], object)
    lists = (names[is_selected] for is_selected in np.column_stack(decisions) == 1)
    return pa.array(map(_get_list_style(targets).join_labels, lists), pa.string())


def _format_cells(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    strings = column.cast(pa.string()).fill_null("")
    if pa.types.is_floating(column.type):
        return strings
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(strings, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(strings, '[",\r\n]'), quoted, strings)


def _cast_losslessly(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if column.type in (pa.string(), pa.large_string()):
        for data_type, pattern in _LOSSLESS_PATTERNS.items():
            if pc.all(pc.match_substring_regex(column, pattern)).as_py():
                return column.cast(data_type)
    return column


def validate_submission(competition: Competition, content: bytes) -> None:
    """Raise `OofkitError` unless `content` has every id once, each with a valid prediction."""
    if problem := _find_problem(competition, content):
        raise OofkitError(f"submission.csv {problem}. Run `oofkit pick` to write it again.")


def _find_problem(competition: Competition, content: bytes) -> str | None:
    schema = competition.submission_schema.wide or competition.submission_schema
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(content),
            parse_options=pyarrow.csv.ParseOptions(newlines_in_values=True),
            convert_options=pyarrow.csv.ConvertOptions(default_column_type=pa.string()),
        )
    except pa.ArrowInvalid:
        return "is not a well-formed CSV file"
    if table.column_names != schema.header:
        return (
            f"has the columns {format_list(table.column_names)}, "
            f"and the sample {format_list(schema.header)}"
        )
    if len(table) != len(schema.ids):
        return f"has {len(table):,} rows, and the sample {len(schema.ids):,}"
    expected_ids = schema.ids.cast(pa.string())
    if schema.id_column is not None and table[schema.id_column].combine_chunks() != expected_ids:
        return "does not have the sample's ids in the sample's order"
    evaluator = competition.evaluator
    for name, index in schema.output_indices.items():
        if schema.format in ("label", "ranking", "list"):
            problem = _find_label_problem(table[name], schema, evaluator.targets, index)
        else:
            is_probability = schema.format != "value" and not evaluator.metric.is_rank_based
            problem = _find_number_problem(table[name], is_probability=is_probability)
        if problem:
            return f"has {problem} in the column {name}"
    return None


def _find_label_problem(
    column: pa.ChunkedArray, schema: SubmissionSchema, targets: Sequence[LearningTask], index: int
) -> str | None:
    labels = column.unique().to_pylist()
    classes = [schema.label_prefix + label for label in targets[index].classes]
    if schema.format == "ranking":
        labels = " ".join(labels).split(" ")
        classes = " ".join(classes).split(" ")
    elif schema.format == "list":
        labels = chain.from_iterable(map(_get_list_style(targets).split_cell, labels))
        classes = [target.name for target in targets]
    unknown_labels = set(labels) - set(classes)
    return f"{min(unknown_labels)!r}, which is not a label of train," if unknown_labels else None


def _find_number_problem(column: pa.ChunkedArray, *, is_probability: bool) -> str | None:
    try:
        values = column.cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        return "a missing or non-numeric value"
    if not np.isfinite(values).all():
        return "a missing or infinite value"
    if is_probability and (values.min() < 0 or values.max() > 1):
        return "a probability outside 0 to 1"
    return None
