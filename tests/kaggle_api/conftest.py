import pytest
from kaggle_helpers import serve_competition


@pytest.fixture
def kaggle(fake_kaggle, monkeypatch):
    return serve_competition(fake_kaggle, monkeypatch)
