"""From a tabular Kaggle competition to a scored submission, with scores that hold."""

import lazy_loader

# Each name in __init__.pyi is imported on first use: pandas and the boosters take a second to load.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
