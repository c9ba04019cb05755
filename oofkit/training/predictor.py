"""Load the saved models and ensembles of a record, and predict typed rows with them."""

import logging
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from oofkit.arrays import Array
from oofkit.ensembles.parallel import map_in_threads
from oofkit.errors import OofkitError, format_list, wrap_user_errors
from oofkit.evaluation import Evaluator
from oofkit.execution import LocalBackend, Resources, Scheduler, Task
from oofkit.features.serialization import load_pipeline
from oofkit.file_io import ignore_read_only
from oofkit.metrics import Metric
from oofkit.models import MODELS
from oofkit.models.fold_pipeline import FeatureCache, InputRows
from oofkit.store import PredictionRecord, PredictionStore, RecordKind
from oofkit.training.dataset import SHARED_PIPELINE_LABEL
from oofkit.training.ensemble_builder import (
    EnsembleArtifact,
    EnsembleBuilder,
    read_ensemble_artifact,
)
from oofkit.training.reproduction import (
    MODULES_LABEL,
    ModelMetadata,
    describe_version_changes,
    get_versions,
    list_libraries,
    list_test_labels,
)
from oofkit.training.tasks import ISOLATED_POOL, configure_libraries, run_function_task
from oofkit.training.trainer import Trainer

logger = logging.getLogger("oofkit")

# Predicting a row costs about as much as this many array operations, for `map_in_threads`.
ELEMENTS_PER_PREDICTED_ROW = 200
# A model that a library misreads is wrong on most rows, so a few of them show it.
MAX_VERIFIED_ROWS = 1000
# As a fraction of the predictions' range. It allows for single precision and the order of sums.
PREDICTION_TOLERANCE = 1e-3
HUB_CACHE_NAME = "huggingface-cache"
"""The directory, under the root of an exported solution, that holds its pretrained weights."""


@dataclass(frozen=True, eq=False)
class SavedModel:
    """The pickles of a level-1 model: its pipelines, and the modules that its functions import."""

    record: PredictionRecord
    metadata: ModelMetadata
    shared_pipeline: bytes
    fold_pipelines: list[bytes]
    modules: bytes | None
    base_models: tuple[SavedModel, ...] = ()

    @property
    def needs_worker(self) -> bool:
        """Whether its library needs its own process, or it must take its turn on the GPU."""
        model_class = MODELS.get(self.record.method)
        is_isolated = model_class is not None and model_class.resources.needs_isolated_process
        return is_isolated or self.metadata.uses_gpu


@dataclass(frozen=True, eq=False)
class SavedEnsemble:
    """A fitted ensemble, and by name the members that it reads."""

    artifact: EnsembleArtifact
    members: dict[str, SavedModel | SavedEnsemble]


@dataclass(frozen=True, eq=False)
class Predictor:
    """Predicts typed rows with the models that made a record's test predictions.

    Attributes
    ----------
    metric : Metric
        It defines the training scale, and is never called.
    key_columns : list of str
        The columns that the task reads before any feature step.
    stored_table : DataFrame or None
        The competition's table, if a feature function needs it.
    test_rows : slice
        The test rows of `stored_table`.
    root : Path
        The directory that the user's code refers to as the workspace.
    is_exported : bool
        Whether `root` is a copy, which then serves as the working directory and the model cache.
    """

    saved_record: SavedModel | SavedEnsemble
    metric: Metric
    id_column: str | None
    key_columns: list[str]
    root: Path
    stored_table: pd.DataFrame | None = None
    test_rows: slice = field(default_factory=lambda: slice(0, 0))
    is_exported: bool = False
    _loaded_objects: dict[bytes, Any] = field(default_factory=dict, init=False)

    @property
    def models(self) -> list[SavedModel]:
        """The distinct level-1 models that `predict` runs."""
        return list(dict.fromkeys(_iterate_models(self.saved_record)))

    @property
    def records(self) -> list[PredictionRecord]:
        """The records of `models`."""
        return [model.record for model in self.models]

    def load_object(self, content: bytes) -> Any:
        """Unpickle a part of a model, once."""
        if content not in self._loaded_objects:
            self._loaded_objects[content] = load_pipeline(content, self.root)
        return self._loaded_objects[content]

    def load_models(self) -> None:
        """Unpickle the models that run in this process, which `predict` otherwise does itself."""
        for model in self.models:
            folds = () if model.needs_worker else model.fold_pipelines
            for content in filter(None, (model.modules, model.shared_pipeline, *folds)):
                self.load_object(content)

    def predict(self, table: pd.DataFrame, observed: Array | None = None) -> Array:
        """Return `(rows, outputs)` probabilities or values for the fields of some `NewRows`."""
        stored_indices = np.full(len(table), -1)
        if self.stored_table is not None:
            test_indices = match_rows(table, self.stored_table.iloc[self.test_rows])
            stored_indices = np.where(test_indices < 0, -1, test_indices + self.test_rows.start)
        observed = None if observed is None else self.metric.to_training_scale(observed)
        rows = InputRows(table, stored_indices, table[self.key_columns], observed=observed)
        # Members and folds that have equal feature steps share their output.
        features: dict[bytes, tuple[InputRows, FeatureCache]] = {}
        predictions: dict[SavedModel, Array] = {}
        with _enter_root(self.root, is_exported=self.is_exported), configure_libraries():
            for model in self.models:
                bases = {
                    base.record.name: self.metric.to_training_scale(predictions[base])
                    for base in model.base_models
                }
                predictions[model] = self._predict_model(model, rows, features, bases)
        table = table.drop(columns=self.id_column or [], errors="ignore")

        def combine_predictions(saved: SavedModel | SavedEnsemble) -> Array:
            if isinstance(saved, SavedModel):
                return predictions[saved]
            members = {name: combine_predictions(item) for name, item in saved.members.items()}
            return saved.artifact.predict(members, table, self.metric)

        return combine_predictions(self.saved_record)

    def _predict_model(
        self,
        model: SavedModel,
        rows: InputRows,
        features: dict[bytes, tuple[InputRows, FeatureCache]],
        base_predictions: dict[str, Array],
    ) -> Array:
        with (
            wrap_user_errors(f"The saved model of {model.record.name}"),
            _install_modules(self.load_object(model.modules) if model.modules else {}),
        ):
            if model.shared_pipeline not in features:
                pipeline = self.load_object(model.shared_pipeline)
                table: Any = rows.table
                stored_table = table[:0] if self.stored_table is None else self.stored_table
                output = pipeline.transform(table, stored_table, rows.stored_indices)
                features[model.shared_pipeline] = (rows._replace(table=output), {})
            rows, cache = features[model.shared_pipeline]
            rows = rows._replace(base_predictions=base_predictions)
            if model.needs_worker:
                predictions = self._predict_in_worker(model, rows)
            else:
                # Unpickling imports the model's library, which is safe only in a single thread.
                pipelines = list(map(self.load_object, model.fold_pipelines))
                predictions = _predict_folds(pipelines, rows, cache)
        average = np.average(predictions, 0, model.record.candidate.get("test_weights"))
        return self.metric.from_training_scale(average)

    def _predict_in_worker(self, model: SavedModel, rows: InputRows) -> list[Array]:
        with (
            tempfile.TemporaryDirectory() as directory,
            closing(LocalBackend(Path(directory, "scratch"))) as backend,
        ):
            gpus = min(backend.get_capacity().gpus, int(model.metadata.uses_gpu))
            task = Task(
                run_function_task,
                (partial(_run_saved_model, is_exported=self.is_exported), model, rows, self.root),
                name=model.record.name,
                pool=ISOLATED_POOL,
                get_resources=partial(Resources, gpus=gpus),
            )
            Scheduler(backend).run_task(task)
        if task.failure:
            raise OofkitError(f"{model.record.name} could not predict: {task.failure.rstrip('.')}.")
        return list(task.result or ())


def _skip_scoring(*_: object) -> float:
    return np.nan


def _iterate_models(saved: SavedModel | SavedEnsemble) -> Iterator[SavedModel]:
    if isinstance(saved, SavedModel):
        yield from (*saved.base_models, saved)
    else:
        for member in saved.members.values():
            yield from _iterate_models(member)


def _predict_folds(pipelines: list[Any], rows: InputRows, cache: FeatureCache) -> list[Array]:
    element_count = len(rows.stored_indices) * ELEMENTS_PER_PREDICTED_ROW
    return map_in_threads(lambda fold: fold.predict(rows, cache), pipelines, element_count)


def _run_saved_model(
    model: SavedModel, rows: InputRows, root: Path, *, is_exported: bool
) -> list[Array]:
    modules = load_pipeline(model.modules, root) if model.modules else {}
    with _enter_root(root, is_exported=is_exported), _install_modules(modules):
        return _predict_folds(
            [load_pipeline(item, root) for item in model.fold_pipelines], rows, {}
        )


@contextmanager
def _enter_root(root: Path, *, is_exported: bool) -> Iterator[None]:
    """Resolve relative paths and pretrained weights in an exported solution's own files."""
    with ExitStack() as stack:
        if is_exported and root.is_dir():
            stack.enter_context(chdir(root))
        if is_exported and (root / HUB_CACHE_NAME).is_dir():
            # The library reads its environment variable only when it is imported.
            from huggingface_hub import constants

            stack.callback(setattr, constants, "HF_HUB_CACHE", constants.HF_HUB_CACHE)
            constants.HF_HUB_CACHE = str(root / HUB_CACHE_NAME)
        yield


@contextmanager
def _install_modules(modules: dict[str, ModuleType]) -> Iterator[None]:
    """Make the `import` statements in saved functions find the modules that were saved."""
    replaced_modules = {name: sys.modules[name] for name in modules if name in sys.modules}
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name in modules:
            sys.modules.pop(name, None)
        sys.modules.update(replaced_modules)


class PredictorLoader:
    """Loads a record's saved models, and refits those that are missing or no longer work.

    Parameters
    ----------
    store : PredictionStore
        It holds the records.
    evaluator : Evaluator
        The competition's metric, targets and folds.
    id_column : str or None
        The `id` setting.
    get_trainer : callable
        Returns the workspace's one trainer. It parses the training data, so it is called only for
        a feature function, a refit or a change of versions.
    """

    def __init__(
        self,
        store: PredictionStore,
        evaluator: Evaluator,
        id_column: str | None,
        get_trainer: Callable[[], Trainer],
    ) -> None:
        self._store = store
        self._evaluator = evaluator
        self._id_column = id_column
        self._get_trainer = get_trainer
        self._models: dict[tuple[str, str], SavedModel] = {}

    def load(self, record: PredictionRecord) -> Predictor:
        """Return the predictor of `record`, which must give no weight to an external member."""
        return self._create_predictor(self._load_record(record, record.name))

    def _create_predictor(self, saved: SavedModel | SavedEnsemble) -> Predictor:
        # A custom metric's function is user code, which predictions do not need.
        metric = replace(self._evaluator.metric, function=_skip_scoring)
        key_columns = self._evaluator.targets[0].key_columns
        predictor = Predictor(saved, metric, self._id_column, key_columns, self._store.paths.root)
        if not any(model.metadata.has_functions for model in predictor.models):
            return predictor
        competition = self._get_trainer().competition
        train_count = len(competition.train_ids)
        test_rows = slice(train_count, train_count + len(competition.test_ids))
        return replace(predictor, stored_table=competition.table, test_rows=test_rows)

    def _load_record(self, record: PredictionRecord, top_name: str) -> SavedModel | SavedEnsemble:
        if record.kind is RecordKind.EXTERNAL:
            raise OofkitError(
                f"{top_name} cannot predict new rows, because there is no model behind the "
                f"external predictions {record.name}. Choose a record without them by name."
            )
        if record.kind is RecordKind.MODEL:
            if (record.name, record.key) not in self._models:
                self._models[record.name, record.key] = self._load_model(record)
            return self._models[record.name, record.key]
        if (artifact := read_ensemble_artifact(self._store, record)) is None:
            builder = EnsembleBuilder(self._get_trainer().competition, self._store)
            artifact = builder.refit_artifact(record)
        members = []
        for name in artifact.required_names:
            if (member := self._store.find_record(name, record.members[name])) is None:
                raise OofkitError(
                    f"{record.name} needs its member {name}, which was removed. "
                    "Build the ensemble again."
                )
            members.append(member)
        # An external member is refused before any other is refitted.
        members.sort(key=lambda member: member.kind is not RecordKind.EXTERNAL)
        return SavedEnsemble(artifact, {m.name: self._load_record(m, top_name) for m in members})

    def _load_model(self, record: PredictionRecord) -> SavedModel:
        versions = get_versions(list_libraries(record.key_components))
        model = self._read_model(record)
        if model is None:
            logger.warning("%s has no saved model, so it is refitted.", record.name)
        elif model.metadata.versions == versions:
            return model
        elif self._verify_model(model):
            with ignore_read_only():
                if not model.metadata.versions:
                    with suppress(OofkitError):
                        self._get_trainer().restore_metadata(record)
                    model = self._read_model(record) or model
                replace(model.metadata, versions=versions).save(
                    self._store, record.name, record.key
                )
            return model
        else:
            changes = describe_version_changes(model.metadata.versions) or ["an earlier release"]
            logger.warning(
                "The model of %s was saved under %s and no longer gives its predictions, so it is "
                "refitted.",
                record.name,
                format_list(changes),
            )
        self._get_trainer().restore_artifacts(record)
        if (model := self._read_model(record)) is None:
            raise OofkitError(
                f"{record.name} cannot predict new rows, because its fitted model or feature steps "
                "cannot be pickled. Remove open files, locks and connections from their state."
            )
        return model

    def _read_model(self, record: PredictionRecord) -> SavedModel | None:
        load_artifact = partial(self._store.load_artifact, record.name, record.key)
        labels = [SHARED_PIPELINE_LABEL, *list_test_labels(record, self._evaluator.cv_plan)]
        pipelines = list(filter(None, map(load_artifact, labels)))
        if len(pipelines) < len(labels):
            return None
        metadata = ModelMetadata.load(self._store, record)
        bases: Any = tuple(
            self._load_record(self._store.get_record(name), record.name)
            for name in record.base_records
        )
        modules = load_artifact(MODULES_LABEL)
        return SavedModel(record, metadata, pipelines[0], pipelines[1:], modules, bases)

    def _verify_model(self, model: SavedModel) -> bool:
        """Return whether a model of other versions still gives its stored test predictions."""
        table = self._get_trainer().competition.test[:MAX_VERIFIED_ROWS]
        expected = self._store.load(model.record).test[:MAX_VERIFIED_ROWS]
        try:
            return are_predictions_close(self._create_predictor(model).predict(table), expected)
        except OofkitError:
            return False


def are_predictions_close(predictions: Array, expected: Array) -> bool:
    """Return whether two arrays of predictions differ only by rounding."""
    return np.allclose(predictions, expected, atol=PREDICTION_TOLERANCE * np.ptp(expected))


def match_rows(table: pd.DataFrame, stored_table: pd.DataFrame) -> Array:
    """Return the index of an equal stored row for each row, or -1. No index occurs twice."""
    combined = pd.concat([stored_table, table], ignore_index=True)
    # CSV parsers differ in the last bit of a float64.
    combined = combined.astype(dict.fromkeys(combined.select_dtypes(float), np.float32))
    hashes = pd.util.hash_pandas_object(combined, index=False)
    stored_keys, keys = (
        pd.Index(part + part.groupby(part, sort=False).cumcount().astype(np.uint64))
        for part in (hashes[: len(stored_table)], hashes[len(stored_table) :])
    )
    return stored_keys.get_indexer(keys)
