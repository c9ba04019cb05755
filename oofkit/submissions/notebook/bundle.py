"""Bundle a solution, verify it as the hidden run will use it, and submit its notebook once."""

import io
import json
import logging
import os
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd

from oofkit.competition import Competition, list_ingested_digests, open_table
from oofkit.competition.readers import UNNAMED_COLUMN
from oofkit.errors import OofkitError, format_list
from oofkit.file_io import read_json, write_json
from oofkit.formatting import format_size
from oofkit.hashing import compute_digest, digest_bytes, digest_file
from oofkit.store import PredictionRecord, PredictionStore
from oofkit.submissions import packaging
from oofkit.submissions.csv_writer import render_submission
from oofkit.submissions.history import Provenance, Submission
from oofkit.submissions.notebook import inference, runtime, script
from oofkit.submissions.packaging import PackageFiles, list_input_files, write_archive
from oofkit.submissions.solution import (
    MANIFEST_FILENAME,
    PICKLE_FILENAME,
    ROOT_DIRECTORY_NAME,
    FittedSolution,
)
from oofkit.submissions.upload import Submitter
from oofkit.training.predictor import are_predictions_close

logger = logging.getLogger("oofkit")

PENDING_VERSION_FILENAME = "notebook.json"
# Kaggle unpacks uploads that have an archive's extension, and limits the number of files.
ARCHIVE_SUFFIX = ".bin"
INTERPRETER_VARIABLES = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "SYSTEMROOT")
CREDENTIAL_NAME_PATTERN = re.compile(
    r"\.env(\..*|rc)?|.*\.(env|pem|key|p12|pfx)|[._]netrc|\.pypirc|\.pgpass|kaggle\.json"
    r"|id_(rsa|ecdsa|ed25519)"
    r"|(.*[._ -])?(credentials?|secrets?|passwords?|token|api[_-]?keys?|service[_-]account)"
    r"(\.(json|toml|ya?ml|ini|cfg|txt|py))?",
    re.IGNORECASE,
)


def submit_notebook(
    submitter: Submitter,
    competition: Competition,
    store: PredictionStore,
    record: PredictionRecord,
    load_solution: Callable[[], FittedSolution],
) -> Submission:
    """Submit `record` through a private notebook that predicts the hidden test file.

    Repeating an interrupted call reuses the datasets and the notebook version that it created.

    Parameters
    ----------
    submitter : Submitter
        Has the options of the submission.
    competition, store
        The workspace's data and records.
    record : PredictionRecord
        The model or ensemble to submit.
    load_solution : callable
        Returns the solution of `record`, and refits a member that has no saved model.
    """
    if store.paths.evaluation_api_marker.exists():
        raise OofkitError(
            "This competition is scored through its kaggle_evaluation server, which a notebook "
            "that writes submission.csv does not start. Nothing was uploaded."
        )
    runtime.check_packaging_tools()
    client = submitter.client
    content_digest = compute_digest("notebook", record.name, record.key)
    # A separate lock, so that `history` and file submissions do not wait for the notebook's run.
    with store.get_lock(PENDING_VERSION_FILENAME):
        with submitter.lock:
            submitter.check_submission(content_digest)
        if client.fetch_competition().submissions_disabled:
            raise OofkitError(f"Kaggle has disabled submissions to {client.slug}.")
        state_path = store.paths.get_state_file(PENDING_VERSION_FILENAME)
        state_key = compute_digest(f"{client.username}/{client.notebook_slug}", content_digest)
        match read_json(state_path):
            case {"key": key, "version": int(version)} if key == state_key and client.fetch_run(
                version
            ):
                logger.info("Resuming with version %d of %s.", version, client.notebook_url)
            case _:
                expected = render_submission(competition, store.load(record))
                version = _push_notebook(submitter, load_solution(), store, expected)
                write_json(state_path, {"key": state_key, "version": version})
                logger.info("Waiting for version %d of %s.", version, client.notebook_url)
        failure = client.wait_for_run(version, submitter.timeout_seconds)
        # From here on the version counts as used, whatever becomes of the request.
        state_path.unlink()
        if failure:
            raise OofkitError(
                f"Version {version} of the notebook failed ({failure}), so nothing was submitted. "
                f"Its log is at {client.notebook_url}."
            )
        submission = submitter.make_submission(content_digest, Provenance.from_record(record))
        with submitter.lock:
            submission = submitter.submit_once(submission, partial(client.submit_notebook, version))
    return submitter.wait_for_score(submission)


def _push_notebook(
    submitter: Submitter, solution: FittedSolution, store: PredictionStore, expected: bytes
) -> int:
    client = submitter.client
    plan = _plan_inference(solution, store)
    files = packaging.list_solution_files(solution)
    files[inference.PLAN_FILENAME] = json.dumps(vars(plan)).encode()
    with tempfile.TemporaryDirectory(dir=store.paths.state_directory) as directory:
        models_path = Path(directory, "models" + ARCHIVE_SUFFIX)
        runtime_path = Path(directory, "runtime" + ARCHIVE_SUFFIX)
        write_archive(files, models_path)
        module_names = verify_bundle(models_path, solution, plan, expected)
        # A worker's imports are not observed, and the mounted files may be in a 7z archive.
        libraries = {*module_names, *packaging.list_solution_libraries(solution), "py7zr"}
        requirements = runtime.resolve_requirements(libraries)
        runtime_slug = f"oofkit-runtime-{runtime.compute_runtime_key(requirements)}"
        models_slug = f"oofkit-models-{_compute_solution_key(solution, files, expected)}"
        descriptions = {
            runtime_slug: f"Python {runtime.PYTHON_VERSION} and {len(requirements)} packages",
            models_slug: f"the solution {solution.name}:{_describe_files(solution, files)}",
        }
        paths = {runtime_slug: runtime_path, models_slug: models_path}
        paths = {slug: paths[slug] for slug in paths if not client.fetch_dataset_status(slug)}
        resources = [
            *(f"the private dataset {slug}, with {descriptions[slug]}" for slug in paths),
            f"a version of the private notebook {client.notebook_url}",
            f"one submission of that version to {client.slug}",
        ]
        logger.warning("This creates in your Kaggle account:\n  %s", "\n  ".join(resources))
        if runtime_slug in paths:
            logger.info("Building the runtime.")
            runtime.build_runtime(requirements, runtime_path)
        for slug, path in paths.items():
            logger.info("Uploading %s (%s).", slug, format_size(path.stat().st_size))
            client.create_private_dataset(slug, path)
    for slug in descriptions:
        client.wait_for_dataset(slug, submitter.timeout_seconds)
    call = f"write_submission({client.slug!a}, {runtime_slug!a}, {models_slug!a})"
    source = f"{Path(script.__file__).read_text('utf-8')}\n\n{call}\n"
    return client.push_private_notebook(source, list(descriptions))


def _compute_solution_key(solution: FittedSolution, files: PackageFiles, submission: bytes) -> str:
    """Return a digest that identifies the files. Equal solutions may have unequal pickles."""
    digests = {
        name: digest_bytes(packaging.read_content(source))
        for name, source in files.items()
        if name not in (PICKLE_FILENAME, MANIFEST_FILENAME)
    }
    keys = [record.key for record in solution.predictor.records]
    return compute_digest(digests, keys, solution.settings, digest_bytes(submission))


def _describe_files(solution: FittedSolution, files: PackageFiles) -> str:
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


def _plan_inference(solution: FittedSolution, store: PredictionStore) -> inference.InferencePlan:
    """Return what the notebook reads from Kaggle. Raise if the solution cannot be uploaded."""
    paths = store.paths
    settings = solution.settings
    input_names = packaging.list_record_files(paths.root, solution.predictor.records)
    if names := [n for n in input_names if CREDENTIAL_NAME_PATTERN.fullmatch(Path(n).name)]:
        raise OofkitError(
            f"Your code reads {format_list(names)}, which may hold credentials, so nothing was "
            "uploaded. Stop reading it, or rename it if it holds none, and train again."
        )
    digests = list_ingested_digests(paths)
    fixed_names = (settings.train, settings.original)
    read_paths = [
        name
        for name in input_names
        if Path(name).name in digests and Path(name).name not in fixed_names
    ]
    imported_names = (n for n in store.recipe_files if Path(n).is_relative_to(paths.root))
    if names := sorted(list_input_files(paths.root, imported_names).keys() & read_paths):
        raise _make_frozen_file_error(names)
    join_names = [name for name in settings.side_filenames if name in digests]
    side_paths = [*read_paths, *(f"{paths.data_directory.name}/{name}" for name in join_names)]
    if names := [n for n in side_paths if digest_file(paths.root / n) != digests[Path(n).name]]:
        raise OofkitError(
            f"{format_list(names)} differs from the competition's file, which the notebook would "
            "read in its place. Nothing was uploaded. Give your version another name."
        )
    test_name = str(settings.test)
    table_names = filter(None, (test_name, settings.sample))
    checksums = {
        name: digests.get(name) or digest_file(paths.data_directory / name) for name in table_names
    }
    return inference.InferencePlan(checksums, join_names, read_paths)


def verify_bundle(
    archive_path: Path, solution: FittedSolution, plan: inference.InferencePlan, expected: bytes
) -> list[str]:
    """Run the archive as the notebook does, on substitute files, and return the imported modules.

    The run has an empty home directory and environment, and no network. It must write `expected`.
    """
    with tempfile.TemporaryDirectory(dir=archive_path.parent) as temporary_directory:
        directory = Path(temporary_directory)
        bundle_directory = directory / "bundle"
        with zipfile.ZipFile(archive_path) as archive:
            archive.extractall(bundle_directory)
        _write_substitute_files(solution, plan, directory / "mount")
        output_path = directory / "submission.csv"
        report_path = directory / "report.json"
        (directory / "home").mkdir()
        process = script.run_bundle(
            Path(sys.executable),
            [bundle_directory, directory / "mount", output_path, report_path],
            directory / "home",
            {name: os.environ[name] for name in INTERPRETER_VARIABLES if name in os.environ},
            capture_output=True,
        )
        if process.returncode:
            message = process.stderr.decode(errors="replace").strip()
            raise _make_verification_error(solution, message[-runtime.MAX_ERROR_LENGTH :])
        report = read_json(report_path)
        root = bundle_directory / ROOT_DIRECTORY_NAME
        read_paths = set(map(Path, report["input_files"]))
        if names := [name for name in plan.read_paths if root / name not in read_paths]:
            raise _make_frozen_file_error(names)
        if paths := [p for p in read_paths if p.is_file() and not p.is_relative_to(directory)]:
            raise _make_verification_error(
                solution, f"it reads {format_list(paths)}. Use a path relative to recipe.py."
            )
        if not _are_submissions_close(output_path.read_bytes(), expected):
            raise _make_verification_error(
                solution,
                "its predictions differ from the stored ones. Check that your code reads no "
                "environment variable, clock or unseeded random numbers, and train again.",
            )
        return list(report["modules"])


def _write_substitute_files(
    solution: FittedSolution, plan: inference.InferencePlan, mount_directory: Path
) -> None:
    """Copy the competition's files. The test rows are reversed if the sample has their ids."""
    settings = solution.settings
    root = solution.predictor.root
    mount_directory.mkdir()
    data_paths = [root / "data" / name for name in (*plan.checksums, *plan.join_names)]
    for path in (*data_paths, *(root / name for name in plan.read_paths)):
        shutil.copyfile(path, mount_directory / path.name)
    test = open_table(mount_directory / str(settings.test), settings).with_unnamed_column()
    is_read = any(Path(name).name == test.name for name in plan.read_paths)
    sample_path = mount_directory / str(settings.sample)
    is_text = {test.path.suffix, sample_path.suffix} <= {".csv", ".tsv"} and not settings.encoding
    if is_text and not is_read and inference.list_sample_ids(solution):
        frame = test.read(string_columns=test.columns).to_pandas()[::-1]
        frame = frame.rename(columns={UNNAMED_COLUMN: test.unnamed_header})
        frame.to_csv(test.path, sep=test.delimiter, index=False)
        with sample_path.open("a") as file:  # A blank line makes it count as replaced.
            file.write("\n")


def _are_submissions_close(*contents: bytes) -> bool:
    actual, expected = (pd.read_csv(io.BytesIO(item), keep_default_na=False) for item in contents)
    return actual.shape == expected.shape and all(
        are_predictions_close(actual[name].to_numpy(), column.to_numpy())
        if column.dtype.kind == "f" and actual[name].dtype.kind in "if"
        else actual[name].equals(column)
        for name, column in expected.items()
    )


def _make_frozen_file_error(names: list[str]) -> OofkitError:
    return OofkitError(
        f"Your code reads {format_list(names)} only on import or in fit(), so the notebook would "
        "miss the version of the hidden run. Nothing was uploaded. Read it inside a feature "
        "function, or if it never changes, read a copy under another name."
    )


def _make_verification_error(solution: FittedSolution, reason: str) -> OofkitError:
    return OofkitError(
        f"{solution.name} failed without your workspace, home directory, environment variables and "
        f"network, as it would on Kaggle, so nothing was uploaded: {reason}"
    )
