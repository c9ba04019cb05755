"""Refuse, before any upload, a solution that the hidden run would fail or get wrong."""

import re

from oofkit.competition import find_competition_files, list_ingested_names
from oofkit.errors import OofkitError, format_list
from oofkit.features import Features, TextEmbeddings
from oofkit.store import PredictionRecord
from oofkit.submissions.notebook import bundle
from oofkit.training import Trainer, rebuild_candidate

CREDENTIAL_NAME_PATTERN = re.compile(
    r"\.env(\..*|rc)?|.*\.(env|pem|key|p12|pfx)|[._]netrc|\.pypirc|\.pgpass|kaggle\.json"
    r"|id_(rsa|ecdsa|ed25519)"
    r"|(.*[._ -])?(credentials?|secrets?|passwords?|token|api[_-]?keys?|service[_-]account)"
    r"(\.(json|toml|ya?ml|ini|cfg|txt|py))?",
    re.IGNORECASE,
)


def check_solution(
    trainer: Trainer, record: PredictionRecord, models: list[PredictionRecord]
) -> None:
    """Raise `OofkitError` unless the notebook can predict with `record` and its `models`."""
    paths = trainer.store.paths
    if paths.evaluation_api_marker.exists():
        raise OofkitError(
            "This competition is scored through its kaggle_evaluation server, which a notebook "
            "that writes submission.csv does not start. Nothing was uploaded."
        )
    if names := [model.name for model in models if _loads_weights(trainer, model)]:
        raise OofkitError(
            f"{format_list(names)} needs pretrained weights, which the offline notebook lacks. "
            "Nothing was uploaded. Build an ensemble without it, and submit that by name."
        )
    settings = trainer.competition.settings
    records = bundle.collect_records(trainer.store, record)
    files = bundle.list_input_files(trainer.store, records, find_competition_files(paths, settings))
    if names := [path.name for path in files if CREDENTIAL_NAME_PATTERN.fullmatch(path.name)]:
        raise OofkitError(
            f"Your code reads {format_list(names)}, which may hold credentials, so nothing was "
            "uploaded. Stop reading it, or rename it if it holds none, and train again."
        )
    ingested_names = list_ingested_names(paths)
    side_names = {join.file for join in settings.join} & ingested_names
    side_names |= {
        path.name
        for path in bundle.find_input_files(trainer.store, models)
        if path.is_relative_to(paths.data_directory) or path.name in ingested_names
    }
    if names := sorted(side_names - {settings.train, settings.original}):
        raise OofkitError(
            f"{record.name} reads {format_list(names)}, which Kaggle may replace in the hidden "
            "run, while the notebook would read the public copy. Nothing was uploaded. If the "
            "file never changes, use a copy under another name: in data/ for `join`, and beside "
            "recipe.py for your code."
        )


def _loads_weights(trainer: Trainer, record: PredictionRecord) -> bool:
    if not record.candidate.get("definition"):
        return False  # Predicting from a copy of the workspace still reveals it.
    candidate = rebuild_candidate(record, trainer.store.context, {})
    features = Features(trainer.features if record.recipe_key else None, candidate.feature_steps)
    has_embeddings = any(isinstance(option, TextEmbeddings) for option in features.options)
    return has_embeddings or candidate.model_class.loads_weights
