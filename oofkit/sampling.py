"""Deterministic row subsampling, for statistics that do not need every row."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

MAX_CACHED_SUBSAMPLES = 32


@lru_cache(MAX_CACHED_SUBSAMPLES)
def subsample_rows(row_count: int, max_rows: int) -> NDArray[np.intp] | slice:
    """Return an indexer of `max_rows` random rows in their order, or of all if there are no more.

    A stride would skip whole series of a sorted panel, if it shared a factor with their count.
    """
    if row_count <= max_rows:
        return slice(None)
    indices = np.sort(np.random.default_rng(0).choice(row_count, max_rows, replace=False))
    indices.flags.writeable = False
    return indices


def subsample_mask(mask: NDArray[np.bool_], max_rows: int) -> NDArray[np.intp] | slice:
    """Return an indexer of at most `max_rows` of the rows where `mask` is true."""
    rows = subsample_rows(np.count_nonzero(mask), max_rows)
    return rows if mask.all() else np.flatnonzero(mask)[rows]
