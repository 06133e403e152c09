"""K-means's pure functions, compiled for a mesh.

Between iterations every device holds all centroids. For a pass, each model shard prepares its
slice of them, and each device adds up its own statistics; these cross the data axis once.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding

from jfeat import kernels
from jfeat.arrays import ceil_div, pad_rows, psum
from jfeat.kmeans import assignment, learning, matching, shortlists
from jfeat.kmeans.learning import Statistics
from jfeat.kmeans.matching import Dictionary, Objective
from jfeat.training.mesh import (
    BY_BOTH,
    BY_DATA,
    BY_MODEL,
    DATA,
    MODEL,
    WHOLE,
    is_cpu,
    spread,
    unwrap,
    wrap,
)


class Search(NamedTuple):
    """One way to search; see `kmeans.matching.prepare`."""

    precision: kernels.Precision
    kernel: kernels.Kernel = "portable"
    centre: bool = True
    columns: int | None = None


class Passes:
    """The compiled pieces of an iteration with `k` centroids of `d` values."""

    def __init__(self, mesh: Mesh, objective: Objective, k: int, d: int) -> None:
        self.mesh, self.objective, self.k = mesh, objective, k
        self._share = share = ceil_div(k, mesh.shape[MODEL])
        self._axis = axis = MODEL if mesh.shape[MODEL] > 1 else None

        # XLA keeps to 256 bits by default, where AVX-512 plays a tournament up to 1.4 times faster.
        wide: dict[str, Any] = {"compiler_options": {"xla_cpu_prefer_vector_width": 512}}
        wide = wide if is_cpu(mesh) else {}

        def searching(f: Callable[..., Any], inputs: int = 1) -> Any:
            @jax.named_scope("kmeans.search")
            def search(prepared: Any, *rows: Any) -> Any:
                return f(unwrap(prepared), *rows)

            return spread(mesh, search, (BY_MODEL, *[BY_DATA] * inputs), BY_DATA, **wide)

        def start() -> Statistics:
            return wrap(learning.empty(share, d))

        by_both = NamedSharding(mesh, BY_BOTH)
        self.start = spread(mesh, start, (), BY_BOTH, out_shardings=by_both)
        self.prepare = jax.jit(self._prepare, static_argnames="search")
        self.find = searching(lambda dictionary, x: matching.label(dictionary, x, axis)[:, None])
        self.code, self.draw_up = searching(shortlists.code), searching(shortlists.draw_up, 2)
        self.add = jax.jit(self._add, static_argnames="defer_loss", donate_argnames="total", **wide)
        settle = functools.partial(shortlists.settle, objective=objective)
        self.settle = spread(mesh, settle, (WHOLE, BY_DATA, BY_DATA), BY_DATA, **wide)
        self.merge = jax.jit(learning.merge, donate_argnums=0)
        self.close = jax.jit(
            self._close, static_argnames="defer_loss", donate_argnums=(0,) * (mesh.size == 1)
        )
        self.reopen = spread(
            mesh, self._reopen, WHOLE, BY_BOTH, donate_argnums=0, out_shardings=by_both
        )
        self.get_ready = jax.jit(self._get_ready)
        self.best = searching(lambda ready, x: assignment.scored(ready, x, axis))

    def _padded(self, centroids: Array) -> Array:
        """Copies of centroid 0 lose every tie, so they win no row."""
        return pad_rows(centroids, self._share * self.mesh.shape[MODEL], repeat_first=True)

    def _prepare(
        self,
        centroids: Array,
        search: Search,
        origin: Array | None = None,
        basis: Array | None = None,
    ) -> Dictionary:
        def prepare(own: Array, origin: Array | None, basis: Array | None) -> Dictionary:
            options: dict[str, Any] = {
                "precision": search.precision,
                "kernel": search.kernel,
                "centre": search.centre,
                "columns": search.columns,
            }
            return wrap(
                matching.prepare(
                    own,
                    objective=self.objective,
                    origin=origin,
                    basis=basis,
                    model_axis=self._axis,
                    **options,
                )
            )

        return spread(self.mesh, prepare, (BY_MODEL, WHOLE, WHOLE), BY_MODEL)(
            self._padded(centroids), origin, basis
        )

    def _get_ready(self, centroids: Array) -> assignment.Ready:
        def get_ready(own: Array) -> assignment.Ready:
            return wrap(assignment.get_ready(own, self.objective, self._axis))

        return spread(self.mesh, get_ready, BY_MODEL, BY_MODEL)(self._padded(centroids))

    def _add(
        self,
        total: Statistics,
        centroids: Array,
        x: Array,
        weights: Array,
        found: Array,
        defer_loss: bool,
    ) -> Statistics:
        def add(total: Statistics, *rest: Array) -> Statistics:
            with jax.named_scope("kmeans.accumulate"):
                return wrap(
                    learning.accumulate(
                        unwrap(total),
                        *rest,
                        objective=self.objective,
                        defer_loss=defer_loss,
                        model_axis=self._axis,
                    )
                )

        specs = (BY_BOTH, BY_MODEL, BY_DATA, BY_DATA, BY_DATA)
        return spread(self.mesh, add, specs, BY_BOTH)(
            total, self._padded(centroids), x, weights, found[:, 0]
        )

    def _close(self, total: Statistics, centroids: Array, defer_loss: bool) -> Statistics:
        def close(total: Statistics) -> Statistics:
            total = psum(unwrap(total), DATA if self.mesh.shape[DATA] > 1 else None)
            if self._axis is None:
                return total
            return jax.tree.map(lambda a: lax.all_gather(a, MODEL, tiled=True)[: self.k], total)

        total = spread(self.mesh, close, BY_BOTH, WHOLE)(total)
        return learning.with_loss(total, centroids) if defer_loss else total

    def _reopen(self, total: Statistics, old: Array, new: Array, clear: Array) -> Statistics:
        """On one device: closed statistics, ready for more rows at `new` centroids."""
        total = learning.rebase(total, new - old) if self.objective == "euclidean" else total
        cleared = [jnp.where(clear.reshape(-1, *[1] * (a.ndim - 1)), 0, a) for a in total]
        return wrap(Statistics(*cleared))


passes_for = functools.lru_cache(maxsize=64)(Passes)
