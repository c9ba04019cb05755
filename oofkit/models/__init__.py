"""Level-1 models: their interface, their registry, and the pipeline that fits one on a fold."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
