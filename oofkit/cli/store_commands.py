"""Commands that show, export and delete stored records."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

import oofkit
from oofkit.cli.options import AsJson, Directory, print_lines
from oofkit.errors import OofkitError
from oofkit.formatting import format_size

MIN_REPORTED_SUPERSEDED_BYTES = 1_000_000

commands = typer.Typer()


@commands.command("board")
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
    print_lines(leaderboard, f"\n± is one standard error. The records take {disk_use}.")


@commands.command("show")
def show_record(
    name: Annotated[str, typer.Argument(help="A name on the leaderboard.")],
    directory: Directory = Path(),
) -> None:
    """Show one record in full."""
    print_lines(oofkit.Workspace(directory).show(name))


@commands.command("compare")
def compare_records(
    name: Annotated[str, typer.Argument(help="A record, or NAME~1 for its previous version.")],
    other: Annotated[
        str | None, typer.Argument(help="Another; the first one's previous version by default.")
    ] = None,
    directory: Directory = Path(),
) -> None:
    """Show the paired difference between two records, and what differs in them."""
    print_lines(oofkit.Workspace(directory).compare(name, other))


@commands.command("report")
def write_report(directory: Directory = Path()) -> None:
    """Write report.html."""
    print_lines(f"Wrote {oofkit.Workspace(directory).report()}.")


@commands.command("export")
def export_records(
    output_directory: Annotated[Path, typer.Argument(help="The directory to write to.")],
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
        print_lines(f"Wrote {output_directory}. Load it with oofkit.load_solution.")
        return
    files = oofkit.Workspace(directory).export(output_directory, names, format=format)
    print_lines(f"Wrote folds.csv and {len(files) // 2} prediction sets to {output_directory}.")


@commands.command("reproduce")
def export_reproduction(
    output_directory: Annotated[Path, typer.Argument(help="The directory to write to.")],
    directory: Directory = Path(),
    name: Annotated[str | None, typer.Option(help="A record; the selection by default.")] = None,
) -> None:
    """Write a directory that retrains the selection from the raw data."""
    oofkit.Workspace(directory).export_reproduction(output_directory, name)
    print_lines(f"Wrote {output_directory}. Its README.md has the commands.")


@commands.command("remove")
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
    print_lines(f"Removed {', '.join([*(removed or ()), *['superseded versions'] * superseded])}.")
    if ensemble_names:
        print_lines(
            f"Also removed the ensembles {', '.join(ensemble_names)}. The default one was rebuilt."
        )
