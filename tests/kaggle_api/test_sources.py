"""Original data from a dataset and predictions from a notebook, with the real SDK."""

import io
from pathlib import Path

import numpy as np
import pytest
from helpers import create_workspace, get_leaderboard_names, make_tables, make_workspace
from kaggle_helpers import make_archive

from oofkit import OofkitError, Workspace

ORIGINAL_CSV = make_tables(row_count=60, seed=1)[0].drop(columns="id").to_csv(index=False)


def create_with_original(kaggle, reference, files):
    kaggle.datasets["owner/source-data"] = {"archive": make_archive(files)}
    return create_workspace(make_tables(), "auc", settings=f'original = "{reference}"\n')


@pytest.mark.parametrize(
    "reference", ["owner/source-data", "https://www.kaggle.com/datasets/owner/source-data/data"]
)
def test_original_dataset_is_downloaded_once(kaggle, reference):
    files = {"train.csv": ORIGINAL_CSV, "dictionary.csv": "name,meaning\na,first\n"}
    workspace = create_with_original(kaggle, reference, files)
    assert len(workspace.competition.original_y) == 60
    assert len(Workspace(workspace.path).competition.train) == 300
    assert kaggle.calls.count("DownloadDataset") == 1


def test_original_dataset_with_two_matching_tables_requires_choice(kaggle):
    files = {"red.csv": ORIGINAL_CSV, "white.csv": ORIGINAL_CSV.replace("red", "white")}
    workspace = create_with_original(kaggle, "owner/source-data", files)
    with pytest.raises(OofkitError, match=r'original = "owner/source-data/red\.csv"'):
        workspace.train("logistic")
    settings_path = workspace.path / "competition.toml"
    settings_path.write_text(settings_path.read_text().replace("-data", "-data/white.csv"))
    assert "white" in set(workspace.competition.table.colour)


def test_original_dataset_that_does_not_exist_is_named(kaggle):
    workspace = create_with_original(kaggle, "owner/misspelled", {})
    with pytest.raises(OofkitError, match="dataset owner/misspelled"):
        workspace.train("logistic")


def serialize_predictions(table):
    buffer = io.BytesIO()
    np.save(buffer, 1 / (1 + np.exp(-table.a.to_numpy())))
    return buffer.getvalue()


@pytest.mark.parametrize("source", ["owner/my-model", "https://www.kaggle.com/code/owner/my-model"])
def test_add_from_notebook_imports_its_predictions(kaggle, cli, source):
    workspace = make_workspace()
    train, test, _ = make_tables()
    kaggle.notebook_outputs["owner/my-model"] = {
        "model.pkl": b"never downloaded",
        "notes.txt": b"never downloaded",
        "oof.npy": serialize_predictions(train),
        "test.npy": serialize_predictions(test),
    }
    cli("add", source, "--dir", "ws")
    assert get_leaderboard_names(workspace) == {"my-model"}
    assert kaggle.calls.count("output") == 2


@pytest.mark.parametrize(
    ("outputs", "message"),
    [({"model.pkl": b""}, "has no output file"), ({"../oof.npy": b""}, "invalid file name")],
)
def test_add_from_notebook_without_usable_output_is_refused(kaggle, cli, outputs, message):
    make_workspace()
    kaggle.notebook_outputs["owner/my-model"] = outputs
    cli("add", "owner/my-model", "--dir", "ws", expected_error=message)
    assert "output" not in kaggle.calls


def test_add_with_misspelled_local_path_does_not_contact_kaggle(kaggle, cli):
    make_workspace()
    Path("team").mkdir()
    cli("add", "team/misspelled", "--dir", "ws", expected_error="does not exist")
    assert not kaggle.calls
