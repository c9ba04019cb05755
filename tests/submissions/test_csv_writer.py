"""Submission tables and their CSV bytes."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from oofkit import OofkitError
from oofkit.evaluation import PostProcessor
from oofkit.submissions.csv_writer import (
    build_submission_table,
    serialize_submission,
    to_submission_frame,
)


@pytest.fixture
def build_table(workspace):
    evaluator = workspace.competition.evaluator
    post_processor = PostProcessor.fit(evaluator, workspace.predictions("logistic").oof)

    def build_with_schema(**fields):
        schema = replace(workspace.competition.submission_schema, **fields)
        predictions = np.array([[0.25], [0.5]])
        return build_submission_table(schema, evaluator.metric, post_processor, predictions)

    return build_with_schema


def test_submission_with_copied_column_keeps_header_and_row_order(build_table):
    table = build_table(
        header=["", "region", "y"],
        id_column="",
        ids=pa.array(["007", "8"]),
        test_row_indices=np.array([1, 0]),
        copied_columns={"region": pa.array(['north, "upper"', None])},
    )
    assert serialize_submission(table) == b',region,y\n007,"north, ""upper""",0.5\n8,,0.25\n'


@pytest.mark.parametrize("indices", [[0, 0], [0, -1], [0, 2], [0]])
def test_submission_with_id_not_predicted_once_is_refused(build_table, indices):
    with pytest.raises(OofkitError, match="needs its own test row"):
        build_table(ids=pa.array(["1", "2"]), test_row_indices=np.array(indices))


def test_to_submission_frame_converts_only_lossless_columns():
    table = pa.table({"id": ["1", "-20"], "code": ["007", "8"], "label": ["True", "False"]})
    expected = {"id": [1, -20], "code": ["007", "8"], "label": [True, False]}
    assert to_submission_frame(table).to_dict("list") == expected
