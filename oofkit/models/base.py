"""The interface of a level-1 model, its search space, and the registry."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from oofkit.arrays import Array
from oofkit.errors import OofkitError, make_unknown_name_error
from oofkit.features import FeatureMatrix, Features
from oofkit.models.catalog import explain_missing_library
from oofkit.tasks import Logistic, Objective, Quantile, Softmax, SquaredError, TrainingTarget

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution


MIN_LOG_SCALE_RATIO = 5  # Over a narrower range, the two scales sample nearly alike.

type SearchSpace = Mapping[str, tuple[float, float] | list[Any] | BaseDistribution]
"""For each parameter: a `(low, high)` range, a list of choices, or an Optuna distribution."""

PILOT_TIME_FRACTION = 0.4
"""The fit on all rows has a quarter more rows than its pilot, and about a fifth more steps."""
SEED_MODULUS = 2**31 - 1
"""The boosters store seeds as signed 32-bit integers."""


def build_distributions(space: SearchSpace) -> dict[str, BaseDistribution]:
    """Convert a search space to Optuna distributions.

    A range of two integers gives integers. A positive range whose bounds differ by more than a
    factor of five is sampled on a log scale.
    """
    return {name: _build_distribution(name, values) for name, values in space.items()}


def _build_distribution(name: str, values: Any) -> BaseDistribution:
    from optuna import distributions

    match values:
        case distributions.BaseDistribution():
            return values
        case list() if values:
            return distributions.CategoricalDistribution(values)
        case (Real(), Real()) if values[0] < values[1]:
            low, high = values
            is_logarithmic = 0 < MIN_LOG_SCALE_RATIO * low < high
            if isinstance(low, Integral) and isinstance(high, Integral):
                return distributions.IntDistribution(int(low), int(high), log=is_logarithmic)
            return distributions.FloatDistribution(low, high, log=is_logarithmic)
    raise OofkitError(
        f"space[{name!r}] must be a (low, high) tuple with low < high, a list of choices or an "
        f"Optuna distribution; got {values!r:.60}."
    )


@dataclass(frozen=True)
class FitOptions:
    """The seed and compute resources of one fit. `deadline` is a `time.monotonic()` value."""

    seed: int = 0
    threads: int = 1
    device: str = "cpu"
    deadline: float = math.inf

    @property
    def remaining_seconds(self) -> float:
        """Seconds until the deadline; negative once it has passed."""
        return self.deadline - time.monotonic()


@dataclass(frozen=True)
class ResourceProfile:
    """What the scheduler and the search need to know about a model's cost.

    Attributes
    ----------
    memory_multiplier
        Peak memory as a multiple of the feature matrix's size.
    is_multithreaded
        The model gains from several threads, and its result does not depend on their count.
    min_time_fraction
        The fraction of its usual time in which a time-limited fit is still useful.
    predicted_row_cost
        The time to predict a row relative to the time to train on one.
    runs_in_process
        The fit is too cheap for a worker process.
    needs_isolated_process
        The model's OpenMP runtime conflicts with the boosters', so they never share a process.
    min_gpu_rows
        The row count from which a GPU is faster than the CPU; infinite without GPU support.
    """

    memory_multiplier: float = 6
    is_multithreaded: bool = False
    min_time_fraction: float = 1.3
    predicted_row_cost: float = 0.3
    runs_in_process: bool = False
    needs_isolated_process: bool = False
    min_gpu_rows: float = math.inf


class Model:
    """Fits a target on one fold's training rows. A fitted model is picklable.

    Parameters
    ----------
    params : mapping
        Hyperparameters, which override `defaults`.
    options : FitOptions
        Seed, thread count, device and deadline.

    Attributes
    ----------
    version
        Part of the cache key, with those of the base classes. Increment it, on the class that
        changed, when equal inputs give other predictions. That of `Model` covers shared code.
    library, extra
        The distribution that the model needs, and the extra of oofkit that installs it.
    search_space
        The parameters to tune.
    default_features
        Encoders or vectorizer options that are added to every candidate's features.
    accepts_sparse
        The model reads `FeatureMatrix.sparse`.
    accepts_multiple_targets
        One fit takes `y` of shape `(rows, targets)`, all regression or all binary.
    allows_target_offset
        A constant can be subtracted from the target, and added to the predictions.
    objectives
        The objectives that the model supports, each with what the model needs to fit it.
    shifted_objectives
        Those that it only approximates. Its predictions are shifted by the best constant.
    is_adaptable
        A task may wrap it, as a forecast does to give it lags.
    objective
        The objective of the last fit.
    is_truncated
        The deadline stopped the fit before it converged.
    """

    name: ClassVar[str]
    version: ClassVar[int] = 1
    library: ClassVar[str] = "scikit-learn"
    extra: ClassVar[str] = ""
    defaults: ClassVar[Mapping[str, Any]] = {}
    search_space: ClassVar[SearchSpace] = {}
    resources: ClassVar[ResourceProfile] = ResourceProfile()
    default_features: ClassVar[Features] = Features()
    accepts_sparse: bool = False
    accepts_multiple_targets: ClassVar[bool] = False
    allows_target_offset: ClassVar[bool] = True
    objectives: ClassVar[Mapping[type[Objective], Any]] = dict.fromkeys(
        (SquaredError, Quantile, Logistic, Softmax)
    )
    shifted_objectives: ClassVar[tuple[type[Objective], ...]] = ()
    is_adaptable: ClassVar[bool] = True
    objective: Objective

    def __init__(self, params: Mapping[str, Any], options: FitOptions) -> None:
        self.params = {**self.defaults, **self.resolve_aliases(params)}
        self.options = replace(options, seed=options.seed % SEED_MODULUS)
        self.is_truncated = False
        self._effective_params: dict[str, Any] = {}

    def fit(self, X: FeatureMatrix, target: TrainingTarget) -> None:
        """Fit on `X`, using `target.sample_weight` where it is set."""
        raise NotImplementedError

    @classmethod
    def list_weight_files(cls, params: Mapping[str, Any]) -> list[Path]:
        """Return the downloaded pretrained weights that a fit with effective `params` may read."""
        return []

    def select_objective(self, target: TrainingTarget) -> Any:
        """Store the objective of `target`, and return its entry of `objectives` or refuse it."""
        self.objective = target.objective
        return target.objective.select(self.objectives, self.name)

    def predict(self, X: FeatureMatrix) -> Array:
        """Predict the rows of `X`.

        Returns
        -------
        ndarray
            Values or the positive class's probability, of shape `(rows,)`. For more than two
            classes `(rows, classes)`, and for several targets `(rows, targets)`.
        """
        raise NotImplementedError

    def predict_after(self, X: Any, observed: Array, **options: Array) -> Array:
        """Predict as `predict` does, given `(rows,)` labels of `X` that are NaN where unknown."""
        return self.predict(X, **options)

    @contextmanager
    def limit_pilot_time(self, target: TrainingTarget) -> Iterator[None]:
        """Advance the deadline for fits on part of the rows, if one on all rows must follow."""
        options = self.options
        if target.uses_all_rows:
            seconds = PILOT_TIME_FRACTION * options.remaining_seconds
            self.options = replace(options, deadline=time.monotonic() + seconds)
        try:
            yield
        finally:
            self.options = options

    def get_importance(self) -> Array | None:
        """Return one non-negative importance per input column, or None if the model has none."""
        return None

    def get_effective_params(self) -> dict[str, Any]:
        """Return the JSON values to merge over `params` to repeat this fit without a deadline."""
        return dict(self._effective_params)

    @classmethod
    def get_search_space(cls) -> dict[str, BaseDistribution]:
        """Return `search_space` as Optuna distributions."""
        return build_distributions(cls.search_space)

    @classmethod
    def get_aliases(cls) -> Mapping[str, str]:
        """Return the canonical name of each parameter alias."""
        return {}

    @classmethod
    def resolve_aliases(cls, params: Mapping[str, Any]) -> dict[str, Any]:
        """Return `params` under their canonical names."""
        aliases = cls.get_aliases() if params else {}
        return {aliases.get(name, name): value for name, value in params.items()}

    @classmethod
    def validate_params(cls, params: Mapping[str, Any]) -> None:
        """Raise `OofkitError` for a parameter that the model would ignore."""
        for name in params:
            if name not in cls.defaults:
                raise make_unknown_name_error(f"parameter of {cls.name}", name, cls.defaults)

    @classmethod
    def get_unavailable_reason(cls) -> str:
        """Return why the model cannot run in this environment, or an empty string."""
        return explain_missing_library(cls.library, cls.extra)


MODELS: dict[str, type[Model]] = {}


def register_model[M: type[Model]](model: M) -> M:
    """Register a `Model` subclass under its `name`, and return it. Use as a class decorator."""
    if model.name in MODELS:
        raise OofkitError(f"A model named {model.name!r} exists already. Choose another name.")
    MODELS[model.name] = model
    return model


def find_model(name: str) -> type[Model]:
    """Return the model class registered as `name`, or raise if it is unknown or not installed."""
    if name not in MODELS:
        raise make_unknown_name_error("model", name, MODELS)
    if reason := MODELS[name].get_unavailable_reason():
        raise OofkitError(f"Cannot train {name}: {reason}.")
    return MODELS[name]
