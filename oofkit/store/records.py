"""A prediction set, its cache key, and the record that describes it."""

import math
import ntpath
import pickle
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Self, override

import numpy as np

from oofkit.arrays import Array
from oofkit.errors import OofkitError
from oofkit.evaluation.score import Score
from oofkit.hashing import compute_digest
from oofkit.paths import WORKSPACE_FORMAT

if TYPE_CHECKING:
    from oofkit.evaluation import Evaluator

TEST_ONLY_METHOD = "test-only"
MAX_FLOAT64_ELEMENTS = 100_000  # Below this, single precision would save under half a megabyte.
# Beyond this ratio of magnitude to standard deviation, float32 would merge distinct values.
MAX_FLOAT32_MAGNITUDE_RATIO = 1e3
MAX_DERIVED_NAME_LENGTH = 90  # Leaves room in a name of 100 characters for one suffix.
NAME_PATTERN = re.compile(r"\w([\w .+=@-]{0,98}[\w+=@-])?")
_DTYPE_BY_CODE = {code: np.dtype(code) for code in ("f4", "f8", "b1")}
LIBRARY_LABEL_PREFIX = "version of "
SCHEME_LABEL = f"{LIBRARY_LABEL_PREFIX}oofkit"
IMPLEMENTATION_LABEL_PREFIX = "implementation of "
VERSION_LABEL_PREFIXES = (LIBRARY_LABEL_PREFIX, IMPLEMENTATION_LABEL_PREFIX)
"""The labels of the key components that an upgrade changes, and no edit of user code."""


@dataclass(frozen=True)
class Predictions:
    """Probabilities, or values in the target's units.

    Attributes
    ----------
    oof : ndarray of shape (train rows, outputs)
        Out-of-fold predictions. NaN where `covered` is False.
    test : ndarray of shape (test rows, outputs)
        Test predictions.
    covered : ndarray of shape (train rows,)
        The OOF mask. Under time folds, the earliest rows are never validated.
    repeat_oof : ndarray of shape (repeats, train rows, outputs), optional
        Each repeat's predictions, if there are several. Their mean, `oof`, approaches leave-one-out
        predictions, which oppose each row's own label, so it is neither scored nor stacked.
    """

    oof: Array
    test: Array
    covered: Array
    repeat_oof: Array | None = None

    @property
    def scored_oof(self) -> Array:
        """The argument of `Evaluator.score`."""
        return self.oof if self.repeat_oof is None else self.repeat_oof

    def get_repeat(self, repeat: int) -> Array:
        """Return one repeat's `(rows, outputs)` predictions. External ones have only `oof`."""
        return self.oof if self.repeat_oof is None else self.repeat_oof[repeat]

    @classmethod
    def from_training_scale(cls, evaluator: Evaluator, oof: Array, test: Array) -> Self:
        """Convert each repeat's `oof`, and `test`, from the training scale to the stored form."""
        convert = evaluator.metric.from_training_scale
        repeat_oof = convert(oof) if len(oof) > 1 else None
        predictions = cls(convert(oof.mean(axis=0)), convert(test), evaluator.oof_mask, repeat_oof)
        return predictions.to_storage_precision()

    def to_storage_precision(self) -> Self:
        """Return the arrays as float64, or as float32 if they are large and well scaled."""
        is_large = self.oof.size > MAX_FLOAT64_ELEMENTS
        max_magnitude = MAX_FLOAT32_MAGNITUDE_RATIO * self.test.std(dtype=np.float64)
        dtype = np.float32 if is_large and np.abs(self.test).max() < max_magnitude else np.float64
        oof, test = np.asarray(self.oof, dtype), np.asarray(self.test, dtype)
        repeat_oof = None if self.repeat_oof is None else np.asarray(self.repeat_oof, dtype)
        return type(self)(oof, test, self.covered, repeat_oof)

    def write(self, path: Path) -> None:
        """Write the arrays as an uncompressed joblib file."""
        import joblib

        arrays = {name: array for name, array in vars(self).items() if array is not None}
        joblib.dump({name: np.ascontiguousarray(array) for name, array in arrays.items()}, path)

    @classmethod
    def read(cls, path: Path, *, memory_map: bool) -> Self:
        """Read a file from `write` without running its pickle's code, or raise `ValueError`."""
        content = np.memmap(path, mode="r") if memory_map else np.fromfile(path, np.uint8)
        # From a buffered file, the unpickler would read ahead into the array data.
        with path.open("rb", buffering=0) as file:
            try:
                headers = select_fields(cls, _HeaderReader(file).load())
                return cls(**{name: header.view(content) for name, header in headers.items()})
            except OSError:
                raise
            except Exception as error:  # A malformed pickle can raise almost any exception.
                raise ValueError(f"{path} is not a file of numeric arrays") from error


class _TypeHeader:
    """Replaces `numpy.dtype`, whose pickled state could describe Python objects."""

    def __init__(self, code: str, *_: object) -> None:
        self.dtype = _DTYPE_BY_CODE[code]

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
        # A negative shape must not rewind the file.
        self.file.seek(self.offset + abs(math.prod(self.shape)) * self.dtype.itemsize)

    def view(self, content: Array) -> Array:
        """Return the array within the file's `content`. NumPy checks its bounds."""
        return np.ndarray(self.shape, self.dtype, content, self.offset)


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


@dataclass(frozen=True)
class CacheKey:
    """Everything that a stored result depends on, by label, so that a miss can name its cause.

    Attributes
    ----------
    context : mapping of str to str
        Digests of the rows, data, folds and metric.
    components : mapping of str to str
        Digests of the other inputs: parameters, user code, and the versions of the libraries and
        of the built-in classes.
    """

    context: Mapping[str, str]
    components: Mapping[str, str]

    @property
    def digest(self) -> str:
        """The name under which the result is stored."""
        return compute_digest(self.context, self.components)

    def list_changes(self, previous: CacheKey) -> list[str]:
        """Return the labels that differ from `previous`."""
        before, after = ({**key.context, **key.components} for key in (previous, self))
        labels = list_changed_components(before, after)
        if SCHEME_LABEL in labels and SCHEME_LABEL in before:
            return [SCHEME_LABEL]  # The digests of two schemes cannot be compared.
        return [
            label
            for label in labels
            # A library or a class that only one of the two uses has not changed its version.
            if not label.startswith(VERSION_LABEL_PREFIXES) or (label in before and label in after)
        ]


def list_changed_components(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    """Return the labels whose values differ between two mappings."""
    return [label for label in {**after, **before} if before.get(label) != after.get(label)]


class RecordKind(StrEnum):
    """The origin of a prediction set."""

    MODEL = "model"
    EXTERNAL = "external"
    ENSEMBLE = "ensemble"


@dataclass(frozen=True, kw_only=True, repr=False)
class PredictionRecord:
    """The metadata of one version of a prediction set.

    Attributes
    ----------
    name, key : str
        The name on the leaderboard, and the digest that identifies this version.
    kind : RecordKind
        Whether it is a model, an ensemble or external.
    cv_score : Score
        The cross-validated score.
    context, key_components : dict
        The two parts of `cache_key`.
    input_files : dict
        The checksum of each file that user code read, by path.
    members, weights : dict
        An ensemble's member keys and weights, by member name.
    base_records : dict
        The key of each record whose predictions a model was trained on, by name.
    method : str
        The name of the model or ensembler.
    exclusion_reason : str
        Why it is excluded from ensembles and from the selection, if it is.
    verified_folds : bool
        False if it is, or contains, an external prediction set.
    recipe_key : str
        The key of the recipe's features, if it was trained on them.
    seconds : float
        The fit time, summed over folds.
    checksum : str
        The digest of the array file.
    params : dict
        The `repr` of each requested parameter.
    effective_params : dict
        JSON parameters that repeat the fit without a time limit.
    candidate : dict
        A JSON description of the candidate, from which it can be trained again.
    feature_names : list of str
        The columns that the model was given.
    importance : dict
        The fraction of total importance of the top features.
    climb_path : list of dict
        The member weights after each hill-climbing step.
    optimism : float, optional
        The estimated bias of a tuned model's score.
    """

    name: str
    key: str
    kind: RecordKind
    cv_score: Score
    context: dict[str, str]
    key_components: dict[str, str] = field(default_factory=dict)
    input_files: dict[str, str] = field(default_factory=dict)
    members: dict[str, str] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    base_records: dict[str, str] = field(default_factory=dict)
    method: str = ""
    exclusion_reason: str = ""
    verified_folds: bool = True
    recipe_key: str = ""
    seconds: float = 0.0
    checksum: str = ""
    params: dict[str, str] = field(default_factory=dict)
    effective_params: dict[str, Any] = field(default_factory=dict)
    candidate: dict[str, Any] = field(default_factory=dict)
    feature_names: list[str] = field(default_factory=list)
    importance: dict[str, float] = field(default_factory=dict)
    climb_path: list[dict[str, float]] = field(default_factory=list)
    optimism: float | None = None

    @property
    def cache_key(self) -> CacheKey:
        """What the predictions depend on, except `input_files`, which only training reveals."""
        return CacheKey(self.context, self.key_components)

    @property
    def score(self) -> float:
        """The cross-validated score, in the metric's units and sign."""
        return self.cv_score.value

    @property
    def is_scored(self) -> bool:
        """False if `cv_score` is only that of its member, as in a test-only blend."""
        return self.method != TEST_ONLY_METHOD

    def to_json(self) -> dict[str, Any]:
        """Return the manifest, without its checksum."""
        return {"format": WORKSPACE_FORMAT} | vars(self) | {"cv_score": vars(self.cv_score)}

    @classmethod
    def from_json(cls, manifest: dict[str, Any]) -> Self:
        """Parse a manifest. Raise `TypeError`, `LookupError` or `ValueError` if it is malformed."""
        values = dict(manifest)
        values["kind"] = RecordKind(values["kind"])
        values["cv_score"] = Score(**select_fields(Score, values["cv_score"]))
        return cls(**select_fields(cls, values))

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name}: {self.cv_score}>"


def select_fields(data_class: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Return the `values` that `data_class` has fields for. A later release may store more."""
    return {item.name: values[item.name] for item in fields(data_class) if item.name in values}


def validate_record_name(name: str) -> str:
    """Return `name`, or raise `OofkitError` if it cannot be the name of a directory."""
    if not NAME_PATTERN.fullmatch(name):
        raise OofkitError(
            "name must be up to 100 letters, digits, spaces and . + = @ - _, because it also "
            f"names a directory; got {name!r}."
        )
    if sys.platform == "win32" and ntpath.isreserved(name):
        raise OofkitError(f"name must not be a Windows device name; got {name!r}.")
    return name


def derive_record_name(text: str) -> str:
    """Return a valid record name that resembles `text`, such as a file or column name."""
    name = re.sub(r"[^\w.+=@-]+", "-", text)[:MAX_DERIVED_NAME_LENGTH].strip(".+=@-")
    return name or RecordKind.EXTERNAL.value
