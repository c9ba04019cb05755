"""A progress bar for terminals and notebooks."""

import html
import sys
import threading
from collections.abc import Callable
from typing import Any, Self

type ProgressCallback = Callable[[str, float, float], None]
"""Receives a description, the completed amount and the total amount."""


class Progress:
    """A transient progress bar. Outside a terminal or a notebook it displays nothing."""

    def __init__(self) -> None:
        self._terminal_bar: Any = None
        self._notebook_output: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._terminal_bar is not None:
            self._terminal_bar.stop()
        if self._notebook_output is not None:
            self._update_notebook("")

    def update(self, text: str, completed: float, total: float) -> None:
        """Display `text` beside a bar at `completed` of `total`."""
        if threading.current_thread() is not threading.main_thread():
            return  # A background task must not draw over the main thread's bar.
        ipython = sys.modules.get("IPython")
        if ipython and hasattr(ipython.get_ipython(), "kernel"):
            bar = f'<progress value="{completed}" max="{total}"></progress>'
            self._update_notebook(f"{bar} {html.escape(text)}")
        elif sys.stderr is not None and sys.stderr.isatty():
            self._update_terminal(text, completed, total)

    def _update_notebook(self, markup: str) -> None:
        display = sys.modules["IPython.display"]
        if self._notebook_output is None:
            self._notebook_output = display.display(display.HTML(markup), display_id=True)
        else:
            self._notebook_output.update(display.HTML(markup))

    def _update_terminal(self, text: str, completed: float, total: float) -> None:
        from rich import progress
        from rich.console import Console

        if self._terminal_bar is None:
            self._terminal_bar = progress.Progress(
                progress.BarColumn(),
                progress.TimeElapsedColumn(),
                progress.TextColumn("{task.description}", markup=False),
                console=Console(stderr=True),
                transient=True,
                refresh_per_second=4,
            )
            self._terminal_bar.add_task(text)
            self._terminal_bar.start()
        task_id = self._terminal_bar.task_ids[0]
        self._terminal_bar.update(task_id, description=text, completed=completed, total=total)
