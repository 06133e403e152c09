"""Exact labels for given centroids."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jfeat.arrays import (
    LARGEST,
    any_sharding,
    axis_size,
    even_tile,
    map_tiles,
    outgrows_float32,
    own_rows,
    power_above,
    psum,
    take,
    take_rows,
)
from jfeat.devices import batch_rows, cache_rows, cores, on_cpu
from jfeat.errors import require
from jfeat.kmeans import objectives, operands, search
from jfeat.kmeans.bounds import unknown
from jfeat.kmeans.leading import Frame
from jfeat.kmeans.objectives import ORIGIN_SAMPLE, Objective, canonical
from jfeat.kmeans.operands import Dictionary, Rows
from jfeat.kmeans.plan import Plan, make_plan


class Assignment(NamedTuple):
    labels: Array  # [n] int32, or [n, m] from `top`
    scores: Array  # float32, shaped like the labels; higher is better
    sizes: Array  # [k] int32: the rows whose best centroid each one is


def evenly(points: Array, count: int, objective: Objective, axis: str | None) -> Array:
    """Up to `count` of some points that may be sharded over `axis`, made canonical."""
    n = len(points) * axis_size(axis)
    at = jnp.asarray(np.linspace(0, n - 1, min(n, count)).astype(np.int32))
    return canonical(take_rows(points, at, axis), objective)


def origin_of(points: Array, objective: Objective, axis: str | None) -> Array:
    return objectives.origin_amid(evenly(points, ORIGIN_SAMPLE, objective, axis), objective)


def dictionary(plan: Plan, centroids: Array) -> Dictionary:
    """Canonical centroids, ready for `label`."""
    centroids = lax.stop_gradient(centroids)
    origin = origin_of(centroids, plan.objective, plan.model_axis)
    return operands.prepare(plan, centroids, Frame(origin))


def label(plan: Plan, book: Dictionary, x: Array, weights: Array) -> tuple[Rows, Array]:
    """The rows made ready, and their nearest centroids [plan.ranks, n]."""
    rows = operands.prepare_rows(plan, Frame(book.origin), *lax.stop_gradient((x, weights)))
    return rows, search.search(plan, book, rows, unknown(plan, weights))[0].labels[: plan.ranks]


@any_sharding
@functools.partial(jax.jit, static_argnames="plan")
def ready(plan: Plan, centroids: Array) -> tuple[Array, Dictionary]:
    centroids = canonical(centroids, plan.objective)
    return centroids, dictionary(plan, centroids)


@any_sharding
@functools.partial(jax.jit, static_argnames="plan")
def scored(plan: Plan, centroids: Array, book: Dictionary, x: Any) -> tuple[Array, Array]:
    """Labels and scores [n, plan.ranks], from what `ready` gave. Scores are differentiable."""
    n, d = x.shape
    labels = label(plan, book, x, jnp.ones(n, jnp.float32))[1].T

    def in_tile(tile: tuple[Array, Array]) -> Array:
        at, mine = own_rows(centroids, tile[1], plan.model_axis)
        scores = objectives.scores(take(x, tile[0])[:, None], take(centroids, at), plan.objective)
        return jnp.where(mine, scores, 0)

    scores = map_tiles(
        in_tile, (jnp.arange(n, dtype=jnp.int32), labels), cache_rows(d * plan.ranks)
    )
    return labels, psum(scores, plan.model_axis)


@any_sharding
@functools.partial(jax.jit, static_argnames="k")
def _sizes(labels: Array, k: int) -> Array:
    return jnp.bincount(labels[:, 0], length=k).astype(jnp.int32)


def offset_of(sample: np.ndarray) -> np.ndarray | None:
    """What to take off float64 points, if float32 would keep few digits of their differences."""
    middle = np.quantile(sample, 0.5, axis=0, method="lower")
    far = np.abs(middle) > 2**8 * np.median(np.abs(sample - middle), axis=0)
    return np.where(far, middle, 0) if far.any() else None


def _in_batches(plan: Plan, centroids: Any, x: Any, offset: np.ndarray | None) -> list[np.ndarray]:
    """`scored`, with NumPy rows going to the device a batch at a time."""

    def single(a: Any) -> Any:
        a = a if offset is None else np.asarray(a) - offset
        return a if isinstance(a, Array) else a.astype(np.float32, copy=False)

    given, (n, d) = ready(plan, single(centroids)), x.shape
    size = even_tile(n, batch_rows(d) // 8, 16)
    size = n if isinstance(x, Array) else power_above(n) if n * d <= 2**21 else min(size, n)

    def from_row(start: int) -> list[np.ndarray]:
        """The last batch overlaps or is padded: one shape, one compilation."""
        first = max(min(start, n - size), 0)
        batch = single(x if isinstance(x, Array) else x[first : first + size])
        batch = np.pad(batch, ((0, size - n), (0, 0)), "edge") if size > n else batch
        return [np.asarray(a)[start - first : n - first] for a in scored(plan, *given, batch)]

    parts = [from_row(0)]
    with ThreadPoolExecutor(min(cores(), 8) if on_cpu() else 2) as side_by_side:
        each = side_by_side.map if len(given[0].devices()) == 1 else map  # or order matters
        parts += each(from_row, range(size, n, size))
    return [np.concatenate(a) for a in zip(*parts, strict=True)]


def _exactly(plan: Plan, centroids: Any, x: Any) -> list[np.ndarray]:
    """`_in_batches`, with an offset taken off the rows where float32 would swallow their digits."""
    offset = None
    if plan.objective == "euclidean" and (outgrows_float32(x) or outgrows_float32(centroids)):
        offset = offset_of(np.asarray(centroids, np.float64)[:: -(-plan.k // ORIGIN_SAMPLE)])
    labels, scores = _in_batches(plan, centroids, x, offset)
    if offset is None:
        return [labels, scores]
    for start in range(0, len(x), size := batch_rows(x.shape[1])):
        rows = np.asarray(x[start : start + size])
        near = np.flatnonzero(np.einsum("nd,d->n", rows, offset) < offset @ offset / 2)
        if len(near):  # rows that lie nearer to zero keep more digits as they are
            labels[start + near], scores[start + near] = _in_batches(
                plan, centroids, rows[near], None
            )
    return [labels, scores]


def _ranked(
    centroids: Any, x: Any, m: int, objective: Objective, model_axis: str | None
) -> Assignment:
    from jfeat.data import matrices  # only rows that are not on a device need reading

    centroids = centroids if isinstance(centroids, Array) else matrices.array_of(centroids)
    parts = [x] if isinstance(x, Array) else matrices.parts_of(x)
    for part in parts:
        objectives.check_shapes(centroids, part)
    n, k = sum(map(len, parts)), len(centroids) * axis_size(model_axis)
    require(n, f"there are no rows to assign: the array is {parts[0].shape}")
    plan = make_plan(objective, n, k, centroids.shape[1], ranks=m, model_axis=model_axis)
    if any(isinstance(a, jax.core.Tracer) for a in (centroids, x)):
        x = x if isinstance(x, Array) else np.concatenate([part[:] for part in parts])
        labels, scores = scored(plan, *ready(plan, centroids), x)
        return Assignment(labels, scores, _sizes(labels, k))

    peak = float(np.abs(np.asarray(centroids)).max())
    require(np.isfinite(peak), "the centroids hold NaN or infinity; remove those")
    require(
        objective != "euclidean" or peak <= 2 * LARGEST,
        f"a centroid holds {peak:.0e}; scale the data to within {LARGEST:g}",
    )
    found = [_exactly(plan, centroids, part) for part in parts if len(part)]
    labels, scores = map(np.concatenate, zip(*found, strict=True))
    bad = ~np.isfinite(scores[:, 0])
    require(
        not bad.any(), f"row {bad.argmax()} holds NaN or a value too large for float32; mend it"
    )
    return Assignment(labels, scores, np.bincount(labels[:, 0], minlength=k).astype(np.int32))


def assign(
    centroids: Any, x: Any, *, objective: Objective, model_axis: str | None = None
) -> Assignment:
    """The best of `centroids` [k, d] for each row of `x` [n, d].

    Labels are exact: no other centroid leaves 0.1% less of a row unexplained, beyond what rounding
    that row to float32 accounts for. Ties go to the lowest index. `x` may be whatever `fit_kmeans`
    takes. A row that is not finite is an error; under a JAX transformation its score is not
    finite instead.

    >>> assign([[0.0], [6.0]], [[1.0], [3.0], [10.0]], objective="euclidean").labels.tolist()
    [0, 0, 1]
    """
    labels, scores, sizes = _ranked(centroids, x, 1, objective, model_axis)
    return jax.device_put(Assignment(labels[:, 0], scores[:, 0], sizes))


def top(centroids: Any, x: Any, m: int, *, objective: Objective) -> Assignment:
    """Like `assign`, with each row's `m` best centroids, best first."""
    require(1 <= m <= len(centroids), f"m is {m}; choose 1 to {len(centroids)}, the centroid count")
    return jax.device_put(_ranked(centroids, x, m, objective, None))
