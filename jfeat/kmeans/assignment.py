"""Exact labels for given centroids."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jfeat.arrays import axis_size, map_tiles, outgrows_float32, psum
from jfeat.devices import on_cpu, tile_values
from jfeat.errors import require
from jfeat.kernels.portable import best_few, product
from jfeat.kmeans import matching
from jfeat.kmeans.matching import Dictionary, Explained, Objective


class Assignment(NamedTuple):
    labels: Array  # [n] int32, or [n, m] from `top`
    scores: Array  # float32, shaped like the labels; higher is better
    sizes: Array  # [k] int32: the rows whose best centroid each one is


class Ready(NamedTuple):
    """Centroids made ready to label and score any number of batches exactly."""

    centroids: Array  # canonical
    dictionary: Dictionary


@functools.partial(jax.jit, static_argnames=("objective", "model_axis"))
def get_ready(centroids: Array, objective: Objective, model_axis: str | None = None) -> Ready:
    centroids = matching.canonical(centroids, objective)
    return Ready(centroids, matching.prepare(centroids, objective=objective, model_axis=model_axis))


def best(ready: Ready, x: Array, model_axis: str | None) -> tuple[Array, Explained]:
    """Each row's label, and how well that centroid fits it."""
    centroids, dictionary = ready

    def in_tile(x: Array) -> tuple[Array, Explained]:
        labels = matching.label(dictionary, x, model_axis)
        fit = matching.explain_own(centroids, x, labels, dictionary.objective, model_axis)
        return labels, psum(fit, model_axis)

    return map_tiles(in_tile, x, matching.tile_rows(*centroids.shape))


@functools.partial(jax.jit, static_argnames="model_axis")
def scored(ready: Ready, x: Array, model_axis: str | None) -> tuple[Array, Array]:
    labels, fit = best(ready, x, model_axis)
    return labels, fit.score


@functools.partial(jax.jit, static_argnames=("m", "objective", "centre"))
def ranked(
    centroids: Array,
    x: Array,
    m: int,
    objective: Objective,
    centre: bool = True,
    origin: Array | None = None,
) -> Array:
    """The `m` best of canonical centroids [n, m], by a plain float32 sort."""
    points, origin, handicap = matching.frame(centroids, objective, centre, origin)
    lengths = jnp.sum(jnp.square(points), axis=1) + handicap

    def in_tile(x: Array) -> Array:
        if origin is None:
            ranks = product(points, x.astype(jnp.float32))
            ranks = jnp.abs(ranks) if objective == "gain-shape" else ranks
        else:
            ranks = product(points, matching.canonical(x, objective) - origin[None])
            ranks -= 0.5 * lengths[:, None]
        return lax.top_k(ranks.T, m)[1] if m > 2 else best_few(ranks, m).T

    values = 2**20 if on_cpu() else tile_values() // 4
    return map_tiles(in_tile, x, max(values // len(centroids), 128))


@functools.partial(jax.jit, static_argnames="m")
def _top(ready: Ready, x: Array, m: int) -> tuple[Array, Array]:
    centroids, objective = ready.centroids, ready.dictionary.objective

    def scores(tile: tuple[Array, Array]) -> Array:
        return matching.explain(tile[0][:, None], centroids[tile[1]], objective).score

    labels = ranked(centroids, x, m, objective)
    return labels, map_tiles(scores, (x, labels), max(matching.batch_rows(x.shape[1]) // m, 1))


def _run(
    find: Callable[[Ready, Any], tuple[Array, Array]],
    centroids: Any,
    x: Any,
    objective: Objective,
    model_axis: str | None = None,
) -> Assignment:
    """Apply `find`; NumPy rows go to the device a batch at a time."""
    centroids, x = (a if isinstance(a, Array) else np.asarray(a) for a in (centroids, x))
    matching.check_shapes(centroids, x)
    require(len(x), f"there are no rows to assign: the array is {x.shape}")
    k = len(centroids) * axis_size(model_axis)
    if any(isinstance(a, jax.core.Tracer) for a in (centroids, x)):
        labels, scores = find(get_ready(centroids, objective, model_axis), x)
        return Assignment(labels, scores, jnp.bincount(labels.reshape(len(x), -1)[:, 0], length=k))

    require(np.isfinite(centroids).all(), "the centroids hold NaN or infinity; remove those")
    shift = None
    if objective == "euclidean" and (outgrows_float32(x) or outgrows_float32(centroids)):
        sample = np.asarray(centroids[: matching.ORIGIN_SAMPLE], np.float64)
        shift = np.quantile(sample, 0.5, axis=0, method="lower")
        centroids = np.asarray(centroids) - shift
    ready = get_ready(centroids.astype(np.float32), objective)
    n = len(x)
    size = n if isinstance(x, Array) else min(n, matching.batch_rows(x.shape[1]))
    parts: list[tuple[Array, Array]] = []
    for start in range(0, n, size):
        overlap = max(start + size - n, 0)  # keeps one shape, and so one compilation
        batch = x if size == n else x[start - overlap : start + size]
        batch = batch if shift is None else np.asarray(batch) - shift
        batch = batch if isinstance(batch, Array) else batch.astype(np.float32, copy=False)
        jax.block_until_ready(parts[-1:])  # reading stays one batch ahead
        found = find(ready, batch)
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
    return _run(functools.partial(_top, m=m), centroids, x, objective)
