"""Feature ablation: the paired effect of removing each column or step from one candidate."""

import copy
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, override

import pandas as pd

from oofkit.errors import OofkitError, make_unknown_name_error
from oofkit.evaluation import Score, ScoreDifference
from oofkit.features import Features
from oofkit.features.steps import apply_function, get_function_name, is_transformer
from oofkit.formatting import Table, format_number
from oofkit.hashing import compute_digest
from oofkit.models import Candidate
from oofkit.store import PredictionStore
from oofkit.training.trainer import Trainer, TrainingResult, raise_if_all_failed

SCRATCH_STORE_NAME = "ablation"


@dataclass(frozen=True)
class AblationEffect:
    """The result of removing one column or step.

    Attributes
    ----------
    name : str
        The column or step.
    score : Score or None
        The cross-validated score without it. None after a `failure`.
    difference : ScoreDifference or None
        The paired gain from removing it. A negative gain means that the feature helps.
    failure : str
        Why the model cannot be trained without it.
    """

    name: str
    score: Score | None
    difference: ScoreDifference | None
    failure: str = ""


class Ablation(list[AblationEffect], Table):
    """Effects, the most useful feature first. `baseline` is the score with every feature."""

    def __init__(self, baseline: Score, effects: Sequence[AblationEffect]) -> None:
        super().__init__(
            sorted(effects, key=lambda e: e.difference.gain if e.difference else math.inf)
        )
        self.baseline = baseline

    @override
    def get_rows(self) -> list[list[str]]:
        return [
            ["removed", self.baseline.metric, "effect of removing it"],
            ["(nothing)", format_number(self.baseline.value), ""],
            *(
                [e.name, format_number(e.score.value), str(e.difference)]
                if e.score
                else [e.name, "", f"failed: {e.failure}"]
                for e in self
            ),
        ]

    __repr__ = Table.__repr__


def ablate_features(
    trainer: Trainer,
    candidate: Candidate,
    names: Sequence[str] | None = None,
    *,
    steps: bool = False,
) -> Ablation:
    """Train `candidate` once without each column or step. The leaderboard does not change.

    Parameters
    ----------
    trainer : Trainer
        Provides the competition, the recipe's features and the workers.
    candidate : Candidate
        The model and its features.
    names : sequence of str, optional
        The columns or steps to remove; all of them by default.
    steps : bool, default=False
        Remove feature steps and encoders. Otherwise remove the columns that the leading feature
        functions return, so a column's derived columns remain. If later steps fail without a
        function, it runs, and only the columns that it adds are kept, as constants.

    Returns
    -------
    Ablation
    """
    candidate.validate()
    features = candidate.feature_steps
    if not features.steps:
        features = Features(trainer.features, features)
    variants = _list_step_variants(features) if steps else _list_column_variants(trainer, features)
    for name in names or ():
        if name not in variants:
            raise make_unknown_name_error("step" if steps else "column", name, variants)
    if not variants:
        raise OofkitError(f"{candidate.name} has no feature step to remove. Ablate its columns.")
    names = list(dict.fromkeys(names or variants))
    baseline, *results = _train_variants(trainer, candidate, [features, *map(variants.get, names)])
    score = raise_if_all_failed([replace(baseline, candidate=candidate)])[0].cv_score
    effects = []
    for name, result in zip(names, results, strict=True):
        masked = steps and result.failure and _mask_step(features, list(variants).index(name))
        outcome = _train_variants(trainer, candidate, [masked])[0] if masked else result
        ablated = outcome.record.cv_score if outcome.record else None
        difference = ablated.compare(score) if ablated else None
        effects.append(AblationEffect(name, ablated, difference, outcome.failure))
    return Ablation(score, effects)


def _list_step_variants(features: Features) -> dict[str, Features]:
    steps = [*features.steps, *features.encoders, *features.explicit_options]
    names = [get_function_name(step) for step in steps]
    return {
        name if names.count(name) == 1 else f"{name}-{index + 1}": Features(
            steps[:index], steps[index + 1 :], original=features.original
        )
        for index, name in enumerate(names)
    }


def _mask_step(features: Features, index: int) -> Features | None:
    """Return the features in which step `index` adds no information, if it is a function."""
    steps = list(features.steps)
    if index >= len(steps) or is_transformer(steps[index]):
        return None
    steps[index] = partial(_mask_function, function=steps[index])
    return Features(steps, features.encoders, features.explicit_options, original=features.original)


def _mask_function(table: pd.DataFrame, function: Any) -> pd.DataFrame:
    """Return `table`, and as constants the columns that `function` adds for later steps."""
    output = pd.DataFrame(apply_function(function, table))
    added_names = output.columns.difference(table.columns, sort=False)
    return pd.concat([table, reduce(_make_constant, added_names, output[added_names])], axis=1)


def _list_column_variants(trainer: Trainer, features: Features) -> dict[str, Features]:
    table: Any = reduce(
        lambda table, function: apply_function(function, table),
        features.shared_steps,
        trainer.competition.table,
    )
    if not isinstance(table, pd.DataFrame):
        raise OofkitError("The feature functions return no named columns. Ablate their steps.")
    return {
        str(column): Features(
            features.shared_steps,
            partial(_make_constant, column=column),
            features.drop_shared_steps(),
            original=features.original,
        )
        for column in table.columns
        if column != trainer.competition.id_feature_name
    }


def _train_variants(
    trainer: Trainer, candidate: Candidate, variants: Sequence[Features | None]
) -> list[TrainingResult]:
    """Train in a separate store, which only an interrupted call leaves for the next to resume."""
    paths = copy.copy(trainer.store.paths)
    paths.predictions_directory = paths.get_state_file(SCRATCH_STORE_NAME)
    store = PredictionStore(paths, trainer.store.context)

    candidates = [
        replace(candidate, name=compute_digest(index), features=features)
        for index, features in enumerate(variants)
    ]
    scratch_trainer = copy.copy(trainer)
    scratch_trainer.store = store
    scratch_trainer.features = Features()
    with store.get_lock(SCRATCH_STORE_NAME):
        results = {result.candidate.name: result for result in scratch_trainer.run(candidates)}
        store.remove_records(store.list_names())
        store.remove_unpublished("")
    return [results[variant.name] for variant in candidates]


def _make_constant(table: pd.DataFrame, column: Hashable) -> pd.DataFrame:
    """Remove the information in `column`, and keep its name and type for later steps."""
    first_valid_row = table[column].notna().to_numpy().argmax()
    table = table.copy(deep=False)
    table[column] = table[column].array.take([first_valid_row] * len(table))
    return table
