"""Commands that write, upload and list submissions."""

import json
from pathlib import Path
from typing import Annotated

import typer

import oofkit
from oofkit import submissions
from oofkit.cli.options import AsJson, Directory, print_lines

commands = typer.Typer()

RecordName = Annotated[str | None, typer.Argument(help="A name on the leaderboard.")]


@commands.command("pick")
def select_record(name: RecordName = None, directory: Directory = Path()) -> None:
    """Write submission.csv from one record, or from the default selection."""
    print_lines(oofkit.Workspace(directory).pick(name))


@commands.command("predict")
def predict_rows(
    file: Annotated[Path, typer.Argument(help="A table with the columns of the test file.")],
    output: Annotated[Path, typer.Option(help="The CSV file to write.")],
    directory: Directory = Path(),
    name: Annotated[str | None, typer.Option(help="A record; the selection by default.")] = None,
) -> None:
    """Predict new rows with the saved models, in the submission's format."""
    frame = oofkit.Workspace(directory).predict(file, name, output=output)
    print_lines(f"Wrote {len(frame):,} rows to {output}.")


@commands.command("submit")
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
    print_submission(
        workspace.submit(name, message=message, again=again, wait=wait, notebook=notebook)
    )


def print_submission(submission: submissions.Submission) -> None:
    """Print what was uploaded, with its public and cross-validated scores."""
    public_score = f"Public score: {submission.public}"
    if submission.public is None:
        public_score = "`oofkit history` will show its score"
    cv_score = (
        "" if submission.cv_score is None else f" (cross-validated: {submission.cv_score:.5g})"
    )
    print_lines(f"Sent {submission.name or 'submission.csv'}. {public_score}{cv_score}.")
    if submission.standing:
        print_lines(submission.standing)


@commands.command("history")
def show_history(
    directory: Directory = Path(),
    offline: Annotated[bool, typer.Option("--offline", help="Do not contact Kaggle.")] = False,
    as_json: AsJson = False,
) -> None:
    """List Kaggle's scores beside cross-validated ones, and suggest two final submissions."""
    history = oofkit.Workspace(directory).history(offline=offline)
    if as_json:
        finals = history.finals
        print(
            json.dumps([item.to_json() | {"final": item in finals} for item in history], indent=1)
        )
    else:
        print_lines(history)
