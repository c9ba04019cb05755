"""Read CSV, Parquet and xlsx files into tables with one type per column."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
