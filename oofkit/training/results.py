"""What the trainer is asked to train, and what it returns."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from oofkit.errors import OofkitError, format_list
from oofkit.evaluation import CVSplit
from oofkit.models import Candidate
from oofkit.store import PredictionRecord
from oofkit.training.tasks import FoldResult

logger = logging.getLogger("oofkit")

MAX_LISTED_CHANGES = 3


@dataclass(frozen=True)
class TrainingRequest:
    """A candidate to fit on `splits` only. The folds are saved, and no record is created."""

    candidate: Candidate
    splits: Sequence[CVSplit] | None = None


@dataclass(frozen=True)
class TrainingResult:
    """The outcome of training one candidate.

    Attributes
    ----------
    record : PredictionRecord or None
        None after a `failure`, or if only some splits were requested.
    cached : bool
        The record was already stored, so nothing was fitted.
    changes : list of str
        Why the previous record of this name could not be reused.
    fold_results : dict of str to FoldResult
        The result of each split, by its label.
    elapsed_seconds : float
        Wall-clock time during which at least one of its tasks ran.
    """

    candidate: Candidate
    record: PredictionRecord | None = None
    cached: bool = False
    changes: list[str] = field(default_factory=list)
    failure: str = ""
    fold_results: dict[str, FoldResult] = field(default_factory=dict)
    elapsed_seconds: float = 0.0


def create_failure(candidate: Candidate, message: str) -> TrainingResult:
    """Return the result of a `candidate` that could not be trained."""
    return TrainingResult(candidate, failure=message.rstrip("."))


def log_result(result: TrainingResult) -> None:
    """Log the score and the wall-clock time of `result`, or its failure."""
    if result.failure:
        logger.warning("%s failed: %s.", result.candidate.name, result.failure)
    elif result.record:
        duration = "cached" if result.cached else f"{result.elapsed_seconds:.1f} s"
        notes = result.changes
        if result.record.candidate.get("is_truncated"):
            notes = ["stopped by its time limit", *notes]
        reasons = f" ({format_list(notes, MAX_LISTED_CHANGES)})" if notes else ""
        logger.info(
            "%-24s %-30s %s%s", result.record.name, result.record.cv_score, duration, reasons
        )


def raise_if_all_failed(results: Sequence[TrainingResult]) -> list[PredictionRecord]:
    """Return the records of `results`, or raise the first failure if there is no record."""
    records = [result.record for result in results if result.record]
    if results and not records:
        raise OofkitError(f"{results[0].candidate.name} failed: {results[0].failure}.")
    return records
