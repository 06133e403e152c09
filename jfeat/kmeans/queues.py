"""Loops over just the rows that need work, in tiles of one shape: cost follows their count."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jfeat.arrays import round_up
from jfeat.devices import on_cpu

T = TypeVar("T")


def _places(wanted: Array, room: int, seldom: bool) -> tuple[Array, Array]:
    """Where `wanted` is true, at the start of `room` entries, and how many those are."""
    queue = jnp.zeros_like(wanted, jnp.int32, shape=room)
    if not on_cpu():
        ends = jnp.cumsum(wanted, dtype=jnp.int32)
        rows = jnp.arange(len(wanted), dtype=jnp.int32)
        return queue.at[jnp.where(wanted, ends - 1, room)].set(rows, mode="drop"), ends[-1]

    @jax.custom_batching.sequential_vmap
    def in_turn(wanted: Array, queue: Array) -> tuple[Array, Array]:
        """XLA makes one small kernel of this, three times as fast as a cumulative sum."""

        def append(row: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            queue = lax.dynamic_update_index_in_dim(state[0], row, state[1], 0, **unsigned)
            return queue, state[1] + lax.dynamic_index_in_dim(wanted, row, 0, False, **unsigned)

        unsigned = {"allow_negative_indices": False}
        rows = jnp.where(wanted.any() if seldom else True, jnp.int32(len(wanted)), 0)
        return lax.fori_loop(jnp.zeros_like(rows), rows, append, (queue, jnp.zeros_like(queue[0])))

    return in_turn(wanted, queue)


def for_tiles(f: Callable[[Array, T], T], carry: T, count: Array, tile: int) -> T:
    """`carry = f(start, carry)` for each `start` of a tile, below `count`."""
    return lax.while_loop(
        lambda state: state[0] < count,
        lambda state: (state[0] + tile, f(*state)),
        (jnp.zeros_like(count), carry),
    )[1]


def cut(a: Array, start: Array, size: int) -> Array:
    return lax.dynamic_slice_in_dim(a, start, size, allow_negative_indices=False)


def for_each(
    f: Callable[[Array, Array, T], T], carry: T, wanted: Array, most: int, seldom: bool = False
) -> tuple[T, Array]:
    """`carry = f(at, count, carry)` for tiles of the places where `wanted` [n] is true.

    Only the first `count` of `at` are real; the others are n. Also returns the total count.
    `seldom` says that it is worth asking first whether there are any.
    """
    n = len(wanted)
    tile = min(most, round_up(n, 16))
    queue, total = _places(wanted, round_up(n, tile), seldom)

    def in_tile(start: Array, carry: T) -> T:
        count = jnp.minimum(total - start, tile)
        real = jnp.arange(tile, dtype=jnp.int32) < count
        return f(jnp.where(real, cut(queue, start, tile), n), count, carry)

    return for_tiles(in_tile, carry, total, tile), total


def put(a: Array, at: Array, values: Array) -> Array:
    """Set the entries `at` of the last axis, and drop those beyond its end."""
    return a.at[..., at].set(values, mode="drop", wrap_negative_indices=False)
