"""Bound the disk space of the models that a search saves."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace

from oofkit.ensembles import DEFAULT_ENSEMBLER
from oofkit.formatting import format_size
from oofkit.store import PredictionStore

logger = logging.getLogger("oofkit")

MAX_MODEL_BYTES = 2 * 2**30
RETAINED_FRACTION = 0.75
"""Eviction frees more than the excess, so that it is rarely needed."""
MIN_RETAINED_RECORDS = 8
EVICTION_REASON = "a search freed its saved models, since it had little ensemble weight"


def evict_models(
    store: PredictionStore,
    model_bytes: Mapping[str, int],
    weights: Mapping[str, float],
    selected_name: str,
) -> list[str]:
    """Delete the saved models of the lightest members while they exceed `MAX_MODEL_BYTES`.

    An evicted record keeps its predictions and is excluded from later ensembles, so that the
    rebuilt default ensemble can predict new rows without a refit.

    Parameters
    ----------
    model_bytes : mapping of str to int
        The size of the saved models of each of the search's records, by name.
    weights : mapping of str to float
        The default ensemble's weights. A record that is absent from it is not evicted.
    selected_name : str
        The selection, which is never evicted. Neither is a member of another ensemble.

    Returns
    -------
    list of str
        The names of the evicted records.
    """
    total_bytes = sum(model_bytes.values())
    if total_bytes <= MAX_MODEL_BYTES:
        return []
    records = store.get_current_records()
    protected_names = {selected_name}
    for record in records.values():
        if record.name != DEFAULT_ENSEMBLER.name:
            protected_names.update(name for name, weight in record.weights.items() if weight)
    evicted_names = []
    for name in _list_lightest(weights, model_bytes.keys() & records.keys() - protected_names):
        if total_bytes <= RETAINED_FRACTION * MAX_MODEL_BYTES:
            break
        store.publish(replace(records[name], exclusion_reason=EVICTION_REASON))
        store.remove_artifacts(name, records[name].key)
        total_bytes -= model_bytes[name]
        evicted_names.append(name)
    if evicted_names:
        logger.info(
            "Saved models exceed %s, so those of the %d lightest members were deleted.",
            format_size(MAX_MODEL_BYTES),
            len(evicted_names),
        )
    return evicted_names


def _list_lightest(weights: Mapping[str, float], names: Collection[str]) -> list[str]:
    ranked_names = sorted(weights, key=lambda name: abs(weights[name]))
    return [name for name in ranked_names[:-MIN_RETAINED_RECORDS] if name in names]
