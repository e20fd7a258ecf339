"""Compress a table into the path bits of a tree ensemble, and query the file in place."""

# These cannot be imported after the main thread exits, which may be before another thread first calls `compress`.
import concurrent.futures.process
import concurrent.futures.thread  # noqa: F401

import lazy_loader

# The exports in __init__.pyi are imported on first use, because numba, pandas and scikit-learn load slowly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
