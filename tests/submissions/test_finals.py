"""The choice of two finals from the leaderboard."""

from oofkit.evaluation import Score
from oofkit.store import PredictionRecord, RecordKind
from oofkit.submissions import suggest_finals


def make_record(name, value, noise=0.0, **fields):
    score = Score("auc", True, value, 1.0, [value], [noise, -noise])
    return PredictionRecord(
        name=name, key=name, kind=RecordKind.MODEL, cv_score=score, context={}, **fields
    )


def get_final_names(*others):
    selected = make_record("stack", 0.9, weights={"a": 0.7, "b": 0.3})
    records = {record.name: record for record in (selected, *others)}
    return [record.name for record in suggest_finals(records, "stack")]


def test_suggest_finals_prefers_least_overlap_within_noise():
    others = [make_record("a", 0.899, 0.01), make_record("b", 0.89, 0.01), make_record("c", 0.5)]
    assert get_final_names(*others) == ["stack", "b"]


def test_suggest_finals_without_competitive_record_takes_runner_up():
    assert get_final_names(make_record("a", 0.8), make_record("c", 0.5)) == ["stack", "a"]


def test_suggest_finals_skips_copies_excluded_and_constant_records():
    others = [
        make_record("copy", 0.9, weights={"a": 1.4, "b": 0.6}),
        make_record("leak", 1.0, exclusion_reason="in-sample"),
        make_record("constant", 0.5, method="constant"),
    ]
    assert get_final_names(*others) == ["stack"]
