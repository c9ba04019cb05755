"""Export a directory in which one command retrains a record from the raw data."""

import ast
import importlib.metadata
import platform
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from oofkit import competition, features, submissions, training
from oofkit import store as predictions
from oofkit.metrics import Metric
from oofkit.store.records import PredictionRecord, RecordKind
from oofkit.workspace.context import WorkspaceContext

SCRIPT_TEMPLATE = Path(__file__).with_name("reproduce.py.txt")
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


def export_reproduction(
    context: WorkspaceContext,
    trainer: training.Trainer,
    record: PredictionRecord,
    output_directory: Path,
    metric: Metric | None = None,
) -> list[Path]:
    """Write the data, settings, code, pinned versions and script that retrain `record`.

    `metric` is the custom metric that was passed to `Workspace`, if any. Returns the files written.
    """
    store = context.store
    root = store.paths.root
    # Members precede the ensembles that contain them.
    records = list({r.name: r for r in submissions.collect_records(store, record)[::-1]}.values())
    data_files = competition.find_competition_files(store.paths, context.competition.settings)
    input_paths = submissions.list_input_files(store, records, data_files)
    for item in records:
        if item.kind == RecordKind.EXTERNAL:
            input_paths += store.list_files(item)
    files = {f"workspace/{path.relative_to(root).as_posix()}": path for path in input_paths}
    files |= submissions.list_package_files() | {"reproduce.py": SCRIPT_TEMPLATE}
    module_paths = [path for path in input_paths if path.suffix == ".py"]
    contents = {
        "README.md": _format_readme(record, records).encode(),
        "requirements.txt": _pin_requirements(records, module_paths).encode(),
        "plan.pickle": features.serialize_pipeline(_build_plan(context, trainer, records, metric)),
        "expected-submission.csv": submissions.render_submission(
            context.competition, store.load(record)
        ),
    }
    serializers: dict[str, Callable[[], bytes]] = {
        **{name: path.read_bytes for name, path in files.items()},
        **{name: partial(bytes, content) for name, content in contents.items()},
    }
    return predictions.write_exported_files(store.paths, output_directory, serializers)


def _build_plan(
    context: WorkspaceContext,
    trainer: training.Trainer,
    records: list[PredictionRecord],
    metric: Metric | None,
) -> dict[str, Any]:
    """Return what reproduce.py needs. A model that the recipe defines is referenced by name."""
    builder = training.EnsembleBuilder(context.competition, context.store)
    models: list[Any] = []
    ensembles = []
    for record in records:
        if record.kind == RecordKind.ENSEMBLE:
            definition = builder.load_definition(record)
            ensembles.append((record.name, list(record.members), *definition))
        elif record.kind == RecordKind.MODEL:
            is_in_recipe = record.name in context.recipe.models and trainer.matches_record(
                context.recipe.make_candidate(record.name), record
            )
            is_time_limited = record.candidate.get("time_limit_seconds")
            if is_in_recipe and not is_time_limited:
                models.append(record.name)
            else:
                models.append(training.rebuild_candidate(record, context.store.context, {}))
    return {"metric": metric, "models": models, "ensembles": ensembles, "name": records[-1].name}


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


def _pin_requirements(records: list[PredictionRecord], module_paths: list[Path]) -> str:
    """Pin the dependencies of oofkit, of the models and of the user's modules, transitively."""
    libraries = {*_list_imports(module_paths)} | {
        label.removeprefix("version of ")
        for record in records
        for label in record.key_components
        if label.startswith("version of ")
    }
    pins = _resolve_versions(["oofkit"])
    # Listing every distribution's modules takes a second, and most libraries are pinned already.
    if libraries := libraries - pins.keys() - sys.stdlib_module_names - {"oofkit"}:
        distributions = importlib.metadata.packages_distributions()
        installed_names = {name for names in distributions.values() for name in names}
        for library in libraries:
            pins |= _resolve_versions(distributions.get(library, installed_names & {library}))
    return "".join(f"{name}=={pins[name]}\n" for name in sorted(pins.keys() - {"oofkit"}))


def _resolve_versions(names: Iterable[str]) -> dict[str, str]:
    """Return the versions of the installed distributions among `names` and their dependencies."""
    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    pending = list(map(Requirement, names))
    pins: dict[str, str] = {}
    visited = set()
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        for extra in {"", *requirement.extras}:
            distribution = next(iter(importlib.metadata.distributions(name=name)), None)
            if distribution and (name, extra) not in visited:
                visited.add((name, extra))
                # A local version, such as +cpu, is not on the package index.
                pins[name] = distribution.version.partition("+")[0]
                dependencies = map(Requirement, distribution.requires or ())
                pending += (
                    d for d in dependencies if not d.marker or d.marker.evaluate({"extra": extra})
                )
    return pins


def _list_imports(module_paths: list[Path]) -> Iterable[str]:
    for path in module_paths:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]
