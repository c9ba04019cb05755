"""Deterministic row subsampling, for statistics that do not need every row."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

MAX_CACHED_SUBSAMPLES = 32


@lru_cache(MAX_CACHED_SUBSAMPLES)
def subsample_rows(row_count: int, max_rows: int) -> NDArray[np.intp] | slice:
    """Return an indexer of at most `max_rows` rows: one from each of equal, consecutive blocks.

    The offset within a block is random. With a fixed offset, a stride that shares a factor with
    the series count of a sorted panel would skip whole series.
    """
    if row_count <= max_rows:
        return slice(None)
    stride = math.ceil(row_count / max_rows)
    blocks = np.arange(row_count // stride)
    # NumPy freezes only this generator's stream.
    indices = blocks * stride + np.random.RandomState(0).randint(stride, size=len(blocks))
    indices.flags.writeable = False
    return indices


def subsample_mask(mask: NDArray[np.bool_], max_rows: int) -> NDArray[np.intp] | slice:
    """Return an indexer of at most `max_rows` of the rows where `mask` is true."""
    rows = subsample_rows(np.count_nonzero(mask), max_rows)
    return rows if mask.all() else np.flatnonzero(mask)[rows]
