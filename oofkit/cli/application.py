"""The Typer application, its logging, and the conversion of errors into short messages."""

import logging
import sys
from typing import Annotated, override

import typer

from oofkit.cli.commands import commands
from oofkit.errors import OofkitError, is_disk_full
from oofkit.formatting import sanitize_text

app = typer.Typer(
    help="From a tabular Kaggle competition to a scored submission. Begin with: oofkit run titanic",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(commands)


def _print_version(*, is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"oofkit {version('oofkit')}")
        raise typer.Exit


@app.callback()
def _accept_options(
    _version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version and exit."
        ),
    ] = False,
) -> None:
    pass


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
        is_full = is_disk_full(error)
        next_step = (
            "Finished folds are kept; free some disk space" if is_full else "Check that path"
        )
        location = f": {error.filename}" if error.filename else ""
        sys.exit(f"Error: {error.strerror or error}{location}. {next_step}, and run it again.")
