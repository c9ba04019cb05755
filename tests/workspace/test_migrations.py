"""Workspaces that oofkit 0.1.0 wrote. Each `expected.json` holds what that release reported."""

import errno
import json
import runpy
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
from helpers import get_leaderboard_names, make_workspace

from oofkit import Workspace
from oofkit.hashing import compute_digest, digest_bytes
from oofkit.store import fingerprint

FIXTURES_DIRECTORY = Path(__file__).parents[1] / "workspaces"
FIXTURE_NAMES = [
    "built-in-recipe",
    "custom-metric",
    "external-and-history",
    "irregular-columns",
    "metric-argument",
    "time-folds",
]


def unpack_fixture(name=""):
    shutil.unpack_archive(FIXTURES_DIRECTORY / f"format-1{name and '-'}{name}.zip", "old")
    return Path("old")


def open_workspace():
    metric_file = Path("old/custom.py")
    metric = runpy.run_path(str(metric_file))["metric"] if metric_file.exists() else None
    return Workspace("old", metric=metric)


def read_expected(key):
    return json.loads(Path("old/expected.json").read_text())[key]


def assert_expected_leaderboard():
    leaderboard = open_workspace().board()
    for row, expected in zip(leaderboard.to_json(), read_expected("leaderboard"), strict=True):
        assert {key: row[key] for key in expected} == expected
    fold_scores = {record.name: record.cv_score.folds for record in leaderboard}
    assert fold_scores == read_expected("fold_scores")


def get_model_names(workspace):
    return {record.name for record in workspace.board() if not record.members}


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def append_text(path, text):
    path.write_text(path.read_text() + text)


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_migration_format_1_keeps_leaderboard_and_allows_training(name):
    root = unpack_fixture(name)
    stored_files = read_files(root / "predictions")
    assert_expected_leaderboard()
    workspace = open_workspace()
    assert len(workspace.competition.folds) == len(workspace.predictions("knn").oof)
    assert_expected_leaderboard()
    assert stored_files.items() <= read_files(root / "predictions").items()
    assert "workspace_format = 2" in (root / "competition.toml").read_text()

    workspace.train("logistic", "new", params={"alpha": 7})
    assert workspace.blend().weights.keys() >= {"knn", "logistic", "new"}
    shutil.move("old", "moved")
    shutil.copytree("moved", "old")
    assert get_leaderboard_names(open_workspace()) >= {"knn", "logistic", "new", "blend"}


def test_migration_history_keeps_every_submission(cli):
    unpack_fixture("external-and-history")
    history = json.loads(cli("history", "--offline", "--json", "--dir", "old").stdout)
    for submission, expected in zip(history, read_expected("history"), strict=True):
        assert {key: submission[key] for key in expected} == expected


def test_migration_first_fixture_reproduces_scores_and_submission():
    root = unpack_fixture()
    workspace = open_workspace()
    submission = (root / "submission.csv").read_bytes()
    expected = pd.read_csv("old/expected-board.csv", index_col="name", converters={"score": float})
    assert {record.name: record.score for record in workspace.board()} == expected.score.to_dict()
    assert set(expected.kind) == {"model", "outside", "ensemble"}
    for record in workspace.board():
        score = workspace.competition.evaluator.score(workspace.predictions(record.name).oof)
        assert score.value == pytest.approx(record.score)
        assert score.deviations == pytest.approx(record.cv_score.deviations)
    assert workspace.show("logistic").version_count == 2
    assert workspace.history(offline=True)[0].public == 0.701
    workspace.pick(workspace.board().selected_name)
    assert (root / "submission.csv").read_bytes() == submission
    assert workspace.blend(name="new").weights.keys() == {"logistic", "knn", "teammate"}


@pytest.mark.parametrize("name", ["built-in-recipe", "custom-metric", "irregular-columns"])
def test_migration_read_only_workspace_keeps_leaderboard(name, monkeypatch, cli):
    root = unpack_fixture(name).resolve()
    files = read_files(root)
    make_directory = Path.mkdir

    # File modes do not stop the root user, and every write starts by making its directory.
    def refuse_writes(path, *arguments, **options):
        if path.resolve().is_relative_to(root):
            raise OSError(errno.EROFS, "Read-only file system", str(path))
        make_directory(path, *arguments, **options)

    monkeypatch.setattr(Path, "mkdir", refuse_writes)
    assert_expected_leaderboard()
    cli("show", "knn", "--dir", "old")
    cli("export", "exported", "--dir", "old")
    assert Path("exported/knn_oof.npy").exists()
    assert read_files(root) == files


@pytest.mark.parametrize("write_count", range(4))
def test_migration_interrupted_before_a_write_resumes(write_count, monkeypatch):
    unpack_fixture("custom-metric")
    replace_path = Path.replace
    remaining_writes = iter(range(write_count))

    def interrupt_write(path, target):
        if next(remaining_writes, None) is None:
            raise KeyboardInterrupt
        return replace_path(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupt_write)
        open_workspace().blend(name="interrupted")
    assert_expected_leaderboard()
    assert open_workspace().blend().weights.keys() == {"knn", "logistic"}


@pytest.mark.parametrize("is_migrated", [False, True])
@pytest.mark.parametrize(
    ("filename", "old", "new"),
    [
        ("data/train.csv", "red", "blue"),
        ("competition.toml", "slug =", 'drop = ["color"]\nslug ='),
        ("recipe.py", "table.a * table.b", "table.a / 2"),
        ("recipe.py", "** 3", "** 4"),
    ],
)
def test_migration_edited_input_adopts_no_record(filename, old, new, is_migrated):
    path = unpack_fixture("custom-metric") / filename
    if is_migrated:
        open_workspace()
    original = path.read_text()
    path.write_text(original.replace(old, new, 1))
    assert not open_workspace().board()
    open_workspace().train("logistic", "new")
    assert get_model_names(open_workspace()) == {"new"}
    if is_migrated:
        path.write_text(original)
        assert open_workspace().blend().weights.keys() == {"knn", "logistic"}


def test_migration_comment_added_before_upgrade_keeps_records():
    append_text(unpack_fixture() / "recipe.py", "# a comment\n")
    assert open_workspace().blend().weights.keys() == {"logistic", "knn", "teammate"}


def test_migration_record_of_a_data_file_is_stale_after_its_edit():
    root = unpack_fixture("time-folds")
    (root / "extra.csv").write_text("leak")
    manifest_path = next(root.glob("predictions/knn/*/manifest.json"))
    manifest = json.loads(manifest_path.read_text())
    del manifest["seal"]
    manifest["made_of"]["file extra.csv"] = compute_digest([digest_bytes(b"leak")])
    manifest_path.write_text(json.dumps(manifest | {"seal": compute_digest(manifest)}))
    assert_expected_leaderboard()
    (root / "extra.csv").write_text("fixed")
    assert get_leaderboard_names(open_workspace()) == {"logistic"}


def test_adoption_other_bytecode_keeps_custom_metric_and_recipe_records(monkeypatch):
    recipe = (unpack_fixture("custom-metric") / "recipe.py").read_text()
    root = make_workspace("regression").path
    (root / "recipe.py").write_text(recipe.replace(", TargetEncoding()", ""))
    Workspace(root).train("knn")
    iterate_instructions = fingerprint.iterate_instructions
    monkeypatch.setattr(sys.implementation, "cache_tag", "cpython-399")
    monkeypatch.setattr(
        fingerprint, "iterate_instructions", lambda code: [("NOP", 0), *iterate_instructions(code)]
    )
    assert Workspace(root).blend().weights.keys() == {"knn"}
    (root / "recipe.py").write_text(recipe.replace("table.a * table.b", "1"))
    Workspace(root).train("logistic")
    assert get_model_names(Workspace(root)) == {"logistic"}


@pytest.mark.parametrize("pattern", ["competition.toml", "predictions/knn/*/manifest.json"])
def test_migration_newer_format_is_refused_and_unchanged(cli, pattern):
    path = next(unpack_fixture().glob(pattern))
    text = path.read_text().replace("format = 1", "format = 3")
    text = text.replace('"format": 1', '"format": 3')
    path.write_text(text)
    cli("board", "--dir", "old", expected_error="Upgrade oofkit")
    assert path.read_text() == text
