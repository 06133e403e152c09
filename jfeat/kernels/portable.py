"""The best-match search in plain XLA, for any device.

`argmax` over a tile of scores is ten times slower than the product that made them on a CPU.
Instead the scores play a tournament: each round takes the elementwise maximum of up to `FOLD`
slices, and the winners are then traced back through as many entries a round. Scores are laid out
[centroids, rows], so that every step vectorises over rows and no product repacks the centroids.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jfeat.arrays import ceil_div, even_tile, map_tiles, pad_rows, power_of_two, round_up
from jfeat.devices import on_cpu, tile_values
from jfeat.kernels.types import Codebook, Match, Rounded

FOLD = 8
FINALISTS = 32  # at most
BLOCK = 8192  # centroids scored at once
NARROW = 4  # rows this narrow are multiplied value by value, within the first round

Seats = slice | Array  # the same centroids for every row, or [m, n] of them
Scorer = Callable[[Seats], Array]


def _folds(k: int) -> list[int]:
    """How many entries meet in each round."""
    if k <= FINALISTS:
        return []
    fold = min(FOLD, 1 << (ceil_div(k, FINALISTS) - 1).bit_length())
    return [fold, *_folds(ceil_div(k, fold))]


def padded_width(k: int) -> int:
    """The next width that a tournament can be played on."""
    return round_up(k, math.prod(_folds(k)))


def seat(entries: Array) -> Array:
    """Order a padded first axis so that neighbours meet first: ties then go to the lowest index."""
    folds = _folds(len(entries))
    digits = entries.reshape(-1, *folds[::-1], *entries.shape[1:])
    order = (*range(len(folds), -1, -1), *range(len(folds) + 1, digits.ndim))
    return digits.transpose(order).reshape(entries.shape)


def leaders(scores: Array, count: int) -> tuple[Array, Array]:
    """The `count` best [count, n] of each column of `scores`, and their places, lowest first."""
    places, scores = lax.broadcasted_iota(jnp.int32, scores.shape, 0), scores.astype(jnp.float32)

    def remove_best(scores: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        best = scores.max(axis=0)
        at = jnp.where(scores == best[None], places, len(scores) - 1).min(axis=0)
        return jnp.where(places == at[None], -jnp.inf, scores), (best, at)

    return lax.scan(remove_best, scores, length=count)[1]


def _pick(entries: Array, at: Array) -> Array:
    return jnp.take_along_axis(entries, at, axis=0, mode="promise_in_bounds")


def best_few(scores: Array, count: int, group: int = 64) -> Array:
    """The places [count, n] of `leaders`, looked for only in the groups with the best maxima."""
    k, n = scores.shape
    if k < 16 * count * group:
        return leaders(scores, count)[1]
    whole = k // group * group
    groups = leaders(scores[:whole].reshape(-1, group, n).max(axis=1), count)[1].sort(axis=0)
    members = groups[:, None] * group + jnp.arange(group, dtype=jnp.int32)[None, :, None]
    rest = whole + lax.broadcasted_iota(jnp.int32, (k - whole, n), 0)
    met = jnp.concatenate([members.reshape(-1, n), rest])
    return _pick(met, leaders(_pick(scores, met), count)[1])


def _seated(entries: Array, seats: Seats) -> Array:
    return entries[seats] if isinstance(seats, slice) else _pick(entries, seats)


def _play(score: Scorer, k: int, count: int) -> Match:
    """Each row's `count` best of `k` seats."""
    rounds = []
    for fold in _folds(k):
        k //= fold
        rounds.append((score, fold, k))
        winners = functools.reduce(
            jnp.maximum, [score(slice(j * k, j * k + k)) for j in range(fold)]
        )
        score = functools.partial(_seated, winners)
    scores, seats = leaders(score(slice(None)), count)
    for score, fold, width in reversed(rounds):
        digits = jnp.arange(fold, dtype=jnp.int32)[None, :, None]
        met = (seats[:, None] + width * digits).reshape(count * fold, -1)
        scores, at = leaders(score(met), count)
        heats = lax.div(at, jnp.int32(fold))
        winner = seats[:1]
        for heat in range(1, count):  # quicker than a gather
            winner = jnp.where(heats == heat, seats[heat][None], winner)
        seats = winner + width * (at - heats * fold)
    labels, place = jnp.zeros_like(seats), 1
    for _, fold, width in rounds:  # undo `seat`
        digit = lax.div(seats, jnp.int32(width))
        labels, seats, place = labels + place * digit, seats - width * digit, place * fold
    return Match((labels + place * seats).T, scores.T)


def tournament(scores: Array) -> Match:
    """The best of each column of seated scores [k, n]. Labels count in the order before seating."""
    return _play(functools.partial(_seated, scores), len(scores), 1)


def best_of_blocks(matches: Match, width: int) -> Match:
    """Reduce matches [blocks, n, count], each labelled within its `width` centroids."""
    blocks, n, count = matches.labels.shape
    if blocks == 1:
        return Match(matches.labels[0], matches.scores[0])
    labels = matches.labels + width * jnp.arange(blocks, dtype=jnp.int32)[:, None, None]
    labels, scores = (a.swapaxes(1, 2).reshape(-1, n) for a in (labels, matches.scores))
    scores, at = leaders(scores, count)
    return Match(_pick(labels, at).T, scores.T)


def arrange(book: Codebook) -> Codebook:
    """Lay codes out as [blocks, width, d] and the bias as [blocks, width]."""
    width = padded_width(even_tile(book.k, BLOCK))

    def blocks(a: Array) -> Array:
        a = pad_rows(a, round_up(book.k, width), repeat_first=True)
        return jax.vmap(seat)(a.reshape(-1, width, *a.shape[1:]))

    bias = None if book.bias is None else blocks(book.bias)
    return dataclasses.replace(book, codes=blocks(book.codes), bias=bias)


def product(a: Array, b: Array) -> Array:
    """`a @ b.T`, summed in int32 or float32."""
    return lax.dot_general(
        a,
        b,
        (((1,), (1,)), ((), ())),
        precision=lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT,
        preferred_element_type=jnp.int32 if a.dtype == jnp.int8 else jnp.float32,
    )


def tile_rows(k: int, d: int) -> int:
    """Rows to score at once against a block of `k` centroids."""
    if not on_cpu():
        return max(tile_values() // 4 // k, 16)
    # Scores should stay in cache, but every product reads all the centroids.
    return power_of_two(max(min(2**16 // max(k, d), 1024), min(4 * d, 256), 128))


def _of_centroids(values: Array, seats: Seats) -> Array:
    if isinstance(seats, slice):
        return values[seats, None]
    return values.at[seats].get(mode="promise_in_bounds")


def _dots(codes: Array, rows: Array) -> Scorer:
    if codes.shape[1] > NARROW or not on_cpu():
        return functools.partial(_seated, product(codes, rows))
    columns = lax.optimization_barrier(rows.T.astype(jnp.float32))
    pairs = list(zip(codes.T.astype(jnp.float32), columns, strict=True))
    return lambda seats: functools.reduce(
        jnp.add, [_of_centroids(c, seats) * x[None] for c, x in pairs]
    )


def _scores(codes: Array, bias: Array | None, rows: Rounded, absolute: bool) -> Scorer:
    dots = _dots(codes, rows.codes)

    def score(seats: Seats) -> Array:
        found = dots(seats)
        if bias is None:  # an integer |dot| here disagreed with the Hopper kernel on a GPU
            return jnp.abs(found.astype(jnp.float32)) if absolute else found
        return found.astype(jnp.float32) * rows.scale[None] + _of_centroids(bias, seats)

    return score


def search(book: Codebook, rows: Array, row_scale: Array, count: int = 1) -> Match:
    """Each row's `count` best centroids. Padding may put centroid 0 among them more than once."""
    blocks, width, d = book.codes.shape

    def in_block(block: tuple[Array, Array | None]) -> Match:
        def in_tile(rows: Rounded) -> Match:
            return _play(_scores(*block, rows, book.absolute), width, count)

        return map_tiles(in_tile, Rounded(rows, row_scale), tile_rows(width, d))

    if blocks == 1:
        return in_block((book.codes[0], None if book.bias is None else book.bias[0]))
    return best_of_blocks(lax.map(in_block, (book.codes, book.bias)), width)
