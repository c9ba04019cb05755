"""The properties of a competition that determine which models suit it and what they cost."""

from dataclasses import dataclass
from typing import Self

from oofkit.arrays import subsample_rows
from oofkit.competition import Competition
from oofkit.features import find_text_columns

COLUMNS_PER_TEXT = 14
MAX_INSPECTED_TEXTS = 2000
MAX_REFITTED_ROWS = 5000
"""On more rows, averaging the folds' models gains as much as training on the last fifth."""


@dataclass(frozen=True)
class TableProfile:
    """The size of a competition.

    Attributes
    ----------
    row_count : int
        The training rows, including any original rows. A forecaster builds its own rows.
    predicted_row_count : int
        The validation and test rows that the model of one fold predicts.
    column_count : int
        The approximate number of dense input columns.
    character_count : int
        The approximate total length of the text columns.
    fold_count : int
        The number of fits that a record needs.
    is_refitted : bool
        Whether each candidate has one more fit, on all rows.
    """

    row_count: int
    predicted_row_count: int
    column_count: int
    target_count: int
    output_count: int
    character_count: int
    fold_count: int
    is_refitted: bool = False

    @classmethod
    def from_competition(cls, competition: Competition) -> Self:
        """Measure `competition`."""
        cv_plan = competition.cv_plan
        table = competition.table
        train_count = len(competition.train_ids)
        texts = table[find_text_columns(competition)]
        texts = texts.iloc[subsample_rows(len(table), MAX_INSPECTED_TEXTS)].astype("str")
        mean_length = sum(texts[name].str.len().fillna(0).mean() for name in texts)
        row_count = train_count + len(competition.original_y)
        column_count = table.shape[1] + (COLUMNS_PER_TEXT - 1) * texts.shape[1]
        task = competition.evaluator.targets[0]
        row_count, column_count = task.estimate_input_shape(row_count, column_count)
        is_refitted = cv_plan.is_time_ordered or row_count <= MAX_REFITTED_ROWS
        return cls(
            row_count=row_count,
            predicted_row_count=train_count // cv_plan.fold_count + len(competition.test_ids),
            column_count=column_count,
            target_count=len(competition.evaluator.targets),
            output_count=len(competition.output_names),
            character_count=int(mean_length * len(table)),
            fold_count=len(cv_plan) + is_refitted,
            is_refitted=is_refitted,
        )
