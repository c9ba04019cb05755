"""What the boosters share: parameter handling, and choosing rounds on inner validation rows."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, ClassVar, override

import numpy as np
import pandas as pd

from oofkit.arrays import Array
from oofkit.errors import OofkitError, format_list, make_unknown_name_error
from oofkit.features import FeatureMatrix
from oofkit.models.base import SEED_MODULUS, FitOptions, Model, ResourceProfile
from oofkit.models.sklearn_adapter import apply_class_weight
from oofkit.tasks import Logistic, Softmax, TrainingTarget

LARGE_TABLE_ROWS = 40_000  # A tenth of these rows stops a fit accurately, and is barely missed.
MIN_HOLDOUT_TABLE_ROWS = 5000  # A tenth of fewer rows is too noisy, even to save time.
SMALL_TABLE_ROWS = 1500  # On fewer rows, one pilot's round count is mostly noise.
MAX_ROUNDS = 6000  # Early stopping ends a fit long before.
MAX_LEARNING_RATE = 0.35  # Beyond this, a step overshoots by more than the rounds that it saves.
MAX_PILOT_LEARNING_RATE = 0.25  # At a higher rate, a pilot overfits before it has converged.
PILOT_RATE_MULTIPLIER = 4  # So a pilot takes about a quarter of the final fit's time.
PILOT_HOLDOUT_FOLDS = 2  # The final fit uses these rows, so a pilot can spare a fifth.
SMALL_TABLE_PILOT_COUNT = 3  # Their validation rows then cover most of the table.
PILOT_COST_RATIO = 1.6  # A pilot and a fit on all rows, relative to one early-stopped fit.
MIN_REFINEMENT = 2  # A second fit pays if it can have this multiple of the first one's rounds.
TIMED_ROUNDS = 3  # The first includes the setup, and the others are timed.
UNINTERRUPTED_TIMED_ROUNDS = 100  # On a GPU, fewer rounds take less time than the setup varies.
FULL_DATA_MULTIPLIER = 1.2
"""A fit on all rows takes this multiple of a pilot fit's rounds, and of its time per round."""
TYPICAL_TOTAL_STEP = 25
"""The product of rounds and learning rate at which a fit on a large table converges."""
RATE_SCALE = 1.6
"""With too few rounds to converge, the best learning rate is this over their square root."""
MIN_REFIT_TOTAL_STEP = 3
"""Rounds times learning rate that no deadline interrupts in a fit on all rows. No validation would
reveal a refit that is nearly constant. This step fits 95% of the signal under squared error."""
MIN_ROUNDS = 10  # No deadline interrupts these. At the highest rate, fewer are not yet a model.
MIN_COMPLETED_FRACTION = 0.7  # A final fit that ends sooner is worse than its pilot.

# Parameters copied from notebooks use any of these names, and must override the defaults.
ALIASES = {
    "eta": "learning_rate",
    **dict.fromkeys(("n_estimators", "iterations", "num_boost_round", "num_trees"), "rounds"),
    **dict.fromkeys(("random_state", "random_seed"), "seed"),
    **dict.fromkeys(("n_jobs", "nthread", "num_threads", "thread_count"), "threads"),
    **dict.fromkeys(("verbose", "silent", "logging_level"), "verbosity"),
    **dict.fromkeys(("cat_features", "categorical_feature"), "categorical_features"),
}
RESERVED_PARAMS = {
    *ALIASES.values(),
    *("objective", "categories", "early_stopping_rounds", "holdout_folds", "class_weight"),
    # Switches of the libraries' scikit-learn classes for what oofkit always does.
    *("enable_categorical", "importance_type", "use_best_model", "use_label_encoder"),
}
"""Parameters that oofkit interprets. All the others go to the library."""


class Booster(Model):
    """Gradient-boosted trees. Without `rounds`, early stopping on an inner split chooses them.

    A small table, a refit and time order cannot spare validation rows, so a pilot fit at a higher
    learning rate finds the rounds, and the model is then fitted on all rows. Under a deadline, a
    few timed rounds decide the learning rate, and whether there is time for a pilot.

    Attributes
    ----------
    objectives
        The library's loss for each objective, or a function that returns its parameters.
    logit_objectives
        Its other losses whose margins are logits.
    """

    resources = ResourceProfile(memory_multiplier=3, is_multithreaded=True, min_time_fraction=0.2)
    logit_objectives: ClassVar[tuple[str, ...]]
    _booster: Any
    _round_end_time = -math.inf
    _round_seconds = math.inf
    _required_rounds = 0.0

    def __init__(self, params: Mapping[str, Any], options: FitOptions) -> None:
        super().__init__(params, options)
        seed = (options.seed + (self.params.get("seed") or 0)) % SEED_MODULUS
        self.options = replace(options, seed=seed)

    @classmethod
    @override
    def get_aliases(cls) -> Mapping[str, str]:
        return ALIASES

    @classmethod
    @override
    def validate_params(cls, params: Mapping[str, Any]) -> None:
        for canonical_name, value in cls.resolve_aliases(params).items():
            names = [name for name in params if canonical_name in cls.resolve_aliases({name: None})]
            if len(names) > 1:
                raise OofkitError(
                    f"{format_list(names)} are one parameter of {cls.name}. Give only one."
                )
            is_count = canonical_name == "rounds"
            if (
                is_count
                and value is not None
                and not (isinstance(value, Integral) and int(value) > 0)
            ):
                raise OofkitError(f"{names[0]} must be a positive integer; got {value!r}.")
        if cls.resources.min_gpu_rows < math.inf:
            for name in {"device", "task_type"} & {*params}:
                raise OofkitError(f"Remove the parameter {name}, and use --device cuda for a GPU.")

    def build_dataset(self, X: FeatureMatrix, target: TrainingTarget, reference: Any = None) -> Any:
        """Return the library's binned dataset, with the bins of `reference` if it is given."""
        raise NotImplementedError

    def run_boosting(self, train: Any, validation: Any, learning_rate: float, rounds: int) -> int:
        """Set `_booster`, stopping early on `validation` or at the deadline. Return its rounds."""
        raise NotImplementedError

    def predict_values(self, X: FeatureMatrix, *, is_raw: bool) -> Array:
        """Return the sum of the trees, through the objective's link function unless `is_raw`."""
        raise NotImplementedError

    @property
    def library_params(self) -> dict[str, Any]:
        """The parameters that go to the library unchanged."""
        return {name: value for name, value in self.params.items() if name not in RESERVED_PARAMS}

    @property
    def is_interruptible(self) -> bool:
        """Whether `run_boosting` stops at the deadline."""
        return True

    def end_round(self) -> bool:
        """Record the end of a boosting round. Return whether the deadline ends the fit."""
        now = time.monotonic()
        self._round_seconds, self._round_end_time = now - self._round_end_time, now
        self._required_rounds -= 1
        return now > self.options.deadline and self._required_rounds <= 0

    def get_early_stopping_rounds(self, learning_rate: float) -> int:
        """Return the number of rounds without improvement after which boosting stops."""
        return int(self.params.get("early_stopping_rounds") or np.clip(3 / learning_rate, 12, 100))

    @override
    def fit(self, X: FeatureMatrix, target: TrainingTarget) -> None:
        self._has_base_margin = target.base_margin is not None
        self._min_total_step = MIN_REFIT_TOTAL_STEP if target.uses_all_rows else 0
        self._objective = self._resolve_objective(target)
        self._select_categorical_columns(X)
        X = self._encode_categories(X)
        target = apply_class_weight(self.params.get("class_weight"), target)
        learning_rate = self.params["learning_rate"]
        rounds = self.params.get("rounds")
        if rounds and not self.params.get("early_stopping_rounds"):
            holdout_folds = self.params.get("holdout_folds", 0)
            if holdout_folds:
                is_train = ~target.get_validation_mask(holdout_folds)
                X = X.take(is_train)
                target = target.take(is_train)
            self._train(self.build_dataset(X, target), None, learning_rate, rounds, holdout_folds)
        elif target.uses_all_rows or target.structure_row_count < (
            LARGE_TABLE_ROWS if math.isinf(self.options.deadline) else MIN_HOLDOUT_TABLE_ROWS
        ):
            self._fit_after_pilot(X, target, learning_rate, rounds)
        else:
            self._fit_with_holdout(X, target, learning_rate, rounds)

    @override
    def predict(self, X: FeatureMatrix, base_margin: Array | float | None = None) -> Array:
        X = self._encode_categories(X)
        offset = 0.0 if base_margin is None else base_margin
        if self.objective.predicts_margin:
            return self.objective.from_margin(self.predict_values(X, is_raw=True) + offset)
        values = self.predict_values(X, is_raw=False)
        if self._has_base_margin and not np.allclose(values, self.predict_values(X, is_raw=True)):
            raise OofkitError(
                f"start_from needs an objective without a link function; got {self._objective}."
            )
        return values + offset

    def _resolve_objective(self, target: TrainingTarget) -> Any:
        default = self.select_objective(target)
        if callable(default) and not self.params.get("objective"):
            self.params |= default(target.objective)
        objective = self.params.get("objective") or default
        logit_names = (self.objectives[Logistic], self.objectives[Softmax], *self.logit_objectives)
        needs_logits = default in logit_names and isinstance(objective, str)
        # CatBoost appends an objective's settings after a colon.
        if needs_logits and not any(f"{objective}:".startswith(f"{n}:") for n in logit_names):
            raise OofkitError(
                f"The objective {objective} gives no logits for classes. Use {default}, or train "
                "the library's own estimator as your model."
            )
        return objective

    def _select_categorical_columns(self, X: FeatureMatrix) -> None:
        requested = self.params.get("categorical_features")
        is_default = requested is None or (isinstance(requested, str) and requested == "auto")
        columns = np.ravel(np.array([] if is_default else requested, object))
        indices = {_find_column_index(column, X) for column in columns}
        self._numeric_levels = {
            index: np.unique(X.values[:, index]) for index in indices if not X.level_counts[index]
        }
        max_levels = math.inf if self.params["categories"] is None else self.params["categories"]
        indices |= {index for index in X.categorical_indices if X.level_counts[index] <= max_levels}
        self._categorical_indices = sorted(indices)

    def _encode_categories(self, X: FeatureMatrix) -> FeatureMatrix:
        """Replace the numeric columns of `categorical_features` by category codes."""
        if not self._numeric_levels:
            return X
        values = X.values.copy(order="F")
        for index, levels in self._numeric_levels.items():
            values[:, index] = pd.Index(levels).get_indexer(values[:, index]) + 1
        return replace(X, values=values)

    def _split_dataset(
        self, X: FeatureMatrix, target: TrainingTarget, is_validation: Array
    ) -> tuple[Any, Any]:
        train = self.build_dataset(X.take(~is_validation), target.take(~is_validation))
        return train, self.build_dataset(X.take(is_validation), target.take(is_validation), train)

    def _train(
        self, train: Any, validation: Any, learning_rate: float, rounds: int, holdout_folds: int
    ) -> int:
        """Run boosting, and record what ran. Return the booster's rounds."""
        self._required_rounds = max(self._min_total_step / learning_rate, MIN_ROUNDS)
        round_count = self.run_boosting(train, validation, learning_rate, rounds)
        self.is_truncated = self.options.remaining_seconds < 0 and round_count < rounds
        self._effective_params = {
            # LightGBM does not count a round that found no split.
            "rounds": round_count if validation is not None or self.is_truncated else rounds,
            "learning_rate": learning_rate,
            "early_stopping_rounds": None,
            "holdout_folds": holdout_folds,
        }
        return round_count

    def _measure_round_seconds(self, datasets: tuple[Any, Any], learning_rate: float) -> float:
        """Return the duration of one round, from a few rounds that are then discarded."""
        if self.is_interruptible:
            self.run_boosting(*datasets, learning_rate, TIMED_ROUNDS)
            return self._round_seconds
        self.run_boosting(*datasets, learning_rate, 1)  # The first call also bins the data.
        start_time = time.monotonic()
        self.run_boosting(*datasets, learning_rate, UNINTERRUPTED_TIMED_ROUNDS)
        return (time.monotonic() - start_time) / UNINTERRUPTED_TIMED_ROUNDS

    def _fit_with_holdout(
        self, X: FeatureMatrix, target: TrainingTarget, rate: float, max_rounds: int | None
    ) -> None:
        """Stop early on a tenth of the rows, at a learning rate that converges by the deadline."""
        start_time = time.monotonic()
        datasets = self._split_dataset(X, target, target.get_validation_mask(1))
        rounds = max_rounds or MAX_ROUNDS
        if math.isinf(self.options.deadline):
            self._train(*datasets, rate, rounds, 1)
            return
        round_seconds = self._measure_round_seconds(datasets, rate)
        setup_seconds = time.monotonic() - start_time
        affordable_rounds = max(self.options.remaining_seconds / round_seconds, 1)
        required_rate = min(
            TYPICAL_TOTAL_STEP / affordable_rounds, RATE_SCALE / affordable_rounds**0.5
        )
        if not self.is_interruptible:
            rounds = min(rounds, max(int(affordable_rounds), UNINTERRUPTED_TIMED_ROUNDS))
        elif PILOT_COST_RATIO * required_rate < rate:
            self._fit_after_pilot(X, target, rate, max_rounds, datasets)
            return
        coarse_rate = max(rate, min(required_rate, MAX_LEARNING_RATE))
        round_count = self._train(*datasets, coarse_rate, rounds, 1)
        # A fit that stopped early enough serves as the pilot of a finer one, on all rows.
        total_step = FULL_DATA_MULTIPLIER * coarse_rate * round_count
        seconds = (self.options.remaining_seconds - setup_seconds) / FULL_DATA_MULTIPLIER
        rounds = int(min(seconds / round_seconds, total_step / rate, rounds))
        if rounds > MIN_REFINEMENT * round_count:
            self._train(self.build_dataset(X, target), None, total_step / rounds, rounds, 0)

    def _fit_after_pilot(
        self,
        X: FeatureMatrix,
        target: TrainingTarget,
        rate: float,
        max_rounds: int | None,
        holdout_datasets: tuple[Any, Any] | None = None,
    ) -> None:
        """Fit on all rows for as long as the pilot fits improved, time permitting.

        The pilot reuses `holdout_datasets`, if `_fit_with_holdout` has binned them.
        """
        holdout_folds = 1 if holdout_datasets else PILOT_HOLDOUT_FOLDS
        pilot_rate = max(min(PILOT_RATE_MULTIPLIER * rate, MAX_PILOT_LEARNING_RATE), rate)
        max_pilot_rounds = MAX_ROUNDS // PILOT_RATE_MULTIPLIER
        if max_rounds:
            max_pilot_rounds = math.ceil(max_rounds * rate / pilot_rate)
        is_small = target.structure_row_count < SMALL_TABLE_ROWS and not target.is_time_ordered
        start_time = time.monotonic()
        pilot_rounds: list[int] = []
        for rotation in range(SMALL_TABLE_PILOT_COUNT if is_small else 1):
            is_validation = target.get_validation_mask(holdout_folds, rotation)
            datasets = holdout_datasets or self._split_dataset(X, target, is_validation)
            with self.limit_pilot_time(target):
                pilot_rounds.append(
                    self._train(*datasets, pilot_rate, max_pilot_rounds, holdout_folds)
                )
            if rotation == 0:
                first_pilot = self._booster, self._effective_params, self.is_truncated
            elapsed_seconds = time.monotonic() - start_time
            # Another pilot must leave time for the final fit.
            if self.options.remaining_seconds < 3 * elapsed_seconds / len(pilot_rounds):
                break
        total_rounds = sum(r + self.get_early_stopping_rounds(pilot_rate) for r in pilot_rounds)
        round_seconds = FULL_DATA_MULTIPLIER * elapsed_seconds / total_rounds
        total_step = FULL_DATA_MULTIPLIER * pilot_rate * float(np.mean(pilot_rounds))
        total_step = min(total_step, (max_rounds or math.inf) * rate)
        rounds = int(min(total_step / rate, max(self.options.remaining_seconds, 0) / round_seconds))
        if target.uses_all_rows:
            rounds = max(rounds, math.ceil(total_step / max(MAX_LEARNING_RATE, rate)))
            self._train(self.build_dataset(X, target), None, total_step / rounds, rounds, 0)
            self.is_truncated |= first_pilot[-1]
            return
        if rounds >= int(total_step / pilot_rate) and self.options.remaining_seconds > 0:
            rounds = max(rounds, 1)
            dataset = self.build_dataset(X, target)
            round_count = self._train(dataset, None, total_step / rounds, rounds, 0)
            if not self.is_truncated or round_count >= MIN_COMPLETED_FRACTION * rounds:
                return
        self._booster, self._effective_params, self.is_truncated = first_pilot


def _find_column_index(column: Any, X: FeatureMatrix) -> int:
    if isinstance(column, Integral) and 0 <= int(column) < len(X.names):
        return int(column)
    if column not in X.names:
        raise make_unknown_name_error("column in categorical_features", str(column), X.names)
    return X.names.index(column)
