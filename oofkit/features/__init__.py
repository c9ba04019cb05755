"""Tables to model input: user steps, automatic vectorization and encoders fitted in each fold."""

import pkgutil
from typing import Any

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
_get_own_attribute = __getattr__
# These are documented here, and belong to a package that builds on this one.
_FORECAST_STEP_NAMES = ("ForecastOrigins", "LagFeatures")
__all__ = [*__all__, *_FORECAST_STEP_NAMES]


def __getattr__(name: str) -> Any:  # type: ignore[no-redef]
    if name in _FORECAST_STEP_NAMES:
        return pkgutil.resolve_name(f"oofkit.forecasting.history:{name}")
    return _get_own_attribute(name)
