"""The files and the requirements of an exported solution, a notebook or a reproduction."""

import ast
import glob
import importlib.metadata
import json
import platform
import sys
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from oofkit.competition import find_competition_files
from oofkit.errors import OofkitError, wrap_user_errors
from oofkit.features import TextEmbeddings, embeddings
from oofkit.features.serialization import serialize_pipeline
from oofkit.hashing import digest_bytes
from oofkit.metrics import Metric
from oofkit.models import MODELS, Candidate
from oofkit.paths import WorkspacePaths
from oofkit.store import PredictionRecord, RecordKind, write_exported_files
from oofkit.submissions.csv_writer import render_submission
from oofkit.submissions.solution import (
    MANIFEST_FILENAME,
    PICKLE_FILENAME,
    ROOT_DIRECTORY_NAME,
    FittedSolution,
)
from oofkit.training import EnsembleBuilder, Trainer
from oofkit.training.predictor import HUB_CACHE_NAME, Predictor
from oofkit.training.reproduction import get_versions, list_libraries, rebuild_candidate
from oofkit.user_code import is_user_file

PACKAGE_DIRECTORY = Path(__file__).parents[1]
COMPRESSION_LEVEL = 1  # Higher levels take several times as long, and gain little on pickles.
README_TEMPLATE = """\
# Reproduction of {record.name}

Cross-validated {record.cv_score}. With Python {python_version}, in a new environment:

    pip install -r requirements.txt
    python reproduce.py

This trains the records below from `workspace/data/`, writes `workspace/submission.csv`, and
compares it with `expected-submission.csv`. It runs `workspace/recipe.py` and `plan.pickle`, so run
it only if you trust its source. External predictions are copied, because they have no model.

| Record | Method | Weight | Parameters |
| --- | --- | --- | --- |
{rows}
"""

type PackageFiles = Mapping[str, Path | bytes]
"""The source or the content of each file, by its relative POSIX path."""


def list_solution_files(solution: FittedSolution) -> dict[str, Path | bytes]:
    """Return the files that `load_solution` reads, with pinned requirements and oofkit itself."""
    predictor = solution.predictor
    root = predictor.root
    exported = replace(solution, predictor=replace(predictor, is_exported=True))
    with wrap_user_errors(f"Pickling the solution {solution.name}"):
        content = serialize_pipeline(exported, root)
    libraries = list_solution_libraries(solution)
    manifest = {
        "name": solution.name,
        "checksum": digest_bytes(content),
        "versions": get_versions(libraries),
    }
    root_files = list_record_files(root, predictor.records) | _list_weight_files(predictor)
    return {
        MANIFEST_FILENAME: json.dumps(manifest, indent=1).encode(),
        PICKLE_FILENAME: content,
        **{f"{ROOT_DIRECTORY_NAME}/{name}": source for name, source in root_files.items()},
        **list_environment_files(libraries),
    }


def list_reproduction_files(
    trainer: Trainer,
    record: PredictionRecord,
    recipe_models: list[Candidate],
    metric: Metric | None,
) -> PackageFiles:
    """Return the data, settings, code, pinned versions and script that retrain `record`.

    `metric` is the custom metric that was passed to `Workspace`, if any.
    """
    competition = trainer.competition
    store = trainer.store
    paths = store.paths
    records = _collect_records(store.get_current_records(), record)
    data_files = find_competition_files(paths, competition.settings)
    input_paths = [
        paths.settings_file,
        paths.inferred_settings_file,
        *paths.folds_directory.glob("*.npy"),
        *(paths.data_directory / name for name in data_files.used_names),
        *_find_user_modules(paths.root),
        *(path for r in records if r.kind == RecordKind.EXTERNAL for path in store.list_files(r)),
    ]
    inputs = list_input_files(paths.root, [*map(str, input_paths), *store.recipe_files])
    inputs |= list_record_files(paths.root, records)
    # Training downloads pretrained weights again.
    inputs = {name: inputs[name] for name in inputs if not name.startswith(HUB_CACHE_NAME)}
    imports = _list_imports(paths.root / name for name in inputs if name.endswith(".py"))
    plan = _build_plan(trainer, records, recipe_models) | {"metric": metric, "name": record.name}
    return {
        **{f"workspace/{name}": source for name, source in inputs.items()},
        **list_environment_files({*list_libraries(*(r.key_components for r in records)), *imports}),
        "reproduce.py": Path(__file__).with_name("reproduce.py.txt"),
        "README.md": _format_readme(record, records).encode(),
        "plan.pickle": serialize_pipeline(plan, paths.root),
        "expected-submission.csv": render_submission(competition, store.load(record)),
    }


def list_solution_libraries(solution: FittedSolution) -> set[str]:
    """Return the modules and distributions that the models and the user's code need."""
    predictor = solution.predictor
    libraries = list_libraries(*(record.key_components for record in predictor.records))
    return libraries | set(embeddings.REQUIRED_MODULES if _list_embeddings(predictor) else ())


def list_environment_files(libraries: Iterable[str]) -> dict[str, Path | bytes]:
    """Return oofkit's own files, and a requirements.txt for it and for `libraries`."""
    pins = pin_distributions(["oofkit", *find_distributions(libraries)])
    files = list_directory_files(PACKAGE_DIRECTORY)
    return {
        "requirements.txt": "".join(f"{pin}\n" for pin in pins).encode(),
        **{f"oofkit/{name}": path for name, path in files.items()},
    }


def list_directory_files(directory: Path) -> dict[str, Path]:
    """Return the files under `directory` by relative POSIX path, without bytecode caches."""
    return {
        path.relative_to(directory).as_posix(): path
        for path in directory.rglob("*")
        if path.is_file() and path.parent.name != "__pycache__"
    }


def list_record_files(root: Path, records: Iterable[PredictionRecord]) -> dict[str, Path | bytes]:
    """Return the files that the user's code read for `records`."""
    return list_input_files(root, (name for record in records for name in record.input_files))


def list_input_files(root: Path, names: Iterable[str]) -> dict[str, Path | bytes]:
    """Return the files that paths or glob patterns name. Refuse one outside the workspace.

    Files from Hugging Face's cache keep its layout, under `HUB_CACHE_NAME`.
    """
    files: dict[str, Path | bytes] = {}
    for name in names:
        matches = [name] if (root / name).is_file() else glob.glob(name, root_dir=root)  # noqa: PTH207
        for path in (root / match for match in matches):
            snapshot = next((p for p in path.parents if p.match("models--*/snapshots/*")), None)
            if snapshot and path.is_file():
                repository = snapshot.parents[1]
                directory = f"{HUB_CACHE_NAME}/{repository.name}"
                files[f"{directory}/{path.relative_to(repository).as_posix()}"] = path
                files[f"{directory}/refs/main"] = snapshot.name.encode()
            elif ".." in path.parts or not path.is_relative_to(root):
                raise OofkitError(
                    f"Your code reads {path}, which is outside the workspace. Move the file "
                    f"into {root}, read it by a path relative to recipe.py, and retrain."
                )
            elif path.is_file():
                files[path.relative_to(root).as_posix()] = path
    return files


def write_files(paths: WorkspacePaths, directory: Path, files: PackageFiles) -> list[Path]:
    """Write `files` into `directory`, where only an earlier export is replaced."""
    serializers = {name: partial(read_content, source) for name, source in files.items()}
    return write_exported_files(paths, directory, serializers)


def write_archive(files: PackageFiles, archive_path: Path) -> None:
    """Write a zip archive whose bytes depend only on the names and contents of `files`."""
    with zipfile.ZipFile(archive_path, "w") as archive:
        for name, source in sorted(files.items()):
            archive.writestr(
                zipfile.ZipInfo(name), read_content(source), zipfile.ZIP_DEFLATED, COMPRESSION_LEVEL
            )


def read_content(source: Path | bytes) -> bytes:
    """Return the content of a value of `PackageFiles`."""
    return source if isinstance(source, bytes) else source.read_bytes()


def find_distributions(libraries: Iterable[str]) -> set[str]:
    """Return the installed distributions that are, or that provide, the top-level `libraries`."""
    libraries = set(libraries) - sys.stdlib_module_names - {"oofkit"}
    names = {name for name in libraries if _find_distribution(name)}
    # Listing every distribution's modules takes a second, and most are named as their module.
    if modules := {name for name in libraries - names if name.isidentifier()}:
        distributions = importlib.metadata.packages_distributions()
        names |= {name for module in modules for name in distributions.get(module, ())}
    return names


def pin_distributions(names: Iterable[str]) -> list[str]:
    """Return `NAME==VERSION` for the installed ones of `names` and of their dependencies."""
    pending = list(map(Requirement, names))
    versions = {}
    visited = set()
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        for extra in {"", *requirement.extras}:
            if (name, extra) not in visited and (distribution := _find_distribution(name)):
                visited.add((name, extra))
                # A local version, such as +cpu, is not on the package index.
                versions[name] = distribution.version.partition("+")[0]
                dependencies = map(Requirement, distribution.requires or ())
                pending += (
                    d for d in dependencies if not d.marker or d.marker.evaluate({"extra": extra})
                )
    return [f"{name}=={version}" for name, version in sorted(versions.items()) if name != "oofkit"]


def _find_distribution(name: str) -> importlib.metadata.Distribution | None:
    return next(iter(importlib.metadata.distributions(name=name)), None)


def _list_embeddings(predictor: Predictor) -> list[TextEmbeddings]:
    pipelines = (predictor.load_object(model.shared_pipeline) for model in predictor.models)
    options = (option for pipeline in pipelines for option in pipeline.config.options)
    return [option for option in options if isinstance(option, TextEmbeddings)]


def _list_weight_files(predictor: Predictor) -> dict[str, Path | bytes]:
    """Return the pretrained weights in use."""
    paths = [path for option in _list_embeddings(predictor) for path in option.fetch_files()]
    for model in predictor.models:
        if model_class := MODELS.get(model.record.method):
            # The pickle names its checkpoint, and loading it here would import the model's library.
            checkpoints = model_class.list_weight_files(model.record.effective_params)
            paths += (path for path in checkpoints if path.name.encode() in model.fold_pipelines[0])
    return list_input_files(predictor.root, (str(path.absolute()) for path in paths))


def _collect_records(
    current_records: dict[str, PredictionRecord], record: PredictionRecord
) -> list[PredictionRecord]:
    """Return the distinct members of `record`, recursively, and then `record` itself."""
    names = record.members | record.base_records
    trees = (_collect_records(current_records, current_records[name]) for name in names)
    return [*{item.name: item for tree in trees for item in tree}.values(), record]


def _find_user_modules(root: Path) -> Iterator[Path]:
    """Yield recipe.py and the workspace's modules that loading the recipe has imported."""
    for name, module in list(sys.modules.items()):
        path = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        if name != "__main__" and path.is_relative_to(root) and is_user_file(str(path)):
            yield path


def _build_plan(
    trainer: Trainer, records: list[PredictionRecord], recipe_models: list[Candidate]
) -> dict[str, Any]:
    """Return what reproduce.py trains. A model that the recipe defines is referenced by name."""
    builder = EnsembleBuilder(trainer.competition, trainer.store)
    models: list[Any] = []
    ensembles = []
    for record in records:
        if record.kind == RecordKind.ENSEMBLE:
            ensembles.append((record.name, list(record.members), *builder.load_definition(record)))
        elif record.kind == RecordKind.MODEL:
            candidates = (c for c in recipe_models if c.name == record.name and not c.seconds)
            if any(trainer.matches_record(candidate, record) for candidate in candidates):
                models.append(record.name)
            else:
                models.append(rebuild_candidate(record, trainer.store.context, {}))
    return {"models": models, "ensembles": ensembles}


def _format_readme(record: PredictionRecord, records: list[PredictionRecord]) -> str:
    rows = []
    for item in records:
        weight = f"{record.weights[item.name]:.3g}" if item.name in record.weights else ""
        params = item.params | item.effective_params
        text = ", ".join(f"{name}={value}" for name, value in params.items())
        rows.append(f"| {item.name} | {item.method} | {weight} | {text} |")
    return README_TEMPLATE.format(
        record=record, python_version=platform.python_version(), rows="\n".join(rows)
    )


def _list_imports(module_paths: Iterable[Path]) -> Iterator[str]:
    for path in module_paths:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]
