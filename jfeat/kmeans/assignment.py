"""Exact labels for given centroids."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jfeat.arrays import even_tile, map_tiles, matmul, outgrows_float32, psum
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
        labels = matching.match(dictionary, x, model_axis=model_axis)
        at, mine = matching.own_rows(dictionary.centroids, labels, model_axis)
        fit = matching.explain(x, dictionary.centroids[at], dictionary.objective)
        return labels, psum(Explained(*(jnp.where(mine, a, 0) for a in fit)), model_axis)

    return map_tiles(in_tile, x, matching.tile_rows(x.shape[1]))


@functools.partial(jax.jit, static_argnames="model_axis")
def _best_one(dictionary: Dictionary, x: Array, model_axis: str | None) -> tuple[Array, Array]:
    labels, fit = best(dictionary, x, model_axis)
    return labels, fit.score


@functools.partial(jax.jit, static_argnames="m")
def _best_few(dictionary: Dictionary, x: Array, m: int) -> tuple[Array, Array]:
    centroids, objective = dictionary.centroids, dictionary.objective
    origin = 0.0 if dictionary.origin is None else dictionary.origin[None]
    points = centroids - origin
    # Taking a spherical centroid's length as 1 gives a zero centroid the cosine 0.
    lengths = jnp.sum(jnp.square(points), axis=1) + (objective == "spherical") * jnp.where(
        jnp.any(centroids != 0, axis=1), 0.0, 1.0
    )

    def in_tile(x: Array) -> tuple[Array, Array]:
        dots = matmul(matching.canonical(x, objective) - origin, points.T)
        ranks = jnp.abs(dots) if objective == "gain-shape" else dots - 0.5 * lengths[None]
        labels = lax.top_k(ranks, m)[1]
        return labels, matching.explain(x[:, None], centroids[labels], objective).score

    return map_tiles(in_tile, x, max(2**23 // max(len(centroids), m * x.shape[1]), 16))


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
    size = n if isinstance(x, Array) else even_tile(n, 4 * matching.tile_rows(x.shape[1]))
    parts: list[tuple[Array, Array]] = []
    for start in range(0, n, size):
        overlap = max(start + size - n, 0)  # keeps one shape, and so one compilation
        batch = x if size == n else x[start - overlap : start + size]
        batch = batch if shift is None else np.asarray(batch) - shift
        batch = batch if isinstance(batch, Array) else batch.astype(np.float32, copy=False)
        jax.block_until_ready(parts[-1:])  # reading stays one batch ahead
        found = find(dictionary, batch)
        parts.append((found[0][overlap:], found[1][overlap:]) if overlap else found)
    ranked, scored = (np.concatenate(part) for part in zip(*parts, strict=True))
    bad = ~np.isfinite(scored.reshape(n, -1)[:, 0])
    require(
        not bad.any(), f"row {bad.argmax()} holds NaN or a value too large for float32; mend it"
    )
    sizes = np.bincount(ranked.reshape(n, -1)[:, 0], minlength=k).astype(np.int32)
    return Assignment(*jax.device_put((ranked, scored, sizes)))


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
        functools.partial(_best_one, model_axis=model_axis), centroids, x, objective, model_axis
    )


def top(centroids: Any, x: Any, m: int, *, objective: Objective) -> Assignment:
    """Like `assign`, with each row's `m` best centroids, best first."""
    require(1 <= m <= len(centroids), f"m is {m}; choose 1 to {len(centroids)}, the centroid count")
    return _run(functools.partial(_best_few, m=m), centroids, x, objective)
