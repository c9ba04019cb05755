"""The Typer application. A command parses options, calls `Workspace` once and prints the result."""

import ast
import json
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from time import monotonic
from typing import Annotated, Any, Literal, override

import typer

import oofkit
import oofkit.models
from oofkit import execution, submissions
from oofkit.errors import OofkitError, is_disk_full
from oofkit.formatting import format_command, format_size, sanitize_text
from oofkit.paths import WorkspacePaths

Directory = Annotated[Path, typer.Option("--dir", help="The workspace directory.")]
Name = Annotated[str, typer.Option(help="The name on the leaderboard.", show_default=False)]
Members = Annotated[
    list[str] | None, typer.Argument(help="Records to combine; all eligible ones by default.")
]
Device = Annotated[
    str, typer.Option(help="cpu, or cuda for XGBoost, CatBoost, RealMLP, TabM and TabICL.")
]
Cluster = Annotated[str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler to fit on.")]
RecordOption = Annotated[str | None, typer.Option(help="A record; the selection by default.")]
OutputDirectory = Annotated[Path, typer.Argument(help="The directory to write to.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

app = typer.Typer(
    help="From a tabular Kaggle competition to a scored submission. Begin with: oofkit run titanic",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback(invoke_without_command=True)
def _print_version(
    version: Annotated[bool, typer.Option("--version", help="Print the version and exit.")] = False,
) -> None:
    if version:
        from importlib import metadata

        print(f"oofkit {metadata.version('oofkit')}")
        raise typer.Exit


class _StderrHandler(logging.Handler):
    @override
    def emit(self, record: logging.LogRecord) -> None:
        # The progress bar replaces sys.stderr while it is displayed, so look it up on each call.
        print(sanitize_text(record.getMessage()), file=sys.stderr, flush=True)


def run_application() -> None:
    """Run the command in `sys.argv`, and exit with a one-line message on an expected error."""
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    logger = logging.getLogger("oofkit")
    logger.handlers = [_StderrHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    try:
        app()
    except OofkitError as error:
        sys.exit(f"Error: {sanitize_text(str(error))}")
    except MemoryError:
        sys.exit(
            "Error: Out of memory. Finished folds are kept; free some memory and run it again."
        )
    except OSError as error:
        next_step = "Check that path"
        if is_disk_full(error):
            next_step = "Finished folds are kept; free some disk space"
        location = f": {error.filename}" if error.filename else ""
        sys.exit(f"Error: {error.strerror or error}{location}. {next_step}, and run it again.")


def _parse_assignments(
    option: str, assignments: list[str] | None, parse_value: Callable[[str], Any]
) -> dict[str, Any] | None:
    """Parse each NAME=VALUE of a repeated `option`. Return None if it was not given."""
    values = {}
    for assignment in assignments or ():
        name, equals_sign, text = assignment.partition("=")
        if not (name and equals_sign):
            raise OofkitError(f"{option} must be NAME=VALUE; got {assignment!r}.")
        values[name] = parse_value(text)
    return values or None


def _parse_search_range(text: str) -> tuple[Any, ...] | list[Any]:
    """Parse LOW..HIGH into a range, or A,B into a list of choices."""
    if ".." in text:
        return tuple(map(_parse_literal, text.split("..")))
    return [_parse_literal(choice) for choice in text.split(",")]


def _parse_literal(text: str) -> Any:
    """Parse a Python literal, `true` or `false`. Any other value is a string."""
    try:
        return ast.literal_eval(text.capitalize() if text in ("true", "false") else text)
    except ValueError, SyntaxError:
        return text


def _print_lines(*values: object) -> None:
    """Print each value on its own line, without control characters."""
    for value in values:
        print(sanitize_text(str(value)), flush=True)


def _suggest_command(command: str, directory: Path) -> str:
    """Return a command line for the workspace `directory` that can be pasted into a shell."""
    cwd = Path.cwd()
    if directory == cwd:
        return format_command("oofkit", command)
    path = directory.relative_to(cwd) if directory.is_relative_to(cwd) else directory
    return format_command("oofkit", command, "--dir", path)


# Fetching and training

MAX_PRINTED_RECORDS = 12  # With the summary, about one screen.
SOURCE_HELP = "A competition's slug or URL, or a directory or zip of its files."
MODEL_HELP = "A name from `oofkit models`, your recipe or the leaderboard."


NewDirectory = Annotated[
    Path | None, typer.Option("--dir", help="The workspace directory; ./SLUG by default.")
]
Metric = Annotated[str | None, typer.Option(help="Such as auc, logloss, accuracy, rmse or map@3.")]
Target = Annotated[list[str] | None, typer.Option(help="The target, if it cannot be inferred.")]
Id = Annotated[str | None, typer.Option(help="The id column, if it cannot be inferred.")]
Params = Annotated[
    list[str] | None,
    typer.Option("--param", "-p", metavar="NAME=VALUE", help="A hyperparameter; repeat for more."),
]


@app.command("run")
def run_competition(
    source: Annotated[str | None, typer.Argument(help=SOURCE_HELP)] = None,
    directory: NewDirectory = None,
    metric: Metric = None,
    time: Annotated[str | None, typer.Option(help="The total search time: 90s, 10m or 2h.")] = None,
    models: Annotated[str | None, typer.Option(metavar="A,B", help="Train only these.")] = None,
    plan: Annotated[str | None, typer.Option(help="A fixed plan, such as blend-climb.")] = None,
    submit: Annotated[bool, typer.Option("--submit", help="Also upload it to Kaggle.")] = False,
    target: Target = None,
    id: Id = None,
    device: Device = "cpu",
    cluster: Cluster = None,
) -> None:
    """Fetch, train, ensemble and write submission.csv."""
    start_time = monotonic()
    if source and time and not cluster:
        execution.preload_workers()
    workspace = oofkit.Workspace.create(
        source, directory, metric=metric, target=target, id=id, device=device, cluster=cluster
    )
    submission_file = WorkspacePaths(workspace.path).submission_file
    names = None if models is None else [name.strip() for name in models.split(",")]
    try:
        selection = workspace.run(time=time, models=names, plan=plan, started=start_time)
    except KeyboardInterrupt:
        _print_lines("\nStopped. Finished folds are kept, and the same command resumes from them.")
        if submission_file.exists():
            _print_lines(f"The best so far is in {submission_file}.")
        raise
    leaderboard = workspace.board()
    unlisted = leaderboard[MAX_PRINTED_RECORDS:]
    leaderboard[MAX_PRINTED_RECORDS:] = [r for r in unlisted if r.name == selection.record.name]
    _print_lines("", leaderboard, "", selection, f"Wrote {submission_file}.")
    if submit:
        _print_submission(workspace.submit())
    else:
        submit_command = _suggest_command("submit", workspace.path)
        report_command = _suggest_command("report", workspace.path)
        _print_lines(f"Next: `{submit_command}` uploads it, and `{report_command}` explains it.")


@app.command("download")
def download_competition(
    source: Annotated[str, typer.Argument(help=SOURCE_HELP)],
    directory: NewDirectory = None,
    metric: Metric = None,
    target: Target = None,
    id: Id = None,
) -> None:
    """Create a workspace, without training."""
    workspace = oofkit.Workspace.create(source, directory, metric=metric, target=target, id=id)
    _print_lines(f"The files are in {WorkspacePaths(workspace.path).data_directory}.")
    logging.getLogger("oofkit").info("\n".join(workspace.competition.summary))
    _print_lines(f"Next: `{_suggest_command('run', workspace.path)}`.")


@app.command("train")
def train_models(
    models: Annotated[list[str], typer.Argument(help=MODEL_HELP)],
    directory: Directory = Path(),
    name: Name = "",
    param: Params = None,
    seed: Annotated[int | None, typer.Option(help="The first seed.")] = None,
    seeds: Annotated[int | None, typer.Option(help="Average this many seeds.")] = None,
    start_from: Annotated[
        str | None, typer.Option(help="Boost from this model's or record's margin.")
    ] = None,
    meta_feature: Annotated[
        list[str] | None, typer.Option(help="Add this record's predictions as features.")
    ] = None,
    refit: Annotated[
        bool, typer.Option("--refit", help="Predict test with a refit on all rows.")
    ] = False,
    target_transform: Annotated[
        str | None, typer.Option(help="binned; for a survival target, two-part, cox or aft.")
    ] = None,
    pseudo_labels: Annotated[
        bool, typer.Option("--pseudo-labels", help="Also train each fold on its test predictions.")
    ] = False,
    device: Device = "cpu",
    cluster: Cluster = None,
) -> None:
    """Train models on the shared folds, and report what they add to the ensemble."""
    options: dict[str, Any] = {
        "name": name or None,
        "params": _parse_assignments("--param", param, _parse_literal),
        "seed": seed,
        "seeds": seeds,
        "start_from": start_from,
        "meta_features": meta_feature or None,
        "refit": refit or None,
        "target_transform": target_transform,
        "pseudo_labels": pseudo_labels or None,
    }
    options = {key: value for key, value in options.items() if value is not None}
    names = [model for argument in models for model in argument.split(",")]
    if options and len(names) > 1:
        raise OofkitError("Options such as --name and --param apply to one model at a time.")
    workspace = oofkit.Workspace(directory, device=device, cluster=cluster)
    results = [workspace.train(names[0], **options)] if options else workspace.train_all(names)
    _print_lines(*results)


@app.command("tune")
def tune_model(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    directory: Directory = Path(),
    trials: Annotated[
        int, typer.Option(help="The total trial count; a larger one resumes the study.")
    ] = 30,
    time: Annotated[str | None, typer.Option(help="A time limit for the trials.")] = None,
    keep: Annotated[int, typer.Option(help="How many of the best trials to store.")] = 3,
    space: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=RANGE", help="Search LOW..HIGH, or the choices A,B; repeatable."
        ),
    ] = None,
    device: Device = "cpu",
    cluster: Cluster = None,
) -> None:
    """Tune a model's hyperparameters with Optuna."""
    workspace = oofkit.Workspace(directory, device=device, cluster=cluster)
    search_space = _parse_assignments("--space", space, _parse_search_range)
    _print_lines(workspace.tune(model, trials=trials, time=time, keep=keep, space=search_space))


@app.command("ablate")
def ablate_features(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    names: Annotated[
        list[str] | None, typer.Argument(help="Columns or steps to drop; all by default.")
    ] = None,
    directory: Directory = Path(),
    steps: Annotated[
        bool, typer.Option("--steps", help="Drop feature steps rather than columns.")
    ] = False,
) -> None:
    """Measure the effect of dropping each column or feature step."""
    _print_lines(oofkit.Workspace(directory).ablate(model, names, steps=steps))


@app.command("recipe")
def write_recipe(directory: Directory = Path()) -> None:
    """Write a starter recipe.py for your own features, models and metric."""
    workspace = oofkit.Workspace(directory)
    command = _suggest_command("run", workspace.path)
    _print_lines(f"{workspace.write_recipe()} is ready. Edit it, and then run `{command}`.")


@app.command("models")
def list_models() -> None:
    """List the built-in models."""
    for name, description in oofkit.models.describe_models().items():
        _print_lines(f"{name:<19}{description}")


# External predictions and ensembles


Space = Annotated[
    Literal["plain", "logit", "rank"],
    typer.Option(help="Average the predictions, their logits or their ranks."),
]
Negative = Annotated[bool, typer.Option(help="Allow negative weights.")]


@app.command("add")
def add_predictions(
    paths: Annotated[
        list[str],
        typer.Argument(help=".npy, CSV or Parquet files, directories, or a Kaggle notebook's URL."),
    ],
    directory: Directory = Path(),
    trust: Annotated[
        bool, typer.Option("--trust", help="Skip the checks that exclude suspicious predictions.")
    ] = False,
) -> None:
    """Import external out-of-fold and test predictions."""
    results = oofkit.Workspace(directory).add(*paths, trust=trust)
    _print_lines(*results)
    if not any(result.record for result in results):
        raise OofkitError("Nothing was added.")


@app.command("blend")
def blend_records(
    members: Annotated[
        list[str] | None, typer.Argument(help="Records, each as NAME or NAME=WEIGHT.")
    ] = None,
    directory: Directory = Path(),
    space: Space = "plain",
    name: Name = "",
    test_only: Annotated[
        Path | None, typer.Option(help="Blend in a file that has no OOF predictions.")
    ] = None,
    weight: Annotated[float | None, typer.Option(help="The weight of that file.")] = None,
) -> None:
    """Average prediction sets, with equal or given weights."""
    if test_only or weight is not None:
        member, *other_members = members or [""]
        if test_only is None or weight is None or other_members:
            raise OofkitError("Give --test-only FILE with --weight, and at most one record.")
        workspace = oofkit.Workspace(directory)
        _print_lines(workspace.blend_test_only(test_only, weight, member, name=name or "test-only"))
        return
    has_weights = any("=" in member for member in members or ())
    weights = dict(map(_parse_weight, members or ())) if has_weights else None
    _print_lines(oofkit.Workspace(directory).blend(weights or members, space=space, name=name))


def _parse_weight(member: str) -> tuple[str, float]:
    name, _, weight = member.rpartition("=")
    try:
        return name, float(weight if name else "")
    except ValueError:
        raise OofkitError(
            f"Write each weight as a number, as in lightgbm=0.7; got {member!r}."
        ) from None


@app.command("climb")
def run_hill_climbing(
    members: Members = None,
    directory: Directory = Path(),
    steps: Annotated[int, typer.Option(help="The number of greedy selection steps.")] = 100,
    negative: Negative = False,
    space: Space = "plain",
    stop_early: Annotated[
        bool, typer.Option("--stop-early", help="Stop once no step improves the score.")
    ] = False,
    name: Name = "",
) -> None:
    """Weight prediction sets by hill climbing."""
    result = oofkit.Workspace(directory).climb(
        members, name=name, steps=steps, negative=negative, space=space, stop_early=stop_early
    )
    _print_lines(result)


@app.command("linear")
def fit_linear_stack(
    members: Members = None,
    directory: Directory = Path(),
    negative: Negative = True,
    name: Name = "",
) -> None:
    """Stack prediction sets with ridge, or with logistic regression on logits."""
    _print_lines(oofkit.Workspace(directory).linear(members, negative=negative, name=name))


@app.command("stack")
def fit_xgboost_stack(
    members: Members = None,
    directory: Directory = Path(),
    features: Annotated[
        bool, typer.Option("--features", help="Also use the table's columns.")
    ] = False,
    name: Name = "",
) -> None:
    """Stack prediction sets with XGBoost."""
    _print_lines(oofkit.Workspace(directory).stack(members, features=features, name=name))


# Stored records

MIN_REPORTED_SUPERSEDED_BYTES = 1_000_000  # Less is not worth a command.


@app.command("board")
def show_leaderboard(directory: Directory = Path(), as_json: AsJson = False) -> None:
    """List every record by its cross-validated score."""
    leaderboard = oofkit.Workspace(directory).board()
    if as_json:
        print(json.dumps(leaderboard.to_json(), indent=1))
        return
    total_bytes, superseded_bytes = leaderboard.compute_disk_use()
    disk_use = format_size(total_bytes)
    if superseded_bytes > MIN_REPORTED_SUPERSEDED_BYTES:
        disk_use += f", of which `oofkit remove --superseded` frees {format_size(superseded_bytes)}"
    _print_lines(leaderboard, f"\n± is one standard error. The records take {disk_use}.")


@app.command("show")
def show_record(
    name: Annotated[str, typer.Argument(help="A name on the leaderboard.")],
    directory: Directory = Path(),
) -> None:
    """Show one record in full."""
    _print_lines(oofkit.Workspace(directory).show(name))


@app.command("compare")
def compare_records(
    name: Annotated[str, typer.Argument(help="A record, or NAME~1 for its previous version.")],
    other: Annotated[
        str | None, typer.Argument(help="Another; the first one's previous version by default.")
    ] = None,
    directory: Directory = Path(),
) -> None:
    """Show the paired difference between two records, and what differs in them."""
    _print_lines(oofkit.Workspace(directory).compare(name, other))


@app.command("report")
def write_report(directory: Directory = Path()) -> None:
    """Write report.html."""
    _print_lines(f"Wrote {oofkit.Workspace(directory).report()}.")


@app.command("export")
def export_records(
    output_directory: OutputDirectory,
    names: Annotated[
        list[str] | None, typer.Argument(help="Records; all eligible ones by default.")
    ] = None,
    directory: Directory = Path(),
    format: Annotated[Literal["npy", "csv"], typer.Option(help="CSV files have ids.")] = "npy",
    solution: Annotated[
        bool,
        typer.Option("--solution", help="Write one record's models; the selection's by default."),
    ] = False,
) -> None:
    """Write prediction sets and the folds for teammates, or a solution that predicts alone."""
    if solution:
        if len(names or ()) > 1:
            raise OofkitError(f"--solution exports one record; got {', '.join(names or ())}.")
        oofkit.Workspace(directory).export_solution(output_directory, *names or ())
        _print_lines(f"Wrote {output_directory}. Load it with oofkit.load_solution.")
        return
    files = oofkit.Workspace(directory).export(output_directory, names, format=format)
    _print_lines(f"Wrote folds.csv and {len(files) // 2} prediction sets to {output_directory}.")


@app.command("reproduce")
def export_reproduction(
    output_directory: OutputDirectory,
    directory: Directory = Path(),
    name: RecordOption = None,
) -> None:
    """Write a directory that retrains the selection from the raw data."""
    oofkit.Workspace(directory).export_reproduction(output_directory, name)
    _print_lines(f"Wrote {output_directory}. Its README.md has the commands.")


@app.command("remove")
def remove_records(
    names: Annotated[list[str] | None, typer.Argument(help="Records to delete.")] = None,
    directory: Directory = Path(),
    superseded: Annotated[
        bool, typer.Option("--superseded", help="Delete every version not on the leaderboard.")
    ] = False,
    models: Annotated[
        bool, typer.Option("--models", help="Delete saved models only, and keep the predictions.")
    ] = False,
) -> None:
    """Delete records, and the ensembles that contain them."""
    if not (names or superseded or models):
        raise OofkitError("Name the records to remove, or give --superseded or --models.")
    workspace = oofkit.Workspace(directory)
    ensemble_names = workspace.remove(*names or (), superseded=superseded, models=models)
    removed = [f"the saved models of {', '.join(names or ['every record'])}"] if models else names
    _print_lines(f"Removed {', '.join([*(removed or ()), *['superseded versions'] * superseded])}.")
    if ensemble_names:
        _print_lines(
            f"Also removed the ensembles {', '.join(ensemble_names)}. The default one was rebuilt."
        )


# Submissions


RecordName = Annotated[str | None, typer.Argument(help="A name on the leaderboard.")]


@app.command("pick")
def select_record(name: RecordName = None, directory: Directory = Path()) -> None:
    """Write submission.csv from one record, or from the default selection."""
    _print_lines(oofkit.Workspace(directory).pick(name))


@app.command("predict")
def predict_rows(
    file: Annotated[Path, typer.Argument(help="A table with the columns of the test file.")],
    output: Annotated[Path, typer.Option(help="The CSV file to write.")],
    directory: Directory = Path(),
    name: RecordOption = None,
) -> None:
    """Predict new rows with the saved models, in the submission's format."""
    frame = oofkit.Workspace(directory).predict(file, name, output=output)
    _print_lines(f"Wrote {len(frame):,} rows to {output}.")


@app.command("submit")
def upload_submission(
    name: RecordName = None,
    directory: Directory = Path(),
    message: Annotated[
        str, typer.Option("--message", "-m", help="The description on Kaggle.")
    ] = "",
    again: Annotated[
        bool, typer.Option("--again", help="Upload a file that was submitted before.")
    ] = False,
    wait: Annotated[float, typer.Option(help="Seconds to wait for the score.")] = 600,
    notebook: Annotated[
        bool, typer.Option("--notebook", help="Submit a private notebook with the saved models.")
    ] = False,
) -> None:
    """Upload submission.csv to Kaggle, and wait for its score."""
    workspace = oofkit.Workspace(directory)
    _print_submission(
        workspace.submit(name, message=message, again=again, wait=wait, notebook=notebook)
    )


def _print_submission(submission: submissions.Submission) -> None:
    """Print what was uploaded, with its public and cross-validated scores."""
    scores = f"Public score: {submission.public}"
    if submission.public is None:
        scores = "`oofkit history` will show its score"
    if submission.cv_score is not None:
        scores += f" (cross-validated: {submission.cv_score:.5g})"
    _print_lines(f"Sent {submission.name or 'submission.csv'}. {scores}.")
    if submission.standing:
        _print_lines(submission.standing)


@app.command("history")
def show_history(
    directory: Directory = Path(),
    offline: Annotated[bool, typer.Option("--offline", help="Do not contact Kaggle.")] = False,
    as_json: AsJson = False,
) -> None:
    """List Kaggle's scores beside cross-validated ones, and suggest two final submissions."""
    history = oofkit.Workspace(directory).history(offline=offline)
    if as_json:
        finals = history.finals
        items = [item.to_json() | {"final": item in finals} for item in history]
        print(json.dumps(items, indent=1))
    else:
        _print_lines(history)
