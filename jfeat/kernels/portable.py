"""The best-match search in plain XLA, for any device.

`argmax` over a tile of scores is ten times slower than the product that made them on a CPU.
Instead the scores play a tournament: each round takes the elementwise maximum of `FOLD` slices,
which vectorises, and the winner is then traced back through `FOLD` entries a round.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jfeat.arrays import even_tile, map_tiles, pad_rows, round_up
from jfeat.devices import on_cpu, tile_values
from jfeat.kernels.types import Codebook, Match

FOLD = 8
BLOCK = 8192  # centroids scored at once


def _rounds(width: int) -> int:
    """Rounds that leave a final of 2 to 16 entries."""
    return 0 if width <= 2 * FOLD else 1 + _rounds(-(-width // FOLD))


def padded_width(k: int) -> int:
    """The next width that a tournament can be played on, with little padding."""
    return round_up(k, FOLD ** min(_rounds(k), 2))


def _played(width: int) -> int:
    """The rounds played on a padded width."""
    return 1 + _played(width // FOLD) if width > 2 * FOLD and width % FOLD == 0 else 0


def seat(entries: Array) -> Array:
    """Order a padded first axis so that neighbours meet first: ties then go to the lowest index."""
    rounds = _played(len(entries))
    digits = entries.reshape(-1, *[FOLD] * rounds, *entries.shape[1:])
    order = (*range(rounds, -1, -1), *range(rounds + 1, digits.ndim))
    return digits.transpose(order).reshape(entries.shape)


def tournament(raw: Array, score: Callable[[Array, slice | Array], Array]) -> Match:
    """The best of each row of `score(raw[:, columns], columns)`, whose columns are seated.

    Labels count in the order before seating.
    """
    rounds = _played(raw.shape[1])
    levels = [(raw, score)]
    for _ in range(rounds):
        values, read = levels[-1]
        width = values.shape[1] // FOLD
        cuts = [slice(j * width, (j + 1) * width) for j in range(FOLD)]
        winners = functools.reduce(jnp.maximum, [read(values[:, cut], cut) for cut in cuts])
        levels.append((winners, lambda values, _: values))
    values, read = levels.pop()
    final = read(values, slice(None))
    labels = column = jnp.argmax(final, axis=1).astype(jnp.int32)
    for values, read in reversed(levels):
        width = values.shape[1] // FOLD
        columns = column[:, None] + width * jnp.arange(FOLD, dtype=jnp.int32)[None]
        entries = jnp.take_along_axis(values, columns, axis=1, mode="promise_in_bounds")
        digit = jnp.argmax(read(entries, columns), axis=1).astype(jnp.int32)
        labels, column = labels * FOLD + digit, column + width * digit
    return Match(labels, final.max(axis=1).astype(jnp.float32))


def best_of_blocks(matches: Match, width: int) -> Match:
    """Reduce [blocks, n] matches, each labelled within its `width` centroids, to [n]."""
    if len(matches.labels) == 1:
        return Match(matches.labels[0], matches.scores[0])
    block = jnp.argmax(matches.scores, axis=0).astype(jnp.int32)
    labels = jnp.take_along_axis(matches.labels, block[None], axis=0)[0]
    return Match(block * width + labels, matches.scores.max(axis=0))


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
    return round_up(max(2**20 // width, min(d, 512)), 16)


def search(book: Codebook, rows: Array, row_scale: Array) -> Match:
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

            return tournament(product(rows, codes), score)

        return map_tiles(in_tile, (rows, row_scale), _tile_rows(d, width))

    if blocks == 1:
        return in_block((book.codes[0], None if book.bias is None else book.bias[0]))
    return best_of_blocks(lax.map(in_block, (book.codes, book.bias)), width)
