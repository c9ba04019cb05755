"""The client, and the fake's rejection of invalid requests."""

import kagglesdk
import pytest
import requests
from fake_kaggle import KEY, USER
from kagglesdk.competitions.types.competition_api_service import ApiGetLeaderboardRequest

from oofkit import OofkitError
from oofkit.kaggle import KaggleClient
from oofkit.kaggle.session import call_method


def test_submit_file_without_upload_is_rejected(kaggle):
    with pytest.raises(OofkitError, match="has no upload"):
        KaggleClient("demo").submit_file("made-up-blob", "description")
    assert not kaggle.submissions


def test_fake_with_unimplemented_method_returns_not_found(kaggle):
    session = KaggleClient("demo")
    service = kagglesdk.KaggleClient.Competitions(session).competition_api_client
    with pytest.raises(OofkitError, match="Unknown method GetLeaderboard"):
        session.send_request(lambda: service.get_leaderboard(ApiGetLeaderboardRequest()), "read")


def test_wait_for_score_of_pending_submission_times_out(kaggle):
    ref = kaggle.add_submission("pending", status="PENDING")
    assert KaggleClient("demo").wait_for_score(ref, timeout_seconds=100) is None
    assert 70 <= sum(kaggle.delays) <= 100


def test_session_sends_the_request_of_the_official_transport(kaggle, monkeypatch):
    sent_requests = []

    def refuse_request(_session, request, **_):
        sent_requests.append((request.method, request.url, request.body, dict(request.headers)))
        raise InterruptedError

    session = KaggleClient("demo")
    monkeypatch.setattr(requests.Session, "send", refuse_request)
    for environment in ("LOCALHOST", "PROD"):
        monkeypatch.setenv("KAGGLE_API_ENVIRONMENT", environment)
        sdk = kagglesdk.KaggleClient(username=USER, password=KEY, user_agent="oofkit")
        for transport in (sdk.http_client(), session):
            service = kagglesdk.KaggleClient.Competitions(transport).competition_api_client
            with pytest.raises(InterruptedError):
                call_method(service.get_competition, competition_name="demo")
        assert sent_requests.pop() == sent_requests.pop()
