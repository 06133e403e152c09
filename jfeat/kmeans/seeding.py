"""Where K-means starts."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jfeat.arrays import ceil_div, unit, varying_like
from jfeat.errors import require
from jfeat.kernels import segments
from jfeat.kmeans import assignment, matching
from jfeat.kmeans.matching import Objective


@functools.partial(jax.jit, static_argnames=("k", "d"))
def init(key: Array, k: int, d: int) -> Array:
    """`k` Gaussian filters of length 1, as [k, d]."""
    return unit(jax.random.normal(key, (k, d), jnp.float32))


def _eligible(x: Array, k: int, objective: Objective, weights: Array | None) -> Array:
    """Each row's weight as a seed."""
    matching.check_objective(objective)
    require(1 <= k <= len(x), f"k is {k} but there are {len(x)} rows; choose k from 1 to {len(x)}")
    weights = jnp.ones(len(x), jnp.float32) if weights is None else weights.astype(jnp.float32)
    return weights if objective == "euclidean" else jnp.where(jnp.any(x != 0, axis=1), weights, 0)


def _draw(key: Array, odds: Array, count: int) -> Array:
    """Indices drawn without replacement; they repeat only if too few have positive odds."""
    ranked = lax.top_k(jnp.log(odds) + jax.random.gumbel(key, odds.shape, jnp.float32), count)[1]
    return ranked[jnp.arange(count) % jnp.maximum(jnp.sum(odds > 0), 1)]


@functools.partial(jax.jit, static_argnames=("k", "objective"))
def from_rows(
    key: Array, x: Array, k: int, *, objective: Objective, weights: Array | None = None
) -> Array:
    """`k` rows of `x`, drawn in proportion to their weights."""
    return matching.canonical(x[_draw(key, _eligible(x, k, objective, weights), k)], objective)


@functools.partial(jax.jit, static_argnames=("k", "objective", "rounds"))
def plus_plus(
    key: Array,
    x: Array,
    k: int,
    *,
    objective: Objective,
    weights: Array | None = None,
    rounds: int = 64,
) -> Array:
    """Greedy k-means++, in at most `rounds` rounds that each add several rows of `x`.

    A round draws candidates in proportion to what is still unexplained, and keeps those that
    explain the most.
    """
    odds = _eligible(x, k, objective, weights)
    keep = ceil_div(k, rounds)
    candidates = min(max(2 * keep, 8), len(x))

    def nearest(chosen: Array) -> tuple[Array, Array]:
        labels, fit = assignment.best(assignment.get_ready(x[chosen], objective), x, None)
        return labels, fit.loss

    def add(loss: Array, key: Array) -> tuple[Array, Array]:
        wanted = odds * loss
        drawn = _draw(key, jnp.where(wanted.max() > 0, wanted, odds), candidates)
        labels, left = nearest(drawn)
        gains = odds * jnp.maximum(loss - left, 0)
        (gain,) = segments.add(
            [jnp.zeros((candidates, 1), jnp.float32)], labels, lambda at: [gains[at][..., None]]
        )
        chosen = drawn[lax.top_k(gain[:, 0], keep)[1]]
        return jnp.minimum(loss, nearest(chosen)[1]), chosen

    keys = jax.random.split(key, ceil_div(k - 1, keep) + 1)
    first = _draw(keys[0], odds, 1)
    loss = matching.explain(x, matching.canonical(x[first], objective), objective).loss
    later = lax.scan(add, varying_like(loss, key, odds), keys[1:])[1]
    return matching.canonical(x[jnp.concatenate([first, later.reshape(-1)])[:k]], objective)
