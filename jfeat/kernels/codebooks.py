"""Rounding points, and handing them to a kernel."""

import importlib
from types import ModuleType

import jax.numpy as jnp
from jax import Array, lax

from jfeat.arrays import pad_rows, power_of_two, reduced
from jfeat.devices import on_cpu, tile_values
from jfeat.kernels import portable
from jfeat.kernels.types import FAR, Candidates, Codebook, Kernel, Precision, Quantized


def _module(kernel: Kernel) -> ModuleType:
    return importlib.import_module(f"jfeat.kernels.{kernel}")  # Pallas is slow to import


def quantize(x: Array, precision: Precision) -> Quantized:
    """Round float32 points [n, d], each with a scale of its own.

    A point's sizes are: the scale, by which its codes give the rounded point; that one's squared
    length; the length of the residual; and the residual's standard deviation in any one direction.
    """
    if precision == "float32":
        squares = lax.optimization_barrier(reduced(jnp.sum, x * x))
        zeros = jnp.zeros_like(squares)
        return Quantized(x, jnp.stack([zeros + 1, squares, zeros, zeros], axis=1))
    peak = jnp.max(jnp.abs(x), axis=1)
    if precision == "int8":
        step = scale = peak / 127
        codes = lax.round(x * (1 / scale.clip(1e-37))[:, None], lax.RoundingMethod.TO_NEAREST_EVEN)
    else:
        step, scale, codes = peak / 256, jnp.ones_like(peak), x
    codes = lax.optimization_barrier(codes.astype(precision))  # or XLA may skip the rounding
    rounded = codes.astype(jnp.float32) * scale[:, None]
    residual = jnp.sqrt(jnp.sum(jnp.square(x - rounded), axis=1))
    sizes = scale, jnp.sum(rounded * rounded, axis=1), residual, step / 12**0.5
    return Quantized(codes, jnp.stack(sizes, axis=1))


def arrange(centroids: Quantized, *, either_sign: bool, lanes: int, kernel: Kernel) -> Codebook:
    """Pad centroids for `kernel`. The fused kernels have their own number of lanes."""
    codes, scale, squares = centroids.codes, centroids.scale, centroids.squares
    k, d = _module(kernel).padded_shape(codes, lanes)
    return Codebook(
        jnp.pad(codes, ((0, k - len(codes)), (0, d - codes.shape[1]))),
        pad_rows(scale, k),
        jnp.pad(squares, (0, k - len(codes)), constant_values=FAR),
        *(either_sign, lanes, kernel),
    )


def search(book: Codebook, rows: Quantized) -> Candidates:
    """Candidates for a tile of rows. In a lane, ties go to the lowest index."""
    codes = jnp.pad(rows.codes, ((0, 0), (0, book.codes.shape[1] - rows.codes.shape[1])))
    return _module(book.kernel).search(book, rows._replace(codes=codes))


def tile_rows(book: Codebook) -> int:
    """Rows to search at once."""
    k, d = book.codes.shape
    scored = min(k, max(portable.BLOCK, book.lanes)) if book.kernel == "portable" else 1
    if not on_cpu():
        return power_of_two(max(tile_values() // 4 // max(scored, d), 16))
    # Rows and scores should stay in cache, but every product reads all the centroids.
    return power_of_two(max(2**17 // max(scored, d), min(d // 2, 512), 256))
