"""Tune one model with Optuna. Some folds guide the study, and the others measure its optimism."""

import logging
import math
import time
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from oofkit.errors import OofkitError
from oofkit.hashing import compute_digest
from oofkit.models import Candidate, SearchSpace
from oofkit.models.base import build_distributions
from oofkit.store import Fingerprint, PredictionRecord
from oofkit.training import Request, Trainer, TrainingResult, log_result, raise_if_all_failed

if TYPE_CHECKING:
    from optuna import Study, Trial
    from optuna.trial import FrozenTrial

logger = logging.getLogger("oofkit")

TUNING_FOLD_FRACTION = 0.6  # Three of five folds. The others measure the optimism.
RANDOM_TRIAL_COUNT = 6  # Fewer than Optuna's ten, since a study may have only twenty.
UNPRUNED_TRIAL_COUNT = 4  # The median of fewer trials would prune at random.
FAILURE_ATTRIBUTE = "failure"

type _TrialSteps = Generator[Request, TrainingResult]


@dataclass(frozen=True, repr=False)
class TuningResult:
    """The outcome of a study. Gains are the best trial's over the untuned model, in metric units.

    Attributes
    ----------
    trials : int
        Number of finished trials, including pruned and failed ones and those of earlier calls.
    params : dict
        The best trial's values of the tuned parameters.
    kept : list of PredictionRecord
        The stored trials, best first on the tuning folds.
    tuning_gain, holdout_gain : float
        The gain on the folds that guided the study, and on the others. Only the second is unbiased.
    """

    trials: int
    params: dict[str, Any]
    kept: list[PredictionRecord]
    tuning_gain: float
    holdout_gain: float

    def __repr__(self) -> str:
        params = ", ".join(
            f"{name}={value:.6g}" if isinstance(value, float) else f"{name}={value}"
            for name, value in self.params.items()
        )
        return (
            f"Best of {self.trials} trials: {self.kept[0].name}, with {params}.\n"
            f"It gains {self.tuning_gain:z.3g} over the defaults on the tuning folds, and "
            f"{self.holdout_gain:z.3g} on the holdout folds."
        )


class Tuner:
    """Runs a resumable study. Each trial advances fold by fold, independently of the others.

    Parameters
    ----------
    trainer : Trainer
        Fits the trials' folds.
    candidate : Candidate
        The model to tune. Its `params` stay fixed.
    space : mapping, optional
        For each parameter a `(low, high)` range, a list of choices or an Optuna distribution.
        By default the registered model's search space.
    """

    def __init__(
        self, trainer: Trainer, candidate: Candidate, space: SearchSpace | None = None
    ) -> None:
        candidate.validate()
        self._trainer = trainer
        self._candidate = candidate
        self._space = _resolve_space(candidate, space)
        # The journal stores only primitive values, so a list is sampled by index.
        self._distributions = build_distributions(
            {
                name: list(range(len(values))) if isinstance(values, list) else values
                for name, values in self._space.items()
            }
        )
        cv_plan = trainer.competition.cv_plan
        tuning_fold_count = math.ceil(TUNING_FOLD_FRACTION * cv_plan.fold_count)
        self._splits = list(cv_plan)[: max(min(tuning_fold_count, cv_plan.fold_count - 1), 1)]
        fingerprint = Fingerprint(trainer.store.paths.root)
        fingerprint.add("search space", self._space)
        self._key = compute_digest(trainer.compute_key(candidate), fingerprint.components)
        self._name_prefix = f"{candidate.name}-tuned-{self._key[:3]}-"

    def tune(self, trial_count: int, time_limit_seconds: float, keep_count: int) -> TuningResult:
        """Run trials until the study has `trial_count`, then store the best `keep_count`."""
        with _silence_optuna():
            study = self._open_study()
            self._run_trials(study, trial_count, time.monotonic() + time_limit_seconds)
            trials = _get_finished_trials(study)
        failures = [t.user_attrs[FAILURE_ATTRIBUTE] for t in trials if t.user_attrs]
        completed = [trial for trial in trials if trial.state.name == "COMPLETE"]
        if not completed and failures:
            raise OofkitError(f"All {len(trials)} trials failed, the last with {failures[-1]}.")
        if not completed:
            raise OofkitError("No trial finished. Increase --time.")
        if failures:
            logger.warning("%d trials failed, the last with %s.", len(failures), failures[-1])
        best_trials = sorted(completed, key=lambda trial: -trial.values[0])[:keep_count]
        return self._store_trials(best_trials, len(trials))

    def _open_study(self) -> Study:
        import optuna
        from optuna.storages.journal import JournalFileBackend

        store = self._trainer.store
        path = store.paths.get_state_file(f"tuning-{self._key}.log")
        # Optuna's own lock survives a kill, and it would append to a partially written line.
        lock: Any = store.get_lock(path.name)
        with lock, path.open("a+b") as journal:
            journal.truncate(path.read_bytes().rfind(b"\n") + 1)
        study = optuna.create_study(
            storage=optuna.storages.JournalStorage(JournalFileBackend(str(path), lock)),
            study_name=self._candidate.name,
            direction="maximize",
            pruner=optuna.pruners.MedianPruner(n_startup_trials=UNPRUNED_TRIAL_COUNT),
            load_if_exists=True,
        )
        study.sampler = optuna.samplers.TPESampler(
            seed=len(study.trials), n_startup_trials=RANDOM_TRIAL_COUNT
        )
        return study

    def _run_trials(self, study: Study, trial_count: int, deadline: float) -> None:
        finished_trials = _get_finished_trials(study)
        # The cause of a study's failures may have been fixed, so they do not use up the trials.
        if any(trial.state.name == "COMPLETE" for trial in finished_trials):
            trial_count -= len(finished_trials)
        unstarted = (self._run_trial(study) for _ in range(trial_count))
        running: dict[str, _TrialSteps] = {}
        ready: deque[Request] = deque()

        def generate_requests() -> Iterator[Request | None]:
            while True:
                if ready:
                    yield ready.popleft()
                elif steps := next(unstarted, None):
                    request = next(steps)
                    running[request[0].name] = steps
                    yield request
                elif running:
                    yield None
                else:
                    return

        with closing(self._trainer.run(generate_requests(), deadline=lambda: deadline)) as results:
            for result in results:
                try:
                    ready.append(running[result.candidate.name].send(result))
                except StopIteration:
                    del running[result.candidate.name]
        for steps in running.values():
            steps.close()

    def _run_trial(self, study: Study) -> _TrialSteps:
        """Request one fold after another, and report each result to `study`."""
        from optuna.trial import TrialState

        trial = study.ask(self._distributions)
        evaluator = self._trainer.competition.evaluator
        scores = []
        for step, split in enumerate(self._splits):
            if step and trial.should_prune():
                study.tell(trial, state=TrialState.PRUNED)
                return
            try:
                result = yield self._create_candidate(trial), [split]
            except GeneratorExit:
                study.tell(trial, state=TrialState.FAIL)
                raise
            if result.failure:
                break
            predictions = result.fold_results[split.label].validation_predictions
            if not math.isnan(score := evaluator.score_split(split, predictions)):
                scores.append(score)
            if scores:
                trial.report(float(np.mean(scores)), step)
        if scores and not result.failure:
            study.tell(trial, float(np.mean(scores)))
        else:
            # The sampler avoids the parameters of a pruned trial, and ignores a failed one.
            trial.set_user_attr(FAILURE_ATTRIBUTE, result.failure or "an undefined score")
            study.tell(trial, state=TrialState.PRUNED)

    def _get_params(self, trial: Trial | FrozenTrial) -> dict[str, Any]:
        return {
            name: values[trial.params[name]] if isinstance(values, list) else trial.params[name]
            for name, values in self._space.items()
        }

    def _create_candidate(self, trial: Trial | FrozenTrial) -> Candidate:
        params = {**self._candidate.params, **self._get_params(trial)}
        return replace(self._candidate, name=f"{self._name_prefix}{trial.number}", params=params)

    def _store_trials(self, trials: list[FrozenTrial], trial_count: int) -> TuningResult:
        """Train the untuned model and `trials` on all folds, and record each trial's optimism."""
        store = self._trainer.store
        untuned = self._candidate
        record = store.get_current_records().get(untuned.name)
        # Another name keeps a different record of this name from being superseded.
        if not (record and self._trainer.matches_record(untuned, record)):
            untuned = replace(untuned, name=f"{untuned.name}-untuned")
        candidates = [untuned, *map(self._create_candidate, trials)]
        results = {}
        for result in self._trainer.run(candidates):
            log_result(result)
            results[result.candidate.name] = result
        store.remove_unpublished(self._name_prefix)
        (baseline,) = raise_if_all_failed([results[untuned.name]])
        kept = []
        for record in raise_if_all_failed([results[c.name] for c in candidates[1:]]):
            tuning_gain, holdout_gain = self._compute_gains(record, baseline)
            tuning_fraction = len(self._splits) / len(record.cv_score.folds)
            optimism = max(0.0, tuning_gain - holdout_gain) * tuning_fraction
            kept.append(store.publish(replace(record, optimism=optimism)))
        best_trial = next(t for t in trials if self._create_candidate(t).name == kept[0].name)
        gains = self._compute_gains(kept[0], baseline)
        return TuningResult(trial_count, self._get_params(best_trial), kept, *gains)

    def _compute_gains(
        self, record: PredictionRecord, baseline: PredictionRecord
    ) -> tuple[float, float]:
        """Return the mean gain over `baseline` on the tuning folds and on the holdout folds."""
        sign = 1 if record.cv_score.greater_is_better else -1
        gains = sign * (
            np.array(record.cv_score.folds, float) - np.array(baseline.cv_score.folds, float)
        )
        tuning_gain, holdout_gain = (
            float(np.nanmean(part)) if np.isfinite(part).any() else math.nan
            for part in np.split(gains, [len(self._splits)])
        )
        return tuning_gain, holdout_gain


def _resolve_space(candidate: Candidate, space: SearchSpace | None) -> dict[str, Any]:
    """Return the user's space, validated, or else the model's without its fixed parameters."""
    model_class = candidate.model_class
    fixed_names = model_class.resolve_aliases(candidate.params)
    if not space:
        default_space = model_class.search_space.items()
        if space := {name: values for name, values in default_space if name not in fixed_names}:
            return space
        raise OofkitError(
            f"{candidate.method} has no parameters to tune by default. Give a search space, as in "
            "--space alpha=0.01..10 or space={'alpha': (0.01, 10.0)}."
        )
    if not isinstance(space, Mapping):
        raise OofkitError(f"space must be a dict of ranges or choices; got {space!r:.60}.")
    for name in model_class.resolve_aliases(space).keys() & fixed_names.keys():
        raise OofkitError(f"{name} is in both params and space. Remove it from one of them.")
    examples = {
        name: values[0] if isinstance(values, list | tuple) and values else None
        for name, values in space.items()
    }
    replace(candidate, params={**candidate.params, **examples}).validate()
    return dict(space)


def _get_finished_trials(study: Study) -> list[FrozenTrial]:
    return [trial for trial in study.trials if trial.state.name in ("COMPLETE", "PRUNED")]


@contextmanager
def _silence_optuna() -> Iterator[None]:
    import optuna

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)
