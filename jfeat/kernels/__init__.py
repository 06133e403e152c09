"""The best-match search behind K-means: round centroids once, then search any number of rows."""

import importlib
from types import ModuleType
from typing import Any, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax

from jfeat.arrays import best_over, pmax
from jfeat.kernels.types import Codebook, Kernel, Match, Metric, Precision, Rounded

__all__ = [
    "Codebook",
    "Kernel",
    "Match",
    "Metric",
    "Precision",
    "Rounded",
    "default_kernel",
    "prepare",
    "round_rows",
    "search",
]


def default_kernel(precision: Precision, device: Any = None) -> Kernel:
    """The fastest kernel that has been seen to be right on such a device."""
    device = device or jax.devices()[0]
    on_hopper = getattr(device, "compute_capability", None) == "9.0"
    return "hopper" if on_hopper and precision != "float32" else "portable"


def _module(kernel: Kernel) -> ModuleType:
    return importlib.import_module(f"jfeat.kernels.{kernel}")  # Pallas is slow to import


def _round(x: Array, dtype: Any, peak: Array) -> tuple[Array, Array]:
    """Codes of `dtype`, and the scale that turns them back into `x`."""
    if dtype != jnp.int8:
        return x.astype(dtype), jnp.ones_like(peak)
    scale = jnp.where(peak > 0, peak / 127, 1)
    return jnp.rint(x * jnp.reshape(1 / scale, (-1, 1))).astype(jnp.int8), scale


def prepare(
    centroids: Array,
    *,
    metric: Metric,
    precision: Precision,
    kernel: Kernel | None = None,
    handicap: Array | float = 0.0,
    model_axis: str | None = None,
) -> Codebook:
    """Round float32 centroids [k, d] to `precision` and arrange them for `kernel`.

    Under the "distance" metric, `handicap` [k] is added to the squared distances.
    """
    if precision not in get_args(Precision):
        raise ValueError(f"precision is {precision!r}; choose from {get_args(Precision)}")
    kernel = kernel or default_kernel(precision)
    if kernel not in get_args(Kernel):
        raise ValueError(f"kernel is {kernel!r}; choose from {get_args(Kernel)}")
    if kernel != "portable" and precision == "float32":
        raise ValueError(f"the {kernel} kernel takes int8 or bfloat16; use 'portable' for float32")
    peak = pmax(jnp.max(jnp.abs(centroids)), model_axis)
    codes, scale = _round(centroids, jnp.dtype(precision), peak)
    bias = None
    if metric == "distance":
        # With the lengths of the rounded centroids, the search is exact among rounded points,
        # and its error shrinks with a row's distance to them rather than with its length.
        rounded = lax.optimization_barrier(codes).astype(jnp.float32) * scale
        bias = -0.5 * (jnp.sum(jnp.square(rounded), axis=1) + handicap)
    book = Codebook(codes, bias, scale, len(centroids), metric == "absolute", kernel)
    return _module(kernel).arrange(book)


def round_rows(x: Array, dtype: Any) -> Rounded:
    """Round float32 rows [n, d] once, for any number of searches."""
    return Rounded(*_round(x, dtype, jnp.max(jnp.abs(x), axis=1)))


def search(
    book: Codebook, x: Array | Rounded, *, count: int = 1, model_axis: str | None = None
) -> Match:
    """The best centroid of each row [n, d]; ties go to the lowest index.

    Scores only order the centroids of one row. Over `model_axis`, labels count across shards.
    The portable kernel, on a whole codebook, can add `count - 1` runners-up.
    """
    rows, row_scale = x if isinstance(x, Rounded) else round_rows(x, book.codes.dtype)
    more = {"count": count} if count > 1 else {}
    labels, scores = _module(book.kernel).search(book, rows, row_scale * book.scale, **more)
    labels = jnp.where(labels < book.k, labels, 0)  # padding copies centroid 0
    return Match(*best_over(labels, scores, book.k, model_axis))
