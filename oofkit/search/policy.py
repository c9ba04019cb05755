"""Decide which candidate a search fits next, and for how long. It reads no clock and no file."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated

from pydantic import PlainSerializer, PlainValidator

from oofkit.models import MODELS, Candidate
from oofkit.models.boosting import Booster
from oofkit.search.costs import TableProfile
from oofkit.search.variants import drop_costly_encoders, mutate_candidate, subsample

# A candidate that adapts to its time limit gets between these fractions of the available time. The
# first four or five candidates give nearly all of an ensemble's gain.
MIN_TIME_FRACTION = 0.22
MAX_TIME_FRACTION = 0.65
SUFFICIENT_FRACTION = 0.5
"""Of a model's usual time. A booster then doubles its learning rate, which an ensemble offsets with
twice the members. With less, a model adds nothing to its own family."""
MAX_ENCODER_FRACTION = 0.35  # Of the available time. Unlike models, encoders cannot be shortened.
ABUNDANT_ROWS = 100_000
"""Beyond this, a useful fit needs a growing fraction of its usual time: more rows gain ever less,
and binning them alone would take the time of a short fit."""
MIN_FIT_SECONDS = 0.2  # A shorter fit is mostly overhead.
LIMITED_FRACTION = 0.7  # A fold that used this much of its time limit was shortened by it.
PRIOR_SECONDS = 0.5  # The weight of a prior. A shorter fold says little about other fits.

RANK_DISCOUNT = 0.85  # So evidence for a family moves its next candidate up by a few ranks.
ENCODER_FREE_DISCOUNT = 0.7  # About two ranks.
TOLERATED_SLOWDOWN = 2  # Costs vary this much between the tables that gave the order.
MIN_JUDGED_MEMBERS = 3  # The weights of fewer members say little about their families.
WEIGHT_LIFT_RANGE = (0.25, 2.0)  # Collinear members have noisy weights.
MIN_WEIGHT_FRACTION = 0.03  # A family with less can be dropped.
MAX_MUTATION_ATTEMPTS = 30  # Most parents may be unaffordable.

MIN_SUBSAMPLE_ROWS = 2000  # Fewer rows save little time.
MIN_SUBSAMPLE_COLUMNS = 50  # Likewise.
MIN_ROWS_PER_COLUMN = 50  # With fewer, dropping weak columns loses less than dropping rows.


@dataclass
class Trial:
    """A candidate that was started, and what is known of its outcome.

    Attributes
    ----------
    fold_seconds : list of float
        The time of each completed fold.
    unlimited_seconds : float or None
        The time that the fastest of them would have taken at the candidate's own learning rate.
    error : float or None
        The distance of its score from a perfect one, once it has a record.
    """

    spec: Annotated[
        Candidate, PlainValidator(Candidate.from_json), PlainSerializer(Candidate.to_json)
    ]
    fold_seconds: list[float] = field(default_factory=list)
    unlimited_seconds: float | None = None
    error: float | None = None
    has_failed: bool = False

    @property
    def is_finished(self) -> bool:
        """Whether it produced a record or an error."""
        return self.has_failed or self.error is not None


@dataclass(frozen=True)
class FreeTime:
    """The time that one device has for a new candidate.

    Attributes
    ----------
    seconds : float
        From the candidate's start to the deadline.
    wave_count : float
        The number of folds that each core must fit in turn.
    """

    seconds: float
    wave_count: float


class SearchPolicy:
    """Orders a portfolio by its measured gains and costs, and divides the time between candidates.

    Parameters
    ----------
    portfolio : sequence of Candidate
        In order of prior gain per second.
    profile : TableProfile
        The prior costs.
    trials : dict of str to Trial
        The candidates of earlier searches, by name. `ask` and `tell` add to it.
    uses_gpu : callable, optional
        Returns whether a candidate is fitted on a GPU.
    allows_variants : bool, default=True
        Whether to derive subsampled and mutated candidates.
    """

    def __init__(
        self,
        portfolio: Sequence[Candidate],
        profile: TableProfile,
        trials: dict[str, Trial],
        *,
        uses_gpu: Callable[[Candidate], bool] = lambda _: False,
        allows_variants: bool = True,
    ) -> None:
        self.trials = trials
        self._portfolio = portfolio
        self._profile = profile
        self._uses_gpu = uses_gpu
        self._allows_variants = allows_variants
        self._interrupted_specs = [t.spec for t in trials.values() if not t.is_finished]
        self._computed_steps: set[object] = set()
        self._prior_seconds: dict[tuple[str, float], float] = {}
        self._update_cost_ratios()

    def ask(
        self,
        get_free_time: Callable[[Candidate], FreeTime],
        weights: Mapping[str, float],
        *,
        has_spare_cores: bool = False,
    ) -> Candidate | None:
        """Return the next candidate with its fold time limit, or None if none can become useful.

        Parameters
        ----------
        get_free_time : callable
            Returns the free time of a candidate's device.
        weights : mapping of str to float
            The latest ensemble's weights, by record name.
        has_spare_cores : bool, default=False
            Also mutate candidates that have not completed, because cores would be idle.
        """
        gains = self._estimate_gains(weights)
        spec = self._resume_candidate(get_free_time) or self._choose_candidate(get_free_time, gains)
        if spec is None and self._allows_variants:
            mutations = self._mutate_specs(weights, gains, mutates_running=has_spare_cores)
            mutation = next(
                (m for m in mutations if self._is_affordable(m, get_free_time(m))), None
            )
            spec = mutation and self._limit_time(mutation, get_free_time(mutation), [mutation])
        if spec:
            self.trials[spec.name] = Trial(spec)
            self._computed_steps.update(
                spec.features.options, _list_encodings(spec), spec.base_names
            )
        return spec

    def tell_fold(self, name: str, seconds: float, speedup: float = 1) -> None:
        """Record a fold's time, and the factor by which it raised its learning rate."""
        trial = self.trials[name]
        trial.fold_seconds.append(seconds)
        # The fastest fold counts, since a worker's first one also imports libraries.
        trial.unlimited_seconds = min(seconds * speedup, trial.unlimited_seconds or math.inf)
        self._update_cost_ratios()

    def tell(self, name: str, error: float | None) -> None:
        """Record a candidate's distance from a perfect score, or None if it failed."""
        self.trials[name].error = error
        self.trials[name].has_failed = error is None

    def estimate_fold_seconds(self, spec: Candidate) -> float:
        """Return the expected time of one fold without a time limit, excluding its encoders."""
        ratio = self._model_ratios.get(spec.model, self._machine_ratio)
        return ratio * self._get_prior_seconds(spec)

    def estimate_step_seconds(self, step_class: type) -> float:
        """Return the expected time of an encoder on one fold, or of a vectorizer option."""
        return self._machine_ratio * self._profile.estimate_step_seconds(step_class)

    def estimate_nested_seconds(self, name: str) -> float:
        """Return the expected time to refit the record `name` without one more fold."""
        fold_count = self._profile.fold_count
        fold_seconds = statistics.fmean(self.trials[name].fold_seconds or [0])
        return fold_seconds * (fold_count - 2) / (fold_count - 1)

    def _get_prior_seconds(self, spec: Candidate) -> float:
        key = spec.name, spec.relative_cost  # A reduction may have another candidate's name.
        if key not in self._prior_seconds:
            seconds = self._profile.estimate_fold_seconds(spec, uses_gpu=self._uses_gpu(spec))
            self._prior_seconds[key] = seconds
        return self._prior_seconds[key]

    def _update_cost_ratios(self) -> None:
        """Compare the measured with the prior times: overall, and then for each model."""
        totals = []
        for trial in self.trials.values():
            if (seconds := trial.unlimited_seconds) is not None:
                prior = self._get_prior_seconds(trial.spec)
                # A truncated fit would have taken longer, so it can only raise an estimate.
                limit = trial.spec.seconds or math.inf
                is_truncated = LIMITED_FRACTION * limit < seconds <= max(trial.fold_seconds)
                totals.append((trial.spec, max(seconds, prior * is_truncated), prior))
        self._machine_ratio = _pool_ratio([t for t in totals if not self._uses_gpu(t[0])], 1)
        self._model_ratios = {
            model: _pool_ratio([t for t in totals if t[0].model == model], self._machine_ratio)
            for model in {spec.model for spec, *_ in totals}
        }

    def _estimate_gains(self, weights: Mapping[str, float]) -> dict[str, float]:
        """Return a multiplier of the prior gain for each model that has a record.

        It grows with the model's share of the ensemble's weight. It is 0 for a model with almost
        no weight whose error, after n records, is over 1 + 1 / n**2 times the best.
        """
        errors = defaultdict(list)
        model_weights: dict[str, float] = defaultdict(float)
        for name, trial in self.trials.items():
            if trial.error is not None:
                errors[trial.spec.model].append(trial.error)
                if name in weights and len(weights) >= MIN_JUDGED_MEMBERS:
                    model_weights[trial.spec.model] += abs(weights[name])
        total_weight = sum(model_weights.values()) or 1
        best_error = min(map(min, errors.values()), default=0)
        gains = {}
        for model, model_errors in errors.items():
            fraction = model_weights.get(model, 0) / total_weight
            lift = fraction * len(model_weights) if model in model_weights else 1
            is_inaccurate = min(model_errors) > best_error * (1 + 1 / len(model_errors) ** 2)
            is_dropped = fraction < MIN_WEIGHT_FRACTION and is_inaccurate
            gains[model] = 0 if is_dropped else statistics.median([lift, *WEIGHT_LIFT_RANGE]) ** 0.5
        return gains

    def _resume_candidate(self, get_free_time: Callable[[Candidate], FreeTime]) -> Candidate | None:
        """Return an interrupted candidate as it was, so that its completed folds are reused."""
        while self._interrupted_specs:
            spec = self._interrupted_specs.pop(0)
            seconds = min(self.estimate_fold_seconds(spec), spec.seconds or math.inf)
            if seconds < self._get_fold_seconds(spec, get_free_time(spec)):
                return spec
            del self.trials[spec.name]
        return None

    def _choose_candidate(
        self, get_free_time: Callable[[Candidate], FreeTime], gains: Mapping[str, float]
    ) -> Candidate | None:
        """Return the portfolio's affordable candidate of the highest priority."""
        variants = sorted(self._rank_variants(gains), key=lambda variant: -variant[0])
        specs = [spec for _, spec in variants if self._is_affordable(spec, get_free_time(spec))]
        if variants and all(trial.has_failed for trial in self.trials.values()):
            # However short the time, a search fits one model.
            first = next((s for s in self._portfolio if s.name not in self.trials), variants[0][1])
            reductions = [s for s in self._list_reductions(first) if s.name not in self.trials]
            affordable = (s for s in reductions if self._is_affordable(s, get_free_time(s)))
            specs[:0] = [*affordable][:1] or reductions[-1:]
        if not specs:
            return None
        other_families = [s for s in specs if _get_family(s) is not _get_family(specs[0])]
        return self._limit_time(specs[0], get_free_time(specs[0]), other_families)

    def _rank_variants(self, gains: Mapping[str, float]) -> Iterator[tuple[float, Candidate]]:
        """Yield each untried candidate with its priority, and again without its encoders."""
        slowdowns = [self.estimate_fold_seconds(s) / s.relative_cost for s in self._portfolio]
        tolerated_slowdown = TOLERATED_SLOWDOWN * statistics.median_low(sorted(slowdowns)[:3])
        record_names = {name for name, trial in self.trials.items() if trial.error is not None}
        for rank, (spec, slowdown) in enumerate(zip(self._portfolio, slowdowns, strict=True)):
            priority = RANK_DISCOUNT**rank * gains.get(spec.model, 1)
            priority /= max(slowdown / tolerated_slowdown, 1) ** 0.5
            if priority and spec.name not in self.trials and record_names >= {*spec.base_names}:
                yield priority, spec
                if (plain := drop_costly_encoders(spec)).name not in {*self.trials, spec.name}:
                    yield ENCODER_FREE_DISCOUNT * priority, plain

    def _list_reductions(self, spec: Candidate) -> Iterator[Candidate]:
        """Yield `spec`, and then each cheaper feature set with its subsamples.

        Encoders learn from all rows, so a subsample with them beats all rows without.
        """
        yield spec
        while (reduced := drop_costly_encoders(spec)).features.encoders != spec.features.encoders:
            spec = reduced
            if spec.features.encoders:
                yield from self._list_subsamples(spec)
        yield from self._list_subsamples(spec)

    def _list_subsamples(self, spec: Candidate) -> Iterator[Candidate]:
        """Yield `spec`, and then halve the columns of a wide table, and otherwise the rows."""
        yield spec
        profile = self._profile
        row_count, column_count = profile.row_count, profile.column_count
        # Below this, predicting dominates a fold, and fewer rows would save little time.
        min_rows = max(MIN_SUBSAMPLE_ROWS, profile.estimate_prediction_rows(spec) / 8)
        while self._allows_variants and not spec.is_subsampled:
            if column_count // 2 >= max(MIN_SUBSAMPLE_COLUMNS, row_count / MIN_ROWS_PER_COLUMN):
                column_count //= 2
            elif (row_count := row_count // 2) < min_rows:
                return
            yield subsample(
                spec,
                _round_count(row_count) if row_count < profile.row_count else None,
                _round_count(column_count) if column_count < profile.column_count else None,
            )

    def _mutate_specs(
        self, weights: Mapping[str, float], gains: Mapping[str, float], *, mutates_running: bool
    ) -> Iterator[Candidate]:
        parents = [
            trial.spec
            for trial in self.trials.values()
            if (trial.error is not None or (mutates_running and not trial.has_failed))
            and gains.get(trial.spec.model, 1)
            and MODELS[trial.spec.model].search_space
        ]
        parents = [spec for spec in parents if not spec.is_subsampled] or parents
        for attempt in range(MAX_MUTATION_ATTEMPTS if parents else 0):
            last_seed = max(trial.spec.seed for trial in self.trials.values())
            yield mutate_candidate(parents, weights, last_seed + 1 + attempt)

    def _get_fold_seconds(self, spec: Candidate, free_time: FreeTime) -> float:
        """Return the time that each fold of `spec` could have after its missing features."""
        missing_options = set(spec.features.options) - self._computed_steps
        option_seconds = sum(self.estimate_step_seconds(type(step)) for step in missing_options)
        seconds = (free_time.seconds - option_seconds) / free_time.wave_count
        return seconds - self._estimate_encoder_seconds(spec)

    def _estimate_encoder_seconds(self, spec: Candidate) -> float:
        """Return the time, for each fold, of the encodings and nested fits that are missing."""
        encodings = set(_list_encodings(spec)) - self._computed_steps
        seconds = sum(self.estimate_step_seconds(type(encoder)) for encoder, *_ in encodings)
        # Each pair of folds shares one nested fit.
        fit_count = (self._profile.fold_count - 1) / 2
        base_names = {*spec.base_names} - self._computed_steps
        return seconds + fit_count * sum(map(self.estimate_nested_seconds, base_names))

    def _get_min_seconds(self, spec: Candidate) -> float:
        """Return the shortest time in which a fold of `spec` is useful."""
        fraction = 1 if "rounds" in spec.params else MODELS[spec.model].resources.min_time_fraction
        row_count = spec.max_rows or self._profile.row_count
        growth = max(row_count / ABUNDANT_ROWS, 1) ** 0.5
        fraction = max(fraction, min(fraction * growth, SUFFICIENT_FRACTION))
        family = _get_family(spec)
        if any(_get_family(t.spec) is family and not t.has_failed for t in self.trials.values()):
            fraction = max(fraction, SUFFICIENT_FRACTION)
        overhead_seconds = MIN_FIT_SECONDS * self._profile.count_fits(spec)
        return max(fraction * self.estimate_fold_seconds(spec), overhead_seconds)

    def _is_affordable(self, spec: Candidate, free_time: FreeTime) -> bool:
        max_encoder_seconds = MAX_ENCODER_FRACTION * free_time.seconds / free_time.wave_count
        return (
            self._get_min_seconds(spec) <= self._get_fold_seconds(spec, free_time)
            and self._estimate_encoder_seconds(spec) <= max_encoder_seconds
        )

    def _limit_time(
        self, spec: Candidate, free_time: FreeTime, successors: Sequence[Candidate]
    ) -> Candidate:
        """Return `spec` with its share of the time, or all if no successor could use the rest."""
        available_seconds = self._get_fold_seconds(spec, free_time)
        bounds = [
            fraction * available_seconds for fraction in (MIN_TIME_FRACTION, MAX_TIME_FRACTION)
        ]
        min_seconds = self._get_min_seconds(spec)
        sufficient_seconds = SUFFICIENT_FRACTION * self.estimate_fold_seconds(spec)
        seconds = max(statistics.median([sufficient_seconds, *bounds]), min_seconds)
        anytime_successors = [
            other for other in successors if MODELS[other.model].resources.min_time_fraction < 1
        ]
        required_seconds = min(map(self._get_min_seconds, anytime_successors), default=math.inf)
        if available_seconds - seconds < required_seconds:
            seconds = available_seconds
        return replace(spec, seconds=round(float(max(seconds, min_seconds)), 2))


def _get_family(spec: Candidate) -> type:
    """Return the model's class, or one class for all boosters, whose errors are alike."""
    return Booster if issubclass(MODELS[spec.model], Booster) else MODELS[spec.model]


def _pool_ratio(totals: Sequence[tuple[Candidate, float, float]], prior_ratio: float) -> float:
    """Return the measured over the prior seconds, shrunk toward `prior_ratio`."""
    measured_seconds = sum(seconds for _, seconds, _ in totals) + PRIOR_SECONDS * prior_ratio
    return measured_seconds / (sum(prior for *_, prior in totals) + PRIOR_SECONDS)


def _list_encodings(spec: Candidate) -> list[tuple[object, object, str]]:
    """Return a key for each encoding. Only candidates with the same dataset can share one."""
    features = spec.features
    return [(encoder, features.options, features.original) for encoder in features.encoders]


def _round_count(count: int) -> int:
    """Round to two significant digits, for a short name."""
    return int(float(f"{count:.2g}"))
