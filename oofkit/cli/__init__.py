"""The entry point of the command line."""

import atexit
import gc
import pkgutil
import signal
import sys
from typing import NoReturn

INTERRUPTED_EXIT_CODE = 130
COLLECTION_THRESHOLD = 500_000
"""Allocations between garbage collections. Imports make this many objects, and no garbage."""


def main() -> None:
    """Run the command in `sys.argv`. Ctrl-C ends it without a traceback, even during imports."""
    was_interrupted = False

    def raise_interrupt(*_: object) -> NoReturn:
        nonlocal was_interrupted
        was_interrupted = True
        raise KeyboardInterrupt

    gc.set_threshold(COLLECTION_THRESHOLD)
    atexit.register(gc.freeze)  # The interpreter's last collection would only delay the exit.
    previous_handler = signal.signal(signal.SIGINT, raise_interrupt)
    try:
        pkgutil.resolve_name("oofkit.cli.application:run_application")()
    except BaseException:
        # A library that is interrupted while it imports may raise any exception.
        if was_interrupted:
            sys.exit(INTERRUPTED_EXIT_CODE)
        raise
    finally:
        signal.signal(signal.SIGINT, previous_handler)
