"""Task scheduling on local processes or a Dask cluster. It imports no machine learning code."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
