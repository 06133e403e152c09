"""Deciding among a few candidates for each row."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jfeat.arrays import map_tiles, round_up
from jfeat.kernels.portable import leaders
from jfeat.kmeans import matching
from jfeat.kmeans.matching import Objective


class Ranking(NamedTuple):
    """Canonical centroids, ordered for a row by `x . point + bias`."""

    points: Array  # [k, d]
    bias: Array | None = None  # [k]
    origin: Array | None = None  # [d], amid the data
    radius: Array | None = None  # []: a typical point's squared length


def ranking(centroids: Array, objective: Objective, centre: bool, dtype: Any) -> Ranking:
    """For canonical centroids. Reading them takes most of the time, so bfloat16 halves it."""
    points, origin, _ = matching.frame(centroids, objective, centre)
    points = points.astype(dtype)
    if origin is None or objective != "euclidean":  # x . origin is the same for all candidates
        return Ranking(points)
    rounded = lax.optimization_barrier(points).astype(jnp.float32)
    bias = -jnp.sum(rounded * (origin[None] + 0.5 * rounded), axis=1)
    return Ranking(points, bias, origin, jnp.sum(jnp.square(rounded), axis=1).mean())


def settle(
    ranking: Ranking, x: Array, candidates: Array, old: Array, objective: Objective
) -> tuple[Array, Array]:
    """The `candidates` [n, count] with the best first, and each row's margin.

    The first of a row's `old` candidates takes the last place unless it has one already. A
    margin is about how far the best two must move before they change places.
    """
    points, bias, origin, radius = ranking
    missing = jnp.all(candidates != old[:, :1], axis=1)
    candidates = candidates.at[:, -1].set(jnp.where(missing, old[:, 0], candidates[:, -1]))

    def in_tile(tile: tuple[Array, Array]) -> Array:
        x, labels = tile
        chosen = points.at[labels].get(mode="promise_in_bounds").astype(jnp.float32)
        return jnp.einsum(
            "nd,nmd->nm", x.astype(jnp.float32), chosen, precision=lax.Precision.DEFAULT
        )

    in_cache = round_up(2**12 // x.shape[1] + 1, 16)
    dots = map_tiles(in_tile, (x, candidates), in_cache)
    scores = jnp.abs(dots) if objective == "gain-shape" else dots
    scores = scores if bias is None else scores + bias[candidates]
    best, at = leaders(scores.T, candidates.shape[1])
    ordered = jnp.take_along_axis(candidates, at.T, axis=1, mode="promise_in_bounds")
    # A score changes by at most a centroid's step times the row's distance from it.
    x = x.astype(jnp.float32) if origin is None else x.astype(jnp.float32) - origin[None]
    reach = jnp.sum(jnp.square(x), axis=1) + (1e-37 if radius is None else radius + 1e-37)
    return ordered, (best[0] - best[1]) * lax.rsqrt(reach)
