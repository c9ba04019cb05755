"""The size of a competition, the prior costs of candidates on it, and a search's budget."""

import re
from dataclasses import dataclass
from typing import Self

from oofkit.arrays import subsample_rows
from oofkit.competition import Competition
from oofkit.errors import OofkitError
from oofkit.features import (
    AdditiveScores,
    AllPairs,
    Arithmetic,
    CategoryPairs,
    Crosses,
    Imputation,
    TargetEncoding,
    TextEmbeddings,
    TextNgrams,
    TextScores,
    ValueEncoding,
    find_text_columns,
)
from oofkit.models import MODELS, Candidate, Model
from oofkit.tasks.objectives import MAX_SIMPLIFIED_CLASSES

COLUMNS_PER_TEXT = 14  # Its topics, its length and its word count.
EMBEDDING_COLUMNS = 384  # The width of the default sentence encoder.
MAX_INSPECTED_TEXTS = 2000  # Enough for a mean length.
MAX_REFITTED_ROWS = 5000
"""On more rows, averaging the folds' models gains as much as training on the last fifth."""

# The priors below are rough fits to measured times. A search rescales them by its own measurements.
REFERENCE_ROWS = 5000
REFERENCE_COLUMNS = 20
FIXED_ROW_FRACTION = 0.2  # Of the reference table's time, the part that fewer rows do not save.
FIXED_COLUMN_FRACTION = 0.4  # Likewise for columns.
COLUMN_EXPONENT = 0.8  # Wide tables have more sparse and constant columns.
OUTPUT_EXPONENT = 0.7  # A booster grows a tree for each class, and needs fewer rounds.
JOINT_OUTPUT_EXPONENT = 0.2  # For a model that shares most of its work between the outputs.
OMITTED_COLUMN_COST = 0.03  # A screened column is only correlated with the target.
GPU_SPEEDUP = 10  # Relative to one core.
ENCODER_COSTS: dict[type, float] = {
    TargetEncoding: 0.003,
    ValueEncoding: 0.005,
    CategoryPairs: 0.25,
    Crosses: 0.2,
    Arithmetic: 0.3,
    AllPairs: 0.08,
    AdditiveScores: 0.015,
    Imputation: 0.01,
}
"""Seconds for one fold and target of the reference table."""
SELECTION_EXPONENTS: dict[type, float] = {Crosses: 0.65, Arithmetic: 0.5}
"""These encoders select their columns on a subsample."""
SECONDS_PER_NGRAM = {TextNgrams: 1e-7, TextScores: 1e-7, Model: 7e-8}
"""For the whole table, one fold's encoding, and one fold of a model that reads the n-grams."""
NGRAMS_PER_CHARACTER = 4  # One of each size, up to the bound below.
MAX_CHARACTER_NGRAMS = 8_000_000
WORDS_PER_CHARACTER = 0.08  # Distinct words of a long text.
EMBEDDING_SECONDS_PER_CHARACTER = 2.5e-5
MAX_EMBEDDED_CHARACTERS = 600  # The encoder's token limit.

SECONDS_PER_UNIT = {"h": 3600, "min": 60, "m": 60, "s": 1, "": 1}
RELATIVE_COST_PER_MINUTE = 6  # Gives two cores about the time that the portfolio needs.
MAX_DEFAULT_MINUTES = 30  # A longer run should be the user's decision.


def estimate_relative_cost(row_count: float, column_count: float) -> float:
    """Return the work of a fit relative to the reference table of 5,000 rows and 20 columns."""
    row_factor = FIXED_ROW_FRACTION + (1 - FIXED_ROW_FRACTION) * row_count / REFERENCE_ROWS
    column_ratio = column_count / REFERENCE_COLUMNS
    column_factor = FIXED_COLUMN_FRACTION + (1 - FIXED_COLUMN_FRACTION) * column_ratio
    return float(row_factor * column_factor**COLUMN_EXPONENT)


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

    def estimate_step_seconds(self, step_class: type) -> float:
        """Return the expected time of an encoder on one fold, or of a vectorizer option."""
        character_count = self.character_count
        class_count = min(self.output_count / self.target_count, MAX_SIMPLIFIED_CLASSES)
        output_factor = self.target_count * class_count**OUTPUT_EXPONENT
        if step_class is TextEmbeddings:
            max_characters = MAX_EMBEDDED_CHARACTERS * (self.row_count + self.predicted_row_count)
            return EMBEDDING_SECONDS_PER_CHARACTER * min(character_count, max_characters)
        if step_class in SECONDS_PER_NGRAM:
            ngram_count = max(
                WORDS_PER_CHARACTER * character_count,
                min(NGRAMS_PER_CHARACTER * character_count, MAX_CHARACTER_NGRAMS),
            )
            fit_count = output_factor if step_class is TextScores else 1
            return float(SECONDS_PER_NGRAM[step_class] * ngram_count * fit_count)
        table_cost = estimate_relative_cost(self.row_count, self.column_count)
        table_cost = min(table_cost, table_cost ** SELECTION_EXPONENTS.get(step_class, 1))
        return float(ENCODER_COSTS.get(step_class, 0) * table_cost * output_factor)

    def count_fits(self, spec: Candidate) -> int:
        """Return the number of models in one fold: one for each target, unless they share one."""
        is_joint = MODELS[spec.model].accepts_multiple_targets and not (
            spec.features.encoders or spec.log_target or spec.target_transform
        )
        return 1 if is_joint else self.target_count

    def estimate_fold_seconds(self, spec: Candidate, *, uses_gpu: bool = False) -> float:
        """Return the time of one fold without a time limit, excluding its encoders."""
        prediction_rows = self.estimate_prediction_rows(spec)
        row_fraction = ((spec.max_rows or self.row_count) + prediction_rows) / (
            self.row_count + prediction_rows
        )
        is_embedded = TextEmbeddings() in spec.features.options
        table_columns = self.column_count + EMBEDDING_COLUMNS * is_embedded
        used_columns = spec.max_columns or table_columns
        column_count = used_columns + OMITTED_COLUMN_COST * (table_columns - used_columns)
        fit_count = self.count_fits(spec)
        is_joint = MODELS[spec.model].accepts_multiple_targets
        exponent = JOINT_OUTPUT_EXPONENT if is_joint else OUTPUT_EXPONENT
        table_cost = estimate_relative_cost(row_fraction * self.row_count, column_count)
        reads_ngrams = MODELS[spec.model].accepts_sparse
        ngram_seconds = reads_ngrams * row_fraction * self.estimate_step_seconds(Model)
        return float(
            (spec.relative_cost * table_cost + ngram_seconds)
            * fit_count
            * (self.output_count / fit_count) ** exponent
            / (GPU_SPEEDUP if uses_gpu else 1)
        )

    def estimate_prediction_rows(self, spec: Candidate) -> float:
        """Return the number of training rows that cost as much as one fold's predictions."""
        return MODELS[spec.model].resources.predicted_row_cost * self.predicted_row_count


def parse_duration(value: str | float) -> float:
    """Return the seconds in a number, or in a duration such as "90s", "10m" or "1h30m"."""
    text = str(value).lower().replace(" ", "")
    terms = re.findall(r"(\d+(?:\.\d+)?)(h|min|m|s|$)", text)
    seconds = sum(float(count) * SECONDS_PER_UNIT[unit] for count, unit in terms)
    if "".join(count + unit for count, unit in terms) != text or seconds <= 0:
        raise OofkitError(
            f"time must be a positive duration such as 90s, 10m or 2h; got {value!r}."
        )
    return seconds


def get_default_budget(competition: Competition) -> float:
    """Return the default search time in seconds: 1 to 30 minutes, by the size of the table."""
    row_count = len(competition.train_ids) + len(competition.original_y)
    relative_cost = estimate_relative_cost(row_count, competition.table.shape[1])
    relative_cost *= len(competition.output_names) ** OUTPUT_EXPONENT
    minutes = round(relative_cost / RELATIVE_COST_PER_MINUTE)
    return float(SECONDS_PER_UNIT["min"] * min(max(minutes, 1), MAX_DEFAULT_MINUTES))
