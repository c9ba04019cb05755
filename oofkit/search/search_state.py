"""The progress of a search, saved so that a later command can resume it."""

from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from oofkit.file_io import write_bytes
from oofkit.hashing import compute_digest
from oofkit.models import MODELS
from oofkit.search.candidate_spec import CandidateSpec
from oofkit.store import PredictionStore, get_class_versions


@dataclass
class SearchState:
    """The candidates and the time of all searches with one context and recipe.

    Attributes
    ----------
    spent_seconds : float
        Total duration of the searches.
    completed_budget_seconds : float
        The largest budget whose search ran to its end.
    started_specs : dict
        Every candidate that was started, by name.
    fold_seconds : dict
        The fit time of a fold, for each candidate that has completed one.
    errors : dict
        The distance of each completed candidate's score from a perfect score.
    truncated_names : list of str
        The completed candidates that their time limit stopped before they converged.
    failed_names, eliminated_names : list of str
        The candidates that raised an error, and those that lost a race on one fold.
    """

    spent_seconds: float = 0.0
    completed_budget_seconds: float = 0.0
    started_specs: dict[str, CandidateSpec] = field(default_factory=dict)
    fold_seconds: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    truncated_names: list[str] = field(default_factory=list)
    failed_names: list[str] = field(default_factory=list)
    eliminated_names: list[str] = field(default_factory=list)

    @property
    def completed_specs(self) -> list[CandidateSpec]:
        """The candidates that produced a record."""
        return [self.started_specs[name] for name in self.errors]

    @property
    def unfinished_specs(self) -> list[CandidateSpec]:
        """The candidates that were started and have not ended."""
        ended_names = {*self.errors, *self.failed_names, *self.eliminated_names}
        return [spec for name, spec in self.started_specs.items() if name not in ended_names]

    @classmethod
    def read(cls, store: PredictionStore) -> SearchState:
        """Return the saved state, or an empty one if the store has none of its records."""
        try:
            state = _STATE_ADAPTER.validate_json(_get_state_path(store).read_bytes())
        except FileNotFoundError, ValidationError:
            return cls()
        return cls() if state.errors.keys().isdisjoint(store.list_names()) else state

    def write(self, store: PredictionStore) -> None:
        """Save the state atomically."""
        write_bytes(_get_state_path(store), _STATE_ADAPTER.dump_json(self))


_STATE_ADAPTER = TypeAdapter(SearchState)


def _get_state_path(store: PredictionStore) -> Path:
    # A changed model needs new fits, which the time of earlier searches must not count against.
    versions = {compute_digest(get_class_versions(model)) for model in MODELS.values()}
    key = compute_digest(store.context, store.recipe_key, sorted(versions))
    return store.paths.get_state_file(f"search-{key}.json")
