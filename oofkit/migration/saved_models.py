"""Load the pickles of format 2: saved models, saved ensembles and candidate definitions.

Unpickling runs a workspace's code and needs each model's library, so the converter only wraps the
bytes, and the tables below apply whenever they are loaded. A change that moves a pickled class, or
alters the attributes that its predictions read, adds a rule here.
"""

import io
import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, override

from oofkit.ensembles import FittedEnsemble
from oofkit.ensembles.prediction_matrix import LINKS
from oofkit.errors import OofkitError
from oofkit.features.serialization import PYTHON_VERSION, serialize_pipeline
from oofkit.forecasting.history import SeriesHistory
from oofkit.models.base import Model
from oofkit.models.fold_pipeline import FoldPipeline
from oofkit.models.numerics import OutputCalibrator
from oofkit.tasks import TASKS, LearningTask
from oofkit.tasks.objectives import Objective, SquaredError, create_class_objective

# A pickle names its first function within this many bytes.
HEADER_BYTES = 100
# Format 2 did not store it. Its releases pinned this one, and another's bytecode aborts Python.
FORMAT_2_PYTHON_VERSION = "3.14"

MOVED_MODULES = {
    "oofkit.competition.panel": "oofkit.forecasting.panel",
    "oofkit.ensembles.array_api": "oofkit.ensembles.functional",
    "oofkit.ensembles.blending": "oofkit.ensembles.base",
    "oofkit.ensembles.calibration": "oofkit.ensembles.linear_stacking",
    "oofkit.ensembles.estimator_stacking": "oofkit.ensembles.model_stacking",
    "oofkit.ensembles.fold_effects": "oofkit.ensembles.linear_stacking",
    "oofkit.ensembles.xgboost_stacking": "oofkit.ensembles.model_stacking",
    "oofkit.features.calendar_terms": "oofkit.forecasting.calendar_terms",
    "oofkit.features.columns": "oofkit.features.base",
    "oofkit.features.discretization": "oofkit.features.target_encoding",
    "oofkit.features.function_step": "oofkit.features.steps",
    "oofkit.features.history": "oofkit.forecasting.history",
    "oofkit.features.lags": "oofkit.forecasting.history",
    "oofkit.features.ngrams": "oofkit.features.text",
    "oofkit.features.original_data": "oofkit.features.target_encoding",
    "oofkit.features.strings": "oofkit.features.vectorizer",
    "oofkit.features.training_target": "oofkit.tasks.labels",
    "oofkit.metrics.registry": "oofkit.metrics.base",
    "oofkit.models.calibration": "oofkit.models.numerics",
    "oofkit.models.forecaster": "oofkit.forecasting.forecaster",
    "oofkit.models.laplace": "oofkit.models.zoo.kernels",
    "oofkit.models.local_kernel": "oofkit.models.zoo.kernels",
    "oofkit.models.network": "oofkit.models.zoo.mlp",
    "oofkit.models.panel_model": "oofkit.forecasting.forecaster",
    "oofkit.models.registry": "oofkit.models.base",
    "oofkit.models.seasonality": "oofkit.forecasting.statistical",
    "oofkit.models.target_model": "oofkit.models.fold_pipeline",
    "oofkit.models.tree_pickling": "oofkit.models.zoo.scikit_learn",
    "oofkit.models.trend": "oofkit.forecasting.statistical",
    "oofkit.models.zoo.forecasting": "oofkit.forecasting.statistical",
    "oofkit.models.zoo.gaussian_process": "oofkit.models.zoo.kernels",
    "oofkit.models.zoo.kernel_ridge": "oofkit.models.zoo.kernels",
    "oofkit.models.zoo.ridge": "oofkit.models.zoo.linear",
    "oofkit.models.zoo.sparse_linear": "oofkit.models.zoo.linear",
    "oofkit.models.zoo.splines": "oofkit.models.zoo.linear",
}
"""The present module of every name that is not in `MOVED_NAMES`, by its module in format 2."""

MOVED_NAMES = {
    "oofkit.ensembles.links:RankTransform": "types:SimpleNamespace",
    "oofkit.features.function_step:_CodeColumn": "types:SimpleNamespace",
    "oofkit.features.history:History": "oofkit.forecasting.history:SeriesHistory",
    "oofkit.metrics.targets:TargetSchema": "oofkit.tasks.learning_tasks:LearningTask",
    "oofkit.metrics.targets:TaskType": "builtins:str",
    "oofkit.training.stored_ensembles:_Artifact": (
        "oofkit.training.ensemble_builder:EnsembleArtifact"
    ),
}
"""Classes and functions that were renamed, removed, or moved without their module."""

RENAMED_ATTRIBUTES: dict[type, dict[str, str]] = {
    FoldPipeline: {"_is_forecaster": "_is_adapted"},
}
"""Present attribute names by their names in format 2, for a class and its subclasses."""


def _create_objective(class_count: int) -> Objective:
    """Predictions read only an objective's link and shape, so any loss for values will do."""
    return create_class_objective(class_count) if class_count else SquaredError()


def _convert_class_count(_model: object, state: dict[str, Any]) -> None:
    if "_class_count" in state:
        state["objective"] = _create_objective(state["_class_count"])


def _convert_task(task: LearningTask, state: dict[str, Any]) -> None:
    task_class = TASKS[state.pop("task_type")]
    object.__setattr__(task, "__class__", task_class)
    state["objective"] = _create_objective(len(task.class_columns))


def _convert_fold_pipeline(_pipeline: FoldPipeline, state: dict[str, Any]) -> None:
    state["_withheld_terms"] = ()
    for target_indices, fitted_encoders, model in state["_stages"]:
        fitted_encoders[:] = map(wrap_pickle, fitted_encoders)
        class_count = len(state["_layouts"][target_indices[0]].classes)
        model.objective = _create_objective(class_count * vars(model).pop("_is_classification"))


def _convert_history(_history: SeriesHistory, state: dict[str, Any]) -> None:
    state |= {"_attribute_levels": {}, "_series_attributes": ()}


def _convert_links(_ensemble: FittedEnsemble, state: dict[str, Any]) -> None:
    for target in state["targets"]:
        link = LINKS[target.link]()
        if transforms := vars(target).pop("rank_transforms"):
            vars(link)["knots"] = {index: item.knots for index, item in transforms.items()}
        vars(target)["link"] = link


RESHAPED_CLASSES: dict[type, Callable[[Any, dict[str, Any]], None]] = {
    FittedEnsemble: _convert_links,
    FoldPipeline: _convert_fold_pipeline,
    LearningTask: _convert_task,
    Model: _convert_class_count,
    OutputCalibrator: _convert_class_count,
    SeriesHistory: _convert_history,
}
"""Functions that modify a loaded instance of a class or a subclass, given it and its attributes."""


class _ConvertingUnpickler(pickle.Unpickler):
    def __init__(self, content: bytes, root: str) -> None:
        super().__init__(io.BytesIO(content))
        self._root = root

    @override
    def find_class(self, module: str, name: str) -> Any:
        default = f"{MOVED_MODULES.get(module, module)}:{name}"
        return super().find_class(*MOVED_NAMES.get(f"{module}:{name}", default).split(":"))

    @override
    def persistent_load(self, pid: bytes) -> str:
        return self._root + os.fsdecode(pid)


def load_wrapped_pickle(content: bytes, root: str) -> Any:
    """Unpickle `content` as the present classes. Converted files name this function."""
    if PYTHON_VERSION != FORMAT_2_PYTHON_VERSION and b"CodeType" in content:
        raise OofkitError(
            f"It holds bytecode that an earlier oofkit saved, which only Python "
            f"{FORMAT_2_PYTHON_VERSION} can run safely. Train it from its source again."
        )
    unpickler = _ConvertingUnpickler(content, root)
    result = unpickler.load()
    # The memo holds every instance that was loaded, once, however deeply it is nested.
    for value in unpickler.memo.copy().values():
        for base in type(value).__mro__:
            for old_name, name in RENAMED_ATTRIBUTES.get(base, {}).items():
                vars(value)[name] = vars(value).pop(old_name)
            if base in RESHAPED_CLASSES:
                RESHAPED_CLASSES[base](value, vars(value))
    return result


@dataclass(frozen=True)
class _WrappedPickle:
    content: bytes
    root: str

    def __reduce__(self) -> tuple[Any, ...]:
        return load_wrapped_pickle, (self.content, self.root)


def wrap_pickle(content: bytes, root: Path | None = None) -> bytes:
    """Return a pickle that loads `content` through the rules, or `content` if it is one already.

    `root` is the workspace directory, if `content` has paths relative to it.
    """
    if __name__.encode() in content[:HEADER_BYTES]:
        return content
    return serialize_pipeline(_WrappedPickle(content, str(root or "")), root)
