"""The files and the requirements of an exported solution, a notebook or a reproduction."""

import glob
import importlib.metadata
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from oofkit.errors import OofkitError, wrap_user_errors
from oofkit.features import TextEmbeddings, embeddings
from oofkit.features.serialization import serialize_pipeline
from oofkit.hashing import digest_bytes
from oofkit.models import MODELS
from oofkit.paths import WorkspacePaths
from oofkit.store import PredictionRecord, write_exported_files
from oofkit.submissions.solution import (
    MANIFEST_FILENAME,
    PICKLE_FILENAME,
    ROOT_DIRECTORY_NAME,
    FittedSolution,
)
from oofkit.training.predictor import HUB_CACHE_NAME, Predictor, SavedModel
from oofkit.training.reproduction import get_versions, list_libraries

PACKAGE_DIRECTORY = Path(__file__).parents[1]

type PackageFiles = Mapping[str, Path | bytes]
"""The source or the content of each file, by its relative POSIX path."""


def list_solution_files(solution: FittedSolution) -> dict[str, Path | bytes]:
    """Return the files that `load_solution` reads, with pinned requirements and oofkit itself."""
    predictor = solution.predictor
    root = predictor.root
    records = [model.record for model in predictor.models]
    exported = replace(solution, predictor=replace(predictor, is_exported=True))
    with wrap_user_errors(f"Pickling the solution {solution.name}"):
        content = serialize_pipeline(exported, root)
    libraries = list_solution_libraries(solution)
    manifest = {
        "name": solution.name,
        "checksum": digest_bytes(content),
        "versions": get_versions(libraries),
    }
    root_files = list_input_files(root, (name for r in records for name in r.input_files))
    root_files |= _list_weight_files(predictor)
    return {
        MANIFEST_FILENAME: json.dumps(manifest, indent=1).encode(),
        PICKLE_FILENAME: content,
        **{f"{ROOT_DIRECTORY_NAME}/{name}": source for name, source in root_files.items()},
        **list_environment_files(libraries),
    }


def list_solution_libraries(solution: FittedSolution) -> set[str]:
    """Return the modules and distributions that the models and the user's code need."""
    predictor = solution.predictor
    libraries = list_record_libraries(model.record for model in predictor.models)
    if any(_list_embeddings(predictor, model) for model in predictor.models):
        libraries |= {*embeddings.REQUIRED_MODULES}
    return libraries


def list_record_libraries(records: Iterable[PredictionRecord]) -> set[str]:
    """Return the modules and distributions whose versions the cache keys of `records` cover."""
    return list_libraries(label for record in records for label in record.key_components)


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


def list_input_files(root: Path, names: Iterable[str]) -> dict[str, Path | bytes]:
    """Return the files that paths or glob patterns name. Refuse one outside the workspace."""
    files: dict[str, Path | bytes] = {}
    for name in names:
        matches = [name] if (root / name).is_file() else glob.glob(name, root_dir=root)  # noqa: PTH207
        for path in (root / match for match in matches):
            if ".." in path.parts or not path.is_relative_to(root):
                raise OofkitError(
                    f"Your code reads {path}, which is outside the workspace. Move the file "
                    f"into {root}, read it by a path relative to recipe.py, and retrain."
                )
            if path.is_file():
                files[path.relative_to(root).as_posix()] = path
    return files


def write_files(paths: WorkspacePaths, directory: Path, files: PackageFiles) -> list[Path]:
    """Write `files` into `directory`, where only an earlier export is replaced."""
    serializers: dict[str, Callable[[], bytes]] = {
        name: partial(read_content, source) for name, source in files.items()
    }
    return write_exported_files(paths, directory, serializers)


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


def _list_embeddings(predictor: Predictor, model: SavedModel) -> list[TextEmbeddings]:
    options = predictor.load_object(model.shared_pipeline).config.options
    return [option for option in options if isinstance(option, TextEmbeddings)]


def _list_weight_files(predictor: Predictor) -> dict[str, Path | bytes]:
    """Return the pretrained weights in use. Those from Hugging Face keep its cache's layout."""
    files: dict[str, Path | bytes] = {}
    for model in predictor.models:
        for path in _iterate_weight_paths(predictor, model):
            snapshot = next((p for p in path.parents if p.parent.name == "snapshots"), None)
            if snapshot is None:
                files |= list_input_files(predictor.root, [str(path.absolute())])
                continue
            repository = snapshot.parents[1]
            directory = f"{HUB_CACHE_NAME}/{repository.name}"
            files[f"{directory}/{path.relative_to(repository).as_posix()}"] = path
            files[f"{directory}/refs/main"] = snapshot.name.encode()
    return files


def _iterate_weight_paths(predictor: Predictor, model: SavedModel) -> Iterator[Path]:
    for option in _list_embeddings(predictor, model):
        yield from option.fetch_files()
    if model_class := MODELS.get(model.record.method):
        # The pickle names its checkpoint, and loading it here would import the model's library.
        paths = model_class.list_weight_files()
        yield from (path for path in paths if path.name.encode() in model.fold_pipelines[0])
