"""Finding a few candidates for each row with a coarse search, and deciding among them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jfeat import kernels
from jfeat.arrays import map_tiles, power_of_two
from jfeat.kmeans import matching
from jfeat.kmeans.matching import Dictionary, Objective

LENGTH = 4  # of a shortlist; among separate clusters, 2 already leads to other minima
SURE = 4.0  # a lead of this many standard deviations of the rounding error leaves no doubt


class Labelled(NamedTuple):
    """What is known of some rows.

    A margin is about how far a row's best two centroids must move before they change places.
    """

    candidates: Any  # [n, 1] or [n, LENGTH], best first
    margins: Any = None  # [n]; 0 if the order is in doubt, and -1 if the best may be missing too


class Coded(NamedTuple):
    """All that `draw_up` reads of rows."""

    codes: Any  # [n, m]
    sizes: Any  # [n, 2]: the codes' scale, and the squared length of what they stand for


def code(dictionary: Dictionary, x: Array) -> Coded:
    """Round rows [n, d] for any dictionary with this precision, origin and basis."""

    def in_tile(x: Array) -> Coded:
        points = matching.view(dictionary, x)
        codes, scale = kernels.round_rows(points, dictionary.book.codes.dtype)
        return Coded(codes, jnp.stack([scale, jnp.sum(jnp.square(points), axis=1)], axis=1))

    return map_tiles(in_tile, x, power_of_two(max(2**16 // x.shape[1], 128)))


def draw_up(dictionary: Dictionary, rows: Coded, old: Array) -> Labelled:
    """Each row's shortlist.

    Only an int8 search of whole rows can be sure of the order. In any other, the head of an `old`
    shortlist, unless it is negative, keeps at least the last place.
    """
    book, (scale, squares) = dictionary.book, rows.sizes.T
    labels, scores = kernels.search(book, kernels.Rounded(rows.codes, scale), count=LENGTH)
    if book.codes.dtype != jnp.int8 or dictionary.basis is not None or dictionary.columns:
        missing = jnp.all(labels != old[:, :1], axis=1, keepdims=True) & (old[:, :1] >= 0)
        last = jnp.arange(LENGTH)[None] == LENGTH - 1
        return Labelled(jnp.where(missing & last, old[:, :1], labels), jnp.zeros_like(scale))
    leads, spherical = scores[:, :1] - scores, dictionary.objective == "spherical"
    if book.bias is None:  # scores are whole numbers, and centroids have length 1
        leads, radius, reach = leads * (scale * book.scale)[:, None], jnp.ones(()), squares
    else:
        radius = -2 * book.bias.mean()
        reach = squares + radius
    # Rounding adds a variance of 1/12 of a step's square to each value of a row and two centroids.
    doubt = SURE * jnp.hypot(scale * jnp.sqrt(radius), book.scale * jnp.sqrt(reach)) / 6**0.5
    lead, crowded = leads[:, 1], leads[:, -1] <= doubt
    margins = lead if spherical and book.bias is not None else lead * lax.rsqrt(reach)
    sure = (lead > doubt) & (reach > 0)
    return Labelled(labels, jnp.where(sure, margins, -crowded.astype(jnp.float32)))


class Ranking(NamedTuple):
    """Canonical centroids, ordered for a row by `x . point`, or `(x - origin) . point + bias`."""

    points: kernels.Rounded  # [k, d]
    bias: Array | None = None  # [k]
    origin: Array | None = None  # [d], amid the data
    radius: Array | None = None  # []: a typical point's squared length


def ranking(
    centroids: Array, objective: Objective, centre: bool, origin: Array, dtype: Any
) -> Ranking:
    """For canonical centroids. Reading them takes most of the time, so a small `dtype` is quick."""
    points = kernels.round_rows(matching.frame(centroids, objective, centre, origin).points, dtype)
    if objective != "euclidean":  # x . origin is the same for all candidates
        return Ranking(points)
    rounded = lax.optimization_barrier(points.codes).astype(jnp.float32) * points.scale[:, None]
    squares = jnp.sum(jnp.square(rounded), axis=1)
    return Ranking(points, -0.5 * squares, origin, squares.mean())


def _sorted(entries: list[tuple[Array, Array]]) -> list[tuple[Array, Array]]:
    """A few pairs of scores and labels [n], best first in each row. Quicker than `lax.sort`."""
    for last in range(1, len(entries)):
        for i in range(last, 0, -1):
            (a, p), (b, q) = entries[i - 1], entries[i]
            swap = b > a
            entries[i - 1] = jnp.where(swap, b, a), jnp.where(swap, q, p)
            entries[i] = jnp.where(swap, a, b), jnp.where(swap, p, q)
    return entries


def settle(ranking: Ranking, x: Array, candidates: Array, objective: Objective) -> Labelled:
    """Put `candidates` [n, LENGTH] in order."""
    (points, scale), bias, origin, radius = ranking

    def view(x: Array) -> Array:
        return x.astype(jnp.float32) if origin is None else x.astype(jnp.float32) - origin[None]

    def in_tile(tile: tuple[Array, Array]) -> Array:
        chosen = points.at[tile[1]].get(mode="promise_in_bounds").astype(jnp.float32)
        return jnp.einsum("nd,nmd->nm", view(tile[0]), chosen, precision=lax.Precision.DEFAULT)

    dots = map_tiles(in_tile, (x, candidates), power_of_two(max(2**13 // x.shape[1], 4)))
    dots = dots * scale[candidates] if points.dtype == jnp.int8 else dots
    scores = jnp.abs(dots) if objective == "gain-shape" else dots
    scores = scores if bias is None else scores + bias[candidates]
    best, ordered = zip(*_sorted(list(zip(scores.T, candidates.T, strict=True))), strict=True)
    # A score changes by at most a centroid's step times the row's distance from it.
    reach = jnp.sum(jnp.square(view(x)), axis=1) + (1e-37 if radius is None else radius + 1e-37)
    return Labelled(jnp.stack(ordered, axis=1), (best[0] - best[1]) * lax.rsqrt(reach))
