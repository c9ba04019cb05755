"""The rule that selects the record to submit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist

from oofkit.evaluation.evaluator import SUBSAMPLE_COUNT
from oofkit.store import PredictionRecord, RecordKind

# With one record to compare, this is a margin of two standard errors.
FALSE_SELECTION_RATE = 0.025


@dataclass(frozen=True, repr=False)
class Selection:
    """The record in submission.csv, and the reason for selecting it."""

    record: PredictionRecord
    reason: str

    def __repr__(self) -> str:
        return f"Selected {self.record.name}, with {describe_score(self.record)}: {self.reason}."


def describe_score(record: PredictionRecord) -> str:
    """Return the cross-validated score as a phrase, or say that `record` has none of its own."""
    return f"cross-validated {record.cv_score}" if record.is_scored else "no cross-validated score"


def select_record(
    records: Mapping[str, PredictionRecord], default_names: Sequence[str | None]
) -> Selection | None:
    """Select the default record, unless another exceeds it by `compute_margin`.

    Parameters
    ----------
    records : mapping of str to PredictionRecord
        The current records by name. Excluded ones are candidates only if all are excluded.
    default_names : sequence of str
        The first of these that is a candidate is the default. Without one, the best score wins.

    Returns
    -------
    Selection or None
        None if there is no candidate.
    """
    candidates = [record for record in records.values() if not record.exclusion_reason]
    candidates = candidates or [r for r in records.values() if r.kind == RecordKind.MODEL]
    if not candidates:
        return None
    candidates.sort(key=lambda record: -record.cv_score.signed_score)
    names = {record.name for record in candidates}
    default = next((records[name] for name in default_names if name and name in names), None)
    if default is None:
        return Selection(candidates[0], "it has the best score on the leaderboard")
    other_count = len(candidates) - 1
    for record in candidates:
        difference = record.cv_score.compare(default.cv_score)
        if difference.gain > compute_margin(difference.error, default.cv_score.error, other_count):
            gain = f"{difference.gain:.3g} ± {difference.error:.2g}"
            return Selection(record, f"it is {gain} better than the default, {default.name}")
    return Selection(default, "it is the default ensemble, and no record is significantly better")


def compute_margin(paired_error: float, score_error: float, record_count: int) -> float:
    """Return the gain by which one of `record_count` records must exceed the default.

    A gain qualifies if it is significant after a Bonferroni correction. It also qualifies if it
    exceeds both the default's `score_error` and the expected maximum of `record_count` gains from
    noise, because the selection should not trail a record by more than that.
    """
    compute_quantile = NormalDist().inv_cdf
    comparison_count = max(record_count, 1)
    z_score = compute_quantile(1 - FALSE_SELECTION_RATE / comparison_count)
    # The error is itself an estimate, so this expansion converts the quantile to Student's t.
    t_score = z_score + (z_score**3 + z_score) / (4 * (SUBSAMPLE_COUNT - 1))
    expected_max_gain = paired_error * compute_quantile(comparison_count / (comparison_count + 1))
    return min(t_score * paired_error, max(expected_max_gain, score_error))
