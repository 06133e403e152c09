"""One iteration of K-means: mergeable statistics, then a cheap update."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jfeat import kernels
from jfeat.arrays import (
    fold_tiles,
    gather,
    inverse_norm,
    own_rows,
    power_of_two,
    psum,
    unit,
    varying_like,
)
from jfeat.devices import on_cpu
from jfeat.errors import require
from jfeat.kernels import segments
from jfeat.kmeans import matching
from jfeat.kmeans.matching import Objective


class Statistics(NamedTuple):
    """Weighted sums over each centroid's rows. They merge only for the same centroids."""

    sums: Array  # [k, d] of (x.c) x, x / |x| or x - c, by objective
    counts: Array  # [k] int32, without rows of weight 0 and zero rows that have no direction
    mass: Array  # [k] of the weights
    loss: Array  # [k] of what is left unexplained
    response: Array  # [k] of x.c, under gain-shape


class Info(NamedTuple):
    """How well the centroids fitted before an update."""

    objective: Array  # []: the weighted mean of what is left unexplained
    counts: Array  # [k] int32
    reseeded: Array  # [] int32: empty cells that were given a new start


def empty(k: int, d: int) -> Statistics:
    """The statistics of no rows."""
    floats = functools.partial(jnp.zeros, dtype=jnp.float32)
    return Statistics(floats((k, d)), jnp.zeros(k, jnp.int32), floats(k), floats(k), floats(k))


def merge(a: Statistics, b: Statistics) -> Statistics:
    return jax.tree.map(jnp.add, a, b)


def span_rows(k: int, d: int) -> int:
    """Rows to add into one running float32 sum before it is merged and begun afresh."""
    return max(2**16, 16 * k, matching.batch_rows(d))


def _tile_rows(k: int, d: int) -> int:
    """Rows to add at once: a cache's worth, if the sums fit a cache as well."""
    if on_cpu() and k <= 1024 and k * d <= 2**19:
        return power_of_two(min(max(2**15 // d, 16), 4096))
    return matching.batch_rows(d)


def accumulate(
    total: Statistics,
    centroids: Array,
    x: Array,
    weights: Array,
    labels: Array,
    *,
    objective: Objective,
    defer_loss: bool = False,
    model_axis: str | None = None,
) -> Statistics:
    """Add rows to the statistics of the canonical centroids that `labels` [n] name.

    A negative weight takes a row out again. Where cosines are far from 1, the spherical loss
    follows from the sums, which saves reading the centroids: pass `defer_loss`, and call
    `with_loss` after the last batch.
    """
    k, d = centroids.shape

    def add_tile(total: Statistics, rows: tuple[Array, Array], weights: Array) -> Statistics:
        x, labels = rows
        fit = matching.explain_own(centroids, x, labels, objective, model_axis)
        labels, _ = own_rows(centroids, labels, model_axis)
        live = (weights != 0) & (fit.gain != 0)
        if objective == "gain-shape":  # a row at right angles to every filter still counts
            live |= (weights != 0) & (fit.loss != 0)
        weights = jnp.where(live, weights, 0)
        pull = weights * fit.gain
        loss = jnp.zeros_like(pull) if defer_loss else weights * fit.loss
        tallies = jnp.stack([jnp.sign(weights), weights, loss, pull], axis=1)

        def terms(at: Any) -> tuple[Array, Array]:
            rows = x[at].astype(jnp.float32)
            if objective == "euclidean":  # small terms, whatever the data's offset
                rows = rows - centroids[labels[at]]
            return pull[at][..., None] * rows, tallies[at]

        sums, tally = segments.add([total.sums, jnp.zeros((k, 4), jnp.float32)], labels, terms)
        counts = total.counts + tally[:, 0].astype(jnp.int32)
        return Statistics(sums, counts, *(old + tally[:, i] for i, old in enumerate(total[2:], 1)))

    def add_span(total: Statistics, rows: tuple[Array, Array], weights: Array) -> Statistics:
        return fold_tiles(add_tile, total, rows, weights, _tile_rows(k, d), centroids)

    if len(x) <= span_rows(k, d):
        return add_span(total, (x, labels), weights)
    return fold_tiles(
        lambda total, rows, weights: merge(total, add_span(empty(k, d), rows, weights)),
        *(total, (x, labels), weights, span_rows(k, d), centroids),
    )


def with_loss(total: Statistics, centroids: Array) -> Statistics:
    loss = total.mass - jnp.sum(total.sums * centroids, axis=1)
    return total._replace(loss=jnp.where(loss < 1e-5 * total.mass, 0, loss))


def rebase(total: Statistics, step: Array) -> Statistics:
    """Euclidean statistics of the same rows, once their centroids have moved by `step` [k, d]."""
    sums = total.sums - total.mass[:, None] * step
    loss = total.loss - jnp.sum((total.sums + sums) * step, axis=1)
    return total._replace(sums=sums, loss=loss)


@functools.partial(
    jax.jit, static_argnames=("objective", "precision", "kernel", "data_axis", "model_axis")
)
def statistics(
    centroids: Array,
    x: Array,
    *,
    objective: Objective,
    weights: Array | None = None,
    precision: kernels.Precision = "float32",
    kernel: kernels.Kernel | None = None,
    data_axis: str | None = None,
    model_axis: str | None = None,
) -> Statistics:
    """Match rows [n, d] to centroids [k, d], and sum what an update needs.

    `precision` is that of the search alone: sums are float32 and counts are integers. Rows may
    be sharded over `data_axis`, and centroids, with the result, over `model_axis`.
    """
    matching.check_shapes(centroids, x)
    weights = jnp.ones(len(x)) if weights is None else weights
    weights = jnp.maximum(weights.astype(jnp.float32), 0)
    require(weights.shape == (len(x),), f"weights are {weights.shape}; give one for each row")
    total = empty(*centroids.shape)
    if len(x):
        centroids = matching.canonical(centroids, objective)
        dictionary = matching.prepare(
            centroids,
            objective=objective,
            precision=precision,
            kernel=kernel,
            model_axis=model_axis,
        )
        found = matching.label(dictionary, x, model_axis)
        total = accumulate(
            total,
            centroids,
            x,
            weights,
            found,
            objective=objective,
            model_axis=model_axis,
        )
    return psum(total, data_axis)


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
    sums = statistics.sums + jnp.reshape(damping, (-1, 1)) * centroids
    scale = inverse_norm(sums)
    moved = jnp.where(scale[:, None] == 0, centroids, sums * scale[:, None])
    if orient:
        moved = jnp.where(statistics.response[:, None] < 0, -moved, moved)
    return moved, jnp.where(scale == 0, 0, 1 / scale)


def mean_loss(statistics: Statistics) -> Array:
    """Takes NumPy arrays too."""
    return statistics.loss.sum() / statistics.mass.sum().clip(1e-37)


def reseed(
    key: Array, centroids: Array, statistics: Statistics, *, objective: Objective
) -> tuple[Array, Info]:
    """Have empty cells split the cells that leave the most unexplained.

    Each starts a short random step from its donor, and so takes about half of its rows. That
    needs no rows at hand, and works in a narrow cone, where a Gaussian filter would stay empty.
    """
    counts, mass, loss = statistics.counts, statistics.mass, statistics.loss
    if objective == "gain-shape":  # spread as an angle
        size = jnp.sum(statistics.sums * centroids, axis=1)
        spread = loss / jnp.maximum(jnp.abs(size) + loss, 1e-37)
    else:
        spread = loss / jnp.maximum(mass, 1e-37)
    rounding = 1e-13 * jnp.sum(jnp.square(centroids), axis=1)
    divisible = (counts > 1) & (spread > rounding)
    vacant = (counts == 0) & divisible.any()

    def split() -> Array:
        donors = jnp.argsort(jnp.where(divisible, -loss, jnp.inf))
        donor = donors[(jnp.cumsum(vacant) - 1) % jnp.maximum(divisible.sum(), 1)]
        direction = unit(jax.random.uniform(key, centroids.shape, jnp.float32, -1, 1))
        length = jnp.sqrt(spread[donor] / centroids.shape[1]) / 4
        child = matching.canonical(centroids[donor] + length[:, None] * direction, objective)
        return jnp.where(vacant[:, None], child, centroids)

    info = Info(mean_loss(statistics), counts, vacant.sum(dtype=jnp.int32))
    return lax.cond(vacant.any(), split, lambda: varying_like(centroids, key)), info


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
    matching.check_objective(objective)
    centroids = matching.canonical(centroids, objective)
    moved, _ = move(centroids, statistics, objective=objective, damping=damping, orient=orient)
    if model_axis is None:
        return reseed(key, moved, statistics, objective=objective)
    # A donor may live on another shard.
    whole, merged = gather((moved, statistics), model_axis)
    whole, info = reseed(key, whole, merged, objective=objective)
    start = lax.axis_index(model_axis) * len(moved)
    return lax.dynamic_slice_in_dim(whole, start, len(moved)), info


def step(
    key: Array,
    centroids: Array,
    x: Array,
    *,
    objective: Objective,
    weights: Array | None = None,
    damping: Array | float = 0.0,
    orient: bool = False,
    precision: kernels.Precision = "float32",
    kernel: kernels.Kernel | None = None,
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
