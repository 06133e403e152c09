"""K-means's pure functions, compiled for a mesh.

Between iterations every device holds all centroids. For a pass, each model shard prepares its
slice of them, and each device adds up its own statistics; these cross the data axis once.
"""

import functools
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding

from jfeat import kernels
from jfeat.arrays import ceil_div, pad_rows
from jfeat.kmeans import assignment, learning, matching
from jfeat.kmeans.learning import Statistics
from jfeat.kmeans.matching import Dictionary, Objective
from jfeat.training.mesh import BY_BOTH, BY_DATA, BY_MODEL, DATA, MODEL, WHOLE, spread, unwrap, wrap


class Search(NamedTuple):
    """One way to search; see `kmeans.matching.prepare`."""

    precision: kernels.Precision
    kernel: kernels.Kernel = "portable"
    centre: bool = True


EXACT = Search("float32")


class Passes:
    """The compiled pieces of an iteration with `k` centroids of `d` values."""

    def __init__(self, mesh: Mesh, objective: Objective, k: int, d: int) -> None:
        self.mesh, self.objective = mesh, objective
        self._share = share = ceil_div(k, mesh.shape[MODEL])
        self._axis = axis = MODEL if mesh.shape[MODEL] > 1 else None
        self.prepare = jax.jit(self._prepare, static_argnums=1)

        def add(total: Statistics, dictionary: Dictionary, x: Array, weights: Array) -> Statistics:
            with jax.named_scope("kmeans.accumulate"):
                return wrap(
                    learning.accumulate(*unwrap((total, dictionary)), x, weights, model_axis=axis)
                )

        def close(total: Statistics, dictionary: Dictionary) -> Statistics:
            total = learning.complete(lax.psum(unwrap(total), DATA), unwrap(dictionary))
            return jax.tree.map(lambda a: lax.all_gather(a, MODEL, tiled=True)[:k], total)

        def best(dictionary: Dictionary, x: Array) -> Any:
            return assignment.best(unwrap(dictionary), x, axis)

        self.start = spread(
            mesh,
            lambda: wrap(learning.empty(share, d)),
            (),
            BY_BOTH,
            out_shardings=NamedSharding(mesh, BY_BOTH),
        )
        self.add = spread(
            mesh, add, (BY_BOTH, BY_MODEL, BY_DATA, BY_DATA), BY_BOTH, donate_argnums=0
        )
        self.merge = jax.jit(learning.merge, donate_argnums=0)
        self.close = spread(mesh, close, (BY_BOTH, BY_MODEL), WHOLE)
        self.best = spread(mesh, best, (BY_MODEL, BY_DATA), BY_DATA)

    def _prepare(self, centroids: Array, search: Search) -> Dictionary:
        def prepare(own: Array) -> Dictionary:
            options: dict[str, Any] = search._asdict()
            return wrap(
                matching.prepare(own, objective=self.objective, model_axis=self._axis, **options)
            )

        # Copies of centroid 0 lose every tie, so they win no row.
        padded = pad_rows(centroids, self._share * self.mesh.shape[MODEL], repeat_first=True)
        return spread(self.mesh, prepare, BY_MODEL, BY_MODEL)(padded)


passes_for = functools.lru_cache(maxsize=64)(Passes)
