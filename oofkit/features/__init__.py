"""Tables to model input: user steps, automatic vectorization and encoders fitted in each fold."""

import pkgutil
from typing import Any

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
_get_own_attribute = __getattr__
__all__ = [*__all__, "LagFeatures"]


def __getattr__(name: str) -> Any:  # type: ignore[no-redef]
    # `LagFeatures` is documented here, and belongs to a package that builds on this one.
    if name == "LagFeatures":
        return pkgutil.resolve_name("oofkit.forecasting.history:LagFeatures")
    return _get_own_attribute(name)
