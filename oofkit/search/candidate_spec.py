"""A search candidate in JSON values, and the variants of it that a search derives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from oofkit.features import (
    Arithmetic,
    CategoryPairs,
    Crosses,
    Features,
    IdCategories,
    TargetEncoding,
    TextEmbeddings,
    TextNgrams,
    TextScores,
)
from oofkit.models import MODELS, Candidate

FEATURE_SETS = {
    "plain": Features(),
    "encoded": Features(TargetEncoding()),
    "derived": Features(Arithmetic()),
    "crossed": Features(TargetEncoding(), Crosses()),
    "rich": Features(TargetEncoding(), Crosses(), Arithmetic()),
    "numbers": Features(TargetEncoding(numbers=True), Crosses()),
    "digits": Features(TargetEncoding(), Crosses(24, digits=True)),
    "original": Features(TargetEncoding(), Crosses(), original="columns"),
    "ids": Features(IdCategories()),
    "pairs": Features(TargetEncoding(), CategoryPairs()),
    "ngrams": Features(TextNgrams()),
    "text": Features(TextScores()),
    "embedded": Features(TextEmbeddings()),
}
EXPLORATION_WEIGHT = 0.1
"""Total weight that is spread evenly over the parents of a mutation."""
MUTATION_PROBABILITY = 0.5  # A child keeps half of what gave its parent weight.


@dataclass(frozen=True)
class CandidateSpec:
    """A candidate in JSON values, so that a search can be saved and resumed.

    Attributes
    ----------
    feature_set : str
        Keys of `FEATURE_SETS`, joined by hyphens.
    relative_cost : float
        Approximate seconds for one fold of 5,000 rows and 20 columns.
    options : mapping
        Other fields of `Candidate`.
    """

    name: str
    model: str
    feature_set: str
    relative_cost: float
    params: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def features(self) -> Features:
        """The steps that `feature_set` names."""
        return Features([FEATURE_SETS[key] for key in self.feature_set.split("-")])

    @property
    def is_subsampled(self) -> bool:
        """Whether the folds are fitted on part of the rows or columns."""
        return "max_rows" in self.options or "max_columns" in self.options

    def create_candidate(self) -> Candidate:
        """Return the candidate that this describes."""
        return Candidate(
            self.model, self.name, features=self.features, params=self.params, **self.options
        )

    def replace_options(self, **options: Any) -> Self:
        """Return a copy with `options` added or replaced."""
        return replace(self, options={**self.options, **options})

    def replace_features(self, feature_set: str) -> Self:
        """Return a copy with `feature_set`, which also replaces or extends the end of its name."""
        if feature_set == self.feature_set:
            return self
        stem = self.name.removesuffix(f"-{self.feature_set}")
        return replace(self, name=f"{stem}-{feature_set}", feature_set=feature_set)

    def drop_costly_encoders(self) -> Self:
        """Return a copy without the encoders that select columns, or else without any.

        Text features are kept.
        """
        keys = self.feature_set.split("-")
        kept_keys = [key for key in keys if key == "text" or not FEATURE_SETS[key].encoders]
        if TargetEncoding() in self.features.encoders and "encoded" not in keys:
            kept_keys.insert(0, "encoded")
        return self.replace_features("-".join(kept_keys) or "plain")

    def subsample(self, max_rows: int | None, max_columns: int | None) -> Self:
        """Return a copy that is fitted on at most that many rows and columns."""
        spec = self
        if max_rows:
            spec = replace(
                spec.replace_options(max_rows=max_rows), name=f"{spec.name}-rows{max_rows}"
            )
        if max_columns:
            spec = spec.replace_options(max_columns=max_columns)
            spec = replace(spec, name=f"{spec.name}-cols{max_columns}")
        return spec


def mutate_spec(
    parents: Sequence[CandidateSpec], weights: Mapping[str, float], seed: int
) -> CandidateSpec:
    """Redraw some parameters of one of `parents`, chosen in proportion to its ensemble weight."""
    rng = np.random.default_rng(seed)
    odds = np.array([max(weights.get(spec.name, 0), 0) for spec in parents], float)
    odds += EXPLORATION_WEIGHT / len(parents)
    parent = parents[rng.choice(len(parents), p=odds / odds.sum())]
    sampled_params = {
        name: _sample_value(distribution, rng)
        for name, distribution in MODELS[parent.model].get_search_space().items()
        if rng.random() < MUTATION_PROBABILITY
    }
    name = f"{parent.name.partition('+')[0]}+{seed}"
    child = replace(parent, name=name, params={**parent.params, **sampled_params})
    return child.replace_options(seed=seed)


def _sample_value(distribution: Any, rng: np.random.Generator) -> Any:
    """Sample an Optuna distribution, to three significant digits."""
    if hasattr(distribution, "choices"):
        return distribution.choices[rng.integers(len(distribution.choices))]
    limits = (distribution.low, distribution.high)
    value = np.exp(rng.uniform(*np.log(limits))) if distribution.log else rng.uniform(*limits)
    return round(value) if isinstance(distribution.low, int) else float(f"{value:.3g}")
