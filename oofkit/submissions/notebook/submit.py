"""Upload the saved models and a runtime, run a notebook on them, and submit its version once."""

import json
import logging
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from oofkit.competition import Competition
from oofkit.errors import OofkitError
from oofkit.file_io import read_json, write_json
from oofkit.formatting import format_size
from oofkit.hashing import compute_digest, digest_bytes
from oofkit.kaggle import KaggleDataset, KaggleNotebook, NotebookRunError
from oofkit.store import PredictionRecord, PredictionStore
from oofkit.submissions import packaging
from oofkit.submissions.history import Submission
from oofkit.submissions.notebook import bundle, inference, runtime, script
from oofkit.submissions.solution import MANIFEST_FILENAME, PICKLE_FILENAME, FittedSolution
from oofkit.submissions.submission_file import Provenance, render_submission
from oofkit.submissions.upload import Submitter, make_submission

logger = logging.getLogger("oofkit")

MAX_SLUG_LENGTH = 50  # Kaggle's limit.
PENDING_VERSION_FILENAME = "notebook.json"
# Kaggle unpacks uploads that have an archive's extension, and limits the number of files.
ARCHIVE_SUFFIX = ".bin"


def submit_notebook(
    competition: Competition,
    store: PredictionStore,
    record: PredictionRecord,
    load_solution: Callable[[], FittedSolution],
    message: str,
    *,
    allow_duplicate: bool,
    timeout_seconds: float,
) -> Submission:
    """Submit `record` through a private notebook that predicts the hidden test file.

    Repeating an interrupted call reuses the datasets and the notebook version that it created.

    Parameters
    ----------
    competition, store
        The workspace's data and records.
    record : PredictionRecord
        The model or ensemble to submit.
    load_solution : callable
        Returns the solution of `record`, and refits a member that has no saved model.
    message : str
        The description on Kaggle. If empty, the record's name and cross-validated score.
    allow_duplicate : bool
        Submit the record even if it was submitted through a notebook before.
    timeout_seconds : float
        How long to wait for each of: a dataset, the notebook's run, and the score.
    """
    paths = store.paths
    if paths.evaluation_api_marker.exists():
        raise OofkitError(
            "This competition is scored through its kaggle_evaluation server, which a notebook "
            "that writes submission.csv does not start. Nothing was uploaded."
        )
    runtime.check_packaging_tools()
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
            case {"key": key, "version": int(version)} if key == state_key and notebook.has_version(
                version
            ):
                logger.info("Resuming with version %d of %s.", version, notebook.url)
            case _:
                expected = render_submission(competition, store.load(record))
                version = _push_notebook(
                    load_solution(), store, expected, notebook, timeout_seconds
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
    solution: FittedSolution,
    store: PredictionStore,
    expected_submission: bytes,
    notebook: KaggleNotebook,
    timeout_seconds: float,
) -> int:
    settings = solution.settings
    plan = bundle.plan_inference(solution, store)
    files = packaging.list_solution_files(solution)
    files[inference.PLAN_FILENAME] = json.dumps(vars(plan)).encode()
    with tempfile.TemporaryDirectory(dir=store.paths.state_directory) as directory:
        models_path = Path(directory, "models" + ARCHIVE_SUFFIX)
        runtime_path = Path(directory, "runtime" + ARCHIVE_SUFFIX)
        bundle.write_archive(files, models_path)
        module_names = bundle.verify_bundle(models_path, solution, plan, expected_submission)
        # A worker's imports are not observed, and the mounted files may be in a 7z archive.
        libraries = {*module_names, *packaging.list_solution_libraries(solution), "py7zr"}
        requirements = runtime.resolve_requirements(libraries)
        create_dataset = partial(KaggleDataset, notebook.session, notebook.owner)
        runtime_dataset = create_dataset(
            f"oofkit-runtime-{runtime.compute_runtime_key(requirements)}"
        )
        models_dataset = create_dataset(
            f"oofkit-models-{_compute_solution_key(solution, files, expected_submission)}"
        )
        descriptions = {
            runtime_dataset: f"Python {runtime.PYTHON_VERSION} and {len(requirements)} packages",
            models_dataset: f"the solution {solution.name}:{_describe_files(solution, files)}",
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
        "runtime_dataset": runtime_dataset.slug,
        "models_dataset": models_dataset.slug,
        "python_version": runtime.PYTHON_VERSION,
    }
    source = f"{Path(script.__file__).read_text('utf-8')}\n\nwrite_submission({config!a})\n"
    version = notebook.push_private(
        source, settings.slug, [item.reference for item in descriptions]
    )
    logger.info("Waiting for version %d of %s.", version, notebook.url)
    return version


def _compute_solution_key(
    solution: FittedSolution, files: packaging.PackageFiles, submission: bytes
) -> str:
    """Return a digest that identifies the files. Equal solutions may have unequal pickles."""
    digests = {
        name: digest_bytes(packaging.read_content(source))
        for name, source in files.items()
        if name not in (PICKLE_FILENAME, MANIFEST_FILENAME)
    }
    keys = [model.record.key for model in solution.predictor.models]
    return compute_digest(digests, keys, solution.settings, digest_bytes(submission))


def _describe_files(solution: FittedSolution, files: packaging.PackageFiles) -> str:
    """Return an indented line for each file, and one for oofkit's source."""
    sizes = {
        name: len(source) if isinstance(source, bytes) else source.stat().st_size
        for name, source in files.items()
    }
    package_names = [name for name in sizes if name.startswith("oofkit/")]
    sizes[f"oofkit/, its {len(package_names)} source files"] = sum(map(sizes.pop, package_names))
    rows = "" if solution.predictor.stored_table is None else ", the train and test rows"
    notes = {PICKLE_FILENAME: f": the fitted models{rows} and the code that they call"}
    return "".join(
        f"\n    {name} ({format_size(size)}){notes.get(name, '')}" for name, size in sizes.items()
    )


def _make_timeout_error(activity: str) -> OofkitError:
    return OofkitError(
        f"Kaggle is still {activity}, so nothing was submitted. Repeat the command to continue, "
        "or give a longer --wait."
    )
