"""Several labels per row. Each label is a binary target, and a metric may score them jointly."""

from dataclasses import dataclass, field
from typing import Any, override

import numpy as np

from oofkit.arrays import Array
from oofkit.errors import OofkitError
from oofkit.tasks.learning_tasks import BinaryTask, LearningTask, ListColumn, TargetColumn
from oofkit.tasks.objectives import Logistic

INDICATOR_CLASSES = ("0", "1")


@dataclass(frozen=True)
class MultilabelTask(BinaryTask):
    """Whether the label `name` is among those that a cell of the column `source` lists."""

    kind = "multilabel"
    source: ListColumn = field(kw_only=True)

    @classmethod
    @override
    def accepts(cls, column: TargetColumn) -> bool:
        return column.has_label_lists

    @classmethod
    @override
    def from_column(cls, column: TargetColumn) -> list[LearningTask]:
        if column.prediction_type == "ranking":
            raise OofkitError(
                f"{column.name} lists several labels per row, and a top-k metric scores one. "
                'Choose a multi-label metric such as samples_f1, or set task = "multiclass".'
            )
        labels, style = column.describe_lists()
        source = ListColumn(column.name, style)
        return [cls(label, INDICATOR_CLASSES, Logistic(), source=source) for label in labels]

    @override
    def parse_labels(self, column: TargetColumn) -> Array:
        return column.encode_membership(self.name)

    @property
    @override
    def settings(self) -> dict[str, Any]:
        return {"task": self.kind}

    @property
    @override
    def list_column(self) -> ListColumn:
        return self.source

    @override
    def describe(self) -> str:
        return f"{self.kind}, from the lists in {self.source.name}"


@dataclass(frozen=True)
class LabelSetTask(BinaryTask):
    """All binary targets as one, for a joint metric. Its labels are `(rows, targets)`."""

    @property
    @override
    def output_columns(self) -> slice:
        return slice(None)

    @override
    def cast_labels(self, y: Array) -> Array:
        return y  # One target's label may be missing.

    @override
    def simulate_labels(self, predictions: Array, unscored_labels: Array) -> Array:
        labels = super().simulate_labels(predictions.ravel(), unscored_labels)
        return labels.reshape(predictions.shape).astype(np.float64)
