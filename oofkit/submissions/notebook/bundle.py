"""Archive the part of a workspace that predicts new rows, with oofkit's own source."""

import glob
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from oofkit.competition import CompetitionFiles
from oofkit.errors import OofkitError
from oofkit.file_io import read_json
from oofkit.store import PredictionRecord, PredictionStore
from oofkit.user_code import is_user_file

PACKAGE_DIRECTORY = Path(__file__).parents[2]
COMPRESSION_LEVEL = 1
MAX_ERROR_LENGTH = 600
INTERPRETER_VARIABLES = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "SYSTEMROOT")
# Runs the command line, and then writes the names of the top-level modules that it imported.
_TRACING_PROGRAM = """
import json, pathlib, runpy, sys
output_path = pathlib.Path(sys.argv.pop(1))
preloaded_names = set(sys.modules)
try:
    runpy.run_module("oofkit", run_name="__main__")
finally:
    names = {name.partition(".")[0] for name in sys.modules.keys() - preloaded_names}
    output_path.write_text(json.dumps(sorted(names)))
"""


def list_bundle_files(
    store: PredictionStore,
    record: PredictionRecord,
    models: list[PredictionRecord],
    data_files: CompetitionFiles,
) -> dict[str, Path | bytes]:
    """Return the content, by archive name, that predicts with `record` from the fitted `models`."""
    paths = store.paths
    records = collect_records(store, record)
    workspace_files = list_input_files(store, records, data_files)
    files: dict[str, Path | bytes] = dict(list_package_files())
    for item in records:
        directory = paths.predictions_directory / item.name
        # A member without weight keeps the ensemble current, and its saved models are not used.
        is_used = item.members or any(item.key == model.key for model in models)
        workspace_files += (directory / item.key).glob("**/*" if is_used else "*")
        order_name = (directory / "order.json").relative_to(paths.root).as_posix()
        files[f"workspace/{order_name}"] = json.dumps([item.key]).encode()
    for path in filter(Path.is_file, workspace_files):
        files[f"workspace/{path.relative_to(paths.root).as_posix()}"] = path
    return files


def list_input_files(
    store: PredictionStore, records: list[PredictionRecord], data_files: CompetitionFiles
) -> list[Path]:
    """Return the settings, folds, data, modules and other files that `records` depend on."""
    paths = store.paths
    candidates = [
        paths.settings_file,
        paths.inferred_settings_file,
        *paths.folds_directory.glob("*.npy"),
        *(paths.data_directory / name for name in data_files.used_names),
        *_find_user_modules(paths.root),
        *find_input_files(store, records),
    ]
    return sorted(set(filter(Path.is_file, candidates)))


def list_package_files() -> dict[str, Path]:
    """Return oofkit's own files, by their paths from the package's parent directory."""
    files = list_directory_files(PACKAGE_DIRECTORY)
    return {f"oofkit/{name}": path for name, path in files.items()}


def list_directory_files(directory: Path) -> dict[str, Path]:
    """Return the files under `directory` by relative POSIX path, without bytecode caches."""
    return {
        path.relative_to(directory).as_posix(): path
        for path in directory.rglob("*")
        if path.is_file() and path.parent.name != "__pycache__"
    }


def write_archive(files: Mapping[str, Path | bytes], archive_path: Path) -> None:
    """Write a zip archive whose bytes depend only on the names and contents of `files`."""
    with zipfile.ZipFile(archive_path, "w") as archive:
        for name, source in sorted(files.items()):
            content = source if isinstance(source, bytes) else source.read_bytes()
            archive.writestr(
                zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, COMPRESSION_LEVEL
            )


def verify_bundle(archive_path: Path, record_name: str, test_filename: str) -> list[str]:
    """Predict the public test file from the archive, and return the modules that this imported."""
    with tempfile.TemporaryDirectory(dir=archive_path.parent) as temporary_directory:
        directory = Path(temporary_directory)
        with zipfile.ZipFile(archive_path) as archive:
            archive.extractall(directory)
        modules_path = directory / "modules.json"
        arguments = [f"data/{test_filename}", "--name", record_name, "--output", "../output.csv"]
        process = subprocess.run(
            [sys.executable, "-P", "-c", _TRACING_PROGRAM, modules_path, "predict", *arguments],
            cwd=directory / "workspace",
            env=_make_notebook_environment(directory),
            capture_output=True,
            text=True,
            errors="replace",
        )
        if process.returncode:
            raise OofkitError(
                f"A copy of the workspace could not predict with {record_name}, without your home "
                "directory and environment variables, so nothing was "
                f"uploaded: {process.stderr.strip()[-MAX_ERROR_LENGTH:]}"
            )
        return list(read_json(modules_path))


def _make_notebook_environment(home: Path) -> dict[str, str]:
    """Return an environment without the user's caches and variables, as the notebook has."""
    inherited = {name: os.environ[name] for name in INTERPRETER_VARIABLES if name in os.environ}
    return inherited | {"HOME": str(home), "USERPROFILE": str(home), "HF_HUB_OFFLINE": "1"}


def collect_records(store: PredictionStore, record: PredictionRecord) -> list[PredictionRecord]:
    """Return `record` and its members, recursively."""
    current_records = store.get_current_records() if record.members else {}
    members = (current_records[name] for name in record.members)
    return [record, *(item for member in members for item in collect_records(store, member))]


def _find_user_modules(root: Path) -> Iterator[Path]:
    """Yield recipe.py and the workspace's modules that loading the recipe has imported."""
    for name, module in list(sys.modules.items()):
        path = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        if name != "__main__" and path.is_relative_to(root) and is_user_file(str(path)):
            yield path


def find_input_files(store: PredictionStore, records: list[PredictionRecord]) -> Iterator[Path]:
    """Yield the files that user code read for `records`. Refuse one outside the workspace."""
    root = store.paths.root
    for input_files in (store.recipe_files, *(record.input_files for record in records)):
        for name in input_files:
            matches = [name] if (root / name).is_file() else glob.glob(name, root_dir=root)  # noqa: PTH207
            for path in (root / match for match in matches):
                if ".." in path.parts or not path.is_relative_to(root):
                    raise OofkitError(
                        f"Your code reads {path}, which is outside the workspace. Move the file "
                        f"into {root}, read it by a path relative to recipe.py, and retrain."
                    )
                yield path
