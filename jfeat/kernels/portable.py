"""The search in plain XLA, for any device.

On a CPU, `argmin` over a tile of distances is ten times slower than the product that made them.
So a distance carries its centroid's place in its lowest bits, and lanes are reduced by elementwise
minima alone. Distances are laid out [centroids, rows], so that every step vectorises over rows.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jfeat.arrays import ceil_div, power_of_two, reduced, take
from jfeat.devices import on_cpu
from jfeat.kernels.types import FAR, Candidates, Codebook, Quantized

BLOCK = 8192  # centroids scored at once
PLACE_BITS = 7  # so a lane holds at most 128 centroids of a block
TRUNCATION = 2.0 ** (PLACE_BITS - 23)  # the share of a squared distance that those bits may take
FOLD = 8  # slices of a tile that are read side by side
FEW = 512  # candidates
GROUP = 32  # scores that `best` takes the maximum of before it looks for a place
NARROW = 4  # rows this narrow are multiplied value by value, within the fold


def _layout(k: int, lanes: int) -> tuple[int, int, int, int]:
    """`k` centroids as [blocks, fold, heats, lanes]. Padding them to that leaves it the same."""
    if lanes >= k:
        return 1, 1, 1, k
    blocks = ceil_div(k, BLOCK)
    width = ceil_div(k, blocks)
    lanes = min(power_of_two(2 * max(lanes, ceil_div(width, 1 << PLACE_BITS)) - 1), width)
    heats = ceil_div(width, lanes * FOLD)
    return blocks, ceil_div(width, lanes * heats), heats, lanes


def padded_shape(codes: Array, lanes: int) -> tuple[int, int]:
    blocks, fold, heats, lanes = _layout(len(codes), lanes)
    return blocks * fold * heats * lanes, codes.shape[1]


def product(a: Array, b: Array) -> Array:
    """`a @ b.T`, summed in int32 or float32."""
    return lax.dot_general(
        a,
        b,
        (((1,), (1,)), ((), ())),
        precision=lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT,
        preferred_element_type=jnp.int32 if a.dtype == jnp.int8 else jnp.float32,
    )


def _bits(a: Array) -> Array:
    return lax.bitcast_convert_type(a, jnp.int32)


def _floats(a: Array) -> Array:
    return lax.bitcast_convert_type(a, jnp.float32)


def _packed(squares: Array, places: Array, bits: int) -> Array:
    """Distinct integers in the order of the squares; only those that rounding took below 0 swap."""
    return _bits(squares) & -(1 << bits) | places


def _columns(a: Array) -> tuple[Array, ...]:
    """Each in memory of its own: XLA would drop a transposition, and read them with a stride."""
    return lax.optimization_barrier(jnp.unstack(a, axis=1))


def _dots(codes: Array, rows: Array) -> Array:
    if codes.shape[1] > NARROW or not on_cpu():
        return product(codes, rows).astype(jnp.float32)
    columns = _columns(rows.astype(jnp.float32))
    terms = [
        c[:, None] * x[None] for c, x in zip(codes.T.astype(jnp.float32), columns, strict=True)
    ]
    return functools.reduce(jnp.add, terms)


def _heat(entries: list[tuple[Array, Array]]) -> Array:
    """The least and second least key, from those of each entry.

    They are the two parts of one complex array, since a CPU would read the entries once for each.
    """
    (best, second), *others = entries
    for key, runner_up in others:
        best, second = lax.min(best, key), lax.min(second, lax.max(best, key))
        second = second if runner_up is None else lax.min(second, runner_up)
    both = lax.complex(_floats(best), _floats(second))
    return lax.optimization_barrier(both) if on_cpu() else both


def _in_block(book: Codebook, rows: Quantized, fold: int, lanes: int) -> Candidates:
    dots = _dots(book.codes, rows.codes)
    dots = jnp.abs(dots) if book.either_sign else dots
    scale, lengths = _columns(rows.sizes[:, :2])
    if book.codes.dtype == jnp.int8:
        dots = dots * (2 * book.scale)[:, None] * scale[None]
    else:
        dots = 2 * dots
    squares = book.squares[:, None] + lengths[None] - dots
    places = lax.broadcasted_iota(jnp.int32, squares.shape, 0)
    if len(squares) == lanes:
        return Candidates(places, squares, jnp.full_like(rows.squares, jnp.inf))
    keys = _packed(squares, lax.div(places, jnp.int32(lanes)), PLACE_BITS)
    first, *others = jnp.split(keys, fold)
    both = _heat(
        [(first, _bits(jnp.full_like(first, FAR, jnp.float32))), *((a, None) for a in others)]
    )
    if len(both) > lanes:
        both = _heat([(_bits(a.real), _bits(a.imag)) for a in jnp.split(both, len(both) // lanes)])
    winners, low = _bits(both.real), (1 << PLACE_BITS) - 1
    rest = reduced(jnp.min, _floats(_bits(both.imag) & ~low), 0)
    return Candidates((winners & low) * lanes + places[:lanes], _floats(winners & ~low), rest)


def joined(parts: Candidates, width: int) -> Candidates:
    """Candidates [parts, ...], each labelled within its own `width` centroids, as one set."""
    count, _, n = parts.labels.shape
    labels = parts.labels + width * jnp.arange(count, dtype=jnp.int32)[:, None, None]
    return Candidates(labels.reshape(-1, n), parts.squares.reshape(-1, n), parts.rest.min(axis=0))


def search(book: Codebook, rows: Quantized) -> Candidates:
    blocks, fold, _, lanes = _layout(len(book.codes), book.lanes)
    in_block = functools.partial(_in_block, rows=rows, fold=fold, lanes=lanes)
    if blocks == 1:
        return in_block(book)
    parts = lax.map(  # a slice that is fused into the fold would stop XLA vectorising it
        lambda block: in_block(lax.optimization_barrier(block)),
        jax.tree.map(lambda a: a.reshape(blocks, -1, *a.shape[1:]), book),
    )
    return joined(parts, len(book.codes) // blocks)


def _in_best_groups(found: Candidates, m: int) -> Candidates:
    """The `m` runs of `GROUP` candidates with the least minima, which hold the `m` nearest."""
    count, n = found.labels.shape
    squares = jnp.pad(found.squares, ((0, -count % GROUP), (0, 0)), constant_values=jnp.inf)
    least = squares.reshape(-1, GROUP, n).min(axis=1)
    groups = jnp.sort(lax.top_k(-least.T, m)[1], axis=1).T  # in order, so that ties stay in theirs
    at = (GROUP * groups[:, None] + jnp.arange(GROUP, dtype=jnp.int32)[None, :, None]).reshape(
        -1, n
    )
    labels, squares = (jnp.take_along_axis(a, at, 0, mode="clip") for a in (found.labels, squares))
    return Candidates(labels, squares, found.rest)


def nearest(found: Candidates, m: int, *, sort: bool = False) -> Candidates:
    """The `m` nearest candidates, about in order. The others go into `rest`.

    Among up to `FEW`, a minimum for each is quicker than a `sort`, but blind to the last bits.
    """
    count = len(found.labels)
    if count <= m:
        return found
    if count >= 4 * GROUP * (m + 1) and sort:
        found = _in_best_groups(found, m + 1)
    if sort or m > 2 * FOLD:
        negated, at = (a.T for a in lax.top_k(-found.squares.T, m + 1))
        following = -negated[m]
    else:
        bits = (count - 1).bit_length()
        places = lax.broadcasted_iota(jnp.int32, found.labels.shape, 0)
        keys = _floats(_packed(jnp.clip(found.squares, 1e-37, 2 * FAR), places, bits))

        def after(last: Array, _: None) -> tuple[Array, Array]:
            least = reduced(jnp.min, jnp.where(keys > last[None], keys, 4 * FAR), 0)
            return least, least

        order = _bits(lax.scan(after, jnp.zeros_like(keys[0]), length=m + 1)[1])
        at, following = order & (1 << bits) - 1, _floats(order[m] & -(1 << bits))
    at = at[:m] * at.shape[1] + lax.broadcasted_iota(jnp.int32, at[:m].shape, 1)
    labels, squares = (take(a.ravel(), at) for a in found[:2])
    return Candidates(labels, squares, jnp.minimum(found.rest, following))


def best(scores: Array) -> tuple[Array, Array]:
    """The first place [n] of each column's maximum, and that maximum, for scores [k, n].

    `GROUP` must divide k. Only the group that holds the maximum is looked through.
    """

    def first_maximum(scores: Array) -> tuple[Array, Array]:
        top, places = scores.max(axis=0), lax.broadcasted_iota(jnp.int32, scores.shape, 0)
        return jnp.where(scores == top[None], places, len(scores) - 1).min(axis=0), top

    start = GROUP * first_maximum(scores.reshape(-1, GROUP, scores.shape[1]).max(axis=1))[0]
    members = start[None] + jnp.arange(GROUP, dtype=jnp.int32)[:, None]
    place, top = first_maximum(jnp.take_along_axis(scores, members, axis=0, mode="clip"))
    return start + place, top
