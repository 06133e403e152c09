"""From sources to thumbnails and crops, and rows from files.

Decoding runs in worker processes, so only `crops`, `rows` and `buffers` import JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
