"""Predict new rows from the saved pipelines of a record."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd

from oofkit.arrays import Array
from oofkit.competition import Competition, NewRows
from oofkit.ensembles.parallel import map_in_threads
from oofkit.errors import OofkitError, format_list, wrap_user_errors
from oofkit.features.serialization import load_pipeline
from oofkit.hashing import digest_bytes
from oofkit.models import MODELS
from oofkit.models.fold_pipeline import FeatureCache, InputRows
from oofkit.store import PredictionRecord, RecordKind
from oofkit.training.dataset import SHARED_PIPELINE_LABEL
from oofkit.training.ensemble_builder import EnsembleBuilder
from oofkit.training.tasks import configure_libraries
from oofkit.training.trainer import Trainer

ELEMENTS_PER_PREDICTED_ROW = 200

logger = logging.getLogger("oofkit")


class Predictor:
    """Predicts new rows with the models that made a record's test predictions.

    Parameters
    ----------
    trainer : Trainer
        Provides the competition and the store, and refits a model that has no saved pipelines.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._competition = trainer.competition
        self._store = trainer.store
        self._trainer = trainer
        self._ensembles = EnsembleBuilder(trainer.competition, trainer.store)

    def predict(self, record: PredictionRecord, new_rows: NewRows) -> Array:
        """Predict `new_rows` with a model or an ensemble.

        Parameters
        ----------
        record : PredictionRecord
            It must not be external, or give weight to an external member.
        new_rows : NewRows
            The result of `Competition.parse_rows`.

        Returns
        -------
        ndarray of shape (rows, outputs)
            Probabilities, or values in the target's units.
        """
        features = _SharedFeatures(self._competition, new_rows.table, self._store.paths.root)
        predictions = {
            (model.name, model.key): self._predict_model(model, features)
            for model in self.list_models(record)
        }
        return self._combine_predictions(record, predictions, new_rows.table)

    def list_models(self, record: PredictionRecord) -> list[PredictionRecord]:
        """Return the models that `record` needs for new rows. Refuse an external member."""
        leaves = self._list_leaves(record)
        if names := [leaf.name for leaf in leaves if leaf.kind is RecordKind.EXTERNAL]:
            raise OofkitError(
                f"{record.name} cannot predict new rows, because there is no model behind the "
                f"external predictions {format_list(names)}. Choose a record without them by name."
            )
        return list({(leaf.name, leaf.key): leaf for leaf in leaves}.values())

    def load_pipelines(self, record: PredictionRecord) -> list[bytes]:
        """Return a model's shared pipeline and then its fold pipelines, refitting it if need be."""
        splits = self._trainer.get_test_splits(record)
        labels = [SHARED_PIPELINE_LABEL, *(split.label for split in splits)]

        def load_artifacts() -> list[bytes]:
            contents = (self._store.load_artifact(record.name, record.key, x) for x in labels)
            return [content for content in contents if content is not None]

        if len(artifacts := load_artifacts()) < len(labels):
            logger.warning("%s has no saved model, so it is refitted.", record.name)
            self._trainer.restore_artifacts(record)
            artifacts = load_artifacts()
        if len(artifacts) < len(labels):
            raise OofkitError(
                f"{record.name} cannot predict new rows, because its fitted model or feature steps "
                "cannot be pickled. Remove open files, locks and connections from their state."
            )
        return artifacts

    def _list_leaves(self, record: PredictionRecord) -> list[PredictionRecord]:
        if record.kind is not RecordKind.ENSEMBLE:
            return [record]
        return [leaf for member in self._find_members(record) for leaf in self._list_leaves(member)]

    def _find_members(self, ensemble: PredictionRecord) -> list[PredictionRecord]:
        members = []
        for name in self._ensembles.list_required_members(ensemble):
            if (member := self._store.find_record(name, ensemble.members[name])) is None:
                raise OofkitError(
                    f"{ensemble.name} needs its member {name}, which was removed. "
                    "Build the ensemble again."
                )
            members.append(member)
        return members

    def _combine_predictions(
        self,
        record: PredictionRecord,
        predictions: dict[tuple[str, str], Array],
        table: pd.DataFrame,
    ) -> Array:
        if record.kind is not RecordKind.ENSEMBLE:
            return predictions[record.name, record.key]
        member_predictions = {
            member.name: self._combine_predictions(member, predictions, table)
            for member in self._find_members(record)
        }
        return self._ensembles.predict(record, member_predictions, table)

    def _predict_model(self, record: PredictionRecord, features: _SharedFeatures) -> Array:
        shared_pipeline, *fold_pipelines = self.load_pipelines(record)
        model_class = MODELS.get(record.method)
        with wrap_user_errors(f"The saved model of {record.name}"):
            rows, cache = features.transform(shared_pipeline)
            arguments = (fold_pipelines, self._store.paths.root, rows)
            if model_class and model_class.resources.needs_isolated_process:
                predictions = self._trainer.run_isolated(_predict_folds, *arguments, {})
            else:
                predictions = _predict_folds(*arguments, cache)
        average = np.average(predictions, 0, record.candidate.get("test_weights"))
        return self._competition.evaluator.metric.from_training_scale(average)


def _predict_folds(
    fold_pipelines: list[bytes], root: Path, rows: InputRows, cache: FeatureCache
) -> list[Array]:
    # Unpickling imports the model's library, which is safe only in a single thread.
    pipelines = [load_pipeline(content, root) for content in fold_pipelines]
    element_count = len(rows.stored_indices) * ELEMENTS_PER_PREDICTED_ROW
    with configure_libraries():
        return map_in_threads(lambda fold: fold.predict(rows, cache), pipelines, element_count)


class _SharedFeatures:
    """The features of the new rows, computed once for all the members and folds that share them."""

    def __init__(self, competition: Competition, table: pd.DataFrame, root: Path) -> None:
        self._competition = competition
        self._table = table
        self._root = root
        test_indices = match_rows(table, competition.test)
        self._stored_indices = np.where(test_indices < 0, -1, test_indices + len(competition.train))
        self._outputs: dict[str, tuple[InputRows, FeatureCache]] = {}

    def transform(self, shared_pipeline: bytes) -> tuple[InputRows, FeatureCache]:
        """Return the output of a pickled shared pipeline, and the cache for its fold features."""
        key = digest_bytes(shared_pipeline)
        if key not in self._outputs:
            pipeline = load_pipeline(shared_pipeline, self._root)
            output = pipeline.transform(self._table, self._competition.table, self._stored_indices)
            keys = self._table[self._competition.evaluator.targets[0].key_columns]
            self._outputs[key] = (InputRows(output, self._stored_indices, keys), {})
        return self._outputs[key]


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
