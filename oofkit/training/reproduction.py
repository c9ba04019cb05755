"""What repeats a record: its candidate without the time limit, and the versions that fitted it."""

import base64
import importlib.metadata
import json
import pickle
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

from oofkit.errors import OofkitError, wrap_user_errors
from oofkit.evaluation import CVPlan
from oofkit.features.serialization import PYTHON_VERSION, try_serialize_pipeline
from oofkit.hashing import digest_source
from oofkit.models import Candidate
from oofkit.store import PredictionRecord, PredictionStore, RecordKind, get_library_version
from oofkit.training.tasks import FoldResult

MAX_DEFINITION_BYTES = 2**18
"""Every listing of the leaderboard reads the manifests, so a larger candidate is not stored."""
REPLAY_PRESERVING_OPTIONS = frozenset({"name", "seeds", "reference"})
METADATA_LABEL = "metadata"
MODULES_LABEL = "modules"
PICKLED_LIBRARIES = ("cloudpickle", "numpy", "pandas", "pyarrow", "scikit-learn", "scipy")
"""The distributions whose objects any saved model may hold."""
PICKLED_PACKAGES = (
    "competition",
    "ensembles",
    "evaluation",
    "features",
    "forecasting",
    "metrics",
    "models",
    "submissions",
    "tasks",
    "training",
)
"""The packages of oofkit whose objects a saved model or an exported solution may hold."""


@dataclass(frozen=True)
class ModelMetadata:
    """What a saved model needs, in a form that is read before any of its pickles.

    Attributes
    ----------
    versions : dict of str to str
        The result of `get_versions` when the model last gave its stored predictions.
    has_functions : bool
        Whether a feature function, which may aggregate across rows, needs the stored rows.
    uses_gpu : bool
        Whether it was fitted on a GPU, and so also predicts on one if there is one.
    """

    versions: dict[str, str]
    has_functions: bool = True
    uses_gpu: bool = False

    @classmethod
    def load(cls, store: PredictionStore, record: PredictionRecord) -> Self:
        """Return the metadata of `record`. If there is none, it has no versions."""
        content = store.load_artifact(record.name, record.key, METADATA_LABEL)
        return cls(**json.loads(content)) if content else cls({})

    def save(self, store: PredictionStore, name: str, key: str) -> None:
        """Store the metadata with a version of a record."""
        store.save_artifact(name, key, METADATA_LABEL, json.dumps(vars(self)).encode())


def list_libraries(*key_components: Iterable[str]) -> set[str]:
    """Return the modules and distributions whose versions are among the labels of cache keys."""
    prefix = "version of "
    labels = chain(*key_components)
    return {label.removeprefix(prefix) for label in labels if label.startswith(prefix)}


def get_versions(libraries: Iterable[str] = ()) -> dict[str, str]:
    """Return the versions of Python, oofkit, `PICKLED_LIBRARIES` and the installed `libraries`."""
    versions = {}
    for name in sorted({*PICKLED_LIBRARIES, *libraries} - {"Python", "oofkit"}):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = get_library_version(name)
    return {"Python": PYTHON_VERSION, "oofkit": digest_source(*PICKLED_PACKAGES)} | versions


def describe_version_changes(versions: Mapping[str, str]) -> list[str]:
    """Return an item such as "numpy 2.6.0 (now 2.7.0)" for each of `versions` that differs now."""
    installed_versions = get_versions(versions)
    return [
        f"{name} {version} (now {installed_versions.get(name, 'not installed')})"
        for name, version in versions.items()
        if installed_versions.get(name) != version
    ]


def describe_candidate(
    candidate: Candidate, fold_results: Mapping[str, FoldResult], test_weights: Mapping[str, float]
) -> dict[str, Any]:
    """Return the JSON value of `PredictionRecord.candidate`.

    Returns
    -------
    dict
        `definition` is the JSON form of `candidate`, or else its compressed pickle, or None.
        `fit_params` has the effective parameters of every fit, if there was a time limit.
        `test_splits` lists the labels of the splits whose models predict test, and `test_weights`
        their weights. The other items are for display.
    """
    results = fold_results.items()
    return {
        "definition": candidate.to_json() or _pickle_definition(candidate),
        "fit_params": {label: r.effective_params for label, r in results if candidate.seconds},
        "test_splits": list(test_weights),
        "test_weights": list(test_weights.values()),
        "time_limit_seconds": candidate.seconds and float(candidate.seconds),
        "is_truncated": any(result.is_truncated for _, result in results),
    }


def list_test_labels(record: PredictionRecord, cv_plan: CVPlan) -> list[str]:
    """Return the labels of the splits whose models give the test predictions of `record`."""
    return record.candidate.get("test_splits") or [split.label for split in cv_plan]


def select_effective_params(fold_results: Mapping[str, FoldResult]) -> dict[str, Any]:
    """Return the effective parameters of one fit, since a mix of several may be inconsistent."""
    results = sorted(fold_results.values(), key=lambda result: result.seconds)
    fits = list(results[len(results) // 2].effective_params.values())
    return fits[-1] if fits else {}


def rebuild_candidate(
    record: PredictionRecord, context: Mapping[str, str], options: Mapping[str, Any]
) -> Candidate:
    """Return the candidate that trains `record` again without reading the clock.

    Parameters
    ----------
    record : PredictionRecord
        A model's record, of any context.
    context : mapping
        The store's context. If it is the record's, each fit of a time-limited record repeats its
        own effective parameters. Otherwise every fit takes `record.effective_params`.
    options : mapping
        Fields of `Candidate` to replace. `params` is merged over the record's.
    """
    candidate = _load_definition(record)
    resolve_aliases = candidate.model_class.resolve_aliases
    if candidate.seconds:
        params = resolve_aliases(candidate.params) | record.effective_params
        fit_params = record.candidate["fit_params"]
        candidate = replace(candidate, seconds=None, params=params, fit_params=fit_params)
    if record.context != context or not REPLAY_PRESERVING_OPTIONS.issuperset(options):
        candidate = replace(candidate, fit_params={})
    if "params" in options:
        params = resolve_aliases(candidate.params) | resolve_aliases(options["params"])
        options = {**options, "params": params}
    return replace(candidate, **options)


def _pickle_definition(candidate: Candidate) -> str | None:
    content = try_serialize_pipeline(candidate, with_source=True)
    if content is None or len(content := zlib.compress(content)) > MAX_DEFINITION_BYTES:
        return None
    return base64.b64encode(content).decode()


def _load_definition(record: PredictionRecord) -> Candidate:
    if record.kind is not RecordKind.MODEL:
        kind = "an ensemble" if record.kind is RecordKind.ENSEMBLE else "external"
        raise OofkitError(f"{record.name} is {kind}, so it cannot be trained. Name a model.")
    if not (definition := record.candidate.get("definition")):
        raise OofkitError(
            f"{record.name} has no stored definition: oofkit 0.1.0 trained it, or its estimator or "
            "features are too large or cannot be pickled. Train it from its source again."
        )
    with wrap_user_errors(f"Loading the stored definition of {record.name}"):
        if isinstance(definition, dict):
            return Candidate.from_json(definition)
        candidate: Candidate = pickle.loads(zlib.decompress(base64.b64decode(definition)))
    return candidate
