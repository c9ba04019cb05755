"""The client, and the fake's rejection of invalid requests."""

import pytest
from kagglesdk.competitions.types.competition_api_service import ApiGetLeaderboardRequest

from oofkit import OofkitError
from oofkit.kaggle import KaggleClient


def test_submit_file_without_upload_is_rejected(kaggle):
    with pytest.raises(OofkitError, match="has no upload"):
        KaggleClient("demo").submit_file("made-up-blob", "description")
    assert not kaggle.submissions


def test_fake_with_unimplemented_method_returns_not_found(kaggle):
    session = KaggleClient("demo").session
    service = session.sdk.competitions.competition_api_client
    with pytest.raises(OofkitError, match="Unknown method GetLeaderboard"):
        session.send_request(lambda: service.get_leaderboard(ApiGetLeaderboardRequest()), "read")


def test_wait_for_score_of_pending_submission_times_out(kaggle):
    ref = kaggle.add_submission("pending", status="PENDING")
    assert KaggleClient("demo").wait_for_score(ref, timeout_seconds=100) is None
    assert 70 <= sum(kaggle.delays) <= 100
