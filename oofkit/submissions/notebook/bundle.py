"""Archive a solution for the notebook, and refuse one that the hidden run would get wrong."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pandas as pd

from oofkit.competition import list_ingested_digests, open_table
from oofkit.competition.readers import UNNAMED_COLUMN
from oofkit.errors import OofkitError, format_list
from oofkit.file_io import read_json
from oofkit.hashing import digest_file
from oofkit.store import PredictionStore
from oofkit.submissions.notebook import inference, script
from oofkit.submissions.packaging import PackageFiles, list_input_files, read_content
from oofkit.submissions.solution import ROOT_DIRECTORY_NAME, FittedSolution
from oofkit.training.predictor import are_predictions_close

COMPRESSION_LEVEL = 1  # Higher levels take several times as long, and gain little on pickles.
MAX_ERROR_LENGTH = 600  # The last frames and the message of a traceback.
INTERPRETER_VARIABLES = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "SYSTEMROOT")
CREDENTIAL_NAME_PATTERN = re.compile(
    r"\.env(\..*|rc)?|.*\.(env|pem|key|p12|pfx)|[._]netrc|\.pypirc|\.pgpass|kaggle\.json"
    r"|id_(rsa|ecdsa|ed25519)"
    r"|(.*[._ -])?(credentials?|secrets?|passwords?|token|api[_-]?keys?|service[_-]account)"
    r"(\.(json|toml|ya?ml|ini|cfg|txt|py))?",
    re.IGNORECASE,
)


def plan_inference(solution: FittedSolution, store: PredictionStore) -> inference.InferencePlan:
    """Return what the notebook reads from Kaggle. Raise if the solution cannot be uploaded."""
    paths = store.paths
    settings = solution.settings
    records = [model.record for model in solution.predictor.models]
    input_names = list_input_files(paths.root, (n for r in records for n in r.input_files))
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
    if names := [name for name in read_paths if name in _list_recipe_files(store)]:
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


def write_archive(files: PackageFiles, archive_path: Path) -> None:
    """Write a zip archive whose bytes depend only on the names and contents of `files`."""
    with zipfile.ZipFile(archive_path, "w") as archive:
        for name, source in sorted(files.items()):
            archive.writestr(
                zipfile.ZipInfo(name), read_content(source), zipfile.ZIP_DEFLATED, COMPRESSION_LEVEL
            )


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
        mount_directory = directory / "mount"
        _write_substitute_files(solution, plan, mount_directory)
        output_path = directory / "submission.csv"
        report_path = directory / "report.json"
        (directory / "home").mkdir()
        inherited = {name: os.environ[name] for name in INTERPRETER_VARIABLES if name in os.environ}
        arguments = [mount_directory, output_path, report_path]
        process = subprocess.run(
            script.make_command(Path(sys.executable), bundle_directory, arguments),
            cwd=directory / "home",
            env=inherited | script.make_environment(directory / "home"),
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if process.returncode:
            raise _make_verification_error(solution, process.stderr.strip()[-MAX_ERROR_LENGTH:])
        report = read_json(report_path)
        root = bundle_directory / ROOT_DIRECTORY_NAME
        read_paths = set(map(Path, report["input_files"]))
        if names := [name for name in plan.read_paths if root / name not in read_paths]:
            raise _make_frozen_file_error(names)
        if paths := [p for p in read_paths if p.is_file() and not p.is_relative_to(directory)]:
            raise _make_verification_error(
                solution, f"it reads {format_list(paths)}. Use a path relative to recipe.py."
            )
        (directory / "expected.csv").write_bytes(expected)
        if not _are_submissions_close(output_path, directory / "expected.csv"):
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


def _are_submissions_close(path: Path, expected_path: Path) -> bool:
    actual, expected = (pd.read_csv(item, keep_default_na=False) for item in (path, expected_path))
    return actual.shape == expected.shape and all(
        are_predictions_close(actual[name].to_numpy(), column.to_numpy())
        if column.dtype.kind == "f" and actual[name].dtype.kind in "if"
        else actual[name].equals(column)
        for name, column in expected.items()
    )


def _list_recipe_files(store: PredictionStore) -> PackageFiles:
    root = store.paths.root
    return list_input_files(root, (n for n in store.recipe_files if Path(n).is_relative_to(root)))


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
