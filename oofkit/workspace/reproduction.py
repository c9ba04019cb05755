"""Export a directory in which one command retrains a record from the raw data."""

import ast
import platform
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from oofkit import competition, features, submissions, training
from oofkit.metrics import Metric
from oofkit.store.records import PredictionRecord, RecordKind
from oofkit.user_code import is_user_file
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
    from oofkit.submissions import packaging

    store = context.store
    paths = store.paths
    # Members precede the ensembles that contain them.
    tree = _collect_records(store.get_current_records(), record)
    records = list({item.name: item for item in tree[::-1]}.values())
    data_files = competition.find_competition_files(paths, context.competition.settings)
    input_paths = [
        paths.settings_file,
        paths.inferred_settings_file,
        *paths.folds_directory.glob("*.npy"),
        *(paths.data_directory / name for name in data_files.used_names),
        *_find_user_modules(paths.root),
        *(path for r in records if r.kind == RecordKind.EXTERNAL for path in store.list_files(r)),
    ]
    names = [*store.recipe_files, *(name for item in records for name in item.input_files)]
    inputs = packaging.list_input_files(paths.root, [*map(str, input_paths), *names])
    module_paths = [paths.root / name for name in inputs if name.endswith(".py")]
    libraries = packaging.list_record_libraries(records) | {*_list_imports(module_paths)}
    files = {
        **{f"workspace/{name}": source for name, source in inputs.items()},
        **packaging.list_environment_files(libraries),
        "reproduce.py": SCRIPT_TEMPLATE,
        "README.md": _format_readme(record, records).encode(),
        "plan.pickle": features.serialize_pipeline(_build_plan(context, trainer, records, metric)),
        "expected-submission.csv": submissions.render_submission(
            context.competition, store.load(record)
        ),
    }
    return packaging.write_files(paths, output_directory, files)


def _collect_records(
    current_records: dict[str, PredictionRecord], record: PredictionRecord
) -> list[PredictionRecord]:
    """Return `record` and its members, recursively."""
    names = record.members | record.base_records
    trees = (_collect_records(current_records, current_records[name]) for name in names)
    return [record, *(item for tree in trees for item in tree)]


def _find_user_modules(root: Path) -> Iterator[Path]:
    """Yield recipe.py and the workspace's modules that loading the recipe has imported."""
    for name, module in list(sys.modules.items()):
        path = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        if name != "__main__" and path.is_relative_to(root) and is_user_file(str(path)):
            yield path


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


def _list_imports(module_paths: list[Path]) -> Iterable[str]:
    for path in module_paths:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]
