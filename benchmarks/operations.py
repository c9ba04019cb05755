"""Every command and Python call, on a small and a large workspace, beside its floor.

    python benchmarks/operations.py [small large]

Times are in seconds, with the floor in parentheses, and in bold above twice the floor plus 1 s.
Kaggle is the tests' fake on loopback, with made-up credentials and a scratch home directory.
"""

import os
import runpy
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import typer
from floors import ROUNDS
from harness import (
    make_competition,
    make_empty_directory,
    make_external_predictions,
    measure_oofkit,
    measure_python,
    measure_seconds,
    print_header,
    print_row,
    run_sections,
)

import oofkit
from oofkit import Workspace
from oofkit.cli.application import app
from oofkit.ensembles import HillClimbing
from oofkit.submissions.notebook import runtime

RECIPE = f"""
import oofkit
fixed = oofkit.Candidate("lightgbm", params=dict(rounds={ROUNDS}))
models = dict(fixed=fixed, other=oofkit.Candidate("lightgbm", params=fixed.params, seed=1))
"""
SUBMISSION_STEPS = "read_tables write_submission"
BLEND_STEPS = f"{SUBMISSION_STEPS} load_sets"
STACK_STEPS = f"{BLEND_STEPS} fit_linear"


@dataclass(frozen=True)
class Operation:
    """A command and the equivalent call, either of which may be absent, and their floor's steps."""

    command: list[object]
    call: partial[Any] | None = None
    floor_steps: str = ""
    note: str = ""

    @property
    def call_name(self) -> str:
        return self.call.func.__name__ if self.call else ""


def iterate_workspace_operations(source: Path, sets_directory: Path) -> Iterator[Operation]:
    """Yield operations in an order that suits them. Commands and calls have separate workspaces."""
    command_root = make_empty_directory("commands")
    call_root = make_empty_directory("calls")
    outputs = make_empty_directory("outputs")
    test_file = source / "test.csv"
    test_only_file = sets_directory / "set1_test.npy"

    def create() -> object:
        return Workspace.create(source, call_root, metric="auc").competition

    def command(*arguments: object) -> list[object]:
        return [*arguments, "--dir", command_root]

    yield Operation(["--help"])
    yield Operation(["models"])
    download = command("download", source, "--metric=auc")
    yield Operation(download, partial(create), "copy_tables assign_folds")
    ws = Workspace(call_root)
    yield Operation(command("recipe"), partial(ws.write_recipe))
    for root in (command_root, call_root):
        (root / "recipe.py").write_text(RECIPE)
    repr(ws.competition)  # A call's floor excludes reading the tables.
    run = command("run", "--models=fixed"), partial(ws.run, models=["fixed"])
    yield Operation(*run, f"{SUBMISSION_STEPS} fit_booster")
    yield Operation(*run, "read_tables", "cached")
    yield Operation(
        command("predict", test_file, "--output", outputs / "command.csv"),
        partial(ws.predict, test_file, output=outputs / "call.csv"),
        "predict_rows",
    )
    yield Operation(
        command("reproduce", outputs / "command"),
        partial(ws.export_reproduction, outputs / "call"),
        f"{SUBMISSION_STEPS} copy_tables",
    )
    yield Operation(
        command("export", "--solution", outputs / "command-solution"),
        partial(ws.export_solution, outputs / "call-solution"),
        "predict_rows",
        "a solution",
    )
    yield Operation(
        command("ablate", "fixed", "x1"),
        partial(ws.ablate, "fixed", ["x1"]),
        "read_tables fit_booster fit_booster",
    )
    yield Operation(
        command("add", sets_directory),
        partial(ws.add, sets_directory),
        f"{STACK_STEPS} score_sets save_sets",
    )
    train_steps = f"{STACK_STEPS} fit_booster"
    yield Operation(command("train", "other"), partial(ws.train, "other"), train_steps)
    yield Operation([], partial(ws.train_all, ["fixed", "other"]), BLEND_STEPS, "cached")
    yield Operation(command("blend"), partial(ws.blend), BLEND_STEPS)
    yield Operation(command("climb"), partial(ws.climb), f"{BLEND_STEPS} run_climb")
    yield Operation(command("linear", "--name=b"), partial(ws.linear, name="b"), STACK_STEPS)
    yield Operation(command("stack"), partial(ws.stack), f"{STACK_STEPS} fit_trees")
    climb = partial(ws.ensemble, HillClimbing(space="logit"), name="logits")
    yield Operation([], climb, f"{BLEND_STEPS} run_climb")
    yield Operation(
        command("tune", "fixed", "--trials=2", "--keep=1"),
        partial(ws.tune, "fixed", trials=2, keep=1),
        f"{STACK_STEPS} run_study",
    )
    yield Operation(command("board"), partial(ws.board))
    yield Operation(command("show", "fixed"), partial(ws.show, "fixed"))
    yield Operation(command("compare", "fixed", "other"), partial(ws.compare, "fixed", "other"))
    yield Operation([], partial(ws.predictions, "fixed"))
    yield Operation([], partial(ws.disk_use))
    yield Operation(
        command("export", outputs / "command-sets"),
        partial(ws.export, outputs / "call-sets"),
        f"{BLEND_STEPS} save_sets",
    )
    yield Operation(command("report"), partial(ws.report), "read_tables load_sets draw_figures")
    yield Operation(
        command("blend", "--test-only", test_only_file, "--weight=0.3"),
        partial(ws.blend_test_only, test_only_file, 0.3),
        SUBMISSION_STEPS,
        "test-only",
    )
    yield Operation(command("remove", "set0"), partial(ws.remove, "set0"), STACK_STEPS)
    yield Operation(command("pick", "fixed"), partial(ws.pick, "fixed"), SUBMISSION_STEPS)
    history = command("history", "--offline"), partial(ws.history, offline=True)
    yield Operation(*history, note="offline, with the suggested finals")
    # The fake scores a file at once, and both workspaces submit the same one.
    submit = command("submit", "--again"), partial(ws.submit, again=True)
    yield Operation(*submit, "read_tables call_kaggle")
    yield Operation(command("history"), partial(ws.history), "call_kaggle")
    # Resolving and building the runtime take as long as the package index and the downloads do.
    with (
        patch.object(runtime, "resolve_requirements", sorted),
        patch.object(runtime, "build_runtime", lambda _, path: path.write_bytes(b"runtime")),
    ):
        submit_notebook = partial(ws.submit, "fixed", notebook=True)
        yield Operation([], submit_notebook, "verify_bundle", "notebook, without its runtime")


def iterate_array_operations(source: Path, sets_directory: Path) -> Iterator[Operation]:
    y = np.loadtxt(source / "train.csv", delimiter=",", skiprows=1, usecols=-1)
    oof = {path.name: np.load(path) for path in sets_directory.glob("*_oof.npy")}
    for function, steps in (
        (oofkit.blend, ""),
        (oofkit.hill_climb, "run_climb"),
        (oofkit.linear_stack, "fit_linear"),
        (oofkit.xgboost_stack, "fit_linear fit_trees"),
    ):
        call = partial(function, oof, y, metric="auc")
        yield Operation([], call, f"read_tables drop_folds load_sets {steps}", "arrays")
    ensemble = oofkit.hill_climb(oof, y, metric="auc")

    def held_out() -> object:
        return ensemble.held_out

    yield Operation([], partial(held_out), "read_tables load_sets run_climb", "arrays")
    yield Operation([], partial(ensemble.predict, oof), "load_sets", "arrays")


def format_with_floor(seconds: float, floor_seconds: float) -> str:
    text = f"{seconds:.2f} ({floor_seconds:.2f})"
    return f"**{text}**" if seconds > 2 * floor_seconds + 1 else text


def measure_operations(row_count: int, column_count: int, set_count: int) -> None:
    source = make_competition(row_count, column_count)
    sets_directory = make_external_predictions(source, row_count, set_count, are_probabilities=True)
    kaggle = start_fake_kaggle()
    kaggle.reset()
    kaggle.archives[source.name] = b""
    load_libraries()

    @cache
    def measure_floor(steps: str) -> Any:
        script = Path(__file__).with_name("floors.py")
        return measure_python(script, source, sets_directory, *steps.split())

    size = f"{row_count:,} x {column_count}, {set_count} sets"
    print_header(size, "Command, s", "GB", "Call, s")
    measured_names = set()
    for iterate_operations in (iterate_workspace_operations, iterate_array_operations):
        for operation in iterate_operations(source, sets_directory):
            floor = measure_floor(operation.floor_steps)
            names = []
            cells = ["", "", ""]
            if operation.command:
                run = measure_oofkit(*operation.command)
                names.append(operation.command[0])
                cells[:2] = format_with_floor(run.seconds, floor.seconds), f"{run.gigabytes:.2f}"
            if operation.call:
                names.append(f"{operation.call_name}()")
                cells[2] = format_with_floor(measure_seconds(operation.call), float(floor.output))
            measured_names.update(names)
            labels = [*(f"`{name}`" for name in names), *filter(None, [operation.note])]
            print_row(", ".join(labels), *cells)
    if missing_names := list_public_names() - measured_names:
        sys.exit(f"These operations have no row: {sorted(missing_names)}. Add them to {__file__}.")


def list_public_names() -> set[str]:
    """Return the commands, and the methods of `Workspace` with parentheses."""
    methods = (name for name in dir(Workspace) if callable(getattr(Workspace, name)))
    commands = typer.main.get_command(app).commands
    return {*commands, *(f"{name}()" for name in methods if not name.startswith("_"))}


@cache
def load_libraries() -> None:
    """A call's floor excludes imports, so this process and its workers load theirs first."""
    workspace = Workspace.create(make_competition(500), make_empty_directory("warm"), metric="auc")
    workspace.run(models=["lightgbm", "logistic"])
    workspace.report()


@cache
def start_fake_kaggle() -> Any:
    module = runpy.run_path(str(Path(__file__).resolve().parents[1] / "tests" / "fake_kaggle.py"))
    kaggle = module["FakeKaggle"]()
    for name in list(os.environ):
        if name.upper().startswith(("KAGGLE", "XDG_")) or name.upper().endswith("_PROXY"):
            del os.environ[name]
    os.environ.update(
        HOME=str(make_empty_directory("home")),
        KAGGLE_API_ENVIRONMENT="LOCALHOST",
        KAGGLE_USERNAME=module["USER"],
        KAGGLE_KEY=module["KEY"],
        http_proxy=kaggle.address,
        https_proxy=kaggle.address,
    )
    return kaggle


if __name__ == "__main__":
    run_sections(
        small=partial(measure_operations, 2500, 12, 8),
        large=partial(measure_operations, 200_000, 20, 40),
    )
