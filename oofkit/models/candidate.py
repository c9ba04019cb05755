"""`Candidate`: the features, model, parameters and seed that define one prediction set."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Self

import numpy as np

import oofkit.features
from oofkit.errors import OofkitError
from oofkit.features import Features, clone_estimator
from oofkit.models import sklearn_adapter
from oofkit.models.base import FitOptions, Model
from oofkit.models.boosting import Booster
from oofkit.models.sklearn_adapter import EstimatorAdapter
from oofkit.models.zoo import MODELS, find_model
from oofkit.store import Fingerprint, get_library_version, validate_record_name
from oofkit.tasks import LearningTask
from oofkit.tasks.auxiliary import AuxiliaryTransform
from oofkit.tasks.labels import TargetTransform


@dataclass(frozen=True)
class Candidate:
    """Features, a model, its parameters and a seed.

    Parameters
    ----------
    model : str or estimator
        A registered model's name, or an object with `fit` and `predict`.
    name : str, optional
        The prediction set's name on the leaderboard. By default the model's.
    features : callable, transformer, list or Features, optional
        Feature steps. By default the recipe's.
    params : mapping, optional
        Hyperparameters of the model.
    seed : int, default=0
        Random seed of the first fit.
    seeds : int, default=1
        Number of fits to average in each fold, seeded from `seed` upwards.
    start_from : str, optional
        A registered model, or else a record, whose predictions are a booster's base margin.
    meta_features : str or sequence of str, optional
        Records whose predictions are added to the columns. These and a record in `start_from` are
        refitted on nested folds, so no training row's value depends on a validation label.
    refit : bool or float, default=False
        Predict test with one more fit on all rows, instead of the mean over folds. A number
        between 0 and 1 is the refit's weight in an average of the two.
    log_target : bool, default=False
        Fit the target on a log scale, whatever the metric.
    target_transform : {"binned", "two-part", "cox", "aft"}, optional
        "binned" fits a numeric or ordinal target as classes. The others replace the risk score of
        a survival target.
    auxiliary_target : str, optional
        A numeric column of the setting `auxiliary`, which is fitted in place of the target. Each
        fold then maps its predictions linearly to the target's scale.
    subset : mapping, optional
        Fit only the training rows in which these `auxiliary` columns have these values.
    pseudo_labels : bool, default=False
        Fit each fold again, with the test rows added under the labels that its first fit predicts.
    seconds : float, optional
        Time limit for each fold. The result then depends on the clock.
    reference : bool, default=False
        Show the prediction set on the leaderboard, and exclude it from ensembles.
    max_rows : int, optional
        Fit each fold on at most this many training rows.
    max_columns : int, optional
        Fit each fold on this many numeric columns: those most correlated with its target.
    fit_params : mapping, optional
        By split label and then fit label, parameters that override `params` in that one fit.
        They repeat a time-limited record exactly.
    relative_cost : float, default=1
        For a search's schedule: approximate seconds for one fold of 5,000 rows and 20 columns.

    Examples
    --------
    >>> Candidate("lightgbm", params={"num_leaves": 8}).name
    'lightgbm'
    """

    model: Any
    name: str = ""
    _: KW_ONLY
    features: Any = None
    params: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0
    seeds: int = 1
    start_from: str | None = None
    meta_features: Sequence[str] = ()
    refit: bool | float = False
    log_target: bool = False
    target_transform: str | None = None
    auxiliary_target: str | None = None
    subset: Mapping[str, Any] | None = None
    pseudo_labels: bool = False
    seconds: float | None = None
    reference: bool = False
    max_rows: int | None = None
    max_columns: int | None = None
    fit_params: Mapping[str, Mapping[str, Mapping[str, Any]]] = field(default_factory=dict)
    relative_cost: float = 1

    def __post_init__(self) -> None:
        self._validate_fields()
        object.__setattr__(self, "name", validate_record_name(self.name or self.method))
        object.__setattr__(self, "seed", int(self.seed))
        names = [self.meta_features] if isinstance(self.meta_features, str) else self.meta_features
        object.__setattr__(self, "meta_features", tuple(dict.fromkeys(names or ())))
        if self.features is not None:
            object.__setattr__(self, "features", Features(self.features))

    @property
    def method(self) -> str:
        """The registered model's name, or the estimator's class name."""
        return self.model if isinstance(self.model, str) else type(self.model).__name__

    @property
    def model_class(self) -> type[Model]:
        """The `Model` subclass that fits this candidate."""
        return find_model(self.model) if isinstance(self.model, str) else EstimatorAdapter

    @property
    def feature_steps(self) -> Features:
        """`features`, which may be empty, and those that the model always needs."""
        model_class = MODELS.get(self.model, Model) if isinstance(self.model, str) else Model
        features = Features(model_class.default_features, self.features)
        if self.base_names and features.original == "rows":  # No record predicts those rows.
            return Features(features, original="none")
        return features

    @property
    def margin_record(self) -> str | None:
        """`start_from`, if it names a record."""
        return None if self.start_from in MODELS else self.start_from

    @property
    def base_names(self) -> list[str]:
        """The records whose predictions this candidate reads."""
        return list(dict.fromkeys([*self.meta_features, *filter(None, [self.margin_record])]))

    @property
    def is_subsampled(self) -> bool:
        """Whether the folds are fitted on part of the rows or columns."""
        return bool(self.max_rows or self.max_columns)

    @property
    def takes_frame(self) -> bool:
        """Whether the model selects or encodes columns itself, and so needs the raw DataFrame."""
        return sklearn_adapter.takes_frame(self.model)

    @property
    def auxiliary_columns(self) -> list[str]:
        """The columns of train that `auxiliary_target` and `subset` read."""
        return [*filter(None, [self.auxiliary_target]), *(self.subset or ())]

    def find_transform(self, task: LearningTask) -> TargetTransform | None:
        """Return what replaces the labels of `task`, if anything does."""
        if self.target_transform:
            return task.find_target_transform(self.target_transform)
        if self.auxiliary_columns and task.key_columns:
            raise OofkitError(
                "auxiliary_target and subset do not apply to a forecast, whose models read the "
                "target's whole history. Omit them."
            )
        if self.auxiliary_columns:
            return AuxiliaryTransform(self.auxiliary_target, self.subset or {})
        return None

    def to_json(self) -> dict[str, Any] | None:
        """Return the JSON form, or None if there is user code or a value that JSON would change."""
        values = dict(vars(self))
        with suppress(AttributeError, TypeError, ValueError):
            if features := self.features:
                steps = (*features.encoders, *features.explicit_options)
                values["features"] = {
                    "steps": [[type(step).__name__, vars(step)] for step in steps],
                    "original": features.explicit_original,
                }
            values = json.loads(json.dumps(values))
            restored = self.from_json(values)
            # A NumPy float equals a Python float, and has another cache key.
            if restored == self and repr(restored) == repr(self):
                return values
        return None

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        """Return the candidate whose `to_json` gave `values`."""
        if features := values["features"]:
            steps = [getattr(oofkit.features, name)(**fields) for name, fields in features["steps"]]
            features = Features(steps, original=features["original"])
        return cls(**{**values, "features": features})

    def is_adapted(self, task: LearningTask) -> bool:
        """Return whether `task` wraps the model. One that selects its own columns is not."""
        return not self.takes_frame and task.adapts(self.model_class)

    def references_column(self, name: str) -> bool:
        """Return whether the estimator selects the column `name` explicitly."""
        return sklearn_adapter.references_column(self.model, name)

    def create_model(self, options: FitOptions) -> Model:
        """Return an unfitted model with this candidate's parameters."""
        if isinstance(self.model, str):
            return self.model_class(self.params, options)
        return EstimatorAdapter(self.params, options, self.model)

    def validate(self) -> None:
        """Raise `OofkitError` for the errors that can be found before any fit."""
        self.model_class.validate_params(self.params)
        if hasattr(self.model, "get_params"):
            EstimatorAdapter.validate_estimator_params(self.model, self.params)
        if self.start_from and not issubclass(self.model_class, Booster):
            raise OofkitError(
                f"start_from needs a built-in booster, which can start from a margin; "
                f"got {self.method}."
            )
        label_options = {
            "target_transform": self.target_transform,
            "auxiliary_target or subset": self.auxiliary_columns,
            "pseudo_labels": self.pseudo_labels,
        }
        if self.margin_record and (self.log_target or any(label_options.values())):
            raise OofkitError(
                f"start_from={self.start_from!r} is a record, whose predictions are a margin only "
                "for the unchanged target. Pass it in meta_features."
            )
        if self.meta_features and self.pseudo_labels:
            raise OofkitError(
                "pseudo_labels cannot be combined with meta_features, whose values for the test "
                "rows depend on every fold's labels. Omit one."
            )
        if len(names := [name for name, value in label_options.items() if value]) > 1:
            raise OofkitError(
                f"{names[0]} cannot be combined with {names[1]}, because each decides the labels "
                "that the model is fitted on. Omit one."
            )

    def compute_fingerprint(self, root: Path) -> Fingerprint:
        """Fingerprint everything but the data that the predictions depend on."""
        is_registered = isinstance(self.model, str)
        fingerprint = fingerprint_features(self.feature_steps, root)
        fingerprint.add("model", self.model if is_registered else clone_estimator(self.model))
        fingerprint.add("parameters", dict(sorted(self.params.items())))
        fingerprint.add("seed", (self.seed, self.seeds))
        fingerprint.add(
            "options", (self.start_from, self.refit, self.log_target, self.seconds, self.reference)
        )
        fingerprint.add("pseudo-labels", self.pseudo_labels)
        if self.target_transform:
            fingerprint.add("target transform", self.target_transform)
        if self.auxiliary_columns:
            fingerprint.add("auxiliary", (self.auxiliary_target, self.subset))
        if self.meta_features:
            fingerprint.add("meta-features", self.meta_features)
        fingerprint.add("subsample", (self.max_rows, self.max_columns))
        fingerprint.add("fit parameters", json.dumps(self.fit_params, sort_keys=True, default=repr))
        for label, name in (("model class", self.model), ("base model class", self.start_from)):
            if isinstance(name, str) and name != self.margin_record:
                model_class = find_model(name)
                fingerprint.add(label, (model_class, model_class.defaults))
                version = get_library_version(model_class.library)
                fingerprint.components[f"version of {model_class.library}"] = version
        return fingerprint

    def _validate_fields(self) -> None:
        if isinstance(self.model, type):
            name = self.model.__name__
            raise OofkitError(f"model must be an instance; got the class {name}. Pass {name}().")
        if not (isinstance(self.model, str) or hasattr(self.model, "fit")):
            raise OofkitError(
                f"model must be a name, or an object with fit and predict; got {self.model!r:.60}."
            )
        for name, minimum in {"seed": 0, "seeds": 1, "max_rows": 2, "max_columns": 1}.items():
            value = getattr(self, name)
            if value is None and name.startswith("max_"):
                continue
            if not isinstance(value, Integral) or int(value) < minimum:
                raise OofkitError(f"{name} must be an integer, {minimum} or more; got {value!r}.")
        if not isinstance(self.params, Mapping):
            raise OofkitError(f"params must be a dict; got {self.params!r:.60}.")
        subset = {} if self.subset is None else self.subset
        if not isinstance(subset, Mapping) or not all(map(np.isscalar, subset.values())):
            raise OofkitError(
                f"subset must map each column to one value, as {{'event': 1}} does; "
                f"got {self.subset!r:.60}."
            )
        if self.target_transform and (self.log_target or self.margin_record):
            raise OofkitError(
                f"target_transform={self.target_transform!r} replaces the target, so log_target "
                "and a record in start_from do not apply. Omit them."
            )
        if not (isinstance(self.refit, Real) and 0 <= float(self.refit) <= 1):
            raise OofkitError(f"refit must be a bool or from 0 to 1; got {self.refit!r}.")
        seconds: Any = self.seconds
        if not (seconds is None or (isinstance(seconds, Real) and 0 < float(seconds) <= math.inf)):
            raise OofkitError(f"seconds must be a positive number; got {seconds!r}.")


def fingerprint_features(features: Features, root: Path) -> Fingerprint:
    """Fingerprint the steps, encoders and original-data mode of `features`."""
    fingerprint = Fingerprint(root)
    fingerprint.add("features", features.components)
    return fingerprint
