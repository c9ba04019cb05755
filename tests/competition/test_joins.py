"""A join adds columns to the same rows, in the same order."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from oofkit import OofkitError
from oofkit.competition.joins import join_side_table
from oofkit.competition.readers import TableFile


def join_text(table, text, key_names=("key",)):
    Path("side.csv").write_text(text)
    return join_side_table(table, TableFile(Path("side.csv")), key_names, ["y"])


@pytest.mark.parametrize("base", [1_700_000_000_000_000_000, 2**63 + 5])
def test_join_with_long_integer_keys_matches_exactly(base):
    table = pd.DataFrame({"key": pd.array([base + 2, None, base, base + 1], "UInt64")})
    text = "key,size\n,9\n" + "".join(f"{base + row},{row}\n" for row in range(20))
    np.testing.assert_array_equal(join_text(table, text).frame["size"], [2, np.nan, 0, 1])


@pytest.mark.parametrize(
    ("keys", "side_keys"),
    [
        ([2.0, 1.0], ["001", "002"]),
        (["north", "South"], ["south", " North"]),
        (["A7", "7"], ["7", "A7"]),
        (pd.to_datetime(["2024-02-13", "2024-02-01"]), ["01/02/2024", "13/02/2024"]),
    ],
)
def test_join_with_respelled_keys_matches_them(keys, side_keys):
    text = f"KEY,size\n{side_keys[0]},10\n{side_keys[1]},20\n"
    assert join_text(pd.DataFrame({"key": keys}), text).frame["size"].tolist() == [20, 10]


def test_join_with_repeated_keys_aggregates_them():
    joined = join_text(pd.DataFrame({"key": [2, 1]}), "key,a,city,item\n1,1,X,p\n1,2,X,q\n2,5,Z,p")
    assert joined.frame.to_dict("list") == {
        "key": [2, 1],
        "a": [5, 1.5],
        "city": ["Z", "X"],
        "rows": [1, 2],
    }
    assert "item" in joined.notes[0]


def test_join_with_shared_names_adds_no_target_and_no_copy():
    table = pd.DataFrame({"key": [1, 2], "a": [5, 6], "b": [5, 6]})
    joined = join_text(table, "key,a,b,Y\n1,5,7,0\n2,6,8,1\n")
    assert joined.frame.columns.tolist() == ["key", "a", "b", "b (side)"]


@pytest.mark.parametrize(
    ("key_names", "message"),
    [([], "at least one column"), (["kee"], "Did you mean 'key'"), (["key"], "No row of side.csv")],
)
def test_join_with_invalid_keys_fails(key_names, message):
    with pytest.raises(OofkitError, match=message):
        join_text(pd.DataFrame({"key": [1, 2]}), "key,a\n8,1\n9,2\n", key_names)


@pytest.mark.parametrize(("keys", "expected"), [([3, 1], [30, 10]), ([7], [np.nan])])
def test_side_table_with_new_rows_adds_the_same_columns(keys, expected):
    joined = join_text(pd.DataFrame({"key": [1, 2]}), "key,a,kind\n1,10,p\n2,20,q\n3,30,r\n")
    frame = joined.side_table.join(pd.DataFrame({"key": keys}))
    assert frame.columns.tolist() == joined.frame.columns.tolist()
    np.testing.assert_array_equal(frame.a, expected)
    assert frame.kind.dtype == joined.frame.kind.dtype
