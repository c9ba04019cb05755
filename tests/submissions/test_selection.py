"""The rule that selects the record to submit."""

import numpy as np
from prediction_data import make_evaluator

from oofkit.store import PredictionRecord, RecordKind
from oofkit.submissions.selection import select_record

ROW_COUNT = 400
EVALUATOR = make_evaluator("mae", np.zeros(ROW_COUNT))


def make_records(errors_by_name, **fields):
    """Return records whose rows have the given absolute errors."""
    return {
        name: PredictionRecord(
            name=name,
            key=name,
            kind=RecordKind.ENSEMBLE if name == "linear" else RecordKind.MODEL,
            cv_score=EVALUATOR.score(errors[:, None]),
            context={},
            **fields,
        )
        for name, errors in errors_by_name.items()
    }


def select_name(records):
    return select_record(records, ["linear"]).record.name


def test_select_record_margin_grows_with_record_count():
    rng = np.random.default_rng(0)
    errors = 10 + rng.normal(size=ROW_COUNT)
    noise = rng.normal(0, 0.1, ROW_COUNT)
    noise -= noise.mean()
    records = make_records({"linear": errors, "model": errors + noise})
    paired_error = records["model"].cv_score.compare(records["linear"].cv_score).error
    records |= make_records({"model": errors + noise - 2.5 * paired_error})
    assert select_name(records) == "model"
    assert select_name(records | make_records({f"m{i}": errors + 1 for i in range(30)})) == "linear"


def test_select_record_best_of_many_equal_records_does_not_displace_default():
    rng = np.random.default_rng(0)
    errors = 10 + rng.normal(size=ROW_COUNT)
    records = make_records(
        {f"m{i}": rng.normal(errors, 0.2) for i in range(283)} | {"linear": errors}
    )
    differences = [
        record.cv_score.compare(records["linear"].cv_score) for record in records.values()
    ]
    assert any(difference.is_significant for difference in differences)
    assert select_name(records) == "linear"


def test_select_record_default_trailing_by_a_standard_error_is_displaced():
    errors = 10 + np.random.default_rng(0).normal(size=(2, ROW_COUNT))
    errors -= errors.mean(axis=1, keepdims=True) - 10
    records = make_records({"linear": errors[0]})
    records |= make_records({"model": errors[1] - 1.1 * records["linear"].cv_score.error})
    assert not records["model"].cv_score.compare(records["linear"].cv_score).is_significant
    assert select_name(records) == "model"


def test_select_record_excluded_records_are_a_last_resort():
    excluded = make_records({"leaky": np.zeros(ROW_COUNT)}, exclusion_reason="in-sample")
    assert select_name(excluded | make_records({"model": np.ones(ROW_COUNT)})) == "model"
    assert select_name(excluded) == "leaky"
    assert select_record({}, ["linear"]) is None
