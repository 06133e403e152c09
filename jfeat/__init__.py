"""Unsupervised feature learning with K-means and single-link grouping, in JAX.

Names are imported when first used, so that `import jfeat` and `jfeat --help` stay quick.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in __all__ if name != "KMeans"]  # it needs an extra
