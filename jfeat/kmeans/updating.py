"""One iteration of K-means: mergeable statistics, then a cheap update."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jfeat.arrays import (
    any_sharding,
    axis_size,
    gather,
    inverse_norm,
    pad_rows,
    psum,
    shard_start,
    trade_rows,
    unit,
    varying_like,
)
from jfeat.errors import require
from jfeat.kernels import Kernel, Precision
from jfeat.kmeans import assignment, sums
from jfeat.kmeans.objectives import Objective, canonical, check_objective, check_shapes
from jfeat.kmeans.plan import Plan, make_plan
from jfeat.kmeans.sums import Statistics


class Info(NamedTuple):
    """How well the centroids fitted before an update."""

    objective: Array  # []: the weighted mean of what is left unexplained
    counts: Array  # [k] int32
    reseeded: Array  # [] int32: empty cells that were given a new start


def weights_of(x: Array, weights: Array | None) -> Array:
    weights = jnp.ones(len(x), jnp.float32) if weights is None else jnp.asarray(weights)
    require(weights.shape == (len(x),), f"weights are {weights.shape}; give one for each row")
    return jnp.maximum(weights.astype(jnp.float32), 0)


def gathered(plan: Plan, centroids: Array, x: Array, weights: Array) -> Statistics:
    """`statistics` of canonical centroids, by a given plan."""
    book = assignment.dictionary(plan, centroids)
    rows, labels = assignment.label(plan, book, x, weights)
    total = sums.empty(*centroids.shape)
    total = sums.add(plan, total, book, rows, labels, jnp.ones_like(labels, bool))
    return sums.uncentred(psum(total, plan.data_axis), centroids, plan.objective)


@any_sharding
@functools.partial(
    jax.jit, static_argnames=("objective", "precision", "kernel", "data_axis", "model_axis")
)
def statistics(
    centroids: Array,
    x: Array,
    *,
    objective: Objective,
    weights: Array | None = None,
    precision: Precision | None = None,
    kernel: Kernel | None = None,
    data_axis: str | None = None,
    model_axis: str | None = None,
) -> Statistics:
    """Match rows [n, d] to centroids [k, d], and sum what an update needs.

    Labels are exact, as `assign`'s are; `precision` only says where the search starts. Rows may
    be sharded over `data_axis`, and centroids, with the result, over `model_axis`.
    """
    check_shapes(centroids, x)
    weights, (k, d) = weights_of(x, weights), centroids.shape
    if not len(x):
        return psum(sums.empty(k, d), data_axis)
    plan = make_plan(
        *(objective, len(x), k * axis_size(model_axis), d),
        precision=precision,
        kernel=kernel,
        data_axis=data_axis,
        model_axis=model_axis,
    )
    return gathered(plan, canonical(centroids, objective), x, weights)


def move(
    centroids: Array,
    statistics: Statistics,
    *,
    objective: Objective,
    damping: Array | float,
    orient: bool,
) -> tuple[Array, Array]:
    """Canonical centroids moved to fit their rows, and the weight [k] now behind each."""
    if objective == "euclidean":
        weight = statistics.mass + damping
        return centroids + statistics.sums / jnp.where(weight > 0, weight, 1)[:, None], weight
    pulled = statistics.sums + jnp.reshape(damping, (-1, 1)) * centroids
    scale = inverse_norm(pulled)
    moved = jnp.where(scale[:, None] == 0, centroids, pulled * scale[:, None])
    if orient:
        moved = jnp.where(statistics.response[:, None] < 0, -moved, moved)
    return moved, jnp.where(scale == 0, 0, 1 / scale)


def reseed(
    key: Array | None,
    centroids: Array,
    statistics: Statistics,
    *,
    objective: Objective,
    model_axis: str | None = None,
    k: int | None = None,
) -> tuple[Array, Info]:
    """Have empty cells split the cells that leave the most unexplained.

    Each starts a short random step from its donor, and so takes about half of its rows. That
    needs no rows at hand, and works in a narrow cone, where a Gaussian filter would stay empty.
    Shards' centroids beyond the first `k` are padding.
    """
    (share, d), (_, counts, mass, loss, _) = centroids.shape, statistics

    def whole(a: Array) -> Array:
        return a if model_axis is None else gather(a, model_axis)[:k]

    if objective == "gain-shape":  # spread as an angle
        size = jnp.sum(statistics.sums * centroids, axis=1)
        spread = loss / jnp.maximum(jnp.abs(size) + loss, 1e-37)
    else:
        spread = loss / jnp.maximum(mass, 1e-37)
    spread = jnp.where(spread > 1e-13 * jnp.sum(jnp.square(centroids), axis=1), spread, 0)
    counts, mass, loss, spread = map(whole, (counts, mass, loss, spread))
    divisible = (counts > 1) & (spread > 0)
    vacant = (counts == 0) & divisible.any()

    def split() -> Array:
        assert key is not None
        donors = jnp.argsort(jnp.where(divisible, -loss, jnp.inf))
        donor = donors[(jnp.cumsum(vacant) - 1) % jnp.maximum(divisible.sum(), 1)]
        start, shards = shard_start(share, model_axis), axis_size(model_axis)
        donor, empty = (pad_rows(a, shards * share).reshape(shards, share) for a in (donor, vacant))
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, start + jnp.arange(share))
        direction = unit(
            jax.vmap(lambda key: jax.random.uniform(key, (d,), jnp.float32, -1, 1))(keys)
        )
        child = trade_rows(centroids, donor, model_axis)
        child += jnp.sqrt(spread[donor[start // share]] / d)[:, None] / 4 * direction
        return jnp.where(empty[start // share][:, None], canonical(child, objective), centroids)

    info = Info(loss.sum() / mass.sum().clip(1e-37), counts, jnp.int32(0))
    if key is None:
        return centroids, info
    info = info._replace(reseeded=vacant.sum(dtype=jnp.int32))
    return lax.cond(vacant.any(), split, lambda: varying_like(centroids, key, vacant)), info


@any_sharding
@functools.partial(jax.jit, static_argnames=("objective", "orient", "model_axis"))
def update(
    key: Array,
    centroids: Array,
    statistics: Statistics,
    *,
    objective: Objective,
    damping: Array | float = 0.0,
    orient: bool = False,
    model_axis: str | None = None,
) -> tuple[Array, Info]:
    """Move each centroid to its rows, and reseed the empty ones.

    The old centroid counts as a row of weight `damping` (a number, or [k]). Gain-shape leaves a
    filter's sign open; `orient` turns each so that its rows respond positively on the whole.
    """
    check_objective(objective)
    centroids = canonical(centroids, objective)
    moved, _ = move(centroids, statistics, objective=objective, damping=damping, orient=orient)
    return reseed(key, moved, statistics, objective=objective, model_axis=model_axis)


def step(
    key: Array,
    centroids: Array,
    x: Array,
    *,
    objective: Objective,
    weights: Array | None = None,
    damping: Array | float = 0.0,
    orient: bool = False,
    precision: Precision | None = None,
    kernel: Kernel | None = None,
    data_axis: str | None = None,
    model_axis: str | None = None,
) -> tuple[Array, Info]:
    """`statistics`, then `update`.

    >>> x = jnp.array([[0.0], [1.0], [2.0], [10.0], [11.0]])
    >>> step(jax.random.key(0), x[:2], x, objective="euclidean")[0].tolist()
    [[0.0], [6.0]]
    """
    shared: dict[str, Any] = {"objective": objective, "model_axis": model_axis}
    total = statistics(
        centroids,
        x,
        weights=weights,
        precision=precision,
        kernel=kernel,
        data_axis=data_axis,
        **shared,
    )
    return update(key, centroids, total, damping=damping, orient=orient, **shared)
