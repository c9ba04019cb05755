"""Joblib files of numeric arrays, read without running the pickle's code."""

import io
import math
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, override

import numpy as np

from oofkit.arrays import Array

_NUMERIC_TYPE_CODES = ("f4", "f8", "b1")


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Write `arrays` as an uncompressed joblib file."""
    import joblib

    items = ((name, array) for name, array in arrays.items() if array is not None)
    joblib.dump({name: np.ascontiguousarray(array) for name, array in items}, path)


def read_arrays(path: Path, *, memory_map: bool) -> dict[str, Array]:
    """Read a file from `write_arrays`. Raise `ValueError` if it holds anything else."""
    # From a buffered file, the unpickler would read ahead into the array data.
    with path.open("rb", buffering=0) as file:
        try:
            headers = _HeaderReader(file).load()
            return {name: _read_array(file, header, memory_map) for name, header in headers.items()}
        except OSError:
            raise
        except Exception as error:  # A malformed pickle can raise almost any exception.
            raise ValueError(f"{path} is not a file of numeric arrays") from error


class _TypeHeader:
    """Replaces `numpy.dtype`, whose pickled state could describe Python objects."""

    def __init__(self, code: str, *_: object) -> None:
        if code not in _NUMERIC_TYPE_CODES:
            raise pickle.UnpicklingError(f"unexpected dtype {code!r}")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _ArrayHeader:
    """Replaces joblib's array wrapper. The array's bytes follow it in the file."""

    file: BinaryIO

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.dtype = state["dtype"].dtype
        self.shape = state["shape"]
        padding_size = self.file.read(1)[0]
        self.offset = self.file.tell() + padding_size
        byte_count = math.prod(self.shape) * self.dtype.itemsize
        if not self.offset <= self.offset + byte_count <= self.file.seek(0, io.SEEK_END):
            raise pickle.UnpicklingError(f"shape {self.shape} exceeds the file")
        self.file.seek(self.offset + byte_count)


class _HeaderReader(pickle.Unpickler):
    """Imports nothing that the file names."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self._replacements = {
            ("joblib.numpy_pickle", "NumpyArrayWrapper"): type("", (_ArrayHeader,), {"file": file}),
            ("numpy", "dtype"): _TypeHeader,
            ("numpy", "ndarray"): None,
        }

    @override
    def find_class(self, module: str, name: str) -> Any:
        return self._replacements[module, name]


def _read_array(file: BinaryIO, header: _ArrayHeader, memory_map: bool) -> Array:  # noqa: FBT001
    if memory_map:
        return np.asarray(np.memmap(file, header.dtype, "r", header.offset, header.shape))
    file.seek(header.offset)
    return np.fromfile(file, header.dtype, math.prod(header.shape)).reshape(header.shape)
