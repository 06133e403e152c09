"""The best matches of a tile of rows: quantize centroids once, then search any number of rows."""

from jfeat.kernels.codebooks import arrange, quantize, search, tile_rows
from jfeat.kernels.trust import cheapest, default_kernel, trusted
from jfeat.kernels.types import FAR, Candidates, Codebook, Kernel, Precision, Quantized

__all__ = [
    "FAR",
    "Candidates",
    "Codebook",
    "Kernel",
    "Precision",
    "Quantized",
    "arrange",
    "cheapest",
    "default_kernel",
    "quantize",
    "search",
    "tile_rows",
    "trusted",
]
