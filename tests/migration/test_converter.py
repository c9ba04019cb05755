"""Workspaces of older formats. Each `expected.json` holds what the release that wrote it gave."""

import errno
import io
import itertools
import json
import runpy
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
from helpers import create_workspace, get_leaderboard_names, make_tables, make_workspace

from oofkit import Workspace
from oofkit.competition import write_settings
from oofkit.hashing import compute_digest, digest_bytes
from oofkit.paths import WorkspacePaths
from oofkit.store import fingerprint

FIXTURES_DIRECTORY = Path(__file__).parents[1] / "workspaces"
FORMAT_1_NAMES = [
    "1-built-in-recipe",
    "1-custom-metric",
    "1-external-and-history",
    "1-irregular-columns",
    "1-metric-argument",
    "1-time-folds",
]
FORMAT_2_NAMES = [
    "2-binary-external-and-history",
    "2-encoders",
    "2-forecast",
    "2-label-lists",
    "2-multi-target-repeats",
    "2-multiclass",
    "2-recipe",
    "2-regression",
    "2-time-folds",
]
RESCORED_NAMES = ["1-time-folds", "2-forecast", "2-multi-target-repeats", "2-time-folds"]


def unpack_fixture(name):
    shutil.rmtree("old", ignore_errors=True)
    shutil.unpack_archive(FIXTURES_DIRECTORY / f"format-{name}.zip", "old")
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


@pytest.mark.parametrize("name", sorted({*FORMAT_1_NAMES, *FORMAT_2_NAMES} - {*RESCORED_NAMES}))
def test_conversion_keeps_leaderboard_and_stored_data(name):
    root = unpack_fixture(name)
    stored_files = {
        path: content
        for path, content in read_files(root).items()
        if path.suffix in (".csv", ".joblib", ".npy", ".py")
    }
    assert_expected_leaderboard()
    assert "workspace_format = 3" in (root / "competition.toml").read_text()
    assert stored_files.items() <= read_files(root).items()
    assert len(open_workspace().competition.train)  # This runs recipe.py, which `board` does not.
    assert_expected_leaderboard()


@pytest.mark.parametrize("name", RESCORED_NAMES)
def test_conversion_by_board_recomputes_corrected_scores_once(cli, name):
    unpack_fixture(name)
    result = cli("board", "--json", "--dir", "old")
    assert "Recomputed" in result.stderr
    assert "Recomputed" not in cli("board", "--dir", "old").stderr
    rows = {row["name"]: (row["score"], row["error"]) for row in json.loads(result.stdout)}
    old_rows = {row["name"]: (row["score"], row["error"]) for row in read_expected("leaderboard")}
    assert rows.keys() == old_rows.keys()
    workspace = open_workspace()
    for record_name, row in rows.items():
        score = workspace.competition.evaluator.score(workspace.predictions(record_name).oof)
        assert row == pytest.approx((score.value, score.error))
        assert row != old_rows[record_name]


@pytest.mark.parametrize("name", FORMAT_2_NAMES)
def test_conversion_saved_models_give_the_same_predictions_without_a_refit(name, caplog):
    root = unpack_fixture(name)
    workspace = open_workspace()
    artifacts = {path: path.read_bytes() for path in root.glob("predictions/*/*/artifacts/*")}
    for record_name, content in read_expected("predictions").items():
        table = workspace.predict(root / "new-rows.csv", record_name)
        expected = pd.read_csv(io.StringIO(content))
        pd.testing.assert_frame_equal(table, expected, rtol=1e-6, obj=record_name)
    assert "refit" not in caplog.text
    assert artifacts.items() <= read_files(root).items()


@pytest.mark.parametrize("name", [*FORMAT_1_NAMES[1:], "2-recipe"])
def test_conversion_allows_training_and_ensembling_with_old_records(name):
    unpack_fixture(name)
    workspace = open_workspace()
    workspace.train("logistic", "new", params={"alpha": 7})
    assert workspace.blend().weights.keys() >= {"knn", "logistic", "new"}
    shutil.move("old", "moved")
    shutil.copytree("moved", "old")
    assert get_leaderboard_names(open_workspace()) >= {"knn", "logistic", "new", "blend"}


@pytest.mark.parametrize("name", ["1-external-and-history", "2-binary-external-and-history"])
def test_conversion_keeps_every_submission(cli, name):
    unpack_fixture(name)
    history = json.loads(cli("history", "--offline", "--json", "--dir", "old").stdout)
    for submission, expected in zip(history, read_expected("history"), strict=True):
        assert {key: submission[key] for key in expected} == expected


def test_conversion_first_fixture_reproduces_scores_and_submission():
    root = unpack_fixture("1")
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


def test_conversion_retrained_record_names_the_upgrade_and_keeps_its_old_version():
    unpack_fixture("2-time-folds")
    workspace = open_workspace()
    assert workspace.train("knn").changes == ["version of oofkit changed"]
    assert workspace.train("knn").cached
    assert workspace.show("knn").version_count == 2


def test_conversion_keeps_the_manual_selection_and_its_submission():
    root = unpack_fixture("2-binary-external-and-history")
    submission = (root / "submission.csv").read_bytes()
    name = json.loads((root / ".oofkit/selection.json").read_text())["name"]
    assert open_workspace().board().selected_name == name
    assert (
        open_workspace()
        .predict(root / "new-rows.csv")
        .equals(open_workspace().predict(root / "new-rows.csv", name))
    )
    open_workspace().pick(name)
    assert (root / "submission.csv").read_bytes() == submission


def test_conversion_label_lists_stay_classes_by_a_declared_setting():
    root = unpack_fixture("2-label-lists")
    assert open_workspace().competition.settings.task == "multiclass"
    assert open_workspace().train("ridge").rival in {"knn", "logistic", "linear"}
    path = root / "competition.toml"
    path.write_text(path.read_text().replace('task = "multiclass"', ""))
    assert open_workspace().competition.settings.task == "multilabel"


def make_read_only(root, monkeypatch):
    make_directory = Path.mkdir

    # File modes do not stop the root user, and every write starts by making its directory.
    def refuse_writes(path, *arguments, **options):
        if path.resolve().is_relative_to(root.resolve()):
            raise OSError(errno.EROFS, "Read-only file system", str(path))
        make_directory(path, *arguments, **options)

    monkeypatch.setattr(Path, "mkdir", refuse_writes)


@pytest.mark.parametrize(
    ("name", "is_converted"),
    [
        ("1-custom-metric", True),
        ("1-custom-metric", False),
        ("2-binary-external-and-history", False),
    ],
)
def test_read_only_workspace_of_any_format_is_readable_and_unchanged(
    name, is_converted, monkeypatch, cli
):
    root = unpack_fixture(name)
    if is_converted:
        open_workspace()
    files = read_files(root)
    make_read_only(root, monkeypatch)
    assert_expected_leaderboard()
    assert len(open_workspace().history(offline=True)) == len(read_expected("history"))
    cli("show", "knn", "--dir", "old")
    cli("compare", "knn", "logistic", "--dir", "old")
    cli("export", "exported", "--dir", "old")
    assert Path("exported/knn_oof.npy").exists()
    assert read_files(root) == files


@pytest.mark.parametrize(
    "command", ["train knn", "blend", "remove knn", "predict old/new-rows.csv --output new.csv"]
)
def test_read_only_workspace_of_an_older_format_refuses_other_commands(command, monkeypatch, cli):
    make_read_only(unpack_fixture("2-time-folds"), monkeypatch)
    cli(*command.split(), "--dir", "old", expected_error="Copy it to a writable directory")


class SimulatedKill(BaseException):
    pass


def is_killed_during_conversion(monkeypatch, change_count):
    """Convert the workspace, but stop before the change to its files with this index."""
    counter = itertools.count()

    def count_calls(method):
        def call_until_killed(path, *arguments, **options):
            is_change = path.exists() and path.parent.name != "locks"
            if is_change and next(counter) >= change_count:
                raise SimulatedKill
            return method(path, *arguments, **options)

        return call_until_killed

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink"):
            patch.setattr(Path, name, count_calls(getattr(Path, name)))
        try:
            open_workspace()
        except SimulatedKill:
            return True
    return False


@pytest.mark.parametrize("name", ["1-external-and-history", "2-label-lists", "2-time-folds"])
def test_conversion_killed_at_any_point_and_repeated_gives_the_same_files(name, monkeypatch):
    def finish_conversion():
        leaderboard = open_workspace().board().to_json()
        files = read_files(Path("old"))
        del files[Path("old/.oofkit/cache-keys.json")]  # It holds the times of the data files.
        return leaderboard, {path: files[path] for path in files if path.suffix != ".part"}

    unpack_fixture(name)
    expected = finish_conversion()
    for change_count in itertools.count():
        unpack_fixture(name)
        if not is_killed_during_conversion(monkeypatch, change_count):
            break
        assert finish_conversion() == expected, change_count
    assert change_count > 10


@pytest.mark.parametrize("is_converted", [False, True])
@pytest.mark.parametrize(
    ("filename", "old", "new"),
    [
        ("data/train.csv", "red", "blue"),
        ("competition.toml", "slug =", 'drop = ["color"]\nslug ='),
        ("recipe.py", "table.a * table.b", "table.a / 2"),
        ("recipe.py", "** 3", "** 4"),
    ],
)
def test_conversion_edited_input_adopts_no_record(filename, old, new, is_converted):
    path = unpack_fixture("1-custom-metric") / filename
    if is_converted:
        open_workspace()
    original = path.read_text()
    path.write_text(original.replace(old, new, 1))
    assert not open_workspace().board()
    open_workspace().train("logistic", "new")
    assert get_model_names(open_workspace()) == {"new"}
    if is_converted:
        path.write_text(original)
        assert open_workspace().blend().weights.keys() == {"knn", "logistic"}


def test_conversion_comment_added_before_upgrade_keeps_records():
    append_text(unpack_fixture("1") / "recipe.py", "# a comment\n")
    assert open_workspace().blend().weights.keys() == {"logistic", "knn", "teammate"}


def test_conversion_record_of_a_data_file_is_stale_after_its_edit():
    root = unpack_fixture("1-time-folds")
    (root / "extra.csv").write_text("leak")
    manifest_path = next(root.glob("predictions/knn/*/manifest.json"))
    manifest = json.loads(manifest_path.read_text())
    del manifest["seal"]
    manifest["made_of"]["file extra.csv"] = compute_digest([digest_bytes(b"leak")])
    manifest_path.write_text(json.dumps(manifest | {"seal": compute_digest(manifest)}))
    assert "knn" in get_leaderboard_names(open_workspace())
    (root / "extra.csv").write_text("fixed")
    assert get_leaderboard_names(open_workspace()) == {"logistic"}


def test_adoption_other_bytecode_keeps_custom_metric_and_recipe_records(monkeypatch):
    recipe = (unpack_fixture("1-custom-metric") / "recipe.py").read_text()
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
def test_conversion_newer_format_is_refused_and_unchanged(cli, pattern):
    path = next(unpack_fixture("1").glob(pattern))
    text = path.read_text().replace("format = 1", "format = 4")
    text = text.replace('"format": 1', '"format": 4')
    path.write_text(text)
    cli("board", "--dir", "old", expected_error="Upgrade oofkit")
    assert path.read_text() == text


@pytest.mark.parametrize("line", ["", 'join = [{ file = "side.csv", on = "colour" }]\n'])
def test_conversion_keeps_the_joined_columns(line):
    root = make_workspace().path
    (root / "data" / "side.csv").write_text("colour,size\nred,1\nred,2\nblue,4\n")
    path = root / "competition.toml"
    path.write_text(path.read_text().replace("format = 3", "format = 2") + line)
    assert [*Workspace(root).competition.table][4:] == (["size", "rows"] if line else [])


@pytest.mark.parametrize(("step", "expected_id"), [(1, None), (-1, "id")])
def test_conversion_keeps_row_numbers_only_if_a_renamed_id_confirms_them(step, expected_id):
    train, test, sample = make_tables()
    root = create_workspace((train, test[::step], sample.rename(columns={"id": "key"})), "auc").path
    paths = WorkspacePaths(root)
    write_settings(paths, {"id": None, "format": "probability"}, is_inferred=True)
    write_settings(paths, {"workspace_format": 2})
    for _ in range(2):
        assert Workspace(root).competition.settings.id == expected_id
