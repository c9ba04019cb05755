"""Creating and updating a workspace."""

import shutil
from pathlib import Path

import pytest
from fake_kaggle import KEY, USER
from helpers import METRIC_BY_TASK, make_tables, make_workspace, read_submission, write_tables

from oofkit import Workspace


class SimulatedKill(BaseException):
    pass


@pytest.mark.parametrize("write_count", range(7))
def test_create_interrupted_at_any_write_can_be_repeated(monkeypatch, write_count):
    replace_path = Path.replace
    remaining_writes = iter(range(write_count))

    def replace_until_killed(path, target):
        if next(remaining_writes, None) is None:
            raise SimulatedKill
        return replace_path(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_until_killed)
        with pytest.raises(SimulatedKill):
            _ = Workspace.create("titanic").competition
    competition = Workspace.create("titanic").competition
    assert (competition.settings.recipe, competition.settings.metric) == ("titanic", "accuracy")
    assert (len(competition.train), len(competition.test)) == (891, 418)


def test_create_data_directory_with_recipe_runs_it_only_once_accepted(cli):
    source = write_tables(Path("their-data"), *make_tables())
    (source / "recipe.py").write_text(f"open({str(Path('marker').resolve())!r}, 'w')\n")
    cli("download", source, "--metric", "auc")
    assert "came with the data" in cli("train", "knn", "--dir", source).stderr
    assert not Path("marker").exists()
    cli("recipe", "--dir", source)
    cli("train", "knn", "--dir", source)
    assert Path("marker").exists()


def test_create_inside_source_follows_later_edits_of_the_tables():
    workspace = Workspace.create(write_tables(Path("comp"), *make_tables()), metric="auc")
    workspace.train("knn")
    write_tables(Path("comp"), *make_tables(row_count=150, seed=1))
    assert not Workspace("comp").board()
    workspace.train("knn")
    assert len(read_submission(workspace)) == 50


@pytest.mark.parametrize("is_archive", [False, True])
@pytest.mark.parametrize("renamed", [{"y": "z"}, {"a": "p", "b": "q", "colour": "r"}])
def test_update_from_another_competition_is_refused(cli, is_archive, renamed):
    workspace = make_workspace()
    assert len(workspace.competition.train) == 300
    files = {path: path.read_bytes() for path in Path("ws/data").iterdir()}
    source = write_tables(Path("other"), *(t.rename(columns=renamed) for t in make_tables(seed=1)))
    if is_archive:
        source = shutil.make_archive("other", "zip", source)
    cli("download", source, "--dir", "ws", expected_error="another competition")
    assert {path: path.read_bytes() for path in Path("ws/data").iterdir()} == files


def test_download_failed_metric_lookup_is_retried(cli, fake_kaggle, monkeypatch):
    fake_kaggle.reset()
    archive = shutil.make_archive("served", "zip", write_tables(Path("served"), *make_tables()))
    fake_kaggle.archives["my-competition"] = Path(archive).read_bytes()
    monkeypatch.setenv("KAGGLE_USERNAME", USER)
    monkeypatch.setenv("KAGGLE_KEY", KEY)
    with monkeypatch.context() as patch:
        patch.setitem(fake_kaggle.competition, "evaluationMetric", "")
        cli("download", "my-competition", expected_error="--metric")
    cli("download", "my-competition")
    assert Workspace("my-competition").competition.settings.metric == "auc"


@pytest.mark.parametrize(
    ("option", "expected_error"),
    [
        ("--target=missing", "Unknown column of train.csv 'missing'"),
        ("--target=a", "a has 283 classes"),
        ("--id=missing", "Unknown column of test.csv 'missing'"),
        ("--id=colour", "duplicate ids"),
        ("--metric=missing", "Unknown metric"),
        ("--metric=auc", "y has 297 classes"),
    ],
)
def test_run_with_refused_option_leaves_the_settings(cli, option, expected_error):
    metric = "rmse" if option == "--metric=auc" else "auc"
    workspace = make_workspace("regression" if metric == "rmse" else "binary")
    workspace.train("knn")
    settings = Path("ws/competition.toml").read_text()
    cli("run", "--dir=ws", "--models=knn", option, expected_error=expected_error)
    assert Path("ws/competition.toml").read_text() == settings
    assert Workspace("ws").train("knn").cached


@pytest.mark.parametrize("target", ["missing", "a"])
def test_download_with_refused_target_keeps_only_the_metric(cli, target):
    source = write_tables(Path("files"), *make_tables())
    cli("download", source, "--dir=ws", "--metric=auc", "--target", target, expected_error=target)
    assert Workspace("ws").competition.settings.target == ["y"]


@pytest.mark.parametrize(("task", "metric"), [("regression", "auc"), ("multiclass", "rmse")])
def test_download_with_refused_first_metric_does_not_store_it(cli, task, metric):
    source = write_tables(Path("files"), *make_tables(task))
    cli("download", source, "--dir=ws", "--metric", metric, expected_error="y ")
    assert metric not in Path("ws/competition.toml").read_text()
    cli("download", source, "--dir=ws", "--metric", METRIC_BY_TASK[task])


def test_download_refused_for_its_data_keeps_the_options(cli):
    train, test, _ = make_tables()
    tables = (train.assign(z=train.y, day="01/02/2024"), test.assign(day="01/02/2024"), None)
    source = write_tables(Path("files"), *tables)
    cli("download", source, "--dir=ws", "--metric=auc", "--target=z", expected_error="date_order")
    with Path("ws/competition.toml").open("a") as file:
        file.write('date_order = "day-first"\n')
    assert Workspace("ws").competition.settings.target == ["z"]
