"""The functions that workers run, and the serialization of their user code."""

import pickle
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from oofkit.errors import OofkitError, format_exception
from oofkit.evaluation import CVSplit
from oofkit.execution import Allocation
from oofkit.features.serialization import serialize_pipeline
from oofkit.store import Fingerprint, track_file_reads
from oofkit.training.dataset import Dataset
from oofkit.training.tasks import EncodedFold, FoldResult, encode_fold, fit_fold


@dataclass(frozen=True)
class Tracked[ValueT]:
    """A task's output, and the checksums of the files that it or its dependencies read."""

    value: ValueT
    input_files: dict[str, str]


def serialize_payload(value: object, fingerprint: Fingerprint) -> bytes:
    """Pickle `value` with its user modules by value, so that no worker runs a stale copy."""
    try:
        return serialize_pipeline((fingerprint.imported_modules, value))
    except Exception as error:
        raise OofkitError(f"It cannot be sent to a worker ({format_exception(error)})") from error


def run_encoding_task(
    _allocation: Allocation,
    payload: bytes,
    dataset: Tracked[Dataset],
    split: CVSplit,
    *,
    with_test: bool,
) -> Tracked[EncodedFold]:
    """Apply the only encoder of the `Features` in `payload` to `split`."""
    features = _load_payload(payload)
    (encoder,) = features.encoders
    with configure_libraries(), track_file_reads() as input_files:
        encoded_fold = encode_fold(dataset.value, split, features, encoder, with_test=with_test)
    return Tracked(encoded_fold, input_files)


def run_fold_task(
    allocation: Allocation,
    payload: bytes,
    dataset: Tracked[Dataset],
    split: CVSplit,
    *encoded_folds: Tracked[EncodedFold],
    with_test: bool,
) -> Tracked[FoldResult]:
    """Fit the `Candidate` in `payload` on `split`."""
    candidate = _load_payload(payload)
    with configure_libraries(), track_file_reads() as input_files:
        result = fit_fold(
            dataset.value,
            split,
            candidate,
            [encoded_fold.value for encoded_fold in encoded_folds],
            with_test=with_test,
            threads=allocation.cores,
            device="cpu" if allocation.gpu_index is None else "cuda",
            time_limit_seconds=allocation.time_limit_seconds,
        )
    # The earliest checksum wins, so that an edit during training makes the record stale.
    for encoded_fold in encoded_folds:
        input_files |= encoded_fold.input_files
    return Tracked(result, input_files | dataset.input_files)


def run_function_task(
    _allocation: Allocation, function: Callable[..., Any], *arguments: Any
) -> Any:
    """Return `function(*arguments)`."""
    with configure_libraries():
        return function(*arguments)


@contextmanager
def configure_libraries() -> Iterator[None]:
    """Make results reproducible, and silence numerical warnings.

    One BLAS thread fixes the order of sums. NumPy's global generator is seeded for code that takes
    no `random_state`, such as the shuffled folds of scikit-learn's `TargetEncoder`.
    """
    random_state = np.random.get_state()
    np.random.seed(0)
    with warnings.catch_warnings(), threadpool_limits(1, "blas"), np.errstate(all="ignore"):
        for category in (UserWarning, RuntimeWarning):
            warnings.simplefilter("ignore", category)
        try:
            yield
        finally:
            np.random.set_state(random_state)


def _load_payload(payload: bytes) -> Any:
    modules, value = pickle.loads(payload)
    sys.modules.update(modules)
    return value
