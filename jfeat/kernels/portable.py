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

from jfeat.arrays import ceil_div, even_tile, map_tiles, pad_rows, round_up
from jfeat.devices import on_cpu, tile_values
from jfeat.kernels.types import Codebook, Match

FOLD = 8
FINALISTS = 32  # at most
BLOCK = 8192  # centroids scored at once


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


def tournament(
    raw: Array, score: Callable[[Array, slice | Array], Array] = lambda raw, _: raw, count: int = 1
) -> Match:
    """The `count` best [n, count] in each column of `score(raw[seats], seats)`, for raw [k, n].

    The first axis is seated, and labels count in the order before that.
    """
    values, read, rounds = raw, score, []
    for fold in _folds(len(raw)):
        width = len(values) // fold
        rounds.append((values, read, fold, width))
        cuts = [slice(j * width, (j + 1) * width) for j in range(fold)]
        values = functools.reduce(jnp.maximum, [read(values[cut], cut) for cut in cuts])
        read = lambda values, _: values  # noqa: E731
    scores, labels = leaders(read(values, slice(None)), count)
    seats = labels
    for values, read, fold, width in reversed(rounds):
        digits = jnp.arange(fold, dtype=jnp.int32)[None, :, None]
        met = (seats[:, None] + width * digits).reshape(count * fold, -1)
        scores, at = leaders(read(_pick(values, met), met), count)
        if count > 1:
            labels, seats = _pick(labels, at // fold), _pick(seats, at // fold)
        labels, seats = labels * fold + at % fold, seats + width * (at % fold)
    return Match(labels.T, scores.T)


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


def _tile_rows(d: int, width: int) -> int:
    if not on_cpu():
        return max(tile_values() // 4 // width, 16)
    # Scores should stay in cache, but every product reads all the centroids.
    return 1 << (max(2**17 // width, min(4 * d, 256), 128).bit_length() - 1)


def search(book: Codebook, rows: Array, row_scale: Array, count: int = 1) -> Match:
    """Each row's `count` best centroids. Padding may put centroid 0 among them more than once."""
    blocks, width, d = book.codes.shape

    def in_block(block: tuple[Array, Array | None]) -> Match:
        codes, bias = block

        def in_tile(tile: tuple[Array, Array]) -> Match:
            rows, row_scale = tile

            def score(dots: Array, seats: slice | Array) -> Array:
                if bias is None:  # an integer |dot| here disagreed with the Hopper kernel on a GPU
                    return jnp.abs(dots.astype(jnp.float32)) if book.absolute else dots
                dots = dots.astype(jnp.float32) * row_scale[None]
                return dots + (bias[seats, None] if isinstance(seats, slice) else bias[seats])

            return tournament(product(codes, rows), score, count)

        return map_tiles(in_tile, (rows, row_scale), _tile_rows(d, width))

    if blocks == 1:
        return in_block((book.codes[0], None if book.bias is None else book.bias[0]))
    return best_of_blocks(lax.map(in_block, (book.codes, book.bias)), width)
