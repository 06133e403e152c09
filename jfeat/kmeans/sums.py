"""Mergeable statistics of each centroid's rows."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jfeat.arrays import own_rows, take, varying_like
from jfeat.devices import cache_rows, on_cpu
from jfeat.kernels import segments
from jfeat.kmeans.objectives import Objective, losses
from jfeat.kmeans.operands import Dictionary, Rows
from jfeat.kmeans.plan import Plan
from jfeat.kmeans.queues import for_each


class Statistics(NamedTuple):
    """Weighted sums over each centroid's rows. They merge only for the same centroids."""

    sums: Array  # [k, d] of (x.c) x, x / |x| or x - c, by objective
    counts: Array  # [k] int32, without rows of weight 0 and zero rows that have no direction
    mass: Array  # [k] of the weights
    loss: Array  # [k] of what is left unexplained
    response: Array  # [k] of x.c, under gain-shape


def empty(k: int, d: int) -> Statistics:
    """The statistics of no rows."""
    floats = functools.partial(jnp.zeros, dtype=jnp.float32)
    return Statistics(floats((k, d)), jnp.zeros(k, jnp.int32), floats(k), floats(k), floats(k))


def merge(a: Statistics, b: Statistics) -> Statistics:
    return jax.tree.map(jnp.add, a, b)


def cleared(total: Statistics, cells: Array) -> Statistics:
    """Without the rows of the marked `cells` [k]."""
    return Statistics(*(jnp.where(cells.reshape(-1, *[1] * (a.ndim - 1)), 0, a) for a in total))


def add(
    plan: Plan, total: Statistics, book: Dictionary, rows: Rows, labels: Array, wanted: Array
) -> Statistics:
    """Enter rows under `labels[0]` and take them out from under `labels[1]`, where `wanted`.

    Both are [1, n] or [2, n]. Spherical sums are of x / |x| - c here, as small terms keep their
    digits in a narrow cone; `uncentred` mends that.
    """
    (k, d), n, objective = book.centroids.shape, labels.shape[1], plan.objective
    labels, mine = own_rows(book.centroids, labels.ravel(), plan.model_axis)

    def add_tile(entries: Array, _: Array, total: Statistics) -> Statistics:
        cells, at = take(labels, entries), lax.rem(entries, jnp.int32(n))
        signs = jnp.where(entries < n, 1, jnp.where(entries < len(labels), -1, 0))
        weights = signs * take(rows.weights, at)
        at = jnp.where(signs == 0, at[0], at)  # a row that is not wanted may hold anything
        read = rows.raw if objective == "gain-shape" else rows.canonical
        x, chosen = read(at), take(book.centroids, cells)
        loss, pull = losses(x, chosen, objective), weights
        if objective == "gain-shape":
            pull = weights * jnp.sum(x * chosen, axis=1)
        elif objective == "spherical":
            loss += jnp.minimum(take(book.handicap, cells), 1) / 2
        tallies = jnp.stack([signs.astype(jnp.float32), weights, weights * loss, pull], axis=1)

        def terms(some: Any) -> tuple[Array, Array]:
            x = read(at[some])
            x = x if objective == "gain-shape" else x - take(book.centroids, cells[some])
            return pull[some][..., None] * x, tallies[some]

        sums, tally = segments.add([total.sums, jnp.zeros((k, 4), jnp.float32)], cells, terms)
        counts = total.counts + tally[:, 0].astype(jnp.int32)
        return Statistics(sums, counts, *(old + tally[:, i] for i, old in enumerate(total[2:], 1)))

    wanted = (wanted & (rows.weights > 0)[None]).ravel() & mine
    total = varying_like(total, wanted, book.centroids)
    # A CPU adds a tile's rows one after another, so a long one would lose digits.
    tile = min(cache_rows(d, least=128), max(4096, 2 * k)) if on_cpu() else cache_rows(d)
    return for_each(add_tile, total, wanted, tile)[0]


def uncentred(total: Statistics, centroids: Array, objective: Objective) -> Statistics:
    """What `add` gave, with the sums that `Statistics` describes."""
    if objective != "spherical":
        return total
    return total._replace(sums=total.sums + total.mass[:, None] * centroids)


def rebased(total: Statistics, step: Array, objective: Objective) -> Statistics:
    """What `add` would give for the same rows, once their centroids have moved by `step`."""
    sums = total.sums - total.mass[:, None] * step
    gained = jnp.sum((total.sums + sums) * step, axis=1)
    return total._replace(sums=sums, loss=total.loss - gained / (1 + (objective == "spherical")))
