"""A missing OpenMP runtime is reported with its install command."""

from pathlib import Path

import pytest

from oofkit import OofkitError
from oofkit.errors import import_booster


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
