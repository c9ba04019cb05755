"""The built-in models, and the registry with all of them in it.

Every module of this package is imported, so a new model needs no other edit.
"""

import importlib
import pkgutil

from oofkit.models.base import MODELS, find_model, register_model

__all__ = ["MODELS", "find_model", "register_model"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
for _name in ("statistical", "smoothing", "window_models", "pretrained"):
    importlib.import_module(f"oofkit.forecasting.{_name}")
