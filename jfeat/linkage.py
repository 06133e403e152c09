"""Single-link growth from seeds. A few slots each grow one group, and then take the next seed."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jfeat.arrays import (
    best_over,
    own_rows,
    pad_rows,
    pmax,
    round_up,
    shard_start,
    take,
    take_rows,
    varying_like,
)
from jfeat.devices import on_cpu
from jfeat.kernels import portable

T = TypeVar("T")

BLOCK = 8  # members of each group that are looked at in a step


class Neighbours(NamedTuple):
    """Each filter's nearest few, nearest first. It may be among them."""

    cells: Array  # [k, m]
    cosines: Array  # [k, m]; their absolute values, unless groups are signed


class _Growth(NamedTuple):
    members: Array  # [seeds, width]: ±(index + 1), with the sign that the filter joined with
    truncated: Array  # [seeds]
    started: Array  # []: seeds handed out so far
    group: Array  # [slots]; at or past the number of seeds once a slot is idle
    size: Array  # [slots]
    candidate: Array  # [slots]: the filter to add next
    known: Array  # [filters, slots]: what the search for the nearest outsider remembers


class _Outsider(NamedTuple):
    """For each slot, the nearest filter that is not in its group."""

    cell: Array
    cosine: Array
    unlisted: Array  # the largest cosine that the search may have missed
    known: Array


def _over_members(s: _Growth, sizes: Array, f: Callable[[T, Array], T], start: T) -> T:
    """Fold `f` over blocks [BLOCK, slots] of `s.members`, up to the largest of `sizes`."""
    count, width = s.members.shape

    def step(i: Array, so_far: T) -> T:
        at = jnp.minimum(i * BLOCK + jnp.arange(BLOCK), width - 1)
        return f(so_far, s.members[jnp.minimum(s.group, count - 1)[None], at[:, None]])

    return lax.fori_loop(0, -(-sizes.max() // BLOCK), step, start)


def _among_all(
    filters: Array, k: int, signed: bool, axis: str | None, s: _Growth, newest: Array
) -> _Outsider:
    """`known` is each filter's best cosine with a member, or -inf for the members."""
    share, own = len(filters), jnp.arange(len(s.known), dtype=jnp.int32)
    cell_at = jnp.where(own < share, own + shard_start(share, axis), k)[:, None]
    cosines = portable.product(pad_rows(filters, len(own)), newest)
    link = jnp.where((s.size == 0)[None], jnp.where(cell_at < k, -1.0, -jnp.inf), s.known)
    taken = (link == -jnp.inf) | (cell_at == s.candidate[None])
    link = jnp.where(taken, -jnp.inf, jnp.maximum(link, cosines if signed else jnp.abs(cosines)))
    cell, cosine = best_over(*portable.best(link), share, axis)
    return _Outsider(cell, cosine, jnp.full_like(cosine, -jnp.inf), link)


def _among_neighbours(near: Neighbours, s: _Growth, _: Array) -> _Outsider:
    """`known` is the last group of each slot that held each filter."""
    (k, m), slots = near.cells.shape, jnp.arange(len(s.group))
    known = s.known.at[s.candidate, slots].set(s.group)

    def widen(so_far: tuple[Array, Array, Array], held: Array) -> tuple[Array, Array, Array]:
        own = jnp.maximum(jnp.abs(held) - 1, 0)
        cells, cosines = take(near.cells, own), take(near.cosines, own)
        inside = take(known.ravel(), cells * len(slots) + slots[None, :, None])
        free = (inside != s.group[None, :, None]) & (held != 0)[:, :, None]
        cosine = jnp.maximum(jnp.where(free, cosines, -jnp.inf).max(axis=(0, 2)), so_far[1])
        cell = jnp.where(free & (cosines == cosine[None, :, None]), cells, k).min(axis=(0, 2))
        cell = jnp.where(cosine == so_far[1], jnp.minimum(cell, so_far[0]), cell)
        spent = (held != 0) & ~free.any(axis=2) & (m < k)
        unlisted = jnp.where(spent, cosines[:, :, -1], -jnp.inf).max(axis=0)
        return cell, cosine, jnp.maximum(unlisted, so_far[2])

    nothing = jnp.full_like(s.size, -jnp.inf, jnp.float32)
    start = jnp.zeros_like(s.size), nothing, nothing
    return _Outsider(*_over_members(s, s.size + 1, widen, start), known)


def slots_for(seeds: int, *, listed: bool) -> int:
    """How many groups grow at once."""
    return min(seeds, 1024 if not on_cpu() else 32 if listed else 128)


def grow(
    filters: Array,
    seeds: Array,
    near: Neighbours | None,
    *,
    tau: Array | float,
    delta: Array | float,
    signed: bool,
    width: int,
    k: int,
    axis: str | None,
) -> tuple[Array, Array]:
    """The members and `truncated` of `grouping.grow`, for filters of length 1."""
    count = len(seeds)
    slots = slots_for(count, listed=bool(near))
    if near:
        search = functools.partial(_among_neighbours, near)
        known = jnp.full((k, slots), -1, jnp.int32)
    else:
        search = functools.partial(_among_all, filters, k, signed, axis)
        known = jnp.zeros((round_up(len(filters), portable.GROUP), slots), jnp.float32)

    def extremes(s: _Growth, newest: Array) -> tuple[Array, Array]:
        """The lowest and highest cosine of each candidate with its group's signed members."""

        def widen(bounds: Array, held: Array) -> Array:
            cell, mine = own_rows(filters, jnp.abs(held) - 1, axis)
            values = jnp.sign(held) * jnp.sum(take(filters, cell) * newest[None], axis=2)
            both = jnp.where(mine[None], jnp.stack([-values, values]), -1)
            return jnp.maximum(bounds, both.max(axis=1))

        start = varying_like(jnp.full_like(newest, -1, shape=(2, slots)), filters)
        bounds = pmax(_over_members(s, s.size, widen, start), axis)
        return -bounds[0], bounds[1]

    def links(cosine: Array) -> Array:
        return jnp.maximum(2 - 2 * cosine, 0) < tau**2

    def add_one(s: _Growth) -> _Growth:
        newest = take_rows(filters, s.candidate, axis)
        low, high = extremes(s, newest)
        flip = (not signed) & (-low > high) & (s.size > 0)
        fits = (s.size == 0) | (2 - 2 * jnp.maximum(jnp.where(flip, -high, low), -1) <= delta**2)
        joined = jnp.where(flip, -1, 1) * (s.candidate + 1)
        members = s.members.at[s.group, jnp.where(fits, s.size, width)].set(joined, mode="drop")
        found = search(s._replace(members=members), newest)
        unsure = (found.unlisted >= found.cosine) & links(found.unlisted)
        cut = fits & ((s.size == width) | unsure)
        truncated = s.truncated.at[s.group].set(cut, mode="drop")
        goes_on = fits & ~cut & links(found.cosine) & (s.group < count)

        group = jnp.where(goes_on, s.group, s.started + jnp.cumsum(~goes_on, dtype=jnp.int32) - 1)
        candidate = jnp.where(goes_on, found.cell, seeds[jnp.minimum(group, count - 1)])
        started = jnp.minimum(s.started + jnp.sum(~goes_on, dtype=jnp.int32), count)
        size = jnp.where(goes_on, s.size + 1, 0)
        return _Growth(members, truncated, started, group, size, candidate, found.known)

    start = _Growth(
        jnp.zeros((count, width), jnp.int32),
        jnp.zeros(count, bool),
        jnp.int32(slots),
        jnp.arange(slots, dtype=jnp.int32),
        jnp.zeros(slots, jnp.int32),
        seeds[:slots],
        known,
    )
    start = varying_like(start, pmax(filters[0, 0], axis), seeds, tau, delta, near)
    start = start if near else start._replace(known=varying_like(start.known, filters))
    end = lax.while_loop(lambda s: (s.group < count).any(), add_one, start)
    return jnp.abs(end.members) - 1, end.truncated
