"""submission.csv: provenance, validation, locks and files that oofkit did not write."""

from pathlib import Path

import pytest

from oofkit import OofkitError
from oofkit.paths import WorkspacePaths
from oofkit.submissions import Provenance
from oofkit.submissions.csv_writer import validate_submission


@pytest.fixture
def locked_submission(monkeypatch):
    """Simulate Windows, where a file that is open in Excel cannot be replaced."""
    replace_path = Path.replace

    def replace_unless_locked(path, target):
        if Path(target).name == "submission.csv":
            raise PermissionError(13, "The process cannot access the file")
        return replace_path(path, target)

    monkeypatch.setattr(Path, "replace", replace_unless_locked)


def test_provenance_of_written_file_has_record_key(workspace):
    record = next(record for record in workspace.board() if record.name == "logistic")
    workspace.pick("logistic")
    provenance = Provenance.find(WorkspacePaths(workspace.path))
    assert (provenance.name, provenance.key) == (record.name, record.key)


def test_write_over_edited_file_keeps_a_copy(workspace):
    Path("submission.csv").write_text("the user's file")
    workspace.remove("logistic")
    assert Path("submission.csv").read_text() == "the user's file"
    workspace.train("logistic")
    assert [path.read_text() for path in Path("submissions").glob("*.csv")] == ["the user's file"]


def test_train_with_locked_file_warns_and_continues(workspace, locked_submission, cli):
    workspace.remove("logistic")
    assert "Excel" in cli("train", "knn").stderr
    assert "knn" in cli("board").stdout


def test_submit_with_locked_file_does_not_send_old_content(workspace, kaggle, cli, request):
    workspace.train("knn")
    workspace.pick("logistic")
    request.getfixturevalue("locked_submission")
    cli("submit", "knn", expected_error="submission.csv")
    assert not kaggle.uploads


@pytest.mark.parametrize(
    ("first_row", "message"),
    [
        ("301,0.5", "sample's ids"),
        ("300,", "missing or non-numeric"),
        ("300,inf", "missing or infinite"),
        ("300,0.5,1", "well-formed"),
    ],
)
def test_validate_submission_with_invalid_row_names_problem(workspace, first_row, message):
    header, _, *rows = Path("submission.csv").read_text().splitlines()
    with pytest.raises(OofkitError, match=message):
        validate_submission(workspace.competition, "\n".join([header, first_row, *rows]).encode())
