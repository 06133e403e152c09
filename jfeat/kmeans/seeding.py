"""Where K-means starts."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jfeat.arrays import (
    any_sharding,
    axis_size,
    ceil_div,
    gather,
    pmax,
    psum,
    same_key,
    take,
    take_rows,
    unit,
    varying_like,
)
from jfeat.devices import cache_rows
from jfeat.errors import require
from jfeat.kernels import segments
from jfeat.kmeans import assignment, objectives, operands, search
from jfeat.kmeans.leading import Frame
from jfeat.kmeans.objectives import Objective, canonical, squared_distances
from jfeat.kmeans.plan import make_plan
from jfeat.kmeans.queues import for_each, put
from jfeat.kmeans.updating import weights_of

FEWEST = 8  # candidates in a round


@functools.partial(jax.jit, static_argnames=("k", "d"))
def init(key: Array, k: int, d: int) -> Array:
    """`k` Gaussian filters of length 1, as [k, d]."""
    return unit(jax.random.normal(key, (k, d), jnp.float32))


def _eligible(
    x: Array, k: int, objective: Objective, weights: Array | None, axis: str | None
) -> tuple[Array, int]:
    """Each row's weight as a seed, and how many rows all shards have."""
    objectives.check_objective(objective)
    n, weights = len(x) * axis_size(axis), weights_of(x, weights)
    require(1 <= k <= n, f"k is {k} but there are {n} rows; choose k from 1 to {n}")
    return weights if objective == "euclidean" else jnp.where(jnp.any(x != 0, 1), weights, 0), n


def _draw(key: Array, x: Array, odds: Array, count: int, axis: str | None) -> Array:
    """Rows drawn without replacement; they repeat only if too few have positive odds."""
    odds = odds if axis is None else gather(odds, axis)
    ranked = lax.top_k(jnp.log(odds) + jax.random.gumbel(key, odds.shape, jnp.float32), count)[1]
    return take_rows(x, ranked[jnp.arange(count) % jnp.maximum(jnp.sum(odds > 0), 1)], axis)


@any_sharding
@functools.partial(jax.jit, static_argnames=("k", "objective", "data_axis"))
def from_rows(
    key: Array,
    x: Array,
    k: int,
    *,
    objective: Objective,
    weights: Array | None = None,
    data_axis: str | None = None,
) -> Array:
    """`k` rows of `x`, drawn in proportion to their weights.

    With `data_axis`, they are drawn from all shards' rows, and every shard gets the same ones.
    """
    odds, _ = _eligible(x, k, objective, weights, data_axis)
    return canonical(_draw(same_key(key, data_axis), x, odds, k, data_axis), objective)


@any_sharding
@functools.partial(jax.jit, static_argnames=("k", "objective", "rounds", "data_axis"))
def plus_plus(
    key: Array,
    x: Array,
    k: int,
    *,
    objective: Objective,
    weights: Array | None = None,
    rounds: int = 64,
    data_axis: str | None = None,
) -> Array:
    """Greedy k-means++, in at most `rounds` rounds that each add several rows of `x`.

    A round draws candidates in proportion to what is still unexplained, and keeps those that
    explain the most. One cheap product shows which rows those may be nearer to, and only these are
    measured. `data_axis` is as in `from_rows`.
    """
    odds, n = _eligible(x, k, objective, weights, data_axis)
    keep = ceil_div(k, rounds)
    candidates = min(max(2 * keep, FEWEST), n)
    plan = make_plan(objective, n, 2 * k, x.shape[1], passes=1, kernel="portable")
    plan = dataclasses.replace(
        plan,
        k=candidates,
        ladder=plan.ladder or ("float32",),
        shortlist=candidates if candidates <= FEWEST else FEWEST // 2,
    )
    frame = Frame(assignment.origin_of(x, objective, data_axis))
    rows = operands.prepare_rows(plan, frame, x, odds)

    def at_stake(distances: Array) -> Array:
        return jnp.where(odds > 0, odds * objectives.loss_at(distances, rows.gain, objective), 0)

    def add(distances: Array, key: Array) -> tuple[Array, Array]:
        wanted = at_stake(distances)
        wanted = jnp.where(pmax(wanted.max(), data_axis) > 0, wanted, odds)
        drawn = canonical(_draw(key, x, wanted, candidates, data_axis), objective)
        labels, near, lower = search.roughly(plan, operands.prepare(plan, drawn, frame), rows)

        def nearest(near: Array) -> tuple[Array, Array]:
            least = functools.reduce(jnp.minimum, near)
            return functools.reduce(jnp.maximum, jnp.where(near == least[None], labels, 0)), least

        label, least = nearest(near)
        gains = jnp.maximum(at_stake(distances) - at_stake(least), 0)
        (gain,) = segments.add(
            [jnp.zeros((candidates, 1), jnp.float32)], label, lambda at: [gains[at][..., None]]
        )
        kept = lax.top_k(psum(gain[:, 0], data_axis), keep)[1]
        is_kept = take(jnp.zeros(candidates, bool).at[kept].set(True), labels)
        label, least = nearest(jnp.where(is_kept & (lower < distances[None]), near, jnp.inf))

        def measure(at: Array, _: Array, distances: Array) -> Array:
            found = squared_distances(rows.canonical(at), take(drawn, take(label, at)), objective)
            return put(distances, at, jnp.minimum(jnp.sqrt(found), take(distances, at)))

        nearer = (least < jnp.inf) & (odds > 0)
        return for_each(measure, distances, nearer, cache_rows(x.shape[1]))[0], drawn[kept]

    keys = jax.random.split(same_key(key, data_axis), ceil_div(k - 1, keep) + 1)
    first = canonical(_draw(keys[0], x, odds, 1, data_axis), objective)
    distances = jnp.sqrt(squared_distances(canonical(x, objective), first, objective))
    later = lax.scan(add, varying_like(distances, keys, odds), keys[1:])[1]
    return jnp.concatenate([first, later.reshape(-1, x.shape[1])])[:k]
