"""Store a candidate with its record, and rebuild it without its time limit."""

import base64
import pickle
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from oofkit.errors import OofkitError, wrap_user_errors
from oofkit.features.serialization import try_serialize_pipeline
from oofkit.models import Candidate
from oofkit.store import PredictionRecord, RecordKind
from oofkit.training.tasks import FoldResult

MAX_DEFINITION_BYTES = 2**18
"""Every listing of the leaderboard reads the manifests, so a larger candidate is not stored."""
REPLAY_PRESERVING_OPTIONS = frozenset({"name", "seeds", "reference"})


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
    content = try_serialize_pipeline(candidate)
    if content is None or len(content := zlib.compress(content)) > MAX_DEFINITION_BYTES:
        return None
    return base64.b64encode(content).decode()


def _load_definition(record: PredictionRecord) -> Candidate:
    if record.kind is not RecordKind.MODEL:
        kind = "an ensemble" if record.kind is RecordKind.ENSEMBLE else "external"
        raise OofkitError(f"{record.name} is {kind}, so it cannot be trained. Name a model.")
    if not (definition := record.candidate.get("definition")):
        raise OofkitError(
            f"{record.name} has no stored definition: it predates format 2, or its estimator or "
            "features are too large or cannot be pickled. Train it from its source again."
        )
    with wrap_user_errors(f"Loading the stored definition of {record.name}"):
        if isinstance(definition, dict):
            return Candidate.from_json(definition)
        candidate: Candidate = pickle.loads(zlib.decompress(base64.b64decode(definition)))
    return candidate
