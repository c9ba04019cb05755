"""recipe.py, and the starter that `oofkit recipe` writes."""

from helpers import get_leaderboard_names, make_workspace

from oofkit import Workspace


def test_starter_recipe_over_built_in_recipe_trains(cli):
    cli("download", "titanic")
    cli("recipe", "--dir", "titanic")
    cli("train", "logistic", "--dir", "titanic")
    assert Workspace("titanic").board()[0].score > 0.8


def test_starter_recipe_after_training_keeps_the_leaderboard(cli):
    workspace = make_workspace()
    workspace.train("logistic")
    cli("recipe", "--dir", "ws")
    assert get_leaderboard_names(workspace) == {"logistic"}
    assert workspace.train("logistic").cached


def test_recipe_invalid_model_does_not_block_the_others(cli):
    workspace = make_workspace()
    (workspace.path / "recipe.py").write_text(
        "import oofkit\n"
        "from oofkit.search import Plan\n"
        "from sklearn.naive_bayes import GaussianNB\n"
        "models = {'class-only': GaussianNB, 'bayes': GaussianNB()}\n"
        "models['typo'] = oofkit.Candidate('knm')\n"
        "plans = {'default': Plan([], {}, pick='linear')}\n"
    )
    result = cli("run", "--dir", "ws")
    assert get_leaderboard_names(workspace) == {"bayes"}
    assert "class-only" in result.stderr
    assert "knm" in result.stderr
