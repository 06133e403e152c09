"""Array helpers shared by the pure modules: tiling, collectives and exact products."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

LARGEST = 1e15  # squares of larger values, summed over many rows, overflow float32
SHORT = 8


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


def power_above(least: int) -> int:
    """The smallest power of two from `least` on, and from 64. Like sizes then share a program."""
    return max(power_of_two(2 * least - 1), 64)


def even_tile(n: int, most: int, multiple: int = 1) -> int:
    """The size that covers `n` in as few tiles as `most` would, with the least waste."""
    return round_up(ceil_div(n, ceil_div(n, max(most, 1))), multiple)


def matmul(a: Array, b: Array, parameters: Array | None = None) -> Array:
    """A true float32 product. Left to themselves, GPUs use TF32 and TPUs bfloat16.

    Only if the `parameters` in it are stored as bfloat16 are both sides rounded to that.
    """
    if parameters is not None and parameters.dtype == jnp.bfloat16:
        # XLA's CPU back end goes back to float32 if it finds a transposition in the product.
        a, b = lax.optimization_barrier((a.astype(jnp.bfloat16), b.T.astype(jnp.bfloat16)))
        return jnp.inner(a, b, precision=lax.Precision.DEFAULT, preferred_element_type=jnp.float32)
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def reduced(how: Callable[..., Array], a: Array, axis: int = -1) -> Array:
    """`how(a, axis)` for `jnp.sum`, `min` or `max`.

    A CPU is slow to start each reduction, so short ones are spelt out.
    """
    if not 0 < a.shape[axis] <= SHORT:
        return how(a, axis)
    pair = {jnp.sum: lax.add, jnp.min: lax.min, jnp.max: lax.max}[how]
    return functools.reduce(pair, jnp.unstack(a, axis=axis))


def inverse_norm(x: Array) -> Array:
    """1 / |x| over the last axis, 0 for a zero vector, and safe from squares that overflow."""
    peak = reduced(jnp.max, jnp.abs(x))
    scale = 1 / jnp.where(peak == 0, 1, peak)
    squares = reduced(jnp.sum, jnp.square(x * scale[..., None]))
    return jnp.where(peak == 0, 0, scale / jnp.sqrt(squares))


def unit(x: Array) -> Array:
    """Scale vectors to length 1; zero vectors stay zero."""
    return x * inverse_norm(x)[..., None]


def pad_rows(x: Array, rows: int) -> Array:
    """Extend the first axis to `rows` with zeros."""
    return x if rows == len(x) else jnp.pad(x, [(0, rows - len(x))] + [(0, 0)] * (x.ndim - 1))


def take(a: Any, at: Array, axis: int = 0) -> Array:
    """The entries `at`; the last stands in for any beyond the end."""
    return a.take(at, axis=axis, mode="clip")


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
    return psum(jnp.where(mine[:, None], take(shard, at).astype(jnp.float32), 0), axis)


def trade_rows(shard: Array, at: Array, axis: str | None) -> Array:
    """The rows `at[s]` of a sharded float32 matrix, on shard s. No shard ever holds them all."""
    if axis is None:
        return take(shard, at[0])

    def turn(s: Array, own: Array) -> Array:
        return jnp.where(lax.axis_index(axis) == s, take_rows(shard, at[s], axis), own)

    own = jnp.zeros((at.shape[1], shard.shape[1]), jnp.float32)
    return lax.fori_loop(0, len(at), turn, varying_like(own, shard, at))


def same_key(key: Array, axis: str | None) -> Array:
    """The first shard's key, on every shard."""
    if axis is None:
        return key
    data = lax.psum(jnp.where(lax.axis_index(axis) == 0, jax.random.key_data(key), 0), axis)
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(key))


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
        whole = whole.at[lax.axis_index(axis)].set(a).reshape(-1, *a.shape[1:])
        return lax.psum(whole, axis).astype(a.dtype)  # unlike all_gather, known to be replicated

    return jax.tree.map(place, tree)


def varying_axes(tree: Any) -> Any:
    """The `shard_map` axes that any leaf varies over, as the type of a kernel's output."""
    axes = frozenset().union(
        *(jax.typeof(a).manual_axis_type.varying for a in jax.tree.leaves(tree))
    )
    return jax.sharding.ManualAxisType(varying=axes)


def varying_like(tree: T, *others: Any) -> T:
    """Make a loop's first carry vary over the same `shard_map` axes as `others`."""
    axes = varying_axes(others).varying

    def lift(carry: Array) -> Array:
        missing = tuple(axes - varying_axes(carry).varying)
        return lax.pcast(carry, missing, to="varying") if missing else carry

    return jax.tree.map(lift, tree)


def loop(goes_on: Callable[[T], Array], body: Callable[[T], T], carry: T) -> T:
    """`lax.while_loop`, with each part of the carry varying over the axes that `body` gives it."""
    if jax.sharding.get_abstract_mesh().manual_axes:
        body, before = jax.jit(body), None
        while before != (now := jax.tree.map(jax.typeof, carry)):
            carry, before = (
                jax.tree.map(varying_like, carry, body(carry)),
                now,
            )  # only types are used
    return lax.while_loop(goes_on, body, carry)


@functools.lru_cache(maxsize=64)
def _automatic(f: Callable[..., Any], mesh: Any, structure: Any, fixed: tuple[Any, ...]) -> Any:
    def call(arrays: dict[int, Array]) -> Any:
        leaves = [arrays.get(i, leaf) for i, leaf in enumerate(fixed)]
        args, options = jax.tree.unflatten(structure, leaves)
        return f(*args, **options)

    def within_mesh(arrays: dict[int, Array]) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(call, out_sharding=jax.P())(arrays)

    return jax.jit(within_mesh)


def any_sharding(f: F) -> F:
    """Let `f` take arrays that are sharded over explicit mesh axes. Its result is replicated."""

    @functools.wraps(f)
    def run(*args: Any, **options: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, options))
        meshes = [jax.typeof(a).sharding.mesh for a in leaves if isinstance(a, Array)]
        if not (meshes := [mesh for mesh in meshes if mesh.explicit_axes]):
            return f(*args, **options)
        arrays = {i: a for i, a in enumerate(leaves) if isinstance(a, Array | np.ndarray)}
        fixed = tuple(None if i in arrays else leaf for i, leaf in enumerate(leaves))
        return _automatic(f, meshes[0], structure, fixed)(arrays)

    return cast(F, run)


def map_tiles(f: Callable[[Any], T], rows: Any, most: int) -> T:
    """`f(rows)` for an `f` that treats rows independently, at most `most` rows at a time.

    The last tile overlaps the one before, so nothing is padded.
    """
    n = len(jax.tree.leaves(rows)[0])
    tile = min(n, even_tile(n, most, 16 if most % 16 == 0 else 1)) if n else 0
    if tile == n:
        return f(rows)
    at_once = jax.jit(  # so that it is traced once
        lambda at: f(jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, at, tile), rows))
    )

    def fill(whole: T, at: Array) -> tuple[T, None]:
        write = functools.partial(lax.dynamic_update_slice_in_dim, start_index=at, axis=0)
        return jax.tree.map(write, whole, at_once(at)), None

    starts = jnp.arange(0, n, tile, dtype=jnp.int32)
    like = at_once(starts[0])  # never computed
    empty = jax.tree.map(lambda a: jnp.zeros_like(a, shape=(n, *a.shape[1:])), like)
    return lax.scan(fill, empty, starts)[0]
