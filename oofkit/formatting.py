"""Text and HTML formatting of tables, numbers, sizes and commands."""

import html
import shlex
import subprocess
import sys
from typing import Any

MIN_FIXED_POINT_VALUE = 0.01  # Within these bounds, five decimals show four to six digits.
MAX_FIXED_POINT_VALUE = 10
MIN_MEGABYTE_FORMAT_BYTES = 100_000  # A smaller size would show as 0.0 MB or 0.1 MB.


class Table:
    """A result that displays as a table, in a terminal and in a notebook."""

    def get_rows(self) -> list[list[str]]:
        """Return the header row, followed by the data rows."""
        raise NotImplementedError

    def __repr__(self) -> str:
        rows = [[sanitize_text(cell) for cell in row] for row in self.get_rows()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows
        )

    def _repr_html_(self) -> str:
        rows = (
            "".join(f'<{tag} style="text-align:left">{html.escape(cell)}</{tag}>' for cell in row)
            for index, row in enumerate(self.get_rows())
            for tag in ["td" if index else "th"]
        )
        return f"<table><tr>{'</tr><tr>'.join(rows)}</tr></table>"

    def _repr_pretty_(self, printer: Any, _cycle: object) -> None:
        # Without this, IPython prints a table that subclasses list as a list.
        printer.text(repr(self))


def sanitize_text(text: str) -> str:
    """Replace control characters, so that text from a file or Kaggle cannot drive the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else " " for char in text)


def format_number(value: float | None) -> str:
    """Format a score with five decimals, or six significant digits if it is very small or large."""
    if value is None:
        return ""
    is_fixed_point = MIN_FIXED_POINT_VALUE <= abs(value) < MAX_FIXED_POINT_VALUE
    return f"{value:.5f}" if is_fixed_point else f"{value:.6g}"


def format_size(byte_count: int) -> str:
    """Format a size in kB or MB."""
    if byte_count < MIN_MEGABYTE_FORMAT_BYTES:
        return f"{byte_count / 1e3:.0f} kB"
    return f"{byte_count / 1e6:,.1f} MB"


def format_command(*arguments: object) -> str:
    """Join `arguments` into a command line, quoted for this platform's shell."""
    texts = [str(argument) for argument in arguments]
    if sys.platform != "win32":
        return shlex.join(texts)
    # list2cmdline quotes whitespace only, and cmd and PowerShell also interpret these characters.
    return " ".join(
        f'"{text}"' if quoted == text and set(text) & set("&|<>^();,'") else quoted
        for text in texts
        for quoted in [subprocess.list2cmdline([text])]
    )
