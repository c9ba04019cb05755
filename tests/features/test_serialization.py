"""User code that was pickled by value behaves as it did in its module."""

import pickle

import pytest

from oofkit.errors import format_exception
from oofkit.features.serialization import serialize_pipeline


def test_serialize_pipeline_function_that_fails_names_its_file():
    function = pickle.loads(serialize_pipeline(lambda table: table["missing"]))
    with pytest.raises(KeyError) as error:
        function({})
    assert "test_serialization.py, line 12" in format_exception(error.value)
