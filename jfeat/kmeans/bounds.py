"""What a row knows of its distances to the centroids, and how moving either loosens that.

Rounding a point moves it, and so does an update. One rule, `change`, covers both.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jfeat.arrays import gather, pmax, psum, take
from jfeat.kernels import FAR, Quantized
from jfeat.kernels.portable import TRUNCATION
from jfeat.kmeans.objectives import loss_at, squared_distances
from jfeat.kmeans.plan import Plan

# Standard deviations that a statistical bound allows on each side of a comparison.
ROUNDING = 2.5
LISTED = 4  # for a move, which a centroid's own rows and those of its neighbours have pulled
UNLISTED = 5  # shared out over the shortlist, all of which an unlisted centroid must overtake
PAIRS = 1024  # of moves, whose angles tell how many directions centroids move in


class Bounds(NamedTuple):
    """Each row's shortlist. Distances are between canonical points."""

    labels: Array  # [m, n] int32; the first is the row's label
    lower: Array  # [m, n]: at most the distances to those
    upper: Array  # [n]: at least the distance to the first
    floor: Array  # [n]: at most the distance to any centroid that is not listed


def unknown(plan: Plan, like: Array) -> Bounds:
    """The bounds of rows that have not been searched, one for each value of `like` [n]."""
    zeros = jnp.zeros_like(like, jnp.float32, shape=(plan.shortlist, len(like)))
    labels = zeros.astype(jnp.int32) + jnp.arange(plan.shortlist, dtype=jnp.int32)[:, None]
    return Bounds(labels, zeros, zeros[0] + FAR**0.5, zeros[0])


def change(plan: Plan, length: Array, along: Array, distance: Array) -> Array:
    """How much a move of this `length` can change a `distance`.

    For certain, by its length. But a move seldom points along the distance. Its part in that
    direction is taken to be within `along`, and a long move also changes the direction.
    """
    if plan.certain:
        return length + jnp.zeros_like(distance)
    return jnp.minimum(length, along + length * length / jnp.maximum(2 * distance, 1e-18))


def rounding_of(centroids: Quantized, model_axis: str | None) -> Array:
    """[2, 2]: any centroid's largest residual and noise, outright and for each unit of length."""
    errors, per_length = centroids.sizes.T[2:], lax.rsqrt(jnp.maximum(centroids.squares, 1e-37))
    return pmax(jnp.stack([errors, errors * per_length[None]], axis=1).max(axis=2), model_axis)


def interval(
    plan: Plan, squares: Array, sizes: Array, rounding: Array, d: int
) -> tuple[Array, Array]:
    """Bounds on the true distances, from squared ones [m, n] that a kernel found for rows
    with these `sizes` [4, n].

    A centroid at some distance from a row is no longer than the two together. So its error is
    bounded by the row's own figures, and far-off centroids widen only the bounds of far-off rows.
    """
    squares = jnp.clip(squares, 0, FAR)
    distance, length = jnp.sqrt(squares), jnp.sqrt(sizes[1:2])
    reach, moved = length + distance, jnp.zeros((), jnp.float32)
    if len(plan.ladder) > 1:
        residual, noise = (jnp.minimum(rounding[i, 0], rounding[i, 1] * reach) for i in range(2))
        noise = jnp.sqrt(noise * noise + sizes[3:] * sizes[3:])
        moved = change(plan, residual + sizes[2:3], ROUNDING * noise, distance)
    terms = d if plan.certain else min(d, ROUNDING * d**0.5)  # float32 sums lose an ulp each
    slack = (terms + 8) * 2.0**-23 * jnp.square(length + reach)
    return (
        jnp.maximum(jnp.sqrt(jnp.maximum(squares - slack, 0)) - moved, 0),
        jnp.sqrt(squares * (1 + 2 * TRUNCATION) + slack) + moved,
    )


class Drift(NamedTuple):
    """How the last update moved the centroids."""

    lengths: Array  # [k], of all model shards
    spread: Array  # []: the typical cosine between two moves; 1 / sqrt(their dimensions)
    typical: Array  # []: what a typical row leaves unexplained, times its weight
    movers: Array  # [plan.movers] int32: those of this shard that moved most
    longest: Array  # [2]: of all moves, and of those of the other centroids


class Memory(NamedTuple):
    """All that a gain-shape fit carries from one iteration to the next, besides its centroids."""

    drift: Drift
    bounds: list[Bounds]  # for each batch


def still(plan: Plan, k: int) -> Drift:
    zeros = functools.partial(jnp.zeros, dtype=jnp.float32)
    return Drift(
        zeros(k), zeros(()) + 1, zeros(()) + 1, zeros(plan.movers, dtype=jnp.int32), zeros(2)
    )


def drift_between(
    plan: Plan, old: Array, new: Array, handicap: Array, counts: Array, loss: Array
) -> Drift:
    """From this shard's canonical centroids, and their `Dictionary.handicap` and statistics."""
    axis = plan.model_axis
    lengths = jnp.sqrt(squared_distances(old, new, plan.objective) * (1 + jnp.minimum(handicap, 1)))
    longest, order = lax.top_k(lengths, min(max(plan.movers + 1, PAIRS), len(old)))
    old, new = take(old, order[:PAIRS]), take(new, order[:PAIRS])
    if plan.objective == "gain-shape":
        new = jnp.where(jnp.sum(old * new, axis=1, keepdims=True) < 0, -new, new)
    moves, both = new - old, longest[1:PAIRS] * longest[: len(old) - 1]
    cosines = jnp.sum(moves[1:] * moves[:-1], axis=1) / jnp.where(both > 0, both, jnp.inf)
    squares, pairs = psum(jnp.stack([cosines * cosines, jnp.sign(both)]).sum(axis=1), axis)
    spread = jnp.sqrt((squares + 1) / (pairs + 1))  # few pairs give no confidence
    rows = jnp.where((counts > 1) & (loss > 0), counts, 0).astype(jnp.float32)
    logs = rows * jnp.log(jnp.where(rows > 0, loss / rows, 1))  # a plain mean would follow the tail
    logs, rows = psum(jnp.stack([logs, rows]).sum(axis=1), axis)
    typical = jnp.where(rows > 0, jnp.exp(logs / rows), 1e-37)
    lengths = lengths if axis is None else gather(lengths, axis)
    return Drift(
        lengths,
        spread,
        typical,
        order[: plan.movers],
        pmax(jnp.stack([longest[0], longest[plan.movers]]), axis),
    )


def loosen(
    plan: Plan, bounds: Bounds, drift: Drift, weights: Array, gain: Array | None
) -> tuple[Bounds, Array]:
    """Bounds after an update, and the rows [n] that must look at the movers for them to hold.

    A row that needs a whole search gets the floor 0. The more a row has at stake beside a typical
    one, the nearer its bounds are to certain: nothing averages out a mistake in a heavy tail.
    """
    stake = weights * loss_at(bounds.upper, gain, plan.objective) / drift.typical
    spread = drift.spread * jnp.clip(stake, 1, 1e6)

    def by(length: Array, distance: Array, deviations: float = UNLISTED / plan.shortlist) -> Array:
        along = deviations * length * jnp.broadcast_to(spread, distance.shape)
        return change(plan, length, along, distance)

    moved = by(take(drift.lengths, bounds.labels), bounds.lower, LISTED)
    lower, upper = bounds.lower - moved, bounds.upper + moved[0]
    sure = functools.reduce(jnp.minimum, lower[1:], jnp.full_like(upper, jnp.inf)) > upper
    by_any = by(drift.longest[0], bounds.floor)
    if not plan.movers:
        floor = jnp.where(sure, jnp.maximum(bounds.floor - by_any, 0), 0)
        return Bounds(bounds.labels, lower, upper, floor), jnp.zeros_like(sure)
    # A look at the movers is cheap, so it is spared only if that uses little of the row's margin.
    sure &= bounds.floor - 4 * by_any > upper
    floor = bounds.floor - jnp.where(sure, by_any, by(drift.longest[1], bounds.floor))
    hopeful = 2 * floor > lower[0] + upper
    return Bounds(bounds.labels, lower, upper, jnp.where(hopeful, floor, 0)), hopeful & ~sure
