"""The named feature sets of a search, and the variants of a candidate that it derives."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain, combinations
from typing import Any

import numpy as np

from oofkit.features import (
    AdditiveScores,
    AllPairs,
    Arithmetic,
    CategoryPairs,
    Crosses,
    Features,
    IdCategories,
    Imputation,
    TargetEncoding,
    TextEmbeddings,
    TextNgrams,
    TextScores,
    ValueEncoding,
)
from oofkit.models import MODELS, Candidate

FEATURE_SETS = {
    "plain": Features(),
    "encoded": Features(TargetEncoding()),
    "values": Features(TargetEncoding(), ValueEncoding()),
    "additive": Features(TargetEncoding(), ValueEncoding(), AdditiveScores()),
    "derived": Features(Arithmetic()),
    "crossed": Features(TargetEncoding(), Crosses()),
    "rich": Features(TargetEncoding(), Crosses(), Arithmetic()),
    "scored": Features(TargetEncoding(), Crosses(), AdditiveScores()),
    "full": Features(TargetEncoding(), Crosses(), Arithmetic(), AdditiveScores(), Imputation()),
    "paired": Features(TargetEncoding(), AllPairs(), AdditiveScores()),
    "numbers": Features(TargetEncoding(numbers=True), Crosses()),
    "digits": Features(TargetEncoding(), Crosses(24, digits=True)),
    "original": Features(TargetEncoding(), Crosses(), AdditiveScores(), original="columns"),
    "ids": Features(IdCategories()),
    "pairs": Features(TargetEncoding(), CategoryPairs()),
    "ngrams": Features(TextNgrams()),
    "text": Features(TextScores()),
    "embedded": Features(TextEmbeddings()),
}
EXPLORATION_WEIGHT = 0.1
"""Total weight that is spread evenly over the parents of a mutation."""
MUTATION_PROBABILITY = 0.5  # A child keeps half of what gave its parent weight.


def create_candidate(
    name: str,
    model: str,
    feature_set: str,
    relative_cost: float,
    params: Mapping[str, Any] = {},
    options: Mapping[str, Any] = {},
) -> Candidate:
    """Return a portfolio's entry. `feature_set` joins keys of `FEATURE_SETS` by hyphens."""
    features = _combine_features(feature_set.split("-"))
    return Candidate(
        model, name, features=features, params=dict(params), relative_cost=relative_cost, **options
    )


@cache
def get_feature_set(features: Features) -> str:
    """Return the fewest keys of `FEATURE_SETS` that give `features`, joined by hyphens."""
    key_lists = chain.from_iterable(
        combinations(FEATURE_SETS, n + 1) for n in range(len(FEATURE_SETS))
    )
    return next("-".join(keys) for keys in key_lists if _combine_features(keys) == features)


def _combine_features(keys: Sequence[str]) -> Features:
    return Features([FEATURE_SETS[key] for key in keys])


def replace_features(candidate: Candidate, features: Features) -> Candidate:
    """Return a copy with `features`, whose keys also replace or extend the end of its name."""
    if features == candidate.features:
        return candidate
    stem = candidate.name.removesuffix(f"-{get_feature_set(candidate.features)}")
    return replace(candidate, name=f"{stem}-{get_feature_set(features)}", features=features)


def drop_costly_encoders(candidate: Candidate) -> Candidate:
    """Return a copy without the costliest of its encoders.

    Text features are kept.
    """
    keys = get_feature_set(candidate.features).split("-")
    kept_keys = [key for key in keys if key == "text" or not FEATURE_SETS[key].encoders]
    encoders = candidate.features.encoders
    if TargetEncoding() in encoders and {*keys}.isdisjoint(("encoded", "values")):
        is_scored = AdditiveScores() in encoders and "additive" not in keys
        kept_keys.insert(0, "additive" if is_scored else "values")
    return replace_features(candidate, _combine_features(kept_keys))


def subsample(candidate: Candidate, max_rows: int | None, max_columns: int | None) -> Candidate:
    """Return a copy that is fitted on at most that many rows and columns."""
    limits = {"rows": max_rows, "cols": max_columns}
    name = candidate.name + "".join(f"-{unit}{count}" for unit, count in limits.items() if count)
    return replace(candidate, name=name, max_rows=max_rows, max_columns=max_columns)


def mutate_candidate(
    parents: Sequence[Candidate], weights: Mapping[str, float], seed: int
) -> Candidate:
    """Redraw some parameters of one of `parents`, chosen in proportion to its ensemble weight."""
    rng = np.random.default_rng(seed)
    odds = np.array([max(weights.get(parent.name, 0), 0) for parent in parents], float)
    odds += EXPLORATION_WEIGHT / len(parents)
    parent = parents[rng.choice(len(parents), p=odds / odds.sum())]
    search_space = MODELS[parent.model].get_search_space()
    draws = dict(zip(search_space, rng.random(len(search_space)), strict=True))
    # One parameter is always redrawn, since a model may ignore its seed.
    sampled_params = {
        name: _sample_value(search_space[name], rng)
        for name, draw in draws.items()
        if draw <= max(MUTATION_PROBABILITY, min(draws.values()))
    }
    name = f"{parent.name.partition('+')[0]}+{seed}"
    return replace(parent, name=name, params={**parent.params, **sampled_params}, seed=seed)


def _sample_value(distribution: Any, rng: np.random.Generator) -> Any:
    """Sample an Optuna distribution, to three significant digits."""
    if hasattr(distribution, "choices"):
        return distribution.choices[rng.integers(len(distribution.choices))]
    limits = (distribution.low, distribution.high)
    value = np.exp(rng.uniform(*np.log(limits))) if distribution.log else rng.uniform(*limits)
    return round(value) if isinstance(distribution.low, int) else float(f"{value:.3g}")
