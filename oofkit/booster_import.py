"""Import LightGBM and XGBoost."""

import copyreg
import importlib
import importlib.util
import os
import sys
from functools import cache
from typing import Any

from oofkit.errors import OofkitError

OPENMP_INSTALL_COMMANDS = {
    "libomp": "brew install libomp",
    "libgomp": "apt-get install libgomp1",
    "vcomp140": "winget install Microsoft.VCRedist.2015+.x64",
}
WORKER_VARIABLE = "OOFKIT_WORKER"
"""Set in a local worker, where only one thread imports modules."""


def import_booster(name: str) -> Any:
    """Import `lightgbm` or `xgboost`. If its OpenMP runtime is missing, name the remedy."""
    try:
        if name == "lightgbm" and WORKER_VARIABLE in os.environ:
            return _import_lightgbm_core()
        return importlib.import_module(name)
    except (OSError, ValueError) as error:  # XGBoostError is a ValueError.
        # XGBoost lists every platform's runtime before the loader's own message.
        loader_message = str(error).rpartition("Error message(s)")[2].lower()
        for runtime, command in OPENMP_INSTALL_COMMANDS.items():
            if runtime in loader_message:
                raise OofkitError(
                    f"{name} needs the OpenMP runtime {runtime}. Install it with `{command}`."
                ) from error
        raise


def load_lightgbm_booster(model_text: str) -> Any:
    """Unpickle a booster. Saved models refer to this function by name."""
    return import_booster("lightgbm").Booster(model_str=model_text)


@cache
def _import_lightgbm_core() -> Any:
    """Import LightGBM without scikit-learn, which takes most of its import time.

    The copy has a private name, so the user's code still gets the whole library.
    """
    if "sklearn" in sys.modules:
        return importlib.import_module("lightgbm")
    spec: Any = importlib.util.find_spec("lightgbm")
    spec = importlib.util.spec_from_file_location("_lightgbm_core", spec.origin)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.modules["sklearn"] = None  # type: ignore[assignment]
    try:
        spec.loader.exec_module(module)
    finally:
        del sys.modules["sklearn"]
    copyreg.pickle(module.Booster, lambda b: (load_lightgbm_booster, (b.model_to_string(),)))
    return module
