"""The best-match search in plain XLA, for any device.

`argmax` over a tile of scores is ten times slower than the product that made them on a CPU.
Instead the scores play a tournament: each round takes the elementwise maximum of up to `FOLD`
slices, which vectorises, and the winner is then traced back through as many entries a round.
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
FINALISTS = 32  # at most; a power of two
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


def _first_best(entries: list[Array]) -> tuple[Array, Array]:
    """The elementwise maximum of some arrays, and the first that has it, without a branch."""
    best, at = entries[0], jnp.zeros_like(entries[0], jnp.int32)
    for index, entry in enumerate(entries[1:], 1):
        best, at = jnp.maximum(entry, best), jnp.where(entry > best, index, at)
    return best, at


def _leaders(scores: Array, count: int) -> tuple[Array, Array]:
    """The `count` best of each row, and where they are. Several are ranked only to 18 bits."""
    width = scores.shape[1]
    if width > FINALISTS and count > 1:
        best, at = lax.top_k(scores.astype(jnp.float32), count)
    elif width > FINALISTS:
        best, at = scores.max(axis=1, keepdims=True), scores.argmax(axis=1, keepdims=True)
    elif count == 1:
        best, at = _first_best([scores[:, j : j + 1] for j in range(width)])
    else:  # a score's low bits carry its place, so that each leader costs one plain maximum
        low, places = FINALISTS - 1, lax.broadcasted_iota(jnp.int32, scores.shape, 1)
        bits = lax.bitcast_convert_type(scores.astype(jnp.float32) + 1e-30, jnp.int32)
        packed = lax.bitcast_convert_type((bits | low) - places, jnp.float32)
        leaders = [packed.max(axis=1, keepdims=True)]
        for _ in range(count - 1):
            leaders.append(jnp.where(packed < leaders[-1], packed, -jnp.inf).max(1, keepdims=True))
        best = jnp.concatenate(leaders, axis=1)
        at = jnp.minimum(low - (lax.bitcast_convert_type(best, jnp.int32) & low), width - 1)
    return best.astype(jnp.float32), at.astype(jnp.int32)


def tournament(
    raw: Array, score: Callable[[Array, slice | Array], Array] = lambda raw, _: raw, count: int = 1
) -> Match:
    """The `count` best finalists [n, count] of `score(raw[:, columns], columns)`.

    The columns are seated, and labels count in the order before that.
    """
    values, read, rounds = raw, score, []
    for fold in _folds(raw.shape[1]):
        width = values.shape[1] // fold
        rounds.append((values, read, fold, width))
        cuts = [slice(j * width, (j + 1) * width) for j in range(fold)]
        values = functools.reduce(jnp.maximum, [read(values[:, cut], cut) for cut in cuts])
        read = lambda values, _: values  # noqa: E731
    scores, labels = _leaders(read(values, slice(None)), count)
    column = labels
    for values, read, fold, width in reversed(rounds):
        columns = column[..., None] + width * jnp.arange(fold, dtype=jnp.int32)[None, None]
        columns = columns.reshape(len(raw), -1)
        entries = jnp.take_along_axis(values, columns, axis=1, mode="promise_in_bounds")
        digit = read(entries, columns).reshape(-1, count, fold).argmax(axis=2).astype(jnp.int32)
        labels, column = labels * fold + digit, column + width * digit
    return Match(labels, scores)


def best_of_blocks(matches: Match, width: int) -> Match:
    """Reduce matches [blocks, n, count], each labelled within its `width` centroids."""
    blocks, n, count = matches.labels.shape
    if blocks == 1:
        return Match(matches.labels[0], matches.scores[0])
    labels = matches.labels + width * jnp.arange(blocks, dtype=jnp.int32)[:, None, None]
    labels, scores = (a.swapaxes(0, 1).reshape(n, -1) for a in (labels, matches.scores))
    scores, at = _leaders(scores, count)
    return Match(jnp.take_along_axis(labels, at, axis=1), scores)


def arrange(book: Codebook) -> Codebook:
    """Lay codes out as [blocks, d, width] and the bias as [blocks, width]."""
    width = padded_width(even_tile(book.k, BLOCK))

    def blocks(a: Array) -> Array:
        a = pad_rows(a, round_up(book.k, width), repeat_first=True)
        return jax.vmap(seat)(a.reshape(-1, width, *a.shape[1:]))

    bias = None if book.bias is None else blocks(book.bias)
    return dataclasses.replace(book, codes=blocks(book.codes).swapaxes(1, 2), bias=bias)


def product(rows: Array, columns: Array) -> Array:
    """`rows @ columns`, summed in int32 or float32."""
    return jnp.matmul(
        rows,
        columns,
        precision=lax.Precision.HIGHEST if rows.dtype == jnp.float32 else lax.Precision.DEFAULT,
        preferred_element_type=jnp.int32 if rows.dtype == jnp.int8 else jnp.float32,
    )


def _tile_rows(d: int, width: int) -> int:
    if not on_cpu():
        return max(tile_values() // 4 // width, 16)
    # Scores should stay in cache, but every product repacks the centroids, which costs
    # more than a cache miss once rows are wide.
    return 1 << (max(1_700_000 // width, min(d, 512)).bit_length() - 1)


def search(book: Codebook, rows: Array, row_scale: Array, count: int = 1) -> Match:
    """Matches [n, count]: the best centroid, then the winners of other parts of the codebook."""
    blocks, d, width = book.codes.shape

    def in_block(block: tuple[Array, Array | None]) -> Match:
        codes, bias = block

        def in_tile(tile: tuple[Array, Array]) -> Match:
            rows, row_scale = tile

            def score(dots: Array, columns: slice | Array) -> Array:
                if bias is None:
                    return jnp.abs(dots) if book.absolute else dots
                shift = bias[None, columns] if isinstance(columns, slice) else bias[columns]
                return dots.astype(jnp.float32) * row_scale[:, None] + shift

            return tournament(product(rows, codes), score, count)

        return map_tiles(in_tile, (rows, row_scale), _tile_rows(d, width))

    if blocks == 1:
        return in_block((book.codes[0], None if book.bias is None else book.bias[0]))
    return best_of_blocks(lax.map(in_block, (book.codes, book.bias)), width)
