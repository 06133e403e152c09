"""From sources to thumbnails. Decoding runs in worker processes, so nothing here imports JAX."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
