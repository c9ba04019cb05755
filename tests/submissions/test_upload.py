"""At-most-once submission, with the real SDK against the fake."""

from pathlib import Path

import pytest
from fake_kaggle import Response, make_error_response


def test_submit_of_duplicate_requires_again(workspace, kaggle, cli):
    cli("submit")
    cli("submit", expected_error="scored 0.701")
    assert len(kaggle.submissions) == 1
    cli("submit", "--again", "-m", "once more")
    assert kaggle.submissions[1]["description"].startswith("once more")


@pytest.mark.parametrize(("is_total", "message"), [(False, "daily"), (True, "total")])
def test_submit_at_limit_names_it_and_uploads_nothing(workspace, kaggle, cli, is_total, message):
    limits = {"numToday": 1, "numTotal": 9, "numAllowedNow": 0, "limitedByTotal": is_total}
    kaggle.overrides["GetSubmissionLimits"] = [Response(body=limits)]
    cli("submit", expected_error=f"{message} submission limit")
    assert not kaggle.uploads


@pytest.mark.parametrize("response", [Response(500), Response(404), Response(403), Response()])
def test_submit_with_unavailable_limits_proceeds(workspace, kaggle, cli, response):
    kaggle.overrides["GetSubmissionLimits"] = [response] * 4
    cli("submit")
    assert len(kaggle.submissions) == 1


def test_submit_of_invalid_file_uploads_nothing(workspace, kaggle, cli):
    path = Path("submission.csv")
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))
    cli("submit", expected_error="has 99 rows, and the sample 100")
    assert not kaggle.uploads


@pytest.mark.parametrize(
    ("method", "response", "message"),
    [
        ("upload", Response(500), "Could not upload"),
        ("upload", Response(403), "Could not upload"),
        ("upload", Response(fault="drop"), "Could not upload"),
        ("StartSubmissionUpload", Response(body={"token": "blob"}), "Could not upload"),
        ("CreateSubmission", make_error_response(400, "Not allowed: notebooks only"), "notebooks"),
    ],
)
def test_submit_failure_is_not_recorded(workspace, kaggle, cli, method, response, message):
    kaggle.overrides[method] = [response] * 4
    assert not cli("submit", expected_error=message).stdout
    assert not kaggle.submissions
    assert not workspace.history(offline=True)
    kaggle.overrides.clear()
    cli("submit")
    assert len(kaggle.submissions) == 1


@pytest.mark.parametrize("fields", [{"fault": "drop"}, {"status": 502}, {"body": {"message": "?"}}])
def test_submit_with_lost_response_is_not_repeated(workspace, kaggle, cli, fields):
    kaggle.overrides["CreateSubmission"] = [Response(**fields, is_processed=True)]
    assert "Public score: 0.701" in cli("submit").stdout
    assert kaggle.calls.count("CreateSubmission") == len(kaggle.submissions) == 1


def test_submit_after_unconfirmed_submission_is_refused(workspace, kaggle, cli):
    kaggle.overrides["CreateSubmission"] = [Response(fault="drop", is_processed=True)]
    kaggle.overrides["ListSubmissions"] = [Response()] * 20
    cli("submit", expected_error="was not sent again")
    cli("submit", expected_error="may have reached Kaggle")
    kaggle.overrides.clear()
    cli("submit", expected_error="scored 0.701")
    assert len(kaggle.submissions) == 1


def test_submit_with_scoring_error_shows_it(workspace, kaggle, cli):
    kaggle.overrides["GetSubmission"] = [
        make_error_response(404, "Not yet"),
        Response(body={"ref": 1}),
        Response(body={"ref": 1, "status": "ERROR", "errorDescription": "Wrong header"}),
    ]
    cli("submit", expected_error="Wrong header")


def test_submit_file_to_notebook_only_competition_names_the_option(workspace, kaggle, cli):
    kaggle.competition["isKernelsSubmissionsOnly"] = True
    cli("submit", expected_error="oofkit submit --notebook")
    assert not workspace.history(offline=True)
