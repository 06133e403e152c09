"""The one search. A row climbs a ladder of dearer searches until its bounds leave no doubt.

Each rung gives a row a shortlist with bounds, and a floor under all other centroids. Entries that
might be the nearest are then rescored from differences. If the floor is still not above the best,
the row goes on to the next rung. The last one takes differences with every centroid.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jfeat import kernels
from jfeat.arrays import (
    ceil_div,
    gather,
    own_rows,
    pmax,
    power_of_two,
    psum,
    take,
    varying_like,
)
from jfeat.devices import cache_rows, on_cpu, tile_values
from jfeat.kernels import FAR, Candidates, portable
from jfeat.kmeans import leading
from jfeat.kmeans.bounds import Bounds, interval
from jfeat.kmeans.objectives import squared_distances
from jfeat.kmeans.operands import Dictionary, Rows, tails_of
from jfeat.kmeans.plan import GLANCED, Plan
from jfeat.kmeans.queues import cut, for_each, for_tiles, put

TIE = 2.5e-4  # in training, an unlisted centroid may be nearer by this share; duplicates then stop


class _Found(NamedTuple):
    """Like `Bounds`, but in any order, and with an upper bound for each entry."""

    labels: Array  # [m, n]
    lower: Array  # [m, n]
    upper: Array  # [m, n]
    floor: Array  # [n]


def _by_tiles(f: Callable[[Array], Any], at: Array, count: Array, tile: int) -> Any:
    """`f(at)`, whose results run along their last axis, for just the first `count` of `at`."""
    if tile >= len(at):
        return f(at)
    f = jax.jit(f)  # so that it is traced once

    def fill(start: Array, whole: Any) -> Any:
        write = functools.partial(lax.dynamic_update_slice_in_dim, allow_negative_indices=False)
        return jax.tree.map(lambda a, b: write(a, b, start, -1), whole, f(cut(at, start, tile)))

    like = f(at[:tile])  # never computed
    empty = jax.tree.map(lambda a: jnp.zeros_like(a, shape=(*a.shape[:-1], len(at))), like)
    return for_tiles(fill, varying_like(empty, count), count, tile)


def _shortlist(plan: Plan, found: Candidates, share: int, m: int) -> tuple[Array, Array]:
    """The labels of the `m` nearest of all shards' candidates, and their squares and `rest`."""
    found = portable.nearest(found, m)
    if plan.model_axis is not None:
        shards = gather(jax.tree.map(lambda a: a[None], found), plan.model_axis)
        found = portable.nearest(portable.joined(shards, share), m)
    padding = (0, plan.shortlist - m), (0, 0)
    labels = jnp.pad(jnp.minimum(found.labels, plan.k - 1), padding)  # a row may hold NaN
    return labels, jnp.concatenate([jnp.pad(found.squares, padding), found.rest[None]])


def _by_product(
    plan: Plan,
    book: Dictionary,
    rows: Rows,
    rung: int,
    movers: bool,
    at: Array,
    count: Array,
    tiles: int = 1,
) -> tuple[Array, Array, Array]:
    """A `_shortlist` at the precision `plan.ladder[rung]`, and the rows' `Quantized.sizes`."""
    numbers, codebook = book.movers if movers and book.movers else (None, book.books[rung])
    m = GLANCED if movers else plan.shortlist

    def in_tile(at: Array) -> tuple[Candidates, Array]:
        if rung == 0 and rows.quantized:
            points = jax.tree.map(lambda a: take(a, at), rows.quantized)
        else:
            points = kernels.quantize(rows.canonical(at) - book.origin[None], plan.ladder[rung])
        found = kernels.search(codebook, points)
        many = len(found.labels) > portable.FEW or codebook.lanes > plan.lanes
        return portable.nearest(found, m, sort=True) if many else found, points.sizes.T

    tile = tiles * kernels.tile_rows(codebook)
    tile = tile if plan.ladder[rung] == plan.ladder[0] else max(tile // 8, 32)  # few come this far
    found, sizes = _by_tiles(in_tile, at, count, tile)
    if numbers is not None:
        found = portable.nearest(found, m)
        found = found._replace(labels=take(numbers, found.labels))
    return *_shortlist(plan, found, len(book.centroids), m), sizes


def roughly(plan: Plan, book: Dictionary, rows: Rows) -> tuple[Array, Array, Array]:
    """Every row's shortlist [m, n] from the first product alone: labels, distances, and lower
    bounds on those. Its tiles are large enough for a CPU's cores to share."""
    at = jnp.arange(n := len(rows.weights), dtype=jnp.int32)
    count, tiles = varying_like(jnp.int32(n), rows), 16 if on_cpu() else 1
    labels, squares, sizes = _by_product(plan, book, rows, 0, False, at, count, tiles)
    lower, _ = interval(plan, squares[:-1], sizes, book.rounding[0], len(book.origin))
    return labels, jnp.sqrt(jnp.maximum(squares[:-1], 0)), lower


def _by_differences(
    plan: Plan, book: Dictionary, rows: Rows, at: Array, count: Array
) -> tuple[Array, Array, Array]:
    k, d = book.centroids.shape

    def in_tile(at: Array) -> Candidates:
        x = rows.canonical(at)
        squares = squared_distances(x[:, None], book.centroids[None], plan.objective).T
        labels = lax.broadcasted_iota(jnp.int32, squares.shape, 0)
        found = Candidates(labels, squares + book.handicap[:, None], jnp.full_like(x[:, 0], FAR))
        return portable.nearest(found, plan.shortlist, sort=True)

    found = _by_tiles(in_tile, at, count, cache_rows(k * d, least=1))
    labels, squares = _shortlist(plan, found, k, plan.shortlist)
    return labels, squares, jnp.zeros_like(squares, shape=(4, len(at)))


def _admit(old: Bounds, movers: _Found) -> _Found:
    """Give the nearest mover that is not listed the last place, if it may deserve that."""
    movers = _Found._make([*(a[:GLANCED] for a in movers[:3]), movers.floor])
    listed = jnp.any(movers.labels[None] == old.labels[:, None], axis=0)
    lower = jnp.where(listed, jnp.inf, movers.lower)
    least = lower.min(axis=0)
    label = jnp.where(lower == least[None], movers.labels, -1).max(axis=0)
    chosen = movers.labels == label[None]
    upper = jnp.where(chosen, movers.upper, 0).max(axis=0)
    others = jnp.where(chosen, jnp.inf, lower).min(axis=0)

    places = lax.broadcasted_iota(jnp.int32, old.labels.shape, 0)
    worst = old.lower[1:].max(axis=0)
    last = jnp.where(old.lower == worst[None], places, 0).max(axis=0)
    swap = (places == last[None]) & (least < worst)[None]
    return _Found(
        jnp.where(swap, label[None], old.labels),
        jnp.where(swap, least[None], old.lower),
        jnp.where(swap, upper[None], jnp.where(places == 0, old.upper[None], jnp.inf)),
        functools.reduce(jnp.minimum, [old.floor, movers.floor, others, jnp.maximum(least, worst)]),
    )


def _rescore(plan: Plan, book: Dictionary, rows: Rows, at: Array, found: _Found) -> Bounds:
    """Measure the entries whose order is in doubt, and put the nearest first."""
    labels, lower, upper, floor = found
    if plan.shortlist == 1:
        return Bounds(labels, lower, upper[0], floor)
    wanted = lower < upper
    if plan.ranks == 1:
        best = upper.min(axis=0)
        contends = lower <= best[None]
        doubt = (contends.sum(axis=0) > 1) | (floor <= best)
        wanted &= contends & (doubt & (floor >= lower.min(axis=0)))[None]
    wanted &= (at < len(rows.weights))[None]

    def measure(pairs: Array, _: Array, distances: Array) -> Array:
        row, place = lax.div(pairs, jnp.int32(len(labels))), lax.rem(pairs, jnp.int32(len(labels)))
        pairs = jnp.where(row < len(at), place * len(at) + row, labels.size)
        own, mine = own_rows(book.centroids, take(labels.ravel(), pairs), plan.model_axis)
        x = rows.canonical(take(at, row))
        squares = squared_distances(x, take(book.centroids, own), plan.objective)
        squares = jnp.where(mine, squares + take(book.handicap, own), 0)
        return put(distances, pairs, jnp.sqrt(psum(squares, plan.model_axis)))

    tile = min(cache_rows(book.centroids.shape[1]), len(at))
    by_row = lax.optimization_barrier(wanted).T.ravel()  # a row is fetched from memory once
    upper = for_each(measure, upper.ravel(), by_row, tile)[0].reshape(upper.shape)
    lower = jnp.where(wanted, upper, lower)
    if plan.ranks > 1:
        lower, labels = lax.sort((upper, labels), dimension=0, num_keys=2)
        return Bounds(labels, lower, lower[plan.ranks - 1], floor)
    best = upper.min(axis=0)
    label = jnp.where(upper == best[None], labels, plan.k - 1).min(axis=0)
    leads = labels == label[None]
    own = jnp.where(leads, lower, jnp.inf).min(axis=0)
    labels, lower = (
        jnp.concatenate([lead[None], jnp.where(leads[1:], a[:1], a[1:])])
        for lead, a in ((label, labels), (own, lower))
    )
    return Bounds(labels, lower, best, floor)


def search(
    plan: Plan, book: Dictionary, rows: Rows, bounds: Bounds, glancing: Array | None = None
) -> tuple[Bounds, Array]:
    """Tighten `bounds` until each row that has a weight is sure of its label.

    The rows marked `glancing` [n] begin with the movers. Also returns how many rows each of
    `plan.rungs` searched.
    """

    by_product = functools.partial(_by_product, plan, book, rows)
    rungs: list[Any] = [functools.partial(by_product, 0, True)] * bool(plan.movers)
    rungs += [functools.partial(by_product, rung, False) for rung in range(len(plan.ladder))]
    rungs += [functools.partial(_by_differences, plan, book, rows)]
    first, d = int(plan.movers > 0), len(book.origin)
    lanes = min(plan.lanes * ceil_div(len(book.centroids), portable.BLOCK), portable.FEW)
    most = 2**18 // max(lanes, 8) if on_cpu() else tile_values() // 8 // portable.FEW

    def climb(bounds: Bounds, rung: Array) -> tuple[Bounds, Array]:
        def in_tile(at: Array, count: Array, bounds: Bounds) -> Bounds:
            labels, squares, sizes = lax.switch(rung, rungs, at, count)
            rounding = book.rounding[jnp.maximum(rung - first, 0)]
            lower, upper = interval(plan, squares, sizes, rounding, d)
            found = _Found(labels, lower[:-1], upper[:-1], lower[-1])
            if plan.width and rows.quantized:
                tails = jnp.where(rung <= first, tails_of(rows.quantized, at), 0)
                upper = leading.widened(found.upper, tails[None], take(book.tails, labels))
                found = found._replace(upper=upper)
            if plan.movers:
                old = functools.partial(jax.tree.map, lambda a: take(a, at, axis=-1), bounds)
                found = lax.cond(rung == 0, lambda f: _admit(old(), f), lambda f: f, found)
            tightened = _rescore(plan, book, rows, at, found)
            return jax.tree.map(lambda a, b: put(a, at, b), bounds, tightened)

        if plan.certain:
            due = bounds.floor <= bounds.upper
        else:
            due = bounds.floor < bounds.upper * jnp.where(rung == first, 1, 1 - TIE)
        if plan.movers and glancing is not None:
            due = jnp.where(rung == 0, glancing, due)
        return for_each(in_tile, bounds, due & (rows.weights > 0), power_of_two(most), seldom=True)

    bounds = varying_like(bounds, rows, book.origin, pmax(book.handicap[0], plan.model_axis))
    return lax.scan(climb, bounds, jnp.arange(len(rungs)))
