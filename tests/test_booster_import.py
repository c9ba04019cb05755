"""A missing OpenMP runtime is reported, and a worker's own LightGBM leaves the user's intact."""

from pathlib import Path

import pytest
from helpers import make_workspace

from oofkit import OofkitError
from oofkit.booster_import import import_booster


@pytest.mark.parametrize(
    ("statement", "error_class", "message"),
    [
        ("OSError('Library not loaded: @rpath/libomp.dylib')", OofkitError, "brew install libomp"),
        ("ValueError('libomp on macOS. Error message(s): libgomp.so.1')", OofkitError, "libgomp1"),
        ("OSError('unrelated')", OSError, "unrelated"),
    ],
)
def test_import_booster_load_failure_names_remedy(statement, error_class, message, monkeypatch):
    Path("broken_booster.py").write_text(f"raise {statement}")
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(error_class, match=message):
        import_booster("broken_booster")


def test_user_lightgbm_estimator_trains_on_a_worker_that_ran_the_built_in_model(python):
    make_workspace()
    result = python(
        "-c",
        "import oofkit, lightgbm\n"
        "workspace = oofkit.Workspace('ws')\n"
        "workspace.train('lightgbm')\n"
        "workspace.train(lightgbm.LGBMClassifier(verbosity=-1), 'mine')\n"
        "rows = workspace.competition.test\n"
        "print([len(workspace.predict(rows, name=name)) for name in ('lightgbm', 'mine')])",
    )
    assert "[100, 100]" in result.stdout
