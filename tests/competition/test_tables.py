"""New rows get the types and joins of the training data."""

from pathlib import Path

import pandas as pd
import pytest
from helpers import create_workspace, make_tables

from oofkit import OofkitError


@pytest.fixture
def tables():
    train, test, sample = make_tables()
    for table in (train, test):
        table["distance"] = (table.id % 50 * 100).map("{:,} km".format)
        table["signup"] = (table.id % 28 + 1).map("{:02}/03/2024".format)
    return train, test, sample


@pytest.fixture
def competition(tables):
    settings = 'join = [{ file = "prices.csv", on = "colour" }]\ndrop = ["b"]\n'
    workspace = create_workspace(tables, "auc", settings=settings)
    (workspace.path / "data" / "prices.csv").write_text("colour,price\nred,1\ngreen,2\nblue,3\n")
    return workspace.competition


@pytest.mark.parametrize("is_file", [False, True])
def test_parse_rows_with_few_reordered_rows_reproduces_test(competition, tables, is_file):
    rows = tables[1].iloc[[10, 9, 8], ::-1].drop(columns="b").assign(extra=0)
    rows.to_csv("new.csv", index=False)
    new_rows = competition.parse_rows(Path("new.csv") if is_file else rows)
    expected = competition.test.iloc[[10, 9, 8]].reset_index(drop=True)
    pd.testing.assert_frame_equal(new_rows.table, expected)
    assert new_rows.submission_schema.ids.to_pylist() == ["310", "309", "308"]


def test_parse_rows_with_unseen_category_keeps_the_row(competition, tables):
    table = competition.parse_rows(tables[1][:2].assign(colour=["RED", "pink"])).table
    assert table.colour.tolist() == ["red", "pink"]
    assert table.price.isna().tolist() == [False, True]


def test_parse_rows_with_missing_columns_names_them(competition, tables):
    with pytest.raises(OofkitError, match="lacks the column id, distance"):
        competition.parse_rows(tables[1].drop(columns=["id", "distance"]))
