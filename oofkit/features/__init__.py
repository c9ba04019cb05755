"""Tables to model input: user steps, automatic vectorization and encoders fitted in each fold."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
