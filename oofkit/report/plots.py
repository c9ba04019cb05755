"""The report's layout. Each figure is a data URL, so that no name in one can become markup."""

import base64
import io
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from oofkit.arrays import Array
from oofkit.formatting import sanitize_text
from oofkit.store import RecordKind

COLORS = {
    RecordKind.MODEL: "#3b6fb6",
    RecordKind.EXTERNAL: "#8a6bb8",
    RecordKind.ENSEMBLE: "#d9822b",
}
WIDTH_INCHES = 5.6  # This and the limits below keep the labels legible in a column of the page.
MARGIN_INCHES = 0.9
ROW_HEIGHT_INCHES = 0.21
MIN_ROWS = 4
DEFAULT_ROWS = 11
MAX_LABEL_LENGTH = 34
MAX_WRAPPED_LABEL_LENGTH = 100  # The longest name of a record.
LABEL_SUFFIX_LENGTH = 10
MAX_HORIZONTAL_LABEL_CHARACTERS = 50
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "oofkit",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
}


@contextmanager
def use_style() -> Iterator[None]:
    """Apply the report's Matplotlib settings within the context."""
    # The browser renders the text, so warnings about glyphs missing from the font do not apply.
    with (
        matplotlib.rc_context(_STYLE),
        warnings.catch_warnings(action="ignore", category=UserWarning),
    ):
        yield


def create_axes(row_count: int = DEFAULT_ROWS, **properties: Any) -> Axes:
    """Return the axes of a new figure that is tall enough for `row_count` lines of text."""
    height_inches = MARGIN_INCHES + ROW_HEIGHT_INCHES * max(row_count, MIN_ROWS)
    figure = Figure(figsize=(WIDTH_INCHES, height_inches), layout="constrained")
    return figure.add_subplot(**properties)


def create_row_axes(row_labels: Sequence[str], x_label: str = "") -> Axes:
    """Return axes with one labeled row per item, from top to bottom."""
    labels = [
        textwrap.wrap(truncate_label(label, MAX_WRAPPED_LABEL_LENGTH), MAX_LABEL_LENGTH)
        for label in row_labels
    ]
    axes = create_axes(len(labels) * max(map(len, labels), default=1), xlabel=x_label)
    axes.set_yticks(range(len(labels)), map("\n".join, labels))
    axes.set_ylim(len(row_labels) - 0.5, -0.5)
    axes.locator_params(axis="x", nbins=5)
    return axes


def to_data_url(axes: Any) -> str:
    """Return the figure of `axes` as an SVG data URL."""
    buffer = io.BytesIO()
    axes.figure.savefig(buffer, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def truncate_label(label: str, max_length: int = MAX_LABEL_LENGTH) -> str:
    """Return `label` on one line, with its middle elided if it is long."""
    label = sanitize_text(label).replace("\n", " ")
    if len(label) <= max_length:
        return label
    return f"{label[: max_length - LABEL_SUFFIX_LENGTH - 1]}…{label[-LABEL_SUFFIX_LENGTH:]}"


def plot_confusion_matrix(labels: Sequence[str], counts: Array) -> str:
    """Plot `counts` of shape (actual, predicted), shaded by their fraction of each row."""
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    labels = list(map(truncate_label, labels))
    is_crowded = len(labels) * max(map(len, labels)) > MAX_HORIZONTAL_LABEL_CHARACTERS
    axes = create_axes(DEFAULT_ROWS + len(labels) * is_crowded, xlabel="predicted", ylabel="actual")
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1.6, aspect="auto")
    for row, column in zip(*counts.nonzero(), strict=True):
        axes.text(column, row, f"{counts[row, column]:,}", ha="center", va="center", fontsize=8)
    rotation: dict[str, Any] = {"rotation": 40, "ha": "right"} if is_crowded else {}
    axes.set_xticks(range(len(labels)), labels, **rotation)
    axes.set_yticks(range(len(labels)), labels)
    return to_data_url(axes)


def plot_bars(
    values: Mapping[str, float], axis_label: str, kind: RecordKind = RecordKind.MODEL
) -> str:
    """Plot one horizontal bar per item of `values`."""
    axes = create_row_axes(list(values), axis_label)
    axes.barh(range(len(values)), list(values.values()), color=COLORS[kind])
    return to_data_url(axes)


@dataclass(frozen=True)
class Section:
    """A figure or a table, with its title and caption.

    Attributes
    ----------
    image_url : str
        The figure's data URL, if there is a figure.
    rows : sequence of sequence of str
        The table's header and data rows, if there is a table.
    """

    title: str
    caption: str
    image_url: str = ""
    rows: Sequence[Sequence[str]] = ()
