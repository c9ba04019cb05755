"""Thread-parallel array operations whose results do not depend on the core count."""

import operator
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, reduce

import numpy as np
from threadpoolctl import ThreadpoolController

from oofkit.arrays import Array

# Below this size, threads lose more time to the interpreter lock than they save.
MIN_THREADED_ELEMENTS = 1_000_000
# A fixed partition fixes the order of floating-point additions.
SUM_PARTITION_COUNT = 8
GRAM_CHUNK_ELEMENTS = 4096  # Fits the cache, and bounds single-precision sums' rounding error.


def map_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], element_count: int
) -> list[R]:
    """Map `function` over `items`, in threads if the total `element_count` is large enough."""
    if element_count > MIN_THREADED_ELEMENTS:
        return list(_get_thread_pool(os.getpid()).map(function, items))
    return list(map(function, items))


def sum_in_threads[T](function: Callable[[T], Array], chunks: list[T], element_count: int) -> Array:
    """Sum the arrays that `function` returns for `chunks`, in double precision."""

    def sum_partition(partition: int) -> Array:
        first_result = function(chunks[partition]).astype(np.float64)
        other_chunks = chunks[partition + SUM_PARTITION_COUNT :: SUM_PARTITION_COUNT]
        return reduce(operator.iadd, map(function, other_chunks), first_result)

    partitions = range(min(SUM_PARTITION_COUNT, len(chunks)))
    return reduce(operator.iadd, map_in_threads(sum_partition, partitions, element_count))


def make_slices(length: int, size: int) -> list[slice]:
    """Return consecutive slices of `size` that cover `length`."""
    return [slice(start, start + size) for start in range(0, length, size)]


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Use one BLAS thread. More gain little on thin matrices, and contend with the thread pool."""
    with _get_controller().limit(limits=1, user_api="blas"):
        yield


@cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    # The key is the process, because a forked child inherits the pool without its threads.
    return ThreadPoolExecutor(os.process_cpu_count())


_get_controller = cache(ThreadpoolController)
