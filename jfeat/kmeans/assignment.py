"""Exact labels for given centroids."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jfeat.arrays import even_tile, map_tiles, matmul, outgrows_float32, psum
from jfeat.devices import on_cpu, tile_values
from jfeat.errors import require
from jfeat.kmeans import matching
from jfeat.kmeans.matching import Dictionary, Explained, Objective


class Assignment(NamedTuple):
    labels: Array  # [n] int32, or [n, m] from `top`
    scores: Array  # float32, shaped like the labels; higher is better
    sizes: Array  # [k] int32: the rows whose best centroid each one is


_prepare = jax.jit(matching.prepare, static_argnames=("objective", "model_axis"))


def best(dictionary: Dictionary, x: Array, model_axis: str | None) -> tuple[Array, Explained]:
    """Each row's label, and how well that centroid fits it."""

    def in_tile(x: Array) -> tuple[Array, Explained]:
        labels = matching.candidates(dictionary, x, model_axis=model_axis)[:, 0]
        fit = matching.explain_own(
            dictionary.centroids, x, labels, dictionary.objective, model_axis
        )
        return labels, psum(fit, model_axis)

    return map_tiles(in_tile, x, matching.tile_rows(*dictionary.centroids.shape))


@functools.partial(jax.jit, static_argnames="model_axis")
def scored(dictionary: Dictionary, x: Array, model_axis: str | None) -> tuple[Array, Array]:
    labels, fit = best(dictionary, x, model_axis)
    return labels, fit.score


@functools.partial(jax.jit, static_argnames=("m", "objective"))
def ranked(centroids: Array, x: Array, m: int, objective: Objective) -> tuple[Array, Explained]:
    """The `m` best centroids [n, m] by a plain float32 sort, and how well each fits."""
    centroids = matching.canonical(centroids, objective)
    points, origin, handicap = matching.frame(centroids, objective)
    lengths = jnp.sum(jnp.square(points), axis=1) + handicap

    def in_tile(x: Array) -> tuple[Array, Explained]:
        if origin is None:
            ranks = jnp.abs(matmul(x.astype(jnp.float32), points.T))
        else:
            ranks = matmul(matching.canonical(x, objective) - origin[None], points.T)
            ranks -= 0.5 * lengths[None]
        labels = lax.top_k(ranks, m)[1] if m > 1 or on_cpu() else ranks.argmax(1, keepdims=True)
        return labels, matching.explain(x[:, None], centroids[labels], objective)

    values = 2**23 if on_cpu() else tile_values() // 4
    return map_tiles(in_tile, x, max(values // max(len(centroids), m * x.shape[1]), 16))


def _run(
    find: Callable[[Dictionary, Any], tuple[Array, Array]],
    centroids: Any,
    x: Any,
    objective: Objective,
    model_axis: str | None = None,
) -> Assignment:
    """Apply `find`; NumPy rows go to the device a batch at a time."""
    centroids, x = (a if isinstance(a, Array) else np.asarray(a) for a in (centroids, x))
    matching.check_shapes(centroids, x)
    require(len(x), f"there are no rows to assign: the array is {x.shape}")
    k = len(centroids) * (1 if model_axis is None else lax.axis_size(model_axis))
    if any(isinstance(a, jax.core.Tracer) for a in (centroids, x)):
        labels, scores = find(_prepare(centroids, objective=objective, model_axis=model_axis), x)
        return Assignment(labels, scores, jnp.bincount(labels.reshape(len(x), -1)[:, 0], length=k))

    require(np.isfinite(centroids).all(), "the centroids hold NaN or infinity; remove those")
    shift = None
    if objective == "euclidean" and (outgrows_float32(x) or outgrows_float32(centroids)):
        sample = np.asarray(centroids[: matching.ORIGIN_SAMPLE], np.float64)
        shift = np.quantile(sample, 0.5, axis=0, method="lower")
        centroids = np.asarray(centroids) - shift
    dictionary = _prepare(centroids.astype(np.float32), objective=objective)
    n = len(x)
    size = n if isinstance(x, Array) else even_tile(n, matching.batch_rows(x.shape[1]))
    parts: list[tuple[Array, Array]] = []
    for start in range(0, n, size):
        overlap = max(start + size - n, 0)  # keeps one shape, and so one compilation
        batch = x if size == n else x[start - overlap : start + size]
        batch = batch if shift is None else np.asarray(batch) - shift
        batch = batch if isinstance(batch, Array) else batch.astype(np.float32, copy=False)
        jax.block_until_ready(parts[-1:])  # reading stays one batch ahead
        found = find(dictionary, batch)
        parts.append((found[0][overlap:], found[1][overlap:]) if overlap else found)
    chosen, values = (np.concatenate(part) for part in zip(*parts, strict=True))
    bad = ~np.isfinite(values.reshape(n, -1)[:, 0])
    require(
        not bad.any(), f"row {bad.argmax()} holds NaN or a value too large for float32; mend it"
    )
    sizes = np.bincount(chosen.reshape(n, -1)[:, 0], minlength=k).astype(np.int32)
    return Assignment(*jax.device_put((chosen, values, sizes)))


def assign(
    centroids: Any, x: Any, *, objective: Objective, model_axis: str | None = None
) -> Assignment:
    """The best of `centroids` [k, d] for each row of `x` [n, d].

    A label's float64 score is the best to within float32 rounding of the data's spread, and
    ties go to the lowest index. `x` may be a memmap larger than memory. A row that is not
    finite is an error; under a JAX transformation its score is not finite instead.

    >>> assign([[0.0], [6.0]], [[1.0], [3.0], [10.0]], objective="euclidean").labels.tolist()
    [0, 0, 1]
    """
    return _run(
        functools.partial(scored, model_axis=model_axis), centroids, x, objective, model_axis
    )


def top(centroids: Any, x: Any, m: int, *, objective: Objective) -> Assignment:
    """Like `assign`, with each row's `m` best centroids, best first."""
    require(1 <= m <= len(centroids), f"m is {m}; choose 1 to {len(centroids)}, the centroid count")

    def find(dictionary: Dictionary, x: Array) -> tuple[Array, Array]:
        labels, fit = ranked(dictionary.centroids, x, m, objective)
        return labels, fit.score

    return _run(find, centroids, x, objective)
