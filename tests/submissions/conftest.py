import pytest
from kaggle_helpers import copy_workspace, create_trained_workspace, serve_competition


@pytest.fixture
def kaggle(fake_kaggle, monkeypatch):
    return serve_competition(fake_kaggle, monkeypatch)


@pytest.fixture(scope="session")
def trained_workspace_path(tmp_path_factory):
    return create_trained_workspace(tmp_path_factory.mktemp("trained"))


@pytest.fixture
def workspace(kaggle, trained_workspace_path, monkeypatch):
    return copy_workspace(trained_workspace_path, monkeypatch)
