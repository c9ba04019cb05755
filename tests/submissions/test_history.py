"""Stored submission records and the suggested finals."""

import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from fake_kaggle import Response
from helpers import QUICK_PARAMS

STORED_RECORD = {
    "idempotency_token": "0a1b2c3d",
    "date": "2026-01-01 10:00:00",
    "status": "complete",
    "description": "linear, held out 0.9 [oofkit 0a1b2c3d]",
    "content_digest": "0123456789abcdef",
    "name": "linear",
    "cv_score": 0.9,
    "greater_is_better": True,
    "weights": {"knn": 1.0},
    "ref": 7,
    "public": 0.8,
    "private": None,
    "error": "",
}


def write_record(stored):
    Path("submissions").mkdir(exist_ok=True)
    Path("submissions/0a1b2c3d.json").write_text(json.dumps(stored))


def test_history_joins_all_pages_to_records_and_suggests_finals(workspace, kaggle, cli):
    for index in range(4):
        kaggle.add_submission(f"a teammate's submission {index}")
    workspace.train("lightgbm", params=QUICK_PARAMS)
    workspace.train("knn")
    workspace.blend({"logistic": 0.98, "knn": 0.02}, name="near-copy")
    for name in ("logistic", "near-copy", "lightgbm", "knn"):
        cli("submit", name)
    history = json.loads(cli("history", "--json").stdout)
    assert sorted(item["public"] for item in history) == [float(f"0.70{n}") for n in range(1, 9)]
    scores = {record.name: record.score for record in workspace.board()}
    local = {item["name"]: item for item in history if item["name"]}
    assert len(local) == 4
    assert all(item["held_out"] == scores[name] for name, item in local.items())
    assert local["near-copy"]["weights"] == pytest.approx({"logistic": 0.98, "knn": 0.02})
    best, alternative = workspace.history(offline=True).finals
    assert best.name == max(local, key=scores.get)
    assert alternative.name in ("lightgbm", "knn")
    assert "built differently" in cli("history").stdout


def test_history_after_deadline_shows_private_score(workspace, kaggle, cli):
    cli("submit")
    assert "private" not in cli("history").stdout
    kaggle.submissions[0]["privateScore"] = "0.65432"
    assert "0.65432" in cli("history").stdout


def test_history_with_path_in_stored_token_deletes_nothing(workspace, cli):
    write_record(STORED_RECORD | {"idempotency_token": "../data/train", "status": "unconfirmed"})
    assert "not a valid submission record" in cli("history").stderr
    assert Path("data/train.csv").exists()


@pytest.mark.parametrize(
    "stored", [[], STORED_RECORD | {"cv_score": "high"}, {"idempotency_token": "0a1b2c3d"}]
)
def test_history_with_malformed_record_skips_it(workspace, cli, stored):
    write_record(stored)
    result = cli("history", "--offline", "--json")
    assert json.loads(result.stdout) == []
    assert "0a1b2c3d.json" in result.stderr


def test_history_with_old_unconfirmed_record_deletes_it(workspace):
    write_record(STORED_RECORD | {"status": "unconfirmed", "ref": 0})
    assert not workspace.history()


def test_submit_and_history_show_rank_and_deadline(workspace, kaggle, cli):
    deadline = datetime.now(UTC) + timedelta(days=3, hours=1)
    kaggle.competition |= {"teamCount": 3456, "deadline": f"{deadline:%Y-%m-%dT%H:%M:%S}Z"}
    assert "Not ranked yet among 3,456 teams." in cli("history").stdout
    kaggle.competition["userRank"] = 12
    expected = f"Rank 12 of 3,456 teams. Deadline {deadline:%Y-%m-%d %H:%M} UTC (days left: 3)."
    assert expected in cli("submit").stdout
    assert expected in cli("history").stdout


def test_submit_with_unavailable_standing_returns_score(workspace, kaggle):
    kaggle.overrides["GetCompetition"] = [Response(500)] * 4
    submission = workspace.submit()
    assert (submission.public, submission.standing) == (0.701, None)


def test_history_without_submissions_suggests_two_records(workspace, cli):
    workspace.train("knn")
    first, second = workspace.history(offline=True).suggested_records
    assert first.name == workspace.board().selected_name
    assert second.name != first.name
    assert f"finals to submit: {first.name} (" in cli("history", "--offline").stdout


def test_history_with_test_only_blend_shows_no_cv_score(workspace, kaggle, cli):
    workspace.predict("data/test.csv").assign(y=0.5).to_csv("public.csv", index=False)
    selection = workspace.blend_test_only("public.csv", 0.2)
    assert "no cross-validated score" in repr(selection)
    assert "cross-validated" not in cli("submit").stdout
    history = workspace.history()
    assert history[0].cv_score is None
    assert history.get_rows()[1][1:3] == ["test-only", "unscored"]
    assert "test-only (unscored)" in repr(history)
    assert "Out-of-fold errors of logistic" in workspace.report().read_text()
