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
from jfeat.errors import require
from jfeat.kernels import segments
from jfeat.kmeans import assignment, objectives
from jfeat.kmeans.objectives import Objective, canonical
from jfeat.kmeans.plan import make_plan
from jfeat.kmeans.updating import weights_of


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
    explain the most. `data_axis` is as in `from_rows`.
    """
    odds, n = _eligible(x, k, objective, weights, data_axis)
    keep = ceil_div(k, rounds)
    candidates = min(max(2 * keep, 8), n)
    points = x.astype(jnp.float32) if objective == "gain-shape" else canonical(x, objective)

    def draw(key: Array, odds: Array, count: int) -> Array:
        return canonical(_draw(key, x, odds, count, data_axis), objective)

    def nearest(seeds: Array) -> tuple[Array, Array]:
        labels = jnp.zeros(len(x), jnp.int32)
        if len(seeds) > 1:
            plan = make_plan(objective, n, *seeds.shape, passes=1)
            plan = dataclasses.replace(plan, ladder=plan.ladder[-1:])  # rows meet few seeds
            labels = assignment.label(plan, assignment.dictionary(plan, seeds), x, odds)[1][0]
        return labels, objectives.losses(points, take(seeds, labels), objective)

    def add(loss: Array, key: Array) -> tuple[Array, Array]:
        wanted = odds * loss
        drawn = draw(key, jnp.where(pmax(wanted.max(), data_axis) > 0, wanted, odds), candidates)
        labels, left = nearest(drawn)
        gains = odds * jnp.maximum(loss - left, 0)
        (gain,) = segments.add(
            [jnp.zeros((candidates, 1), jnp.float32)], labels, lambda at: [gains[at][..., None]]
        )
        chosen = drawn[lax.top_k(psum(gain[:, 0], data_axis), keep)[1]]
        return jnp.minimum(loss, nearest(chosen)[1]), chosen

    keys = jax.random.split(same_key(key, data_axis), ceil_div(k - 1, keep) + 1)
    first = draw(keys[0], odds, 1)
    later = lax.scan(add, varying_like(nearest(first)[1], keys, odds), keys[1:])[1]
    return jnp.concatenate([first, later.reshape(-1, x.shape[1])])[:k]
