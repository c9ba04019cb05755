"""Upload the saved models and a runtime, run a notebook on them, and submit its version once."""

import logging
import re
import tempfile
from functools import partial
from pathlib import Path

from oofkit.competition import Competition, find_competition_files
from oofkit.errors import OofkitError
from oofkit.file_io import read_json, write_json
from oofkit.formatting import format_size
from oofkit.hashing import compute_digest, digest_file
from oofkit.kaggle import KaggleDataset, KaggleNotebook, NotebookRunError
from oofkit.store import PredictionRecord, PredictionStore
from oofkit.submissions.history import Submission
from oofkit.submissions.notebook import bundle, runtime, script
from oofkit.submissions.notebook.preflight import check_solution
from oofkit.submissions.submission_file import Provenance
from oofkit.submissions.upload import Submitter, make_submission
from oofkit.training import Predictor, Trainer

logger = logging.getLogger("oofkit")

MAX_SLUG_LENGTH = 50
PENDING_VERSION_FILENAME = "notebook.json"
# Kaggle unpacks uploads that have an archive's extension, and limits the number of files.
ARCHIVE_SUFFIX = ".bin"


def submit_notebook(
    trainer: Trainer,
    record: PredictionRecord,
    message: str,
    *,
    allow_duplicate: bool,
    timeout_seconds: float,
) -> Submission:
    """Submit `record` through a private notebook that predicts the hidden test file.

    Repeating an interrupted call reuses the datasets and the notebook version that it created.

    Parameters
    ----------
    trainer : Trainer
        Provides the competition and the store, and refits a member that has no saved model.
    record : PredictionRecord
        The model or ensemble to submit.
    message : str
        The description on Kaggle. If empty, the record's name and cross-validated score.
    allow_duplicate : bool
        Submit the record even if it was submitted through a notebook before.
    timeout_seconds : float
        How long to wait for each of: a dataset, the notebook's run, and the score.
    """
    runtime.check_packaging_tools()
    competition = trainer.competition
    store = trainer.store
    predictor = Predictor(trainer)
    models = predictor.list_models(record)
    check_solution(trainer, record, models)
    paths = store.paths
    submitter = Submitter(competition.settings.slug, paths)
    client = submitter.client
    content_digest = compute_digest("notebook", record.name, record.key)
    # A separate lock, so that `history` and file submissions do not wait for the notebook's run.
    with store.get_lock(PENDING_VERSION_FILENAME):
        with submitter.lock:
            submitter.check_submission(content_digest, allow_duplicate=allow_duplicate)
        if client.fetch_status().are_submissions_disabled:
            raise OofkitError(f"Kaggle has disabled submissions to {client.slug}.")
        slug = re.sub(r"[^a-z0-9]+", "-", f"oofkit-{client.slug}".lower())[:MAX_SLUG_LENGTH]
        notebook = KaggleNotebook(client.session, client.session.username, slug.rstrip("-"))
        state_path = paths.get_state_file(PENDING_VERSION_FILENAME)
        state_key = compute_digest(notebook.reference, content_digest)
        match read_json(state_path):
            case {"key": key, "version": int(version)} if key == state_key:
                logger.info("Resuming with version %d of %s.", version, notebook.url)
            case _:
                for model in models:
                    predictor.load_pipelines(model)
                version = _push_notebook(
                    competition, store, record, models, notebook, timeout_seconds
                )
                write_json(state_path, {"key": state_key, "version": version})
        try:
            is_complete = notebook.wait_until_complete(version, timeout_seconds)
        except NotebookRunError:
            state_path.unlink()
            raise
        if not is_complete:
            raise _make_timeout_error(f"running version {version} of {notebook.url}")
        # From here on the version counts as used, whatever becomes of the request.
        state_path.unlink()
        with submitter.lock:
            submission = submitter.submit_once(
                make_submission(content_digest, Provenance.from_record(record), message),
                partial(client.submit_notebook, notebook, version),
            )
    return submitter.wait_for_score(submission, timeout_seconds)


def _push_notebook(
    competition: Competition,
    store: PredictionStore,
    record: PredictionRecord,
    models: list[PredictionRecord],
    notebook: KaggleNotebook,
    timeout_seconds: float,
) -> int:
    paths = store.paths
    settings = competition.settings
    data_files = find_competition_files(paths, settings)
    with tempfile.TemporaryDirectory(dir=paths.state_directory) as directory:
        models_path = Path(directory, "models" + ARCHIVE_SUFFIX)
        runtime_path = Path(directory, "runtime" + ARCHIVE_SUFFIX)
        files = bundle.list_bundle_files(store, record, models, data_files)
        bundle.write_archive(files, models_path)
        module_names = bundle.verify_bundle(models_path, record.name, data_files.test.name)
        requirements = runtime.resolve_requirements(module_names)
        create_dataset = partial(KaggleDataset, notebook.session, notebook.owner)
        runtime_dataset = create_dataset(
            f"oofkit-runtime-{runtime.compute_runtime_key(requirements)}"
        )
        models_dataset = create_dataset(f"oofkit-models-{digest_file(models_path)}")
        descriptions = {
            runtime_dataset: f"Python {runtime.PYTHON_VERSION} and {len(requirements)} packages",
            models_dataset: f"the saved models of {record.name}, the data and your recipe "
            f"({format_size(models_path.stat().st_size)})",
        }
        missing_datasets = [item for item in descriptions if item.fetch_status() is None]
        logger.warning(
            "This creates in your Kaggle account:\n%s  a version of the private notebook %s\n"
            "  one submission of that version to %s",
            "".join(
                f"  the private dataset {item.reference}, with {descriptions[item]}\n"
                for item in missing_datasets
            ),
            notebook.reference,
            settings.slug,
        )
        if runtime_dataset in missing_datasets:
            logger.info("Building the runtime.")
            runtime.build_runtime(requirements, runtime_path)
        for dataset, path in {runtime_dataset: runtime_path, models_dataset: models_path}.items():
            if dataset in missing_datasets:
                logger.info(
                    "Uploading %s (%s).", dataset.reference, format_size(path.stat().st_size)
                )
                dataset.create_private(path)
    for dataset in descriptions:
        if not dataset.wait_until_ready(timeout_seconds):
            raise _make_timeout_error(f"processing the dataset {dataset.reference}")
    config = {
        "competition": settings.slug,
        "test_filename": data_files.test.name,
        "joined_file_checksums": {
            join.file: digest_file(paths.data_directory / join.file) for join in settings.join
        },
        "runtime_dataset": runtime_dataset.slug,
        "models_dataset": models_dataset.slug,
        "python_version": runtime.PYTHON_VERSION,
        "record": record.name,
    }
    source = f"{Path(script.__file__).read_text('utf-8')}\n\nwrite_submission({config!a})\n"
    version = notebook.push_private(
        source, settings.slug, [item.reference for item in descriptions]
    )
    logger.info("Waiting for version %d of %s.", version, notebook.url)
    return version


def _make_timeout_error(activity: str) -> OofkitError:
    return OofkitError(
        f"Kaggle is still {activity}, so nothing was submitted. Repeat the command to continue, "
        "or give a longer --wait."
    )
