"""A start for rows of any size, from a weighted sample that stands for them all."""

import functools
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jfeat import kmeans
from jfeat.arrays import map_tiles, power_above, take
from jfeat.clustering.passes import host_rng
from jfeat.clustering.sweeps import in_order
from jfeat.data.rows import Indexed, Rows, Sample
from jfeat.devices import cache_rows
from jfeat.errors import require
from jfeat.kmeans import Objective, objectives
from jfeat.parallel import mesh as meshes
from jfeat.parallel.mesh import BY_DATA, WHOLE

Init = Literal["kmeans++", "rows", "gaussian"]

canonical = jax.jit(objectives.canonical, static_argnames="objective")


@functools.cache
def _squares(mesh: Mesh) -> Any:
    def about(x: Any, origin: Array) -> Array:
        def in_tile(at: Array) -> Array:
            return jnp.square(take(x, at).astype(jnp.float32) - origin[None]).sum(axis=1)

        return map_tiles(in_tile, jnp.arange(x.shape[0]), cache_rows(len(origin)))

    return meshes.spread(mesh, about, (BY_DATA, WHOLE), BY_DATA)


def _stakes(rng: np.random.Generator, rows: Indexed, objective: Objective) -> np.ndarray:
    """Each row's share of the weight, plus its share of what one centroid would leave."""
    weights = np.ones(rows.n, np.float32) if rows.weights is None else rows.weights
    stakes = weights / weights.sum(dtype=np.float64).astype(np.float32)
    if objective == "spherical":  # all rows have one length
        return stakes
    origin = np.median(rows.sample(rng, 256)[0], axis=0) * (objective == "euclidean")
    origin, losses = meshes.replicate(rows.mesh, origin), np.zeros(rows.n + 1, np.float32)

    def measure(index: int) -> None:
        found = _squares(rows.mesh)(rows.batch(index)[0], origin)
        losses[rows.numbers(index)] = meshes.to_host(rows.mesh, found)

    list(in_order(measure, range(rows.batches), rows.mesh))
    losses = np.where(weights > 0, losses[:-1], 0) * weights
    if not np.isfinite(total := losses.sum(dtype=np.float64)):
        raise rows.complain()
    return stakes + losses * np.float32(1 / total if total > 1e-37 else 0)


def coreset(rng: np.random.Generator, rows: Indexed, count: int, objective: Objective) -> Sample:
    """Up to `count` rows, drawn by their stakes and weighted to stand for all.

    It is the lightweight coreset of Bachem, Lucic and Krause (2018), by priority sampling: a row
    whose stake is large enough is sure to be in it, with just its own weight.
    """
    if rows.n <= count:
        return rows.sample(rng, count)
    stakes = _stakes(rng, rows, objective)
    priorities = stakes / (1 - rng.random(rows.n, np.float32))
    cut = np.partition(priorities, -count - 1)[-count - 1]
    at = np.flatnonzero(priorities > cut)
    weights = rows.weigh(at) * np.maximum(cut / stakes[at], 1)
    return rows.take(at), weights / weights.max()


def seed(key: Array, rows: Rows, k: int, objective: Objective, init: Init) -> Any:
    """Canonical centroids."""
    require(init in get_args(Init), f"init is {init!r}; give an array or one of {get_args(Init)}")
    if init == "gaussian":
        return kmeans.init(key, k, rows.d)
    count = k + k // 8 + 1024 if init == "rows" else max(min(5 * k, 2**28 // rows.d), 2 * k, 2**14)
    if isinstance(rows, Indexed) and (init != "rows" or rows.weights is not None):
        stake = "spherical" if init == "rows" else objective
        x, weights = coreset(host_rng(key, 0), rows, count, stake)
    else:
        x, weights = rows.sample(host_rng(key, 0), count)
    if not np.isfinite(x).all():
        raise rows.complain()
    if objective != "euclidean":
        weights = weights * x.any(axis=1)
        require(weights.any(), f"the rows are all zero, and {objective} K-means needs directions")
    if init == "rows":  # they are at hand, and a draw on the device would be slow to compile
        odds, most = weights / weights.sum(dtype=np.float64), min(k, np.count_nonzero(weights))
        at = host_rng(key, 4).choice(len(x), most, replace=False, p=odds)
        return canonical(x[np.resize(at, k)], objective)
    size = min(count, power_above(max(len(x), k)))  # so that a new n seldom compiles
    x, weights = meshes.padded(x, size), meshes.padded(weights, size)
    # Each round passes over the sample: allow as many as cost a part of one iteration, or a moment.
    rounds = int(np.clip(max(rows.n * k // (1000 * size), 2**27 // x.size), 8, k + 8))
    return kmeans.plus_plus(key, x, k, objective=objective, weights=weights, rounds=rounds)
