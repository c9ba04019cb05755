"""The run summary: how the competition was read, in a few lines."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from oofkit.competition.calendar_cycles import find_unvalidated_terms
from oofkit.competition.leakage import find_perfect_predictors
from oofkit.competition.settings import Settings
from oofkit.competition.submission_schema import SubmissionSchema
from oofkit.errors import format_list
from oofkit.evaluation import Evaluator
from oofkit.metrics import TaskType


def summarize_competition(
    settings: Settings,
    evaluator: Evaluator,
    schema: SubmissionSchema,
    table: pd.DataFrame,
    test_count: int,
    notes: Sequence[str],
) -> list[str]:
    """Return the summary's lines. `table` has the training rows first, as models see them."""
    features = table.iloc[: len(evaluator.y)]
    targets = evaluator.targets
    id_text = " and ".join(settings.id_columns) or "row number"
    task = targets[0].task_type.value
    if targets[0].task_type == TaskType.BINARY:
        positive_classes = dict.fromkeys(target.classes[-1] for target in targets)
        task += f", positive class {format_list(map(repr, positive_classes))}"
    elif targets[0].classes:
        task += f", {len(targets[0].classes):,} classes"
    lines = [
        f"Data: {len(features):,} train rows, {test_count:,} test rows and "
        f"{features.shape[1]:,} features. Id: {id_text}.",
        f"Target: {format_list(target.name for target in targets)} ({task}). "
        f"Metric: {evaluator.metric.name}.",
        *notes,
    ]
    missing_counts = np.isnan(evaluator.y).sum(axis=0)
    if missing_counts.any():
        counts = (
            f"{target.name} ({count:,} missing)"
            for target, count in zip(targets, missing_counts, strict=True)
            if count
        )
        lines.append(f"Trained and scored on their labeled rows only: {format_list(counts)}.")
    if terms := find_unvalidated_terms(table, evaluator.cv_plan):
        lines.append(
            f"Withheld from the models, since most folds have less than one whole cycle: "
            f"{format_list(terms, 8)}."
        )
    if schema.copied_columns:
        lines.append(
            f"Copied to the submission, not predicted: {format_list(schema.copied_columns)}."
        )
    if unrequested_count := test_count - len(schema.ids):
        lines.append(
            f"{unrequested_count:,} test rows are not in the sample, so are not submitted."
        )
    lines += [
        f"Possible leak: {format_list(names)} alone predicts {target} almost perfectly. If it "
        "does not mean the same in test, add it to `drop`."
        for target, names in find_perfect_predictors(features, evaluator.y, targets).items()
    ]
    return lines
