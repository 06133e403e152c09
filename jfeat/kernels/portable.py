"""The search in plain XLA, for any device.

On a CPU, `argmin` over a tile of distances is ten times slower than the product that made them.
So a distance carries its centroid's place in its lowest bits, and lanes are reduced by elementwise
minima alone. Distances are laid out [centroids, rows], so that every step vectorises over rows.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jfeat.arrays import ceil_div, power_of_two, reduced, take, varying_like
from jfeat.devices import on_cpu
from jfeat.kernels.types import FAR, Candidates, Codebook, Quantized

BLOCK = 8192  # centroids that share lanes
STEP = 1024  # of those, how many a CPU scores at once, so that the scores stay in its cache
PLACE_BITS = 7  # so a lane holds at most 128 centroids of a block
TRUNCATION = 2.0 ** (PLACE_BITS - 23)  # the share of a squared distance that those bits may take
WIDE = 256  # rows whose product costs so much more than its scores that steps only slow it
FOLD = 8  # slices of a tile that are read side by side
FEW = 512  # candidates
GROUP = 32  # scores that `best` takes the maximum of before it looks for a place
NARROW = 4  # rows this narrow are multiplied value by value, within the fold


def _layout(k: int, d: int, lanes: int) -> tuple[int, int, int, int, int]:
    """`k` centroids as [blocks, steps, fold, heats, lanes]. Padding to that leaves it the same."""
    if lanes >= k:
        return 1, 1, 1, 1, k
    blocks = ceil_div(k, BLOCK)
    width = ceil_div(k, blocks)
    lanes = min(power_of_two(2 * max(lanes, ceil_div(width, 1 << PLACE_BITS)) - 1), width)
    steps = ceil_div(width, max(STEP, lanes * FOLD)) if on_cpu() and d < WIDE else 1
    width = ceil_div(width, steps)
    heats = ceil_div(width, lanes * FOLD)
    return blocks, steps, ceil_div(width, lanes * heats), heats, lanes


def padded_shape(codes: Array, lanes: int) -> tuple[int, int]:
    return math.prod(_layout(len(codes), codes.shape[1], lanes)), codes.shape[1]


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


def _heat(entries: list[Array], keys: list[Array]) -> Array:
    """The least and the second least key, of earlier heats' results and of further keys.

    They are the two parts of one complex array, since a CPU would read the tile once for each.
    """
    best, second = _bits(entries[0].real), _bits(entries[0].imag)
    for entry in entries[1:]:
        second = lax.min(second, _bits(entry.imag))
    for key in [_bits(entry.real) for entry in entries[1:]] + keys:
        best, second = lax.min(best, key), lax.min(second, lax.max(best, key))
    both = lax.complex(_floats(best), _floats(second))
    return lax.optimization_barrier(both) if on_cpu() else both


def _split(book: Codebook, parts: int) -> Codebook:
    return jax.tree.map(lambda a: a.reshape(parts, -1, *a.shape[1:]), book)


def _in_block(book: Codebook, rows: Quantized, steps: int, fold: int, lanes: int) -> Candidates:
    scale, lengths = _columns(rows.sizes[:, :2])

    def squares_to(part: Codebook) -> Array:
        dots = _dots(part.codes, rows.codes)
        dots = jnp.abs(dots) if part.either_sign else dots
        if part.codes.dtype == jnp.int8:
            dots = dots * (2 * part.scale)[:, None] * scale[None]
        else:
            dots = 2 * dots
        return part.squares[:, None] + lengths[None] - dots

    n, heats = len(scale), len(book.codes) // (steps * fold * lanes)
    lane = lax.broadcasted_iota(jnp.int32, (lanes, n), 0)
    if len(book.codes) == lanes:
        return Candidates(lane, squares_to(book), jnp.full_like(rows.squares, jnp.inf))

    def step(both: Array | None, first: Array | int, part: Codebook) -> Array:
        heat = first + lax.div(jnp.arange(heats * lanes, dtype=jnp.int32), jnp.int32(lanes))
        slices = [
            _packed(squares, (heat + i * heats)[:, None], PLACE_BITS)
            for i, squares in enumerate(jnp.split(squares_to(part), fold))
        ]
        if both is None:
            both = lax.complex(_floats(slices[0]), jnp.full_like(slices.pop(0), FAR, jnp.float32))
        return _heat([both], slices)

    if steps == 1:
        both = step(None, 0, book)
    else:  # a slice that is fused into the fold would stop XLA vectorising it
        both = lax.scan(
            lambda both, part: (step(both, *lax.optimization_barrier(part)), None),
            varying_like(
                jnp.full((heats * lanes, n), 3 * FAR * (1 + 1j), jnp.complex64), book, rows
            ),
            (fold * heats * jnp.arange(steps, dtype=jnp.int32), _split(book, steps)),
        )[0]
    if len(both) > lanes:
        both = _heat(jnp.split(both, len(both) // lanes), [])
    winners, low = _bits(both.real), (1 << PLACE_BITS) - 1
    rest = reduced(jnp.min, _floats(_bits(both.imag) & ~low), 0)
    return Candidates((winners & low) * lanes + lane, _floats(winners & ~low), rest)


def joined(parts: Candidates, width: int) -> Candidates:
    """Candidates [parts, ...], each labelled within its own `width` centroids, as one set."""
    count, _, n = parts.labels.shape
    labels = parts.labels + width * jnp.arange(count, dtype=jnp.int32)[:, None, None]
    return Candidates(labels.reshape(-1, n), parts.squares.reshape(-1, n), parts.rest.min(axis=0))


def search(book: Codebook, rows: Quantized) -> Candidates:
    blocks, steps, fold, _, lanes = _layout(len(book.codes), book.codes.shape[1], book.lanes)
    in_block = functools.partial(_in_block, rows=rows, steps=steps, fold=fold, lanes=lanes)
    if blocks == 1:
        return in_block(book)
    parts = lax.map(lambda block: in_block(lax.optimization_barrier(block)), _split(book, blocks))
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
