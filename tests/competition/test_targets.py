"""Labels, missing-value markers and the positive class."""

from pathlib import Path

import numpy as np
import pytest
from helpers import create_workspace, make_tables, read_submission

from oofkit import OofkitError, Workspace
from oofkit.submissions.csv_writer import validate_submission


def load_labels(counts, metric, sample_value=0.5, sample_name="y", name="y", settings=""):
    labels = np.repeat(list(counts), list(counts.values()))
    train, test, sample = make_tables(row_count=len(labels))
    train = train.drop(columns="y").assign(**{name: labels})
    sample = sample[["id"]].assign(**{sample_name: sample_value})
    return create_workspace((train, test, sample), metric, settings=settings).competition


@pytest.mark.parametrize(
    ("labels", "name", "sample_name", "expected"),
    [
        (("fraud", "legit"), "status", "fraud", "fraud"),
        (("fraud", "legit"), "status", "prob_legit", "legit"),
        (("fraud", "legit"), "status", "not_fraud", "legit"),
        (("fraud", "legit"), "isFraud", "isFraud", "fraud"),
        (("Churned", "Stayed"), "churn", "prediction", "Churned"),
        (("default", "no default"), "y", "y", "default"),
        (("dissatisfied", "satisfied"), "satisfaction", "satisfaction", "satisfied"),
        (("neutral or dissatisfied", "satisfied"), "y", "y", "satisfied"),
        (("paid", "unpaid"), "status", "unpaid", "unpaid"),
        (("cancer", "none"), "y", "y", "cancer"),
        (("Absence", "Presence"), "Heart Disease", "Heart Disease", "Presence"),
        (("ja", "nein"), "y", "y", "ja"),
        (("N", "Y"), "y", "y", "Y"),
        (("<=50K", ">50K"), "income", "income", ">50K"),
        (("C", "D"), "Status", "Status_C", "C"),
        (("0", "1"), "fraud", "not_fraud", "0"),
        (("0", "1"), "no_show", "no_show", "1"),
        (("0", "1"), "target_0", "target_0", "1"),
        (("-1", "1"), "y", "prediction", "1"),
    ],
)
def test_positive_class_with_telling_names_is_inferred(labels, name, sample_name, expected):
    competition = load_labels(
        dict(zip(labels, (30, 20), strict=True)), "auc", 0.5, sample_name, name
    )
    assert competition.settings.positive_class == expected
    assert (competition.y[:30] == (labels[0] == expected)).all()
    assert f"positive class {expected!r}" in competition.summary[1]


@pytest.mark.parametrize(("rate", "expected"), [(0.2, "cat"), (0.79, "dog")])
def test_positive_class_with_base_rate_in_sample_is_inferred(rate, expected):
    assert load_labels({"cat": 10, "dog": 40}, "auc", rate).settings.positive_class == expected


@pytest.mark.parametrize(("metric", "value"), [("auc", 0.5), ("logloss", 0), ("f1", "F")])
def test_positive_class_when_ambiguous_is_required(metric, value):
    with pytest.raises(OofkitError, match=r"could be 'F' or 'M'.*positive_class"):
        load_labels({"F": 30, "M": 20}, metric, value)


def test_positive_class_when_its_evidence_is_lost_stays_as_inferred():
    assert load_labels({"cat": 10, "dog": 40}, "auc", 0.2).settings.positive_class == "cat"
    path = Path("ws/data/sample_submission.csv")
    path.write_text(path.read_text().replace(",0.2", ",0.5"))
    assert Workspace("ws").competition.settings.positive_class == "cat"


def test_positive_class_when_irrelevant_is_not_required():
    assert load_labels({"F": 30, "M": 20}, "accuracy", "F").settings.classes == ["F", "M"]


@pytest.mark.parametrize(
    ("metric", "labels"),
    [
        ("accuracy", ["28 \u33a1", "5 m\u00b2", "20 \u2103"]),
        ("accuracy", ["\uff21\u578b", "\uff76\uff80\uff76\uff85", "Cafe\u0301"]),
        ("accuracy", ["\u00bd day", "full\u00a0day", "more\u2026"]),
        ("qwk", ["\uff11", "\uff12", "\uff13"]),
    ],
)
def test_labels_with_compatibility_characters_are_submitted_unchanged(metric, labels):
    train, test, sample = make_tables()
    train["y"] = np.take(labels, np.digitize(train.a, [-0.5, 0.5]))
    workspace = create_workspace((train, test, sample.assign(y=labels[0])), metric)
    workspace.train("ridge")
    assert set(read_submission(workspace).y) == set(labels)


@pytest.mark.parametrize(
    ("header", "sample_label", "expected"),
    [
        ("id,y", " <=50K", {" <=50K", " >50K"}),
        ("id,y", "<=50K", {"<=50K", ">50K"}),
        ("id, y", " <=50K", {"<=50K", ">50K"}),
    ],
)
def test_labels_with_leading_spaces_follow_the_sample(header, sample_label, expected):
    train, test, sample = make_tables()
    train["y"] = np.where(train.a > 0, " >50K", " <=50K")
    sample = sample.assign(y=sample_label).set_axis(header.split(","), axis=1)
    workspace = create_workspace((train, test, sample), "accuracy")
    workspace.train("ridge")
    assert set(read_submission(workspace).y) == expected
    validate_submission(workspace.competition, (workspace.path / "submission.csv").read_bytes())


def test_labels_with_two_unicode_spellings_are_one_class():
    competition = load_labels({"Cafe\u0301": 25, "Caf\u00e9": 5, "Tea": 20}, "accuracy", "Tea")
    assert competition.settings.classes == ["Cafe\u0301", "Tea"]


def test_positive_class_when_declared_overrides_inference():
    competition = load_labels({"0": 30, "1": 20}, "auc", settings="positive_class = 0\n")
    assert competition.y.mean() == 0.6


@pytest.mark.parametrize(
    ("counts", "sample_value", "classes", "row_count"),
    [
        ({"1.1": 20, "1.10": 20, "1.2": 20}, "1.2", ["1.1", "1.10", "1.2"], 60),
        ({"01": 20, "1": 20, "2": 20}, "2", ["01", "1", "2"], 60),
        ({"1": 20, "1.0": 10, "2": 20}, "2", ["1", "2"], 50),
        ({"01": 9, "1": 20, "02": 9, "2": 20}, "2", ["1", "2"], 58),
        ({"a": 20, "A": 20, "b": 20}, "b", ["A", "a", "b"], 60),
        ({"cat": 20, "Cat ": 5, "dog": 20, "dog.": 9}, "dog", ["cat", "dog"], 54),
        ({"no": 20, "yes": 20, "NA": 50, "None": 3}, "no", ["no", "yes"], 40),
        ({"cat": 20, "dog": 20, "?": 5}, "cat", ["cat", "dog"], 40),
        ({"low": 20, "high": 20, "None": 20}, "low", ["high", "low", "None"], 60),
        ({"EU": 20, "AS": 20, "NA": 20}, "EU", ["AS", "EU", "NA"], 60),
        ({"1": 20, "2": 20, "None": 20}, "None", ["1", "2", "None"], 60),
        ({"1": 20, "2": 20, "NaN": 20}, "1", ["1", "2"], 40),
    ],
)
def test_labels_with_variants_are_resolved_and_named(counts, sample_value, classes, row_count):
    competition = load_labels(counts, "accuracy", sample_value)
    assert competition.settings.classes == classes
    assert len(competition.y) == row_count
    assert "`classes` overrides" in "".join(competition.summary)


def test_labels_when_declared_are_never_merged():
    settings = 'classes = ["cat", "Cat", "NA"]\n'
    competition = load_labels({"cat": 9, "Cat": 8, "NA": 7}, "accuracy", "cat", settings=settings)
    assert np.bincount(competition.y.astype(int)).tolist() == [9, 8, 7]


def test_labels_with_third_class_under_auc_are_listed():
    with pytest.raises(OofkitError, match=r"3 classes \(maybe, no, yes\)"):
        load_labels({"no": 20, "yes": 20, "maybe": 20}, "auc")


def test_gini_with_continuous_target_is_a_regression():
    assert (
        create_workspace(make_tables("regression"), "gini").competition.settings.task
        == "regression"
    )
