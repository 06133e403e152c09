"""Array helpers shared by the pure modules: tiling, collectives and exact products."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")


def outgrows_float32(a: Any) -> bool:
    """Whether an array's type holds values that float32 would round."""
    return a.dtype.itemsize > 4 or (a.dtype.itemsize == 4 and a.dtype.kind in "iu")


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def power_of_two(most: int) -> int:
    """The largest one up to `most`. Such tiles nest, and leave no ragged end to compile."""
    return 1 << (most.bit_length() - 1)


def even_tile(n: int, most: int, multiple: int = 1) -> int:
    """The size that covers `n` in as few tiles as `most` would, with the least waste."""
    return round_up(ceil_div(n, ceil_div(n, max(most, 1))), multiple)


def matmul(a: Array, b: Array) -> Array:
    """A true float32 product. Left to themselves, GPUs use TF32 and TPUs bfloat16."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def inverse_norm(x: Array) -> Array:
    """1 / |x| over the last axis, 0 for a zero vector, and safe from squares that overflow."""
    peak = jnp.max(jnp.abs(x), axis=-1)
    scale = 1 / jnp.where(peak == 0, 1, peak)
    squares = jnp.sum(jnp.square(x * scale[..., None]), axis=-1)
    return jnp.where(peak == 0, 0, scale / jnp.sqrt(squares))


def unit(x: Array) -> Array:
    """Scale vectors to length 1; zero vectors stay zero."""
    return x * inverse_norm(x)[..., None]


def pad_rows(x: Array, rows: int, *, repeat_first: bool = False) -> Array:
    """Extend the first axis to `rows` with zeros, or with copies of the first row."""
    if rows == len(x):
        return x
    fill = x[:1] if repeat_first else jnp.zeros_like(x[:1])
    return jnp.concatenate([x, jnp.broadcast_to(fill, (rows - len(x), *x.shape[1:]))])


def psum(tree: T, axis: str | None) -> T:
    return tree if axis is None else lax.psum(tree, axis)


def pmax(tree: T, axis: str | None) -> T:
    return tree if axis is None else lax.pmax(tree, axis)


def axis_size(axis: str | None) -> int:
    return 1 if axis is None else lax.axis_size(axis)


def shard_start(share: int, axis: str | None) -> Array | int:
    """The number of this shard's first row, if each shard has `share` rows."""
    return 0 if axis is None else lax.axis_index(axis) * share


def own_rows(shard: Array, at: Array, axis: str | None) -> tuple[Array, Array]:
    """Row numbers as indices into this shard, and whether they fall in it."""
    at = at - shard_start(len(shard), axis)
    return jnp.clip(at, 0, len(shard) - 1), (at >= 0) & (at < len(shard))


def take_rows(shard: Array, at: Array, axis: str | None) -> Array:
    """The float32 rows `at` [n] of a sharded matrix, on every shard."""
    at, mine = own_rows(shard, at, axis)
    return psum(jnp.where(mine[:, None], shard[at].astype(jnp.float32), 0), axis)


def best_over(labels: Array, scores: Array, share: int, axis: str | None) -> tuple[Array, Array]:
    """The best of each shard's best, labelled across shards. Ties go to the lowest label."""
    if axis is None:
        return labels, scores
    best, labels = lax.pmax(scores, axis), labels + shard_start(share, axis)
    return lax.pmin(jnp.where(scores < best, 2**31 - 1, labels), axis), best


def gather(tree: T, axis: str) -> T:
    """Every shard's rows, in order, on every shard."""

    def place(a: Array) -> Array:
        whole = jnp.zeros_like(a, shape=(lax.axis_size(axis), *a.shape))
        return whole.at[lax.axis_index(axis)].set(a).reshape(-1, *a.shape[1:])

    return lax.psum(jax.tree.map(place, tree), axis)  # unlike all_gather, known to be replicated


def varying_axes(tree: Any) -> Any:
    """The `shard_map` axes that any leaf varies over, as the type of a kernel's output."""
    axes = frozenset().union(
        *(jax.typeof(a).manual_axis_type.varying for a in jax.tree.leaves(tree))
    )
    return jax.sharding.ManualAxisType(varying=axes)


def varying_like(tree: T, *others: Any) -> T:
    """Make a loop's first carry vary over the same `shard_map` axes as `others`."""
    leaves = [leaf for leaf in jax.tree.leaves(others) if jax.typeof(leaf).manual_axis_type.varying]

    def lift(carry: Array) -> Array:
        for leaf in leaves:
            carry = carry + jnp.zeros_like(leaf, shape=(), dtype=carry.dtype)
        return carry

    return jax.tree.map(lift, tree)


def _tiling(rows: Any, most: int) -> tuple[int, int, Callable[[Array], Any]]:
    """The row count, the tile size and a slicer. The last tile overlaps, so nothing is padded."""
    n = len(jax.tree.leaves(rows)[0])
    tile = min(n, even_tile(n, most, 16 if most % 16 == 0 else 1)) if n else 0
    return n, tile, lambda at: jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, at, tile), rows)


def map_tiles(f: Callable[[Any], T], rows: Any, most: int) -> T:
    """`f(rows)` for an `f` that treats rows independently, at most `most` rows at a time."""
    n, tile, cut = _tiling(rows, most)
    if tile == n:
        return f(rows)
    tiles = lax.map(lambda at: f(cut(at)), jnp.arange(0, n, tile))

    def join(y: Array) -> Array:
        whole = y.reshape(-1, *y.shape[2:])
        return jnp.concatenate([whole[:-tile], y[-1, len(whole) - n :]]) if n % tile else whole

    return jax.tree.map(join, tiles)


def fold_tiles(
    f: Callable[[T, Any, Array], T], carry: T, rows: Any, weights: Array, most: int, *uses: Any
) -> T:
    """Thread `carry` through `f(carry, rows, weights)` by tiles; a row has its weight in just one.

    `uses` are the other arrays that `f` reads, if they may vary over a `shard_map` axis.
    """
    n, tile, cut = _tiling((rows, weights), most)
    if tile == n:
        return f(carry, rows, weights)

    def body(carry: T, at: Array) -> tuple[T, None]:
        rows, weights = cut(at)
        unseen = jnp.arange(tile) >= at - (n - tile)
        return f(carry, rows, jnp.where(unseen, weights, 0)), None

    return lax.scan(body, varying_like(carry, rows, weights, uses), jnp.arange(0, n, tile))[0]
