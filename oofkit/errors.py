"""The exception for errors that a user can correct, and helpers that build its messages."""

import difflib
import errno
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from oofkit.user_code import is_user_file

MAX_LISTED_CHOICES = 50  # Enough for every built-in model and metric.
MAX_MESSAGE_LENGTH = 400  # About five lines of a terminal.


class OofkitError(Exception):
    """Invalid input or a refused request. The message gives the cause and the next step."""


def make_unknown_name_error(kind: str, name: str, choices: Iterable[str]) -> OofkitError:
    """Return an error for a `name` that is not in `choices`, with the closest match."""
    names = sorted(choices)
    matches = difflib.get_close_matches(name, names, n=1)
    hint = f" Did you mean {matches[0]!r}?" if matches else ""
    listing = f"Choose from: {format_list(names, MAX_LISTED_CHOICES)}."
    return OofkitError(
        f"Unknown {kind} {name!r}.{hint} {listing if names else 'There are none yet.'}"
    )


def format_list(items: Iterable[object], max_items: int = 5) -> str:
    """Join the first `max_items` items with commas, and count the remainder."""
    texts = [str(item) for item in items]
    remainder = f" and {len(texts) - max_items:,} more" if len(texts) > max_items else ""
    return ", ".join(texts[:max_items]) + remainder


def is_disk_full(error: BaseException) -> bool:
    """Return whether `error` reports a full disk or an exceeded quota."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def format_exception(error: BaseException) -> str:
    """Format `error` as one line, with the innermost location in user code."""
    message = " ".join(str(error).split())[:MAX_MESSAGE_LENGTH]
    if isinstance(error, OofkitError):
        return message
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_user_file(f.filename)]
    location = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {message}{location}"


@contextmanager
def wrap_user_errors(description: str) -> Iterator[None]:
    """Convert an exception from user code into an `OofkitError` that starts with `description`."""
    try:
        yield
    except OofkitError:
        raise
    except Exception as error:
        raise OofkitError(f"{description} failed with {format_exception(error)}.") from error
